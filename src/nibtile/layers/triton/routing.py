"""From a router's logits to each token's experts and their weights. A program holds all of one token's scores."""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.layers.params import Router
from nibtile.runtime.integers import tile_for
from nibtile.runtime.kernels.arguments import KernelConfig, kernel_config
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_LOWEST = tl.constexpr(-3e38)  # above the mark of what cannot be chosen


def routing_config(router: Router, experts: int) -> KernelConfig:
    routing = router.routing if router.routing.kept_groups < router.routing.groups else None
    groups = 1 if routing is None else routing.groups
    return kernel_config(
        **router.routing._asdict() | {"groups": groups},
        size=experts // groups,
        size_tile=tile_for(experts // groups, 1, 2**30),
        group_tile=tile_for(groups, 1, 2**30),
        choices=router.choices,
        choice_tile=tile_for(router.choices, 1, 2**30),
        scale=float(router.scale),
    )


@triton.jit
def _in_best_groups(ranks: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """For `ranks [groups, size]`."""
    sums, place = tl.max(ranks, 1, return_indices=True)
    if CFG.group_best == 2:
        sums += tl.max(tl.where(tl.arange(0, CFG.size_tile)[None, :] == place[:, None], -float("inf"), ranks), 1)
    groups = tl.arange(0, CFG.group_tile)
    is_tied = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
    better = tl.sum(((sums[None, :] > sums[:, None]) | is_tied).to(tl.int32), 1)
    return (better < CFG.kept_groups)[:, None]


@triton.jit
def choose_experts(
    logits: tl.tensor, bias: "tl.tensor | None", ids: tl.tensor, weights: tl.tensor, row: tl.tensor, CFG: tl.constexpr
) -> None:
    """The ids are valid whatever the logits hold. The first expert wins a tie."""
    group, member = tl.arange(0, CFG.group_tile)[:, None], tl.arange(0, CFG.size_tile)[None, :]
    experts, inside = group * CFG.size + member, (group < CFG.groups) & (member < CFG.size)
    given = tl.load(logits + experts, mask=inside, other=-float("inf"), cache_modifier=".cg").to(tl.float32)
    ranks = tl.sigmoid(given) if CFG.sigmoid else given
    if bias is not None:
        ranks += tl.load(bias + experts, mask=inside, other=0.0).to(tl.float32)
    ranks = tl.where(inside, tl.where(ranks > _LOWEST, ranks, _LOWEST), -float("inf"))
    if CFG.groups > 1:
        ranks = tl.where(_in_best_groups(ranks, CFG), ranks, -float("inf"))

    COUNT: tl.constexpr = CFG.group_tile * CFG.size_tile
    ranks, places, choices = tl.reshape(ranks, (COUNT,)), tl.arange(0, COUNT), tl.arange(0, CFG.choice_tile)
    chosen = tl.zeros((CFG.choice_tile,), tl.int32)
    for choice in range(CFG.choices):
        place = tl.argmax(ranks, 0)
        ranks = tl.where(places == place, -float("inf"), ranks)
        chosen = tl.where(choices == choice, place // CFG.size_tile * CFG.size + place % CFG.size_tile, chosen)

    wanted = choices < CFG.choices
    own = tl.load(logits + chosen, mask=wanted, other=-float("inf"), cache_modifier=".cg").to(tl.float32)
    if CFG.sigmoid:
        scores, total = tl.sigmoid(own), 1.0
    else:
        largest = tl.max(given)
        scores, total = tl.exp(own - largest), tl.sum(tl.exp(given - largest))
    if CFG.normalises:
        total = tl.sum(scores, 0) + 1e-20
    tl.store(ids + row * CFG.choices + choices, chosen, mask=wanted)
    tl.store(weights + row * CFG.choices + choices, scores * (CFG.scale / total), mask=wanted)


@triton.jit
def _choose_experts_kernel(
    logits: tl.tensor,
    bias: "tl.tensor | None",
    ids: tl.tensor,
    weights: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    choose_experts(logits + row * (CFG.groups * CFG.size), bias, ids, weights, row, CFG)


def route_tokens(logits: Tensor, router: Router, ids: Tensor, weights: Tensor) -> None:
    """All are contiguous."""
    config, warps = routing_config(router, logits.shape[1]), tile_for(logits.shape[1] // 256, 1, 8)
    launch(_choose_experts_kernel, (len(logits),), logits, router.score_bias, ids, weights, config, num_warps=warps)
