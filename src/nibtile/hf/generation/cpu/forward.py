"""The forward that `generate` calls on a CPU."""

import logging
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from nibtile.hf.generation.caches import length_of
from nibtile.hf.generation.cpu.step import Step
from nibtile.hf.generation.eligible import CACHE_NAMES, Unsupported, check_arguments, check_model, require

MOST_ROWS = 8  # beyond them GEMMs win, and Python's share is small
_log = logging.getLogger("nibtile")


class Forward:
    """The fused step where it serves, and else the model's own forward. It lasts for one generation."""

    def __init__(self, model: Any) -> None:
        self.__wrapped__, self._model = model.forward, model  # transformers reads the signature
        self.steps: dict[int, Step] = {}  # by cache: guidance runs two
        self._refusal: str | None = None  # for the model, and so for every call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = {name: each for name, each in kwargs.items() if each is not None and each is not False}
        name = next((each for each in CACHE_NAMES if each in inputs), "")
        try:
            require(self._refusal is None, str(self._refusal))
            require(not args, "it has positional arguments")
            check_arguments(inputs)
            cache, tokens, mask = (inputs.get(each) for each in (name, "input_ids", "attention_mask"))
            positions = inputs["position_ids"]
            if tokens is None or tokens.shape[1:] != (1,) or positions.shape[-1] != 1:
                raise Unsupported("it is not of one token")
            require(0 < len(tokens) <= MOST_ROWS, f"it has more than {MOST_ROWS} sequences")
            length = length_of(cache, len(tokens))
            is_padding = isinstance(mask, Tensor) and mask.shape == (len(tokens), length + 1) and mask[:, -1].all()
            require(mask is None or is_padding, "its mask is more than padding")
            step = self._step_for(cache, length, tokens, positions)
        except Unsupported as reason:
            _log.debug("a forward takes no fused step: %s", reason)
        else:
            return CausalLMOutputWithPast(logits=step(length, tokens, positions, mask), **{name: cache})
        return self.__wrapped__(*args, **kwargs)

    def _step_for(self, cache: Any, length: int, tokens: Any, positions: Any) -> Step:
        if id(cache) not in self.steps or not self.steps[id(cache)].fits(len(tokens), length):
            try:
                self.steps[id(cache)] = Step(self._model, cache, length, tokens, positions)
            except Unsupported as reason:
                self._refusal = str(reason)
                raise
        return self.steps[id(cache)]


def forward_for(model: Any) -> Forward | None:
    try:
        check_model(model)
    except Unsupported as reason:
        _log.debug("generate takes no fused step: %s", reason)
        return None
    return Forward(model)
