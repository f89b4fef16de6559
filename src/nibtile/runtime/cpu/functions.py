"""Functions of values, lane by lane. They call no C library, and err by a few float32 roundings at most."""

import math
from collections.abc import Sequence
from typing import Any

from nibtile.runtime.cpu.language import Value, alike, call, fold, shuffle, where

_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is then in the low bits
_LN2_HIGH = 355 / 512  # few enough bits that its multiples are exact


def _overloaded(name: str, *operands: Any) -> Value:
    values = alike(*operands)
    lanes = values[0].lanes
    return call(f"llvm.{name}.{f'v{lanes}' if lanes > 1 else ''}f32", "float", lanes, *values)


def fma(a: Any, b: Any, c: Any) -> Value:
    return _overloaded("fma", a, b, c)


def sqrt(x: Value) -> Value:
    return _overloaded("sqrt", x)


def magnitude(x: Value) -> Value:
    return _overloaded("fabs", x)


def minimum(x: Value, bound: Any) -> Value:
    """NaN in x stays, as it does in `maximum`."""
    return where(x > bound, bound, x)


def maximum(x: Value, bound: Any) -> Value:
    return where(x < bound, bound, x)


def clamp(x: Value, least: Any, most: Any) -> Value:
    return minimum(maximum(x, least), most)


def total(x: Value) -> Value:
    return fold(x, Value.__add__)


def totals(vectors: Sequence[Value]) -> Value:
    """Each vector's total in a lane. There are as many vectors as lanes, and they share the shuffles."""
    lanes, span = len(vectors), 1
    while len(vectors) > 1:
        kept = [lane + (lanes if lane & span else 0) for lane in range(lanes)]
        swapped = [(lane ^ span) + (lanes if lane & span else 0) for lane in range(lanes)]
        pairs = zip(vectors[0::2], vectors[1::2], strict=True)
        vectors, span = [shuffle(a, b, kept) + shuffle(a, b, swapped) for a, b in pairs], 2 * span
    return vectors[0]


def nearest_integer(x: Value) -> Value:
    """As int32, for magnitudes below 2^22."""
    return (x + _ROUNDER).view("i32") - 0x4B400000


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result: Any = coefficients[-1]
    for each in reversed(coefficients[:-1]):
        result = fma(result, x, each)
    return result


def exp(x: Value) -> Value:
    """Results below 2^-125 are zero, since subnormal numbers are slow."""
    inside = clamp(x, -86.5, 89)
    steps = nearest_integer(inside * (1 / math.log(2)))
    rest = fma(steps.to("float"), _LN2_HIGH - math.log(2), fma(steps.to("float"), -_LN2_HIGH, inside))
    twice = _polynomial(rest, [2 / math.factorial(power) for power in range(8)])
    return where(x < -86.5, 0, twice * (steps + 126 << 23).view("float"))


def _log_of_ratio(s: Value) -> Value:
    """`log((1 + s) / (1 - s))`, for s up to 1/3."""
    return s * _polynomial(s * s, [2 / power for power in range(1, 16, 2)])


def log(x: Value) -> Value:
    """Of a normal, positive number, or of NaN."""
    bits = x.view("i32")
    significand = (bits & 0x7FFFFF | 0x3F800000).view("float")
    result = fma(((bits >> 23) - 127).to("float"), math.log(2), _log_of_ratio((significand - 1) / (significand + 1)))
    return where(x != x, x, result)


def softplus(x: Value) -> Value:
    small = exp(-magnitude(x))
    return maximum(x, 0) + _log_of_ratio(small / (small + 2))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def normal_cdf(x: Value) -> Value:
    """To within 1e-7, by Abramowitz and Stegun's formula 26.2.17."""
    t = 1 / fma(magnitude(x), 0.2316419, 1)
    series = t * _polynomial(t, [0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429])
    tail = series * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return where(x < 0, tail, 1 - tail)
