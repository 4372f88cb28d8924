"""`amp_kit.apex` replaces `apex` in a script's imports. docs/migrating.md is the reference."""

from amp_kit.apex import amp, normalization, optimizers, parallel
from amp_kit.apex._missing import explain_missing_names

__all__ = ["amp", "normalization", "optimizers", "parallel"]

explain_missing_names(__name__)
