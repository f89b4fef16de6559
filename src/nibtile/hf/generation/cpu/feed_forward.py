"""MLPs and layers of experts. Each adds its result to `out`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import SiLU
from transformers.activations import SiLUActivation

from nibtile.fp4.experts import MAX_EXPERTS
from nibtile.fp4.tiers.cpu import gemv
from nibtile.fp4.tiers.cpu.experts import activate_rows, combine
from nibtile.hf.generation.cpu.eligible import check_part, check_stock, check_unhooked, checked, require
from nibtile.hf.generation.cpu.lowering import Lowering
from nibtile.layers.cpu import dense
from nibtile.layers.cpu.routing import Routing, route
from nibtile.layers.cpu.rows import scale_and_add
from nibtile.nn import FP4Experts


def feed_forward(layer: Any, x: Tensor, out: Tensor, step: Lowering) -> None:
    block = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
    if "experts" not in block._modules:
        return _mlp(block, x, out, step)
    check_part(block, "MoeBlock", "MoE", "Moe")
    require(not (block.training and getattr(block, "jitter_noise", 0)), "its router adds noise")
    ids, weights = _route(block.router if hasattr(block, "router") else block.gate, x, step)
    part = step.rows("experts' sum", x.shape[1])
    _experts(block.experts, x, ids, weights, part, step)
    scale_and_add(part, out, residual=out)
    if "shared_experts" in block._modules:
        _mlp(block.shared_experts, x, out, step)
    if "shared_expert" in block._modules:
        step.project(x, (block.shared_expert_gate, gate := step.rows("shared gate", 1)))
        _mlp(block.shared_expert, x, part, step, adds=False)
        scale_and_add(part, out, gate=gate.expand(part.shape), residual=out)


def _check_silu(module: Any) -> None:
    require(type(module) in (SiLU, SiLUActivation), f"its activation is a {type(module).__name__}")
    check_stock(module)


def _mlp(mlp: Any, x: Tensor, out: Tensor, step: Lowering, adds: bool = True) -> None:
    check_part(mlp, "MLP")
    _check_silu(mlp.act_fn)
    width = getattr(mlp.down_proj, "in_features", 0)
    both, gated = step.rows("gate and up", 2 * width), step.rows("gated", width)
    step.project(x, (mlp.gate_proj, both[:, :width]), (mlp.up_proj, both[:, width:]))
    activate_rows(both, "silu", gated)
    step.project(gated, (mlp.down_proj, out), adds=adds)


def _route(router: Any, x: Tensor, step: Lowering) -> tuple[Tensor, Tensor]:
    check_part(router, "Router")
    name, experts, choices = type(router).__name__, len(router.weight), router.top_k
    routing = Routing(normalises=getattr(router, "norm_topk_prob", True))
    if name.startswith("DeepseekV3"):
        routing = routing._replace(sigmoid=True, groups=router.num_group, kept_groups=router.topk_group, group_best=2)
    elif name.startswith("DeepseekV2"):
        require(router.topk_method in ("greedy", "group_limited_greedy"), f"its router is {router.topk_method}")
        routing = (
            Routing()
            if router.topk_method == "greedy"
            else Routing(groups=router.num_group, kept_groups=router.topk_group)
        )
    size = experts // routing.groups
    is_possible = routing.kept_groups <= routing.groups and 0 < choices <= routing.kept_groups * size
    require(is_possible and size * routing.groups == experts <= MAX_EXPERTS, "its router has other sizes")
    bias = checked(router.e_score_correction_bias, experts) if routing.sigmoid else None

    logits, weights = step.rows("router's logits", experts), step.rows("experts' weights", choices)
    ids = step.rows("experts' ids", choices, dtype=torch.int64)
    dense.gemv(x, checked(router.weight, experts, x.shape[1]), None, logits)
    route(logits, bias, getattr(router, "routed_scaling_factor", 1), routing, ids, weights)
    return ids, weights


def _experts(layer: Any, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor, step: Lowering) -> None:
    if is_fp4 := type(layer) is FP4Experts:
        check_unhooked(layer)
    else:
        check_part(layer, "Experts")
        _check_silu(layer.act_fn)
    experts, _, width = (layer.down if is_fp4 else layer.down_proj).shape
    hidden, pairs = x.shape[1], ids.flatten()
    sizes = {"experts' gate and up": 2 * width, "experts' gated": width, "experts' results": hidden}
    both, gated, results = (step.rows(name, ids.shape[1], size).flatten(0, 1) for name, size in sizes.items())

    def multiply(rows: Tensor, name: str, products: Tensor) -> None:
        shape = experts, products.shape[1], rows.shape[1]
        if not is_fp4:
            return dense.chosen_gemv(rows, checked(getattr(layer, f"{name}_proj"), *shape), pairs, products)
        weight, matrices = step.fp4_weights(getattr(layer, name), getattr(layer, f"{name}_bias"), *shape)
        gemv.gemv(gemv.prepare(rows, step.is_16_bit), matrices, weight.format, products, ids=pairs)

    multiply(x, "gate_up", both)
    activate_rows(both, layer.activation if is_fp4 else "silu", gated)
    multiply(gated, "down", results)
    combine(results, ids, weights, experts, out)
