"""What the families' sweeps are made of."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from random import Random
from typing import Any, NamedTuple, TypeVar

import torch

from nibtile.audit.trial import Trial

HALVES = (torch.bfloat16, torch.float16)
Sizes = dict[str, Any]
_Config = TypeVar("_Config", bound=Hashable)


class Layer(NamedTuple):
    """As in a model, its widths, dtypes and options are fixed, and `sizes` draws the rest for each call."""

    tier: str
    make: Callable[..., Trial]
    fixed: Sizes
    sizes: Callable[[Random], Sizes]
    reaches: Sequence[dict[str, Any]] = ()  # each is among the constants of one of its launches


def by_config(rule: Callable[..., _Config | None], **axes: Sequence[Any]) -> dict[_Config, list[Sizes]]:
    """Each configuration that `rule` gives on a grid of its arguments, with the points that lead to it."""
    found: dict[_Config, list[Sizes]] = {}
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        if (config := rule(**point)) is not None:
            found.setdefault(config, []).append(point)
    return found


def among(points: Sequence[Sizes]) -> Callable[[Random], Sizes]:
    return lambda random: random.choice(points)


def within(**bounds: tuple[int, int]) -> Callable[[Random], Sizes]:
    """Small values are as likely as large ones."""
    return lambda random: {name: round(low * (high / low) ** random.random()) for name, (low, high) in bounds.items()}


def coins(random: Random, *names: str) -> dict[str, bool]:
    return {name: random.random() < 0.35 for name in names}
