"""The expert layers of `benchmarks.fp4`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import humming_experts as humming
from nibtile.bench.cases.experts import moe_case, packed_moe, uniform
from nibtile.bench.timing import Case

LAYERS = [(32, 4, 2880, 2880), (128, 8, 2048, 768)]  # gpt-oss-20b and Qwen3-30B-A3B
SHARDS = [(256, 8, 7168, 256), (512, 10, 4096, 128)]  # an eighth of DeepSeek-V3's and of Qwen3.5-397B's
FP8_ERRORS: dict[str, Any] = {"worst_error": 6e-2, "worst_peer_error": 6e-2}


def zipf(tokens: int, experts: int, top_k: int) -> Tensor:
    """The nth most popular expert is drawn with a weight of 1 / n."""
    odds = 1 / (1 + torch.randperm(experts, device="cuda"))
    return odds.expand(tokens, experts).multinomial(top_k)


def with_shared(tokens: int, experts: int, top_k: int) -> Tensor:
    """Every token also takes the last expert."""
    return torch.nn.functional.pad(uniform(tokens, experts - 1, top_k - 1), (0, 1), value=experts - 1)


def expert_cases() -> list[Case]:
    def against_humming(*arguments: Any) -> Case:
        return replace(moe_case(*arguments), peers=humming.moe_settings("humming"))

    def against_both(*arguments: Any) -> Case:
        return replace(case := moe_case(*arguments), peers=case.peers | humming.moe_settings("humming"))

    in_fp8 = {
        "ours": partial(packed_moe, activations="fp8"),
        "peers": humming.moe_settings("humming_fp8", 0),
        **FP8_ERRORS,
    }
    return [
        *(against_both("moe", tokens, *layer) for tokens in (1, 8, 64) for layer in LAYERS),
        *(against_both("moe_prefill", 2048, *layer) for layer in LAYERS),
        *(replace(moe_case("moe_fp8", 2048, *layer), **in_fp8) for layer in LAYERS),
        *(against_humming("moe_shards", tokens, *layer) for tokens in (1, 8, 64, 2048) for layer in SHARDS),
        *(against_humming("moe_zipf", tokens, *layer, zipf) for tokens in (8, 64, 2048) for layer in LAYERS),
        *(against_humming("moe_shared", tokens, 257, 9, *SHARDS[0][2:], with_shared) for tokens in (1, 8, 64, 2048)),
    ]
