"""The cpu tier beside torch, transformers and llama.cpp. The sides take turns, since a shared host's speed drifts."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import nibtile
from benchmarks import random_models
from benchmarks.cpu import record
from benchmarks.generate import WORST_SHORTFALL, Clock, shortfall
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.quality import MODELS
from nibtile import fp4, hf
from nibtile.audit.comparing import relative_error
from nibtile.fp4 import reference
from nibtile.nn import FP4Linear

Row = dict[str, Any]
Sides = Mapping[str, Callable[[], float]]  # each gives seconds, and "nibtile" comes first
ROUNDS = 5
ROTATED_BYTES = 2 * 10**8  # of each side's weights, which is far more than the last cache holds
PROMPT, LONG_PROMPT = 16, 256
DENSE = {"bf16": torch.bfloat16, "float32": torch.float32}


def in_turns(group: str, case: list[Any], sides: Sides, error: float, rounds: int = ROUNDS) -> Row:
    """Medians, after a round that warms up."""
    times = [[measure() for measure in sides.values()] for _ in range(1 + rounds)][1:]
    ours, *others = (round(statistics.median(each) * 1e6, 1) for each in zip(*times, strict=True))
    peers = dict(zip(list(sides)[1:], others, strict=True))
    print(row := {"group": group, "case": case, "us": ours, "error": round(error, 4), "peers": peers}, flush=True)
    return row


def seconds_each(calls: list[Callable[[], object]]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls)


def linear_rows(_: Path | None) -> Iterator[Row]:
    for n, k in (4096, 4096), (14336, 4096), (7168, 16384):
        dense = torch.randn(n, k) * 0.02
        weight = fp4.quantize(dense, "nvfp4")
        copies = {"nibtile": [fp4.pack(weight) for _ in range(1 + ROTATED_BYTES // weight.nbytes)]}
        for name, dtype in DENSE.items():
            copies[name] = [dense.to(dtype, copy=True) for _ in range(1 + ROTATED_BYTES // (n * k * dtype.itemsize))]
        for m in 1, 16, 512:
            x, sides = torch.randn(m, k).bfloat16(), {}
            for name, weights in copies.items():
                multiply = (
                    partial(torch.nn.functional.linear, x.to(DENSE[name])) if name in DENSE else partial(fp4.linear, x)
                )
                sides[name] = partial(
                    seconds_each, [partial(multiply, each) for each in weights[: 1 if m > 16 else None]]
                )
            last = fp4.FP4Tensor(weight.codes[-256:], weight.scales[-256:], "nvfp4", weight.global_scale)
            error = relative_error(fp4.linear(x, weight)[:, -256:], reference.linear(x, last))
            yield in_turns("linear", [m, n, k], sides, error, 3 if m > 16 else 3 * ROUNDS)


def prompt_of(length: int) -> Tensor:
    return torch.randint(100, 30000, (1, length), generator=torch.Generator().manual_seed(0))


def generate(model: Any, prompt: int, new: int, **options: Any) -> Tensor:
    return model.generate(prompt_of(prompt), max_new_tokens=new, eos_token_id=None, **options)[0]


def seconds_a_step(model: Any, new: int, prompt: int = PROMPT) -> float:
    """From the first token to the last, so the building of the fused step counts."""
    generate(model, prompt, 1 + new, streamer=(clock := Clock()))
    return (clock.times[-1] - clock.times[1]) / new


def error_of(model: Any, prompt: int = PROMPT) -> float:
    tokens = generate(model, prompt, 16)
    with torch.no_grad(), nibtile.use_tier("torch"):
        error = shortfall(model, tokens[:prompt], tokens[prompt:])
    hf.accelerate(model)
    assert error <= WORST_SHORTFALL, error
    return error


def beside_llama_cpp(name: str, model: Any, new: int, programs: Path | None) -> Iterator[Row]:
    model.lm_head = FP4Linear.from_linear(model.lm_head)
    decode = {"nibtile": partial(seconds_a_step, model, new)}
    prompt = {"nibtile": lambda: seconds_each([partial(generate, model, LONG_PROMPT, 1)]) / LONG_PROMPT}
    with tempfile.TemporaryDirectory() as room:
        if programs is not None:
            peer = LlamaCpp(programs, model.config, Path(room))
            decode["llama_cpp"] = partial(peer.seconds_a_token, new=new)
            prompt["llama_cpp"] = partial(peer.seconds_a_token, prompt=LONG_PROMPT)
        yield in_turns("generate", [name, "nvfp4-all"], decode, error_of(model))
        yield in_turns("prompt", [name, "nvfp4-all"], prompt, error_of(model, LONG_PROMPT), 3)


def generate_rows(programs: Path | None) -> Iterator[Row]:
    stock = transformers.AutoModelForCausalLM.from_pretrained
    models = {"nibtile": hf.from_pretrained(MODELS["smollm2-135m"], fp4="nvfp4")}
    models |= {name: stock(MODELS["smollm2-135m"], dtype=dtype) for name, dtype in DENSE.items()}
    sides = {name: partial(seconds_a_step, each, 128) for name, each in models.items()}
    yield in_turns("generate", ["smollm2-135m", "nvfp4"], sides, error_of(models["nibtile"]))
    yield from beside_llama_cpp("smollm2-135m", models["nibtile"], 128, programs)

    with tempfile.TemporaryDirectory() as room:
        random_models.write_checkpoint(random_models.config_of("Llama-3.2-1B", None), Path(room), "cpu")
        yield from beside_llama_cpp("llama-3.2-1b", hf.from_pretrained(room, fp4="nvfp4"), 128, programs)

    for name, shape in ("qwen", "Qwen3.5, width 2,048"), ("deepseek", "DeepSeek-V2-Lite"):
        with tempfile.TemporaryDirectory() as room:
            random_models.write_checkpoint(random_models.config_of(shape, 4), Path(room), "cpu")
            models = {"nibtile": hf.from_pretrained(room), "stock": stock(room)}
            sides = {side: partial(seconds_a_step, each, 32, 64) for side, each in models.items()}
            yield in_turns("generate", [name, "bf16"], sides, error_of(models["nibtile"]), 3)


GROUPS = {"linear": linear_rows, "generate": generate_rows}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", action="append", choices=GROUPS, help="only this group")
    parser.add_argument("--llama-cpp", type=Path, help="the folder with llama-bench and llama-quantize")
    options = parser.parse_args()
    for group in options.group or GROUPS:
        record(list(GROUPS[group](options.llama_cpp)))
