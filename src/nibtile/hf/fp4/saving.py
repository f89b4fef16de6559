"""`save_pretrained`, all or nothing, in the names of the checkpoint and with all that it held."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from nibtile.checkpoint.errors import naming
from nibtile.checkpoint.folder import CONFIG, read_json, write_json
from nibtile.checkpoint.leftovers import Leftovers
from nibtile.hf.fp4.adapters import note_in_adapters
from nibtile.hf.fp4.finishing import Names, dense_layers, finish, to_keep_apart
from nibtile.hf.fp4.layers import dense_twin, dtype_of
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.fp4.staging import staged
from nibtile.hf.fp4.storing import formats_of, tensors_of
from nibtile.hf.layers.overrides import copy_with, override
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


def _restore_stored_settings(folder: Path, origin: Origin, kind: Any) -> None:
    """Engines go by the checkpoint's class name, and read keys that transformers turns into others and drops.

    Those come back, unless they would undo a change to the config.
    """
    settings = read_json(folder, CONFIG)
    if any(not hasattr(transformers, each) for each in origin.settings.get("architectures") or ()):
        settings = settings | {"architectures": origin.settings["architectures"]}

    def merged(stored: Any, own: Any) -> Any:
        if not isinstance(stored, dict) or not isinstance(own, dict):
            return own
        dropped = {key: value for key, value in stored.items() if key not in ("auto_map", "torch_dtype")}
        return dropped | {
            key: merged(stored.get(key), each) if key.endswith("_config") else each for key, each in own.items()
        }

    def as_read(content: dict[str, Any]) -> Any:
        write_json(folder / CONFIG, content)
        return kind.from_json_file(folder / CONFIG).to_dict()

    if (whole := merged(origin.settings, settings)) != settings:
        with contextlib.suppress(ValueError, StrictDataclassError):  # an old key contradicts a changed one
            before, after = as_read(settings), as_read(whole)
            settings = whole if merged(after, before) == merged(after, after) else settings
    write_json(folder / CONFIG, settings)


@contextlib.contextmanager
def _fused_alike(model: Module, groups: Sequence[Sequence[str]]) -> Iterator[None]:
    """Merging an adapter makes its layers dense. Those that an engine fuses with them are then written dense too."""
    layers, packed = dict(model.named_modules()), dict[str, Module]()
    for group in groups:
        if any("weight" in layers[name]._parameters for name in group if name in layers):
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
        if formats_of(model):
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
            _restore_stored_settings(folder, origin, type(model.config))
            names = Names({name: origin.stored.get(name, name) for name in formats_of(model)}, dense_layers(model))
            finish(folder, model, names, origin.leftovers, apart, model.dtype, _LEFTOVER_SHARD_BYTES)
    if pushes:  # transformers would have sent the folder before it was finished
        known = inspect.signature(model.push_to_hub).parameters
        model.push_to_hub(**{"repo_id": destination.name} | {key: options[key] for key in options if key in known})
