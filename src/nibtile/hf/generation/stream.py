"""The decode loop. On a GPU a whole step, sampling included, is one CUDA graph that feeds itself."""

import contextlib
import inspect
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from nibtile.hf.generation import attention, rewrites
from nibtile.hf.generation.cache import static_cache
from nibtile.hf.generation.entry import decoding, has_fused
from nibtile.runtime.integers import round_up

_MOST_SCORES = 2**26  # in one pass of a prompt through "eager" attention, which holds them all
# The first joins tiny kernels that stand side by side. The second makes one token's dense GEMMs sums, which fuse.
_COMPILE_OPTIONS: dict[str, Any] = {"combo_kernels": True, "coordinate_descent_tuning": True}
_HOTTEST = 1e30  # With its reciprocal, this bounds the temperatures that float32 can divide by, and that change a draw.
_SET_UP_STEPS = 2  # the first compiles kernels, and the second shows whether a step waits for the GPU


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0

    def choose(self, logits: Tensor) -> Tensor:
        if self.temperature < 1 / _HOTTEST:
            return _first_largest(logits)
        scaled = (logits.float() - logits.max()) / min(self.temperature, _HOTTEST)
        chances, order = scaled.softmax(-1).sort(descending=True)
        chances = chances.where(chances.cumsum(-1) - chances < self.top_p, 0)
        # The winner of a race between exponential clocks is a fair draw, and unlike `multinomial` needs no host.
        return order.gather(-1, (chances / torch.empty_like(chances).exponential_()).argmax(-1, keepdim=True))[..., 0]


def _first_largest(values: Tensor) -> Tensor:
    """`argmax` in two rounds: torch gives a whole row to one block of threads, which takes 35 us for a vocabulary."""
    width = math.gcd(values.shape[-1], 256)
    largest, places = values.unflatten(-1, (-1, width)).max(-1)
    run = largest.argmax(-1, keepdim=True)
    return places.gather(-1, run).add(run, alpha=width)[..., 0]


@contextlib.contextmanager
def _settings(config: Any, values: dict[str, str]) -> Iterator[None]:
    before = {name: getattr(config, name) for name in values}
    vars(config).update(values)
    try:
        yield
    finally:
        vars(config).update(before)


class Stream:
    """Iterating gives up to `most` new tokens for `prompt [T]`.

    Attributes:
        mode: how the steps ran, in words.
        prompt_seconds: until the first token.
        tokens_per_second: over the steps that follow the set-up, or None if there were none.
    """

    def __init__(
        self,
        model: Any,
        prompt: Tensor,
        most: int,
        sampling: Sampling,
        *,
        compile: bool = False,
        static: bool | None = None,
        own_attention: bool = True,
    ) -> None:
        self.mode, self.prompt_seconds = "eager", 0.0
        self.tokens_per_second: float | None = None
        self._model, self._prompt, self._most, self._sampling = model, prompt.to(model.device)[None], most, sampling
        self._config, self._accepted = model.config.get_text_config(), set(inspect.signature(model.forward).parameters)
        self._token, self._length = self._prompt.new_zeros(1, 1), self._prompt.new_zeros(())
        self._runner = model
        self._capacity = round_up(len(prompt) + most, 64)
        if static is None:
            static = model.device.type == "cuda" and {each.device for each in model.parameters()} == {model.device}
        static = static and model._can_compile_fullgraph
        self._cache = static_cache(model.config, self._capacity, self._length) if static else None
        self._is_static = self._cache is not None
        self._logits: Callable[[Tensor], Tensor] = self._forward
        self._forwards: rewrites.Forwards = {}
        self._step_settings: dict[str, str] = {}  # of the config
        if self._cache is None:
            self._cache = DynamicCache(config=model.config)
            return

        self._forwards = rewrites.forwards_for(model, model.dtype)
        if own_attention and attention.suits(model):
            self._step_settings["_attn_implementation_internal"] = attention.IMPLEMENTATION
        if compile:
            self.mode, self._logits = "compiled", torch.compile(self._forward, dynamic=False, options=_COMPILE_OPTIONS)
            if self._config._experts_implementation == "grouped_mm":  # the other's look-up fuses into its GEMM
                self._step_settings["_experts_implementation_internal"] = "batched_mm"

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None] + self._length
        hints = {"position_ids": positions, "logits_to_keep": 1}
        name = next((each for each in ("past_key_values", "cache_params") if each in self._accepted), "cache")
        options = {key: value for key, value in hints.items() if key in self._accepted} | {name: self._cache}
        return self._runner(input_ids=tokens, use_cache=True, **options).logits[:, -1:]

    @torch.no_grad()
    def _read_prompt(self) -> None:
        size = self._prompt.shape[1]
        if self._config._attn_implementation == "eager" and hasattr(self._config, "num_attention_heads"):
            size = max(16, _MOST_SCORES // (self._config.num_attention_heads * self._capacity))
        for part in self._prompt.split(size, 1):
            logits = self._forward(part)
            self._length += part.shape[1]
        self._token.copy_(self._sampling.choose(logits))

    @torch.no_grad()
    def _step(self) -> None:
        with _settings(self._config, self._step_settings), rewrites.replaced(self._forwards):
            self._token.copy_(self._sampling.choose(self._logits(self._token)))
        self._length += 1

    def _step_waits(self) -> bool:
        """Take a step, and say whether it waited for the GPU, which a captured one may not."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._step()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return any("called a synchronizing" in str(each.message) for each in caught)

    def __iter__(self) -> Iterator[int]:
        with contextlib.nullcontext(self._model) if self._is_static else decoding(self._model) as self._runner:
            for token in self._tokens():
                self.mode = "fused step" if has_fused(self._runner) else self.mode
                yield token

    def _tokens(self) -> Iterator[int]:
        start = time.perf_counter()
        self._read_prompt()
        first = int(self._token)
        self.prompt_seconds = time.perf_counter() - start
        yield first

        set_up = _SET_UP_STEPS if self._is_static else int(self._runner is not self._model)  # it builds the fused step
        waits = not (self._is_static and self._token.is_cuda)
        for number in range(min(set_up, self._most - 1)):
            if number and not waits:
                waits = self._step_waits()
            else:
                self._step()
            yield int(self._token)
        if (left := self._most - 1 - set_up) <= 0:
            return
        tokens = self._stepped(left) if waits else self._replayed(self._capture(), left)
        start = time.perf_counter()
        for count, token in enumerate(tokens, 1):
            self.tokens_per_second = count / (time.perf_counter() - start)
            yield token

    def _stepped(self, count: int) -> Iterator[int]:
        for _ in range(count):
            self._step()
            yield int(self._token)

    def _capture(self) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._token.device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            self._step()
        self.mode = "compiled, in a CUDA graph" if self.mode == "compiled" else "in a CUDA graph"
        return graph

    def _replayed(self, graph: Any, count: int) -> Iterator[int]:
        """The GPU stays one step ahead of the reader, so it never waits for the host."""
        tokens = torch.empty(2, 1, 1, dtype=torch.long, pin_memory=True)
        copied = [torch.cuda.Event(), torch.cuda.Event()]
        try:
            for step in range(count + 1):
                if step < count:
                    graph.replay()
                    tokens[step % 2].copy_(self._token, non_blocking=True)
                    copied[step % 2].record(torch.cuda.current_stream(self._token.device))
                if step:
                    copied[(step - 1) % 2].synchronize()
                    yield int(tokens[(step - 1) % 2])
        finally:
            torch.cuda.synchronize(self._token.device)
