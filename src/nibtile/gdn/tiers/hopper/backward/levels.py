"""Backpropagating through the levels of `gdn.common.channels`, from the whole chunk down to single tokens.

Three accumulators `[channel, token]` hold the gradients of the decayed queries, of the rows' keys and of the columns'
keys. A level's vectors are those of the level below times the decay over the neighbouring half. So going down scales
each accumulator by that decay, and the scaled sums are just what passes that half's gates: no gradient is a difference.
Then wgmma adds the level's own pairs.

Tokens are `interleaved`, so a thread has 16 consecutive ones of two channels, and four lanes have all 64. A tensor is
taken apart into those 16 *slots*, each `[channel, lane]`. Levels 0 to 3 then need no other thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from nibtile.gdn.tiers.hopper.backward.producer import WIDTH
from nibtile.gdn.tiers.hopper.tiles import (
    CHUNK,
    SWIZZLED,
    as_operand_a,
    fence_and_sync,
    in_shared,
    interleaved,
    vector_layout,
)
from nibtile.runtime.kernels.gluon import IN_ORDER, barrier, in_pairs, opaque_zero, pinned, run_ptx

BY_CHANNEL = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, CHUNK.value, 16]))
_SLOTS = gl.constexpr(16)
_RUNS = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [8, 1], [1, 0]))
_RUNS_IN_SHARED = gl.constexpr(gl.SwizzledSharedLayout(4, 1, 8, [1, 0]))


@gluon.jit
def _slots(block: gl.tensor) -> gl.tuple:
    parts: gl.tuple = (block.to(gl.float32).reshape([WIDTH, 2, 2, 2, 4, 2]).permute((0, 4, 1, 2, 3, 5)),)
    for _ in gl.static_range(4):
        halves = [gl.split(each) for each in parts]
        parts = [each[0] for each in halves] + [each[1] for each in halves]
    return parts


@gluon.jit
def _whole(slots: gl.tuple) -> gl.tensor:
    for _ in gl.static_range(4):
        joined: gl.tuple = ()
        for each in gl.static_range(len(slots) // 2):
            joined += (gl.join(slots[each], slots[each + len(slots) // 2]),)
        slots = joined
    return gl.convert_layout(slots[0].permute((0, 2, 3, 4, 1, 5)).reshape([WIDTH, CHUNK]), BY_CHANNEL, True)


@gluon.jit
def _since(decays: gl.tuple, first: gl.tensor) -> gl.tuple:
    """From `first` through each token's gate."""
    made: gl.tuple = (first * decays[0],)
    for each in gl.static_range(1, len(decays)):
        made += (made[each - 1] * decays[each],)
    return made


@gluon.jit
def _until(decays: gl.tuple, last: gl.tensor) -> gl.tuple:
    """From after each token's gate through `last`."""
    made: gl.tuple = (last,)
    for each in gl.static_range(1, len(decays)):
        made = (made[0] * decays[len(decays) - each],) + made
    return made


@gluon.jit
def _down(sums: gl.tuple, vectors: gl.tuple, factors: gl.tuple, decay: gl.tensor) -> gl.tuple:
    """Some slots' `sums` past a `decay`, the level's operands, and the gradient of that decay's log."""
    scaled, operands, passing = [each * decay for each in sums], [], -0.0
    for each in gl.static_range(len(sums)):
        operands += [vectors[each] * factors[each]]
        passing += operands[each] * scaled[each]
    return scaled, operands, pinned(passing)


@gluon.jit
def _from_lane(values: gl.tensor, lanes: gl.tensor) -> gl.tensor:
    return gl.gather(values, lanes.broadcast_to(values.shape), 1)


@gluon.jit
def _across_lanes(
    sums: gl.tuple, vectors: gl.tuple, decays: gl.tuple, d_gate: gl.tuple, LEVEL: gl.constexpr
) -> gl.tuple:
    """Levels 4 and 5. Operands are zero in the lanes of the other half."""
    lanes = gl.arange(0, 4, gl.SliceLayout(0, decays[0].type.layout))[None, :]
    own, is_odd = _since(decays, 1.0)[_SLOTS - 1], lanes % 2 == 1
    beside, is_later = _from_lane(own, lanes ^ 1), lanes >> LEVEL - 4 & 1 == 1
    other = beside if LEVEL == 4 else _from_lane(own * beside, lanes ^ 2)
    since = _since(decays, gl.where(is_later, gl.where(is_odd & (LEVEL == 5), beside, 1.0), 0.0))
    until = _until(decays, gl.where(is_later, 0.0, gl.where(is_odd | (LEVEL == 4), 1.0, beside)))
    by_rows = [_down(sums[each], vectors[each], since, gl.where(is_later, other, 1.0)) for each in (0, 1)]
    found = by_rows[0], by_rows[1], _down(sums[2], vectors[1], until, gl.where(is_later, 1.0, other))
    passing = found[0][2] + found[1][2] + found[2][2]
    if LEVEL == 5:
        passing += _from_lane(passing, lanes ^ 1)
    passing = _from_lane(passing, lanes ^ (1 << LEVEL - 4))
    return [each[0] for each in found], [each[1] for each in found], [each + passing for each in d_gate]


