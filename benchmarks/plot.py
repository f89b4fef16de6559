"""Draw docs/fp4-sweep.svg from `results/fp4_sweep.json`. It needs matplotlib."""

from itertools import groupby

import matplotlib.pyplot as plt

from benchmarks.report import PEER_NAMES, ROOT, results

# An H100 SXM's data sheet, in a microsecond: bytes from memory, and dense 16-bit operations.
BYTES, OPERATIONS = 3.35e6, 989e6
COLOURS = {"cublas_bf16": "#999999", "humming": "#e69f00"}


def floor(m: int, n: int, k: int) -> float:
    return max((n * k * 9 / 16 + 2 * m * (k + n)) / BYTES, 2 * m * n * k / OPERATIONS)


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nibtile", "font.size": 9})
    figure, grid = plt.subplots(3, 4, figsize=(12, 8.5), sharex=True, layout="constrained")
    layers = groupby(results("fp4_sweep")["rows"], lambda row: (row["group"], *row["case"][1:]))
    for axes, ((model, n, k), group) in zip(grid.flat, layers, strict=True):
        rows = list(group)
        sizes = [row["case"][0] for row in rows]
        for peer, colour in COLOURS.items():
            axes.loglog(sizes, [row["peers"][peer] for row in rows], color=colour, label=PEER_NAMES[peer])
        axes.loglog(sizes, [row["us"] for row in rows], color="#0072b2", linewidth=2, label="nibtile")
        axes.loglog(sizes, [floor(m, n, k) for m in sizes], ":", color="black", label="floor")
        axes.set_title(f"{model}: N = {n}, K = {k}", fontsize=9)
        axes.set_xticks(ticks := [1, 8, 64, 512, 4096], map(str, ticks))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    grid[0, 0].legend()
    figure.supxlabel("rows (M)")
    figure.supylabel("microseconds")
    figure.savefig(ROOT / "docs" / "fp4-sweep.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
