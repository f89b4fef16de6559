"""What a step's kernels compute, in float64."""

import torch
from torch import Tensor

from nibtile.layers.params import Norm, Router


def normalised(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.double()
    if norm is None:
        return x
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * (norm.weight.double() + norm.offset)


def turned(x: Tensor, turns: Tensor) -> Tensor:
    """`x [B, heads, D]`, whose first features turn in halves, by `turns [B, 2, angles]`."""
    (cos, sin), angles = turns.double()[:, :, None].unbind(1), turns.shape[2]
    a, b, rest = x.double().split([angles, angles, x.shape[-1] - 2 * angles], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def routed(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """The ids, best first, and their weights."""
    routing, choices, scale, bias = router
    scores = logits.double().sigmoid() if routing.sigmoid else logits.double().softmax(1)
    ranks = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
    groups = ranks.topk(routing.group_best).values.sum(2)
    ranks = ranks.where((groups >= groups.topk(routing.kept_groups).values[:, -1:])[..., None], -torch.inf)
    weights = scores.gather(1, ids := ranks.flatten(1).topk(choices).indices)
    return ids, scale * weights / (weights.sum(1, keepdim=True) if routing.normalises else 1)


def kept(scores: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Which tokens may be drawn."""
    best = scores.double().topk(min(top_k, scores.shape[1])).values
    chances = (best / temperature).softmax(1)
    stay = (chances.cumsum(1) - chances < top_p + (top_p == 1)) & (chances >= min_p * chances[:, :1])
    return (scores >= best.gather(1, stay.sum(1, keepdim=True).clamp(min=1) - 1)) & scores.isfinite()
