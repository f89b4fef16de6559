"""All that a decode step depends on: a model's tensors and settings, with no transformers class in sight.

`describing.py` reads it from a model, and the CPU's step and the GPU's are both built from it.
"""

from typing import NamedTuple

from torch import Tensor

from nibtile.fp4.experts import Activation
from nibtile.layers.params import AnyWeight, Heads, Norm, Recurrence, Router


class Adapter(NamedTuple):
    """LoRA's."""

    down: "Projection"
    up: "Projection"
    scale: float


class Projection(NamedTuple):
    weight: AnyWeight  # [N, K], or [experts, N, K]
    bias: Tensor | None = None
    activations: str | None = None
    adapters: tuple[Adapter, ...] = ()

    @property
    def n(self) -> int:
        return self.weight.shape[-2]


class Mlp(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class Experts(NamedTuple):
    logits: Projection
    router: Router
    gate_up: Projection
    down: Projection
    activation: Activation
    interleaved: bool  # the gate's rows and the up projection's alternate
    shared: Mlp | None
    shared_gate: Projection | None


class Grouped(NamedTuple):
    """Ordinary attention."""

    q: Projection
    k: Projection
    v: Projection
    out: Projection
    width: int  # of a head
    is_gated: bool  # each head of q is followed by a gate for its result
    heads: Heads


class Latent(NamedTuple):
    """MLA."""

    q_down: Projection | None
    q_norm: Norm | None
    q: Projection
    kv: Projection
    kv_norm: Norm
    kv_up: Projection
    out: Projection
    heads: int
    nope: int
    scale: float
    order: str  # of the features that turn together


class Delta(NamedTuple):
    """A gated delta layer."""

    inputs: tuple[Projection, ...]  # of qkv, the gate, beta and the decay; or two that hold those by key head
    recurrence: Recurrence
    out: Projection
    key_heads: int
    key_width: int
    # KDA's inputs have q, k and v apart, and a gate and a decay of low rank. These two raise them.
    raising: tuple[Projection, ...] = ()


class Layer(NamedTuple):
    mixer_norm: Norm
    mixer: Grouped | Latent | Delta
    feed_forward_norm: Norm
    feed_forward: Mlp | Experts


class Decoder(NamedTuple):
    embedding: Tensor
    frequencies: Tensor  # of the rotary embedding. Without one they are zeros, which turn nothing.
    amplitude: float
    layers: tuple[Layer, ...]
    norm: Norm
    head: Projection
    embedding_scale: float
    residual_scale: float
    logits_scale: float
