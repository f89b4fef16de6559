"""What a checkpoint stores and a loaded model does not use. A save writes it all again, so that nothing is lost."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nibtile.checkpoint import compressed
from nibtile.checkpoint.errors import naming
from nibtile.checkpoint.folder import UNUSED_SCALES
from nibtile.checkpoint.shards import Entry, Layout, append_shards, read_entries
from nibtile.checkpoint.weights import Weight

_MOST_READ = 2**26  # bytes of one file. More are mapped, and take no memory until a save.
_Pending = dict[str, tuple[Layout, Callable[[], Tensor]]]


@dataclass(frozen=True)
class Leftovers:
    """All by their stored names."""

    weights: dict[str, Weight] = field(default_factory=dict)  # such as the layers for drafting
    scales: dict[str, Entry] = field(default_factory=dict)  # calibrated for activations and caches
    inputs: dict[str, str] = field(default_factory=dict)  # for a layer, the scale that is its NVFP4 input's

    def __bool__(self) -> bool:
        return bool(self.weights or self.scales)

    def __deepcopy__(self, memo: object) -> "Leftovers":
        return self

    def __reduce__(self) -> Any:
        """A view would take all of its file along."""
        copies = self._with_entries(lambda entry: replace(entry, held=entry.read().reshape(-1).view(torch.uint8)))
        return Leftovers, (copies.weights, copies.scales, self.inputs)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries())

    def with_input_scales(self, scales: dict[str, Tensor]) -> "Leftovers":
        """By layer, as compressed-tensors stores them."""
        inputs = {layer: f"{layer}.{compressed.INPUT_SCALE}" for layer in scales}
        entries = {
            name: Entry(name, Path(), 0, each.dtype, (1,), held=each.view(torch.uint8))
            for name, each in zip(inputs.values(), scales.values(), strict=True)
        }
        return Leftovers(self.weights, self.scales | entries, self.inputs | inputs)

    def held(self) -> "Leftovers":
        """With the bytes at hand, so that the files may be replaced or deleted."""
        sizes: Counter[Path] = Counter()
        for entry in self._entries():
            sizes[entry.path] += entry.nbytes

        @cache
        def mapped(path: Path) -> Tensor:
            with naming(path, "cannot be read", RuntimeError):
                return torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8, device="cpu")

        def hold(entry: Entry) -> Entry:
            if entry.held is not None or sizes[entry.path] <= _MOST_READ:
                return replace(entry, held=entry.read().reshape(-1).view(torch.uint8))
            return replace(entry, held=mapped(entry.path)[entry.offset : entry.offset + entry.nbytes])

        return self._with_entries(hold)

    def add_to(self, folder: Path, dtype: torch.dtype, shard_bytes: int) -> None:
        """To the checkpoint just written there. `dtype` is that of decoded FP8.

        An NVFP4 layer's input scale goes into the shards. The format has no place for the other scales, and vLLM
        refuses a tensor that it does not expect, so they get a file that the index does not name.
        """
        stored, scales = read_entries(folder), dict(self.scales)
        pending: _Pending = {}
        for weight in self.weights.values():
            if not stored.keys() & {weight.name, f"{weight.name}_packed"}:
                pending |= _pending(weight, dtype)
        for layer, name in self.inputs.items():
            is_nvfp4 = f"{layer}.weight_global_scale" in stored or f"{layer}.weight_global_scale" in pending
            if is_nvfp4 and (scale := compressed.input_scale_of(scales[name])) is not None:
                pending[f"{layer}.{compressed.INPUT_SCALE}"] = (scale.dtype, (1,)), scale.clone
                del scales[name]
        if pending or scales:
            append_shards(folder, pending, shard_bytes)
        if scales:
            with naming(folder / UNUSED_SCALES, "cannot be written", SafetensorError):
                save_file(
                    {name: each.read() for name, each in scales.items()}, folder / UNUSED_SCALES, {"format": "pt"}
                )

    def _entries(self) -> list[Entry]:
        return [*self.scales.values(), *(entry for each in self.weights.values() for entry in each.parts.values())]

    def _with_entries(self, change: Callable[[Entry], Entry]) -> "Leftovers":
        def changed(weight: Weight) -> Weight:
            parts: dict[str, Any] = {part: change(entry) for part, entry in weight.parts.items()}
            return replace(weight, **parts)

        weights = {name: changed(weight) for name, weight in self.weights.items()}
        return Leftovers(weights, {name: change(entry) for name, entry in self.scales.items()}, self.inputs)


def _pending(weight: Weight, dtype: torch.dtype) -> _Pending:
    """In the terms of the other weights: FP8 decoded, and an FP4 matrix under compressed-tensors' names."""
    if weight.format == "fp8":
        return {weight.name: ((dtype, weight.shape), partial(weight.dense, dtype))}
    if weight.format is None or len(weight.shape) != 2:
        return {each.name: ((each.dtype, each.shape), each.read) for each in weight.parts.values()}
    layer = weight.name.removesuffix(".weight")

    def part(name: str) -> Tensor:
        return compressed.tensors_of(layer, weight.fp4())[name]

    layouts = compressed.layouts_of(layer, weight.shape, weight.format)
    return {name: (layout, partial(part, name)) for name, layout in layouts.items()}
