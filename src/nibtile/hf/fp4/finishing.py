"""The last step of writing a checkpoint: its leftovers, and a config by which other readers get it right or raise."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import Embedding, Module
from transformers.core_model_loading import rename_source_key

from nibtile.checkpoint import compressed
from nibtile.checkpoint.folder import CONFIG, GUARD, GUARD_KEY, read_json, write_json
from nibtile.checkpoint.leftovers import Leftovers
from nibtile.checkpoint.shards import Entry, read_entries
from nibtile.hf.fp4.eligible import is_experts
from nibtile.hf.fp4.matching import expert_of, transforms_of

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

    formats: Mapping[str, str]  # of FP4 matrices
    dense: Iterable[str]
    stored: Mapping[str, str]  # for each FP4 matrix that came from a checkpoint, its name there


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


def finish(folder: Path, model: Any, names: Names, leftovers: Leftovers, dtype: torch.dtype, shard_bytes: int) -> None:
    """`folder` holds the config and the tensors of `model`, which may be a skeleton."""
    config, own = read_json(folder, CONFIG), read_entries(folder)
    if leftovers:
        leftovers.add_to(folder, dtype, shard_bytes)
    if compressed.formats_in(entries := read_entries(folder)):
        config["quantization_config"] = settings = _settings(entries, names)
        if _transformers_misreads(model, names, own, len(settings["config_groups"])):
            config[GUARD_KEY] = GUARD
    elif any(name.endswith("_proj_blocks") for name in entries):
        config["quantization_config"] = _PUBLISHED_GPT_OSS
    write_json(folder / CONFIG, config)


def _settings(entries: Mapping[str, Entry], names: Names) -> dict[str, Any]:
    formats, dense = compressed.formats_in(entries), list(names.dense)
    for name, entry in entries.items():
        if name.endswith(".weight") and len(entry.shape) == 2:
            dense.append(name.removesuffix(".weight"))
        elif ".experts." in name and len(entry.shape) == 3:
            dense.append(compressed.pattern_for(name.rpartition(".experts.")[0] + ".experts"))
    inputs = {layer for layer in formats if f"{layer}.{compressed.INPUT_SCALE}" in entries}
    inputs |= {name for name, stored in names.stored.items() if stored in inputs}
    return compressed.settings_for({**formats, **names.formats}, dense, inputs)


def _transformers_misreads(model: Any, names: Names, entries: Mapping[str, Entry], groups: int) -> bool:
    """Its compressed-tensors loader has one way for experts, and where that does not fit it leaves them random.

    It stacks MXFP4 matrices that are stored one by one, if the model has a rule for that. It drops tensor scales and
    biases, takes dense ones that it stacks for FP4 too, and turns Llama 4's stacks into layers that nothing fills.
    """
    if any(type(each).__name__ == "Llama4TextExperts" for each in model.modules()):
        return True
    transforms, formats = transforms_of(model), compressed.formats_in(entries)
    has_fp4_stacks = bool(names.formats.keys() - dict(model.named_modules()).keys())

    def is_stacked(name: str) -> bool:
        return rename_source_key(name, *transforms)[1] is not None

    dense = [name for name in entries if expert_of(name) is not None]
    if any(is_stacked(name) or (has_fp4_stacks and name.endswith(".bias")) for name in dense):
        return True
    experts = [layer for layer in formats if has_fp4_stacks and expert_of(f"{layer}.weight") is not None]
    return any(formats[each] != "mxfp4" or groups > 1 or not is_stacked(f"{each}.weight") for each in experts)
