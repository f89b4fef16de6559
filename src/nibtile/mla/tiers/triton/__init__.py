"""The triton tier."""

from nibtile.mla.tiers.triton.append_rows import append
from nibtile.mla.tiers.triton.merge_parts import merge
from nibtile.mla.tiers.triton.ops import prefill
from nibtile.mla.tiers.triton.split_attention import attention

__all__ = ["append", "attention", "merge", "prefill"]
