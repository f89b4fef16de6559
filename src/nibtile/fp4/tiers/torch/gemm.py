"""Dequantisation and GEMMs: decode a run of rows, multiply in float32, and move on."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from nibtile.fp4 import layouts
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.fragments import UNIT, from_fragments
from nibtile.fp4.params import DequantizeParams, FP4Operand, LinearBackwardParams, LinearParams, MatmulParams
from nibtile.fp4.tiers.torch.fp8 import fp8_rows, fp8_weight
from nibtile.fp4.tiers.torch.minifloats import Dequantizer, dequantizer_for, scale_of_rows
from nibtile.fp4.tiers.torch.quantizer import global_scale_for, quantize_rows, row_amax
from nibtile.runtime.integers import ceil_div, row_passes

# The weight is dequantised once for each run of left rows, so those runs are long: 128 MiB in float32.
_LEFT_ELEMENTS = 2**25
_TILE_ROWS = 128  # every layout keeps a multiple of this many rows together


def _read(
    operand: FP4Operand, k: int, dequantizer: Dequantizer, rows: slice, fp8: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The rows' float32 values, and the tensor scale that is still to be applied."""
    codes = operand.codes[rows]
    shape = rows.stop - rows.start, k // BLOCK_SIZES[operand.format]
    if operand.layout == "fragments":
        panels = slice(rows.start // UNIT, ceil_div(rows.stop, UNIT))
        codes, scales = from_fragments(operand.codes[panels], operand.scales[panels], shape[0], k)
    elif operand.layout == "aiter":
        codes, scales = (
            layouts.from_aiter_codes(codes),
            layouts.from_aiter_scales(operand.scales[rows.start :], *shape),
        )
    elif operand.layout == "blocked":
        tile_bytes = ceil_div(shape[1], 4) * 512
        tiles = operand.scales[rows.start // 128 * tile_bytes : ceil_div(rows.stop, 128) * tile_bytes]
        scales = layouts.from_blocked(tiles, *shape)
    else:
        scales = operand.scales[rows]
    scale = None if operand.global_scale is None else scale_of_rows(operand.global_scale, rows)
    if not fp8 or k == 0:
        return dequantizer(codes, scales), scale
    values, fp8_scale = fp8_weight(dequantizer(codes, scales), scales, operand.format)
    return values, fp8_scale if scale is None else fp8_scale * scale


def dequantize(params: DequantizeParams) -> None:
    (codes, scales, format, _, global_scale), out = params
    dequantizer = dequantizer_for(format, out.device)
    for rows in row_passes(*out.shape):
        values = dequantizer(codes[rows], scales[rows], torch.promote_types(out.dtype, torch.float32))
        out[rows] = values if global_scale is None else values.mul_(scale_of_rows(global_scale, rows))


def linear(params: LinearParams) -> None:
    x, activations, input_scale, weight, bias, out = params

    def read_a(rows: slice) -> tuple[Tensor, Tensor | None]:
        if activations is None:
            return x[rows].float(), None
        if activations == "fp8":
            return fp8_rows(x[rows])
        given = input_scale if input_scale is None or input_scale.ndim == 0 else input_scale[rows]
        return _round_rows(x[rows], activations, given)

    gemm(read_a, weight, x.shape[1], bias, out, activations == "fp8")


def linear_backward(params: LinearBackwardParams) -> None:
    dgrad_gemm(*params)


def matmul(params: MatmulParams) -> None:
    a, b, out = params
    dequantizer, k = dequantizer_for(a.format, out.device), 2 * a.codes.shape[2]
    for batch in range(len(out)):
        gemm(functools.partial(_read, a.at(batch), k, dequantizer), b.at(batch), k, None, out[batch])


def _round_rows(x: Tensor, format: str, given_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """x's values after quantisation, without their tensor scale, and that scale."""
    rule, dequantizer = RULES[format][0], dequantizer_for(format, x.device)
    if format == "nvfp4" and given_scale is None:
        given_scale = global_scale_for(row_amax(x), rule)
    values = x.new_empty(x.shape, dtype=torch.float32)
    for rows in row_passes(*x.shape):
        scale = None if given_scale is None else scale_of_rows(given_scale, rows)
        values[rows] = dequantizer(*quantize_rows(x[rows], format, rule, scale))
    return values, None if given_scale is None else scale_of_rows(given_scale, slice(None))


def gemm(
    read_a: Callable[[slice], tuple[Tensor, Tensor | None]],
    weight: FP4Operand,
    k: int,
    bias: Tensor | None,
    out: Tensor,
    fp8: bool = False,
) -> None:
    dequantizer = dequantizer_for(weight.format, out.device)
    # The floors on the two widths keep a pass's sums within 32 MiB when K is small.
    for rows in row_passes(out.shape[0], max(k, 512), _LEFT_ELEMENTS, _TILE_ROWS):
        left, a_scale = read_a(rows)
        for columns in row_passes(out.shape[1], max(k, len(left) // 8), multiple=_TILE_ROWS):
            b, b_scale = _read(weight, k, dequantizer, columns, fp8)
            acc = left @ b.T
            if a_scale is not None:
                acc *= a_scale
            if b_scale is not None:
                acc *= b_scale.view(1, -1)
            out[rows, columns] = acc if bias is None else acc.add_(bias[columns])


def dgrad_gemm(left: Tensor, weight: FP4Operand, out: Tensor) -> None:
    """`left @ weight`."""
    dequantizer, k = dequantizer_for(weight.format, out.device), out.shape[1]
    for rows in row_passes(len(left), max(k, 512), _LEFT_ELEMENTS):
        acc = out.new_zeros(out[rows].shape, dtype=torch.float32)
        for features in row_passes(left.shape[1], max(k, len(acc) // 8), multiple=_TILE_ROWS):
            values, scale = _read(weight, k, dequantizer, features)
            given = left[rows, features].float()
            acc.addmm_(given if scale is None else given * scale.view(1, -1), values)
        out[rows] = acc
