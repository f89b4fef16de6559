"""Two ways to invert I + A inside a program, for a strictly lower triangular A of 16 to 64 rows.

Block merges are fast: the inverse of the diagonal blocks of one size gives that of blocks twice as large in two dots.
Unlike repeated squaring they never form powers of A, which reach 1e17 on correlated keys. Forward substitution is
slow, and as accurate as float32 allows; it redoes the chunks on which the merges cannot be trusted.
"""

import triton
import triton.language as tl

# Unit keys with beta up to 1 keep every entry of the inverse within 1. Beyond that the merges' sums cancel more
# and more, so they lose accuracy long before fp16 overflows: 8e-3 at worst below this bound, and 4e-2 at 2.
TRUSTED_MAGNITUDE = tl.constexpr(1.5)


@triton.jit
def positions(SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Row indices, and column indices as the sum of two parts.

    In a tensor-core layout the first part is the same for all of a thread's values, and the second is known at compile
    time. A mask written as `f(rows, varying) == g(fixed)` therefore takes one comparison a value and no registers.
    """
    columns = tl.arange(0, SIZE)[None, :]
    return tl.arange(0, SIZE)[:, None], columns & 6, columns & ~6


@triton.jit
def _merge(inverse: tl.tensor, negated: tl.tensor, LEVEL: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """From diagonal blocks of size 2^LEVEL to the next: X - X C X, where C is the part of A between two blocks.

    X is block diagonal, so masking the product equals masking A, which can then stay as it is for all levels.
    """
    rows, varying, fixed = positions(inverse.shape[len(inverse.shape) - 1])
    between = (rows ^ varying) >> LEVEL == (fixed >> LEVEL) ^ 1
    left = tl.dot(inverse, negated, input_precision=PRECISION).to(inverse.dtype)
    return inverse + tl.dot(left, inverse, input_precision=PRECISION).to(inverse.dtype) * between.to(inverse.dtype)


@triton.jit
def _merge_in_quarters(inverse: tl.tensor, negated: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """From four blocks of 16 to the whole, by dots of 32. Those of 64 would spill without tensor cores."""
    down, across = tl.arange(0, 2)[:, None, None, None], tl.arange(0, 2)[None, None, :, None]
    inverse = tl.reshape(tl.where((down == across)[None], tl.reshape(inverse, (2, 2, 16, 1, 16)), 0.0), (2, 32, 32))
    quarters, half = tl.reshape(negated, (2, 32, 2, 32)), tl.arange(0, 2)[:, None, None]
    inverse = _merge(inverse, tl.sum(tl.where(down == across, quarters, 0.0), 2), 4, PRECISION)
    first, second = tl.sum(tl.where(half == 0, inverse, 0.0), 0), tl.sum(tl.where(half == 1, inverse, 0.0), 0)
    corner = tl.dot(second, tl.sum(tl.sum(tl.where(down > across, quarters, 0.0), 2), 0), input_precision=PRECISION)
    corner = tl.dot(corner, first, input_precision=PRECISION)[None, :, None, :]
    return tl.reshape(tl.where(down == across, inverse[:, :, None, :], tl.where(down > across, corner, 0.0)), (64, 64))


@triton.jit
def invert_by_merges(lower: tl.tensor, OPERANDS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse in the type `OPERANDS`. Each dot sums in float32."""
    SIZE: tl.constexpr = lower.shape[0]
    BLOCKS: tl.constexpr = SIZE // 16
    negated = (-lower).to(OPERANDS)

    # Up to size 16, each warp works on its own diagonal block, with no barrier. Blocks of 2 need no dot.
    diagonal = (tl.arange(0, BLOCKS)[:, None, None, None] == tl.arange(0, BLOCKS)[None, None, :, None]).to(OPERANDS)
    blocks = tl.sum(tl.reshape(negated, (BLOCKS, 16, BLOCKS, 16)) * diagonal, 2).to(OPERANDS)
    rows, varying, fixed = positions(16)
    inverse = (rows ^ varying == fixed).to(OPERANDS) + blocks * ((rows ^ varying) >> 1 == fixed >> 1).to(OPERANDS)
    for level in tl.static_range(1, 4):
        inverse = _merge(inverse, blocks, level, PRECISION)

    if SIZE == 64 and PRECISION == "ieee" and tl.float32 == OPERANDS:
        inverse = _merge_in_quarters(inverse, negated, PRECISION)
    else:
        inverse = tl.reshape(inverse[:, :, None, :] * diagonal, (SIZE, SIZE))
        for level in tl.static_range(4, 6):
            if (1 << level) < SIZE:
                inverse = _merge(inverse, negated, level, PRECISION)
    return inverse


@triton.jit
def refine(inverse: tl.tensor, lower: tl.tensor) -> tl.tensor:
    """An fp16 inverse after one step of Newton's method, in float32."""
    rows, varying, fixed = positions(lower.shape[0])
    high = lower.to(tl.float16)
    excess = inverse.to(tl.float32) - (rows - varying == fixed).to(tl.float32)
    excess = tl.dot((lower - high).to(tl.float16), inverse, tl.dot(high, inverse, excess))
    return tl.dot(inverse, (-excess).to(tl.float16), inverse.to(tl.float32))


@triton.jit
def is_trusted(inverse: tl.tensor) -> tl.tensor:
    """Whether a result of `invert_by_merges` is accurate. NaN is not."""
    return tl.reduce(tl.abs(inverse), None, larger_or_nan) < TRUSTED_MAGNITUDE


@triton.jit
def larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _gathered_row(block: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A flat gather goes through shared memory. In strips of 8 columns, a warp's stores meet in no bank."""
    SIZE: tl.constexpr = block.shape[0]
    strips, columns = tl.permute(tl.reshape(block, (SIZE, SIZE // 8, 8)), (1, 0, 2)), tl.arange(0, SIZE)
    return tl.gather(tl.reshape(strips, (SIZE * SIZE,)), (columns // 8 * SIZE + row) * 8 + columns % 8, 0)


@triton.jit
def invert_by_substitution(lower: tl.tensor, GATHER: tl.constexpr) -> tl.tensor:
    """GATHER is twice as fast. But if the result is wanted in two layouts, Triton then runs the loop in both."""
    SIZE: tl.constexpr = lower.shape[0]
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(rows == columns, 1.0, 0.0)
    for pivot in range(SIZE - 1):
        factors = tl.sum(tl.where(columns == pivot, lower, 0.0), 1)
        finished = _gathered_row(inverse, pivot) if GATHER else tl.sum(tl.where(rows == pivot, inverse, 0.0), 0)
        inverse = tl.where((rows > pivot) & (columns <= pivot), inverse - factors[:, None] * finished[None, :], inverse)
    return inverse


@triton.jit
def store_block(out: tl.tensor, block: tl.tensor, owned: tl.tensor, HEADS: tl.constexpr) -> None:
    """Write a chunk's rows from `out` on, in a contiguous `[tokens, HEADS, SIZE]`."""
    SIZE: tl.constexpr = block.shape[0]
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    tl.store(out + rows * (HEADS * SIZE) + columns, block, mask=rows < owned)
