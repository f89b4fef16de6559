"""`mla.index_topk` against its definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nibtile
from nibtile import mla
from nibtile.audit.inputs import caches
from nibtile.audit.inputs.indexer import FP8, problem
from nibtile.mla import reference
from nibtile.mla.common import index_passes

pytestmark = pytest.mark.gluon_too


def check(arguments, **options):
    chosen = mla.index_topk(**arguments, **options)
    assert chosen.dtype == torch.int32
    assert torch.equal(chosen, reference.index_topk(**arguments, **options))
    return chosen


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.float16, torch.float32])
@pytest.mark.parametrize("page_size", [None, 64])
def test_decode(device, dtype, page_size):
    check(problem(device, [300, 0, 5, 16, 17], 1, 16, 64, page_size=page_size, dtype=dtype))


@pytest.mark.parametrize(
    ("heads", "width", "dtype", "page_size"),
    [(64, 128, FP8, None), (32, 128, torch.bfloat16, 128), (128, 128, FP8, 4), (20, 128, FP8, 48), (3, 24, FP8, 1)],
)
@pytest.mark.parametrize("packed", [False, True])
def test_prompts(device, heads, width, dtype, page_size, packed):
    queries = [9, 0, 1, 11] if packed else 11
    arguments = problem(device, [140, 9, 70, 7], queries, 8, heads, width, page_size, dtype, first_key=[67, 0, 1, 0])
    check(arguments)
    check(arguments, causal=False, return_positions=True)


def test_fp8_keys_with_queries_that_are_not(device):
    arguments = problem(device, [200], 2, dtype=FP8)
    check(arguments | {"q": (arguments["q"].float() * 1000).bfloat16() // 512 * 2**20})


@pytest.mark.parametrize("packed", [False, True])
@given(seed=st.integers(0, 999), k=st.sampled_from([1, 7, 200]))
def test_each_query_with_bounds_of_its_own(device, packed, seed, k):
    torch.manual_seed(seed)
    arguments = problem(device, torch.randint(150, (2,)).tolist(), [1, 4] if packed else 3, k, capacity=150)
    starts, ends = torch.randint(-60, 120, (2, *arguments["q"].shape[:-2])).to(device)
    check(arguments, key_starts=starts, key_ends=(ends + 60).int())


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_real_scores_are_the_highest_but_for_rounding(device, dtype):
    arguments = problem(device, [900, 400], 2, 64, 64, dtype=dtype, whole=False)
    chosen = mla.index_topk(**arguments, return_positions=True).long()
    scores, slots = reference.index_scores(**{name: each for name, each in arguments.items() if name != "k"})
    assert (chosen.diff() > 0).all()
    assert (slots.gather(2, chosen) >= 0).all()
    best_left = scores.masked_fill(slots < 0, -torch.inf).scatter(2, chosen, -torch.inf).amax(2)
    # Hopper's FP8 tensor cores add with about 14 bits.
    assert (
        best_left - scores.gather(2, chosen).amin(2) <= (2e-3 if dtype == FP8 else 1e-5) * scores[slots >= 0].std()
    ).all()


def with_scores(scores, k):
    """One query for each row of float32 `scores [B, T]`, which are then exactly its own."""
    (batch, length), device = scores.shape, scores.device
    q, keys = torch.zeros(batch, 1, 2, 128, device=device), torch.zeros(batch, length, 128, device=device)
    q[..., 0], keys[..., 0] = q.new_tensor([1, -1]), torch.where(scores.signbit(), -1, 1)
    arguments = {"q": q.to(FP8), "weights": q[..., 0], "key_cache": keys.to(FP8), "key_scales": scores.abs(), "k": k}
    return arguments | {"lengths": torch.full((batch,), length, device=device)}


def hard_scores(length):
    steps, noise = torch.arange(length), torch.randn(length)
    return torch.stack(
        [
            noise,
            1 + steps * 2.0**-23,  # rising, in few bins
            1 + torch.randint(3000, (length,)) * 2.0**-23,
            -1 - torch.randint(3, (length,)) * 2.0**-23,
            torch.zeros(length).index_fill(0, torch.randint(length, (20,)), 1).where(noise > -1, -0.0),
            -1e5 - 1e30 * noise.abs(),
            noise.where(noise.abs() < 0.1, noise * torch.inf),
            noise.where(steps % 512 == 7, torch.nan).where(steps % 700 != 9, -torch.inf),
        ]
    )


def test_scores_that_fill_one_bin_or_are_not_finite(device):
    check(with_scores(hard_scores(2200).to(device), 70), return_positions=True)


@pytest.mark.gpu(tier="any")
@pytest.mark.parametrize("length", [8192, 8193, 30_000, 65_536, 140_000, 2**18 + 5])
@pytest.mark.parametrize("k", [2048, 20_000])
def test_long_rows(length, k):
    arguments = with_scores(hard_scores(length).cuda(), k)
    assert torch.equal(check(arguments), mla.index_topk(**arguments))
    check(arguments | {"lengths": torch.randint(length, (8,)).cuda(), "first_key": torch.randint(999, (8,)).cuda()})


@pytest.mark.gpu(tier="any")
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_many_queries_in_many_passes(dtype):
    check(problem("cuda", [9000, 3000], [1500, 700], 2048, 64, page_size=64, dtype=dtype))
    check(problem("cuda", torch.randint(300, (700,)).tolist(), 1, 64, 64, page_size=64, dtype=dtype))


def test_passes(device, monkeypatch):
    monkeypatch.setattr(index_passes, "_WORKSPACE_RANKS", 512)
    check(problem(device, [100, 60, 90], [5, 1, 7], heads=64))
    check(problem(device, [100, 60, 90], 3, heads=64))


def test_pages_outside_the_pool_and_lengths_past_the_table(device):
    arguments = problem(device, [48, 48], 1, 40, capacity=48)
    whole = mla.index_topk(**arguments | {"k": 48})
    arguments["block_table"][:, 1] = torch.tensor([-1, 6])
    chosen = mla.index_topk(**arguments | {"lengths": arguments["lengths"] + 2**30})
    assert torch.equal(chosen[..., :32], torch.cat([whole[..., :16], whole[..., 32:]], 2))
    assert (chosen[..., 32:] == -1).all()


def test_rows_outside_the_boundaries_have_no_keys(device):
    arguments = problem(device, [40], [6])
    chosen = check(arguments | {"cu_seqlens_q": arguments["cu_seqlens_q"].new_tensor([1, 4])})
    assert (chosen[[0, 4, 5]] == -1).all()


@pytest.mark.parametrize(("lengths", "queries", "k"), [([], 1, 4), ([5], 0, 4), ([5], 1, 0), ([0], 2, 4), ([], [], 4)])
def test_empty_calls(device, lengths, queries, k):
    arguments = problem(device, lengths, queries, k)
    check(arguments)
    assert (mla.index_topk(**arguments | {"block_table": arguments["block_table"][:, :0]}) == -1).all()


def test_out_may_be_a_view_and_max_length_a_tight_bound(device):
    arguments, buffer = problem(device, [70, 50], 2, capacity=4000), torch.full((2, 3, 40), 9).int().to(device)
    out = mla.index_topk(**arguments, out=buffer[:, 1:, :32:2], max_length=70)
    assert torch.equal(out, reference.index_topk(**arguments))
    out.fill_(9)
    assert (buffer == 9).all()


@pytest.mark.parametrize("page_size", [None, 16])
def test_with_k_past_the_length_attention_is_dense(device, page_size):
    dense = caches.problem(device, [30, 9], 3, page_size=page_size)
    shared = {name: dense[name] for name in ("lengths", "block_table") if name in dense}
    q = dense["q_latent"]
    indices = mla.index_topk(q, q[..., 0], dense["latent_cache"], k=32, **shared)
    torch.testing.assert_close(mla.attention(**dense, indices=indices), mla.attention(**dense), rtol=2e-2, atol=2e-2)


@pytest.mark.gpu(tier="any")
def test_a_graph_follows_the_lengths():
    arguments = problem("cuda", [40_000, 9000], 1, 2048, 64, page_size=64, dtype=FP8)
    lengths, graph = arguments["lengths"].clone(), torch.cuda.CUDAGraph()
    arguments["lengths"].fill_(1)
    assert nibtile.tier_of(mla.index_topk, **arguments) != "triton"
    with torch.cuda.graph(graph):
        chosen = mla.index_topk(**arguments)
    arguments["lengths"].copy_(lengths)
    graph.replay()
    assert torch.equal(chosen, reference.index_topk(**arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": -1}, "k is -1"),
        ({"k": 2.0}, "k is a float"),
        ({"weights": torch.zeros(1, 1, 5)}, "weights has shape"),
        ({"q": torch.zeros(1, 1, 129, 128).bfloat16()}, "1 to 128 heads"),
        ({"key_cache": torch.zeros(3, 16, 128).to(FP8)}, "key_scales is None"),
        ({"key_scales": torch.zeros(3, 16)}, "key_cache has dtype"),
        ({"key_ends": torch.zeros(2).int()}, "key_ends has shape"),
        ({"block_table": torch.zeros(1, 1).int().expand(1, 2**21)}, "or max_length is 33554432"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mla.index_topk(**problem("cpu", [40]) | change)