@gluon.jit
def _within_lanes(
    sums: gl.tuple, vectors: gl.tuple, decays: gl.tuple, d_gate: gl.tuple, HALF: gl.constexpr
) -> gl.tuple:
    """The levels whose halves have 1 to 8 tokens."""
    one = gl.full(decays[0].shape, 1.0, gl.float32, decays[0].type.layout)
    given = sums[0], sums[1], sums[2], vectors[0], vectors[1], decays, d_gate
    nothing, gates = [one - one for _ in decays[:HALF]], []
    scaled: gl.tuple = [], [], []
    operands = scaled
    for first in gl.static_range(0, _SLOTS, 2 * HALF):
        earlier = [each[first : first + HALF] for each in given]
        later = [each[first + HALF : first + 2 * HALF] for each in given]
        since, until = _since(later[5], one), _until(earlier[5], one)
        queries = _down(later[0], later[3], since, until[0] * decays[first])
        keys = _down(later[1], later[4], since, until[0] * decays[first])
        columns = _down(earlier[2], earlier[4], until, since[HALF - 1])
        scaled = (
            scaled[0] + earlier[0] + queries[0],
            scaled[1] + earlier[1] + keys[0],
            scaled[2] + columns[0] + later[2],
        )
        operands = (
            operands[0] + nothing + queries[1],
            operands[1] + nothing + keys[1],
            operands[2] + columns[1] + nothing,
        )
        gates += [each + (queries[2] + keys[2]) for each in earlier[6]] + [each + columns[2] for each in later[6]]
    return scaled, operands, gates


@gluon.jit
def _add_neighbours(sums: gl.tuple, operands: gl.tuple, weights: gl.tuple) -> gl.tuple:
    """Level 0, which has too few pairs for wgmma."""
    asked, recalled, leaving = [], [], []
    for even in gl.static_range(0, _SLOTS, 2):
        pull, pair, column = weights[even], weights[even + 1], operands[2][even]
        asked += [sums[0][even], sums[0][even + 1] + pair * column]
        recalled += [sums[1][even], sums[1][even + 1] + pull * column]
        leaving += [sums[2][even] + pair * operands[0][even + 1] + pull * operands[1][even + 1], sums[2][even + 1]]
    return _whole(asked), _whole(recalled), _whole(leaving)


@gluon.jit
def row_totals(parts: gl.shared_memory_descriptor) -> gl.tensor:
    """Of `row_parts`, for each column of an accumulator."""
    nothing = gl.zeros([CHUNK], gl.float32, gl.SliceLayout(0, BY_CHANNEL))
    both = parts.load(gl.join(nothing, nothing).permute((1, 0)).type.layout)
    return gl.convert_layout(gl.sum(both, 0), gl.SliceLayout(0, BY_CHANNEL), True)


@gluon.jit
def transposed_tile(tile: gl.shared_memory_descriptor) -> gl.tensor:
    return tile.permute((1, 0)).load(BY_CHANNEL)


@gluon.jit
def _store_terms(terms: gl.shared_memory_descriptor, weights: gl.tensor, meet: gl.tensor) -> None:
    """The weights of the pairs that `meet`, as the sum of two bf16 tiles."""
    high = weights.to(gl.bfloat16)
    terms.index(0).store(gl.where(meet, high, 0.0))
    terms.index(1).store(gl.where(meet, (weights - high).to(gl.bfloat16), 0.0))


