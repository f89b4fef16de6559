"""From a router's logits to each token's experts and their weights."""

import math

from torch import Tensor

from nibtile.fp4.experts import MAX_EXPERTS
from nibtile.layers.params import Routing
from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import exp, maximum, minimum, sigmoid
from nibtile.runtime.cpu.language import Value, Variable, constant, loop, when, where, zeros
from nibtile.runtime.cpu.launch import launch


def _take_largest(values: Array, count: Value | int) -> Value:
    """Its place, which is valid whatever the values. The first wins a tie."""
    place, largest = Variable(constant(0, "i64")), Variable(constant(-math.inf, "float"))
    for at in loop(0, count):
        with when(values.load(at) > largest):
            place.set(at)
            largest.set(values.load(at))
    values.store(place, constant(-math.inf, "float"))
    return place


def _keep_best_groups(ranks: Array, experts: Value, routing: Routing) -> None:
    size, sums = experts // routing.groups, on_stack(routing.groups)
    for group in loop(0, routing.groups):
        best, second = (Variable(constant(-math.inf, "float")) for _ in range(2))
        for at in loop(group * size, (group + 1) * size):
            second.set(maximum(second, minimum(best, ranks.load(at))))
            best.set(maximum(best, ranks.load(at)))
        sums.store(group, best + second if routing.group_best == 2 else best)
    for _ in loop(0, routing.kept_groups):
        _take_largest(sums, routing.groups)
    for at in loop(0, experts):
        ranks.store(at, where(sums.load(at // size) == -math.inf, ranks.load(at), -math.inf))


def _route(
    token: Value, logits: Array, bias: Array | None, scale: Value, ids: Array, weights: Array, *, routing: Routing
) -> None:
    row, experts, scores, ranks = logits[token], logits.shape[1], on_stack(MAX_EXPERTS), on_stack(MAX_EXPERTS)
    largest, all_scores, chosen_scores = Variable(row.load()), Variable(zeros()), Variable(zeros())
    for at in loop(0, experts):
        largest.set(maximum(largest, row.load(at)))
    for at in loop(0, experts):
        scores.store(at, score := sigmoid(row.load(at)) if routing.sigmoid else exp(row.load(at) - largest))
        ranks.store(at, score if bias is None else score + bias.load(at))
        all_scores.set(all_scores + score)
    if routing.kept_groups < routing.groups:
        _keep_best_groups(ranks, experts, routing)
    for choice in loop(0, ids.shape[1]):
        ids[token].store(choice, expert := _take_largest(ranks, experts))
        chosen_scores.set(chosen_scores + scores.load(expert))
    factor = scale / (chosen_scores + 1e-20 if routing.normalises else 1 if routing.sigmoid else all_scores)
    for choice in loop(0, ids.shape[1]):
        weights[token].store(choice, scores.load(ids[token].load(choice)) * factor)


def route(logits: Tensor, bias: Tensor | None, scale: float, routing: Routing, ids: Tensor, weights: Tensor) -> None:
    """`bias` counts in the choice, and not in the weights."""
    launch(_route, len(logits), logits, bias, float(scale), ids, weights, routing=routing)
