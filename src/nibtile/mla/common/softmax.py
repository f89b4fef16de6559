"""The online softmax, in base 2."""

import math

import triton
import triton.language as tl

LN_2 = tl.constexpr(math.log(2))


@triton.jit
def weigh(
    scores: tl.tensor, values: tl.tensor, running_max: tl.tensor, total: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in a tile of keys. A row that has seen no key yet must not subtract -inf from -inf."""
    new_max = tl.maximum(running_max, tl.max(scores, 1))
    shift = tl.where(new_max == -float("inf"), 0.0, new_max)
    weights, shrink = tl.exp2(scores - shift[:, None]), tl.exp2(running_max - shift)
    sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")
    return new_max, total * shrink + tl.sum(weights, 1), sums
