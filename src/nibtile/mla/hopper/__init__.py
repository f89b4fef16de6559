"""The hopper tier."""

from nibtile.mla.hopper.dispatch import attention, prefill

__all__ = ["attention", "prefill"]
