"""apex's name for torch's conversion to `SyncBatchNorm`."""

from typing import Any

from torch import nn


def convert_syncbn_model(
    module: nn.Module, process_group: Any = None, channel_last: bool = False
) -> nn.Module:
    """Replaces each batch norm with torch's `SyncBatchNorm`, which keeps its parameters."""
    if channel_last:
        raise ValueError(
            "channel_last=True means inputs whose last dimension is the channels, which torch's "
            "SyncBatchNorm does not take. Keep the channels in dimension 1, and use "
            "model.to(memory_format=torch.channels_last) for the speed."
        )
    converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
    return converted
