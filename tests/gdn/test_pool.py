"""The serving forms of the rule and of the convolution, which update a pool of states in place."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import gdn
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.rule import problem
from nibtile.audit.inputs.views import scattered
from nibtile.gdn import reference
from nibtile.gdn.tiers.torch import rule as torch_tier
from tests.support.rule import recurrent


class Rule:
    operator, definition, state_shape = staticmethod(recurrent), staticmethod(reference.rule), (2, 16, 24)

    @staticmethod
    def inputs(device, shape):
        """Those with an entry for each token, and the others."""
        return problem(device, shape, (1, 2), (16, 24), torch.float32, 0.3, state=False), {}


class Conv:
    operator, definition, state_shape = staticmethod(gdn.causal_conv1d), staticmethod(reference.conv), (20, 3)

    @staticmethod
    def inputs(device, shape):
        others = {"weight": torch.randn(20, 4, device=device), "bias": torch.randn(20, device=device)}
        return {"x": torch.randn(*shape, 20, device=device)}, others


both = pytest.mark.parametrize("kind", [Rule, Conv])


def serve(device, kind, lengths, slots, accepted=None, size=8, dtype=torch.float32, view=torch.clone):
    """Holds one call against the definition, a token at a time. Slots that no sequence reads start as NaN."""
    packed, rows = isinstance(lengths, list), [each if isinstance(each, list) else [each] for each in slots]
    by_token, others = kind.inputs(device, (1, sum(lengths)) if packed else lengths)
    edges = [0, *itertools.accumulate(lengths if packed else [lengths[1]] * lengths[0])]
    pool = torch.full((size, *kind.state_shape), torch.nan, dtype=dtype, device=device)
    sources = [row[min(max(accepted[n], 1), len(row)) - 1 if accepted else 0] for n, row in enumerate(rows)]
    for source in filter(range(size).__contains__, sources):
        pool[source].normal_()

    expected_pool, written = pool.double(), torch.zeros(size, dtype=torch.bool)
    expected = torch.zeros_like(by_token.get("v", by_token.get("x")), dtype=torch.float64)
    for (first, end), source, given_slots in zip(itertools.pairwise(edges), sources, slots, strict=True):
        if source in range(size):
            state = pool[source][None]
            targets = given_slots if isinstance(given_slots, list) else itertools.repeat(source)
            for row, target in zip(range(first, end), targets, strict=False):
                token = {name: each.flatten(0, 1)[None, row : row + 1] for name, each in by_token.items()}
                expected.flatten(0, 1)[row], state = kind.definition(**token, **others, initial_state=state)
                if target in range(size):
                    expected_pool[target], written[target] = state[0], True

    indices = {"state_indices": slots, "num_accepted_tokens": accepted, "cu_seqlens": edges if packed else None}
    indices = {name: view(torch.tensor(each, device=device)) for name, each in indices.items() if each}
    before, pool = pool, view(pool)
    out, returned = kind.operator(**by_token, **others, **indices, initial_state=pool, output_final_state=True)
    assert returned is pool
    assert relative_error(out, expected) <= 1e-5
    assert relative_error(pool[written], expected_pool[written]) <= (1e-5 if dtype == torch.float32 else 3e-3)
    assert same_bits(pool[~written], before[~written])


@both
@pytest.mark.parametrize("lengths", [(3, 1), (3, 2), [1, 0, 6]])
@pytest.mark.parametrize("slots", [[5, 2, 0], [-1, 7, 3], [4, 8, -(2**40)], [-1, -1, 2**33]])
def test_slots(device, kind, lengths, slots):
    serve(device, kind, lengths, slots)


@both
def test_slot_4096(device, kind):
    serve(device, kind, (2, 1), [4096, 0], size=4097)


@both
@pytest.mark.parametrize("lengths", [(2, 1), (2, 2), [1, 2]])
def test_a_pool_of_no_slots(device, kind, lengths):
    serve(device, kind, lengths, [0, -1], size=0)


@both
@pytest.mark.parametrize("slots", [[3, 1], [[3, 4], [0, 1]]], ids=["last", "drafts"])
def test_a_strided_bf16_pool(device, kind, slots):
    serve(device, kind, (2, 2), slots, dtype=torch.bfloat16, view=scattered)


@both
@pytest.mark.parametrize("lengths", [(2, 3), (2, 1), [3, 2], [0, 1], [5, 3]])
@pytest.mark.parametrize("accepted", [None, [3, 2], [0, 99]])
def test_each_draft_token_keeps_its_state(device, kind, lengths, accepted):
    serve(device, kind, lengths, [[6, 0, 3], [1, 7, 2]], accepted)


@both
def test_drafts_with_missing_slots(device, kind):
    serve(device, kind, (3, 3), [[6, -1, 3], [1, -1, 2], [-1, 4, 9]], [1, 2, 2])


@both
@given(
    sequences=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 3)), min_size=1, max_size=3),
    order=st.permutations(range(-2, 10)),
    drafts=st.booleans(),
)
def test_any_step_of_a_server(device, kind, sequences, order, drafts):
    lengths, accepted = map(list, zip(*sequences, strict=True))
    slots = [list(order[3 * n : 3 * n + 3]) if drafts else order[n] for n in range(len(lengths))]
    serve(device, kind, lengths, slots, accepted if drafts else None)


@pytest.mark.usefixtures("on_the_torch_tier")
def test_the_torch_tiers_walk_for_a_gpu(monkeypatch):
    monkeypatch.setattr(torch_tier, "_walk_side_by_side", torch_tier._walk_in_single_file)
    serve("cpu", Rule, [2, 3, 0, 1], [-1, 4, 2, 0])


def test_a_pool_with_values_first(device):
    arguments, slots = problem(device, (2, 1)), torch.tensor([1, 0], device=device)
    out, state = reference.rule(**arguments)
    pool = arguments.pop("initial_state").flip(0).mT.contiguous()
    result, nothing = recurrent(**arguments, initial_state=pool, state_indices=slots, state_v_first=True)
    assert nothing is None
    assert relative_error(result, out) <= 2e-3
    assert relative_error(pool.flip(0).mT, state) <= 1e-5


@pytest.mark.gpu(gib=12)
def test_a_slot_past_2_to_the_31_elements(device):
    if device.type == "cpu":
        pytest.skip("too large for a CPU")
    arguments, pool = problem(device, (1, 1), (16, 32), (128, 128)), torch.zeros(4097, 32, 128, 128, device=device)
    pool[4096] = arguments["initial_state"][0]
    recurrent(**arguments | {"initial_state": pool}, state_indices=torch.tensor([4096], device=device).int())
    assert relative_error(pool[4096:], reference.rule(**arguments)[1]) <= 1e-5
    assert not pool[0].any()


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"initial_state": None}, "state_indices is given, so initial_state must be the pool"),
        ({"state_indices": torch.zeros(3).long()}, r"state_indices has shape \[3\], but must have \[2\]"),
        ({"state_indices": torch.zeros(2)}, "state_indices has dtype torch.float32"),
        ({"state_indices": torch.zeros(2, 2).long()}, "state_indices has 2 columns, but must have at least 3"),
        ({"num_accepted_tokens": torch.ones(2).long()}, r"so state_indices must have shape \[N, drafts\]"),
        ({"shared": True}, "initial_state has strides .* must not share memory"),
    ],
)
def test_bad_arguments(kind, change, message):
    by_token, others = kind.inputs("cpu", (2, 3))
    change, pool = dict(change), torch.zeros(4, *kind.state_shape)
    states = {"initial_state": pool[:1].expand_as(pool) if change.pop("shared", False) else pool}
    with pytest.raises((TypeError, ValueError), match=message):
        kind.operator(**by_token | others | states | {"state_indices": torch.arange(2)} | change)
