"""From a packed unit to wgmma's register operand for a backward, which sums over the weight's rows.

A warp takes 16 of the weight's columns. Its thread `(i, lane)` has columns `2 * i` and `2 * i + 1`, of the pairs of
rows `4 * j + lane`. Those four codes are half of a word, and which half follows from i, so rotations and masks are in
registers. Tensors have the axes `[warp, i / 4, i % 4, lane, j]`.

A tensor scale for each row lies along the sum. It goes into the block scales, which are then rounded to bf16.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.fragment_ptx import factors_ptx
from nibtile.fp4.fragments import BYTE_MOVES

_BYTE_MOVES = gl.constexpr(BYTE_MOVES)
# Two of NVFP4's scale bytes, times their rows' tensor scales.
_SCALED_FACTORS = gl.constexpr("""{
    .reg .b32 pair; .reg .b16 low, high; .reg .f32 even, odd;
    cvt.rn.f16x2.e4m3x2 pair, $1; mov.b32 {low, high}, pair; cvt.f32.f16 even, low; cvt.f32.f16 odd, high;
    mul.f32 even, even, $2; mul.f32 odd, odd, $3; cvt.rn.bf16x2.f32 $0, odd, even;
}""")
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [32, 1], [4, 1], [1, 0]))
_WORDS = gl.constexpr(gl.BlockedLayout([1, 1, 1, 1, 8], [1, 2, 4, 4, 1], [4, 1, 1, 1, 1], [4, 3, 2, 1, 0]))


@gluon.constexpr_function
def _stored_layout(
    warps: tuple[int, int], lanes: tuple[int, ...], registers: tuple[int, ...], size: int
) -> gl.DistributedLinearLayout:
    """Of a slot, from how far each bit of a thread's number moves it."""
    bases = ([[0, each] for each in group] for group in (registers, lanes, warps))
    return gl.DistributedLinearLayout(*bases, [], [1, size])


@gluon.constexpr_function
def _values_ptx(restores: bool) -> str:
    """Half ($6) of a word ($4), and the two rows' factors ($5), to both rows' values in each of two columns."""
    lines = [".reg .b32 row<2>, moved, turn, mask, restore; .reg .pred second; setp.ne.u32 second, $6, 0;"]
    for row in range(2):
        low, high = _BYTE_MOVES.value[row], _BYTE_MOVES.value[row + 2]
        lines.append(f"mov.b32 row{row}, 0;")
        for own, other in zip((*low, (0, 0)), high, strict=False):
            lines.append(f"selp.b32 turn, {other[0]}, {own[0]}, second; selp.b32 mask, {other[1]}, {own[1]}, second;")
            lines.append(f"shf.l.wrap.b32 moved, $4, $4, turn; lop3.b32 row{row}, row{row}, moved, mask, 0xF8;")
    for column, selector in enumerate(("0x5410", "0x7632")):
        lines.append(f"prmt.b32 moved, row0, row1, {selector};")
        if restores:
            lines.append("mov.b32 restore, 0x7E807E80; mul.bf16x2 moved, moved, restore;")
        lines.append(f"mul.bf16x2 moved, moved, $5; mov.b32 {{${2 * column}, ${2 * column + 1}}}, moved;")
    return "{" + "\n".join(lines) + "}"


@gluon.jit
def _by_thread(values: gl.tensor) -> gl.tensor:
    """From `[128, j]`."""
    return gl.convert_layout(values.reshape([4, 2, 4, 4, values.shape[1]]), _WORDS, assert_trivial=True)


@gluon.jit
def _by_pair(values: gl.tensor) -> gl.tensor:
    """From `[pairs of rows, blocks]`: a thread gets its warp's block, of the pair with its own number in the warp."""
    BLOCKS: gl.constexpr = values.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 1, 32], [BLOCKS, 4 // BLOCKS, 1], [2, 1, 0])
    values = gl.convert_layout(values.permute(1, 0), gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    return _by_thread(values[:, None, :].broadcast_to([BLOCKS, 4 // BLOCKS, 32]).reshape([128, 1]))


@gluon.jit
def _threads() -> gl.tensor:
    return gl.arange(0, 128, gl.SliceLayout(1, _ROWS))[:, None]


@gluon.jit
def read_transposed(
    codes: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    row_scales: gl.shared_memory_descriptor,
    unit: gl.constexpr,
    CFG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A thread's eight words, and their factors. Each of a warp's threads makes one pair's, and they swap."""
    words = codes.slice(unit, 1).load(_stored_layout((1, 2), (16, 32, 4, 8, 0), (64, 128, 256), 512))
    words = gl.convert_layout(words.reshape([8, 4, 4, 4]).permute(3, 2, 1, 0), gl.SliceLayout(1, _WORDS), True)

    BLOCKS: gl.constexpr = scales.shape[1] // 32
    LANES: gl.constexpr = (BLOCKS, 2 * BLOCKS, 4 * BLOCKS, 8 * BLOCKS, 16 * BLOCKS)
    own = scales.slice(unit, 1).load(_stored_layout((BLOCKS // 4, BLOCKS // 2), LANES, (), 32 * BLOCKS))
    own = _by_pair(own.reshape([32, BLOCKS]))
    if CFG.scales_rows:
        both = row_scales.slice(unit % CFG.units, 1).load(_stored_layout((0, 0), (2, 4, 8, 16, 32), (1,), 64))
        even, odd = both.reshape([32, 1, 2]).split()
        own = gl.inline_asm_elementwise(
            _SCALED_FACTORS, "=r,h,f,f", [own, _by_pair(even), _by_pair(odd)], gl.int32, True, 1
        )
    else:
        own = gl.inline_asm_elementwise(factors_ptx(CFG.format, CFG.dtype), "=r,h", [own], gl.int32, True, 1)
    pairs = _by_thread(_threads() % 4 + 4 * gl.arange(0, 8, gl.SliceLayout(0, _ROWS))[None, :])
    factors = gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [own, pairs], gl.int32, True, 1
    )
    return words.expand_dims(1), factors


@gluon.jit
def dequantize_transposed(words: gl.tensor, factors: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """Row `16 * warp + 8 * h + i` of the result is the warp's column `2 * i + h`."""
    operands = [words, factors, _by_thread(_threads() & 16)]
    v0, v1, v2, v3 = gl.inline_asm_elementwise(
        _values_ptx(CFG.format == "mxfp4" or CFG.scales_rows), "=h,=h,=h,=h,r,r,r", operands, (gl.int16,) * 4, True, 1
    )
    # Two more axes: the row of the pair, and h.
    values = gl.join(gl.join(v0, v1), gl.join(v2, v3)).permute(0, 6, 1, 2, 4, 3, 5)
    return values.reshape([64, 64]).to(gl.bfloat16, bitcast=True)
