"""The torch tier."""

from nibtile.mla.portable.attend import attention, prefill
from nibtile.mla.portable.cache import append
from nibtile.mla.portable.parts import merge

__all__ = ["append", "attention", "merge", "prefill"]
