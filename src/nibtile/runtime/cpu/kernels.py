"""A kernel's calling convention, and its variants.

`kernel(task, *arguments, **constants)` does one task of its grid. A tensor arrives as an `Array`, an int or a float
as a `Value`, and a named tuple of those as the same tuple. There is a variant for each set of constants, and for each
tensor's dtype, number of axes, absence, and whether its last axis is dense. Sizes and strides are known at run time.
Compiled, it is `void(int64* words, int64 first_task, int64 end_task)`.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from nibtile.runtime.building import build
from nibtile.runtime.cpu import compiling, language
from nibtile.runtime.cpu.arrays import Array, pointer
from nibtile.runtime.cpu.instruction_sets import InstructionSet
from nibtile.runtime.cpu.language import Value, emit, loop

Kernel = Callable[..., None]
_addresses: dict[tuple[Any, ...], int] = {}


def encode(arguments: Sequence[Any], words: list[int], tensors: dict[int, Tensor]) -> tuple[Any, ...]:
    """Adds the arguments' 64-bit words, and each tensor by the place of its address. Returns their signature."""
    signature: list[Any] = []
    for each in arguments:
        if isinstance(each, Tensor):
            shape, strides = each.shape, each.stride()
            signature.append((Tensor, each.dtype, len(shape), not shape or strides[-1] == 1 or shape[-1] < 2))
            tensors[len(words)] = each
            words += each.data_ptr(), *shape, *strides
        elif isinstance(each, tuple):
            signature.append((type(each), encode(each, words, tensors)))
        elif each is None:
            signature.append((None,))
        elif isinstance(each, float):
            signature.append((float,))
            words += struct.unpack("q", struct.pack("d", each))
        else:
            signature.append((int,))
            words.append(each)
    return tuple(signature)


def _decoded(signature: Sequence[Any], words: Iterator[Value]) -> Iterator[Any]:
    for kind, *facts in signature:
        if kind is Tensor:
            (dtype, axes, is_dense), address = facts, pointer(next(words))
            shape, strides = ([next(words) for _ in range(axes)] for _ in range(2))
            yield Array(address, dtype, tuple(shape), (*strides[:-1], 1) if is_dense and axes else tuple(strides))
        elif kind is float:
            yield emit(f"fptrunc {emit(f'bitcast {next(words)} to double', 'double')} to float", "float")
        elif kind in (int, None):
            yield kind and next(words)
        else:
            yield kind(*_decoded(facts[0], words))


def _words() -> Iterator[Value]:
    for at in range(2**16):
        yield emit(f"load i64, {emit(f'getelementptr i64, ptr %words, i64 {at}', 'ptr')}", "i64")


def ir_of(kernel: Kernel, signature: Sequence[Any], constants: dict[str, Any]) -> str:
    language.state.function = function = language.Function()
    arguments = list(_decoded(signature, _words()))
    for task in loop(Value("%first", "i64"), Value("%end", "i64")):
        kernel(task, *arguments, **constants)
    head = f'define void @{compiling.ENTRY}(ptr %words, i64 %first, i64 %end) nounwind "probe-stack"="inline-asm" {{'
    return "\n".join([*function.declarations, head, *function.allocations, *function.body, "ret void", "}"])


def address_of(kernel: Kernel, signature: tuple[Any, ...], constants: dict[str, Any], isa: InstructionSet) -> int:
    key = kernel, isa, signature, *constants.items()
    if key not in _addresses:
        _addresses[key] = build(lambda: compiling.load(ir_of(kernel, signature, constants), isa))
    return _addresses[key]
