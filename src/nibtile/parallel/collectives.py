"""What passes between ranks, as changes of a DTensor's placement, so that autograd knows the way back."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}, but must be a DeviceMesh")
    if mesh.ndim != 1:
        raise ValueError(f'mesh has {mesh.ndim} axes, but must have one: choose it as in mesh["tp"]')


def check_divides(what: str, count: int, ranks: int, unit: str = "") -> None:
    """Every rank knows both numbers, so all raise, and before any collective."""
    if count % ranks:
        raise ValueError(f"{count} {what}{unit} cannot be split evenly among {ranks} ranks")


def placed(x: Tensor, mesh: DeviceMesh, given: Placement, wanted: Placement) -> DTensor:
    """A plain `x` is this rank's part under the placement `given`."""
    if not isinstance(x, DTensor):
        if x.device.type != mesh.device_type:  # DTensor would move it
            raise ValueError(f"a tensor is on {x.device}, but must be on the mesh's device type, {mesh.device_type}")
        x = DTensor.from_local(x, mesh, [given], run_check=False)
    return x if x.placements == (wanted,) else x.redistribute(placements=[wanted])


def shared(x: Tensor, mesh: DeviceMesh, given: Placement = Replicate()) -> Tensor:  # noqa: B008
    """All of x, for work that the ranks share out. Their gradients are added."""
    return placed(x, mesh, given, Replicate()).to_local(grad_placements=[Partial()])


def summed(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return placed(x, mesh, Partial(), Replicate()).to_local()


def gathered(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Every rank's x, on a new first axis."""
    return shared(x[None], mesh, Shard(0))
