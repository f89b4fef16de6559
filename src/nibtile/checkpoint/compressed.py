"""Writing the compressed-tensors format."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from nibtile.checkpoint.shards import Entry, Layout
from nibtile.fp4 import FP4Tensor
from nibtile.fp4.formats import AMAX_DIVISOR, BLOCK_SIZES, LEAST_GLOBAL_SCALE
from nibtile.fp8.tensor import FP8Tensor
from nibtile.runtime.integers import ceil_div, tile_for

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


def fp8_scales(scales: Tensor, group: int) -> Tensor:
    """From a row for each row: as MXFP8's or as square blocks', if they are, since engines have kernels for those."""
    scales = scales.to("cpu", copy=True)
    if scales.shape[1] > 1 and group == 32 and torch.equal((powers := scales.to(torch.float8_e8m0fnu)).float(), scales):
        return powers.view(torch.uint8)
    is_square = scales.shape[1] > 1 and torch.equal(scales[::group].repeat_interleave(group, 0)[: len(scales)], scales)
    return scales[::group].contiguous() if is_square else scales


def fp8_format(shape: tuple[int, ...], scales: Layout) -> str:
    """A name for each arrangement of FP8's scales, since each needs a group of its own in the config."""
    dtype, (rows, columns) = scales
    if columns == 1 or dtype == torch.uint8:
        return "fp8" if columns == 1 else "mxfp8"
    group = tile_for(ceil_div(shape[1], columns), 1, 2**30)
    return f"fp8 {1 if rows == shape[0] else group} {group}"


def tensors_of(layer: str, weight: FP4Tensor | FP8Tensor) -> dict[str, Tensor]:
    """Copies on the CPU."""
    if isinstance(weight, FP8Tensor):
        codes = weight.codes.to("cpu", copy=True).view(torch.float8_e4m3fn)
        return {f"{layer}.weight": codes, f"{layer}.weight_scale": fp8_scales(weight.scales, weight.group)}
    parts = [weight.codes, weight.scales.view(_SCALE_DTYPES[weight.format])]
    if weight.global_scale is not None:
        values = weight.global_scale.cpu().unique()
        if len(values) != 1:
            raise ValueError(f"{layer} has a tensor scale for each row, but compressed-tensors stores one for a matrix")
        parts.append(values.reciprocal())
    copies = (part.to("cpu", copy=True, memory_format=torch.contiguous_format) for part in parts)
    return dict(zip(layouts_of(layer, weight.shape, weight.format), copies, strict=True))


def input_scale_for(largest: float) -> Tensor:
    """For NVFP4 inputs of up to that magnitude. The format stores the reciprocal of their tensor scale."""
    scale = max(largest / AMAX_DIVISOR["nearest"], LEAST_GLOBAL_SCALE)
    return torch.tensor([1 / scale], dtype=torch.float32, device="cpu")


def input_scale_of(entry: Entry) -> Tensor | None:
    """Any producer's tensor scale for NVFP4 inputs, in this format's terms. None if it is not one positive number."""
    given = entry.read().float().reshape(-1)
    scale = given if entry.name.endswith(INPUT_SCALE) else given.reciprocal()
    return scale if len(scale) == 1 and 0 < scale.item() < torch.inf else None


def formats_in(entries: Mapping[str, Entry]) -> dict[str, str]:
    """Of each FP4 or FP8 layer."""
    formats = {}
    for name, scales in entries.items():
        if (layer := name.removesuffix(".weight_scale")) == name:
            continue
        if f"{layer}.weight_packed" in entries:
            formats[layer] = "nvfp4" if f"{layer}.weight_global_scale" in entries else "mxfp4"
        elif (codes := entries.get(f"{layer}.weight")) and codes.dtype == torch.float8_e4m3fn:
            formats[layer] = fp8_format(codes.shape, (scales.dtype, scales.shape))
    return formats


def pattern_for(module: str) -> str:
    """For `ignore`: the module, and all inside it."""
    return rf"re:{re.escape(module)}(\..*)?$"


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _anywhere(leaf: str) -> str:
    return rf"re:(.*\.)?{re.escape(leaf)}$"


def _storage(format: str) -> str:
    if format in BLOCK_SIZES:
        return f"{format}-pack-quantized"
    return "mxfp8-quantized" if format == "mxfp8" else "float-quantized"


def _arguments(format: str, dynamic: bool | str) -> dict[str, Any]:
    if format not in BLOCK_SIZES:
        common, block = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": dynamic}, format.split()[1:]
        if format == "mxfp8":
            return common | {"strategy": "group", "group_size": 32, "scale_dtype": str(torch.uint8)}
        return common | (
            {"strategy": "block", "block_structure": [*map(int, block)]} if block else {"strategy": "channel"}
        )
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
    """A `quantization_config`, from each packed layer's format, the dense ones, and those with input scales."""
    kinds = {name: (format, format == "nvfp4" and name in inputs) for name, format in formats.items()}
    used, distinct = sorted(set(map(_storage, formats.values()))), sorted(set(kinds.values()))

    def targets(kind: tuple[str, bool]) -> list[str]:
        names = [name for name in kinds if kinds[name] == kind]
        head = [_anywhere("lm_head")] if "lm_head" in map(_leaf, names) else []  # in vLLM it is no Linear
        return (["Linear"] if len(distinct) == 1 else names) + head

    # An engine may have a layer elsewhere than the checkpoint does, and calls all experts' matrices by three names.
    dense = set(dense)
    leaves = {_leaf(name) for name in dense if not name.startswith("re:")}
    leaves -= {*map(_leaf, formats), "gate_proj", "up_proj", "down_proj"}
    groups = {
        f"group_{number}": {
            "targets": targets(kind),
            "format": _storage(kind[0]),
            "weights": _arguments(kind[0], False),
            "input_activations": _arguments("nvfp4", "local") if kind[1] else None,
            "output_activations": None,
        }
        for number, kind in enumerate(distinct)
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": used[0] if len(used) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": sorted(dense | {_anywhere(leaf) for leaf in leaves if not leaf.isdigit()}),
    }
