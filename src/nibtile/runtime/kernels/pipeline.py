"""The pipeline of every warp-specialised kernel: a full and an empty mbarrier for each stage of some shared storage.

Producers and consumers both count from stage 0 and phase 0. The phase is the parity of the pass over the stages.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from nibtile.runtime.kernels.gluon import barrier, opaque_zero


class Pipeline(NamedTuple):
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def mbarriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(COUNT):
        mbarrier.init(made.index(each), count=ARRIVALS)
    return made


@gluon.jit
def new_pipeline(STAGES: gl.constexpr, COMMITS: gl.constexpr, RELEASES: gl.constexpr) -> gl.tuple:
    """So many arrivals make a stage full, and empty again. `mbarrier.expect`, before a TMA load, is one."""
    return Pipeline(mbarriers(STAGES, COMMITS), mbarriers(STAGES, RELEASES))


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def stage_of(buffer: gl.shared_memory_descriptor, count: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The stage of `buffer`, and the phase, after `count` advances."""
    STAGES: gl.constexpr = buffer.shape[0]
    count = count.to(gl.uint32)
    return opaque_zero() if STAGES == 1 else (count % STAGES).to(gl.int32), (count // STAGES).to(gl.int32) & 1


@gluon.jit
def producer_acquire(pipeline: gl.tuple, stage: gl.tensor, phase: gl.tensor) -> None:
    """The first pass finds every stage empty."""
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)


@gluon.jit
def producer_commit(pipeline: gl.tuple, stage: gl.tensor) -> None:
    """One arrival, for what the warpgroup has stored."""
    barrier()
    mbarrier.arrive(pipeline.full.index(stage))


@gluon.jit
def producer_commit_cp_async(pipeline: gl.tuple, stage: gl.tensor) -> None:
    """An arrival for each thread, once its copies have landed."""
    async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)


@gluon.jit
def consumer_wait(pipeline: gl.tuple, stage: gl.tensor, phase: gl.tensor, pred: gl.tensor = True) -> None:
    mbarrier.wait(pipeline.full.index(stage), phase, pred=pred)


@gluon.jit
def consumer_release(pipeline: gl.tuple, stage: gl.tensor, pred: gl.tensor = True, SYNC: gl.constexpr = True) -> None:
    """One arrival for the warpgroup. Leave out SYNC only where all its warps are known to have read the stage."""
    if SYNC:
        barrier()
    mbarrier.arrive(pipeline.empty.index(stage), pred=pred)
