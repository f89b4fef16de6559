"""Less usual calls of an accelerated model give the stock one's results, or are refused."""

import copy

import pytest
import torch

import nibtile
from nibtile.audit.comparing import relative_error
from nibtile.nn import FP4Linear
from tests.hf.test_accelerate import LEFT_PADDED, LIMIT, SOME, Calls, assert_same_generation, pair
from tests.support.models import logits_of, multimodal, tiny, tokens

hf = nibtile.hf
STACKS = [*SOME, "kimi_linear", "olmo_hybrid"]


def assert_same_logits(stock, ours, **inputs):
    assert relative_error(logits_of(ours, **inputs), logits_of(stock, **inputs)) < LIMIT


def each_alone(model, ids, lengths, positions, **options):
    parts = zip(ids.split(lengths, 1), positions.split(lengths, -1), strict=True)
    return torch.cat([logits_of(model, input_ids=each, position_ids=own, **options) for each, own in parts], 1)


@pytest.mark.parametrize("kind", STACKS)
@pytest.mark.parametrize("use_cache", [None, False])
@pytest.mark.parametrize("positions", [[0, 1, 2, 20, 21, 22], [0, 2, 4, 6, 8, 10], [0, 1, 2, 2, 2, 3]])
def test_positions_that_never_start_again_are_left_to_transformers(positions, use_cache, kind):
    inputs = {"input_ids": tokens(2, 6), "position_ids": torch.tensor([positions]), "use_cache": use_cache}
    stock, ours = pair(kind)
    assert_same_logits(stock, ours, **inputs)
    caches = [[each for each in model(**inputs).values() if hasattr(each, "get_seq_length")] for model in (stock, ours)]
    assert [each.get_seq_length() for each in caches[1]] == [6] * len(caches[0])


@pytest.mark.parametrize("kind", STACKS)
def test_jumps_inside_packed_sequences(kind):
    (stock, ours), ids, positions = pair(kind), tokens(1, 9), torch.tensor([[0, 1, 7, 8, 0, 0, 1, 2, 3]])
    expected = each_alone(stock, ids, [4, 1, 4], positions, use_cache=False)
    assert relative_error(logits_of(ours, input_ids=ids, position_ids=positions, use_cache=False), expected) < LIMIT
    for marks in {}, {"cu_seq_lens_q": torch.tensor([0, 4, 5, 9])}:
        with pytest.raises(ValueError, match="position_ids jump inside a packed sequence"):
            ours(ids, position_ids=positions, **marks)


@pytest.mark.parametrize(
    ("boundaries", "cause"), [([0, 7, 5, 12], "rise"), ([2, 6, 12], "rise"), ([0, 8, 12], "every row")]
)
def test_boundaries_that_make_no_sense(boundaries, cause):
    with pytest.raises(ValueError, match=f"cu_seq_lens_q must .*{cause}"):
        pair("qwen3_5_text")[1](tokens(2, 6), cu_seq_lens_q=torch.tensor(boundaries))


@pytest.mark.parametrize("kind", ["youtu", "kimi_linear"])
def test_boundaries_and_a_mask_of_four_axes_both_count(kind):
    (stock, ours), ids, mask = pair(kind), tokens(1, 9), torch.randn(1, 1, 9, 9)
    parts = slice(4), slice(4, 9)
    expected = torch.cat([logits_of(stock, input_ids=ids[:, at], attention_mask=mask[..., at, at]) for at in parts], 1)
    found = logits_of(ours, input_ids=ids, attention_mask=mask, cu_seq_lens_q=torch.tensor([0, 4, 9]))
    assert relative_error(found, expected) < LIMIT


@pytest.mark.parametrize("marks", ["boundaries", "three rows", "three rows, boundaries", "four rows, boundaries"])
def test_packed_sequences_with_images_stay_apart(marks):
    stock, ids = multimodal(), tokens(1, 17) % 90
    hf.accelerate(ours := copy.deepcopy(stock))
    ids[0, 1:7] = ids[0, 10:16] = torch.tensor([93, 95, 95, 95, 95, 94])
    pixels, grid = torch.randn(2, 16, 3 * 2 * 16**2), torch.tensor([[1, 4, 4]])

    def inputs_for(ids, images):
        given = {
            "input_ids": ids,
            "mm_token_type_ids": (ids == 95).int(),
            "image_grid_thw": grid.repeat(len(images), 1),
        }
        return given | {"pixel_values": images.flatten(0, 1)}

    alone = [inputs_for(*each) for each in zip(ids.split([8, 9], 1), pixels.split(1), strict=True)]
    inputs = inputs_for(ids, pixels) | ({"cu_seq_lens_q": torch.tensor([0, 8, 17])} if "boundaries" in marks else {})
    if "rows" in marks:
        rows = torch.cat([stock.model.get_rope_index(**each)[0] for each in alone], 2)
        inputs["position_ids"] = torch.cat([torch.arange(17)[None, None], rows]) if "four" in marks else rows
    expected = torch.cat([logits_of(stock, **each) for each in alone], 1)
    assert relative_error(logits_of(ours, **inputs), expected) < LIMIT
    assert relative_error(logits_of(ours, **alone[1]), expected[:, 8:]) < LIMIT


