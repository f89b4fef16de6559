"""Whole models on a GPU, beside stock transformers, by the method of docs/performance.md.

Each contender has a process of its own. Those of a stage load and compile together, and are then timed one at a time.
"""

import argparse
import importlib.metadata
import multiprocessing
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
    side: str  # "stock", "stock with fla" or "nibtile"
    route: str  # decode: "generate", "graph" or "compiled graph"; prefill: "eager" or "compiled graph"
    attention: str | None = None  # None is the side's own choice
    experts: str | None = None


STAGES = [
    [
        Contender("dense", "stock", "generate"),
        Contender("dense", "stock", "compiled graph", "sdpa"),
        Contender("dense", "stock", "compiled graph", "eager"),
        Contender("dense", "nibtile", "generate"),
        Contender("dense", "nibtile", "graph"),
        Contender("dense", "nibtile", "compiled graph"),
    ],
]


def load(contender: Contender, room: Path, layers: int | None) -> Any:
    from benchmarks import random_models
    from nibtile import hf

    name = CASES[contender.group][0]
    options = {"attn_implementation": contender.attention} if contender.attention else {}
    if contender.side == "nibtile" and contender.group in ("dense", "experts"):
        fp4 = "nvfp4" if contender.group == "dense" else None
        return hf.from_pretrained(room / name, fp4=fp4, device_map="cuda", **options)
    model = random_models.on_the_gpu(random_models.config_of(name, layers), **options)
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

    is_own = contender.side == "nibtile" and contender.attention is None
    stream = Stream(model, prompt, NEW_TOKENS, Sampling(), compile="compiled" in contender.route, own_attention=is_own)
    steps = iter(stream)
    tokens = list(islice(steps, 1))
    if contender.experts:  # as `generate` does, only after the prompt
        model.set_experts_implementation(contender.experts)
    tokens += islice(steps, 3)
    assert "CUDA graph" in stream.mode, stream.mode

    def finish() -> tuple[float, Tensor]:
        tokens.extend(islice(steps, UNTIMED - len(tokens)))
        start = time.perf_counter()
        tokens.extend(steps)
        return (NEW_TOKENS - UNTIMED) / (time.perf_counter() - start), prompt.new_tensor(tokens)

    return finish


def shortfall(contender: Contender, model: Any, prompt: Tensor, tokens: Tensor) -> float:
    """How far the chosen tokens' logits are below the largest, in standard deviations, by one uncached pass of stock."""
    from nibtile import hf

    hf.restore(model)
    if contender.experts:
        model.set_experts_implementation("grouped_mm")
    if contender.attention:
        model.set_attn_implementation("sdpa")
    logits = (
        model(torch.cat([prompt, tokens[:-1]])[None], logits_to_keep=len(tokens), use_cache=False).logits[0].float()
    )
    return ((logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]) / logits.std(1)).mean().item()


def prefilling(contender: Contender, model: Any, prompt: Tensor) -> Callable[[], tuple[float, Tensor]]:
    """Sets up. The result gives prompt tokens a second and the last logits."""
    from transformers import StaticCache

    def eager() -> Tensor:
        cache = StaticCache(config=model.config, max_cache_len=len(prompt) + NEW_TOKENS)
        return model(prompt[None], past_key_values=cache, logits_to_keep=1).logits

    run = eager
    if contender.route != "eager":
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


def logit_error(contender: Contender, model: Any, prompt: Tensor, logits: Tensor) -> float:
    from nibtile import hf

    hf.restore(model)
    with torch.compiler.set_stance("force_eager"):
        return relative_error(logits, model(prompt[None], logits_to_keep=1, use_cache=False).logits.double().cpu())


@torch.no_grad()
def contend(contender: Contender, room: Path, layers: int | None, ready: Any, turn: Any, rows: Any) -> None:
    if contender.side != "stock with fla":
        sys.modules["fla"] = None  # type: ignore[assignment]
    from nibtile.hf.logs import quieten

    quieten(keep_progress=False)
    name, length = CASES[contender.group]
    is_prefill, has_waited = contender.group == "delta", False
    try:
        if contender.group == "experts":
            torch.cuda.set_per_process_memory_fraction(SMALL_CARD_BYTES / torch.cuda.mem_get_info()[1])
        times = [time.perf_counter()]
        model = load(contender, room, layers)
        times.append(time.perf_counter())
        prompt = torch.randint(100, 30000, (length,), generator=torch.Generator().manual_seed(0)).cuda()
        timed = (prefilling if is_prefill else decoding)(contender, model, prompt)
        torch.cuda.synchronize()
        times.append(time.perf_counter())
        peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        has_waited = True
        ready.wait()
        with turn:
            time.sleep(0.5)
            speed, output = timed()
            torch.cuda.set_per_process_memory_fraction(1.0)
            error = (logit_error if is_prefill else shortfall)(contender, model, prompt, output)
            torch.cuda.empty_cache()
        row = vars(contender) | {"model": name, "prompt": length, "tokens_per_second": round(speed, 1)}
        row |= {"peak_gb": round(peak / 1e9, 2), "reserved_gb": round(reserved / 1e9, 2), "error": round(error, 4)}
        row |= {"load_s": round(times[1] - times[0], 1), "set_up_s": round(times[2] - times[1], 1)}
        print(row, flush=True)
        check_error(contender.side, error, name, (length,), WORST_LOGIT_ERROR if is_prefill else WORST_SHORTFALL)
        rows.append(row)
    except Exception:  # the others are still worth their time
        print(contender, traceback.format_exc()[-1500:], flush=True)
        if not has_waited:
            ready.wait()


def run_stage(stage: list[Contender], room: Path, layers: int | None) -> list[dict[str, Any]]:
    from benchmarks import random_models

    for name in {
        CASES[each.group][0] for each in stage if each.side == "nibtile" and each.group in ("dense", "experts")
    }:
        if not (room / name).exists():
            random_models.write_checkpoint(random_models.config_of(name, layers), room / name)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        shared = manager.Barrier(len(stage)), manager.Lock(), manager.list()
        workers = [context.Process(target=contend, args=(each, room, layers, *shared)) for each in stage]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return sorted(shared[2], key=lambda row: stage.index(Contender(*list(row.values())[:5])))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole models. It needs 80 GB on the GPU, and 30 GB of disk.")
    parser.add_argument("--group", action="append", choices=list(CASES), help="only this group")
    parser.add_argument("--layers", type=int, help="cut every model to this many layers, and record nothing")
    parser.add_argument("--out", type=Path, default=RESULTS / "models.json", help="the file whose groups are replaced")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found; `python -m benchmarks.small_model` measures the CPU")
    facts = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    facts |= {name: importlib.metadata.version(name) for name in ("triton", "transformers")}
    rows = []
    with tempfile.TemporaryDirectory() as room:
        for stage in STAGES:
            if stage := [each for each in stage if options.group is None or each.group in options.group]:
                rows += run_stage(stage, Path(room), options.layers)
                if options.layers is None:
                    write_results(options.out, facts, among_recorded(options.out, facts, rows))


if __name__ == "__main__":
    main()
