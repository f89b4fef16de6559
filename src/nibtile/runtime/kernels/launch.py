"""The one place where kernels are launched."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.runtime import rehearsal
from nibtile.runtime.device import Gpu


def launch(kernel: Any, grid: tuple[int, ...], gpu: Gpu, *args: Any, **options: Any) -> None:
    """Launch on `gpu`'s current stream. The kernel takes `DEPENDENT` and opens with `await_inputs(DEPENDENT)`."""
    if 0 in grid:
        return
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its default will change
    options["DEPENDENT"] = gpu.has_dependent_launch
    if gpu.has_dependent_launch:
        options["launch_pdl"] = True
    if gpu.is_amd:
        options.pop("maxnreg", None)
    if (listener := rehearsal.state.listener) is not None:
        listener(rehearsal.Launch(kernel, grid, gpu.index, args, options))
    elif gpu.index < 0 or gpu.index == torch.cuda.current_device():
        kernel[grid](*args, **options)
    else:
        with torch.cuda.device(gpu.index):
            kernel[grid](*args, **options)


class Launcher:
    """Launches one compilation of a kernel on a one-axis grid, with dependent launch.

    Triton's own call works out anew which compilation the arguments need, and that takes longer than a decode kernel
    runs. Here only the first call does: the later ones must have the same types, and the same alignment wherever the
    kernel specialises on it. Its arguments are tensors, then numbers, then `constants`. `index` is the device's.
    """

    def __init__(self, kernel: Any, index: int, constants: object, **options: Any) -> None:
        self._kernel, self._index, self._constants = kernel, index, constants
        self._options = {"enable_fp_fusion": True, "launch_pdl": True, **options}
        self._compiled: Any = None

    def __call__(self, programs: int, tensors: tuple[Any, ...], numbers: tuple[float, ...]) -> None:
        if (listener := rehearsal.state.listener) is not None:
            arguments = *tensors, *numbers, self._constants
            listener(rehearsal.Launch(self._kernel, (programs,), self._index, arguments, self._options))
            return
        compiled, stream = self._compiled, self.stream()
        if stream is None:
            with torch.cuda.device(self._index):
                self._compiled = self._kernel[(programs,)](*tensors, *numbers, self._constants, **self._options)
            return
        # Given an address, Triton does not ask the driver about it.
        addresses = [each.data_ptr() if type(each) is torch.Tensor else each for each in tensors]
        where = programs, 1, 1, stream, compiled.function, compiled.packed_metadata
        compiled.run(*where, None, None, None, *addresses, *numbers, self._constants)

    def stream(self) -> int | None:
        """The device's current stream, or None if a launch must go through Triton's own call."""
        if self._compiled is None or self._index != torch._C._cuda_getDevice() or _has_hooks():
            return None
        return torch._C._cuda_getCurrentRawStream(self._index)

    @functools.cached_property
    def start(self) -> Callable[..., None]:
        """The quickest launch, `start(programs, stream, *arguments)`, for when `stream()` allows one.

        It takes addresses for tensors, and for descriptors what `encode` made of them. Triton's layers of Python are
        run once, to hear what they would hand its C launcher.
        """
        compiled, constants, heard = self._compiled, self._constants, list[Any]()
        run = copy.copy(compiled.run)
        wraps_descriptors = inspect.isfunction(run.launch)
        launcher = inspect.getclosurevars(run.launch).nonlocals["launcher"] if wraps_descriptors else run.launch
        run.launch = lambda *arguments: heard.extend(arguments)
        run(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, constants)
        *fixed, last = heard[4:]
        if last is constants:
            return lambda programs, stream, *arguments: launcher(programs, 1, 1, stream, *fixed, *arguments, constants)
        return lambda programs, stream, *arguments: launcher(programs, 1, 1, stream, *fixed, (*arguments, constants))

    def encode(self, descriptors: Sequence[Any]) -> list[object]:
        """TMA's form of all the kernel's descriptors. Triton would make it at each launch, in about 8 us each."""
        from triton.backends.nvidia.driver import make_tensordesc_arg as encoded

        unused = [None] * (encoded.__code__.co_argcount - 2)
        pairs = zip(descriptors, self._compiled.metadata.tensordesc_meta, strict=True)
        return [each for pair in pairs for each in encoded(*pair, *unused)]


def _has_hooks() -> bool:
    """Whether a profiler wants to hear of launches."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def token_strides(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The strides of `[batch, tokens, ...]`, with the tokens' as a compile-time constant.

    A tile's addresses then differ by immediates, which saves two registers and a multiplication a row. Where the
    batch axis lies inside the tokens', that stride follows the batch size, so it stays a run-time value.
    """
    batch, token, *others = tensor.stride()
    return batch, tl.constexpr(token) if token <= batch else token, *others


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    """Wait for the kernel before this one, and let the next one start up meanwhile.

    With dependent launch a kernel starts while its predecessor still runs, so it must touch no memory before this.
    docs/architecture.md lists the exceptions.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def begin_beside(DEPENDENT: tl.constexpr) -> None:
    """In place of `await_inputs`, for a kernel that learns by other means what the one before it has written.

    That one must open with `await_inputs`, so all earlier ones have ended. This one must close with `end_beside`.
    """
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def end_beside(DEPENDENT: tl.constexpr) -> None:
    """Later kernels wait only for this one, so its last program outlasts the kernel before."""
    if DEPENDENT and tl.program_id(0) == tl.num_programs(0) - 1:
        gdc_wait()
