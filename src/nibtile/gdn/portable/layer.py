"""The short convolution and the gated norm, in passes of bounded size."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from nibtile.gdn.call import Batch
from nibtile.gdn.portable.sequences import Spans, boundaries_of, first_states, gather, keep_states, spans_of
from nibtile.runtime.integers import row_passes, tile_for
from nibtile.runtime.library import plain_torch
from nibtile.runtime.packing import cut_tiles


def _inputs_before(x: Tensor, batch: Batch, spans: Spans, ends: Tensor, count: int) -> Tensor:
    """`[sequences, count, D]`: the inputs just before each sequence's position in `ends`, some from its state."""
    positions = ends[:, None] + torch.arange(-count, 0, device=x.device)
    given = (positions >= 0) & (positions < spans.lengths[:, None])
    if x.shape[1]:
        inputs = gather(x, (spans.starts[:, None] + positions) * given, given)
    else:
        inputs = x.new_zeros(*positions.shape, x.shape[2], dtype=torch.float32)
    if batch.source is None or count == 0:
        return inputs
    kept = batch.source.shape[2]
    states, columns = first_states(batch, spans, batch.source.shape[1:]).mT, (positions + kept).clamp(max=kept - 1)
    return inputs.where(given[..., None], states[torch.arange(len(ends), device=x.device)[:, None], columns])


@plain_torch
def conv(x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool, *others: Any) -> None:
    batch, (channels, taps) = Batch(*others), weight.shape
    spans, rows = spans_of(batch), batch.out.zero_().flatten(0, 1)
    if 0 in (channels, batch.sequences):
        return
    if len(rows):
        size = tile_for(len(rows) // batch.sequences, 1, 64)
        slots, factors = cut_tiles(boundaries_of(batch.cu_seqlens, x), len(rows), size), weight.T.float().contiguous()
        for some in row_passes(len(slots.rows), (size + taps) * channels):
            tiles = slots.part(some.start, some.stop - some.start)
            owners = spans.pick(tiles.sequence)
            live = tiles.live & (tiles.rows < (owners.starts + owners.lengths)[:, None])
            before = _inputs_before(x, batch, owners, (tiles.rows[:, 0] - owners.starts).clamp(min=0), taps - 1)
            inputs = torch.cat([before, gather(x, tiles.rows, live)], 1)
            sums = inputs[:, :size] * factors[0] if bias is None else torch.addcmul(bias, inputs[:, :size], factors[0])
            for tap in range(1, taps):
                sums.addcmul_(inputs[:, tap : tap + size], factors[tap])
            tiles._replace(owned=live).add_into(rows, silu(sums, inplace=True) if activate else sums)
    if batch.final is not None:
        _keep_last_inputs(x, batch, spans, batch.final.shape[2])


def _keep_last_inputs(x: Tensor, batch: Batch, spans: Spans, kept: int) -> None:
    drafts = min(batch.drafts, x.shape[1])
    for which in row_passes(batch.sequences, (kept + drafts) * x.shape[2]):
        some = spans.pick(which)
        if not batch.drafts:
            keep_states(batch, some, _inputs_before(x, batch, some, some.lengths, kept).mT)
            continue
        inputs = _inputs_before(x, batch, some, torch.full_like(some.lengths, drafts), kept + drafts - 1 if kept else 0)
        for token in range(drafts):
            keep_states(batch, some, inputs[:, token : token + kept].mT, token)


@plain_torch
def norm(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, gate_multiplies: bool, out: Tensor) -> None:
    for some in row_passes(len(x), x.shape[1] * x.shape[2], 2**18):
        values, gates = x[some].float(), gate[some].float()
        scales = values.square().mean(2, keepdim=True).add_(eps).rsqrt_()
        values = (values * scales).mul_(silu(gates) if gate_multiplies else gates.sigmoid())
        out.view(x.shape)[some] = values if weight is None else values.mul_(weight)
