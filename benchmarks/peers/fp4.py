"""Products of bf16 rows and an FP4 weight."""

import json
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from benchmarks.harness import Call
from nibtile.fp4 import FP4Tensor


def cublas_bf16(x: Tensor | FP4Tensor, weight: FP4Tensor) -> Call:
    """On operands that are dense already."""
    left, right = x if isinstance(x, Tensor) else x.dequantize(torch.bfloat16), weight.dequantize(torch.bfloat16)
    return lambda: left @ right.T


def humming(x: Tensor, weight: FP4Tensor) -> Call:
    return humming_layer(weight)(x)


def humming_layer(weight: FP4Tensor) -> Callable[[Tensor], Call]:
    """Packs the weight once, for any number of rows."""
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
    n, k = weight.shape
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
    layer = HummingLayer(shape_n=n, shape_k=k, torch_dtype=torch.bfloat16, weight_config=scheme, **padding).to(
        weight.device
    )
    layer.load_from_tensors({"weight": weight.codes, **scales})
    layer.transform()
    arguments = {
        "weight": layer.weight.data,
        "weight_scale": layer.weight_scale.data,
        "weight_scale_2": getattr(layer, "weight_scale_2", None),
        "locks": layer.locks,
    }

    def bind(x: Tensor) -> Call:
        tuning = json.dumps(get_heuristics_config(layer.humming_config, shape_m=len(x)))
        return lambda: humming_forward(layer.humming_config, inputs=x, tuning_config=tuning, **arguments)

    return bind


@cache
def _dense_once(weight: FP4Tensor) -> Tensor:
    return weight.dequantize(torch.bfloat16)


def grouped_mm_bf16(x: Tensor, gate_up: FP4Tensor, down: FP4Tensor, ids: Tensor, weights: Tensor) -> Call:
    """On dense weights. Sorting the pairs by expert counts as planning, so it is not timed."""
    first, second = _dense_once(gate_up).mT, _dense_once(down).mT
    experts, pairs = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(first), device=x.device), right=True).int()
    tokens, rows = pairs // ids.shape[1], pairs.argsort().view(ids.shape)

    def call() -> Tensor:
        gate, up = torch._grouped_mm(x[tokens], first, offs=ends).chunk(2, -1)
        results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, second, offs=ends)
        return torch.bmm(weights[:, None], results[rows]).squeeze(1)

    return call
