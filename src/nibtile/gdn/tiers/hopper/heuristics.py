"""How the Hopper kernels of the chunked rule share out a call."""

from dataclasses import dataclass, replace

from nibtile.gdn.common.heuristics import WHOLE_SEGMENTS, ScanConfig, backward_segment_length, segment_length
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div, tile_for

CHUNK = 64
OVERLAPPED_WHOLE_SEGMENTS = 9  # A scan that runs beside its WY kernel beats the split up to this many segments.
NARROW_WHOLE_SEGMENTS = 8  # So do the backward's narrow scans.


@dataclass(frozen=True)
class Overlap:
    """See `gdn.tiers.hopper.overlap`."""

    scan_sms: int  # SMs that the WY kernel leaves to the scan
    abreast: int  # batch entries that are scanned at once


@dataclass(frozen=True)
class Schedule:
    scan: ScanConfig
    sharing: int  # value heads of one key head in a job of the WY kernel
    may_split: bool
    overlap: Overlap | None


@dataclass(frozen=True)
class BackwardSchedule:
    scan: ScanConfig
    sharing: int
    length: int  # of a segment


def resident_wy_ctas(by_channel: bool) -> int:
    """On an SM. The last of them gains more than a few spills cost."""
    return 3 if by_channel else 4


def rule_schedule(
    gpu: Gpu,
    sequences: int,
    entries: int,
    tokens: int,
    key_heads: int,
    heads: int,
    key_width: int,
    value_width: int,
    by_channel: bool = False,
) -> Schedule:
    """`tokens` are an entry's. Two warpgroups share a scan's keys and queries, unless SMs would then idle."""
    sharing, scan = _sharing(key_heads, heads, by_channel), _wide_scan(key_width, by_channel)
    knows_lengths = sequences == entries
    length = segment_length(gpu, scan, entries * tokens, heads, key_width, value_width, 2)
    if tokens > (OVERLAPPED_WHOLE_SEGMENTS if knows_lengths else WHOLE_SEGMENTS) * length:
        return Schedule(scan, sharing, True, None)
    if sequences * heads * ceil_div(value_width, 64) <= gpu.num_sms * 7 // 8:
        scan = _narrowed(scan)
    jobs = entries * ceil_div(tokens, CHUNK) * heads // sharing
    ctas = entries * heads * ceil_div(value_width, scan.block_v)
    return Schedule(scan, sharing, False, _overlap(gpu, jobs, entries, ctas, by_channel) if knows_lengths else None)


def backward_schedule(
    gpu: Gpu,
    sequences: int,
    entries: int,
    tokens: int,
    key_heads: int,
    heads: int,
    key_width: int,
    value_width: int,
    by_channel: bool = False,
) -> BackwardSchedule:
    """Both directions are scanned at once, so a call has twice the CTAs."""
    scan = _wide_scan(key_width, by_channel)
    length = backward_segment_length(gpu, scan, entries * tokens, heads, key_width, value_width)
    if tokens <= NARROW_WHOLE_SEGMENTS * length and 2 * sequences * heads * ceil_div(value_width, 64) <= gpu.num_sms:
        scan, length = replace(_narrowed(scan), stages=3), tokens
    return BackwardSchedule(scan, _sharing(key_heads, heads, by_channel), length)


def _sharing(key_heads: int, heads: int, by_channel: bool) -> int:
    return 1 if by_channel else next(count for count in (4, 3, 2, 1) if heads // key_heads % count == 0)


def _wide_scan(key_width: int, by_channel: bool) -> ScanConfig:
    """With as many stages as shared memory holds."""
    return ScanConfig(CHUNK, tile_for(key_width, 64, 128), 128, 8, 2 if by_channel else 3)


def _narrowed(scan: ScanConfig) -> ScanConfig:
    return replace(scan, block_v=64, warps=4, stages=scan.stages + 1)


def _overlap(gpu: Gpu, jobs: int, entries: int, ctas: int, by_channel: bool) -> Overlap | None:
    """The scan's `ctas` take up to half of the SMs, in even waves."""
    half = gpu.num_sms // 2
    if by_channel and ctas > gpu.num_sms * 3 // 8:  # its WY kernel is the slower one, and would miss the SMs
        return None
    if jobs <= resident_wy_ctas(by_channel) * gpu.num_sms:  # all would be ready at the same time
        return None
    if not half or half < ctas <= gpu.num_sms * 7 // 8:  # two small waves lose to one
        return None
    scan_sms = ceil_div(ctas, ceil_div(ctas, half))
    return Overlap(scan_sms, ceil_div(scan_sms * entries, ctas))
