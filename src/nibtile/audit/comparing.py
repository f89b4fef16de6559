"""Comparing results."""

import torch
from torch import Tensor


class Fault(Exception):
    """A promise was broken."""


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The relative L2 error. NaN anywhere makes it NaN, which fails every comparison. Infinities must be equal."""
    if result.shape != expected.shape:
        raise Fault(f"a result has shape {list(result.shape)}, but must have {list(expected.shape)}")
    result, expected = result.to(expected.device).double(), expected.double()
    difference = (result - expected).where(result != expected, 0).norm()
    return 0.0 if difference == 0 else (difference / expected.where(expected.isfinite(), 0).norm()).item()


def bits(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def same_bits(left: Tensor, right: Tensor) -> bool:
    return torch.equal(bits(left), bits(right.to(left.device)))
