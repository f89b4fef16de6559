"""How one CTA tells another, through global memory, that it has written something.

A flag is 64 bits in a workspace that is never cleared. It is raised when it equals the call's nonce, and every call
takes a new one, so whatever an earlier or an interrupted call left means nothing. The reader lowers the flag, so that a
graph's next replay, which has the same nonce, finds it down. No kernel may use `discard.L2`, which could bring a
lowered flag's old value back from memory.

Where several CTAs write or read, a counter that the host has zeroed takes the flag's place.
"""

import itertools
import secrets

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.runtime import recording
from nibtile.runtime.kernels.gluon import barrier, thread_numbers

MARKS = 2**16  # A nonce and the numbers after it that are free for a protocol's other states.
_next_nonce = itertools.count(1 << 62 | secrets.randbits(45) * MARKS, MARKS).__next__  # where other data is unlikely

# Gives how many polls were left when the flag was seen, and 0 if it never was.
_POLL = gl.constexpr("""{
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
# It sleeps between polls and acquires only once: each acquiring load would empty the L1 that the producer is using.
_TAKE_FLAG = gl.constexpr("""{
    .reg .pred stop; .reg .b64 flag;
    setp.eq.u32 stop, $3, 0;
    @stop bra DONE;
    LOOK: ld.relaxed.gpu.global.b64 flag, [$1];
    setp.eq.b64 stop, flag, $2;
    @stop bra TAKE;
    nanosleep.u32 400;
    bra LOOK;
    TAKE: atom.acquire.gpu.global.exch.b64 flag, [$1], 0;
    DONE:
}""")


def new_nonce() -> int:
    recorder = recording.current()
    return _next_nonce() if recorder is None else recorder.draw(_next_nonce)


@gluon.jit
def raise_flag(flag: gl.tensor, nonce: gl.tensor) -> gl.tensor:
    """After a barrier, it releases what all threads wrote. Returns what the flag held."""
    return gl.atomic_xchg(flag, nonce, sem="release")


@gluon.jit
def poll_flags(flags: gl.tensor, nonce: gl.tensor, wanted: gl.tensor, POLLS: gl.constexpr) -> gl.tensor:
    """For a writer that may not have started. Above 0 where a flag was acquired, or is not wanted."""
    operands = [flags, nonce, wanted.to(gl.int32), gl.to_tensor(POLLS)]
    return gl.inline_asm_elementwise(_POLL, "=r,l,l,r,r", operands, gl.int32, False, 1)


@gluon.jit
def lower_flags(flags: gl.tensor, wanted: gl.tensor) -> None:
    gl.store(flags, 0, mask=wanted)


@gluon.jit
def take_flag(flag: gl.tensor, nonce: gl.tensor) -> None:
    """For a writer that has started and waits for nobody: wait without a bound, and lower the flag."""
    first = thread_numbers() == 0
    gl.inline_asm_elementwise(_TAKE_FLAG, "=r,l,l,r", [flag, nonce, first.to(gl.int32)], gl.int32, False, 1)
    barrier()


@gluon.jit
def count_up(counter: gl.tensor, amount: gl.tensor) -> None:
    """Release what all threads wrote, to those that read the counter with `load_acquiring`."""
    barrier()
    gl.atomic_add(counter, amount, sem="release")


@gluon.jit
def take_ticket(counter: gl.tensor) -> gl.tensor:
    """The next job's number. It orders no memory."""
    return gl.atomic_add(counter, 1, sem="relaxed")
