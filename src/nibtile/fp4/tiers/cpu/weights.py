"""Reading a weight's row, a chunk at a time. A chunk is as many groups of 16 values as a register has 32-bit lanes.

Each lane takes one group, so a vector of sums meets a vector of scales. A row's last chunk ends where the row does, and
overlaps the one before it. So nothing is masked, and nothing is read past a row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.params import FP4Operand
from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import maximum, minimum
from nibtile.runtime.cpu.instruction_sets import InstructionSet
from nibtile.runtime.cpu.language import Value, constant, shuffle, where
from nibtile.runtime.cpu.minifloats import e4m3

GROUP = 16
_TWICE = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]  # each code's value is half of an integer
# The place in its group of each byte of a lane, for the four registers that `doubled_codes` gives.
PLACES = [[8 * word + 2 * byte + nibble for byte in range(4)] for word in range(2) for nibble in range(2)]


class Weights(NamedTuple):
    """Matrices `[E, N, K]` and their epilogue `[E, N]`. The fields are tensors on the host, and arrays in a kernel."""

    codes: Any
    scales: Any
    global_scale: Any
    bias: Any

    def at(self, matrix: Any) -> "Weights":
        return Weights(*(None if each is None else each[matrix] for each in self))

    def finish(self, acc: Value, feature: Value) -> Value:
        acc = acc if self.global_scale is None else acc * self.global_scale.load(feature)
        return acc if self.bias is None else acc + self.bias.load(feature)


def weights_of(weight: FP4Operand, bias: Tensor | None, isa: InstructionSet) -> Weights:
    """Rows that are strided, or shorter than a chunk, are copied."""
    codes, scales, format, _, global_scale = weight
    if (missing := GROUP * isa.lanes - 2 * codes.shape[-1]) > 0:
        codes = torch.nn.functional.pad(codes, (0, missing // 2))
        scales = torch.nn.functional.pad(scales, (0, missing // BLOCK_SIZES[format]))
    codes, scales = (each if each.stride(-1) == 1 else each.contiguous() for each in (codes, scales))
    weights = Weights(codes, scales, None if global_scale is None else global_scale.expand(codes.shape[:-1]), bias)
    return weights if codes.ndim == 3 else Weights(*(None if each is None else each[None] for each in weights))


def chunk_start(chunk: Value, groups: Value, isa: InstructionSet) -> Value:
    """The chunk's first group."""
    return minimum(chunk * isa.lanes, maximum(groups - isa.lanes, 0))


def lane_order(isa: InstructionSet) -> list[int]:
    """Each lane's group, and each group's lane. AVX2 shuffles cheaply only within a register's halves."""
    return [0, 1, 4, 5, 2, 3, 6, 7] if isa.lanes == 8 else list(range(isa.lanes))


def lane_of(group: Value, isa: InstructionSet) -> Value:
    """The same at run time."""
    return group & 1 | group >> 1 & 2 | group << 1 & 4 if isa.lanes == 8 else group


def doubled_codes(row: Array, group: Value, offset: int, isa: InstructionSet) -> list[Value]:
    """Twice the codes' values plus `offset`, as four registers of bytes."""
    halves = [row.load(group * 8 + half * 4 * isa.lanes, 4 * isa.lanes).view("i32") for half in range(2)]
    words = [shuffle(halves[0], halves[1], [2 * each + word for each in lane_order(isa)]) for word in range(2)]
    table = [each + offset for each in _TWICE]
    return [isa.lookup(table, nibbles.view("i8") & 15) for word in words for nibbles in (word, word >> 4)]


def dequantized(row: Array, group: Value, scales: Value, isa: InstructionSet) -> Iterator[tuple[int, Value]]:
    """The values at each place of the groups, given half of their scales."""
    for bytes_, places in zip(doubled_codes(row, group, 0, isa), PLACES, strict=True):
        for byte, place in enumerate(places):
            yield place, (bytes_.view("i32") << 24 - 8 * byte >> 24).to("float") * scales


def block_scales(row: Array, group: Value, format: str, factor: float, isa: InstructionSet) -> Value:
    """Times a power of two. NVFP4's come cheapest over 256."""
    if format == "nvfp4":
        return e4m3(row.load(group, isa.lanes), factor, lane_order(isa))
    byte = row.load(group >> 1, isa.lanes // 2)[[each // 2 for each in lane_order(isa)]].to("i32", signed=False)
    is_extreme = (byte + 1 & 254) == 0  # the least is subnormal, and the greatest NaN
    return (byte << 23 | where(is_extreme, constant(1 << 22, "i32"), 0)).view("float") * factor
