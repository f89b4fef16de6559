"""MLA attention, the gated delta rule and FP4 matrix products for PyTorch."""

from nibtile import compat, fp4, gdn, mla, nn
from nibtile.runtime.tiers import tier_of, use_tier

__version__ = "0.1.0"
__all__ = ["compat", "fp4", "gdn", "mla", "nn", "tier_of", "use_tier"]
