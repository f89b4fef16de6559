"""The short convolution and the gated norm, in passes of bounded size."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu

from nibtile.gdn.params import Batch, ConvBackwardParams, ConvParams, NormBackwardParams, NormParams
from nibtile.gdn.tiers.torch.sequences import Spans, boundaries_of, first_states, gather, keep_states, spans_of
from nibtile.runtime.integers import row_passes, tile_for
from nibtile.runtime.varlen import Tiles, cut_tiles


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


def _convolved(
    x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch, spans: Spans
) -> Iterator[tuple[Tiles, Spans, Tensor, Tensor]]:
    """Some tiles at a time, with their sequences, their inputs from W - 1 before them on, and their sums."""
    (channels, taps), rows = weight.shape, x.shape[0] * x.shape[1]
    if 0 in (rows, channels, batch.sequences):
        return
    size = tile_for(rows // batch.sequences, 1, 64)
    slots, factors = cut_tiles(boundaries_of(batch.cu_seqlens, x), rows, size), weight.T.float().contiguous()
    for some in row_passes(len(slots.rows), (size + taps) * channels):
        tiles = slots.part(some.start, some.stop - some.start)
        owners = spans.pick(tiles.sequence)
        live = tiles.live & (tiles.rows < (owners.starts + owners.lengths)[:, None])
        before = _inputs_before(x, batch, owners, (tiles.rows[:, 0] - owners.starts).clamp(min=0), taps - 1)
        inputs = torch.cat([before, gather(x, tiles.rows, live)], 1)
        acc = inputs[:, :size] * factors[0] if bias is None else torch.addcmul(bias, inputs[:, :size], factors[0])
        for tap in range(1, taps):
            acc.addcmul_(inputs[:, tap : tap + size], factors[tap])
        yield tiles._replace(owned=live), owners, inputs, acc


def conv(params: ConvParams) -> None:
    x, weight, bias, activate, batch = params
    spans, rows = spans_of(batch), batch.out.zero_().flatten(0, 1)
    for tiles, _, _, acc in _convolved(x, weight, bias, batch, spans):
        tiles.add_into(rows, silu(acc, inplace=True) if activate else acc)
    if batch.final is not None and 0 not in (x.shape[2], batch.sequences):
        _keep_last_inputs(x, batch, spans, batch.final.shape[2])


def conv_backward(params: ConvBackwardParams) -> None:
    x, weight, bias, activate, cu_seqlens, initial, d_out, d_x, d_parameters, d_window = params
    batch, taps = Batch(cu_seqlens, initial, None, None, d_out, None), weight.shape[1]
    d_rows, factors = x.new_zeros(x.shape, dtype=torch.float32).flatten(0, 1), weight.T.float()
    d_parameters.zero_()
    for tiles, owners, inputs, acc in _convolved(x, weight, bias, batch, spans_of(batch)):
        d_sums, size, live = gather(d_out, tiles.rows, tiles.owned), acc.shape[1], tiles.owned[..., None]
        if activate:
            d_sums = (d_sums * _silu_slope(acc)).where(live, 0)
        d_parameters[taps] += d_sums.sum((0, 1))
        positions = tiles.rows - owners.starts[:, None]
        for tap in range(taps):  # a tap reaches each input once, so the order of these sums is fixed
            d_parameters[tap] += (d_sums * inputs[:, tap : tap + size]).where(live, 0).sum((0, 1))
            d_inputs, reach = d_sums * factors[tap], taps - 1 - tap
            in_x = tiles._replace(rows=(tiles.rows - reach).clamp(min=0), owned=tiles.owned & (positions >= reach))
            in_x.add_into(d_rows, d_inputs)
            if d_window is not None and reach:
                columns = (owners.numbers[:, None] + 1) * d_window.shape[1] + positions - reach
                in_state = tiles.owned & (positions < reach)
                tiles._replace(rows=columns * in_state, owned=in_state).add_into(d_window.flatten(0, 1), d_inputs)
    d_x.copy_(d_rows.view(x.shape))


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


def norm(params: NormParams) -> None:
    x, gate, weight, eps, gate_multiplies, out = params
    for some in row_passes(len(x), x.shape[1] * x.shape[2], 2**18):
        values, gates = x[some].float(), gate[some].float()
        scales = values.square().mean(2, keepdim=True).add_(eps).rsqrt_()
        values = (values * scales).mul_(silu(gates) if gate_multiplies else gates.sigmoid())
        out.view(x.shape)[some] = values if weight is None else values.mul_(weight)


def norm_backward(params: NormBackwardParams) -> None:
    x, gate, weight, eps, multiplies, d_out, d_x, d_gate, d_weight = params
    if d_weight is not None:
        d_weight.zero_()
    for some in row_passes(len(x), x.shape[1] * x.shape[2], 2**18):
        values, gates, given = x[some].float(), gate[some].float(), d_out[some].float()
        scales = values.square().mean(2, keepdim=True).add_(eps).rsqrt_()
        normed, opening = values * scales, silu(gates) if multiplies else gates.sigmoid()
        if weight is not None and d_weight is not None:
            d_weight += (given * opening * normed).sum((0, 1))
            given = given * weight
        d_gate[some] = given * normed * (_silu_slope(gates) if multiplies else opening * (1 - opening))
        given = given * opening
        d_x[some] = (given - normed * (given * normed).mean(2, keepdim=True)) * scales


def _silu_slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 + x * (-x).sigmoid())
