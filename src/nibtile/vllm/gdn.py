"""The gated delta rule over vLLM's pools of states, which are `[slots, heads, V, K]`. Results are written in place."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from nibtile.gdn.params import (
    Batch,
    ConvParams,
    NormParams,
    Rule,
    RuleParams,
    chunked_op,
    conv_op,
    norm_op,
    recurrent_op,
)
from nibtile.runtime.plans import planned

MOST_STATES = 128  # requests times heads of a step. At 512, vLLM's two kernels were 2 us faster inside its graph.
_FEWEST_TOKENS = 4096  # Below, the gain is less than the launches around the kernels take.
_HEADS, _SPLIT_TOKENS = 32, 8192


def suits_prompts(prompts: int, tokens: int, heads: int) -> bool:
    """Whether it measured faster than FlashInfer, which gives a prompt's head one SM until vLLM has it split them."""
    leaves_sms_idle = heads == _HEADS or (heads < _HEADS and tokens < _SPLIT_TOKENS)
    return prompts == 1 and tokens >= _FEWEST_TOKENS and leaves_sms_idle


@planned
def step(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    taps: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    windows: Tensor,
    pool: Tensor,
    slots: Tensor,
    out: Tensor,
    lower_bound: float | None = None,
) -> None:
    """One token of each request. `x` has q, k and v side by side, and `slots` count from the pools' second.

    KDA's `a` has a gate for each channel. The rule prefetches its states while the convolution runs.
    """
    mixed = x.new_empty(len(x), 1, x.shape[1])
    conv_op(ConvParams(x[:, None], taps.flatten(1), None, True, Batch(None, None, slots, None, mixed, windows[1:])))
    heads, value_width, key_width = pool.shape[1:]
    keys = (x.shape[1] - heads * value_width) // 2
    q, k, v = mixed.split_with_sizes([keys, keys, heads * value_width], -1)
    q, k, v = q.unflatten(2, (-1, key_width)), k.unflatten(2, (-1, key_width)), v.unflatten(2, (heads, -1))
    rule = Rule(
        q, k, v, a[:, None], b[:, None], A_log, dt_bias.view(a.shape[1:]), key_width**-0.5, True, 1, lower_bound
    )
    recurrent_op(RuleParams(rule, True, Batch(None, None, slots, None, out[:, None], pool[1:])))


@planned
def _chunked(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, out: Tensor) -> Tensor:
    final, rule = state.new_empty(state.shape), Rule(q, k, v, g, beta, None, None, k.shape[3] ** -0.5, False, 0)
    chunked_op(RuleParams(rule, True, Batch(None, state, None, None, out, final)))
    return final


def advance(state: Tensor, rows: Sequence[Tensor], start: int, end: int) -> Tensor:
    """The state after these tokens of a prompt. `rows` are q, k, v, g, beta and the result, each `[1, tokens, ...]`."""
    return state if start == end else _chunked(state, *(each[:, start:end] for each in rows))


def dry_runs(key_heads: int, heads: int, width: int, device: torch.device) -> tuple[Hashable, Callable[[int], object]]:
    """Of prompts. vLLM's own start-up runs `step`."""

    def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(1, *shape, dtype=dtype, device=device)

    def call(tokens: int) -> None:
        if suits_prompts(1, _FEWEST_TOKENS, heads):
            keys, values, gates = new(tokens, key_heads, width), new(tokens, heads, width), new(tokens, heads).float()
            _chunked(new(heads, width, width, dtype=torch.float32), keys, keys, values, gates, gates, values)

    return (key_heads, heads, width), call


@planned
def normalise(x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    """With KDA's sigmoid."""
    norm_op(NormParams(x, gate, weight, eps, False, out))
