"""Moving a chunk's rows between global and shared memory, and wgmma's layouts.

Rows come by `cp.async`, not by TMA. It fills a short chunk with zeros, where TMA would bring the next sequence's rows,
and their NaN with them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from nibtile.runtime.kernels.gluon import barrier, cp_async

CHUNK = gl.constexpr(64)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def acc_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def vector_layout(width: int, warps: int = 4) -> gl.BlockedLayout:
    """A thread has 16 bytes of a row, and a warp has whole rows."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [warps, 1], [1, 0])


@gluon.jit
def tile_positions(WIDTH: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Rows as the sum of two parts, and columns.

    The first part is the same for all of a thread's rows, and the second is known at compile time. Kept apart, they let
    its addresses and masks differ by immediates. Otherwise a loop would hold three registers for each row.
    """
    VECTORS: gl.constexpr = vector_layout(WIDTH, gl.num_warps())
    AT_ONCE: gl.constexpr = 256 // WIDTH * gl.num_warps()
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, VECTORS))[:, None]
    return rows & (AT_ONCE - 1), rows & -AT_ONCE, gl.arange(0, WIDTH, gl.SliceLayout(0, VECTORS))[None, :]


@gluon.jit
def interleaved(rows: gl.tensor) -> gl.tensor:
    """The token in each row, of an order that gives a thread 16 consecutive ones among an accumulator's columns."""
    return (rows & 6) * 8 + (rows & 56) // 4 + (rows & 1)


@gluon.jit
def row_addresses(
    first: gl.tensor,
    stride: gl.tensor,
    count: gl.tensor,
    features: gl.tensor,
    WIDTH: gl.constexpr,
    INTERLEAVED: gl.constexpr = False,
) -> tuple[gl.tensor, gl.tensor]:
    """A tile's addresses, and which lie within `count` rows and `features` columns."""
    varying, fixed, columns = tile_positions(WIDTH)
    if INTERLEAVED:
        varying, fixed = interleaved(varying), interleaved(fixed)
    addresses = first + (varying.to(gl.int64) * stride + columns) + fixed.to(gl.int64) * stride
    return addresses, (fixed < count - varying) & (columns < features)


@gluon.jit
def load_async(
    tile: gl.shared_memory_descriptor,
    first: gl.tensor,
    stride: gl.tensor,
    count: gl.tensor,
    features: gl.tensor,
    INTERLEAVED: gl.constexpr = False,
) -> None:
    addresses, wanted = row_addresses(first, stride, count, features, tile.shape[1], INTERLEAVED)
    cp_async(tile, addresses, wanted)


@gluon.jit
def fence_and_sync() -> None:
    """Let every warp's wgmma see what this thread put into shared memory."""
    fence_async_shared()
    barrier()


@gluon.jit
def as_operand_a(block: gl.tensor, ACC: gl.constexpr) -> gl.tensor:
    """As the left operand of a product into the layout SUMS. No value leaves its thread."""
    return gl.convert_layout(block, gl.DotOperandLayout(0, ACC, 2), True)


@gluon.jit
def in_shared(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.shared_memory_descriptor:
    memory = gl.allocate_shared_memory(values.dtype, values.shape, LAYOUT)
    memory.store(values)
    return memory
