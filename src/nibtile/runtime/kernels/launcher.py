"""Launching a compiled kernel with as little of Triton's Python as will do."""

import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import triton

from nibtile.runtime import dry_run
from nibtile.runtime.building import BuildError, build
from nibtile.runtime.kernels.launch import addresses_of, through_triton
from nibtile.runtime.library import PLAIN_TENSORS


class _ThreadState(threading.local):
    has_context: bool = False


_thread = _ThreadState()


class Launcher:
    """Launches one compilation of a kernel on a one-axis grid, with PDL.

    Triton's own call works out anew which compilation the arguments need, and that takes longer than a decode kernel
    runs. Here only the first call does: the later ones must have the same types, and the same alignment wherever the
    kernel specialises on it. Its arguments are tensors, then numbers, then `constants`. `index` is the device's.

    Where `stream()` allows it, `start(programs, stream, *arguments)` is the quickest launch. It takes addresses for
    tensors, and for descriptors what `encode` made of them.
    """

    start: Callable[..., None]
    _is_direct: ClassVar[bool] = True  # until this Triton's internals turn out to differ

    def __init__(self, kernel: Any, index: int, constants: object, **options: Any) -> None:
        self._kernel, self._index, self._constants = kernel, index, constants
        self._options = {"enable_fp_fusion": True, "launch_pdl": True, **options}
        self._compiled: Any = None
        self.is_tried = False

    def __call__(self, programs: int, tensors: tuple[Any, ...], numbers: tuple[float, ...]) -> None:
        if (listener := dry_run.state.listener) is not None:
            arguments = *tensors, *numbers, self._constants
            listener(dry_run.Launch(self._kernel, (programs,), self._index, arguments, self._options))
        elif (stream := self.stream()) is not None:
            self._run(programs, stream, tensors, numbers)
        else:
            with torch.cuda.device(self._index):
                _bind_context(self._index)
                arguments = *tensors, *numbers, self._constants
                self._compiled = through_triton(self._kernel, (programs,), arguments, self._options)
            if Launcher._is_direct and not self.is_tried:
                self._try_directly(tensors, numbers)

    def stream(self) -> int | None:
        """The device's current stream, or None if a launch must go through Triton's own call."""
        if not (self.is_tried and _thread.has_context) or self._index != torch._C._cuda_getDevice() or _has_hooks():
            return None
        return torch._C._cuda_getCurrentRawStream(self._index)

    def encode(self, descriptors: Sequence[Any]) -> list[object]:
        """TMA's form of all the kernel's descriptors. Triton would make it at each launch, in about 8 us each."""
        return [each for parts in self._encode_each(descriptors) for each in parts]

    def _encode_each(self, descriptors: Sequence[Any]) -> list[list[object]]:
        from triton.backends.nvidia.driver import make_tensordesc_arg as encoded

        unused = [None] * (encoded.__code__.co_argcount - 2)
        pairs = zip(descriptors, self._compiled.metadata.tensordesc_meta if descriptors else (), strict=True)
        return [encoded(*pair, *unused) for pair in pairs]

    def _run(self, programs: int, stream: int, tensors: tuple[Any, ...], numbers: tuple[float, ...]) -> None:
        compiled = self._compiled
        addresses = [each.data_ptr() if type(each) in PLAIN_TENSORS else each for each in tensors]
        where = programs, 1, 1, stream, compiled.function, compiled.packed_metadata
        compiled.run(*where, None, None, None, *addresses, *numbers, self._constants)

    def _try_directly(self, tensors: tuple[Any, ...], numbers: tuple[float, ...]) -> None:
        try:
            build(functools.partial(self._launch_no_programs, tensors, numbers))
        except BuildError as error:
            Launcher._is_direct = False
            message = "nibtile.runtime cannot launch directly, so eager calls cost the host more"
            warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=2)
        else:
            self.is_tried = True

    def _launch_no_programs(self, tensors: tuple[Any, ...], numbers: tuple[float, ...]) -> None:
        """Both direct ways lean on Triton's internals. On an empty grid, its C launcher only checks the arguments."""
        with torch.cuda.device(self._index):
            _bind_context(self._index)
            tensors = addresses_of(tensors)
            self._run(0, 0, tensors, numbers)
            self.start = _bare_launcher(self._compiled, self._constants)
            encoded = iter(self._encode_each([each for each in tensors if hasattr(each, "block_shape")]))
            flat = [part for each in tensors for part in (next(encoded) if hasattr(each, "block_shape") else [each])]
            self.start(0, 0, *flat, *numbers)


def _bare_launcher(compiled: Any, constants: object) -> Callable[..., None]:
    """Triton's layers of Python are run once, to hear what they would hand its C launcher."""
    run, heard = copy.copy(compiled.run), list[Any]()
    wraps_descriptors = inspect.isfunction(run.launch)
    launcher = inspect.getclosurevars(run.launch).nonlocals["launcher"] if wraps_descriptors else run.launch
    run.launch = lambda *arguments: heard.extend(arguments)
    run(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, constants)
    *fixed, last = heard[4:]
    if last is constants:
        return lambda programs, stream, *arguments: launcher(programs, 1, 1, stream, *fixed, *arguments, constants)
    return lambda programs, stream, *arguments: launcher(programs, 1, 1, stream, *fixed, (*arguments, constants))


def _bind_context(index: int) -> None:
    """A new thread has no CUDA context until it calls the runtime, and the driver needs one to encode a descriptor."""
    if not _thread.has_context:
        torch.cuda.set_device(index)
        _thread.has_context = True


def _has_hooks() -> bool:
    """Whether a profiler wants to hear of launches."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
