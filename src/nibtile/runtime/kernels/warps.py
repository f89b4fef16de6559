"""Kernels written thread by thread, on `mma.sync`, `ldmatrix` and `cp.async`.

A *register* here is a tensor with one element a thread, and an array of them is a tuple. Shared memory is addressed by
bytes. Triton sees none of these accesses, so it adds no barriers, and a kernel places its own.

In a fragment, lane `4 * g + l` holds:

| operand | its registers |
| --- | --- |
| A, 16 x 16 | columns `2l` and `2l + 1` of row g, and of row g + 8; then the same, 8 columns on |
| B, 16 x 8 | rows `2l` and `2l + 1` of column g; then the same, 8 rows on |
| the accumulator, 16 x 8 | columns `2l` and `2l + 1` of row g; then those of row g + 8 |
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.core import builtin

from nibtile.runtime.kernels.gluon import run_ptx, thread_numbers

_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@builtin
def upto(count: gl.constexpr, _semantic: Any = None) -> gl.tuple:
    """`range`, for a comprehension."""
    return gl.tuple([gl.constexpr(each) for each in range(count)])


@builtin
def flattened(nested: gl.tuple, _semantic: Any = None) -> gl.tuple:
    """To any depth. Triton 3.6 names a compiled function by its arguments' leaves, so that would mix up depths."""
    parts = (flattened(each, _semantic=_semantic) if isinstance(each, gl.tuple) else [each] for each in nested)
    return gl.tuple([leaf for part in parts for leaf in part])


@gluon.jit
def reserve_shared(SIZE: gl.constexpr) -> gl.shared_memory_descriptor:
    """The first SIZE bytes, until `release_shared`. Nothing in between may take shared memory from Triton.

    A line behind them is written, or LLVM would drop the symbol that `shared_start` names.
    """
    LINES: gl.constexpr = (SIZE + 127) // 128
    reserved = gl.allocate_shared_memory(gl.int32, [LINES + 1, 32], _UNSWIZZLED)
    reserved.index(LINES).store(gl.zeros([32], gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    return reserved


@gluon.jit
def release_shared(reserved: gl.shared_memory_descriptor) -> None:
    reserved._keep_alive()


@gluon.constexpr_function
def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + each}" for each in range(count)) + "}"


@gluon.constexpr_function
def _kind(dtype: gl.dtype) -> str:
    return "f16" if dtype == gl.float16 else "bf16"


