"""Dequantisation and GEMMs: decode a run of rows, multiply in float32, and move on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nibtile.fp4 import layouts
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.fragments import UNIT, from_fragments
from nibtile.fp4.params import linear_call, matmul_call
from nibtile.fp4.tiers.torch.minifloats import Dequantizer, dequantizer_for, scale_of_rows
from nibtile.fp4.tiers.torch.quantizer import global_scale_for, quantize_rows, row_amax
from nibtile.runtime.integers import ceil_div, row_passes
from nibtile.runtime.library import plain_torch

# The weight is dequantised once for each run of left rows, so those runs are long: 128 MiB in float32.
_LEFT_ELEMENTS = 2**25
_TILE_ROWS = 128  # every layout keeps a multiple of this many rows together


@dataclass(frozen=True)
class Operand:
    """An FP4 matrix in any layout."""

    codes: Tensor
    scales: Tensor
    format: str
    layout: str
    global_scale: Tensor | None
    k: int

    def read(self, rows: slice, dequantizer: Dequantizer) -> tuple[Tensor, Tensor | None]:
        """The rows' float32 values, and the tensor scale that is still to be applied."""
        codes = self.codes[rows]
        shape = rows.stop - rows.start, self.k // BLOCK_SIZES[self.format]
        if self.layout == "fragments":
            panels = slice(rows.start // UNIT, ceil_div(rows.stop, UNIT))
            codes, scales = from_fragments(self.codes[panels], self.scales[panels], shape[0], self.k)
        elif self.layout == "aiter":
            codes, scales = (
                layouts.from_aiter_codes(codes),
                layouts.from_aiter_scales(self.scales[rows.start :], *shape),
            )
        elif self.layout == "blocked":
            tile_bytes = ceil_div(shape[1], 4) * 512
            tiles = self.scales[rows.start // 128 * tile_bytes : ceil_div(rows.stop, 128) * tile_bytes]
            scales = layouts.from_blocked(tiles, *shape)
        else:
            scales = self.scales[rows]
        return dequantizer(codes, scales), None if self.global_scale is None else scale_of_rows(self.global_scale, rows)


@plain_torch
def dequantize(codes: Tensor, scales: Tensor, format: str, global_scale: Tensor | None, out: Tensor) -> None:
    dequantizer = dequantizer_for(format, out.device)
    for rows in row_passes(*out.shape):
        values = dequantizer(codes[rows], scales[rows], torch.promote_types(out.dtype, torch.float32))
        out[rows] = values if global_scale is None else values.mul_(scale_of_rows(global_scale, rows))


@plain_torch
def linear(*arguments: Any) -> None:
    x, activations, input_scale, weight, bias, out = linear_call(arguments)

    def read_a(rows: slice) -> tuple[Tensor, Tensor | None]:
        if activations is None:
            return x[rows].float(), None
        given = input_scale if input_scale is None or input_scale.ndim == 0 else input_scale[rows]
        return _round_rows(x[rows], activations, given)

    gemm(read_a, Operand(*weight, x.shape[1]), bias, out)


@plain_torch
def linear_backward(
    d_out: Tensor, codes: Tensor, scales: Tensor, format: str, layout: str, global_scale: Tensor | None, d_x: Tensor
) -> None:
    dgrad_gemm(d_out, Operand(codes, scales, format, layout, global_scale, d_x.shape[1]), d_x)


@plain_torch
def matmul(*arguments: Any) -> None:
    first, second, out = matmul_call(arguments)
    dequantizer, k = dequantizer_for(first[2], out.device), 2 * first[0].shape[2]
    for batch in range(len(out)):
        a, b = (Operand(each[0][batch], each[1][batch], *each[2:], k) for each in (first, second))
        gemm(functools.partial(a.read, dequantizer=dequantizer), b, None, out[batch])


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
    read_a: Callable[[slice], tuple[Tensor, Tensor | None]], weight: Operand, bias: Tensor | None, out: Tensor
) -> None:
    dequantizer, k = dequantizer_for(weight.format, out.device), weight.k
    # The floors on the two widths keep a pass's sums within 32 MiB when K is small.
    for rows in row_passes(out.shape[0], max(k, 512), _LEFT_ELEMENTS, _TILE_ROWS):
        left, a_scale = read_a(rows)
        for columns in row_passes(out.shape[1], max(k, len(left) // 8), multiple=_TILE_ROWS):
            b, b_scale = weight.read(columns, dequantizer)
            acc = left @ b.T
            if a_scale is not None:
                acc *= a_scale
            if b_scale is not None:
                acc *= b_scale.view(1, -1)
            out[rows, columns] = acc if bias is None else acc.add_(bias[columns])


def dgrad_gemm(left: Tensor, weight: Operand, out: Tensor) -> None:
    """`left @ weight`."""
    dequantizer = dequantizer_for(weight.format, out.device)
    for rows in row_passes(len(left), max(weight.k, 512), _LEFT_ELEMENTS):
        acc = out.new_zeros(out[rows].shape, dtype=torch.float32)
        for features in row_passes(left.shape[1], max(weight.k, len(acc) // 8), multiple=_TILE_ROWS):
            values, scale = weight.read(features, dequantizer)
            given = left[rows, features].float()
            acc.addmm_(given if scale is None else given * scale.view(1, -1), values)
        out[rows] = acc
