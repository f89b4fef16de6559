"""The top k of a row of ranks, by radix select with atomics in shared memory. It is written thread by thread.

A thread holds 32 ranks. A row that is longer than a CTA holds goes to a cluster on Hopper, and whatever is still too
long is read again in each round. A round counts 11 bits, of the ranks that match the cut so far, and the search ends
when the cut's bin is needed whole. Every CTA sums the others' counts for itself, which also tells it where its own
keys go in the result. So no order depends on timing, and no distribution of scores can overfill anything.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.common.index_passes import Pass
from nibtile.mla.common.index_schedule import ABSENT, find_queries, index_of, look_up, problem_of, visible_keys
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import at, restored_strides, unspecialized_strides
from nibtile.runtime.kernels.clusters import cluster_acquire, cluster_release, load_from_cta
from nibtile.runtime.kernels.counting import divide
from nibtile.runtime.kernels.gluon import barrier, from_lane, run_ptx, shared_start, special_register
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.warps import (
    lanes_sum,
    load_16_bytes,
    load_shared,
    release_shared,
    reserve_shared,
    store_shared,
    upto,
)

_HELD = gl.constexpr(32)
_BINS = gl.constexpr(2048)
# In bytes of shared memory. Each of three rounds has its bins, and then the sums of each 64 of them.
_ROUND = gl.constexpr(4 * (_BINS.value + 32))
_VERDICT = gl.constexpr(3 * _ROUND.value)
_WARP_SUMS = gl.constexpr(_VERDICT.value + 32)
_STAGING = gl.constexpr(_WARP_SUMS.value + 128)  # the 16-bit number of each key that a warp has chosen

_SET_BIT = gl.constexpr("{.reg .pred yes; mov.b32 $0, $1; setp.gt.u32 yes, $2, $3; @yes or.b32 $0, $0, $4;}")


class Cut(NamedTuple):
    rank: gl.tensor  # the least of its bin
    needed: gl.tensor  # of the bin's keys
    size: gl.tensor  # of the bin
    above_before: gl.tensor  # the keys of higher bins in the CTAs before this one
    size_before: gl.tensor


class Share(NamedTuple):
    """A CTA's blocks of keys."""

    row: gl.tensor
    start: gl.tensor  # of the visible keys
    end: gl.tensor
    first: gl.tensor
    stop: gl.tensor
    ctas: gl.tensor  # that have any
    cta: gl.tensor


