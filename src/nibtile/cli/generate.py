"""`nibtile generate`: stream a model's answer."""

import argparse
import math
import sys
from typing import Any

import torch

from nibtile.cli import models

SUMMARY = "stream a model's answer to a prompt, and print its speed and peak memory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, None)
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument(
        "--max-new-tokens", type=models.up_to(2**30), default=256, metavar="N", help="(default: %(default)s)"
    )
    parser.add_argument("--raw", action="store_true", help="continue the prompt itself, with no chat template")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=1.0, help="draw from the likeliest tokens with this much chance")
    parser.add_argument("--seed", type=int, help="for the draws")
    parser.add_argument("--compile", action="store_true", help="on a GPU, start more slowly and then decode faster")


def run(options: argparse.Namespace) -> None:
    from nibtile.checkpoint.hub import locate
    from nibtile.hf import from_pretrained
    from nibtile.hf.fp4.plan import check_recipe
    from nibtile.hf.fp4.source import load_tokenizer
    from nibtile.hf.generation import text
    from nibtile.hf.generation.stream import Sampling, Stream

    if not 0 <= options.temperature < math.inf:
        raise ValueError(f"--temperature is {options.temperature}, but must be finite and not negative")
    if not 0 < options.top_p <= 1:
        raise ValueError(f"--top-p is {options.top_p}, but must be above 0 and at most 1")
    check_recipe(options.fp4, options.rule)
    device, folder = models.device_of(options), locate(options.model, revision=options.revision)
    tokenizer = load_tokenizer(folder, options.trust_remote_code)
    prompt = text.encode(tokenizer, options.prompt, options.raw)
    model = from_pretrained(
        folder, fp4=options.fp4, rule=options.rule, device_map=device, trust_remote_code=options.trust_remote_code
    )
    most = text.room_after(model, prompt, options.max_new_tokens)
    torch.seed() if options.seed is None else torch.manual_seed(options.seed % 2**64)

    stream = Stream(model, prompt, most, Sampling(options.temperature, options.top_p), compile=options.compile)
    count = 0
    for piece in text.pieces(tokenizer, prompt, stream, text.end_tokens(model, tokenizer)):
        # A terminal that lacks a character gets its escape.
        encoding = sys.stdout.encoding or "utf-8"
        print(piece.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
        count += 1
    print(flush=True)
    _report(stream, len(prompt), count, device)


def _report(stream: Any, prompt_tokens: int, count: int, device: torch.device) -> None:
    speed = "too few to time" if stream.tokens_per_second is None else f"{stream.tokens_per_second:.1f} tokens/s"
    print(
        f"\n{prompt_tokens} prompt tokens in {stream.prompt_seconds:.2f} s; {count} new tokens, {speed} "
        f"({device}, {stream.mode}); peak memory {_peak_memory(device)}",
        file=sys.stderr,
    )


def _peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{models.size_in_words(torch.cuda.max_memory_reserved(device))} on the GPU"
    if sys.platform == "win32":
        import psutil

        peak = psutil.Process().memory_info().peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{models.size_in_words(peak)} in the process"
