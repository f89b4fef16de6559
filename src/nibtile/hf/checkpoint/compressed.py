"""Writing the compressed-tensors format, for weights alone."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from nibtile.fp4 import FP4Tensor
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.hf.checkpoint.shards import Layout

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


def settings_for(formats: Mapping[str, str], dense: Iterable[str]) -> dict[str, Any]:
    """A config's `quantization_config`, for each FP4 layer's format and the names of the dense ones."""
    used = sorted(set(formats.values()))
    groups = {
        f"group_{number}": {
            "targets": ["Linear"] if len(used) == 1 else [name for name in formats if formats[name] == format],
            "format": f"{format}-pack-quantized",
            "weights": {
                "num_bits": 4,
                "type": "float",
                "symmetric": True,
                "dynamic": False,
                "strategy": "tensor_group" if format == "nvfp4" else "group",
                "group_size": BLOCK_SIZES[format],
                "scale_dtype": str(_SCALE_DTYPES[format]),
            },
            "input_activations": None,
            "output_activations": None,
        }
        for number, format in enumerate(used)
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": f"{used[0]}-pack-quantized" if len(used) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": sorted(set(dense)),
    }
