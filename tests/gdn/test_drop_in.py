"""Calls as they are written for flash-linear-attention."""

import pytest
import torch

from nibtile import gdn
from nibtile.audit.comparing import relative_error
from nibtile.gdn import reference
from tests.support.rule import chunked, recurrent

CHUNKS = [[0, 0], [0, 1], [1, 0]]  # of the sequences below: each chunk's sequence, and its number there


@pytest.mark.parametrize("narrow", ["q", "k", "v"])
@pytest.mark.parametrize(("operator", "leader"), [(chunked, "q"), (recurrent, "v")])
def test_mixed_dtypes(device, operator, leader, narrow):
    (q, k, v), (g, beta) = torch.randn(3, 1, 20, 2, 16, device=device), torch.rand(2, 1, 20, 2, device=device)
    inputs = {"q": q, "k": k / k.norm(dim=-1, keepdim=True), "v": v, "g": -0.1 * g, "beta": beta}
    inputs[narrow] = inputs[narrow].bfloat16()
    expected = reference.rule(**inputs)[0]
    for wants_gradient in False, True:
        out = operator(**inputs | {narrow: inputs[narrow].requires_grad_(wants_gradient)})[0]
        assert out.dtype == inputs[leader].dtype
        assert relative_error(out, expected) <= (3e-3 if narrow == leader else 2e-5)
    assert torch.autograd.grad(out.sum(), inputs[narrow])[0].dtype == torch.bfloat16


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("chunk", "features"), [(1, ()), (128, ()), (64, (5,)), (128, (16,)), (1024, (3,))])
def test_cumsum_of_each_feature_and_of_long_chunks(device, chunk, features, reverse):
    g, edges = torch.randn(3, 1, 150, *features, device=device).movedim(0, 2), torch.tensor([0, 9, 150], device=device)
    expected = reference.cumsum(g.flatten(2), chunk, reverse, edges).view(g.shape)
    assert relative_error(gdn.chunk_local_cumsum(g, chunk, reverse, None, edges, torch.float32, None), expected) <= 1e-6


def test_chunk_indices_and_an_exact_solve(device):
    k, edges = torch.randn(1, 100, 2, 16, device=device) / 4, torch.tensor([0, 70, 100], device=device)
    chunks = torch.tensor(CHUNKS, device=device)
    A = gdn.chunk_scaled_dot_kkt_fwd(k, None, None, edges, 64, torch.float32, chunks, True)
    assert relative_error(A, reference.kkt(k, cu_seqlens=edges)) <= 1e-5
    exact = gdn.solve_tril(A, edges, chunk_indices=chunks, use_graph=True)
    assert relative_error(exact, reference.solve_tril(A, edges)) <= 1e-5
    for option in {"dot_precision": "ieee"}, {"method": "forward_substitution"}:
        assert torch.equal(gdn.solve_tril(A, edges, torch.float16, **option), exact.half())
    with pytest.raises(TypeError, match="pass chunk_indices by its name"):
        gdn.solve_tril(A, edges, chunks)


def test_the_convolutions_arguments_by_position(device):
    (x, residual), weight = torch.randn(2, 1, 100, 8, device=device), torch.randn(8, 4, device=device)
    edges, chunks = torch.tensor([0, 70, 100], device=device), torch.tensor(CHUNKS, device=device)
    out, state = gdn.causal_conv1d(x, weight, None, residual, None, True, "swish", "cuda", edges, edges.cpu(), chunks)
    expected = reference.conv(x, weight, activation="silu", cu_seqlens=edges)
    assert relative_error(out, expected[0] + residual) <= 1e-5
    assert torch.equal(state.double(), expected[1])
    with pytest.raises(NotImplementedError, match="cp_context"):
        gdn.causal_conv1d(x, weight, cp_context=object())
