"""safetensors files, a tensor or one slab of it at a time.

The safetensors library checks each file. It reads whole tensors and writes whole shards, so the bytes move here.
"""

import json
import math
import os
import pickle
import shutil
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nibtile.checkpoint.errors import fault, naming
from nibtile.checkpoint.folder import INDEX, SINGLE, member, shard_of_tensors, write_json

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "C64": torch.complex64},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LARGEST_HEADER = 10**8  # the format's own limit

Layout = tuple[torch.dtype, tuple[int, ...]]


def size_of(layout: Layout) -> int:
    return layout[0].itemsize * math.prod(layout[1])


@dataclass(frozen=True)
class Entry:
    """Where a tensor's bytes are."""

    name: str
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    runs: tuple[range, ...] = ()  # Given, it is only these bytes of every `period`.
    period: int = 0
    held: Tensor | None = None  # Given, these bytes stand in for the file's.

    @property
    def nbytes(self) -> int:
        return size_of((self.dtype, self.shape))

    def read(self, index: int | None = None) -> Tensor:
        """The tensor, or with an index, that slab of its first axis."""
        out = torch.empty(self.shape if index is None else self.shape[1:], dtype=self.dtype, device="cpu")
        target, spans = _bytes_of(out), [(self.offset + (index or 0) * out.nbytes, out.nbytes)]
        if self.runs:
            assert index is None
            repeats = range(out.nbytes // sum(map(len, self.runs)))
            spans = [(self.offset + each * self.period + run.start, len(run)) for each in repeats for run in self.runs]
        if self.held is not None:
            target[:] = self.held[spans[0][0] - self.offset :][: out.nbytes].numpy().data
            return out
        with naming(self.path, "cannot be read"), self.path.open("rb") as file:
            for start, size in spans:
                file.seek(start)
                if file.readinto(target[:size]) != size:
                    raise fault(self.path, f"is truncated inside {self.name}")
                target = target[size:]
        return out

    def share(self, axis: int, runs: Sequence[range], size: int) -> "Entry":
        """Some `runs` along an axis, counted as if that had `size` entries."""
        period = size_of((self.dtype, self.shape[axis:]))
        shape = *self.shape[:axis], sum(map(len, runs)) * self.shape[axis] // size, *self.shape[axis + 1 :]
        in_bytes = tuple(range(run.start * period // size, run.stop * period // size) for run in runs)
        return replace(self, shape=shape, runs=in_bytes, period=period)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def read_entries(folder: Path) -> dict[str, Entry]:
    """Every tensor of a checkpoint, after a check of all its files."""
    if not os.path.lexists(folder / INDEX) or os.path.lexists(folder / SINGLE):  # transformers too prefers the latter
        if not os.path.lexists(folder / SINGLE) and any(folder.glob("*.bin")):
            raise fault(folder, f"has no {SINGLE}, and its pickled .bin weights are not read, as they can run code")
        return entries_in(member(folder, SINGLE))
    shards = shard_of_tensors(folder)
    files = {name: entries_in(member(folder, name)) for name in sorted(set(shards.values()))}
    for tensor, name in shards.items():
        if tensor not in files[name]:
            raise fault(folder / name, f"lacks {tensor}, which {INDEX} places there")
    return {key: entry for name, held in files.items() for key, entry in held.items() if shards.get(key, name) == name}


def entries_in(path: Path) -> dict[str, Entry]:
    with naming(path, "is not a valid safetensors file", SafetensorError, ValueError, RecursionError):
        with naming(path, "cannot be read"), path.open("rb") as file:
            size, start = path.stat().st_size, file.read(8)
            length = int.from_bytes(start, "little")
            if start == b"version ":
                raise fault(path, "is a Git LFS pointer, not the weights: run git lfs pull")
            if size < 8 or size < 8 + length <= _LARGEST_HEADER:
                raise fault(path, f"is truncated: its {size:,} bytes end inside the header")
            text = file.read(length) if length <= _LARGEST_HEADER else b""
        try:
            safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            if "not fully covered" not in str(error):
                raise
        header = {name: facts for name, facts in json.loads(text).items() if name != "__metadata__"}
    needed = 8 + length + max((facts["data_offsets"][1] for facts in header.values()), default=0)
    if size != needed:
        raise fault(path, f"is {'truncated' if size < needed else 'too long'}: it has {size:,} bytes, not {needed:,}")

    entries = {}
    for name, facts in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = facts["dtype"], tuple(facts["shape"])
        if dtype == "F4" and shape:  # two values a byte
            dtype, shape = "U8", (*shape[:-1], shape[-1] // 2)
        if dtype not in _DTYPES:
            raise fault(path, f"holds {name} in the unknown type {dtype}")
        entries[name] = Entry(name, path, 8 + length + facts["data_offsets"][0], _DTYPES[dtype], shape)
    return entries


def pickled_entries_in(path: Path) -> dict[str, Entry]:
    """Of a file from `torch.save`, by the unpickler that runs no code."""
    with naming(path, "is not a file of tensors", pickle.UnpicklingError, RuntimeError, AttributeError):
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {
            name: Entry(name, path, 0, each.dtype, tuple(each.shape), held=each.detach().reshape(-1).view(torch.uint8))
            for name, each in tensors.items()
        }


def _shard_name(number: int, count: int) -> str:
    return SINGLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def write_index(folder: Path, entries: Mapping[str, Entry], name: str = INDEX) -> None:
    total = sum(each.nbytes for each in entries.values())
    places = {name: each.path.name for name, each in entries.items()}
    write_json(folder / name, {"metadata": {"total_size": total}, "weight_map": places})


class ShardWriter:
    """Lays out the shards for tensors that are known in advance, which may then arrive in any order."""

    def __init__(self, folder: Path, layouts: Mapping[str, Layout], shard_bytes: int) -> None:
        shards: list[dict[str, Layout]] = [{}]
        filled = 0
        for name, layout in layouts.items():
            if shards[-1] and filled + size_of(layout) > shard_bytes:
                shards.append({})
                filled = 0
            shards[-1][name] = layout
            filled += size_of(layout)
        self._waiting: dict[str, Entry] = {}
        for number, shard in enumerate(shards, 1):
            self._start(folder / _shard_name(number, len(shards)), shard)
        if len(shards) > 1:
            write_index(folder, self._waiting)

    def _start(self, path: Path, layouts: dict[str, Layout]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offsets, end = {}, 0
        # The format allows no gaps, so the widest types go first to keep every tensor aligned.
        for name, (dtype, shape) in sorted(layouts.items(), key=lambda item: -item[1][0].itemsize):
            offsets[name], end = end, end + size_of((dtype, shape))
            header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [offsets[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with naming(path, "cannot be written"):
            path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._waiting |= {name: Entry(name, path, 8 + len(text) + offsets[name], *layouts[name]) for name in layouts}

    def write(self, name: str, tensor: Tensor) -> None:
        entry = self._waiting.pop(name)
        assert (tensor.dtype, tensor.shape) == (entry.dtype, entry.shape), name
        with naming(entry.path, "cannot be written"), entry.path.open("r+b") as file:
            file.seek(entry.offset)
            file.write(_bytes_of(tensor.cpu().contiguous()))

    def finish(self) -> None:
        assert not self._waiting, next(iter(self._waiting))


def append_shards(folder: Path, tensors: Mapping[str, tuple[Layout, Callable[[], Tensor]]], shard_bytes: int) -> None:
    """Add tensors, each made when its turn comes, to a checkpoint that is being written. It then has an index."""
    entries, room = read_entries(folder), folder / "more"
    with naming(folder, "cannot be written"):
        room.mkdir()
        if tensors:
            writer = ShardWriter(room, {name: layout for name, (layout, _) in tensors.items()}, shard_bytes)
            for name, (_, make) in tensors.items():
                writer.write(name, make())
            entries |= read_entries(room)
        paths = list(dict.fromkeys(entry.path for entry in entries.values()))
        moved = {path: path.rename(folder / _shard_name(number, len(paths))) for number, path in enumerate(paths, 1)}
        shutil.rmtree(room)
    write_index(folder, {name: replace(entry, path=moved[entry.path]) for name, entry in entries.items()})
