"""From a consumer's accumulator to the result in memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.activation import activate
from nibtile.fp4.common.dequantize import residual_scale
from nibtile.fp4.common.scheduler import rows_of, stored_feature
from nibtile.fp4.tiers.hopper.feature_scales import load_fp8_scales
from nibtile.fp4.tiers.hopper.tile_rows import first_read_row, part_start

_SLOT = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))
_BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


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
    scales: gl.tensor  # the packed ones, among which are the FP8 scales
    scales_stride: gl.tensor


@gluon.constexpr_function
def _result_layout(width: int, terms: int, slices: int) -> gl.BlockedLayout | gl.DistributedLinearLayout:
    """For `[rows, features]`. With one slice it is as wgmma leaves it, with a thread's two features side by side."""
    if slices > 1:
        return gl.BlockedLayout([1, 2], [slices, 32 // slices], [4, 1], [1, 0])
    row_bits = [[1 << bit >> terms - 1, 0] for bit in range(width.bit_length() - 1)]
    registers, lanes = [[0, 1], *row_bits[terms - 1 : 1], *row_bits[3:]], [*row_bits[1:3], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16], [0, 32]], [], [width // terms, 64])


@gluon.constexpr_function
def _paired_layout(width: int, terms: int, slices: int) -> gl.BlockedLayout | gl.DistributedLinearLayout:
    """For `[rows, features / 2, 2]`. The lanes that had the gate and those that had up swap half of their rows."""
    source = _result_layout(width, terms, slices)
    if slices > 1 or len(source.reg_bases) == 1:
        return gl.BlockedLayout([1, 2, 2], [2 * slices, 16 // slices, 1], [4, 1, 1], [2, 1, 0])
    kept, lanes = source.reg_bases[:1] + source.reg_bases[2:], source.lane_bases[:4] + source.reg_bases[1:2]
    registers, lanes = [[0, 0, 1], *([*each, 0] for each in kept)], [[*each, 0] for each in lanes]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 8, 0], [0, 16, 0]], [], [width // terms, 32, 2])


@gluon.constexpr_function
def _whole_lines(features: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // features, features // 8], [4, 1], [1, 0])


@gluon.jit
def _own_rows(segment: gl.tuple, PART: gl.constexpr, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The result's row at which a part starts, and from there the first and the end of those that it stores."""
    first_row, end_row = rows_of(segment, CFG)
    origin = (first_read_row(segment, CFG) + part_start(CFG.parts, PART)) // CFG.terms
    return origin.to(gl.int64), first_row // CFG.terms - origin, end_row // CFG.terms - origin


@gluon.jit
def load_vectors(
    epilogue: gl.tuple, problem: gl.tuple, segment: gl.tuple, panel: gl.tensor, PART: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    """The rows' scales, the features' tensor scales, FP8 scales and biases, or stand-ins."""
    LAYOUT: gl.constexpr = _result_layout(CFG.parts[PART], CFG.terms, CFG.slices)
    own = panel * 16 + gl.arange(0, 64 // CFG.slices, gl.SliceLayout(0, LAYOUT))[None, :]
    inside, matrix = own < problem.n, segment.matrix.to(gl.int64)
    features = stored_feature(own, problem, CFG).to(gl.int64)
    by_row, factor, fp8_scale, bias = 1.0, 1.0, 1.0 if CFG.scales_rows else residual_scale(CFG.format, CFG.dtype), 0.0
    if CFG.scales_a:
        origin, _, end = _own_rows(segment, PART, CFG)
        rows = gl.arange(0, CFG.parts[PART] // CFG.slices, _BY_THREAD)
        by_row = gl.load(epilogue.a_scale + (origin + rows) * epilogue.a_scale_stride, mask=rows < end)
    if CFG.scales_weight:
        at = matrix * epilogue.weight_scale_matrix_stride + features * epilogue.weight_scale_stride
        factor = gl.load(epilogue.weight_scale + at, mask=inside)
    if CFG.fp8:
        fp8_scale = load_fp8_scales(epilogue, problem, matrix, own, CFG)
    if CFG.adds_bias:
        bias = gl.load(
            epilogue.bias + matrix * epilogue.bias_matrix_stride + features * epilogue.bias_stride, mask=inside
        )
    return by_row, factor, fp8_scale, bias


@gluon.jit
def in_register_order(acc: gl.tensor) -> gl.tensor:
    """wgmma's `[64, rows]` as `[rows / 8, 512]`, whose last axis is pair, lane, row, feature."""
    ROWS: gl.constexpr = acc.shape[1]
    acc = acc.reshape([4, 2, 8, ROWS // 8, 4, 2]).permute(3, 0, 2, 4, 5, 1).reshape([ROWS // 8, 512])
    return gl.convert_layout(acc, _SLOT, assert_trivial=True)


@gluon.jit
def as_rows(acc: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """From `in_register_order` to `[rows, features]`, with terms and slices added up."""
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
def _activated(result: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = result.shape[0]
    if CFG.gated:
        both = result.reshape([ROWS, 4 // CFG.slices, 2, 8]).permute(0, 1, 3, 2).reshape([ROWS, 32 // CFG.slices, 2])
        gate, up = gl.convert_layout(both, _paired_layout(ROWS * CFG.terms * CFG.slices, CFG.terms, CFG.slices)).split()
        return activate(gate, up, CFG)
    else:
        return activate(result, 1.0, CFG)


@gluon.jit
def store(
    acc: gl.tensor,
    vectors: gl.tuple,
    epilogue: gl.tuple,
    problem: gl.tuple,
    segment: gl.tuple,
    panel: gl.tensor,
    PART: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    by_row, factor, fp8_scale, bias = vectors
    result = as_rows(acc, CFG)
    if CFG.scales_a:
        result *= gl.convert_layout(by_row, gl.SliceLayout(1, result.type.layout))[:, None]
    result *= factor * fp8_scale
    if CFG.adds_bias:
        result += bias.to(gl.float32)
    if CFG.function is not None:
        result = _activated(result, CFG)
    result = result.to(epilogue.out.dtype.element_ty)
    if result.shape[0] >= 128:
        result = gl.convert_layout(result, _whole_lines(result.shape[1]))

    # A worker's arguments lose their known divisibility, so it is stated again here.
    INPUTS: gl.constexpr = 2 if CFG.gated else 1
    origin, first, end = _own_rows(segment, PART, CFG)
    rows = gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]
    features = panel * (16 // INPUTS) + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
    out = epilogue.out + (segment.matrix.to(gl.int64) * epilogue.out_matrix_stride + origin * epilogue.out_row_stride)
    if CFG.vector > 1:
        out = gl.multiple_of(out, 16)
    out += rows.to(gl.int64) * (epilogue.out_row_stride // CFG.vector * CFG.vector) + features
    own = (rows >= first) & (rows < end) if CFG.tma else rows < end
    gl.store(out, result, mask=own & (features < problem.n // (INPUTS * CFG.vector) * CFG.vector))
