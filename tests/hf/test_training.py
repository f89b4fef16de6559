"""Gradients of accelerated and of FP4 models, against the stock model's."""

import copy

import pytest
import torch

import nibtile
from nibtile.audit.comparing import relative_error
from tests.support.models import DELTA_MODELS, LATENT_MODELS, saved, tiny, tokens, transformers, with_rounded_weights
from tests.support.rule import recurrent

hf = nibtile.hf
SOME = ["deepseek_v3", "qwen3_5_text"]
LIMIT = 1e-4
on_each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def pair(kind, place="cpu"):
    stock = tiny(kind).to(place).train()
    ours = copy.deepcopy(stock)
    assert hf.accelerate(ours).changed
    return stock, ours


def backward(model, ids, shown=None, **inputs):
    """Of a loss that weighs each token by itself, so that it adds up over sequences."""
    logits = model(input_ids=ids, **inputs).logits
    losses = torch.nn.functional.cross_entropy(logits.mT.float(), ids, reduction="none")
    (losses if shown is None else losses[shown]).sum().backward()


def assert_same_gradients(ours, stock, limit=LIMIT):
    expected = {name: each.grad for name, each in stock.named_parameters() if each.grad is not None}
    found = {name: each.grad for name, each in ours.named_parameters() if each.requires_grad and name in expected}
    errors = {name: relative_error(found[name], expected[name].double()) for name in found}
    assert errors
    assert {name: error for name, error in errors.items() if not error <= limit} == {}


@on_each_device
@pytest.mark.parametrize("kind", [*LATENT_MODELS, *DELTA_MODELS])
def test_gradients_match_stock_with_and_without_checkpointing(kind, place):
    (stock, ours), ids = pair(kind, place), tokens(2, 70, device=place)
    backward(stock, ids)
    backward(ours, ids)
    assert_same_gradients(ours, stock)
    for reentrant in False, True:
        ours.zero_grad()
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
        backward(ours, ids)
        assert_same_gradients(ours, stock)


@pytest.mark.parametrize("kind", SOME)
@pytest.mark.parametrize("side", ["left", "right", "none"])
def test_padding(kind, side):
    (stock, ours), shown = pair(kind), torch.arange(9) >= torch.tensor([[0], [3 * (side != "none")]])
    shown = shown.flip(1) if side == "right" else shown
    for model in stock, ours:
        backward(model, tokens(2, 9), shown, attention_mask=shown.long())
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("kind", SOME)
@pytest.mark.parametrize("mark", ["position_ids", "cu_seq_lens_q"])
def test_packed_sequences_train_as_separate_ones(kind, mark):
    (stock, ours), ids = pair(kind), tokens(1, 12)
    for part in ids.split([7, 5], 1):
        backward(stock, part)
    marks = {"position_ids": torch.tensor([[*range(7), *range(5)]]), "cu_seq_lens_q": torch.tensor([0, 7, 12])}
    backward(ours, ids, **{mark: marks[mark]})
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("kind", SOME)
def test_gradients_pass_through_a_cache(kind):
    (stock, ours), ids = pair(kind), tokens(2, 12)
    backward(stock, ids, torch.arange(12).expand(2, 12) >= 9)
    backward(ours, ids[:, 9:], past_key_values=ours(ids[:, :9], use_cache=True).past_key_values)
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("trained", ["lm_head", "A_log", "conv1d", "in_proj_b", "in_proj_z"])
def test_a_cached_step_of_a_partly_frozen_model(trained, monkeypatch):
    """Only a state that no gradient passes through is updated in place."""
    (stock, ours), ids, pooled = pair("qwen3_5_text"), tokens(2, 12), []
    for name, each in *stock.named_parameters(), *ours.named_parameters():
        each.requires_grad_(trained in name)
    backward(stock, ids, torch.arange(12).expand(2, 12) >= 9)
    monkeypatch.setattr(
        "nibtile.gdn.fused_recurrent_gated_delta_rule",
        lambda *args, **options: pooled.append("state_indices" in options) or recurrent(*args, **options),
    )
    backward(ours, ids[:, 9:], past_key_values=ours(ids[:, :9], use_cache=True).past_key_values)
    assert_same_gradients(ours, stock)
    assert pooled[0] == (trained in ("lm_head", "in_proj_z"))


def test_unpadded_mla_needs_no_mask(monkeypatch):
    """A mask would keep PyTorch from its fastest attention."""
    attention, masks = torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **options: masks.append(options["attn_mask"]) or attention(*args, **options),
    )
    backward(pair("deepseek_v3")[1], tokens(2, 9), attention_mask=torch.ones(2, 9, dtype=torch.long))
    assert masks == [None, None]


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("kind", SOME)
@pytest.mark.unpoisoned
def test_a_compiled_model_trains(kind, place):
    (stock, ours), ids = pair(kind, place), tokens(2, 20, device=place)
    ours.set_experts_implementation("batched_mm")
    backward(stock, ids)
    backward(torch.compile(ours, backend="aot_eager", fullgraph=True), ids, use_cache=False)
    assert_same_gradients(ours, stock)


@on_each_device
@pytest.mark.parametrize("kind", [*SOME, "gpt_oss"])
def test_an_fp4_models_dense_weights_get_stocks_gradients(kind, place, tmp_path):
    ours = hf.from_pretrained(saved(tiny(kind), tmp_path), fp4="nvfp4", device_map=place).train()
    stock, ids = with_rounded_weights(tiny(kind).to(place), ours).train(), tokens(2, 9, device=place)
    for model in stock, ours:
        backward(model, ids)
    assert_same_gradients(ours, stock)


def adapted(model, targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)).train()


@on_each_device
@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", "all-linear"), ("youtu", ["kv_b_proj", "o_proj"]), ("qwen3_5_moe_text", ["in_proj_qkv", "q_proj"])],
)
def test_lora_over_fp4_is_lora_over_the_rounded_weights(kind, targets, place, tmp_path):
    folder = saved(tiny(kind), tmp_path / "model")
    base = hf.from_pretrained(folder, fp4="nvfp4", device_map=place)
    stock, ours = adapted(with_rounded_weights(tiny(kind).to(place), base), targets), adapted(base, targets)
    ours.gradient_checkpointing_enable()
    for model in stock, ours:
        backward(model, ids := tokens(2, 9, device=place))
    assert_same_gradients(ours, stock)

    ours.save_pretrained(tmp_path / "adapter")
    again = hf.from_pretrained(folder, fp4="nvfp4", device_map=place)
    again = pytest.importorskip("peft").PeftModel.from_pretrained(again, tmp_path / "adapter")
    with torch.no_grad():
        assert torch.equal(again(ids).logits, ours.eval()(ids).logits)


def test_transformers_trainer_takes_an_adapted_fp4_model(tmp_path):
    model = adapted(hf.from_pretrained(saved(tiny("qwen3_5_text"), tmp_path), fp4="nvfp4"), "all-linear")
    options = {"max_steps": 8, "logging_steps": 1, "learning_rate": 3e-3, "use_cpu": True, "disable_tqdm": True}
    data = [{"input_ids": each, "labels": each} for each in tokens(4, 9)]
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path / "run", **options), train_dataset=data
    )
    trainer.train()
    assert trainer.state.log_history[7]["loss"] < 0.9 * trainer.state.log_history[0]["loss"]
