import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import gdn
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.gdn import reference
from tests.support.helpers import FLOATS

fused = gdn.chunk_gated_delta_rule_fwd_kkt_solve
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 3e-3, torch.float16: 2e-3}


def correlated(device, shape=(1, 130, 2, 128), *, heads=None, dtype=torch.bfloat16, chunk=64, cu_seqlens=None, norm=1):
    """Keys of cosine 0.9, beta near 0.835 and little decay: the inverse is far from I - A."""
    batch, tokens, key_heads, width = shape
    k = norm * torch.nn.functional.normalize(3 * torch.randn(key_heads, width) + torch.randn(shape), dim=-1)
    gate_shape = batch, tokens, heads or key_heads
    g = reference.cumsum(-0.002 * torch.rand(gate_shape), chunk, cu_seqlens=cu_seqlens).float()
    return k.to(device, dtype), g.to(device), (0.825 + 0.02 * torch.rand(gate_shape)).to(device)


def check(k, g, beta, cu_seqlens=None, chunk=64, dtype=None, limit=None):
    result = fused(k, g, beta, cu_seqlens, chunk, dtype)
    assert result.dtype == (dtype or k.dtype)
    assert result.is_contiguous()
    expected = reference.kkt_solve(k, g, beta, cu_seqlens, chunk)
    assert relative_error(result, expected) <= (limit or LIMITS[result.dtype])
    return result


def test_the_definition_on_a_worked_example():
    k = torch.tensor([[1.0, 0], [1, 0], [1, 1]]).view(1, 3, 1, 2)
    g, beta = torch.tensor([1, 0.5, 0.25]).log().view(1, 3, 1), torch.tensor([1, 0.5, 2]).view(1, 3, 1)
    assert torch.allclose(
        reference.kkt(k, g, beta)[0, :, 0, :3].float(), torch.tensor([[0, 0, 0], [0.25, 0, 0], [0.5, 1, 0]])
    )
    inverse = torch.tensor([[1, 0, 0], [-0.25, 1, 0], [-0.25, -1, 1]])
    assert torch.allclose(reference.kkt_solve(k, g, beta)[0, :, 0, :3].float(), inverse)


@pytest.mark.parametrize("chunk", [16, 32, 64])
@pytest.mark.parametrize(("key_dtype", "out_dtype"), list(itertools.product(FLOATS, FLOATS)))
def test_correlated_keys(device, chunk, key_dtype, out_dtype):
    result = check(*correlated(device, (2, 100, 2, 128), dtype=key_dtype, chunk=chunk), chunk=chunk, dtype=out_dtype)
    column = torch.arange(chunk, device=device) - (torch.arange(100, device=device) % chunk)[:, None]
    by_head = result.transpose(1, 2)
    assert (by_head[..., column == 0] == 1).all()
    assert (by_head[..., column > 0] == 0).all()


@pytest.mark.parametrize("width", [1, 24, 64, 96, 192, 256])
def test_key_widths_and_grouped_heads(device, width):
    check(*correlated(device, (1, 70, 2, width), heads=6))


