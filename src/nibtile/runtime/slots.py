"""Writing to a pool's slots, of which some are to be skipped, without reading them on the host."""

import torch
from torch import Tensor


def redirected(slots: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Leaving out the writes to slots beyond `range(count)` would need their number. They repeat a real write instead.

    Returns each write's row among the given ones, its slot, and whether any is real. If none is, all name one slot, and
    must write back what is there.
    """
    slots = slots.long()
    valid = (slots >= 0) & (slots < count)
    source = torch.arange(len(valid), device=valid.device).where(valid, valid.int().argmax())
    return source, slots[source].clamp(0, count - 1), valid.any()
