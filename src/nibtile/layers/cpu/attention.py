"""One new token's grouped attention: its rotation, its place in the cache, and an online softmax over the keys."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import exp, fma, maximum, minimum, total
from nibtile.runtime.cpu.language import Value, Variable, constant, fold, loop, when, zeros
from nibtile.runtime.cpu.launch import launch

_KEYS = 64  # scored at a time
_LOWEST = -3e38


class History(NamedTuple):
    """One layer's cache. The fields are tensors on the host, and arrays in a kernel."""

    keys: Any  # [B, key heads, capacity, D]
    values: Any
    visible: Any  # uint8 [B, capacity]
    position: Any  # int64 []: the new token's, which is below the capacity


def _rotate_and_append(batch: Value, qkv: Array, cos: Array, sin: Array, history: History, *, lanes: int) -> None:
    rows, half, key_heads = qkv[batch], qkv.shape[2] // 2, history.keys.shape[1]
    for head in loop(0, qkv.shape[1] - key_heads):
        for at in loop(0, half, lanes):
            first, second = rows[head].load(at, lanes), rows[head].load(half + at, lanes)
            rows[head].store(at, first * cos[batch].load(at, lanes) - second * sin[batch].load(at, lanes))
            rows[head].store(
                half + at, second * cos[batch].load(half + at, lanes) + first * sin[batch].load(half + at, lanes)
            )
    for head in loop(0, key_heads):
        for at in loop(0, qkv.shape[2], lanes):
            for cache, from_end in (history.keys, 2), (history.values, 1):
                new = rows[qkv.shape[1] - from_end * key_heads + head].load(at, lanes)
                cache[batch, head, history.position.load()].store(at, new)


def _attend(task: Value, q: Array, history: History, scale: Value, out: Array, *, width: int, lanes: int) -> None:
    batch, head = task // q.shape[1], task % q.shape[1]
    keys, values = (each[batch, head // (q.shape[1] // each.shape[1])] for each in history[:2])
    visible, length, starts = history.visible[batch], history.position.load() + 1, range(0, width, lanes)
    query = [q[batch, head].load(at, lanes) * scale for at in starts]
    scores, accs = on_stack(_KEYS), [Variable(zeros(lanes)) for _ in starts]
    row_max, row_sum = Variable(constant(_LOWEST, "float")), Variable(zeros())
    for first in loop(0, length, _KEYS):
        count = minimum(length - first, _KEYS)
        scores.store(0, constant(-math.inf, "float", _KEYS))
        for key in loop(0, count):
            with when(visible.load(first + key) != 0):
                score = zeros(lanes)
                for at, part in zip(starts, query, strict=True):
                    score = fma(keys[first + key].load(at, lanes), part, score)
                    values[first + key].prefetch(at)
                scores.store(key, total(score))
        new_max = maximum(row_max, fold(scores.load(0, _KEYS), maximum))
        rescale = exp(row_max - new_max)
        row_max.set(new_max)
        for key in loop(0, _KEYS, 16):
            scores.store(key, exp(scores.load(key, 16) - new_max))
        row_sum.set(fma(row_sum, rescale, total(scores.load(0, _KEYS))))
        for acc in accs:
            acc.set(acc * rescale)
        for key in loop(0, count):
            with when(visible.load(first + key) != 0):
                for at, acc in zip(starts, accs, strict=True):
                    acc.set(fma(values[first + key].load(at, lanes), scores.load(key), acc))
                    keys[first + key + _KEYS].prefetch(at)
    for at, acc in zip(starts, accs, strict=True):
        out[batch, head].store(at, acc / maximum(row_sum, 1e-30))


def attend(qkv: Tensor, cos: Tensor, sin: Tensor, history: History, scale: float, out: Tensor) -> None:
    """`qkv [B, heads + 2 * key heads, D]` is rotated in place, by halves. `out` is `[B, heads, D]`."""
    batch, heads, width = out.shape
    launch(_rotate_and_append, batch, qkv, cos, sin, history, lanes=math.gcd(width // 2, 16))
    launch(_attend, batch * heads, qkv[:, :heads], history, float(scale), out, width=width, lanes=math.gcd(width, 32))
