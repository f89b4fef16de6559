"""The loop of greedy search and sampling, in place of transformers' `_sample`, with the same arguments and results.

Each step is launched before the host reads the tokens of the last, so the GPU never waits for the host. Processors,
criteria and the streamer are still called in transformers' order, and never for a step past the end.
"""

import contextlib
import dataclasses
import logging
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.generation import GenerateDecoderOnlyOutput

from nibtile.hf.generation.caches import can_step_back, check_kind, length_of
from nibtile.hf.generation.eligible import CACHE_NAMES, Unsupported, check_arguments, check_modes, require
from nibtile.hf.generation.gpu.cache import HeldCache, Start
from nibtile.hf.generation.gpu.choosing import Chooser
from nibtile.hf.generation.gpu.graphs import Session, session_for
from nibtile.hf.generation.gpu.own_forward import OwnForward, span_for
from nibtile.hf.generation.gpu.progress import showing_compilation
from nibtile.hf.generation.gpu.step import Fused
from nibtile.hf.layers.overrides import Mixin, copy_with, is_stock
from nibtile.layers.triton.sampling import LARGEST_VOCABULARY

_log = logging.getLogger("nibtile")
_CACHE_FIELD = next(each.name for each in dataclasses.fields(GenerateDecoderOnlyOutput) if each.name in CACHE_NAMES)
_EACH_STEP = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill"


class Runner(Mixin):
    """A shallow copy of a model, for one call. transformers looks for its loop on the class."""

    original: Any
    is_cache_given: bool
    has_graph: bool = False
    refusal: str | None = "it is neither greedy search nor sampling"

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        model = self.original
        with showing_compilation(), _on_device(model.device):
            try:
                require(not synced_gpus, "its ranks are kept in step")
                way = _way_for(model, input_ids, generation_config, model_kwargs)
                is_first = not generation_config.is_assistant
                outputs = way.for_prompts()._prefill(input_ids, generation_config, model_kwargs, is_first)
                model = copy_with(model, _prefill=lambda *_, **__: outputs)
                start = _start_of(model, way, input_ids, outputs, model_kwargs)
            except Unsupported as reason:
                self.refusal = str(reason)
            else:
                self.refusal, outputs = None, None
                with session_for(self.original, way.weight) as session:
                    chooser = Chooser(input_ids, logits_processor, stopping_criteria, generation_config, session.arena)
                    is_dict = generation_config.return_dict_in_generate
                    _decode(way, start, chooser, session, streamer, keeps_cache=is_dict or self.is_cache_given)
                    self.has_graph = not session.is_refused
                parts = chooser.sequences, chooser.scores, chooser.logits
                return GenerateDecoderOnlyOutput(*parts, **{_CACHE_FIELD: start.cache}) if is_dict else parts[0]
        arguments = logits_processor, stopping_criteria, generation_config, synced_gpus, streamer
        return type(model)._sample(model, input_ids, *arguments, **model_kwargs)


def generate(model: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """transformers' `generate`, and whether its steps were CUDA graphs."""
    is_cache_given = any(isinstance(each, Cache) for each in kwargs.values())
    Runner.add_to(runner := copy_with(model, original=model, is_cache_given=is_cache_given))
    result = type(model).generate(runner, *args, **kwargs)
    if runner.refusal is not None:
        _log.debug("generate takes transformers' loop: %s", runner.refusal)
    return result, runner.has_graph


def _on_device(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _way_for(model: Any, input_ids: Tensor, config: Any, options: dict[str, Any]) -> Fused | OwnForward:
    """Checks all that can be known before the prompt is read."""
    check_modes()
    require(not (config.output_attentions or config.output_hidden_states), "it returns attentions or hidden states")
    require(len(input_ids) and options.get("use_cache"), "it has no rows, or no cache")
    require(all(is_stock(model, each) for each in _EACH_STEP), "something has replaced a part of the loop")
    check_kind(next((options[each] for each in CACHE_NAMES if each in options), None))
    try:
        return Fused(model)
    except Unsupported as reason:
        way = OwnForward(model)
        _log.debug("generate takes no fused step: %s", reason)
        return way


def _start_of(model: Any, way: Fused | OwnForward, input_ids: Tensor, outputs: Any, options: dict[str, Any]) -> Start:
    """From the arguments that transformers would give its first step."""
    batch, device = len(input_ids), way.weight.device
    options = model._update_model_kwargs_for_generation(outputs, dict(options))
    ids = torch.nn.functional.pad(input_ids, (0, 1))
    inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **options)
    inputs = {name: each for name, each in inputs.items() if each is not None and each is not False}
    check_arguments(inputs)
    cache = next((inputs[each] for each in CACHE_NAMES if each in inputs), None)
    length = length_of(cache, batch)
    way.check_cache(cache, batch)
    require(batch * length < 2**30 and outputs.logits.shape[2] <= LARGEST_VOCABULARY, "it has too many tokens")

    mask, positions = inputs.get("attention_mask"), inputs["position_ids"]
    is_padding = isinstance(mask, Tensor) and mask.shape == (batch, length + 1)
    require(mask is None or is_padding, "its mask is more than padding")
    shown = torch.ones(batch, length, dtype=torch.bool, device=device) if mask is None else mask[:, :-1].bool()
    require(positions.shape[-2:] in ((batch, 1), (1, 1)) and not positions.is_floating_point(), "its positions are odd")
    if positions.ndim == 3:  # three rows turn, after any that makes the masks
        require((positions[-3:] == positions[-1]).all(), "its prompt ends inside an image")
        positions = positions[-1]
    return Start(cache, outputs.logits[:, -1].float(), positions[:, 0].expand(batch) - 1, shown)


def _decode(
    way: Fused | OwnForward, start: Start, chooser: Chooser, session: Session, streamer: Any, keeps_cache: bool
) -> None:
    def has_ended() -> bool:
        tokens, is_last = chooser.outcome()
        if streamer is not None:
            streamer.put(tokens)
        return is_last

    chooser.choose(start.logits)
    if not has_ended():
        runs_ahead = not keeps_cache or all(map(can_step_back, start.cache.layers))
        step_on = way.steps(start.cache, len(start.logits), session.arena)
        held = HeldCache(start, session.arena, chooser.tokens, way.is_fused, way.has_rings)
        length, span, replay = held.length, 0, None

        def launch() -> None:
            nonlocal span, replay
            if held.make_room() or replay is None or held.length == span:
                capacity = held.buffers.slots.shape[1]
                span = capacity if way.is_fused else min(capacity, span_for(held.length + 1))
                replay = session.launcher(step_on(held.buffers, span))
            replay()
            held.length += 1

        try:
            while True:
                if held.length == length:
                    launch()
                length += 1
                chooser.choose(held.buffers.logits)
                if runs_ahead and not chooser.is_full:
                    launch()
                if has_ended():
                    break
        finally:
            if keeps_cache:
                held.hand_back(length, copies=session.is_small)
    if streamer is not None:
        streamer.end()
