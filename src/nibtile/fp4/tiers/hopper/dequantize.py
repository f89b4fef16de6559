"""From a stage's codes and scales in shared memory to wgmma's register operand, 64 features by 64 of K.

Tensors here have the axes `[pair, lane, ...]`: the first two number a warpgroup's threads, and the others a thread's
registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.fragment_ptx import factors_ptx, pair_ptx, scale_ptx
from nibtile.runtime.kernels.arguments import KernelConfig

THREADS = gl.constexpr(gl.BlockedLayout([1, 1, 4], [8, 4, 1], [4, 1, 1], [2, 1, 0]))
_THREADS_2 = gl.constexpr(gl.BlockedLayout([1, 1, 2], [8, 4, 1], [4, 1, 1], [2, 1, 0]))
_ONE_EACH = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))


@gluon.constexpr_function
def with_folding(config: KernelConfig, folds: bool) -> KernelConfig:
    """A code is read times 2^-126. An MXFP4 scale of at most 2 can fold that in, which saves a multiplication."""
    return config.replace(folds=folds)


@gluon.constexpr_function
def _values_ptx(format: str, dtype: gl.dtype, packed: bool, folds: bool, halves: str) -> str:
    """A word ($8) to four pairs of values. `halves` says which of the two factors ($9) even and odd pairs take."""
    lines = [".reg .b32 pair, moved, other; .reg .b16 low, high; mov.b32 {low, high}, $9;"]
    for number in range(4):
        if packed:
            lines.append(pair_ptx(number, "$8", "pair"))
        else:  # nibbles `number` and `number + 4`: one multiplication copies each to both of its places
            lines.append(f"shr.u32 pair, $8, {number // 2 * 8}; and.b32 pair, pair, {0x000F000F << number % 2 * 4};")
            lines.append(f"mul.lo.u32 pair, pair, {0x1040 >> number % 2 * 4}; and.b32 pair, pair, 0x81C081C0;")
        lines.append(scale_ptx("pair", halves.split()[number % 2], format, dtype, folds, 90))
        lines.append(f"mov.b32 {{${2 * number}, ${2 * number + 1}}}, pair;")
    return "{" + "\n".join(lines) + "}"


@gluon.jit
def _factors(scales: gl.tensor, LAYOUT: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """From two scale bytes a thread, `[1, 128]`, to a pair of factors, `[32, 4, 1]`."""
    ptx: gl.constexpr = factors_ptx(CFG.format, CFG.dtype, CFG.folds)
    factors = gl.inline_asm_elementwise(ptx, "=r,h", [scales], gl.int32, is_pure=True, pack=1)
    return gl.convert_layout(factors.reshape([32, 4, 1]), LAYOUT, assert_trivial=True)


@gluon.jit
def _values(words: gl.tensor, factors: gl.tensor, HALVES: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """Adds three axes to those of `words`: the half of a pair, then the low and the high bit of the pair's number."""
    ptx: gl.constexpr = _values_ptx(CFG.format, CFG.dtype, CFG.packed, CFG.folds, HALVES)
    v0, v1, v2, v3, v4, v5, v6, v7 = gl.inline_asm_elementwise(
        ptx, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, factors], (gl.int16,) * 8, is_pure=True, pack=1
    )
    values = gl.join(gl.join(gl.join(v0, v1), gl.join(v2, v3)), gl.join(gl.join(v4, v5), gl.join(v6, v7)))
    return values.to(CFG.dtype, bitcast=True)


@gluon.jit
def _read_words(codes: gl.shared_memory_descriptor, unit: gl.constexpr) -> gl.tensor:
    words = codes.slice(unit, 1).load(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))
    return gl.convert_layout(words.reshape([32, 4, 4]), THREADS, assert_trivial=True)


