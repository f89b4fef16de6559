"""The ranks that load a model together."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from nibtile.parallel.collectives import check_mesh

_T = TypeVar("_T")


def mesh_for(tp_plan: object, mesh: Any, options: dict[str, Any]) -> DeviceMesh:
    """Also sets the `device_map` among transformers' `options`."""
    if tp_plan not in (None, "auto"):
        raise ValueError(f'tp_plan is {tp_plan!r}, but must be "auto"')
    if options.get("device_map") is not None:
        raise ValueError("device_map is given, but a model that is split goes to its mesh's devices")
    if mesh is None:
        if not dist.is_initialized() and "WORLD_SIZE" not in os.environ:
            raise ValueError("tp_plan is given, but there are no ranks: start the program with torchrun")
        ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
        mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (ranks,))
    elif isinstance(mesh, DeviceMesh) and mesh.ndim > 1 and "tp" in (mesh.mesh_dim_names or ()):
        mesh = mesh["tp"]
    check_mesh(mesh)
    options["device_map"] = {"": torch.empty(0, device=mesh.device_type).device}
    return mesh


def together(mesh: DeviceMesh, step: Callable[[], _T]) -> _T:
    """If the step fails on one rank, it raises on all, so that none waits for another."""
    try:
        result = step()
    except Exception as error:
        from_all(mesh, f"{type(error).__name__}: {error}")
        raise
    for rank, failure in enumerate(from_all(mesh, None)):
        if failure is not None:
            raise RuntimeError(f"rank {rank} could not load its share: {failure}")
    return result


def from_all(mesh: DeviceMesh, own: Any) -> list[Any]:
    found = [None] * mesh.size()
    dist.all_gather_object(found, own, mesh.get_group())
    return found
