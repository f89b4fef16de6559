"""What every tier's expert layer shares: its constants, its checks, and how many tokens it takes at a time."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from nibtile.runtime.checks import check_choice
from nibtile.runtime.integers import row_passes, tile_for

ACTIVATIONS = ("silu", "clamped_swiglu")
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702  # gpt-oss's
MAX_EXPERTS = 4096  # the routing kernel holds a count for each in registers
MAX_CHOICES = 4096
# Every pass reads all the weights, so passes are long.
_WORKSPACE_BYTES = 2**30


def check_activation(activation: str) -> str:
    """Return the activation's name in lower case."""
    lowered = activation.lower() if isinstance(activation, str) else activation
    check_choice("activation", lowered, ACTIVATIONS)
    return lowered


def check_expert_shapes(gate_up: Sequence[int], down: Sequence[int]) -> None:
    if len(gate_up) != 3 or gate_up[1] % 2:
        raise ValueError(f"gate_up has shape {list(gate_up)}, but must have [E, 2 * I, H]")
    experts, both, hidden = gate_up
    if list(down) != [experts, hidden, both // 2]:
        raise ValueError(f"down has shape {list(down)}, but must have {[experts, hidden, both // 2]} to match gate_up")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"gate_up has {experts} experts, but must have 1 to {MAX_EXPERTS}")


def token_passes(ids: Tensor, hidden: int, width: int, itemsize: int) -> Iterator[slice]:
    """Runs of tokens whose rows between the steps fit the workspace, as two terms too."""
    tokens, choices = ids.shape
    return row_passes(tokens, choices * max(3 * (hidden + width), 256) * itemsize, _WORKSPACE_BYTES)


def expert_rows(tokens: int, choices: int, experts: int, most: int) -> int:
    """A tile that holds nearly every expert's rows under even routing. Busier experts take several."""
    mean = tokens * choices / experts
    return tile_for(min(tokens, int(mean + 2 * mean**0.5) + 2), 8, most)
