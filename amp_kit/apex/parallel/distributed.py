"""apex's DistributedDataParallel, which follows backward passes and not forwards."""

from typing import Any

from torch import nn

from amp_kit import _checks
from amp_kit.apex._missing import explain_missing_names
from amp_kit.apex.parallel._averaging import Averager, Settings
from amp_kit.parallel.wrappers import Replica
from amp_kit.step.ddp import replicate

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(Replica):
    """Averages the gradients at the end of each backward pass that reaches the module.

    docs/migrating.md says which options have an effect.
    """

    @_checks.explains_keywords
    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None,
        prof: bool = False,
    ) -> None:
        if shared_param is not None:
            raise ValueError("Shared weights need no option. Leave shared_param out.")
        if allreduce_communicators is not None:
            raise ValueError(
                "allreduce_communicators is not supported. Leave it out to average over all "
                "ranks, or use torch's DistributedDataParallel with a process_group."
            )
        settings = Settings(
            _checks.positive("message_size", message_size),
            _checks.flag("allreduce_always_fp32", allreduce_always_fp32),
            _checks.flag("gradient_average", gradient_average),
            _checks.positive("gradient_predivide_factor", gradient_predivide_factor),
        )
        super().__init__()
        self.module = module
        self._settings = tuple(settings)  # so that a pickle names no further class
        replicate(list(module.parameters()))
        self._averager = Averager(list(module.parameters()), settings)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def disable_allreduce(self) -> None:
        """From the next backward pass on, gradients only add up on each rank."""
        self._averager.is_on = False

    def enable_allreduce(self) -> None:
        self._averager.is_on = True

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state["is_on"] = state.pop("_averager").is_on  # a copy of a weight has no hooks
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_on = state.pop("is_on")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._averager = Averager(list(self.parameters()), Settings(*state["_settings"]), is_on)


explain_missing_names(__name__)
