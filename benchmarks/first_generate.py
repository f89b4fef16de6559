"""How much longer a process's first `generate` takes than its second, with the kernels on disk."""

import argparse
import importlib.metadata
import multiprocessing
import time
from pathlib import Path

import torch

from benchmarks import random_models
from benchmarks.generate import MODELS, prompts
from benchmarks.harness import RESULTS, write_results
from nibtile import hf
from nibtile.nn import FP4Linear

PROCESSES = 3


def extra_seconds(side: str) -> float:
    """None of nibtile's kernels has run before. The call follows `accelerate` at once, and that is timed too."""
    model = random_models.on_a_gpu(random_models.config_of(MODELS["llama"].shape, None))
    if side == "nibtile":
        for name, layer in list(model.model.named_modules()):
            if type(layer) is torch.nn.Linear:
                model.model.set_submodule(name, FP4Linear(layer.in_features, layer.out_features, False, device="cuda"))
    ids, times = prompts(1, 512), [time.perf_counter()]
    if side == "nibtile":
        hf.accelerate(model)
    for _ in range(2):
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, eos_token_id=None).tolist()
        times.append(time.perf_counter())
    return round(2 * times[1] - times[0] - times[2], 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "first_generate.json", help="the results' file")
    options, sides = parser.parse_args(), ["nibtile", "stock"]
    if not torch.cuda.is_available():
        parser.error("no GPU was found")
    # One at a time, so that none waits for another in the driver. The first only compiles.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        _, *found = pool.map(extra_seconds, ["nibtile", *sides * PROCESSES], chunksize=1)
    print(rows := [{"side": side, "seconds": sorted(found[index::2])} for index, side in enumerate(sides)])
    facts = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    facts |= {name: importlib.metadata.version(name) for name in ("triton", "transformers")}
    write_results(options.out, facts, rows)


if __name__ == "__main__":
    main()
