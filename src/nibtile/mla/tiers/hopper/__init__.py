"""The hopper tier."""

from nibtile.mla.tiers.hopper.ops import attention, prefill

__all__ = ["attention", "prefill"]
