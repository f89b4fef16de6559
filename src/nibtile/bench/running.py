"""Timing the suite, so that no row's failure costs another its result."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

import nibtile
from nibtile.bench.suite import Entry
from nibtile.bench.timing import COLD_BYTES, describe, device_micros, measure, measure_peers
from nibtile.runtime.kernels.compiling import compiling_together


def copy_bandwidth() -> float:
    """In bytes a second, read and written. In a graph `copy_` is a memcpy node, which is slower than a kernel."""
    source, target = torch.randn(2, COLD_BYTES // 4, device="cuda")
    return 2e6 * COLD_BYTES / device_micros([lambda: torch.neg(source, out=target)] * 4)


def compile_all(entries: Sequence[Entry]) -> None:
    calls = [each.case.ours(*each.case.make_inputs()) for each in entries]
    with torch.autograd.set_multithreading_enabled(False), compiling_together():
        for call in calls:
            with contextlib.suppress(Exception):  # its row meets the same failure, and reports it
                call()


def own_row(entry: Entry, bandwidth: float) -> dict[str, Any]:
    row = {"operator": entry.operator, "sizes": entry.sizes, "floor_us": round(1e6 * entry.moved_bytes / bandwidth, 2)}
    try:
        measured = measure(entry.case, with_peers=True)
        with torch.autograd.set_multithreading_enabled(False):
            return row | {"tier": nibtile.tier_of(entry.case.ours(*entry.case.make_inputs()))} | measured
    except Exception as failure:
        return row | {"failure": describe(failure)}


def rows_of(entries: Sequence[Entry], bandwidth: float) -> Iterator[dict[str, Any]]:
    """Each row, and then again each that got peers. Those come last, since one that faults ends the CUDA context."""
    rows = []
    for entry in entries:
        rows.append(own_row(entry, bandwidth))
        yield rows[-1]
    for entry, row in zip(entries, rows, strict=True):
        if entry.peers:
            measure_peers(replace(entry.case, peers=entry.peers), row)
            yield row
