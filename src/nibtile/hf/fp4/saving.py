"""A loaded model's packed layers as compressed-tensors stores them, where each of an expert's matrices is a layer."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from nibtile import fp4
from nibtile.checkpoint import compressed
from nibtile.checkpoint.errors import naming
from nibtile.checkpoint.folder import CONFIG, read_json, write_json
from nibtile.checkpoint.leftovers import Leftovers
from nibtile.fp8.tensor import FP8Tensor
from nibtile.hf.fp4.adapters import note_in_adapters
from nibtile.hf.fp4.experts import is_experts
from nibtile.hf.fp4.finishing import Names, dense_layers, finish, to_keep_apart
from nibtile.hf.fp4.layers import PACKED, dense_twin, dtype_of
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.fp4.staging import staged
from nibtile.hf.layers.overrides import copy_with, override
from nibtile.nn import FP4Experts
from nibtile.nn.module import PackedLinear

_LEFTOVER_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Origin:
    """What a model must remember of its checkpoint, to be saved without a loss."""

    leftovers: Leftovers = field(default_factory=Leftovers)
    stored: Mapping[str, str] = field(default_factory=dict)  # see `Names`
    renamed: Mapping[str, str] = field(default_factory=dict)  # the same for a dense tensor
    fused: Sequence[Sequence[str]] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # its config.json


def _parts_of(layer: Any) -> Sequence[str]:
    stock = vars(layer).get("_stock")
    return ("gate_proj", "up_proj", "down_proj")[not layer.gated :] if stock is None else stock.parts


def _format_of(weight: Any) -> str:
    if not isinstance(weight, FP8Tensor):
        return weight.format
    scales = compressed.fp8_scales(weight.scales if weight.scales.ndim == 2 else weight.scales[0], weight.group)
    return compressed.fp8_format(weight.shape[-2:], (scales.dtype, scales.shape))


def _formats_of(model: Any) -> dict[str, str]:
    formats = {}
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear):
            formats[name] = _format_of(module._packed("weight"))
        elif isinstance(module, PACKED):
            experts: Any = module
            layers = (f"{name}.{expert}.{part}" for expert in range(experts.num_experts) for part in _parts_of(module))
            formats |= dict.fromkeys(layers, _format_of(module.down))
    return formats


def settings_of(model: Module) -> dict[str, Any]:
    return compressed.settings_for(_formats_of(model), dense_layers(model))


def _is_as_published(model: Any) -> bool:
    """gpt-oss with all its experts in MXFP4 and nothing else. Other readers know that only in OpenAI's layout."""
    layers = [each for each in model.modules() if isinstance(each, PACKED) or is_experts(each)]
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


def tensors_of(model: Module) -> dict[str, Tensor]:
    """A layer at a time, since `state_dict` would unpack them all on the GPU."""
    tensors: dict[str, Tensor] = {}
    is_as_published = _is_as_published(model)
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, PACKED):
            module._save_to_state_dict(tensors, f"{name}." if name else "", False)
            continue
        if is_as_published and isinstance(module, FP4Experts):
            tensors |= _as_published(name, module)
            continue
        for layer, weight, bias in _matrices(name, module):
            tensors |= compressed.tensors_of(layer, weight)
            if bias is not None:
                tensors[f"{layer}.bias"] = bias.detach().to("cpu", copy=True)
        if isinstance(module, PackedLinear):  # a subclass may have more
            Module._save_to_state_dict(module, others := dict[str, Tensor](), "", False)
            tensors |= {
                f"{name}.{key}": others[key] for key in others.keys() - {"bias", "weight_codes", "weight_scales"}
            }
    return tensors


def _matrices(name: str, module: Any) -> Iterator[tuple[str, fp4.FP4Tensor | FP8Tensor, Tensor | None]]:
    def plain(weight: str) -> Any:
        return (held if isinstance(held := module._packed(weight), FP8Tensor) else fp4.unpack(held)).to("cpu")

    if isinstance(module, PackedLinear):
        yield name, plain("weight"), module.bias
        return
    (*ups, down), gate_up, width = _parts_of(module), plain("gate_up"), module.intermediate_size
    shares = [(part, gate_up, module.gate_up_bias, slice(at * width, (at + 1) * width)) for at, part in enumerate(ups)]
    shares.append((down, plain("down"), module.down_bias, slice(None)))
    for expert in range(module.num_experts):
        for part, whole, bias, rows in shares:
            if isinstance(whole, FP8Tensor):
                weight: Any = whole.at(expert).at(rows)
            else:
                scale = whole.global_scale
                scale = scale if scale is None or scale.ndim == 0 else scale[expert, rows]
                weight = fp4.FP4Tensor(whole.codes[expert, rows], whole.scales[expert, rows], whole.format, scale)
            yield f"{name}.{expert}.{part}", weight, None if bias is None else bias[expert, rows]


