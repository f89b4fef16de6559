"""What every part of a step is built from: rows of activations, projections and norms.

The kernels read the layers' own tensors, so nothing is merged in memory. Projections that share an input share its
preparation, and run with no barrier between them. Activations stay float32 from the embedding to the logits.
"""

from typing import Any

import torch
from torch import Tensor

from nibtile.fp4.packed import PackedFP4Tensor, operand_of
from nibtile.fp4.tiers.cpu import gemv
from nibtile.fp4.tiers.cpu.weights import weights_of
from nibtile.hf.generation.decoder import Projection
from nibtile.hf.generation.eligible import require
from nibtile.layers.cpu import dense
from nibtile.layers.cpu.rows import rms_norm, scale_and_add
from nibtile.layers.params import Norm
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

    def project(self, x: Tensor, *pairs: tuple[Projection, Tensor], adds: bool = False) -> None:
        """Each projection's result for x goes to its rows, or with `adds` is added to them."""
        has_fp4 = any(isinstance(each.weight, PackedFP4Tensor) for each, _ in pairs)
        prepared = gemv.prepare(x, self.is_16_bit) if has_fp4 else None
        for place, ((weight, bias, activations, _), out) in enumerate(pairs):
            require(activations is None, "a layer quantises its input")
            options: Any = {"residual": out if adds else None, "independent": place > 0}
            if isinstance(weight, PackedFP4Tensor):
                fp4_gemv(prepared, weight, bias, out, **options)
            else:
                dense.gemv(x, weight, bias, out, **options)
        for projection, out in pairs:
            for down, up, scale in projection.adapters:
                self.project(x, (down, low := self.rows("adapter", down.n)))
                scale_and_add(low, low, factor=scale)
                self.project(low, (up, out), adds=True)


def fp4_gemv(prepared: Any, packed: PackedFP4Tensor, bias: Tensor | None, out: Tensor, **options: Any) -> None:
    weight = operand_of(packed)
    require(weight.layout == "plain", "a weight has another layout")
    gemv.gemv(prepared, weights_of(weight, bias, host.instruction_set()), weight.format, out, **options)


def normalise(norm: Norm | None, x: Tensor, out: Tensor) -> None:
    if norm is not None:
        rms_norm(x, norm.weight, norm.eps, out, offset=norm.offset)
