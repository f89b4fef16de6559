"""For a model whose own forward runs: a shallow copy of it, whose norms and GELUs take torch's fused kernels."""

from typing import Any

from torch import Tensor
from torch.nn import GELU, Module
from torch.nn.functional import layer_norm, rms_norm
from transformers.activations import FastGELUActivation, NewGELUActivation

from nibtile.hf.generation.eligible import CAPTURED, homes_of
from nibtile.hf.layers.overrides import copy_with

_TANH_GELU = GELU("tanh")


class _RmsNorm(Module):
    stock: Any

    def forward(self, x: Tensor) -> Tensor:
        stock, weight = self.stock, self._parameters["weight"]
        if weight is None or weight.dtype != x.dtype:  # the families differ in what that gives
            return stock.forward(x)
        if "variance_epsilon" in vars(stock):
            return rms_norm(x, weight.shape, weight, stock.variance_epsilon)
        # Gemma's and Qwen3.5's weights are stored less one. Adding that back in 16 bits would round them.
        return rms_norm(x.float(), weight.shape, weight.float() + 1, stock.eps).to(x.dtype)


class _CohereNorm(Module):
    stock: Any

    def forward(self, x: Tensor) -> Tensor:
        stock, weight = self.stock, self._parameters["weight"]
        if weight is None or weight.dtype != x.dtype or weight.ndim > 1:  # each head's own
            return stock.forward(x)
        return layer_norm(x, weight.shape, weight, None, stock.variance_epsilon)


def with_fused_parts(module: Any) -> Any:
    """None of its parts may have hooks or another forward."""
    if module._modules:
        parts = {name: each if each is None else with_fused_parts(each) for name, each in module._modules.items()}
        return module if parts == module._modules else copy_with(module, _modules=parts)
    kind: type = type(module)
    if kind in (NewGELUActivation, FastGELUActivation):
        return _TANH_GELU
    if kind.__module__ not in homes_of(CAPTURED):
        return module
    if kind.__name__.endswith("RMSNorm") and "weight" in module._parameters:
        return _as(_RmsNorm, module)
    return _as(_CohereNorm, module) if kind.__name__ in ("CohereLayerNorm", "Cohere2LayerNorm") else module


def _as(kind: type[Module], stock: Module) -> Module:
    vars(fused := object.__new__(kind)).update(vars(stock), stock=stock)
    return fused