def take_over_saving(model: Any, plan: Plan, has_its_class: bool = True) -> None:
    """Unless transformers would lose nothing.

    Under another class than the checkpoint's, the names are the new one's, and the old head or towers are dropped.
    """
    leftovers = plan.leftovers().held() if has_its_class else Leftovers()
    stored = {name: each.name for name, each in plan.matrices_by_name().items()} if has_its_class else {}
    if plan.layers or leftovers or any(each.format for each in plan.source.weights.values()):
        known = (plan.matches.renamed, plan.fused, plan.source.settings) if has_its_class else ({}, plan.fused, {})
        model._nibtile_origin = Origin(leftovers, stored, *known)
        override(model, "save_pretrained", save_pretrained)


def _as_stored(model: Any, origin: Origin) -> dict[str, Tensor]:
    """Engines know the checkpoint's names. transformers undoes its renamings by patterns, and so gives some others."""
    known, others = {}, {}
    for key, tensor in remove_tied_weights_from_state_dict(tensors_of(model), model).items():
        layer, _, leaf = key.rpartition(".")
        if name := origin.renamed.get(key) or (layer in origin.stored and f"{origin.stored[layer]}.{leaf}"):
            known[name] = tensor
        else:
            others[key] = tensor
    return known | revert_weight_conversion(model, others)


def _with_stored_settings(settings: dict[str, Any], origin: Origin, kind: Any) -> dict[str, Any]:
    """Engines go by the checkpoint's class name, and read keys that transformers turns into others and drops.

    Those come back, unless they would undo a change to the config.
    """
    if any(not hasattr(transformers, each) for each in origin.settings.get("architectures") or ()):
        settings = settings | {"architectures": origin.settings["architectures"]}

    def merged(stored: Any, own: Any) -> Any:
        if not isinstance(stored, dict) or not isinstance(own, dict):
            return own
        dropped = {key: value for key, value in stored.items() if key not in ("auto_map", "torch_dtype")}
        return dropped | {
            key: merged(stored.get(key), each) if key.endswith("_config") else each for key, each in own.items()
        }

    if (whole := merged(origin.settings, settings)) == settings:
        return settings
    before, after = (kind.from_dict(copy.deepcopy(each)).to_dict() for each in (settings, whole))
    return whole if merged(after, before) == merged(after, after) else settings


@contextlib.contextmanager
def _fused_alike(model: Module, groups: Sequence[Sequence[str]]) -> Iterator[None]:
    """Merging an adapter makes its layers dense. Those that an engine fuses with them are then written dense too."""
    layers, packed = dict(model.named_modules()), dict[str, Module]()
    for group in groups:
        if any(hasattr(each := layers.get(name), "_parameters") and "weight" in each._parameters for name in group):  # type: ignore[union-attr]
            packed |= {name: layers[name] for name in group if isinstance(layers.get(name), PackedLinear)}
    try:
        for name, layer in packed.items():
            model.set_submodule(name, dense_twin(layer, dtype_of(layer)))
        yield
    finally:
        for name, layer in packed.items():
            model.set_submodule(name, layer)


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers' own, made all or nothing, and with the checkpoint's leftovers."""
    options = inspect.signature(type(model).save_pretrained).bind(model, *args, **kwargs).arguments
    options |= options.pop("kwargs", {})
    if options.get("variant") is not None:
        if _formats_of(model):
            raise ValueError("variant is given, but an FP4 model's config would not fit the folder's main weights")
        return type(model).save_pretrained(model, *args, **kwargs)  # beside the main weights, which stay
    destination, pushes = Path(options.pop("save_directory")), options.pop("push_to_hub", False)
    if not options.get("is_main_process", True):
        return
    origin, is_adapter = getattr(model, "_nibtile_origin", Origin()), getattr(model, "_hf_peft_config_loaded", False)
    note_in_adapters(model)
    needed = 0 if is_adapter else model.get_memory_footprint() + origin.leftovers.nbytes
    with (
        _fused_alike(model, () if is_adapter else origin.fused),
        staged(destination, needed) as folder,
        naming(folder, "the model cannot be written", SafetensorError),
    ):
        writer, apart = options.pop("self"), {}
        if getattr(model, "hf_quantizer", None) and not is_adapter and options.get("save_original_format", True):
            tensors, writer = _as_stored(model, origin), copy_with(model, hf_quantizer=None)
            apart = {
                name: tensors.pop(name)
                for name in to_keep_apart(model, {name: each.ndim for name, each in tensors.items()})
            }
            options |= {"state_dict": tensors, "save_original_format": False}
        type(model).save_pretrained(writer, str(folder), **options)
        if (folder / CONFIG).exists():
            write_json(folder / CONFIG, _with_stored_settings(read_json(folder, CONFIG), origin, type(model.config)))
            names = Names({name: origin.stored.get(name, name) for name in _formats_of(model)}, dense_layers(model))
            finish(folder, model, names, origin.leftovers, apart, model.dtype, _LEFTOVER_SHARD_BYTES)
    if pushes:  # transformers would have sent the folder before it was finished
        known = inspect.signature(model.push_to_hub).parameters
        model.push_to_hub(**{"repo_id": destination.name} | {key: options[key] for key in options if key in known})
