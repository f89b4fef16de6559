"""Bringing a tile of keys into a stage.

Keys that a request does not have arrive as zeros, whatever the cache holds there. A tile that lies whole on one page
may come by TMA. Any other is gathered by `cp.async`, 16 bytes a thread.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from nibtile.mla.common.paging import place_keys
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.mla.tiers.hopper.storage import ABSENT
from nibtile.runtime.kernels.counting import divide
from nibtile.runtime.kernels.gluon import barrier, cp_async, opaque_zero, prefetch, tma_load
from nibtile.runtime.kernels.pipeline import producer_acquire, producer_commit, producer_commit_cp_async, stage_of

ROWWISE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_LANEWISE = gl.constexpr(gl.BlockedLayout([1, 8], [32, 1], [2, 2], [1, 0]))  # where tokens are adjacent, not features
_CODES = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_SCALES = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))


class Cache(NamedTuple):
    """The strides of `latent` and `rope` count 16 bytes, and go from page and lane to the next.

    Those from token to token are compile-time values, so that a tile's addresses differ by constants.
    """

    latent: gl.tensor
    rope: gl.tensor
    scales: gl.tensor
    table: gl.tensor
    latent_desc: gl.tensor
    rope_desc: gl.tensor
    latent_strides: gl.tuple
    rope_strides: gl.tuple
    scale_strides: gl.tuple
    table_strides: gl.tuple
    table_extent: gl.tensor
    pool_size: gl.tensor
    page_tokens: gl.tensor


class Span(NamedTuple):
    """The keys of a request that a job may read."""

    request: gl.tensor
    first: gl.tensor
    end: gl.tensor


@gluon.jit
def _pieces(CFG: gl.constexpr) -> gl.tuple:
    """The numbers of a tile's keys, in the runs that are gathered together."""
    ROWS: gl.constexpr = gl.SliceLayout(1, _LANEWISE if CFG.lanes else ROWWISE)
    SIZE: gl.constexpr = 16 if CFG.key_by_key else KEYS
    pieces: gl.tuple = ()
    for first in gl.static_range(0, KEYS, SIZE):
        pieces += (first + gl.arange(0, SIZE, ROWS),)
    return pieces


@gluon.jit
def _wanted(span: gl.tuple, start: gl.tensor, steps: gl.tensor) -> gl.tensor:
    return (steps >= span.first - start) & (steps < span.end - start)


@gluon.jit
def look_up(cache: gl.tuple, span: gl.tuple, start: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """The table's entries for the tile from `start`: one for all its keys, or a vector for each piece.

    Call it a tile early. A load that follows `cp.async` returns only when those copies have.
    """
    if CFG.mode == "contiguous":
        entries: gl.tuple = (gl.to_tensor(0),)
    else:
        row, stride = cache.table + span.request * cache.table_strides[0], cache.table_strides[1]
        if CFG.page_size % KEYS == 0:
            entries = (gl.load(row + divide(start, CFG.page_size) * stride, start < span.end, 0),)
        else:
            pieces, entries = _pieces(CFG), ()
            for each in gl.static_range(len(pieces)):
                at = row + divide(start + pieces[each], CFG.page_size) * stride
                entries += (gl.load(at, _wanted(span, start, pieces[each]), 0),)
    return entries


@gluon.jit
def locate(
    cache: gl.tuple, span: gl.tuple, start: gl.tensor, steps: gl.tensor, entries: gl.tensor, CFG: gl.constexpr
) -> gl.tuple:
    """Where some of the tile's keys are on the cache's first two axes, and which are present."""
    outer, inner, valid = place_keys(
        start, steps, entries, span.request, cache.pool_size, cache.page_tokens, CFG.mode, CFG.page_size
    )
    return outer, inner, _wanted(span, start, steps) & valid


@gluon.jit
def prefetch_indices(vector: "gl.tensor | None", extent: gl.tensor) -> None:
    """The CTAs draw the start of a tensor into L2 between them. That reads no value, so it needs no wait."""
    if vector is not None:
        at = (gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * gl.num_programs(0) + gl.program_id(0)) * 8
        prefetch(vector + at, at < extent, 1)


@gluon.jit
def rows_at(base: gl.tensor, strides: gl.tuple, TOKEN_STRIDE: gl.constexpr, place: gl.tuple) -> gl.tensor:
    VECTOR: gl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    return base + place[0] * strides[0] * VECTOR + place[1] * (TOKEN_STRIDE * VECTOR)


@gluon.jit
def feature_addresses(
    rows: gl.tensor, lane_stride: gl.tensor, FIRST: gl.constexpr, WIDTH: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    """`[rows, WIDTH]`, from the addresses of the rows."""
    features = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, rows.type.layout.parent))
    if CFG.lanes:
        features = features // 8 * (lane_stride + opaque_zero()) * 8 + features % 8
    VECTOR: gl.constexpr = 128 // rows.dtype.element_ty.primitive_bitwidth
    return gl.max_contiguous(gl.multiple_of(rows[:, None] + features[None, :], [16, 16]), [1, VECTOR])


