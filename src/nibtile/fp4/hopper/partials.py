"""Passing partial sums from the programs that share a tile to the one that owns it, in a fixed order.

Every multiplier of every program has a slot of scratch: its sums in register order, then a flag. Scratch is never
cleared. A flag counts as raised when it equals a random 63-bit token, and the owner lowers it again, so no memory holds
the token between kernels. Nothing persists from call to call, and streams and graphs need no care.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.hopper.schedule import part_start
from nibtile.runtime.kernels.gluon import barrier

_SLOT = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))
_AWAIT_FLAG = gl.constexpr("""{
    .reg .pred waiting; .reg .b64 flag;
    setp.ne.u32 waiting, $3, 0;
    @!waiting bra DONE;
    AGAIN: ld.acquire.gpu.global.b64 flag, [$1];
    setp.ne.b64 waiting, flag, $2;
    @waiting bra AGAIN;
    DONE:
}""")


@gluon.constexpr_function
def slot_floats(width: int) -> int:
    return 64 * width + 32


@gluon.jit
def in_register_order(sums: gl.tensor) -> gl.tensor:
    """wgmma's `[64, rows]` as `[rows / 8, 512]`, whose last axis is pair, lane, row, feature."""
    ROWS: gl.constexpr = sums.shape[1]
    sums = sums.reshape([4, 2, 8, ROWS // 8, 4, 2]).permute(3, 0, 2, 4, 5, 1).reshape([ROWS // 8, 512])
    return gl.convert_layout(sums, _SLOT, assert_trivial=True)


@gluon.jit
def _slot(scratch: gl.tensor, program: gl.tensor, GROUP: gl.constexpr, KIND: gl.constexpr) -> gl.tensor:
    floats = gl.multiple_of(scratch.to(gl.pointer_type(gl.float32)), 16)
    return floats + (program * KIND.groups + GROUP) * slot_floats(KIND.width)


@gluon.jit
def _flag(slot: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    return (slot + 64 * KIND.width).to(gl.pointer_type(gl.int64))


@gluon.jit
def _offsets(PART: gl.constexpr, KIND: gl.constexpr) -> gl.tensor:
    lines = part_start(KIND.parts, PART) // 8 + gl.arange(0, KIND.parts[PART] // 8, gl.SliceLayout(1, _SLOT))[:, None]
    return lines * 512 + gl.arange(0, 512, gl.SliceLayout(0, _SLOT))[None, :]


@gluon.jit
def publish(sums: gl.tuple, scratch: gl.tensor, token: gl.tensor, GROUP: gl.constexpr, KIND: gl.constexpr) -> None:
    slot = _slot(scratch, gl.program_id(0), GROUP, KIND)
    for part in gl.static_range(len(sums)):
        gl.store(slot + _offsets(part, KIND), sums[part])
    barrier()
    gl.atomic_xchg(_flag(slot, KIND), token, sem="release")


@gluon.jit
def _add(sums: gl.tuple, slot: gl.tensor, mask: "gl.tensor | None", KIND: gl.constexpr) -> gl.tuple:
    added: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        partial = gl.load(slot + _offsets(part, KIND), mask, None if mask is None else 0.0, cache_modifier=".cg")
        added += (sums[part] + partial,)
    return added


@gluon.jit
def collect(
    sums: gl.tuple,
    scratch: gl.tensor,
    token: gl.tensor,
    first_program: gl.tensor,
    GROUP: gl.constexpr,
    KIND: gl.constexpr,
) -> gl.tuple:
    """Add what the programs from `first_program` up to this one have published. There are at most 128."""
    programs = first_program + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    flags, awaited = _flag(_slot(scratch, programs, GROUP, KIND), KIND), programs < gl.program_id(0)
    gl.inline_asm_elementwise(_AWAIT_FLAG, "=r,l,l,r", [flags, token, awaited.to(gl.int32)], gl.int32, False, 1)
    barrier()
    gl.store(flags, 0, mask=awaited)

    AT_ONCE: gl.constexpr = 4 if KIND.width <= 16 else 2 if KIND.width == 32 else 1
    for program in range(first_program, gl.program_id(0), AT_ONCE):
        for ahead in gl.static_range(AT_ONCE):
            slot = _slot(scratch, program + ahead, GROUP, KIND)
            sums = _add(sums, slot, program + ahead < gl.program_id(0) if ahead else None, KIND)
    return sums
