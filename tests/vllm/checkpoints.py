"""Small models whose layers the plugin takes, as their producers store them, each beside its float32 values."""

import json
import re

import torch
from safetensors.torch import save_file

from nibtile import hf
from tests.support import producers
from tests.support.models import add_tokenizer, edit_tensors, saved, tiny

_SIZES = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 1 / 16, "max_position_embeddings": 16384}
_SIZES |= {"tie_word_embeddings": False}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
_LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16, "n_routed_experts": 8, "moe_intermediate_size": 256}
_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128, "num_hidden_layers": 3}
_DELTA |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_SPARSE = _LATENT | {"q_lora_rank": 256, "index_topk": 512, "index_head_dim": 128, "index_n_heads": 32}
_SPARSE |= {"first_k_dense_replace": 3, "mlp_layer_types": ["dense"] * 3, "num_hidden_layers": 3}
_KDA = _LATENT | {"linear_head_dim": 128, "linear_num_heads": 4, "num_hidden_layers": 3}
_KDA |= {"layer_types": _DELTA["layer_types"], "mlp_layer_types": ["dense"] * 3}
# The type, its sizes and the producer, which is None for bf16.
MODELS = {
    "llama": ("llama", {"head_dim": 64}, "compressed-tensors"),
    "deepseek": ("deepseek_v2", _LATENT | {"initializer_range": 1 / 20}, "compressed-tensors"),
    "no experts": ("deepseek_v2", _LATENT | {"first_k_dense_replace": 2}, "compressed-tensors"),
    "modelopt": (
        "deepseek_v3",
        _LATENT | {"q_lora_rank": 256, "rope_parameters": None, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        "modelopt",
    ),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 64, "num_key_value_heads": 4, "num_local_experts": 8, "intermediate_size": 320},
        "openai",
    ),
    "qwen": ("qwen3_5_text", _DELTA, "compressed-tensors"),
    "v3.2": ("deepseek_v32", _SPARSE, None),
    "glm": (
        "glm_moe_dsa",
        _SPARSE | {"indexer_rope_interleave": True, "num_attention_heads": 32, "num_key_value_heads": 32},
        None,
    ),
    "kimi": ("kimi_linear", _KDA, None),
    "hy": ("hy_v4", _SPARSE, None),
}


def write(name, folder, seed=0):
    """Returns the model with the folder's values. ModelOpt's has a different tensor scale for each projection."""
    kind, sizes, producer = MODELS[name]
    model = tiny(kind, torch.bfloat16, **_SIZES | sizes)
    generator = torch.Generator().manual_seed(seed)
    for label, parameter in model.named_parameters():
        if "proj" in label and parameter.ndim > 1:
            parameter.data *= 2 * torch.randint(2, parameter.shape, generator=generator) - 1
        elif label.endswith("A_log"):  # so that a state lasts for hundreds of tokens
            parameter.data -= 4
    if producer is None:
        edit_tensors(saved(model, folder), _as_published)
        if name == "kimi":
            _write_kimis_config(folder)
        add_tokenizer(folder)
        return model.float()
    if producer == "compressed-tensors":
        hf.from_pretrained(saved(model, folder / "dense"), fp4="nvfp4").save_pretrained(folder)
    elif producer == "openai":
        producers.rewrite(
            saved(model, folder), {"_proj$": producers.openai_mxfp4}, quantization_config={"quant_method": "mxfp4"}
        )
    else:

        def stretch(tensors):
            for label in tensors:
                tensors[label] *= 0.6 if "up_proj" in label or "q_a_proj" in label else 1

        edit_tensors(saved(model, folder), stretch)
        scheme = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
        producers.rewrite(folder, {"_proj": producers.modelopt_nvfp4}, quantization_config=scheme)
    add_tokenizer(folder)
    return values_of(folder)


def _as_published(tensors):
    """transformers saves some of hy_v4's and kimi_linear's under other names than it loads."""
    for label in list(tensors):
        name = re.sub(r"hc_pre\.(hc_\w+_layer)", r"\1.hc_pre", label).replace("model.hc_pre.", "model.")
        name = re.sub(r"block_sparse_moe\.(\w+_proj)", r"mlp.\1", name)
        tensors[name.replace("mlp.linear_gate", "mlp.gate_proj")] = tensors.pop(label)


def _write_kimis_config(folder):
    """vLLM reads only the published names, whose layers count from 1."""
    config = json.loads((folder / "config.json").read_text())
    layers = {
        "kda_layers": [1, 2],
        "full_attn_layers": [3],
        "num_heads": 4,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    }
    config |= {"linear_attn_config": layers, "mla_use_nope": True, "first_k_dense_replace": 3}
    (folder / "config.json").write_text(json.dumps(config))


def values_of(folder):
    return hf.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").dequantize().eval()


def write_adapter(model, folder, targets):
    """A LoRA adapter as peft saves it, which is also added to the model's weights."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, layer in model.named_modules():
        if name.endswith(targets):
            n, k = layer.weight.shape
            down, up = (torch.randn(shape, generator=generator).bfloat16() for shape in ((8, k), (n, 8)))
            tensors |= {
                f"base_model.model.{name}.lora_A.weight": down / 16,
                f"base_model.model.{name}.lora_B.weight": up / 8,
            }
            layer.weight.data += up.float() @ down.float() / 128
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": list(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
