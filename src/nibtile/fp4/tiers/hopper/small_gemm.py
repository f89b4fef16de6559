"""Quantise bf16 rows to MXFP4 and multiply them by an MXFP4 weight that is not packed, in one short kernel.

A small GEMM is over before `gemm.py`'s pipeline has filled. Here operands go from memory straight to the
registers of `mma.sync`. The order of K is free as long as both operands share it, so a thread takes one whole block
of each: it needs no other thread to quantise the one or to dequantise the other. A warp thus takes 128 of K at a time,
and a CTA's warps share out K. Every tile of features quantises the rows again, which is why this suits only small
GEMMs. `heuristics.small_tiling` has the sizes.

Tensors have the axes `[warp, row or feature, K]`.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from nibtile.fp4.common.dequantize import dequantize_ptx, e8m0_bits
from nibtile.fp4.common.epilogue import Epilogue, epilogue
from nibtile.fp4.common.mxfp4_ptx import SCALE_PTX, clamp_ptx, round_ptx
from nibtile.fp4.common.operand import as_vector, scale_offsets, word_offsets
from nibtile.fp4.tiers.hopper.heuristics import SmallTiling
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import Strided
from nibtile.runtime.kernels.gluon import prefetch
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


def _quantize_ptx() -> str:
    """A block's 16 pairs ($16 on) to the values that they round to."""
    lines = [
        ".reg .b32 most, half; mov.b32 most, $16;",
        *(f"max.NaN.xorsign.abs.bf16x2 most, most, ${16 + pair};" for pair in range(1, 16)),
        "and.b32 half, most, 0x7FFF; bfe.u32 most, most, 16, 15; max.u32 most, most, half;",
        SCALE_PTX,
        *(round_ptx(f"${pair}", f"${16 + pair}") for pair in range(16)),
        "setp.ne.u32 finite, most, 0x7E80; @finite bra IN_RANGE;",
        *(clamp_ptx(f"${pair}") for pair in range(16)),
        "IN_RANGE:",
    ]
    return "{" + "\n".join(lines) + "}"


_QUANTIZE, _QUANTIZE_TYPES = gl.constexpr(_quantize_ptx()), gl.constexpr(",".join(["=r"] * 16 + ["r"] * 16))


