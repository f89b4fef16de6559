"""Humming's GEMMs."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibtile.bench.timing import Call
from nibtile.fp4 import FP4Tensor


def layer_of(weight: FP4Tensor, fp8_group: int | None) -> Any:
    """FP8 activations have a scale for each `fp8_group` columns, or with 0 for each row."""
    from humming.layer import HummingLayer

    if weight.format == "nvfp4":
        assert weight.global_scale is not None
        scheme = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        scales = {
            "weight_scale": weight.scales.view(torch.float8_e4m3fn),
            "weight_scale_2": weight.global_scale.view(1),
        }
    else:
        scheme, scales = {"quant_method": "mxfp4"}, {"weight_scale": weight.scales}
    layer = HummingLayer(
        shape_n=weight.shape[-2],
        shape_k=weight.shape[-1],
        num_experts=sum(weight.shape[:-2]),
        torch_dtype=torch.bfloat16,
        weight_config=scheme,
        input_config=None if fp8_group is None else {"dtype": "float8e4m3", "group_size": fp8_group},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
    ).to(weight.device)
    layer.load_from_tensors({"weight": weight.codes, **scales})
    layer.transform()
    return layer


def tuned(layer: Any, rows: int, kind: str) -> tuple[Callable[..., Tensor], int]:
    """The GEMM as Humming tunes it, and its tile's rows."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=kind)
    options = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}
    return partial(layer.forward, **options), tuning["block_shape"][0]


def packed(weight: FP4Tensor, fp8_group: int | None = None) -> Callable[[Tensor], Call]:
    """Packs the weight once, for any number of rows."""
    layer = layer_of(weight, fp8_group)
    return lambda x: partial(tuned(layer, len(x), "dense")[0], x)


def linear(x: Tensor, weight: FP4Tensor, fp8_group: int | None = None) -> Call:
    return packed(weight, fp8_group)(x)
