"""The two inverses of `gdn.common.inverse`, for one warpgroup and 64 rows.

The fast one inverts I + diag(pulls) C, where C holds the keys' cosines below the diagonal. It is given -C on both sides
of the diagonal, which all heads that share keys can use: whole in shared memory, and its diagonal squares in registers.
Each warp inverts a square of 16 by itself, and only the last two merges are the warpgroup's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from nibtile.gdn.tiers.hopper.tiles import CHUNK, as_operand_a, fence_and_sync
from nibtile.runtime.kernels.gluon import barrier, in_pairs

BLOCK = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHUNK.value, 16]))
ROWS = gl.constexpr(gl.SliceLayout(1, BLOCK.value))
COLUMNS = gl.constexpr(gl.SliceLayout(0, BLOCK.value))
SQUARES = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))  # [4, 16, 16], one to a warp


@gluon.jit
def positions() -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """As in `gdn.common.inverse`."""
    columns = gl.arange(0, CHUNK, COLUMNS)[None, :]
    return gl.arange(0, CHUNK, ROWS)[:, None], columns & 6, columns & ~6


@gluon.jit
def _square_positions(squares: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Where each square of 16 lies, in a block that was reshaped to [4, 16, 4, 16]."""
    GRID: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(3, squares.type.layout))
    rows, columns = gl.arange(0, 4, gl.SliceLayout(1, GRID))[:, None], gl.arange(0, 4, gl.SliceLayout(0, GRID))[None, :]
    return rows[:, None, :][:, :, :, None], columns[:, None, :][:, :, :, None]


@gluon.jit
def within_squares() -> tuple[gl.tensor, gl.tensor]:
    SQUARE: gl.constexpr = gl.SliceLayout(0, SQUARES)
    rows, columns = gl.arange(0, 16, gl.SliceLayout(1, SQUARE)), gl.arange(0, 16, gl.SliceLayout(0, SQUARE))
    return rows[:, None][None, :, :], columns[None, :][None, :, :]


@gluon.jit
def diagonal_squares(block: gl.tensor) -> gl.tensor:
    squares = block.reshape([4, 16, 4, 16])
    rows, columns = _square_positions(squares)
    return gl.convert_layout(gl.sum(squares * (rows == columns).to(block.dtype), 2), SQUARES, True)


@gluon.jit
def diagonal(block: gl.tensor) -> gl.tensor:
    rows, columns = within_squares()
    entries = gl.sum(gl.where(rows == columns, diagonal_squares(block), 0.0), 2)
    return gl.convert_layout(entries.reshape([CHUNK]), ROWS, True)


@gluon.jit
def mma(left: "gl.tensor | gl.shared_memory_descriptor", right: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(left, right, gl.zeros([CHUNK, CHUNK], gl.float32, BLOCK), use_acc=False)


@gluon.jit
def _times_transposed(left: gl.tensor, right: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Transposed, a product's result is laid out as a right operand is."""
    right = gl.convert_layout(right.permute((0, 2, 1)), gl.DotOperandLayout(1, SQUARES, 2), True)
    return mma_v2(as_operand_a(left, SQUARES), right, acc)


@gluon.jit
def _by_square(vector: gl.shared_memory_descriptor, AXIS: gl.constexpr) -> gl.tensor:
    """A vector of 64 as [4, 16, 16], constant along AXIS."""
    SLICE: gl.constexpr = gl.SliceLayout(AXIS, SQUARES)
    flat = vector.load(gl.zeros([4, 16], gl.float16, SLICE).reshape([CHUNK]).type.layout)
    return gl.expand_dims(gl.convert_layout(flat.reshape([4, 16]), SLICE, True), AXIS)


@gluon.jit
def _invert_squares(negated: gl.tensor, pulls: gl.shared_memory_descriptor) -> gl.tensor:
    """A warp keeps both X and X^T, so no value changes threads."""
    rows, columns = within_squares()
    lower, upper = negated * _by_square(pulls, 2), negated * _by_square(pulls, 1)
    identity, paired = (rows == columns).to(gl.float16), rows ^ columns == 1
    inverse = identity + lower * (paired & (rows > columns)).to(gl.float16)
    flipped = identity + upper * (paired & (rows < columns)).to(gl.float16)
    for level in gl.static_range(1, 4):
        between = ((rows ^ columns) >> level == 1) & (rows < columns)
        left = _times_transposed(inverse, upper * between.to(gl.float16), gl.zeros([4, 16, 16], gl.float16, SQUARES))
        inverse, flipped = _times_transposed(left, flipped, inverse), _times_transposed(flipped, left, flipped)
    return inverse


@gluon.jit
def invert_by_merges(
    negated_tile: gl.shared_memory_descriptor,
    negated_squares: gl.tensor,
    pulls: gl.shared_memory_descriptor,
    inverse_tile: gl.shared_memory_descriptor,
) -> gl.tensor:
    """In fp16. The result is also in `inverse_tile`, ready for a product."""
    nothing = gl.zeros([CHUNK, CHUNK], gl.float16, BLOCK)
    LAYOUT: gl.constexpr = nothing.reshape([4, 16, 4, 16]).type.layout
    rows, columns = _square_positions(nothing.reshape([4, 16, 4, 16]))
    squares = gl.convert_layout(_invert_squares(negated_squares, pulls), gl.SliceLayout(2, LAYOUT), True)
    spread = squares[:, :, None, :] * (rows == columns).to(gl.float16)
    inverse = in_pairs(gl.convert_layout(spread.reshape([CHUNK, CHUNK]), BLOCK, True))
    by_column = pulls.load(COLUMNS)[None, :]
    for level in gl.static_range(2):
        inverse_tile.store(inverse)
        fence_and_sync()
        left = in_pairs(mma(as_operand_a(inverse * by_column, BLOCK), negated_tile).to(gl.float16))
        between = ((rows ^ columns) >> level == 1) & (rows > columns)
        left = (left.reshape([4, 16, 4, 16]) * between.to(gl.float16)).reshape([CHUNK, CHUNK])
        inverse = in_pairs(inverse + in_pairs(mma(as_operand_a(left, BLOCK), inverse_tile).to(gl.float16)))
        barrier()  # every warp has read the tile
    inverse_tile.store(inverse)
    fence_and_sync()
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
