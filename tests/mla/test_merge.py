import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import mla
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.caches import LIMITS, problem
from nibtile.audit.inputs.views import scattered
from nibtile.mla import reference
from tests.support.helpers import FLOATS


@pytest.mark.gluon_too
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_prefix_and_a_suffix_equal_one_pass(device, dtype):
    arguments = problem(device, [3136], page_size=64, dtype=dtype)
    boundary = torch.tensor([3072], device=device)
    parts = [mla.attention(**arguments | {name: boundary}, return_lse=True) for name in ("lengths", "first_key")]
    out, lse = mla.merge(*map(torch.stack, zip(*parts, strict=True)))
    expected, expected_lse = reference.attention(**arguments)
    assert relative_error(out, expected) <= LIMITS[dtype]
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=1e-4)


@given(
    parts=st.integers(0, 5),
    rows=st.sampled_from([(), (0,), (37,), (2, 3, 4)]),
    width=st.sampled_from([0, 5, 512, 2100]),
)
def test_any_parts(device, parts, rows, width):
    """Log-sum-exps far past exp's range, and empty parts of either sign that hold NaN."""
    outs, lses = torch.randn(parts, *rows, width), 1000 + 3 * torch.randn(parts, *rows)
    empty = torch.rand(lses.shape) < 0.4
    logs = lses.double().masked_fill(empty, -torch.inf)
    expected = (outs * logs.softmax(0).nan_to_num()[..., None]).sum(0)
    outs, lses = outs.masked_fill(empty[..., None], torch.nan), lses.where(~empty, torch.inf * torch.randn(lses.shape))
    out, lse = mla.merge(scattered(outs.to(device)), scattered(lses.to(device)))
    assert relative_error(out, expected) <= 1e-5
    torch.testing.assert_close(lse.cpu().double(), logs.logsumexp(0), rtol=1e-6, atol=0)


def test_nan_in_a_part_that_counts_reaches_only_its_row(device):
    outs, lses = torch.ones(2, 3, 8, device=device), torch.zeros(2, 3, device=device)
    outs[0, 0], lses[1, 1] = torch.nan, torch.nan
    out, lse = mla.merge(outs, lses)
    assert (out.isnan().all(1).tolist(), lse.isnan().tolist()) == ([True, True, False], [False, True, False])


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"outs has shape \[2, 3, 8\], but must have \[2, 4, width\]"):
        mla.merge(torch.ones(2, 3, 8), torch.ones(2, 4))
    with pytest.raises(TypeError, match="lses is a list, but must be a tensor"):
        mla.merge(torch.ones(1, 3, 8), [torch.ones(3)])
