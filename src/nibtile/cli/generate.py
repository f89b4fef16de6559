"""`nibtile generate`: stream a model's answer."""

import math
import sys
from typing import Annotated, Any

import torch
import typer

from nibtile.cli import models


@models.ending_cleanly()
def generate(
    name: models.Model,
    prompt_text: Annotated[str, typer.Argument(metavar="PROMPT")],
    fp4: models.Fp4 = None,
    rule: models.Rule = None,
    device_name: models.Device = None,
    revision: models.Revision = None,
    trust_remote_code: models.Trust = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, max=2**30, metavar="N")] = 256,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt itself, with no chat template.")] = False,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Draw from the likeliest tokens with this much chance.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="For the draws.")] = None,
    compile: Annotated[bool, typer.Option("--compile", help="On a GPU, start later and decode faster.")] = False,
) -> None:
    """Stream a model's answer to a prompt, and print its speed and peak memory."""
    from nibtile.checkpoint.hub import locate
    from nibtile.hf import from_pretrained
    from nibtile.hf.fp4.plan import check_recipe
    from nibtile.hf.fp4.source import load_tokenizer
    from nibtile.hf.generation import text
    from nibtile.hf.generation.stream import Sampling, Stream

    if not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature is {temperature}, but must be finite and not negative")
    if not 0 < top_p <= 1:
        raise ValueError(f"--top-p is {top_p}, but must be above 0 and at most 1")
    format = None if fp4 is None else fp4.value
    check_recipe(format, rule)
    device, folder = models.device_of(device_name), locate(name, revision=revision)
    tokenizer = load_tokenizer(folder, trust_remote_code)
    prompt = text.encode(tokenizer, prompt_text, raw)
    model = from_pretrained(folder, fp4=format, rule=rule, device_map=device, trust_remote_code=trust_remote_code)
    most = text.room_after(model, prompt, max_new_tokens)
    torch.seed() if seed is None else torch.manual_seed(seed % 2**64)

    stream = Stream(model, prompt, most, Sampling(temperature, top_p), compile=compile)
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
