"""For tests that every rank of a torchrun runs. All ranks draw the same random numbers."""

import contextlib
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

RANK, RANKS, FOLDER = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(os.environ["RANKS_FOLDER"])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    if torch.cuda.device_count() < RANKS:  # NCCL lets ranks share a GPU only if it takes them for separate hosts
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", timeout=timedelta(minutes=3))
MESH = init_device_mesh(DEVICE, (RANKS,))
several_ranks = pytest.mark.skipif(RANKS == 1, reason="needs several ranks")


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def added(tensor):
    dist.all_reduce(tensor := tensor.clone(memory_format=torch.contiguous_format))
    return tensor


@contextlib.contextmanager
def traffic():
    """Lists each collective, with the bytes that this rank puts in."""
    calls = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if "c10d" in op.namespace and op.__name__.startswith(("all", "reduce")):
                calls.append((op.__name__.partition(".")[0], args[0].nbytes))
            return op(*args, **kwargs or {})

    with Listener():
        yield calls
