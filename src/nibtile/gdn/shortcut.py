"""Repeated eager calls of the recurrent rule. See `runtime.shortcuts`."""

from collections.abc import Callable

import torch
from torch import Tensor

from nibtile.gdn.params import Batch, Rule, with_keys_first
from nibtile.runtime.device import gpu_of
from nibtile.runtime.library import is_unobserved
from nibtile.runtime.memory import likeness_test, quick_empty
from nibtile.runtime.shortcuts import Key, Shortcuts
from nibtile.runtime.tiers import note_taken

Tensors = tuple[Tensor | None, ...]  # the kernel's, up to the initial state
Result = tuple[Tensor, Tensor | None]
known = Shortcuts("gdn")


def key_of(tensors: Tensors, scale: float | None, *flags: bool) -> Key | None:
    v = tensors[2]
    if torch.compiler.is_compiling() or type(v) is not Tensor or not is_unobserved():
        return None
    if (scale is not None and type(scale) not in (float, int)) or not known.serve(v.device):
        return None
    return v.shape, getattr(tensors[10], "shape", None), tuple([each is None for each in tensors]), scale, flags


def repeater(
    out: Tensor, tensors: Tensors, rule: Rule, batch: Batch, v_first: bool, returns_state: bool
) -> Callable[[Tensors], Result | None] | None:
    from nibtile.gdn.tiers.triton.recurrence import plan_recurrence, recurrent_kernel
    from nibtile.runtime.kernels.launcher import Launcher

    given, final = [each for each in tensors if each is not None], batch.final
    if not is_unobserved(*given) or any(each.requires_grad for each in given) or out.numel() == 0:
        return None
    programs, used, numbers, options = plan_recurrence(rule, with_keys_first(batch, v_first))
    is_as_given = all(ours is theirs for ours, theirs in zip(used[:10], tensors, strict=False))  # and none a copy
    if not is_as_given or not _is_aligned(batch.source):
        return None
    are_alike, in_place = likeness_test(given), batch.slots is not None
    launcher = Launcher(recurrent_kernel, gpu_of(out.device).index, True, **options)
    shape, strides = tuple(out.shape), out.stride()
    new_state = None if final is None else (tuple(final.shape), final.stride(), final.dtype)

    def repeat(tensors: Tensors) -> Result | None:
        given, final = [each for each in tensors if each is not None], tensors[10]
        if not are_alike(*given) or not _is_aligned(final):
            return None
        out = quick_empty(given[0], shape, strides)
        if in_place:
            torch.autograd.graph.increment_version(given[-1])
        else:
            final = None if new_state is None else quick_empty(out, *new_state)
        if (stream := launcher.stream()) is None:
            launcher(programs, (*tensors, out, final), numbers)
        else:
            addresses = [None if each is None else each.data_ptr() for each in (*tensors, out, final)]
            launcher.start(programs, stream, *addresses, *numbers)
        note_taken("triton")
        return out, final if returns_state else None

    return repeat


def _is_aligned(states: Tensor | None) -> bool:
    """The kernel is specialised on no other address that a caller chooses."""
    return states is None or states.data_ptr() % 16 == 0
