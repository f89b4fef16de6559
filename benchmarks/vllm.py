"""vLLM with and without the plugin, by the method of docs/vllm.md."""

import argparse
import importlib.metadata
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.generate import MODELS as GENERATED
from benchmarks.generate import WORST_SHORTFALL, Model
from benchmarks.harness import RESULTS, among_recorded, write_results
from benchmarks.peers import vllm

BATCHES, PROMPT, LONG_PROMPT = [1, 16, 128], 512, 8192
MODELS = GENERATED | dict.fromkeys(["v3.2", "v3.2-fp8"], Model("DeepSeek-V3.2, three layers", "bf16", []))
MODELS["kimi"] = MODELS["kimi"]._replace(format="bf16")  # The plugin takes none of its FP4 layers.


class Sizes(NamedTuple):
    cache_gib: int
    steps: tuple[tuple[int, int], ...] = tuple((batch, PROMPT) for batch in BATCHES)
    cache_dtype: str = "auto"


SIZES = {
    "llama": Sizes(13),
    "deepseek": Sizes(4, (*Sizes(0).steps, (1, 16384))),
    "gpt-oss": Sizes(6),
    "qwen": Sizes(20),
    "kimi": Sizes(6),
    "v3.2": Sizes(3, ((1, 32768), (16, 32768))),
    "v3.2-fp8": Sizes(3, ((1, 32768), (16, 32768), (128, 4096)), "fp8_ds_mla"),
}


def start(name: str, layers: int | None) -> list[vllm.Engine]:
    """With the plugin, and without. They draw the same weights."""
    (shape, format, _), (cache_gib, steps, cache_dtype) = MODELS[name], SIZES[name]
    longest = max(LONG_PROMPT, *(length for _, length in steps))
    settings = shape, format, BATCHES, longest, cache_gib, layers, cache_dtype
    return [vllm.Engine(with_plugin, *settings) for with_plugin in (True, False)]


def warm(name: str, engines: list[vllm.Engine]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: [each("warm", *size) for size in ((1, LONG_PROMPT), *SIZES[name].steps)], engines))


def rows_for(name: str, ours: vllm.Engine, plain: vllm.Engine) -> Iterator[dict[str, Any]]:
    cases = [("decode", "step", size) for size in SIZES[name].steps]
    cases += [("first_token", "first_token", (1, length)) for length in (PROMPT, 2048, LONG_PROMPT)]
    row: dict[str, Any] = {"model": name}
    yield row | {
        "group": "footprint",
        "case": [name, MODELS[name].format],
        **ours("footprint"),
        "plain": plain("footprint"),
    }
    for group, method, size in cases:
        (micros, *tokens), theirs = ours(method, *size), plain(method, *size)[0]
        found = {"us": micros, "peers": {"vllm": theirs}, "error": plain("shortfall", *tokens)}
        yield row | {"group": group, "case": [name, MODELS[name].format, *size]} | found


def print_profiles(name: str, engines: list[vllm.Engine]) -> None:
    """Last, since the profiler leaves launches slower."""
    for batch in BATCHES[:2]:
        for side, engine in zip(("with", "without"), engines, strict=True):
            print(f"{name} at batch {batch}, {side} the plugin", *engine("profile", batch, PROMPT), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time vLLM with and without the plugin. It needs 80 GB on the GPU.")
    parser.add_argument("--model", action="append", choices=list(SIZES), help="only this model")
    parser.add_argument("--layers", type=int, help="cut every model to this many layers, and record nothing")
    parser.add_argument("--profile", action="store_true", help="also list each step's kernels")
    parser.add_argument("--out", type=Path, default=RESULTS / "vllm.json", help="the file whose rows are replaced")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found")
    facts: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    facts |= {"triton": importlib.metadata.version("triton"), "peers": {"vllm": vllm.version()}}
    wrong = []
    for name in options.model or SIZES:
        warm(name, engines := start(name, options.layers))
        rows = []
        for row in rows_for(name, *engines):
            print(row, flush=True)
            (rows if row.get("error", 0) <= WORST_SHORTFALL else wrong).append(row)
        if options.layers is None:
            write_results(options.out, facts, among_recorded(options.out, facts, rows, ("model",)))
        if options.profile:
            print_profiles(name, engines)
        with ThreadPoolExecutor() as pool:
            list(pool.map(vllm.Engine.close, engines))
    if wrong:
        sys.exit(f"these rows' tokens are wrong, so they are not recorded: {wrong}")


if __name__ == "__main__":
    main()
