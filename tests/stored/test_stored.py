"""Whatever a release stored loads whole. Never write a folder of recordings again."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from recordings import AFTER, INPUT, ROUNDS_AT_RANDOM, RUNS, new_model, outcome, sharded_run, train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import amp_kit
from amp_kit.apex import _casts, amp

FOLDER = Path(__file__).with_name("0.1.0")
STATES, PICKLES, OUTCOMES = (
    torch.load(FOLDER / f"{name}.pt", weights_only=True)
    for name in ("state_dicts", "pickles", "outcomes")
)


@pytest.fixture(autouse=True)
def _apex_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(amp, "_loss_scales", None)
    monkeypatch.setattr(_casts.active, "half", None)


def assert_goes_on_as_recorded(model, opt, recorded, at_random=False):
    torch.testing.assert_close(outcome(model, opt), recorded["saved"], rtol=0, atol=0)
    train(model, opt, AFTER)
    # A last bit of fp32 may tip a random rounding, in each of the three steps.
    tolerance = 3 * 2**-8 if at_random else 1e-6
    torch.testing.assert_close(outcome(model, opt), recorded["trained"], rtol=0, atol=tolerance)


def unpickled(name):
    return torch.load(io.BytesIO(PICKLES[name].numpy().tobytes()), weights_only=False)


@pytest.mark.parametrize("name", STATES)
def test_state_dicts_resume(name):
    model, opt, _ = RUNS[name](new_model(seed=1))
    model.load_state_dict(STATES[name]["model"])
    opt.load_state_dict(STATES[name]["opt"])
    if "amp" in STATES[name]:
        amp.load_state_dict(STATES[name]["amp"])
    torch.testing.assert_close(
        opt.state_dict()["state"], STATES[name]["opt"]["state"], rtol=0, atol=0
    )
    assert_goes_on_as_recorded(model, opt, OUTCOMES[name], name in ROUNDS_AT_RANDOM)


@pytest.mark.parametrize("again", [False, True], ids=["as stored", "pickled again"])
@pytest.mark.parametrize("name", PICKLES)
def test_a_model_and_optimizer_pickled_whole_train_on(name, again):
    stored = unpickled(name)
    model, opt, criterion, report = pickle.loads(pickle.dumps(stored)) if again else stored
    assert report.skipped
    assert type(opt) is type(RUNS[name](new_model())[1])
    output = model.eval()(INPUT)
    torch.testing.assert_close(output, OUTCOMES[name]["output"], rtol=2**-7, atol=2**-7)
    if criterion is not None:  # 300 squared is beyond fp16
        assert criterion(torch.full((1,), 300.0).half(), torch.zeros(1).half()) == 90000
    model.load_state_dict(copy.deepcopy(model).state_dict())
    assert_goes_on_as_recorded(model, opt, OUTCOMES[name], name in ROUNDS_AT_RANDOM)


def names_in(pickled):
    words = (word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str))
    return {word for word in words if word.startswith("amp_kit.")}


@pytest.mark.parametrize("name", PICKLES)
def test_a_new_pickle_adds_one_name_to_those_that_must_be_kept(name):
    with zipfile.ZipFile(io.BytesIO(PICKLES[name].numpy().tobytes())) as stored:
        before = names_in(stored.read("archive/data.pkl"))
    now = names_in(pickle.dumps(unpickled(name), protocol=2))
    public = {f"amp_kit.scalers {kind}GradScaler" for kind in ("Constant", "Dynamic")}
    assert now - before - public == {"amp_kit._stored restore"}


def test_a_pickle_loads_in_a_process_that_has_not_imported_amp_kit(tmp_path):
    (tmp_path / "whole.pt").write_bytes(PICKLES["fp32 sums"].numpy().tobytes())
    code = "import torch; print(type(torch.load('whole.pt', weights_only=False)[1]).__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"AMPOptimizer\n"


@pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")
def test_a_distributed_checkpoint_of_two_ranks_resumes_in_one_process():
    model, opt = sharded_run(seed=1)
    state = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
    dcp.load(state, checkpoint_id=FOLDER / "distributed")
    set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"])
    recorded = torch.load(FOLDER / "distributed_outcomes.pt", weights_only=True)
    assert_goes_on_as_recorded(model, opt, recorded)


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_model_can_be_reverted(name):
    model, opt, *_ = unpickled(name)
    plain = new_model()
    plain.load_state_dict(opt.fp32_state_dict(model))
    assert b"amp_kit" not in pickle.dumps(amp_kit.revert(model))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_part_of_a_pickled_model_computes_under_autocast():
    out = unpickled("torch bf16")[0][0](INPUT)
    assert out.dtype == torch.float32 and out.equal(out.bfloat16().float())
