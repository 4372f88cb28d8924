import runpy
import sys
from functools import partial

import pytest
import torch

import amp_kit

ACCURATE = [f"{m} {d}" for m in ("naive", "torch", "O1", "O2") for d in ("bf16", "fp16")]
LEAN = ["split8", "int8 fp32", "int8 split", "int8 split8", "int8 stochastic"]


@pytest.fixture
def example(request, monkeypatch, capsys):
    """Runs an example as a script, and returns each row's held-out loss."""
    folder = request.config.rootpath / "examples"
    monkeypatch.syspath_prepend(folder)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(folder / name), run_name="__main__")
        rows = [line.rsplit(maxsplit=4) for line in capsys.readouterr().out.splitlines()[1:]]
        return {name: float(loss) for name, loss, *_ in rows}

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def assert_matches_fp32(losses, rows):
    expected = dict.fromkeys(rows, losses["fp32"])
    assert {row: losses[row] for row in rows} == pytest.approx(expected, rel=0.01)


def test_every_mode_trains_digits_as_fp32_does(example):
    losses = example("digits.py", "--steps=200")
    assert losses["fp32"] < 0.4  # guessing gives 2.3
    assert_matches_fp32(losses, ["O0", *ACCURATE, "split", "stochastic", "8 bytes", *LEAN])
    assert losses["fp8"] == pytest.approx(losses["fp32"], rel=0.04)
    assert losses["fp8"] != losses["naive bf16"]
    # The task must be one where masters matter, or the check above says little.
    assert losses["plain bf16"] > 1.02 * losses["fp32"]
    assert max(losses["O3 bf16"], losses["O3 fp16"]) < 0.5


@pytest.mark.parametrize("name", ["digits.py", "text.py"])
def test_diagnose_raises_no_alarm_early_or_later(name, request, monkeypatch):
    monkeypatch.syspath_prepend(folder := request.config.rootpath / "examples")
    task = runpy.run_path(str(folder / name))["task"]()
    model, batches = task.model(), task.batches()
    opt = amp_kit.convert(model, torch.optim.AdamW(model.parameters(), task.learning_rate))[1]
    for step, (x, y) in zip(range(31), batches, strict=False):
        loss = partial(lambda x, y: torch.nn.functional.cross_entropy(model(x), y), x, y)
        if step % 30 == 0:
            report = amp_kit.diagnose(model, loss, opt)
            assert report.fault is None and report.cosine > 0.999
        opt.backward(loss())
        opt.step()
        opt.zero_grad()


@pytest.mark.slow
def test_text_trains_as_fp32_does(example):
    rows = ["naive bf16", "naive fp16", "torch fp16", "8 bytes", "fp8"]  # O1 and O2 repeat these
    losses = example("text.py", "--steps=80", *(f"--row={row}" for row in rows))
    assert losses["fp32"] < 3.0  # the frequencies of characters alone give about 3.1
    assert_matches_fp32(losses, rows)
