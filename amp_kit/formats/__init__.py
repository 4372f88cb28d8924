"""How a weight or a moment is stored. kernels/formats.h has the twins, in the same order."""

import torch

from amp_kit.formats.base import Format
from amp_kit.formats.plain import Mastered, Plain
from amp_kit.formats.split import Split
from amp_kit.formats.stochastic import Stochastic

HALF_DTYPES = (torch.bfloat16, torch.float16)

FORMATS: tuple[Format, ...] = (
    Plain(torch.float32),
    Plain(torch.float16),
    Plain(torch.bfloat16),
    Mastered(torch.float16),
    Mastered(torch.bfloat16),
    Split(),
    Stochastic(),
)
# Kernels know a format by its place in the list. They have none for float64 or complex values.
CODES = {each: code for code, each in enumerate(FORMATS, start=1)}
MASTER_OPTIONS = tuple(dict.fromkeys(each.master_option for each in FORMATS if each.master_option))
_FOR_WEIGHTS = {(each.master_option, each.dtype): each for each in FORMATS if each.master_option}
_FOR_MOMENTS = {each.dtype: each for each in FORMATS if each.serves_moments}


def for_weight(master_option: str | bool, dtype: torch.dtype) -> Format:
    """A half weight that the chosen format cannot serve, as after model.half(), gets a master."""
    if not master_option or dtype not in HALF_DTYPES:
        return Plain(dtype)
    return _FOR_WEIGHTS.get((str(master_option), dtype)) or Mastered(dtype)


def for_moments(state_dtype: torch.dtype, weight_dtype: torch.dtype) -> Format:
    if Plain(weight_dtype) not in CODES:
        return Plain(torch.promote_types(weight_dtype, torch.float32))
    return _FOR_MOMENTS.get(state_dtype) or Plain(state_dtype)


__all__ = ["CODES", "FORMATS", "Format", "Mastered", "Plain", "for_moments", "for_weight"]
