"""Forward-mode derivatives. torch drops the tangents of an op that has no rule for them, and then reports zeros."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from nibtile.runtime.torch_internals import in_nested_jvp


def primal_and_tangent(value: Tensor) -> tuple[Tensor, Tensor | None]:
    if in_nested_jvp():  # an outer call's tangents cannot be seen from here
        raise NotImplementedError("nibtile's operators have no forward-mode derivative under a nested jvp")
    if not torch.compiler.is_compiling() and get_proxy_mode() is not None:
        # It folds a result's allocation into a constant, without the op that fills it.
        raise NotImplementedError("nibtile's operators have no forward-mode derivative under torch.func.linearize")
    return forward_ad.unpack_dual(value)


def refuse_tangents(operator: str, arguments: Iterable[object]) -> None:
    if any(isinstance(each, Tensor) and primal_and_tangent(each)[1] is not None for each in arguments):
        raise NotImplementedError(f"nibtile.{operator} has no forward-mode derivative (jvp)")
