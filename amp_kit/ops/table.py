"""Rows that are described once, and launched as often as their tensors stay where they are."""

from typing import Any

import torch

from amp_kit.ops import abi


class Table:
    """It holds addresses, and no tensors. Whoever launches it vouches that they are still right."""

    def __init__(self, kernel: abi.Kernel, device: torch.device, rows: abi.Rows) -> None:
        assert 0 < len(rows) <= abi.CAPACITY
        self.kernel, self.device, self.rows = kernel, device, rows
        self.prepared: dict[Any, Any] = {}  # each backend's own form of it

    def first_addresses(self) -> bytes:
        return self.rows[:, abi.ROW_HEADER].tobytes()
