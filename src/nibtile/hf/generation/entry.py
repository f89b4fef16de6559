"""`generate` on a CPU. It is transformers' own loop, over a forward that takes the fused step where it can."""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterator
from typing import Any

from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from nibtile.hf.generation.cpu_eligible import CACHE_NAMES, call_obstacle, model_obstacle
from nibtile.hf.generation.rewrites import replaced
from nibtile.hf.layers.overrides import is_stock, override, remove_override
from nibtile.runtime.tiers import best_tier

_log = logging.getLogger("nibtile")


def change(module: Any) -> None:
    has_the_usual = getattr(type(module), "generate", None) is GenerationMixin.generate and is_stock(module, "generate")
    if has_the_usual and module.device.type == "cpu":
        override(module, "generate", generate)


def restore(module: Any) -> None:
    remove_override(module, "generate", generate)


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' `generate`, with the same arguments and results."""
    with decoding(model) as runner:
        return type(model).generate(runner, *args, **kwargs)


@contextlib.contextmanager
def decoding(model: Any) -> Iterator[Any]:
    """Gives what to call in the model's place, for one generation."""
    if model.device.type != "cpu" or best_tier(model.device, "fp4") != "cpu":
        yield model
    elif reason := model_obstacle(model):
        from nibtile.hf.generation.cpu_linears import forwards_for

        _log.debug("generate takes no fused step: %s", reason)
        with replaced(forwards_for(model)):
            yield model
    else:
        yield _with_fused_step(model)


def _with_fused_step(model: Any) -> Any:
    """A shallow copy. So no step outlives a call and goes stale, or is shared by two threads."""
    from nibtile.hf.generation.cpu_step import Step

    steps: dict[int, Step] = {}  # by cache: guidance runs two

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        inputs = {name: each for name, each in kwargs.items() if each is not None and each is not False}
        name = next((each for each in CACHE_NAMES if each in inputs), "")
        if reason := "it has positional arguments" if args else call_obstacle(model, inputs, inputs.get(name)):
            _log.debug("a forward takes no fused step: %s", reason)
            return model.forward(*args, **kwargs)
        cache, tokens = inputs[name], inputs["input_ids"]
        if id(cache) not in steps or not steps[id(cache)].fits(len(tokens), cache.get_seq_length()):
            steps[id(cache)] = Step(model, cache)
        logits = steps[id(cache)](tokens, inputs["position_ids"], inputs.get("attention_mask"))
        return CausalLMOutputWithPast(logits=logits, **{name: cache})

    view = copy.copy(model)
    vars(view)["forward"] = forward
    return view
