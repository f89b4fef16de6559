"""A kernel for vLLM's NVFP4 linear methods."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from nibtile import fp4
from nibtile.fp4.common.activation import activate_rows
from nibtile.fp4.experts import SILU
from nibtile.fp4.packed import PackedFP4Tensor, operand_of
from nibtile.layers.params import Matrix
from nibtile.layers.triton.gemv import Gemv
from nibtile.runtime.plans import planned
from nibtile.vllm.weights import Slot, by_row, packed, store

_MOST_GEMV_WEIGHTS = 2**27  # It starts 2 to 3 us sooner than the GEMM, which then reads a little faster.


@planned
def _project(x: Tensor, weight: PackedFP4Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    """One row takes a decode step's GEMV, which has the SwiGLU inside. More take the GEMM."""
    rows, shape = x.reshape(-1, x.shape[-1]), (*x.shape[:-1], weight.shape[0] // (1 + gated))
    is_on_hopper = operand_of(weight).layout == "fragments"
    if is_on_hopper and len(rows) == 1 and weight.shape.numel() <= _MOST_GEMV_WEIGHTS:
        from nibtile.layers.ampere.fp4_gemv import fp4_gemv, is_in_pairs

        if is_in_pairs(rows):
            matrix, out = Matrix.of(weight, bias), x.new_empty(shape)
            matrices, activation = (matrix.halves(), SILU) if gated else ([matrix], None)
            fp4_gemv(Gemv(rows, matrices, out.view(1, -1), activation=activation, is_in_step=False))
            return out
    if not gated:
        return fp4.linear(x, weight, bias)
    gate, up = fp4.linear(rows, weight, bias).chunk(2, 1)
    if not is_on_hopper:
        return (torch.nn.functional.silu(gate) * up).view(shape)
    activate_rows(gate, up, SILU, (out := x.new_empty(shape)).view(gate.shape))
    return out


def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, row_scale: Tensor, bias: Tensor | None, n: int, layout: str, gated: bool
) -> Tensor:
    weight = packed(codes, scales, row_scale, (n, x.shape[-1]), "nvfp4", layout)
    return _project(x, weight, None if bias is None else bias.data, gated)


def _result(
    x: Tensor, codes: Tensor, scales: Tensor, row_scale: Tensor, bias: Tensor | None, n: int, layout: str, gated: bool
) -> Tensor:
    return x.new_empty((*x.shape[:-1], n // (1 + gated)))


# One op that returns its result, so that vLLM's compiler neither traces the checks nor fixes the number of rows.
_LIBRARY = torch.library.Library("nibtile", "FRAGMENT")
_LIBRARY.define(torch.library.infer_schema(_linear, op_name="vllm_linear", mutates_args=()))
_LIBRARY.impl("vllm_linear", _linear, "CompositeExplicitAutograd")
_LIBRARY.impl("vllm_linear", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("nibtile::vllm_linear", _result, lib=_LIBRARY)


class LinearKernel:
    """It runs bf16 activations for any checkpoint, as vLLM's own kernel does on Hopper."""

    _slot: Slot

    def __init__(self, gated: bool) -> None:
        """A gated one's result is the SwiGLU of its two halves."""
        self.gated = gated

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
        return torch.ops.nibtile.vllm_linear(x, *slot.tensors(layer), bias, slot.shape[0], slot.layout, self.gated)

    def dry_runs(self, layer: Any) -> tuple[Hashable, Callable[[int], object]]:
        bias = None if getattr(layer, "skip_bias_add", False) else getattr(layer, "bias", None)

        def call(tokens: int) -> Tensor:
            n, k = self._slot.shape  # An output layer never gets all tokens, and its result would take gigabytes.
            x = layer.weight.new_empty((min(tokens, 2**29 // n), k), dtype=torch.bfloat16)
            return self.apply_weights(layer, x, bias)

        return (self._slot, bias is None, self.gated), call
