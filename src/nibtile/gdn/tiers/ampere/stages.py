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


class Chunk(NamedTuple):
    step: gl.tensor  # which sets its stage
    token: gl.tensor
    count: gl.tensor  # of the tokens from there on. The others become zeros.
    first_value: gl.tensor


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
def in_block(row: gl.tensor, vector: gl.tensor) -> gl.tensor:
    """Of 16 bytes, among rows of 64 features."""
    return row * 128 + (vector ^ row % 8) * 16


@gluon.jit
def in_square(row: gl.tensor, half: gl.tensor) -> gl.tensor:
    """Of 16 bytes, in a square of 16."""
    return (row // 8 * 2 + half) * 128 + (row % 8 ^ 4 * half) * 16


@gluon.jit
def _copy_rows(target: gl.tensor, x: gl.tuple, chunk: gl.tuple, QUARTER: gl.constexpr, CFG: gl.constexpr) -> None:
    row, vector = thread_numbers() // 8, thread_numbers() % 8
    target += in_block(row, vector)
    source = at(x, (0, chunk.token)) + (row.to(gl.int64) * x.strides[1] + 8 * vector)
    for block in gl.static_range(CFG.block_k // 64):
        exists = (row < chunk.count - 16 * QUARTER) & (64 * block + 8 * vector < CFG.K)
        copy_async(target + block * 8192 + QUARTER * 2048, source + (16 * QUARTER * x.strides[1] + 64 * block), exists)


@gluon.jit
def _copy_square(stage: gl.tuple, matrices: gl.tensor, chunk: gl.tuple, TURN: gl.constexpr, BOTH: gl.constexpr) -> None:
    """Two warps copy each matrix, in five turns."""
    threads = thread_numbers()
    row, half, matrix, number = threads % 32 // 2, threads % 2, threads // 64, 2 * TURN + threads // 32 % 2
    down = (number >= 1).to(gl.int32) + (number >= 3).to(gl.int32) + (number >= 6).to(gl.int32)
    column = matrix * CHUNK + (number - down * (down + 1) // 2) * 16 + 8 * half
    source = matrices + chunk.token.to(gl.int64) * (2 * CHUNK) + ((16 * down + row) * 2 * CHUNK + column)
    target = stage.writing + (matrix * _SQUARES_BYTES + number * 512 + in_square(row, half))
    copy_async(target, source, 16 * down + row < chunk.count, True if BOTH else matrix == 0)


@gluon.jit
def copy_quarter(
    sources: gl.tuple, chunk: gl.tuple, QUARTER: gl.constexpr, QUERIES: gl.constexpr, CFG: gl.constexpr
) -> None:
    """All at once, a chunk's copies would stall each tensor core's only warp. `mixing` goes with the QUERIES."""
    threads, stage = thread_numbers(), stage_of(chunk.step, CFG)
    _copy_rows(stage.keys, sources.k, chunk, QUARTER, CFG)
    if QUERIES:
        _copy_rows(stage.queries, sources.q, chunk, QUARTER, CFG)
    row, value = threads % 32 // 2, chunk.first_value + threads // 32 * 16 + threads % 2 * 8
    source = at(sources.v, (0, chunk.token)) + (row.to(gl.int64) * sources.v.strides[1] + value)
    exists = (row < chunk.count - 16 * QUARTER) & (value < CFG.V)
    copy_async(
        stage.given + in_square(row, threads % 2) + 512 * QUARTER, source + 16 * QUARTER * sources.v.strides[1], exists
    )

    _copy_square(stage, sources.matrices, chunk, QUARTER, QUERIES)
    if QUARTER < 2:
        token = 32 * QUARTER + threads // SCALARS
        scalars = sources.scalars + chunk.token.to(gl.int64) * SCALARS + (128 * QUARTER + threads)
        copy_async(stage.scalars + threads % SCALARS * 256 + 4 * token, scalars, token < chunk.count, True, 4)
    if QUARTER == 3:
        _copy_square(stage, sources.matrices, chunk, 4, QUERIES)
        commit_copies()


@gluon.jit
def copy_chunk(sources: gl.tuple, chunk: gl.tuple, QUERIES: gl.constexpr, CFG: gl.constexpr) -> None:
    for quarter in gl.static_range(4):
        copy_quarter(sources, chunk, quarter, QUERIES, CFG)
