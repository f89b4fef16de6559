"""A kernel for vLLM's NVFP4 linear methods."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from nibtile import fp4
from nibtile.vllm.weights import Slot, by_row, packed, store

# One op that returns its result, so that vLLM's compiler neither traces the checks nor fixes the number of rows.
_LIBRARY = torch.library.Library("nibtile", "FRAGMENT")
_LIBRARY.define(
    "vllm_linear(Tensor x, Tensor codes, Tensor scales, Tensor row_scale, Tensor? bias, int n, str layout) -> Tensor"
)


def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, row_scale: Tensor, bias: Tensor | None, n: int, layout: str
) -> Tensor:
    weight = packed(codes, scales, row_scale, (n, x.shape[-1]), "nvfp4", layout)
    return fp4.linear(x, weight, None if bias is None else bias.data)


def _result(
    x: Tensor, codes: Tensor, scales: Tensor, row_scale: Tensor, bias: Tensor | None, n: int, layout: str
) -> Tensor:
    return x.new_empty((*x.shape[:-1], n))


_LIBRARY.impl("vllm_linear", _linear, "CompositeExplicitAutograd")
_LIBRARY.impl("vllm_linear", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("nibtile::vllm_linear", _result, lib=_LIBRARY)


class LinearKernel:
    """It runs bf16 activations for any checkpoint, as vLLM's own kernel does on Hopper."""

    _slot: Slot

    def take_tensor_scales(self, layer: Any, scales: Tensor, divides: bool) -> None:
        """Before vLLM reduces them to one. It is then shown equal ones, or it would warn of a loss of accuracy."""
        found = scales.reciprocal() if divides else scales.clone()
        self._row_scale = found.reshape(()) if len(found) == 1 else by_row(found, layer.logical_widths)
        scales.fill_(1)

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = fp4.FP4Tensor(layer.weight.data, layer.weight_scale.data, "nvfp4", self._row_scale)
        self._slot = store(layer, "weight", weight)
        del self._row_scale

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        slot = self._slot
        return torch.ops.nibtile.vllm_linear(x, *slot.tensors(layer), bias, slot.shape[0], slot.layout)

    def dry_runs(self, layer: Any) -> tuple[Hashable, Callable[[int], object]]:
        weight, bias = self._slot.weight(layer), None if getattr(layer, "skip_bias_add", False) else layer.bias

        def call(tokens: int) -> Tensor:
            return fp4.linear(
                torch.empty(tokens, weight.shape[1], dtype=torch.bfloat16, device=weight.device), weight, bias
            )

        return (self._slot, bias is None), call
