"""Checks of one trial on tensors past 2^31 elements."""

from collections.abc import Iterator
from functools import partial

import torch

from nibtile.audit.inputs.views import FAR, FarViews
from nibtile.audit.trial import Maker, Trial, seeded
from nibtile.runtime.integers import ceil_div, round_up
from nibtile.runtime.warming import warm_up


def far_trials(trial: Trial, device: torch.device) -> Iterator[Trial]:
    """With the first, the second and then the last axis stretched. Each takes the memory of the one before."""
    layouts = [FarViews(trial.tensors(), axis) for axis in (0, 1, -1)]
    buffer = torch.empty(round_up(max(each.bytes for each in layouts), 4), dtype=torch.uint8, device=device)
    return (trial.mapped(partial(each.place, buffer)) for each in layouts if each.bytes)


def far_arguments(make: Maker, device: torch.device) -> int:
    trial, count = seeded(make, device), 0
    expected = trial.expected()
    with warm_up():
        for far in far_trials(trial, device):
            far.runner()()
        del far
    for far in far_trials(trial, device):
        trial.hold(far.runner()(), expected)
        count += 1
    return count


def large_results(make: Maker, device: torch.device) -> int:
    """One entry is repeated until a result has 2^31 elements. Its first and last copies are judged."""
    single = seeded(make, device).with_batch(1)
    expected = single.expected()
    batched = [place for place, each in enumerate(expected) if each.shape[:1] == (1,)]
    if not single.batched or not batched:
        return 0
    results = single.with_batch(ceil_div(FAR, max(expected[place].numel() for place in batched))).runner()()
    for entry in 0, -1:
        single.hold([results[place][entry, None] for place in batched], [expected[place] for place in batched])
    return 1
