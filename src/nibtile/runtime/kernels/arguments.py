"""Kernel arguments that carry several values: a tensor with its strides, and a kernel's compile-time config."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nibtile.runtime.kernels.triton_internals import is_interpreting


class KernelConfig:
    """Values by name, which a kernel and its helpers pass around as one `constexpr`, `CFG`."""

    def __init__(self, **values: Any) -> None:
        self.given, self._key = values, "_".join(f"{name}_{value}" for name, value in values.items())
        for name, value in values.items():  # a kernel can loop over a tuple of constants, but not over a constant tuple
            constant = tl.tuple([*map(tl.constexpr, value)]) if type(value) is tuple else tl.constexpr(value)
            setattr(self, name, value if is_interpreting() else constant)

    def __repr__(self) -> str:
        """Triton keys its caches on this."""
        return self._key

    def replace(self, **values: Any) -> "KernelConfig":
        return kernel_config(**self.given | values)

    def mangle(self) -> str:
        return repr(self)


kernel_config = functools.cache(KernelConfig)  # Triton knows one by its identity


class Strided(NamedTuple):
    ptr: Any
    strides: Any


def strided(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else Strided(tensor, tensor.stride())


def by_token(tensor: Tensor) -> Strided:
    """`[batch, tokens, ...]`, with the tokens' stride as a compile-time constant.

    A tile's addresses then differ by immediates, which saves two registers and a multiplication a row. Where the
    batch axis lies inside the tokens', that stride follows the batch size, so it stays a run-time value.
    """
    batch, token, *others = tensor.stride()
    return Strided(tensor, (batch, tl.constexpr(token) if token <= batch else token, *others))


def unspecialized(*numbers: int) -> tuple[int, ...]:
    """Triton compiles anew when a number in a tuple turns 1 or a multiple of 16, whatever `do_not_specialize` says.

    These never do. A kernel gets the numbers back by `restored`.
    """
    return tuple(2 * each + 3 for each in numbers)


def unspecialized_strides(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else Strided(tensor, unspecialized(*tensor.stride()))


@triton.jit
def restored(numbers: tl.tuple) -> tl.tuple:
    return [(each - 3) >> 1 for each in numbers]


@triton.jit
def restored_strides(x: tl.tuple) -> tl.tuple:
    return Strided(x.ptr, restored(x.strides))


@triton.jit
def offset_of(x: tl.tuple, index: tl.tuple) -> tl.tensor:
    """Of a `Strided`'s elements, in 64 bits. The indices of the leading axes broadcast."""
    offset = tl.cast(0, tl.int64)
    for axis in tl.static_range(len(index)):
        offset += tl.cast(index[axis], tl.int64) * x.strides[axis]
    return offset


@triton.jit
def at(x: tl.tuple, index: tl.tuple) -> tl.tensor:
    return x.ptr + offset_of(x, index)


@triton.jit
def moved(x: tl.tuple, index: tl.tuple) -> tl.tuple:
    """The view that starts there."""
    return Strided(at(x, index), x.strides)
