"""Back through an expert's activation and its router's weight. A program takes one (token, expert) pair."""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.activation import GELU_CUBE, GELU_SLOPE, SWIGLU_SLOPE, clamped, function_of
from nibtile.fp4.common.routing import Routes
from nibtile.fp4.experts import Activation
from nibtile.runtime.kernels.arguments import at, kernel_config, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK_N = tl.constexpr(1024)


@triton.jit
def _derivative(x: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    if CFG.function == "gelu":
        return 0.5 * (1.0 + tl.erf(x * 0.5**0.5)) + x * tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)
    elif CFG.function == "relu":
        return tl.where(x > 0, 1.0, 0.0)
    elif CFG.function == "relu2":
        return tl.where(x < 0, 0.0, 2 * x)
    else:
        inner = x if CFG.function == "silu" else SWIGLU_SLOPE * x  # the sigmoid's argument
        steep = inner  # x times the derivative of that
        if CFG.function == "gelu_tanh":
            cube = GELU_CUBE * x * x * x
            inner, steep = GELU_SLOPE * (x + cube), GELU_SLOPE * (x + 3 * cube)
        opening = tl.sigmoid(inner)
        return opening * (1 + steep * (1 - opening))


@triton.jit
def _activation_backward_kernel(
    gate_up: tl.tensor,
    d_activated: tl.tensor,
    rows: tl.tensor,
    weights: tl.tuple,
    d_weights: tl.tensor,
    choices: tl.tensor,
    width: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    pair = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + pair).to(tl.int64)
    if row < 0:
        return
    weight = tl.load(at(weights, (pair // choices, pair % choices))).to(tl.float32)
    acc = tl.zeros((_BLOCK_N,), tl.float32)
    for start in range(0, width, _BLOCK_N):
        features = start + tl.arange(0, _BLOCK_N)
        gates, inside = gate_up + (2 if CFG.gated else 1) * row * width + features, features < width
        gate = tl.load(gates, inside, 0.0).to(tl.float32)
        up = tl.load(gates + width, inside, 0.0).to(tl.float32) if CFG.gated else 1.0
        given = tl.load(d_activated + row * width + features, inside, 0.0).to(tl.float32)
        argument, factor = clamped(gate, up, CFG)
        by_gate, by_up = _derivative(argument, CFG) * factor, function_of(argument, CFG)
        acc += given * by_up * factor
        if CFG.gate_limit is not None:
            by_gate = tl.where(gate > CFG.gate_limit, 0.0, by_gate)
            by_up = tl.where(tl.abs(up) > CFG.up_limit, 0.0, by_up)
        tl.store(gates, given * weight * by_gate, inside)
        if CFG.gated:
            tl.store(gates + width, given * weight * by_up, inside)
    tl.store(d_weights + pair, tl.sum(acc))


def activation_backward(
    gate_up: Tensor, d_activated: Tensor, routes: Routes, weights: Tensor, activation: Activation, d_weights: Tensor
) -> None:
    """`d_activated` is without the router's weights. `gate_up` becomes its own gradient."""
    launch(
        _activation_backward_kernel,
        (weights.numel(),),
        *(gate_up, d_activated, routes.rows, strided(weights), d_weights),
        *(weights.shape[1], d_activated.shape[1], kernel_config(**activation._asdict())),
    )
