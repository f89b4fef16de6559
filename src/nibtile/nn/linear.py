"""`torch.nn.Linear` with an FP4 weight."""

from typing import Self

import torch
from torch import Tensor

from nibtile import fp4
from nibtile.fp4.tensor import check_activations
from nibtile.nn.module import FP4Module, PackedLinear, zero_weight


class FP4Linear(FP4Module, PackedLinear):
    """`fp4.linear` as a layer. A new one holds zeros, ready for `load_state_dict`.

    `dtype` is the bias's, which wants no gradient at first. `activations` is as in `fp4.linear`.
    It is a `torch.nn.Linear` so that peft can adapt it, but its weight is no tensor.
    """

    bias: torch.nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: str = "nvfp4",
        activations: str | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.activations = check_activations(activations)
        self._hold("weight", zero_weight((out_features, in_features), format, device))
        self._hold_bias("bias", torch.zeros(out_features, device=device, dtype=dtype) if bias else None, "weight")

    @classmethod
    def from_weight(
        cls, weight: fp4.FP4Tensor | fp4.PackedFP4Tensor, bias: Tensor | None = None, *, activations: str | None = None
    ) -> Self:
        """A layer with `weight [N, K]` and a copy of `bias [N]`. A packed weight is shared, and a plain one packed."""
        weight = fp4.pack(weight)
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}, but must have [N, K]")
        layer = cls(weight.shape[1], weight.shape[0], format=weight.format, activations=activations, device="meta")
        layer._hold("weight", weight)
        layer._hold_bias("bias", bias, "weight")
        return layer

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, format: str = "nvfp4", *, rule: str | None = None, activations: str | None = None
    ) -> Self:
        """A quantised copy of a dense layer. `format` and `rule` are those of `fp4.quantize`."""
        if isinstance(linear, FP4Linear):  # it keeps its bytes
            return cls.from_weight(linear._packed("weight"), linear.bias, activations=linear.activations)
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}, but must be a torch.nn.Linear")
        return cls.from_weight(
            fp4.quantize(linear.weight.detach(), format, rule=rule), linear.bias, activations=activations
        )

    @property
    def weight(self) -> fp4.PackedFP4Tensor:  # type: ignore[override]
        return self._packed("weight")

    def forward(self, x: Tensor) -> Tensor:
        return fp4.linear(x, self._packed("weight"), self.bias, activations=self.activations)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, format={self._packed('weight').format!r}, activations={self.activations!r}"
