"""What one of transformers' layers of experts computes, and where it keeps each matrix."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from nibtile.fp4.experts import ACTIVATIONS, MAX_EXPERTS, Activation, Limit, check_activation
from nibtile.fp4.tiers.torch.activation import activate

Rows = tuple[int | None, ...]  # a slice's arguments
ALL: Rows = (None,)
_TRIED = [-1e3, -9, -2.7, -1.5, -0.4, 0.3, 2, 2.7, 9, 1e3]  # the two forms of GELU differ most near 2.7


class Slot(NamedTuple):
    """Where the experts' gate, up or down matrices are."""

    part: str  # its name as a layer of its own
    key: str  # the parameter
    rows: Rows
    transposed: bool
    shape: tuple[int, int]  # of one matrix, as [N, K]

    def within(self, parameter: Tensor, count: int) -> Tensor:
        """The view `[experts, N, K]`."""
        stacked = parameter.view(count, -1, parameter.shape[-1])
        return (stacked.mT if self.transposed else stacked)[:, slice(*self.rows)]


class Experts(NamedTuple):
    number: int
    slots: tuple[Slot, ...]  # down comes last
    activation: Activation
    weigh_inputs: bool
    has_bias: bool  # each parameter has one, under its name with "_bias"


class StandIn(Module):
    """For a layer of experts in calibration. It has no weights, and is called as the packed layer would be."""

    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.num_experts, self.intermediate_size, self.hidden_size = count, width, hidden


def is_experts(module: Module) -> bool:
    name = type(module).__name__
    return name == "DbrxExperts" or ("Experts" in name and any(each.ndim == 3 for each in module.parameters(False)))


def halves(width: int, interleaved: bool) -> tuple[Rows, Rows]:
    """The gate's rows and the up projection's."""
    return ((0, None, 2), (1, None, 2)) if interleaved else ((width,), (width, None))


def describe(layer: Any) -> Experts | str:
    """Or why `fp4.moe` cannot compute it."""
    kind, names = type(layer).__name__, {name for name, _ in layer.named_parameters()}
    is_llama4, gated, is_interleaved = kind == "Llama4TextExperts", getattr(layer, "has_gate", True), False
    if kind == "DbrxExperts":
        count, hidden, width = layer.num_experts, layer.hidden_size, layer.ffn_hidden_size
        places = [("mlp.w1", ALL, False), ("mlp.v1", ALL, False), ("mlp.w2", ALL, True)]
        function = _gating(layer.mlp.activation_fn)
    elif getattr(layer, "has_post_expert_norm", False):
        return "its experts' results go through a norm"
    elif is_llama4 or hasattr(layer, "_apply_gate"):
        turned = getattr(layer, "is_transposed", is_llama4)  # `use_experts_implementation` sets both
        is_interleaved = gated and not getattr(layer, "is_concatenated", True)
        count, hidden, width = (layer.down_proj.mT if turned else layer.down_proj).shape
        ups = [("gate_up_proj", rows) for rows in halves(width, is_interleaved)] if gated else [("up_proj", ALL)]
        places = [(key, rows, turned) for key, rows in (*ups, ("down_proj", ALL))]
        function = _gating(layer.act_fn) if is_llama4 else layer._apply_gate if gated else layer.act_fn
    else:
        return "its experts are not of transformers' usual kind"

    keys = {key for key, *_ in places}
    if names not in (keys, keys | {f"{key}_bias" for key in keys}):
        return "its experts have parts other than their matrices"
    if any(layer.get_parameter(key).numel() != count * hidden * width * (1 + (rows != ALL)) for key, rows, _ in places):
        return "some of its experts have no weights"
    if count > MAX_EXPERTS:
        return f"it has more than {MAX_EXPERTS:,} experts"
    if (activation := _activation(layer, function, gated, is_interleaved)) is None:
        return "fp4.moe lacks its experts' activation"
    parts = ("gate_proj", "up_proj", "down_proj")[-len(places) :]
    shapes = [*[(width, hidden)] * (len(places) - 1), (hidden, width)]
    slots = tuple(Slot(part, *place, shape) for part, place, shape in zip(parts, places, shapes, strict=True))
    return Experts(count, slots, activation, is_llama4, names != keys)


def _gating(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda both: function(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1]


def _activation(layer: Module, function: Any, gated: bool, is_interleaved: bool) -> Activation | None:
    """Found by trying it, with values beyond any limit."""
    with torch.device("cpu"):
        values = torch.tensor(_TRIED, dtype=torch.float32)
        both = torch.cartesian_prod(values, values).T if gated else values[None]
        found = function((both.T if is_interleaved else both).reshape(1, -1))
    for each in _candidates(layer, gated):
        if torch.allclose(found, activate(both.reshape(1, -1), each), rtol=1e-4, atol=1e-4):
            return each
    return None


def _candidates(layer: Module, gated: bool) -> Iterator[Activation]:
    limits: list[Limit] = [None]
    for limit in (getattr(layer, name, None) for name in ("limit", "swiglu_limit")):
        if gated and isinstance(limit, (int, float)) and 0 < limit < math.inf:
            limits += limit, (_inverse_silu(limit), limit)  # some clamp SiLU's result
    for function in ACTIVATIONS:
        if gated or function != "clamped_swiglu":
            yield from (check_activation(function, gated, limit) for limit in limits)


def _inverse_silu(result: float) -> float:
    x = result
    for _ in range(200):
        x = result * (1 + math.exp(-x))
    return x
