"""The gated delta rule over vLLM's pools of states, which are `[slots, heads, V, K]`. Results are written in place."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from nibtile.gdn.params import Batch, Rule, RuleParams, chunked_op, recurrent_op
from nibtile.runtime.plans import planned


def suits_prompts(prompts: int, tokens: int, heads: int, num_sms: int) -> bool:
    """FlashInfer gives a prompt's head to one SM, and is the faster where that fills the GPU."""
    return True


@planned
def step(
    mixed: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, pool: Tensor, slots: Tensor, out: Tensor
) -> None:
    """One token of each request. `mixed` has q, k and v side by side, and `slots` count from the pool's second."""
    heads, value_width, key_width = pool.shape[1:]
    keys = (mixed.shape[1] - heads * value_width) // 2
    q, k, v = mixed[:, None].split_with_sizes([keys, keys, heads * value_width], -1)
    q, k, v = q.unflatten(2, (-1, key_width)), k.unflatten(2, (-1, key_width)), v.unflatten(2, (heads, -1))
    rule = Rule(q, k, v, a[:, None], b[:, None], A_log, dt_bias, key_width**-0.5, True, 1)
    recurrent_op(RuleParams(rule, True, Batch(None, None, slots, None, out[:, None], pool[1:])))


@planned
def _chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, out: Tensor, states: Tensor, edges: Tensor | None
) -> Tensor:
    final = states.new_empty(states.shape, dtype=torch.float32)
    rule = Rule(q, k, v, g, beta, None, None, k.shape[3] ** -0.5, False, 0)
    chunked_op(RuleParams(rule, True, Batch(edges, states, None, None, out, final)))
    return final


def prompts(rows: Sequence[Tensor], states: Tensor, edges: Tensor) -> Tensor:
    """`rows` are q, k, v, g, beta and the result, each `[1, tokens, ...]`. Returns the last states."""
    return _chunked(*rows, states, edges if len(states) > 1 else None)  # type: ignore[call-arg]


def prompts_with_checkpoints(
    rows: Sequence[Tensor], states: Tensor, lengths: Sequence[int], offsets: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Also returns the state after each offset that is not 0, which the prefix cache keeps."""

    def advanced(state: Tensor, start: int, end: int) -> Tensor:
        return state if start == end else _chunked(*(each[:, start:end] for each in rows), state, None)  # type: ignore[call-arg]

    last, kept = [], []
    for state, end, length, offset in zip(states.split(1), accumulate(lengths), lengths, offsets, strict=True):
        state = advanced(state, end - length, end - length + offset)
        kept += [state] if offset else []
        last.append(advanced(state, end - length + offset, end))
    return torch.cat(last), torch.cat(kept)


def dry_runs(key_heads: int, heads: int, width: int, device: torch.device) -> tuple[Hashable, Callable[[int], object]]:
    """Of prompts. vLLM's own start-up runs `step`."""

    def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def call(tokens: int) -> None:
        if tokens > 2 and tokens % 64:  # no more chunks than another count has
            return
        keys, values = new(1, tokens, key_heads, width), new(1, tokens, heads, width)
        gates = new(1, tokens, heads, dtype=torch.float32)
        for count in 1, 2, 3, 4, 8:
            states = new(count, heads, width, width, dtype=torch.float32)
            prompts((keys, keys, values, gates, gates, values), states, new(count + 1, dtype=torch.int32))

    return (key_heads, heads, width), call
