"""Stream-K's fixup: the partial accumulators of the CTAs that share a tile are added up in a fixed order.

A CTA has `groups` of warps, each with an accumulator of `tile_floats`, which is a tuple of matrices. Every group has
two slots of workspace, each for its accumulator and then a flag of `runtime.kernels.semaphores`.
The CTA with a tile's last step is its *owner*. The others publish their accumulators in
their first slot and raise its flag, and the owner adds them to its own.

CUDA promises no order of CTAs, so a peer may not even start until the owner has ended. The owner therefore looks
at the flags only so many times. Then it leaves its accumulator in its second slot, and *hands over* to the first peer
that is missing, by swapping a mark with its number into that one's flag. A peer raises its flag by a swap too, so
exactly one of the two learns of the other. One that finds the mark goes on in the owner's place, and may hand over in
turn. Nobody waits without a bound, and whoever finishes adds the same sums in the same order.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.runtime.kernels.gluon import barrier, thread_numbers
from nibtile.runtime.kernels.semaphores import MARKS, lower_flags, poll_flags, raise_flag

_MOST_OWNERS = gl.constexpr(MARKS - 1)


class Fixup(NamedTuple):
    workspace: gl.tensor
    nonce: gl.tensor


@gluon.constexpr_function
def _slot_floats(tile_floats: int) -> int:
    return tile_floats + 32


def workspace_bytes(groups: int, tile_floats: int) -> int:
    return 2 * groups * _slot_floats(tile_floats) * 4


@gluon.jit
def _slot(workspace: gl.tensor, number: gl.tensor, GROUP: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """CTA p has the numbers 2p and 2p + 1."""
    floats = gl.multiple_of(workspace.to(gl.pointer_type(gl.float32)), 16)
    return floats + (number * CFG.groups + GROUP) * _slot_floats(CFG.tile_floats)


@gluon.jit
def _flag(slot: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    return (slot + CFG.tile_floats).to(gl.pointer_type(gl.int64))


@gluon.jit
def _addresses(acc: gl.tuple, slot: gl.tensor) -> gl.tuple:
    addresses: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        lines = gl.arange(0, acc[part].shape[0], gl.SliceLayout(1, acc[part].type.layout))[:, None]
        columns = gl.arange(0, acc[part].shape[1], gl.SliceLayout(0, acc[part].type.layout))[None, :]
        addresses += (slot + (lines * acc[part].shape[1] + columns),)
        slot += acc[part].numel
    return addresses


@gluon.jit
def _leave(acc: gl.tuple, slot: gl.tensor) -> None:
    addresses = _addresses(acc, slot)
    for part in gl.static_range(len(acc)):
        gl.store(addresses[part], acc[part])
    barrier()  # one thread releases what all wrote


@gluon.jit
def _load(like: gl.tuple, slot: gl.tensor, mask: "gl.tensor | None") -> gl.tuple:
    return [gl.load(each, mask, None if mask is None else 0.0, cache_modifier=".cg") for each in _addresses(like, slot)]


@gluon.jit
def _add(acc: gl.tuple, slot: gl.tensor, mask: "gl.tensor | None") -> gl.tuple:
    parts = _load(acc, slot, mask)
    added: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        added += (acc[part] + parts[part],)
    return added


@gluon.jit
def _hand_over(
    fixup: gl.tuple, first: gl.tensor, owner: gl.tensor, GROUP: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    """To the first peer from `first` on that has not published. Returns whether there was one."""
    cta, is_missing = first, gl.to_tensor(False)
    while (cta < owner) & ~is_missing:
        flag = _peer_flags(fixup, cta, GROUP, CFG)
        is_missing = gl.atomic_xchg(flag, fixup.nonce + 1 + owner, sem="acq_rel") != fixup.nonce
        cta += 1
    return is_missing


@gluon.jit
def _peer_flags(fixup: gl.tuple, ctas: gl.tensor, GROUP: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    return _flag(_slot(fixup.workspace, 2 * ctas, GROUP, CFG), CFG)


@gluon.jit
def _least(values: gl.tensor) -> gl.tensor:
    """Of one value a thread. A plain reduction takes a barrier more, and on Triton 3.9 makes the kernel spill."""
    WARPS: gl.constexpr = gl.num_warps()
    by_warp = gl.min(values.reshape([WARPS, 32]), 1)
    return gl.min(gl.convert_layout(by_warp, gl.BlockedLayout([WARPS], [32], [WARPS], [0])), 0)


@gluon.jit
def fixup_tile(
    acc: gl.tuple,
    fixup: gl.tuple,
    cta: gl.tensor,
    first: gl.tensor,
    owns: gl.tensor,
    GROUP: gl.constexpr,
    CFG: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """For one of the CTAs from `first` on that share a tile. They are no more than a group has threads.

    Returns whether it is the one to finish the tile, after the tile's sums if it is.
    """
    owner, finishes, leaves = cta, gl.to_tensor(True), gl.to_tensor(True)
    if owns:
        peers = first + thread_numbers()
        leaves = _least(poll_flags(_peer_flags(fixup, peers, GROUP, CFG), fixup.nonce, peers < owner, CFG.polls)) <= 0
    if leaves:
        slot = _slot(fixup.workspace, 2 * cta + owns.to(gl.int32), GROUP, CFG)
        _leave(acc, slot)
        if not owns:
            mark = raise_flag(_flag(slot, CFG), fixup.nonce) - (fixup.nonce + 1)
            finishes, owner = mark.to(gl.uint64) < _MOST_OWNERS, mark.to(gl.int32)
        if finishes:  # a peer starts at its own flag, by which it acquires what the others released
            finishes = ~_hand_over(fixup, gl.where(owns, first, cta), owner, GROUP, CFG)
        if finishes:
            acc = _load(acc, _slot(fixup.workspace, 2 * owner + 1, GROUP, CFG), None)
    if finishes:
        peers = owner - 1 - thread_numbers()  # in the poll's order, its addresses would be kept, and spill
        lower_flags(_peer_flags(fixup, peers, GROUP, CFG), peers >= first)
        EACH: gl.constexpr = CFG.tile_floats // (32 * gl.num_warps())
        AT_ONCE: gl.constexpr = 4 if EACH <= 8 else 2 if EACH == 16 else 1
        for peer in range(first, owner, AT_ONCE):
            for ahead in gl.static_range(AT_ONCE):
                slot = _slot(fixup.workspace, 2 * (peer + ahead), GROUP, CFG)
                acc = _add(acc, slot, peer + ahead < owner if ahead else None)
    return acc, finishes
