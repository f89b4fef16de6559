"""The tier's function for each op."""

from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.cpu.attention import MOST_FEATURES, attend
from nibtile.runtime.cpu.microkernel import PANEL
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.tiers import Declined

__all__ = ["attention"]

_MOST_TILES = 1024  # each has a workspace of its own


def attention(params: AttentionParams) -> Declined | None:
    if params.cu_seqlens_q is not None or params.out.ndim != 4:
        return Declined("the queries are packed, or their features are in lanes")
    if params.max_logits is not None:
        return Declined("the largest scores are asked for")
    (batch, queries, heads, _), width = params.out.shape, sum(params.widths)
    if width > MOST_FEATURES:
        return Declined(f"it needs L + R of at most {MOST_FEATURES}")
    if params.out.numel() == 0:
        return Declined("it is empty")
    if batch * queries * ceil_div(heads, PANEL) > _MOST_TILES or (heads < PANEL // 2 and queries > 4):
        return Declined("with so many queries the torch tier's GEMMs do better")
    attend(params)
    return None
