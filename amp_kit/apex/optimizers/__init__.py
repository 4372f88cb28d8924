"""apex's optimizers. They work with and without a conversion, and on any device."""

from amp_kit.apex._missing import explain_missing_names
from amp_kit.apex.optimizers.fused_adam import FusedAdam
from amp_kit.apex.optimizers.fused_lamb import FusedLAMB
from amp_kit.apex.optimizers.fused_sgd import FusedSGD

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]

explain_missing_names(__name__)