@gluon.jit
def _indices(first: gl.tensor, count: gl.tensor, TILE: gl.constexpr, EACH: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Rows, of which the last stands in for those past it, and the first step's columns, at EACH to a block."""
    WARPS: gl.constexpr = gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, EACH], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    warps = gl.arange(0, WARPS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    offs_m = gl.arange(0, TILE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    columns = gl.arange(0, 4 * EACH, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return gl.minimum(first + offs_m, count - 1), warps * (4 * EACH) + columns


@gluon.jit
def _dequantize(words: gl.tensor, scales: gl.tensor) -> gl.tensor:
    factors = (e8m0_bits(scales) >> 16).to(gl.int16)
    factors = gl.join(gl.join(factors, factors), gl.join(factors, factors)).reshape(words.shape)
    factors = gl.convert_layout(factors, words.type.layout, assert_trivial=True)
    v0, v1, v2, v3, v4, v5, v6, v7 = gl.inline_asm_elementwise(
        dequantize_ptx("mxfp4", gl.bfloat16), "=h,=h,=h,=h,=h,=h,=h,=h,r,h", [words, factors], (gl.int16,) * 8, True, 1
    )
    values = gl.join(gl.join(gl.join(v0, v4), gl.join(v2, v6)), gl.join(gl.join(v1, v5), gl.join(v3, v7)))
    return values.to(gl.bfloat16, bitcast=True)


@gluon.jit
def _in_turn(values: gl.tensor) -> gl.tensor:
    """The instruction takes a pair from each of four threads in turn."""
    WARPS: gl.constexpr = values.shape[0]
    TILE: gl.constexpr = values.shape[1]
    return values.reshape([WARPS, TILE, 4, 16, 2]).permute(0, 1, 3, 2, 4).reshape([WARPS, TILE, 128])


@gluon.jit(do_not_specialize=["m", "n", "blocks", "a_stride"])
def _small_gemm_kernel(
    a: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    args: gl.tuple,
    a_stride: gl.int64,
    m: gl.tensor,
    n: gl.tensor,
    blocks: gl.tensor,
    LAYOUT: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    m_tiles = gl.cdiv(m, BLOCK_M)
    m_start, n_start = gl.program_id(0) % m_tiles * BLOCK_M, gl.program_id(0) // m_tiles * BLOCK_N
    offs_m, columns = _indices(m_start, m, BLOCK_M, 32)
    a += offs_m.to(gl.int64) * (a_stride * 8) + columns
    offs_n, word = _indices(n_start, n, BLOCK_N, 4)
    codes = codes.to(gl.pointer_type(gl.int32)) + word_offsets(offs_n, word // 4 * 4, blocks * 4, LAYOUT) + word % 4
    codes = gl.max_contiguous(gl.multiple_of(codes, [16, 16, 16]), [1, 1, 4])
    offs_n, block = _indices(n_start, n, BLOCK_N, 1)
    scales += scale_offsets(offs_n, block, blocks, LAYOUT)
    # How far on the next block's words and scale are. A step takes a multiple of eight blocks.
    WORDS_ON: gl.constexpr = 64 if LAYOUT == "aiter" else 4
    SCALES_ON: gl.constexpr = 32 if LAYOUT == "aiter" else 1

    # The kernel in front may still write the weight. Its writes reach L2, so that can be filled meanwhile.
    if m_start == 0:
        for done in range(0, blocks, 4 * WARPS):
            prefetch(codes + done * WORDS_ON, word // 4 < blocks - done, 4)
            prefetch(scales + done * SCALES_ON, block < blocks - done, 1)
    pdl_wait(PDL)

    ACC: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    acc = gl.zeros([WARPS, BLOCK_N, BLOCK_M], gl.float32, ACC)
    for done in range(0, blocks, 4 * WARPS):
        x = gl.load(a + done * 32, mask=columns // 32 < blocks - done, other=0.0)
        words = gl.load(codes + done * WORDS_ON, mask=word // 4 < blocks - done, other=0)
        factors = gl.load(scales + done * SCALES_ON, mask=block < blocks - done, other=0)
        x = gl.inline_asm_elementwise(_QUANTIZE, _QUANTIZE_TYPES, [x], gl.bfloat16, is_pure=True, pack=32)
        x = gl.convert_layout(_in_turn(x).permute(0, 2, 1), gl.DotOperandLayout(1, ACC, 2), assert_trivial=True)
        values = gl.convert_layout(_in_turn(_dequantize(words, factors)), gl.DotOperandLayout(0, ACC, 2), True)
        acc = mma_v2(values, x, acc)

    LANES: gl.constexpr = min(BLOCK_N, 32)
    ALL_WARPS: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, LANES, 32 // LANES], [1, 1, WARPS], [1, 2, 0])
    acc = gl.sum(gl.convert_layout(acc, ALL_WARPS), 0)
    offs_n = n_start + gl.arange(0, BLOCK_N, gl.SliceLayout(1, acc.type.layout))[:, None]
    offs_m = m_start + gl.arange(0, BLOCK_M, gl.SliceLayout(0, acc.type.layout))[None, :]
    epilogue(acc, args, 0, offs_m, offs_n, m, n)


def small_gemm(
    x: Tensor, codes: Tensor, scales: Tensor, layout: str, bias: Tensor | None, out: Tensor, tiling: SmallTiling
) -> None:
    """Fill `out [M, N]`, from `x [M, K]` in aligned rows and a dense, aligned weight."""
    m, n = out.shape
    launch(
        _small_gemm_kernel,
        (ceil_div(m, tiling.block_m) * ceil_div(n, tiling.block_n),),
        *(x, codes, scales, Epilogue(Strided(out, (0, *out.stride())), None, None, as_vector(bias))),
        *(x.stride(0) // 8, m, n),
        blocks=x.shape[1] // 32,
        LAYOUT=layout,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        num_warps=tiling.warps,
    )
