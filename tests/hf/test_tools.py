"""peft's other methods, `dequantize` and continuous batching, each beside the dense model that has the same values."""

import copy

import pytest
import torch

from nibtile import hf
from nibtile.audit.comparing import relative_error
from nibtile.hf.layers import latent
from tests.hf.test_loading import DEVICES
from tests.support import producers
from tests.support.every_model import lossless, tiny_model
from tests.support.models import fp4_layers, logits_of, saved, tensors_in, tiny, tokens, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Unsupported layer type")
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
RECIPES = [
    ("llama", {"use_dora": True, "target_modules": "all-linear"}),
    ("gpt2", {"use_dora": True}),
    ("gpt2", {}),
    ("falcon", {}),
    *((kind, EXPERTS) for kind in ("qwen3_moe", "gpt_oss", "llama4_text")),
    ("nemotron_h", {"target_modules": ["q_proj"], "target_parameters": ["experts.up_proj"]}),
    ("mixtral", {"target_modules": "all-linear"}),
]


@torch.no_grad()
def adapted(model, **options):
    """The same adapter for any two models of one shape."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **copy.deepcopy(options)))
    torch.manual_seed(2)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_A" in name or "lora_B" in name:
            parameter.copy_(0.1 * torch.randn(parameter.shape))
    return model.eval()


def gradients_of(model):
    model(input_ids=tokens(2, 9, device=model.device), use_cache=False).logits.sin().sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_same_logits(model, other):
    assert relative_error(logits_of(model, use_cache=False), logits_of(other, use_cache=False)) < 1e-4


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("kind", "options"), RECIPES)
def test_an_adapter_trains_loads_and_merges_as_on_dense_weights(kind, options, where, tmp_path):
    folder = saved(stock := tiny_model(kind), tmp_path / "dense")
    stock, ours = (
        adapted(each, **options)
        for each in (stock.to(where), hf.from_pretrained(folder, fp4="nvfp4", device_map=where))
    )
    assert_same_logits(ours, stock)
    found, expected = gradients_of(ours), gradients_of(stock)
    assert found.keys() == expected.keys()
    assert all(relative_error(found[name], expected[name]) < 1e-3 for name in expected)
    assert ours.get_memory_footprint() < 0.5 * stock.get_memory_footprint()

    ours.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(
        hf.from_pretrained(folder, fp4="nvfp4", device_map=where), tmp_path / "adapter"
    )
    assert_same_logits(copy.deepcopy(again), stock)
    for model, is_safe in (ours, False), (again, True):
        with pytest.warns(UserWarning, match="merged into dense weights"):
            merged = model.merge_and_unload(safe_merge=is_safe)
        assert_same_logits(merged, stock)
    assert_same_logits(hf.from_pretrained(saved(merged, tmp_path / "merged"), device_map=where), stock)


def test_experts_keep_no_dense_weight_for_the_backward(tmp_path):
    model, kept = adapted(hf.from_pretrained(saved(tiny_model("qwen3_moe"), tmp_path), fp4="nvfp4"), **EXPERTS), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        model.model.model.layers[0].mlp(torch.randn(1, 3, 64, requires_grad=True))
    assert max(each.numel() for each in kept if each.is_floating_point()) < 64 * 64


@pytest.mark.filterwarnings("ignore:an adapter is merged")
def test_a_merged_layers_partners_are_saved_dense_too(tmp_path):
    model = hf.from_pretrained(saved(tiny_model("llama"), tmp_path / "dense"), fp4="nvfp4")
    merged = adapted(model, target_modules=["q_proj"]).merge_and_unload()
    names = tensors_in(saved(merged, tmp_path / "merged"))
    assert {name.split(".")[-2] for name in names if "attn" in name and name.endswith("packed")} == {"o_proj"}
    assert "k_proj" in fp4_layers(merged.model.layers[0].self_attn)


@pytest.mark.filterwarnings("ignore:an adapter is merged")
def test_a_model_that_is_all_merged_is_an_ordinary_one(tmp_path):
    model = hf.from_pretrained(saved(tiny_model("llama"), tmp_path / "dense"), fp4="nvfp4").bfloat16()
    merged = adapted(model, target_modules="all-linear").merge_and_unload()
    assert {each.dtype for each in merged.parameters()} == {torch.bfloat16}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(saved(merged, tmp_path / "merged"))
    assert not hasattr(theirs.config, "quantization_config")
    assert torch.equal(theirs.model.layers[1].mlp.up_proj.weight, merged.model.layers[1].mlp.up_proj.weight)


def test_an_adapters_folder_loads_with_a_config(tmp_path):
    options = {"quantization_config": hf.FP4Config("nvfp4")}
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(tiny_model("llama"), tmp_path / "dense"), **options)
    model = adapted(peft.prepare_model_for_kbit_training(model), use_dora=True, task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "adapter")
    for auto in peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM:
        again = auto.from_pretrained(tmp_path / "adapter", **options)
        assert len(fp4_layers(again)) == 28
        assert_same_logits(again, model)


def test_dora_on_fp8(tmp_path):
    stock, settings = tiny_model("llama"), {"quant_method": "fp8"}
    folder = producers.rewrite(saved(stock, tmp_path), {"_proj": producers.mxfp8}, quantization_config=settings)
    found, expected = (gradients_of(adapted(each, use_dora=True)) for each in (hf.from_pretrained(folder), stock))
    assert all(relative_error(found[name], expected[name]) < 1e-3 for name in expected)


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_a_start_that_changes_the_weight_is_refused(start, tmp_path):
    model = hf.from_pretrained(saved(stock := tiny_model("llama"), tmp_path), fp4="nvfp4")
    with pytest.raises(ValueError, match="FP4 or FP8 weight cannot become the rest"):
        peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=start))
    assert_same_logits(model, stock)
    assert_same_logits(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights="orthogonal")), stock)


def test_dequantize_under_an_adapter_and_to_another_dtype(tmp_path):
    folder = saved(stock := tiny_model("gpt2"), tmp_path / "dense")
    stock, ours = adapted(stock), adapted(hf.from_pretrained(folder, fp4="nvfp4"))
    ours.dequantize()
    assert not fp4_layers(ours)
    assert_same_logits(ours.merge_and_unload(), stock)
    dense = hf.from_pretrained(folder, fp4="nvfp4").dequantize(torch.bfloat16)
    assert {each.dtype for each in dense.parameters()} == {torch.bfloat16}
    assert tensors_in(saved(dense, tmp_path / "back")).keys() == tensors_in(folder).keys()


def batched(model):
    settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    room = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    results = model.generate_batch(
        [[5, 6, 7, 8, 9], [10, 11]], settings, continuous_batching_config=room, progress_bar=False
    )
    assert [each.error for each in results.values()] == [None, None]
    return [each.generated_tokens for each in results.values()]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", ["mixtral", "mistral4"])
def test_continuous_batching(kind, where, tmp_path):
    model = hf.from_pretrained(
        saved(stock := lossless(tiny(kind, v_head_dim=40)), tmp_path), fp4="nvfp4", device_map=where
    )
    expected, before = batched(stock.to(where)), model.config._attn_implementation
    assert batched(model) == batched(model) == expected
    assert model.config._attn_implementation == before
    assert any(map(latent.is_changed, model.modules())) == (kind == "mistral4")
    assert_same_logits(model, stock)
