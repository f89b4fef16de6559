"""Compiling kernels before they are needed."""

import contextlib
import importlib.util
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def warm_up() -> Iterator[None]:
    """Compile, on many threads, the kernels of the operators that this thread calls inside, backwards included.

    Meanwhile the torch tier gives their results, so any code can run here. On leaving, every kernel is compiled and
    loaded, and is in Triton's cache on disk for later processes. Without a GPU this does nothing.
    """
    if not torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        yield
        return
    from nibtile.runtime.kernels.compiling import compiling_together

    with torch.autograd.set_multithreading_enabled(False), compiling_together(with_results=True):
        yield
