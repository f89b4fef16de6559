"""The kernels between an expert layer's GEMMs. Their rows are float32."""

import math

from torch import Tensor

from nibtile.fp4.experts import GELU_CUBE, GELU_SLOPE, SWIGLU_SLOPE, Activation
from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import clamp, fma, maximum, minimum, normal_cdf, sigmoid
from nibtile.runtime.cpu.language import Value, Variable, loop, when, zeros
from nibtile.runtime.cpu.launch import launch


def _function(x: Value, name: str) -> Value:
    if name == "gelu":
        return x * normal_cdf(x)
    if name == "gelu_tanh":
        return x * sigmoid(GELU_SLOPE * fma(GELU_CUBE * x * x, x, x))
    if name.startswith("relu"):
        return maximum(x, 0) if name == "relu" else maximum(x, 0) * maximum(x, 0)
    return x * sigmoid(x if name == "silu" else SWIGLU_SLOPE * x)


def _activate(row: Value, both: Array, out: Array, *, activation: Activation, lanes: int) -> None:
    name, gated, gate_limit, up_limit = activation
    for at in loop(0, out.shape[1], lanes):
        gate = both[row].load(at, lanes)
        result = _function(gate if gate_limit is None else minimum(gate, gate_limit), name)
        if gated:
            up = both[row].load(out.shape[1] + at, lanes)
            up = up if up_limit is None else clamp(up, -up_limit, up_limit)
            result = result * (up + 1 if name == "clamped_swiglu" else up)
        out[row].store(at, result)


def activate_rows(both: Tensor, activation: Activation, out: Tensor) -> None:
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
