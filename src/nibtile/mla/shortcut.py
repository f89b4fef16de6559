"""Repeated eager calls of `attention`. See `runtime.shortcuts`."""

from collections.abc import Callable

import torch
from torch import Tensor

from nibtile.mla.params import Call
from nibtile.runtime.library import is_unobserved
from nibtile.runtime.memory import likeness_test, quick_empty
from nibtile.runtime.shortcuts import Key, Shortcuts
from nibtile.runtime.tiers import note_taken

Tensors = tuple[Tensor | None, ...]  # the first nine of a `Call`, and then `out`
Result = Tensor | tuple[Tensor, Tensor]
known = Shortcuts("mla")


def key_of(tensors: Tensors, scale: float, *options: bool) -> Key | None:
    q = tensors[0]
    if torch.compiler.is_compiling() or type(q) is not Tensor or type(scale) not in (float, int) or not is_unobserved():
        return None
    if not known.serve(q.device):
        return None
    given = tuple([each is None for each in tensors])
    return q.shape, getattr(tensors[2], "shape", None), getattr(tensors[6], "shape", None), given, scale, options


def _addresses(tensors: Tensors) -> list[int | None]:
    return [None if each is None else each.data_ptr() for each in tensors]


def repeater(out: Tensor, tensors: Tensors, call: Call) -> Callable[[Tensors], Result | None] | None:
    from nibtile.mla.tiers.hopper.launch import Attention
    from nibtile.mla.tiers.hopper.ops import takes

    given = [each for each in tensors if each is not None]
    if not is_unobserved(*given) or any(each.requires_grad for each in given) or not takes(call):
        return None
    wanted, used = (*tensors[:9], out), (*call.with_contiguous_vectors()[:9], call.out)
    if _addresses(wanted) != _addresses(used):  # the kernels were given a copy
        return None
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

    return repeat
