"""Rewrite the checkpoints in this folder with their producers' own packages.

    pip install transformers==5.17.0 accelerate compressed-tensors==0.21.0 nvidia-modelopt==0.49.0 amd-quark==0.13
    python tests/hf/checkpoints/write.py [NAME ...]

Beside each goes `expected.safetensors`: for every quantised layer, the first rows of its weight as the producer itself
decodes them.
"""

import copy
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

HERE = Path(__file__).parent
ROWS = 4
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def tiny(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **(EXPERTS if "moe" in kind else {}))
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def calibrate(model):
    model(torch.randint(32, (4, 32)))


def modelopt(folder, kind, recipe, fp8_attention=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, recipe))
    if fp8_attention:
        config["quant_cfg"].append({"quantizer_name": "*self_attn*t_quantizer", "cfg": {"num_bits": (4, 3)}})
    model = mtq.quantize(tiny(kind), config, calibrate)
    export_hf_checkpoint(model, export_dir=folder, max_shard_size="8KB")
    return decoded_by_modelopt(folder)


def decoded_by_modelopt(folder):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from safetensors.torch import load_file

    tensors = {key: data for shard in folder.glob("*.safetensors") for key, data in load_file(shard).items()}
    weights = {}
    for key, data in tensors.items():
        if data.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size([len(data), 2 * data.shape[1]]), torch.float32, data)
            scales = {"scale": tensors[f"{key}_scale"], "double_scale": tensors[f"{key}_scale_2"]}
            weights[key] = packed.dequantize(torch.float32, **scales, block_sizes={-1: 16})
        elif key.endswith(".weight") and data.dtype == torch.float8_e4m3fn:
            weights[key] = FP8QTensor(data.shape, torch.float32, data).dequantize(scale=tensors[f"{key}_scale"])
    return weights


def compressed_tensors(folder, **targets_by_preset):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny("llama")
    groups = {name: preset_name_to_scheme(name, targets) for name, targets in targets_by_preset.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    layers = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for layer in layers.values():
        blocks, shared = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1)), None
        if hasattr(layer, "weight_global_scale"):
            shared = layer.weight_global_scale.copy_(generate_gparam(blocks.min(), blocks.max()))
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.fill_(100)
        scales, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), layer.quantization_scheme.weights, shared)
        layer.weight_scale.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="8KB")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight for name, layer in layers.items()}


def quark(folder, kind, scheme, **options):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    model = tiny(kind)
    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(LLMTemplate.get(kind).get_config(scheme, **options))
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(torch.randint(32, (4, 32)))))
    layers = ((name, each) for name, each in model.named_modules() if getattr(each, "weight_quantizer", None))
    weights = {f"{name}.weight": layer.get_quant_weight(layer.weight).clone() for name, layer in layers}
    export_safetensors(model, folder)
    return weights


WRITERS = {
    "modelopt": partial(modelopt, kind="llama", recipe="NVFP4_DEFAULT_CFG"),
    "modelopt_mixed_experts": partial(modelopt, kind="qwen3_moe", recipe="NVFP4_DEFAULT_CFG", fp8_attention=True),
    "compressed_nvfp4": partial(compressed_tensors, NVFP4=["Linear"]),
    "compressed_mixed": partial(compressed_tensors, MXFP4A16=["re:.*mlp.*"], FP8_DYNAMIC=["re:.*self_attn.*proj"]),
    "quark_mxfp4_experts": partial(quark, kind="qwen3_moe", scheme="mxfp4"),
    "quark_mixed": partial(quark, kind="llama", scheme="nvfp4", layer_config={"*self_attn*": "ptpc_fp8"}),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        shutil.rmtree(HERE / name, ignore_errors=True)
        with torch.no_grad():
            decoded = WRITERS[name](HERE / name)
        rows = {key: weight[:ROWS].float().contiguous() for key, weight in decoded.items()}
        save_file(rows, HERE / name / "expected.safetensors")
