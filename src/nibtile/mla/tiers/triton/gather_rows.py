"""Dequantise the rows that some indices name, from a cache with power-of-two scales. A program takes 16 rows."""

import triton
import triton.language as tl

from nibtile.mla.params import GatherParams
from nibtile.mla.tiers.triton.rows import load_rows, rows_at
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, by_token, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import e4m3_values
from nibtile.runtime.kernels.pdl import pdl_wait

_ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=["length_stride", "topk", "first", "pool_size", "page_tokens", "out_rows"])
def _gather_rows_kernel(
    codes: tl.tuple,
    exponents: tl.tuple,
    rest: tl.tuple,
    indices: tl.tuple,
    lengths: "tl.tensor | None",
    out: tl.tensor,
    slots: tl.tuple,
    length_stride: tl.tensor,
    topk: tl.tensor,
    first: tl.tensor,
    pool_size: tl.tensor,
    page_tokens: tl.tensor,
    out_rows: tl.tensor,
    CODES: tl.constexpr,
    GROUPS: tl.constexpr,
    REST: tl.constexpr,
    TILE: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    GROUP: tl.constexpr = CODES // GROUPS
    query = tl.program_id(0) // tl.cdiv(topk, _ROWS)
    places = tl.program_id(0) % tl.cdiv(topk, _ROWS) * _ROWS + tl.arange(0, _ROWS)
    chosen = tl.load(at(indices, (query, places)), places < topk, -1)
    present = (chosen >= 0) & (chosen < pool_size)
    if lengths is not None:
        present &= places < tl.load(lengths + query.to(tl.int64) * length_stride)
    own = query * out_rows + first + places
    tl.store(at(slots, (query, first + places)), tl.where(present, own, -1), places < topk)

    where = chosen.to(tl.int32) // page_tokens, chosen.to(tl.int32) % page_tokens
    values = e4m3_values(load_rows(rows_at(codes, where, present), 0, CODES, TILE), CAPABILITY).to(tl.float32)
    powers = load_rows(rows_at(exponents, where, present), 0, GROUPS, TILE // GROUP).to(tl.int32)
    scales = (powers << 23 | tl.where((powers == 0) | (powers == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    values = (values.reshape(_ROWS, TILE // GROUP, GROUP) * scales[:, :, None]).reshape(_ROWS, TILE)
    targets, features = out + own.to(tl.int64)[:, None] * (CODES + REST), tl.arange(0, TILE)[None, :]
    tl.store(targets + features, values, present[:, None] & (features < CODES))
    if REST:
        others = load_rows(rows_at(rest, where, present), 0, REST, REST)
        tl.store(targets + CODES + tl.arange(0, REST)[None, :], others, present[:, None])


def gather_rows(params: GatherParams) -> None:
    codes, exponents, rest, indices, lengths, first, out, slots = params
    (queries, topk), (pages, page_tokens, width) = indices.shape, codes.shape
    launch(
        _gather_rows_kernel,
        (queries * ceil_div(topk, _ROWS.value),),
        *(*map(by_token, (codes, exponents, rest)), strided(indices), lengths, out, strided(slots)),
        *(0 if lengths is None else lengths.stride(0), topk, first, pages * page_tokens, page_tokens, out.shape[1]),
        CODES=width,
        GROUPS=exponents.shape[2],
        REST=rest.shape[2],
        TILE=tile_for(width, 16, 512),
        num_warps=4,
    )
