"""The tier's function for each op."""

from nibtile.mla.tiers.torch.attend import attention, prefill
from nibtile.mla.tiers.torch.cache import append, gather_rows
from nibtile.mla.tiers.torch.index import index_topk
from nibtile.mla.tiers.torch.parts import merge

__all__ = ["append", "attention", "gather_rows", "index_topk", "merge", "prefill"]
