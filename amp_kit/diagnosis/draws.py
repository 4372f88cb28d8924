"""Makes dropout and other random operations draw the same numbers in every dtype."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from amp_kit._torch import dispatcher
from amp_kit.formats import HALF_DTYPES
from amp_kit.model.casting import cast_operands, floats_in, map_operands

_BELOW_ONE = ("rand", "rand_like", "uniform_")


class Draws(dispatcher.Mode):
    """Each draw is made in fp32, and then rounded."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_needed = True
        self._has_drawn = False
        # Fused attention and cuDNN draw inside their kernels, in ways that depend on the dtype.
        self.has_met_fused_dropout = False
        self._generators: dict[torch.Generator, Tensor] = {}

    @contextlib.contextmanager
    def alike(self) -> Iterator[None]:
        """For one run. If the first draws nothing, the later ones are not slowed."""
        with contextlib.ExitStack() as stack:
            if self.has_met_fused_dropout:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            stack.callback(self._rewind)
            if self.is_needed:
                stack.enter_context(self)
            yield
        self.is_needed = self._has_drawn

    def _rewind(self) -> None:
        for generator, state in self._generators.items():
            generator.set_state(state)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        named, written = dispatcher.arguments_of(func, args, kwargs)
        if "attention" in name or "rnn" in name:
            self.has_met_fused_dropout |= bool(named.get("dropout_p") or named.get("dropout"))
            return func(*args, **kwargs)
        self._has_drawn = True
        if (generator := named.get("generator")) is not None:
            self._generators.setdefault(generator, generator.get_state())
        dtypes = [kwargs.get("dtype") or x.dtype for x in floats_in(args, kwargs)]
        half = next((x for x in (*dtypes, kwargs.get("dtype")) if x in HALF_DTYPES), None)
        if half is None:
            return func(*args, **kwargs)

        def rounded(x: Tensor) -> Tensor:
            if name in _BELOW_ONE:  # a half draw never reaches 1, and log(1 - x) counts on that
                x = x.where(x >= 1, x.clamp(max=1 - torch.finfo(half).eps / 2))
            return x.to(half)

        wide_args = cast_operands(args, torch.float32)
        wide_kwargs = cast_operands(kwargs, torch.float32)
        if kwargs.get("dtype") in HALF_DTYPES:
            wide_kwargs["dtype"] = torch.float32
        result = func(*wide_args, **wide_kwargs)
        wide = dispatcher.arguments_of(func, wide_args, wide_kwargs)[0]
        for key in written:
            named[key].copy_(map_operands(rounded, wide[key]))
            if result is wide[key]:
                return named[key]
        return map_operands(rounded, result)
