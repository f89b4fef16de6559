import pytest
import torch

from nibtile import gdn
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.views import scattered
from nibtile.gdn import reference
from tests.support.helpers import FLOATS


def test_a_worked_example(device):
    ones = torch.ones(1, 18, 1, device=device)
    assert gdn.chunk_local_cumsum(ones, 16).flatten().tolist() == [*range(1, 17), 1, 2]
    assert gdn.chunk_local_cumsum(ones, 16, reverse=True, scale=2).flatten().tolist() == [*range(32, 0, -2), 4, 2]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("chunk", "heads", "dtype"), list(zip([16, 32, 64], [1, 5, 40], FLOATS, strict=True)))
def test_dense_and_packed(device, chunk, heads, dtype, reverse):
    g = scattered(torch.randn(2, 130, heads, device=device).to(dtype))
    result = gdn.chunk_local_cumsum(g, chunk, reverse, 0.5)
    assert result.dtype == torch.float32
    assert relative_error(result, 0.5 * reference.cumsum(g, chunk, reverse)) <= 1e-6

    cu_seqlens = torch.tensor([0, 0, 65, 65, 130], device=device)
    result = gdn.chunk_local_cumsum(g[:1], chunk, reverse, cu_seqlens=cu_seqlens, output_dtype=torch.float16)
    assert result.dtype == torch.float16
    assert relative_error(result, reference.cumsum(g[:1], chunk, reverse, cu_seqlens)) <= 5e-4
