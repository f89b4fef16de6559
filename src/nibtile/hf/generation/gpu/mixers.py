"""The layers that look back. Each gives the input of the projection of its result."""

from typing import Any

from torch import Tensor

from nibtile import mla
from nibtile.hf.generation.decoder import Delta, Grouped, Latent, Projection
from nibtile.hf.generation.gpu.cache import Buffers
from nibtile.hf.generation.gpu.lowering import Lowering, Rows
from nibtile.layers.params import History
from nibtile.layers.triton.attention import attend
from nibtile.layers.triton.delta import gated_delta
from nibtile.layers.triton.latent import absorb_and_append, expand


def inputs_of(layer: Grouped | Latent | Delta) -> tuple[Projection, ...]:
    """Those that read the residual stream."""
    if isinstance(layer, Delta):
        return layer.inputs
    return (layer.q_down or layer.q, layer.kv) if isinstance(layer, Latent) else (layer.q, layer.k, layer.v)


def mix(layer: Grouped | Latent | Delta, index: int, x: Rows, step: Lowering, held: Buffers, turns: Tensor) -> Tensor:
    inputs = step.project(x, *inputs_of(layer))
    if isinstance(layer, Delta):
        for place, projection in zip((3, 5), layer.raising, strict=False):
            (inputs[place],) = step.project(Rows(inputs[place]), projection)
        return gated_delta(_by_key_head(layer, inputs), layer.recurrence, *held.layers[index])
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


def _by_key_head(layer: Delta, inputs: list[Tensor]) -> list[Tensor]:
    """q, k, v, the gate, beta and the decay."""
    heads, width = layer.key_heads, layer.key_width
    values = layer.out.weight.shape[1] // heads
    if len(inputs) == 2:  # each key head's parts lie together
        both, gates = (each.unflatten(1, (heads, -1)) for each in inputs)
        return [*both.split([width, width, values, values], 2), *gates.chunk(2, 2)]
    if len(inputs) == 4:
        inputs = [*inputs[0].split([heads * width, heads * width, heads * values], 1), *inputs[1:]]
    return [each.unflatten(1, (heads, -1)) for each in inputs]
