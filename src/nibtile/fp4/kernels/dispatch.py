"""Which kernels each op launches."""

import torch
from torch import Tensor

from nibtile.fp4.experts import token_passes
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.kernels.combine import combine
from nibtile.fp4.kernels.cublas import cublas_product, suits_cublas
from nibtile.fp4.kernels.dense_rows import dense_rows
from nibtile.fp4.kernels.dequantize_blocks import dequantize_blocks
from nibtile.fp4.kernels.gating import gating
from nibtile.fp4.kernels.global_scale import row_scales, tensor_scale
from nibtile.fp4.kernels.operand import Operand
from nibtile.fp4.kernels.product import product, term_count
from nibtile.fp4.kernels.quantize_blocks import quantize_blocks
from nibtile.fp4.kernels.routing import route
from nibtile.fp4.kernels.scaled_product import scaled_product
from nibtile.fp4.tuning import (
    expert_config,
    fuses_decoding,
    fuses_quantizing,
    has_fp4_units,
    product_config,
    scaled_config,
)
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
    weight = Operand(codes[None], scales[None], format, layout, global_scale)
    if activations == format and layout != "fragments" and has_fp4_units(gpu, format):
        left_codes, left_scales = (codes.new_empty((1, rows, depth // size)) for size in (2, BLOCK_SIZES[format]))
        quantize_blocks(x, format, RULES[format][0], input_scale, left_codes, left_scales)
        left = Operand(left_codes, left_scales, format, "plain", input_scale)
        return scaled_product(left, weight, bias, out[None], scaled_config(gpu, 1, rows, features, depth))

    if activations is not None and not fuses_quantizing(rows, features * depth, activations):
        x, activations = dense_rows(x, activations, input_scale), None
    terms = term_count(x.dtype, format) if activations is None else 1
    config = product_config(gpu, 1, rows, features, depth, terms)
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
    a = Operand(a_codes, a_scales, a_format, a_layout, a_global_scale)
    b = Operand(b_codes, b_scales, b_format, b_layout, b_global_scale)
    if a_format == b_format and b_layout != "fragments" and has_fp4_units(gpu, a_format):
        if suits_cublas(a, b, out):
            return cublas_product(a, b, out)
        return scaled_product(a, b, None, out, scaled_config(gpu, batch, rows, features, depth))

    left = a if fuses_decoding(rows, features * depth) else dense_rows(a).view(batch, rows, depth)
    product(left, None, a_global_scale, b, None, out, product_config(gpu, batch, rows, features, depth, terms=1))


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: str,
    width: int,
    up_codes: Tensor,
    up_scales: Tensor,
    up_format: str,
    up_layout: str,
    up_global_scale: Tensor | None,
    up_bias: Tensor | None,
    down_codes: Tensor,
    down_scales: Tensor,
    down_format: str,
    down_layout: str,
    down_global_scale: Tensor | None,
    down_bias: Tensor | None,
    out: Tensor,
) -> None:
    if ids.numel() == 0 or out.numel() == 0:
        out.zero_()
        return
    gpu, experts, hidden = gpu_of(x.device), up_codes.shape[0], x.shape[1]
    up = Operand(up_codes, up_scales, up_format, up_layout, up_global_scale)
    down = Operand(down_codes, down_scales, down_format, down_layout, down_global_scale)
    terms = max(term_count(x.dtype, up_format), term_count(x.dtype, down_format))
    for part in token_passes(ids, hidden, width, x.itemsize):
        chosen = ids[part]
        config, pairs = expert_config(gpu, len(chosen), ids.shape[1], experts, terms), chosen.numel()
        routes = route(chosen, experts, config.row_tile)
        both, gated, results = (x.new_empty((pairs, size)) for size in (2 * width, width, hidden))
        product(x[None, part], None, None, up, up_bias, both[None], config, routes, gathers=True)
        gating(both, activation, gated)
        product(gated[None], None, None, down, down_bias, results[None], config, routes)
        combine(results, routes, chosen, weights[part], experts, out[part])
        del both, gated, results
