import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import PRELOAD, TIMEOUT

import amp_kit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def torchrun(*arguments):
    # Forked workers, since each import of torch takes longer than the training.
    launcher = f"import {', '.join(PRELOAD)}, torch.distributed.run as run; run.main()"
    command = [sys.executable, "-c", launcher, "--nproc-per-node=4"]
    command += ["--run-path", "--start-method=fork"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *map(str, arguments)], env=env, text=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=TIMEOUT)
        finally:
            process.terminate()  # not kill, so that it ends its workers
    assert process.returncode == 0, errors
    return output


def build(example):
    torch.manual_seed(0)
    model = example.Transformer()
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def train(example, model, opt, steps):
    """Each step's loss and norm."""
    for step in range(steps):
        loss = example.loss_on(model, example.batch(step))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
        yield loss.item(), norm.item()


@pytest.mark.slow  # the manual's own examples run under torchrun in CI
def test_four_ranks_go_on_from_one_process_as_fp32_would(request, tmp_path):
    script = request.config.rootpath / "examples" / "torchrun_transformer.py"
    example = SimpleNamespace(**runpy.run_path(str(script)))
    expected = list(train(example, *build(example), 15))
    model, opt, _ = amp_kit.convert(*build(example))
    list(train(example, model, opt, 10))
    dcp.save(example.run_state(model, opt, 10), checkpoint_id=tmp_path)

    output = torchrun(script, "--steps", 15, "--checkpoint", tmp_path)

    rows = [line.split()[1::2] for line in output.splitlines() if line.startswith("step")]
    assert [step for step, _, _ in rows] == ["15"]
    for step, loss, norm in rows:
        assert (float(loss), float(norm)) == pytest.approx(expected[int(step) - 1], rel=0.02)
    assert float(rows[-1][1]) < 0.5 * expected[0][0]
    assert example.resume(model, opt, tmp_path) == 15
    assert example.loss_on(model, example.batch(15)) < float(rows[-1][1])
