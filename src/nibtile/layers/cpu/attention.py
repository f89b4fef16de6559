"""One new token's grouped attention: its rotation, its place in the cache, and an online softmax over the keys."""

import math

from torch import Tensor

from nibtile.layers.params import History
from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import exp, fma, maximum, minimum, total
from nibtile.runtime.cpu.language import Value, Variable, constant, fold, loop, shuffle, vector, when, zeros
from nibtile.runtime.cpu.launch import launch

_KEYS = 64  # scored at a time
_LOWEST = -3e38


def _rotate(row: Array, cos: Value, sin: Value, order: str) -> None:
    half, values = cos.lanes, row.load(0, 2 * cos.lanes)
    first, second = (values[:half], values[half:]) if order == "halves" else (values[0::2], values[1::2])
    places = [each // 2 + each % 2 * half for each in range(2 * half)] if order == "pairs" else range(2 * half)
    turned = first * cos - second * sin, second * cos + first * sin
    row.store(0, shuffle(*turned, places) if half > 1 else vector(turned))


def _rotate_and_append(
    batch: Value,
    q: Array,
    k: Array,
    v: Array,
    turns: Array | None,
    history: History,
    *,
    half: int,
    order: str,
    lanes: int,
) -> None:
    if turns is not None:
        for rows in q, k:
            for head in loop(0, rows.shape[1]):
                _rotate(rows[batch, head], turns[0, batch].load(0, half), turns[1, batch].load(0, half), order)
    for new, cache in (k, history.keys), (v, history.values):
        for head in loop(0, new.shape[1]):
            for at in loop(0, new.shape[2], lanes):
                cache[batch, head, history.lengths.index(batch) - 1].store(at, new[batch, head].load(at, lanes))


def rotate_and_append(
    q: Tensor, k: Tensor, v: Tensor, turns: Tensor | None, history: History, order: str = "halves"
) -> None:
    """Turns the first features of q and k `[B, heads, D]` in place, by `turns [2, B, half]`: cosines and sines.

    The features that turn together are in two "halves" or in "pairs", or come in "pairs to halves".
    """
    constants = {"half": 0 if turns is None else turns.shape[2], "lanes": math.gcd(k.shape[2], v.shape[2], 16)}
    launch(_rotate_and_append, len(q), q, k, v, turns, history, order=order, **constants)


def _attend(task: Value, q: Array, history: History, scale: Value, out: Array, *, width: int, lanes: int) -> None:
    batch, head = task // q.shape[1], task % q.shape[1]
    keys, values = (each[batch, head // (q.shape[1] // each.shape[1])] for each in history[:2])
    slots, length, starts = history.slots[batch], history.lengths.index(batch), range(0, width, lanes)
    query = [q[batch, head].load(at, lanes) * scale for at in starts]
    scores, accs = on_stack(_KEYS), [Variable(zeros(lanes)) for _ in starts]
    row_max, row_sum = Variable(constant(_LOWEST, "float")), Variable(zeros())
    for first in loop(0, length, _KEYS):
        count = minimum(length - first, _KEYS)
        scores.store(0, constant(-math.inf, "float", _KEYS))
        for key in loop(0, count):
            with when(slots.load(first + key) >= 0):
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
            with when(slots.load(first + key) >= 0):
                for at, acc in zip(starts, accs, strict=True):
                    acc.set(fma(values[first + key].load(at, lanes), scores.load(key), acc))
                    keys[first + key + _KEYS].prefetch(at)
    for at, acc in zip(starts, accs, strict=True):
        out[batch, head].store(at, acc / maximum(row_sum, 1e-30))


def attend(q: Tensor, history: History, scale: float, out: Tensor) -> None:
    batch, heads, width = q.shape
    launch(_attend, batch * heads, q, history, float(scale), out, width=width, lanes=math.gcd(width, 32))
