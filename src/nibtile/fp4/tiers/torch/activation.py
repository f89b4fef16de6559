"""The experts' activations, and their derivatives."""

import math

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from nibtile.fp4.experts import GELU_CUBE, GELU_SLOPE, SWIGLU_SLOPE, Activation


def _function(x: Tensor, name: str) -> Tensor:
    if name.startswith("gelu"):
        return gelu(x, approximate="none" if name == "gelu" else "tanh")
    if name.startswith("relu"):
        return x.relu() if name == "relu" else x.relu().square()
    return silu(x) if name == "silu" else x * torch.sigmoid(SWIGLU_SLOPE * x)


def _derivative(x: Tensor, name: str) -> Tensor:
    if name == "gelu":
        return (-x / math.sqrt(2)).erfc() / 2 + x * (-x * x / 2).exp() / math.sqrt(2 * math.pi)
    if name.startswith("relu"):
        return (x > 0).float() if name == "relu" else 2 * x.relu()
    inner = steep = x if name == "silu" else SWIGLU_SLOPE * x  # the sigmoid's argument, and x times its derivative
    if name == "gelu_tanh":
        inner, steep = (GELU_SLOPE * (x + each * GELU_CUBE * x**3) for each in (1, 3))
    return inner.sigmoid() * (1 + steep * (-inner).sigmoid())


def _clamped(both: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    gate, up = both.unflatten(1, (2, both.shape[1] // 2)).unbind(1)
    if activation.up_limit is not None:
        gate, up = gate.clamp(max=activation.gate_limit), up.clamp(-activation.up_limit, activation.up_limit)
    return gate, up + 1 if activation.function == "clamped_swiglu" else up


def activate(both: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return _function(both, activation.function)
    gate, up = _clamped(both, activation)
    return _function(gate, activation.function) * up


def slopes(both: Tensor, activation: Activation) -> Tensor:
    """`[rows, parts, I]`: the derivatives by the gate and by the other half."""
    if not activation.gated:
        return _derivative(both, activation.function)[:, None]
    gate, up = _clamped(both, activation)
    by_gate, by_up = _derivative(gate, activation.function) * up, _function(gate, activation.function)
    if activation.gate_limit is not None and activation.up_limit is not None:
        gate, up = both.chunk(2, 1)
        by_gate, by_up = by_gate * (gate <= activation.gate_limit), by_up * (up.abs() <= activation.up_limit)
    return torch.stack([by_gate, by_up], 1)
