import pytest
import torch

from nibtile import fp4
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.views import scattered
from nibtile.compat.mxfp4_mm import custom_kernel
from nibtile.fp4 import layouts, reference

pytestmark = pytest.mark.gluon_too


def check(device, m, n, k, arrange=lambda *inputs: inputs):
    a, b = torch.randn(m, k, device=device).bfloat16(), fp4.quantize(torch.randn(n, k, device=device), "mxfp4")
    scales = layouts.to_aiter_scales(b.scales)
    scales[layouts.to_aiter_scales(torch.ones_like(b.scales)) == 0] = 0xFF
    left, codes, scales = arrange(a, layouts.to_aiter_codes(b.codes), scales)
    result, expected = custom_kernel((left, None, None, codes, scales)), reference.linear(a, b, activations="mxfp4")
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(result.double(), expected, rtol=1e-2, atol=1e-2)
    assert relative_error(result, expected) <= 2**-8


@pytest.mark.parametrize(
    "shape", [(1, 16, 64), (4, 48, 512), (9, 80, 832), (33, 272, 320), (130, 144, 1088), (0, 16, 64)]
)
def test_shapes(device, shape):
    check(device, *shape)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, codes, scales: (a, codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)),
        lambda a, codes, scales: (a, codes, scales[:64].clone()),
        lambda *inputs: map(scattered, inputs),
    ],
    ids=["typed", "fewest_rows", "strided"],
)
def test_forms_of_the_input(device, arrange):
    check(device, 3, 48, 192, arrange)


@pytest.mark.usefixtures("on_the_torch_tier")
def test_the_torch_tier_in_many_passes():
    check("cpu", 3, 304, 8256)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (32, 2880, 512), (64, 7168, 2048), (256, 3072, 1536)]
)
def test_the_problems_own_sizes(shape):
    check("cuda", *shape)


@pytest.mark.parametrize(
    ("arrange", "message"),
    [
        (lambda a, codes, scales: (a.half(), codes, scales), "A has dtype torch.float16"),
        (lambda a, codes, scales: (a[:, :32], codes, scales), "K = 32, but K must be a multiple of 64"),
        (lambda a, codes, scales: (a, codes[:8], scales), "N = 8, but N must be a multiple of 16"),
        (lambda a, codes, scales: (a, codes, scales[:16]), "B_scale_sh has 16 rows, but must have 32 or more"),
    ],
)
def test_bad_arguments(arrange, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check("cpu", 2, 16, 64, arrange)
