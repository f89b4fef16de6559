"""For a model whose own forward runs: a shallow copy of it, whose RMS norms take torch's fused kernel."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.functional import rms_norm

from nibtile.hf.generation.eligible import CAPTURED, homes_of
from nibtile.hf.layers.overrides import copy_with


class _FusedNorm(Module):
    stock: Any

    def forward(self, x: Tensor) -> Tensor:
        stock, weight = self.stock, self._parameters["weight"]
        if weight is None or weight.dtype != x.dtype:  # the families differ in what that gives
            return stock.forward(x)
        if "variance_epsilon" in vars(stock):
            return rms_norm(x, weight.shape, weight, stock.variance_epsilon)
        # Gemma's and Qwen3.5's weights are stored less one. Adding that back in 16 bits would round them.
        return rms_norm(x.float(), weight.shape, weight.float() + 1, stock.eps).to(x.dtype)


def with_fused_norms(module: Any) -> Any:
    """None of its parts may have hooks or another forward."""
    kind: type = type(module)
    if kind.__name__.endswith("RMSNorm") and kind.__module__ in homes_of(CAPTURED):
        vars(norm := object.__new__(_FusedNorm)).update(vars(module), stock=module)
        return norm
    if not module._modules:
        return module
    parts = {name: each if each is None else with_fused_norms(each) for name, each in module._modules.items()}
    return module if parts == module._modules else copy_with(module, _modules=parts)
