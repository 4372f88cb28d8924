"""The norm of gradients and their clip, for a caller who asks for them before the step."""

import torch
from torch import Tensor

from amp_kit.distributed.groups import ParallelGroups
from amp_kit.distributed.norm import Reduction
from amp_kit.ops.kernels.verdict import clip_coefficient
from amp_kit.ops.multi_tensor import combine_norms
from amp_kit.optim.gradients import Gradients
from amp_kit.optim.report import NamedNorms


def true_norm(
    members: list[Gradients], groups: ParallelGroups | None, order: float, *, will_clip: bool
) -> Tensor:
    """Over all ranks. Before a clip, the 2-norms are kept for the step's report."""
    is_kept, totals = will_clip and order == 2, []
    for gradients in members:
        gradients.collect()
        reduction = Reduction(gradients.parameters(), groups)
        carried = gradients.carried_scale(reduction.device)
        norm = reduction.norm(order, gradients.guard.passes_seen, carried)
        gradients.guard.check_passes(*norm.flags)
        totals.append(norm.value)
        if is_kept:
            gradients.note_named_norms(NamedNorms(gradients.names(norm.params), norm.each))
    total = totals[0]
    if len(totals) > 1:
        total = combine_norms(torch.stack([each.to(total) for each in totals]), order)
    for gradients in members if is_kept else ():
        gradients.note_norm(total)
    return total


def clip_gradients(
    members: list[Gradients], groups: ParallelGroups | None, max_norm: float, order: float
) -> Tensor:
    norm = true_norm(members, groups, order, will_clip=True)
    if order != 2:
        true_norm(members, groups, 2.0, will_clip=True)
    factor = clip_coefficient(norm, max_norm)
    for gradients in members:
        carried = gradients.carried_scale(norm.device)
        gradients.make_true(factor if carried is None else factor / carried)
    return norm.float()
