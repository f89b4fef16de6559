"""Merge what `partials` describes.

The n programs that shared some rows each merge an nth of them. So a slot's share is as much to read whether two teams
shared a request or all of them did. A merging program takes that share of 16 rows. A thread adds up four sharers' runs
of 8 features, and as many threads as it takes to cover them all then pool their sums.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.mla.common.softmax import LN_2
from nibtile.mla.tiers.hopper.epilogue import LEAST, Results, normalized, quick_log2, row_addresses
from nibtile.mla.tiers.hopper.partials import await_records, pair_of, read_record, sums_of

BAND = gl.constexpr(16)  # rows
WARPS = gl.constexpr(8)
_THREADS = gl.constexpr(32 * WARPS.value)
_RUNS = gl.constexpr(gl.BlockedLayout([1, 8], [32, 1], [WARPS.value, 1], [1, 0]))  # one a thread
_AT_ONCE = gl.constexpr(4)
_SHUFFLE = gl.constexpr("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;")


@gluon.jit
def _pool(values: gl.tensor, bits: gl.tensor, LARGEST: gl.constexpr) -> gl.tensor:
    """The sum or the maximum over the threads that have the same run."""
    if bits == 0:
        grouped = values.reshape([_THREADS // 8, 8, values.numel // _THREADS])
        pooled = gl.max(grouped, 0, keep_dims=True) if LARGEST else gl.sum(grouped, 0, keep_dims=True)
        values = gl.convert_layout(pooled.broadcast_to(grouped.shape).reshape(values.shape), values.type.layout, True)
    else:
        for bit in range(bits, 5):
            others = gl.inline_asm_elementwise(_SHUFFLE, "=f,f,r", [values, 1 << bit], gl.float32, False, 1)
            values = gl.maximum(values, others) if LARGEST else values + others
    return values


@gluon.jit
def _as_runs(addresses: gl.tensor) -> gl.tensor:
    runs = addresses[:, None] + gl.arange(0, 8, gl.SliceLayout(0, _RUNS))[None, :]
    return gl.max_contiguous(gl.multiple_of(runs, [16, 16]), [1, 8])


@gluon.jit
def _load_pairs(addresses: gl.tensor, wanted: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Those that are not wanted are -inf and 0."""
    pairs = gl.load(addresses.to(gl.pointer_type(gl.int64)), wanted, 0xFF800000)
    return pairs.to(gl.int32).to(gl.float32, bitcast=True), (pairs >> 32).to(gl.int32).to(gl.float32, bitcast=True)


@gluon.jit
def _merge_share(
    results: gl.tuple, record: gl.tuple, program: gl.tensor, team: gl.tensor, band: gl.tensor, KIND: gl.constexpr
) -> None:
    # The low `bits` of a lane's number choose its run. With none, the threads of a run go across the warps instead, so
    # that a warp still reads whole lines.
    IN_ROW: gl.constexpr = KIND.half // 4
    bits = gl.to_tensor(5)
    for fewer in gl.static_range(5):
        bits -= (record.sharers > _AT_ONCE << fewer).to(gl.int32)
    in_warp, pooled, thread = 1 << bits, 32 >> bits, gl.arange(0, _THREADS, gl.SliceLayout(1, _RUNS))
    own_run = gl.where(bits == 0, thread & 7, (thread >> 5) * in_warp + (thread & in_warp - 1))
    own_sharer = gl.where(bits == 0, thread >> 3, (thread & 31) >> bits)

    for first_run in range(record.index * in_warp * WARPS, BAND * IN_ROW, record.sharers * in_warp * WARPS):
        run = first_run + own_run
        row, feature = band * BAND + (run.to(gl.uint32) // IN_ROW).to(gl.int32), (run & IN_ROW - 1) * 8
        owned, offset = record.first_row + row < record.end_row, row * (2 * KIND.half) + feature
        targets = row_addresses(results.out, results.out_strides, record.batch, record.first_row + row, KIND)
        targets += feature * results.out_strides[3] if KIND.lanes else feature

        largest, total = gl.full_like(run, LEAST, dtype=gl.float32), gl.zeros_like(run, dtype=gl.float32)
        sums = gl.zeros([_THREADS, 8], gl.float32, _RUNS)
        for first_sharer in range(0, record.sharers, pooled * _AT_ONCE):
            parts: gl.tuple = ()
            new_max = largest
            gdc_wait()
            for each in gl.static_range(_AT_ONCE):
                sharer = first_sharer + each * pooled + own_sharer
                slot = 2 * (program + (sharer - record.index) * team) + gl.where(sharer == 0, record.opening, 0)
                wanted = owned & (sharer < record.sharers)
                logs, scales = _load_pairs(
                    pair_of(results.scratch, slot, row, (feature >= KIND.half).to(gl.int32)), wanted
                )
                runs = _as_runs(sums_of(results.scratch, slot, KIND).to(gl.pointer_type(gl.float16)) + offset)
                parts += ((logs, scales, gl.load(runs, wanted[:, None], 0.0)),)
                new_max = gl.maximum(new_max, logs)
            new_max = _pool(new_max, bits, True)
            shrink = gl.exp2(largest - new_max)
            largest, total, sums = new_max, total * shrink, sums * shrink[:, None]
            for each in gl.static_range(_AT_ONCE):
                logs, scales, values = parts[each]
                weight = gl.exp2(logs - largest)
                total, sums = total + weight, sums + values.to(gl.float32) * (weight * scales)[:, None]
        total, sums = _pool(total, bits, False), _pool(sums, bits, False)

        stored = owned & (own_sharer == 0)
        gl.store(_as_runs(targets), normalized(sums, total[:, None], KIND), stored[:, None])
        if KIND.returns_lse:
            at = record.batch * results.queries * KIND.heads + record.first_row + row
            gl.store(results.lse + at, (largest + quick_log2(total)) * LN_2, stored & (feature == 0))


@gluon.jit(do_not_specialize=range(2, 10))
def merge_partials_kernel(
    out: gl.tensor,
    scratch: gl.tensor,
    lse: gl.tensor,
    out_batch: gl.int64,
    out_query: gl.int64,
    out_head: gl.int64,
    out_lane: gl.int64,
    queries: gl.int32,
    team: gl.int32,
    nonce: gl.int64,
    KIND: gl.constexpr,
) -> None:
    results = Results(out, lse, scratch, (out_batch, out_query, out_head, out_lane), queries)
    program, band = gl.program_id(0) // (KIND.rows // BAND), gl.program_id(0) % (KIND.rows // BAND)
    await_records(scratch, program, nonce, KIND)
    gdc_launch_dependents()
    first, second = read_record(scratch, 2 * program), read_record(scratch, 2 * program + 1)
    for slot in range(gl.where(first.sharers > 0, 0, 1), gl.where(second.sharers > 0, 2, 1)):
        _merge_share(results, read_record(scratch, 2 * program + slot), program, team, band, KIND)
    gdc_wait()  # also without work: the next kernel takes this one's end for the end of all before it
