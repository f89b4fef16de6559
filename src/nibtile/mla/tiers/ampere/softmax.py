"""The online softmax of a warp's 8 rows, and what the warps hand each other through shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.tiers.ampere.keys import presence_offset
from nibtile.mla.tiers.ampere.products import own_row
from nibtile.runtime.kernels.gluon import shared_start, special_register, thread_numbers, warp_all
from nibtile.runtime.kernels.warps import barrier_among, from_partner, load_shared, pack, store_shared, unpack, upto

# A row keeps its shift until a score passes that by this many powers of two. So the accumulator is seldom rescaled.
_SLACK = gl.constexpr(8.0)
# For each warp: its partial scores, then its weights and its rows' factors, for even and for odd tiles.
EXCHANGE_BYTES = gl.constexpr(512 + 2 * 288)


class Row(NamedTuple):
    """The shift, and a thread's sums of the weights as they are and as they are rounded."""

    shift: gl.tensor
    exact: gl.tensor
    rounded: gl.tensor


@gluon.jit
def weights_of(exchange: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return exchange + (512 + (tile & 1) * 288) * gl.num_warps()


@gluon.jit
def _factors(weights: gl.tensor) -> gl.tensor:
    return weights + 256 * gl.num_warps()


@gluon.jit
def publish(weights: gl.tensor, pairs: gl.tuple, factor: gl.tensor) -> None:
    """The weights go as B fragments."""
    store_shared(weights + 8 * thread_numbers(), pairs)
    store_shared(_factors(weights) + 4 * own_row(), (factor,), thread_numbers() % 4 == 0)


@gluon.jit
def all_shifts_stay(weights: gl.tensor) -> gl.tensor:
    """A scalar to Triton, so that a warp can branch on it."""
    factors = load_shared(_factors(weights) + (special_register("laneid") & 4 * gl.num_warps() - 1) * 8, 2, gl.float32)
    return warp_all((factors[0] == 1.0) & (factors[1] == 1.0))


@gluon.jit
def rescaled(acc: gl.tuple, weights: gl.tensor) -> gl.tuple:
    TILES: gl.constexpr = len(acc) // gl.num_warps()
    first = _factors(weights) + thread_numbers() % 4 * 8
    factors = [load_shared(first + 32 * group, 2, gl.float32) for group in upto(gl.num_warps())]
    return [[acc[tile][each] * factors[tile // TILES][each % 2] for each in upto(4)] for tile in upto(len(acc))]


@gluon.jit
def give_scores(partial: gl.tuple, exchange: gl.tensor) -> gl.tuple:
    """Half go to the pair's other warp. Returns the thread's own row's."""
    store_shared(exchange + 16 * (thread_numbers() ^ 32), partial[0][2:] + partial[1][2:])
    return partial[0][:2] + partial[1][:2]


@gluon.jit
def take_scores(
    own: gl.tuple, exchange: gl.tensor, stage: gl.tensor, visible: gl.tensor, log2_scale: gl.tensor, CFG: gl.constexpr
) -> gl.tuple:
    """With the keys from 4l on, in log2 units. A causal row sees the tile's keys up to `visible`."""
    barrier_among(2)
    lane, taken = thread_numbers() % 4, load_shared(exchange + 16 * thread_numbers(), 4, gl.float32)
    presence = load_shared(shared_start() + stage + presence_offset(CFG.latent, CFG.rope) + 4 * lane, 1)[0]
    scores: gl.tuple = ()
    for each in gl.static_range(4):
        counts = presence & 1 << 8 * each != 0
        if CFG.causal:
            counts &= each <= visible - 4 * lane
        scores += (gl.where(counts, (own[each] + taken[each]) * log2_scale, -float("inf")),)
    return scores


@gluon.jit
def softmax(scores: gl.tuple, row: gl.tuple, DTYPE: gl.constexpr) -> tuple[gl.tuple, gl.tuple, gl.tensor]:
    """The row after this tile, and what to `publish`."""
    largest = gl.maximum(gl.maximum(scores[0], scores[1]), gl.maximum(scores[2], scores[3]))
    for bit in gl.static_range(2):
        largest = gl.maximum(largest, from_partner(largest, 1 << bit))
    moves = largest > row.shift + _SLACK
    factor, shift = gl.where(moves, gl.exp2(row.shift - largest), 1.0), gl.where(moves, largest, row.shift)
    weights = [gl.exp2(score - gl.where(shift == -float("inf"), 0.0, shift)) for score in scores]
    pairs = pack(weights[0], weights[1], DTYPE), pack(weights[2], weights[3], DTYPE)
    rounded = unpack(pairs[0], DTYPE) + unpack(pairs[1], DTYPE)
    return Row(shift, row.exact * factor + _sum(weights), row.rounded * factor + _sum(rounded)), pairs, factor


@gluon.jit
def _sum(four: gl.tuple) -> gl.tensor:
    return (four[0] + four[1]) + (four[2] + four[3])
