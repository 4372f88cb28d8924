"""`F.cross_entropy` of lazy logits. Its gradient is lazy too, and so has the loss scale in it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit._torch import dispatcher, graph
from amp_kit.forward.casting import autocast_dtype
from amp_kit.forward.logits.lazy import Columns, Lazy, chunks, is_pending, layout_of
from amp_kit.forward.state import thread


def in_chunks(
    input: Any,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """What it cannot take, and any mistake, is left to torch."""
    is_usual = size_average is reduce is None and reduction in ("mean", "sum", "none")
    if not (is_usual and 0 <= label_smoothing <= 1 and _can_take(input, target, weight)):
        return NotImplemented
    classes, is_fp32 = input.shape[1], thread.mode is not None or autocast_dtype(input)
    with dispatcher.operands_as_given():
        counts = target != ignore_index
        target = target * counts
        weight = torch.ones(classes, device=target.device) if weight is None else weight.float()
        try:
            shares = weight.index_select(0, target.flatten()).view(target.shape) * counts
        except (IndexError, RuntimeError):
            return NotImplemented
        smoothed = weight if label_smoothing else None
        total, picked, summed = _Statistics.apply(input, target, smoothed)  # type: ignore[no-untyped-call]
        loss = shares * (total.log() - picked)
        if label_smoothing:
            spread = weight.sum() * total.log() - summed
            loss = (1 - label_smoothing) * loss + label_smoothing / classes * spread
        loss = torch.where(counts, loss, 0)
        if reduction != "none":
            loss = loss.sum() / shares.sum() if reduction == "mean" else loss.sum()
        return loss if is_fp32 else loss.to(input.dtype)


def _can_take(logits: Any, target: Tensor, weight: Tensor | None) -> bool:
    if not is_pending(logits) or logits.axis != 1 or logits.dtype == torch.float64:
        return False
    if weight is not None and (weight.shape != logits.shape[1:2] or weight.requires_grad):
        return False
    wanted = torch.int64, (len(logits), *logits.shape[2:]), logits.device
    is_plain = graph.is_ordinary(target) and not dispatcher.is_in_transform()
    return is_plain and (target.dtype, target.shape, target.device) == wanted


def _per_class(weight: Tensor, dims: int) -> Tensor:
    return weight.view(-1, *[1] * (dims - 2))


def _places(target: Tensor, start: int, end: int) -> tuple[Tensor, Tensor]:
    """Of each target within a chunk, and whether it is there."""
    places = (target - start).clamp_(0, end - start - 1)
    return places, places + start == target


class _Statistics(torch.autograd.Function):
    """Of each row less its maximum: the sum of exponentials, the target's, and a weighted sum."""

    @staticmethod
    def forward(ctx: Any, logits: Lazy, target: Tensor, weight: Tensor | None) -> Any:
        target = target.unsqueeze(1)
        total, picked, summed = (torch.zeros_like(target, dtype=torch.float32) for _ in range(3))
        top = torch.full_like(total, torch.finfo(torch.float32).min)
        for start, end in chunks(logits):
            x, (places, is_here) = logits.columns(start, end).float(), _places(target, start, end)
            picked = torch.where(is_here, x.gather(1, places), picked)
            if weight is not None:
                summed += (x * _per_class(weight[start:end], x.dim())).sum(1, keepdim=True)
            earlier, top = top, torch.maximum(top, x.amax(1, keepdim=True))
            total = total * (earlier - top).exp() + x.sub_(top).exp_().sum(1, keepdim=True)
        if weight is not None:
            summed -= top * weight.sum()
        # Not through autograd, whose hooks would compute the logits.
        ctx.logits, ctx.version = logits, None if logits.is_inference() else _torch.version(logits)
        ctx.save_for_backward(top, target, weight)
        return total.squeeze(1), (picked - top).squeeze(1), summed.squeeze(1)

    @staticmethod
    @dispatcher.never_compiled_at_all
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        with dispatcher.operands_as_given():
            saved, logits = ctx.saved_tensors, ctx.logits
            if not graph.keeps_graph():
                del ctx.logits
            gradient = functools.partial(
                _gradient, saved, [x.unsqueeze(1) for x in grads], logits.dtype
            )
            if not _is_traced(grads):
                columns: Columns = functools.partial(gradient, logits.columns)
                return (
                    Lazy.make(columns, 1, layout_of(logits.shape, logits.dtype), logits.device),
                    None,
                    None,
                )
            if _torch.version(logits) != ctx.version:
                raise RuntimeError(
                    "With chunk_logits=True, create_graph=True needs the logits as the loss saw "
                    "them, and they have been written to since. Write to a clone."
                )
            return gradient(lambda *_: logits, 0, logits.shape[1]), None, None


def _is_traced(grads: Sequence[Tensor]) -> bool:
    """By a double backward or by vmap, which need the gradient whole."""
    return torch.is_grad_enabled() or any(map(_torch.is_batched, grads))


def _gradient(
    saved: tuple[Tensor, Tensor, Tensor | None],
    grads: list[Tensor],
    dtype: torch.dtype,
    logits: Columns,
    start: int,
    end: int,
) -> Tensor:
    (top, target, weight), (of_total, of_picked, of_summed) = saved, grads
    result = (logits(start, end) - top).exp_()
    result = result * of_total if _is_traced(grads) else result.mul_(of_total)
    places, is_here = _places(target, start, end)
    result.scatter_add_(1, places, torch.where(is_here, of_picked, 0))
    if weight is not None:
        result.addcmul_(of_summed, _per_class(weight[start:end], result.dim()))
    return result.to(dtype)
