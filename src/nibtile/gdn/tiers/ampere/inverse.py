"""A chunk's inverse in one warp's registers, from fp16 operands.

A triangular matrix is a tuple of its four rows of squares of 16, up to the diagonal. A square is an A fragment, or,
once it is `_as_right`, two B fragments. The diagonal's squares are inverted by `common/inverse.py`'s merges, and the
others follow by substitution in whole squares.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.tiers.ampere.products import rounded
from nibtile.runtime.kernels.gluon import thread_numbers, warp_all
from nibtile.runtime.kernels.warps import flattened, mma, transposed, upto, zero_accumulators

_TO_SIGN = gl.constexpr(
    0x4200_4200
)  # carries an fp16 of `common.inverse.TRUSTED_MAGNITUDE` or more into the sign's place


@gluon.jit
def _as_right(square: gl.tuple) -> gl.tuple:
    return [transposed(each) for each in square]


@gluon.jit
def sum_of_products(lefts: gl.tuple, rights: gl.tuple) -> gl.tuple:
    acc = zero_accumulators(2)
    for each in gl.static_range(len(lefts)):
        acc = [mma(acc[half], lefts[each], rights[each][2 * half : 2 * half + 2], gl.float16) for half in upto(2)]
    return acc


@gluon.jit
def _product(left: gl.tuple, right: gl.tuple) -> gl.tuple:
    return rounded(sum_of_products((left,), (right,)), gl.float16)[0]


@gluon.jit
def _invert_square(negated: gl.tuple) -> gl.tuple:
    row, column = thread_numbers() // 4, thread_numbers() % 4 * 2
    zero, one, right = gl.zeros_like(row), 0x3C00 << row % 2 * 16, _as_right(negated)
    upper, lower = [gl.where(row // 2 * 2 == column, one | negated[3 * each], 0) for each in upto(2)]
    for level in gl.static_range(1, 3):
        inverse = upper, zero, zero, lower
        merged, between = _product(_product(inverse, right), _as_right(inverse)), (row ^ column) >> level == 1
        upper, lower = gl.where(between, merged[0], upper), gl.where(between, merged[3], lower)
    inverse = upper, zero, zero, lower
    return upper, _product(_product(inverse, right), _as_right(inverse))[1], zero, lower


@gluon.jit
def invert(negated: gl.tuple) -> tuple[gl.tuple, gl.tuple]:
    """From -A to the inverse of I + A, as a left operand and as a right one."""
    diagonal = [_invert_square(negated[each][each]) for each in upto(4)]
    lefts: gl.tuple = ()
    rights: gl.tuple = ()
    for down in gl.static_range(4):
        row: gl.tuple = ()
        for across in gl.static_range(down):
            column = [rights[across + each][across] for each in upto(down - across)]
            summed = rounded(sum_of_products(negated[down][across:down], column), gl.float16)[0]
            row += (_product(diagonal[down], _as_right(summed)),)
        lefts += (row + (diagonal[down],),)
        rights += ([_as_right(each) for each in lefts[down]],)
    return lefts, rights


@gluon.jit
def is_trusted(inverse: gl.tuple) -> gl.tensor:
    """NaN is not."""
    pairs, signs = flattened(inverse), gl.zeros_like(thread_numbers())
    for each in gl.static_range(len(pairs)):
        signs |= (pairs[each] & 0x7FFF_7FFF) + _TO_SIGN
    return warp_all(signs & -0x7FFF_8000 == 0)
