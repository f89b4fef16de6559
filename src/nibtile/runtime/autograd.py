"""What the operators' autograd functions share, and what stands in for one where there is no backward."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nibtile.runtime.tiers import forced_tier, use_tier


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([each is not None and each.requires_grad for each in tensors])


def distinct(*arguments: Any) -> list[Any]:
    """For an autograd function. Dynamo refuses a tensor that comes twice, so it comes as a view the second time."""
    return [
        each.view_as(each) if isinstance(each, Tensor) and any(each is other for other in arguments[:place]) else each
        for place, each in enumerate(arguments)
    ]


def keep_for_backward(ctx: Any, *tensors: Tensor | None) -> None:
    """Autograd runs a GPU's backward on a thread of its own, which must take the forward's tier."""
    ctx.save_for_backward(*tensors)
    ctx.tier = None if torch.compiler.is_compiling() else forced_tier()


def as_forward(ctx: Any) -> contextlib.AbstractContextManager[Any]:
    """For a backward's work: on the forward's tier, and unseen by autograd."""
    return torch.no_grad() if ctx.tier is None else _without_grad_on(ctx.tier)


@contextlib.contextmanager
def _without_grad_on(tier: str) -> Iterator[None]:
    with use_tier(tier), torch.no_grad():
        yield


def spare_zeros(ctx: Any) -> None:
    """In an eager call, the gradient of an unused result then comes as None."""
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)


def first_order(
    operator: str, gradients: Sequence[Tensor | None], inputs: Sequence[Tensor | None], *others: Tensor | None
) -> list[Tensor | None]:
    """The `gradients` of `inputs` in their dtypes. A gradient of these, to `others` too, raises and is never wrong."""
    name, copy = f"{operator}'s gradient", torch.is_grad_enabled()  # a view could not be tied in place
    return [
        None
        if each is None or like is None
        else without_backward(name, each.to(like.dtype, copy=copy), *inputs, *others)
        for each, like in zip(gradients, inputs, strict=True)
    ]


def without_backward(operator: str, result: Tensor, *inputs: Tensor | None) -> Tensor:
    """Tie `result` to the inputs that want gradients, so that `backward()` through it raises."""
    if not torch.is_grad_enabled():
        return result
    tracked = [each for each in inputs if each is not None and each.requires_grad]
    if not tracked:
        return result
    tied = _NoBackward.apply(operator, result, *distinct(*tracked))
    return result.copy_(tied) if torch.compiler.is_compiling() else tied


@torch.library.custom_op("nibtile::refuse_backward", mutates_args=())
def _refuse_backward(operator: str, gradient: Tensor) -> Tensor:
    """An op, so that a compiled graph raises when its backward runs and not while that is traced."""
    raise NotImplementedError(f"nibtile.{operator} has no backward")


_refuse_backward.register_fake(lambda operator, gradient: gradient.new_empty(()))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.operator, ctx.shapes = operator, [each.shape for each in inputs]
        if torch.compiler.is_compiling():  # Dynamo cannot trace `mark_dirty`, so the caller copies this back
            return result.clone()
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = _refuse_backward(ctx.operator, gradient)
        return None, None, *[never.expand(shape) for shape in ctx.shapes]


def follow_autocast(x: Tensor) -> Tensor:
    device_type = "cuda" if x.is_cuda else x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return x.to(torch.get_autocast_dtype(device_type))
    return x
