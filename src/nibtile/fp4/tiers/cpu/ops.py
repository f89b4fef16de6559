"""The tier's function for each op."""

import torch
from torch import Tensor

from nibtile.fp4.experts import token_passes
from nibtile.fp4.params import FP4Operand, Layer, LinearParams, MoeParams
from nibtile.fp4.tiers.cpu import gemv
from nibtile.fp4.tiers.cpu.experts import activate_rows, combine
from nibtile.fp4.tiers.cpu.gemm import gemm
from nibtile.fp4.tiers.cpu.gptq import gptq_block
from nibtile.fp4.tiers.cpu.quantizer import quantize, rounded_rows
from nibtile.fp4.tiers.cpu.weights import Weights, weights_of
from nibtile.fp4.tiers.torch.experts import exact_groups
from nibtile.runtime import recording
from nibtile.runtime.cpu import host
from nibtile.runtime.integers import row_passes
from nibtile.runtime.tiers import Declined

__all__ = ["gptq_block", "linear", "moe", "quantize"]

_ROUNDED_ELEMENTS = 2**23


def _obstacle(out: Tensor, activations: str | None, *weights: FP4Operand) -> Declined | None:
    if activations == "fp8":
        return Declined("its kernels cannot round a weight to FP8")
    if any(each.layout != "plain" for each in weights):
        return Declined("the weight is in a GPU's layout")
    return Declined("it is empty") if 0 in (out.numel(), *(each.codes.numel() for each in weights)) else None


def _multiply(x: Tensor, is_16_bit: bool, weights: Weights, format: str, out: Tensor) -> None:
    if len(x) <= gemv.MOST_ROWS:
        gemv.gemv(gemv.prepare(x, is_16_bit), weights, format, out)
    else:
        gemm(x, weights, format, out)


def linear(params: LinearParams) -> Declined | None:
    x, activations, input_scale, weight, bias, out = params
    if reason := _obstacle(out, activations, weight):
        return reason
    weights = weights_of(weight, bias, host.instruction_set())
    if activations is None:
        _multiply(x, x.itemsize == 2, weights, weight.format, out)
        return None
    for rows in row_passes(len(x), x.shape[1], _ROUNDED_ELEMENTS, 256):
        scale = input_scale if input_scale is None or input_scale.ndim == 0 else input_scale[rows]
        _multiply(rounded_rows(x[rows], activations, scale), x.itemsize == 2, weights, weight.format, out[rows])
    return None


def moe(params: MoeParams) -> Declined | None:
    layer, down_bias, activations, out = params
    if reason := _obstacle(layer.ids, activations, layer.up, layer.down):
        return reason
    isa = host.instruction_set()
    up, down = weights_of(layer.up, layer.up_bias, isa), weights_of(layer.down, down_bias, isa)
    for part in token_passes(layer.ids, out.shape[1], layer.width, 4):
        x, ids = layer.x[part], layer.ids[part]
        results = _rows(x, ids.numel(), out.shape[1])
        run = _by_pair if len(x) == 1 or ids.numel() <= layer.experts else _by_expert
        run(layer, x, ids.flatten(), up, down, results)
        combine(results, ids, layer.weights[part], layer.experts, out[part])
    return None


def _rows(like: Tensor, count: int, width: int) -> Tensor:
    return like.new_empty((count, width), dtype=torch.float32)


def _by_pair(layer: Layer, x: Tensor, ids: Tensor, up: Weights, down: Weights, results: Tensor) -> None:
    """Few tokens share an expert, so each choice is a GEMV, and the host needs no id."""
    both, gated = _rows(x, len(ids), layer.up_features), _rows(x, len(ids), layer.width)
    gemv.gemv(gemv.prepare(x, x.itemsize == 2), up, layer.up.format, both, ids=ids)
    activate_rows(both, layer.activation, gated)
    gemv.gemv(gemv.prepare(gated, x.itemsize == 2), down, layer.down.format, results, ids=ids)


def _by_expert(layer: Layer, x: Tensor, ids: Tensor, up: Weights, down: Weights, results: Tensor) -> None:
    recording.abandon()
    for expert, pairs in exact_groups(
        ids.long().where((ids >= 0) & (ids < layer.experts), layer.experts), layer.experts
    ):
        both, gated, last = (_rows(x, len(pairs), size) for size in (layer.up_features, layer.width, x.shape[1]))
        _multiply(x[pairs // (len(ids) // len(x))], x.itemsize == 2, up.at(expert), layer.up.format, both)
        activate_rows(both, layer.activation, gated)
        _multiply(gated, x.itemsize == 2, down.at(expert), layer.down.format, last)
        results[pairs] = last
