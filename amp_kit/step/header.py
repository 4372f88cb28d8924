"""What a checkpoint holds besides each weight's state."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from amp_kit import _checks

VERSION = 2
WITHOUT_BLOCKS = 1  # the version of a checkpoint that holds nothing that came with the second
# In the groups, since torch.distributed.checkpoint drops any other top-level key. In the groups of
# a converted optimizer its value is None: a plain one that has loaded a checkpoint has the key too.
HEADER = "amp_kit"


class Header(NamedTuple):
    version: int
    masters: int
    scaler_kind: str
    scaler: dict[str, Any]
    pending: bool | None
    skipped_in_a_row: int
    states: int = 0  # how many weights have more than a master. 0.1.0 did not save this.

    def pack(self) -> tuple[tuple[str, Any], ...]:
        """Not a dict, which a distributed checkpoint loads only if it has the keys of this run."""
        return tuple(self._asdict().items())


def mark_groups(optimizer: Optimizer) -> None:
    """A flattened distributed checkpoint restores only the keys that live groups have."""
    for group in optimizer.param_groups:
        group[HEADER] = None


def read_header(groups: Sequence[Mapping[str, Any]]) -> Header | None:
    """None for a plain torch checkpoint. Keys that a later release has added are passed over."""
    if not groups or groups[0].get(HEADER) is None:
        return None
    fields = dict(groups[0][HEADER])
    if _checks.count("The saved version", fields.get("version", VERSION)) > VERSION:
        raise ValueError(
            f"The checkpoint has format version {fields['version']}, and this amp_kit reads "
            f"up to {VERSION}. Upgrade amp_kit."
        )
    fields = Header._field_defaults | fields
    require(Header._fields, fields)
    for key in ("masters", "skipped_in_a_row", "states"):
        _checks.count(f"The saved {key}", fields[key], least=0)
    return Header(*(fields[key] for key in Header._fields))


def require(keys: Sequence[str], saved: Mapping[str, Any]) -> None:
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(f"The checkpoint lacks {', '.join(missing)}. Load a complete one.")
