"""Eager calls of `attention` that are like an earlier one go straight to their kernels.

Checking the arguments, torch's dispatcher and planning together take the host longer than a decode kernel runs. All
three depend only on the tensors' types, shapes, strides and alignment, so their outcome is kept. No tensor is.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nibtile.mla.call import Call
from nibtile.runtime.library import is_unobserved
from nibtile.runtime.memory import likeness_test, quick_empty
from nibtile.runtime.tiers import best_tier, note_taken

Key = tuple[object, ...]
Tensors = tuple[Tensor | None, ...]  # the first nine of a `Call`, and then `out`
Result = Tensor | tuple[Tensor, Tensor]
_MOST_KNOWN = 4096
# Each gives None if the tensors are not like those that it was made for.
known: dict[Key, Callable[[Tensors], Result | None]] = {}


def key_of(tensors: Tensors, scale: float, *options: bool) -> Key | None:
    """What tells most calls apart, or None for one that needs more than its kernels."""
    q = tensors[0]
    if torch.compiler.is_compiling() or type(q) is not Tensor or type(scale) not in (float, int) or not is_unobserved():
        return None
    if best_tier(q.device) != "hopper":
        return None
    given = tuple([each is None for each in tensors])
    return q.shape, getattr(tensors[2], "shape", None), getattr(tensors[6], "shape", None), given, scale, options


def _addresses(tensors: Tensors) -> list[int | None]:
    return [None if each is None else each.data_ptr() for each in tensors]


def remember(key: Key, tensors: Tensors, call: Call, out: Tensor) -> None:
    """Follows a call that passed its checks."""
    from nibtile.mla.hopper.dispatch import takes
    from nibtile.mla.hopper.launcher import Attention

    given = [each for each in tensors if each is not None]
    if not is_unobserved(*given) or any(each.requires_grad for each in given) or not takes(call):
        return
    wanted, used = (*tensors[:9], out), (*call.with_contiguous_vectors()[:9], call.out)
    if _addresses(wanted) != _addresses(used):  # the kernels were given a copy
        return
    are_alike, attend = likeness_test(given), Attention(call)
    shape, strides, returns_lse = tuple(out.shape), out.stride(), call.lse is not None

    def repeat(tensors: Tensors) -> Result | None:
        given = [each for each in tensors if each is not None]
        if not are_alike(*given):
            return None
        if (out := tensors[9]) is None:
            out = quick_empty(given[0], shape, strides)
        else:
            torch.autograd.graph.increment_version(out)
        lse = out.new_empty(shape[:-1], dtype=torch.float32) if returns_lse else None
        if not attend.repeat(_addresses(tensors[:9]), out, lse):
            return None
        note_taken("hopper")
        return out if lse is None else (out, lse)

    if len(known) >= _MOST_KNOWN:
        known.clear()
    known[key] = repeat
