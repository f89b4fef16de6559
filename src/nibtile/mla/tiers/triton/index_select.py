"""The top k of a row of ranks, by radix select. A program reads its row five times: once a byte, and once to write."""

import triton
import triton.language as tl

from nibtile.mla.common.index_passes import Pass
from nibtile.mla.common.index_schedule import ABSENT, find_queries, index_of, look_up, problem_of, visible_keys
from nibtile.runtime.kernels.arguments import at, restored_strides, unspecialized_strides
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_BLOCK = tl.constexpr(2048)


@triton.jit
def _load(row: tl.tensor, keys: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(row + keys, keys < end, ABSENT).to(tl.uint32, bitcast=True)


@triton.jit
def _find_cut(row: tl.tensor, start: tl.tensor, end: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The k-th rank, and how many keys of that rank are among the top k."""
    cut, needed, bins = tl.cast(0, tl.uint32), k, tl.arange(0, 256)
    for shift in range(24, -8, -8):
        counts = tl.zeros([256], tl.int32)
        for first in range(start, end, _BLOCK):
            digits = (_load(row, first + tl.arange(0, _BLOCK), end) ^ cut) >> tl.cast(shift, tl.uint32)
            counts += tl.histogram((digits & 255).to(tl.int32), 256, digits < 256)
        digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= needed, bins, 0), 0)
        needed -= tl.sum(tl.where(bins > digit, counts, 0), 0)
        cut |= (digit << shift).to(tl.uint32, bitcast=True)
    return cut, needed


@triton.jit(do_not_specialize=["k"])
def _index_select_kernel(
    ranks: tl.tensor,
    out: tl.tuple,
    tensors: tl.tuple,
    sizes: tl.tuple,
    k: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    problem, out = problem_of(tensors, sizes, CFG), restored_strides(out)
    tile = find_queries(problem, tl.program_id(0) // CFG.queries, CFG.queries, CFG)
    query, row = tile.first + tl.program_id(0) % CFG.queries, ranks + tl.program_id(0).to(tl.int64) * problem.width
    if query >= tile.end:
        return
    start, end = visible_keys(problem, tile, query, CFG)
    cut, needed = _find_cut(row, start, end, k)

    written, steps = 0, tl.arange(0, _BLOCK)
    for first in range(start, end, _BLOCK):
        own = _load(row, first + steps, end)
        tied = ((own == cut) & (own != ABSENT)).to(tl.int32)
        chosen = (own > cut) | ((tied != 0) & (tl.cumsum(tied, 0) <= needed))
        entries = look_up(problem, tile.request, first + steps, chosen, CFG)
        places = written + tl.cumsum(chosen.to(tl.int32), 0) - 1
        indices = index_of(problem, tile.request, first + steps, entries, CFG)
        tl.store(at(out, (tile.batch, query, places)), indices, chosen & (places < k))
        written, needed = written + tl.sum(chosen.to(tl.int32), 0), needed - tl.sum(tied, 0)
    for first in range(written, k, _BLOCK):
        tl.store(at(out, (tile.batch, query, first + steps)), -1, first + steps < k)


def select(each: Pass) -> None:
    out = each.params.out
    arguments = each.ranks, unspecialized_strides(out), each.tensors, each.sizes, out.shape[2], each.config
    launch(_index_select_kernel, (len(each.ranks),), *arguments, num_warps=8)
