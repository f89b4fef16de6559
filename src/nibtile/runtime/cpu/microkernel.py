"""The inner step of every float32 GEMM here: a few numbers, each times one vector of 16."""

from collections.abc import Sequence

from nibtile.runtime.cpu.functions import fma
from nibtile.runtime.cpu.instruction_sets import InstructionSet
from nibtile.runtime.cpu.language import Value, Variable

PANEL = 16


def accumulators(isa: InstructionSet) -> int:
    """How many vectors of sums keep the FMA units busy, and leave registers for the operands."""
    return 12 if isa.lanes == 16 else 6


def outer_product(accs: Sequence[Variable], numbers: Sequence[Value], panel: Value) -> None:
    for acc, number in zip(accs, numbers, strict=True):
        acc.set(fma(number, panel, acc))
