"""torch's DistributedDataParallel, with apex's signature and habits."""

import inspect
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from amp_kit import _checks
from amp_kit.apex._missing import explain_missing_names

__all__ = ["DistributedDataParallel"]

_SYNCS_BUFFERS = next(  # torch has renamed it
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")
    if name in inspect.signature(TorchDDP).parameters
)


class _Arithmetic(NamedTuple):
    in_fp32: bool = False
    averages: bool = True
    predivisor: float = 1.0


class DistributedDataParallel(TorchDDP):
    """As in apex, weights may go unused, and each rank keeps its own buffers.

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
        arithmetic = _Arithmetic(
            _checks.flag("allreduce_always_fp32", allreduce_always_fp32),
            _checks.flag("gradient_average", gradient_average),
            _checks.positive("gradient_predivide_factor", gradient_predivide_factor),
        )
        itemsize = next((p.itemsize for p in module.parameters()), 4)
        megabytes = _checks.positive("message_size", message_size) * itemsize / 2**20
        options: dict[str, Any] = {_SYNCS_BUFFERS: False, "bucket_cap_mb": megabytes}
        super().__init__(module, find_unused_parameters=True, **options)
        self._arithmetic = tuple(arithmetic)  # so that a pickle names no further class
        self._register_arithmetic()

    def _register_arithmetic(self) -> None:
        if self._arithmetic != _Arithmetic():
            self.register_comm_hook(self._arithmetic, _all_reduce)

    def __setstate__(self, state: dict[str, Any]) -> None:
        TorchDDP.__setstate__(self, state)
        self._register_arithmetic()  # torch's copy has a new reducer, without the hook

    def disable_allreduce(self) -> None:
        """From the next forward on, gradients only add up on each rank."""
        self.require_backward_grad_sync = False

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True


def _all_reduce(arithmetic: Any, bucket: Any) -> torch.futures.Future[Tensor]:
    in_fp32, averages, predivisor = arithmetic
    shown: Tensor = bucket.buffer()
    sums = shown.to(torch.promote_types(shown.dtype, torch.float32)) if in_fp32 else shown
    factor = predivisor / dist.get_world_size() if averages else 1

    def finish(future: torch.futures.Future[Any]) -> Tensor:
        return shown.copy_(future.value()[0].mul_(factor))

    work = dist.all_reduce(sums.div_(predivisor), async_op=True)
    done: torch.futures.Future[Tensor] = work.get_future().then(finish)
    return done


# DDP insists on dist.GradBucket or nothing, and a build without torch.distributed lacks that name.
del _all_reduce.__annotations__["bucket"]

explain_missing_names(__name__)
