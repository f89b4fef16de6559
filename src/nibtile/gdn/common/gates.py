"""A token's gate and beta, from whichever form the caller gave them in.

Loading is apart from the arithmetic, so that a kernel can ask for all its inputs before it waits for any.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nibtile.gdn.params import GATE_GRID, LEAST_BETA, LEAST_GATE, NORM_EPSILON, Rule

EPSILON = tl.constexpr(NORM_EPSILON)
LOG2_E = tl.constexpr(1.4426950408889634)
_LEAST_GATE, _LEAST_BETA, _GRID = tl.constexpr(LEAST_GATE), tl.constexpr(LEAST_BETA), tl.constexpr(GATE_GRID)
GATE_STRIDES = ["g_batch", "g_token", "g_head", "beta_batch", "beta_token", "beta_head"]  # not to be specialised on


class Gates(NamedTuple):
    g: Any
    beta: Any
    A_log: Any
    dt_bias: Any


def gate_arguments(rule: Rule) -> tuple[Any, ...]:
    """`Gates`, and then `GATE_STRIDES`. Those stay apart, since Triton specialises on all that a tuple holds."""
    if rule.has_channel_gates:  # those go as `ChannelGates`
        rule = rule._replace(g=None, A_log=None, dt_bias=None)
    A_log, dt_bias = (None if each is None else each.contiguous() for each in (rule.A_log, rule.dt_bias))
    strides = (each for gate in (rule.g, rule.beta) for each in ((0, 0, 0) if gate is None else gate.stride()))
    return Gates(rule.g, rule.beta, A_log, dt_bias), *strides


@triton.jit
def load_or(source: "tl.tensor | None", offsets: tl.tensor, live: tl.tensor, DEFAULT: tl.constexpr) -> tl.tensor:
    if source is None:
        given = tl.where(live, DEFAULT, 0.0)
    else:
        given = tl.load(source + offsets, mask=live, other=0.0)
    return given


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """A weak gate acts over many tokens, so its digits count, and 1 + small would lose them.

    The polynomial is a least-squares fit of log(1 + small) / small, with a relative error of 4e-8.
    """
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    ratio = 0.191149449 + small * (
        -0.136717274 + small * (0.0782420064 + small * (small * 0.00521900364 - 0.0294781083))
    )
    ratio = 1 + small * (-0.499995963 + small * (0.333201132 + small * (-0.248473046 + small * ratio)))
    return tl.maximum(x, 0.0) + small * ratio


@triton.jit
def log_gate(given: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, live: tl.tensor, RAW: tl.constexpr) -> tl.tensor:
    """From what `load_or` gave. It is 0 where not `live`."""
    gate = given.to(tl.float32)
    if RAW:
        gate = tl.where(live, -tl.exp(A_log.to(tl.float32)) * softplus(gate + dt_bias.to(tl.float32)), 0.0)
    return tl.where(gate < _LEAST_GATE, _LEAST_GATE, gate)


@triton.jit
def write_strength(given: tl.tensor, live: tl.tensor, RANGE: tl.constexpr) -> tl.tensor:
    strength = given.to(tl.float32)
    if RANGE:
        strength = tl.where(live, RANGE * tl.sigmoid(strength), 0.0)
    return strength


@triton.jit
def never_zero(strength: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(strength) < _LEAST_BETA, _LEAST_BETA, strength)


@triton.jit
def running_sums(gate: tl.tensor, SPLIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """G in two parts, of which the first is exact if they are SPLIT, and G_last - G."""
    if SPLIT:
        rounded = tl.floor(gate * _GRID + 0.5) / _GRID
        coarse, fine = tl.cumsum(rounded, 0), tl.cumsum(gate - rounded, 0)
        to_end = (tl.sum(rounded, 0) - coarse) + (tl.sum(gate - rounded, 0) - fine)
    else:
        coarse, fine = tl.cumsum(gate, 0), tl.zeros_like(gate)
        to_end = tl.sum(gate, 0) - coarse
    return coarse, fine, to_end


@triton.jit
def load_gates(
    gates: tl.tuple, strides: tl.tuple, batch: tl.tensor, token: tl.tensor, head: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """g and beta come as two equal columns. Triton would repeat the load of a vector in every layout that uses it."""
    of_g = batch * strides[0] + token * strides[1] + head * strides[2]
    of_beta = batch * strides[3] + token * strides[4] + head * strides[5]
    twice = tl.broadcast_to(live[:, None], (live.shape[0], 2))
    gate = load_or(gates.g, tl.broadcast_to(of_g[:, None], twice.shape), twice, 0.0)
    strength = load_or(gates.beta, tl.broadcast_to(of_beta[:, None], twice.shape), twice, 1.0)
    return gate, strength, load_or(gates.A_log, head, head >= 0, 0.0), load_or(gates.dt_bias, head, head >= 0, 0.0)
