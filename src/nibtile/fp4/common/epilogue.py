"""The epilogue of the GEMMs that have no warp specialisation."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nibtile.fp4.common.operand import load_vector
from nibtile.runtime.kernels.arguments import at


class Epilogue(NamedTuple):
    """`out [L, M, N]` is `Strided`, and the others are from `as_vector`."""

    out: Any
    a_scale: Any
    weight_scale: Any
    bias: Any
    end: None = None  # Triton 3.6 loses the constants of a tuple that follows a None, unless a constant comes last


@triton.jit
def scaled_and_biased(
    acc: tl.tensor, args: tl.tuple, batch: tl.tensor, offs_m: tl.tensor, offs_n: tl.tensor, m: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Of float32 `acc`, along whose axes `offs_m` and `offs_n` broadcast."""
    if args.a_scale is not None:
        acc *= load_vector(args.a_scale, offs_m, m)
    if args.weight_scale is not None:
        acc *= load_vector(args.weight_scale, offs_n, n, batch)
    if args.bias is not None:
        acc += load_vector(args.bias, offs_n, n, batch)
    return acc


@triton.jit
def epilogue(
    acc: tl.tensor, args: tl.tuple, batch: tl.tensor, offs_m: tl.tensor, offs_n: tl.tensor, m: tl.tensor, n: tl.tensor
) -> None:
    acc = scaled_and_biased(acc, args, batch, offs_m, offs_n, m, n)
    tl.store(at(args.out, (batch, offs_m, offs_n)), acc, mask=(offs_m < m) & (offs_n < n))
