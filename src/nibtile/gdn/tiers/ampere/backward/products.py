"""The products of `gradients.py`. Their results are a warp's 16 tokens by its features, or by all tokens."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.tiers.ampere.backward.storage import (
    COLUMNS,
    D_OUT,
    D_V,
    FACTORS,
    KEYS,
    LOGS,
    PASSING,
    QUERIES,
    UPDATES,
    VALUES,
    band_and_half,
    load_own,
    own_token,
    read_square,
    store_own,
    token_row,
)
from nibtile.gdn.tiers.ampere.products import add_dots, add_square, lane_place, rounded, widened
from nibtile.gdn.tiers.ampere.stages import in_block, in_square
from nibtile.runtime.kernels.gluon import shared_start
from nibtile.runtime.kernels.warps import (
    flattened,
    fresh_threads,
    lanes_sum,
    ldmatrix,
    load_shared,
    mma,
    store_shared,
    upto,
    zero_accumulators,
)


class Sums(NamedTuple):
    """Over a head's values."""

    asked: gl.tuple  # dO S^T
    recalled: gl.tuple  # dV S^T
    written: gl.tuple  # U dS'^T
    between: gl.tuple  # dO U^T in the first half, and dV U^T in the second
    own: gl.tuple  # dV.V
    carried: gl.tensor  # S.dS'


@gluon.jit
def zero_sums(CFG: gl.constexpr) -> gl.tuple:
    zeros = zero_accumulators(CFG.block_k // 16)
    return Sums(zeros, zeros, zeros, zero_accumulators(8), zeros[0][:2], zeros[0][0])


@gluon.jit
def _add(acc: gl.tuple, left: gl.tuple, squares: gl.tuple) -> gl.tuple:
    right = flattened(squares)
    return [mma(acc[each], left, right[2 * each : 2 * each + 2], gl.bfloat16) for each in upto(len(acc))]


@gluon.jit
def add_step(sums: gl.tuple, stage: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    SQUARES: gl.constexpr = CFG.block_k // 32
    band, half = band_and_half()
    row, part = lane_place(True)
    rows, others = stage + (band * 512 + in_square(row, part)), stage + in_square(*lane_place(False)) + UPDATES * 2048
    left, between = ldmatrix(rows + half * 2048), ()
    for each in gl.static_range(4):
        between += add_square(sums.between[2 * each : 2 * each + 2], left, others + 512 * each, False)

    d_out, d_v, updates = ldmatrix(rows + D_OUT * 2048), ldmatrix(rows + D_V * 2048), ldmatrix(rows + UPDATES * 2048)
    own = add_dots(sums.own, widened((d_v,)), widened((ldmatrix(rows + VALUES * 2048),)))
    asked, recalled, written = (), (), ()
    for each in gl.static_range(SQUARES):
        square = half * SQUARES + each
        place = stage + (square // 4 * 2048 + in_block(row, square % 4 * 2 + part)) + 8192
        state = (ldmatrix(place, True),)
        asked += _add(sums.asked[2 * each : 2 * each + 2], d_out, state)
        recalled += _add(sums.recalled[2 * each : 2 * each + 2], d_v, state)
        written += add_square(sums.written[2 * each : 2 * each + 2], updates, place + 4096, True)

    place = stage + fresh_threads() % (2 * CFG.block_k) * 16 + 8192
    carried = add_dots((-0.0, -0.0), widened((load_shared(place, 4),)), widened((load_shared(place + 4096, 4),)))
    return Sums(asked, recalled, written, between, own, sums.carried + (carried[0] + carried[1]) * (CFG.block_k / 128))


@gluon.jit
def own_features(matrix: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Of the queries or keys, laid out as the warp's results are."""
    SQUARES: gl.constexpr = CFG.block_k // 32
    band, half = band_and_half()
    return widened(
        [read_square(shared_start() + matrix, band, half * SQUARES + each, True, False) for each in upto(SQUARES)]
    )


@gluon.jit
def _overlaps(CFG: gl.constexpr) -> gl.tuple:
    """Q K^T in the first half, and K K^T in the second."""
    band, half = band_and_half()
    acc = zero_accumulators(8)
    for across in gl.static_range(CFG.block_k // 16):
        left = read_square(shared_start() + half * KEYS, band, across, True, False)
        acc = _add(acc, left, [read_square(shared_start() + KEYS, each, across, False, False) for each in upto(4)])
    return acc


@gluon.jit
def weigh_between(between: gl.tuple, stage: gl.tensor, scale: gl.tensor, CFG: gl.constexpr) -> None:
    """Leaves D and M in the stage, and the sums of what passes from token to token in the tokens' rows."""
    threads, half, overlaps = fresh_threads(), band_and_half()[1], _overlaps(CFG)
    logs, factors = load_own(LOGS), [each * gl.where(half == 0, scale, -1.0) for each in load_own(FACTORS + half)]
    rows, ahead = [-0.0, -0.0], own_token() - threads % 4 * 2
    for tile in gl.static_range(8):
        columns = threads % 4 * 8 + 32 * tile
        earlier, of_keys = (
            load_shared(token_row(LOGS) + columns, 2, gl.float32),
            load_shared(token_row(FACTORS + 1) + columns, 2, gl.float32),
        )
        weighed: gl.tuple = ()
        passing: gl.tuple = ()
        for each in gl.static_range(4):
            distance = ahead + (each // 2 * 8 - 8 * tile - each % 2)
            weight = gl.exp2(logs[each // 2] - earlier[each % 2]) * of_keys[each % 2] * factors[each // 2]
            weighed += (gl.where(distance >= half, between[tile][each] * weight, 0.0),)
            passing += (gl.where(distance > 0, weighed[each] * overlaps[tile][each], 0.0),)
        rows = [rows[row] + passing[2 * row] + passing[2 * row + 1] for row in upto(2)]
        sums = [lanes_sum(passing[column] + passing[2 + column], 2, 5) for column in upto(2)]
        store_shared(token_row(COLUMNS + threads // 32) + columns, sums, threads % 32 < 4)
        pairs, place = (
            rounded((weighed, weighed))[0],
            stage + (half * 8192 + in_block(own_token(), tile) + threads % 4 * 4),
        )
        store_shared(place, pairs[:1])
        store_shared(place + 1024, pairs[1:2])
    store_own(PASSING + half, rows)


@gluon.jit
def add_between(d_query: gl.tuple, d_key: gl.tuple, stage: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tuple, gl.tuple]:
    """D K, and D^T Q + (M + M^T) K. M and M^T share no entry, so their sum is an or."""
    SQUARES: gl.constexpr = CFG.block_k // 32
    band, half = band_and_half()
    for other in gl.static_range(4):
        keys = [read_square(shared_start() + KEYS, other, half * SQUARES + each, True, True) for each in upto(SQUARES)]
        d_query = _add(d_query, read_square(stage, band, other, True, False), keys)
        lower, upper = (
            read_square(stage + 8192, band, other, True, False),
            read_square(stage + 8192, other, band, False, True),
        )
        d_key = _add(d_key, [lower[each] | upper[each] for each in upto(4)], keys)
        queries = [
            read_square(shared_start() + QUERIES, other, half * SQUARES + each, True, True) for each in upto(SQUARES)
        ]
        d_key = _add(d_key, read_square(stage, other, band, False, True), queries)
    return d_query, d_key
