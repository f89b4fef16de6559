"""What the WY kernel does first for KDA: the decayed vectors, and their cosines by the levels of `gdn.common.channels`.

A warp has 16 tokens, and goes through the channels in *slabs* of 32. A thread has 8 channels of a *pair* of adjacent
tokens, so level 0 needs no other thread. A tensor here is `[warp, pair, channel]`, for the even or for the odd tokens.
As `mma.sync` sees them, the even tokens are rows 0 to 7 and the odd ones 8 to 15. Tiles keep that order to the end.

Each level's factors are the last one's times the decay over the neighbouring half, which a shuffle brings. So a level
costs one exponential for a pair, and nothing is ever divided or subtracted. Levels 1 to 3 stay in the warp, on
`mma.sync`. What is left pairs one warp's rows with another's columns, and goes through shared memory to wgmma.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from nibtile.gdn.common.channels import KEYS, QUERIES, RISING_LOG, WRITTEN, bias_of, channel_logs, rate_of
from nibtile.gdn.common.gates import EPSILON
from nibtile.gdn.tiers.hopper.inverse import BLOCK, SQUARES, diagonal_squares, within_squares
from nibtile.gdn.tiers.hopper.tiles import (
    BY_THREAD,
    CHUNK,
    SWIZZLED,
    UNSWIZZLED,
    acc_layout,
    as_operand_a,
    fence_and_sync,
    in_shared,
    vector_layout,
)
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.gluon import IN_ORDER, barrier, cp_async, in_pairs, pinned, prefetch, run_ptx

_SLAB = gl.constexpr(32)
_IN_SLABS = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16, rank=2))
_PAIRS = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 8, 4], [4, 1, 1], [2, 1, 0]))
_BY_WARP = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))  # [warp, channel], one to a thread
_CHANNELS = gl.constexpr(gl.SliceLayout(0, gl.SliceLayout(1, _PAIRS.value)))
_NARROW = gl.constexpr(acc_layout(16))


class Slabs(NamedTuple):
    """Each is `[slab, 64, 32]`. The first two come as q and k, and then hold fp16 like the third."""

    queries: gl.shared_memory_descriptor  # unit vectors, decayed from their warp's first token
    keys: gl.shared_memory_descriptor
    columns: gl.shared_memory_descriptor  # unit keys, decayed to their warp's last token


@gluon.jit
def slabs_async(x: gl.tuple, count: gl.tensor, K: gl.constexpr, BLOCK_K: gl.constexpr) -> gl.shared_memory_descriptor:
    SLABS: gl.constexpr = BLOCK_K // _SLAB
    tile = gl.allocate_shared_memory(gl.bfloat16, [SLABS, CHUNK, _SLAB], _IN_SLABS)
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, vector_layout(_SLAB)))[:, None]
    channels = gl.arange(0, _SLAB, gl.SliceLayout(0, vector_layout(_SLAB)))[None, :]
    tokens = (rows & 48) + rows % 8 * 2 + rows // 8 % 2
    for slab in gl.static_range(SLABS):
        cp_async(
            tile.index(slab),
            at(x, (0, tokens, 0, channels)) + slab * _SLAB,
            (tokens < count) & (channels + slab * _SLAB < K),
        )
    async_copy.commit_group()
    return tile


@gluon.jit
def prefetch_gates(g: gl.tuple, count: gl.tensor, K: gl.constexpr) -> None:
    """Two threads ask for a token's lines."""
    LINE: gl.constexpr = 1024 // g.ptr.dtype.element_ty.primitive_bitwidth
    threads = gl.arange(0, 2 * CHUNK, BY_THREAD)
    for start in gl.static_range(0, K, 2 * LINE):
        channels = start + threads % 2 * LINE
        prefetch(at(g, (0, threads // 2, 0, channels)), (threads // 2 < count) & (channels < K), 1)


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """The index of one of the three axes."""
    if AXIS == 2:
        return gl.arange(0, SIZE, _CHANNELS)[None, :][:, None, :]
    else:
        index = gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, gl.SliceLayout(2, _PAIRS)))
        return gl.expand_dims(index, 1 - AXIS)[:, :, None]


@gluon.jit
def _stacked(upper: gl.tensor, lower: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.join(upper, lower).permute((0, 3, 1, 2)).reshape([4, 16, _SLAB]), _PAIRS, True)


@gluon.jit
def _unstacked(rows: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return gl.split(rows.reshape([4, 2, 8, rows.shape[2]]).permute((0, 2, 3, 1)))


@gluon.jit
def _read(tile: gl.shared_memory_descriptor) -> gl.tensor:
    rows = tile.load(gl.zeros([4, 16, _SLAB], gl.int32, _PAIRS).reshape([CHUNK, _SLAB]).type.layout)
    return gl.convert_layout(rows.reshape([4, 16, _SLAB]), _PAIRS, True)


@gluon.jit
def _even_and_odd(rows: gl.tensor) -> gl.tuple:
    return [gl.convert_layout(each, _PAIRS, True) for each in _unstacked(rows)]


@gluon.jit
def _for_both(factor: gl.tensor) -> gl.tensor:
    rounded = in_pairs(factor.to(gl.float16))
    return _stacked(rounded, rounded)


@gluon.jit
def _meet(rows: gl.tensor, columns: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Each warp's rows times its columns."""
    left = gl.convert_layout(rows, gl.DotOperandLayout(0, SQUARES, 8), True)
    return mma_v2(left, gl.convert_layout(columns.permute((0, 2, 1)), gl.DotOperandLayout(1, SQUARES, 8), True), acc)


@gluon.jit
def _fragments(tile: gl.shared_memory_descriptor) -> tuple[gl.tensor, gl.tensor]:
    """As both operands of `mma.sync`. Loading them apart is cheaper than moving registers."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SQUARES, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SQUARES, 2)
    rows = tile.load(gl.zeros([4, 16, _SLAB], gl.int32, LEFT).reshape([CHUNK, _SLAB]).type.layout)
    columns = tile.load(
        gl.zeros([4, _SLAB, 16], gl.int32, RIGHT).permute((0, 2, 1)).reshape([CHUNK, _SLAB]).type.layout
    )
    columns = columns.reshape([4, 16, _SLAB]).permute((0, 2, 1))
    return gl.convert_layout(rows.reshape([4, 16, _SLAB]), LEFT, True), gl.convert_layout(columns, RIGHT, True)


@gluon.jit
def _plain_products(queries: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> gl.tuple:
    """The reciprocal lengths of queries and of keys, and each token's cosine between the two, as `[4, 16]`."""
    sums = (gl.zeros([4, 16, 16], gl.float32, SQUARES),) * 3
    SLABS: gl.constexpr = queries.shape[0]
    for slab in gl.static_range(SLABS):
        query, query_columns = _fragments(queries.index(slab))
        key, key_columns = _fragments(keys.index(slab))
        sums = (
            mma_v2(query, query_columns, sums[0]),
            mma_v2(key, key_columns, sums[1]),
            mma_v2(query, key_columns, sums[2]),
        )
    rows, columns = within_squares()
    dots = [gl.sum(gl.where(rows == columns, each, 0.0), 2) for each in sums]
    of_queries, of_keys = gl.rsqrt(dots[0] + EPSILON), gl.rsqrt(dots[1] + EPSILON)
    return of_queries, of_keys, dots[2] * of_queries * of_keys


@gluon.jit
def _load_gates(g: gl.tuple, slab: gl.tensor, count: gl.tensor, K: gl.constexpr) -> gl.tuple:
    tokens, channels = 16 * _along(0, 4) + 2 * _along(1, 8), slab * _SLAB + _along(2, _SLAB)
    first = at(g, (0, tokens, 0, channels))
    return [gl.load(first + odd * g.strides[1], (tokens + odd < count) & (channels < K), 0.0) for odd in (0, 1)]


@gluon.jit
def load_first_gates(g: gl.tuple, gates: gl.tuple, head: gl.tensor, count: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """The head's rate, each slab's biases and the first slab's g, to be asked for together with the tiles."""
    biases: gl.tuple = ()
    for first in gl.static_range(0, CFG.block_k, _SLAB):
        biases += (bias_of(gates, head, first + gl.arange(0, _SLAB, BY_THREAD), CFG.K),)
    given = _load_gates(g, 0, count, CFG.K)
    prefetch_gates(g, count, CFG.K)
    return rate_of(gates, head), biases, given


@gluon.jit
def _within_warps(logs: gl.tensor) -> gl.tuple:
    """From each pair's log decay: the decays from its warp's start to it and from it to the warp's end, the warp's log
    decay, and the first two within halves of 4 and of 8 tokens."""
    pairs = _along(1, 8)
    within: gl.tuple = ()
    before = gl.full(logs.shape, 1.0, gl.float32, _PAIRS)
    after = before
    for level in gl.static_range(3):
        others = gl.gather(logs, (pairs ^ (1 << level)).broadcast_to(logs.shape), 1)
        decay, is_later = gl.exp2(others), (pairs >> level & 1) == 1
        before, after = gl.where(is_later, before * decay, before), gl.where(is_later, after, after * decay)
        logs += others
        if level < 2:
            within += ([_for_both(each) for each in (before, after)],)
    return before, after, logs, within


@gluon.jit
def _across_warps(
    logs: gl.tensor, totals: gl.shared_memory_descriptor, bridges: gl.shared_memory_descriptor
) -> gl.tuple:
    """From each warp's log decay: the decays before and after each warp, and the chunk's.

    It leaves in `bridges` what takes a warp's rows back to the start of warp 2, and on to that of warp 1.
    """
    own = gl.where(_along(2, _SLAB) % 8 == _along(1, 8), logs, 0.0).reshape([4, 8, 4, 8])
    totals.store(gl.sum(own, 3).permute((0, 2, 1)).reshape([4 * _SLAB]))
    barrier()
    of_warp = [totals.slice(warp * _SLAB, _SLAB).load(gl.SliceLayout(0, _BY_WARP))[None, :] for warp in (0, 1, 2, 3)]
    warps = gl.arange(0, 4, gl.SliceLayout(1, _BY_WARP))[:, None]
    over_1, over_2 = gl.where(warps > 1, of_warp[1], 0.0), gl.where(warps > 2, of_warp[2], 0.0)
    before = gl.where(warps > 0, of_warp[0], 0.0) + over_1 + over_2
    after = (
        gl.where(warps < 1, of_warp[1], 0.0)
        + gl.where(warps < 2, of_warp[2], 0.0)
        + gl.where(warps < 3, of_warp[3], 0.0)
    )
    bridges.slice(0, 4 * _SLAB).store(gl.exp2(over_2).to(gl.float16).reshape([4 * _SLAB]))
    bridges.slice(4 * _SLAB, 4 * _SLAB).store(gl.exp2(over_1).to(gl.float16).reshape([4 * _SLAB]))
    spread = [gl.convert_layout(gl.exp2(each), gl.SliceLayout(1, _PAIRS))[:, None, :] for each in (before, after)]
    return spread[0], spread[1], gl.exp2(of_warp[0] + of_warp[1] + of_warp[2] + of_warp[3])


@gluon.jit
def _take_slab(
    sums: gl.tuple,
    logs: gl.tuple,
    slab: gl.tensor,
    smem: gl.tuple,
    lengths: gl.tuple,
    targets: gl.tuple,
    CFG: gl.constexpr,
) -> gl.tuple:
    """Stores the slab's decayed vectors, leaves it ready for `_between_warps`, and adds to each level's products."""
    slabs, totals, bridges = smem
    vectors, decays, count = targets
    before, after, warp_logs, factors = _within_warps(logs[0] + logs[1])
    earlier, later, decay = _across_warps(warp_logs, totals.index(slab), bridges.index(slab))
    own = slab * _SLAB + gl.arange(0, _SLAB, gl.SliceLayout(0, _BY_WARP))[None, :]
    gl.store(decays + own, decay, own < CFG.K)

    # Within the pair.
    query = _read(slabs.queries.index(slab)).to(gl.float32)
    queries, keys = _even_and_odd(query), _even_and_odd(_read(slabs.keys.index(slab)).to(gl.float32))
    first, second = gl.exp2(logs[0]), gl.exp2(logs[1])
    both = first * second
    raw = (queries[0] * first, queries[1] * both), (keys[0] * first, keys[1] * both), (keys[0] * second, keys[1])
    tokens, channels = 16 * _along(0, 4) + 2 * _along(1, 8), slab * _SLAB + _along(2, _SLAB)
    from_start, to_end = before * earlier, after * later
    units: gl.tuple = ()
    for kind in gl.static_range(3):
        for odd in gl.static_range(2):
            target = vectors + (tokens * (3 * CFG.K) + channels) + (3 * odd + (QUERIES, KEYS, WRITTEN)[kind]) * CFG.K
            decayed = raw[kind][odd] * (to_end if kind == 2 else from_start)
            gl.store(target, decayed.to(gl.bfloat16), (tokens + odd < count) & (channels < CFG.K))
        units += (in_pairs((_stacked(raw[kind][0], raw[kind][1]) * lengths[min(kind, 1)]).to(gl.float16)),)
    even_keys, odd_keys = _even_and_odd(units[2])
    odd_queries = _even_and_odd((query * lengths[0]).to(gl.float16))[1]

    made: gl.tuple = (_meet(_stacked(odd_queries, odd_keys), even_keys, sums[0]),)
    rows, columns = within_squares()
    for kind in gl.static_range(2):
        square = sums[1 + kind]
        for level in gl.static_range(3):
            left = units[kind] if level == 0 else in_pairs(units[kind] * factors[level - 1][0])
            right = units[2] if level == 0 else in_pairs(units[2] * factors[level - 1][1])
            square = gl.where((rows ^ columns) % 8 >> level == 1, _meet(left, right, square), square)
        made += (square,)
    for kind in gl.static_range(3):
        whole = in_pairs(units[kind] * _for_both(after if kind == 2 else before)).reshape([CHUNK, _SLAB])
        slabs[kind].index(slab).store(whole.to(slabs[kind].dtype, bitcast=True))
    return made


@gluon.jit
def _squares(sums: gl.tuple, own: gl.tensor, is_rising: gl.tensor) -> gl.tuple:
    """Each warp's square of both products. A rising gate leaves NaN in the second, so no one trusts its inverse."""
    rows, columns = within_squares()
    neighbours = _unstacked(sums[0])
    squares: gl.tuple = ()
    for kind in gl.static_range(2):
        near = neighbours[kind]
        if kind == 1 and is_rising is not None:
            near = gl.where(
                gl.convert_layout(is_rising, gl.SliceLayout(2, near.type.layout))[:, :, None], float("nan"), near
            )
        near = gl.join(gl.join(near, near), gl.join(near, near)).permute((0, 3, 1, 4, 2)).reshape([4, 16, 16])
        near = gl.convert_layout(near, SQUARES, True)
        square = gl.where(rows - 8 == columns, near, gl.where(rows % 8 > columns % 8, sums[1 + kind], 0.0))
        if kind == 0:
            square = gl.where(rows == columns, own[:, :, None], square)
        squares += (gl.convert_layout(square.reshape([CHUNK, 16]), _NARROW, True),)
    return squares


@gluon.jit
def _between_warps(slabs: gl.tuple, bridges: gl.shared_memory_descriptor) -> gl.tuple:
    """For the columns of warps 2, 1 and 0 in turn: both products, which are right in the rows of later warps."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _NARROW, 2)
    BY_WARP: gl.constexpr = gl.zeros([CHUNK, _SLAB], gl.int32, OPERAND).reshape([4, 16, _SLAB]).type.layout
    FLAT: gl.constexpr = gl.zeros([4, _SLAB], gl.int32, gl.SliceLayout(1, BY_WARP)).reshape([4 * _SLAB]).type.layout
    sums = (gl.zeros([CHUNK, 16], gl.float32, _NARROW),) * 6
    for slab in range(slabs.queries.shape[0]):
        rows = [
            in_pairs(each.index(slab).load(OPERAND).to(gl.float16, bitcast=True))
            for each in (slabs.queries, slabs.keys)
        ]
        versions: gl.tuple = (rows,)
        for turn in gl.static_range(2):
            bridge = bridges.index(slab).slice(turn * 4 * _SLAB, 4 * _SLAB).load(FLAT)
            bridge = in_pairs(bridge).reshape([4, _SLAB])
            bridge = gl.convert_layout(bridge, gl.SliceLayout(1, BY_WARP), True)[:, None, :]
            rows = [
                in_pairs(as_operand_a((each.reshape([4, 16, _SLAB]) * bridge).reshape([CHUNK, _SLAB]), _NARROW))
                for each in rows
            ]
            versions += (rows,)
        products: gl.tuple = ()
        for each in gl.static_range(6):
            columns = slabs.columns.index(slab).slice(32 - each // 2 * 16, 16).permute((1, 0))
            products += (warpgroup_mma(versions[each // 2][each % 2], columns, sums[each], is_async=True),)
        sums = warpgroup_mma_wait(0, deps=products)
    return sums


@gluon.jit
def _in_order(square: gl.tensor, between: gl.tuple, KIND: gl.constexpr) -> gl.tensor:
    """One product in fp16, with its tokens in their own order."""
    warps = gl.arange(0, CHUNK, gl.SliceLayout(1, _NARROW))[:, None] // 16
    blocks: gl.tuple = ()
    for block in gl.static_range(4):
        part = gl.where(warps == block, square, 0.0)
        if block < 3:
            part = gl.where(warps > block, between[2 * (2 - block) + KIND], part)
        blocks += (part,)
    whole = gl.join(gl.join(blocks[0], blocks[1]), gl.join(blocks[2], blocks[3])).reshape([4, 2, 8, 2, 8, 2, 2])
    whole = whole.permute((0, 2, 1, 6, 5, 4, 3)).reshape([CHUNK, CHUNK])
    return (-whole if KIND == 1 else whole).to(gl.float16)


@gluon.jit
def _quarters(values: gl.tensor) -> gl.tensor:
    """The last axis is a thread's own."""
    return values.reshape([4, 8, 4, 8])


@gluon.jit
def _by_token(values: gl.tensor) -> gl.shared_memory_descriptor:
    return in_shared(values.reshape([4, 2, 8]).permute((0, 2, 1)).reshape([CHUNK]), UNSWIZZLED)


@gluon.jit
def decayed_cosines(
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    g: gl.tuple,
    gates: gl.tuple,
    first_gates: gl.tuple,
    targets: gl.tuple,
    CFG: gl.constexpr,
) -> gl.tuple:
    """As `plain_cosines`. `targets` are the chunk's `Decayed`, and its number of tokens."""
    SLABS: gl.constexpr = queries.shape[0]
    MAY_RISE: gl.constexpr = gates.A_log is None and gates.lower_bound is None
    count = targets[2]
    rate, loaded, given = first_gates
    of_queries, of_keys, own = _plain_products(queries, keys)
    lengths = [gl.convert_layout(each, gl.SliceLayout(2, _PAIRS), True)[:, :, None] for each in (of_queries, of_keys)]
    query_vector, key_vector = _by_token(of_queries), _by_token(of_keys)
    biases = gl.allocate_shared_memory(gl.float32, [SLABS, _SLAB], UNSWIZZLED)
    for index in gl.static_range(SLABS):
        biases.index(index).store(loaded[index])
    barrier()

    slabs = Slabs(queries, keys, gl.allocate_shared_memory(gl.float16, queries.shape, _IN_SLABS))
    totals = gl.allocate_shared_memory(gl.float32, [SLABS, 4 * _SLAB], UNSWIZZLED)
    bridges = gl.allocate_shared_memory(gl.float16, [SLABS, 8 * _SLAB], UNSWIZZLED)
    nothing = gl.zeros([4, 16, 16], gl.float32, SQUARES)
    sums = gl.zeros([4, 16, 8], gl.float32, SQUARES), nothing, nothing
    highest = gl.max(_quarters(gl.zeros([4, 8, _SLAB], gl.float32, _PAIRS)), 3)
    for slab in range(SLABS):
        tokens, bias = 16 * _along(0, 4) + 2 * _along(1, 8), biases.index(slab).load(_CHANNELS)[None, :][:, None, :]
        logs = [pinned(channel_logs(given[odd], rate, bias, tokens + odd < count, gates)) for odd in (0, 1)]
        run_ptx(IN_ORDER)  # or this slab's g would wait for the next one's
        given = _load_gates(g, slab + 1, count, CFG.K)
        if MAY_RISE:
            highest = gl.maximum(highest, gl.max(_quarters(gl.maximum(logs[0], logs[1])), 3))
        sums = _take_slab(sums, logs, slab, (slabs, totals, bridges), lengths, targets, CFG)
    squares = _squares(sums, own, gl.max(highest, 2) > RISING_LOG if MAY_RISE else None)
    fence_and_sync()
    between = _between_warps(slabs, bridges)

    barrier()  # the slabs' memory is used again
    score_tile = in_shared(_in_order(squares[0], between, 0), SWIZZLED)
    negated_tile = in_shared(_in_order(squares[1], between, 1), SWIZZLED)
    fence_and_sync()
    lower = diagonal_squares(negated_tile.load(BLOCK))
    mirrored = lower + gl.convert_layout(lower.permute((0, 2, 1)), SQUARES)
    return negated_tile, mirrored, score_tile, query_vector, key_vector
