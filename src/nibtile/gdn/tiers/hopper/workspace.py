"""The order in which the Hopper kernels keep a head's `WyTerms`.

Both matrices are triangular, so a row keeps only the squares of 16 that reach the diagonal: those of `writing`, and
straight after them those of `mixing`. That is five eighths of the bytes. Each kind of number has a run of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.common.launch import SCALARS
from nibtile.gdn.tiers.hopper.tiles import CHUNK, tile_positions

WRITING, MIXING = gl.constexpr(0), gl.constexpr(1)
RECALL, REACH, DECAY = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)  # the last is read at a chunk's first token
# The backward's further kinds: G to the base 2, beta, and what normalises a query and a key.
LASTING, LOGS, STRENGTH, OF_QUERY, OF_KEY, ALL_FIELDS = (gl.constexpr(field) for field in range(3, 9))


@gluon.jit
def matrix_addresses(
    matrices: gl.tensor, row: gl.tensor, count: gl.tensor, WHICH: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Of the chunk of `count` tokens that starts at `row`, and which of them are kept."""
    varying, fixed, columns = tile_positions(CHUNK)
    kept = ((varying + fixed) // 16 + 1) * 16
    addresses = matrices + row * (2 * CHUNK) + (varying * (2 * CHUNK) + columns) + (fixed * (2 * CHUNK) + WHICH * kept)
    return addresses, (fixed < count - varying) & (columns < kept)


@gluon.jit
def scalar_run(
    scalars: gl.tensor, head: gl.tensor, all_tokens: gl.tensor, field: gl.tensor, BACKWARD: gl.constexpr
) -> gl.tensor:
    return scalars + (head * (ALL_FIELDS if BACKWARD else SCALARS) + field) * all_tokens
