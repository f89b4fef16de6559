"""Eager calls that are like an earlier one go straight to their kernels.

Checking the arguments, torch's dispatcher and planning together take the host longer than a decode kernel runs. All
three depend only on the tensors' types, shapes, strides and alignment, so their outcome is kept. No tensor is.

A family's `shortcut.key_of` tells most calls apart, and is None for one that needs more than its kernels. Its
`repeater` follows a call that passed its checks, and gives a function that serves others, or None. That function gives
None in turn for a call that is not like the first.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from nibtile.runtime import dry_run
from nibtile.runtime.building import BuildError, build
from nibtile.runtime.memory import likeness_test
from nibtile.runtime.tiers import best_tier

Key = tuple[object, ...]
_MOST_KNOWN = 4096


class Shortcuts(dict[Key, Callable[..., Any]]):
    """One family's."""

    def __init__(self, family: str) -> None:
        self._family = family

    def serve(self, device: torch.device) -> bool:
        return dry_run.state.listener is None and best_tier(device, self._family) == "hopper"

    def take(self, key: Key, *arguments: Any) -> Any:
        """The call's result, or None if it must go the long way."""
        repeat = self.get(key)
        return None if repeat is None else repeat(*arguments)

    def learn(self, key: Key, repeater: Callable[..., Any], first: torch.Tensor, *others: Any) -> None:
        # The call may just have lost its tier.
        repeat = repeater(first, *others) if self.serve(first.device) and _has_guards() else None
        if repeat is not None:
            if len(self) >= _MOST_KNOWN:
                self.clear()
            self[key] = repeat


@functools.cache
def _has_guards() -> bool:
    """Shortcuts lean on torch's internals, which are tried once."""
    try:
        build(lambda: likeness_test([sample := torch.empty(1)])(sample))
    except BuildError as error:
        message = "nibtile.runtime cannot launch directly, so eager calls cost the host more"
        warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=4)
        return False
    return True
