import pytest
import torch
from model_helpers import MODES


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def half(request):
    return request.param