@gluon.jit
def gather(
    target: gl.shared_memory_descriptor,
    rows: gl.tensor,
    present: gl.tensor,
    lane_stride: gl.tensor,
    FIRST: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    present = gl.convert_layout(present, rows.type.layout, True)
    cp_async(target, feature_addresses(rows, lane_stride, FIRST, target.shape[1], CFG), present[:, None])


@gluon.jit
def commit_gathered(pipeline: gl.tuple, stage: gl.tensor) -> None:
    """The `COPIED` arrivals."""
    producer_commit_cp_async(pipeline, stage)
    producer_commit(pipeline, stage)


@gluon.jit
def _gather_latent(
    half: gl.shared_memory_descriptor, cache: gl.tuple, place: gl.tuple, HALF: gl.constexpr, CFG: gl.constexpr
) -> None:
    rows = rows_at(cache.latent, cache.latent_strides, CFG.latent_stride, place)
    if CFG.fp8:
        rows = gl.convert_layout(rows, gl.SliceLayout(1, _CODES), True)
    gather(half, rows, place[2], cache.latent_strides[1], HALF * CFG.half, CFG)


@gluon.jit
def _gather_scales(target: gl.shared_memory_descriptor, cache: gl.tuple, place: gl.tuple) -> None:
    ROWS: gl.constexpr = gl.SliceLayout(1, _SCALES)
    rows = gl.convert_layout(
        cache.scales + place[0] * cache.scale_strides[0] + place[1] * cache.scale_strides[1], ROWS, True
    )
    groups = gl.arange(0, target.shape[1], gl.SliceLayout(0, _SCALES)) * cache.scale_strides[2]
    cp_async(target, rows[:, None] + groups[None, :], gl.convert_layout(place[2], ROWS, True)[:, None])


@gluon.jit
def _gather_rope(target: gl.shared_memory_descriptor, cache: gl.tuple, place: gl.tuple, CFG: gl.constexpr) -> None:
    if CFG.rope:
        rows = rows_at(cache.rope, cache.rope_strides, CFG.rope_stride, place)
        gather(target, rows, place[2], cache.rope_strides[1], 0, CFG)


@gluon.jit
def _gather_beside(
    kv_smem: gl.tuple,
    stage: gl.tensor,
    cache: gl.tuple,
    place: gl.tuple,
    keys: gl.tensor,
    FIRST: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    _gather_rope(kv_smem.rope.index(stage).slice(FIRST, keys.shape[0]), cache, place, CFG)
    kv_smem.positions.index(stage).slice(FIRST, keys.shape[0]).store(gl.where(place[2], keys, ABSENT))


@gluon.jit
def _await_front(kv_smem: gl.tuple, stage: gl.tensor, phase: gl.tensor, CFG: gl.constexpr) -> None:
    """With `key_by_key`, a stage is filled as a whole."""
    producer_acquire(kv_smem.front, stage, phase)
    if CFG.key_by_key:
        producer_acquire(kv_smem.back, stage, phase)


@gluon.jit
def _gather_tile(
    kv_smem: gl.tuple,
    cache: gl.tuple,
    span: gl.tuple,
    start: gl.tensor,
    entries: gl.tuple,
    count: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """Front and back as each comes free, or with `key_by_key` in address order, which is a little faster."""
    stage, phase = stage_of(kv_smem.left, count)
    pieces = _pieces(CFG)
    SIZE: gl.constexpr = KEYS // len(pieces)
    _await_front(kv_smem, stage, phase, CFG)
    for each in gl.static_range(len(pieces)):
        place = locate(cache, span, start, pieces[each], entries[each % len(entries)], CFG)
        _gather_latent(kv_smem.left.index(stage).slice(each * SIZE, SIZE), cache, place, 0, CFG)
        if CFG.key_by_key:
            _gather_latent(kv_smem.right.index(stage).slice(each * SIZE, SIZE), cache, place, 1, CFG)
        if CFG.fp8:
            _gather_scales(kv_smem.scales.index(stage).slice(each * SIZE, SIZE), cache, place)
        if not CFG.converts:
            _gather_beside(kv_smem, stage, cache, place, start + pieces[each], each * SIZE, CFG)
    commit_gathered(kv_smem.front, stage)

    if not CFG.key_by_key:
        producer_acquire(kv_smem.back, stage, phase)
        _gather_latent(kv_smem.right.index(stage), cache, place, 1, CFG)
    commit_gathered(kv_smem.back, stage)

    if CFG.converts:
        stage, phase = stage_of(kv_smem.rope, count)
        producer_acquire(kv_smem.beside, stage, phase)
        _gather_beside(kv_smem, stage, cache, place, start + pieces[0], 0, CFG)
        commit_gathered(kv_smem.beside, stage)


@gluon.jit
def _copy_half(
    target: gl.shared_memory_descriptor,
    cache: gl.tuple,
    row: gl.tensor,
    full: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    if CFG.fp8:  # Threads read the codes. Their release can overtake those reads, and so could TMA.
        fence_async_shared()
    tma_load(cache.latent_desc, [row, HALF * CFG.half], full, target)


@gluon.jit
def _copy_beside(
    kv_smem: gl.tuple,
    stage: gl.tensor,
    cache: gl.tuple,
    start: gl.tensor,
    row: gl.tensor,
    full: gl.shared_memory_descriptor,
) -> None:
    tma_load(cache.rope_desc, [row, 0], full, kv_smem.rope.index(stage))
    kv_smem.positions.index(stage).store(start + gl.arange(0, KEYS, gl.SliceLayout(1, _LANEWISE)))
    barrier()


@gluon.jit
def _copy_tile(
    kv_smem: gl.tuple, cache: gl.tuple, start: gl.tensor, place: gl.tuple, count: gl.tensor, CFG: gl.constexpr
) -> None:
    HALF_BYTES: gl.constexpr = KEYS * CFG.half * (1 if CFG.fp8 else 2)
    ROPE_BYTES: gl.constexpr = KEYS * CFG.rope * 2
    row = (place[0] * cache.page_tokens + place[1]).to(gl.int32)
    stage, phase = stage_of(kv_smem.left, count)
    front, back = kv_smem.front.full.index(stage), kv_smem.back.full.index(stage)
    _await_front(kv_smem, stage, phase, CFG)
    mbarrier.expect(front, HALF_BYTES + (0 if CFG.converts else ROPE_BYTES))
    _copy_half(kv_smem.left.index(stage), cache, row, front, 0, CFG)
    if not CFG.converts:
        _copy_beside(kv_smem, stage, cache, start, row, front)
    if CFG.fp8:
        keys = gl.arange(0, KEYS, gl.SliceLayout(1, _SCALES))
        _gather_scales(kv_smem.scales.index(stage), cache, (place[0], place[1] + keys, keys >= 0))
        producer_commit_cp_async(kv_smem.front, stage)
    else:
        mbarrier.arrive(front, count=128)

    producer_acquire(kv_smem.back, stage, phase)
    mbarrier.expect(back, HALF_BYTES)
    _copy_half(kv_smem.right.index(stage), cache, row, back, 1, CFG)
    mbarrier.arrive(back, count=128)

    if CFG.converts:
        stage, phase = stage_of(kv_smem.rope, count)
        producer_acquire(kv_smem.beside, stage, phase)
        mbarrier.expect(kv_smem.beside.full.index(stage), ROPE_BYTES)
        _copy_beside(kv_smem, stage, cache, start, row, kv_smem.beside.full.index(stage))
        mbarrier.arrive(kv_smem.beside.full.index(stage), count=128)


@gluon.jit
def fill_stage(
    kv_smem: gl.tuple,
    cache: gl.tuple,
    span: gl.tuple,
    start: gl.tensor,
    entries: gl.tuple,
    count: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """Bring the keys from `start` on, as the CTA's tile number `count`."""
    if CFG.tma:
        place = locate(cache, span, start, gl.to_tensor(0), entries[0], CFG)
        if place[2] & (start + KEYS <= span.end):
            _copy_tile(kv_smem, cache, start, place, count, CFG)
        else:
            _gather_tile(kv_smem, cache, span, start, entries, count, CFG)
    else:
        _gather_tile(kv_smem, cache, span, start, entries, count, CFG)
