"""Which kernels each op launches."""

import torch
from torch import Tensor

from nibtile.fp4.formats import RULES
from nibtile.fp4.kernels.dequantize_blocks import dequantize_blocks
from nibtile.fp4.kernels.global_scale import row_scales, tensor_scale
from nibtile.fp4.kernels.operand import Operand
from nibtile.fp4.kernels.product import product, term_count
from nibtile.fp4.kernels.quantize_blocks import quantize_blocks
from nibtile.fp4.tuning import fuses_decoding, fuses_quantizing, product_config
from nibtile.runtime.device import gpu_of


def quantize(
    x: Tensor,
    format: str,
    rule: str,
    given_scale: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    found_scale: Tensor | None,
) -> None:
    if found_scale is not None:
        tensor_scale(x, rule, found_scale)
    quantize_blocks(x, format, rule, given_scale if found_scale is None else found_scale, codes, scales)


def dequantize(codes: Tensor, scales: Tensor, format: str, global_scale: Tensor | None, out: Tensor) -> None:
    dequantize_blocks(Operand(codes[None], scales[None], format, "plain", global_scale), out[None])


def linear(
    x: Tensor,
    activations: str | None,
    input_scale: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    format: str,
    layout: str,
    global_scale: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    if out.numel() == 0:
        return
    gpu, (rows, features), depth = gpu_of(x.device), out.shape, x.shape[1]
    if activations == "nvfp4" and input_scale is None:
        input_scale = x.new_empty((rows,), dtype=torch.float32)
        row_scales(x, RULES[activations][0], input_scale)
    if activations is not None and not fuses_quantizing(rows, features * depth, activations):
        rounded = x.new_empty(x.shape, dtype=torch.bfloat16)
        quantize_blocks(x, activations, RULES[activations][0], input_scale, rounded, None)
        x, activations = rounded, None
    terms = term_count(x.dtype, format) if activations is None else 1
    config = product_config(gpu, 1, rows, features, depth, terms)
    weight = Operand(codes[None], scales[None], format, layout, global_scale)
    product(x[None], activations, input_scale, weight, bias, out[None], config)


def matmul(
    a_codes: Tensor,
    a_scales: Tensor,
    a_format: str,
    a_layout: str,
    a_global_scale: Tensor | None,
    b_codes: Tensor,
    b_scales: Tensor,
    b_format: str,
    b_layout: str,
    b_global_scale: Tensor | None,
    out: Tensor,
) -> None:
    if out.numel() == 0:
        return
    gpu, (batch, rows, features), depth = gpu_of(out.device), out.shape, 2 * a_codes.shape[2]
    a = Operand(a_codes, a_scales, a_format, a_layout, None)
    left: Operand | Tensor = a
    if not fuses_decoding(rows, features * depth):
        left = dense = out.new_empty((batch, rows, depth), dtype=torch.bfloat16)
        dequantize_blocks(a, dense)
    config = product_config(gpu, batch, rows, features, depth, terms=1)
    product(
        left, None, a_global_scale, Operand(b_codes, b_scales, b_format, b_layout, b_global_scale), None, out, config
    )
