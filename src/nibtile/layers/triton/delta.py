"""One token through a gated delta layer, between its projections.

The first kernel convolves and applies the rule. A CTA has 32 columns of one head's state, as in `gdn`'s recurrent
kernel. Several CTAs read a channel's window, so the second kernel shifts it, beside each head's gated norm. Both read
the state, the window and the weights before their wait, so no kernel in front of them may write those.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.gdn.common.gates import log_gate
from nibtile.gdn.tiers.triton.heuristics import recurrent_config
from nibtile.gdn.tiers.triton.recurrence import apply_token
from nibtile.layers.params import Recurrence
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, kernel_config, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait_only


@triton.jit
def _channels(head: tl.tensor, values: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """For q, k and v: the features within the key head, the convolution's channels, and which exist."""
    keys, key_head = tl.arange(0, CFG.block_k), head // CFG.group
    KEYS: tl.constexpr = CFG.heads // CFG.group * CFG.K
    return (
        (keys, key_head * CFG.K + keys, keys < CFG.K),
        (keys, KEYS + key_head * CFG.K + keys, keys < CFG.K),
        (head % CFG.group * CFG.V + values, 2 * KEYS + head * CFG.V + values, values < CFG.V),
    )


@triton.jit
def _convolve_past(
    window: tl.tensor, taps: tl.tensor, bias: "tl.tensor | None", part: tl.tuple, CFG: tl.constexpr
) -> tl.tuple:
    """The convolution without the new input, and that one's tap."""
    _, channels, live = part
    acc = 0.0 if bias is None else tl.load(bias + channels, mask=live, other=0.0).to(tl.float32)
    for tap in tl.static_range(CFG.taps - 1):
        past = tl.load(window + channels * CFG.taps + tap + 1, mask=live, other=0.0).to(tl.float32)
        acc += past * tl.load(taps + channels * CFG.taps + tap, mask=live, other=0.0).to(tl.float32)
    return acc, tl.load(taps + (channels + 1) * CFG.taps - 1, mask=live, other=0.0).to(tl.float32)


