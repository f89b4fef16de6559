"""Plain `generate` on a GPU, beside stock transformers and vLLM, by the method of docs/models-speed.md."""

import argparse
import gc
import importlib.metadata
import importlib.util
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import random_models
from benchmarks.harness import RESULTS, among_recorded, with_recorded_peers, write_results
from nibtile import hf
from nibtile.hf.generation.entry import generate_and_tell
from nibtile.hf.logs import quieten

NEW_TOKENS, STOCK_TOKENS, UNTIMED, FIRST_TOKENS = 256, 12, 4, 9
WORST_SHORTFALL = 0.2  # a token chosen by chance falls about 4 short
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 50, "top_p": 0.9}  # Llama 3.1's own settings


class Model(NamedTuple):
    shape: str
    format: str
    sizes: list[tuple[int, int]]  # batches and prompts


MODELS = {
    "llama": Model("Llama-3.1-8B", "nvfp4", [(1, 512), (16, 512)]),
    "deepseek": Model("DeepSeek-V2-Lite", "nvfp4", [(1, 512), (1, 16384), (16, 512)]),
    "gpt-oss": Model("gpt-oss-20b", "mxfp4", [(1, 512), (16, 512)]),
    "qwen": Model("Qwen3.5-9B", "nvfp4", [(1, 512), (16, 512)]),
    "kimi": Model("Kimi-Linear, eight layers", "nvfp4", [(1, 512), (16, 512)]),
    "phi": Model("Phi-3-mini", "nvfp4", [(1, 512)]),
    "starcoder": Model("StarCoder2-3B", "nvfp4", [(1, 512)]),
}
CAPTURED = "phi", "starcoder"  # They have no fused step, and are timed only beside transformers.


class Clock:
    """A streamer for `generate`, which notes when the prompt and each token come."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.no_grad()
def shortfall(model: Any, prompt: Tensor, tokens: Tensor) -> float:
    """How many standard deviations the tokens' logits are below the largest, by one uncached pass of stock."""
    hf.restore(model)
    ids = torch.cat([prompt, tokens[:-1]])[None]
    logits = model(ids, logits_to_keep=len(tokens), use_cache=False).logits[0].float()
    return ((logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]) / logits.std(1)).mean().item()


def prompts(batch: int, length: int) -> Tensor:
    return torch.randint(100, 30000, (batch, length), generator=torch.Generator().manual_seed(0)).cuda()


def step_micros(model: Any, ids: Tensor, count: int, **options: Any) -> tuple[float, Tensor]:
    """The mean of two calls after a first, and the last row's tokens."""
    options, found = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(ids)} | options, []
    for _ in range(3):
        out = model.generate(ids, max_new_tokens=count, streamer=(clock := Clock()), **options)
        found.append((clock.times[-1] - clock.times[UNTIMED]) / (count - UNTIMED))
    return round(1e6 * statistics.mean(found[1:]), 1), out[-1, ids.shape[1] :]


