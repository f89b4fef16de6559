"""What the step's kernels take besides tensors. They check no sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from nibtile.fp4.packed import PackedFP4Tensor, operand_of
from nibtile.fp4.params import FP4Operand
from nibtile.fp8.tensor import FP8Tensor
from nibtile.runtime.plans import CONTAINERS


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float
    offset: int = 0  # is added to the weight


class History(NamedTuple):
    """One layer's cache. The fields are tensors, but in a CPU's kernel arrays."""

    keys: Any  # contiguous [B, key heads, capacity, D], or on a GPU a ring of fewer tokens
    values: Any
    slots: Any  # int32 [B, capacity], negative where a key is hidden
    lengths: Any  # int32 [B], with the new token, and at most the capacity


class Heads(NamedTuple):
    """What a layer of ordinary attention does to its heads."""

    scale: float
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    rotates: bool = True
    window: int | None = None
    sinks: Tensor | None = None


class Recurrence(NamedTuple):
    """What a gated delta layer has between its projections."""

    taps: Tensor  # [channels, taps]
    taps_bias: Tensor | None
    A_log: Tensor
    dt_bias: Tensor  # [heads], or KDA's [heads, K]
    norm: Norm
    activation: str  # of the norm's gate


class Routing(NamedTuple):
    sigmoid: bool = False  # or else a softmax makes the scores
    normalises: bool = False  # the chosen ones' weights
    groups: int = 1
    kept_groups: int = 1  # the experts come from these, by the sum of each one's best scores
    group_best: int = 1


class Router(NamedTuple):
    """From logits to experts."""

    routing: Routing
    choices: int
    scale: float  # of the routing weights
    score_bias: Tensor | None  # counts in the choice, and not in the weights


AnyWeight = Tensor | PackedFP4Tensor | FP8Tensor


class Matrix(NamedTuple):
    """A weight `[N, K]` or `[experts, N, K]` with its bias, dense, FP8 or packed FP4."""

    data: Tensor  # the values, or the codes
    scales: Tensor | None
    factor: Tensor | None  # the tensor scale, shaped like a bias
    bias: Tensor | None
    format: str | None
    first: int  # its first row among the codes'
    n: int
    k: int
    group: int = 0  # the columns that share one of FP8's `scales`. A whole row's scale is a `factor`.

    @classmethod
    def of(cls, weight: AnyWeight, bias: Tensor | None = None) -> Self:
        n, k = weight.shape[-2:]
        if isinstance(weight, Tensor):
            return cls(weight, None, None, bias, None, 0, n, k)
        if isinstance(weight, FP8Tensor):
            if weight.scales.shape[-1] == 1:
                return cls(weight.codes, None, weight.scales[..., 0], bias, "fp8", 0, n, k)
            return cls(weight.codes, weight.scales, None, bias, "fp8", 0, n, k, weight.group)
        return cls.of_operand(operand_of(weight), weight.shape, bias)

    @classmethod
    def of_operand(cls, operand: FP4Operand, shape: Sequence[int], bias: Tensor | None) -> Self:
        codes, scales, format, _, factor = operand
        return cls(codes, scales, None if factor is None else factor.expand(shape[:-1]), bias, format, 0, *shape[-2:])

    @property
    def is_fp4(self) -> bool:
        return self.format not in (None, "fp8")

    def halves(self) -> list["Matrix"]:
        """The gate's rows and the up projection's."""
        n, halves = self.n // 2, []
        for half in range(2):
            rows = slice(half * n, half * n + n)
            factor, bias = (None if each is None else each[..., rows] for each in (self.factor, self.bias))
            data, scales = (each if each is None or self.is_fp4 else each[..., rows, :] for each in self[:2])
            halves.append(Matrix(data, scales, factor, bias, self.format, half * n * self.is_fp4, n, *self[-2:]))  # type: ignore[arg-type]
        return halves

    @property
    def kind(self) -> tuple[object, ...]:
        """Matrices of one kind can share a launch."""
        bias = None if self.bias is None else self.bias.dtype
        return self.format, self.data.dtype, self.data.stride(-1), self.factor is None, bias, self.group


CONTAINERS.update(dict.fromkeys([Norm, Routing, Router], tuple))
