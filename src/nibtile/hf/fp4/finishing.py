"""The last step of writing a checkpoint: its leftovers, and a config by which other readers get it right or raise."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Embedding, Module
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, rename_source_key
from transformers.pytorch_utils import Conv1D

from nibtile.checkpoint import compressed
from nibtile.checkpoint.errors import naming
from nibtile.checkpoint.folder import CONFIG, GUARD, GUARD_KEY, JOINED, JOINED_INDEX, VLLM_GUARD, read_json, write_json
from nibtile.checkpoint.leftovers import Leftovers
from nibtile.checkpoint.shards import Entry, append_shards, entries_in, read_entries, write_index
from nibtile.hf.fp4.experts import is_experts
from nibtile.hf.fp4.matching import by_kind, expert_of

_PUBLISHED_GPT_OSS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


@dataclass(frozen=True)
class Names:
    """A model's layers by its own names, which need not be the stored ones. Readers match by either."""

    stored: Mapping[str, str]  # for each packed matrix, its name in the checkpoint
    dense: Iterable[str]


def dense_layers(model: Module, but: Iterable[str] = ()) -> list[str]:
    """All that a reader of the format might take for a linear layer: routers too, and a pattern for dense experts."""
    skipped, names = set(but), []
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if name in skipped or isinstance(module, Embedding):
            continue
        if is_experts(module):
            names.append(compressed.pattern_for(name))
        elif weight is not None and weight.ndim == 2:
            names.append(name)
    return names


def _converter_of(name: str, transforms: tuple[list[Any], list[Any]]) -> tuple[str, Any, int]:
    """The model's key for a stored name, the converter that makes it if one does, and its place among that one's."""
    key, pattern = rename_source_key(name, *transforms)
    converter = next((each for each in transforms[1] if pattern in each.source_patterns), None)
    return key, converter, 0 if converter is None else converter.source_patterns.index(pattern)


def to_keep_apart(model: Any, axes: Mapping[str, int]) -> list[str]:
    """Of dense tensors with that many axes, the convolutions that transformers joins as it loads.

    In a quantised checkpoint its 5.27 fails to, and vLLM reads only the parts. So each gets an index of its own.
    """
    transforms = by_kind(get_model_conversion_mapping(model))
    found = {name: _converter_of(name, transforms)[1] for name in axes if axes[name] == 3 and "conv" in name}
    return [name for name, each in found.items() if each and [type(step) for step in each.operations] == [Concatenate]]


def _add_joined(folder: Path, model: Any, parts: Mapping[str, Tensor]) -> None:
    transforms, joined = by_kind(get_model_conversion_mapping(model)), defaultdict(list)
    for name in sorted(parts, key=lambda name: _converter_of(name, transforms)[2]):
        joined[_converter_of(name, transforms)[0]].append(parts[name])
    with naming(folder / JOINED, "cannot be written", SafetensorError):
        save_file({key: torch.cat(each).cpu() for key, each in joined.items()}, folder / JOINED, {"format": "pt"})
    entries = {name: each for name, each in read_entries(folder).items() if name not in parts}
    write_index(folder, entries | entries_in(folder / JOINED), JOINED_INDEX)


def finish(
    folder: Path,
    model: Any,
    names: Names,
    leftovers: Leftovers,
    apart: Mapping[str, Tensor],
    dtype: torch.dtype,
    shard_bytes: int,
) -> None:
    """`folder` holds the config and the tensors of `model`, which may be a skeleton, other than those `apart`."""

    def append(tensors: Mapping[str, Tensor]) -> None:
        append_shards(
            folder, {name: ((each.dtype, each.shape), each.cpu) for name, each in tensors.items()}, shard_bytes
        )

    config, own = read_json(folder, CONFIG), read_entries(folder)
    config.pop("quantization_config", None)
    if leftovers:
        leftovers.add_to(folder, dtype, shard_bytes)
    if apart:
        append(apart)
    if compressed.formats_in(entries := read_entries(folder)):
        config["quantization_config"] = settings = _settings(entries, names)
        if _transformers_misreads(model, names, own, len(settings["config_groups"])):
            config[GUARD_KEY] = GUARD
        elif apart:
            _add_joined(folder, model, apart)
            config[GUARD_KEY] = JOINED_INDEX
        if model.config.model_type == "gpt_oss" and any(".experts." in name for name in names.stored):
            append({VLLM_GUARD: torch.zeros(1, dtype=torch.uint8)})  # or it would pass over the experts
    elif any(name.endswith("_proj_blocks") for name in entries):
        config["quantization_config"] = _PUBLISHED_GPT_OSS
    write_json(folder / CONFIG, config)


def _settings(entries: Mapping[str, Entry], names: Names) -> dict[str, Any]:
    formats, dense = compressed.formats_in(entries), list(names.dense)
    for name, entry in entries.items():
        if name.endswith(".weight") and len(entry.shape) == 2 and name.removesuffix(".weight") not in formats:
            dense.append(name.removesuffix(".weight"))
        elif ".experts." in name and len(entry.shape) == 3:
            dense.append(compressed.pattern_for(name.rpartition(".experts.")[0] + ".experts"))
    inputs = {layer for layer in formats if f"{layer}.{compressed.INPUT_SCALE}" in entries}
    inputs |= {name for name, stored in names.stored.items() if stored in inputs}
    formats |= {name: formats[stored] for name, stored in names.stored.items() if stored in formats}
    return compressed.settings_for(formats, dense, inputs)


def _transformers_misreads(model: Any, names: Names, entries: Mapping[str, Entry], groups: int) -> bool:
    """Its compressed-tensors loader has one way for experts, and where that does not fit it leaves them random.

    It stacks MXFP4 matrices that are stored one by one, if the model has a rule for that. It drops tensor scales and
    biases, takes dense ones that it stacks for FP4 too, and turns Llama 4's stacks into layers that nothing fills.
    It leaves a Conv1D random too.
    """
    for name, module in model.named_modules():
        stock = getattr(vars(module).get("_stock"), "module", module)
        if type(stock).__name__ == "Llama4TextExperts" or (isinstance(stock, Conv1D) and name in names.stored):
            return True
    transforms, formats = by_kind(get_model_conversion_mapping(model)), compressed.formats_in(entries)
    has_fp4_stacks = bool(names.stored.keys() - dict(model.named_modules()).keys())

    def is_stacked(name: str) -> bool:
        return rename_source_key(name, *transforms)[1] is not None

    dense = [name for name in entries if expert_of(name) is not None and name.removesuffix(".weight") not in formats]
    if any(is_stacked(name) or (has_fp4_stacks and name.endswith(".bias")) for name in dense):
        return True
    experts = [layer for layer in formats if has_fp4_stacks and expert_of(f"{layer}.weight") is not None]
    return any(formats[each] != "mxfp4" or groups > 1 or not is_stacked(f"{each}.weight") for each in experts)
