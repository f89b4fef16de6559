"""The ops, each with the Params that every tier takes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.mla.tiers import load
from nibtile.runtime.dispatch import Op, OptionalOut, Out
from nibtile.runtime.integers import ceil_div

SCALE_GROUP = 128  # features of an FP8 cache that share a scale
SLAB_PAGE_SIZE = 64


class Paging(NamedTuple):
    mode: str  # the call's `addressing`, or "contiguous" without a table
    page_size: int  # the keys that an entry of the table names
    pool_size: int  # the pages or slots of a pool, or the tokens of a request's own slab
    capacity: int  # the most keys that a request can have


def _paging(cache: Tensor, table: Tensor | None, addressing: str) -> Paging:
    outer, tokens = cache.shape[:2]
    if table is None:
        return Paging("contiguous", 1, tokens, tokens)
    entries = table.shape[1] if outer else 0
    if addressing == "slabs":
        return Paging("slabs", SLAB_PAGE_SIZE, tokens, min(entries * SLAB_PAGE_SIZE, tokens))
    if addressing == "slots":
        return Paging("slots", 1, outer * tokens, entries)
    return Paging("pages", tokens, outer, entries * tokens)


def _requests(params: "AttentionParams | IndexParams") -> int:
    return params.out.shape[0] if params.cu_seqlens_q is None else params.cu_seqlens_q.shape[0] - 1


def _busy_requests(params: "AttentionParams | IndexParams") -> int:
    """How many requests to plan for. Packed ones are taken to be alike, since their sizes are on the device."""
    return _requests(params) if params.cu_seqlens_q is None else max(1, min(_requests(params), params.out.shape[1]))


def _busy_queries(params: "AttentionParams | IndexParams") -> int:
    """How many queries each of those has."""
    return ceil_div(params.out.shape[0] * params.out.shape[1], _busy_requests(params) or 1)


class AttentionParams(NamedTuple):
    """It holds more than `mla.attention` offers, to serve sparse attention and the adapters.

    - Every feature axis may be two axes, `[..., width / lanes, lanes]`.
    - `addressing` says what the table names: "pages" of the pool, single "slots" of it, or 64-token pages of the
      request's own slab of a `[B, T, ...]` cache ("slabs").
    - Without `lengths`, every request has as many keys as the table can hold.
    - With `right_padded`, a request shorter than S has its queries in its first rows.

    Packed queries come with a batch axis of 1, `lse` is contiguous, and an FP8 cache comes as bytes.
    """

    q_latent: Tensor
    q_rope: Tensor
    latent_cache: Tensor
    rope_cache: Tensor
    latent_scales: Tensor | None
    lengths: Tensor | None
    table: Tensor | None
    first_key: Tensor | None
    cu_seqlens_q: Tensor | None
    scale: float
    causal: bool
    right_padded: bool
    addressing: str
    out: Out
    lse: OptionalOut
    sinks: Tensor | None = None  # contiguous, and never with a `PrefillParams`
    max_logits: OptionalOut = None  # laid out as `lse`, and -inf to begin with. Not for packed queries or prefill.

    @property
    def requests(self) -> int:
        return _requests(self)

    @property
    def busy_requests(self) -> int:
        return _busy_requests(self)

    @property
    def busy_queries(self) -> int:
        return _busy_queries(self)

    @property
    def widths(self) -> tuple[int, int]:
        return math.prod(self.latent_cache.shape[2:]), math.prod(self.rope_cache.shape[2:])

    @property
    def paging(self) -> Paging:
        return _paging(self.latent_cache, self.table, self.addressing)

    def with_rows(self, view: Callable[[Tensor], Tensor]) -> "AttentionParams":
        """The call on a view of each tensor that goes by query and head."""
        lse = None if self.lse is None else view(self.lse)
        return self._replace(q_latent=view(self.q_latent), q_rope=view(self.q_rope), out=view(self.out), lse=lse)

    def with_heads(self, heads: slice) -> "AttentionParams":
        return self.with_rows(lambda rows: rows[:, :, heads])

    def with_requests(self, some: slice) -> "AttentionParams":
        """Of a sparse call."""
        lengths, table = (None if each is None else each[some] for each in (self.lengths, self.table))
        return self.with_rows(lambda rows: rows[some])._replace(lengths=lengths, table=table)

    def with_contiguous_vectors(self) -> "AttentionParams":
        """Kernels take no strides for the tensors that hold one number a request."""
        lengths, first_key, edges = (
            None if each is None else each.contiguous() for each in (self.lengths, self.first_key, self.cu_seqlens_q)
        )
        return self._replace(lengths=lengths, first_key=first_key, cu_seqlens_q=edges)


def split_cache(cache: Tensor, latent: int, is_fp8: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Views of the latent features, the rope features and the scales in one buffer, in FlashMLA's order."""
    if not is_fp8:
        return cache[..., :latent], cache[..., latent:], None
    codes, scales, rope = cache.view(torch.uint8).tensor_split([latent, latent + latent // SCALE_GROUP * 4], -1)
    return codes, rope, scales


def stored_fp8(
    latent_cache: Tensor, rope_cache: Tensor, latent_scales: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """An FP8 cache as the tiers take it, from its typed tensors or its bytes. The codes are bytes."""
    return latent_cache.view(torch.uint8), rope_cache.view(dtype), latent_scales.view(torch.float32)


def has_flat_queries(rows: Tensor) -> bool:
    """Whether flattening `[B, S, ...]` gives a view."""
    return rows.shape[0] == 1 or rows.shape[1] == 1 or rows.stride(0) == rows.shape[1] * rows.stride(1)


class PrefillParams(NamedTuple):
    weight: Tensor  # [H, nope + v, L]
    most_queries: int
    longest: int
    attention: AttentionParams  # with the unabsorbed queries for `q_latent`


class IndexParams(NamedTuple):
    """Packed queries come with a batch axis of 1, and FP8 tensors as bytes."""

    q: Tensor
    weights: Tensor
    key_cache: Tensor
    key_scales: Tensor | None
    lengths: Tensor
    table: Tensor | None
    first_key: Tensor | None
    cu_seqlens_q: Tensor | None
    key_starts: Tensor | None
    key_ends: Tensor | None
    causal: bool
    longest: int
    returns_slots: bool
    out: Out

    @property
    def requests(self) -> int:
        return _requests(self)

    @property
    def busy_queries(self) -> int:
        return _busy_queries(self)

    @property
    def paging(self) -> Paging:
        return _paging(self.key_cache, self.table, "pages")

    @property
    def width(self) -> int:
        """The most keys that are scored for a query."""
        return min(self.longest, self.paging.capacity)


class AppendParams(NamedTuple):
    """Here an FP8 cache keeps the types that it came in: Inductor cannot write through a view of another."""

    latent: Tensor
    rope: Tensor
    slots: Tensor
    latent_cache: Out
    rope_cache: Out
    latent_scales: OptionalOut


class GatherParams(NamedTuple):
    """Dequantise the rows of a cache that each query's `indices [queries, topk]` name, among its first `lengths`.

    A row is e4m3 `codes`, each group of which has an e8m0 scale in `exponents`, and then the `rest`. It goes to the
    contiguous `out [queries, rows, features]`, from row `first` on. There `slots [queries, rows]` gets its slot in
    `out`, or -1 for a row that is left unwritten.
    """

    codes: Tensor
    exponents: Tensor
    rest: Tensor
    indices: Tensor
    lengths: Tensor | None
    first: int
    out: Out
    slots: Out


class MergeParams(NamedTuple):
    outs: Tensor
    lses: Tensor
    out: Out
    lse: Out


attention_op = Op("mla", "attention", AttentionParams, load)
prefill_op = Op("mla", "prefill", PrefillParams, load)
index_topk_op = Op("mla", "index_topk", IndexParams, load)
append_op = Op("mla", "append", AppendParams, load)
gather_rows_op = Op("mla", "gather_rows", GatherParams, load)
merge_op = Op("mla", "merge", MergeParams, load)
