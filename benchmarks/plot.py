"""Draw the docs' figures from `results/`. It needs matplotlib."""

from collections.abc import Callable
from itertools import groupby

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from benchmarks.report import (
    PEER_NAMES,
    REAL_MODELS,
    ROOT,
    TEXTS,
    headlines,
    quality_rows,
    quantiser_of,
    results,
    rows_of,
)
from nibtile.bench.cases.mla import paged_case

# An H100 SXM's data sheet, in a microsecond: bytes from memory, and dense 16-bit operations.
BYTES, OPERATIONS = 3.35e6, 989e6
OURS = "#0072b2"
COLOURS = {
    **dict.fromkeys(["cublas_bf16", "expand_sdpa", "copy"], "#999999"),
    **dict.fromkeys(["humming", "flashmla", "flashqla"], "#e69f00"),
    **dict.fromkeys(["flash_attention_3", "fla"], "#009e73"),
    "flashinfer": "#cc79a7",
}
GDN_PANELS = {"forward": "prefill", "weak_gates": "all gates near 0", "unit_keys": "no l2norm", "decode": "decode"}
MLA_PANELS = {"few_heads": "16 heads", "many_heads": "128 heads", "ragged": "ragged batches", "prefill": "prefill"}


def gemm_floor(m: int, n: int, k: int) -> float:
    return max((n * k * 9 / 16 + 2 * m * (k + n)) / BYTES, 2 * m * n * k / OPERATIONS)


def attention_floor(group: str, heads: int, queries: int, batch: int, length: int) -> float:
    keys = paged_case(group, heads, queries, batch, length).read_bytes / 1152
    pairs = heads * queries * (keys - batch * (queries - 1) / 2)
    operations = pairs * 2176
    if group == "prefill":  # the cheaper form, with its projections
        projection = heads * 2 * 512 * 256
        operations = min(operations + batch * queries * projection, pairs * 640 + keys * projection)
    return max(keys * 1152 / BYTES, operations / OPERATIONS)


def rule_floor(group: str, batch: int, tokens: int, key_heads: int, heads: int) -> float:
    states = (2 if group == "decode" else 1) * heads * 128 * 128 * 4
    return batch * (tokens * (key_heads + heads) * 512 + states) / BYTES


def save(figure: Figure, name: str) -> None:
    figure.savefig(ROOT / "docs" / f"{name}.svg", metadata={"Date": None, "Creator": None})


def draw_peers(family: str, panels: dict[str, str], floor_of: Callable[..., float], case_names: str) -> None:
    figure, grid = plt.subplots(2, 2, figsize=(12, 7), layout="constrained")
    for axes, (group, title) in zip(grid.flat, panels.items(), strict=True):
        rows = rows_of(f"{family}.{group}")
        floors = [floor_of(group, *row["case"]) for row in rows]
        peers = [peer for peer in rows[0]["peers"] if peer in COLOURS]
        series = [("nibtile", OURS, [row["us"] for row in rows])]
        series += [(PEER_NAMES[peer], COLOURS[peer], [row["peers"][peer] for row in rows]) for peer in peers]
        for place, (name, colour, times) in enumerate(series):
            centres = [case + 0.2 * (place - (len(series) - 1) / 2) for case in range(len(rows))]
            heights = [us / floor for us, floor in zip(times, floors, strict=True)]
            bars = axes.bar(centres, heights, 0.2, color=colour, label=name)
            axes.bar_label(bars, [f"{us:.0f}" for us in times], fontsize=7, rotation=90, padding=2)
        axes.axhline(1, linestyle=":", color="black", label="floor")
        axes.set_xticks(range(len(rows)), ["{}, {},\n{}, {}".format(*row["case"]) for row in rows], fontsize=8)
        axes.set_title(title, fontsize=9)
        axes.margins(y=0.3)
        axes.legend(ncols=5, fontsize=8, loc="upper center", frameon=False, columnspacing=1)
    figure.supxlabel(case_names)
    figure.supylabel("time over the floor; the labels are microseconds")
    save(figure, f"design/{family}-peers")


def draw_headlines() -> None:
    titles, peers, speeds = zip(*headlines(), strict=True)
    figure, axes = plt.subplots(figsize=(10, 0.2 * len(titles)), layout="constrained")
    bars = axes.barh(range(len(titles)), [float(each[:-1]) for each in speeds], 0.7, color=OURS)
    axes.bar_label(bars, [f"{speed}  {peer}" for speed, peer in zip(speeds, peers, strict=True)], padding=4)
    axes.axvline(1, color="#e69f00", linewidth=1.5)
    axes.set_yticks(range(len(titles)), [each.replace("`", "") for each in titles])
    axes.set_xticks(range(4), ["0", "1x: the peer", "2x", "3x"])
    axes.set(xlim=(0, 5.2), ylim=(len(titles) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("nibtile's speed against its peers, on an H100", loc="left", fontsize=10)
    save(figure, "headlines")


def draw_sweep() -> None:
    figure, grid = plt.subplots(3, 4, figsize=(12, 8.5), sharex=True, layout="constrained")
    layers = groupby(results("fp4_sweep")["rows"], lambda row: (row["group"], *row["case"][1:]))
    for axes, ((model, n, k), group) in zip(grid.flat, layers, strict=True):
        rows = list(group)
        sizes = [row["case"][0] for row in rows]
        for peer in ("cublas_bf16", "humming"):
            axes.loglog(sizes, [row["peers"][peer] for row in rows], color=COLOURS[peer], label=PEER_NAMES[peer])
        axes.loglog(sizes, [row["us"] for row in rows], color=OURS, linewidth=2, label="nibtile")
        axes.loglog(sizes, [gemm_floor(m, n, k) for m in sizes], ":", color="black", label="floor")
        axes.set_title(f"{model}: N = {n}, K = {k}", fontsize=9)
        axes.set_xticks(ticks := [1, 8, 64, 512, 4096], map(str, ticks))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    grid[0, 0].legend()
    figure.supxlabel("rows (M)")
    figure.supylabel("microseconds")
    save(figure, "design/fp4-sweep")


def draw_quality(model: str) -> None:
    shown = ("default", "calibrated", "nearest")
    rows = [row for row in quality_rows(model) if "version" in row or row["case"][2] in shown]
    names = [f"{quantiser_of(row).replace('`', '')}: {row['case'][1].upper()}, {row['bits']:.3g} bits" for row in rows]
    colours = [COLOURS["humming"] if "version" in row else OURS for row in rows]
    figure, grid = plt.subplots(1, 2, figsize=(10, 4), sharex=True, sharey=True, layout="constrained")
    for axes, (text, title) in zip(grid, TEXTS.items(), strict=True):
        bars = axes.barh(names, [row[f"{text}kl_divergence"] for row in rows], 0.7, color=colours)
        axes.bar_label(bars, fmt="%.3f", padding=3)
        axes.set(xlim=(0, 0.41), ylim=(len(rows) - 0.4, -0.6), title=title)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"{REAL_MODELS[model]}'s KL divergence from bf16, in nats a token. Less is better.", fontsize=9)
    save(figure, "quality")


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nibtile", "font.size": 9})
    draw_headlines()
    draw_sweep()
    draw_quality("smollm2-135m")
    draw_peers("mla", MLA_PANELS, attention_floor, "heads, S, B, length")
    draw_peers("gdn", GDN_PANELS, rule_floor, "B, T, H, HV")