@triton.jit
def _delta_rule_kernel(
    inputs: tl.tuple,
    beta: tl.tuple,
    decay: tl.tuple,
    taps: tl.tensor,
    bias: "tl.tensor | None",
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    window: tl.tensor,
    states: tl.tensor,
    answers: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    TILES: tl.constexpr = (CFG.V + CFG.block_v - 1) // CFG.block_v
    job, values = tl.program_id(0) // TILES, tl.program_id(0) % TILES * CFG.block_v + tl.arange(0, CFG.block_v)
    row, head, keys = (job // CFG.heads).to(tl.int64), job % CFG.heads, tl.arange(0, CFG.block_k)[:, None]
    states += job.to(tl.int64) * (CFG.K * CFG.V) + keys * CFG.V + values[None, :]
    in_state, parts = (keys < CFG.K) & (values < CFG.V)[None, :], _channels(head, values, CFG)
    state = tl.load(states, mask=in_state, other=0.0, cache_modifier=".cg").to(tl.float32)
    pasts: tl.tuple = ()
    for each in tl.static_range(3):
        pasts += (_convolve_past(window + row * (CFG.channels * CFG.taps), taps, bias, parts[each], CFG),)
    channels = tl.minimum(keys, CFG.K - 1) if CFG.gates > 1 else 0
    log_rate, shift = tl.load(A_log + head), tl.load(dt_bias + head * CFG.gates + channels)
    tl.debug_barrier()  # another thread may be the one to overwrite the state
    pdl_wait_only(PDL)

    own = row, head // CFG.group, head % CFG.group
    gate = tl.load(at(decay, (row, own[1], own[2] * CFG.gates + channels)))
    strength = tl.load(at(beta, own))
    given: tl.tuple = ()
    for each in tl.static_range(3):
        given += (tl.load(at(inputs[each], (row, own[1], parts[each][0])), mask=parts[each][2], other=0.0),)
    mixed: tl.tuple = ()
    for each in tl.static_range(3):
        sums = pasts[each][0] + pasts[each][1] * given[each].to(tl.float32)
        mixed += (sums * tl.sigmoid(sums),)
    state *= tl.exp(log_gate(gate, log_rate, shift, head >= 0, True))
    state, answer = apply_token(state, *mixed, tl.sigmoid(strength.to(tl.float32)), CFG.scale, True)
    tl.store(answers + job.to(tl.int64) * CFG.V + values, answer, mask=values < CFG.V)
    tl.store(states, state, mask=in_state)


@triton.jit
def _delta_norm_kernel(
    inputs: tl.tuple,
    gate: tl.tuple,
    answers: tl.tensor,
    weight: tl.tensor,
    window: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    job, values, places = tl.program_id(0).to(tl.int64), tl.arange(0, CFG.tile), tl.arange(0, CFG.taps_tile)[None, :]
    row, head = job // CFG.heads, tl.program_id(0) % CFG.heads
    window += row * (CFG.channels * CFG.taps) + places
    parts = _channels(head, values, CFG)
    kept: tl.tuple = ()
    for each in tl.static_range(3):
        live = parts[each][2][:, None] & (places < CFG.taps) & ((head % CFG.group == 0) | (each == 2))
        own = window + parts[each][1][:, None] * CFG.taps
        kept += ((own, live, tl.load(own + 1, mask=live & (places + 1 < CFG.taps), other=0.0)),)
    gains = tl.load(weight + values, mask=values < CFG.V, other=0.0).to(tl.float32)
    tl.debug_barrier()  # other threads overwrite what this one has read
    pdl_wait_only(PDL)

    answer = tl.load(answers + job * CFG.V + values, mask=values < CFG.V, other=0.0)
    gates = tl.load(at(gate, (row, head // CFG.group, parts[2][0])), mask=values < CFG.V, other=0.0).to(tl.float32)
    new: tl.tuple = ()
    for each in tl.static_range(3):
        new += (
            tl.load(at(inputs[each], (row, head // CFG.group, parts[each][0][:, None])), mask=parts[each][2][:, None]),
        )
    answer *= tl.rsqrt(tl.sum(answer * answer, 0) / CFG.V + eps) * gains * tl.sigmoid(gates)
    tl.store(out + job * CFG.V + values, answer * gates if CFG.silu else answer, mask=values < CFG.V)
    for each in tl.static_range(3):
        shifted = tl.where(places + 1 < CFG.taps, kept[each][2], new[each].to(window.dtype.element_ty))
        tl.store(kept[each][0], shifted, mask=kept[each][1])


def gated_delta(inputs: Sequence[Tensor], layer: Recurrence, window: Tensor, state: Tensor) -> Tensor:
    """`[B, heads * V]`. The contiguous `window [B, channels, taps]` and `state [B, heads, K, V]` gain the token.

    `inputs` are q, k, v, the norm's gate, beta and the decay, each as `[B, key heads, features]`.
    """
    (batch, heads, key_width, width), (channels, taps) = state.shape, layer.taps.shape
    q, k, v, gate, beta, decay = map(strided, inputs)
    tiles, out = recurrent_config(key_width, width), inputs[0].new_empty(batch, heads * width)
    answers = torch.empty_like(out, dtype=torch.float32)
    sizes = {"heads": heads, "group": heads // inputs[0].shape[1], "K": key_width, "V": width}
    sizes |= {"channels": channels, "taps": taps, "block_k": tiles.block_k}
    launch(
        _delta_rule_kernel,
        (batch * heads * ceil_div(width, tiles.block_v),),
        *((q, k, v), beta, decay, layer.taps, layer.taps_bias, layer.A_log, layer.dt_bias, window, state, answers),
        kernel_config(**sizes, block_v=tiles.block_v, scale=key_width**-0.5, gates=layer.dt_bias.numel() // heads),
        num_warps=tiles.warps,
    )
    sizes |= {"tile": tile_for(width, 16, 2**30), "taps_tile": tile_for(taps, 1, 2**30)}
    launch(
        _delta_norm_kernel,
        (batch * heads,),
        *((q, k, v), gate, answers, layer.norm.weight, window, out, float(layer.norm.eps)),
        kernel_config(**sizes, silu=layer.activation == "silu"),
    )
    return out
