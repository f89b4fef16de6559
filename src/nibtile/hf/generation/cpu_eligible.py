"""Whether the CPU's fused step computes what a model's own forward would. Its kernels check no size, so this does."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Embedding, Identity, Linear, ModuleList, Parameter, SiLU
from transformers.activations import SiLUActivation
from transformers.cache_utils import DynamicCache, DynamicLayer

from nibtile.fp4.packed import operand_of
from nibtile.hf.layers.plain import is_unhooked
from nibtile.nn import FP4Linear
from nibtile.runtime.checks import FLOATS
from nibtile.runtime.torch_internals import is_autocast_enabled, is_observed

# By name, since trying a model would miss what shows only at some lengths or values, such as a window or a cap.
_FAMILIES = {f"transformers.models.{each}.modeling_{each}" for each in ("llama", "mistral", "qwen2", "qwen3")}
_COMMON = Linear, Embedding, Identity, ModuleList, SiLU, SiLUActivation
_ENDINGS = {"self_attn": "Attention", "mlp": "MLP"}  # of those modules' classes
_OWN = "transformers.", "kernels."  # transformers decorates its layers through the second
CACHE_NAMES = "cache", "past_key_values"
_INPUTS = {"input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep", *CACHE_NAMES}
_MOST_ROWS = 8  # beyond them GEMMs win, and Python's share is small


def model_obstacle(model: Any) -> str | None:
    home, config = type(model).__module__, model.config
    if home not in _FAMILIES or not type(model).__name__.endswith("ForCausalLM"):
        return f"there is none for a {type(model).__name__}"
    if config._attn_implementation not in ("sdpa", "eager") or not getattr(config, "is_causal", True):
        return f"its attention is {config._attn_implementation}, or is not causal"
    if getattr(config, "sliding_window", None) is not None:
        return "it has a sliding window"
    if config.output_attentions or config.output_hidden_states:
        return "its config asks for more than logits"
    if not sys.modules[home].apply_rotary_pos_emb.__module__.startswith(_OWN):
        return "something has replaced its rotation"
    if not 0 < len(model.model.layers) == config.num_hidden_layers:
        return "its layers are not those of its config"
    shapes, kinds = _shapes_of(model), {}
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) not in kinds:
            kinds[type(module)] = _is_stock(type(module), home)
        if not is_unhooked(module) or "_hf_hook" in vars(module):
            return f"{name or 'the model'} has hooks, or another forward"
        if not kinds[type(module)] or not _is_as_built(name, module, shapes):
            return f"{name or 'the model'} is not as transformers builds it"
    return None


def _is_stock(kind: Any, home: str) -> bool:
    if kind in (FP4Linear, ModuleList):
        return True
    function, owner = kind.forward, kind.__module__ if kind in _COMMON else home
    # A wrapper takes the name of what it wraps, but keeps its own globals.
    outermost, innermost = (
        getattr(each, "__globals__", {}).get("__name__", "") for each in (function, inspect.unwrap(function))
    )
    return kind.__module__ == owner == innermost and outermost.startswith(("torch.", *_OWN))


def _shapes_of(model: Any) -> dict[str, tuple[int, ...]]:
    """Of every weight that the step reads, by its module's last name."""
    config, width = model.config, model.model.layers[0].self_attn.head_dim
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * width, config.num_key_value_heads * width
    return {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm", "norm"], (hidden,)),
        **dict.fromkeys(["q_norm", "k_norm"], (width,)),
        **dict.fromkeys(["k_proj", "v_proj"], (keys, hidden)),
        **dict.fromkeys(["gate_proj", "up_proj"], (inner, hidden)),
        **{"q_proj": (queries, hidden), "o_proj": (hidden, queries), "down_proj": (hidden, inner)},
        "lm_head": (config.vocab_size, hidden),
    }


def _is_as_built(name: str, module: Any, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    parent, _, leaf = name.rpartition(".")
    if not type(module).__name__.endswith("DecoderLayer" if leaf.isdigit() else _ENDINGS.get(leaf, "")):
        return False
    if leaf == "self_attn":
        is_in_place = parent == f"model.layers.{module.layer_idx}" and (module.head_dim,) == shapes["q_norm"]
        return is_in_place and not (module.training and module.attention_dropout)
    if leaf == "act_fn":
        return type(module) in (SiLU, SiLUActivation)
    if leaf not in shapes:
        return True
    tensors, shape = module._parameters, shapes[leaf]
    if not all(
        each is None or _is_plain(each, shape if key == "weight" else shape[:1]) for key, each in tensors.items()
    ):
        return False
    if type(module) is not FP4Linear:
        return type(module) is Linear if len(shape) == 2 else type(module).__name__.endswith("RMSNorm")
    weight = module.weight
    is_readable = weight.device.type == "cpu" and operand_of(weight).layout == "plain"
    return is_readable and weight.shape == shape and module.activations is None


def _is_plain(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    is_dense = type(tensor) in (Parameter, Tensor) and not tensor.is_sparse
    return is_dense and tensor.is_cpu and tensor.dtype in FLOATS and tensor.shape == shape


def call_obstacle(model: Any, inputs: Mapping[str, Any], cache: Any) -> str | None:
    """`inputs` holds a forward's arguments, but for those that are None or False."""
    tokens, positions, mask = (inputs.get(name) for name in ("input_ids", "position_ids", "attention_mask"))
    if others := inputs.keys() - _INPUTS:
        return f"it has the arguments {sorted(others)}"
    if tokens is None or positions is None or tokens.shape[1:] != (1,) or positions.shape[1:] != (1,):
        return "it is not of one token"
    if not 0 < len(tokens) <= _MOST_ROWS:
        return f"it has more than {_MOST_ROWS} sequences"
    if is_autocast_enabled() or is_observed() or isinstance(inputs.get("logits_to_keep"), Tensor):
        return "autocast or a torch mode is on, or logits are chosen by a tensor"
    if "use_cache" not in inputs or type(cache) is not DynamicCache or cache.offloading:
        return "its cache is no plain DynamicCache"
    layers = cache.layers
    if len(layers) != len(model.model.layers) or any(type(each) is not DynamicLayer for each in layers):
        return "its cache has other layers than the model"
    if (keys := layers[0].keys) is None or keys.ndim != 4 or keys.dtype not in FLOATS or not keys.is_cpu:
        return "its cache is empty"
    shape = len(tokens), model.config.num_key_value_heads, keys.shape[2], model.model.layers[0].self_attn.head_dim
    if any(each.keys is None or each.keys.shape != shape for each in layers):
        return "its cache's layers differ in size"
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == (len(tokens), keys.shape[2] + 1)):
        return "its mask is not one row for each sequence"
    return None
