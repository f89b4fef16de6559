"""Eager calls of `linear` that are like an earlier one go straight to their kernel.

Checking the arguments, torch's dispatcher and choosing a kernel together take the host longer than a decode kernel
runs. All three depend only on what a signature holds, so their outcome is kept. No tensor is.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nibtile.fp4.packed import PackedFP4Tensor, Stored
from nibtile.runtime.library import is_unobserved
from nibtile.runtime.memory import quick_empty
from nibtile.runtime.tiers import best_tier, note_taken

Signature = tuple[object, ...]
_MOST_KNOWN = 4096
known: dict[Signature, Callable[[Tensor, Stored, Tensor | None], Tensor]] = {}


def signature_of(x: Tensor, weight: object, bias: Tensor | None) -> Signature | None:
    """None for a call that needs more than its kernel."""
    if torch.compiler.is_compiling() or type(weight) is not PackedFP4Tensor:
        return None
    codes, _, format, layout, scale = weight._stored
    if layout != "fragments" or not is_unobserved(x, codes, scale, bias) or torch.is_autocast_enabled("cuda"):
        return None
    device = x.device
    if not x.is_contiguous() or x.data_ptr() % 16 or best_tier(device) != "hopper":
        return None
    of_weight = weight._shape, format, codes.device, scale is None or scale.stride()
    return x.shape, x.dtype, device, of_weight, bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device)


def remember(signature: Signature, rows: Tensor, weight: Stored, bias: Tensor | None, out: Tensor) -> None:
    """Follows a call that passed its checks. `rows` is its x as a matrix."""
    from nibtile.fp4.hopper.dispatch import single_launch

    shape, strides = tuple(out.shape), out.stride()
    product = single_launch(rows, weight, bias, out.view(rows.shape[0], shape[-1]))
    if product is None:
        return

    def repeat(x: Tensor, weight: Stored, bias: Tensor | None) -> Tensor:
        out = quick_empty(x, shape, strides)
        product(x, None, weight, bias, out)
        note_taken("hopper")
        return out

    if len(known) >= _MOST_KNOWN:
        known.clear()
    known[signature] = repeat
