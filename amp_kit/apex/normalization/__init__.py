"""apex's norms."""

from amp_kit.apex._missing import explain_missing_names
from amp_kit.apex.normalization.fused_layer_norm import FusedLayerNorm, FusedRMSNorm

__all__ = ["FusedLayerNorm", "FusedRMSNorm"]

explain_missing_names(__name__)
