"""MLPs and layers of experts. Each adds its result to the residual stream."""

from typing import Any

import torch
from torch import Tensor

from nibtile import fp4
from nibtile.fp4.experts import Activation
from nibtile.fp4.packed import PackedFP4Tensor
from nibtile.hf.generation.decoder import Experts, Mlp
from nibtile.hf.generation.gpu import lowering
from nibtile.hf.generation.gpu.lowering import Lowering, Rows, gemv, has_gemv, matrix_of
from nibtile.layers.params import AnyWeight, Matrix
from nibtile.layers.triton.dense_gemm import are_few, dense_moe
from nibtile.layers.triton.dense_gemv import dense_gemv
from nibtile.layers.triton.gemv import Gemv
from nibtile.layers.triton.routing import route_tokens
from nibtile.runtime.plans import planned


def feed_forward(layer: Mlp | Experts, x: Rows, step: Lowering, counters: Tensor) -> None:
    if isinstance(layer, Mlp):
        return step.add(step.gated(x, layer.gate, layer.up), layer.down)
    if layer.shared is not None:
        gate = None if layer.shared_gate is None else step.project(x, layer.shared_gate)[0]
        step.add(step.gated(x, layer.shared.gate, layer.shared.up), layer.shared.down, gate)
    ids, weights = _route(layer, x, step, counters)
    experts, _, width = layer.down.weight.shape
    activated = x.x.new_empty(ids.numel(), width)
    if are_few(ids, experts) and has_gemv(x, layer.gate_up) and has_gemv(Rows(activated), layer.down):
        gemv(x, matrix_of(layer.gate_up).halves(), activated, activation=layer.activation, ids=ids)
        options: Any = {"ids": ids, "routing_weights": weights, "residual": step.hidden, "scale": step.scale}
        step.hidden = gemv(Rows(activated), [matrix_of(layer.down)], torch.empty_like(step.hidden), **options)
        return None
    return step.add_rows(grouped_experts(layer, x.normed(), ids, weights))


def _route(layer: Experts, x: Rows, step: Lowering, counters: Tensor) -> tuple[Tensor, Tensor]:
    rows = len(x.x)
    ids, weights = (x.x.new_empty((rows, layer.router.choices), dtype=each) for each in (torch.int32, torch.float32))
    if rows == 1 or rows * layer.logits.n <= lowering.MOST_GEMV_RESULTS:
        call = Gemv(x.x, [matrix_of(layer.logits)], weights.new_empty(rows, layer.logits.n), x.norm)
        dense_gemv(call, (layer.router, counters, ids, weights))
    else:
        route_tokens(step.project(x, layer.logits, dtype=torch.float32)[0], layer.router, ids, weights)
    return ids, weights


def grouped_experts(layer: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """By the kernels that the operators choose."""
    (gate_up, gate_up_bias, activations, _), (down, down_bias, *_) = layer.gate_up, layer.down
    return _grouped(
        x, gate_up, gate_up_bias, down, down_bias, ids, weights, layer.activation, activations, layer.interleaved
    )


@planned
def _grouped(
    x: Tensor,
    gate_up: AnyWeight,
    gate_up_bias: Tensor | None,
    down: AnyWeight,
    down_bias: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    activation: Activation,
    activations: str | None,
    interleaved: bool,
) -> Tensor:
    if isinstance(gate_up, PackedFP4Tensor) and isinstance(down, PackedFP4Tensor):
        options: Any = activation.options() | {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return fp4.moe(x, gate_up, down, ids, weights, activations=activations, **options)
    first, second, out = Matrix.of(gate_up, gate_up_bias), Matrix.of(down, down_bias), x.new_empty(x.shape)
    dense_moe(x, first, second, ids, weights, activation, out, interleaved)
    return out
