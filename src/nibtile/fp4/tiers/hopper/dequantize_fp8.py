"""From a packed weight's codes to wgmma's register operand in E4M3, with no conversion instruction.

A bf16 that holds a value times 2^-120 has that value's E4M3 magnitude in bits 4 to 10, subnormals included. So a pair
is dequantised as for bf16, under a factor that also divides by the feature's FP8 scale. One integer multiply-add then
rounds both, with ties away from zero, and leaves them in whole bytes. That makes 23 instructions for 8 weights.

NVFP4's factor has a third in it, and is not exact in bf16. Every code still rounds rightly under every scale, as a test
checks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.fragment_ptx import pair_ptx

_BYTES = gl.constexpr(gl.BlockedLayout([1, 1, 4, 4], [8, 4, 1, 1], [4, 1, 1, 1], [3, 2, 1, 0]))


@gluon.constexpr_function
def _bytes_ptx() -> str:
    """A word ($2) and its two features' factors ($6) to four bytes of each. $10 is 16.

    Pairs 0 and 2 are the first feature's.
    """
    lines = [".reg .b32 pair<2>, rounded<2>, moved, factor; .reg .b16 half<2>; mov.b32 {half0, half1}, $6;"]
    for feature in range(2):
        lines.append(f"mov.b32 factor, {{half{feature}, half{feature}}};")
        for each in range(2):
            lines.append(pair_ptx(2 * each + feature, "$2", f"pair{each}"))
            lines.append(
                f"mul.bf16x2 pair{each}, pair{each}, factor; mad.lo.u32 rounded{each}, pair{each}, $10, 0x800080;"
            )
        lines.append("prmt.b32 rounded0, rounded0, rounded1, 0x7531; prmt.b32 moved, pair0, pair1, 0x7531;")
        lines.append(f"lop3.b32 ${feature}, rounded0, moved, 0x80808080, 0xF8;")
    return "{" + "\n".join(lines) + "}"


@gluon.jit
def _four_times(values: gl.tensor) -> gl.tensor:
    twice = gl.join(values, values)
    return gl.convert_layout(gl.join(twice, twice).reshape([32, 4, 4, 4]), _BYTES, assert_trivial=True)


@gluon.jit
def _unit_bytes(words: gl.tensor, factors: gl.tensor) -> gl.tensor:
    # By a number that ptxas knows, it would shift on the integer units, which are the busiest. The grid is one row.
    operands = [_four_times(words), _four_times(factors), 16 * gl.num_programs(1)]
    even, odd = gl.inline_asm_elementwise(_bytes_ptx(), "=r,=r" + ",r" * 12, operands, (gl.int8,) * 2, True, 4)
    return gl.join(even, odd)


@gluon.jit
def dequantize_to_fp8(first: gl.tuple, second: gl.tuple) -> gl.tensor:
    """Two units, with rows as in `dequantize_fragments`. Columns are in the order of `common/fp8_rows.py`."""
    values = gl.join(_unit_bytes(*first), _unit_bytes(*second))
    # Axes: warp, i, lane, 16 of K, byte, h, unit.
    values = values.reshape([4, 8, 4, 4, 4, 2, 2]).permute(0, 5, 1, 6, 3, 2, 4).reshape([64, 128])
    return values.to(gl.float8e4nv, bitcast=True)
