"""Which producers' schemes are read. A config only has to name a known one: the tensors say what each layer is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibtile.checkpoint.errors import fault
from nibtile.checkpoint.folder import CONFIG, MODELOPT_CONFIG, read_json

_MODELOPT = (
    *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "mixed_precision", "none"),
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8"),
)
_COMPRESSED = (
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense", "none"),
    *("float-quantized", "naive-quantized", "mxfp8-quantized"),
)


@dataclass(frozen=True)
class Scheme:
    fp8_blocks: tuple[tuple[int, ...], ...]  # the rows and columns that share a scale, where FP8 layers have blocks
    nvfp4_inputs: bool  # whether an NVFP4 layer's `input_scale` is for NVFP4 inputs, and not for FP8 ones or none


def _name(value: object) -> str:
    return str(value).strip().lower()


def _modelopt_layers(settings: dict[str, Any]) -> list[dict[str, Any]]:
    return [settings, *(settings.get("quantized_layers") or {}).values()]


def _modelopt(settings: dict[str, Any]) -> Iterator[str]:
    for layer in _modelopt_layers(settings):
        if _name(layer.get("quant_algo")) not in _MODELOPT:
            yield f"ModelOpt's {layer['quant_algo']!r}"


def _compressed(settings: dict[str, Any]) -> Iterator[str]:
    for group in settings, *(settings.get("config_groups") or {}).values():
        if _name(group.get("format")) not in _COMPRESSED:
            yield f"compressed-tensors' {group['format']!r}"
        if (weights := group.get("weights")) and _name(weights.get("type")) != "float":
            yield f"compressed-tensors with {weights.get('type')} weights"
    if settings.get("transform_config"):
        yield "compressed-tensors with transforms"


def _quark(settings: dict[str, Any]) -> Iterator[str]:
    by_layer = [*settings.get("layer_quant_config", {}).values(), *settings.get("layer_type_quant_config", {}).values()]
    for layer in settings["global_quant_config"], *by_layer:
        if not (weight := layer.get("weight")):
            continue
        values, *scales = weight if isinstance(weight, list) else [weight]
        kind, scale = _name(values["dtype"]), _name(scales[0]["dtype"] if scales else values.get("scale_format"))
        if not (scale in ("e8m0", "e4m3", "fp8_e4m3") if kind == "fp4" else kind.startswith("fp8") and not scales):
            yield f"Quark's {kind} with {scale} scales"
    for algorithm in settings.get("algo_config") or ():
        if _name(algorithm.get("name")) in ("rotation", "quarot"):
            yield "Quark with rotations"


# Each yields what it does not know.
_METHODS: dict[str, Callable[[dict[str, Any]], Iterator[str]]] = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed,
    "quark": _quark,
    "mxfp4": lambda settings: iter(()),
    "fp8": lambda settings: iter(()),
    "mxfp8": lambda settings: iter(()),
}


def take_scheme(folder: Path, config: dict[str, Any]) -> Scheme | None:
    """Check a checkpoint's scheme, and remove it from `config`. None is a dense checkpoint."""
    holders = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    found = [each.pop(key, None) for each in holders for key in ("quantization_config", "compression_config")]
    path, settings = folder / CONFIG, next(filter(None, found), None)
    try:
        if (folder / MODELOPT_CONFIG).exists() and not (settings and "quant_method" in settings):
            path = folder / MODELOPT_CONFIG
            settings = read_json(folder, MODELOPT_CONFIG)["quantization"] | {"quant_method": "modelopt"}
        if settings is None:
            return None
        method = _name(settings.get("quant_method")).replace("_", "-").replace("modelopt-fp4", "modelopt")
        if method not in _METHODS:
            known = ", ".join(_METHODS)
            raise fault(path, f"has the unknown quant_method {settings.get('quant_method')!r}; nibtile reads {known}")
        for unknown in _METHODS[method](settings):
            raise fault(path, f"has an unknown scheme, {unknown}; nibtile reads NVFP4, MXFP4 and FP8 weights")
        groups = (settings.get("config_groups") or {}).values()
        given = [
            settings.get("weight_block_size"),
            *((each.get("weights") or {}).get("block_structure") for each in groups),
        ]
        blocks = [tuple(each) for each in given if isinstance(each, list) and len(each) == 2] or [(128, 128)]
        if not all(type(size) is int and size > 0 for block in blocks for size in block):
            raise TypeError(f"its blocks are {blocks}")
        algorithms = {_name(each.get("quant_algo")) for each in _modelopt_layers(settings)}
        return Scheme(tuple(blocks), {each for each in algorithms if "nvfp4" in each} == {"nvfp4"})
    except (AttributeError, KeyError, TypeError) as error:
        raise fault(path, f"has malformed quantisation settings ({type(error).__name__}: {error})") from error
