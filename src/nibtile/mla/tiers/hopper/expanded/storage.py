"""What the producer and the two consumers share."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.heuristics import EXPANDED_KEYS
from nibtile.mla.tiers.hopper.storage import COPIED, UNSWIZZLED, tiles
from nibtile.runtime.kernels.pipeline import mbarriers, new_pipeline

KEYS = gl.constexpr(EXPANDED_KEYS)  # in a tile
ROWS = gl.constexpr(64)  # of each consumer


class QueryStorage(NamedTuple):
    """The current job, and one consumer's queries."""

    nope: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    job: gl.shared_memory_descriptor
    pipeline: gl.tuple


class KvStorage(NamedTuple):
    nope: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    present: gl.shared_memory_descriptor  # a bit for each key
    v: gl.shared_memory_descriptor  # Triton's tuples keep the name `values` for themselves
    k_pipeline: gl.tuple
    v_pipeline: gl.tuple
    turns: gl.shared_memory_descriptor  # of each consumer at the tensor cores


class Job(NamedTuple):
    """With no `steps`, the CTA ends."""

    steps: gl.tensor
    batch: gl.tensor
    first_row: gl.tensor
    end_row: gl.tensor
    first_position: gl.tensor  # among the job's keys, the last that query 0 of the batch entry would see
    head: gl.tensor
    split: gl.tensor


@gluon.jit
def query_storage(CFG: gl.constexpr) -> gl.tuple:
    return QueryStorage(
        tiles(CFG.dtype, 1, ROWS, CFG.nope),
        tiles(CFG.dtype, 1, ROWS, CFG.rope),
        gl.allocate_shared_memory(gl.int32, [8], UNSWIZZLED),
        new_pipeline(1, COPIED, 1),
    )


@gluon.jit
def kv_storage(CFG: gl.constexpr) -> gl.tuple:
    return KvStorage(
        tiles(CFG.dtype, 2, KEYS, CFG.nope),
        tiles(CFG.dtype, 2, KEYS, CFG.rope),
        gl.allocate_shared_memory(gl.int32, [2, KEYS // 32], UNSWIZZLED),
        tiles(CFG.dtype, 2, KEYS, CFG.v),
        new_pipeline(2, 2, 2),
        new_pipeline(2, 1, 2),
        mbarriers(2, 1),
    )
