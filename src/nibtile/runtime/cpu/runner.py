"""The compiled loop that takes a table of launches through one OpenMP parallel region.

A table is 64-bit words: the number of launches, and then for each its kernel, its number of tasks, whether a barrier
comes before it, the number of its argument words, and those. A thread starts on a run of tasks of its own, so that it
reads memory in order. The last quarter goes in small runs to whichever thread is free.
"""

import ctypes
import functools
from collections.abc import Callable

import torch

from nibtile.runtime.building import build
from nibtile.runtime.cpu import compiling, language, threads
from nibtile.runtime.cpu.arrays import dense, pointer
from nibtile.runtime.cpu.functions import maximum, minimum
from nibtile.runtime.cpu.instruction_sets import InstructionSet
from nibtile.runtime.cpu.language import Value, Variable, constant, emit, loop, statement, when

_LINE = 8  # words of a cache line, which each launch's counter has to itself

# Without other threads, `%threads` is 1 and OpenMP is not called.
_ENTRY = f"""
define void @{compiling.ENTRY}(ptr %table, i64 %threads, ptr %openmp) nounwind "probe-stack"="inline-asm" {{
  %launches = load i64, ptr %table
  %bytes = mul i64 %launches, {8 * _LINE}
  %counters = alloca i8, i64 %bytes, align 64
  call void @llvm.memset.p0.i64(ptr %counters, i8 0, i64 %bytes, i1 false)
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %here, label %team
here:
  call void @work(ptr %table, ptr %counters, ptr null, i64 0, i64 1)
  ret void
team:
  %job = alloca [3 x ptr]
  %a = insertvalue [3 x ptr] poison, ptr %table, 0
  %b = insertvalue [3 x ptr] %a, ptr %counters, 1
  %c = insertvalue [3 x ptr] %b, ptr %openmp, 2
  store [3 x ptr] %c, ptr %job
  %parallel = load ptr, ptr %openmp
  %wanted = trunc i64 %threads to i32
  call void %parallel(ptr @member, ptr %job, i32 %wanted, i32 0)
  ret void
}}

define internal void @member(ptr %job) nounwind {{
  %all = load [3 x ptr], ptr %job
  %table = extractvalue [3 x ptr] %all, 0
  %counters = extractvalue [3 x ptr] %all, 1
  %openmp = extractvalue [3 x ptr] %all, 2
  %functions = load [4 x ptr], ptr %openmp
  %barrier = extractvalue [4 x ptr] %functions, 1
  %get_thread = extractvalue [4 x ptr] %functions, 2
  %get_threads = extractvalue [4 x ptr] %functions, 3
  %thread32 = call i32 %get_thread()
  %threads32 = call i32 %get_threads()
  %thread = zext i32 %thread32 to i64
  %threads = zext i32 %threads32 to i64
  call void @work(ptr %table, ptr %counters, ptr %barrier, i64 %thread, i64 %threads)
  ret void
}}

declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
define internal void @work(ptr %table, ptr %counters, ptr %barrier, i64 %thread, i64 %threads) nounwind {{"""


def _work() -> None:
    table, counters = (dense(Value(name, "ptr"), torch.int64, [0]) for name in ("%table", "%counters"))
    thread, count, at = Value("%thread", "i64"), Value("%threads", "i64"), Variable(constant(1, "i64"))
    for number in loop(0, table.load()):
        kernel, tasks, waits, words = (table.load(at + field) for field in range(4))
        arguments, counter = table.shifted(at + 4).address, counters.shifted(number * _LINE).address
        with when((waits != 0) & (count > 1)):
            statement("call void %barrier()")
        own, run = maximum(tasks * 3 // (count * 4), 1), maximum(tasks // (count * 16), 1)
        first, end = Variable(thread * own), Variable((thread + 1) * own)
        statement("br label %next\nnext:")
        with when(first < tasks):
            statement(f"call void {pointer(kernel).name}({arguments}, {first}, {minimum(end, tasks)})")
            first.set(emit(f"atomicrmw add {counter}, {run} monotonic", "i64") + count * own)
            end.set(first + run)
            statement("br label %next\nnever:")
        at.set(at + 4 + words)


def runner_ir() -> str:
    language.state.function = function = language.Function()
    _work()
    return "\n".join([_ENTRY, *function.allocations, *function.body, "ret void", "}"])


@functools.cache
def runner(isa: InstructionSet) -> Callable[[bytes, bool], None]:
    """Takes a table, and whether any of its launches has several tasks. The call releases the GIL."""
    assert threads.OPENMP is not None
    address, openmp = build(lambda: compiling.load(runner_ir(), isa)), bytes((ctypes.c_int64 * 4)(*threads.OPENMP))
    entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p)(address)
    return lambda table, is_parallel: entry(table, threads.count() if is_parallel else 1, openmp)
