"""A layer of experts with FP4 weights."""

from typing import Self

import torch
from torch import Tensor

from nibtile import fp4
from nibtile.fp4.experts import Limit, check_activation, check_expert_shapes
from nibtile.fp4.tensor import check_activations
from nibtile.nn.module import FP4Module, zero_weight


class FP4Experts(FP4Module):
    """`fp4.moe` as a layer, without the router. A new one holds zeros, ready for `load_state_dict`.

    `dtype` is that of the two biases, which want no gradient.
    """

    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None
    gated, weigh_inputs = True, False  # 0.1.0's pickles lack these four
    limit: Limit = None
    activations: str | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        format: str = "nvfp4",
        activation: str = "silu",
        gated: bool = True,
        limit: Limit = None,
        weigh_inputs: bool = False,
        activations: str | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        function = check_activation(activation, gated, limit)
        self.activation, self.gated, self.limit, self.weigh_inputs = function.function, gated, limit, weigh_inputs
        self.activations = check_activations(activations, of_experts=True)
        rows = function.parts * intermediate_size
        shapes = (num_experts, rows, hidden_size), (num_experts, hidden_size, intermediate_size)
        check_expert_shapes(*shapes, function.parts)
        for name, shape in zip(("gate_up", "down"), shapes, strict=True):
            self._hold(name, zero_weight(shape, format, device))
            self._hold_bias(f"{name}_bias", torch.zeros(shape[:2], device=device, dtype=dtype) if bias else None, name)

    @classmethod
    def from_weights(
        cls,
        gate_up: fp4.FP4Tensor | fp4.PackedFP4Tensor,
        down: fp4.FP4Tensor | fp4.PackedFP4Tensor,
        *,
        activation: str = "silu",
        gated: bool = True,
        limit: Limit = None,
        weigh_inputs: bool = False,
        activations: str | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Self:
        """A layer with the weights and biases that `fp4.moe` takes. Packed weights are shared, and all else copied."""
        gate_up, down = fp4.pack(gate_up), fp4.pack(down)
        check_expert_shapes(gate_up.shape, down.shape, 2 if gated else 1)
        layer = cls(
            *down.shape,
            activation=activation,
            gated=gated,
            limit=limit,
            weigh_inputs=weigh_inputs,
            activations=activations,
            device="meta",
        )
        for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
            layer._hold(name, weight)
            layer._hold_bias(f"{name}_bias", bias, name)
        return layer

    @property
    def gate_up(self) -> fp4.PackedFP4Tensor:
        return self._packed("gate_up")

    @property
    def down(self) -> fp4.PackedFP4Tensor:
        return self._packed("down")

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        return fp4.moe(
            x,
            self.gate_up,
            self.down,
            expert_ids,
            expert_weights,
            activation=self.activation,
            gated=self.gated,
            limit=self.limit,
            weigh_inputs=self.weigh_inputs,
            activations=self.activations,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
        )

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}"
        unusual = [
            each
            for each in ("gated", "limit", "weigh_inputs", "activations")
            if getattr(self, each) != getattr(FP4Experts, each)
        ]
        options = "".join(f", {each}={getattr(self, each)!r}" for each in ["activation", *unusual])
        return f"{sizes}, format={self.down.format!r}{options}"
