"""The RMS norm."""

import math

from torch import Tensor

from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.language import Value, loop
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.norms import inverse_rms


def _rms_norm(batch: Value, x: Array, weight: Array, eps: Value, out: Array, *, lanes: int) -> None:
    for head in loop(0, x.shape[1]):
        factor = inverse_rms(x[batch, head], eps, lanes)
        for at in loop(0, x.shape[2], lanes):
            out[batch, head].store(at, x[batch, head].load(at, lanes) * factor * weight.load(at, lanes))


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    """Over the last axis of `[B, heads, D]`. `out` may be x."""
    launch(_rms_norm, len(x), x, weight, float(eps), out, lanes=math.gcd(x.shape[2], 32))