@gluon.jit
def _one(PTX: gl.constexpr, operand: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(PTX, "=r,r", [operand], gl.int32, False, 1)


@gluon.jit
def _warp_sum(own: gl.tensor) -> gl.tensor:
    return _one("redux.sync.add.s32 $0, $1, -1;", own)


@gluon.jit
def _count_bits(bits: gl.tensor) -> gl.tensor:
    return _one("popc.b32 $0, $1;", bits)


@gluon.jit
def _running_sum(own: gl.tensor) -> gl.tensor:
    """Over the lanes up to this one."""
    lane = special_register("laneid")
    for bit in gl.static_range(5):
        own += gl.where(lane >= 1 << bit, from_lane(own, lane - (1 << bit)), 0)
    return own


@gluon.jit
def _store(address: gl.tensor, value: gl.tensor, wanted: gl.tensor = True) -> None:
    """Triton would leave a scalar's store to one thread."""
    ptx: gl.constexpr = "{.reg .pred wanted; setp.ne.u32 wanted, $3, 0; @wanted st.global.b32 [$1], $2;}"
    gl.inline_asm_elementwise(ptx, "=r,l,r,r", [address, value, gl.to_tensor(wanted).to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def _load_block(share: gl.tuple, block: gl.tensor) -> gl.tuple:
    """Eight lanes read their eight threads' keys together, four keys each from every thread's."""
    thread = special_register("tid.x")
    first, ranks = block + (thread & -8) * _HELD + (thread & 7) * 4, ()
    for run in gl.static_range(8):
        own = first + run * _HELD
        ranks += load_16_bytes(share.row + own, (own + 3 >= share.start) & (own < share.end))
    if (first < share.start) | ((first < share.end) & (first + 7 * _HELD + 4 > share.end)):
        keys = [first + each // 4 * _HELD + each % 4 for each in upto(_HELD)]
        ranks = [  # type: ignore[assignment]
            gl.where((keys[each] >= share.start) & (keys[each] < share.end), ranks[each], ABSENT)
            for each in upto(_HELD)
        ]
    return ranks


@gluon.jit
def _bits_above(ranks: gl.tuple, bound: gl.tensor) -> gl.tensor:
    """A bit for each of the thread's own 32 adjacent keys. Eight lanes transpose their nibbles."""
    bits, lane = gl.to_tensor(0), special_register("laneid")
    for each in gl.static_range(_HELD):
        operands = [bits, ranks[each], bound, gl.to_tensor(1) << each]
        bits = gl.inline_asm_elementwise(_SET_BIT, "=&r,r,r,r,r", operands, gl.int32, True, 1)
    for step in gl.static_range(3):
        low = gl.to_tensor((0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF)[step])
        theirs, is_high = from_lane(bits, lane ^ 1 << step), lane & 1 << step != 0
        bits = gl.where(is_high, bits & ~low | theirs >> (4 << step) & low, bits & low | theirs << (4 << step) & ~low)
    return bits


@gluon.jit
def _sum_bins(bins: gl.tensor, is_first: gl.tensor) -> None:
    """The first round's first bin has only absent keys, which do not count."""
    thread = special_register("tid.x")
    if thread < _BINS // 8:
        store_shared(bins, (gl.to_tensor(0),), is_first & (thread == 0))
        own, total = load_shared(bins + thread * 32, 4) + load_shared(bins + thread * 32 + 16, 4), gl.to_tensor(0)
        for each in gl.static_range(8):
            total += own[each]
        store_shared(bins + 4 * _BINS + (thread >> 3) * 4, (lanes_sum(total, 0, 3),), thread & 7 == 0)


@gluon.jit
def _counts_at(address: gl.tensor, share: gl.tuple, CLUSTER: gl.constexpr) -> gl.tuple:
    """In all CTAs, and in those before this one."""
    total, before = gl.to_tensor(0), gl.to_tensor(0)
    if CLUSTER == 1:
        total = load_shared(address, 1)[0]
    else:
        counts = [load_from_cta(address, gl.minimum(cta, share.ctas - 1)) for cta in upto(CLUSTER)]
        for cta in gl.static_range(CLUSTER):
            total += gl.where(cta < share.ctas, counts[cta], 0)
            before += gl.where(cta < share.cta, counts[cta], 0)
    return total, before


@gluon.jit
def _skip_lanes(counts: gl.tuple, needed: gl.tensor) -> gl.tuple:
    """The lane in whose count the needed keys run out, or else the last. Also both counts of the lanes before it."""
    skipped = (_running_sum(counts[0]) < needed) & (special_register("laneid") < 31)
    return _warp_sum(skipped.to(gl.int32)), [_warp_sum(gl.where(skipped, each, 0)) for each in counts]


@gluon.jit
def _decide(
    bins: gl.tensor, cut: gl.tuple, lowest: gl.tensor, shift: gl.tensor, share: gl.tuple, CLUSTER: gl.constexpr
) -> None:
    """One warp narrows the cut to 64 bins, to 2 and to 1. Its lanes go from the highest bins down."""
    lane = special_register("laneid")
    skipped, above = _skip_lanes(_counts_at(bins + 4 * (_BINS + 31 - lane), share, CLUSTER), cut.needed)
    needed, before, pair = cut.needed - above[0], cut.above_before + above[1], (31 - skipped) * 64 + (31 - lane) * 2
    low, high = _counts_at(bins + 4 * pair, share, CLUSTER), _counts_at(bins + 4 * pair + 4, share, CLUSTER)
    skipped, above = _skip_lanes((low[0] + high[0], low[1] + high[1]), needed)
    needed, before = needed - above[0], before + above[1]
    in_high = high[0] >= needed
    rank, needed = lowest + (pair + in_high.to(gl.int32) << shift), gl.where(in_high, needed, needed - high[0])
    verdict = rank, needed, gl.where(in_high, high[0], low[0]), gl.where(in_high, before, before + high[1])
    store_shared(shared_start() + _VERDICT, verdict, lane == skipped)
    store_shared(shared_start() + _VERDICT + 16, (gl.where(in_high, high[1], low[1]),), lane == skipped)


@gluon.jit
def _find_cut(share: gl.tuple, k: gl.tensor, CLUSTER: gl.constexpr) -> gl.tuple:
    """Also returns the last block's ranks."""
    BLOCK: gl.constexpr = 32 * gl.num_warps() * _HELD
    thread, zero = special_register("tid.x"), gl.to_tensor(0)
    cut, number, ranks = Cut(zero, k, k + 1, zero, zero), zero, [zero for _ in upto(_HELD)]
    while (number < 3) & (cut.size > cut.needed):
        bins, shift = shared_start() + number * _ROUND, gl.maximum(21 - 11 * number, 0)
        lowest = cut.rank - gl.where(number == 2, _BINS // 2, 0)  # only 10 bits are left, which get the upper bins
        for block in range(share.first, share.stop, BLOCK):
            if (number == 0) | (share.stop - share.first > BLOCK):
                ranks = _load_block(share, block)
            if block + (thread & -32) * _HELD < share.end:
                for each in gl.static_range(_HELD):
                    # Other ranks are counted after the bins, since a condition would become a branch.
                    digit = gl.minimum((ranks[each] - lowest).to(gl.uint32) >> shift.to(gl.uint32), _BINS)
                    _one("red.shared.add.u32 [$1], 1;", bins + digit.to(gl.int32) * 4)
        barrier()
        _sum_bins(bins, number == 0)
        if CLUSTER == 1:
            barrier()
        else:
            cluster_release()
            cluster_acquire()
        if thread < 32:
            _decide(bins, cut, lowest, shift, share, CLUSTER)
        barrier()
        cut = Cut(*(load_shared(shared_start() + _VERDICT, 4) + load_shared(shared_start() + _VERDICT + 16, 1)))
        number += 1
    return cut, ranks


@gluon.jit
def _cta_sums(own: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Over the threads before this one, and over all."""
    warp, lane, sums = special_register("tid.x") >> 5, special_register("laneid"), shared_start() + _WARP_SUMS
    running = _running_sum(own)
    store_shared(sums + 4 * warp, (running,), lane == 31)
    barrier()
    of_warp = gl.where(lane < gl.num_warps(), load_shared(sums + 4 * lane, 1)[0], 0)
    return _warp_sum(gl.where(lane < warp, of_warp, 0)) + running - own, _warp_sum(of_warp)


@gluon.jit
def _write_keys(
    problem: gl.tuple,
    request: gl.tensor,
    first: gl.tensor,
    chosen: gl.tensor,
    place: gl.tensor,
    out: gl.tuple,
    CFG: gl.constexpr,
) -> None:
    """The `chosen` of a thread's keys go to `place` on. A warp lists them in shared memory, to store whole lines."""
    lane, staging = (
        special_register("laneid"),
        shared_start() + _STAGING + (special_register("tid.x") & -32) * _HELD * 2,
    )
    origin, end = from_lane(place, 0), place + _count_bits(chosen)
    count, listed = from_lane(end, 31) - origin, staging + 2 * (end - origin)
    while chosen != 0:
        bit, listed = _one("bfind.u32 $0, $1;", chosen), listed - 2
        gl.inline_asm_elementwise("st.shared.u16 [$1], $2;", "=r,r,r", [listed, lane * _HELD + bit], gl.int32, False, 1)
        chosen ^= 1 << bit
    run_ptx("bar.warp.sync -1;")
    for start in range(lane, count, 128):
        wanted = [start + 32 * each < count for each in upto(4)]
        numbers = [_one("ld.shared.u16 $0, [$1];", staging + 2 * (start + 32 * each & 1023)) for each in upto(4)]
        keys = [first - lane * _HELD + each for each in numbers]
        entries = [look_up(problem, request, keys[each], wanted[each], CFG) for each in upto(4)]
        for each in gl.static_range(4):
            index = index_of(problem, request, keys[each], entries[each], CFG)
            _store(out[0] + (origin + start + 32 * each) * out[1], index, wanted[each])


@gluon.jit
def _write_chosen(
    problem: gl.tuple, request: gl.tensor, share: gl.tuple, found: gl.tuple, out: gl.tuple, CFG: gl.constexpr
) -> gl.tensor:
    """Returns how many keys this CTA and those before it chose. Of tied keys, the first are."""
    BLOCK: gl.constexpr = 32 * gl.num_warps() * _HELD
    cut, ranks = found
    has_ties = cut.size > cut.needed
    bound = gl.where(has_ties | (cut.rank == ABSENT), cut.rank, cut.rank - 1)
    above = cut.above_before + gl.where(has_ties, 0, cut.size_before)
    ties = gl.where(has_ties, cut.size_before, 0)
    for block in range(share.first, share.stop, BLOCK):
        first = block + special_register("tid.x") * _HELD
        if share.stop - share.first > BLOCK:
            ranks = _load_block(share, block)
            barrier()  # the last block's sums have been read
        chosen, tied = _bits_above(ranks, bound), gl.to_tensor(0)
        if has_ties:
            tied = _bits_above(ranks, bound - 1) & ~chosen
        before, total = _cta_sums(_count_bits(chosen) | _count_bits(tied) << 16)
        ties_before = ties + (before >> 16)
        for _ in range(gl.minimum(_count_bits(tied), cut.needed - ties_before)):
            chosen, tied = chosen | tied & -tied, tied & tied - 1
        place = above + (before & 0xFFFF) + gl.minimum(ties_before, cut.needed)
        _write_keys(problem, request, first, chosen, place, out, CFG)
        above, ties = above + (total & 0xFFFF), ties + (total >> 16)
    return above + gl.minimum(ties, cut.needed)


@gluon.jit(do_not_specialize=["k", "queries"])
def radix_select_kernel(
    ranks: gl.tensor,
    out: gl.tuple,
    tensors: gl.tuple,
    sizes: gl.tuple,
    k: gl.tensor,
    queries: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
    CLUSTER: gl.constexpr = 1,
) -> None:
    THREADS: gl.constexpr = 32 * gl.num_warps()
    BLOCK: gl.constexpr = THREADS * _HELD
    reserved, thread, zero = (
        reserve_shared(max(_STAGING + 2 * BLOCK, CFG.least_shared)),
        special_register("tid.x"),
        gl.to_tensor(0),
    )
    for first in gl.static_range(0, _VERDICT, 16 * THREADS):
        store_shared(shared_start() + first + 16 * thread, (zero,) * 4, first + 16 * thread < _VERDICT)
    barrier()
    problem, out = problem_of(tensors, sizes, CFG), restored_strides(out)
    number, cta = divide(special_register("ctaid.x"), CLUSTER), special_register("ctaid.x") & CLUSTER - 1
    tile = find_queries(problem, divide(number, queries), queries, CFG)
    query = tile.first + number - divide(number, queries) * queries
    start, end = visible_keys(problem, tile, query, CFG)
    blocks = gl.maximum(divide(gl.maximum(end - (start & -_HELD), 0) + BLOCK - 1, BLOCK), 1)
    each = divide(blocks + CLUSTER - 1, CLUSTER)
    ctas, begin = divide(blocks + each - 1, each), (start & -_HELD) + cta * each * BLOCK
    pdl_wait(PDL)  # only for the ranks: the scoring kernel has waited for all else before it let this one start
    if (query < tile.end) & (cta < ctas):  # a cluster's barrier does not wait for CTAs that have ended
        stop = begin + gl.minimum(each, blocks - cta * each) * BLOCK
        share = Share(ranks + number.to(gl.int64) * problem.width, start, end, begin, stop, ctas, cta)
        found = _find_cut(share, k, CLUSTER)
        if CLUSTER > 1:
            cluster_release()
        row, stride = at(out, (tile.batch, query)), out.strides[2].to(gl.int64)
        written = _write_chosen(problem, tile.request, share, found, (row, stride), CFG)
        for place in range(gl.where(cta == ctas - 1, written + thread, k), k, THREADS):
            _store(row + place * stride, zero - 1)
        if CLUSTER > 1:  # the others have read its bins
            cluster_acquire()
    release_shared(reserved)


def select(each: Pass) -> None:
    (rows, width), out = each.ranks.shape, each.params.out
    gpu = gpu_of(out.device)
    most_ctas = 8 if gpu.capability == 90 else 1
    warps = 8 if width <= (most_ctas if rows > gpu.num_sms else 1) * 256 * _HELD.value else 16
    ctas = tile_for(ceil_div(width, 32 * warps * _HELD.value), 1, most_ctas)
    # Few CTAs would pile up on the SMs that the scoring kernel leaves first. Only one of this size fits.
    least_shared = gpu.shared_bytes // 2 + 1024 if rows * ctas <= gpu.num_sms else 0
    launch(
        radix_select_kernel,
        (rows,),
        *(each.ranks, unspecialized_strides(out), each.tensors, each.sizes, out.shape[2], each.config.given["queries"]),
        each.config.replace(least_shared=least_shared, queries=None),  # which spares a variant for each size
        num_warps=warps,
        maxnreg=64,
        **({"CLUSTER": ctas} if ctas > 1 else {}),
    )
