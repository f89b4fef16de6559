"""The layouts in which other libraries keep FP4 codes and scales, each with its inverse.

All functions take bytes of any one-byte dtype, keep that dtype, and pad with zero bytes.
"""

import torch
from torch import Tensor

from nibtile.runtime.integers import ceil_div, round_up

__all__ = [
    "from_aiter_codes",
    "from_aiter_scales",
    "from_blocked",
    "from_permuted",
    "to_aiter_codes",
    "to_aiter_scales",
    "to_blocked",
    "to_permuted",
]


def to_blocked(scales: Tensor) -> Tensor:
    """Scales `[..., R, C]` to cuBLAS's blocked layout, `[..., ceil(R / 128) * ceil(C / 4) * 512]`."""
    padded = _pad(_bytes("scales", scales, 2), 128, 4)
    *batch, rows, columns = padded.shape
    tiles = padded.view(*batch, rows // 128, 4, 32, columns // 4, 4).transpose(-4, -2)
    return tiles.reshape(*batch, rows * columns).view(scales.dtype)


def from_blocked(blocked: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `to_blocked`, for scales of `rows` by `columns`."""
    data, m_tiles, column_tiles = _bytes("blocked", blocked, 1), ceil_div(rows, 128), ceil_div(columns, 4)
    *batch, size = data.shape
    if size != m_tiles * column_tiles * 512:
        needed = m_tiles * column_tiles * 512
        raise ValueError(f"blocked has {size} bytes in its last axis, but {rows} x {columns} scales take {needed}")
    tiles = data.reshape(*batch, m_tiles, column_tiles, 32, 4, 4).transpose(-4, -2)
    plain = tiles.reshape(*batch, m_tiles * 128, column_tiles * 4)
    return plain[..., :rows, :columns].contiguous().view(blocked.dtype)


def to_permuted(scales: Tensor) -> Tensor:
    """Scales `[R, C, L]` to `[32, 4, ceil(R / 128), 4, ceil(C / 4), L]`, a view of L blocked layouts."""
    if _bytes("scales", scales, 3).ndim != 3:
        raise ValueError(f"scales has shape {list(scales.shape)}, but must have [R, C, L]")
    rows, columns, batch = scales.shape
    blocked = to_blocked(scales.permute(2, 0, 1))
    return blocked.view(batch, ceil_div(rows, 128), ceil_div(columns, 4), 32, 4, 4).permute(3, 4, 1, 5, 2, 0)


def from_permuted(permuted: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `to_permuted`: `[rows, columns, L]`."""
    data, needed = _bytes("permuted", permuted, 6), [32, 4, ceil_div(rows, 128), 4, ceil_div(columns, 4)]
    if list(data.shape[:-1]) != needed:
        raise ValueError(f"permuted has shape {list(data.shape)}, but must have {needed} and a batch axis")
    plain = from_blocked(data.permute(5, 2, 4, 0, 1, 3).flatten(1), rows, columns)
    return plain.permute(1, 2, 0).view(permuted.dtype)


def to_aiter_codes(codes: Tensor) -> Tensor:
    """Codes `[..., N, K / 2]` to AITER's preshuffled tiles of 16 rows by 16 bytes. The shape stays."""
    *batch, rows, width = _check_aiter_codes("codes", codes)
    tiles = codes.view(torch.uint8).reshape(*batch, rows // 16, 16, width // 16, 16).transpose(-3, -2)
    return tiles.reshape(codes.shape).view(codes.dtype)


def from_aiter_codes(shuffled: Tensor) -> Tensor:
    """The inverse of `to_aiter_codes`."""
    *batch, rows, width = _check_aiter_codes("shuffled", shuffled)
    tiles = shuffled.view(torch.uint8).reshape(*batch, rows // 16, width // 16, 16, 16).transpose(-3, -2)
    return tiles.reshape(shuffled.shape).view(shuffled.dtype)


def to_aiter_scales(scales: Tensor) -> Tensor:
    """Scales `[..., R, C]` to AITER's layout, with R padded to a multiple of 256 and C to one of 8."""
    padded = _pad(_bytes("scales", scales, 2), 256, 8)
    rows, columns = padded.shape[-2:]
    tiles = padded.view(padded.shape[:-2].numel() * rows // 32, 2, 16, columns // 8, 2, 4).permute(0, 3, 5, 2, 4, 1)
    return tiles.reshape(padded.shape).view(scales.dtype)


def from_aiter_scales(shuffled: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `to_aiter_scales`, for scales of `rows` by `columns`. Rows need padding to 32 only."""
    data, height, width = _bytes("shuffled", shuffled, 2), round_up(rows, 32), round_up(columns, 8)
    if data.shape[-2] < height or data.shape[-1] != width:
        raise ValueError(f"shuffled has shape {list(data.shape)}, but must have {height} or more rows of {width}")
    data = data[..., :height, :]
    tiles = data.reshape(data.shape[:-2].numel() * height // 32, width // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    return tiles.reshape(data.shape)[..., :rows, :columns].contiguous().view(shuffled.dtype)


def _bytes(name: str, value: Tensor, least_axes: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor")
    if value.element_size() != 1:
        raise TypeError(f"{name} has dtype {value.dtype}, but must have a dtype of one byte")
    if value.ndim < least_axes:
        raise ValueError(f"{name} has shape {list(value.shape)}, but must have at least {least_axes} axes")
    return value.view(torch.uint8)


def _check_aiter_codes(name: str, codes: Tensor) -> torch.Size:
    shape = _bytes(name, codes, 2).shape
    if shape[-2] % 16 or shape[-1] % 32:
        raise ValueError(f"{name} has shape {list(shape)}, but must have a multiple of 16 rows and of 32 bytes a row")
    return shape


def _pad(data: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = data.shape[-2:]
    padding = 0, round_up(columns, column_multiple) - columns, 0, round_up(rows, row_multiple) - rows
    return torch.nn.functional.pad(data, padding).contiguous()
