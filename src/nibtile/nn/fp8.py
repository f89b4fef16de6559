"""The layers that a checkpoint's FP8 weights are loaded into."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from nibtile.fp4.experts import Limit, check_activation, weighed_inputs
from nibtile.fp8 import api as fp8
from nibtile.fp8.tensor import FP8Tensor
from nibtile.nn.module import PackedLinear


class FP8Module(torch.nn.Module):
    """Each weight is two buffers, its codes and its scales."""

    def __init__(self, **weights: FP8Tensor) -> None:
        torch.nn.Module.__init__(self)  # and not a dense layer's
        self._groups = {name: weight.group for name, weight in weights.items()}
        for name, weight in weights.items():
            self.register_buffer(f"{name}_codes", weight.codes)
            self.register_buffer(f"{name}_scales", weight.scales)

    def _packed(self, name: str) -> FP8Tensor:
        return FP8Tensor(self._buffers[f"{name}_codes"], self._buffers[f"{name}_scales"], self._groups[name])  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `.to()` comes here. No cast touches a weight."""
        ours = {id(each) for each in self._buffers.values()}

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) not in ours:
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(move, recurse)


class FP8Linear(FP8Module, PackedLinear):
    bias: torch.nn.Parameter | None  # type: ignore[assignment]

    def __init__(self, weight: FP8Tensor, bias: Tensor | None = None) -> None:
        super().__init__(weight=weight)
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias.detach(), False))

    @property
    def weight(self) -> FP8Tensor:  # type: ignore[override]
        return self._packed("weight")

    def forward(self, x: Tensor) -> Tensor:
        return fp8.linear(x, self._packed("weight"), self.bias)


class FP8Experts(FP8Module):
    """`FP4Experts` without biases."""

    gate_up_bias = down_bias = None

    def __init__(
        self, gate_up: FP8Tensor, down: FP8Tensor, *, activation: str, gated: bool, limit: Limit, weigh_inputs: bool
    ) -> None:
        super().__init__(gate_up=gate_up, down=down)
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        self.activation, self.gated, self.limit, self.weigh_inputs = activation, gated, limit, weigh_inputs

    @property
    def gate_up(self) -> FP8Tensor:
        return self._packed("gate_up")

    @property
    def down(self) -> FP8Tensor:
        return self._packed("down")

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        activation = check_activation(self.activation, self.gated, self.limit)
        if not self.weigh_inputs:
            return fp8.moe(x, self.gate_up, self.down, expert_ids, expert_weights, activation)
        rows, ids, ones = (
            each.flatten(0, 1) for each in weighed_inputs(x, expert_ids, expert_weights, self.num_experts)
        )
        return fp8.moe(rows, self.gate_up, self.down, ids, ones, activation).unflatten(0, expert_ids.shape).sum(1)
