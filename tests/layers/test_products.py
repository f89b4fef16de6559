"""The step's GEMVs and its dense GEMM, against float64."""

import pytest
import torch

from nibtile import fp4
from nibtile.audit.comparing import relative_error
from nibtile.fp4.common.routing import route
from nibtile.fp4.experts import check_activation
from nibtile.fp4.reference import activated
from nibtile.layers.params import Matrix, Norm
from nibtile.layers.reference import normalised
from nibtile.layers.triton.dense_gemm import dense_gemm, dense_moe
from nibtile.layers.triton.dense_gemv import dense_gemv
from nibtile.layers.triton.gemv import Gemv
from tests.support.weights import every_code_and_scale

FORMATS = [None, *(pytest.param(each, marks=pytest.mark.gpu(tier="any")) for each in ("nvfp4", "mxfp4"))]
SUMS, ROUNDED = 2e-6, 3e-3  # The FP4 GEMV rounds a normalised x to bf16, as a layer in front of it would.


def among_nan(values):
    """The same rows, with NaN after each."""
    wider = values.new_full((*values.shape[:-1], values.shape[-1] + 16), torch.nan)
    return wider[..., :-16].copy_(values)


def normal(where, *shape, dtype=torch.bfloat16):
    return among_nan(torch.randn(shape, device=where).to(dtype))


def matrix(where, format, *shape, bias=True):
    """With its values and its bias in float64. Blocks differ in size, and rows in their tensor scale."""
    sizes = torch.rand(*shape[:-1], -(-shape[-1] // 16), device=where).mul(3).exp2().repeat_interleave(16, -1)
    weight = torch.randn(shape, device=where) * sizes[..., : shape[-1]] / shape[-1] ** 0.5
    if format is None:
        values = weight = among_nan(weight.bfloat16())
    else:
        scale = torch.rand(shape[:-1], device=where).add(1) / 500 if format == "nvfp4" else None
        plain = fp4.quantize(weight, format, global_scale=scale)
        weight, values = fp4.pack(plain), plain.dequantize(torch.float32)
    added = normal(where, *shape[:-1]) if bias else None
    return Matrix.of(weight, added), values.double(), 0 if added is None else added.double()


def gemv(call):
    if call.matrices[0].format is None:
        dense_gemv(call)
    else:
        from nibtile.layers.ampere.fp4_gemv import fp4_gemv

        fp4_gemv(call)
    return call.out


def result(where, *shape):
    return among_nan(torch.full(shape, torch.nan, device=where))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("sizes", "k"), [((5, 18, 3), 96), ((9,), 5216), pytest.param((4097, 70), 14336, marks=pytest.mark.gpu)]
)
def test_matrices_side_by_side(where, format, sizes, k):
    (matrices, values, biases), x = zip(*(matrix(where, format, n, k) for n in sizes), strict=True), normal(where, 2, k)
    out = gemv(Gemv(x, matrices, result(where, 2, sum(sizes)), is_in_step=len(sizes) > 1))
    assert relative_error(out, x.double() @ torch.cat(values).T + torch.cat(biases)) <= SUMS
    assert out.as_strided((2, 16), out.stride(), sum(sizes)).isnan().all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("size", "offset"), [(1e-3, 0), (3e4, 1)])
def test_a_norm_before_and_the_residual_after(where, format, size, offset):
    (weight, values, bias), norm = matrix(where, format, 21, 1056), Norm(normal(where, 1056), 1e-6, offset)
    x, residual = among_nan(normal(where, 1, 1056) * size), normal(where, 1, 21)
    out = gemv(Gemv(x, [weight], result(where, 1, 21), norm, residual=residual, scale=0.3))
    expected = residual + 0.3 * (normalised(x, norm) @ values.T + bias)
    assert relative_error(out, expected) <= (ROUNDED if format else SUMS)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("choices", "activation", "hidden", "width"),
    [
        (3, "clamped_swiglu", 32, 32),
        *(
            pytest.param(*each, marks=pytest.mark.gpu)
            for each in [(1, "silu", 160, 96), (4, "clamped_swiglu", 2880, 2880), (10, "silu", 2048, 1408)]
        ),
    ],
)
def test_experts(where, format, choices, activation, hidden, width):
    up, down = matrix(where, format, 11, 2 * width, hidden), matrix(where, format, 11, hidden, width)
    x, residual, weights = normal(where, 2, hidden), normal(where, 2, hidden), torch.rand(2, choices, device=where)
    ids, between = torch.rand(2, 11, device=where).topk(choices).indices.int(), normal(where, 2 * choices, width)
    gemv(Gemv(x, up[0].halves(), between, activation=check_activation(activation), ids=ids))
    out = gemv(Gemv(between, [down[0]], result(where, 2, hidden), ids=ids, routing_weights=weights, residual=residual))
    both = torch.einsum("tk,tcnk->tcn", x.double(), up[1][ids]) + up[2][ids]
    assert relative_error(between, activated(both, activation).flatten(0, 1)) <= 2**-8
    results = torch.einsum("tck,tcnk->tcn", between.double().view(2, choices, -1), down[1][ids]) + down[2][ids]
    assert relative_error(out, residual + (results * weights[..., None]).sum(1)) <= SUMS


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tokens", "choices", "k"), [(5, 9, 256), (3, 16, 96), (4, 5, 800), (3, 11, 32), (1, 10, 384)])
def test_a_sum_over_more_experts_than_warps(format, tokens, choices, k):
    """One expert's x is too large for the fast FP4 step, and the last token has an id that names no expert."""
    (weight, values, bias), x = matrix("cuda", format, 7, 50, k), normal("cuda", tokens, choices, k)
    ids, weights = torch.randint(1, 7, (tokens, choices)).cuda(), torch.rand(tokens, choices).cuda()
    x[0, -1] *= 2.0**40
    weights[0, -1] *= 2.0**-40
    terms = (torch.einsum("tck,tcnk->tcn", x.double(), values[ids]) + bias[ids]) * weights[..., None]
    ids[-1, 1], x[-1, 1], weights[-1, 1], terms[-1, 1] = 7, torch.nan, torch.nan, 0
    out = gemv(Gemv(x.flatten(0, 1), [weight], result("cuda", tokens, 50), ids=ids, routing_weights=weights))
    assert max(map(relative_error, out, terms.sum(1))) <= SUMS


