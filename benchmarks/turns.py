"""How processes share one GPU, so that they compile together and whatever is timed has the card to itself."""

from multiprocessing.context import BaseContext


class Turns:
    """All compile, and then each is timed. Each process has a copy, and must take its turn."""

    def __init__(self, context: BaseContext, count: int) -> None:
        self._compiled, self._turns = context.Barrier(count), [context.Semaphore(0) for _ in range(count)]
        self._has_turn = False

    def take(self, index: int) -> None:
        """The turn lasts until the process ends."""
        if not self._has_turn:
            self._compiled.wait()
            self._turns[index].acquire()
            self._has_turn = True

    def give(self, index: int) -> None:
        self._turns[index].release()
