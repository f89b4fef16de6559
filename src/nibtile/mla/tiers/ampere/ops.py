"""Which calls the `mma.sync` kernel takes."""

from dataclasses import dataclass

from nibtile.mla.common import forms, radix_select
from nibtile.mla.common.features import is_vectorizable, lanes_of
from nibtile.mla.common.index_passes import in_passes
from nibtile.mla.common.splits import attend_in_splits
from nibtile.mla.heuristics import AttentionConfig
from nibtile.mla.params import AttentionParams, IndexParams, PrefillParams
from nibtile.mla.tiers.ampere.attention import ampere_attention_kernel
from nibtile.mla.tiers.ampere.keys import KEYS
from nibtile.mla.tiers.triton import index_scores
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import tile_for
from nibtile.runtime.tiers import Declined

__all__ = ["attention", "index_topk", "prefill"]

_UNALIGNED = Declined("it needs queries and a cache whose features lie in aligned vectors of 16 bytes")


@dataclass(frozen=True)
class _Config(AttentionConfig):
    # The queries' blocks of 64 features that wait in shared memory. sm_120 needs their registers, and slow tensor
    # cores leave time for the loads. As many as fit.
    parked: int


def _declines(params: AttentionParams) -> Declined | None:
    """With `q_latent` in a new tensor."""
    (latent, rope), out = params.widths, params.out
    if latent not in (128, 256, 512) or rope not in (0, 32, 64):
        return Declined("it needs L of 128, 256 or 512, and R of 0, 32 or 64")
    if out.element_size() != 2 or params.latent_scales is not None:
        return Declined("it needs 16-bit queries and a 16-bit cache")
    if params.max_logits is not None:
        return Declined("the largest scores are asked for")
    if out.numel() == 0:
        return Declined("there are no queries")
    if out.shape[2] * params.busy_queries <= 16:
        return Declined("a request has at most 16 rows, so memory bounds the triton tier too")
    if lanes_of(out, 3) not in (0, 8):
        return Declined("it needs lanes of 8")
    read = (params.latent_cache, params.rope_cache, params.q_rope)[: 3 if rope else 1]
    return None if all(map(is_vectorizable, read)) else _UNALIGNED


def _attend(params: AttentionParams) -> None:
    block_m = tile_for(params.out.shape[2] * params.busy_queries, 32, 64)
    parked = (
        {32: 5, 64: 2}[block_m] if params.widths[0] == 512 and gpu_of(params.out.device).mma_sync_rate < 1024 else 0
    )
    config = _Config(block_m, KEYS.value, params.widths[0], 64, warps=block_m // 8, stages=4, parked=parked)
    attend_in_splits(ampere_attention_kernel, params, config)


def attention(params: AttentionParams) -> Declined | None:
    if declined := _declines(params) or (None if is_vectorizable(params.q_latent) else _UNALIGNED):
        return declined
    _attend(params)
    return None


def prefill(prefill_params: PrefillParams) -> Declined | None:
    weight, most_queries, longest, params = prefill_params
    if declined := _declines(params):
        return declined
    if forms.should_expand("triton over ampere", params, weight, most_queries, longest):
        return Declined("the expanded form is cheaper")
    forms.absorbed(weight, params, _attend)
    return None


def index_topk(params: IndexParams) -> None:
    in_passes(params, index_scores.tile_queries(params), index_scores.score, radix_select.select)
