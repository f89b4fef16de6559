"""What a warp does with its 16 rows of S^T. A matrix here is those rows by the keys' features or by tokens.

In float32 it is a tuple of accumulators, and in bf16 one of A fragments. So a product's result is the next one's left
operand with no trip through memory, and warps never need each other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.tiers.ampere.stages import CHUNK, copy_quarter, in_block, in_square, stage_of
from nibtile.runtime.kernels.gluon import thread_numbers
from nibtile.runtime.kernels.warps import (
    as_registers,
    as_tensor,
    barrier_among,
    flattened,
    from_partner,
    ldmatrix,
    load_shared,
    mma,
    pack,
    transposed,
    unpack,
    upto,
    zero_accumulators,
)

RECALL, REACH, DECAY, LASTING = map(gl.constexpr, range(4))


@gluon.jit
def rounded(acc: gl.tuple, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tuple:
    flat = flattened(acc)
    pairs = [pack(flat[2 * each], flat[2 * each + 1], DTYPE) for each in upto(len(flat) // 2)]
    return [pairs[4 * each : 4 * each + 4] for each in upto(len(acc) // 2)]


@gluon.jit
def widened(fragments: gl.tuple, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tuple:
    flat = flattened([unpack(each, DTYPE) for each in flattened(fragments)])
    return [flat[4 * each : 4 * each + 4] for each in upto(2 * len(fragments))]


@gluon.jit
def add_dots(sums: gl.tuple, left: gl.tuple, right: gl.tuple) -> gl.tuple:
    """Onto the thread's shares of its two tokens' dot products."""
    for tile in gl.static_range(len(left)):
        a, b = left[tile], right[tile]
        sums = [sums[row] + a[2 * row] * b[2 * row] + a[2 * row + 1] * b[2 * row + 1] for row in upto(2)]
    return sums


@gluon.jit
def scaled(acc: gl.tuple, stage: gl.tuple, SCALAR: gl.constexpr) -> gl.tuple:
    """Each token's column by one of its scalars."""
    first = stage.scalars + thread_numbers() % 4 * 8 + SCALAR * 256
    factors = [load_shared(first + 32 * tile, 2, gl.float32) for tile in upto(8)]
    return [[acc[tile][each] * factors[tile][each % 2] for each in upto(4)] for tile in upto(8)]


@gluon.jit
def residual_of(values: gl.tuple, recalled: gl.tuple, stage: gl.tuple) -> gl.tuple:
    given, taken = widened(values), scaled(recalled, stage, RECALL)
    return rounded([[given[tile][each] - taken[tile][each] for each in upto(4)] for tile in upto(8)])


@gluon.jit
def decayed_state(state: gl.tuple, stage: gl.tuple, count: gl.tensor) -> gl.tuple:
    last = stage.scalars + DECAY * 256 + 4 * (gl.minimum(count, CHUNK) - 1)
    decay = load_shared(last, 1, gl.float32)[0]
    return [[each * decay for each in tile] for tile in state]


