"""The table of tiers, and which of them a call on a device may take."""

import contextlib
import functools
import importlib.util
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from nibtile.runtime.building import BuildError
from nibtile.runtime.checks import check_choice
from nibtile.runtime.cpu import host
from nibtile.runtime.device import gpu_of


def _hopper_obstacle(device: torch.device) -> str | None:
    is_hopper = device.type == "cuda" and gpu_of(device).capability == 90
    return _triton_obstacle(device) if is_hopper else "it needs an sm_90 GPU"


def _ampere_obstacle(device: torch.device) -> str | None:
    is_nvidia = device.type == "cuda" and gpu_of(device).capability > 0
    return _triton_obstacle(device) if is_nvidia else "it needs an NVIDIA GPU"


def _triton_obstacle(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cuda":
        interprets = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        return None if interprets else "it needs a CUDA or ROCm device"
    gpu = gpu_of(device)
    return f"it needs sm_80 or later, and this GPU is {gpu.arch}" if 0 < gpu.capability < 80 else None


class Tier(NamedTuple):
    obstacle: Callable[[torch.device], str | None]  # why a device cannot run it
    is_experimental: bool = False  # a later Triton may not build it, and calls then go on to the next tier


# Best first. A family's `tiers.load` imports each.
TIERS = {
    "hopper": Tier(_hopper_obstacle, is_experimental=True),
    "ampere": Tier(_ampere_obstacle, is_experimental=True),
    "triton": Tier(_triton_obstacle),
    "cpu": Tier(lambda device: host.obstacle() if device.type == "cpu" else "it needs a CPU"),
    "torch": Tier(lambda device: None),
}
GLUON_TIERS = "hopper", "ampere"  # they read FP4 weights in `fp4.fragments`' layout


class Declined(str):
    """What a tier returns for a call that it leaves to the next: the reason. It must have launched nothing."""


class Taken(str):
    """A tier's name. `declined` says, for each faster tier, why it did not take the call."""

    declined: Mapping[str, str] = MappingProxyType({})


class _ThreadState(threading.local):
    forced: str | None = None
    taken: Taken | None = None  # by the last call


state = _ThreadState()
unbuilt: dict[tuple[str, str], str] = {}  # by family and tier, why it was given up


@contextlib.contextmanager
def use_tier(name: str) -> Iterator[None]:
    """Run this thread's operators on the tier `name`: "hopper", "ampere", "triton", "cpu" or "torch".

    A call on a device that cannot run the tier raises, and so does one whose kernel cannot be built. Under "hopper"
    and "ampere", one that has no kernel there takes "triton", and under "cpu", one with no CPU kernel takes "torch".
    """
    check_choice("name", name, tuple(TIERS))
    before, state.forced = state.forced, name
    try:
        yield
    finally:
        state.forced = before


def tier_of(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Taken:
    """Run `operator(*args, **kwargs)` and return the name of the tier that it took.

    The name is a `str` with one more attribute. `declined` maps each faster tier to the reason why it was not taken.
    """
    state.taken = None
    operator(*args, **kwargs)
    if state.taken is None:
        raise ValueError(f"{operator!r} ran no nibtile operator, so it took no tier")
    return state.taken


def forced_tier() -> str | None:
    return state.forced


def ruled_out(device: torch.device, family: str) -> dict[str, str]:
    """The tiers that no call of the family on `device` takes now, and why. Raises if the forced one is among them."""
    reasons = dict(_obstacles(device, state.forced))
    if state.forced is None:
        return {name: why for name in TIERS if (why := reasons.get(name) or unbuilt.get((family, name)))}
    if state.forced in reasons:
        raise RuntimeError(f"the {state.forced} tier cannot run on {device}: {reasons[state.forced]}")
    faster = list(TIERS)[: list(TIERS).index(state.forced)]
    return dict.fromkeys(faster, f"use_tier forces {state.forced}") | reasons


def best_tier(device: torch.device, family: str) -> str:
    """The forced tier if `device` can run it, or else the fastest."""
    if state.forced is not None and state.forced not in _obstacles(device, state.forced):
        return state.forced
    return next(name for name in TIERS if name not in _obstacles(device, None) and (family, name) not in unbuilt)


def give_up(family: str, tier: str, error: BuildError, instead: str) -> None:
    if (family, tier) not in unbuilt:
        unbuilt[family, tier] = f"it cannot be built: {error}"
        message = f"nibtile.{family} cannot build its {tier} tier, and takes the slower {instead} tier"
        warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=2)


@functools.cache
def _obstacles(device: torch.device, forced: str | None) -> Mapping[str, str]:
    reasons = {name: why for name, tier in TIERS.items() if (why := tier.obstacle(device))}
    if "ampere" not in reasons and forced != "ampere" and not gpu_of(device).has_only_mma_sync:
        reasons["ampere"] = "this GPU has faster instructions than mma.sync"
    if device.type != "cuda" and forced is None:
        reasons.setdefault("triton", "its interpreter runs only where it is forced")
    if device.type == "cuda" and forced is None and "triton" in reasons:
        message = f"nibtile takes its slow torch tier on {device}: {reasons['triton']}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if device.type == "cpu" and forced is None and "cpu" in reasons:
        logging.getLogger("nibtile").warning("nibtile takes its slow torch tier on the CPU: %s", reasons["cpu"])
    return reasons
