"""The expert layers of `benchmarks.fp4`."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import Call, Case, normal
from benchmarks.peers import humming
from benchmarks.peers.fp4 import grouped_mm_bf16
from nibtile import fp4
from nibtile.fp4 import FP4Tensor, reference

LAYERS = [(32, 4, 2880, 2880), (128, 8, 2048, 768)]  # gpt-oss-20b and Qwen3-30B-A3B
SHARDS = [(256, 8, 7168, 256), (512, 10, 4096, 128)]  # an eighth of DeepSeek-V3's and of Qwen3.5-397B's
FP8_ERRORS: dict[str, Any] = {"worst_error": 6e-2, "worst_peer_error": 6e-2}

_packed_once = lru_cache(2)(fp4.pack)


@lru_cache(1)
def expert_weights(experts: int, hidden: int, width: int) -> tuple[FP4Tensor, ...]:
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    return tuple(fp4.quantize(normal(*shape).mul_(shape[2] ** -0.5), "mxfp4") for shape in shapes)


def uniform(tokens: int, experts: int, top_k: int) -> Tensor:
    return torch.rand(tokens, experts, device="cuda").topk(top_k).indices


def zipf(tokens: int, experts: int, top_k: int) -> Tensor:
    """The nth most popular expert is drawn with a weight of 1 / n."""
    odds = 1 / (1 + torch.randperm(experts, device="cuda"))
    return odds.expand(tokens, experts).multinomial(top_k)


def with_shared(tokens: int, experts: int, top_k: int) -> Tensor:
    """Every token also takes the last expert."""
    return torch.nn.functional.pad(uniform(tokens, experts - 1, top_k - 1), (0, 1), value=experts - 1)


def last_token(x: Tensor, gate_up: FP4Tensor, down: FP4Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    chosen = (FP4Tensor(each.codes[ids[-1]], each.scales[ids[-1]], "mxfp4") for each in (gate_up, down))
    return reference.moe(x, *chosen, torch.arange(ids.shape[1]).cuda(), weights[-1])


def _ours(x: Tensor, gate_up: FP4Tensor, down: FP4Tensor, *routing: Tensor, **options: Any) -> Call:
    return partial(fp4.moe, x, _packed_once(gate_up), _packed_once(down), *routing, **options)


def moe_case(
    group: str, tokens: int, experts: int, top_k: int, hidden: int, width: int, routing: Callable[..., Tensor] = uniform
) -> Case:
    """The calls share their weights, and differ in their routing."""

    def make_inputs() -> tuple[Any, ...]:
        ids = routing(tokens, experts, top_k)
        return normal(tokens, hidden), *expert_weights(experts, hidden, width), ids, normal(tokens, top_k).softmax(-1)

    def error(name: str, result: Tensor, x: Tensor, *others: Any) -> float:
        return harness.relative_error(result[-1], last_token(x[-1], *others))

    # Over the calls, the weights that one token chooses are out of L2 again.
    read_bytes = min(harness.COLD_BYTES // 16, tokens * top_k * 3 * hidden * width // 2)
    peers = {"grouped_mm_bf16": grouped_mm_bf16, **humming.moe_settings("humming")}
    return Case(group, (tokens, experts, top_k, hidden, width), read_bytes, make_inputs, error, _ours, peers)


def expert_cases() -> list[Case]:
    def against_humming(*arguments: Any) -> Case:
        return replace(moe_case(*arguments), peers=humming.moe_settings("humming"))

    in_fp8 = {"ours": partial(_ours, activations="fp8"), "peers": humming.moe_settings("humming_fp8", 0), **FP8_ERRORS}
    return [
        *(moe_case("moe", tokens, *layer) for tokens in (1, 8, 64) for layer in LAYERS),
        *(moe_case("moe_prefill", 2048, *layer) for layer in LAYERS),
        *(replace(moe_case("moe_fp8", 2048, *layer), **in_fp8) for layer in LAYERS),
        *(against_humming("moe_shards", tokens, *layer) for tokens in (1, 8, 64, 2048) for layer in SHARDS),
        *(against_humming("moe_zipf", tokens, *layer, zipf) for tokens in (8, 64, 2048) for layer in LAYERS),
        *(against_humming("moe_shared", tokens, 257, 9, *SHARDS[0][2:], with_shared) for tokens in (1, 8, 64, 2048)),
    ]
