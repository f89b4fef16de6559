"""From a consumer's accumulator to the result in memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.dequantize import residual_scale
from nibtile.fp4.tiers.hopper.scheduler import first_read_row, part_start

_WHOLE_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class EpilogueArgs(NamedTuple):
    """Where sums go, and what is applied to them first. Rows count on from one matrix to the next."""

    out: gl.tensor
    out_matrix_stride: gl.tensor  # beyond that of the matrix's rows
    out_row_stride: gl.tensor
    a_scale: gl.tensor
    a_scale_stride: gl.tensor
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
    epilogue: gl.tuple, problem: gl.tuple, matrix: gl.tensor, panel: gl.tensor, WIDTH: gl.constexpr, CFG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The tensor scale and the bias, or stand-ins."""
    LAYOUT: gl.constexpr = _result_layout(WIDTH, CFG.terms, CFG.slices)
    features = panel * 16 + gl.arange(0, 64 // CFG.slices, gl.SliceLayout(0, LAYOUT))[None, :]
    inside, matrix, features = features < problem.n, matrix.to(gl.int64), features.to(gl.int64)
    factor, bias = 1.0, 0.0
    if CFG.scales_weight:
        at = matrix * epilogue.weight_scale_matrix_stride + features * epilogue.weight_scale_stride
        factor = gl.load(epilogue.weight_scale + at, mask=inside)
    if CFG.adds_bias:
        bias = gl.load(
            epilogue.bias + matrix * epilogue.bias_matrix_stride + features * epilogue.bias_stride, mask=inside
        )
    return factor, bias


@gluon.jit
def _as_rows(acc: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """From `fixup.in_register_order` to `[rows, features]`, with terms and slices added up."""
    WIDTH: gl.constexpr = 8 * acc.shape[0]
    LAYOUT: gl.constexpr = _result_layout(WIDTH, CFG.terms, CFG.slices)
    ROWS: gl.constexpr = WIDTH // CFG.slices // CFG.terms
    acc = acc.reshape([WIDTH // 8, 32, 4, 2, 2]).permute(0, 2, 3, 1, 4)
    if CFG.terms == 2:
        acc = gl.sum(acc, 2)
    if CFG.slices == 1:
        return gl.convert_layout(acc.reshape([ROWS, 64]), LAYOUT, assert_trivial=True)
    else:
        # Every slice of the weight met every slice of the rows. Only the matching ones count.
        acc = acc.reshape([CFG.slices, ROWS, CFG.slices, 64 // CFG.slices]).permute(0, 2, 1, 3)
        acc = acc.reshape([CFG.slices * CFG.slices, ROWS * 64 // CFG.slices])
        meeting = gl.arange(0, CFG.slices * CFG.slices, gl.SliceLayout(1, acc.type.layout))[:, None]
        acc = gl.where(meeting // CFG.slices == meeting % CFG.slices, acc, 0.0)
        acc = gl.sum(acc.reshape([CFG.slices, CFG.slices, ROWS, 64 // CFG.slices]), 0)
        IN_THREADS: gl.constexpr = gl.BlockedLayout(
            [CFG.slices, 1, 2], [1, CFG.slices, 32 // CFG.slices], [1, 4, 1], [2, 1, 0]
        )
        return gl.convert_layout(gl.sum(gl.convert_layout(acc, IN_THREADS), 0), LAYOUT, assert_trivial=True)


@gluon.jit
def store(
    acc: gl.tensor,
    factor: gl.tensor,
    bias: gl.tensor,
    epilogue: gl.tuple,
    problem: gl.tuple,
    matrix: gl.tensor,
    first_row: gl.tensor,
    end_row: gl.tensor,
    panel: gl.tensor,
    PART: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    result = _as_rows(acc, CFG)
    origin = (first_read_row(first_row, end_row, CFG) + part_start(CFG.parts, PART)) // CFG.terms
    first, end, origin = first_row // CFG.terms - origin, end_row // CFG.terms - origin, origin.to(gl.int64)
    if CFG.scales_a:
        rows = gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]
        result *= gl.load(epilogue.a_scale + (origin + rows) * epilogue.a_scale_stride, mask=rows < end)
    result *= factor * residual_scale(CFG.format, CFG.dtype)
    if CFG.adds_bias:
        result += bias.to(gl.float32)
    result = result.to(epilogue.out.dtype.element_ty)
    if result.shape[0] >= 128:
        result = gl.convert_layout(result, _WHOLE_LINES)

    # A worker's arguments lose their known divisibility, so it is stated again here.
    rows = gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]
    features = panel * 16 + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
    out = epilogue.out + (matrix.to(gl.int64) * epilogue.out_matrix_stride + origin * epilogue.out_row_stride)
    if CFG.vector > 1:
        out = gl.multiple_of(out, 16)
    out += rows.to(gl.int64) * (epilogue.out_row_stride // CFG.vector * CFG.vector) + features
    own = (rows >= first) & (rows < end) if CFG.tma else rows < end
    gl.store(out, result, mask=own & (features < problem.n // CFG.vector * CFG.vector))
