"""The hardware and the settings under which vLLM keeps its own code."""

import os

import torch
from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from nibtile.runtime.device import gpu_of

KINDS = {
    "linear": "FP4 linear layers",
    "experts": "FP4 expert layers",
    "mla": "MLA layers",
    "sparse": "sparse MLA layers",
    "indexer": "indexers",
    "gdn": "gated delta layers",
}
_SPARSE_MODELS = {"deepseek_v32", "hy_v4"}  # of `vllm.models`
_MEASURED_SMS = 132  # an H100's and an H200's


def obstacle(config: VllmConfig, model: ModelConfig) -> str | None:
    """Why the plugin takes no layer at all."""
    offload = config.offload_config
    return _first(
        {
            "it was measured only on GPUs with sm_90 and 132 SMs": not is_measured(config.device_config.device),
            f"it was measured only in bfloat16, and the model is in {model.dtype}": model.dtype != torch.bfloat16,
            "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
            "weights are offloaded": offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0,
            "weights are loaded on another device": config.load_config.device is not None,
            "weight transfer is enabled": config.weight_transfer_config is not None,
            "microbatches are enabled": config.parallel_config.use_ubatching,
            "additional_config is no dict": not isinstance(config.additional_config, dict),
        }
    )


def obstacles_in(model: torch.nn.Module) -> dict[str, str]:
    """By kind. Such code may read a layer's weights or hook into its kernel, as much of `vllm.models` does."""
    sources = {type(each).__module__ for each in model.modules()}
    tuned = {each.split(".")[2] for each in sources if each.startswith("vllm.models.")} - {"common", "qwen3_5"}
    if not type(model).__module__.startswith("vllm."):
        return dict.fromkeys(KINDS, "the model's code is not vLLM's")
    known = ("sparse", "indexer") if tuned & _SPARSE_MODELS else ("gdn",) if "kimi_k3" in tuned else ()
    return {kind: "vLLM has kernels of its own for this model" for kind in KINDS if tuned and kind not in known}


def is_measured(device: torch.device | str) -> bool:
    if torch.device(device).type != "cuda":
        return False
    gpu = gpu_of(torch.device("cuda", torch.cuda.current_device()))
    return (gpu.capability, gpu.num_sms) == (90, _MEASURED_SMS)


def obstacles_by_kind(config: VllmConfig, model: ModelConfig) -> dict[str, str]:
    """Why it takes no layer of some kinds."""
    kernels, attention, parallel = config.kernel_config, config.attention_config, config.parallel_config
    named = "a backend is named"
    fp4 = {
        "a VLLM_HUMMING variable is set": any(name.startswith("VLLM_HUMMING_") for name in os.environ),
        "quantization_config is set": model.quantization_config is not None,
    }
    context = {
        "context parallelism is enabled": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1
    }
    draft_backend = getattr(config.speculative_config, "attention_backend", None)
    named_attention = attention.backend or attention.backend_per_kind or attention.flash_attn_version or draft_backend
    sparse = {"HiSparse is enabled": attention.hisparse_config is not None, **context}
    conditions = {
        "linear": {named: kernels.linear_backend != "auto" or kernels.linear_backend_per_quant, **fp4},
        "experts": {
            named: kernels.moe_backend != "auto",
            "LoRA is enabled": config.lora_config is not None,
            "data parallelism is enabled": parallel.data_parallel_size > 1,
            "expert load balancing is enabled": parallel.enable_eplb,
            **fp4,
            **context,
        },
        "mla": {
            named: named_attention or attention.mla_prefill_backend,
            "LoRA is enabled": config.lora_config is not None,  # An adapter on kv_b_proj differs from token to token.
            **context,
        },
        "sparse": {named: named_attention, **sparse},
        "indexer": {
            named: kernels.sparse_indexer_topk_backend != "auto",
            "a KV connector is set": config.kv_transfer_config is not None,  # It may still be filling the cache.
            **sparse,
        },
        "gdn": {
            named: any(
                config.additional_config.get(f"{each}_prefill_backend", "auto") != "auto" for each in ("gdn", "kda")
            )
            or "VLLM_GDN_DECODE_KERNEL" in os.environ,
            "speculative decoding is enabled": config.speculative_config is not None,
            "ReplaySSM is enabled": config.cache_config.use_replayssm,
            **context,
        },
    }
    return {kind: reason for kind, each in conditions.items() if (reason := _first(each))}


def _first(conditions: dict[str, object]) -> str | None:
    return next((reason for reason, holds in conditions.items() if holds), None)
