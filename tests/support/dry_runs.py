"""The audit's trials on an absent GPU. Run as `python -m tests.support.dry_runs TASK [ARCH]`; prints JSON."""

import builtins
import gc
import itertools
import json
import sys
from collections import Counter

import torch
import triton

import nibtile
from nibtile import fp4, gdn
from nibtile.audit.launches import constants_of, launches_of
from nibtile.audit.sweep.drawing import draws, hold_configs, layers_of
from nibtile.audit.table import AUDITED, SMALL, TABLE
from nibtile.audit.trial import seeded
from nibtile.runtime import plans
from nibtile.runtime.device import gpu_of
from nibtile.runtime.dry_run import instead_of_launching
from nibtile.runtime.kernels import launch, triton_internals
from tests.support import offline
from tests.support.offline import GPUS, empty, pretend, variant_of

CPU, H100 = torch.device("cpu"), GPUS["sm_90"]


def each_row(table):
    for tier in "hopper", "ampere", "triton":
        with nibtile.use_tier(tier):
            for name, make in table.items():
                yield f"{name}, {tier}", seeded(make, CPU)


def batches():
    torch.mm = torch.bmm = lambda left, right, out: out  # like the kernels, cuBLAS is not run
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
    """Each row's launches, as the kernel's name and the arguments that it is given."""
    return {
        name: [
            [each["kernel"], [key for key in each if key.startswith("has_") and each[key]]]
            for each in map(constants_of, launches_of(trial.runner()))
        ]
        for name, trial in each_row(AUDITED)
    }


def sweep():
    """Raises if a layer's first call misses its configuration."""
    layers = layers_of(gpu_of(CPU), 0)
    for number, layer in enumerate(layers):
        with nibtile.use_tier(layer.tier):
            hold_configs(layer, next(draws(CPU, 0, number))[1])
    return sum(len(layer.reaches) for layer in layers)


def reasons():
    weight = offline.weight(64, 256, "nvfp4")
    calls = {
        "bf16 rows": lambda: fp4.linear(empty(1, 256), fp4.pack(weight)),
        "float32 rows": lambda: fp4.linear(empty(1, 256, dtype=torch.float32), fp4.pack(weight)),
        "a plain weight": lambda: fp4.linear(empty(1, 256), weight),
        "a narrow cache": lambda: offline.attend(1, 16, (64, 16)),
        "an fp16 rule": lambda: offline.delta_rule(gdn.chunk_gated_delta_rule, dtype=torch.float16),
        "a solve": offline.solve,
        "forced": nibtile.use_tier("triton")(lambda: offline.attend(1, 16)),
    }
    with instead_of_launching(lambda call: None):
        taken = {name: nibtile.tier_of(call) for name, call in calls.items()}
    return {
        name: [tier, {each: why for each, why in tier.declined.items() if each != "ampere"}]
        for name, tier in taken.items()
    }


def replays():
    """How many launches each trial replays on new tensors. Raises if their arguments are not those of a full call."""
    heard, in_full, counts = [], [], {}

    def through_triton(call):
        given = launch._all_arguments(call)
        flat = [(each.base, *each.shape) if triton_internals.is_descriptor(each) else [each] for each in given]
        in_full.append(call)
        heard.append(((*call.grid, 1, 1)[:3], launch._addresses_of(tuple(itertools.chain(*flat)))))

    def hear(run, storages):
        """Of a temporary's address only its alignment counts, and of a nonce which launches share it."""

        def canonical(value):
            if isinstance(value, tuple):
                return [*map(canonical, value)]
            if type(value) is not int or value < 2**36 or any(value in each for each in storages):
                return value
            return value % 64 if value < 2**62 else nonces.setdefault(value, len(nonces))

        heard.clear(), in_full.clear()
        nonces = {}
        run()
        return canonical(tuple(heard))

    direct = triton_internals.CLauncher(lambda *given: heard.append((given[:3], given[5:])), (0,), False, [None] * 9)
    launch._through_triton, launch._c_launcher, launch._bind_context = through_triton, lambda *_: direct, bool
    triton_internals.encode = lambda descriptor, format, address: [address, *descriptor.shape]
    # Addresses are told from sizes by their magnitude, and some Pythons' heaps lie low.
    torch.Tensor.data_ptr = lambda self, real=torch.Tensor.data_ptr: real(self) and real(self) + 2**48
    builtins.stream = 0  # a CPU's plan looks up none
    gc.freeze()
    for name, trial in each_row(TABLE):
        first, second = (trial.mapped(copy_of).runner() for _ in range(2))
        plans.forget()
        first(), first()
        alive = [each.untyped_storage() for each in gc.get_objects() if isinstance(each, torch.Tensor)]
        storages = [range(2**48 + each.data_ptr(), 2**48 + each.data_ptr() + each.nbytes()) for each in alive]
        replayed = hear(second, storages)
        assert not in_full, name
        plans.forget()
        assert replayed == hear(second, storages), name
        counts[name] = len(replayed)
    return counts


def copy_of(tensor):
    return tensor.new_empty(tensor.untyped_storage().size()).as_strided(tensor.shape, tensor.stride()).copy_(tensor)


if __name__ == "__main__":
    pretend(GPUS[sys.argv[2]] if sys.argv[2:] else H100)
    print(json.dumps(globals()[sys.argv[1]]()))
