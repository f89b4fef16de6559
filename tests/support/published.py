"""Published checkpoints, shrunk: their architectures, their configs' schemes and their producers' names and types."""

import json
from functools import partial

import torch

from tests.support import producers
from tests.support.every_model import lossless, tiny_config
from tests.support.models import edit_json, saved, transformers
from tests.support.producers import modelopt_fp8, modelopt_nvfp4, one_by_one

_MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
_MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
_MIXED |= {"quantized_layers": {"lm_head": {"quant_algo": "W4A16_NVFP4"}, "o_proj": {"quant_algo": "FP8"}}}
_BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32]}
_EXPERTS = {r"\.experts\.": modelopt_nvfp4}
_V4 = {r"attn\.(wq_a|wq_b|wkv|wo_a|wo_b)\.weight|shared_experts|indexer\.wq_b": producers.deepseek_fp8}
_QWEN = {r"experts\.\d|shared_expert\.|lm_head": modelopt_nvfp4}
_QWEN |= {r"attn\.(in_proj_qkv|in_proj_z|out_proj|[qkvo]_proj)": modelopt_fp8}
_LLAMA_4 = {r"experts\.\w+_proj$": producers.modelopt_stack, "shared_expert": modelopt_nvfp4}
_STEP = r"\.moe\.\w+_proj"

# The model's type, what writes which tensors, and the scheme. Where a fourth stands, the config has that too.
CHECKPOINTS = {
    "DeepSeek-V4-Flash": ("deepseek_v4", {r"\.experts\.": producers.deepseek_mxfp4} | _V4, _BLOCKS),
    "DeepSeek-V4-Flash-NVFP4": ("deepseek_v4", _EXPERTS | _V4, _MIXED | _BLOCKS),
    "DeepSeek-V3.2-NVFP4": ("deepseek_v32", {r"\.(o|gate|up|down)_proj\.": modelopt_nvfp4}, None),
    "GLM-5.2-NVFP4": ("glm_moe_dsa", _EXPERTS, _MODELOPT),
    "Gemma-4-26B-A4B-NVFP4": ("gemma4", {r"\.experts\.": one_by_one(modelopt_nvfp4)}, _MODELOPT),
    "Kimi-K2.5-NVFP4": ("kimi_k25", _EXPERTS, _MODELOPT, {"architectures": ["KimiK25ForConditionalGeneration"]}),
    "Kimi-K2-Instruct": (
        "deepseek_v3",
        {r"_proj(_with_mqa)?\.": producers.block_fp8},
        _BLOCKS,
        {"model_type": "kimi_k2"},
    ),
    "Nemotron-3-Nano-30B-A3B-NVFP4": ("nemotron_h", {r"\.(in|out|up|down)_proj": modelopt_nvfp4}, None),
    "Qwen3.6-35B-A3B-NVFP4": ("qwen3_5_moe", _QWEN, _MIXED),
    "gpt-oss-20b": ("gpt_oss", {"_proj$": producers.openai_mxfp4}, {"quant_method": "mxfp4"}),
    "Llama 4 in NVFP4, stacked": ("llama4", _LLAMA_4, _MODELOPT),
    "Llama 4 in NVFP4, one by one": ("llama4", {r"experts\.\w+_proj$": one_by_one(modelopt_nvfp4, True)}, _MODELOPT),
    "Llama 4 in FP8": ("llama4", {r"experts\.\w+_proj$": one_by_one(modelopt_fp8, True)}, _MIXED),
    "Step-3.7-Flash-FP8": (
        "step3p7",
        {_STEP: producers.block_fp8},
        _BLOCKS,
        {"architectures": ["Step3p7FlashForCausalLM"]},
    ),
    "Step-3.7-Flash in NVFP4": ("step3p7", {_STEP: producers.scale_for_each_expert}, _MODELOPT),
    "MXFP8": ("qwen3", {"_proj": producers.mxfp8}, {"quant_method": "mxfp8"}),
}


def write(name, folder, dtype=torch.float32):
    """The dense model that the folder holds exactly, and the folder."""
    kind, writers, scheme, *others = CHECKPOINTS[name]
    config = tiny_config(kind)
    is_multimodal = config.get_text_config() is not config
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    stock = lossless(auto.from_config(config, dtype=dtype))
    producers.rewrite(saved(stock, folder), writers, **({"quantization_config": scheme} if scheme else {}))
    for settings in others:
        edit_json(folder / "config.json", partial(lambda settings, config: config.update(settings), settings))
    if scheme is None:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    return stock, folder
