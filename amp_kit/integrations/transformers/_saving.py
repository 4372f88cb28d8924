"""Puts the masters into the files that a trainer writes."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from amp_kit.parallel.shards import is_dtensor
from amp_kit.step.slot import slot_of


@contextlib.contextmanager
def masters_in_state_dict(model: nn.Module, *, on_host: bool) -> Iterator[None]:
    """Inside, a weight that has a master is in fp32 in `state_dict()`.

    Unlike `full_precision`, this leaves the parameters in place for the optimizer's checkpoint to
    find. It widens no frozen base, and with `on_host` it takes no room on the device.
    """

    @functools.cache  # tied weights are known by their shared memory
    def value(p: Tensor) -> Tensor | None:
        if (slot := slot_of(p)) is None or not slot.has_master:
            return None
        return slot.value().cpu() if on_host and not is_dtensor(p) else slot.value()

    def widen(module: nn.Module, saved: dict[str, Any], prefix: str, _: Any) -> None:
        for name, p in module.named_parameters(prefix[:-1], recurse=False, remove_duplicate=False):
            if name in saved and saved[name] is not p and (full := value(p)) is not None:
                saved[name] = full

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_state_dict_post_hook(widen))
        yield


def declare_fp32(model: Any, folder: str) -> None:
    """`save_pretrained` notes the half dtype, and `from_pretrained` would round to that."""
    has_masters = any(slot.has_master for slot in filter(None, map(slot_of, model.parameters())))
    # An adapter is saved without a config, and one that is there is another model's.
    if has_masters and isinstance(model, PreTrainedModel) and Path(folder, "config.json").exists():
        model.config.dtype = torch.float32
        model.config.save_pretrained(folder)
