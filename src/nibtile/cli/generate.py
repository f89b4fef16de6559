"""`nibtile generate`: stream a model's answer."""

import math
import sys
import time
from typing import Annotated, Any

import torch
import typer

from nibtile.cli import models

_HOTTEST = 1e30  # With its reciprocal, this bounds the temperatures that float32 can divide by, and that change a draw.
_MOST_SCORES = 2**26  # in one pass of a prompt through "eager" attention, which holds them all
_UNTIMED = 2  # tokens: the first comes from the prompt, and the second waits for the step to be built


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
    compile: Annotated[bool, typer.Option("--compile", help="Compile a GPU model that takes no CUDA graph.")] = False,
) -> None:
    """Stream a model's answer to a prompt, and print its speed and peak memory."""
    from nibtile.checkpoint.hub import locate
    from nibtile.hf import from_pretrained
    from nibtile.hf.fp4.recipe import check_recipe
    from nibtile.hf.fp4.source import load_tokenizer
    from nibtile.hf.generation import text
    from nibtile.hf.generation.eligible import CAPTURED, is_of
    from nibtile.hf.generation.entry import generate_and_tell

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

    ends = text.end_tokens(model, tokenizer)
    model.generation_config = _settings(model, len(prompt), most, ends, temperature, top_p)  # and none of its own
    if compiles := compile and device.type == "cuda" and model._can_compile_fullgraph and not is_of(model, CAPTURED):
        model.generation_config.cache_implementation = "static"
    ids, printer = prompt[None].to(model.device), _Printer(text.Pieces(tokenizer, prompt, ends))
    mode = generate_and_tell(model, ids, attention_mask=torch.ones_like(ids), streamer=printer)[1]
    _report(printer.times, len(prompt), "compiled" if compiles else mode, device)


def _settings(model: Any, length: int, most: int, ends: set[int], temperature: float, top_p: float) -> Any:
    from transformers import GenerationConfig

    options: dict[str, Any] = {"eos_token_id": sorted(ends) or None, "pad_token_id": min(ends, default=None)}
    if temperature >= 1 / _HOTTEST:
        options |= {"do_sample": True, "temperature": min(temperature, _HOTTEST), "top_p": top_p, "top_k": 0}
    config = model.config.get_text_config()
    if config._attn_implementation == "eager" and hasattr(config, "num_attention_heads"):
        size = max(16, _MOST_SCORES // (config.num_attention_heads * length))
        options["prefill_chunk_size"] = size if size < length else None
    return GenerationConfig(max_new_tokens=most, **options)


class _Printer:
    """A streamer for `generate`, which first hands it the prompt."""

    def __init__(self, pieces: Any) -> None:
        self._pieces, self.times = pieces, list[float]()

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            encoding = sys.stdout.encoding or "utf-8"  # A terminal that lacks a character gets its escape.
            piece = self._pieces.add(int(tokens))
            print(piece.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)

    def end(self) -> None:
        print(flush=True)


def _report(times: list[float], prompt_tokens: int, mode: str, device: torch.device) -> None:
    timed = times[_UNTIMED:]
    speed = "too few to time" if len(timed) < 2 else f"{(len(timed) - 1) / (timed[-1] - timed[0]):.1f} tokens/s"
    print(
        f"\n{prompt_tokens} prompt tokens in {times[1] - times[0]:.2f} s; {len(times) - 1} new tokens, {speed} "
        f"({device}, {mode}); peak memory {_peak_memory(device)}",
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
