"""Back through an expert's activation and its router's weight. A program takes one (token, expert) pair."""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4 import experts
from nibtile.fp4.common.activation import activate
from nibtile.fp4.common.routing import Routes, load_experts
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK_N = tl.constexpr(1024)
_LIMIT, _SLOPE = tl.constexpr(experts.SWIGLU_LIMIT), tl.constexpr(experts.SWIGLU_SLOPE)


@triton.jit
def _slopes(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if ACTIVATION == "silu":
        opening = tl.sigmoid(gate)
        return opening * (1 + gate * (1 - opening)) * up, gate * opening
    else:
        clamped, factor = tl.minimum(gate, _LIMIT), tl.minimum(tl.maximum(up, -_LIMIT), _LIMIT) + 1
        opening = tl.sigmoid(_SLOPE * clamped)
        by_gate = opening * (1 + _SLOPE * clamped * (1 - opening)) * factor
        return tl.where(gate > _LIMIT, 0.0, by_gate), tl.where(tl.abs(up) > _LIMIT, 0.0, clamped * opening)


@triton.jit
def _swiglu_backward_kernel(
    gate_up: tl.tensor,
    d_activated: tl.tensor,
    rows: tl.tensor,
    ids: tl.tuple,
    weights: tl.tuple,
    d_weights: tl.tensor,
    choices: tl.tensor,
    expert_count: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    pair = tl.program_id(0).to(tl.int64)
    token, choice = pair // choices, pair % choices
    if load_experts(ids, token, choice, pair >= 0, expert_count) < 0:
        return
    row = tl.load(rows + pair).to(tl.int64)
    weight = tl.load(at(weights, (token, choice))).to(tl.float32)
    acc = tl.zeros((_BLOCK_N,), tl.float32)
    for start in range(0, width, _BLOCK_N):
        features = start + tl.arange(0, _BLOCK_N)
        gates, inside = gate_up + 2 * row * width + features, features < width
        gate, up = tl.load(gates, inside, 0.0).to(tl.float32), tl.load(gates + width, inside, 0.0).to(tl.float32)
        given = tl.load(d_activated + row * width + features, inside, 0.0).to(tl.float32)
        acc += given * activate(gate, up, ACTIVATION)
        by_gate, by_up = _slopes(gate, up, ACTIVATION)
        tl.store(gates, given * weight * by_gate, inside)
        tl.store(gates + width, given * weight * by_up, inside)
    tl.store(d_weights + pair, tl.sum(acc))


def swiglu_backward(
    gate_up: Tensor,
    d_activated: Tensor,
    routes: Routes,
    ids: Tensor,
    weights: Tensor,
    expert_count: int,
    activation: str,
    d_weights: Tensor,
) -> None:
    """`d_activated` is without the router's weights. `gate_up` becomes its own gradient."""
    launch(
        _swiglu_backward_kernel,
        (ids.numel(),),
        *(gate_up, d_activated, routes.rows, strided(ids), strided(weights), d_weights),
        *(ids.shape[1], expert_count, d_activated.shape[1], activation),
    )
