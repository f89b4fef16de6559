"""Launching a kernel through Triton's own call, and what PDL asks of it."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.runtime import dry_run
from nibtile.runtime.device import Gpu
from nibtile.runtime.kernels.compiling import compiling_aside


def launch(kernel: Any, grid: tuple[int, ...], gpu: Gpu, *args: Any, **options: Any) -> None:
    """Launch on `gpu`'s current stream. The kernel takes `PDL` and opens with `pdl_wait(PDL)`."""
    if 0 in grid:
        return
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its default will change
    options["PDL"] = gpu.has_pdl
    if gpu.has_pdl:
        options["launch_pdl"] = True
    if gpu.is_amd:
        options.pop("maxnreg", None)
    if (listener := dry_run.state.listener) is not None:
        listener(dry_run.Launch(kernel, grid, gpu.index, args, options))
    elif gpu.index < 0:
        kernel[grid](*args, **options)
    elif gpu.index == torch.cuda.current_device():
        through_triton(kernel, grid, args, options)
    else:
        with torch.cuda.device(gpu.index):
            through_triton(kernel, grid, args, options)


def through_triton(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Launch on the current device, and return the compiled kernel.

    Triton asks the driver about each tensor, and refuses one that has no memory yet. Under `cudaMallocAsync`, none has
    that is made during a graph's capture. So a capture gives it addresses, which it takes as they are.
    """
    if not torch._C._cuda_isCurrentStreamCapturing():
        return compiling_aside(kernel).run(*args, grid=grid, warmup=False, **options)
    compiled = compiling_aside(kernel).run(*args, grid=grid, warmup=True, **options)
    named = [options.get(each.name, each.default) for each in kernel.params[len(args) :]]
    compiled[(*grid, 1, 1)[:3]](*addresses_of((*args, *named)))
    return compiled


def addresses_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(addresses_of, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def token_strides(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The strides of `[batch, tokens, ...]`, with the tokens' as a compile-time constant.

    A tile's addresses then differ by immediates, which saves two registers and a multiplication a row. Where the
    batch axis lies inside the tokens', that stride follows the batch size, so it stays a run-time value.
    """
    batch, token, *others = tensor.stride()
    return batch, tl.constexpr(token) if token <= batch else token, *others


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the kernel before this one, and let the next one start up meanwhile.

    With PDL a kernel starts while its predecessor still runs, so it must touch no memory before this.
    docs/architecture.md lists the exceptions.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """In place of `pdl_wait`, for a kernel that learns by other means what the one before it has written.

    That one must open with `pdl_wait`, so all earlier ones have ended. This one must close with `pdl_wait_at_exit`.
    """
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait_at_exit(PDL: tl.constexpr) -> None:
    """Later kernels wait only for this one, so its last program outlasts the kernel before."""
    if PDL and tl.program_id(0) == tl.num_programs(0) - 1:
        gdc_wait()
