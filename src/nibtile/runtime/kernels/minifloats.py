"""Small floating-point formats, on GPUs with and without instructions for them."""

import triton
import triton.language as tl

INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def block_amax_bits(blocks: tl.tensor) -> tl.tensor:
    """The largest magnitude along the last axis of float32 `blocks`. As integers, NaN and Inf are the largest."""
    return tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, len(blocks.shape) - 1)


@triton.jit
def round_minifloat(
    magnitudes: tl.tensor, MANTISSA_BITS: tl.constexpr, LEAST_EXPONENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Round to a small format's grid, ties to even. Returns the values and their codes.

    Adding a power of two whose last place is the grid's step rounds, and leaves the step count in the low bits.
    """
    LEAST: tl.constexpr = (127 + LEAST_EXPONENT) << 23
    exponent = tl.maximum(magnitudes.to(tl.int32, bitcast=True) & INFINITY_BITS, LEAST)
    magic = (exponent + ((23 - MANTISSA_BITS) << 23)).to(tl.float32, bitcast=True)
    shifted = magnitudes + magic
    return shifted - magic, (shifted.to(tl.int32, bitcast=True) & 31) + ((exponent - LEAST) >> (23 - MANTISSA_BITS))


@triton.jit
def e4m3_values(codes: tl.tensor, CAPABILITY: tl.constexpr) -> tl.tensor:
    """Bytes as fp16."""
    if CAPABILITY >= 89:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        byte = codes.to(tl.int32)
        bits = tl.where((byte & 127) == 127, 0x7E00, ((byte & 128) << 8) | ((byte & 127) << 7))
        return bits.to(tl.int16).to(tl.float16, bitcast=True) * tl.full((), 256.0, tl.float16)


@triton.jit
def fp16_as_bf16(values: tl.tensor, CAPABILITY: tl.constexpr) -> tl.tensor:
    """In pairs through float32. Triton 3.9 would take the direct instruction, which is several times slower."""
    if CAPABILITY >= 80:
        PTX: tl.constexpr = """{.reg .f16 a, b; .reg .f32 x, y;
            mov.b32 {a, b}, $1; cvt.f32.f16 x, a; cvt.f32.f16 y, b; cvt.rn.bf16x2.f32 $0, y, x;}"""
        return tl.inline_asm_elementwise(PTX, "=r,r", [values], tl.bfloat16, True, 2)
    else:
        return values.to(tl.float32).to(tl.bfloat16)
