"""A loaded model's FP4 layers as compressed-tensors stores them, where each expert is three layers."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import Module

from nibtile import fp4
from nibtile.checkpoint import compressed
from nibtile.checkpoint.errors import naming
from nibtile.checkpoint.folder import CONFIG
from nibtile.checkpoint.leftovers import Leftovers
from nibtile.hf.fp4.adapters import note_in_adapters
from nibtile.hf.fp4.eligible import is_experts
from nibtile.hf.fp4.finishing import Names, dense_layers, finish
from nibtile.hf.fp4.matching import PARTS
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.fp4.staging import staged
from nibtile.hf.layers.overrides import override
from nibtile.nn import FP4Experts, FP4Linear

_LEFTOVER_SHARD_BYTES = 5 * 10**9
# For each layer of experts, what its checkpoint called the gate, up and down matrices.
ExpertParts = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Origin:
    """What a model must remember of its checkpoint, to be saved without a loss."""

    leftovers: Leftovers = field(default_factory=Leftovers)
    stored: Mapping[str, str] = field(default_factory=dict)  # see `Names`


def expert_parts(plan: Plan) -> ExpertParts:
    layers = {name: layer[:3] for name, layer in plan.layers.items() if len(layer) > 1}
    return {name: [each.name.rpartition(".")[2] for each in layer] for name, layer in layers.items()}


def _formats_of(model: Module, parts: ExpertParts) -> dict[str, str]:
    formats = {}
    for name, module in model.named_modules():
        if isinstance(module, FP4Linear):
            formats[name] = module.weight.format
        elif isinstance(module, FP4Experts):
            for expert in range(module.num_experts):
                formats |= {f"{name}.{expert}.{part}": module.down.format for part in parts.get(name, PARTS)}
    return formats


def settings_of(model: Module, parts: ExpertParts) -> dict[str, Any]:
    return compressed.settings_for(_formats_of(model, parts), dense_layers(model))


def _is_as_published(model: Any) -> bool:
    """gpt-oss with all its experts in MXFP4 and nothing else. Other readers know that only in OpenAI's layout."""
    layers = [each for each in model.modules() if isinstance(each, (FP4Linear, FP4Experts)) or is_experts(each)]
    return model.config.model_type == "gpt_oss" and all(
        isinstance(each, FP4Experts) and each.gate_up.format == each.down.format == "mxfp4" for each in layers
    )


def _as_published(name: str, module: FP4Experts) -> Iterator[tuple[str, Tensor]]:
    """The gate's rows and the others take turns."""
    for part, weight, bias in ("gate_up", module.gate_up, module.gate_up_bias), ("down", module.down, module.down_bias):
        plain = fp4.unpack(weight)
        for suffix, data in ("blocks", plain.codes.unflatten(2, (-1, 16))), ("scales", plain.scales), ("bias", bias):
            if data is not None:
                rows = data.detach().cpu().chunk(2 if part == "gate_up" else 1, 1)
                yield f"{name}.{part}_proj_{suffix}", torch.stack(rows, 2).flatten(1, 2)


def tensors_of(model: Module, parts: ExpertParts) -> dict[str, Tensor]:
    """A layer at a time, since `state_dict` would unpack them all on the GPU."""
    tensors: dict[str, Tensor] = {}
    is_as_published = _is_as_published(model)
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, (FP4Linear, FP4Experts)):
            module._save_to_state_dict(tensors, f"{name}." if name else "", False)
            continue
        if is_as_published and isinstance(module, FP4Experts):
            tensors |= _as_published(name, module)
            continue
        for layer, weight, bias in _matrices(name, module, parts.get(name, PARTS)):
            tensors |= compressed.tensors_of(layer, weight)
            if bias is not None:
                tensors[f"{layer}.bias"] = bias.detach().to("cpu", copy=True)
    return tensors


def _matrices(
    name: str, module: FP4Linear | FP4Experts, parts: Sequence[str]
) -> Iterator[tuple[str, fp4.FP4Tensor, Tensor | None]]:
    if isinstance(module, FP4Linear):
        yield name, fp4.unpack(module.weight), module.bias
        return
    gate_up, down = (fp4.unpack(each).to("cpu") for each in (module.gate_up, module.down))
    width = module.intermediate_size
    shares = (
        (gate_up, module.gate_up_bias, slice(width)),
        (gate_up, module.gate_up_bias, slice(width, None)),
        (down, module.down_bias, slice(None)),
    )
    for expert in range(module.num_experts):
        for part, (whole, bias, rows) in zip(parts, shares, strict=True):
            scale = whole.global_scale
            scale = scale if scale is None or scale.ndim == 0 else scale[expert, rows]
            weight = fp4.FP4Tensor(whole.codes[expert, rows], whole.scales[expert, rows], whole.format, scale)
            yield f"{name}.{expert}.{part}", weight, None if bias is None else bias[expert, rows]


def take_over_saving(model: Any, plan: Plan) -> None:
    """Unless transformers would lose nothing."""
    leftovers, stored = plan.leftovers().held(), {name: each.name for name, each in plan.matrices_by_name().items()}
    if plan.layers or leftovers or any(each.format for each in plan.source.weights.values()):
        model._nibtile_origin = Origin(leftovers, stored)
        override(model, "save_pretrained", save_pretrained)


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers' own, made all or nothing, and with the checkpoint's leftovers."""
    options = inspect.signature(type(model).save_pretrained).bind(model, *args, **kwargs).arguments
    options |= options.pop("kwargs", {})
    if options.get("variant") is not None:
        if _formats_of(model, {}):
            raise ValueError("variant is given, but an FP4 model's config would not fit the folder's main weights")
        return type(model).save_pretrained(model, *args, **kwargs)  # beside the main weights, which stay
    destination, pushes = Path(options.pop("save_directory")), options.pop("push_to_hub", False)
    if not options.get("is_main_process", True):
        return
    origin, is_adapter = getattr(model, "_nibtile_origin", Origin()), getattr(model, "_hf_peft_config_loaded", False)
    parts = getattr(getattr(model, "hf_quantizer", None), "expert_parts", {})
    note_in_adapters(model)
    needed = 0 if is_adapter else model.get_memory_footprint() + origin.leftovers.nbytes
    with staged(destination, needed) as folder, naming(folder, "the model cannot be written", SafetensorError):
        type(model).save_pretrained(options.pop("self"), str(folder), **options)
        if (folder / CONFIG).exists():
            names = Names(_formats_of(model, parts), dense_layers(model), origin.stored)
            finish(folder, model, names, origin.leftovers, model.dtype, _LEFTOVER_SHARD_BYTES)
    if pushes:  # transformers would have sent the folder before it was finished
        known = inspect.signature(model.push_to_hub).parameters
        model.push_to_hub(**{"repo_id": destination.name} | {key: options[key] for key in options if key in known})
