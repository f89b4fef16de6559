"""Running the WY kernel and the scan at once, on different SMs.

The WY kernel's CTAs fill the GPU, and those on the first SMs leave at once. PDL puts the scan's
CTAs there. The others draw jobs from a counter, in the order in which the scan needs them, and the scan waits for
each chunk instead of for the whole kernel.

This cannot hang. The scan starts only when every CTA of the WY kernel has, those wait for nobody, and not all of
them may leave. Where kernels run one at a time, the scan just finds every chunk ready.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.tiers.hopper.tiles import BY_THREAD, CHUNK
from nibtile.runtime.kernels.gluon import load_acquiring, sm_id
from nibtile.runtime.kernels.semaphores import count_up, take_ticket

# Counters of the jobs drawn, of the CTAs that asked to leave, and of the heads that are ready in each chunk's slot.
_DRAWN, _LEAVING, _READY = gl.constexpr(0), gl.constexpr(32), gl.constexpr(64)


def new_counters(like: Tensor, slots: int) -> Tensor:
    return like.new_zeros(_READY.value + slots, dtype=torch.int32)


@gluon.jit
def draw(counters: gl.tensor) -> gl.tensor:
    return take_ticket(counters + _DRAWN)


@gluon.jit
def first_job(counters: gl.tensor, jobs: gl.tensor, scan_sms: gl.tensor, RESIDENT: gl.constexpr) -> gl.tensor:
    """At least `jobs`, if the CTA is to end at once."""
    job, stays = jobs, sm_id() >= scan_sms
    if not stays:
        stays = take_ticket(counters + _LEAVING) >= RESIDENT * scan_sms
    if stays:
        job = draw(counters)
    return job


@gluon.jit
def slot_in_turn(turn: gl.tensor, entries: gl.tensor, tokens: gl.tensor, abreast: gl.tensor) -> gl.tensor:
    """Batch entries go in groups of `abreast`, and all of a group's first chunks come before its second ones."""
    chunks = gl.cdiv(tokens, CHUNK)
    leader = turn // (abreast * chunks) * abreast
    within, members = turn - leader * chunks, gl.minimum(abreast, entries - leader)
    return (leader + within % members) * chunks + within // members


@gluon.jit
def announce(counters: gl.tensor, slot: gl.tensor, HEADS: gl.constexpr) -> None:
    count_up(counters + _READY + slot, HEADS)


@gluon.jit
def await_slots(counters: gl.tensor, first: gl.tensor, count: gl.tensor, HEADS: gl.constexpr) -> gl.tensor:
    """Waits for the `first` of `count` slots, and returns how many are ready in a row.

    A look queues behind the copies in flight, and one for each chunk would slow the scan by a third.
    """
    ahead, ready = gl.arange(0, 128, BY_THREAD), gl.to_tensor(0)
    while ready == 0:
        heads = load_acquiring(counters + _READY + first + gl.minimum(ahead, count - 1))
        ready = gl.min(gl.where(heads < HEADS, ahead, 128), 0)
    return ready
