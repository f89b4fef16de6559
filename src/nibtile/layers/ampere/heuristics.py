"""Tilings for `fp4_gemv.py`."""

from nibtile.layers.triton.gemv import Gemv
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div, tile_for

_ROUND_STEPS = 0.5  # what a round costs beside its steps


def warps_and_depth(call: Gemv, gpu: Gpu) -> tuple[int, int]:
    """The warps of a CTA, and the steps that it has in flight. Timed in whole steps, where kernels share the SMs."""
    if call.tokens > 2:  # CTAs as small as still fill the GPU, so that the last wave leaves no SM idle
        warps = 2 if len(call.out) * call.out.shape[1] // 16 >= 20 * gpu.num_sms else 4
        if call.mode == "summed" and call.matrices[0].k > 512:  # rounds would only add instructions
            warps = max(warps, min(call.parts, 8))
        return warps, 4 if warps == 2 or call.mode == "summed" else 2
    if call.ids is not None:
        depth = 2 if call.norm is None and call.residual is None else 4  # `fp4.moe` alone, or a part of a step
        return 16 if call.mode == "summed" else 8, depth
    if call.matrices[0].k > 8192:  # few CTAs, each with much to read
        return 8, 8
    if call.mode == "gated" and call.out.shape[1] > 32 * gpu.num_sms:  # several waves
        return 4, 8
    return 8, 2  # It is soon done, and leaves the next kernels room to start.


def parts_and_splits(call: Gemv, warps: int, pieces: int) -> tuple[int, int]:
    """A CTA's parts, and the warps among which each splits the `pieces` of K."""

    def splits(parts: int) -> int:
        return tile_for(pieces, 1, max(1, warps // parts))

    def turns(parts: int) -> float:
        return ceil_div(call.choices, parts) * (ceil_div(pieces, splits(parts)) + _ROUND_STEPS)

    parts = call.parts
    if call.mode == "summed":
        parts = min((2**each for each in range(min(warps, parts).bit_length())), key=turns)
    return parts, splits(parts)
