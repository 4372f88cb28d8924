"""Moments in blocks, as a checkpoint holds them. docs/checkpoints.md describes the bytes.

The codes are sharded like their weight, so a distributed checkpoint can cut them anew. Blocks
follow the shards that were saved, and a new layout cuts through them. So every rank saves the
scales of all shards and the places of the cuts, and a loader looks up each element's scale.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from amp_kit.formats import BLOCK_FORMATS, BlockFormat
from amp_kit.formats.base import block_count, dense_strides, scale_of_elements
from amp_kit.ops.rows import same_layout
from amp_kit.parallel.groups import gathered
from amp_kit.parallel.hand_shards import HandShards
from amp_kit.parallel.shards import local, offset_of_shard, sharded_like
from amp_kit.step import moments

State = dict[str, Any]


class _Shard(NamedTuple):
    offset: tuple[int, ...]
    layout: Tensor  # on the meta device. Blocks run through it in its order in memory.
    scales: Tensor


def moments_in_blocks(state: Mapping[str, Any]) -> Iterator[tuple[str, BlockFormat]]:
    """By torch's keys for them."""
    for name in list(state):
        for stored in BLOCK_FORMATS:
            key = str(name).removesuffix(stored.keys("")[0])
            if key != name and all(each in state for each in stored.keys(key)):
                yield key, stored


def _own_shard(p: Tensor, codes: Tensor, scales: Tensor, shards: HandShards) -> _Shard:
    offset = shards.offset(p)
    layout = torch.empty_strided(local(codes).shape, dense_strides(local(codes)), device="meta")
    return _Shard(offset, layout[None] if len(offset) > p.dim() else layout, scales)


def gathered_scales(states: list[tuple[Tensor, State]], shards: HandShards) -> list[State]:
    """The entries that replace each state's scales. It gathers once in each group of shards."""
    found: list[dict[str, list[_Shard]]] = [{} for _ in states]
    sharded_over: dict[Any, list[int]] = {}
    for index, (p, state) in enumerate(states):
        for key, stored in moments_in_blocks(state):
            codes, scales = stored.keys(key)
            found[index][scales] = [_own_shard(p, state[codes], state[scales].cpu(), shards)]
        for group in shards.groups_of(p):
            sharded_over.setdefault(group, []).append(index)
    for group, indices in sharded_over.items():
        theirs = gathered([found[index] for index in indices], group)
        for index, *of_ranks in zip(indices, *theirs, strict=True):
            for name in found[index]:
                found[index][name] = [x for each in of_ranks for x in each.get(name, ())]
    return [
        {name: _packed(each).to(state[name].device) for name, each in by_name.items()}
        for (_, state), by_name in zip(states, found, strict=True)
    ]


def _sections(shape: tuple[int, ...]) -> list[int]:
    """The bytes for the order of the dimensions, the cuts, and the scales.

    A distributed checkpoint needs the same length on every layout. Each shard may end within a
    block, so the scales have room to spare: for at least a thousand shards.
    """
    size = math.prod(shape)
    spare = max(min(size // 4, 2048), min(block_count(size), 65536))
    return [len(shape), -(-sum(shape) // 8), block_count(size) + spare]


def _packed(shards: list[_Shard]) -> Tensor:
    shards = sorted((each for each in shards if each.layout.numel()), key=lambda each: each.offset)
    last, fullest = shards[-1], max((each.layout for each in shards), key=Tensor.numel)
    shape = tuple(at + size for at, size in zip(last.offset, last.layout.shape, strict=True))
    starts = [np.zeros(size, bool) for size in shape]
    for shard in shards:
        for marks, at in zip(starts, shard.offset, strict=True):
            marks[at] = True
    scales = torch.cat([each.scales for each in shards])
    packed = torch.zeros(sum(sections := _sections(shape)), dtype=torch.uint8, device="cpu")
    order, cuts, room = packed.split(sections)
    if len(scales) > len(room):
        raise ValueError(
            f"A checkpoint has no room for the scales of a weight of shape {shape} in "
            f'{len(shards)} shards. Shard it over fewer ranks, or use state_dtype="bf16".'
        )
    order.numpy()[:] = sorted(range(len(shape)), key=fullest.stride, reverse=True)
    cuts.numpy()[:] = np.packbits(np.concatenate(starts))
    room[: len(scales)] = scales
    return packed


def _unpacked(packed: Tensor, shape: tuple[int, ...]) -> Iterator[_Shard]:
    order, cuts, scales = packed.to("cpu", torch.uint8).split(_sections(shape))
    starts = np.split(np.unpackbits(cuts.numpy()), np.cumsum(shape))[:-1]
    edges = [[0, *(np.flatnonzero(marks[1:]) + 1).tolist(), len(marks)] for marks in starts]
    for box in itertools.product(*map(itertools.pairwise, edges)):
        sizes = [end - start for start, end in box]
        layout = torch.empty_permuted(sizes, order.tolist(), device="meta")
        own, scales = scales.tensor_split([block_count(layout.numel())])
        yield _Shard(tuple(start for start, _ in box), layout, own)


def decoded(state: Mapping[str, Any]) -> State:
    """A saved state with such moments in fp32, under torch's keys, and sharded as their codes."""
    state = dict(state)
    for key, stored in moments_in_blocks(state):
        names = stored.keys(key)
        codes, packed = map(state.pop, names)
        try:
            scales = _scales_of_elements(codes, packed)
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise ValueError(
                f"In the checkpoint, {names[1]} does not fit {names[0]}. Load what "
                "optimizer.state_dict() returned."
            ) from error
        # torch's own loader casts the codes to the weight's dtype, which holds them exactly.
        values = stored.decode_elements(local(codes).to(stored.dtype), scales)
        if state.get(key) is None:  # or it was assigned after the last step
            state[key] = sharded_like(codes, values)
    return state


def decode_loaded(optimizer: torch.optim.Optimizer) -> None:
    """For a plain optimizer that has loaded a checkpoint of ours."""
    for state in optimizer.state.values():
        if isinstance(state, dict) and any(moments_in_blocks(state)):
            wide = decoded(state)
            state.clear()
            state.update(wide)


def _scales_of_elements(codes: Tensor, packed: Tensor) -> Tensor:
    result, start = torch.empty_like(local(codes), dtype=torch.uint8), offset_of_shard(codes)
    for offset, layout, scales in _unpacked(packed, codes.shape):
        ours, theirs = [], []
        for at, length, other, size in zip(start, result.shape, offset, layout.shape, strict=True):
            low = max(at, other)
            high = max(min(at + length, other + size), low)
            ours.append(slice(low - at, high - at))
            theirs.append(slice(low - other, high - other))
        if (shared := result[tuple(ours)]).numel():
            shared.copy_(scale_of_elements(scales.to(shared.device), layout)[tuple(theirs)])
    return result


def entries_for(
    p: Tensor, values: State, stored: moments.Stored, saved: Mapping[str, Any], shards: HandShards
) -> State:
    """The live entries for moments that have been loaded: as saved, if the blocks are the same."""
    entries: State = moments.encoded(p, values, stored)
    for key, each in moments_in_blocks(saved):
        if stored.get(key) != each or key in saved:
            continue
        codes, scales = each.keys(key)
        own = _own_shard(p, entries[codes], entries[scales], shards)
        saved_codes = shards.restore(p, saved[codes])  # on every rank, since it may gather
        for shard in _unpacked(saved[scales], saved[codes].shape):
            if shard.offset == own.offset and same_layout(shard.layout, own.layout):
                local(entries[codes]).copy_(local(saved_codes))
                entries[scales].copy_(shard.scales)
    return entries
