"""What the loader and the two multipliers share."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.heuristics import EXPANDED_KEYS
from nibtile.mla.tiers.hopper.storage import COPIED, IN_ORDER, barriers, tiles

KEYS = gl.constexpr(EXPANDED_KEYS)  # in a tile
ROWS = gl.constexpr(64)  # of each multiplier


class Desk(NamedTuple):
    """The current job, and one multiplier's queries."""

    nope: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    job: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Ring(NamedTuple):
    nope: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    present: gl.shared_memory_descriptor  # a bit for each key
    v: gl.shared_memory_descriptor  # Triton's tuples keep the name `values` for themselves
    keys_filled: gl.shared_memory_descriptor
    keys_emptied: gl.shared_memory_descriptor
    values_filled: gl.shared_memory_descriptor
    values_emptied: gl.shared_memory_descriptor
    turns: gl.shared_memory_descriptor  # of each multiplier at the tensor cores


class Job(NamedTuple):
    """With no `steps`, the program ends."""

    steps: gl.tensor
    batch: gl.tensor
    first_row: gl.tensor
    end_row: gl.tensor
    first_position: gl.tensor  # among the job's keys, the last that query 0 of the batch entry would see
    head: gl.tensor
    split: gl.tensor


@gluon.jit
def make_desk(KIND: gl.constexpr) -> gl.tuple:
    return Desk(
        tiles(KIND.dtype, 1, ROWS, KIND.nope),
        tiles(KIND.dtype, 1, ROWS, KIND.rope),
        gl.allocate_shared_memory(gl.int32, [8], IN_ORDER),
        barriers(1, COPIED).index(0),
        barriers(1, 1).index(0),
    )


@gluon.jit
def make_ring(KIND: gl.constexpr) -> gl.tuple:
    return Ring(
        tiles(KIND.dtype, 2, KEYS, KIND.nope),
        tiles(KIND.dtype, 2, KEYS, KIND.rope),
        gl.allocate_shared_memory(gl.int32, [2, KEYS // 32], IN_ORDER),
        tiles(KIND.dtype, 2, KEYS, KIND.v),
        barriers(2, 2),
        barriers(2, 2),
        barriers(2, 1),
        barriers(2, 2),
        barriers(2, 1),
    )
