from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nibtile
from nibtile import mla
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.caches import FULL, LIMITS, SMALL, in_fp8, problem, with_indices
from nibtile.audit.inputs.views import scattered
from nibtile.audit.large import far_trials
from nibtile.audit.table import VARIANTS
from nibtile.audit.trial import seeded
from nibtile.mla import heuristics, reference
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.torch import attend

pytestmark = pytest.mark.gluon_too


@pytest.fixture(params=["absorbed", "expanded"])
def form(request, monkeypatch):
    for tier in heuristics._EXPANDED_SLOWDOWN:
        monkeypatch.setitem(heuristics._EXPANDED_SLOWDOWN, tier, 0 if request.param == "expanded" else float("inf"))


def unabsorbed(device, lengths, queries, heads=3, widths=SMALL, sizes=(32, 32), **options):
    """`sizes` are nope and v."""
    arguments = problem(device, lengths, queries, heads, widths, **options)
    q, nope = arguments.pop("q_latent"), sizes[0]
    weight = torch.randn(heads * sum(sizes), widths[0]) * widths[0] ** -0.5
    return arguments | {
        "q_nope": torch.randn(*q.shape[:-1], nope).to(q),
        "kv_b_weight": weight.to(q),
        "scale": 2.5 * (nope + widths[1]) ** -0.5,
    }


def check(arguments, expected=None, causal=True, **options):
    """Either form rounds a factor of the scores to the dtype, and one of the output, which `attention` does not.

    At these scores, which spread by 2.5, that doubles its error. The log-sum-exp errs as the largest score does.
    """
    out, lse = mla.prefill(**arguments, **options, causal=causal, return_lse=True)
    expected_out, expected_lse = expected or reference.prefill(**arguments, causal=causal)
    assert relative_error(out, expected_out) <= 2 * LIMITS[out.dtype]
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=8 * LIMITS[out.dtype])
    assert (out[expected_lse == -torch.inf] == 0).all()
    return out


def test_the_two_definitions_agree():
    arguments = unabsorbed("cpu", [40, 9], 12, dtype=torch.float64)
    expected, lse = reference.prefill(**arguments)
    keys, values = arguments.pop("kv_b_weight").view(3, 64, -1).split(32, 1)
    absorbed = reference.attention(torch.einsum("bshn,hnl->bshl", arguments.pop("q_nope"), keys), **arguments)
    torch.testing.assert_close((torch.einsum("bshl,hvl->bshv", absorbed[0], values), absorbed[1]), (expected, lse))


@pytest.mark.parametrize(
    ("lengths", "queries"),
    [([300], 300), ([700, 140], 140), ([520, 1, 260, 9, 90, 0], [140, 1, 260, 0, 1, 2]), ([3, 200], 150)],
    ids=["fresh", "chunked", "mixed", "more_queries_than_keys"],
)
@pytest.mark.parametrize(("causal", "page_size"), [(True, 64), (False, None)])
def test_batches(device, form, lengths, queries, causal, page_size):
    check(unabsorbed(device, lengths, queries, page_size=page_size), causal=causal)


@pytest.mark.parametrize(
    ("widths", "sizes", "dtype"),
    [
        (FULL, (128, 128), torch.bfloat16),
        (FULL, (192, 256), torch.float16),
        ((256, 0), (64, 64), torch.float16),
        ((256, 64), (64, 128), torch.bfloat16),
        (SMALL, (128, 32), torch.float16),
        ((40, 8), (24, 20), torch.float16),
        (SMALL, (32, 32), torch.float32),
    ],
)
def test_widths(device, form, widths, sizes, dtype):
    check(unabsorbed(device, [150, 40], 20, 2, widths, sizes, dtype=dtype))


def test_left_padding(device, form):
    """Queries that lie in the padding may hold NaN."""
    arguments = unabsorbed(device, [300, 300, 300, 300], 150, first_key=[0, 131, 256, 300])
    expected = reference.prefill(**arguments)
    arguments["q_nope"][expected[1].isinf()] = torch.nan
    check(arguments, expected)


