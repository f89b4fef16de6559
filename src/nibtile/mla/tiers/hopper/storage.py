"""What a CTA's warpgroups share, and how they pass it on."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.params import SCALE_GROUP
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.runtime.kernels.gluon import opaque_zero, tile_layout
from nibtile.runtime.kernels.pipeline import consumer_wait, new_pipeline, stage_of

ABSENT = gl.constexpr(2**31 - 1)  # the position of a key that no row sees
GROUP = gl.constexpr(SCALE_GROUP)
COPIED = gl.constexpr(128 + 1)  # arrivals: each thread's copies, and then what the producer stored or TMA will bring
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# `[64, 4]`, as wgmma's accumulator has its rows and their lanes.
ROW_LANES = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)
_IN_ROWS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class QueryStorage(NamedTuple):
    """The current job, and its queries."""

    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    job: gl.shared_memory_descriptor
    pipeline: gl.tuple


class KvStorage(NamedTuple):
    """A stage holds 64 keys in two pieces, each with its own pipeline.

    The *back* is the right half of the latent features, and the *front* is all else. Between a dequantiser and the
    consumers, both halves share one ring, and the rope features and positions come *beside* them from the producer.
    The dequantiser ends at a front whose `has_tile` is 0.
    """

    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    positions: gl.shared_memory_descriptor
    has_tile: gl.shared_memory_descriptor
    front: gl.tuple
    back: gl.tuple
    beside: gl.tuple


class Job(NamedTuple):
    """A tile of rows and a run of keys. With no `steps`, the CTA ends."""

    steps: gl.tensor
    batch: gl.tensor
    first_row: gl.tensor
    end_row: gl.tensor
    first_position: gl.tensor  # the last key that query 0 of the batch entry would see
    slot: gl.tensor  # of the workspace, or -1 if the run is all of the rows' keys


@gluon.jit
def tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A width of 0 gives a small buffer that goes unused."""
    COLUMNS: gl.constexpr = WIDTH if WIDTH else 16
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], tile_layout(COLUMNS, DTYPE.primitive_bitwidth))


@gluon.jit
def query_storage(READERS: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    return QueryStorage(
        tiles(CFG.dtype, 1, CFG.rows, CFG.half),
        tiles(CFG.dtype, 1, CFG.rows, CFG.half),
        tiles(CFG.dtype, 1, CFG.rows, CFG.rope),
        gl.allocate_shared_memory(gl.int32, [8], UNSWIZZLED),
        new_pipeline(1, COPIED, READERS),
    )


@gluon.jit
def kv_storage(STAGES: gl.constexpr, LATENT: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """What the producer fills. `LATENT` is the type of the latent features, and STAGES counts their stages."""
    front, positions = new_pipeline(STAGES, COPIED, 1), gl.allocate_shared_memory(gl.int32, [2, KEYS], UNSWIZZLED)
    return KvStorage(
        tiles(LATENT, STAGES, KEYS, CFG.half),
        tiles(LATENT, STAGES, KEYS, CFG.half),
        tiles(CFG.dtype, 2, KEYS, CFG.rope),
        gl.allocate_shared_memory(
            gl.float32, [STAGES, KEYS, 2 * CFG.half // GROUP if gl.uint8 == LATENT else 1], _IN_ROWS
        ),
        positions,
        gl.allocate_shared_memory(gl.int32, [1], UNSWIZZLED, as_scalar(1)) if CFG.converts else positions,
        front,
        new_pipeline(STAGES, COPIED, 1),
        new_pipeline(2, COPIED, 1) if CFG.converts else front,
    )


@gluon.jit
def dequantized_storage(fp8_smem: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    ring, pipeline = tiles(CFG.dtype, 3, KEYS, CFG.half), new_pipeline(3, 1, 1)
    rope, scales, positions, has_tile = fp8_smem.rope, fp8_smem.scales, fp8_smem.positions, fp8_smem.has_tile
    return KvStorage(ring, ring, rope, scales, positions, has_tile, pipeline, pipeline, fp8_smem.beside)


@gluon.jit
def half_stage(kv_smem: gl.tuple, count: gl.tensor, HALF: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """`stage_of` for a half of the wide consumers' tile number `count`."""
    return stage_of(kv_smem.left, 2 * count + HALF if CFG.converts else count)


@gluon.jit
def only_tile(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Given a plain 0, the compiler would keep each of its wgmma descriptors in registers."""
    return buffer.index(opaque_zero())


@gluon.jit
def as_scalar(NUMBER: gl.constexpr) -> gl.tensor:
    return gl.full([1], NUMBER, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def as_vector(numbers: gl.tuple) -> gl.tensor:
    WHOLE: gl.constexpr = gl.BlockedLayout([8], [32], [gl.num_warps()], [0])  # each thread holds all 8
    index, vector = gl.arange(0, 8, WHOLE), gl.zeros([8], gl.int32, WHOLE)
    for each in gl.static_range(len(numbers)):
        vector = gl.where(index == each, numbers[each], vector)
    return vector


@gluon.jit
def read_job(q_smem: gl.tuple, count: gl.tensor, FIELDS: gl.constexpr) -> gl.tuple:
    """Wait for the CTA's job number `count`, and its queries."""
    consumer_wait(q_smem.pipeline, 0, count & 1)
    WHOLE: gl.constexpr = gl.BlockedLayout([8], [32], [gl.num_warps()], [0])  # each thread holds all 8
    index, vector = gl.arange(0, 8, WHOLE), q_smem.job.load(WHOLE)
    numbers: gl.tuple = ()
    for each in gl.static_range(FIELDS):
        numbers += (gl.sum(gl.where(index == each, vector, 0), 0),)
    return numbers


@gluon.jit
def take_job(q_smem: gl.tuple, count: gl.tensor) -> gl.tuple:
    return Job(*read_job(q_smem, count, 6))
