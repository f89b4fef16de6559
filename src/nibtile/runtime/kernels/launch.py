"""Launching a kernel: through Triton's own call, and in a plan through its C launcher alone."""

import functools
import threading
import warnings
import weakref
from typing import Any

import torch

from nibtile.runtime import dry_run, recording
from nibtile.runtime.building import BuildError, build
from nibtile.runtime.device import gpu_of
from nibtile.runtime.dispatch import flattened
from nibtile.runtime.dry_run import Launch
from nibtile.runtime.kernels import triton_internals
from nibtile.runtime.kernels.compiling import compiling_aside
from nibtile.runtime.kernels.ptxas import wgmma_options
from nibtile.runtime.kernels.triton_internals import CLauncher, is_descriptor, with_base

_MAX_ENCODED = 1024  # descriptors of one argument of one plan: one for each layer of a model
_c_launchers = weakref.WeakKeyDictionary[Any, CLauncher | None]()


class _ThreadState(threading.local):
    has_context: bool = False


_thread = _ThreadState()


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch on the current stream of the first argument's GPU, which also sets any `PDL` and `CAPABILITY`.

    With the option `CLUSTER`, so many CTAs make a cluster, and the grid counts clusters along x.
    """
    if 0 in grid:
        return
    gpu = gpu_of(flattened(args[:1])[0].device)
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its default will change
    facts = {"PDL": gpu.has_pdl, "CAPABILITY": gpu.capability}
    options |= {name: value for name, value in facts.items() if name in kernel.arg_names}
    if gpu.has_pdl:
        options["launch_pdl"] = True
    if gpu.capability == 90:
        options |= wgmma_options()
    if gpu.is_amd:
        options.pop("maxnreg", None)
    elif gpu.has_only_mma_sync and options.get("maxnreg") is None:  # or ptxas may spill to fit one more CTA
        options["maxnreg"] = min(255, 2048 // options.get("num_warps", 4))
    call = Launch(kernel, grid, gpu.index, args, options)

    if (listener := dry_run.state.listener) is not None:
        listener(call)
    elif (recorder := recording.current()) is None:
        _through_triton(call)
    else:
        compiled = recorder.unseen(lambda: _through_triton(call))
        _record(recorder, call, _c_launcher(compiled, call) if gpu.capability else None)


def _through_triton(call: Launch) -> Any:
    """Returns the compiled kernel.

    Triton asks the driver about each tensor, and refuses one that has no memory yet. Under `cudaMallocAsync`, none has
    that is made during a graph's capture. So a capture gives it addresses, which it takes as they are.
    """
    kernel, grid, index, args, options = call
    if index < 0:
        return kernel[grid](*args, **options)
    with torch.cuda.device(index):
        _bind_context()
        by_hand = "CLUSTER" in options or torch.cuda.is_current_stream_capturing()
        compiled = compiling_aside(kernel).run(*args, grid=grid, warmup=by_hand, **options)
        if "CLUSTER" in options:
            triton_internals.launch_in_clusters(compiled, options["CLUSTER"])
        if by_hand:
            compiled[(*grid, 1, 1)[:3]](*_addresses_of(_all_arguments(call)))
    return compiled


def _all_arguments(call: Launch) -> tuple[Any, ...]:
    named = call.kernel.params[len(call.arguments) :]
    return *call.arguments, *[call.options.get(each.name, each.default) for each in named]


def _addresses_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_addresses_of, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def _bind_context() -> None:
    """A new thread has no CUDA context until it calls the runtime, and the driver needs one to encode a descriptor."""
    if not _thread.has_context:
        torch.cuda.set_device(torch.cuda.current_device())
        _thread.has_context = True


class _Encoded(dict[int, list[Any]]):
    """One descriptor's arguments, by its tensor's address."""

    def __init__(self, descriptor: Any, format: Any) -> None:
        self._descriptor, self._format = with_base(descriptor, None), format

    def __missing__(self, address: int) -> list[Any]:
        if len(self) >= _MAX_ENCODED:
            self.clear()
        _bind_context()
        self[address] = encoded = triton_internals.encode(self._descriptor, self._format, address)
        return encoded


def _c_launcher(compiled: Any, call: Launch) -> CLauncher | None:
    """It leans on Triton's internals, so it is tried first. On an empty grid it only checks its arguments."""

    def tried() -> CLauncher | None:
        if (launcher := triton_internals.c_launcher(compiled)) is not None:
            with torch.cuda.device(call.device):
                formats, flat = iter(launcher.descriptor_formats), list[Any]()
                for each in _addresses_of(_all_arguments(call)):
                    flat += _Encoded(each, next(formats))[each.base.data_ptr()] if is_descriptor(each) else [each]
                launcher.function(0, 1, 1, 0, *launcher.fixed, *([tuple(flat)] if launcher.takes_tuple else flat))
        return launcher

    if compiled not in _c_launchers:
        try:
            _c_launchers[compiled] = build(tried)
        except BuildError as error:
            _c_launchers[compiled] = None
            _warn_once(f"nibtile.runtime cannot launch directly, so eager calls cost the host more: {error}")
    return _c_launchers[compiled]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _record(recorder: recording.Recorder, call: Launch, launcher: CLauncher | None) -> None:
    script, constant = recorder.script, recorder.script.constant
    if launcher is None:
        listed = [
            f"{constant(with_base)}({constant(with_base(each, None))}, {recorder.tensors_in(each.base)})"
            if is_descriptor(each)
            else recorder.tensors_in(each)
            for each in call.arguments
        ]
        named = ", ".join(f"{name}={recorder.tensors_in(each)}" for name, each in call.options.items())
        filled = f"_replace(arguments=({', '.join(listed)},), options={constant(dict)}({named}))"
        return script.add(f"{constant(_through_triton)}({constant(call._replace(arguments=(), options={}))}.{filled})")

    formats = iter(launcher.descriptor_formats)
    arguments = ", ".join(
        f"*{constant(_Encoded(each, next(formats)))}[{recorder.addresses_in(each.base)}]"
        if is_descriptor(each)
        else recorder.addresses_in(each)
        for each in _all_arguments(call)
    )
    arguments = f"({arguments},)" if launcher.takes_tuple else arguments
    grid, fixed = (", ".join(map(constant, values)) for values in ((*call.grid, 1, 1)[:3], launcher.fixed))
    script.add(f"{constant(launcher.function)}({grid}, stream, {fixed}, {arguments})")
    recorder.unplanned_if(triton_internals.has_launch_hooks)