def first_token_micros(model: Any, ids: Tensor, count: int) -> tuple[float, Tensor]:
    """From the call until the streamer has it. Later tokens only serve the check."""
    options, found = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(ids)}, []
    for _ in range(FIRST_TOKENS + 2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        out = model.generate(ids, max_new_tokens=count, streamer=(clock := Clock()), **options)
        found.append(clock.times[1] - start)
    return round(1e6 * statistics.median(found[2:])), out[0, ids.shape[1] :]


def rows_for(name: str, layers: int | None, with_stock: bool) -> Iterator[dict[str, Any]]:
    """One model is stock, then accelerated, and then in FP4."""
    shape, format, sizes = MODELS[name]
    model, stock = random_models.on_a_gpu(random_models.config_of(shape, layers)), dict[object, dict[str, float]]()
    if with_stock:
        stock = {each: {"stock": step_micros(model, prompts(*each), STOCK_TOKENS)[0]} for each in sizes}
        stock["first"] = {"stock": first_token_micros(model, prompts(1, 512), 2)[0]}

    def row(group: str, ids: Tensor, micros: float, tokens: Tensor | None, peers: object) -> dict[str, Any]:
        found = {
            "group": group,
            "case": [name, weights, *ids.shape],
            "us": micros,
            "peers": stock.get(peers, {}).copy(),
        }
        found["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        if tokens is not None:
            found["error"] = round(shortfall(model, ids[-1], tokens), 4)
            hf.accelerate(model)
        torch.cuda.reset_peak_memory_stats()
        return found

    for weights in [format] if name == "gpt-oss" else ["bf16", format]:
        if weights != "bf16":
            random_models.quantize(model, format)
        hf.accelerate(model)
        assert generate_and_tell(model, prompts(1, 512), max_new_tokens=2)[1] == "in a CUDA graph"
        torch.cuda.reset_peak_memory_stats()
        for size in sizes:
            yield row("decode", ids := prompts(*size), *step_micros(model, ids, NEW_TOKENS), size)
        yield row("first_token", ids := prompts(1, 512), *first_token_micros(model, ids, 16), "first")
    if name == "llama":
        import peft

        # Drawn tokens fall short by design, so the tests check them.
        yield row("sampling", ids, step_micros(model, ids, NEW_TOKENS, **SAMPLING)[0], None, None)
        adapters = peft.LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(model, adapters).eval()
        yield row("lora", ids, *step_micros(model, ids, NEW_TOKENS), None)


def served_micros(names: list[str], layers: int | None) -> dict[tuple[Any, ...], float]:
    """Plain vLLM's steps, by model, weights, batch and prompt."""
    from benchmarks.peers.vllm import Engine

    engines, found = {}, {}
    for name in [each for each in names if each not in CAPTURED]:
        shape, format, sizes = MODELS[name]
        batches, lengths = (sorted(set(each)) for each in zip(*sizes, strict=True))
        engines[name] = Engine(False, shape, format, batches, lengths[-1], 6 if name == "qwen" else 3, layers)
    for name, engine in engines.items():
        for size in MODELS[name].sizes:
            engine("warm", *size)
    for name, engine in engines.items():
        found |= {(name, MODELS[name].format, *size): engine("step", *size)[0] for size in MODELS[name].sizes}
        engine.close()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description="Time plain generate. It needs 80 GB on the GPU.")
    parser.add_argument("--model", action="append", choices=list(MODELS), help="only this model")
    parser.add_argument("--no-peers", action="store_true", help="time only nibtile")
    parser.add_argument("--layers", type=int, help="cut every model to this many layers, and record nothing")
    parser.add_argument("--out", type=Path, default=RESULTS / "generate.json", help="the file whose rows are replaced")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found; `python -m benchmarks.cpu` measures the CPU")
    quieten(keep_progress=False)
    names, peers = options.model or list(MODELS), {}
    facts: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    facts |= {name: importlib.metadata.version(name) for name in ("triton", "transformers")}
    if options.layers is None:  # Short models have the same kernels, which so compile side by side.
        command = [sys.executable, "-m", "benchmarks.generate", "--no-peers", "--layers=4", "--model"]
        for worker in [subprocess.Popen([*command, each], stdout=subprocess.DEVNULL) for each in names]:
            worker.wait()
    earlier = among_recorded(options.out, facts, [], ("model",))  # vLLM's times stay where it is not installed
    served = {tuple(row["case"]): row["peers"]["vllm"] for row in earlier if "vllm" in row["peers"]}
    if not options.no_peers and importlib.util.find_spec("vllm"):
        from benchmarks.peers import vllm

        served, peers["vllm"] = served_micros(names, options.layers), vllm.version()
    facts["peers"] = with_recorded_peers(options.out, peers)
    records, wrong = options.layers is None and not options.no_peers, []
    for name in names:  # Each is recorded as it ends, so that a later one's failure loses nothing.
        rows = []
        for row in rows_for(name, options.layers, not options.no_peers):
            if row["group"] == "decode" and (case := tuple(row["case"])) in served:
                row["peers"]["vllm"] = served[case]
            print(row, flush=True)
            (rows if row.get("error", 0) <= WORST_SHORTFALL else wrong).append(row)
        gc.collect()
        torch.cuda.empty_cache()
        if records:
            rows = among_recorded(options.out, facts, [row | {"model": name} for row in rows], ("model",))
            write_results(options.out, facts, rows)
    if wrong:
        sys.exit(f"these rows' tokens are wrong, so they are not recorded: {wrong}")


if __name__ == "__main__":
    main()
