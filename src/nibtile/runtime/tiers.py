"""Which implementation a call takes."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nibtile.runtime.checks import check_choice
from nibtile.runtime.device import gpu_of

TIERS = ("triton", "torch")


class _ThreadState(threading.local):
    forced: str | None = None
    last_taken: str | None = None


_state = _ThreadState()


@contextlib.contextmanager
def use_tier(name: str) -> Iterator[None]:
    """Run this thread's operators on the tier `name`, "triton" or "torch". A call that cannot take it raises."""
    check_choice("name", name, TIERS)
    before, _state.forced = _state.forced, name
    try:
        yield
    finally:
        _state.forced = before


def tier_of(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Run `operator(*args, **kwargs)` and return the name of the tier that it took."""
    _state.last_taken = None
    operator(*args, **kwargs)
    if _state.last_taken is None:
        raise ValueError(f"{operator!r} ran no nibtile operator, so it took no tier")
    return _state.last_taken


def choose_tier(device: torch.device) -> str:
    """The tier for a call on `device`: the forced one, or else the fastest."""
    tier = _state.forced or _fastest_tier(device)
    if tier == "triton" and (obstacle := _triton_obstacle(device)):
        raise RuntimeError(f"the triton tier cannot run on {device}: {obstacle}")
    _state.last_taken = tier
    return tier


@functools.cache
def _fastest_tier(device: torch.device) -> str:
    if device.type != "cuda":
        return "torch"
    if obstacle := _triton_obstacle(device):
        warnings.warn(f"nibtile takes its slow torch tier on {device}: {obstacle}", RuntimeWarning, stacklevel=2)
        return "torch"
    return "triton"


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cuda":
        interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        return None if interpreted else "it needs a CUDA or ROCm device"
    gpu = gpu_of(device)
    return f"it needs sm_80 or later, and this GPU is {gpu.arch}" if 0 < gpu.capability < 80 else None
