"""In a pipeline, what passes between stages stays half. Only the last stage's output is cast."""

import functools
from dataclasses import replace
from typing import Any

from torch import nn

from amp_kit._torch import patches
from amp_kit.model.casts import CASTS, casts_of
from amp_kit.parallel.groups import ParallelGroups, is_last_stage, is_pipelined
from amp_kit.parallel.wrappers import instances_of


def find_chunks(models: list[nn.Module], groups: ParallelGroups | None) -> list[nn.Module]:
    """The modules that are called as models. A pipeline's rank may hold several in a list."""
    if not is_pipelined(groups):
        return models
    return [chunk for each in models for chunk in (each if type(each) is nn.ModuleList else [each])]


def cast_last_output_only(chunks: list[nn.Module], groups: ParallelGroups | None) -> None:
    """That is the last rank's last chunk, unless torch's stages say otherwise, as in a V."""
    if groups is None or not is_pipelined(groups):
        return
    for chunk in chunks:
        for module in chunk.modules():
            if (casts := casts_of(module)) is not None and casts.outputs is not None:
                vars(module)[CASTS] = replace(casts, outputs_if_last=casts.outputs)
        _set_outputs(chunk, chunk is chunks[-1] and is_last_stage(groups))
    _follow_new_stages()
    for stage in instances_of(patches.pipeline_stage_class()):
        if "num_stages" in vars(stage):  # unless its constructor raised
            _follow(stage)


@functools.cache
def _follow_new_stages() -> None:
    patches.after_init(patches.pipeline_stage_class(), _follow)


def _follow(stage: Any) -> None:
    if isinstance(stage.submod, nn.Module):
        _set_outputs(stage.submod, stage.is_last)


def _set_outputs(chunk: nn.Module, is_last: bool) -> None:
    for module in chunk.modules():
        if (casts := casts_of(module)) is not None and casts.outputs_if_last is not None:
            vars(module)[CASTS] = replace(casts, outputs=casts.outputs_if_last if is_last else None)
