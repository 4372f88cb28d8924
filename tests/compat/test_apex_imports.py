"""The ways in which scripts reach apex's names, its norms, and its state."""

import copy
import importlib
import importlib.util
import inspect
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
from compat_helpers import INF, loss_with, scaled_backward, scales, weights
from torch import nn

from amp_kit import apex
from amp_kit.apex import amp
from amp_kit.apex.normalization import FusedLayerNorm, FusedRMSNorm

MODULES = [apex, *(getattr(apex, name) for name in apex.__all__)]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("import amp_kit.apex; x = amp_kit.apex.optimizers.FusedSGD", apex.optimizers.FusedSGD),
        ("from apex.optimizers import FusedAdam as x", apex.optimizers.FusedAdam),
        ("from apex.optimizers.fused_adam import FusedAdam as x", apex.optimizers.FusedAdam),
        ("from apex.optimizers.fused_lamb import FusedLAMB as x", apex.optimizers.FusedLAMB),
        ("from apex.optimizers import *; x = FusedSGD", apex.optimizers.FusedSGD),
        ("from apex.normalization.fused_layer_norm import FusedLayerNorm as x", FusedLayerNorm),
        ("from apex.parallel.LARC import LARC as x", apex.parallel.LARC),
        ("from apex.parallel import LARC; x = LARC.LARC", apex.parallel.LARC),
        ("import amp_kit.apex.parallel.LARC as m; x = m.LARC", apex.parallel.LARC),
        (
            "from apex.parallel.distributed import DistributedDataParallel as x",
            apex.parallel.DistributedDataParallel,
        ),
        ("from apex.amp import _amp_state as x", amp._amp_state),
        ("from apex.amp._amp_state import _amp_state as x, master_params", amp._amp_state),
        ("from apex.amp import *; x = scale_loss", amp.scale_loss),
        ("x = __import__('amp_kit.apex.amp', fromlist=['dummy'])", amp),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_form_of_import_works(statement, expected):
    exec(statement.replace("from apex", "from amp_kit.apex"), names := {})
    assert names["x"] is expected


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from apex import fp16_utils", "amp.initialize"),
        ("from apex.fp16_utils import *", "amp.initialize"),
        ("import amp_kit.apex.contrib.xentropy", "cross_entropy"),
        ("from apex.multi_tensor_apply import multi_tensor_applier", "amp_kit.ops"),
        ("from apex.amp import init", "amp.initialize"),
        ("from apex.amp._amp_state import maybe_print", "Use print"),
        ("from apex.optimizers import FusedAdagrad", "torch.optim.Adagrad"),
        ("from apex.optimizers import FusedLamb", "Did you mean 'FusedLAMB'"),
        ("from apex.parallel import SyncBatchNorm", "torch.nn.SyncBatchNorm"),
        ("from apex.parallel.distributed import flat_dist_call", "all_reduce"),
        ("from apex.normalization.fused_layer_norm import MixedFusedRMSNorm", "Use FusedRMSNorm"),
        ("importlib.import_module('amp_kit.apex.transformer')", "ParallelGroups"),
    ],
)
def test_a_missing_name_is_an_import_error_that_says_what_to_use(statement, advice):
    with pytest.raises(ModuleNotFoundError, match=advice):
        exec(statement.replace("from apex", "from amp_kit.apex"), {"importlib": importlib})


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_tools_that_probe_a_module_get_the_usual_answers(module):
    with pytest.raises(AttributeError, match=f"Use one of {module.__all__[0]}"):
        _ = module.anything
    assert not hasattr(module, "contrib")
    assert inspect.unwrap(module) is module
    assert inspect.getsource(module).startswith('"""')
    assert importlib.util.find_spec(f"{module.__name__}.contrib") is None
    for name, member in inspect.getmembers(module, inspect.isclass):
        if name in module.__all__:
            assert pickle.loads(pickle.dumps(member)) is member
    with mock.patch(f"{module.__name__}.{module.__all__[0]}", 1):
        assert getattr(module, module.__all__[0]) == 1
    with mock.patch(f"{module.__name__}.contrib", 1, create=True):
        assert module.contrib == 1


