"""A half weight and its master, which together hold a value in full precision."""

import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit._torch.interception import without_interception
from amp_kit.distributed.shards import (
    is_dtensor,
    is_laid_out_like,
    laid_out_like,
    local,
    note_writes,
    sharded_like,
)
from amp_kit.ops import formats
from amp_kit.ops.coding import decoded, encode_into, holds_exactly
from amp_kit.ops.formats import HALF_DTYPES, Format, Mastered, Plain
from amp_kit.ops.reference import pieces
from amp_kit.weights.readers import before_write

# By the parameter's id, which stays its own while the entry holds it. An attribute of the parameter
# would end up in users' pickles, and a weak reference to it would stop torch from swapping it.
registered: "weakref.WeakValueDictionary[int, StoredWeight]" = weakref.WeakValueDictionary()

_T = TypeVar("_T")


class GradientKeeper(Protocol):
    """Knows the scale that an optimizer's gradients carry."""

    epoch: int  # goes up with each scaled backward pass, among other things

    def hides_scale(self, p: Tensor) -> bool:
        """Whether a look at this weight's gradient must `show` them first."""

    def show(self) -> None:
        """Before the user reads a gradient."""

    def assign(self, p: Tensor, grad: Tensor | None) -> None: ...

    def assign_for_schedule(self, p: Tensor, grad: Tensor) -> None: ...

    def note_taken(self, params: list[Tensor]) -> None:
        """The user holds scaled gradients of these, from `autograd.grad`."""


# The ids of those whose gradients may carry a scale. While there are none, a look is quick.
with_scaled_grads: set[int] = set()


def keeper_of(p: Tensor) -> GradientKeeper | None:
    stored = registered.get(id(p))
    return None if stored is None or stored.keeper is None else stored.keeper()


class Link:
    """Leads from the views of a weight to its master, and keeps that alive as long as they live."""

    def __init__(self, stored: "StoredWeight") -> None:
        self.target = stored

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # for code that copies a view's attributes


