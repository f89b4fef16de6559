"""What Gluon kernels share: names that differ between Triton releases, and memory helpers."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.core import extern, extern_elementwise

# The newer name comes first: the older may remain, and raise.
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
# This only signals to a profiler, but ptxas moves nothing past it. So it keeps loads early, or registers free.
IN_ORDER = gl.constexpr("pmevent 0;")


def element_type(dtype: torch.dtype) -> gl.dtype:
    """Of wgmma's operands."""
    return {torch.float16: gl.float16, torch.bfloat16: gl.bfloat16, torch.float8_e4m3fn: gl.float8e4nv}[dtype]


def tma_can_describe(matrix: Tensor) -> bool:
    """TMA's limits: aligned rows that do not overlap, less than 2^40 bytes apart, and 32-bit coordinates."""
    (rows, width), (row_stride, stride) = matrix.shape, matrix.stride()
    row_bytes = row_stride * matrix.element_size()
    is_aligned = stride == 1 and (row_bytes | matrix.data_ptr()) % 16 == 0
    return is_aligned and 0 < width <= row_stride and row_bytes < 2**40 and 0 < rows < 2**31


@gluon.constexpr_function
def tile_layout(width: int, bits: int = 16) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(128, width * bits // 8), element_bitwidth=bits, rank=2)


_host_layout = functools.cache(tile_layout.fn)


def tma_descriptor(matrix: Tensor, rows: int, width: int) -> TensorDescriptor:
    """For tiles of `rows` by `width`, in `tile_layout`."""
    return TensorDescriptor.from_tensor(matrix, [rows, width], _host_layout(width, 8 * matrix.element_size()))


# A tier is imported as part of its build. So a Triton whose descriptors differ fails here, and not in a later call.
tma_descriptor(torch.empty(8, 8, dtype=torch.float32, device="cpu"), 8, 8)


@gluon.jit
def first_rows(tile: gl.shared_memory_descriptor, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    if tile.shape[0] == ROWS:
        return tile
    else:
        return tile.slice(0, ROWS, 0)


@gluon.jit
def opaque_zero() -> gl.tensor:
    """A zero that the compiler cannot see through, so that it moves nothing made from it out of a loop."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def in_pairs(values: gl.tensor, MAY_MOVE: gl.constexpr = True) -> gl.tensor:
    """The same 16-bit values, with neighbours in one register. LLVM may pair others, and shuffle them at each use."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, MAY_MOVE, 2)


@gluon.jit
def pinned(values: gl.tensor) -> gl.tensor:
    """The same float32 values. LLVM makes them before this point, and knows nothing of them after it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, False, 1)


@gluon.jit
def run_ptx(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _move_ptx(name: str) -> str:
    return f"mov.u32 $0, %{name};"


@gluon.jit
def special_register(NAME: gl.constexpr) -> gl.tensor:
    """To Triton this is a scalar, and so is what is made from it, even if it differs between threads."""
    return gl.inline_asm_elementwise(_move_ptx(NAME), "=r", [], gl.int32, True, 1)


@gluon.jit
def thread_numbers() -> gl.tensor:
    """One element a thread."""
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def shared_start() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)


@gluon.jit
def warp_all(condition: gl.tensor) -> gl.tensor:
    ptx: gl.constexpr = "{.reg .pred own; setp.ne.u32 own, $1, 0; vote.sync.ballot.b32 $0, own, -1;}"
    return gl.inline_asm_elementwise(ptx, "=r,r", [condition.to(gl.int32)], gl.int32, False, 1) == -1


@gluon.jit
def barrier_all(condition: gl.tensor) -> gl.tensor:
    """A barrier of the whole CTA, and whether the condition holds in all its threads."""
    ptx: gl.constexpr = "{.reg .pred p; setp.ne.u32 p, $1, 0; bar.red.and.pred p, 0, p; selp.b32 $0, 1, 0, p;}"
    return gl.inline_asm_elementwise(ptx, "=r,r", [condition.to(gl.int32)], gl.int32, False, 1) != 0


@extern
def _shuffle(word: gl.tensor, lane: gl.tensor, _semantic: Any = None) -> gl.tensor:
    operands = [gl.to_tensor(-1, _semantic=_semantic), word, lane, gl.to_tensor(31, _semantic=_semantic)]
    symbols = {(gl.int32,) * 4: ("llvm.nvvm.shfl.sync.idx.i32", gl.int32)}
    return extern_elementwise("", "", operands, symbols, is_pure=False, _semantic=_semantic)


@gluon.jit
def from_lane(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """A scalar of 32 bits.

    It is LLVM's own shuffle, so LLVM knows that a warp must stay together in the loop around it. A loop with only
    inline PTX may get a copy for each outcome of a choice between lanes, and then `mma.sync` hangs.
    """
    return _shuffle(value.to(gl.int32, bitcast=True), gl.to_tensor(lane)).to(value.dtype, bitcast=True)


@gluon.jit
def sm_id() -> gl.tensor:
    """Preemption can move a CTA at any time. So its warps agree on one answer, which is only a hint."""
    return gl.max(gl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r,r", [thread_numbers()], gl.int32, False, 1), 0)


@gluon.jit
def load_acquiring(counters: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.acquire.gpu.global.b32 $0, [$1];", "=r,l", [counters], gl.int32, False, 1)


@gluon.constexpr_function
def _prefetch_ptx(vector: int) -> tuple[str, str]:
    body = f"setp.ne.u32 wanted, ${2 * vector}, 0; @wanted prefetch.global.L2 [${vector}];"
    return "{.reg .pred wanted;" + body + "}", ",".join(["=r"] * vector + ["l"] * vector + ["r"] * vector)


@gluon.jit
def prefetch(addresses: gl.tensor, mask: gl.tensor, VECTOR: gl.constexpr) -> None:
    """Draw memory into L2. Each thread asks for the first of every VECTOR elements."""
    ptx: gl.constexpr = _prefetch_ptx(VECTOR)
    wanted = mask.broadcast_to(addresses.shape).to(gl.int32)
    gl.inline_asm_elementwise(ptx[0], ptx[1], [addresses, wanted], gl.int32, is_pure=False, pack=VECTOR)
