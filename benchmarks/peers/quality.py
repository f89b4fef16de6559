"""Other quantisers' weights, as a dense model: `python quality.py METHOD MODEL ROWS OUT`, in their own environment.

All quantise weights alone, of the layers that nibtile does. ROWS is a file of calibration tokens.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

Weights = Iterator[tuple[str, Tensor]]


def _layers(model: Any) -> list[tuple[str, Any]]:
    return [(name, each) for name, each in model.named_modules() if name.endswith("_proj")]


def bitsandbytes(model: Any, rows: None, *, nested: bool) -> Weights:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, layer in _layers(model):
        yield name, dequantize_4bit(*quantize_4bit(layer.weight, quant_type="nf4", compress_statistics=nested))


def llm_compressor(model: Any, rows: Tensor, *, scheme: str, observer: str | None = None) -> Weights:
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights.observer = observer or group.weights.observer
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(model.name_or_path),
        dataset=Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()}),
        recipe=GPTQModifier(config_groups={"all": group}, ignore=["lm_head"]),
        num_calibration_samples=len(rows),
        max_seq_length=rows.shape[1],
        batch_size=8,
    )
    for name, layer in _layers(model):
        scales = {"scale": layer.weight_scale, "global_scale": getattr(layer, "weight_global_scale", None)}
        yield name, fake_quantize(layer.weight, zero_point=None, args=layer.quantization_scheme.weights, **scales)


def modelopt(model: Any, rows: Tensor, *, preset: str, algorithm: Any = None) -> Weights:
    import modelopt.torch.quantization as mtq

    config = copy.deepcopy(getattr(mtq, preset))
    config["quant_cfg"].append({"quantizer_name": "*input_quantizer", "enable": False})
    config["algorithm"] = algorithm or config["algorithm"]
    mtq.quantize(
        model, config, lambda each: [each(ids, use_cache=False) for ids in rows.to(each.device).split(64)] and None
    )
    for name, layer in _layers(model):  # AWQ scales a layer's inputs, which is the same as scaling its columns
        smoothing = layer.input_quantizer.pre_quant_scale
        yield name, layer.weight_quantizer(layer.weight) * (1 if smoothing is None else smoothing)


_STATIC = "NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG"
# Each one's package, format, bits a weight, and function.
METHODS: dict[str, tuple[str, str, float, Callable[..., Weights]]] = {
    "bitsandbytes": ("bitsandbytes", "nf4", 4.5, partial(bitsandbytes, nested=False)),
    "bitsandbytes, double quantisation": ("bitsandbytes", "nf4", 4.127, partial(bitsandbytes, nested=True)),
    "llm-compressor GPTQ": ("llmcompressor", "nvfp4", 4.5, partial(llm_compressor, scheme="NVFP4A16")),
    "llm-compressor GPTQ, iMatrix scales": (
        *("llmcompressor", "nvfp4", 4.5),
        partial(llm_compressor, scheme="NVFP4A16", observer="nvfp4_expanded_imatrix"),
    ),
    "llm-compressor GPTQ, MXFP4": ("llmcompressor", "mxfp4", 4.25, partial(llm_compressor, scheme="MXFP4A16")),
    "ModelOpt": ("nvidia-modelopt", "nvfp4", 4.5, partial(modelopt, preset="W4A16_NVFP4_CFG")),
    "ModelOpt AWQ": ("nvidia-modelopt", "nvfp4", 4.5, partial(modelopt, preset="NVFP4_AWQ_LITE_CFG")),
    "ModelOpt local Hessian": ("nvidia-modelopt", "nvfp4", 4.5, partial(modelopt, preset=_STATIC)),
    "ModelOpt GPTQ": (
        *("nvidia-modelopt", "nvfp4", 4.5),
        partial(modelopt, preset=_STATIC, algorithm={"method": "gptq", "layerwise": {"enable": True}}),
    ),
}


@torch.no_grad()
def main(method: str, folder: str, rows: str, out: str) -> None:
    working, dense = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    working.to("cuda" if torch.cuda.is_available() else "cpu")
    _, format, _, quantize = METHODS[method]
    for name, weight in quantize(working, None if format == "nf4" else torch.load(rows)):
        dense.get_submodule(name).weight.copy_(weight)
    dense.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
