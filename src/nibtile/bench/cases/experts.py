"""Layers of MXFP4 experts."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from nibtile import fp4
from nibtile.bench import timing
from nibtile.bench.peers.pytorch import grouped_mm_bf16
from nibtile.bench.timing import Call, Case, normal
from nibtile.fp4 import FP4Tensor, reference

_packed_once = lru_cache(2)(fp4.pack)


@lru_cache(1)
def expert_weights(experts: int, hidden: int, width: int) -> tuple[FP4Tensor, ...]:
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    return tuple(fp4.quantize(normal(*shape).mul_(shape[2] ** -0.5), "mxfp4") for shape in shapes)


def uniform(tokens: int, experts: int, top_k: int) -> Tensor:
    return torch.rand(tokens, experts, device="cuda").topk(top_k).indices


def last_token(x: Tensor, gate_up: FP4Tensor, down: FP4Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    first, second = (FP4Tensor(each.codes[ids[-1]], each.scales[ids[-1]], "mxfp4") for each in (gate_up, down))
    return reference.moe(x, first, second, torch.arange(ids.shape[1]).cuda(), weights[-1])


def packed_moe(x: Tensor, gate_up: FP4Tensor, down: FP4Tensor, *routing: Tensor, **options: Any) -> Call:
    return partial(fp4.moe, x, _packed_once(gate_up), _packed_once(down), *routing, **options)


def moe_case(
    group: str, tokens: int, experts: int, top_k: int, hidden: int, width: int, routing: Callable[..., Tensor] = uniform
) -> Case:
    """The calls share their weights, and differ in their routing."""

    def make_inputs() -> tuple[Any, ...]:
        ids = routing(tokens, experts, top_k)
        return normal(tokens, hidden), *expert_weights(experts, hidden, width), ids, normal(tokens, top_k).softmax(-1)

    def error(name: str, result: Tensor, x: Tensor, *others: Any) -> float:
        return timing.relative_error(result[-1], last_token(x[-1], *others))

    # Over the calls, the weights that one token chooses are out of L2 again.
    read_bytes = min(timing.COLD_BYTES // 16, tokens * top_k * 3 * hidden * width // 2)
    peers = {"grouped_mm_bf16": grouped_mm_bf16}
    return Case(group, (tokens, experts, top_k, hidden, width), read_bytes, make_inputs, error, packed_moe, peers)
