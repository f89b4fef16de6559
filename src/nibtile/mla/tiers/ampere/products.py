"""The two products of `attention.py`, and the queries that stay in registers for the first."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.common.features import feature_offsets
from nibtile.mla.tiers.ampere.keys import BLOCK_BYTES
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.gluon import thread_numbers
from nibtile.runtime.kernels.warps import (
    flattened,
    ldmatrix,
    load_16_bytes,
    load_shared,
    mma,
    store_shared,
    upto,
    zero_accumulators,
)


@gluon.jit
def own_row(OTHER: gl.constexpr = 0) -> gl.tensor:
    """Of the tile: the one whose softmax the thread takes part in, or the one that it leaves to the OTHER warp."""
    return (thread_numbers() // 32 ^ OTHER) * 8 + thread_numbers() % 32 // 4


@gluon.jit
def _fragments(q: gl.tuple, tile: gl.tuple, features: gl.tensor, WIDTH: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """Two A fragments. The order of features is free if the keys share it, so a thread takes eight neighbours."""
    batch, first_row, end_row = tile
    rows: gl.tuple = ()
    for other in gl.static_range(2):
        row = first_row + own_row(other)
        source = at(q, (batch, row // CFG.heads, row % CFG.heads)) + feature_offsets(features, q.strides, CFG.lanes)
        rows += (load_16_bytes(source, (row < end_row) & (features < WIDTH)),)
    return [(rows[0][2 * each], rows[1][2 * each], rows[0][2 * each + 1], rows[1][2 * each + 1]) for each in upto(2)]


@gluon.jit
def load_queries(q_latent: gl.tuple, q_rope: gl.tuple, tile: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """For 16 rows, each of a pair of warps has half of every block's features."""
    features = (thread_numbers() & 32) + thread_numbers() % 4 * 8
    queries = [_fragments(q_latent, tile, features + 64 * each, CFG.latent, CFG) for each in upto(CFG.latent // 64)]
    if CFG.rope:
        queries += (_fragments(q_rope, tile, features, CFG.rope, CFG),)
    return queries


@gluon.jit
def _own_slot(parking: gl.tensor, block: gl.constexpr, fragment: gl.constexpr) -> gl.tensor:
    return parking + 16 * thread_numbers() + 512 * gl.num_warps() * (2 * block + fragment)


@gluon.jit
def park(queries: gl.tuple, parking: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Moves the first blocks to shared memory, and returns the others."""
    for block in gl.static_range(CFG.parked):
        for each in gl.static_range(2):
            store_shared(_own_slot(parking, block, each), queries[block][each])
    return queries[CFG.parked :]


@gluon.jit
def with_parked(queries: gl.tuple, parking: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    for block in gl.static_range(CFG.parked):
        queries = ([load_shared(_own_slot(parking, CFG.parked - 1 - block, each), 4) for each in upto(2)],) + queries
    return queries


@gluon.jit
def partial_scores(queries: gl.tuple, first: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """An accumulator for each 8 keys. A load's two products sum apart, or the second would wait for the first."""
    sums = zero_accumulators(4)
    for block in gl.static_range(len(queries)):
        keys = flattened([load_shared(first + block * BLOCK_BYTES + each * 1024, 4) for each in upto(2)])
        sums = [mma(sums[each], queries[block][each % 2], keys[2 * each : 2 * each + 2], DTYPE) for each in upto(4)]
    return [[sums[2 * tile][each] + sums[2 * tile + 1][each] for each in upto(4)] for tile in upto(2)]


@gluon.jit
def add_values(acc: gl.tuple, first: gl.tensor, weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """Onto the transposed result. A warp has all rows of its values. Accumulators go by 8 rows, then by 16 values."""
    TILES: gl.constexpr = len(acc) // gl.num_warps()
    values = [ldmatrix((first ^ tile % 4 * 32) + tile // 4 * BLOCK_BYTES, True) for tile in upto(TILES)]
    summed: gl.tuple = ()
    for group in gl.static_range(gl.num_warps()):
        own = load_shared(weights + thread_numbers() % 32 * 8 + 256 * group, 2)
        summed += [mma(acc[group * TILES + each], values[each], own, DTYPE) for each in upto(TILES)]
    return summed