@pytest.mark.gpu(tier="any")
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_every_code_and_scale_is_exact(format):
    weight = every_code_and_scale(format, "cuda")
    x, expected = torch.eye(32, dtype=torch.bfloat16, device="cuda"), weight.dequantize(torch.float32).T
    out = gemv(Gemv(x, [Matrix.of(fp4.pack(weight))], result("cuda", 32, 256)))
    finite = expected.isfinite().all(0)
    assert torch.equal(out[:, finite], expected[:, finite])
    assert out[:, 255].isnan().all()


@pytest.mark.gpu(tier="any")
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("beside", [0.0, 1.0, -(2.0**127), 2.0**-133])
def test_x_of_every_size_is_exact(format, beside):
    """Its neighbour meets zeros. The result is as near to 1 as the format's scales allow."""
    exponents = torch.arange(-133, 128.0)
    x, values = torch.zeros(len(exponents), 288), torch.zeros(len(exponents), 288)
    at = range(len(x)), torch.randint(288, (len(x),))
    x[at], x[at[0], at[1] ^ 1] = exponents.exp2() * (torch.rand(len(x)) + 1).clamp(max=1.99), beside
    values[at] = -6 * (-exponents).clamp(*(-9, 8) if format == "nvfp4" else (-127, 125)).exp2()
    weight = fp4.quantize(values.cuda(), format, global_scale=torch.ones(()).cuda() if format == "nvfp4" else None)
    x = x.to("cuda", torch.bfloat16)
    out = gemv(Gemv(x, [Matrix.of(fp4.pack(weight))], result("cuda", len(x), len(x))))
    assert torch.equal(out.diagonal().double(), (x.double() * values.cuda()).sum(1))


@pytest.mark.parametrize(("rows", "dtype"), [(2, torch.bfloat16), (19, torch.float32), (130, torch.bfloat16)])
def test_a_batch_on_dense_weights(where, rows, dtype):
    matrices, values, biases = zip(*(matrix(where, None, n, 296) for n in (33, 7)), strict=True)
    x, matrices = normal(where, rows, 296, dtype=dtype), [each._replace(data=each.data.to(dtype)) for each in matrices]
    dense_gemm(x, matrices, out := result(where, rows, 40), scale=0.5)
    assert relative_error(out, 0.5 * (x.double() @ torch.cat(values).T + torch.cat(biases))) <= SUMS


def test_dense_experts_under_skewed_routing(where):
    (weight, values, bias), x = matrix(where, None, 5, 70, 40), normal(where, 37, 40)
    ids = torch.stack([torch.full((37,), 3), torch.randint(2, (37,))], 1).to(where)
    routes = route(ids, 5, 16)
    dense_gemm(x, [weight], out := result(where, 74, 70), routes=(routes, 16), gathers=True)
    expected = torch.einsum("tk,tcnk->tcn", x.double(), values[ids]) + bias[ids]
    assert relative_error(out[routes.rows], expected.flatten(0, 1)) <= SUMS


@pytest.mark.parametrize(
    ("tokens", "gated", "interleaved"),
    [(1, True, False), (2, False, False), (20, True, False), (20, False, False), (2, True, True)],
)
def test_a_dense_expert_layer(where, tokens, gated, interleaved):
    """A few tokens take two GEMVs, and more two GEMMs. No token has the first expert."""
    (up, first, up_bias), (down, second, down_bias) = (
        matrix(where, None, 12, 40 * (1 + gated), 48),
        matrix(where, None, 12, 48, 40),
    )
    up.data[0], down.data[0] = torch.nan, torch.nan
    if interleaved:
        turns = torch.arange(80, device=where).view(2, 40).T.flatten()
        up = Matrix.of(up.data[:, turns], up.bias[:, turns])
    x, ids, weights = (
        normal(where, tokens, 48),
        torch.randint(1, 12, (tokens, 3)).to(where),
        torch.rand(tokens, 3).to(where),
    )
    rows = activated(torch.einsum("tk,tcnk->tcn", x.double(), first[ids]) + up_bias[ids], "silu", gated)
    terms = (torch.einsum("tck,tcnk->tcn", rows, second[ids]) + down_bias[ids]) * weights[..., None]
    ids[0, 1], weights[0, 1], terms[0, 1] = -1, torch.nan, 0
    dense_moe(x, up, down, ids, weights, check_activation("silu", gated), out := x.new_empty(x.shape), interleaved)
    assert relative_error(out, terms.sum(1)) <= 2**-7