@pytest.mark.parametrize("kind", ["deepseek_v3", "kimi_linear"])
@pytest.mark.parametrize("mask", [torch.ones(3, 9), LEFT_PADDED], ids=["whole", "padded"])
def test_attention_weights(kind, mask):
    models, options = (
        pair(kind, attn_implementation="eager"),
        {"output_attentions": True, "attention_mask": mask.long()},
    )
    options |= {"max_new_tokens": 2, "eos_token_id": None, "return_dict_in_generate": True}
    expected, found = (each.generate(tokens(3, 9), **options).attentions for each in models)
    assert len(found[0]) == len(expected[0]) > 0
    for ours, theirs in zip(sum(found, ()), sum(expected, ()), strict=True):
        shown = mask.bool() if ours.shape[2] > 1 else slice(None)
        assert relative_error(ours.transpose(1, 2)[shown], theirs.transpose(1, 2)[shown].double()) < LIMIT


def test_a_config_that_asks_for_attention_weights_keeps_its_attention():
    model = tiny("youtu", attn_implementation="eager", output_attentions=True)
    assert set(hf.accelerate(model).left.values()) == {"its config asks for attention weights"}
    assert len(model(tokens(1, 3)).attentions) == 2


def adapted(model, targets, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))
    model.add_adapter("other", peft.LoraConfig(target_modules=targets))
    for name, parameter in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            parameter.detach().add_(0.1 * torch.randn_like(parameter))
    return model.eval()


@pytest.mark.filterwarnings("ignore:.lora_bias")
@pytest.mark.parametrize("options", [{"lora_bias": True}, {"use_dora": True}, {"lora_dropout": 0.5}])
def test_adapters_on_the_key_projection(options):
    stock, ours = (adapted(each, ["kv_b_proj"], **options) for each in pair("deepseek_v3"))
    assert_same_generation(stock, ours, LEFT_PADDED.long())
    results = [(torch.manual_seed(0), logits_of(each.train()))[1] for each in (ours, stock)]
    assert relative_error(*results) < LIMIT


@pytest.mark.parametrize("batch", [3, 32])  # the second is the latent width
def test_each_row_has_its_own_adapter(batch):
    stock, ours = (adapted(each, ["kv_b_proj"]) for each in pair("deepseek_v3"))
    names = (["default", "other", "__base__"] * batch)[:batch]
    assert_same_logits(stock, ours, input_ids=tokens(batch, 6), adapter_names=names)
    with Calls() as ops:
        logits_of(ours)
    assert "mla_prefill" in ops


def test_each_packed_row_has_its_own_adapter_in_a_delta_layer():
    stock, ours = (adapted(each, ["in_proj_qkv", "in_proj_z"]) for each in pair("qwen3_5_text"))
    ids, positions, names = tokens(2, 7), torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), {"adapter_names": ["other", "default"]}
    found = logits_of(ours, input_ids=ids, position_ids=positions, **names)
    assert relative_error(found, each_alone(stock, ids, [3, 4], positions, **names)) < LIMIT


CHANGES = {
    "hook": lambda part: part.register_forward_hook(lambda module, args, out: out.tanh() + 0.1),
    "pre-hook": lambda part: part.register_forward_pre_hook(lambda module, args: (args[0].relu(), *args[1:])),
    "forward": lambda part: setattr(part, "forward", lambda *args: type(part).forward(part, *args).sin()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("kind", "part"), [("youtu", "self_attn.kv_b_proj"), ("qwen3_5_text", "linear_attn.norm")])
def test_a_part_that_is_changed_after_accelerating(kind, part, change):
    stock, ours = pair(kind)
    before = logits_of(stock)
    for model in stock, ours:
        CHANGES[change](model.model.layers[0].get_submodule(part))
    assert relative_error(logits_of(stock), before) > 0.01
    assert_same_generation(stock, ours, LEFT_PADDED.long())


def test_a_hook_on_every_module_sees_the_real_keys():
    seen, (stock, ours) = [], pair("youtu")

    def record(module, args, out):
        if module in (stock.model.layers[0].self_attn.kv_b_proj, ours.model.layers[0].self_attn.kv_b_proj):
            seen.append(out)

    with torch.nn.modules.module.register_module_forward_hook(record):
        assert_same_logits(stock, ours)
    assert relative_error(seen[0], seen[1].double()) < LIMIT


def test_a_key_projection_that_rounds_its_inputs():
    stock, ours = pair("youtu")
    for attention in (model.model.layers[0].self_attn for model in (stock, ours)):
        attention.kv_b_proj = FP4Linear.from_linear(attention.kv_b_proj, activations="mxfp4")
    assert_same_logits(stock, ours)
