"""The PTX that dequantises a word of `fp4.fragments`, for wgmma and `mma.sync` alike.

The arithmetic is that of `dequantize.py`, with the same `residual_scale`. A `capability` says which instructions to
take. Snippets may use the registers `moved` and `other`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.fragments import BYTE_MOVES

_BYTE_MOVES = gl.constexpr(BYTE_MOVES)  # as such, a change to it recompiles the kernels


@gluon.constexpr_function
def multiply_ptx(result: str, left: str, right: str, capability: int, kind: str = "bf16x2") -> str:
    if kind == "f16x2" or capability >= 90:
        return f"mul.{kind} {result}, {left}, {right};"
    return f"{{.reg .b32 none; mov.b32 none, 0x80008000; fma.rn.bf16x2 {result}, {left}, {right}, none;}}"


@gluon.constexpr_function
def _e4m3_in_software_ptx(pair: str, source: str, kind: str) -> str:
    """Two bytes to their values in fp16, or times 2^118 in bf16.

    Moved into place, the byte for NaN reads as 480. Only that one overflows under a factor of 9/8 more, and Inf times 0
    is NaN.
    """
    shift, mask, restore, probe = (7, 0xBF80, 0x5C00, 0x5880) if kind == "f16x2" else (4, 0x87F0, 0x7B00, 0x7B90)
    lines = [
        f"cvt.u32.u16 {pair}, {source}; prmt.b32 {pair}, {pair}, 0, 0x9180;",
        f"shl.b32 {pair}, {pair}, {shift}; and.b32 {pair}, {pair}, {mask * 0x10001};",
        f"mov.b32 moved, {restore * 0x10001};" + multiply_ptx(pair, pair, "moved", 80, kind),
        f"mov.b32 other, {probe * 0x10001};" + multiply_ptx("other", pair, "other", 80, kind),
        multiply_ptx(pair, pair, "moved", 80) if kind == "bf16x2" else "",
        f"mov.b32 moved, 0; fma.rn.{kind} {pair}, other, moved, {pair};",
    ]
    return "\n".join(lines)


@gluon.constexpr_function
def e4m3_ptx(pair: str, source: str, capability: int) -> str:
    """Two bytes to a pair in fp16."""
    if capability >= 89:
        return f"cvt.rn.f16x2.e4m3x2 {pair}, {source};"
    return _e4m3_in_software_ptx(pair, source, "f16x2")


@gluon.constexpr_function
def mxfp4_factors_ptx(pair: str, other: str) -> str:
    """From a scale byte in each half to bf16. The maximum makes byte 0 a subnormal, and the last step byte 255 NaN."""
    return f"""shl.b32 {pair}, {pair}, 7; mov.b32 {other}, 0x00400040; max.bf16x2 {pair}, {pair}, {other};
        mov.b32 {other}, 0; fma.rn.bf16x2 {pair}, {pair}, {other}, {pair};"""


@gluon.constexpr_function
def factors_ptx(format: str, dtype: gl.dtype, folds: bool = False, capability: int = 90) -> str:
    """Two scale bytes ($1) to the pair of factors for their codes. One that `folds` is times 2^126."""
    if format == "mxfp4":
        body = "cvt.u32.u16 pair, $1; prmt.b32 pair, pair, 0, 0x4140;"
        body += "mad.lo.u32 pair, pair, 128, 0x3F003F00;" if folds else mxfp4_factors_ptx("pair", "other")
        body += "mov.b32 $0, pair;"
    elif dtype == gl.float16:  # times 2^7
        body = e4m3_ptx("pair", "$1", capability) + "mov.b32 other, 0x58005800; mul.f16x2 $0, pair, other;"
    elif capability < 89:
        body = _e4m3_in_software_ptx("pair", "$1", "bf16x2") + "mov.b32 $0, pair;"
    else:  # times 2^118
        body = """cvt.rn.f16x2.e4m3x2 pair, $1; mov.b32 {low, high}, pair;
            cvt.f32.f16 pair, low; mul.f32 pair, pair, 0f7A800000;
            cvt.f32.f16 other, high; mul.f32 other, other, 0f7A800000;
            cvt.rn.bf16x2.f32 $0, other, pair;"""
    return "{.reg .b32 pair, other, moved; .reg .b16 low, high;" + body + "}"


@gluon.constexpr_function
def pair_ptx(number: int, word: str, pair: str) -> str:
    """One of a packed word's four pairs of codes, as bf16 times 2^-126."""
    lines = [f"mov.b32 {pair}, 0;"]
    for turn, mask in _BYTE_MOVES.value[number]:
        wraps = (mask & -mask) >> turn == 0
        lines.append(f"shf.l.wrap.b32 moved, {word}, {word}, {turn};" if wraps else f"shl.b32 moved, {word}, {turn};")
        lines.append(f"and.b32 moved, moved, {mask}; or.b32 {pair}, {pair}, moved;")
    return "\n".join(lines)


@gluon.constexpr_function
def scale_ptx(pair: str, factor: str, format: str, dtype: gl.dtype, folds: bool, capability: int) -> str:
    """From a pair of codes to their values, under the 16-bit `factor`."""
    lines = []
    if dtype == gl.float16:  # its exponent ends three bits higher
        lines.append(f"and.b32 moved, {pair}, 0x01C001C0; mad.lo.u32 {pair}, moved, 7, {pair};")
    if format == "mxfp4" and not folds:
        lines.append("mov.b32 other, 0x7E807E80;" + multiply_ptx(pair, pair, "other", capability))
    kind = "f16x2" if dtype == gl.float16 else "bf16x2"
    lines.append(f"mov.b32 other, {{{factor}, {factor}}};" + multiply_ptx(pair, pair, "other", capability, kind))
    return "\n".join(lines)
