"""Choosing experts and tokens, against float64 and sorting."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile.layers import reference
from nibtile.layers.params import Router, Routing
from nibtile.layers.triton import sampling
from nibtile.layers.triton.routing import route_tokens

SIZES = [7, 4500, *([128256, 2**19] if torch.cuda.is_available() else [])]


def routed(logits, router):
    ids, weights = (
        logits.new_empty((len(logits), router.choices), dtype=each) for each in (torch.int32, torch.float32)
    )
    route_tokens(logits, router, ids, weights)
    return ids.long(), weights


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (60, Routing()),
        (512, Routing(normalises=True)),
        (160, Routing(groups=8, kept_groups=3)),
        (36, Routing(True, True, 6, 2, 2)),
        (384, Routing(True, False, 1, 1, 2)),
    ],
)
def test_routing(where, experts, routing):
    logits, bias = (
        torch.randn(3, experts, device=where),
        torch.randn(experts, device=where) if routing.sigmoid else None,
    )
    ids, weights = routed(logits, router := Router(routing, 6, 2.5, bias))
    expected = reference.routed(logits, router)
    assert torch.equal(ids, expected[0])
    torch.testing.assert_close(weights, expected[1].float())

    for row in routed(logits.copy_(logits.new_tensor([[torch.nan], [-torch.inf], [0]])), router)[0].tolist():
        assert len(set(row) & set(range(experts))) == 6


def choose(scores, noise=None, cuts=None, temperature=1.0, ends=(), flags=1):
    state = torch.ones(2, len(scores), dtype=torch.int64, device=scores.device) * scores.new_tensor(flags).long()
    counters = state.new_zeros(len(scores), dtype=torch.int32)
    sampling.choose(scores, noise, cuts, temperature, state.new_tensor(ends), 99, counters, state)
    assert not counters.any()
    return state


@given(st.sampled_from(SIZES), st.integers(0, 2**31))
def test_the_likeliest_token_is_the_first_of_its_equals(where, size, seed):
    scores = torch.randint(size // 4 + 1, (3, size), generator=torch.Generator().manual_seed(seed)).float()
    scores[1, seed % size], scores[2] = torch.nan, -torch.inf
    assert choose(scores.to(where))[0].tolist() == scores.argmax(1).tolist()


def test_rows_end_and_are_padded(where):
    state = choose(torch.eye(7, device=where)[:4], ends=[1, 3], flags=[1, 1, 0, 1])
    assert state.tolist() == [[0, 1, 99, 3], [1, 0, 0, 0]]


@given(
    st.sampled_from(SIZES),
    st.sampled_from([1, 2, 50, 64]),
    st.sampled_from([0, 0.3, 0.9, 1]),
    st.sampled_from([0, 0.2, 1]),
    st.sampled_from([0.3, 1, 5]),
    st.integers(0, 2**31),
)
def test_a_cut_keeps_what_sorting_would(where, size, top_k, top_p, min_p, temperature, seed):
    scores = 3 * torch.randn(3, size, generator=torch.Generator().manual_seed(seed)).to(where)
    scores[1] = scores[1].sort().values - 20  # the best lie together, below 0
    scores[2, : size - 5] = -torch.inf
    counters = scores.new_zeros(3, dtype=torch.int32)
    cuts = sampling.least_scores(scores, counters, temperature, top_k, top_p, min_p)
    kept = reference.kept(scores, temperature, top_k, top_p, min_p)
    assert torch.equal((scores >= cuts[:, None]) & scores.isfinite(), kept)

    noise = torch.empty_like(scores).exponential_()
    expected = (scores.double().where(scores >= cuts[:, None], -torch.inf) / temperature).softmax(1) / noise
    assert torch.equal(choose(scores, noise, cuts, temperature)[0], expected.argmax(1))


def test_scores_that_tie_with_the_kth_all_stay(where):
    scores = torch.zeros(1, 9000, device=where)
    scores[0, [8000, 8500]] = 1
    counters = scores.new_zeros(1, dtype=torch.int32)
    assert [sampling.least_scores(scores, counters, 1.0, k, 1.0, 0.0).item() for k in (1, 2, 3, 64)] == [1, 1, 0, 0]
