"""Every module in torch's own test database, on each of its samples."""

import pytest
import torch
from torch.testing._internal.common_modules import module_db
from zoo_rig import assert_follows_fp32, in_each_half, in_each_mode

# torch warns of some samples' options.
pytestmark = pytest.mark.filterwarnings(
    "ignore:(reduction|linear_cross_entropy|enable_nested_tensor|LSTM with projections)",
    "ignore::UserWarning:torch",
)


@in_each_half
@in_each_mode
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_module_follows_fp32(info, mode, half, widening):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
        )
        assert samples
        for index, sample in enumerate(samples):
            built, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*built.args, **built.kwargs).float().train(training)
            if info.is_lazy:
                module(*given.args, **given.kwargs)
            where = f"of sample {index}, {sample.desc}, training={training}"
            assert_follows_fp32(module, given.args, given.kwargs, mode, half, where)
