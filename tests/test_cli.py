import json
import subprocess
import sys

import pytest

from amp_kit import cli
from amp_kit.bench import run
from amp_kit.ops.cuda import compiler
from amp_kit.ops.cuda.catalog import USUAL_PROGRAMS

FACTORIES = """
import torch

def good():
    print("chatter from the factory")
    return torch.nn.Linear(4, 2), torch.nn.MSELoss(), [(torch.ones(3, 4), torch.ones(3, 2))]

class Fp32Only(torch.nn.Linear):
    def forward(self, x):
        assert x.dtype == torch.float32
        return super().forward(x)

def fp32_only():
    return Fp32Only(4, 2), *good()[1:]

def buggy():
    raise ValueError("a bug of the user's")
"""
BENCH = ["bench", "--device", "cpu", "--steps", "2"]
GOOD = [*BENCH, "--model", "users.nets:good"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "users").mkdir()
    (tmp_path / "users" / "nets.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    yield
    for module in ("users", "users.nets"):
        sys.modules.pop(module, None)


def test_json_is_alone_on_stdout():
    command = [sys.executable, "-m", "amp_kit", *GOOD, "--dtype", "fp16", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    data = json.loads(done.stdout)
    assert (data["dtype"], data["models"][0]["model"]) == ("fp16", "users.nets:good")
    assert done.stderr == "chatter from the factory\n"


def test_table_and_plot(capsys, tmp_path):
    assert cli.main([*GOOD, "--plot", "plot.png"]) == 0
    out = capsys.readouterr().out
    assert "users.nets:good: 10 parameters, batch 3, 4 steps" in out
    for words in ("samples/s", "speed-up", "peak MB", "final loss", "torch best", "1.00x"):
        assert words in out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_progress_goes_to_a_terminal_on_stderr(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert cli.main([*GOOD, "--json"]) == 0
    out, err = capsys.readouterr()
    assert "warming up amp_kit" in err
    json.loads(out)


def test_a_failed_contender_fails_the_command(capsys):
    assert cli.main([*BENCH, "--model", "users.nets:fp32_only"]) == 1
    assert "amp_kit: AssertionError" in capsys.readouterr().out


def test_a_bug_in_the_factory_keeps_its_traceback():
    with pytest.raises(ValueError, match="a bug of the user's"):
        cli.main([*BENCH, "--model", "users.nets:buggy"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model users.nets:absent", "has no 'absent'"),
        ("--device gpu", "unknown device 'gpu'"),
        ("--device cuda:99", "'cuda:99' is not available"),
        ("--device meta", "cannot measure on device 'meta'"),
        ("--dtype int8", "int8"),
        ("--steps 0", "steps must be a positive integer"),
        ("--seconds nan", "seconds must be positive"),
        ("--plot absent/plot.png", "cannot write 'absent/plot.png'"),
        ("--plot plot.txt", "end its name in one of"),
    ],
)
def test_mistakes_are_refused_before_the_run(capsys, monkeypatch, arguments, message):
    monkeypatch.setattr(run, "race", lambda *_: pytest.fail("the run began"))
    assert cli.main(["bench", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err


def test_missing_matplotlib_names_the_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert cli.main([*GOOD, "--plot", "plot.png"]) == 2
    assert "amp-kit[plot]" in capsys.readouterr().err


def test_a_refused_run_leaves_the_plot_path_as_it_was(tmp_path):
    (tmp_path / "old.png").write_text("an earlier plot")
    for name in ("old.png", "new.png"):
        assert cli.main(["bench", "--model", "absent", "--plot", name]) == 2
    assert (tmp_path / "old.png").read_text() == "an earlier plot"
    assert not (tmp_path / "new.png").exists()


def test_info_json_is_what_was_collected(capsys):
    assert cli.main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == cli.collect()


@pytest.mark.parametrize(
    ("backend", "message"), [("nativ", "Did you mean 'native'"), ("native", "compiler")]
)
def test_info_explains_a_backend_that_cannot_be_had(capsys, monkeypatch, backend, message):
    monkeypatch.setattr("amp_kit.ops.backend._choices", {})
    monkeypatch.setattr("amp_kit.ops.cpu.extension", None)
    monkeypatch.setenv("AMP_KIT_BACKEND", backend)
    assert cli.main(["info"]) == 1
    assert message in capsys.readouterr().err


def test_info_shows_each_kind_of_value_as_text(capsys, monkeypatch):
    values = {"a": "[/red] x", "b": 0, "c": False, "d": None, "e": ["bf16", "fp16"], "f": []}
    monkeypatch.setattr(cli, "collect", lambda: {"[bold]": values})
    assert cli.main(["info"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines == ["[bold]", "a [/red] x", "b 0", "c no", "d none", "e bf16, fp16", "f none"]


needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed only on Linux")


@needs_nvrtc
def test_info_compiles_every_cuda_kernel(capsys, monkeypatch):
    monkeypatch.setattr("amp_kit.info.USUAL_PROGRAMS", USUAL_PROGRAMS[:2])
    assert cli.main(["info", "--compile", "sm_90", "--json"]) == 0
    compiled = json.loads(capsys.readouterr().out)["sm_90"]
    assert {name.split("_")[2] for name in compiled} == {"judge", "norm"}
    assert all(int(size.split()[0]) > 0 for size in compiled.values())


@needs_nvrtc
@pytest.mark.parametrize(
    ("target", "message"),
    [("sm_90", "did not compile"), ("sm_999", "It knows sm_"), ("hopper", "It knows sm_")],
)
def test_a_failure_to_compile_fails_the_command(capsys, monkeypatch, target, message):
    monkeypatch.setattr(compiler, "sources", lambda: (b"not C++", {}))
    assert cli.main(["info", "--compile", target]) == 1
    assert message in capsys.readouterr().err
