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

from nibtile.runtime.building import BuildError
from nibtile.runtime.checks import check_choice
from nibtile.runtime.device import gpu_of

TIERS = ("hopper", "triton", "torch")
_without_hopper: set[str] = set()  # families whose Hopper kernels could not be built


class _ThreadState(threading.local):
    forced: str | None = None
    last_taken: str | None = None


_state = _ThreadState()


@contextlib.contextmanager
def use_tier(name: str) -> Iterator[None]:
    """Run this thread's operators on the tier `name`: "hopper", "triton" or "torch".

    A call on a device that cannot run the tier raises, and so does one whose kernel cannot be built. Under "hopper",
    one that has no Hopper kernel takes "triton".
    """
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


def forced_tier() -> str | None:
    return _state.forced


def best_tier(device: torch.device, family: str) -> str:
    """The forced tier if `device` can run it, or else the fastest."""
    return _state.forced if _state.forced and not _obstacle(_state.forced, device) else _free_choice(device, family)


def choose_tier(device: torch.device, family: str) -> str:
    """The tier to try first for a call on `device`: the forced one, or else the fastest."""
    forced = _state.forced
    if forced is None:
        return _free_choice(device, family)
    if obstacle := _obstacle(forced, device):
        raise RuntimeError(f"the {forced} tier cannot run on {device}: {obstacle}")
    return forced


def note_taken(tier: str) -> None:
    _state.last_taken = tier


def give_up_hopper(family: str, error: BuildError) -> None:
    """Gluon is experimental, so a later Triton may not build what this one does."""
    if family not in _without_hopper:
        _without_hopper.add(family)
        message = f"nibtile.{family} cannot build its hopper tier, and takes the slower triton tier"
        warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=2)


def _free_choice(device: torch.device, family: str) -> str:
    tier = _fastest_tier(device)
    return "triton" if tier == "hopper" and family in _without_hopper else tier


@functools.cache
def _fastest_tier(device: torch.device) -> str:
    if device.type != "cuda":
        return "torch"
    if obstacle := _obstacle("triton", device):
        warnings.warn(f"nibtile takes its slow torch tier on {device}: {obstacle}", RuntimeWarning, stacklevel=2)
        return "torch"
    return "triton" if _obstacle("hopper", device) else "hopper"


@functools.cache
def _obstacle(tier: str, device: torch.device) -> str | None:
    if tier == "torch":
        return None
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if tier == "hopper":
        return None if device.type == "cuda" and gpu_of(device).capability == 90 else "it needs an sm_90 GPU"
    if device.type != "cuda":
        interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        return None if interpreted else "it needs a CUDA or ROCm device"
    gpu = gpu_of(device)
    return f"it needs sm_80 or later, and this GPU is {gpu.arch}" if 0 < gpu.capability < 80 else None
