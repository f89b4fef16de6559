"""How the Hopper kernels of the chunked rule share out a call."""

from dataclasses import dataclass, replace

from nibtile.gdn.common.heuristics import WHOLE_SEGMENTS, ScanConfig, backward_segment_length, segment_length
from nibtile.runtime.device import Gpu
from nibtile.runtime.integers import ceil_div, tile_for

CHUNK = 64
RESIDENT_FACTORS = 4  # programs on a processor
OVERLAPPED_WHOLE_SEGMENTS = 9  # A scan that runs beside its factors beats the split up to this many segments.
NARROW_WHOLE_SEGMENTS = 8  # So do the backward's narrow scans.


@dataclass(frozen=True)
class Overlap:
    """See `gdn.tiers.hopper.overlap`."""

    vacated: int  # processors that the factors leave to the scan
    abreast: int  # batch entries that are scanned at once


@dataclass(frozen=True)
class Plan:
    scan: ScanConfig
    sharing: int  # value heads of one key head in a job of the factors
    may_split: bool
    overlap: Overlap | None


@dataclass(frozen=True)
class BackwardPlan:
    scan: ScanConfig
    sharing: int
    length: int  # of a segment


def rule_plan(
    gpu: Gpu, sequences: int, entries: int, tokens: int, key_heads: int, heads: int, key_width: int, value_width: int
) -> Plan:
    """`tokens` are an entry's. Two warpgroups share a scan's keys and queries, unless processors would then idle."""
    sharing, scan = _sharing(key_heads, heads), _wide_scan(key_width)
    knows_lengths = sequences == entries
    length = segment_length(gpu, scan, entries * tokens, heads, key_width, value_width, 2)
    if tokens > (OVERLAPPED_WHOLE_SEGMENTS if knows_lengths else WHOLE_SEGMENTS) * length:
        return Plan(scan, sharing, True, None)
    if sequences * heads * ceil_div(value_width, 64) <= gpu.processors * 7 // 8:
        scan = _narrowed(scan)
    jobs = entries * ceil_div(tokens, CHUNK) * heads // sharing
    programs = entries * heads * ceil_div(value_width, scan.value_tile)
    return Plan(scan, sharing, False, _overlap(gpu, jobs, entries, programs) if knows_lengths else None)


def backward_plan(
    gpu: Gpu, sequences: int, entries: int, tokens: int, key_heads: int, heads: int, key_width: int, value_width: int
) -> BackwardPlan:
    """Both directions are scanned at once, so a call has twice the programs."""
    scan = _wide_scan(key_width)
    length = backward_segment_length(gpu, scan, entries * tokens, heads, key_width, value_width)
    if tokens <= NARROW_WHOLE_SEGMENTS * length and 2 * sequences * heads * ceil_div(value_width, 64) <= gpu.processors:
        scan, length = replace(_narrowed(scan), stages=3), tokens
    return BackwardPlan(scan, _sharing(key_heads, heads), length)


def _sharing(key_heads: int, heads: int) -> int:
    return next(count for count in (4, 3, 2, 1) if heads // key_heads % count == 0)


def _wide_scan(key_width: int) -> ScanConfig:
    return ScanConfig(CHUNK, tile_for(key_width, 64, 128), 128, 8, 3)


def _narrowed(scan: ScanConfig) -> ScanConfig:
    return replace(scan, value_tile=64, warps=4, stages=4)


def _overlap(gpu: Gpu, jobs: int, entries: int, programs: int) -> Overlap | None:
    """The scan's `programs` take up to half of the processors, in even waves."""
    half = gpu.processors // 2
    if jobs <= RESIDENT_FACTORS * gpu.processors:  # all would be ready at the same time
        return None
    if not half or half < programs <= gpu.processors * 7 // 8:  # two small waves lose to one
        return None
    vacated = ceil_div(programs, ceil_div(programs, half))
    return Overlap(vacated, ceil_div(vacated * entries, programs))
