"""Whether a step computes what a model's own forward would. Each check raises `Unsupported` if not."""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch

from nibtile.hf.generation.cpu import linears
from nibtile.hf.layers import compressed, indexers, latent, packing
from nibtile.hf.layers.overrides import is_overridden, is_stock
from nibtile.hf.layers.plain import hooks_of
from nibtile.runtime.torch_internals import is_autocast_enabled, is_compiled, is_observed

# By name, since trying a model would miss what shows only at some lengths or values, such as a window or a cap.
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "glm4_moe", "gpt_oss"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "youtu", "qwen3_next", "qwen3_5", "qwen3_5_moe"),
    "kimi_linear",
)
# On a GPU, these families' own forwards are captured. Each was seen to keep nothing on the host that a step changes.
CAPTURED = (
    *FAMILIES,
    *("gemma", "gemma2", "gemma3", "phi", "phi3", "olmo2", "olmo3", "olmoe", "cohere", "cohere2", "glm4", "exaone4"),
    *("starcoder2", "stablelm", "gpt_neox", "gpt2", "ministral", "seed_oss", "ernie4_5"),
    *("minicpm3", "mistral4", "axk1", "bailing_hybrid", "olmo_hybrid"),
    *("deepseek_v32", "glm_moe_dsa", "axk2", "hy_v4", "glm5_next", "deepseek_v4"),
)
PREPARE_ALIKE = ("phi3", "gemma3")  # Their own preparations differ only for a prompt, or for longrope.
CACHE_NAMES = "cache", "past_key_values"
_OWN = "torch.", "transformers.", "kernels."  # transformers decorates its layers through the last
_READ = {"input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep", *CACHE_NAMES}
_UNREAD = {"mm_token_type_ids", "image_grid_thw", "video_grid_thw"}  # they only make positions, which are given
_HEADS = "ForCausalLM", "ForConditionalGeneration", "LMHeadModel"
_ATTENTIONS = (
    "sdpa",
    "eager",
    latent.IMPLEMENTATION,
    compressed.IMPLEMENTATION,
    "flash_attention_2",
    "flash_attention_3",
)


class Unsupported(Exception):
    """Its message is the reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@functools.cache
def homes_of(families: tuple[str, ...]) -> set[str]:
    return {f"transformers.models.{each}.modeling_{each}" for each in families}


def is_of(model: Any, families: tuple[str, ...]) -> bool:
    return type(model).__module__ in homes_of(families) and type(model).__name__.endswith(_HEADS)


def check_model(model: Any, families: tuple[str, ...] = FAMILIES) -> None:
    home, config = type(model).__module__, model.config.get_text_config()
    require(is_of(model, families), f"there is no step for a {type(model).__name__}")
    check_stock(model)
    require(config._attn_implementation in _ATTENTIONS, "it has another attention function")
    require(getattr(config, "is_causal", True), "its attention is not causal")
    for name in "output_attentions", "output_hidden_states", "output_router_logits":
        require(not any(getattr(each, name, False) for each in (config, model.config)), f"its config has {name}")
    for name, each in vars(sys.modules[home]).items():
        if name.startswith("apply_rotary"):
            require(getattr(each, "__module__", "").startswith(_OWN), f"something has replaced {name}")


def check_part(module: Any, *endings: str) -> None:
    """It is of one of the families' classes, with a name that ends so, and does only what that class says."""
    kind = type(module)
    if not (kind.__module__ in homes_of(FAMILIES) and kind.__name__.endswith(endings)):
        raise Unsupported(f"a {kind.__name__} is in another's place")
    check_stock(module)


def check_stock(module: Any) -> None:
    check_unhooked(module)
    check_unpatched(module)


def check_unpatched(module: Any) -> None:
    kind: Any = type(module)
    if _is_patched(kind, kind.forward):
        raise Unsupported(f"something has patched {kind.__name__}")


@functools.lru_cache(maxsize=256)
def _is_patched(kind: type, forward: Any) -> bool:
    """A wrapper takes the name of what it wraps, but keeps its own globals."""
    outermost, innermost = (
        getattr(each, "__globals__", {}).get("__name__", "") for each in (forward, inspect.unwrap(forward))
    )
    owner = next(each for each in kind.__mro__ if "forward" in vars(each))
    return not outermost.startswith(_OWN) or innermost != owner.__module__


def check_rotary(module: Any) -> None:
    """A graph would freeze one that follows the length."""
    kinds = str(vars(module).get("rope_type"))  # one, or one for each type of layer
    require("dynamic" not in kinds and "longrope" not in kinds, "its rotary embedding follows the length")


def check_unhooked(module: Any) -> None:
    is_own = is_stock(module, "forward") or is_overridden(module, "forward", linears.forward) or packing.is_cut(module)
    is_own = is_own or indexers.is_changed(module) or compressed.is_changed(module)
    is_free = all(map(_is_harmless, hooks_of(module))) and "_hf_hook" not in vars(module)
    if not (is_own and is_free) or is_compiled(module):
        raise Unsupported(f"a {type(module).__name__} has hooks, is offloaded, or has another forward")
    require(not (module.training and vars(module).get("gradient_checkpointing")), "it trains with checkpoints")


def _is_harmless(hook: Any) -> bool:
    """transformers leaves its own on a model that has once returned attentions or hidden states."""
    return packing.is_own_hook(hook) or getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def check_arguments(inputs: Mapping[str, Any]) -> None:
    """Those of a step's forward, but for any that are None or False."""
    require(not (others := inputs.keys() - _READ - _UNREAD), f"it has the arguments {sorted(others)}")
    require("position_ids" in inputs and "use_cache" in inputs, "it has no positions or cache")
    require(not isinstance(inputs.get("logits_to_keep"), torch.Tensor), "a tensor chooses its logits")
    check_modes()


def check_modes() -> None:
    is_plain = not (torch.is_grad_enabled() or is_autocast_enabled() or is_observed())
    require(is_plain, "autograd, autocast or a mode is on")
