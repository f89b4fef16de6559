"""The families with KDA layers, against transformers' own."""

import copy

import pytest
import torch

import nibtile
from nibtile.audit.comparing import relative_error
from tests.hf.test_accelerate import DEVICES, LEFT_PADDED, LIMIT, Calls, assert_same_generation
from tests.support.models import WITH_KDA, logits_of, tiny, tokens

GATES = [
    *((kind, {}) for kind in WITH_KDA),
    ("glm5_next_text", {"linear_lower_bound": None}),
    ("bailing_hybrid", {"kda_safe_gate": False}),
    ("bailing_hybrid", {"kda_lower_bound": -2.0}),
]
each_family = pytest.mark.parametrize("kind", WITH_KDA)


def gate_of(model):
    return next(each for name, each in model.named_modules() if name.endswith("forget_gate"))


def pair(kind, device="cpu", **changes):
    """Each head has slow and fast channels."""
    stock = tiny(kind, **WITH_KDA[kind] | changes).to(device)
    with torch.no_grad():
        gate_of(stock).dt_bias.uniform_(-8, 3)
        gate_of(stock).A_log.uniform_(-0.5, 1)
    ours = copy.deepcopy(stock)
    assert not nibtile.hf.accelerate(ours).left
    return stock, ours


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("kind", "changes"), GATES)
def test_generation_matches_stock(kind, changes, where):
    stock, ours = pair(kind, where, **changes)
    with Calls() as names:
        assert_same_generation(stock, ours, torch.ones(2, 70, dtype=torch.long))
    assert names >= {"gdn_conv", "gdn_chunked_rule", "gdn_recurrent_rule", "gdn_norm"}
    assert_same_generation(stock, ours, LEFT_PADDED.long())
    assert_same_generation(stock, ours, LEFT_PADDED.long(), num_beams=3)


@pytest.mark.parametrize("where", DEVICES)
@each_family
def test_packed_training_gives_each_sequences_own_logits_and_gradients(kind, where):
    (stock, ours), ids, lengths = pair(kind, where), tokens(1, 21, device=where), [9, 1, 11]
    positions = torch.cat([torch.arange(each, device=where) for each in lengths])[None]
    packed = ours.train()(ids, position_ids=positions, use_cache=False).logits
    apart = torch.cat([stock.train()(each, use_cache=False).logits for each in ids.split(lengths, 1)], 1)
    assert relative_error(packed, apart.double()) < LIMIT
    seeds = torch.randn_like(packed)
    packed.backward(seeds), apart.backward(seeds)
    assert gate_of(ours).A_log.grad.any()
    for (name, found), expected in zip(ours.named_parameters(), stock.parameters(), strict=True):
        if expected.grad is not None:
            assert relative_error(found.grad, expected.grad.double()) < 1e-3, name


@each_family
def test_a_hook_on_the_forget_gate_counts(kind):
    stock, ours = pair(kind)
    before = logits_of(ours)
    for each in stock, ours:
        gate_of(each).register_forward_hook(lambda module, inputs, g: 0.1 * g)
    assert relative_error(logits_of(ours), logits_of(stock)) < LIMIT < relative_error(before, logits_of(stock))
    assert_same_generation(stock, ours, LEFT_PADDED.long())


@each_family
def test_a_bf16_model_is_as_near_to_float32_as_stock(kind):
    """GLM-5-Next's and Bailing's convolutions stay float32."""
    exact, _ = pair(kind, num_experts_per_tok=4)
    stock = tiny(kind, torch.bfloat16, **WITH_KDA[kind], num_experts_per_tok=4)
    stock.load_state_dict(exact.state_dict())
    exact.load_state_dict(stock.state_dict())
    nibtile.hf.accelerate(ours := copy.deepcopy(stock))
    errors = [relative_error(logits_of(each), logits_of(exact)) for each in (ours, stock)]
    assert errors[0] < 1.5 * errors[1]
