"""Operators on CPU tensors, whose launches are compiled for a GPU that is not there and then emulated."""

import contextlib
import functools
import struct

import torch

import nibtile
from nibtile.runtime.dry_run import instead_of_launching
from nibtile.runtime.kernels.launch import _all_arguments
from tests.support.emulator.machine import run_grid
from tests.support.emulator.parsing import parse

_parsed = functools.cache(parse)


def _passed(kinds, values):
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif kind != "constexpr":
            yield value


def _bits(value):
    if isinstance(value, float):
        return struct.unpack("I", struct.pack("f", value))[0]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def emulating(tier="ampere", backwards=False):
    """After `offline.pretend`. It gives the launches so far. CTAs may go `backwards`, from the last to the first."""
    launches = []

    def run(launch):
        launches.append(launch)
        kernel = launch.kernel.warmup(*launch.arguments, grid=launch.grid, sanitize_overflow=False, **launch.options)
        values = list(_passed(kernel.src.signature.values(), _all_arguments(launch)))
        storages = [each.untyped_storage() for each in values if isinstance(each, torch.Tensor)]
        memory = {(each.data_ptr(), each.nbytes()) for each in storages if each.nbytes()}
        sizes, arguments = (kernel.metadata.num_warps, kernel.metadata.shared), [*map(_bits, values), 0, 0]
        run_grid(_parsed(kernel.asm["ptx"]), launch.grid, *sizes, arguments, memory, backwards)

    with nibtile.use_tier(tier), torch.autograd.set_multithreading_enabled(False), instead_of_launching(run):
        yield launches
