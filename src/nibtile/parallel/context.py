"""Context parallelism: the ranks hold different tokens of the same sequences. Each function takes one all-gather."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from nibtile import gdn, mla
from nibtile.parallel.collectives import check_mesh, gathered
from nibtile.runtime.autograd import without_backward
from nibtile.runtime.checks import FLOATS, check_count, check_tensor


def merge(out: Tensor, lse: Tensor, *, mesh: DeviceMesh) -> tuple[Tensor, Tensor]:
    """`mla.merge` of every rank's attention over the keys that it holds. All ranks get the same bits.

    Args:
        out: `[..., width]`, from `mla.attention` or `mla.prefill`, for the same queries on every rank.
        lse: float32 `[...]`.
    """
    check_mesh(mesh)
    check_tensor("lse", lse, None, (torch.float32,))
    check_tensor("out", out, (*lse.shape, "width"), FLOATS, lse.device)
    parts = gathered(torch.cat([lse.detach().flatten().view(out.dtype), out.detach().flatten()]), mesh)
    lses, outs = parts.split([parts.shape[1] - out.numel(), out.numel()], 1)
    lses = lses.flatten().view(torch.float32).view(mesh.size(), *lse.shape)
    merged = mla.merge(outs.view(mesh.size(), *out.shape), lses)
    whole_out, whole_lse = (without_backward("parallel.merge", each, out, lse) for each in merged)
    return whole_out, whole_lse


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    *,
    mesh: DeviceMesh,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gdn.chunk_gated_delta_rule` on sequences of which each rank, in order, holds a segment of any length.

    With a `g` of `[B, T, HV, K]` it is `gdn.chunk_kda`.

    A segment takes a state S to `S_zero + Phi S`, and its results are linear in S too. K more values, which are zero
    and whose state starts as the identity, give both in one call. The ranks then exchange these maps.

    `initial_state` and the final state are those of the whole sequences, and the same on every rank. `options` are the
    rule's, but for `cu_seqlens`. K + V is up to 1,024.
    """
    check_mesh(mesh)
    if options.get("cu_seqlens") is not None:
        raise NotImplementedError("cu_seqlens is not supported: give each rank whole packed sequences instead")
    check_tensor("k", k, ("B", "T", "H", "K"), FLOATS)
    check_tensor("v", v, (*k.shape[:2], "HV", "V"), FLOATS, k.device)
    v_first = options.pop("transpose_state_layout", False) or state_v_first
    (batch, _, heads, value_width), key_width = v.shape, k.shape[3]
    check_count("K + V", key_width + value_width, 1024)
    states = [v.new_zeros(batch, heads, key_width, value_width, dtype=torch.float32)]
    if initial_state is not None:
        check_tensor("initial_state", initial_state, (states[0].mT if v_first else states[0]).shape, FLOATS, v.device)
        states = [(initial_state.mT if v_first else initial_state).float()]

    identity = pad(torch.eye(key_width, device=v.device), (value_width, 0)).expand(batch, heads, -1, -1)
    rule: Any = gdn.chunk_kda if getattr(g, "ndim", 0) == 4 else gdn.chunk_gated_delta_rule
    outs, own_map = rule(
        q, k, pad(v, (0, key_width)), g, beta, initial_state=identity, output_final_state=True, **options
    )
    assert own_map is not None
    with torch.autocast(v.device.type, enabled=False):
        for each in gathered(own_map, mesh).unbind():
            states.append(each[..., :value_width] + each[..., value_width:] @ states[-1])
        # The first rank needs no map. Stacking makes its backward take part in their exchange all the same.
        start = torch.stack(states)[mesh.get_local_rank()].to(v.dtype)
        out = outs[..., :value_width] + torch.einsum("bthk,bhkv->bthv", outs[..., value_width:], start)
    final = (states[-1].mT if v_first else states[-1]).contiguous()
    return out.contiguous(), final if output_final_state else None


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mesh: DeviceMesh,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`gdn.causal_conv1d` on the segments of `gated_delta_rule`. The two states are the same on every rank."""
    check_mesh(mesh)
    check_tensor("x", x, ("B", "T", "D"), FLOATS)
    check_tensor("weight", weight, (x.shape[2], "W"), FLOATS, x.device)
    if initial_state is None:
        initial_state = x.new_zeros(x.shape[0], *weight.shape)
    check_tensor("initial_state", initial_state, (x.shape[0], x.shape[2], "L"), FLOATS, x.device)
    kept, channels = initial_state.shape[2], x.shape[2]

    # A segment may be shorter than the window, so one more channel says which of its last inputs exist.
    tail = pad(x[:, max(x.shape[1] - kept, 0) :].mT, (0, 0, 0, 1), value=1)
    tails = gathered(pad(tail, (kept - tail.shape[2], 0)), mesh).movedim(0, 2).flatten(2)
    inputs = torch.cat([pad(initial_state, (0, 0, 0, 1), value=1), tails], 2)

    def window_before(rank: int) -> Tensor:
        earlier = inputs[..., : (rank + 1) * kept]
        columns = earlier[:, channels:].argsort(dim=2, stable=True)[..., rank * kept :]
        return earlier[:, :channels].gather(2, columns.expand(-1, channels, -1))

    out, _ = gdn.causal_conv1d(
        x, weight, bias, activation=activation, initial_state=window_before(mesh.get_local_rank())
    )
    return out, window_before(mesh.size()).to(x.dtype) if output_final_state else None
