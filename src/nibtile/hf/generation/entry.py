"""`generate` for an accelerated model, with transformers' arguments and results.

On a GPU it has a loop of its own. On a CPU it is transformers' loop, over a forward that takes the fused step.
"""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationMixin

from nibtile.hf.generation.cpu import linears
from nibtile.hf.generation.eligible import CAPTURED, Unsupported, check_model, require
from nibtile.hf.generation.merged_linear import lay_end_to_end
from nibtile.hf.layers.overrides import is_overridden, is_stock, override, remove_override
from nibtile.runtime.tiers import best_tier
from nibtile.runtime.torch_internals import is_compiled

_GPU_TIERS = "hopper", "ampere", "triton"


def change(module: Any) -> None:
    if getattr(type(module), "generate", None) is GenerationMixin.generate and is_stock(module, "generate"):
        override(module, "generate", generate)
    if is_overridden(module, "generate", generate):
        for each in module.modules():
            lay_end_to_end(each)
        if module.device.type == "cuda" and best_tier(module.device, "fp4") in _GPU_TIERS:
            from nibtile.runtime.kernels.compiling import start_triton

            start_triton()


def restore(module: Any) -> None:
    if is_overridden(module, "generate", generate) and best_tier(module.device, "fp4") in _GPU_TIERS:
        from nibtile.hf.generation.gpu.graphs import forget

        forget(module)
    remove_override(module, "generate", generate)


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' `generate`, with the same arguments and results."""
    return generate_and_tell(model, *args, **kwargs)[0]


def generate_and_tell(model: Any, *args: Any, **kwargs: Any) -> tuple[Any, str]:
    """Also gives how the steps ran, in words."""
    configs = model.generation_config, *args[1:2], kwargs.get("generation_config")
    caches = [kwargs.get("cache_implementation"), *(getattr(each, "cache_implementation", None) for each in configs)]
    compiles = kwargs.get("compile_config") or any(getattr(each, "compile_config", None) for each in configs)
    if torch.compiler.is_compiling():
        return type(model).generate(model, *args, **kwargs), "eager"
    if best_tier(model.device, "fp4") in _GPU_TIERS:
        try:
            # transformers keeps such a cache, and what it compiles, on the model itself.
            require(not compiles and "static" not in caches, "it asks to compile, or for a static cache")
            check_model(model, CAPTURED)
        except Unsupported as reason:
            logging.getLogger("nibtile").debug("generate takes transformers' loop: %s", reason)
            return type(model).generate(model, *args, **kwargs), "eager"
        from nibtile.hf.generation.gpu import loop

        result, has_graph = loop.generate(model, *args, **kwargs)
        return result, "in a CUDA graph" if has_graph else "eager"
    with contextlib.nullcontext(model) if compiles else decoding(model) as runner:
        result = type(model).generate(runner, *args, **kwargs)
        return result, "fused step" if getattr(runner.forward, "steps", None) else "eager"


@contextlib.contextmanager
def decoding(model: Any) -> Iterator[Any]:
    """Gives what to call in a CPU model's place, for one generation. A compiled model would compile anew if changed."""
    if model.device.type != "cpu" or best_tier(model.device, "fp4") != "cpu" or any(map(is_compiled, model.modules())):
        yield model
        return
    from nibtile.hf.generation.cpu.forward import forward_for

    runner = model
    if (forward := forward_for(model)) is not None:
        # A shallow copy, so that no step outlives the call and goes stale, or is shared by two threads.
        vars(runner := copy.copy(model))["forward"] = forward
    with linears.on_gemvs(model):
        yield runner
