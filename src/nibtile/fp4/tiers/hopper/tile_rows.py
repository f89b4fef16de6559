"""A tile's rows as wgmma takes them: in parts, and for experts in the least width that holds them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.scheduler import rows_of
from nibtile.runtime.kernels.arguments import KernelConfig


@gluon.constexpr_function
def narrowed(config: KernelConfig, number: int) -> KernelConfig:
    """For the tiles that take one of `heuristics.Tiling.routed_widths`."""
    width, parts = config.given["widths"][number], config.given["parts"]
    return (
        config
        if width == sum(parts)
        else config.replace(parts=(width,), fixes_up=False, tma=config.given["tma"] and width == parts[0])
    )


@gluon.jit
def takes_width(segment: gl.tuple, NUMBER: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """Whether that is the least that holds its rows. A split tile takes the last: each fixup is slow to compile."""
    rows = gl.where(segment.is_whole, (segment.end_row - segment.first_row) * CFG.terms, CFG.width)
    return (rows <= CFG.widths[NUMBER]) & (rows > (CFG.widths[NUMBER - 1] if NUMBER else 0))


@gluon.constexpr_function
def part_start(parts: tuple[int, ...], part: int) -> int:
    return sum(parts[:part])


@gluon.jit
def first_read_row(segment: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """TMA is slow past a tensor's end, so a short last tile reaches back, over rows that it does not store."""
    first_row, end_row = rows_of(segment, CFG)
    return gl.maximum(gl.minimum(first_row, end_row - CFG.parts[0]), 0) if CFG.tma else first_row
