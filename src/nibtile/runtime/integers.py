"""Integer helpers for the host. Triton has the same, but may be absent and costs microseconds a call."""


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def tile_for(count: int, least: int, most: int) -> int:
    """The smallest power of two that covers `count`, kept between two others."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)
