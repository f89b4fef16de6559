"""One GEMM for FP4 layers that read the same input, such as q, k and v.

At one token, starting a GEMM takes about as long as a small one runs. transformers calls the layers one by one, so
within a step the first call computes all their results, and the others collect theirs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nibtile import fp4
from nibtile.fp4.fragments import UNIT
from nibtile.fp4.packed import as_packed, operand_of, weight_fence
from nibtile.fp4.params import FP4Operand
from nibtile.nn import FP4Linear


class MergedLinear:
    """The layers' weights become views of the joined one, so it takes no more memory."""

    def __init__(self, layers: list[FP4Linear]) -> None:
        self.layers, self.sizes = layers, [each.out_features for each in layers]
        parts: list[Any] = [operand_of(each.weight) for each in layers]
        format, layout = parts[0][2:4]
        codes, scales = (torch.cat([each[place] for each in parts]) for place in (0, 1))
        row_scales = None
        if format == "nvfp4":
            row_scales = torch.cat(
                [each.global_scale.expand(size) for each, size in zip(parts, self.sizes, strict=True)]
            )
        shape = torch.Size([sum(self.sizes), layers[0].in_features])
        self.weight = as_packed(shape, FP4Operand(codes, scales, format, layout, row_scales))
        biases: list[Tensor] = [each.bias for each in layers if each.bias is not None]
        self.bias = torch.cat(biases) if biases else None
        lengths = [len(each.codes) for each in parts]
        for layer, part, *views in zip(layers, parts, codes.split(lengths), scales.split(lengths), strict=True):
            layer._hold("weight", as_packed(layer.weight.shape, part._replace(codes=views[0], scales=views[1])))
        weight_fence(codes)
        self.input: Tensor | None = None
        self.results: dict[int, Tensor] = {}

    def result(self, place: int, x: Tensor) -> Tensor:
        if x is not self.input or place not in self.results:
            self.input, self.results = x, dict(enumerate(fp4.linear(x, self.weight, self.bias).split(self.sizes, -1)))
        out = self.results.pop(place)
        if not self.results:
            self.input = None
        return out


def join(parent: Module, names: tuple[str, ...]) -> MergedLinear | None:
    """None unless the children of those names are alike, and their packed bytes can follow each other."""
    layers: list[Any] = [parent._modules.get(name) for name in names]
    if any(type(each) is not FP4Linear or each.activations or "forward" in vars(each) for each in layers):
        return None
    kinds = {
        (each.in_features, each.weight.device, *operand_of(each.weight)[2:4], each.bias is None) for each in layers
    }
    is_padded = operand_of(layers[0].weight)[3] == "fragments" and any(each.out_features % UNIT for each in layers[:-1])
    if len(kinds) > 1 or is_padded:
        return None
    joined = MergedLinear(layers)
    torch.cuda.empty_cache()  # no later copy fits the blocks that these weights had
    return joined
