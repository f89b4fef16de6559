"""The online softmax of a warpgroup whose threads hold whole rows of scores, at one FMA a score.

An FMA does not round `score * scale`, but the maximum that it subtracts is rounded. So the largest exponent is not 0
but that rounding's error, which cancels in the result while it is small, and for huge scores overflows. A row whose
scaled maximum reaches `_HUGE` therefore takes the next power of two as its scale, and then nothing rounds. Its largest
scores are equal or about 4 apart in the exponent, so the other scale changes its weights no more than float32 did.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.tiers.hopper.epilogue import LEAST, quick_log2

_HUGE = gl.constexpr(2.0**26)


class Scales(NamedTuple):
    """To the base 2. The last two are scores, before any scale."""

    true: gl.tensor
    exact: gl.tensor
    huge: gl.tensor
    least: gl.tensor  # where a running maximum starts


@gluon.jit
def scales_for(log2_scale: gl.tensor) -> gl.tuple:
    exact = ((log2_scale.to(gl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(gl.float32, bitcast=True)
    return Scales(log2_scale, exact, _HUGE / log2_scale, LEAST / gl.maximum(exact, 1.0))


@gluon.jit
def _scale_at(maxima: gl.tensor, scales: gl.tuple) -> gl.tensor:
    """The exact scale is no smaller, so a scaled maximum never falls."""
    return gl.where(gl.abs(maxima) < scales.huge, scales.true, scales.exact)


@gluon.jit
def _shift(maxima: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """Rounded alike wherever it is used: no FMA may take this product in."""
    return gl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [maxima, scale], gl.float32, True, 1)


@gluon.jit
def online_softmax(scores: gl.tensor, row_max: gl.tensor, scales: gl.tuple) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A tile's weights, the factors that rescale the earlier ones, and the new maximum."""
    old_shift = _shift(row_max, _scale_at(row_max, scales))
    in_eights = gl.max(scores.reshape([scores.shape[0], scores.shape[1] // 8, 8]), 1)  # two short chains, not one long
    new_max = gl.maximum(row_max, gl.convert_layout(gl.max(in_eights, 1), row_max.type.layout, True))
    scale = _scale_at(new_max, scales)
    shift = _shift(new_max, scale)
    return gl.exp2(scores * scale[:, None] - shift[:, None]), gl.exp2(old_shift - shift), new_max


@gluon.jit
def log_sum_exp(row_max: gl.tensor, row_sum: gl.tensor, scales: gl.tuple) -> gl.tensor:
    """The log-sum-exp in base 2."""
    return _shift(row_max, scales.true) + quick_log2(row_sum)
