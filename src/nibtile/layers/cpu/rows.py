"""What is done to each row between the GEMVs. Tensors are `[B, D]` or `[B, heads, D]`, and `out` may be an input."""

import math
from collections.abc import Iterator

from torch import Tensor

from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import sigmoid
from nibtile.runtime.cpu.language import Value, loop, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.norms import inverse_rms


def _places(x: Array, batch: Value) -> Iterator[tuple[Value, ...]]:
    if len(x.shape) == 2:
        yield (batch,)
    else:
        yield from ((batch, head) for head in loop(0, x.shape[1]))


def _rms_norm(batch: Value, x: Array, weight: Array, eps: Value, out: Array, *, offset: int, lanes: int) -> None:
    for row in _places(x, batch):
        factor = inverse_rms(x[row], eps, lanes)
        for at in loop(0, x.shape[-1], lanes):
            out[row].store(at, x[row].load(at, lanes) * factor * (weight.load(at, lanes) + offset))


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, offset: int = 0) -> None:
    """Times `weight + offset`."""
    launch(_rms_norm, len(x), x, weight, float(eps), out, offset=offset, lanes=math.gcd(x.shape[-1], 32))


def _scale_and_add(
    batch: Value, x: Array, factor: Value, gate: Array | None, residual: Array | None, out: Array, *, lanes: int
) -> None:
    for row in _places(x, batch):
        for at in loop(0, x.shape[-1], lanes):
            values = x[row].load(at, lanes) * (factor if gate is None else factor * sigmoid(gate[row].load(at, lanes)))
            out[row].store(at, values if residual is None else values + residual[row].load(at, lanes))


def scale_and_add(
    x: Tensor, out: Tensor, *, factor: float = 1, gate: Tensor | None = None, residual: Tensor | None = None
) -> None:
    """`x * factor * sigmoid(gate) + residual`."""
    launch(_scale_and_add, len(x), x, float(factor), gate, residual, out, lanes=math.gcd(x.shape[-1], 16))


def _clear(batch: Value, out: Array) -> None:
    for at in loop(0, out.shape[1]):
        out[batch].store(at, zeros())


def clear(out: Tensor) -> None:
    launch(_clear, len(out), out)
