"""The audit's trials on an H100 that is not there. Run as `python -m tests.support.precompiled TASK`; prints JSON."""

import json
import sys
from collections import Counter

import torch
import triton

import nibtile
from nibtile.audit.launches import launches_of
from nibtile.audit.sweep.drawing import draws, hold_configs, layers_of
from nibtile.audit.table import SMALL, TABLE
from nibtile.audit.trial import seeded
from tests.support.offline import GPUS, pretend

CPU, H100 = torch.device("cpu"), GPUS["sm_90"]


def each_row(table):
    for tier in "hopper", "triton":
        with nibtile.use_tier(tier):
            for name, make in table.items():
                yield f"{name}, {tier}", seeded(make, CPU)


def variant_of(launch):
    """What Triton keys a compilation on."""
    specialise = launch.kernel.device_caches[0][-1]
    return launch.kernel.__name__, repr(specialise(*launch.arguments, **launch.options)[1:])


def batches():
    found = {}
    for name, trial in each_row(SMALL):
        if trial.batched:
            sizes = [*range(1, 40), *range(40, 1100, 31), 70_000]
            launches = [each for size in sizes for each in launches_of(trial.with_batch(size).runner())]
            found[name] = {
                "variants": max(Counter(kernel for kernel, _ in set(map(variant_of, launches))).values()),
                "outer_grid": max(size for each in launches for size in (1, *each.grid[1:])),
                "autotuned": not all(isinstance(each.kernel, triton.JITFunction) for each in launches),
            }
    return found


def kernels():
    return sorted({each.kernel.__name__ for _, trial in each_row(TABLE) for each in launches_of(trial.runner())})


def sweep():
    """Raises if a layer's first call misses its configuration."""
    layers = layers_of(H100, 0)
    for number, layer in enumerate(layers):
        with nibtile.use_tier(layer.tier):
            hold_configs(layer, next(draws(CPU, 0, number))[1])
    return sum(len(layer.reaches) for layer in layers)


if __name__ == "__main__":
    pretend(H100)
    print(json.dumps(globals()[sys.argv[1]]()))
