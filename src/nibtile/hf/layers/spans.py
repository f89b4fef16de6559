"""An attention mask as each row's first key and its end.

transformers hands any 4-D tensor on to the layers untouched, so the two vectors travel as int32 `[2, 1, 1, B]`. No real
mask has that type. The ends travel alone where the mask is a whole causal square.
"""

import torch
from torch import Tensor


def as_spans(first: Tensor | None, end: Tensor) -> Tensor:
    return torch.stack([end] if first is None else [first, end]).int()[:, None, None]


def is_spans(mask: Tensor | None) -> bool:
    return mask is not None and mask.dtype == torch.int32


def outer_bounds(shown: Tensor) -> tuple[Tensor, Tensor]:
    """The first true column of each row of `shown [B, T]`, and the one after the last. Both are 0 if there is none."""
    columns = torch.arange(1, shown.shape[1] + 1, device=shown.device)
    return shown.byte().argmax(1), (shown * columns).amax(1)


def to_dense(spans: Tensor, queries: int, keys: int) -> Tensor | None:
    """The causal boolean mask `[B, 1, queries, keys]`, or None where PyTorch's fastest attention needs none."""
    if len(spans) == 1:
        return None
    first, end = spans.view(2, -1, 1, 1, 1)
    columns = torch.arange(keys, device=spans.device)
    return (columns >= first) & (columns <= end + torch.arange(-queries, 0, device=spans.device)[:, None])
