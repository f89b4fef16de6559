"""What every tier's expert layer shares: its constants, its checks, and how many tokens it takes at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nibtile.runtime.checks import check_choice
from nibtile.runtime.integers import row_passes, tile_for
from nibtile.runtime.plans import CONTAINERS

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu")
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702  # gpt-oss's
GELU_SLOPE, GELU_CUBE = math.sqrt(8 / math.pi), 0.044715  # the tanh form is `x * sigmoid(slope * (x + cube * x^3))`
MAX_EXPERTS = 4096  # the routing kernel holds a count for each in registers
MAX_CHOICES = 4096
MOST_GEMV_CHOICES = 16  # a GEMV gives each its own warps
# Every pass reads all the weights, so passes are long.
_WORKSPACE_BYTES = 2**30


class Activation(NamedTuple):
    """`function(min(gate, gate_limit)) * clamp(up, -up_limit, up_limit)`, or its first factor if it is not gated."""

    function: str = "silu"
    gated: bool = True
    gate_limit: float | None = None
    up_limit: float | None = None

    @property
    def parts(self) -> int:
        """How many inputs each result takes."""
        return 2 if self.gated else 1

    def options(self) -> dict[str, Any]:
        """`fp4.moe`'s."""
        limit = self.gate_limit if self.gate_limit == self.up_limit else (self.gate_limit, self.up_limit)
        return {"activation": self.function, "gated": self.gated, "limit": limit}


SILU = Activation()
CONTAINERS[Activation] = tuple
Limit = float | tuple[float, float] | None


def check_activation(activation: str, gated: bool = True, limit: Limit = None) -> Activation:
    """From `fp4.moe`'s options."""
    function = activation.lower() if isinstance(activation, str) else activation
    check_choice("activation", function, ACTIVATIONS)
    if not gated and (function == "clamped_swiglu" or limit is not None):
        raise ValueError(f"gated is False, but {'a limit' if limit else function} needs a gate")
    if limit is None and function != "clamped_swiglu":
        return Activation(function, bool(gated))
    limits = limit if isinstance(limit, (tuple, list)) else (SWIGLU_LIMIT if limit is None else limit,) * 2
    if len(limits) != 2 or not all(isinstance(each, (int, float)) and 0 < each < math.inf for each in limits):
        raise ValueError(f"limit is {limit!r}, but must be a positive, finite number or two of them")
    return Activation(function, True, float(limits[0]), float(limits[1]))


def check_expert_shapes(gate_up: Sequence[int], down: Sequence[int], parts: int) -> None:
    if len(gate_up) != 3 or gate_up[1] % parts:
        raise ValueError(f"gate_up has shape {list(gate_up)}, but must have [E, {'2 * ' * (parts - 1)}I, H]")
    experts, rows, hidden = gate_up
    if list(down) != (needed := [experts, hidden, rows // parts]):
        raise ValueError(f"down has shape {list(down)}, but must have {needed} to match gate_up")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"gate_up has {experts} experts, but must have 1 to {MAX_EXPERTS}")


def weighed_inputs(x: Tensor, ids: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each choice as a token of its own, `[..., top_k, H]`, which is multiplied by its weight and has one expert."""
    factors = weights.where((ids >= 0) & (ids < experts), 0)[..., None]
    return (x[..., None, :] * factors).to(x.dtype), ids[..., None], factors.new_ones(factors.shape)


def token_passes(ids: Tensor, hidden: int, width: int, itemsize: int) -> Iterator[slice]:
    """Runs of tokens whose rows between the steps fit the workspace, as two terms too."""
    tokens, choices = ids.shape
    return row_passes(tokens, choices * max(3 * (hidden + width), 256) * itemsize, _WORKSPACE_BYTES)


def has_few_pairs(tokens: int, choices: int, experts: int) -> bool:
    """Whether GEMVs may take the layer."""
    return choices <= MOST_GEMV_CHOICES and (tokens <= 16 or tokens * choices <= 2 * experts)


def likely_rows(tokens: int, choices: int, experts: int) -> int:
    """As many as nearly every expert stays within, under even routing."""
    mean = tokens * choices / experts
    return min(tokens, int(mean + 2 * mean**0.5) + 2)


def expert_rows(tokens: int, choices: int, experts: int, most: int) -> int:
    """A tile that holds those. Busier experts take several."""
    return tile_for(likely_rows(tokens, choices, experts), 8, most)


def used_experts(tokens: int, choices: int, experts: int) -> float:
    """On average, under even routing."""
    return experts * (1 - max(1 - choices / experts, 0) ** tokens)
