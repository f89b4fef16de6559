"""The residual stream and the projections of a step, each on the kernel that suits its rows and weights.

One row takes the GEMVs, which have the norm before them and the activation or the residual after them inside. More
rows take GEMMs, and one kernel between two of those adds the residual and normalises.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from nibtile import fp4
from nibtile.fp4.common.activation import activate_rows
from nibtile.fp4.experts import SILU
from nibtile.fp4.packed import PackedFP4Tensor, operand_of
from nibtile.fp8 import api as fp8
from nibtile.hf.generation.decoder import Projection
from nibtile.layers.params import AnyWeight, Matrix, Norm
from nibtile.layers.triton.dense_gemm import dense_gemm
from nibtile.layers.triton.dense_gemv import dense_gemv
from nibtile.layers.triton.gemv import Gemv
from nibtile.layers.triton.rows import add_and_normalise
from nibtile.runtime.tiers import GLUON_TIERS, best_tier

FAMILY = "layers"  # in the table of tiers
MOST_GEMV_RESULTS = 2048  # Up to here a dense GEMM has too few tiles, and each row had better read the weight anew.


class Rows:
    """`[M, K]`, with a norm that is yet to be applied."""

    def __init__(self, x: Tensor, norm: Norm | None = None) -> None:
        self.x, self.norm = x, norm

    def normed(self) -> Tensor:
        if self.norm is not None:
            self.x, self.norm = add_and_normalise(self.x, self.norm)[1], None
        return self.x


def matrix_of(projection: Projection) -> Matrix:
    return Matrix.of(projection.weight, projection.bias)


def key_of(projection: Projection) -> int:
    """Of an FP4 one, among those that are merged with the ones after them."""
    return operand_of(projection.weight).codes.data_ptr() if isinstance(projection.weight, PackedFP4Tensor) else 0


def has_gemv(x: Rows, projection: Projection) -> bool:
    if not isinstance(projection.weight, PackedFP4Tensor):
        return not isinstance(projection.weight, Tensor) or projection.weight.stride(-1) == 1
    inputs = [x.x] if x.norm is None else [x.x, x.norm.weight]
    is_in_pairs = all(each.dtype == torch.bfloat16 and each.data_ptr() % 4 == 0 for each in inputs)
    is_packed = operand_of(projection.weight).layout == "fragments" and best_tier(x.x.device, FAMILY) in GLUON_TIERS
    return is_in_pairs and is_packed and x.x.stride(0) % 2 == 0 and projection.activations is None


def gemv(x: Rows, matrices: Sequence[Matrix], out: Tensor, **options: Any) -> Tensor:
    call = Gemv(x.x, matrices, out, x.norm, **options)
    if not matrices[0].is_fp4:
        dense_gemv(call)
    else:
        from nibtile.layers.ampere.fp4_gemv import fp4_gemv

        fp4_gemv(call)
    return out


def linear(x: Tensor, weight: AnyWeight, bias: Tensor | None, activations: str | None) -> Tensor:
    """By the operator that the layer itself calls."""
    if isinstance(weight, PackedFP4Tensor):
        return fp4.linear(x, weight, bias, activations=activations)
    return torch.nn.functional.linear(x, weight, bias) if isinstance(weight, Tensor) else fp8.linear(x, weight, bias)


def _is_fused(x: Rows, projection: Projection) -> bool:
    """Whether a kernel of the step's own takes it, with its epilogue."""
    return isinstance(projection.weight, Tensor) or (len(x.x) == 1 and has_gemv(x, projection))


def _multiply(x: Rows, projections: Sequence[Projection], out: Tensor, **options: Any) -> Tensor:
    matrices = [matrix_of(each) for each in projections]
    if len(out) == 1 or out.numel() <= MOST_GEMV_RESULTS:
        return gemv(x, matrices, out, **options)
    dense_gemm(x.normed(), matrices, out, **options)
    return out


class Lowering:
    def __init__(self, hidden: Tensor, residual_scale: float, merged: Mapping[int, tuple[int, Projection]]) -> None:
        """`merged` has how many projections each is made of, by the first one's key."""
        self.hidden, self.scale, self._merged = hidden, residual_scale, merged
        self._branch: tuple[Tensor, Tensor | None] | None = None  # with its gate, and not yet added

    def read(self, norm: Norm | None) -> Rows:
        """The residual stream."""
        if self._branch is None:
            return Rows(self.hidden, norm)
        self.hidden, normed = add_and_normalise(self.hidden, norm, *self._branch, self.scale)
        self._branch = None
        return Rows(normed)

    def add_rows(self, branch: Tensor, gate: Tensor | None = None) -> None:
        self.read(None)
        self._branch = branch, gate

    def add(self, x: Tensor, projection: Projection, gate: Tensor | None = None) -> None:
        """Its result for x joins the residual stream."""
        if gate is not None or not _is_fused(rows := Rows(x), projection):
            return self.add_rows(self.project(Rows(x), projection)[0], gate)
        out = torch.empty_like(self.hidden)
        self.hidden = _multiply(rows, [projection], out, residual=self.hidden, scale=self.scale)
        return self._adapt(rows, [projection], [out], self.scale)

    def project(self, x: Rows, *projections: Projection, dtype: torch.dtype | None = None) -> list[Tensor]:
        """`dtype` is only a wish."""
        results: list[Tensor] = []
        for kind, group in groupby(projections, lambda each: _is_fused(x, each) and matrix_of(each).kind):
            alike = list(group)
            if kind:
                out = x.x.new_empty((len(x.x), sum(each.n for each in alike)), dtype=dtype)
                results += _multiply(x, alike, out).split([each.n for each in alike], 1)
                continue
            while alike:
                count, (weight, bias, activations, _) = self._merged.get(key_of(alike[0]), (1, alike[0]))
                sizes, alike = [each.n for each in alike[:count]], alike[count:]
                results += linear(x.normed(), weight, bias, activations).split(sizes, 1)
        self._adapt(x, projections, results)
        return results

    def project_into(self, x: Rows, projection: Projection, out: Tensor, scale: float) -> None:
        if _is_fused(x, projection):
            self._adapt(x, [projection], [_multiply(x, [projection], out, scale=scale)], scale)
        else:
            out.copy_(self.project(x, projection)[0]).mul_(scale)

    def gated(self, x: Rows, gate: Projection, up: Projection) -> Tensor:
        out, matrices = x.x.new_empty(len(x.x), gate.n), [matrix_of(gate), matrix_of(up)]
        is_plain = matrices[0].kind == matrices[1].kind and not gate.adapters and not up.adapters
        if len(out) == 1 and is_plain and has_gemv(x, gate) and has_gemv(x, up):
            return gemv(x, matrices, out, activation=SILU)
        gates, ups = self.project(x, gate, up)
        activate_rows(gates, ups, SILU, out)
        return out

    def _adapt(self, x: Rows, projections: Sequence[Projection], results: Sequence[Tensor], scale: float = 1.0) -> None:
        pairs = [
            (each, out) for projection, out in zip(projections, results, strict=True) for each in projection.adapters
        ]
        if pairs:
            lows = self.project(x, *(each.down for each, _ in pairs), dtype=torch.float32)
            for (adapter, out), low in zip(pairs, lows, strict=True):
                _multiply(Rows(low), [adapter.up], out, residual=out, scale=scale * adapter.scale)
