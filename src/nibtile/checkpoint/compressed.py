"""Writing the compressed-tensors format."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from nibtile.checkpoint.shards import Entry, Layout
from nibtile.fp4 import FP4Tensor
from nibtile.fp4.formats import BLOCK_SIZES

INPUT_SCALE = "input_global_scale"
_SCALE_DTYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.uint8}


def storable(scale: Tensor) -> Tensor:
    """The nearest tensor scale that its stored reciprocal gives back: a second round trip changes no float."""
    return scale.cpu().reciprocal().reciprocal()


def layouts_of(layer: str, shape: tuple[int, ...], format: str) -> dict[str, Layout]:
    rows, columns = shape
    layouts: dict[str, Layout] = {
        f"{layer}.weight_packed": (torch.uint8, (rows, columns // 2)),
        f"{layer}.weight_scale": (_SCALE_DTYPES[format], (rows, columns // BLOCK_SIZES[format])),
    }
    return layouts | ({f"{layer}.weight_global_scale": (torch.float32, (1,))} if format == "nvfp4" else {})


def tensors_of(layer: str, weight: FP4Tensor) -> dict[str, Tensor]:
    """Copies on the CPU."""
    parts = [weight.codes, weight.scales.view(_SCALE_DTYPES[weight.format])]
    if weight.global_scale is not None:
        values = weight.global_scale.cpu().unique()
        if len(values) != 1:
            raise ValueError(f"{layer} has a tensor scale for each row, but compressed-tensors stores one for a matrix")
        parts.append(values.reciprocal())
    copies = (part.to("cpu", copy=True, memory_format=torch.contiguous_format) for part in parts)
    return dict(zip(layouts_of(layer, weight.shape, weight.format), copies, strict=True))


def input_scale_of(entry: Entry) -> Tensor | None:
    """Any producer's tensor scale for NVFP4 inputs, in this format's terms. None if it is not one positive number."""
    given = entry.read().float().reshape(-1)
    scale = given if entry.name.endswith(INPUT_SCALE) else given.reciprocal()
    return scale if len(scale) == 1 and 0 < scale.item() < torch.inf else None


def formats_in(entries: Mapping[str, Entry]) -> dict[str, str]:
    """Of each FP4 layer."""
    layers = [name.removesuffix(".weight_packed") for name in entries if name.endswith(".weight_packed")]
    return {layer: "nvfp4" if f"{layer}.weight_global_scale" in entries else "mxfp4" for layer in layers}


def pattern_for(module: str) -> str:
    """For `ignore`: the module, and all inside it."""
    return rf"re:{re.escape(module)}(\..*)?$"


def _arguments(format: str, dynamic: bool | str) -> dict[str, Any]:
    return {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "dynamic": dynamic,
        "strategy": "tensor_group" if format == "nvfp4" else "group",
        "group_size": BLOCK_SIZES[format],
        "scale_dtype": str(_SCALE_DTYPES[format]),
    }


def settings_for(formats: Mapping[str, str], dense: Iterable[str], inputs: Container[str] = ()) -> dict[str, Any]:
    """A config's `quantization_config`, from each FP4 layer's format, the dense ones, and those with input scales."""
    kinds = {name: (format, format == "nvfp4" and name in inputs) for name, format in formats.items()}
    used, distinct = sorted(set(formats.values())), sorted(set(kinds.values()))
    groups = {
        f"group_{number}": {
            "targets": ["Linear"] if len(distinct) == 1 else [name for name in kinds if kinds[name] == kind],
            "format": f"{kind[0]}-pack-quantized",
            "weights": _arguments(kind[0], False),
            "input_activations": _arguments("nvfp4", "local") if kind[1] else None,
            "output_activations": None,
        }
        for number, kind in enumerate(distinct)
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": f"{used[0]}-pack-quantized" if len(used) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": sorted(set(dense)),
    }
