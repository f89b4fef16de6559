"""The fused step: from the tokens in its buffers to the next logits there."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibtile.hf.generation.caches import check_fit, is_recurrent, tensors_of
from nibtile.hf.generation.decoder import Decoder, Grouped, Latent, Layer, Mlp, Projection
from nibtile.hf.generation.describing import describe, stack_of
from nibtile.hf.generation.eligible import check_rotary, require
from nibtile.hf.generation.gpu.arena import Arena
from nibtile.hf.generation.gpu.cache import Buffers
from nibtile.hf.generation.gpu.feed_forward import feed_forward
from nibtile.hf.generation.gpu.lowering import Lowering, key_of
from nibtile.hf.generation.gpu.mixers import inputs_of, mix
from nibtile.hf.generation.gpu.prompt import for_prompts
from nibtile.hf.generation.merged_linear import merged
from nibtile.layers.triton import attention, latent, rows
from nibtile.nn.module import dequantized


class Step(NamedTuple):
    """It launches the same kernels on the same addresses as any other whose tensors lie where its own do."""

    decoder: Decoder
    merged: dict[int, tuple[int, Projection]]
    held: Buffers

    def launch(self) -> None:
        decoder, held = self.decoder, self.held
        embedding = decoder.embedding, decoder.embedding_scale, decoder.frequencies, decoder.amplitude
        hidden, turns = rows.begin_step(held.tokens, *embedding, (held.positions, held.lengths, held.slots))
        step = Lowering(hidden, decoder.residual_scale, self.merged)
        for index, layer in enumerate(decoder.layers):
            mixed = mix(layer.mixer, index, step.read(layer.mixer_norm), step, held, turns)
            step.add(mixed, layer.mixer.out)
            feed_forward(layer.feed_forward, step.read(layer.feed_forward_norm), step, held.counters)
        step.project_into(step.read(decoder.norm), decoder.head, held.logits, decoder.logits_scale)

    def capture(self) -> None:
        self.launch()


class Fused:
    """A model's way through one call. Making it raises `Unsupported` for one that has no fused step."""

    is_fused = has_rings = True

    def __init__(self, model: Any) -> None:
        self._model, self._decoder = model, describe(model)
        self.weight = self._decoder.embedding
        if hasattr(stack := stack_of(model), "rotary_emb"):
            check_rotary(stack.rotary_emb)
        _check_sizes(self._decoder)

    def for_prompts(self) -> Any:
        return for_prompts(self._model, self._decoder)

    def check_cache(self, cache: Any, batch: int) -> None:
        check_fit(cache, self._decoder, batch)
        keys = (each for layer in cache.layers if not is_recurrent(layer) for each in tensors_of(layer))
        require(all(each.dtype == self.weight.dtype for each in keys), "its cache has another dtype")

    def steps(self, cache: Any, batch: int, arena: Arena) -> Callable[[Buffers, int], Step]:
        """From the buffers to a step, which serves any length."""
        decoder, merged = _prepare(self._decoder, batch, arena)
        return lambda held, span: Step(decoder, merged, held)


def _gate_and_up(layer: Layer) -> tuple[Projection, ...]:
    """Of its MLP, or of its shared expert."""
    mlp = layer.feed_forward if isinstance(layer.feed_forward, Mlp) else layer.feed_forward.shared
    return () if mlp is None else mlp[:2]


def _check_sizes(decoder: Decoder) -> None:
    require(decoder.embedding.shape[1] <= rows.WIDEST, "its rows are too wide")
    for _, mixer, *_ in decoder.layers:
        if isinstance(mixer, Grouped):
            group = mixer.out.weight.shape[1] // mixer.k.n
            require(mixer.width <= attention.WIDEST and group <= attention.LARGEST_GROUP, "its heads are too large")
        elif isinstance(mixer, Latent):
            fits = len(mixer.kv_norm.weight) <= latent.WIDEST_RANK and mixer.nope <= latent.WIDEST_HEAD
            require(fits, "its heads are too large")


def _prepare(decoder: Decoder, batch: int, arena: Arena) -> tuple[Decoder, dict[int, tuple[int, Projection]]]:
    """Makes what a step needs and the model does not hold. That is done at every call, so none of it goes stale."""
    numbers, found = itertools.count(), {}

    def concatenate(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, out=arena.view(("merged", next(numbers)), (sum(map(len, parts)),), parts[0].dtype))

    def prepared(index: int, layer: Layer) -> Layer:
        for group in [inputs_of(layer.mixer), _gate_and_up(layer)] if batch > 1 else []:
            packed = list(itertools.takewhile(key_of, group))
            if (whole := merged(packed, concatenate)) is not None:
                found[key_of(whole)] = len(packed), whole
        if not isinstance(mixer := layer.mixer, Latent) or (
            isinstance(mixer.kv_up.weight, Tensor) and not mixer.kv_up.adapters
        ):
            return layer
        weight = arena.view(("kv_up", index), mixer.kv_up.weight.shape, decoder.embedding.dtype)
        return layer._replace(mixer=mixer._replace(kv_up=Projection(weight.copy_(_as_dense(mixer.kv_up)))))

    return decoder._replace(layers=tuple(itertools.starmap(prepared, enumerate(decoder.layers)))), found


def _as_dense(projection: Projection) -> Tensor:
    weight = projection.weight
    dense = weight.float() if isinstance(weight, Tensor) else dequantized(weight)
    for down, up, scale in projection.adapters:
        dense = dense.addmm(_as_dense(up), _as_dense(down), alpha=scale)
    return dense
