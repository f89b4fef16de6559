"""What `nibtile bench` times: each operator at the sizes of a model that fits a card of 8 GiB."""

import importlib.util
from dataclasses import replace
from typing import NamedTuple

from nibtile.bench.cases import experts, fp4, gdn, indexer, kda, mla
from nibtile.bench.peers import humming, marlin, pytorch
from nibtile.bench.timing import Case, Prepare, on_tier
from nibtile.fp4.experts import used_experts
from nibtile.runtime.device import Gpu

_MODULES = {
    **dict.fromkeys(["marlin", "flashmla", "flash_attention_3"], "vllm"),
    **{"humming": "humming", "flashinfer": "flashinfer", "fla": "fla", "flashqla": "flash_qla"},
}
_ONLY_ON_HOPPER = {"flashmla", "flash_attention_3", "flashqla"}


class Entry(NamedTuple):
    operator: str
    sizes: str
    case: Case  # whose only peer is PyTorch
    peers: dict[str, Prepare]
    moved_bytes: float  # each input read once, and each result written once


def _entry(
    operator: str, sizes: str, case: Case, written: float, baseline: Prepare | None = None, **more: Prepare
) -> Entry:
    """Where PyTorch has no short way, the torch tier is the `baseline`."""
    baseline = baseline or on_tier("torch", case.ours)
    return Entry(
        operator, sizes, replace(case, peers={"pytorch": baseline}), {**case.peers, **more}, case.read_bytes + written
    )


def _fp4() -> list[Entry]:
    entries = []
    for m in 1, 16, 256, 4096:
        case, rivals = (
            fp4.linear_case("linear", "nvfp4", m, 8192, 4096),
            {"marlin": marlin.linear, "humming": humming.linear},
        )
        entries.append(_entry("fp4.linear", f"M={m} N=8192 K=4096", case, 2 * m * 8192, pytorch.cublas_bf16, **rivals))
    for tokens in 1, 64:
        case, sizes = (
            experts.moe_case("moe", tokens, 64, 8, 2048, 768),
            f"tokens={tokens} experts=64 top=8 H=2048 I=768",
        )
        moved = used_experts(tokens, 8, 64) * 3 * 2048 * 768 * fp4.BYTES_A_WEIGHT["mxfp4"] + 4 * tokens * 2048
        entries.append(
            _entry("fp4.moe", sizes, case, 0, pytorch.grouped_mm_bf16, marlin=marlin.moe)._replace(moved_bytes=moved)
        )
    return [*entries, _entry("fp4.quantize", "4096 x 4096", case := fp4.quantize_case(4096, 4096), case.read_bytes)]


def _mla() -> list[Entry]:
    entries = []
    for heads in 16, 128:
        case, rows = mla.paged_case("decode", heads, 1, 8, 4096), 8 * heads
        entries.append(
            _entry("mla.attention", f"heads={heads} B=8 length=4096", case, 2 * rows * (576 + 512), pytorch.attention)
        )
    case = mla.prefill_case("prefill", 16, 2048, 1, 2048)
    entries.append(_entry("mla.prefill", "heads=16 S=2048", case, 2 * 2048 * 16 * 128, pytorch.prefill))
    case = indexer.decode_case("index_decode", 64, 8, 32768)
    return [*entries, _entry("mla.index_topk", "heads=64 B=8 length=32768 k=2048", case, 8 * (64 * 132 + 4 * 2048))]


def _gdn() -> list[Entry]:
    prompt, sizes, result = (1, 2048, 16, 32), "T=2048 H=16 HV=32", 2 * 2048 * 32 * 128
    (conv, norm), training = gdn.layer_cases(1, 2048), gdn.training_case("training", prompt)
    decode = gdn.rule_case("decode", (32, 1, 16, 32))
    return [
        _entry("gdn.chunk_gated_delta_rule", sizes, gdn.rule_case("forward", prompt), result),
        _entry("its forward and backward", sizes, training, 2 * result + training.read_bytes),
        _entry("gdn.fused_recurrent_gated_delta_rule", "B=32 H=16 HV=32", decode, decode.read_bytes),
        _entry("gdn.chunk_kda", "T=2048 H=32", kda.kda_case("kda_softplus", (1, 2048, 32)), result),
        _entry("gdn.causal_conv1d", "T=2048 channels=8192", conv, conv.read_bytes, pytorch.conv),
        _entry("gdn.gated_rms_norm", "T=2048 HV=32", norm, result, pytorch.norm),
    ]


def entries_for(gpu: Gpu, with_peers: bool) -> list[Entry]:
    def is_present(peer: str) -> bool:
        suits = peer in _MODULES and (gpu.capability == 90 or peer not in _ONLY_ON_HOPPER)
        return with_peers and suits and importlib.util.find_spec(_MODULES[peer]) is not None

    return [
        each._replace(peers={name: peer for name, peer in each.peers.items() if is_present(name)})
        for each in (*_fp4(), *_mla(), *_gdn())
    ]
