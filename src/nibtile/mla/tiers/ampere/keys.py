"""Tiles of 16 keys in shared memory: copying them, and where each thread reads them.

A stage is blocks of 64 features, of which the last is the rope's, and then a byte for each key that says whether it is
present. A key's 128 bytes in a block are swizzled, so that neither `ldmatrix` nor a plain load of 16 bytes a thread
meets a bank conflict. Lane l of a fragment meets the rows 2l and 2l + 1 of each 8, and those hold the keys from 4l on.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.common.features import feature_offsets
from nibtile.mla.common.paging import load_entries, place_keys
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.gluon import shared_start, thread_numbers
from nibtile.runtime.kernels.warps import commit_copies, copy_async, pinned

KEYS = gl.constexpr(16)
BLOCK_BYTES = gl.constexpr(KEYS * 128)


class Cache(NamedTuple):
    request: gl.tensor
    pool_size: gl.tensor
    page_tokens: gl.tensor
    entry_stride: gl.tensor
    first_key: gl.tensor
    end_key: gl.tensor


class Places(NamedTuple):
    """A thread's, in the first stage. The loop has registers to keep these, and no more."""

    copy: gl.tensor
    for_scores: gl.tensor
    for_values: gl.tensor
    key: gl.tensor  # that it copies


@gluon.constexpr_function
def presence_offset(latent: int, rope: int) -> int:
    return (latent // 64 + (rope > 0)) * BLOCK_BYTES.value


@gluon.constexpr_function
def stage_bytes(latent: int, rope: int) -> int:
    return presence_offset(latent, rope) + 128


@gluon.jit
def _in_block(row: gl.tensor, vector: gl.tensor) -> gl.tensor:
    """Of 16 bytes."""
    return shared_start() + row * 128 + (vector ^ (row % 2 * 4 + row % 8 // 2)) * 16


@gluon.jit
def places_of(CFG: gl.constexpr) -> gl.tuple:
    threads, lane = thread_numbers(), thread_numbers() % 32
    key, first = threads // 8 % KEYS, threads // 32 * (CFG.latent // 16 // gl.num_warps())
    copy = _in_block(key % 4 // 2 * 8 + key // 4 * 2 + key % 2, threads % 8)
    keys = _in_block(lane // 4, threads // 32 % 2 * 4 + lane % 4)
    values = _in_block(lane // 16 * 8 + lane % 8, first % 4 * 2 + lane // 8 % 2) + first // 4 * BLOCK_BYTES
    return Places(pinned(copy), pinned(keys), pinned(values), pinned(key))


@gluon.jit
def entry_of(
    table: "gl.tensor | None", cache: gl.tuple, places: gl.tuple, start: gl.tensor, CFG: gl.constexpr
) -> gl.tensor:
    """For the key that the thread copies. It is read a tile ahead of its use."""
    key = start if CFG.page_size % KEYS == 0 else start + places.key
    return gl.to_tensor(load_entries(table, cache.entry_stride, key, cache.end_key, CFG.page_size, 1))


@gluon.jit
def copy_keys(
    caches: gl.tuple,
    cache: gl.tuple,
    places: gl.tuple,
    entry: gl.tensor,
    start: gl.tensor,
    stage: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """Keys that are absent become zeros. It is for four warps."""
    latent, rope = caches
    threads, key, target = thread_numbers(), places.key, places.copy + stage
    outer, inner, present = place_keys(
        start, key, entry, cache.request, cache.pool_size, cache.page_tokens, CFG.mode, CFG.page_size
    )
    present &= (start + key < cache.end_key) & (start + key >= cache.first_key)
    feature = threads % 8 * 8
    source = at(latent, (outer, inner)) + feature_offsets(feature, latent.strides, CFG.lanes)
    for block in gl.static_range(CFG.latent // 64):
        ahead = feature_offsets(gl.to_tensor(64 * block), latent.strides, CFG.lanes)
        copy_async(target + block * BLOCK_BYTES, source + ahead, present)
    if CFG.rope:
        source = at(rope, (outer, inner)) + feature_offsets(feature, rope.strides, CFG.lanes)
        exists = present if CFG.rope == 64 else present & (feature < CFG.rope)
        copy_async(target + CFG.latent // 64 * BLOCK_BYTES, source, exists)
    operands = [shared_start() + stage + presence_offset(CFG.latent, CFG.rope) + key, present.to(gl.int32), feature]
    ptx: gl.constexpr = "{.reg .pred first; setp.eq.u32 first, $3, 0; @first st.shared.u8 [$1], $2;}"
    gl.inline_asm_elementwise(ptx, "=r,r,r,r", operands, gl.int32, False, 1)
    commit_copies()
