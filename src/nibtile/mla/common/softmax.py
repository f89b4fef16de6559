"""The online softmax, in base 2."""

import math

import triton
import triton.language as tl

LN_2 = tl.constexpr(math.log(2))


@triton.jit
def online_softmax(
    scores: tl.tensor, values: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in a tile of keys. A row that has seen no key yet must not subtract -inf from -inf."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = tl.where(new_max == -float("inf"), 0.0, new_max)
    probs, rescale = tl.exp2(scores - shift[:, None]), tl.exp2(row_max - shift)
    acc = tl.dot(probs.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_max, row_sum * rescale + tl.sum(probs, 1), acc


@triton.jit
def with_sinks(row_sum: tl.tensor, sinks: "tl.tensor | None", heads: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The softmax's denominator. `shift` was subtracted from its exponents, and may be -inf in a row with no keys."""
    if sinks is not None:
        exponents = tl.load(sinks + heads).to(tl.float32) * (1 / LN_2)
        row_sum += tl.exp2(tl.where(exponents < -3e38, -3e38, exponents) - shift)
    return row_sum
