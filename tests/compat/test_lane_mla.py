import pytest
import torch

from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.views import scattered
from nibtile.compat.lane_mla import create_mla_kernel


def problem(device, lengths, tokens, heads, nope, pe, queries):
    """Shuffled pages, and NaN wherever a request has no key."""
    batch, groups = len(lengths), (nope + pe) // 8
    tables = torch.randint(-(2**31), 2**31, (batch, 1024)).int()
    cache = torch.full((batch, groups, tokens, 8), torch.nan)
    for request, length in enumerate(lengths):
        tables[request, : tokens // 64 + 1] = torch.cat([torch.randperm(tokens // 64), torch.tensor([tokens // 64])])
        keys = torch.arange(min(length, tokens))
        cache[request, :, tables[request, keys // 64] * 64 + keys % 64] = torch.randn(groups, len(keys), 8)
    q = 2 * torch.randn(batch, heads, groups, queries, 8)
    return [each.to(device) for each in (q.half(), cache.half(), tables, torch.tensor(lengths).int())]


def definition(q, cache, tables, lengths, nope):
    q, cache, tables = q.cpu().double(), cache.cpu().double(), tables.cpu()
    out = torch.zeros_like(q)
    for request, length in enumerate(lengths.clamp(max=cache.shape[2]).tolist()):
        keys, queries = torch.arange(length), q.shape[3]
        rows = cache[request][:, tables[request, keys // 64] * 64 + keys % 64]
        scores = torch.einsum("hgsl,gtl->hst", q[request], rows) * (8 * q.shape[2]) ** -0.5
        positions = max(length - queries, 0) + torch.arange(queries)
        weights = scores.masked_fill(keys > positions[:, None], -torch.inf).softmax(-1)
        out[request, :, : nope // 8] = torch.einsum("hst,gtl->hgsl", weights, rows[: nope // 8])
    return out


@pytest.mark.parametrize(
    ("lengths", "tokens", "heads", "nope", "pe", "queries"),
    [
        ([256, 70], 256, 16, 512, 64, 1),
        ([200, 999, 0], 200, 5, 64, 16, 1),
        ([130, 19, 4], 130, 3, 40, 24, 19),
        ([100], 128, 8, 512, 64, 9),
        ([33], 40, 2, 8, 0, 2),
        ([70], 70, 2, 1032, 136, 3),
    ],
)
@pytest.mark.parametrize("any_length", [False, True])
def test_against_the_definition(device, lengths, tokens, heads, nope, pe, queries, any_length):
    inputs = problem(device, lengths, tokens, heads, nope, pe, queries)
    out = torch.full_like(inputs[0], torch.nan)
    create_mla_kernel(len(lengths), tokens, heads, nope, pe, None if any_length else queries)(*inputs, out)
    assert relative_error(out, definition(*inputs, nope)) <= 5e-4
    assert (out[:, :, nope // 8 :] == 0).all()


def test_strided_tensors(device):
    inputs = problem(device, [100, 64], 100, 2, 32, 8, 3)
    out = scattered(torch.full_like(inputs[0], torch.nan))
    create_mla_kernel(2, 100, 2, 32, 8, 3)(*map(scattered, inputs), out)
    assert relative_error(out, definition(*inputs, 32)) <= 5e-4


@pytest.mark.parametrize("bad", [-1, 2, 2**31 - 1])
def test_a_page_never_leaves_its_requests_slab(device, bad):
    q, cache, tables, lengths = problem(device, [128, 128], 128, 2, 32, 8, 1)
    expected, out = definition(q, cache, tables, lengths // 2, 32), torch.empty_like(q)
    tables[:, 1] = bad
    create_mla_kernel(2, 128, 2, 32, 8, 1)(q, cache, tables, lengths, out)
    assert relative_error(out, expected) <= 5e-4


def test_bad_arguments():
    with pytest.raises(ValueError, match="num_hidden_pe is 12, but must be a multiple of 8"):
        create_mla_kernel(1, 64, 2, 32, 12, 1)
    with pytest.raises(ValueError, match="batch_size is -1"):
        create_mla_kernel(-1, 64, 2, 32, 8, 1)
    inputs = problem("cpu", [64], 64, 2, 32, 8, 3)
    with pytest.raises(ValueError, match=r"Q has shape \[1, 2, 5, 3, 8\], but must have \[1, 2, 5, 1, 8\]"):
        create_mla_kernel(1, 64, 2, 32, 8, 1)(*inputs, torch.empty_like(inputs[0]))
