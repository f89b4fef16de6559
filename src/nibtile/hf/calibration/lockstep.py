"""A model's forward on many batches, each paused before the same layer until that layer has seen them all.

Each batch runs the model's own code in a thread, and so a layer gets its own masks, positions and whatever else the
model passes between layers. The threads serve as coroutines: one runs at a time, and the layers run in the caller's.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

_CANCEL = object()


class _Cancelled(BaseException):
    """Unwinds a batch's forward."""


class Call(NamedTuple):
    """Of a layer, by the model."""

    name: str
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def try_out(self) -> Any:
        """On copies, since a layer may write to its arguments."""
        return self.forward(*_copied(self.args), **_copied(self.kwargs))


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.clone() if isinstance(value, Tensor) else value


class Pass(threading.Thread):
    """One batch's forward. `call` is the one at which it waits, and None once it has ended."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        super().__init__(daemon=True)
        self.model, self.ids = model, ids
        self.call: Call | None = None
        self._calls, self._results = SimpleQueue[Any](), SimpleQueue[Any]()

    def run(self) -> None:
        try:
            with torch.no_grad():
                self.model(input_ids=self.ids, attention_mask=torch.ones_like(self.ids), use_cache=False)
            self._calls.put(None)
        except _Cancelled:
            pass
        except BaseException as error:
            self._calls.put(error)

    def go_on(self, result: Any) -> None:
        self._results.put(result)
        self._await_call()

    def _await_call(self) -> None:
        if isinstance(found := self._calls.get(), BaseException):
            raise found
        self.call = found


def _pause(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(current := threading.current_thread(), Pass):
        return forward(*args, **kwargs)
    current._calls.put(Call(name, forward, args, kwargs))
    if (result := current._results.get()) is _CANCEL:
        raise _Cancelled
    return result


@contextlib.contextmanager
def in_lockstep(model: Module, layers: Iterable[str], batches: Iterable[Tensor]) -> Iterator[list[Pass]]:
    """A pass for each batch, at its first call of one of `layers`. Those are changed for good."""
    for name in layers:
        layer = model.get_submodule(name)
        layer.forward = partial(_pause, name, layer.forward)
    passes = [Pass(model, ids) for ids in batches]
    try:
        for each in passes:
            each.start()
            each._await_call()
        yield passes
    finally:
        for each in passes:
            each.call = None
            each._results.put(_CANCEL)
        for each in filter(Pass.is_alive, passes):
            each.join()
