"""The audit's checks, cut into jobs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from nibtile.audit import large, promises
from nibtile.audit.sanitizer import sanitize
from nibtile.audit.sweep.drawing import layers_of, sweep_layer
from nibtile.audit.table import AUDITED, SMALL, TABLE
from nibtile.runtime.device import gpu_of

_GROUPS = 4  # of trials that share a process under the sanitizer, or a pool of graphs


class Job(NamedTuple):
    check: str
    label: str
    tier: str
    run: Callable[[torch.device], int]  # it can be pickled, and returns the number of calls that it judged
    gib: int = 1  # of the GPU's memory, beside what a process takes by itself


def _of_trial(check: Callable[..., int], name: str, device: torch.device) -> int:
    return check(AUDITED[name], device)


def _graphs(names: Sequence[str], device: torch.device) -> int:
    return promises.graphs([AUDITED[name] for name in names], device)


def jobs_of(device: torch.device, seed: int) -> Iterator[Job]:
    """Those that need the most memory come first, and then the longest, whose kernels the first have compiled."""
    gpu, names = gpu_of(device), list(AUDITED)
    tiers = (gpu.gluon_tier, "triton") if gpu.gluon_tier else ("triton",)
    by_trial: list[tuple[str, Callable[..., Any], Sequence[str], int]] = [
        ("large", large.large_results, list(SMALL), 20),
        ("large", large.far_arguments, list(TABLE), 10),
        ("repeats", promises.repeats, names, 2),
        ("indices", promises.hostile_indices, names, 1),
    ]
    for check, function, some, gib in by_trial:
        for tier in tiers:
            for name in some:
                keeps_more = function is large.large_results and "backward" in name
                yield Job(check, name, tier, partial(_of_trial, function, name), 3 * gib if keeps_more else gib)
    for tier in tiers:
        for group in (names[first::_GROUPS] for first in range(_GROUPS)):
            for tool in "memcheck", "racecheck":
                yield Job(tool, "; ".join(group), tier, partial(sanitize, tool, group), 2)
            yield Job("graphs", "; ".join(group), tier, partial(_graphs, group), 2)
    for number, layer in enumerate(layers_of(gpu, seed)):
        gib = 12 if layer.fixed.get("hidden", 0) > 2**13 else 2
        yield Job("sweep", f"layer {number}", layer.tier, partial(sweep_layer, seed, number), gib)
