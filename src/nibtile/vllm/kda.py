"""KDA in a step of vLLM that has prompts. States are `[requests, heads, V, K]`, and results are written in place."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.gdn.params import Batch, Rule, RuleParams, chunked_op, recurrent_op
from nibtile.runtime.plans import planned

MOST_STATES = 128  # requests times heads of a step that only decodes. More have not been timed inside vLLM's graph.


class Gate(NamedTuple):
    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None


class Step(NamedTuple):
    """Its requests that decode come first, with one token each."""

    decodes: int
    boundaries: Tensor  # of the prompts, from the first one's start
    lengths: Sequence[int] = ()  # of all requests, if the prefix cache keeps a state within one
    offsets: Sequence[int] = ()  # where it does, or 0


@planned
def _advance(
    x: Tensor,
    g: Tensor,
    beta: Tensor,
    out: Tensor,
    boundaries: Tensor | None,
    first: Tensor,
    last: Tensor,
    *gate: Tensor,
    bound: float | None,
    decodes: bool,
) -> None:
    heads, width = out.shape[1:]
    x, g, beta, out = (each.unsqueeze(int(decodes)) for each in (x, g, beta, out))
    q, k, v = x.unflatten(2, (3, heads, width)).unbind(2)
    rule = Rule(q, k, v, g, beta, gate[0], gate[1].view(heads, width), width**-0.5, True, 1, bound)
    (recurrent_op if decodes else chunked_op)(RuleParams(rule, True, Batch(boundaries, first, None, None, out, last)))


def run(step: Step, rows: Sequence[Tensor], gate: Gate, states: Tensor) -> tuple[Tensor, Tensor | None]:
    """The requests' last states, and those at the `offsets`.

    `rows` are the convolved q, k and v side by side, the raw g and beta, and the result, each `[tokens, ...]`.
    """
    final, kept = torch.empty_like(states), torch.empty_like(states) if step.offsets else None

    def advance(
        tokens: slice, first: Tensor, last: Tensor, boundaries: Tensor | None = None, decodes: bool = False
    ) -> None:
        x, g, beta, out = (each[tokens] for each in rows)
        _advance(x, g, beta, out, boundaries, first, last, *gate[:2], bound=gate.lower_bound, decodes=decodes)

    if decodes := step.decodes:
        advance(slice(decodes), states[:decodes], final[:decodes], decodes=True)
    if kept is None:
        advance(
            slice(decodes, None),
            states[decodes:],
            final[decodes:],
            step.boundaries if len(states) > decodes + 1 else None,
        )
        return final, None
    edges = list(itertools.accumulate(step.lengths, initial=0))
    for request in range(decodes, len(states)):
        own, middle = slice(request, request + 1), edges[request] + step.offsets[request]
        if middle > edges[request]:
            advance(slice(edges[request], middle), states[own], kept[own])
        advance(slice(middle, edges[request + 1]), kept[own] if middle > edges[request] else states[own], final[own])
    return final, kept


def dry_runs(
    heads: int, width: int, bound: float | None, device: torch.device
) -> tuple[Hashable, Callable[[int], object]]:
    """vLLM's own start-up runs the steps that only decode."""

    def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def call(tokens: int) -> None:
        mixed, g = (new(tokens + 1, *shape, dtype=torch.bfloat16) for shape in ((3 * heads * width,), (heads, width)))
        for prompts in 1, 2, 128 // heads + 2:  # which take each of the scan's tiles
            step, gate = Step(1, new(prompts + 1, dtype=torch.int32)), Gate(new(heads), new(heads * width), bound)
            run(step, (mixed, g, new(tokens + 1, heads), g), gate, new(1 + prompts, heads, width, width))

    return ("kda", heads, width, bound), call
