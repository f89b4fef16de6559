"""The two inverses of `gdn.kernels.inverse`, for one warpgroup and 64 rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from nibtile.gdn.hopper.tiles import CHUNK, as_left, publish
from nibtile.runtime.kernels.gluon import barrier

BLOCK = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHUNK.value, 16]))
ROWS = gl.constexpr(gl.SliceLayout(1, BLOCK.value))
COLUMNS = gl.constexpr(gl.SliceLayout(0, BLOCK.value))


@gluon.jit
def positions() -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """As in `gdn.kernels.inverse`."""
    columns = gl.arange(0, CHUNK, COLUMNS)[None, :]
    return gl.arange(0, CHUNK, ROWS)[:, None], columns & 6, columns & ~6


@gluon.jit
def _differing_bits(SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return (
        gl.arange(0, SIZE, gl.SliceLayout(1, LAYOUT))[:, None] ^ gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[None, :]
    )


@gluon.jit
def _at_distance(block: gl.tensor, LEVEL: gl.constexpr, DISTANCE: gl.constexpr) -> gl.tensor:
    """Zeros but where `(row ^ column) >> LEVEL` is DISTANCE, which is 0 or 1.

    The mask is a product of one between squares of 16 and one within them. Whole, it would fill 16 registers.
    """
    squares = block.reshape([4, 16, 4, 16])
    between = _differing_bits(4, gl.SliceLayout(1, gl.SliceLayout(3, squares.type.layout)))
    if LEVEL < 4:
        within = _differing_bits(16, gl.SliceLayout(0, gl.SliceLayout(2, squares.type.layout)))
        squares *= (within >> LEVEL == DISTANCE).to(block.dtype)[None, :, :][:, :, None, :]
        kept = between == 0
    else:
        kept = between >> (LEVEL - 4) == DISTANCE
    squares *= kept.to(block.dtype)[:, None, :][:, :, :, None]
    return gl.convert_layout(squares.reshape([CHUNK, CHUNK]), BLOCK, True)


@gluon.jit
def diagonal(block: gl.tensor) -> gl.tensor:
    return gl.sum(_at_distance(block, 0, 0), 1)


@gluon.jit
def product(left: "gl.tensor | gl.shared_memory_descriptor", right: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(left, right, gl.zeros([CHUNK, CHUNK], gl.float32, BLOCK), use_acc=False)


@gluon.jit
def invert_by_merges(
    negated: gl.tensor, negated_tile: gl.shared_memory_descriptor, inverse_tile: gl.shared_memory_descriptor
) -> gl.tensor:
    """From fp16 -A. The result is also in `inverse_tile`, ready for a product."""
    negated_tile.store(negated)
    inverse = _at_distance(gl.full([CHUNK, CHUNK], 1, gl.float16, BLOCK), 0, 0) + _at_distance(negated, 0, 1)
    for level in gl.static_range(1, 6):
        inverse_tile.store(inverse)
        publish()
        left = product(as_left(inverse, BLOCK), negated_tile).to(gl.float16)
        both = product(as_left(left, BLOCK), inverse_tile).to(gl.float16)
        inverse += _at_distance(both, level, 1)
        barrier()  # every warp has read the tile
    inverse_tile.store(inverse)
    publish()
    return inverse


@gluon.jit
def times_inverse(block: gl.tensor, lower: gl.tensor) -> gl.tensor:
    """`block @ (I + lower)^-1` by substitution, from the last column to the first."""
    rows, columns = gl.arange(0, CHUNK, ROWS)[:, None], gl.arange(0, CHUNK, COLUMNS)[None, :]
    for step in range(1, CHUNK):
        finished = gl.sum(gl.where(columns == CHUNK - step, block, 0.0), 1)
        factors = gl.sum(gl.where(rows == CHUNK - step, lower, 0.0), 0)
        block = gl.where(columns < CHUNK - step, block - finished[:, None] * factors[None, :], block)
    return block
