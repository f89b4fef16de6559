"""Which modules can hold FP4 weights, and which of them are worth quantising."""

import contextlib
import functools
import inspect
import re
from collections import defaultdict
from typing import Any

import torch
from torch.nn import Linear, Module
from transformers import GenerationMixin, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from nibtile.hf.fp4.experts import describe, is_experts
from nibtile.hf.layers.overrides import copy_with

_SHARED = *PreTrainedModel.__mro__, *GenerationMixin.__mro__
_ROUTER, _GATES = "it chooses experts", "it makes the delta rule's gates, and is tiny"
_SENSITIVE = {
    **dict.fromkeys(["gate", "router", "shared_expert_gate"], _ROUTER),
    **dict.fromkeys(["in_proj_a", "in_proj_b", "in_proj_ba", "a_proj", "b_proj"], _GATES),
    "kv_b_proj": "MLA multiplies by it a head at a time",
    "o_a_proj": "attention multiplies by it a group of heads at a time",
}
# By a part of the path. vLLM builds most of their layers without quantisation.
_SENSITIVE_MODULES = {
    "router": _ROUTER,
    "pooler": "it is the output layer",
    "indexer": "it chooses keys",
    "compressor": "it compresses the cache, and is small",
    r"\w*hyper_connection\w*|altup": "it mixes the residual streams, and is small",
}


def is_layer(module: Module) -> bool:
    return isinstance(module, (Linear, Conv1D)) or is_experts(module)


def obstacle(model: Any, name: str) -> str | None:
    """Why a layer's weights cannot be packed."""
    module = model.get_submodule(name)
    if is_experts(module):
        return found if isinstance(found := describe(module), str) else None
    if not is_layer(module):
        return "it is no linear layer"
    if "weight" not in module._parameters:
        return "its weight is computed"
    if "changes" in (uses := uses_of(model, name)):
        return "the model changes its weight as it runs"
    if isinstance(module, Conv1D) and (type(module).forward is not Conv1D.forward or uses - {"call"}):
        return "the model reads its weight as a Conv1D's"
    return _obstacle_to_untying(model, name) if is_tied(model, name) else None


def is_tied(model: Any, name: str) -> bool:
    return f"{name}.weight" in (tied := model.all_tied_weights_keys) or f"{name}.weight" in tied.values()


def _obstacle_to_untying(model: Any, name: str) -> str | None:
    """A config has one switch for all that is tied."""
    is_alone = list(model.all_tied_weights_keys) == [f"{name}.weight"]
    if is_alone and model.get_submodule(name) is model.get_output_embeddings():
        return None
    return "its weight is tied to another, and the config cannot untie it alone"


def objection(model: Any, name: str, dtype: torch.dtype) -> str | None:
    """Why a dense layer is quantised only if it is included."""
    module, parts = model.get_submodule(name), name.split(".")
    stacks = [model.get_decoder(), *([model.get_encoder()] if model.config.is_encoder_decoder else [])]
    if module is model.get_output_embeddings() or module in stacks:
        return "it is the output layer"
    if is_tied(model, name):
        return "its weight is tied to another"
    stacks = [model.base_model if is_layer(each) else each for each in stacks]  # some call their output layer so
    if not any(model.get_submodule(".".join(parts[:count])) in stacks for count in range(len(parts))):
        return "it is outside the language model"
    kept = [
        *(model._keep_in_fp32_modules_strict or ()),
        *((dtype == torch.float16 and model._keep_in_fp32_modules) or ()),
    ]
    if any(re.search(rf"\b{re.escape(each)}\b", name) for each in kept):
        return "the model keeps it in float32"
    for pattern, reason in _SENSITIVE_MODULES.items():
        if any(re.fullmatch(pattern, part) for part in parts):
            return reason
    if parts[-1] not in _SENSITIVE and uses_of(model, name) & {"values", "call"} == {"values"}:
        return "the model reads its weight in place of calling it"
    return _SENSITIVE.get(parts[-1])


def is_plain(layer: Any) -> bool:
    """Whether it computes only `x @ weight.T + bias`. A class with a `forward` of its own is tried."""
    if type(layer) is Linear or isinstance(layer, Conv1D):
        return True
    if layer._modules or layer._buffers or layer._parameters.keys() - {"weight", "bias"}:
        return False
    methods = {name for kind in _own_classes(type(layer)) for name in vars(kind) if not name.startswith("__")}
    if methods - {"forward"} or len(inspect.signature(layer.forward).parameters) != 1:
        return False
    if {name for name in vars(layer) if not name.startswith("_")} - {
        "training",
        "weight",
        "in_features",
        "out_features",
    }:
        return False
    with contextlib.suppress(Exception), torch.device("cpu"):
        values = torch.arange(60, dtype=torch.float64).sin() * torch.logspace(-3, 6, 60, dtype=torch.float64)
        x, weight = values[:24].view(2, 3, 4) * 1e4, values[35:55].view(5, 4)
        bias = None if layer.bias is None else values[55:]
        tried = (copy_with(layer, weight=weight, bias=bias, training=each).forward(x) for each in (False, True))
        return all(torch.allclose(each, torch.nn.functional.linear(x, weight, bias), rtol=1e-12) for each in tried)
    return False


def uses_of(model: Any, name: str) -> set[str]:
    """What the modules around a layer do: "call" it, read its weight's "values" or "dtype", or make "changes"."""
    parts, found = name.split("."), set[str]()
    for depth in range(len(parts)):
        for (path, is_own), uses in _uses(model.get_submodule(".".join(parts[:depth])).__class__).items():
            if path == ".".join(parts[depth:]) or (not is_own and name.endswith(f".{path}")):
                found |= uses
    return found


def _own_classes(kind: type) -> list[type]:
    """Not those that all models share."""
    return [each for each in kind.__mro__ if each not in Linear.__mro__ and each not in _SHARED]


@functools.cache
def _uses(kind: type) -> dict[tuple[str, bool], set[str]]:
    """By the source of a class's methods, other than those that make or resize its layers.

    A path starts at `self`, or else at some module inside it.
    """
    source, found = "", defaultdict[tuple[str, bool], set[str]](set)
    for name, method in (item for each in _own_classes(kind) for item in vars(each).items()):
        if inspect.isfunction(method) and not re.search("init|reset_param|resize|tie_|embeddings", name):
            with contextlib.suppress(OSError):
                source += inspect.getsource(method)
    for path in re.findall(r"self\.([\w.]+)\(", source):
        found[path, True].add("call")
    for root, path, rest in re.findall(r"(\w+|\])\.([\w.]+)\.weight\b(.*)", source):
        if re.match(r"(\.data)?(\.\w+_\(| [-+*/]?= )", rest):
            found[path, root == "self"].add("changes")
        elif (
            not re.match(r"\.(device|shape)\b", rest) and f"isinstance(self.{path}.weight, torch.Tensor)" not in source
        ):
            found[path, root == "self"].add("dtype" if rest.startswith(".dtype") else "values")  # T5 asks as above
    return found
