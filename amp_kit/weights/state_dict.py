"""Keeps a model's `state_dict` and `load_state_dict` in step with the optimizer."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from amp_kit import _torch
from amp_kit._stored import Stored
from amp_kit._torch.interception import with_interception, without_interception
from amp_kit.distributed.hand_shards import HandShards
from amp_kit.distributed.marks import marks_of, set_marks
from amp_kit.distributed.shards import is_dtensor, local, sharded_like
from amp_kit.ops import formats
from amp_kit.ops.formats import HALF_DTYPES
from amp_kit.weights.proxies import original_of, present_value
from amp_kit.weights.readers import before_write
from amp_kit.weights.records import Conversion, ParamRecord, load_weight, record_of
from amp_kit.weights.replicas import watch_for_wrapping
from amp_kit.weights.views import mark_as_entry, stored_behind


def hook_state_dict(models: Iterable[nn.Module], conversion: Conversion) -> None:
    watch_for_wrapping()
    for module in {module for model in models for module in model.modules()}:
        if next(module.parameters(recurse=False), None) is not None:
            table = _torch.parameter_table(module)
            _torch.register_load_pre_hook(module, BeforeLoad(conversion, table))
            module.register_state_dict_post_hook(AfterSave(conversion, table))


class _Hook(Stored):
    def __init__(self, conversion: Conversion | None, table: dict[str, Any]) -> None:
        self._conversion, self._table = conversion, table
        self._records = conversion and conversion.hand_over(table.values())

    def __getstate__(self) -> dict[str, Any]:
        own = {name: p for name, p in self._table.items() if p is not None}
        return {
            "conversion": self._conversion,
            "table": self._table,
            "free": [name for name, p in own.items() if (x := record_of(p)) and x.is_free],
            "marks": {name: marks for name, p in own.items() if (marks := marks_of(p))},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a converted module has records of its own."""
        self._conversion, self._table = state.get("conversion"), state.get("table", {})
        watch_for_wrapping()
        for name, p in self._table.items():
            if p is not None and self._conversion is not None:
                set_marks(p, state.get("marks", {}).get(name, {}))
                record = self._conversion.record(p)
                record.is_free, record.is_in_converted_model = name in state.get("free", ()), True
                record.intercept_if_half()
        _Hook.__init__(self, self._conversion, self._table)

    @without_interception
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy has the masters. It may be trained, averaged or loaded back."""
        memo[id(self)] = copied = type(self).__new__(type(self))
        copied.__setstate__(with_interception(copy.deepcopy)(self.__getstate__(), memo))
        for p in self._table.values():
            source, target = record_of(p), record_of(memo.get(id(p), p))
            if source and target and source.has_master and not target.has_master:
                source.follow_cast()
                target.format, target.master = source.format, copy.deepcopy(source.master, memo)
                target.has_copied_master = True
        return copied

    @property
    def _shards(self) -> HandShards:
        return HandShards() if self._conversion is None else self._conversion.shards


def serves_hand_shards(hook: object) -> bool:
    if not isinstance(hook, _Hook):
        return False
    return any(p is not None and hook._shards.is_sliced(p) for p in hook._table.values())


class AfterSave(_Hook, kind="after save"):
    @without_interception
    def __call__(self, module: nn.Module, saved: dict[str, Any], prefix: str, _: Any) -> None:
        for name, p in _own_parameters(module, prefix).items():
            if (record := record_of(p)) is not None:
                record.follow_cast()  # the entry shares the weight's memory
                record.conversion.may_have_backup = True
            if name in saved and saved[name] is not p:  # as it is with keep_vars=True
                saved[name] = self._shards.export(original_of(p), saved[name])
                mark_as_entry(saved[name])


class BeforeLoad(_Hook, kind="before load"):
    @torch.no_grad()
    @without_interception
    def __call__(
        self, module: nn.Module, saved: dict[str, Any], prefix: str, metadata: Any, *_: Any
    ) -> None:
        before_write()
        params = _own_parameters(module, prefix)
        # assign=True would put in new parameters, which the optimizer does not train.
        if not any(p.is_meta for p in params.values()):
            metadata.pop("assign_to_params_buffers", None)
        for name, p in params.items():
            if not isinstance(saved.get(name), Tensor):
                continue
            value = saved[name] = self._shards.restore(original_of(p), saved[name])
            alike = value.shape == p.shape and is_dtensor(value) == is_dtensor(p)
            if alike and (record := record_of(p)) is not None:
                value = record.with_loaded_bits(_with_its_master(value, record))
                value = record.expect(value)
                # In the weight's dtype and class, so that torch's copy leaves the master alone.
                value = load_weight(record, value).detach()
                if value.dtype == torch.float32 != p.dtype and record.has_whole_master:
                    # As its format rounds.
                    stored = formats.for_weight(record.master_option, p.dtype)
                    value = sharded_like(p, stored.encode(local(record.master))[0])
                saved[name] = value.to(p.dtype) if record.acts_as_master else value


def _with_its_master(value: Tensor, record: ParamRecord) -> Tensor:
    """If it is an entry of another converted model."""
    source = stored_behind(value)
    return source.read(value) if source not in (None, record) and source.has_master else value


def in_full_precision(
    model: nn.Module, conversion: Conversion, joiner: HandShards | None
) -> dict[str, Any]:
    """A copy of the model's state. With a `joiner`, sharded weights are whole in it."""
    state = model.state_dict(keep_vars=True)
    wide, buffers = {}, set(model.buffers())  # the conversion would search the weights for each
    for value in state.values():
        if isinstance(value, Tensor) and value not in wide:
            is_half_buffer = value.dtype in HALF_DTYPES and value in buffers
            full = value.detach().float() if is_half_buffer else present_value(value, conversion)
            wide[value] = full if joiner is None else joiner.whole(original_of(value), full)
    for key, value in state.items():
        if isinstance(value, Tensor):
            state[key] = wide[value]
    return state


def _own_parameters(module: nn.Module, prefix: str) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(prefix[:-1], recurse=False, remove_duplicate=False))
