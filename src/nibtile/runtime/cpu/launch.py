"""Launching a CPU kernel: at once, in a plan, or as part of a graph."""

import contextlib
import struct
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from nibtile.runtime import dry_run, recording
from nibtile.runtime.cpu import host
from nibtile.runtime.cpu.kernels import Kernel, address_of, encode
from nibtile.runtime.cpu.runner import runner


class Graph:
    """Launches that run again in one call, with no Python between them. It keeps their tensors' memory."""

    def __init__(self) -> None:
        self._words, self._memory = [0], list[Any]()
        self._table, self._was_serial, self._run = b"", True, runner(host.instruction_set())

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """This thread's launches are kept, and not run. torch's own ops run as ever, and are no part of the graph."""
        try:
            _state.graph = self
            yield
        finally:
            _state.graph = None
        self._table = _packed(self._words)

    def replay(self) -> None:
        self._run(self._table, True)

    def _add(self, address: int, tasks: int, words: list[int], tensors: Iterable[Tensor], is_independent: bool) -> None:
        # Lone tasks are all the first thread's. A run of them needs no barrier inside, but one before any other thread.
        waits = tasks > 1 if self._was_serial else not is_independent
        self._was_serial = tasks == 1 and (waits or self._was_serial)
        self._words[0] += 1
        self._words += address, tasks, waits, len(words), *words
        self._memory += [each.untyped_storage() for each in tensors]


class _ThreadState(threading.local):
    graph: Graph | None = None


_state = _ThreadState()


def launch(kernel: Kernel, tasks: int, *arguments: Any, independent: Any = False, **constants: Any) -> None:
    """Run `tasks` tasks, in any order. In a graph, an `independent` launch may overlap the one before it."""
    if tasks == 0:
        return
    isa, words, tensors = host.instruction_set(), list[int](), dict[int, Tensor]()
    address = address_of(kernel, encode(arguments, words, tensors), constants, isa)
    if _state.graph is not None:
        return _state.graph._add(address, tasks, words, tensors.values(), independent)
    if dry_run.state.listener is not None:
        return
    run, head = runner(isa), [1, address, tasks, 0, len(words)]
    run(_packed(head + words), tasks > 1)
    if (recorder := recording.current()) is not None:
        constant, pack = recorder.script.constant, struct.Struct(f"{len(head) + len(words)}q").pack
        fields = map(recorder.addresses_in, head + [tensors.get(at, each) for at, each in enumerate(words)])
        recorder.script.add(f"{constant(run)}({constant(pack)}({', '.join(fields)}), {constant(tasks > 1)})")


def _packed(words: list[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)
