"""Eager calls that are like an earlier one go straight to their kernels.

Checking the arguments, torch's dispatcher and planning together take the host longer than a decode kernel runs. All
three depend only on the tensors' types, shapes, strides and alignment, so their outcome is kept. No tensor is.

A family's `shortcut.key_of` tells most calls apart, and is None for one that needs more than its kernels. Its
`repeater` follows a call that passed its checks, and gives a function that serves others, or None. That function gives
None in turn for a call that is not like the first.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from nibtile.runtime import rehearsal
from nibtile.runtime.tiers import DEVICE_ERRORS, best_tier, summary_of

Key = tuple[object, ...]
_MOST_KNOWN = 4096


class Shortcuts(dict[Key, Callable[..., Any]]):
    """One family's. They lean on Triton's internals, so after one failure all calls take the long way."""

    def __init__(self, family: str) -> None:
        self._family, self._has_failed = family, False

    def serve(self, device: torch.device) -> bool:
        return not self._has_failed and rehearsal.state.listener is None and best_tier(device, self._family) == "hopper"

    def take(self, key: Key, *arguments: Any) -> Any:
        """The call's result, or None if it must go the long way."""
        repeat = self.get(key)
        try:
            return None if repeat is None else repeat(*arguments)
        except Exception as error:
            self._close(error)
            return None

    def learn(self, key: Key, repeater: Callable[..., Any], first: torch.Tensor, *others: Any) -> None:
        try:  # the call may just have lost its tier
            repeat = repeater(first, *others) if self.serve(first.device) else None
        except Exception as error:
            self._close(error)
            return
        if repeat is not None:
            if len(self) >= _MOST_KNOWN:
                self.clear()
            self[key] = repeat

    def _close(self, error: Exception) -> None:
        if isinstance(error, DEVICE_ERRORS):
            raise error
        self._has_failed = True
        message = f"nibtile.{self._family} cannot launch directly, so eager calls cost the host more"
        warnings.warn(f"{message}: {summary_of(error)}", RuntimeWarning, stacklevel=4)
