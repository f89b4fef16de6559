"""Products of bf16 rows and an FP4 weight."""

import json

import torch
from torch import Tensor

from benchmarks.harness import Call
from nibtile.fp4 import FP4Tensor


def cublas_bf16(x: Tensor | FP4Tensor, weight: FP4Tensor) -> Call:
    """On operands that are dense already."""
    left, right = x if isinstance(x, Tensor) else x.dequantize(torch.bfloat16), weight.dequantize(torch.bfloat16)
    return lambda: left @ right.T


def humming(x: Tensor, weight: FP4Tensor) -> Call:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    if weight.format == "nvfp4":
        scheme = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        scales = {
            "weight_scale": weight.scales.view(torch.float8_e4m3fn),
            "weight_scale_2": weight.global_scale.view(1),
        }
    else:
        scheme, scales = {"quant_method": "mxfp4"}, {"weight_scale": weight.scales}
    features, depth = weight.shape
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
    layer = HummingLayer(shape_n=features, shape_k=depth, torch_dtype=x.dtype, weight_config=scheme, **padding).to(
        x.device
    )
    layer.load_from_tensors({"weight": weight.codes, **scales})
    layer.transform()
    arguments = {
        "weight": layer.weight.data,
        "weight_scale": layer.weight_scale.data,
        "weight_scale_2": getattr(layer, "weight_scale_2", None),
        "locks": layer.locks,
        "tuning_config": json.dumps(get_heuristics_config(layer.humming_config, shape_m=len(x))),
    }
    return lambda: humming_forward(layer.humming_config, inputs=x, **arguments)