@gluon.constexpr_function
def _mma_ptx(dtype: gl.dtype) -> str:
    operands = ", ".join(_listed(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{_kind(dtype)}.{_kind(dtype)}.f32 {operands};"


@gluon.jit
def mma(acc: gl.tuple, a: gl.tuple, b: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    TYPES: gl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
    return gl.inline_asm_elementwise(_mma_ptx(DTYPE), TYPES, a + b + acc, (gl.float32,) * 4, False, 1)


@gluon.jit
def zero_accumulators(COUNT: gl.constexpr) -> gl.tuple:
    zero = gl.zeros_like(thread_numbers(), dtype=gl.float32)
    return [(zero, zero, zero, zero) for _ in upto(COUNT)]


@gluon.constexpr_function
def _load_ptx(instruction: str, count: int) -> tuple[str, str]:
    return f"{instruction} {_listed(0, count)}, [${count}];", "=r," * count + "r"


@gluon.constexpr_function
def _ldmatrix_ptx(count: int, transposed: bool) -> tuple[str, str]:
    return _load_ptx(f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16", count)


@gluon.jit
def ldmatrix(address: gl.tensor, TRANSPOSED: gl.constexpr = False, COUNT: gl.constexpr = 4) -> gl.tuple:
    """Squares of 8. Lane `8 * i + r` gives the address of square i's row r."""
    ptx: gl.constexpr = _ldmatrix_ptx(COUNT, TRANSPOSED)
    return gl.inline_asm_elementwise(ptx[0], ptx[1], [address], (gl.int32,) * COUNT, False, 1)


@gluon.jit
def transposed(square: gl.tensor) -> gl.tensor:
    """One register of a fragment, which is a square of 8."""
    return gl.inline_asm_elementwise(
        "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [square], gl.int32, False, 1
    )


@gluon.constexpr_function
def _shared_ptx(count: int, stores: bool) -> tuple[str, str]:
    kind = f"shared.v{count}.b32" if count > 1 else "shared.b32"
    if stores:
        store = f"@wanted st.{kind} [$1], {_listed(3, count)};"
        return "{.reg .pred wanted; setp.ne.u32 wanted, $2, 0;" + store + "}", "=r" + ",r" * (count + 2)
    return _load_ptx(f"ld.{kind}", count)


@gluon.jit
def load_shared(address: gl.tensor, COUNT: gl.constexpr, DTYPE: gl.constexpr = gl.int32) -> gl.tuple:
    """One, two or four words."""
    ptx: gl.constexpr = _shared_ptx(COUNT, False)
    words = gl.inline_asm_elementwise(ptx[0], ptx[1], [address], (gl.int32,) * COUNT, False, 1)
    return [each.to(DTYPE, bitcast=True) for each in words]


@gluon.jit
def store_shared(address: gl.tensor, values: gl.tuple, wanted: gl.tensor = True) -> None:
    """One, two or four words."""
    ptx: gl.constexpr = _shared_ptx(len(values), True)
    operands: gl.tuple = address, gl.to_tensor(wanted).to(gl.int32)
    operands += [each.to(gl.int32, bitcast=True) for each in values]
    gl.inline_asm_elementwise(ptx[0], ptx[1], operands, gl.int32, False, 1)


@gluon.jit
def load_16_bytes(source: gl.tensor, exists: gl.tensor) -> gl.tuple:
    """Of global memory, or zeros."""
    ptx: gl.constexpr = """{.reg .pred yes; setp.ne.u32 yes, $5, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0;
        mov.b32 $3, 0; @yes ld.global.v4.b32 {$0, $1, $2, $3}, [$4];}"""
    return gl.inline_asm_elementwise(
        ptx, "=&r,=&r,=&r,=&r,l,r", [source, exists.to(gl.int32)], (gl.int32,) * 4, False, 1
    )


@gluon.constexpr_function
def _copy_ptx(size: int) -> str:
    conditions = ".reg .pred no, wanted; setp.eq.u32 no, $3, 0; setp.ne.u32 wanted, $4, 0;"
    return f"{{{conditions} @wanted cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1], [$2], {size}, no;}}"


@gluon.jit
def copy_async(
    target: gl.tensor, source: gl.tensor, exists: gl.tensor, wanted: gl.tensor = True, SIZE: gl.constexpr = 16
) -> None:
    """So many bytes, or zeros for a source that does not exist."""
    operands = [target, source, exists.to(gl.int32), gl.to_tensor(wanted).to(gl.int32)]
    gl.inline_asm_elementwise(_copy_ptx(SIZE), "=r,r,l,r,r", operands, gl.int32, False, 1)


@gluon.jit
def commit_copies() -> None:
    run_ptx("cp.async.commit_group;")


@gluon.constexpr_function
def _wait_ptx(pending: int) -> str:
    return f"cp.async.wait_group {pending};"


@gluon.jit
def wait_for_copies(PENDING: gl.constexpr) -> None:
    """For this thread's, but its last PENDING groups. Other threads see them after a barrier."""
    run_ptx(_wait_ptx(PENDING))


@gluon.constexpr_function
def _barrier_ptx(warps: int) -> str:
    return "bar.warp.sync -1;" if warps == 1 else f"bar.sync $1, {32 * warps};"


@gluon.jit
def barrier_among(WARPS: gl.constexpr) -> None:
    """Of each run of so many warps."""
    number = 0 if gl.num_warps() == WARPS else 1 + thread_numbers() // (32 * WARPS)
    gl.inline_asm_elementwise(_barrier_ptx(WARPS), "=r,r", [number], gl.int32, False, 1)


@gluon.constexpr_function
def _pack_ptx(dtype: gl.dtype) -> str:
    return f"cvt.rn.{_kind(dtype)}x2.f32 $0, $2, $1;"


@gluon.jit
def pack(low: gl.tensor, high: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_pack_ptx(DTYPE), "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def unpack(pair: gl.tensor, DTYPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    if gl.bfloat16 == DTYPE:
        return (pair << 16).to(gl.float32, bitcast=True), (pair & -0x10000).to(gl.float32, bitcast=True)
    else:
        low, high = pair.to(gl.int16).to(DTYPE, bitcast=True), (pair >> 16).to(gl.int16).to(DTYPE, bitcast=True)
        return low.to(gl.float32), high.to(gl.float32)


@gluon.jit
def pinned(register: gl.tensor) -> gl.tensor:
    """The same value, which LLVM must have computed by now."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [register], register.dtype, False, 1)


@gluon.jit
def fresh_threads() -> gl.tensor:
    """`thread_numbers`, read anew. What is made from the plain ones is shared, and holds registers in between."""
    return (
        gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [thread_numbers()], gl.int32, False, 1)
        & 32 * gl.num_warps() - 1
    )


@gluon.jit
def from_partner(own: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """From the lane whose number differs in that bit."""
    ptx: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(ptx, "=r,r,r", [own, BIT], own.dtype, False, 1)


@gluon.jit
def lanes_sum(own: gl.tensor, FIRST: gl.constexpr, END: gl.constexpr) -> gl.tensor:
    """Over the lanes whose numbers differ only in those bits."""
    for bit in gl.static_range(FIRST, END):
        own += from_partner(own, 1 << bit)
    return own


@gluon.jit
def quad_sum(own: gl.tensor) -> gl.tensor:
    """Over the four lanes that hold a fragment's row."""
    return lanes_sum(own, 0, 2)


@gluon.jit
def _joined(registers: gl.tuple) -> gl.tensor:
    if len(registers) == 1:
        return registers[0]
    else:
        HALF: gl.constexpr = len(registers) // 2
        return _joined([gl.join(registers[each], registers[HALF + each]) for each in upto(HALF)])


@gluon.jit
def as_tensor(registers: gl.tuple) -> gl.tensor:
    """`[threads, registers]`, for a power of two of them. Reshaped and permuted, it is a tile that Gluon can move."""
    return _joined(registers).reshape([32 * gl.num_warps(), len(registers)])


@gluon.jit
def as_registers(tensor: gl.tensor) -> gl.tuple:
    """The inverse of `as_tensor`."""
    THREADS: gl.constexpr = tensor.shape[0]
    COUNT: gl.constexpr = tensor.shape[1]
    if COUNT == 1:
        ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [THREADS // 32], [0])
        return (gl.convert_layout(tensor.reshape([THREADS]), ONE_EACH, assert_trivial=True),)
    else:
        HALVES: gl.constexpr = gl.BlockedLayout([1, COUNT // 2, 2], [32, 1, 1], [THREADS // 32, 1, 1], [2, 1, 0])
        halves = tensor.reshape([THREADS, 2, COUNT // 2]).permute(0, 2, 1)
        first, second = gl.convert_layout(halves, HALVES, assert_trivial=True).split()
        return as_registers(first) + as_registers(second)
