"""An FP8 weight in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.runtime.plans import CONTAINERS


class FP8Tensor(NamedTuple):
    """`[N, K]` or `[experts, N, K]`, whose values are code * scale. Both tensors are contiguous.

    Whatever rows shared a scale in the checkpoint, each has its own here, so matrices can be cut and stacked.
    """

    codes: Tensor  # E4M3 as uint8, and never NaN
    scales: Tensor  # float32 [..., N, ceil(K / group)]
    group: int  # the columns that share a scale: all of them, or a power of two from 16 on

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def dtype(self) -> torch.dtype:
        return self.codes.dtype

    def at(self, index: int | slice) -> "FP8Tensor":
        return FP8Tensor(self.codes[index], self.scales[index], self.group)

    def to(self, device: torch.device | str) -> "FP8Tensor":
        return FP8Tensor(self.codes.to(device), self.scales.to(device), self.group)


CONTAINERS[FP8Tensor] = tuple
