"""Holding MLA attention against its definition."""

import torch

from nibtile import mla
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.caches import LIMITS
from nibtile.mla import reference


def check(arguments, expected=None, **options):
    out, lse = mla.attention(**arguments, **options, return_lse=True)
    expected_out, expected_lse = expected or reference.attention(**arguments, causal=options.get("causal", True))
    assert (out.dtype, lse.dtype) == (arguments["q_latent"].dtype, torch.float32)
    assert relative_error(out, expected_out) <= LIMITS[out.dtype]
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=1e-4)
    assert (out[expected_lse == -torch.inf] == 0).all()
    return out, lse