@pytest.mark.parametrize("one_buffer", [False, True])
def test_an_fp8_cache(device, form, one_buffer):
    check(in_fp8(unabsorbed(device, [200, 30], 20, widths=(256, 32)), one_buffer))


def test_sparse_queries(device, form):
    check(with_indices(unabsorbed(device, [200, 30], [5, 2]), 40))


def test_strided_tensors(device, form):
    arguments = unabsorbed(device, [70, 20], 9)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            arguments[name] = scattered(value if value.is_floating_point() else value.long())
    arguments["kv_b_weight"] = scattered(arguments["kv_b_weight"].view(3, 64, -1))
    out = scattered(torch.full_like(arguments["q_nope"], torch.nan))
    assert check(arguments, out=out) is out


def test_bad_pages_and_lengths(device, form):
    arguments = unabsorbed(device, [256, 0], 4, page_size=64, capacity=256)
    table = arguments["block_table"].long()
    kept = {"block_table": table[:, 1::2], "lengths": arguments["lengths"] // 2}
    expected = reference.prefill(**arguments | kept)
    table[0, 0::2] = torch.tensor([-1, 2**32])
    check(arguments | {"block_table": table, "lengths": table.new_tensor([2**40, -5])}, expected)


def test_bounds_that_hold_change_only_the_form(device):
    arguments = unabsorbed(device, [130, 60], [100, 3], capacity=2000)
    check(arguments, max_seqlen_q=100, max_length=130)
    check(arguments, max_seqlen_q=2**40, max_length=2**40)


@pytest.mark.parametrize(("lengths", "queries"), [([], 4), ([5], 0), ([0, 0], 4), ([], []), ([5], [0])])
def test_nothing_to_do(device, form, lengths, queries):
    check(unabsorbed(device, lengths, queries))


@pytest.mark.parametrize("workspace", [90_000, 200_000, 600_000])
@pytest.mark.parametrize("packed", [False, True])
def test_many_passes(device, form, monkeypatch, workspace, packed):
    """Over heads, and over requests too. Some packed queries are in no request."""
    pytest.importorskip("triton")
    monkeypatch.setattr("nibtile.mla.common.forms._WORKSPACE_BYTES", workspace)
    monkeypatch.setattr(attend, "_PASS_ROWS", 64)
    arguments = unabsorbed(device, [200, 40, 129], [40, 40, 40] if packed else 40, 5)
    if packed:
        arguments["cu_seqlens_q"] = torch.tensor([3, 50, 51, 111], device=device)
    check(arguments)


@given(requests=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 150)), min_size=1, max_size=3))
def test_any_mixed_batch(device, form, requests):
    lengths, queries = map(list, zip(*requests, strict=True))
    torch.manual_seed(sum(lengths))
    check(unabsorbed(device, lengths, queries, 2))


@pytest.mark.parametrize(
    ("requests", "tokens", "most_queries", "longest", "expands"),
    [
        (1, 4096, 4096, 4096, True),
        (4, 2048, 512, 8192, True),
        (4, 768, 192, 8192, True),
        (8, 1024, 128, 8192, False),
        (64, 2048 + 63, 2048, 8192, False),  # the decoding requests' contexts would be expanded for one query each
        (1, 1, 1, 1, False),
    ],
)
def test_the_choice_of_form(requests, tokens, most_queries, longest, expands):
    q, cache = torch.empty(1, tokens, 16, 128, device="meta"), torch.empty(requests, longest, 576, device="meta")
    edges = torch.empty(requests + 1)
    params = AttentionParams(
        q, q, *cache.split(FULL, -1), None, None, None, None, edges, 1.0, True, False, "pages", q, None
    )
    assert heuristics.expanding_is_cheaper("hopper", params, most_queries, longest) == expands


