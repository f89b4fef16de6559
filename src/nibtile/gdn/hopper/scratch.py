"""The order in which the Hopper kernels keep a head's `Factors`.

Both matrices are triangular, so a row keeps only the squares of 16 that reach the diagonal: those of `writing`, and
straight after them those of `mixing`. That is five eighths of the bytes. Each kind of number has a run of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.hopper.tiles import CHUNK, tile_positions
from nibtile.gdn.kernels.chunk_factors import NUMBERS

WRITING, MIXING = gl.constexpr(0), gl.constexpr(1)
RECALL, REACH, DECAY = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)  # the last is read at a chunk's first token


@gluon.jit
def matrix_addresses(
    matrices: gl.tensor, row: gl.tensor, count: gl.tensor, WHICH: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Of the chunk of `count` tokens that starts at `row`, and which of them are kept."""
    rows, columns = tile_positions(CHUNK)
    kept = (rows // 16 + 1) * 16
    return matrices + row * (2 * CHUNK) + (rows * (2 * CHUNK) + WHICH * kept + columns), (rows < count) & (
        columns < kept
    )


@gluon.jit
def number_run(numbers: gl.tensor, head: gl.tensor, all_tokens: gl.tensor, kind: gl.tensor) -> gl.tensor:
    return numbers + (head * NUMBERS + kind) * all_tokens
