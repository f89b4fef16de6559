"""Published models' shapes, with random weights."""

from pathlib import Path
from typing import Any

import torch
import transformers

from nibtile import fp4
from nibtile.checkpoint.shards import ShardWriter
from nibtile.hf.fp4.eligible import objection, obstacle
from nibtile.hf.fp4.experts import describe, is_experts
from nibtile.nn import FP4Experts, FP4Linear

_LARGE = 2**20
# Each is a model type, and what differs from its defaults.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama-3.1-8B": (
        "llama",
        {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 2**17},
    ),
    "Llama-3.2-1B": (
        "llama",
        {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
        | {"num_key_value_heads": 8, "tie_word_embeddings": True},
    ),
    "DeepSeek-V2-Lite": (
        "deepseek_v2",
        {"hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "num_hidden_layers": 27}
        | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "num_experts_per_tok": 6}
        | {"first_k_dense_replace": 1, "max_position_embeddings": 163840, "n_group": 1, "topk_group": 1},
    ),
    "DeepSeek-V3.2, three layers": ("deepseek_v32", {"num_hidden_layers": 3}),  # the first, which have no experts
    "Kimi-Linear, eight layers": (
        "kimi_linear",
        {"num_hidden_layers": 8, "first_k_dense_replace": 1, "mla_use_nope": True, "max_position_embeddings": 2**20},
    ),
    "Qwen3.5-9B": ("qwen3_5_text", {}),
    "Qwen3.5, width 2,048": (
        "qwen3_5_text",
        {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 2}
        | {"linear_num_value_heads": 16},
    ),
    "Phi-3-mini": ("phi3", {}),
    "StarCoder2-3B": ("starcoder2", {}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
}


def config_of(name: str, layers: int | None) -> Any:
    kind, sizes = SHAPES[name]
    sizes = sizes | ({"num_hidden_layers": layers} if layers else {})
    if kind == "kimi_linear":  # under the published names, which vLLM reads
        numbers = range(1, sizes["num_hidden_layers"] + 1)
        kinds = {"kda_layers": [each for each in numbers if each % 4], "full_attn_layers": [*numbers[3::4]]}
        sizes["linear_attn_config"] = kinds | {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
    return transformers.AutoConfig.for_model(kind, **sizes)


def spread(name: str, config: Any) -> float:
    """Large embeddings keep rounding from growing layer by layer, which would hide real errors.

    With unit ones, transformers' own bf16 logits for gpt-oss are 45% from its float32 ones.
    """
    return 0.02 if "embed_tokens" not in name else 5.0 if config.model_type == "gpt_oss" else 1.0


def with_shared_weights(config: Any, device: str, **options: Any) -> Any:
    """A model to compile with, in little memory: its large weights of one shape share their values."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options).eval()
    shared: dict[torch.Size, torch.Tensor] = {}
    for module in model.modules():
        for name, meta in module.named_parameters(recurse=False):
            if meta.numel() < _LARGE or meta.shape not in shared:
                shared[meta.shape] = torch.empty_like(meta, device=device)
            module._parameters[name] = torch.nn.Parameter(shared[meta.shape])
        for name, meta in module.named_buffers(recurse=False):
            module._buffers[name] = torch.empty_like(meta, device=device)
        module._is_hf_initialized = False
    torch.manual_seed(0)
    model.initialize_weights()
    return model


def unshare(model: Any) -> None:
    for name, parameter in model.named_parameters():
        if parameter.numel() >= _LARGE:
            parameter.data = torch.empty_like(parameter).normal_(0, spread(name, model.config))


def on_a_gpu(config: Any) -> Any:
    model = with_shared_weights(config, "cuda")
    unshare(model)
    return model


@torch.no_grad()
def quantize(model: Any, format: str) -> None:
    """In place, the layers that `hf.from_pretrained` would. Of gpt-oss only the experts, as it is published."""
    for name in [name for name, each in model.named_modules() if type(each) is torch.nn.Linear or is_experts(each)]:
        layer = model.get_submodule(name)
        if is_experts(layer):
            model.set_submodule(name, _fp4_experts(layer, format))
        elif model.config.model_type != "gpt_oss" and not (
            obstacle(model, name) or objection(model, name, model.dtype)
        ):
            model.set_submodule(name, FP4Linear.from_linear(layer, format))


def _fp4_experts(layer: Any, format: str) -> FP4Experts:
    """Which rows are the gate's does not matter to random weights."""
    weights = (each.mT if layer.is_transposed else each for each in (layer.gate_up_proj, layer.down_proj))
    return FP4Experts.from_weights(
        *(fp4.quantize(each.contiguous(), format) for each in weights),
        **describe(layer).activation.options(),
        gate_up_bias=getattr(layer, "gate_up_proj_bias", None),
        down_bias=getattr(layer, "down_proj_bias", None),
    )


def write_checkpoint(config: Any, folder: Path, device: str) -> None:
    """In bf16."""
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    writer = ShardWriter(
        folder, {name: (torch.bfloat16, tuple(meta.shape)) for name, meta in shapes.items()}, 5 * 10**9
    )
    for name, meta in shapes.items():
        values = torch.empty(meta.shape, dtype=torch.bfloat16, device=device)
        writer.write(name, values.normal_(1 if "norm" in name else 0, spread(name, config)))
    writer.finish()
