"""Whether the fused step computes what a model's own forward would. Each check raises `Unsupported` if not."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Parameter

from nibtile.hf.generation.cpu import linears
from nibtile.hf.layers import packing
from nibtile.hf.layers.overrides import is_overridden, is_stock
from nibtile.hf.layers.plain import hooks_of
from nibtile.runtime.checks import FLOATS
from nibtile.runtime.torch_internals import is_autocast_enabled, is_observed

# By name, since trying a model would miss what shows only at some lengths or values, such as a window or a cap.
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite"),
    *("mixtral", "qwen3_moe", "granitemoe", "qwen3_5", "qwen3_5_moe", "deepseek_v2", "deepseek_v3"),
)
CACHE_NAMES = "cache", "past_key_values"
_HOMES = {f"transformers.models.{each}.modeling_{each}" for each in FAMILIES}
_OWN = "torch.", "transformers.", "kernels."  # transformers decorates its layers through the last
_READ = {"input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep", *CACHE_NAMES}
_UNREAD = {"mm_token_type_ids", "image_grid_thw", "video_grid_thw"}  # they only make positions, which are given
_MOST_ROWS = 8  # beyond them GEMMs win, and Python's share is small


class Unsupported(Exception):
    """Its message is the reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def check_model(model: Any) -> None:
    home, config = type(model).__module__, model.config.get_text_config()
    require(home in _HOMES, f"there is none for a {type(model).__name__}")
    check_part(model, "ForCausalLM", "ForConditionalGeneration")
    require(config._attn_implementation in ("sdpa", "eager", "nibtile_mla"), "it has another attention function")
    require(getattr(config, "is_causal", True), "its attention is not causal")
    require(getattr(config, "sliding_window", None) is None, "it has a sliding window")
    for name in "output_attentions", "output_hidden_states", "output_router_logits":
        require(not any(getattr(each, name, False) for each in (config, model.config)), f"its config has {name}")
    for name, each in vars(sys.modules[home]).items():
        if name.startswith("apply_rotary"):
            require(getattr(each, "__module__", "").startswith(_OWN), f"something has replaced {name}")


def check_part(module: Any, *endings: str) -> None:
    """It is of one of the families' classes, with a name that ends so, and does only what that class says."""
    kind = type(module)
    require(kind.__module__ in _HOMES and kind.__name__.endswith(endings), f"a {kind.__name__} is in another's place")
    check_stock(module)


def check_stock(module: Any) -> None:
    check_unhooked(module)
    # A wrapper takes the name of what it wraps, but keeps its own globals.
    kind, forward = type(module), type(module).forward
    outermost, innermost = (
        getattr(each, "__globals__", {}).get("__name__", "") for each in (forward, inspect.unwrap(forward))
    )
    require(outermost.startswith(_OWN) and innermost == kind.__module__, f"something has patched {kind.__name__}")


def check_unhooked(module: Any) -> None:
    is_own = is_stock(module, "forward") or (
        type(module) is Linear and is_overridden(module, "forward", linears.forward)
    )
    is_free = all(map(packing.is_own_hook, hooks_of(module))) and "_hf_hook" not in vars(module)
    require(is_own and is_free, f"a {type(module).__name__} has hooks, or another forward")


def checked(tensor: Any, *shape: int) -> Any:
    """A weight. The kernels check no size."""
    is_plain = type(tensor) in (Parameter, Tensor) and not tensor.is_sparse and tensor.is_cpu
    require(is_plain and tensor.dtype in FLOATS and tensor.shape == shape, "a weight has another kind or size")
    return tensor


def check_call(inputs: Mapping[str, Any]) -> None:
    """`inputs` holds a forward's arguments, but for those that are None or False."""
    tokens, positions = inputs.get("input_ids"), inputs.get("position_ids")
    require(not (others := inputs.keys() - _READ - _UNREAD), f"it has the arguments {sorted(others)}")
    require(tokens is not None and tokens.shape[1:] == (1,), "it is not of one token")
    require(
        positions is not None and positions.shape[-1] == 1 and "use_cache" in inputs, "it has no positions or cache"
    )
    require(0 < len(inputs["input_ids"]) <= _MOST_ROWS, f"it has more than {_MOST_ROWS} sequences")
    require(not isinstance(inputs.get("logits_to_keep"), Tensor), "a tensor chooses its logits")
    require(
        not (torch.is_grad_enabled() or is_autocast_enabled() or is_observed()), "autograd, autocast or a mode is on"
    )
