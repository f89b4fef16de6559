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