@pytest.mark.gpu(tier="hopper")
@pytest.mark.parametrize("form", ["expanded"], indirect=True)
@pytest.mark.parametrize("queries", [300, [700, 0, 1, 129, 40, 520]], ids=["dense", "packed"])
@pytest.mark.parametrize(("causal", "page_size", "fp8"), [(True, 64, False), (False, 16, False), (True, 1, True)])
def test_many_jobs_for_each_hopper_program(form, queries, causal, page_size, fp8):
    """Of one tile of keys, of several and of none. Programs draw them in any order, which must change no bit."""
    lengths, first_key = [700, 90, 1500, 0, 1029, 400], [0, 0, 300, 0, 1029, 129]
    arguments = unabsorbed("cuda", lengths, queries, 44, FULL, (128, 128), page_size=page_size, first_key=first_key)
    arguments = in_fp8(arguments) if fp8 else arguments
    assert nibtile.tier_of(mla.prefill, **arguments, causal=causal) == "hopper"
    first = check(arguments, causal=causal)
    assert all(same_bits(mla.prefill(**arguments, causal=causal), first) for _ in range(20))


@pytest.mark.gpu(gib=6)
def test_128_heads_at_128k_tokens(form):
    arguments = unabsorbed("cuda", [2**17], 256, 128, FULL, (128, 128), page_size=64)
    out = mla.prefill(**arguments)
    sample = {name: arguments[name][:, -8:, 5::61] for name in ("q_nope", "q_rope")}
    sample["kv_b_weight"] = arguments["kv_b_weight"].view(128, 256, 512)[5::61]
    assert relative_error(out[:, -8:, 5::61], reference.prefill(**arguments | sample)[0]) <= 8e-3


@pytest.mark.gpu
def test_a_graph_replays_within_its_bounds(form):
    arguments = unabsorbed("cuda", [900, 300], [200, 100], page_size=64)
    early = {"lengths": torch.ones_like(arguments["lengths"]), "cu_seqlens_q": arguments["cu_seqlens_q"].sign()}
    fresh, graph = check(arguments), torch.cuda.CUDAGraph()
    mla.prefill(**arguments | early)
    with torch.cuda.graph(graph):
        out = mla.prefill(**arguments | early)
    for name, tensor in early.items():
        tensor.copy_(arguments[name])
    graph.replay()
    assert same_bits(out, fresh)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("kv_b_weight", lambda w: w[:-1], r"has shape \[191, 128\], but must have \[3 \* \(32 \+ v\), L\] or"),
        ("kv_b_weight", lambda w: w[:96], r"kv_b_weight has shape \[96, 128\]"),
        (
            "kv_b_weight",
            lambda w: w[:, :64],
            r"latent_cache has shape \[1, 16, 128\], but must have \[pages, page_size, 64\]",
        ),
        ("kv_b_weight", lambda w: w.float(), "kv_b_weight has dtype torch.float32"),
        ("q_nope", lambda q: q[0], r"q_nope has shape \[2, 3, 32\], but must have \[B, S, H, nope\]"),
        ("max_length", lambda _: -1, "max_length is -1, but must not be negative"),
        ("max_seqlen_q", lambda _: torch.tensor(2), "max_seqlen_q is a Tensor, but must be an int or None"),
    ],
)
def test_bad_arguments(name, change, message):
    arguments = unabsorbed("cpu", [9], 2)
    with pytest.raises((TypeError, ValueError), match=message):
        mla.prefill(**arguments | {name: change(arguments.get(name))})


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="`nibtile audit` tries cuBLAS itself")
def test_no_view_past_32_bits_reaches_a_batched_product(monkeypatch):
    pytest.importorskip("triton")
    trial, spans = seeded(VARIANTS["mla.prefill, absorbed"], torch.device("cpu")), []
    trial = replace(trial, arguments=trial.arguments | {"out": torch.zeros_like(trial.arguments["q_nope"])})
    expected = trial.expected()

    def bmm(left, right, out=None, real=torch.bmm):
        views = [each for each in (left, right, out) if each is not None]
        spans.extend((size - 1) * step for each in views for size, step in zip(each.shape, each.stride(), strict=True))
        return real(left, right, out=out)

    monkeypatch.setattr(torch, "bmm", bmm)
    monkeypatch.setattr(torch.Tensor, "bmm", bmm)
    with nibtile.use_tier("triton"):
        for far in far_trials(trial, torch.device("cpu")):
            trial.hold(far.runner()(), expected)
    assert 0 < max(spans) < 2**24
