"""Multi-head latent attention."""

from nibtile.mla.api import append, attention, merge, prefill
from nibtile.mla.indexer import index_topk

__all__ = ["append", "attention", "index_topk", "merge", "prefill"]
