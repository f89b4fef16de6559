"""From a multiplier's finished sums to the result in memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.dequantize import shortfall
from nibtile.fp4.tiers.hopper.scheduler import first_read_row, part_start

_WHOLE_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Ending(NamedTuple):
    """Where sums go, and what is applied to them first. Rows count on from one matrix to the next."""

    out: gl.tensor
    out_matrix_stride: gl.tensor  # beyond that of the matrix's rows
    out_row_stride: gl.tensor
    left_scale: gl.tensor
    left_scale_stride: gl.tensor
    weight_scale: gl.tensor
    weight_scale_matrix_stride: gl.tensor
    weight_scale_stride: gl.tensor
    bias: gl.tensor
    bias_matrix_stride: gl.tensor
    bias_stride: gl.tensor


@gluon.constexpr_function
def _result_layout(width: int, terms: int, slices: int) -> gl.BlockedLayout | gl.DistributedLinearLayout:
    """For `[rows, features]`. With one slice it is as wgmma leaves it, with a thread's two features side by side."""
    if slices > 1:
        return gl.BlockedLayout([1, 2], [slices, 32 // slices], [4, 1], [1, 0])
    row_bits = [[1 << bit >> terms - 1, 0] for bit in range(width.bit_length() - 1)]
    registers, lanes = [[0, 1], *row_bits[terms - 1 : 1], *row_bits[3:]], [*row_bits[1:3], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16], [0, 32]], [], [width // terms, 64])


@gluon.jit
def load_for_features(
    ending: gl.tuple, problem: gl.tuple, matrix: gl.tensor, panel: gl.tensor, WIDTH: gl.constexpr, KIND: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The tensor scale and the bias, or stand-ins."""
    LAYOUT: gl.constexpr = _result_layout(WIDTH, KIND.terms, KIND.slices)
    features = panel * 16 + gl.arange(0, 64 // KIND.slices, gl.SliceLayout(0, LAYOUT))[None, :]
    inside, matrix, features = features < problem.features, matrix.to(gl.int64), features.to(gl.int64)
    factor, bias = 1.0, 0.0
    if KIND.scales_weight:
        at = matrix * ending.weight_scale_matrix_stride + features * ending.weight_scale_stride
        factor = gl.load(ending.weight_scale + at, mask=inside)
    if KIND.adds_bias:
        bias = gl.load(ending.bias + matrix * ending.bias_matrix_stride + features * ending.bias_stride, mask=inside)
    return factor, bias


@gluon.jit
def _as_rows(sums: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    """From `partials.in_register_order` to `[rows, features]`, with terms and slices added up."""
    WIDTH: gl.constexpr = 8 * sums.shape[0]
    LAYOUT: gl.constexpr = _result_layout(WIDTH, KIND.terms, KIND.slices)
    ROWS: gl.constexpr = WIDTH // KIND.slices // KIND.terms
    sums = sums.reshape([WIDTH // 8, 32, 4, 2, 2]).permute(0, 2, 3, 1, 4)
    if KIND.terms == 2:
        sums = gl.sum(sums, 2)
    if KIND.slices == 1:
        return gl.convert_layout(sums.reshape([ROWS, 64]), LAYOUT, assert_trivial=True)
    else:
        # Every slice of the weight met every slice of the rows. Only the matching ones count.
        sums = sums.reshape([KIND.slices, ROWS, KIND.slices, 64 // KIND.slices]).permute(0, 2, 1, 3)
        sums = sums.reshape([KIND.slices * KIND.slices, ROWS * 64 // KIND.slices])
        meeting = gl.arange(0, KIND.slices * KIND.slices, gl.SliceLayout(1, sums.type.layout))[:, None]
        sums = gl.where(meeting // KIND.slices == meeting % KIND.slices, sums, 0.0)
        sums = gl.sum(sums.reshape([KIND.slices, KIND.slices, ROWS, 64 // KIND.slices]), 0)
        IN_THREADS: gl.constexpr = gl.BlockedLayout(
            [KIND.slices, 1, 2], [1, KIND.slices, 32 // KIND.slices], [1, 4, 1], [2, 1, 0]
        )
        return gl.convert_layout(gl.sum(gl.convert_layout(sums, IN_THREADS), 0), LAYOUT, assert_trivial=True)


@gluon.jit
def store(
    sums: gl.tensor,
    factor: gl.tensor,
    bias: gl.tensor,
    ending: gl.tuple,
    problem: gl.tuple,
    matrix: gl.tensor,
    first_row: gl.tensor,
    end_row: gl.tensor,
    panel: gl.tensor,
    PART: gl.constexpr,
    KIND: gl.constexpr,
) -> None:
    result = _as_rows(sums, KIND)
    origin = (first_read_row(first_row, end_row, KIND) + part_start(KIND.parts, PART)) // KIND.terms
    first, end, origin = first_row // KIND.terms - origin, end_row // KIND.terms - origin, origin.to(gl.int64)
    if KIND.scales_left:
        rows = gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]
        result *= gl.load(ending.left_scale + (origin + rows) * ending.left_scale_stride, mask=rows < end)
    result *= factor * shortfall(KIND.format, KIND.dtype)
    if KIND.adds_bias:
        result += bias.to(gl.float32)
    result = result.to(ending.out.dtype.element_ty)
    if result.shape[0] >= 128:
        result = gl.convert_layout(result, _WHOLE_LINES)

    # A worker's arguments lose their known divisibility, so it is stated again here.
    rows = gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]
    features = panel * 16 + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
    out = ending.out + (matrix.to(gl.int64) * ending.out_matrix_stride + origin * ending.out_row_stride)
    if KIND.vector > 1:
        out = gl.multiple_of(out, 16)
    out += rows.to(gl.int64) * (ending.out_row_stride // KIND.vector * KIND.vector) + features
    own = (rows >= first) & (rows < end) if KIND.tma else rows < end
    gl.store(out, result, mask=own & (features < problem.features // KIND.vector * KIND.vector))
