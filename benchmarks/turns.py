"""How processes share one GPU, so that they compile together and whatever is timed has the card to itself."""

from multiprocessing.context import BaseContext
from typing import Any


class Turns:
    """All compile, then Inductor tunes, and then each is timed. Each process has a copy, and must pass every phase."""

    def __init__(self, context: BaseContext, count: int) -> None:
        self._compiled, self._tuned, self._card = context.Barrier(count), context.Barrier(count), context.Lock()
        self._turns = [context.Semaphore(0) for _ in range(count)]
        self._has_compiled = self._has_turn = False

    def tune_on_an_idle_card(self) -> None:
        """Inductor picks its kernels' configurations by timing them, which another process's kernels would upset."""
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        bench = CachingAutotuner.bench

        def alone(*arguments: Any, **options: Any) -> Any:
            self._await_compilations()
            with self._card:
                return bench(*arguments, **options)

        CachingAutotuner.bench = alone  # type: ignore[method-assign]

    def take(self, index: int) -> None:
        """The turn lasts until the process ends."""
        if not self._has_turn:
            self._await_compilations()
            self._tuned.wait()
            self._turns[index].acquire()
            self._has_turn = True

    def give(self, index: int) -> None:
        self._turns[index].release()

    def _await_compilations(self) -> None:
        if not self._has_compiled:
            self._compiled.wait()
            self._has_compiled = True
