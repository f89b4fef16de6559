"""The copies and the step of `fp4_gemv.py`.

One row leaves seven of the instruction's eight columns free, so each 16 of K gets a column of its own, with zeros in
the others. The codes then need no scale before they are multiplied: each column's sum is scaled afterwards, once for 16
codes. That halves the instructions of dequantising, so a CTA whose weights came early is soon done.

A code is read as its value times 2^-126, so x is multiplied by 2^100. That is exact for magnitudes from 2^-86 to below
2^28. Any other x but 0 leaves sums that are not finite. A step that `raises_codes` instead is slower, and takes any x.
"""

from triton.experimental import gluon

from nibtile.fp4.common.fragment_ptx import e4m3_ptx, multiply_ptx, mxfp4_factors_ptx, pair_ptx

# Sums are kept at 2^-8 of their value, so that no block's overflows before its scale is applied.
HEADROOM = 8
_RAISED_BY, _LEAST = 100, -86


@gluon.constexpr_function
def copy_ptx(size: int, *places: int) -> str:
    """Copies of `size` bytes to $1 from $2. Each has two offsets, and a number that $3 must exceed, or it is zeros."""
    kind = "cg" if size == 16 else "ca"
    copies = (
        f"setp.le.s32 past, $3, {least}; cp.async.{kind}.shared.global [$1 + {target}], [$2 + {source}], {size}, past;"
        for target, source, least in zip(places[::3], places[1::3], places[2::3], strict=True)
    )
    return "{.reg .pred past;" + "".join(copies) + "}"


@gluon.constexpr_function
def _power_ptx(exponent: int) -> str:
    """Put a power of two in both halves of the bf16 pair `power`."""
    return f"mov.b32 power, {(127 + exponent) * 0x800080};"


@gluon.constexpr_function
def _raise_ptx(raised: str, x: str, capability: int) -> str:
    """A pair of x times 2^100, or NaN for one that is too small. Before sm_90, carries into the signs compare them."""
    lines = [_power_ptx(_RAISED_BY) + multiply_ptx(raised, x, "power", capability)]
    if capability >= 90:
        lines.append(f"abs.bf16x2 moved, {x};" + _power_ptx(_LEAST) + "set.lt.u32.bf16x2 small, moved, power;")
        lines.append(f"mov.b32 power, 0; set.ne.u32.bf16x2 moved, {x}, power;")
        lines.append(f"lop3.b32 {raised}, {raised}, small, moved, 0xF8;")
    else:
        lines.append(f"and.b32 moved, {x}, 0x7FFF7FFF; add.u32 small, moved, {0x80008000 - (127 + _LEAST) * 0x800080};")
        lines.append("add.u32 moved, moved, 0x7FFF7FFF; not.b32 small, small; and.b32 small, small, moved;")
        lines.append(f"prmt.b32 small, small, 0, 0xBB99; or.b32 {raised}, {raised}, small;")
    return "\n".join(lines)


@gluon.constexpr_function
def _mma_ptx(threads: int, raises_codes: bool, capability: int) -> str:
    """The eight blocks' sums, and `restore`, which takes them to the accumulators' scale.

    The thread's x is of the block `pair` of the step's eight. One operand serves the same block of both units, whose
    columns are 0 to 3 and 4 to 7.
    """
    lines = [
        "ld.shared.v4.b32 {word0, word1, word2, word3}, [$3];",
        f"ld.shared.v4.b32 {{word4, word5, word6, word7}}, [$3 + {16 * threads}];",
        f"mov.f32 restore, {1.0 if raises_codes else 2.0 ** (126 - _RAISED_BY - HEADROOM)}; and.b32 block, $6, 12;",
        _power_ptx(126 - HEADROOM),
        *(f"mov.f32 sum{each}, 0f00000000;" for each in range(8)),
    ]
    x = "x" if raises_codes else "raised"
    for block in range(4):
        lines.append(f"setp.eq.u32 own, block, {4 * block}; selp.b32 b0, {x}0, 0, own; selp.b32 b1, {x}1, 0, own;")
        for unit in range(2):
            lines += [pair_ptx(number, f"word{4 * unit + block}", f"a{number}") for number in range(4)]
            lines += [multiply_ptx(f"a{each}", f"a{each}", "power", capability) for each in range(4) if raises_codes]
            sums = "{" + ", ".join(f"sum{4 * unit + each}" for each in range(4)) + "}"
            lines.append(
                f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sums}, {{a0, a1, a2, a3}}, {{b0, b1}}, {sums};"
            )
    return "\n".join(lines)


