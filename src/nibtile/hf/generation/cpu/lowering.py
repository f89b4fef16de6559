"""What every part of a step is built from: rows of activations, projections and norms. Each checks, and then launches.

The kernels read the layers' own tensors, so nothing is merged in memory. Projections that share an input share its
preparation, and run with no barrier between them. Activations stay float32 from the embedding to the logits.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Identity, Linear

from nibtile.fp4.packed import operand_of
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.cpu import gemv
from nibtile.fp4.tiers.cpu.weights import Weights, weights_of
from nibtile.hf.generation.cpu.eligible import check_part, check_stock, check_unhooked, checked, require
from nibtile.hf.layers.plain import is_plain_lora
from nibtile.layers.cpu import dense
from nibtile.layers.cpu.rows import rms_norm, scale_and_add
from nibtile.nn import FP4Linear
from nibtile.runtime.cpu import host


class Lowering:
    def __init__(self, batch: int, is_16_bit: bool) -> None:
        self.batch, self.is_16_bit = batch, is_16_bit
        self._rows: dict[tuple[Any, ...], Tensor] = {}

    def rows(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """`[B, *shape]`. All layers share those of one name and size, so that they stay in the CPU's cache."""
        if (key := (name, shape)) not in self._rows:
            self._rows[key] = torch.empty(self.batch, *shape, dtype=dtype, device="cpu")
        return self._rows[key]

    def project(self, x: Tensor, *pairs: tuple[Any, Tensor], adds: bool = False) -> None:
        """Each linear layer's result for x goes to its rows, or with `adds` is added to them."""
        bases = [layer.base_layer if is_plain_lora(layer) else layer for layer, _ in pairs]
        prepared = gemv.prepare(x, self.is_16_bit) if any(type(each) is FP4Linear for each in bases) else None
        for place, (layer, (_, out)) in enumerate(zip(bases, pairs, strict=True)):
            options: Any = {"residual": out if adds else None, "independent": place > 0}
            if prepared is not None and type(layer) is FP4Linear:
                check_unhooked(layer)
                require(layer.activations is None, "a layer quantises its input")
                weight, weights = self.fp4_weights(layer.weight, layer.bias, out.shape[1], x.shape[1])
                gemv.gemv(prepared, weights, weight.format, out, **options)
                continue
            require(type(layer) is Linear, f"a {type(layer).__name__} is in a linear layer's place")
            check_stock(layer)
            bias = None if layer.bias is None else checked(layer.bias, out.shape[1])
            dense.gemv(x, checked(layer.weight, out.shape[1], x.shape[1]), bias, out, **options)
        for base, (layer, out) in zip(bases, pairs, strict=True):
            if layer is not base:
                self._adapt(x, layer, out)

    def fp4_weights(self, packed: Any, bias: Tensor | None, *shape: int) -> tuple[FP4Operand, Weights]:
        weight = operand_of(packed)
        require(packed.shape == shape and weight.layout == "plain" and weight.codes.is_cpu, "a weight has another size")
        return weight, weights_of(weight, None if bias is None else checked(bias, *shape[:-1]), host.instruction_set())

    def _adapt(self, x: Tensor, layer: Any, out: Tensor) -> None:
        check_unhooked(layer)
        require(not layer.merged, "an adapter is merged")
        for name in [] if layer.disable_adapters else layer.active_adapters:
            if name in layer.lora_A:
                check_unhooked(dropout := layer.lora_dropout[name])
                require(type(dropout) is Identity or not dropout.training, "an adapter has dropout")
                low = self.rows("adapter", layer.lora_A[name].out_features)
                self.project(x, (layer.lora_A[name], low))
                scale_and_add(low, low, factor=layer.scaling[name])
                self.project(low, (layer.lora_B[name], out), adds=True)

    def normalise(self, norm: Any, x: Tensor, out: Tensor) -> None:
        check_part(norm, "RMSNorm")
        is_centred = type(norm).__name__.startswith("Qwen3_5")  # its weight is stored less one
        eps = norm.eps if is_centred else norm.variance_epsilon
        rms_norm(x, checked(norm.weight, x.shape[-1]), eps, out, offset=int(is_centred))
