"""A chunk's inputs in shared memory: where they lie, and how they are copied there.

A stage holds the keys and the queries, in swizzled blocks of 64 features; the squares of 16 of both matrices that reach
the diagonal; and each of the tokens' scalars in a row of its own. There are two stages. The values have one place
after those, since each warp reads its own as a chunk begins. So all of it takes 94 KiB.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.common.launch import SCALARS
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.gluon import shared_start, thread_numbers
from nibtile.runtime.kernels.warps import commit_copies, copy_async

CHUNK = gl.constexpr(64)
_SQUARES_BYTES = gl.constexpr(10 * 512)


class Sources(NamedTuple):
    """From the first token of a batch entry on, for one head."""

    q: gl.tuple
    k: gl.tuple
    v: gl.tuple
    matrices: gl.tensor
    scalars: gl.tensor


class Stage(NamedTuple):
    keys: gl.tensor
    queries: gl.tensor
    writing: gl.tensor  # or `solving`
    mixing: gl.tensor
    scalars: gl.tensor
    given: gl.tensor  # the warp's values


@gluon.constexpr_function
def _stage_bytes(block_k: int) -> int:
    return 256 * block_k + 2 * _SQUARES_BYTES.value + 1024


@gluon.constexpr_function
def shared_bytes(block_k: int) -> int:
    return 2 * _stage_bytes(block_k) + 8192


@gluon.jit
def stage_of(step: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    keys = shared_start() + (step & 1) * _stage_bytes(CFG.block_k)
    writing, values = keys + 256 * CFG.block_k, shared_start() + 2 * _stage_bytes(CFG.block_k)
    mixing, scalars = writing + _SQUARES_BYTES, writing + 2 * _SQUARES_BYTES
    return Stage(keys, keys + 128 * CFG.block_k, writing, mixing, scalars, values + thread_numbers() // 32 * 2048)


@gluon.jit
def in_square(row: gl.tensor, half: gl.tensor) -> gl.tensor:
    """Of 16 bytes, in a square of 16."""
    return (row // 8 * 2 + half) * 128 + (row % 8 ^ 4 * half) * 16


@gluon.jit
def _copy_rows(target: gl.tensor, x: gl.tuple, token: gl.tensor, count: gl.tensor, CFG: gl.constexpr) -> None:
    row, vector = thread_numbers() // 8, thread_numbers() % 8
    target += row * 128 + (vector ^ row % 8) * 16
    source = at(x, (0, token)) + (row.to(gl.int64) * x.strides[1] + 8 * vector)
    for each in gl.static_range(4):
        for block in gl.static_range(CFG.block_k // 64):
            exists = (row < count - 16 * each) & (64 * block + 8 * vector < CFG.K)
            copy_async(target + block * 8192 + each * 2048, source + (16 * each * x.strides[1] + 64 * block), exists)


@gluon.jit
def _copy_matrices(stage: gl.tuple, matrices: gl.tensor, count: gl.tensor, BOTH: gl.constexpr) -> None:
    """Two warps copy each, and take the squares in turn."""
    threads = thread_numbers()
    row, half, matrix, turn = threads % 32 // 2, threads % 2, threads // 64, threads // 32 % 2
    target = stage.writing + matrix * _SQUARES_BYTES + turn * 512 + in_square(row, half)
    for each in gl.static_range(5):
        number = 2 * each + turn
        down = (number >= 1).to(gl.int32) + (number >= 3).to(gl.int32) + (number >= 6).to(gl.int32)
        column = matrix * CHUNK + (number - down * (down + 1) // 2) * 16 + 8 * half
        source = matrices + ((16 * down + row) * 2 * CHUNK + column)
        copy_async(target + each * 1024, source, 16 * down + row < count, True if BOTH else matrix == 0)


@gluon.jit
def copy_chunk(
    stage: gl.tuple,
    sources: gl.tuple,
    token: gl.tensor,
    count: gl.tensor,
    first_value: gl.tensor,
    QUERIES: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """Of `count` tokens, and zeros for the rest. `mixing` goes with the QUERIES."""
    threads, token = thread_numbers(), token.to(gl.int64)
    _copy_rows(stage.keys, sources.k, token, count, CFG)
    if QUERIES:
        _copy_rows(stage.queries, sources.q, token, count, CFG)
    _copy_matrices(stage, sources.matrices + token * (2 * CHUNK), count, QUERIES)
    for each in gl.static_range(2):
        row = 32 * each + threads // SCALARS
        target = stage.scalars + threads % SCALARS * 256 + 4 * row
        copy_async(target, sources.scalars + token * SCALARS + (128 * each + threads), row < count, True, 4)

    row, value = threads % 32 // 2, first_value + threads // 32 * 16 + threads % 2 * 8
    source = at(sources.v, (0, token)) + (row.to(gl.int64) * sources.v.strides[1] + value)
    for each in gl.static_range(4):
        exists = (row < count - 16 * each) & (value < CFG.V)
        copy_async(
            stage.given + in_square(row, threads % 2) + 512 * each, source + 16 * each * sources.v.strides[1], exists
        )
    commit_copies()