@gluon.jit
def read_fragments(
    codes: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    unit: gl.constexpr,
    multipliers: gl.tensor,
    CFG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A thread's four words, and their factors. A pair's four lanes need the same: each makes one, and they swap.

    FP8 takes the `multipliers` of `feature_scales.py`.
    """
    lanes = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(0, THREADS)))[None, :][None, :, :]
    if CFG.format == "nvfp4":
        own = scales.slice(unit, 1).load(_ONE_EACH)
    else:
        TWICE: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 16, 2], [1, 4, 1], [2, 1, 0])
        own = scales.slice(unit, 1).load(gl.SliceLayout(2, TWICE))[:, :, None].broadcast_to([1, 64, 2])
        lanes &= 2
    own = _factors(own, THREADS, CFG)
    if CFG.fp8:
        own = gl.inline_asm_elementwise("mul.bf16x2 $0, $1, $2;", "=r,r,r", [own, multipliers], gl.int32, True, 1)
    ptx: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"
    factors = gl.inline_asm_elementwise(ptx, "=r,r,r", [own, lanes], gl.int32, True, 1)
    return _read_words(codes, unit), factors


@gluon.jit
def dequantize_fragments(words: gl.tensor, factors: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """Row `16 * warp + 8 * h + i` of the result is the warp's feature `2 * i + h`."""
    values = _values(words, factors, "low high", CFG)
    # Axes: warp, i, lane, 16 of K, half, h, 8 of K.
    return values.reshape([4, 8, 4, 4, 2, 2, 2]).permute(0, 5, 1, 3, 6, 2, 4).reshape([64, 64])


@gluon.jit
def _half(words: gl.tensor, SECOND: gl.constexpr) -> gl.tensor:
    halves = words.reshape([32, 4, 2, 2]).permute(0, 1, 3, 2).split()
    return gl.convert_layout(halves[SECOND], _THREADS_2, assert_trivial=True)


@gluon.jit
def read_rows(
    codes: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    unit: gl.constexpr,
    scale_bytes: gl.tensor,
    CFG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Of a weight that is not packed: two words of each of a thread's features, and their factors.

    Two units together hold 32 consecutive codes of both features. Each scale came in the aligned word around it.
    """
    FIRST: gl.constexpr = unit // 2 * 2
    if CFG.format == "nvfp4":
        scale_bytes += unit % 2
    around = scales.slice(FIRST, 1).load(_ONE_EACH), scales.slice(FIRST + 1, 1).load(_ONE_EACH)
    return rows_unit((_read_words(codes, FIRST), _read_words(codes, FIRST + 1)), around, scale_bytes, unit % 2, CFG)


@gluon.jit
def rows_unit(
    words: gl.tuple, scales: gl.tuple, scale_bytes: gl.tensor, SECOND: gl.constexpr, CFG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """For `dequantize_rows`, from each feature's four words and the word that holds its scale."""
    operands = [scales[0], scales[1], scale_bytes * 0x11 + 0x40]
    pair = gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.int32, is_pure=True, pack=1)
    return _half(words[0], SECOND), _half(words[1], SECOND), _factors(pair.to(gl.int16), _THREADS_2, CFG)


@gluon.jit
def scale_bytes_in_words(panel: gl.tensor, unit: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """For `read_rows`: which byte of its word a thread's first scale is. `unit` counts along all of K, in slice 0."""
    thread = gl.arange(0, 128, gl.SliceLayout(0, _ONE_EACH))[None, :]
    if CFG.layout == "aiter":
        warp, WARPS = thread // 32, 4 // CFG.slices
        return (unit + warp // WARPS * CFG.units) // 2 % 2 * 2 + (panel + warp % WARPS) % 2
    elif CFG.format == "mxfp4":
        return thread % 4
    else:
        return thread % 2 * 2


@gluon.jit
def dequantize_rows(even: gl.tensor, odd: gl.tensor, factors: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """Rows as in `dequantize_fragments`. Columns are in the order of `common/dense_rows.py`."""
    values = gl.join(_values(even, factors, "low low", CFG), _values(odd, factors, "high high", CFG))
    # Axes: warp, i, lane, word, half, the low and the high bit of the pair's number, h.
    return values.reshape([4, 8, 4, 2, 2, 2, 2, 2]).permute(0, 7, 1, 3, 6, 5, 2, 4).reshape([64, 64])
