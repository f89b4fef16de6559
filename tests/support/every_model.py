"""A tiny model of any of transformers' causal types, whose weights both FP4 formats hold exactly."""

import copy

import torch

from tests.support.models import DELTA_MODELS, transformers

KINDS = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
NOT_BUILT = {
    "gemma3n": "its vision tower needs timm; see `gemma3n_text`",
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], "it runs only beside another model"),
    **dict.fromkeys(["musicgen", "musicgen_melody"], "`AutoModelForCausalLM` cannot build it from a config"),
}
_MOST_PARAMETERS = 3 * 10**7
_SIZES = {
    64: "hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim "
    "input_embedding_size output_embedding_size attention_hidden_size lru_width mamba_d_ssm moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim "
    "expert_ffn_hidden_size expert_intermediate_size max_position_embeddings n_positions max_seq_len "
    "shared_experts_intermediate_size hidden_size_global",
    128: "intermediate_size ffn_dim n_inner d_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff "
    "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size "
    "mlp_only_intermediate_size",
    96: "vocab_size vocab_size_per_layer_input",
    32: "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input index_head_dim",
    16: "head_dim global_head_dim swa_head_dim d_head kv_channels qk_nope_head_dim qk_rope_head_dim v_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size "
    "mamba_chunk_size chunk_size",
    8: "rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads linear_num_heads "
    "linear_num_value_heads index_n_heads index_num_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_k o_groups",
    1: "num_expert_group n_group topk_group first_k_dense_replace bos_token_id eos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
# What a type needs besides, or in place of, those sizes.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MAMBAS = ["linear_attention", "hybrid"] * 2
_CHANGES = {
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{
        kind: DELTA_MODELS["qwen4_exp_text"] | {"num_hidden_layers": 2, "eos_token_id": 2}
        for kind in ("qwen4_exp_text", "qwen4_moe_text")
    },
    "bailing_hybrid": {"layer_group_size": 2, "num_experts": 16, "num_expert_group": 2, "num_experts_per_tok": 2},
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    **{kind: {"topk_method": "noaux_tc"} for kind in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe_lite")},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"num_hidden_layers": 2},
    "falcon_h1": {"mamba_n_heads": 8},
    "gemma3n_text": {"intermediate_size": 128, "num_kv_shared_layers": 0},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kimi_linear": {
        "mla_use_nope": True,
        "num_shared_experts": 1,
        "linear_attn_config": {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "head_dim": 16, "num_heads": 4}
        | {"short_conv_kernel_size": 4},
    },
    "jamba": {"mamba_dt_rank": 16},
    "falcon_mamba": {"time_step_rank": 16},
    "kimi_k25_vision": {"pos_emb_height": 4, "pos_emb_width": 4},
    "kimi_k25": {"projection_hidden_size": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _MAMBAS, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": _MAMBAS, "attention_hidden_size": 128, "kv_channels": 16},
    "qwen4_text": {"hc_lowrank": 16, "indexer_n_heads": 2, "indexer_head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 4},
    "dots3_note_vision_encoder": {"num_hidden_layers": 42, "adapter_in_dim": 64, "adapter_out_dim": 64},
    **{kind: {"unpadded_vocab_size": 96} for kind in ("inkling2_text", "inkling2_loop_text")},
    "step3p5": {"sliding_window": 8, "mlp_layer_types": ["dense", *["sparse"] * 3], "swiglu_limits": [0, 0, 0.25, 0.5]},
    "zaya": {"num_experts_per_tok": 1},
}


def _options(config, changes):
    """The class derives its lists with an entry for each layer anew."""
    options = {name: _SIZE_OF[name] for name, each in vars(config).items() if name in _SIZE_OF and type(each) is int}
    options |= _CHANGES.get(config.model_type, {}) | changes
    for name, inner in vars(config).items():
        if isinstance(inner, transformers.PreTrainedConfig):
            kind = {"model_type": inner.model_type} if inner.model_type else {}
            options[name] = kind | _options(inner, options.get(name, {}))
    return options


def tiny_config(kind, **changes):
    return transformers.AutoConfig.for_model(
        kind, **copy.deepcopy(_options(transformers.AutoConfig.for_model(kind), changes))
    )


@torch.no_grad()
def lossless(model):
    """Along any axis. No vector stays at 0 or 1, where leaving it out would not show."""
    values = torch.tensor([0, 0.25, 0.5, 1, -0.25, -0.5, -1]) / 8
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.copy_(values[torch.randint(len(values), parameter.shape)])
        elif parameter.is_floating_point():
            parameter.nan_to_num_(0, 0, 0).add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def tiny_model(kind, **changes):
    config, build = tiny_config(kind, **changes), transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        count = build(copy.deepcopy(config)).num_parameters()
    assert count < _MOST_PARAMETERS, f"{count:,} parameters"
    torch.manual_seed(0)
    return lossless(build(config, dtype=torch.float32))
