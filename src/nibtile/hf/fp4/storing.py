"""A loaded model's packed layers as compressed-tensors stores them, where each of an expert's matrices is a layer."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nibtile import fp4
from nibtile.checkpoint import compressed
from nibtile.fp8.tensor import FP8Tensor
from nibtile.hf.fp4.experts import is_experts
from nibtile.hf.fp4.finishing import dense_layers
from nibtile.hf.fp4.layers import PACKED
from nibtile.nn import FP4Experts
from nibtile.nn.module import PackedLinear


def _parts_of(layer: Any) -> Sequence[str]:
    stock = vars(layer).get("_stock")
    return ("gate_proj", "up_proj", "down_proj")[not layer.gated :] if stock is None else stock.parts


def _format_of(weight: Any) -> str:
    if not isinstance(weight, FP8Tensor):
        return weight.format
    scales = compressed.fp8_scales(weight.scales if weight.scales.ndim == 2 else weight.scales[0], weight.group)
    return compressed.fp8_format(weight.shape[-2:], (scales.dtype, scales.shape))


def formats_of(model: Any) -> dict[str, str]:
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
    return compressed.settings_for(formats_of(model), dense_layers(model))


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