@gluon.jit
def lane_place(DOWN_FIRST: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and the half of a square of 16 whose address a lane gives to `ldmatrix`."""
    lane = thread_numbers() % 32
    return (lane % 16, lane // 16) if DOWN_FIRST else (lane // 16 * 8 + lane % 8, lane // 8 % 2)


@gluon.jit
def read_values(stage: gl.tuple) -> gl.tuple:
    """After this, the warp may copy over them."""
    values = [ldmatrix(stage.given + in_square(*lane_place(False)) + 512 * each, True) for each in upto(4)]
    barrier_among(1)
    return values


@gluon.jit
def add_square(acc: gl.tuple, left: gl.tuple, address: gl.tensor, TRANSPOSED: gl.constexpr) -> gl.tuple:
    right = ldmatrix(address, TRANSPOSED)
    return mma(acc[0], left, right[:2], gl.bfloat16), mma(acc[1], left, right[2:], gl.bfloat16)


@gluon.jit
def add_rows(
    acc: gl.tuple, left: gl.tuple, rows: gl.tensor, OVER_TOKENS: gl.constexpr, FIRST: gl.constexpr = 0
) -> gl.tuple:
    """`left` times the keys or queries at `rows`, over their tokens or else their features, from the FIRST 16 on."""
    row, half = lane_place(OVER_TOKENS)
    for inner in gl.static_range(FIRST, FIRST + len(left)):
        before, acc = acc, ()
        for outer in gl.static_range(len(before) // 2):
            place = rows + in_block(row, (outer if OVER_TOKENS else inner) % 4 * 2 + half)
            place += inner * 2048 + outer // 4 * 8192 if OVER_TOKENS else outer * 2048 + inner // 4 * 8192
            acc += add_square(before[2 * outer : 2 * outer + 2], left[inner - FIRST], place, OVER_TOKENS)
    return acc


@gluon.jit
def read_state(
    before: gl.tuple,
    sources: gl.tuple,
    following: gl.tuple,
    ANSWERS: gl.constexpr,
    QUERIES: gl.constexpr,
    CFG: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The state times the keys, and if it ANSWERS times the queries. Meanwhile the `following` chunk is copied."""
    EACH: gl.constexpr = len(before) // 4
    stage, recalled, answer = stage_of(following.step - 1, CFG), zero_accumulators(8), zero_accumulators(8)
    for quarter in gl.static_range(4):
        left = before[quarter * EACH : (quarter + 1) * EACH]
        recalled = add_rows(recalled, left, stage.keys, False, quarter * EACH)
        copy_quarter(sources, following, quarter, QUERIES, CFG)
        if ANSWERS:
            answer = add_rows(answer, left, stage.queries, False, quarter * EACH)
    return recalled, answer


@gluon.jit
def add_triangle(acc: gl.tuple, left: gl.tuple, matrix: gl.tensor, OVER_ROWS: gl.constexpr) -> gl.tuple:
    """`left` times a lower triangular matrix, summed over its rows or else over its columns."""
    first = matrix + in_square(*lane_place(OVER_ROWS))
    for inner in gl.static_range(4):
        before, acc = acc, ()
        for outer in gl.static_range(4):
            if inner >= outer if OVER_ROWS else outer >= inner:
                place = first + (max(inner, outer) * (max(inner, outer) + 1) // 2 + min(inner, outer)) * 512
                acc += add_square(before[2 * outer : 2 * outer + 2], left[inner], place, OVER_ROWS)
            else:
                acc += before[2 * outer : 2 * outer + 2]
    return acc


@gluon.jit
def store_16(row: gl.tensor, first: gl.tensor, second: gl.tensor, wanted: gl.tensor) -> None:
    """Four lanes have a pair in each half of 16 elements. They swap, so that they store a whole sector at once."""
    threads = thread_numbers()
    is_odd = threads % 2 == 1
    taken = from_partner(gl.where(is_odd, first, second), 1)
    words = gl.where(is_odd, taken, first), gl.where(is_odd, second, taken)
    ptx: gl.constexpr = "{.reg .pred yes; setp.ne.u32 yes, $4, 0; @yes st.global.v2.b32 [$1], {$2, $3};}"
    operands = row + (threads % 2 * 8 + threads % 4 // 2 * 4), words[0], words[1], wanted.to(gl.int32)
    gl.inline_asm_elementwise(ptx, "=r,l,r,r,r", operands, gl.int32, False, 1)


@gluon.jit
def store_tokens(
    out: gl.tensor, fragments: gl.tuple, count: gl.tensor, first_value: gl.tensor, CFG: gl.constexpr
) -> None:
    """To a contiguous `[tokens, HV, V]`, from the chunk's first token and its head on."""
    token, value = thread_numbers() % 32 // 4, first_value + thread_numbers() // 32 * 16
    out += token.to(gl.int64) * (CFG.heads * CFG.V) + value
    squares = [transposed(each) for each in flattened(fragments)]
    for each in gl.static_range(8):
        wanted = (token < count - 8 * each) & (value < CFG.V)
        store_16(out + 8 * each * CFG.heads * CFG.V, squares[2 * each], squares[2 * each + 1], wanted)


@gluon.jit
def store_state(out: gl.tensor, fragments: gl.tuple, first_value: gl.tensor, CFG: gl.constexpr) -> None:
    """To a contiguous `[V, K]`."""
    value = first_value + thread_numbers() // 32 * 16 + thread_numbers() % 32 // 4
    for each in gl.static_range(CFG.K // 16):
        for half in gl.static_range(2):
            row = out + value * CFG.K + (8 * half * CFG.K + 16 * each)
            store_16(row, fragments[each][half], fragments[each][2 + half], value < CFG.V)


@gluon.jit
def state_tile(state: gl.tuple, first_value: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """All warps' rows as one tensor, and its values and keys."""
    # Axes: warp, g, l, 8 keys, 8 values, the key of a pair.
    tile = as_tensor(flattened(state)).reshape([4, 8, 4, len(state), 2, 2]).permute(0, 4, 1, 3, 2, 5)
    tile = tile.reshape([64, 8 * len(state)])
    values = first_value + gl.arange(0, 64, gl.SliceLayout(1, tile.type.layout))[:, None]
    return tile, values, gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]


@gluon.jit
def state_of(tile: gl.tensor) -> gl.tuple:
    TILES: gl.constexpr = tile.shape[1] // 8
    flat = as_registers(tile.reshape([4, 2, 8, TILES, 4, 2]).permute(0, 2, 4, 3, 1, 5).reshape([128, 4 * TILES]))
    return [flat[4 * each : 4 * each + 4] for each in upto(TILES)]
