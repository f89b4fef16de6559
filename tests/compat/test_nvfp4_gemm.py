import pytest
import torch

from nibtile import fp4
from nibtile.audit.inputs.views import scattered
from nibtile.compat.nvfp4_gemm import custom_kernel
from nibtile.fp4 import layouts, reference

pytestmark = pytest.mark.gluon_too


def operand(device, rows, depth, batch, real_scales):
    """Codes, plain scales, 6-D scales whose padding is NaN, and the values `[L, rows, K]`."""
    if real_scales:
        tensor = fp4.quantize(torch.randn(batch, rows, depth, device=device), "nvfp4", global_scale=1.0)
    else:
        scales = torch.randint(0, 4, (batch, rows, depth // 16), device=device).float().to(torch.float8_e4m3fn)
        codes = torch.randint(0, 256, (batch, rows, depth // 2), dtype=torch.uint8, device=device)
        tensor = fp4.FP4Tensor(codes, scales, "nvfp4")
    codes, scales = tensor.codes.permute(1, 2, 0), tensor.scales.permute(1, 2, 0)
    permuted = layouts.to_permuted(scales)
    permuted.masked_fill_(layouts.to_permuted(torch.ones_like(scales)) == 0, 0x7F if real_scales else 0xFF)
    return codes, scales, permuted, reference.dequantize(tensor)


def check(device, m, n, k, batch, real_scales=True, arrange=lambda *inputs: inputs):
    (a, sfa, sfa_perm, left), (b, sfb, sfb_perm, right) = (
        operand(device, rows, k, batch, real_scales) for rows in (m, n)
    )
    c = torch.full((batch, m, n), torch.nan, dtype=torch.float16, device=device).permute(1, 2, 0)
    data = arrange(a, b, sfa, sfb, sfa_perm, sfb_perm, c)
    with torch.inference_mode():
        assert custom_kernel(data) is data[-1]
    torch.testing.assert_close(data[-1].double(), (left @ right.mT).permute(1, 2, 0), rtol=1e-3, atol=1e-3)


def typed(a, b, *others):
    *scales, c = others
    return (
        *(each.view(torch.float4_e2m1fn_x2) for each in (a, b)),
        *(each.view(torch.float8_e4m3fn) for each in scales),
        c,
    )


@pytest.mark.parametrize("real_scales", [False, True])
@pytest.mark.parametrize("shape", [(128, 256, 256, 1), (130, 200, 464, 2), (5, 135, 1040, 3), (1, 1, 16, 1)])
def test_shapes(device, shape, real_scales):
    check(device, *shape, real_scales, typed)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b, sfa, sfb, sfa_perm, sfb_perm, c: (a, b, sfa, sfb, c),
        lambda a, b, sfa, sfb, sfa_perm, sfb_perm, c: (a, b, None, None, sfa_perm, sfb_perm, c),
        lambda a, b, sfa, sfb, sfa_perm, sfb_perm, c: (a, b, sfa, sfb.fill_(0x7F), None, sfb_perm, c),
        lambda *inputs: typed(*map(scattered, inputs)),
        lambda a, b, sfa, sfb, sfa_perm, sfb_perm, c: [each.contiguous() for each in (a, b, sfa, sfb, c)],
    ],
    ids=["plain", "permuted", "mixed", "strided", "batch_innermost"],
)
@pytest.mark.parametrize("rows", [7, 40])
def test_forms_of_the_input(device, arrange, rows):
    check(device, rows, 50, 80, 2, arrange=arrange)


@pytest.mark.usefixtures("on_the_torch_tier")
def test_the_torch_tier_in_many_passes():
    check(torch.device("cpu"), 3, 300, 8208, 1, False)


@pytest.mark.gpu
@pytest.mark.parametrize("real_scales", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (128, 7168, 16384),
        (128, 4096, 7168),
        (128, 7168, 2048),
        (128, 1536, 7168),
        (2304, 4608, 7168),
        (384, 7168, 2304),
    ],
)
def test_the_problems_own_sizes(shape, real_scales):
    check("cuda", *shape, 1, real_scales, typed)


@pytest.mark.parametrize(
    ("arrange", "message"),
    [
        (lambda *data: data[:6], "data has 6 items, but must have 5 or 7"),
        (lambda a, b, *rest: (a, b[:, :8], *rest), r"b has shape \[8, 8, 1\], but must have \[N, 16, 1\]"),
        (lambda a, b, *rest: (a[:, :4], b[:, :4], *rest), "block size, 16"),
        (lambda a, b, sfa, sfb, *rest: (a, b, None, sfb, rest[-1]), "sfa is a NoneType"),
        (lambda *data: (*data[:-1], data[-1][:2]), r"c has shape \[2, 8, 1\], but must have \[4, 8, 1\]"),
    ],
)
def test_bad_arguments(arrange, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check("cpu", 4, 8, 32, 1, arrange=arrange)
