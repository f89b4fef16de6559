"""A packed weight to dense bf16, exactly, and so without its tensor scale. A program takes 64 features by 256 of K."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.fragment_ptx import factors_ptx, multiply_ptx, pair_ptx, scale_ptx
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.fragments import UNIT
from nibtile.fp4.params import FP4Operand
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.gluon import thread_numbers
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.warps import as_registers, as_tensor, flattened, upto

_UNITS = gl.constexpr(4)


@gluon.jit
def factors_of(scales: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """From the scale bytes of a pair of features."""
    return gl.inline_asm_elementwise(factors_ptx(CFG.format, CFG.dtype, False, 80), "=r,h", [scales], gl.int32, True, 1)


@gluon.constexpr_function
def _fragment_ptx(format: str, dtype: gl.dtype) -> str:
    lines = [".reg .b32 moved, other; .reg .b16 even, odd; mov.b32 {even, odd}, $5;"]
    for number, factor in enumerate(["even", "odd"] * 2):
        lines += [pair_ptx(number, "$4", f"${number}"), scale_ptx(f"${number}", factor, format, dtype, False, 80)]
    return "{" + "\n".join(lines) + "}"


@gluon.jit
def fragment_of(word: gl.tensor, factors: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """An A fragment, whose rows g and g + 8 are the features 2g and 2g + 1."""
    ptx: gl.constexpr = _fragment_ptx(CFG.format, CFG.dtype)
    return gl.inline_asm_elementwise(ptx, "=&r,=&r,=&r,=&r,r,r", [word, factors], (gl.int32,) * 4, True, 1)


@gluon.jit
def _unit(codes: gl.tensor, scales: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """A thread's four fragments."""
    WORDS: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0])
    offsets = gl.arange(0, 128, gl.SliceLayout(1, WORDS))[:, None] * 4 + gl.arange(0, 4, gl.SliceLayout(0, WORDS))[None]
    words = as_registers(gl.load(codes.to(gl.pointer_type(gl.int32)) + offsets))
    scales = scales.to(gl.pointer_type(gl.int16)) + thread_numbers() // 4 * CFG.blocks
    factors = [factors_of(gl.load(scales + each), CFG) for each in upto(CFG.blocks)]
    return flattened([fragment_of(words[each], factors[each * CFG.blocks // 4], CFG) for each in upto(4)])


@gluon.jit(do_not_specialize=["n", "blocks"])
def _dequantize_fragments_kernel(
    codes: gl.tensor,
    scales: gl.tensor,
    out: gl.tensor,
    n: gl.int32,
    blocks: gl.int32,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """K is so many `blocks` of 16."""
    pdl_wait(PDL)
    units = gl.cdiv(blocks, 4)
    steps = gl.cdiv(units, _UNITS)
    panel, first = (gl.program_id(0) // steps).to(gl.int64), gl.program_id(0) % steps * _UNITS
    pairs: gl.tuple = ()
    for each in gl.static_range(_UNITS):
        unit = panel * units + gl.minimum(first + each, units - 1)
        pairs += _unit(codes + unit * 2048, scales + (unit + panel) * (64 * CFG.blocks), CFG)
    # Axes: pair, lane, 8 of K, the feature of a pair.
    tile = as_tensor(pairs).reshape([32, 4, 8 * _UNITS, 2]).permute(0, 3, 2, 1).reshape([64, 32 * _UNITS])
    LINES: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    tile = gl.convert_layout(tile, LINES)
    if CFG.format == "nvfp4":  # `residual_scale`
        tile = gl.inline_asm_elementwise(
            multiply_ptx("$0", "$1", "$2", 80), "=r,r,r", [tile, 0x43804380], gl.int32, True, 1
        )
    features = panel * 64 + gl.arange(0, 64, gl.SliceLayout(1, LINES))[:, None]
    columns = first * 32 + gl.arange(0, 32 * _UNITS, gl.SliceLayout(0, LINES))[None, :]
    out = out.to(gl.pointer_type(gl.int32)) + features * (8 * blocks) + columns
    gl.store(out, tile, (features < n) & (columns < 8 * blocks))


def dequantize_fragments(weight: FP4Operand, out: Tensor) -> None:
    """Fill a dense `out [N, K]`."""
    (n, k), format = out.shape, weight.format
    config = kernel_config(format=format, dtype=gl.bfloat16, blocks=UNIT // BLOCK_SIZES[format])
    grid = (ceil_div(n, UNIT) * ceil_div(k, UNIT * _UNITS.value),)
    launch(_dequantize_fragments_kernel, grid, weight.codes, weight.scales, out, n, k // 16, config, num_warps=4)
