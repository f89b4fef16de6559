"""How a kernel sees memory: a tensor argument, or an array on its thread's stack."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nibtile.runtime.cpu.language import Value, alike, allocate, call, constant, emit, statement, type_of, vector, where

_KINDS = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "i16",
    torch.uint8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass(frozen=True)
class Array:
    """Indexing takes leading axes. `load` and `store` go along the last one, and see every float as float32."""

    address: Value
    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    def __getitem__(self, indices: Any) -> "Array":
        indices = indices if isinstance(indices, tuple) else (indices,)
        offset = sum(index * stride for index, stride in zip(indices, self.strides[: len(indices)], strict=True))
        return Array(self._plus(offset), self.dtype, self.shape[len(indices) :], self.strides[len(indices) :])

    def shifted(self, elements: Value | int) -> "Array":
        """The same axes from a later start."""
        return replace(self, address=self._plus(elements))

    def transposed(self) -> "Array":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def load(self, at: Value | int = 0, lanes: int = 1) -> Value:
        kind = _KINDS[self.dtype]
        if self._is_dense(lanes):
            raw = emit(f"load {type_of(kind, lanes)}, {self._at(at)}, align 1", kind, lanes)
        else:
            raw = vector([emit(f"load {kind}, {self._at(at + lane)}, align 1", kind) for lane in range(lanes)])
        if self.dtype == torch.bfloat16:
            return (raw.to("i32", signed=False) << 16).view("float")
        return raw.to("float") if self.dtype == torch.float16 else raw

    def index(self, at: Value | int = 0) -> Value:
        """An int32 or int64 element, in 64 bits."""
        return self.load(at).to("i64")

    def store(self, at: Value | int, values: Value) -> None:
        raw = _to_bfloat16(values) if self.dtype == torch.bfloat16 else values.to(_KINDS[self.dtype])
        if self._is_dense(raw.lanes):
            return statement(f"store {raw}, {self._at(at)}, align 1")
        for lane in range(raw.lanes):
            statement(f"store {raw[lane]}, {self._at(at + lane)}, align 1")

    def prefetch(self, at: Value | int) -> None:
        """The address need not be valid."""
        call("llvm.prefetch.p0", "void", 1, self._at(at), *(constant(each, "i32") for each in (0, 3, 1)))

    def _is_dense(self, lanes: int) -> bool:
        return lanes == 1 or (isinstance(self.strides[-1], int) and self.strides[-1] == 1)

    def _at(self, index: Value | int) -> Value:
        assert len(self.shape) <= 1
        return self._plus(index * self.strides[0]) if self.shape else self.address

    def _plus(self, elements: Value | int) -> Value:
        return emit(f"getelementptr {_KINDS[self.dtype]}, {self.address}, {alike(elements)[0]}", "ptr")


def dense(address: Value, dtype: torch.dtype, shape: Sequence[Any]) -> Array:
    return Array(address, dtype, tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def on_stack(*shape: int) -> Array:
    """Of float32, and not cleared. A kernel's arrays must stay within 256 KiB."""
    return dense(Value(allocate(f"[{math.prod(shape)} x float]"), "ptr"), torch.float32, shape)


def pointer(address: Value) -> Value:
    return emit(f"inttoptr {address} to ptr", "ptr")


def _to_bfloat16(values: Value) -> Value:
    bits = values.view("i32")
    return where(values != values, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to("i16")
