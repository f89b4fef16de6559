"""Absorbed MLA attention on `mma.sync`, in 99 KiB of shared memory. docs/design/ampere.md argues the design.

A CTA takes 16 to 64 rows of one of `common/splits.py`'s splits, with a warp for each 8 rows. Two tiles of 32 keys nearly
fill shared memory, so the queries stay in registers. A tile takes three steps:

1. A pair of warps scores 16 rows, each over half of the features, and they swap halves of their sums.
2. Each warp has the softmax of 8 rows, and leaves its weights in shared memory.
3. Each warp multiplies all rows' weights by its own share of the values, so each value is read once.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.common.paging import key_range
from nibtile.mla.common.softmax import LN_2
from nibtile.mla.common.splits import SIZES, find_rows, find_split, flat_rows, store_split
from nibtile.mla.tiers.ampere.keys import KEYS, Cache, copy_keys, entries_of, presence_offset, stage_bytes
from nibtile.mla.tiers.ampere.products import add_values, load_queries, own_row, partial_scores
from nibtile.runtime.kernels.gluon import barrier, from_lane, shared_start, special_register, thread_numbers, warp_all
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.warps import (
    as_tensor,
    barrier_among,
    flattened,
    load_shared,
    pack,
    release_shared,
    reserve_shared,
    store_shared,
    unpack,
    upto,
    wait_for_copies,
    zero_accumulators,
)

# A row keeps its shift until a score passes that by this many powers of two. So the accumulator is seldom rescaled.
_SLACK = gl.constexpr(8.0)
_EXCHANGE_BYTES = gl.constexpr(1024 + 512 + 32)  # for each warp


@gluon.jit
def _exchanges(CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Where the partial scores, the weights and the rows' factors are, after the stages."""
    scores = shared_start() + CFG.stages * stage_bytes(CFG.latent, CFG.rope)
    return scores, scores + 1024 * gl.num_warps(), scores + 1536 * gl.num_warps()