FRESH_PROCESS = """
import pickle, sys, amp_kit
assert not any(type(x).__module__.startswith("amp_kit") for x in sys.meta_path)
assert pickle.load(sys.stdin.buffer).scaler.scale == 65536
del amp_kit.apex
assert amp_kit.apex.amp
"""


def test_importing_amp_kit_adds_no_import_hook_and_still_reaches_apex():
    scale = amp.initialize(*weights(0))[1]._loss_scales[0]
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], input=pickle.dumps(scale), check=True)


@pytest.mark.parametrize("loss_scale", ["dynamic", 1])
def test_a_script_reads_and_sets_the_scale_through_amp_state(loss_scale):
    assert not hasattr(amp._amp_state, "loss_scalers")
    model, opt = amp.initialize(*weights(0), opt_level="O2", loss_scale=loss_scale, num_losses=2)
    first, second = amp._amp_state.loss_scalers
    first._loss_scale, second._loss_scale, second._unskipped = 256, 8, 1999
    for grad, loss_id in [(INF, 0), (3, 0), (2, 1)]:
        opt.zero_grad()
        scaled_backward(loss_with(model, grad), opt, loss_id=loss_id)
        opt.step()
    assert model[0].item() == -5
    assert first.dynamic == (loss_scale == "dynamic")
    expected = [128, 16, 1] if first.dynamic else [256, 8, 0]
    assert [first.loss_scale(), second._loss_scale, first._unskipped] == expected
    assert scales() == expected[:2]


def test_the_rest_of_amp_state_is_refused():
    amp.initialize(*weights(0))
    (scaler,) = amp._amp_state.loss_scalers
    with pytest.raises(ValueError, match="must be positive"):
        scaler._loss_scale = 0
    with pytest.raises(AttributeError, match=r"Pass limits to amp\.initialize"):
        scaler._max_loss_scale = 4
    with pytest.raises(AttributeError, match=r"last_step\.skipped"):
        scaler.update_scale()
    with pytest.raises(AttributeError, match="only loss_scalers"):
        _ = amp._amp_state.opt_properties
    assert scales() == [65536]


@pytest.mark.parametrize("level", [None, "O1", "O2"])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm])
def test_norms_have_apexs_formula_and_eps(kind, affine, level):
    norm = kind([2, 8], elementwise_affine=affine, memory_efficient=True)
    names = ["weight", "bias"][: affine * (1 + (kind is FusedLayerNorm))]
    norm.load_state_dict({name: torch.full((2, 8), 2.0) for name in names})
    norm = norm if level is None else amp.initialize(norm, opt_level=level)
    x = (torch.randn(3, 2, 8) * 0.003).half().float()  # where eps counts
    wide = x.double() - (x.double().mean((1, 2), keepdim=True) if kind is FusedLayerNorm else 0)
    expected = wide / (wide.square().mean((1, 2), keepdim=True) + 1e-5).sqrt()
    expected = expected * (2 if affine else 1) + (2 if "bias" in names else 0)
    rounding = 2**-10 if level == "O2" else 2**-22
    for each in (norm, copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        torch.testing.assert_close(each(x).double(), expected, rtol=rounding, atol=2e-6)


def test_convert_syncbn_model_keeps_the_weights_and_leaves_instance_norm():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.InstanceNorm2d(2))
    weight = model[0].weight
    with pytest.raises(ValueError, match="memory_format"):
        apex.parallel.convert_syncbn_model(model, channel_last=True)
    model = amp.initialize(apex.parallel.convert_syncbn_model(model), opt_level="O2")
    assert list(map(type, model)) == [nn.SyncBatchNorm, nn.InstanceNorm2d]
    assert model[0].weight is weight
    assert weight.dtype == torch.float32
