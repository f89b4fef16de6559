"""The triton tier."""

from nibtile.mla.kernels.append_rows import append
from nibtile.mla.kernels.forms import prefill
from nibtile.mla.kernels.merge_parts import merge
from nibtile.mla.kernels.split_attention import attention

__all__ = ["append", "attention", "merge", "prefill"]
