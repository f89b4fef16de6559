"""Multi-head latent attention."""

from nibtile.mla.api import append, attention, merge, prefill

__all__ = ["append", "attention", "merge", "prefill"]
