"""Which of transformers' caches a fused step can take over."""

from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from nibtile.hf.generation.decoder import Decoder, Delta, Grouped
from nibtile.hf.generation.eligible import require
from nibtile.hf.layers.pooling import states_of
from nibtile.runtime.checks import FLOATS
from nibtile.runtime.integers import ceil_div, round_up

_SPARE_TOKENS = 256  # or a quarter of those in use, if that is more
# By name, since no release of transformers has them all.
_WHOLE = "DynamicLayer", "DynamicIndexedLayer", "DynamicCompressedLayer"
_WINDOWS = (
    "DynamicSlidingWindowLayer",
    "DynamicSlidingWindowCompressedLayer",
    "DeepseekV4HCACache",
    "DeepseekV4CSACache",
)


class Extra(NamedTuple):
    """Where a sparse layer keeps a tensor `[B, rows, D]` beside its keys."""

    holder: dict[str, Any]
    name: str
    tokens: int  # for each row, or 0 for a tail, which does not grow

    def rows_for(self, length: int) -> int:
        return ceil_div(length, self.tokens) if self.tokens else self.holder[self.name].shape[1]


def capacity_for(length: int) -> int:
    return round_up(length + max(_SPARE_TOKENS, length // 4), 64)


def is_recurrent(layer: Any) -> bool:
    return type(layer) is LinearAttentionLayer


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if type(layer).__name__ in _WINDOWS else None


def tensors_of(layer: Any) -> tuple[Tensor, Tensor]:
    """Its keys and values `[B, heads, tokens, D]`, or its convolution's and its rule's states."""
    return (layer.conv_states[0], layer.recurrent_states[0]) if is_recurrent(layer) else (layer.keys, layer.values)


def extras_of(layer: Any) -> list[Extra]:
    """A tail has its pool's keys and gates, or twice as many of twice the width."""
    (states, tails), extras = states_of(layer), []
    for name, each in states.items():
        if (tail := tails.get(name)) is None:
            extras.append(Extra(states, name, 1))
        else:
            extras += Extra(states, name, tail.shape[1] * 2 * each.shape[2] // tail.shape[2]), Extra(tails, name, 0)
    return extras + [Extra(vars(layer), "indexer_keys", 1)] * (vars(layer).get("indexer_keys") is not None)


def can_step_back(layer: Any) -> bool:
    """A key can be left out, but a state or a tail has changed for good."""
    return not is_recurrent(layer) and all(each.tokens for each in extras_of(layer))


def check_kind(cache: Any) -> None:
    require(type(cache) is DynamicCache and not cache.offloading, "its cache is no plain DynamicCache")
    for layer in cache.layers:
        is_known = is_recurrent(layer) or type(layer).__name__ in _WHOLE + _WINDOWS
        require(is_known and not getattr(layer, "record_past", False), "its cache has another kind of layer")


def length_of(cache: Any, batch: int) -> int:
    """Checks that every layer holds that many tokens."""
    check_kind(cache)
    lengths = set()
    for layer in cache.layers:
        is_filled = layer.has_previous_state[0] if is_recurrent(layer) else getattr(layer.keys, "ndim", 0) == 4
        require(is_filled and len(tensors_of(layer)[0]) == batch, "its cache is empty, or of another batch")
        if not is_recurrent(layer):
            lengths.add(layer.get_seq_length())
    require(len(lengths) == 1, "its cache's layers differ in length, or it has no keys")
    return lengths.pop()


def check_fit(cache: Any, decoder: Decoder, batch: int) -> None:
    """For a cache that has passed `length_of`."""
    require(len(cache.layers) == len(decoder.layers), "its cache has another number of layers")
    for layer, (_, mixer, *_) in zip(cache.layers, decoder.layers, strict=True):
        require(is_recurrent(layer) == isinstance(mixer, Delta), "its cache has another kind of layer")
        shapes: list[tuple[int, ...]]
        if isinstance(mixer, Delta):
            taps, _, A_log, _, norm, _ = mixer.recurrence
            shapes = [(batch, *taps.shape), (batch, len(A_log), mixer.key_width, len(norm.weight))]
        else:
            length, window = layer.get_seq_length(), window_of(layer)
            kept = length if window is None else min(length, window - 1)
            if isinstance(mixer, Grouped):
                require(window in (None, mixer.heads.window), "its cache has another window")
                shapes = [(batch, mixer.k.n // mixer.width, kept, mixer.width)] * 2
            else:
                require(window is None, "its cache has another window")
                shapes = [(batch, 1, kept, each) for each in (len(mixer.kv_norm.weight), 2 * len(decoder.frequencies))]
        for tensor, shape in zip(tensors_of(layer), shapes, strict=True):
            is_usable = tensor.device == decoder.embedding.device and tensor.dtype in FLOATS
            require(is_usable and tensor.shape == shape, "its cache holds another kind or size of tensor")


def count_tokens(layer: Any, added: int) -> None:
    """For the layers whose tensors do not show their length. transformers 5.17's recurrent ones do not count."""
    if window_of(layer) is not None:
        layer.cumulative_length += added
    elif hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(added)
