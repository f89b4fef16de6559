"""Compiling at start-up, side by side, every kernel that a batch may need. A later compilation would stall requests."""

from collections.abc import Callable, Hashable, Iterable, Iterator

import torch

# Gives what the layer's kernels depend on, and a function that calls them for a number of tokens.
DryRuns = Callable[[], tuple[Hashable, Callable[[int], object]]]


def token_counts(most: int) -> Iterator[int]:
    """One for each number of tiles, the largest first so that later calls reuse its memory."""
    yield most
    for step, end in (32, 128), (8, 32), (1, 0):
        yield from range(most // step * step, end, -step)
        most = min(most, end)


def compile_kernels(layers: Iterable[DryRuns], most_tokens: int) -> None:
    calls = dict(each() for each in layers)
    compile_together(lambda: [call(tokens) is None for tokens in token_counts(most_tokens) for call in calls.values()])


def compile_together(calls: Callable[[], object]) -> None:
    from nibtile.runtime.kernels.compiling import compiling_together

    if torch.cuda.is_available():
        with torch.inference_mode(), compiling_together():
            calls()
        torch.cuda.empty_cache()  # vLLM sizes its cache by what is free


def compile_once(compiled: set[object], kind: Hashable, cache: torch.Tensor, calls: Callable[[], object]) -> None:
    """At vLLM's first run with a cache, for kernels that depend on its layout."""
    if kind not in compiled and not (cache.is_cuda and torch.cuda.is_current_stream_capturing()):
        compiled.add(kind)
        compile_together(calls)
