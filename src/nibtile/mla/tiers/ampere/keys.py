"""Tiles of 16 keys in shared memory: copying them, and where each thread reads them.

A stage is blocks of 64 features, of which the last is the rope's, and then a byte for each key that says whether it is
present. A key's 128 bytes in a block are swizzled, so that neither `ldmatrix` nor a plain load of 16 bytes a thread
meets a bank conflict.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.common.features import feature_offsets
from nibtile.mla.common.paging import load_entries, place_keys
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.gluon import thread_numbers
from nibtile.runtime.kernels.warps import commit_copies, copy_async

KEYS = gl.constexpr(16)
BLOCK_BYTES = gl.constexpr(KEYS * 128)


class Cache(NamedTuple):
    request: gl.tensor
    pool_size: gl.tensor
    page_tokens: gl.tensor
    entry_stride: gl.tensor
    first_key: gl.tensor
    end_key: gl.tensor


@gluon.constexpr_function
def presence_offset(latent: int, rope: int) -> int:
    return (latent // 64 + (rope > 0)) * BLOCK_BYTES.value


@gluon.constexpr_function
def stage_bytes(latent: int, rope: int) -> int:
    return presence_offset(latent, rope) + 128


@gluon.jit
def in_block(key: gl.tensor, vector: gl.tensor) -> gl.tensor:
    """Of a key's 16 bytes."""
    return key * 128 + (vector ^ (key % 2 * 4 + key % 8 // 2)) * 16


@gluon.jit
def entry_of(table: "gl.tensor | None", cache: gl.tuple, start: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """For the key that the thread copies. It is read a tile ahead of its use."""
    key = start if CFG.page_size % KEYS == 0 else start + thread_numbers() // 8 % KEYS
    return gl.to_tensor(load_entries(table, cache.entry_stride, key, cache.end_key, CFG.page_size, 1))


@gluon.jit
def copy_keys(
    latent: gl.tuple,
    rope: gl.tuple,
    cache: gl.tuple,
    entry: gl.tensor,
    start: gl.tensor,
    stage: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """Keys that are absent become zeros. Each four warps take a share of the blocks."""
    SHARES: gl.constexpr = gl.num_warps() // 4
    vector, key, share = thread_numbers() % 8, thread_numbers() // 8 % KEYS, thread_numbers() // 128
    outer, inner, present = place_keys(
        start, key, entry, cache.request, cache.pool_size, cache.page_tokens, CFG.mode, CFG.page_size
    )
    present &= (key < cache.end_key - start) & (key >= cache.first_key - start)
    target = stage + (in_block(key, vector) + share * BLOCK_BYTES)
    source = at(latent, (outer, inner)) + feature_offsets(64 * share + 8 * vector, latent.strides, CFG.lanes)
    for block in gl.static_range(0, CFG.latent // 64, SHARES):
        ahead = feature_offsets(gl.to_tensor(64 * block), latent.strides, CFG.lanes)
        copy_async(target + block * BLOCK_BYTES, source + ahead, present)
    if CFG.rope:
        source = at(rope, (outer, inner)) + feature_offsets(8 * vector, rope.strides, CFG.lanes)
        copy_async(target + CFG.latent // 64 * BLOCK_BYTES, source, present & (8 * vector < CFG.rope), share == 0)
    # The four keys of one thread's scores lie together.
    place = stage + presence_offset(CFG.latent, CFG.rope) + (key % 8 // 2 * 4 + key // 8 * 2 + key % 2)
    operands = [place, present.to(gl.int32), thread_numbers() & 0x87]
    ptx: gl.constexpr = "{.reg .pred first; setp.eq.u32 first, $3, 0; @first st.shared.u8 [$1], $2;}"
    gl.inline_asm_elementwise(ptx, "=r,r,r,r", operands, gl.int32, False, 1)
    commit_copies()
