"""Rounding bf16 pairs to MXFP4's values from sm_90 on, as `rounding.py` does in three times the instructions.

Scaled, a value is below 7. Adding 96 times its power of two, or times 1 if that is more, rounds it to FP4's grid.
"""

import triton
import triton.language as tl

from nibtile.fp4.formats import MANTISSA_CARRY, RULES

# From the bits of a block's largest magnitude, in `most`.
SCALE_PTX = f"""
    .reg .b32 other, scale, inverse, one, up, down, top, pair; .reg .pred finite;
    mov.b32 one, 0x3F803F80; mov.b32 up, 0x42C042C0; mov.b32 down, 0xC2C0C2C0; mov.b32 top, 0x7F407F40;
    setp.lt.u32 finite, most, 0x7F80; add.u32 most, most, {(MANTISSA_CARRY[RULES["mxfp4"][0]] >> 16) - 0x100};
    max.s32 most, most, 0; and.b32 most, most, 0x7F80; sub.u32 inverse, 0x7F00, most;
    max.u32 scale, most, 0x40; selp.b32 scale, scale, 0x7FC0, finite;
    prmt.b32 scale, scale, 0, 0x1010; prmt.b32 inverse, inverse, 0, 0x1010;"""


def round_ptx(result: str, pair: str) -> str:
    return f"""mul.rn.bf16x2 pair, {pair}, inverse; and.b32 other, pair, 0x7F807F80; max.bf16x2 other, other, one;
        fma.rn.bf16x2 pair, other, up, pair; fma.rn.bf16x2 pair, other, down, pair;
        mul.rn.bf16x2 {result}, pair, scale;"""


def clamp_ptx(result: str) -> str:
    """Only under the scale 2^126 can a value round up to Inf. It takes the next code down."""
    return f"min.NaN.xorsign.abs.bf16x2 {result}, {result}, top;"


_PAIR = tl.constexpr("{.reg .b32 most; mov.b32 most, $2;" + SCALE_PTX + round_ptx("$0", "$1") + clamp_ptx("$0") + "}")


@triton.jit
def round_to_mxfp4(x: tl.tensor) -> tl.tensor:
    """Of bf16 `[rows, width]`. Every thread holds at least a pair of neighbours."""
    blocks = tl.reshape(x, (x.shape[0], x.shape[1] // 32, 16, 2))
    low, high = tl.split(blocks.to(tl.uint16, bitcast=True).to(tl.uint32))
    pairs = low | high << 16
    most = tl.max(tl.maximum(pairs << 17, pairs << 1), 2, keep_dims=True) >> 17
    pairs = tl.inline_asm_elementwise(_PAIR, "=r,r,r", [pairs, most], tl.uint32, is_pure=True, pack=1)
    return tl.reshape(tl.join(pairs, pairs >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), x.shape)
