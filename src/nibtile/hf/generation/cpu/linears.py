"""Wherever the fused step does not serve: large 16-bit layers, such as the output layer, on a dense GEMV."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from nibtile.layers.cpu import dense
from nibtile.runtime.torch_internals import is_autocast_enabled, is_observed

_LEAST_ELEMENTS = 2**18  # a smaller weight is read sooner than a kernel is launched
_MOST_ROWS = 4


@contextlib.contextmanager
def on_gemvs(model: Module) -> Iterator[None]:
    """MLA's `kv_b_proj` keeps its own forward, by which it is known to be a plain weight."""
    layers = [
        layer
        for name, layer in model.named_modules()
        if type(layer) is Linear and "forward" not in vars(layer) and "kv_b_proj" not in name
        if layer.weight.itemsize == 2 and layer.weight.numel() >= _LEAST_ELEMENTS
    ]
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(forward, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def forward(layer: Any, input: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if torch.compiler.is_compiling() or not _suits(input, weight, bias):
        return Linear.forward(layer, input)
    out = input.new_empty((*input.shape[:-1], len(weight)))
    dense.gemv(input.reshape(-1, weight.shape[1]).float(), weight, bias, out.view(-1, len(weight)))
    return out


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if torch.is_grad_enabled() or is_autocast_enabled() or is_observed():
        return False
    for each in (x, weight) if bias is None else (x, weight, bias):
        if type(each) not in (Tensor, Parameter) or not each.is_cpu or each.layout != torch.strided or each.is_nested:
            return False
        if each.dtype != weight.dtype or each.dtype not in (torch.bfloat16, torch.float16):
            return False
    fits = x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return fits and weight.is_contiguous() and 0 < x.numel() <= _MOST_ROWS * weight.shape[1]
