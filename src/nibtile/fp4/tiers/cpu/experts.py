"""The kernels between an expert layer's GEMMs. Their rows are float32."""

import math

from torch import Tensor

from nibtile.fp4.experts import SWIGLU_LIMIT, SWIGLU_SLOPE
from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import clamp, fma, minimum, sigmoid
from nibtile.runtime.cpu.language import Value, Variable, loop, when, zeros
from nibtile.runtime.cpu.launch import launch


def _activate(row: Value, both: Array, out: Array, *, activation: str, lanes: int) -> None:
    for at in loop(0, out.shape[1], lanes):
        gate, up = both[row].load(at, lanes), both[row].load(out.shape[1] + at, lanes)
        if activation == "silu":
            out[row].store(at, gate * sigmoid(gate) * up)
        else:
            gate = minimum(gate, SWIGLU_LIMIT)
            out[row].store(at, gate * sigmoid(SWIGLU_SLOPE * gate) * (clamp(up, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1))


def activate_rows(both: Tensor, activation: str, out: Tensor) -> None:
    launch(_activate, len(out), both, out, activation=activation, lanes=math.gcd(out.shape[1], 16))


def _combine(
    token: Value, results: Array, ids: Array, weights: Array, experts: Value, out: Array, *, lanes: int
) -> None:
    choices = ids.shape[1]
    for at in loop(0, out.shape[1], lanes):
        acc = Variable(zeros(lanes))
        for choice in loop(0, choices):
            expert = ids[token].index(choice)
            with when((expert >= 0) & (expert < experts)):
                acc.set(fma(results[token * choices + choice].load(at, lanes), weights[token].load(choice), acc))
        out[token].store(at, acc)


def combine(results: Tensor, ids: Tensor, weights: Tensor, experts: int, out: Tensor) -> None:
    """Each token's weighted sum of its rows of `results`. Those of no expert may hold anything."""
    launch(_combine, len(out), results, ids, weights, experts, out, lanes=math.gcd(out.shape[1], 16))