class StoredWeight:
    """The weight is the truth: anyone may write to it, move it or cast it. `fit` catches up."""

    def __init__(self, param: Tensor, master_option: str | bool = "fp32") -> None:
        self.param, self.master_option = param, master_option
        self.format: Format = Plain(param.dtype)  # in which the weight is stored just now
        self.master: Tensor | None = None  # the format's second buffer
        # After model.float(), the weight's own memory, which a cast back to half leaves behind.
        self._widened: Tensor | None = None
        self._awaits_dither = False  # the weight may be the nearest to a master that was assigned
        self._noisy_stores = 0, 0  # the step count at the last one, and how many have come at it
        self._link: Callable[[], Link | None] = lambda: None
        self.keeper: weakref.ref[GradientKeeper] | None = None
        self.is_in_converted_model = True  # or else no forward would ask for the half weight
        self.was_read = False  # in full precision, by the user
        self.has_copied_master = False  # from its original, with nothing written or trained since
        self.gave_data = False  # to a forward
        self.last_cast: tuple[weakref.ref[Tensor], int] | None = None  # with its version

    @property
    def link(self) -> Link:
        if (link := self._link()) is None:
            self._link = weakref.ref(link := Link(self))
        return link

    @property
    def acts_as_master(self) -> bool:
        is_wanted = self.is_in_converted_model and bool(self.master_option)
        return is_wanted and self.param.dtype in HALF_DTYPES

    def fellows(self) -> list["StoredWeight"]:
        """Those that were converted with it, itself included."""
        return [self]

    def steps_taken(self) -> int:
        return 0

    @property
    def has_master(self) -> bool:
        return self.master is not None and self.master.shape == self.param.shape

    @property
    def has_whole_master(self) -> bool:
        return self.has_master and isinstance(self.format, Mastered)

    @property
    def is_fit(self) -> bool:
        p, stored = self.param, self.format
        if stored != formats.for_weight(self.master_option, p.dtype):
            return False
        if self.master is None or stored.second_dtype is None:
            return True
        return is_laid_out_like(p, self.master, stored.second_dtype)

    @without_interception
    def value(self) -> Tensor:
        """The weight in full precision, as a new tensor."""
        weight, (stored, behind) = self.param.detach(), self._behind()
        if behind is None:
            return weight.float() if weight.dtype in HALF_DTYPES else weight.clone()
        seen = local(weight)
        behind = local(behind).to(seen.device)
        if seen.dtype == stored.dtype:
            return sharded_like(weight, decoded(stored, seen, behind))
        # The model has been cast. An element that is still the cast of its master takes that.
        if not isinstance(stored, Mastered):
            behind = stored.decode(seen.to(stored.dtype), behind)
        untouched = stored.encode(behind)[0].to(seen.dtype) == seen
        return sharded_like(weight, torch.where(untouched, behind, seen))

    def drop_master(self) -> None:
        self.format, self.master, self._widened = Plain(self.param.dtype), None, None
        self.has_copied_master = False

    def _behind(self) -> tuple[Format, Tensor | None]:
        """What has the bits that the weight lacks, and the format that it is a part of."""
        p, stored, behind = self.param, self.format, self.master
        if self._widened is not None and p.dtype in HALF_DTYPES:
            stored, behind = Mastered(p.dtype), self._widened
        return stored, behind if behind is not None and behind.shape == p.shape else None

    @without_interception
    def assign(self, values: Tensor) -> None:
        """Make these the master, whether or not the weight has been given them yet.

        A remainder cannot tell which weight it belongs to. So they stay whole until the next `fit`.
        """
        p, self.has_copied_master = self.param, False
        if formats.for_weight(self.master_option, p.dtype).second_dtype is not None:
            master = laid_out_like(p, values.detach(), torch.float32)
            self.format = formats.whole_for(self.master_option, p.dtype)
            self.master, self._widened, self._awaits_dither = master, None, self.format.is_dithered

    @without_interception
    def writable_value(self) -> Tensor:
        """`value`, in the master's own memory if that is whole. `store` takes it back."""
        if self.master is None or not (self.has_whole_master and self.is_fit):
            return self.value()
        decoded(self.format, local(self.param).detach(), local(self.master), local(self.master))
        return self.master.detach()

    @without_interception
    def store(self, values: Tensor) -> None:
        """Gives fp32 values to a half weight and its master. Neither moves in memory."""
        before_write()
        p, wide, self.has_copied_master = self.param, local(values), False
        wanted = formats.for_weight(self.master_option, p.dtype)
        if self.has_master and self.is_fit:
            encode_into(wanted, wide, local(p), local(self.master), self._seed_for(wide, wanted))
        elif wanted.second_dtype is None:
            encode_into(wanted, wide, local(p), None, self._seed_for(wide, wanted))
        else:
            if self.master is not None or not _is_half(values, p.dtype):
                self.assign(values)  # a frozen one gets a master
            local(p).data.copy_(wide)
        if self.has_master and not self.is_fit:
            self.fit()

    def _seed_for(self, values: Tensor, stored: Format) -> int | None:
        """Rounded to nearest, small writes would never count.

        It is drawn from what replicas and a resumed run agree on. One rank may read alone.
        """
        if not stored.needs_noise or _torch.is_capturing_graph():  # a replay would repeat it
            return None
        if holds_exactly(stored, values):
            return None
        steps = self.steps_taken()
        stores = self._noisy_stores[1] + 1 if self._noisy_stores[0] == steps else 1
        self._noisy_stores = steps, stores
        return -((steps * 1021 + stores) % 2**31)  # negative, to be apart from the steps' seeds

    def holds(self, view: Tensor) -> bool:
        """Whether that lies in the weight's memory, and reads it as the weight does."""
        return view is self.param or shares_memory(view, self.param)

    def is_whole(self, view: Tensor) -> bool:
        mine, its = local(self.param), local(view)
        is_alike = is_dtensor(view) == is_dtensor(self.param) and view.shape == self.param.shape
        return is_alike and its.is_set_to(mine)

    def read(self, view: Tensor) -> Tensor:
        """`value`, for a view that it holds."""
        self.was_read = True
        if self.is_whole(view):
            return self.value()
        self.follow_cast()
        if not self.has_master:
            return view.detach().float()
        if (master := self._master_behind(view)) is None:
            return sharded_like(view, self._part_of(self._spread_value(), view).clone())
        return sharded_like(view, self.format.decode(local(view).detach(), master))

    def write(self, view: Tensor, values: Tensor) -> None:
        """`store`, likewise. It may keep `values`."""
        before_write()
        self.follow_cast()
        if is_dtensor(self.param) and not self.has_master:  # on all ranks, whatever each one has
            self.assign(self.value())
        seen, wide, self.has_copied_master = local(view).data, local(values), False
        if not self.has_master and _torch.is_capturing_graph():  # the warm-up needed none
            seen.copy_(wide)
        elif self.is_whole(view):
            self.store(values)
        elif not self.format.is_dithered and (master := self._master_behind(view)) is not None:
            encode_into(self.format, wide, seen, master, self._seed_for(wide, self.format))
        elif not self.has_master and _is_half(wide, seen.dtype):
            seen.copy_(wide)
        else:
            self._part_of(whole := self._spread_value(), view).copy_(wide)
            self.store(sharded_like(self.param, whole))
        note_writes([view])

    def _master_behind(self, view: Tensor) -> Tensor | None:
        """Without touching the rest, if the master is laid out as the weight is."""
        if self.master is None or not (self.has_master and self.is_fit):
            return None
        if self.format.is_dithered and not self.has_whole_master:  # a view has other places
            return None
        master = local(self.master)
        is_alike = master.stride() == local(self.param).stride()
        return self._part_of(master, view) if is_alike else None

    def _spread_value(self) -> Tensor:
        """This rank's part of `value`, with the weight's strides."""
        weight = local(self.param)
        spread = weight.new_empty_strided(weight.shape, weight.stride(), dtype=torch.float32)
        return spread.copy_(local(self.value()))  # type: ignore[no-any-return]

    def _part_of(self, whole: Tensor, view: Tensor) -> Tensor:
        view = local(view)
        offset = view.storage_offset() - local(self.param).storage_offset() + whole.storage_offset()
        return whole.as_strided(view.shape, view.stride(), offset)

    def leave_memory(self) -> None:
        """Before the weight gets other memory. Its views keep the old, with the master behind."""
        left = StoredWeight(self.param.detach(), self.master_option)
        left.format, left.master = self.format, self.master
        self.link.target, self._link = left, lambda: None

    @without_interception
    def follow_cast(self) -> None:
        stored, behind = self._behind()
        if behind is not None and (stored.dtype != self.param.dtype or behind is not self.master):
            self.fit()

    @without_interception
    def fit(self) -> None:
        """Store the weight, as it now is, in the format that was chosen for it."""
        p, (stored, behind) = self.param, self._behind()
        wanted = formats.for_weight(self.master_option, p.dtype)
        master = self.master if self.has_master else None
        was_cast = p.dtype != self.format.dtype
        if was_cast and p.grad_dtype == self.format.dtype:
            _let_gradient_follow(p)
        is_undithered = wanted.is_dithered and (self._awaits_dither or not self.is_fit)
        if is_undithered or wanted != stored or (master is None and wanted.second_dtype):
            if behind is None and wanted.second_dtype is None:
                master = None
            else:
                master = self._encoded_anew(wanted, has_low_bits=behind is not None)
        if master is not None and wanted.second_dtype is not None:
            master = laid_out_like(p, master, wanted.second_dtype)
        had_low_bits = self.master is not None or self._widened is not None
        widened = p.detach() if had_low_bits and p.dtype == torch.float32 else None
        self.format, self.master, self._widened = wanted, master, widened
        self._awaits_dither = False

    def _encoded_anew(self, wanted: Format, *, has_low_bits: bool) -> Tensor | None:
        """Returns the new master. Only low bits of the weight move, which need not void a graph."""
        p, kind = self.param, wanted.second_dtype
        if not has_low_bits and kind not in (None, torch.float32):
            return sharded_like(p, torch.zeros_like(local(p), dtype=kind))
        if self.has_whole_master and self.format.dtype == p.dtype and self._widened is None:
            return self._narrowed(wanted)
        values, second = local(self.value()), None
        if kind is not None:
            is_whole = kind == values.dtype and values.stride() == local(p).stride()
            second = values if is_whole else torch.empty_like(local(p), dtype=kind)
        if has_low_bits or second is not values:
            encode_into(wanted, values, local(p), second)
        return None if second is None else sharded_like(p, second)

    def _narrowed(self, wanted: Format) -> Tensor | None:
        """From a whole master, without a copy of it."""
        weight, kind = local(self.param).detach(), wanted.second_dtype
        second = whole = local(self.master).to(weight.device)
        if kind is None or not is_laid_out_like(weight, whole, kind):
            second = None if kind is None else torch.empty_like(weight, dtype=kind)
        for _, (seen, behind, rest) in pieces(weight, whole, second):
            encode_into(wanted, decoded(self.format, seen, behind), seen, rest)
        return None if second is None else sharded_like(self.param, second)


def _is_half(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds them exactly, on all ranks."""
    return holds_exactly(Plain(dtype), values)


def _let_gradient_follow(p: Tensor) -> None:
    """Once `grad_dtype` has been assigned, as `unscale_` does, torch keeps it through a cast."""
    grad, p.grad = p.grad, None
    p.grad_dtype = p.dtype
    p.grad = None if grad is None else grad.to(p.dtype)


def shares_memory(one: Tensor, other: Tensor) -> bool:
    one, other = local(one), local(other)
    is_alike = one.dtype == other.dtype and one.layout == other.layout == torch.strided
    return is_alike and one.untyped_storage() is other.untyped_storage()


def weakly(value: _T) -> Callable[[], _T]:
    """For a part that its owner outlives. A strong reference back would be a cycle."""
    return weakref.ref(value)  # type: ignore[return-value]


def alive(table: "weakref.WeakValueDictionary[int, _T]") -> list[_T]:
    """Iterating over the table itself fails if another thread converts a model meanwhile."""
    return [value for reference in table.valuerefs() if (value := reference()) is not None]
