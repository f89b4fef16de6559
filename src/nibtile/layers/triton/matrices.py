"""Several matrices as one launch's arguments. They stay where they are, and each program picks its own."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nibtile.layers.params import Matrix
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.minifloats import e4m3_values


def pointers_of(matrices: Sequence[Matrix]) -> list[tuple[Tensor, ...] | None]:
    """Of the data, the block scales, the tensor scales and the biases."""
    return [None if each[0] is None else each for each in list(zip(*matrices, strict=True))[:4]]


def sizes_of(matrices: Sequence[Matrix], block_n: int) -> dict[str, Any]:
    """For a `CFG`. The matrices' tiles and result columns follow each other."""

    def strides(field: str, axis: int) -> tuple[int, ...]:
        tensors = [getattr(each, field) for each in matrices]
        axes = 3 if field in ("data", "scales") else 2
        return tuple(0 if each is None else (0, *each.stride())[-axes:][axis] for each in tensors)

    fields = "data", "factor", "bias", *["scales"] * bool(matrices[0].group)
    sizes = tuple(each.n for each in matrices)
    *starts, tiles = accumulate((ceil_div(each, block_n) for each in sizes), initial=0)
    return {
        **{"k": matrices[0].k, "block_n": block_n, "sizes": sizes, "starts": tuple(starts), "tiles": tiles},
        **{"columns": tuple(accumulate(sizes[:-1], initial=0)), "firsts": tuple(each.first for each in matrices)},
        **{f"{field}_by_expert": strides(field, 0) for field in fields},
        **{f"{field}_by_feature": strides(field, 1) for field in fields},
        "is_amd": gpu_of(matrices[0].data.device).is_amd,
        "group": matrices[0].group,
        "data_by_k": matrices[0].data.stride(-1),
    }


@triton.jit
def pick(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    chosen = values[0]
    for each in tl.static_range(1, len(values)):
        chosen = tl.where(index == each, values[each], chosen)
    return chosen


@triton.jit
def pick_pointer(pointers: tl.tuple, index: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """AMD's compiler aborts on a choice between pointers. One between integers loses their known alignment."""
    if len(pointers) == 1 or not CFG.is_amd:
        return pick(pointers, index)
    else:
        addresses: tl.tuple = ()
        for each in tl.static_range(len(pointers)):
            addresses += (pointers[each].to(tl.int64),)
        return pick(addresses, index).to(pointers[0].dtype)


@triton.jit
def find_matrix(tile: tl.tensor, CFG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which one a tile is of, and its first feature there."""
    index = tile * 0
    for each in tl.static_range(1, len(CFG.starts)):
        index += (tile >= CFG.starts[each]).to(tl.int32)
    return index, (tile - pick(CFG.starts, index)) * CFG.block_n


@triton.jit
def load_by_feature(
    vectors: "tl.tuple | None",
    by_expert: tl.tuple,
    by_feature: tl.tuple,
    index: tl.tensor,
    expert: tl.tensor,
    features: tl.tensor,
    inside: tl.tensor,
    otherwise: tl.constexpr,
    CFG: tl.constexpr,
) -> tl.tensor:
    """Tensor scales or biases."""
    if vectors is None:
        return otherwise
    else:
        offsets = expert * pick(by_expert, index) + features * pick(by_feature, index)
        return tl.load(pick_pointer(vectors, index, CFG) + offsets, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def scale_rows(
    scales: "tl.tuple | None", index: tl.tensor, expert: tl.tensor, features: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    """Where the features' FP8 scales start."""
    if scales is None:
        return 0
    else:
        first = pick_pointer(scales, index, CFG) + expert.to(tl.int64) * pick(CFG.scales_by_expert, index)
        return first + features.to(tl.int64) * pick(CFG.scales_by_feature, index)


@triton.jit
def widened(data: tl.tensor, CAPABILITY: tl.constexpr) -> tl.tensor:
    """E4M3 codes as float16, and dense values as they are."""
    if data.dtype != tl.uint8:
        return data
    else:
        return e4m3_values(data, CAPABILITY)
