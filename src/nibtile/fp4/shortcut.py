"""Repeated eager calls of `linear`. See `runtime.shortcuts`."""

from collections.abc import Callable

import torch
from torch import Tensor

from nibtile.fp4.packed import PackedFP4Tensor
from nibtile.fp4.params import FP4Operand
from nibtile.runtime.library import is_unobserved
from nibtile.runtime.memory import quick_empty
from nibtile.runtime.shortcuts import Key, Shortcuts
from nibtile.runtime.tiers import note_taken

known = Shortcuts("fp4")


def key_of(x: Tensor, weight: object, bias: Tensor | None) -> Key | None:
    if torch.compiler.is_compiling() or type(weight) is not PackedFP4Tensor:
        return None
    codes, _, format, layout, scale = weight._stored
    if layout != "fragments" or not is_unobserved(x, codes, scale, bias) or torch.is_autocast_enabled("cuda"):
        return None
    device = x.device
    if not x.is_contiguous() or x.data_ptr() % 16 or not known.serve(device):
        return None
    of_weight = weight._shape, format, codes.device, scale is None or scale.stride()
    return x.shape, x.dtype, device, of_weight, bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device)


def repeater(out: Tensor, rows: Tensor, weight: FP4Operand, bias: Tensor | None) -> Callable[..., Tensor] | None:
    """`rows` is the call's x as a matrix."""
    from nibtile.fp4.tiers.hopper.ops import single_launch

    shape, strides = tuple(out.shape), out.stride()
    product = single_launch(rows, weight, bias, out.view(rows.shape[0], shape[-1]))
    if product is None:
        return None

    def repeat(x: Tensor, weight: FP4Operand, bias: Tensor | None) -> Tensor:
        out = quick_empty(x, shape, strides)
        product(x, None, weight, bias, out)
        note_taken("hopper")
        return out

    return repeat
