"""Which calls the Gluon tiers' scans take."""

import torch
from torch import Tensor

from nibtile.gdn.params import Batch, Rule
from nibtile.runtime.tiers import Declined


def _is_vectorizable(tensor: Tensor) -> bool:
    """Triton knows a stride to be aligned only if it is a multiple of 16."""
    *outer, inner = tensor.stride()
    return inner == 1 and all(each % 16 == 0 for each in (*outer, tensor.shape[3], tensor.data_ptr()))


def declines(rule: Rule, batch: Batch) -> Declined | None:
    if rule.q.dtype != torch.bfloat16:
        return Declined("it needs bf16")
    if batch.out.numel() == 0:
        return Declined("there are no values")
    if not all(map(_is_vectorizable, rule[:3])):
        return Declined("it needs contiguous features in q, k and v, with widths and strides that are multiples of 16")
    if rule.k.shape[3] > 128 or rule.v.shape[3] < 80:  # below that, chunks of 64 would take too much workspace
        return Declined("it needs K of at most 128, and V of at least 80")
    return None
