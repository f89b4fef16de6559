"""How a module keeps FP4 weights: packed in memory, and plain wherever they are stored."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.packed import PackedFP4Tensor, as_packed, operand_of, pack, unpack, weight_fence
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tensor import FP4Tensor, check_blocks, check_format
from nibtile.fp8 import api as fp8
from nibtile.fp8.tensor import FP8Tensor
from nibtile.runtime.checks import FLOATS, check_tensor

# What follows a weight's name in the keys of its codes, its block scales and its tensor scale, as in ModelOpt's files.
_SUFFIXES = ("", "_scale", "_scale_2")


class FP4Module(torch.nn.Module):
    """The packed tensors are buffers, so that `torch.compile` and memory accounting know them, but are never stored."""

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)  # and not a dense layer's
        # For each weight: its shape, format and layout, and its buffers' names.
        self._held: dict[str, tuple[torch.Size, str, str, tuple[str, ...]]] = {}

    def _packed(self, name: str) -> PackedFP4Tensor:
        shape, format, layout, (codes, scales, global_scale) = self._held[name]
        buffers: dict[str, Any] = self._buffers
        return as_packed(shape, FP4Operand(buffers[codes], buffers[scales], format, layout, buffers[global_scale]))

    def _hold(self, name: str, weight: FP4Tensor | PackedFP4Tensor) -> None:
        packed = pack(weight)
        codes, scales, format, layout, global_scale = operand_of(packed)
        if format == "nvfp4":  # it always has one, so that every NVFP4 layer has the same keys
            global_scale = codes.new_ones((), dtype=torch.float32) if global_scale is None else global_scale.detach()
        names = tuple(f"_{name}{suffix}" for suffix in _SUFFIXES)
        self._held[name] = packed.shape, format, layout, names
        for buffer, data in zip(names, (codes, scales, global_scale), strict=True):
            self.register_buffer(buffer, data, persistent=False)

    def _hold_bias(self, name: str, bias: Tensor | None, weight: str) -> None:
        packed = self._packed(weight)
        if bias is not None:
            check_tensor(name, bias, packed.shape[:-1], FLOATS, packed.device)
        self.register_parameter(name, None if bias is None else torch.nn.Parameter(bias.detach().clone(), False))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `.to()` comes here. A weight is packed anew for another device, and no cast touches it."""
        weights = {name: _moved(self._packed(name), fn) for name in self._held}
        ours = {buffer: self._buffers.pop(buffer) for *_, names in self._held.values() for buffer in names}
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(ours)
        for name, weight in weights.items():
            self._hold(name, weight)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._held:
            plain = unpack(self._packed(name))
            destination[prefix + name] = plain.codes
            destination[prefix + name + "_scale"] = (
                plain.scales.view(torch.float8_e4m3fn) if plain.format == "nvfp4" else plain.scales
            )
            if plain.global_scale is not None:
                destination[prefix + name + "_scale_2"] = plain.global_scale
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others, weights, errors = dict(state_dict), {}, []
        for hook in self._load_state_dict_pre_hooks.values():
            hook(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        for name, (shape, format, *_) in self._held.items():
            keys = [prefix + name + suffix for suffix in _SUFFIXES[: 3 if format == "nvfp4" else 2]]
            absent, found = [key for key in keys if key not in others], [others.pop(key, None) for key in keys]
            missing_keys.extend(absent)
            if not absent:
                try:
                    weights[name] = _checked(found, shape, format)
                except (TypeError, ValueError) as error:
                    errors.append(f"{keys[0]} is not an {format} weight of shape {list(shape)}: {error}")
            elif len(absent) < len(keys):
                errors.append(f"{keys[0]} cannot be loaded without {' and '.join(absent)}")
        for name, bias in self._parameters.items():
            given = others.get(prefix + name, bias)
            if bias is not None and getattr(given, "shape", None) != bias.shape:
                errors.append(f"{prefix}{name} must be a tensor of shape {list(bias.shape)}")
        if errors:  # the layer stays as it was
            error_msgs.extend(errors)
            return

        for name, weight in weights.items():
            if local_metadata.get("assign_to_params_buffers"):
                self._hold(name, weight)
            else:
                self._overwrite(name, pack(weight.to(self._packed(name).device)))
        hooks, self._load_state_dict_pre_hooks = self._load_state_dict_pre_hooks, {}  # they have run
        try:
            super()._load_from_state_dict(
                others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        finally:
            self._load_state_dict_pre_hooks = hooks

    def _overwrite(self, name: str, weight: PackedFP4Tensor) -> None:
        """In place where that is possible, so that a captured graph sees the new values."""
        old, new = (
            [each for each in operand_of(packed) if isinstance(each, Tensor)] for packed in (self._packed(name), weight)
        )
        if [each.shape for each in old] != [each.shape for each in new]:
            return self._hold(name, weight)
        with torch.inference_mode(old[0].is_inference()), torch.no_grad():
            for target, source in zip(old, new, strict=True):
                target.copy_(source)
        weight_fence(old[0])

    def __getstate__(self) -> dict[str, Any]:
        ours = {buffer for *_, names in self._held.values() for buffer in names}
        return super().__getstate__() | {
            "_buffers": {name: data for name, data in self._buffers.items() if name not in ours},
            "_non_persistent_buffers_set": self._non_persistent_buffers_set - ours,
            "_held": {name: self._packed(name) for name in self._held},  # these pickle as plain ones
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_held": {}})
        for name, weight in state["_held"].items():
            self._hold(name, weight)


class PackedLinear(torch.nn.Linear):
    """A `torch.nn.Linear`, so that peft can adapt it, whose weight is no tensor."""

    _packed: Callable[[str], Any]

    def reset_parameters(self) -> None:
        """The weight is loaded, never drawn."""

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight's values."""
        return dequantized(self._packed("weight"), dtype)

    @property
    def W_q(self) -> Any:
        """By this name peft knows that a layer has `dequantize`, which DoRA needs."""
        return self._packed("weight")


def dequantized(weight: PackedFP4Tensor | FP8Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return fp8.dequantize(weight, dtype) if isinstance(weight, FP8Tensor) else unpack(weight).dequantize(dtype)


def zero_weight(shape: tuple[int, ...], format: str, device: torch.device | str | int | None) -> FP4Tensor:
    format = check_format("format", format)
    check_blocks("the weight", shape, format)
    zero = torch.zeros((), dtype=torch.uint8, device=device)
    codes, scales = (zero.expand(*shape[:-1], shape[-1] // size) for size in (2, BLOCK_SIZES[format]))
    return FP4Tensor(codes, scales, format)


def _moved(weight: PackedFP4Tensor, fn: Callable[[Tensor], Tensor]) -> FP4Tensor | PackedFP4Tensor:
    codes, scales, format, layout, global_scale = operand_of(weight)
    probe = fn(codes.new_empty(0))
    if probe.dtype != torch.uint8:  # `Module.type` casts integers too
        return weight if probe.device == weight.device else weight.to(probe.device)
    if global_scale is not None:
        global_scale = fn(global_scale.view(torch.int32)).view(torch.float32)
    if probe.device == weight.device:
        return as_packed(weight.shape, FP4Operand(fn(codes), fn(scales), format, layout, global_scale))
    plain = unpack(weight)
    return FP4Tensor(fn(plain.codes), fn(plain.scales), format, global_scale)


def _checked(tensors: list[Any], shape: torch.Size, format: str) -> FP4Tensor:
    weight = FP4Tensor(tensors[0], tensors[1], format, *tensors[2:])
    if weight.shape != shape:
        raise ValueError(f"its codes stand for {list(weight.shape)}")
    return weight
