"""Which instruction set this machine's kernels use, or why it can run none."""

import functools
import importlib.util
import os
import sys
import threading
import warnings

from nibtile.runtime.checks import check_choice
from nibtile.runtime.cpu import threads
from nibtile.runtime.cpu.instruction_sets import INSTRUCTION_SETS, InstructionSet

VARIABLE = "NIBTILE_CPU_ISA"


class _ThreadState(threading.local):
    on_trial: InstructionSet | None = None


state = _ThreadState()


def instruction_set() -> InstructionSet:
    if isinstance(chosen := state.on_trial or _choice(), str):
        raise RuntimeError(f"the cpu tier cannot run: {chosen}")
    return chosen


def obstacle() -> str | None:
    return choice if isinstance(choice := state.on_trial or _choice(), str) else None


def _features() -> set[str]:
    from llvmlite import binding

    if binding.get_process_triple().startswith("arm64-apple"):  # every one has these, and LLVM may not say so
        return {"neon", "dotprod"}
    return {name for name, is_present in binding.get_host_cpu_features().items() if is_present}


@functools.cache
def _choice() -> InstructionSet | str:
    if sys.platform not in ("linux", "darwin"):
        return "it needs Linux or macOS"
    if importlib.util.find_spec("llvmlite") is None:
        return "llvmlite is not installed, and `pip install llvmlite` brings it"
    if threads.OPENMP is None:
        return "it needs a torch that was built with OpenMP"
    named = os.environ.get(VARIABLE) or None
    check_choice(VARIABLE, named, (None, *(each.name for each in INSTRUCTION_SETS)))
    features, reason = _features(), f"this CPU lacks {named or 'AVX2, and NEON with dot products'}"
    for each in INSTRUCTION_SETS:
        if named in (None, each.name) and features.issuperset(each.features):
            if each.has_run:
                return each
            from nibtile.audit.cpu_trial import fault_of

            if (fault := fault_of(each)) is None:
                return each
            reason = f"its {each.name} kernels fail their check: {fault}"
            warnings.warn(f"nibtile's cpu tier does without an instruction set, as {reason}", RuntimeWarning, 2)
    return reason
