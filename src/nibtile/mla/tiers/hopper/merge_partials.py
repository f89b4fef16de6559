"""Merge what `partials` describes.

The n CTAs that shared some rows each merge an nth of them. So a slot's share is as much to read whether two teams
shared a request or all of them did. A merging CTA takes that share of 16 rows. A thread adds up four peers' runs
of 8 features, and as many threads as it takes to cover them all then pool their accumulators.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.mla.common.softmax import LN_2, with_sinks
from nibtile.mla.tiers.hopper.epilogue import LEAST, EpilogueArgs, normalized, quick_log2, row_addresses
from nibtile.mla.tiers.hopper.partials import acc_of, await_records, pair_of, read_record

BAND = gl.constexpr(16)  # rows
WARPS = gl.constexpr(8)
_THREADS = gl.constexpr(32 * WARPS.value)
_VECTORS = gl.constexpr(gl.BlockedLayout([1, 8], [32, 1], [WARPS.value, 1], [1, 0]))  # one a thread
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
def _as_vectors(addresses: gl.tensor) -> gl.tensor:
    runs = addresses[:, None] + gl.arange(0, 8, gl.SliceLayout(0, _VECTORS))[None, :]
    return gl.max_contiguous(gl.multiple_of(runs, [16, 16]), [1, 8])


@gluon.jit
def _load_pairs(addresses: gl.tensor, wanted: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Those that are not wanted are -inf and 0."""
    pairs = gl.load(addresses.to(gl.pointer_type(gl.int64)), wanted, 0xFF800000)
    return pairs.to(gl.int32).to(gl.float32, bitcast=True), (pairs >> 32).to(gl.int32).to(gl.float32, bitcast=True)


@gluon.jit
def _merge_slot(
    epilogue: gl.tuple, record: gl.tuple, cta: gl.tensor, team: gl.tensor, band: gl.tensor, CFG: gl.constexpr
) -> None:
    # The low `bits` of a lane's number choose its run. With none, the threads of a run go across the warps instead, so
    # that a warp still reads whole lines.
    IN_ROW: gl.constexpr = CFG.half // 4
    bits = gl.to_tensor(5)
    for fewer in gl.static_range(5):
        bits -= (record.peers > _AT_ONCE << fewer).to(gl.int32)
    in_warp, pooled, thread = 1 << bits, 32 >> bits, gl.arange(0, _THREADS, gl.SliceLayout(1, _VECTORS))
    own_run = gl.where(bits == 0, thread & 7, (thread >> 5) * in_warp + (thread & in_warp - 1))
    own_peer = gl.where(bits == 0, thread >> 3, (thread & 31) >> bits)

    for first_run in range(record.index * in_warp * WARPS, BAND * IN_ROW, record.peers * in_warp * WARPS):
        run = first_run + own_run
        row, feature = band * BAND + (run.to(gl.uint32) // IN_ROW).to(gl.int32), (run & IN_ROW - 1) * 8
        owned, offset = record.first_row + row < record.end_row, row * (2 * CFG.half) + feature
        targets = row_addresses(epilogue.out, epilogue.out_strides, record.batch, record.first_row + row, CFG)
        targets += feature * epilogue.out_strides[3] if CFG.lanes else feature

        row_max, row_sum = gl.full_like(run, LEAST, dtype=gl.float32), gl.zeros_like(run, dtype=gl.float32)
        acc = gl.zeros([_THREADS, 8], gl.float32, _VECTORS)
        for first_peer in range(0, record.peers, pooled * _AT_ONCE):
            parts: gl.tuple = ()
            new_max = row_max
            gdc_wait()
            for each in gl.static_range(_AT_ONCE):
                peer = first_peer + each * pooled + own_peer
                slot = 2 * (cta + (peer - record.index) * team) + gl.where(peer == 0, record.opening, 0)
                wanted = owned & (peer < record.peers)
                logs, scales = _load_pairs(
                    pair_of(epilogue.workspace, slot, row, (feature >= CFG.half).to(gl.int32)), wanted
                )
                runs = _as_vectors(acc_of(epilogue.workspace, slot, CFG).to(gl.pointer_type(gl.float16)) + offset)
                parts += ((logs, scales, gl.load(runs, wanted[:, None], 0.0)),)
                new_max = gl.maximum(new_max, logs)
            new_max = _pool(new_max, bits, True)
            rescale = gl.exp2(row_max - new_max)
            row_max, row_sum, acc = new_max, row_sum * rescale, acc * rescale[:, None]
            for each in gl.static_range(_AT_ONCE):
                logs, scales, values = parts[each]
                weight = gl.exp2(logs - row_max)
                row_sum, acc = row_sum + weight, acc + values.to(gl.float32) * (weight * scales)[:, None]
        row_sum, acc = _pool(row_sum, bits, False), _pool(acc, bits, False)

        stored = owned & (own_peer == 0)
        total = with_sinks(row_sum, epilogue.sinks, (record.first_row + row) % CFG.heads, row_max)
        gl.store(_as_vectors(targets), normalized(acc, total[:, None], CFG), stored[:, None])
        if CFG.returns_lse:
            at = record.batch * epilogue.queries * CFG.heads + record.first_row + row
            gl.store(epilogue.lse + at, (row_max + quick_log2(row_sum)) * LN_2, stored & (feature == 0))


@gluon.jit(do_not_specialize=range(2, 12))
def merge_partials_kernel(
    out: gl.tensor,
    workspace: gl.tensor,
    lse: gl.tensor,
    sinks: gl.tensor,
    max_logits: gl.tensor,
    out_batch: gl.int64,
    out_query: gl.int64,
    out_head: gl.int64,
    out_lane: gl.int64,
    queries: gl.int32,
    team: gl.int32,
    nonce: gl.int64,
    CFG: gl.constexpr,
) -> None:
    epilogue = EpilogueArgs(out, lse, sinks, max_logits, workspace, (out_batch, out_query, out_head, out_lane), queries)
    cta, band = gl.program_id(0) // (CFG.rows // BAND), gl.program_id(0) % (CFG.rows // BAND)
    await_records(workspace, cta, nonce, CFG)
    gdc_launch_dependents()
    first, second = read_record(workspace, 2 * cta), read_record(workspace, 2 * cta + 1)
    for slot in range(gl.where(first.peers > 0, 0, 1), gl.where(second.peers > 0, 2, 1)):
        _merge_slot(epilogue, read_record(workspace, 2 * cta + slot), cta, team, band, CFG)
    gdc_wait()  # also without work: the next kernel takes this one's end for the end of all before it
