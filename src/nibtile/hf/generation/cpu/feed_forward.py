"""MLPs and layers of experts. Each adds its result to `out`."""

import torch
from torch import Tensor

from nibtile.fp4.experts import SILU
from nibtile.fp4.packed import PackedFP4Tensor
from nibtile.fp4.tiers.cpu import gemv
from nibtile.fp4.tiers.cpu.experts import activate_rows, combine
from nibtile.hf.generation.cpu.lowering import Lowering, fp4_gemv
from nibtile.hf.generation.decoder import Experts, Mlp, Projection
from nibtile.hf.generation.eligible import require
from nibtile.layers.cpu import dense
from nibtile.layers.cpu.routing import route
from nibtile.layers.cpu.rows import scale_and_add


def feed_forward(layer: Mlp | Experts, x: Tensor, out: Tensor, step: Lowering) -> None:
    if isinstance(layer, Mlp):
        return _mlp(layer, x, out, step)
    _experts(layer, x, part := step.rows("experts' sum", x.shape[1]), step)
    scale_and_add(part, out, residual=out)
    if layer.shared is None:
        return None
    if layer.shared_gate is None:
        return _mlp(layer.shared, x, out, step)
    step.project(x, (layer.shared_gate, gate := step.rows("shared gate", 1)))
    _mlp(layer.shared, x, part, step, adds=False)
    return scale_and_add(part, out, gate=gate.expand(part.shape), residual=out)


def _mlp(mlp: Mlp, x: Tensor, out: Tensor, step: Lowering, adds: bool = True) -> None:
    width = mlp.gate.n
    both, gated = step.rows("gate and up", 2 * width), step.rows("gated", width)
    step.project(x, (mlp.gate, both[:, :width]), (mlp.up, both[:, width:]))
    activate_rows(both, SILU, gated)
    step.project(gated, (mlp.down, out), adds=adds)


def _experts(layer: Experts, x: Tensor, out: Tensor, step: Lowering) -> None:
    require(not layer.interleaved, "its experts are stored transposed")
    require(layer.gate_up.activations is None, "its experts quantise their input")
    (routing, choices, scale, score_bias), (experts, hidden, width) = layer.router, layer.down.weight.shape
    logits, weights = step.rows("router's logits", experts), step.rows("experts' weights", choices)
    ids = step.rows("experts' ids", choices, dtype=torch.int64)
    step.project(x, (layer.logits, logits))
    route(logits, score_bias, scale, routing, ids, weights)
    sizes = {"experts' gate and up": 2 * width, "experts' gated": width, "experts' results": hidden}
    both, gated, results = (step.rows(name, choices, size).flatten(0, 1) for name, size in sizes.items())

    def multiply(rows: Tensor, by: Projection, products: Tensor) -> None:
        if isinstance(by.weight, PackedFP4Tensor):
            fp4_gemv(gemv.prepare(rows, step.is_16_bit), by.weight, by.bias, products, ids=ids.flatten())
        else:
            dense.chosen_gemv(rows, by.weight, ids.flatten(), products)

    multiply(x, layer.gate_up, both)
    activate_rows(both, layer.activation, gated)
    multiply(gated, layer.down, results)
    combine(results, ids, weights, experts, out)
