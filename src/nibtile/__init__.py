"""MLA attention, the gated delta rule and FP4 matrix products for PyTorch."""

import importlib
from types import ModuleType

from nibtile import compat, fp4, gdn, mla, nn
from nibtile.runtime.tiers import tier_of, use_tier
from nibtile.runtime.warming import warm_up

__version__ = "0.2.0"
__all__ = ["compat", "fp4", "gdn", "mla", "nn", "tier_of", "use_tier", "warm_up"]


def __getattr__(name: str) -> ModuleType:
    """`hf` needs transformers and `parallel` needs torch.distributed, so each is imported at its first use."""
    if name in ("hf", "parallel"):
        return importlib.import_module(f"nibtile.{name}")
    raise AttributeError(f"module 'nibtile' has no attribute {name!r}")
