"""One GEMM for FP4 layers that read the same input, such as q, k and v.

With few rows, starting a GEMM takes about as long as a small one runs. `accelerate` lays such layers' packed weights
end to end, and each keeps a view of its own. So they take no more memory, and stay the model's own layers.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nibtile.fp4.fragments import UNIT
from nibtile.fp4.packed import PackedFP4Tensor, as_packed, operand_of, weight_fence
from nibtile.hf.generation.decoder import Projection
from nibtile.nn import FP4Linear

MERGED_LINEARS = [  # each row's read the same input
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
]


def _can_follow(weights: Sequence[Any]) -> bool:
    if not all(isinstance(each, PackedFP4Tensor) and operand_of(each).layout == "fragments" for each in weights):
        return False
    kinds = {(each.shape[1], each.device, each.format) for each in weights}
    return len(kinds) == 1 and not any(each.shape[0] % UNIT for each in weights[:-1])


def _spanning(parts: Sequence[Tensor]) -> Tensor | None:
    """The view that is all of these, if they lie end to end."""
    for first, second in pairwise(parts):
        if (
            first.untyped_storage() is not second.untyped_storage()
            or first.data_ptr() + first.nbytes != second.data_ptr()
        ):
            return None
    return parts[0].as_strided((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].stride())


def lay_end_to_end(parent: Module) -> None:
    for names in MERGED_LINEARS:
        layers: list[Any] = [parent._modules.get(name) for name in names]
        if any(type(each) is not FP4Linear for each in layers) or not _can_follow([each.weight for each in layers]):
            continue
        parts = [operand_of(each.weight) for each in layers]
        if _spanning([each.codes for each in parts]) is not None:
            continue
        lengths = [len(each.codes) for each in parts]
        codes, scales = (torch.cat(each).split(lengths) for each in list(zip(*parts, strict=True))[:2])
        for layer, part, *views in zip(layers, parts, codes, scales, strict=True):
            layer._hold("weight", as_packed(layer.weight.shape, part._replace(codes=views[0], scales=views[1])))
        weight_fence(codes[0])
        del parts, part
        torch.cuda.empty_cache()  # no later copy fits the blocks that these weights had


def merged(projections: Sequence[Projection], concatenate: Callable[[list[Tensor]], Tensor]) -> Projection | None:
    """All as one, without their adapters, if they lie end to end. Only tensor scales and biases are copied."""
    weights: list[Any] = [each.weight for each in projections]
    kinds = {(each.activations, getattr(each.bias, "dtype", None)) for each in projections}
    if len(projections) < 2 or len(kinds) > 1 or not _can_follow(weights):
        return None
    parts = [operand_of(each) for each in weights]
    codes, scales = (_spanning(each) for each in list(zip(*parts, strict=True))[:2])
    if codes is None or scales is None:
        return None
    factors = [
        part.global_scale.expand(each.n)
        for part, each in zip(parts, projections, strict=True)
        if part.global_scale is not None
    ]
    biases = [each.bias for each in projections if each.bias is not None]
    operand = parts[0]._replace(codes=codes, scales=scales, global_scale=concatenate(factors) if factors else None)
    shape = torch.Size([sum(each.n for each in projections), weights[0].shape[1]])
    return Projection(as_packed(shape, operand), concatenate(biases) if biases else None, projections[0].activations)
