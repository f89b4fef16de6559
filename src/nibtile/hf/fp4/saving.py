"""A loaded model's FP4 layers as compressed-tensors stores them, where each expert is three layers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from torch.nn import Embedding, Module

from nibtile import fp4
from nibtile.hf.checkpoint import compressed
from nibtile.hf.checkpoint.errors import naming
from nibtile.hf.checkpoint.staging import staged
from nibtile.hf.fp4.matching import PARTS
from nibtile.nn import FP4Experts, FP4Linear

# For each layer of experts, what its checkpoint called the gate, up and down matrices.
ExpertParts = Mapping[str, Sequence[str]]


def dense_layers(model: Module) -> list[str]:
    """All that a reader of the format might take for a linear layer, routers too."""
    weights = (
        (name, each._parameters.get("weight"))
        for name, each in model.named_modules()
        if not isinstance(each, Embedding)
    )
    return [name for name, weight in weights if weight is not None and weight.ndim == 2]


def settings_of(model: Module, parts: ExpertParts) -> dict[str, Any]:
    formats = {}
    for name, module in model.named_modules():
        if isinstance(module, FP4Linear):
            formats[name] = module.weight.format
        elif isinstance(module, FP4Experts):
            for expert in range(module.num_experts):
                formats |= {f"{name}.{expert}.{part}": module.down.format for part in parts.get(name, PARTS)}
    return compressed.settings_for(formats, dense_layers(model))


def tensors_of(model: Module, parts: ExpertParts) -> dict[str, Tensor]:
    """A layer at a time, since `state_dict` would unpack them all on the GPU."""
    tensors: dict[str, Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, (FP4Linear, FP4Experts)):
            module._save_to_state_dict(tensors, f"{name}." if name else "", False)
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


def save_pretrained(model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
    """transformers' own, made all or nothing."""
    if not kwargs.get("is_main_process", args[0] if args else True):
        return
    needed = 0 if getattr(model, "_hf_peft_config_loaded", False) else model.get_memory_footprint()
    with staged(Path(save_directory), needed) as folder, naming(folder, "the model cannot be written", SafetensorError):
        type(model).save_pretrained(model, str(folder), *args, **kwargs)
