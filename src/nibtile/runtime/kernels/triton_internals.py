"""Every name of Triton that is private, or that differs between releases, apart from Gluon's in `gluon.py`.

`tests/runtime/test_internals.py` says which one a release moved.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton

Autotuner = triton.runtime.Autotuner


def wrap_compilation(kernel: Any, wrapper: Callable[[Callable[[], Any], int], Any]) -> None:
    """From now on the kernel compiles by `wrapper(compile, device index)`."""

    def compile(key: str, signature: Any, index: int, *others: Any) -> Any:
        return wrapper(functools.partial(type(kernel)._do_compile, kernel, key, signature, index, *others), index)

    if "_do_compile" not in vars(kernel):
        kernel._do_compile = compile


def rewrite_ptx(change: Callable[[str], str]) -> dict[str, str]:
    """Returns the options with which a kernel's PTX goes through `change`. Others' kernels stay as they are.

    The option also keeps a kernel apart on disk from one that was compiled without. From 3.9 on, Triton has ptxas 13
    for Hopper, and nothing is changed.
    """
    if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9):
        return {}
    from triton.backends.nvidia.compiler import CUDABackend

    assemble = CUDABackend.make_cubin
    mark = f"{triton.knobs.nvidia.ptxas_options or ''} --verbose".strip()  # Triton passes -v anyway

    def make_cubin(backend: Any, ptx: str, metadata: Any, options: Any, *others: Any) -> bytes:
        return assemble(backend, change(ptx) if options.ptx_options == mark else ptx, metadata, options, *others)

    CUDABackend.make_cubin = make_cubin
    return {"ptx_options": mark}


def hash_library() -> None:
    """A part of every kernel's key on disk. Triton keeps the result, but two threads would each compute it."""
    triton.runtime.cache.triton_key()


def has_launch_hooks() -> bool:
    """Whether a profiler wants to hear of launches."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def is_interpreting() -> bool:
    return triton.knobs.runtime.interpret


def is_descriptor(value: object) -> bool:
    return hasattr(value, "block_shape")


def with_base(descriptor: Any, base: object) -> Any:
    """A copy, without the checks of a new one."""
    other = copy.copy(descriptor)
    other.base = base
    return other


def launch_in_clusters(compiled: Any, ctas: int) -> None:
    """From now on, as `num_ctas` would have it, but without spreading the kernel's tensors over the CTAs."""
    warps, _, shared = compiled.packed_metadata
    compiled.packed_metadata = warps, ctas, shared


class CLauncher(NamedTuple):
    """`function(*grid, stream, *fixed, *arguments)` launches. With `takes_tuple`, the arguments come as one."""

    function: Callable[..., None]
    fixed: tuple[Any, ...]
    takes_tuple: bool
    descriptor_formats: Sequence[Any]  # for `encode`


def c_launcher(compiled: Any) -> CLauncher | None:
    """For NVIDIA. Triton's layers of Python are run once, to hear what they hand on. None if they allocate."""
    run, heard, probe = copy.copy(compiled.run), list[Any](), object()
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return None
    wraps_descriptors = inspect.isfunction(run.launch)
    function = inspect.getclosurevars(run.launch).nonlocals["launcher"] if wraps_descriptors else run.launch
    run.launch = lambda *arguments: heard.extend(arguments)
    run(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, probe)
    *fixed, last = heard[4:]
    return CLauncher(function, tuple(fixed), last is not probe, compiled.metadata.tensordesc_meta or ())


def encode(descriptor: Any, format: Any, address: int) -> list[Any]:
    """The C launcher's arguments for a TMA descriptor. This takes about 8 us."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)
    return make_tensordesc_arg(with_base(descriptor, SimpleNamespace(data_ptr=lambda: address)), format, *unused)
