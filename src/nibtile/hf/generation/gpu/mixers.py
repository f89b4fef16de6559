"""The layers that look back. Each gives the input of the projection of its result."""

from typing import Any

import torch
from torch import Tensor

from nibtile import gdn, mla
from nibtile.hf.generation.decoder import Delta, Grouped, Latent, Projection
from nibtile.hf.generation.gpu.cache import Buffers
from nibtile.hf.generation.gpu.lowering import Lowering, Rows
from nibtile.layers.params import History
from nibtile.layers.triton.attention import attend
from nibtile.layers.triton.latent import absorb_and_append, expand


def inputs_of(layer: Grouped | Latent | Delta) -> tuple[Projection, ...]:
    """Those that read the residual stream."""
    if isinstance(layer, Delta):
        return layer.inputs
    return (layer.q_down or layer.q, layer.kv) if isinstance(layer, Latent) else (layer.q, layer.k, layer.v)


def mix(layer: Grouped | Latent | Delta, index: int, x: Rows, step: Lowering, held: Buffers, turns: Tensor) -> Tensor:
    inputs = step.project(x, *inputs_of(layer))
    if isinstance(layer, Delta):
        return _gated_delta(layer, inputs, *held.layers[index], held.rows)
    history = History(*held.layers[index], held.slots, held.lengths)
    if isinstance(layer, Grouped):
        q, k, v = inputs
        return attend(q, k, v, turns, layer.heads, layer.is_gated, history)

    q, compressed = inputs
    if layer.q_down is not None:
        (q,) = step.project(Rows(q, layer.q_norm), layer.q)
    assert isinstance(layer.kv_up.weight, Tensor)  # see `step._prepare`
    weight = layer.kv_up.weight.unflatten(0, (layer.heads, -1))
    queries = absorb_and_append(q, compressed, weight, layer.kv_norm, turns, layer.order, history)
    seen: Any = {"indices": held.slots[:, None]} if held.first_keys is None else {"first_key": held.first_keys}
    sums = mla.attention(*queries, history.keys[:, 0], history.values[:, 0], held.lengths, scale=layer.scale, **seen)
    return expand(sums, weight, layer.nope)


def _gated_delta(layer: Delta, inputs: list[Tensor], window: Tensor, state: Tensor, rows: Tensor) -> Tensor:
    batch, heads, key_width, width = state.shape
    if len(inputs) == 2:  # each key head's parts lie together
        both, gates = (each.unflatten(1, (layer.key_heads, -1)) for each in inputs)
        values = heads // layer.key_heads * width
        parts = [*both.split([key_width, key_width, values, values], 2), *gates.chunk(2, 2)]
        inputs = torch.cat([each.flatten(1) for each in parts], 1).split(
            [len(layer.taps), heads * width, heads, heads], 1
        )
    mixed, gate, beta, decay = (each[:, None] for each in inputs)
    convolved, _ = gdn.causal_conv1d(
        mixed, layer.taps, layer.taps_bias, activation="silu", initial_state=window, state_indices=rows
    )
    q, k, v = layer.heads_of(convolved)
    out, _ = gdn.fused_recurrent_gated_delta_rule(
        q,
        k,
        v,
        g=decay,
        beta=beta,
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        use_qk_l2norm_in_kernel=True,
        initial_state=state,
        state_indices=rows,
    )
    gate = gate.unflatten(2, (heads, width))
    out = gdn.gated_rms_norm(out, gate, layer.norm.weight, eps=layer.norm.eps, activation=layer.activation)
    return out.view(batch, -1)