@gluon.jit
def shared_weights(weights: gl.tensor, apart: gl.tensor) -> gl.tuple:
    """The top level's terms, and the lower levels' weights. `apart` is the xor of a row's and a column's token.

    Those levels have only one run of four among every eight columns, so they fit in half a tile.
    """
    terms, is_top = gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, CHUNK], SWIZZLED), apart >= CHUNK // 2
    _store_terms(terms, weights, is_top)
    lower = gl.sum(gl.where(is_top, 0.0, weights).reshape([CHUNK, 8, 2, 4]), 2)
    return terms, in_shared(lower.reshape([CHUNK, CHUNK // 2]), _RUNS_IN_SHARED)


@gluon.jit
def _mask_into(terms: gl.shared_memory_descriptor, lower: gl.shared_memory_descriptor, LEVEL: gl.constexpr) -> None:
    """Keeps the pairs that meet in the level. Two neighbouring columns always do so together."""
    LAYOUT: gl.constexpr = vector_layout(CHUNK, 8)
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT))[:, None] + opaque_zero()
    columns = gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))[None, :] & ~1
    runs = lower.load(_RUNS).reshape([CHUNK, 8, 4])
    weights = gl.convert_layout(gl.join(runs, runs).permute((0, 1, 3, 2)).reshape([CHUNK, CHUNK]), LAYOUT, True)
    _store_terms(terms, weights, (interleaved(rows) ^ interleaved(columns)) >> LEVEL == 1)


@gluon.jit
def through_levels(
    sums: gl.tuple,
    tiles: gl.tuple,
    decays: gl.tensor,
    weights: gl.tuple,
    neighbours: gl.shared_memory_descriptor,
    carried: gl.tensor,
) -> gl.tuple:
    """Returns the gradients of the queries, of the rows' keys, of the columns' keys and of the gate.

    `sums` are the first three for the `Decayed` vectors, `tiles` are q and k, and `carried` is each channel's S.dS'.
    `weights` are the `shared_weights` of the gradient of the queries' products below the diagonal, and the keys' above.
    `neighbours` are the `row_parts` of those that belong to level 0.
    """
    decay, terms = _slots(decays), weights[0]
    whole, lanes = _since(decay, 1.0)[_SLOTS - 1], gl.arange(0, 4, gl.SliceLayout(0, decay[0].type.layout))[None, :]
    whole *= _from_lane(whole, lanes ^ 1)
    whole *= (
        _from_lane(whole, lanes ^ 2) * gl.convert_layout(carried, gl.SliceLayout(1, whole.type.layout), True)[:, None]
    )
    d_gate = [whole for _ in decay]
    for turn in gl.static_range(5):
        if turn > 0:
            barrier()  # the other warpgroup's products read the terms too
            _mask_into(terms, weights[1], 5 - turn)
        apart, vectors = [_slots(each) for each in sums], [_slots(transposed_tile(each)) for each in tiles]
        decay = [pinned(each) for each in decay]  # or one level's products would be kept for the next
        if turn < 2:
            apart, operands, d_gate = _across_lanes(apart, vectors, decay, d_gate, 5 - turn)
        else:
            apart, operands, d_gate = _within_lanes(apart, vectors, decay, d_gate, 32 >> turn)
        sums = [pinned(_whole(each)) for each in apart]
        queries, keys, earlier = [
            in_pairs(as_operand_a(_whole(each).to(gl.bfloat16), BY_CHANNEL), False) for each in operands
        ]
        run_ptx(IN_ORDER)
        fence_and_sync()
        for term in gl.static_range(2):  # with both in flight, ptxas would serialise every wgmma
            tile = terms.index(term)
            asking = warpgroup_mma(earlier, tile.permute((1, 0)), sums[0], is_async=True)
            recalling = warpgroup_mma(earlier, tile, sums[1], is_async=True)
            leaving = warpgroup_mma(queries, tile, sums[2], is_async=True)
            leaving = warpgroup_mma(keys, tile.permute((1, 0)), leaving, is_async=True)
            sums = warpgroup_mma_wait(0, deps=[asking, recalling, leaving])
        run_ptx(IN_ORDER)

    query, key = transposed_tile(tiles[0]), transposed_tile(tiles[1])
    apart, operands, d_gate = _within_lanes(
        [_slots(each) for each in sums], (_slots(query), _slots(key)), decay, d_gate, 1
    )
    sums = _add_neighbours(apart, operands, _slots(row_totals(neighbours)[None, :].broadcast_to(decays.shape)))
    asked, recalled = sums[0] * _whole(decay), sums[1] * _whole(decay)
    return asked, recalled, sums[2], pinned(_whole(d_gate) + asked * query + recalled * key)
