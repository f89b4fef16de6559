"""The shared memory of `gradients.py`, and how a warp reads it.

The chunk's queries and keys come first. Then a ring has three stages, each with 16 values of dO, dV, U and V and of
both states. After a head's last step, that stage holds its D and M. Last come rows of 64 floats, one for each token.
Warp `4 * half + band` has 16 tokens, and half of the features.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.tiers.ampere.products import lane_place
from nibtile.gdn.tiers.ampere.stages import in_block, in_square
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.gluon import shared_start
from nibtile.runtime.kernels.warps import (
    commit_copies,
    copy_async,
    fresh_threads,
    ldmatrix,
    load_shared,
    quad_sum,
    store_shared,
    upto,
)

QUERIES, KEYS, _RING, _STAGE, _ROWS = map(gl.constexpr, (0, 2**14, 2**15, 2**14, 5 * 2**14))
D_OUT, D_V, UPDATES, VALUES = map(gl.constexpr, range(4))
# The rows, after the WY terms' four scalars. From FACTORS on there is one for each half, and COLUMNS has one a warp.
LOGS, STRENGTHS, OWN, CARRIED, FACTORS, READ, BY_KEY, WRITES, PASSING, COLUMNS = map(
    gl.constexpr, (*range(4, 8), *range(8, 20, 2))
)
SHARED_BYTES = gl.constexpr(_ROWS + 256 * (COLUMNS + 8))


class Sources(NamedTuple):
    """A thread's at the first step. The first half copies dO, U and S, and the second dV, V and dS'."""

    gradient: gl.tensor
    value: gl.tensor
    state: gl.tensor
    count: gl.tensor  # of tokens


@gluon.jit
def band_and_half() -> tuple[gl.tensor, gl.tensor]:
    threads = fresh_threads()
    return threads >> 5 & 3, threads >> 7


@gluon.jit
def stage_of(number: gl.tensor) -> gl.tensor:
    return shared_start() + _RING + number % 3 * _STAGE


@gluon.jit
def token_row(number: gl.tensor) -> gl.tensor:
    return shared_start() + _ROWS + 256 * number


@gluon.jit
def park(numbers: gl.tuple) -> None:
    """Four scalars, behind the warps' sums in CARRIED. In registers, they and their offsets would spill."""
    store_shared(token_row(CARRIED) + 32, [each.to(gl.int32) for each in numbers], fresh_threads() == 0)


@gluon.jit
def parked() -> gl.tuple:
    return [each.to(gl.int64) for each in load_shared(token_row(CARRIED) + 32, 4)]


@gluon.jit
def own_token() -> gl.tensor:
    """The first of the thread's two, which are 8 apart."""
    return band_and_half()[0] * 16 + fresh_threads() % 32 // 4


@gluon.jit
def load_own(number: gl.tensor) -> gl.tuple:
    return [load_shared(token_row(number) + 4 * own_token() + 32 * each, 1, gl.float32)[0] for each in upto(2)]


@gluon.jit
def store_own(number: gl.tensor, sums: gl.tuple, wanted: gl.tensor = True) -> None:
    """The two tokens' sums over their lanes."""
    for each in gl.static_range(2):
        place = token_row(number) + 4 * own_token() + 32 * each
        store_shared(place, (quad_sum(sums[each]),), (fresh_threads() % 4 == 0) & wanted)


@gluon.jit
def read_square(
    matrix: gl.tensor, down: gl.tensor, across: gl.tensor, DOWN_FIRST: gl.constexpr, TRANSPOSED: gl.constexpr
) -> gl.tuple:
    """Of 16, from swizzled blocks of 64 by 64."""
    row, half = lane_place(DOWN_FIRST)
    return ldmatrix(matrix + (down * 2048 + across // 4 * 8192 + in_block(row, across % 4 * 2 + half)), TRANSPOSED)


@gluon.jit
def copy_rows(target: gl.tensor, x: gl.tuple, count: gl.tensor, CFG: gl.constexpr) -> None:
    """The chunk's queries or keys."""
    vector = fresh_threads() % 8
    for start in gl.static_range(0, 64, 32):
        row = start + fresh_threads() // 8
        for block in gl.static_range(CFG.block_k // 64):
            exists = (row < count) & (64 * block + 8 * vector < CFG.K)
            copy_async(target + block * 8192 + in_block(row, vector), at(x, (0, row)) + 8 * vector + 64 * block, exists)


@gluon.jit
def sources_of(dense: gl.tuple, v: gl.tuple, states: gl.tensor, count: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """`dense` is dO, dV and U. All start at the chunk's first token and the key head's first value head."""
    own, half = fresh_threads() % 128, fresh_threads() // 128
    offset = (own // 2).to(gl.int64) * (CFG.heads * CFG.V) + own % 2 * 8
    value = gl.where(half == 0, dense[2] + offset, at(v, (0, own // 2)) + own % 2 * 8)
    state = states + ((half * CFG.V + own // 8) * CFG.K + own % 8 * 8)
    return Sources(gl.where(half == 0, dense[0], dense[1]) + offset, value, state, count)


@gluon.jit
def copy_step(sources: gl.tuple, number: gl.tensor, head_stride: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Returns the next one's sources. Steps count on from one head to the next. `head_stride` is v's."""
    STEPS: gl.constexpr = CFG.V // 16
    gradient, value, state, count = sources
    own, half, stage = fresh_threads() % 128, fresh_threads() // 128, stage_of(number)
    target = stage + (half * 2048 + own // 32 * 512 + in_square(own // 2 % 16, own % 2))
    copy_async(target, gradient, own // 2 < count)
    copy_async(target + 4096, value, own // 2 < count)
    target = stage + (half * 4096 + in_block(own // 8, own % 8)) + 8192
    for block in gl.static_range(CFG.block_k // 64):
        copy_async(target + block * 2048, state + 64 * block, (count > 0) & (64 * block + own % 8 * 8 < CFG.K))
    commit_copies()

    ends_head, count = number % STEPS == STEPS - 1, gl.where(number + 1 < CFG.group * STEPS, count, 0)
    value += gl.where(ends_head & (half == 1), head_stride - CFG.V, 0)
    return Sources(gradient + 16, value + 16, state + gl.where(ends_head, CFG.V + 16, 16) * CFG.K, count)
