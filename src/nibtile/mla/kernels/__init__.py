"""The triton tier."""

from nibtile.mla.kernels.split_attention import attention

__all__ = ["attention"]
