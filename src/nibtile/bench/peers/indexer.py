"""DeepGEMM's scores and then a top k of vLLM or FlashInfer. Each gives positions, in no order."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nibtile.bench.peers.mla import vllm_ops, vllm_package
from nibtile.bench.timing import Call
from nibtile.runtime.device import gpu_of

DECODE_SELECTIONS = "cooperative_topk", "persistent_topk", "top_k_per_row_decode", "flashinfer"
PREFILL_SELECTIONS = "top_k_per_row_prefill", "persistent_topk", "flashinfer"


def _deep_gemm() -> Any:
    return importlib.import_module(f"{vllm_package().name}.third_party.deep_gemm")


def _selection(name: str, lengths: Tensor, k: int, longest: int) -> Callable[[Tensor], Tensor]:
    """`lengths` has each row's."""
    zeros, out, workspace = torch.zeros_like(lengths), lengths.new_empty(len(lengths), k), lengths.new_zeros(2**18)
    if name == "flashinfer":
        from flashinfer import top_k_ragged_transform

        return lambda scores: top_k_ragged_transform(scores, zeros, lengths, k)
    op = getattr(vllm_ops("_C", "_stable_libtorch"), name)

    def select(scores: Tensor) -> Tensor:
        if name == "top_k_per_row_prefill":
            op(scores, zeros, lengths, out, len(out), *scores.stride(), k)
        elif name == "top_k_per_row_decode":
            op(scores, 1, lengths, out, len(out), *scores.stride(), k)
        else:
            op(scores, lengths, out, workspace.view(torch.uint8), k, longest)
        return out

    return select


def decode(selection: str, q: Tensor, weights: Tensor, pool: Tensor, table: Tensor, lengths: Tensor, k: int) -> Call:
    """From `q [B, 1, H, 128]` and a `pool [pages, 64 * 132]`."""
    library, longest = _deep_gemm(), table.shape[1] * 64
    plan = library.get_paged_mqa_logits_metadata(lengths[:, None], 64, gpu_of(q.device).num_sms)
    arguments = (q, None), pool.view(-1, 64, 1, 132), weights[:, 0], lengths[:, None], table, plan, longest
    select = _selection(selection, lengths, k, longest)
    return lambda: select(library.fp8_fp4_paged_mqa_logits(*arguments))[:, None]


def prefill(selection: str, q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, lengths: Tensor, k: int) -> Call:
    """From `q [1, S, H, 128]` and `keys [1, T, 128]`, causal."""
    library, longest = _deep_gemm(), keys.shape[1]
    ends = lengths + torch.arange(1 - q.shape[1], 1, dtype=torch.int32, device=q.device)
    arguments = (q[0], None), (keys[0], scales[0]), weights[0], torch.zeros_like(ends), ends, longest
    select = _selection(selection, ends, k, longest)
    return lambda: select(library.fp8_fp4_mqa_logits(*arguments))[None]
