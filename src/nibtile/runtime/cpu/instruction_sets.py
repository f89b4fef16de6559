"""The instruction sets that the cpu tier is compiled for, and the two operations that each spells its own way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from nibtile.runtime.cpu.language import Value, call, constant

Dot = Callable[[Sequence[Value], Sequence[Value], int], Value]


@dataclass(frozen=True, eq=False)
class InstructionSet:
    """
    Attributes:
        lanes: of 32 bits in a register.
        lookup: takes 16 numbers and a register of bytes below 16, and gives the bytes that those choose.
        dot: takes two lists of up to four registers of bytes, and sums the products within each 32-bit lane, times a
            factor. The first list's bytes are from -12 to 12, plus `offset`. The second's are signed.
        has_run: on real hardware. Any other checks itself on the user's machine.
    """

    name: str
    machine: str
    llvm_cpu: str
    features: tuple[str, ...]
    lanes: int
    lookup: Callable[[Sequence[int], Value], Value]
    dot: Dot
    offset: int
    has_run: bool = False


def _lookup_by(intrinsic: str) -> Callable[[Sequence[int], Value], Value]:
    """x86 looks up each 16 bytes in a table of their own."""
    return lambda table, at: call(intrinsic, "i8", at.lanes, constant([*table] * (at.lanes // 16), "i8"), at)


def _avx2_dot(weights: Sequence[Value], inputs: Sequence[Value], factor: int) -> Value:
    """Eight products of at most 24 * 128 fit 16 bits."""
    pairs = (call("llvm.x86.avx2.pmadd.ub.sw", "i16", 16, *each) for each in zip(weights, inputs, strict=True))
    return call("llvm.x86.avx2.pmadd.wd", "i32", 8, reduce(Value.__add__, pairs), constant(factor, "i16", 16))


def _dot_by(intrinsic: str, kind: str) -> Dot:
    def dot(weights: Sequence[Value], inputs: Sequence[Value], factor: int) -> Value:
        acc = constant(0, "i32", weights[0].lanes // 4)
        for left, right in zip(weights, inputs, strict=True):
            acc = call(intrinsic, "i32", acc.lanes, acc, left.view(kind), right.view(kind))
        return acc * factor

    return dot


_V3 = "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"
_V4 = *_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"

AVX512 = InstructionSet(
    name="avx512",
    machine="x86_64",
    llvm_cpu="x86-64-v4",
    features=(*_V4, "avx512vnni"),
    lanes=16,
    lookup=_lookup_by("llvm.x86.avx512.pshuf.b.512"),
    dot=_dot_by("llvm.x86.avx512.vpdpbusd.512", "i32"),
    offset=12,
    has_run=True,
)
AVX2 = InstructionSet(
    name="avx2",
    machine="x86_64",
    llvm_cpu="x86-64-v3",
    features=_V3,
    lanes=8,
    lookup=_lookup_by("llvm.x86.avx2.pshuf.b"),
    dot=_avx2_dot,
    offset=12,
    has_run=True,
)
NEON = InstructionSet(
    name="neon",
    machine="aarch64",
    llvm_cpu="generic",
    features=("neon", "dotprod"),
    lanes=4,
    lookup=_lookup_by("llvm.aarch64.neon.tbl1.v16i8"),
    dot=_dot_by("llvm.aarch64.neon.sdot.v4i32.v16i8", "i8"),
    offset=0,
)
INSTRUCTION_SETS = AVX512, AVX2, NEON  # best first