@gluon.jit
def _scores(partial: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """Of the thread's row, with the keys 2l and 2l + 1 of each 8."""
    threads, place = thread_numbers(), _exchanges(CFG)[0]
    for half in gl.static_range(2):
        given = partial[2 * half][2:] + partial[2 * half + 1][2:]
        store_shared(place + 16 * (threads ^ 32) + half * 512 * gl.num_warps(), given)
    barrier_among(2)
    taken = flattened(
        [load_shared(place + 16 * threads + each * 512 * gl.num_warps(), 4, gl.float32) for each in upto(2)]
    )
    return [partial[each // 2][each % 2] + taken[each] for each in upto(8)]


@gluon.jit
def _masked(
    scores: gl.tuple, stage: gl.tensor, visible: gl.tensor, log2_scale: gl.tensor, CFG: gl.constexpr
) -> gl.tuple:
    """In log2 units. A causal row sees the tile's keys up to `visible`."""
    lane = thread_numbers() % 4
    presence = load_shared(stage + presence_offset(CFG.latent, CFG.rope) + 8 * lane, 2)
    masked: gl.tuple = ()
    for each in gl.static_range(8):
        counts = presence[each // 4] & 1 << each % 4 * 8 != 0
        if CFG.causal:
            counts &= each // 2 * 8 + each % 2 <= visible - 2 * lane
        masked += (gl.where(counts, scores[each] * log2_scale, -float("inf")),)
    return masked


@gluon.jit
def _publish(factor: gl.tensor, CFG: gl.constexpr) -> None:
    operands = [_exchanges(CFG)[2] + 4 * own_row(), factor]
    gl.inline_asm_elementwise("st.shared.f32 [$1], $2;", "=r,r,f", operands, gl.int32, False, 1)


@gluon.jit
def _all_shifts_stay(CFG: gl.constexpr) -> gl.tensor:
    """A scalar to Triton, so that a warp can branch on it."""
    factors = load_shared(_exchanges(CFG)[2] + (special_register("laneid") & 4 * gl.num_warps() - 1) * 8, 2, gl.float32)
    return warp_all((factors[0] == 1.0) & (factors[1] == 1.0))


@gluon.jit
def _rescaled(acc: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """By what was published."""
    TILES: gl.constexpr = len(acc) // gl.num_warps()
    first = _exchanges(CFG)[2] + thread_numbers() % 4 * 8
    factors = [load_shared(first + 32 * group, 2, gl.float32) for group in upto(gl.num_warps())]
    return [[acc[tile][each] * factors[tile // TILES][each % 2] for each in upto(4)] for tile in upto(len(acc))]


@gluon.jit
def _softmax(scores: gl.tuple, state: gl.tuple, DTYPE: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """Publishes the weights and the row's factor, and returns the new state.

    The state is the shift, and the thread's sums of the weights as they are and as they are rounded.
    """
    shift, exact, rounded = state
    threads, largest = thread_numbers(), scores[0]
    for each in gl.static_range(1, 8):
        largest = gl.maximum(largest, scores[each])
    for bit in gl.static_range(2):
        largest = gl.maximum(largest, from_lane(largest, threads ^ 1 << bit))
    moves = largest > shift + _SLACK
    factor, shift = gl.where(moves, gl.exp2(shift - largest), 1.0), gl.where(moves, largest, shift)
    _publish(factor, CFG)

    exact, rounded, finite = exact * factor, rounded * factor, gl.where(shift == -float("inf"), 0.0, shift)
    pairs: gl.tuple = ()
    for each in gl.static_range(4):
        low, high = gl.exp2(scores[2 * each] - finite), gl.exp2(scores[2 * each + 1] - finite)
        pairs += (pack(low, high, DTYPE),)
        exact += low + high
        low, high = unpack(pairs[each], DTYPE)
        rounded += low + high
    for half in gl.static_range(2):
        store_shared(
            _exchanges(CFG)[1] + 8 * (threads + threads // 32 * 32) + 256 * half, pairs[2 * half : 2 * half + 2]
        )
    return shift, exact, rounded


@gluon.jit
def _row_sum(own: gl.tensor) -> gl.tensor:
    own += from_lane(own, thread_numbers() ^ 1)
    return own + from_lane(own, thread_numbers() ^ 2)


@gluon.jit
def _store(acc: gl.tuple, out: gl.tuple, tile: gl.tuple, first_row: gl.tensor, CFG: gl.constexpr) -> None:
    """Through shared memory, 16 rows at a time."""
    WARPS: gl.constexpr = gl.num_warps()
    TILES: gl.constexpr = len(acc) // WARPS
    VECTOR: gl.constexpr = 128 // out.ptr.dtype.element_ty.primitive_bitwidth
    LINES: gl.constexpr = gl.BlockedLayout([1, VECTOR], [2, 16], [WARPS, 1], [1, 0])
    for part in gl.static_range(WARPS // 2):
        # Axes: warp, g, l, 8 rows, 16 values, 8 values, the row of a pair.
        values = as_tensor(flattened(acc[2 * part * TILES : 2 * (part + 1) * TILES])).to(out.ptr.dtype.element_ty)
        values = values.reshape([WARPS, 8, 4, 2, TILES, 2, 2]).permute(3, 2, 6, 0, 4, 5, 1).reshape([16, CFG.latent])
        rows = first_row + 16 * part + gl.arange(0, 16, gl.SliceLayout(1, LINES))
        features = gl.arange(0, CFG.latent, gl.SliceLayout(0, LINES))
        store_split(out, tile, rows, features, gl.convert_layout(values, LINES), True, CFG)


@gluon.jit(do_not_specialize=SIZES)
def ampere_attention_kernel(
    q_latent: gl.tuple,
    q_rope: gl.tuple,
    latent_cache: gl.tuple,
    rope_cache: gl.tuple,
    latent_scales: None,
    lengths: "gl.tensor | None",
    table: "gl.tensor | None",
    first_keys: "gl.tensor | None",
    cu_seqlens: "gl.tensor | None",
    out: gl.tuple,
    lse: "gl.tensor | None",
    table_stride: gl.tensor,
    entry_stride: gl.tensor,
    requests: gl.tensor,
    queries: gl.tensor,
    capacity: gl.tensor,
    pool_size: gl.tensor,
    page_tokens: gl.tensor,
    log2_scale: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)
    DTYPE: gl.constexpr = q_latent.ptr.dtype.element_ty
    STAGE: gl.constexpr = stage_bytes(CFG.latent, CFG.rope)
    request, batch, first_row, end_row = find_rows(cu_seqlens, requests, queries, CFG)
    if first_row >= end_row:
        return
    keys = key_range(lengths, first_keys, request, (request >= 0) & (request < requests), capacity)
    first_key, start_key, end_key, first_position = find_split(keys, first_row, end_row, CFG)
    if table is not None:
        table += request.to(gl.int64) * table_stride
    cache = Cache(request, pool_size, page_tokens, entry_stride, first_key, end_key)

    memory = reserve_shared(CFG.stages * STAGE + _EXCHANGE_BYTES * gl.num_warps())
    entries = entries_of(table, cache, start_key, CFG)
    own_queries = load_queries(q_latent, q_rope, (batch, first_row, gl.where(start_key < end_key, end_row, 0)), CFG)
    for ahead in gl.static_range(CFG.stages - 1):
        copy_keys(
            latent_cache, rope_cache, cache, entries, start_key + ahead * KEYS, shared_start() + ahead * STAGE, CFG
        )
        entries = entries_of(table, cache, start_key + (ahead + 1) * KEYS, CFG)

    acc, stage = zero_accumulators(CFG.latent // 16), 0
    state = acc[0][0] - float("inf"), acc[0][0], acc[0][0]
    for start in tl.range(start_key, end_key, KEYS, disable_licm=True):  # what it hoisted would spill
        wait_for_copies(CFG.stages - 2)
        barrier()
        free = shared_start() + gl.where(stage == 0, CFG.stages * STAGE, stage) - STAGE
        copy_keys(latent_cache, rope_cache, cache, entries, start + (CFG.stages - 1) * KEYS, free, CFG)
        entries = entries_of(table, cache, start + CFG.stages * KEYS, CFG)

        scores = _scores(partial_scores(own_queries, shared_start() + stage, DTYPE), CFG)
        visible = first_position - start + (first_row + own_row()) // CFG.heads
        state = _softmax(_masked(scores, shared_start() + stage, visible, log2_scale, CFG), state, DTYPE, CFG)
        barrier()
        if not _all_shifts_stay(CFG):
            acc = _rescaled(acc, CFG)
        acc = add_values(acc, shared_start() + stage, _exchanges(CFG)[1], DTYPE)
        stage = gl.where(stage == (CFG.stages - 1) * STAGE, 0, stage + STAGE)

    tile, row, rounded = (batch, queries, end_row), first_row + own_row(), _row_sum(state[2])
    if lse is not None:
        gl.store(lse + flat_rows(tile, row, CFG), (state[0] + gl.log2(_row_sum(state[1]))) * LN_2, row < end_row)
    wait_for_copies(0)
    if CFG.split and start_key >= end_key:  # the merge reads no part of it
        return
    barrier()
    _publish(gl.where(rounded == 0, 0.0, 1.0 / rounded), CFG)
    barrier()
    acc = _rescaled(acc, CFG)
    barrier()
    release_shared(memory)
    _store(acc, out, tile, first_row, CFG)
