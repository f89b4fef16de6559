"""Many rows times an FP4 weight, in float32 FMAs.

x is first transposed into panels of 16 rows. A task takes up to 96 features and 256 rows. For each 256 of K it
dequantises its weights once, into 96 KiB that stay in L2, and each panel's 16 KiB pass over them from L1. A vector runs
along the rows and weights are broadcast, so a weight needs no transposing.
"""

import torch
from torch import Tensor

from nibtile.fp4.tiers.cpu.weights import GROUP, Weights, block_scales, chunk_start, dequantized, lane_of
from nibtile.runtime.cpu import host
from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import minimum
from nibtile.runtime.cpu.instruction_sets import InstructionSet
from nibtile.runtime.cpu.language import Value, Variable, loop, where, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.microkernel import PANEL, accumulators, outer_product
from nibtile.runtime.integers import ceil_div, row_passes

_FEATURES, _PANELS, _GROUPS = 96, 16, 16
_LEAST_TASKS = 32  # below this, tasks take half the features
_PASS_ELEMENTS = 2**23  # of x in float32


def _transpose(panel: Value, x: Array, out: Array) -> None:
    """Rows past the last repeat it."""
    for start in loop(0, x.shape[1], GROUP):
        for row in loop(0, PANEL):
            values = x[minimum(panel * PANEL + row, x.shape[0] - 1)].load(start, GROUP)
            for at in range(GROUP):
                out[panel].shifted((start + at) * PANEL)[0].store(row, values[at])


def _gemm(
    task: Value, x: Array, matrices: Weights, width: Value, out: Array, *, format: str, isa: InstructionSet
) -> None:
    (m, n), groups, weights, together = out.shape, x.shape[1] // GROUP, matrices.at(0), accumulators(isa)
    tiles = (n + width - 1) // width
    first_feature, first_panel = task % tiles * width, task // tiles * _PANELS
    features, panels = minimum(n - first_feature, width), minimum(x.shape[0] - first_panel, _PANELS)
    padded = (features + together - 1) // together * together
    chunks = _GROUPS // isa.lanes
    values, sums = (
        on_stack(_FEATURES // together, chunks, together, GROUP, isa.lanes),
        on_stack(_PANELS, _FEATURES, PANEL),
    )
    for panel in loop(0, panels):
        for feature in loop(0, padded):
            sums[panel, feature].store(0, zeros(PANEL))

    for first in loop(0, groups, _GROUPS):
        end = minimum(first + _GROUPS, groups)
        for feature in loop(0, padded):
            row = minimum(first_feature + feature, n - 1)
            for line in range(0, _GROUPS * 8, 64):
                weights.codes[row].prefetch((first + _GROUPS) * 8 + line)
            weights.scales[row].prefetch((first + _GROUPS) // (1 if format == "nvfp4" else 2))
            for chunk in loop(0, (end - first + isa.lanes - 1) // isa.lanes):
                group = chunk_start(first // isa.lanes + chunk, groups, isa)
                scales = block_scales(weights.scales[row], group, format, 0.5, isa)
                for place, value in dequantized(weights.codes[row], group, scales, isa):
                    values[feature // together, chunk, feature % together, place].store(0, value)
        for panel in loop(0, panels):
            is_last = panel + 1 == panels
            coming = x[first_panel + where(is_last, 0, panel + 1), where(is_last, end, first) * GROUP]
            for feature in loop(0, padded, together):
                accs = [Variable(zeros(PANEL)) for _ in range(together)]
                for group in loop(first, end):
                    lane = lane_of(group - chunk_start(group // isa.lanes, groups, isa), isa)
                    some = values[feature // together, (group - first) // isa.lanes].shifted(lane)
                    rows = x[first_panel + panel].shifted(group * GROUP * PANEL)[0]
                    coming.prefetch((feature // together * _GROUPS + group - first) * PANEL)
                    for start in loop(0, GROUP, 4):
                        for at in range(4):
                            numbers = [some[each, start + at].load() for each in range(together)]
                            outer_product(accs, numbers, rows.load((start + at) * PANEL, PANEL))
                for each, acc in enumerate(accs):
                    kept = sums[panel, feature + each]
                    kept.store(0, kept.load(0, PANEL) + acc)

    for row in loop(first_panel * PANEL, minimum((first_panel + panels) * PANEL, m)):
        column = sums[row // PANEL - first_panel].shifted(row % PANEL)
        for feature in loop(0, features):
            out[row].store(first_feature + feature, weights.finish(column[feature].load(), first_feature + feature))


def gemm(x: Tensor, weights: Weights, format: str, out: Tensor) -> None:
    n, k = out.shape[1], x.shape[1]
    for rows in row_passes(len(x), k, _PASS_ELEMENTS, PANEL * _PANELS):
        panels = x.new_empty((ceil_div(rows.stop - rows.start, PANEL), k, PANEL), dtype=torch.float32)
        launch(_transpose, len(panels), x[rows], panels)
        blocks = ceil_div(len(panels), _PANELS)
        width = _FEATURES if blocks * n >= _LEAST_TASKS * _FEATURES else _FEATURES // 2
        constants = {"format": format, "isa": host.instruction_set()}
        launch(_gemm, blocks * ceil_div(n, width), panels, weights, width, out[rows], **constants)
