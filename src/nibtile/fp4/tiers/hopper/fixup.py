"""Stream-K's fixup: the partial sums of the programs that share a tile are added up in a fixed order.

Every multiplier of every program has two slots of scratch, each its sums in register order and then one of
`runtime.kernels.flags`. The program with a tile's last step is its *owner*. The others publish their sums in their
first slot and raise its flag, and the owner adds them to its own.

CUDA promises no order of programs, so a sharer may not even start until the owner has ended. The owner therefore looks
at the flags only so many times. Then it leaves its sums in its second slot, and *hands over* to the first sharer that
is missing, by swapping a mark with its number into that one's flag. A sharer raises its flag by a swap too, so exactly
one of the two learns of the other. One that finds the mark goes on in the owner's place, and may hand over in turn.
Nobody waits without a bound, and whoever finishes adds the same sums in the same order.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.tiers.hopper.scheduler import part_start
from nibtile.runtime.kernels.flags import MARKS
from nibtile.runtime.kernels.gluon import barrier

_SLOT = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))
_MOST_OWNERS = gl.constexpr(MARKS - 1)
_BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# Gives how many looks were left when the flag was seen, and 0 if it never was.
_LOOK = gl.constexpr("""{
    .reg .pred stop; .reg .b32 left; .reg .b64 flag;
    mov.b32 left, $4;
    setp.eq.u32 stop, $3, 0;
    @stop bra DONE;
    AGAIN: .pragma "nounroll"; ld.acquire.gpu.global.b64 flag, [$1];
    setp.eq.b64 stop, flag, $2;
    @stop bra DONE;
    sub.s32 left, left, 1;
    setp.gt.s32 stop, left, 0;
    @stop bra AGAIN;
    DONE: mov.b32 $0, left;
}""")


class Fixup(NamedTuple):
    scratch: gl.tensor
    nonce: gl.tensor


@gluon.constexpr_function
def _slot_floats(width: int) -> int:
    return 64 * width + 32


def scratch_bytes(multipliers: int, width: int) -> int:
    return 2 * multipliers * _slot_floats(width) * 4


@gluon.jit
def in_register_order(sums: gl.tensor) -> gl.tensor:
    """wgmma's `[64, rows]` as `[rows / 8, 512]`, whose last axis is pair, lane, row, feature."""
    ROWS: gl.constexpr = sums.shape[1]
    sums = sums.reshape([4, 2, 8, ROWS // 8, 4, 2]).permute(3, 0, 2, 4, 5, 1).reshape([ROWS // 8, 512])
    return gl.convert_layout(sums, _SLOT, assert_trivial=True)


@gluon.jit
def _slot(scratch: gl.tensor, number: gl.tensor, GROUP: gl.constexpr, KIND: gl.constexpr) -> gl.tensor:
    """Program p has the numbers 2p and 2p + 1."""
    floats = gl.multiple_of(scratch.to(gl.pointer_type(gl.float32)), 16)
    return floats + (number * KIND.groups + GROUP) * _slot_floats(KIND.width)


@gluon.jit
def _flag(slot: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    return (slot + 64 * KIND.width).to(gl.pointer_type(gl.int64))


@gluon.jit
def _offsets(PART: gl.constexpr, KIND: gl.constexpr) -> gl.tensor:
    lines = part_start(KIND.parts, PART) // 8 + gl.arange(0, KIND.parts[PART] // 8, gl.SliceLayout(1, _SLOT))[:, None]
    return lines * 512 + gl.arange(0, 512, gl.SliceLayout(0, _SLOT))[None, :]


@gluon.jit
def _leave(sums: gl.tuple, slot: gl.tensor, KIND: gl.constexpr) -> None:
    for part in gl.static_range(len(sums)):
        gl.store(slot + _offsets(part, KIND), sums[part])
    barrier()  # one thread releases what all wrote


@gluon.jit
def _load(slot: gl.tensor, mask: "gl.tensor | None", KIND: gl.constexpr) -> gl.tuple:
    parts: gl.tuple = ()
    for part in gl.static_range(len(KIND.parts)):
        parts += (gl.load(slot + _offsets(part, KIND), mask, None if mask is None else 0.0, cache_modifier=".cg"),)
    return parts


@gluon.jit
def _add(sums: gl.tuple, slot: gl.tensor, mask: "gl.tensor | None", KIND: gl.constexpr) -> gl.tuple:
    parts = _load(slot, mask, KIND)
    added: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        added += (sums[part] + parts[part],)
    return added


@gluon.jit
def _hand_over(
    fixup: gl.tuple, first: gl.tensor, owner: gl.tensor, GROUP: gl.constexpr, KIND: gl.constexpr
) -> gl.tensor:
    """To the first sharer from `first` on that has not published. Returns whether there was one."""
    program, is_missing = first, gl.to_tensor(False)
    while (program < owner) & ~is_missing:
        flag = _flag(_slot(fixup.scratch, 2 * program, GROUP, KIND), KIND)
        is_missing = gl.atomic_xchg(flag, fixup.nonce + 1 + owner, sem="acq_rel") != fixup.nonce
        program += 1
    return is_missing


@gluon.jit
def _flags(
    fixup: gl.tuple, first: gl.tensor, owner: gl.tensor, GROUP: gl.constexpr, KIND: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """One for each thread, and whether it is a sharer's."""
    programs = first + gl.arange(0, 128, _BY_THREAD)
    return _flag(_slot(fixup.scratch, 2 * programs, GROUP, KIND), KIND), programs < owner


@gluon.jit
def _least(values: gl.tensor) -> gl.tensor:
    """Of one value a thread. A plain reduction takes a barrier more, and on Triton 3.9 makes the kernel spill."""
    return gl.min(gl.convert_layout(gl.min(values.reshape([4, 32]), 1), gl.BlockedLayout([4], [32], [4], [0])), 0)


@gluon.jit
def fix_up(
    sums: gl.tuple,
    fixup: gl.tuple,
    program: gl.tensor,
    first: gl.tensor,
    owns: gl.tensor,
    GROUP: gl.constexpr,
    KIND: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """For one of the at most 128 programs from `first` on that share a tile.

    Returns whether it is the one to finish the tile, after the tile's sums if it is.
    """
    owner, finishes, leaves = program, gl.to_tensor(True), gl.to_tensor(True)
    if owns:
        flags, awaited = _flags(fixup, first, owner, GROUP, KIND)
        operands = [flags, fixup.nonce, awaited.to(gl.int32), gl.to_tensor(KIND.looks)]
        left = gl.inline_asm_elementwise(_LOOK, "=r,l,l,r,r", operands, gl.int32, False, 1)
        leaves = _least(left) <= 0
    if leaves:
        slot = _slot(fixup.scratch, 2 * program + owns.to(gl.int32), GROUP, KIND)
        _leave(sums, slot, KIND)
        if not owns:
            mark = gl.atomic_xchg(_flag(slot, KIND), fixup.nonce, sem="release") - (fixup.nonce + 1)
            finishes, owner = mark.to(gl.uint64) < _MOST_OWNERS, mark.to(gl.int32)
        if finishes:  # a sharer starts at its own flag, by which it acquires what the others released
            finishes = ~_hand_over(fixup, gl.where(owns, first, program), owner, GROUP, KIND)
        if finishes:
            sums = _load(_slot(fixup.scratch, 2 * owner + 1, GROUP, KIND), None, KIND)
    if finishes:
        flags, awaited = _flags(fixup, first, owner, GROUP, KIND)
        gl.store(flags, 0, mask=awaited)
        AT_ONCE: gl.constexpr = 4 if KIND.width <= 16 else 2 if KIND.width == 32 else 1
        for sharer in range(first, owner, AT_ONCE):
            for ahead in gl.static_range(AT_ONCE):
                slot = _slot(fixup.scratch, 2 * (sharer + ahead), GROUP, KIND)
                sums = _add(sums, slot, sharer + ahead < owner if ahead else None, KIND)
    return sums, finishes
