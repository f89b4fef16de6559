"""Tiny models of the families that have a fused step, and their `generate` beside transformers' own."""

import copy
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from nibtile import fp4, hf
from nibtile.audit.comparing import relative_error
from nibtile.nn import FP4Experts, FP4Linear
from nibtile.runtime.torch_internals import ThreadMode
from tests.support.models import tiny, tokens, transformers

SCALED = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "logits_scaling": 2, "attention_multiplier": 0.1}
GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GROUPED |= {"routed_scaling_factor": 2.5}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None, "head_dim": 24},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}, "head_dim": 32},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": SCALED,
    "granitemoe": SCALED | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 96},
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [0]},
    "glm4_moe": GROUPED | {"moe_intermediate_size": 32, "use_qk_norm": True},
    "gpt_oss": {},
    "qwen3_next": {},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
    "deepseek_v2": GROUPED | {"topk_method": "group_limited_greedy", "norm_topk_prob": True},
    "deepseek_v3": GROUPED,
    "glm4_moe_lite": {},
    "youtu": {},
    "kimi_linear": {},
}
OPTIONS = {"max_new_tokens": 6, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}


def made(kind="llama", dtype=torch.float32, format="nvfp4", dense=("lm_head", "v_proj"), device="cpu", **changes):
    model = tiny(kind, dtype, **FAMILIES.get(kind, {}) | changes)
    for name, layer in list(model.named_modules()) if format else ():
        if type(layer) is torch.nn.Linear and not name.endswith((*dense, "kv_b_proj", "weights_proj")):
            model.set_submodule(name, FP4Linear.from_linear(layer, format))
        elif type(layer).__name__.endswith("Experts"):
            model.set_submodule(name, _in_fp4(layer, format))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
    hf.accelerate(model.to(device))
    return model


@torch.no_grad()
def _in_fp4(layer, format):
    weights, options = (layer.gate_up_proj, layer.down_proj), {}
    if type(layer).__name__.startswith("GptOss"):
        order = torch.arange(weights[0].shape[2]).view(-1, 2).T.flatten()
        weights = weights[0].mT[:, order], weights[1].mT
        options = {"gate_up_bias": layer.gate_up_proj_bias[:, order], "down_bias": layer.down_proj_bias}
        options["activation"] = "clamped_swiglu"
    return FP4Experts.from_weights(*(fp4.quantize(each.detach(), format) for each in weights), **options)


def stock_generate(model):
    """transformers' loop over the model's own forward."""
    return type(model).generate.__get__(model)


def check(model, prompt=None, **options):
    results, prompt = [], tokens(1, 5, device=model.device) if prompt is None else prompt
    for generate in model.generate, stock_generate(model):
        torch.manual_seed(0)
        results.append(generate(prompt, **OPTIONS | copy.deepcopy(options)))
    found, expected = results
    assert torch.equal(found.sequences, expected.sequences)
    assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) <= 2e-5
    return found


def recorded(step):
    """Like a CUDA graph on a CPU: the first call runs the step, and later ones only its ops, on the same tensors."""
    ops = []

    class Recorder(ThreadMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.append((op, args, kwargs or {}, result := op(*args, **(kwargs or {}))))
            return result

    def launch():
        if not ops:
            with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
                return Recorder().around(step.capture)
        for op, args, kwargs, result in ops:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return None

    return launch


def cache_of(result):
    return {name: each for name, each in result.items() if isinstance(each, transformers.Cache)}


def doubled(module, inputs, out):
    return 2 * out
