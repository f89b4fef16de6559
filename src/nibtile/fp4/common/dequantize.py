"""FP4 codes and scales to 16-bit floats.

A code times its block scale is exact in bf16 and, for NVFP4, in fp16, so 16-bit tensor cores multiply FP4 exactly.
No table is needed: a code's three magnitude bits, placed across the bottom of the exponent field and the top of the
mantissa, are its value times 2^-126 in bf16 and 2^-14 in fp16, the subnormal 0.5 included. NVFP4 folds as much of the
missing power into the scale as fits, and leaves `residual_scale` to the float32 sum. MXFP4's scales span all of bf16's
range, so it restores the power by a multiplication of its own.
"""

import triton
import triton.language as tl

from nibtile.runtime.kernels.minifloats import e4m3_values


@triton.constexpr_function
def residual_scale(format: str, dtype: tl.dtype) -> float:
    """What the results of `dequantize` must be multiplied by."""
    if format == "mxfp4":
        return 1.0
    return 128.0 if dtype == tl.float16 else 256.0


@triton.constexpr_function
def dequantize_ptx(format: str, dtype: tl.dtype) -> str:
    """One word ($8) and its scale ($9) to eight values, a pair to an instruction.

    The compiler makes half as many instructions again out of the portable form, by splitting and rejoining the pairs.
    """
    kind = "f16x2" if dtype == tl.float16 else "bf16x2"
    lines = [
        ".reg .b32 even, odd, pair, moved, scale, zero, restore;",
        "mov.b32 scale, {$9, $9}; mov.b32 zero, 0x80008000; mov.b32 restore, 0x7E807E80;",
        "and.b32 even, $8, 0x0F0F0F0F; shr.u32 odd, $8, 4; and.b32 odd, odd, 0x0F0F0F0F;",
    ]
    for byte in range(4):
        # The byte's two codes, one at the bottom of each half. Then each goes to the sign's place and the magnitude's.
        lines.append(f"prmt.b32 pair, even, odd, {0x8480 + 0x101 * byte};")
        if dtype == tl.float16:
            lines.append(
                "shl.b32 moved, pair, 12; shl.b32 pair, pair, 9; lop3.b32 pair, pair, moved, 0x8E008E00, 0xA8;"
            )
        else:
            lines.append("mul.lo.u32 pair, pair, 0x1040; and.b32 pair, pair, 0x81C081C0;")
        if format == "mxfp4":
            lines.append("fma.rn.bf16x2 pair, pair, restore, zero;")
        lines.append(f"fma.rn.{kind} pair, pair, scale, zero; mov.b32 {{${2 * byte}, ${2 * byte + 1}}}, pair;")
    return "{" + "\n".join(lines) + "}"


@triton.jit
def dequantize(
    words: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr
) -> tl.tensor:
    """Values `[rows, 8 * words]` over `residual_scale`. CAPABILITY is NVIDIA's, or 0 for the portable form."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    BLOCKS: tl.constexpr = scales.shape[1]
    if FORMAT == "mxfp4":
        factors = (e8m0_bits(scales) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    elif tl.float16 == DTYPE:
        factors = e4m3_values(scales, CAPABILITY) * tl.full((), 128.0, DTYPE)
    else:
        bits = (e4m3_values(scales, CAPABILITY).to(tl.float32) * 2.0**118).to(tl.int32, bitcast=True)
        factors = (bits >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    factors = tl.reshape(tl.broadcast_to(factors[:, :, None], (ROWS, BLOCKS, WORDS // BLOCKS)), (ROWS, WORDS))

    if CAPABILITY:
        v0, v1, v2, v3, v4, v5, v6, v7 = tl.inline_asm_elementwise(
            dequantize_ptx(FORMAT, DTYPE),
            "=h,=h,=h,=h,=h,=h,=h,=h,r,h",
            [words, factors],
            (tl.int16,) * 8,
            is_pure=True,
            pack=1,
        )
        values = tl.join(tl.join(tl.join(v0, v4), tl.join(v2, v6)), tl.join(tl.join(v1, v5), tl.join(v3, v7)))
        # In this order: Triton 3.6 can abort when a reshape feeds wgmma's shared-memory operand directly.
        return tl.reshape(values, (ROWS, 8 * WORDS)).to(DTYPE, bitcast=True)
    else:
        values = e2m1_values(words) * (2.0**-14 if tl.float16 == DTYPE else 1.0)
        if FORMAT == "nvfp4" and tl.bfloat16 == DTYPE:
            values *= factors.to(tl.float32)[:, :, None] * 2.0**-126
        else:
            values *= factors.to(tl.float32)[:, :, None]
        return tl.reshape(values, (ROWS, 8 * WORDS)).to(DTYPE)


@triton.jit
def take_term(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split float32 `x` into its leading bf16 and the exact rest. Inf leaves no rest, and NaN stays in it."""
    leading = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return leading.to(tl.bfloat16), tl.where(leading == x, 0.0, x - leading)


@triton.jit
def e2m1_values(words: tl.tensor) -> tl.tensor:
    """Float32 `[rows, words, 8]`."""
    codes = words[:, :, None] >> (4 * tl.arange(0, 8))[None, None, :]
    halves = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.int16).to(tl.float16, bitcast=True)
    return halves.to(tl.float32) * 2.0**14


@triton.jit
def e8m0_bits(scales: tl.tensor) -> tl.tensor:
    """Scale bytes as the bits of a float32. Byte 0 is the subnormal 2^-127 and byte 255 is NaN: both set one bit."""
    byte = scales.to(tl.int32)
    return (byte << 23) | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)
