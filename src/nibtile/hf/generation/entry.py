"""`generate` on a CPU. It is transformers' own loop, over a forward that takes the fused step where it can."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationMixin

from nibtile.hf.generation.rewrites import replaced
from nibtile.hf.layers.overrides import is_stock, override, remove_override
from nibtile.runtime.tiers import best_tier
from nibtile.runtime.torch_internals import is_compiled


def change(module: Any) -> None:
    has_the_usual = getattr(type(module), "generate", None) is GenerationMixin.generate and is_stock(module, "generate")
    if has_the_usual and module.device.type == "cpu":
        override(module, "generate", generate)


def restore(module: Any) -> None:
    remove_override(module, "generate", generate)


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' `generate`, with the same arguments and results."""
    configs = model.generation_config, *args[1:2], kwargs.get("generation_config")
    compiles = kwargs.get("compile_config") or any(getattr(each, "compile_config", None) for each in configs)
    with contextlib.nullcontext(model) if compiles or torch.compiler.is_compiling() else decoding(model) as runner:
        return type(model).generate(runner, *args, **kwargs)


@contextlib.contextmanager
def decoding(model: Any) -> Iterator[Any]:
    """Gives what to call in the model's place, for one generation. A compiled model would compile anew if changed."""
    if model.device.type != "cpu" or best_tier(model.device, "fp4") != "cpu" or any(map(is_compiled, model.modules())):
        yield model
        return
    from nibtile.hf.generation.cpu import linears
    from nibtile.hf.generation.cpu.forward import forward_for

    runner = model
    if (forward := forward_for(model)) is not None:
        # A shallow copy, so that no step outlives the call and goes stale, or is shared by two threads.
        vars(runner := copy.copy(model))["forward"] = forward
    with replaced(linears.forwards_for(model)):
        yield runner


def has_fused(runner: Any) -> bool:
    return bool(getattr(runner.forward, "steps", None))
