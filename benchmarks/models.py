"""A long prompt through a whole gated delta model on a GPU, beside stock transformers, by docs/models-speed.md.

Each contender has a process of its own. They compile together, on stand-in weights, and are then timed one at a time.
"""

import argparse
import gc
import importlib.metadata
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import RESULTS, among_recorded, write_results
from benchmarks.turns import Turns
from nibtile.bench.peers import gdn as gdn_peers
from nibtile.bench.timing import check_error, relative_error

MODEL, PROMPT, NEW_TOKENS = "Qwen3.5-9B", 8192, 256
WORST_LOGIT_ERROR = 0.1  # between two bf16 runs through 32 random layers


@dataclass(frozen=True)
class Contender:
    group: str
    side: str
    route: str


CONTENDERS = [
    Contender("delta", side, route)
    for route in ("eager", "compiled graph")
    for side in ("stock", "stock with fla", "nibtile")
]


def prefilling(contender: Contender, model: Any, prompt: Tensor) -> Callable[[], tuple[float, Tensor]]:
    """Sets up. The result gives prompt tokens a second and the last logits."""
    from transformers import StaticCache

    def eager() -> Tensor:
        cache = StaticCache(config=model.config, max_cache_len=len(prompt) + NEW_TOKENS)
        return model(prompt[None], past_key_values=cache, logits_to_keep=1).logits

    run = eager
    if contender.route != "eager":
        # torch 2.11 tells all compiled code that it is being exported, and transformers then avoids its fast paths.
        for name in "models.qwen3_5.modeling_qwen3_5", "integrations.hub_kernels":
            vars(sys.modules[f"transformers.{name}"])["is_torchdynamo_exporting"] = lambda: False
        # Stock's rule unrolls into thousands of kernels. With no cache, like layers share one compilation of them.
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        options = {"attention_mask": dict.fromkeys(model.config.layer_types), "use_cache": False, "logits_to_keep": 1}
        model(prompt[None], **options)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = model(prompt[None], **options).logits

        def run() -> Tensor:
            graph.replay()
            return logits

    def timed() -> tuple[float, Tensor]:
        seconds = []
        for _ in range(7):
            start = time.perf_counter()
            last = run().cpu()
            seconds.append(time.perf_counter() - start)
        return len(prompt) / statistics.median(seconds), last

    run()
    return timed


def logit_error(model: Any, prompt: Tensor, logits: Tensor) -> float:
    from nibtile import hf

    hf.restore(model)
    with torch.compiler.set_stance("force_eager"):
        return relative_error(logits, model(prompt[None], logits_to_keep=1, use_cache=False).logits.double().cpu())


@torch.no_grad()
def contend(contender: Contender, layers: int | None, turns: Turns, index: int, rows: Any) -> None:
    if contender.side != "stock with fla":
        sys.modules["fla"] = None  # type: ignore[assignment]
    from benchmarks import random_models
    from nibtile import hf
    from nibtile.hf.logs import quieten

    quieten(keep_progress=False)
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    try:
        model = random_models.with_shared_weights(random_models.config_of(MODEL, layers), "cuda")
        if contender.side == "nibtile":
            hf.accelerate(model)
        prompt = torch.randint(100, 30000, (PROMPT,), generator=torch.Generator().manual_seed(0)).cuda()
        prefilling(contender, model, prompt)  # which only compiles
        free_memory()
        turns.take(index)
        random_models.unshare(model)
        if contender.side == "stock with fla":
            assert "fla.ops.gated_delta_rule" in sys.modules, "transformers did not find flash-linear-attention"
            gdn_peers.forget_tuning()  # it first tuned itself on a busy card
        free_memory()
        torch.cuda.reset_peak_memory_stats()
        timed = prefilling(contender, model, prompt)
        time.sleep(1)  # see the harness's rest
        speed, output = timed()
        row = vars(contender) | {"model": MODEL, "prompt": PROMPT, "tokens_per_second": round(speed, 1)}
        row["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        row["reserved_gb"] = round(torch.cuda.max_memory_reserved() / 1e9, 2)
        del timed
        free_memory()
        row["error"] = error = round(logit_error(model, prompt, output), 4)
        print(row, flush=True)
        check_error(contender.side, error, MODEL, (PROMPT,), WORST_LOGIT_ERROR)
        rows.append(row)
    except Exception:  # the others are still worth their time
        print(contender, traceback.format_exc()[-1500:], flush=True)
    turns.take(index)
    sys.stdout.flush()
    os._exit(0)  # the next turn starts when this one's memory is free


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run_all(layers: int | None) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        rows, turns = manager.list(), Turns(context, len(CONTENDERS))
        workers = [
            context.Process(target=contend, args=(each, layers, turns, index, rows))
            for index, each in enumerate(CONTENDERS)
        ]
        for worker in workers:
            worker.start()
        for index, worker in enumerate(workers):
            turns.give(index)
            worker.join()
        return list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a whole model's long prompt. It needs 80 GB on the GPU.")
    parser.add_argument("--layers", type=int, help="cut every model to this many layers, and record nothing")
    parser.add_argument("--out", type=Path, default=RESULTS / "models.json", help="the file whose rows are replaced")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found; `python -m benchmarks.cpu_speed` measures the CPU")
    facts = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    facts |= {name: importlib.metadata.version(name) for name in ("triton", "transformers")}
    rows = run_all(options.layers)
    if options.layers is None:
        write_results(options.out, facts, among_recorded(options.out, facts, rows, ("group", "side", "route")))


if __name__ == "__main__":
    main()
