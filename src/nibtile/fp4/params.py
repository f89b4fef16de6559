"""The ops' arguments, as every tier takes them."""

from typing import Any, NamedTuple

from torch import Tensor

# Codes, scales, format, layout and tensor scale. That scale has one value or one a row. A layout is "plain", "blocked"
# (cuBLAS's scales), "aiter" (its codes and its scales) or "fragments" (`pack`'s on Hopper).
FP4Operand = tuple[Tensor, Tensor, str, str, Tensor | None]


def _stored(name: str) -> str:
    kinds = {"codes": "Tensor", "scales": "Tensor", "format": "str", "layout": "str", "global_scale": "Tensor?"}
    return ", ".join(f"{kind} {name}_{field}" for field, kind in kinds.items())


LINEAR_SCHEMA = f"Tensor x, str? activations, Tensor? input_scale, {_stored('weight')}, Tensor? bias, Tensor(a!) out"
LINEAR_BACKWARD_SCHEMA = f"Tensor d_out, {_stored('weight')}, Tensor(a!) d_x"
MATMUL_SCHEMA = f"{_stored('a')}, {_stored('b')}, Tensor(a!) out"
_LAYER = (
    "Tensor x, Tensor ids, Tensor weights, str activation, SymInt width, "
    f"{_stored('up')}, Tensor? up_bias, {_stored('down')}"
)
MOE_SCHEMA = f"{_LAYER}, Tensor? down_bias, Tensor(a!) out"
# It leaves out the bias of `down`. The last two are float32, and `d_weights` comes filled with zeros.
MOE_BACKWARD_SCHEMA = f"{_LAYER}, Tensor d_out, Tensor(a!) d_x, Tensor(b!) d_weights, Tensor(c!)? d_up_bias"


class Layer(NamedTuple):
    """Of experts. Both weights lead with the experts' axis, and so does the bias."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    activation: str
    width: int  # an expert's intermediate size
    up: FP4Operand
    up_bias: Tensor | None
    down: FP4Operand

    @property
    def experts(self) -> int:
        return self.up[0].shape[0]


def linear_call(arguments: tuple) -> tuple[Tensor, str | None, Tensor | None, FP4Operand, Tensor | None, Tensor]:
    """Splits the arguments of `LINEAR_SCHEMA`."""
    return arguments[0], arguments[1], arguments[2], arguments[3:8], arguments[8], arguments[9]


def matmul_call(arguments: tuple) -> tuple[FP4Operand, FP4Operand, Tensor]:
    """Codes, scales and `out [L, M, N]` lead with a batch axis, which the tensor scales do not have."""
    return arguments[:5], arguments[5:10], arguments[10]


def layer_call(arguments: tuple) -> tuple[Layer, tuple[Any, ...]]:
    """Splits the arguments of `MOE_SCHEMA` or `MOE_BACKWARD_SCHEMA`."""
    return Layer._make((*arguments[:5], arguments[5:10], arguments[10], arguments[11:16])), arguments[16:]
