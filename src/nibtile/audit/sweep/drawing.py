"""Drawing a layer's calls, and judging them."""

import functools
from collections.abc import Iterator
from random import Random

import torch

from nibtile.audit.comparing import Fault
from nibtile.audit.inputs.views import padded, scattered
from nibtile.audit.launches import constants_of, launches_of
from nibtile.audit.promises import hold_bits
from nibtile.audit.sweep import fp4, gdn, mla
from nibtile.audit.sweep.layers import Layer
from nibtile.audit.trial import Trial
from nibtile.runtime.device import Gpu, gpu_of
from nibtile.runtime.integers import ceil_div

CALLS = 2000  # at least


@functools.cache
def layers_of(gpu: Gpu, seed: int) -> list[Layer]:
    return [layer for family in (gdn, mla, fp4) for layer in family.layers(gpu, Random(seed))]


def draws(device: torch.device, seed: int, number: int) -> Iterator[tuple[str, Trial]]:
    """The calls of one layer, each with words that describe it. They share their kind of strides."""
    layers, random = layers_of(gpu_of(device), seed), Random(f"{seed} {number}")
    layer = layers[number]
    # The Gluon tiers leave other views, and FP4 data with gaps, to the triton tier.
    view = random.choice((None, None, padded, scattered if layer.tier == "triton" else padded))
    for _ in range(ceil_div(CALLS, len(layers))):
        torch.manual_seed(random.getrandbits(32))
        sizes = layer.fixed | layer.sizes(random)
        trial = layer.make(device, **sizes)
        if view is not None and layer.tier == "triton":
            trial = trial.mapped(view)
        elif view is not None:
            trial = trial.mapped(
                lambda each: padded(each) if each.is_floating_point() and each.shape[-1:] > (1,) else each
            )
        yield f"{layer.make.__name__} {sizes}{f', {view.__name__}' if view else ''}", trial


def hold_configs(layer: Layer, trial: Trial) -> None:
    launched = [constants_of(each) for each in launches_of(trial.runner())]
    for wanted in layer.reaches:
        if not any(all(each.get(name) == value for name, value in wanted.items()) for each in launched):
            raise Fault(f"no launch has {wanted}")


def sweep_layer(seed: int, number: int, device: torch.device) -> int:
    count = 0
    for words, trial in draws(device, seed, number):
        try:
            hold_configs(layers_of(gpu_of(device), seed)[number], trial)
            run = trial.runner()
            first, *later = (run() for _ in range(3))  # in full, recorded and replayed
            trial.hold(first, trial.expected())
            for results in later:
                hold_bits(results, first, "from its plan")
        except Exception as error:
            error.add_note(words)
            raise
        count += 1
    return count
