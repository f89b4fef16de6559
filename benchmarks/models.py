"""Whole models on a GPU, beside stock transformers, by the method of docs/models-speed.md.

Each contender has a process of its own. Those of a stage compile together, the bf16 ones on stand-in weights,
and are then timed one at a time.
"""

import argparse
import gc
import importlib.metadata
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import RESULTS, among_recorded, check_error, relative_error, write_results
from benchmarks.peers import gdn as gdn_peers
from benchmarks.turns import Turns

NEW_TOKENS, UNTIMED = 256, 16
WORST_SHORTFALL = 0.2  # a token chosen by chance falls about 4 short
WORST_LOGIT_ERROR = 0.1  # between two bf16 runs through 32 random layers
SMALL_CARD_BYTES = 15 * 10**9  # 16 GB, less what CUDA takes for itself
CASES = {  # the model, and its prompt's tokens
    "dense": ("Llama-3.1-8B", 128),
    "latent": ("DeepSeek-V2-Lite", 16384),
    "delta": ("Qwen3.5-9B", 8192),
    "experts": ("gpt-oss-20b", 2048),
}


@dataclass(frozen=True)
class Contender:
    group: str
    side: str  # "stock", "stock with fla", "nibtile" or "nibtile, FP4"
    route: str  # decode: "generate", "graph" or "compiled graph"; prefill: "eager" or "compiled graph"


_DELTA_SIDES = "stock", "stock with fla", "nibtile"
STAGES = [  # each fits 80 GB
    [
        *(Contender("dense", "stock", route) for route in ("generate", "compiled graph")),
        *(Contender("dense", "nibtile, FP4", route) for route in ("generate", "graph", "compiled graph")),
        Contender("experts", "nibtile, FP4", "graph"),
        *(Contender("delta", side, "eager") for side in _DELTA_SIDES),
    ],
    [
        *(
            Contender("latent", side, route)
            for side in ("stock", "nibtile")
            for route in ("generate", "compiled graph")
        ),
        Contender("latent", "nibtile, FP4", "compiled graph"),
        *(Contender("delta", side, "compiled graph") for side in _DELTA_SIDES),
    ],
]


def load(contender: Contender, room: Path, layers: int | None) -> Any:
    from filelock import FileLock

    from benchmarks import random_models
    from nibtile import hf

    name = CASES[contender.group][0]
    config = random_models.config_of(name, layers)
    if "FP4" in contender.side:
        with FileLock(room / f"{name}.lock"):
            if not (room / name).exists():
                random_models.write_checkpoint(config, room / name, "cuda")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return hf.from_pretrained(room / name, fp4=None if contender.group == "experts" else "nvfp4", device_map="cuda")
    # Compiled, "eager" attention decodes no slower than "sdpa". `generate` could not read a long prompt with it.
    is_eager = contender.side == "stock" and contender.route == "compiled graph" and contender.group != "delta"
    model = random_models.with_shared_weights(config, "cuda", attn_implementation="eager" if is_eager else "sdpa")
    if contender.side == "nibtile":
        hf.accelerate(model)
    return model


