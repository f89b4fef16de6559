"""Multi-head latent attention."""

from nibtile.mla.ops import attention

__all__ = ["attention"]
