"""Reading a token's gate and beta, in whichever form the caller gave them."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nibtile.gdn.call import LEAST_GATE, NORM_EPSILON, Rule

EPSILON = tl.constexpr(NORM_EPSILON)
_LEAST_GATE = tl.constexpr(LEAST_GATE)


def gate_arguments(rule: Rule) -> tuple[tuple[Tensor | None, ...], tuple[Any, ...]]:
    """g, beta, A_log and dt_bias, and then the strides of the first two, on which no kernel specialises."""
    A_log, dt_bias = (None if each is None else each.contiguous() for each in (rule.A_log, rule.dt_bias))
    strides = tuple(each for gate in (rule.g, rule.beta) for each in ((0, 0, 0) if gate is None else gate.stride()))
    return (rule.g, rule.beta, A_log, dt_bias), strides


GATE_STRIDES = ["g_batch", "g_token", "g_head", "beta_batch", "beta_token", "beta_head"]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """A weak gate acts over many tokens, so its digits count, and 1 + small would lose them."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4))))
    return tl.maximum(x, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit
def load_gate(
    g: "tl.tensor | None",
    A_log: "tl.tensor | None",
    dt_bias: "tl.tensor | None",
    offsets: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """In natural log, and 0 where not `live`."""
    if g is None:
        gate = tl.where(live, 0.0, 0.0)
    else:
        gate = tl.load(g + offsets, mask=live, other=0.0).to(tl.float32)
        if A_log is not None:
            if dt_bias is not None:
                gate += tl.load(dt_bias + head).to(tl.float32)
            gate = tl.where(live, -tl.exp(tl.load(A_log + head).to(tl.float32)) * _softplus(gate), 0.0)
    return tl.where(gate < _LEAST_GATE, _LEAST_GATE, gate)


@triton.jit
def load_beta(beta: "tl.tensor | None", offsets: tl.tensor, live: tl.tensor, RANGE: tl.constexpr) -> tl.tensor:
    if beta is None:
        strength = tl.where(live, 1.0, 0.0)
    else:
        strength = tl.load(beta + offsets, mask=live, other=0.0).to(tl.float32)
        if RANGE:
            strength = tl.where(live, RANGE * tl.sigmoid(strength), 0.0)
    return strength