@pytest.mark.parametrize(("gated", "weighted"), [(False, False), (False, True), (True, False)])
def test_without_gate_or_beta(device, gated, weighted):
    k, g, beta = correlated(device, heads=4)
    check(k, g if gated else None, beta if weighted else None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gates(device, dtype):
    k, g, beta = correlated(device)
    check(k, g.to(dtype), beta.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gate_that_rises_and_falls_with_negative_beta(device, dtype):
    k = torch.nn.functional.normalize(torch.randn(2, 195, 2, 64), dim=-1).to(device, torch.bfloat16)
    check(k, torch.randn(2, 195, 2, device=device), torch.randn(2, 195, 2, device=device) / 2, dtype=dtype)


def test_gate_differences_are_clamped(device):
    k, g = torch.ones(1, 3, 1, 1, device=device), torch.tensor([0.0, 80, -80], device=device).view(1, 3, 1)
    lower = gdn.chunk_scaled_dot_kkt_fwd(k, g)[0, :, 0].cpu()
    assert torch.allclose(lower[[1, 2, 2], [0, 0, 1]].log(), torch.tensor([50.0, -50, -50]))
    check(k, g, None)


@pytest.mark.parametrize("chunk", [16, 32, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_keys_whose_inverse_leaves_fp16s_range(device, chunk, dtype):
    k, g, beta = correlated(device, (1, 100, 2, 128), chunk=chunk, norm=2)
    assert reference.kkt_solve(k, g, beta, chunk_size=chunk).abs().max() > (65504 if chunk > 16 else 1000)
    check(k, g, beta, chunk=chunk, dtype=dtype)
    lower = gdn.chunk_scaled_dot_kkt_fwd(k, g, beta, chunk_size=chunk)
    assert relative_error(gdn.solve_tril(lower, output_dtype=dtype), reference.solve_tril(lower)) <= LIMITS[dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("strength", [0.99, 1.0, 1.2, 1.45, 1.9, 2.0])
def test_one_key_repeated(device, strength, dtype):
    k, g, beta = correlated(device, (1, 64, 4, 128))
    beta = torch.full_like(beta, strength)
    check(k[:, :1].expand_as(k), g / 10, beta, dtype=dtype, limit=2e-2 if strength > 1 else None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_very_strong_decay(device, dtype):
    k, g, beta = correlated(device, (1, 65, 2, 128))
    check(k, gdn.chunk_local_cumsum(torch.full_like(g, -30), 64), beta, dtype=dtype)


def test_one_token_of_one_feature(device):
    assert fused(*correlated(device, (1, 1, 1, 1))).flatten().tolist() == [1] + [0] * 63


def test_nan_stays_in_its_chunk(device):
    k, g, beta = correlated(device)
    clean = fused(k, g, beta)
    k[0, 70, 0, 3], g[0, 5, 1] = torch.nan, torch.nan
    result = fused(k, g, beta)
    assert result[0, 70, 0].isnan().any()
    assert result[0, 5, 1].isnan().any()
    assert same_bits(result[0, :64, 0], clean[0, :64, 0])
    assert same_bits(result[0, 64:, 1], clean[0, 64:, 1])


@pytest.mark.parametrize("chunk", [16, 32, 64])
@pytest.mark.parametrize(("dtype", "index_dtype"), [(torch.bfloat16, torch.int32), (torch.float32, torch.int64)])
def test_packed_equals_separate_calls_bit_for_bit(device, chunk, dtype, index_dtype):
    edges = [0, 0, 65, 65, 130, 131, 200]
    cu_seqlens = torch.tensor(edges, dtype=index_dtype, device=device)
    inputs = correlated(device, (1, 200, 2, 64), heads=4, chunk=chunk, cu_seqlens=cu_seqlens)
    packed = check(*inputs, cu_seqlens, chunk, dtype)
    for start, end in itertools.pairwise(edges):
        alone = fused(*(each[:, start:end] for each in inputs), chunk_size=chunk, output_dtype=dtype)
        assert torch.equal(packed[:, start:end], alone)


@pytest.mark.parametrize("edges", [[0, 100], [7, 30, 100], [50]])
def test_rows_in_no_sequence_are_zeros(device, edges):
    cu_seqlens = torch.tensor(edges, device=device)
    k, g, beta = correlated(device, (1, 128, 2, 64), cu_seqlens=cu_seqlens)
    outside = torch.tensor([not edges[0] <= row < edges[-1] for row in range(128)], device=device)
    for each in (k, g, beta):
        each[:, outside] = torch.nan
    lower = gdn.chunk_scaled_dot_kkt_fwd(k, g, beta, cu_seqlens)
    assert (lower[:, outside] == 0).all()
    lower[:, outside] = torch.nan
    for result in (
        check(k, g, beta, cu_seqlens),
        gdn.solve_tril(lower, cu_seqlens),
        gdn.chunk_local_cumsum(g, 64, cu_seqlens=cu_seqlens),
    ):
        assert (result[:, outside] == 0).all()


def test_boundaries_beyond_the_tensor_are_clamped(device):
    inputs = correlated(device)
    wild, tame = (torch.tensor(edges, device=device) for edges in ([-(2**40), 70, 2**40], [0, 70, 130]))
    assert same_bits(fused(*inputs, wild), fused(*inputs, tame))


def test_disordered_boundaries_stay_inside_the_tensors(device):
    rooms = [
        torch.full((1, 400, *each.shape[2:]), torch.nan, dtype=each.dtype, device=device) for each in correlated(device)
    ]
    inputs = [room[:, 135:265].copy_(each) for room, each in zip(rooms, correlated(device), strict=True)]
    out = torch.full((1, 400, 2, 64), 7.0, device=device)
    cu_seqlens = torch.tensor([0, 70, 2**31 + 5, -9, 100, 3], device=device)
    torch.ops.nibtile.gdn_kkt(*inputs, cu_seqlens, True, out[:, 135:265])
    assert out.isfinite().all()
    assert (out[:, :135] == 7).all()
    assert (out[:, 265:] == 7).all()


@pytest.mark.parametrize("chunk", [16, 32, 64])
@pytest.mark.parametrize("dtype", FLOATS)
def test_fused_equals_unfused_bit_for_bit(device, chunk, dtype):
    k, g, beta = correlated(device, (2, 100, 2, 128), chunk=chunk)
    lower = gdn.chunk_scaled_dot_kkt_fwd(k, g, beta, chunk_size=chunk)
    assert relative_error(lower, reference.kkt(k, g, beta, chunk_size=chunk)) <= 1e-5
    assert torch.equal(gdn.solve_tril(lower, output_dtype=dtype), fused(k, g, beta, None, chunk, dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_solve_tril_reads_only_below_the_diagonal(device, dtype):
    lower = reference.kkt(*correlated(device)).to(dtype)
    result = gdn.solve_tril(scattered(lower.masked_fill(lower == 0, torch.nan)))
    assert relative_error(result, reference.solve_tril(lower)) <= 1e-5


def test_strided_inputs(device):
    cu_seqlens = torch.tensor([0, 33, 130], device=device)
    check(*map(scattered, (*correlated(device, heads=4), cu_seqlens)))
    check(*map(scattered, correlated(device, (2, 70, 2, 32))))


@pytest.mark.parametrize("shape", [(0, 64, 2, 16), (2, 0, 2, 16), (2, 5, 0, 16)])
def test_empty_inputs(device, shape):
    k, g, beta = correlated(device, shape)
    assert gdn.solve_tril(fused(k, g, beta)).shape == (*shape[:3], 64)
    assert gdn.chunk_local_cumsum(g, 64).shape == shape[:3]


@given(lengths=st.lists(st.integers(0, 80), min_size=1, max_size=6), chunk=st.sampled_from([16, 32, 64]))
def test_any_packing(device, lengths, chunk):
    torch.manual_seed(sum(lengths))
    cu_seqlens = torch.tensor([0, *lengths], device=device).cumsum(0)
    check(*correlated(device, (1, sum(lengths), 1, 32), chunk=chunk, cu_seqlens=cu_seqlens), cu_seqlens, chunk)


@pytest.mark.gpu
def test_21_batches_of_195_tokens_and_32_heads():
    check(*correlated("cuda", (21, 195, 32, 64)))


@pytest.mark.gpu
def test_2050_short_sequences_of_32_heads():
    cu_seqlens = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(1, 9, (2050,)).cumsum(0)]).cuda()
    check(*correlated("cuda", (1, int(cu_seqlens[-1]), 32, 32), cu_seqlens=cu_seqlens), cu_seqlens)


@pytest.mark.gpu(gib=16)
def test_more_than_2_to_the_31_elements():
    k, g, beta = (each.repeat(1, 2**14 + 2, *[1] * (each.ndim - 2)) for each in correlated("cuda", (1, 64, 32, 64)))
    k[:, -64:] = k[:, -64:].flip(1)
    result = fused(k, g, beta)
    assert g.numel() > 2**25
    assert k.numel() > 2**31
    expected = reference.kkt_solve(k[:, -128:], g[:, -128:], beta[:, -128:])
    assert relative_error(result[:, -128:], expected) <= 3e-3
    assert relative_error(gdn.solve_tril(result, None, None)[:, -64:], reference.solve_tril(result[:, -64:])) <= 3e-3


K, G = torch.zeros(1, 8, 2, 4), torch.zeros(1, 8, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fused(K, chunk_size=128), "chunk_size is 128, but must be 16, 32 or 64"),
        (lambda: fused(K[0]), r"k has shape \[8, 2, 4\], but must have \[B, T, H, K\]"),
        (lambda: fused(K.double()), "k has dtype torch.float64"),
        (lambda: fused(K, torch.zeros(1, 8, 3)), "g has 3 heads, but must have a multiple of k's 2"),
        (lambda: fused(K, G, torch.zeros(1, 8, 4)), r"beta has shape \[1, 8, 4\], but must have \[1, 8, 2\]"),
        (lambda: fused(K, G.to("meta")), "g is on meta, but must be on cpu"),
        (lambda: fused(K, cu_seqlens=[0, 8]), "cu_seqlens is a list, but must be a tensor"),
        (lambda: fused(K, cu_seqlens=torch.tensor([], dtype=torch.int32)), "cu_seqlens is empty"),
        (lambda: fused(K.expand(2, -1, -1, -1), cu_seqlens=torch.tensor([0, 8])), "k has a batch of 2"),
        (lambda: fused(K, output_dtype=torch.int8), "output_dtype is torch.int8"),
        (lambda: fused(K[:, :1].expand(-1, 2**30 + 1, -1, -1)), "number of tokens is 1073741825"),
        (lambda: gdn.solve_tril(K), "chunk_size, the last axis of A, is 4"),
        (lambda: gdn.chunk_local_cumsum(G, 48), "chunk_size is 48"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