class Clock:
    """A streamer for `generate`, which notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def decoding(contender: Contender, model: Any, prompt: Tensor) -> Callable[[], tuple[float, Tensor]]:
    """Sets up. The result times the steps, and gives tokens a second and the tokens."""
    from nibtile.hf.generation.stream import Sampling, Stream

    if contender.route == "generate":

        def generate() -> tuple[float, Tensor]:
            clock, options = Clock(), {"do_sample": False, "eos_token_id": None, "cache_implementation": "static"}
            out = model.generate(prompt[None], max_new_tokens=NEW_TOKENS, streamer=clock, **options)
            times = clock.times[UNTIMED:]
            return (len(times) - 1) / (times[-1] - times[0]), out[0, len(prompt) :]

        generate()
        return generate

    options = {"compile": "compiled" in contender.route, "own_attention": contender.side != "stock"}
    steps = iter(stream := Stream(model, prompt, NEW_TOKENS, Sampling(), **options))
    tokens = list(islice(steps, 4))
    assert "CUDA graph" in stream.mode, stream.mode

    def finish() -> tuple[float, Tensor]:
        tokens.extend(islice(steps, UNTIMED - len(tokens)))
        start = time.perf_counter()
        tokens.extend(steps)
        return (NEW_TOKENS - UNTIMED) / (time.perf_counter() - start), prompt.new_tensor(tokens)

    return finish


def shortfall(model: Any, prompt: Tensor, tokens: Tensor) -> float:
    """How many standard deviations the tokens' logits are below the largest, by one uncached pass of stock."""
    from nibtile import hf

    hf.restore(model)
    ids = torch.cat([prompt, tokens[:-1]])[None]
    logits = model(ids, logits_to_keep=len(tokens), use_cache=False).logits[0].float()
    return ((logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]) / logits.std(1)).mean().item()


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
def contend(contender: Contender, room: Path, layers: int | None, turns: Turns, index: int, rows: Any) -> None:
    if contender.side != "stock with fla":
        sys.modules["fla"] = None  # type: ignore[assignment]
    from benchmarks.random_models import unshare
    from nibtile.hf.logs import quieten

    quieten(keep_progress=False)
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    name, length = CASES[contender.group]
    is_prefill = contender.group == "delta"
    try:
        if contender.route == "compiled graph" and not is_prefill:  # the loop's compiler tunes every kernel
            turns.tune_on_an_idle_card()
        if contender.group == "experts":
            torch.cuda.set_per_process_memory_fraction(SMALL_CARD_BYTES / torch.cuda.mem_get_info()[1])
        start, set_up = time.perf_counter(), prefilling if is_prefill else decoding
        model = load(contender, room, layers)
        prompt = torch.randint(100, 30000, (length,), generator=torch.Generator().manual_seed(0)).cuda()
        timed = set_up(contender, model, prompt)
        if contender.side == "stock with fla":
            assert "fla.ops.gated_delta_rule" in sys.modules, "transformers did not find flash-linear-attention"
        if "FP4" not in contender.side:  # that only compiled
            del timed
        free_memory()
        print(f"{contender} is ready after {time.perf_counter() - start:.0f} s", flush=True)
        turns.take(index)
        if "FP4" not in contender.side:
            unshare(model)
            if contender.side == "stock with fla":  # it first tuned itself on a busy card
                gdn_peers.forget_tuning()
            free_memory()
            torch.cuda.reset_peak_memory_stats()
            timed = set_up(contender, model, prompt)
        time.sleep(1)  # see the harness's rest
        speed, output = timed()
        row = vars(contender) | {"model": name, "prompt": length, "tokens_per_second": round(speed, 1)}
        row["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        row["reserved_gb"] = round(torch.cuda.max_memory_reserved() / 1e9, 2)
        del timed
        free_memory()
        torch.cuda.set_per_process_memory_fraction(1.0)
        if contender.side == "stock" and not is_prefill:
            model.set_attn_implementation("sdpa")
        row["error"] = error = round((logit_error if is_prefill else shortfall)(model, prompt, output), 4)
        print(row, flush=True)
        check_error(contender.side, error, name, (length,), WORST_LOGIT_ERROR if is_prefill else WORST_SHORTFALL)
        rows.append(row)
    except Exception:  # the others are still worth their time
        print(contender, traceback.format_exc()[-1500:], flush=True)
    turns.take(index)
    sys.stdout.flush()
    os._exit(0)  # the next turn starts when this one's memory is free


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run_stage(stage: list[Contender], layers: int | None) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, tempfile.TemporaryDirectory() as room:
        rows, turns = manager.list(), Turns(context, len(stage))
        workers = [
            context.Process(target=contend, args=(each, Path(room), layers, turns, index, rows))
            for index, each in enumerate(stage)
        ]
        for worker in workers:
            worker.start()
        for index, worker in enumerate(workers):
            turns.give(index)
            worker.join()
        return list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole models. It needs 80 GB on the GPU, and 32 GB of disk.")
    parser.add_argument("--stage", type=int, choices=range(len(STAGES)), help="only this stage")
    parser.add_argument("--group", action="append", choices=list(CASES), help="only this group")
    parser.add_argument("--layers", type=int, help="cut every model to this many layers, and record nothing")
    parser.add_argument("--out", type=Path, default=RESULTS / "models.json", help="the file whose rows are replaced")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found; `python -m benchmarks.small_model` measures the CPU")
    facts = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    facts |= {name: importlib.metadata.version(name) for name in ("triton", "transformers")}
    for stage in STAGES if options.stage is None else [STAGES[options.stage]]:
        if stage := [each for each in stage if options.group is None or each.group in options.group]:
            rows = run_stage(stage, options.layers)
            if options.layers is None:
                write_results(options.out, facts, among_recorded(options.out, facts, rows, ("group", "side", "route")))


if __name__ == "__main__":
    main()
