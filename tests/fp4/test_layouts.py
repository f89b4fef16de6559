import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile.audit.comparing import same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.fp4 import layouts


def filled(*shape):
    """Bytes that are never 0, and their row and column indices."""
    rows, columns = torch.meshgrid(torch.arange(shape[0]), torch.arange(shape[1]), indexing="ij")
    return torch.randint(1, 256, shape, dtype=torch.uint8), rows, columns


@given(rows=st.integers(0, 300), columns=st.integers(0, 21))
def test_blocked_scales(rows, columns):
    scales, r, c = filled(rows, columns)
    blocked, tiles = layouts.to_blocked(scattered(scales)), -(-columns // 4)
    assert blocked.shape == (-(-rows // 128) * tiles * 512,)
    assert torch.equal(blocked[(r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4], scales)
    assert blocked.count_nonzero() == scales.numel()
    assert torch.equal(layouts.from_blocked(blocked, rows, columns), scales)


@given(rows=st.integers(1, 300), columns=st.integers(1, 21), batch=st.integers(1, 3))
def test_permuted_scales(rows, columns, batch):
    scales, r, c = filled(rows, columns, batch)
    permuted = layouts.to_permuted(scales)
    assert torch.equal(permuted[r % 32, r % 128 // 32, r // 128, c % 4, c // 4], scales)
    assert permuted.permute(5, 2, 4, 0, 1, 3).is_contiguous()
    assert torch.equal(layouts.from_permuted(permuted.contiguous(), rows, columns), scales)


@given(m_tiles=st.integers(1, 5), column_tiles=st.integers(1, 4))
def test_aiter_codes(m_tiles, column_tiles):
    codes, n, j = filled(16 * m_tiles, 32 * column_tiles)
    shuffled = layouts.to_aiter_codes(scattered(codes))
    assert shuffled.shape == codes.shape
    assert torch.equal(shuffled.flatten()[n // 16 * 16 * codes.shape[1] + j // 16 * 256 + n % 16 * 16 + j % 16], codes)
    assert torch.equal(layouts.from_aiter_codes(shuffled), codes)


@given(rows=st.integers(1, 300), columns=st.integers(1, 21))
def test_aiter_scales(rows, columns):
    scales, r, c = filled(rows, columns)
    shuffled, width = layouts.to_aiter_scales(scales), -(-columns // 8) * 8
    assert shuffled.shape == (-(-rows // 256) * 256, width)
    at = r // 32 * 32 * width + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    assert torch.equal(shuffled.flatten()[at], scales)
    assert shuffled.count_nonzero() == scales.numel()
    assert torch.equal(layouts.from_aiter_scales(shuffled[: -(-rows // 32) * 32], rows, columns), scales)


@pytest.mark.parametrize(
    ("to", "back", "sizes"),
    [
        (layouts.to_blocked, layouts.from_blocked, (48, 32)),
        (layouts.to_aiter_scales, layouts.from_aiter_scales, (48, 32)),
        (layouts.to_aiter_codes, layouts.from_aiter_codes, ()),
    ],
)
def test_leading_axes_and_dtypes_are_kept(to, back, sizes):
    data = filled(2, 48, 32)[0].view(torch.float8_e4m3fn)
    assert same_bits(to(data)[1], to(data[1]))
    restored = back(to(data), *sizes)
    assert restored.dtype == data.dtype
    assert same_bits(restored, data)


BYTES = torch.zeros(20, 32, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layouts.to_blocked(BYTES.float()), "must have a dtype of one byte"),
        (lambda: layouts.to_blocked(BYTES[0]), "at least 2 axes"),
        (lambda: layouts.from_blocked(BYTES.flatten(), 20, 32), "640 bytes in its last axis, but 20 x 32 scales take"),
        (
            lambda: layouts.from_permuted(layouts.to_permuted(BYTES[..., None]), 200, 32),
            r"must have \[32, 4, 2, 4, 8\]",
        ),
        (lambda: layouts.to_aiter_codes(BYTES), "a multiple of 16 rows"),
        (lambda: layouts.from_aiter_scales(BYTES, 20, 32), "32 or more rows of 32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