@gluon.constexpr_function
def _accumulate_ptx(format: str, capability: int) -> str:
    """Lanes 0 and 1 keep the first unit's sums, and the others the second's.

    Sums go by feature and then by block, and scales by block and then by feature.
    """
    lines = ["and.b32 block, $6, 2; setp.eq.u32 own, block, 0;"]
    if format == "nvfp4":
        lines += [f"selp.f32 sum{each}, sum{each}, sum{4 + each}, own;" for each in range(4)]
        lines += ["mov.b32 {low, high}, scales;", e4m3_ptx("a0", "low", capability), e4m3_ptx("a1", "high", capability)]
        lines.append("mov.b32 {half0, half2}, a0; mov.b32 {half1, half3}, a1;")
        lines += [f"cvt.f32.f16 factor{each}, half{each};" for each in range(4)]
        for at, other in (0, 1), (2, 3):
            lines.append(f"mul.f32 wide, sum{at}, factor{at}; fma.rn.f32 wide, sum{other}, factor{other}, wide;")
            lines.append(f"fma.rn.f32 ${at // 2}, wide, restore, ${7 + at // 2};")
    else:
        lines.append("and.b32 block, $6, 1; mad.lo.u32 block, block, 0x202, 0x4140; prmt.b32 a0, scales, 0, block;")
        lines.append(mxfp4_factors_ptx("a0", "a1") + "shl.b32 factor0, a0, 16; and.b32 factor2, a0, 0xFFFF0000;")
        for at in 0, 2:
            lines.append(f"@own add.f32 wide, sum{at}, sum{at + 1}; @!own add.f32 wide, sum{at + 4}, sum{at + 5};")
            lines.append(f"mul.f32 wide, wide, restore; fma.rn.f32 ${at // 2}, wide, factor{at}, ${7 + at // 2};")
    return "\n".join(lines)


@gluon.constexpr_function
def step_ptx(threads: int, depth: int, format: str, offset: int, raises_codes: bool, capability: int) -> str:
    """From a thread's three places in the ring ($3 to $5), onto its two features' sums and x's squares.

    $6 is the thread's lane in its warp. An `offset` of -1 means no norm.
    """
    lines = [
        ".reg .b32 word<8>, a<4>, b<2>, x<2>, raised<2>, gain<2>, factor<4>;",
        ".reg .b32 scales, moved, other, block, power, small;",
        ".reg .b16 low, high, half<4>; .reg .f32 sum<8>, wide, restore; .reg .pred own;",
        f"cp.async.wait_group {depth - 1};",
        "ld.shared.v2.b32 {x0, x1}, [$4]; ld.shared.b32 scales, [$5]; mov.f32 $2, $9;",
    ]
    if offset >= 0:
        lines.append(f"ld.shared.v2.b32 {{gain0, gain1}}, [$4 + {12 * threads}];")
    for each in range(2):
        x, gain, raised = f"x{each}", f"gain{each}", f"raised{each}"
        if offset >= 0:
            for widen in f"shl.b32 moved, {x}, 16;", f"and.b32 moved, {x}, 0xFFFF0000;":
                lines.append(f"{widen} mov.b32 wide, moved; fma.rn.f32 $2, wide, wide, $2;")
            lines.append(f"fma.rn.bf16x2 {x}, {x}, {gain}, {x};" if offset else multiply_ptx(x, x, gain, capability))
        lines.append(_raise_ptx(raised, x, capability))
    return (
        "{"
        + "\n".join([*lines, _mma_ptx(threads, raises_codes, capability), _accumulate_ptx(format, capability)])
        + "}"
    )
