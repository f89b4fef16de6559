"""Tiny random models of real architectures, and folders that hold them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from nibtile import fp4
from nibtile.nn import FP4Experts, FP4Linear

transformers = pytest.importorskip("transformers")

VOCABULARY = 96
_COMMON = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_LATENT = {
    **{"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32},
    **{"qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 8},
}
_DEEPSEEK = _LATENT | _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_YARN |= {"original_max_position_embeddings": 8}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 64, "indexer_compress_ratio": 2}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 100}

_KDA = _HYBRID | {"linear_head_dim": 16, "linear_num_heads": 2}

LATENT_MODELS = {
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK | {"rope_parameters": _YARN, "max_position_embeddings": 32},
    "glm4_moe_lite": _DEEPSEEK,
    "youtu": _LATENT,
    "minicpm3": _LATENT,
    "kimi_linear": _LATENT
    | _KDA
    | {"q_lora_rank": None}
    | {"num_experts": 4, "num_experts_per_token": 2, "moe_intermediate_size": 32},
    "mistral4": _DEEPSEEK
    | {"head_dim": 40, "max_position_embeddings": 32}
    | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1, "partial_rotary_factor": 0.4}},
    "longcat_flash": _LATENT
    | {"num_layers": 1, "ffn_hidden_size": 96, "expert_ffn_hidden_size": 32}
    | {"moe_topk": 2, "n_routed_experts": 4, "zero_expert_num": 0},
    "axk1": _DEEPSEEK,
}
DELTA_MODELS = {
    "qwen3_next": _DELTA | _QWEN_EXPERTS,
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _QWEN_EXPERTS,
    "qwen4_exp_text": _DELTA
    | _QWEN_EXPERTS
    | _INDEXER
    | _NGRAMS
    | {"hc_count": 2, "hc_lowrank": 16, "split_ngram_parts": 2, "output_gate_type": "sigmoid"},
    "olmo_hybrid": _DELTA | {"linear_num_key_heads": 4, "linear_value_head_dim": 16},
}
KDA_MODELS = {
    "kimi_linear": LATENT_MODELS["kimi_linear"],
    "bailing_hybrid": _DEEPSEEK | _KDA | {"num_local_experts": 4},
}
_OTHERS = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 6},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "sliding_window": 6},
    "gemma2": {"sliding_window": 6},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 96},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
# With 16 heads an indexer's scores are seldom 0, and so seldom tie.
_CHOOSING = {"index_topk": 6, "index_head_dim": 32, "index_n_heads": 16}
_SHARED = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
_V4_LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
SPARSE_MODELS = {
    "deepseek_v32": _DEEPSEEK | _CHOOSING,
    "glm_moe_dsa": _DEEPSEEK | _CHOOSING | _SHARED,
    "axk2": _DEEPSEEK | _CHOOSING,
    "hy_v4": _DEEPSEEK | _CHOOSING | _SHARED,
    "glm5_next_text": _DEEPSEEK
    | _CHOOSING
    | _SHARED
    | {"layer_types": ["deepseek_sparse_attention"] * 3, "qk_rope_head_dim": 0, "index_kpool": 3},
    "deepseek_v4": _CHOOSING
    | _EXPERTS
    | {
        "num_hidden_layers": 3,
        "layer_types": _V4_LAYERS,
        "compress_rates": dict(zip(_V4_LAYERS[1:], (2, 5), strict=True)),
    }
    | {"num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32}
    | {"sliding_window": 4, "index_topk": 3, "n_routed_experts": 4, "partial_rotary_factor": 0.25},
}


WITH_KDA = {  # changes that give a family KDA layers
    "kimi_linear": {},
    "bailing_hybrid": {},
    "glm5_next_text": _KDA
    | {
        "layer_types": ["linear_attention", *["deepseek_sparse_attention"] * 2],
        "indexer_types": ["full", "full", "shared"],
    },
}


def tiny(kind, dtype=torch.float32, **changes):
    """No weight is left at 0 or 1, where leaving it out would not show."""
    sizes = _COMMON | (LATENT_MODELS | DELTA_MODELS | KDA_MODELS | SPARSE_MODELS | _OTHERS).get(kind, {}) | changes
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(sizes)))
    torch.manual_seed(0)
    if kind == "mistral4":
        model = transformers.Mistral4ForCausalLM._from_config(config, dtype=dtype)
    elif kind == "glm5_next_text":
        vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}
        whole = transformers.Glm5NextConfig(
            text_config=config.to_dict(), vision_config=vision | {"projection_intermediate_size": 32}
        )
        model = transformers.Glm5NextForConditionalGeneration._from_config(whole, dtype=dtype)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # slow decay, so that a state matters
                parameter.uniform_(-4, 0)
            elif parameter.ndim == 1 or parameter.std() == 0:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def multimodal():
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    marks = {"vision_start_token_id": 93, "vision_end_token_id": 94, "image_token_id": 95}
    text = tiny("qwen3_5_text")
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision, **marks)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model


def files_in(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def saved(model, folder, **options):
    model.save_pretrained(folder, **{"max_shard_size": "60KB"} | options)
    return folder


def tokens(*shape, device="cpu"):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def logits_of(model, **inputs):
    return model(**{"input_ids": tokens(2, 9, device=model.device)} | inputs).logits.double()


def tensors_in(folder):
    return {name: data for path in sorted(folder.glob("model*.safetensors")) for name, data in load_file(path).items()}


def edit_tensors(folder, edit):
    """Rewrites the checkpoint as one file."""
    tensors = {name: data.clone() for name, data in tensors_in(folder).items()}
    edit(tensors)
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def fp4_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, (FP4Linear, FP4Experts))}


@torch.no_grad()
def with_rounded_weights(stock, quantized):
    """Gives the stock model the values of the FP4 one, each of which must be near the weight that it replaces."""

    def replace(parameter, values):
        assert (values.to(parameter) - parameter).norm() < 0.17 * parameter.norm()
        parameter.copy_(values)

    for name, layer in fp4_layers(quantized).items():
        module = stock.get_submodule(name)
        if isinstance(layer, FP4Linear):
            replace(module.weight, fp4.unpack(layer.weight).dequantize())
            continue
        gate_up, down = (fp4.unpack(each).dequantize() for each in (layer.gate_up, layer.down))
        if not module.is_concatenated:
            gate_up = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)
        replace(module.gate_up_proj, gate_up.mT if module.is_transposed else gate_up)
        replace(module.down_proj, down.mT if module.is_transposed else down)
    return stock


def add_tokenizer(folder):
    """A token for each ASCII character from the space on, and a chat template."""
    import tokenizers

    vocabulary = {name: number for number, name in enumerate(["<pad>", "<s>", "</s>", *map(chr, range(32, 125))])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<pad>"))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = "{% for each in messages %}\n<s>{{ each.content }}</s>{% endfor %}\n<s>A:"
    tokenizer.save_pretrained(folder)
    return folder


def in_transformers(folder, **options):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, **options)


def typical_error(found, expected):
    """Over tokens. In bf16, rounding alone sends a few to other experts."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
