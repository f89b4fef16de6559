"""Kernels run on torch's own OpenMP threads. A pool of their own would spin on the cores while torch's works."""

import ctypes
import os
from typing import NamedTuple

import torch

from nibtile.runtime.torch_internals import EXTENSION_PATH


class OpenMP(NamedTuple):
    """Addresses. LLVM's and Intel's runtimes have GNU's entry points too."""

    GOMP_parallel: int
    GOMP_barrier: int
    omp_get_thread_num: int
    omp_get_num_threads: int


_torch = ctypes.CDLL(EXTENSION_PATH)  # a look-up there also searches the libraries that it links to
_found = [ctypes.cast(getattr(_torch, name, 0), ctypes.c_void_p).value or 0 for name in OpenMP._fields]
OPENMP = OpenMP(*_found) if all(_found) else None
_is_stranded = False


def count() -> int:
    return 1 if _is_stranded else torch.get_num_threads()


def _strand() -> None:
    global _is_stranded
    _is_stranded = True


# A forked child would wait for ever on its parent's threads. GNU's runtime can end them first, and both processes then
# start new ones. Where it is too old for that, the child works alone. The other runtimes see to a fork themselves.
if OPENMP is not None and not hasattr(_torch, "__kmpc_fork_call"):
    if hasattr(_torch, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: _torch.omp_pause_resource_all(1))
    else:
        os.register_at_fork(after_in_child=_strand)
