"""The memory that graphs read and write, at addresses that last from call to call."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


class Arena:
    """Named buffers, each as large as it was ever asked to be. So all batch sizes share them.

    Attributes:
        slots: the tokens that each layer's keys have room for, over all rows.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.slots = device, 0
        self._buffers: dict[Hashable, Tensor] = {}

    def view(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """What it holds is undefined."""
        count, buffer = math.prod(shape), self._buffers.get(name)
        if buffer is None or len(buffer) < count or buffer.dtype != dtype:
            with torch.inference_mode(False):  # a later call may be outside it
                buffer = self._buffers[name] = torch.empty(0, device=self.device).new_empty(count, dtype=dtype)
        return buffer[:count].view(shape)

    def release(self, name: Hashable) -> None:
        """Whoever has a view of it may keep that."""
        self._buffers.pop(name, None)

    def clear(self) -> None:
        self._buffers, self.slots = {}, 0

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._buffers.values())
