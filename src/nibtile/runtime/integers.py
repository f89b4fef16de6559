"""Integer helpers for the host. Triton has the same, but may be absent and costs microseconds a call."""

from collections.abc import Iterator


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def tile_for(count: int, least: int, most: int) -> int:
    """The smallest power of two that covers `count`, kept between two others."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


def row_passes(rows: int, width: int, elements: int = 2**20, multiple: int = 1) -> Iterator[slice]:
    """Cut rows into runs of about `elements` values, each starting at a multiple of `multiple`."""
    step = max(1, elements // (max(width, 1) * multiple)) * multiple
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
