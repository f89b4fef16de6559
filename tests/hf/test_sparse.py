"""Accelerated sparse MLA models, each row against the stock model on that row alone."""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nibtile
from nibtile.audit.comparing import relative_error
from tests.hf.test_accelerate import DEVICES, LIMIT, Calls, pair
from tests.support.models import SPARSE_MODELS, logits_of, tiny, tokens, transformers

hf = nibtile.hf
each_family = pytest.mark.parametrize("kind", SPARSE_MODELS)
COUNTS_RANKS = hasattr(transformers.Cache, "update_compressed_states")  # from 5.26 on
STEPS = torch.arange(23)
MASKS = {
    "none": torch.ones(1, 23, dtype=torch.bool),
    "left": torch.tensor([[0], [3], [21]]) <= STEPS,
    "right": torch.tensor([[23], [14]]) > STEPS,
    "holes": (STEPS % torch.tensor([[5], [7]]) != 2) & (STEPS // 7 != 2) | (STEPS == 22),
}
OPTIONS = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
OPTIONS |= {"suppress_tokens": [0]}  # its embedding is zeros, so its scores would all tie


def alone(stock, ids, mask):
    return torch.cat([logits_of(stock, input_ids=row[shown][None])[0] for row, shown in zip(ids, mask, strict=True)])


@each_family
@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("place", DEVICES)
def test_prompts(kind, padding, place):
    (stock, ours), mask = pair(kind, place), MASKS[padding].to(place)
    ids, positions = (
        tokens(*mask.shape, device=place),
        {"position_ids": mask.cumsum(1) - 1} if padding == "holes" else {},
    )
    with Calls() as names:
        found = logits_of(ours, input_ids=ids, attention_mask=mask, **positions)
    assert relative_error(found[mask], alone(stock, ids, mask)) < LIMIT
    assert names & {"mla_attention", "mla_prefill"}
    assert "mla_index_topk" in names or (padding == "holes" and not COUNTS_RANKS)


@each_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["left", "holes"])
@pytest.mark.parametrize("place", DEVICES)
def test_generate(kind, cache, padding, place):
    if cache == "static" and kind == "deepseek_v4" and not COUNTS_RANKS:
        pytest.skip("transformers has no static cache for it")
    (stock, ours), mask = pair(kind, place), MASKS[padding].to(place)
    options = {"max_new_tokens": 8, "cache_implementation": cache, "disable_compile": True}
    found = ours.generate(tokens(*mask.shape, device=place), attention_mask=mask, **OPTIONS | options)
    shown = torch.nn.functional.pad(mask, (0, 7), value=True)
    for ids, seen, logits in zip(
        found.sequences[:, None, :-1], shown[:, None], torch.stack(found.logits, 1), strict=True
    ):
        assert relative_error(logits, alone(stock, ids, seen)[-8:]) < LIMIT


@each_family
@torch.no_grad()
def test_a_prompt_in_pieces(kind):
    (stock, ours), ids = pair(kind), tokens(2, 23)
    cache = transformers.DynamicCache(config=ours.config)
    found = [ours(each, past_key_values=cache).logits for each in ids.split([1, 6, 3, 1, 12], 1)]
    assert relative_error(torch.cat(found, 1), logits_of(stock, input_ids=ids)) < LIMIT


@pytest.mark.parametrize("cache", ["dynamic", "static", "cropped", "static and cropped"])
@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_a_window_spans_real_tokens_wherever_padding_and_calls_fall(cache, seed):
    if cache != "dynamic" and not COUNTS_RANKS:
        pytest.skip("transformers has no such cache for it")
    # transformers cannot crop the static cache of a layer that has only a window.
    layers = {"layer_types": 3 * ["compressed_sparse_attention"]} if cache == "static and cropped" else {}
    (stock, ours), ids, rng = pair("deepseek_v4", **layers), tokens(3, 30), random.Random(seed)
    runs = [[bool(rng.randrange(3)) for _ in range(30)] for _ in ids]
    mask = torch.stack(
        [torch.tensor(each).repeat_interleave(size)[:30] for each, size in zip(runs, (1, 2, 5), strict=True)]
    )
    mask[:, -1] = True
    kind = partial(transformers.StaticCache, max_cache_len=40) if "static" in cache else transformers.DynamicCache
    kept, found, start = kind(config=ours.config), [], 0
    if "cropped" in cache:
        kept.activate_past_recording()
    while start < 30:
        end = min(start + rng.choice([1, 1, 2, 7]), 30)
        inputs = {"attention_mask": mask[:, :end], "position_ids": (mask.cumsum(1) - 1)[:, start:end]}
        logits = ours(ids[:, start:end], past_key_values=kept, **inputs).logits
        if "cropped" in cache:
            kept.crop(-(rejected := rng.randrange(end - start)))
            end -= rejected
        found.append(logits[:, : end - start])
        start = end
    assert relative_error(torch.cat(found, 1)[mask], alone(stock, ids, mask)) < LIMIT


@pytest.mark.skipif(not COUNTS_RANKS, reason="before transformers 5.26 the cache holds other tensors")
@torch.no_grad()
def test_transformers_reads_a_widened_window():
    (stock, ours), ids, mask = pair("deepseek_v4"), tokens(2, 23), MASKS["right"] | (STEPS > 19)
    caches = [each(ids[:, :20], attention_mask=mask[:, :20]).past_key_values for each in (ours, stock)]
    assert [each.layers[0].sliding_window for each in caches] == [10, 4]
    found, expected = (stock(ids[:, 20:], attention_mask=mask, past_key_values=each).logits for each in caches)
    assert relative_error(found, expected.double()) < LIMIT


@each_family
@pytest.mark.skipif(not COUNTS_RANKS, reason="before transformers 5.26 the cache holds other tensors")
@torch.no_grad()
def test_the_cache_is_transformers_own_and_can_be_cropped(kind):
    (stock, ours), ids, mask = pair(kind), tokens(3, 23), MASKS["left"]
    cache, ends = transformers.DynamicCache(config=ours.config), [7, 16, 23]
    cache.activate_past_recording()
    for model, start, end in zip((stock, ours, stock), [0, 7, 13], ends, strict=True):
        found = model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        cache.crop(-3 if end == 16 else 0)
    expected = logits_of(stock, input_ids=ids, attention_mask=mask)
    assert relative_error(found[:2], expected[:2, 13:]) < LIMIT


@pytest.mark.skipif(COUNTS_RANKS, reason="from transformers 5.26 on the two share a cache")
@torch.no_grad()
def test_pools_of_transformers_old_form_are_refused_and_left_whole():
    (stock, ours), ids = pair("deepseek_v4"), tokens(2, 23)
    cache = stock(ids[:, :10]).past_key_values
    with pytest.raises(ValueError, match="Fill it again"):
        ours(ids[:, 10:], past_key_values=cache)
    assert (
        relative_error(stock(ids[:, 10:], past_key_values=cache).logits, logits_of(stock, input_ids=ids)[:, 10:])
        < LIMIT
    )


@each_family
def test_packed_sequences(kind):
    (stock, ours), ids, sizes = pair(kind), tokens(2, 23), [9, 14, 20, 3]
    positions = torch.cat([torch.arange(each) for each in sizes]).view(2, 23)
    expected = torch.cat([logits_of(stock, input_ids=each[None])[0] for each in ids.flatten().split(sizes)])
    assert relative_error(logits_of(ours, input_ids=ids, position_ids=positions).flatten(0, 1), expected) < LIMIT


@each_family
def test_gradients(kind):
    models, ids = pair(kind), tokens(2, 23)
    for model in models:
        model.train()(ids, labels=ids).loss.backward()
    for (name, theirs), own in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
        if theirs.grad is not None and theirs.grad.norm() > 1e-6:
            assert relative_error(own.grad, theirs.grad.double()) < 1e-3, name


@each_family
@torch.no_grad()
def test_attention_weights_and_another_attention_function(kind):
    (stock, ours), ids = pair(kind), tokens(2, 20)
    stock.set_attn_implementation("eager")
    expected = stock(ids, output_attentions=True)
    for _ in range(2):
        found = ours(ids, output_attentions=True)
        torch.testing.assert_close(
            (found.logits, found.attentions), (expected.logits, expected.attentions), atol=1e-4, rtol=0
        )
        ours.set_attn_implementation("eager")


@pytest.mark.skipif(COUNTS_RANKS, reason="from transformers 5.26 on these models take no mask of four axes")
@pytest.mark.parametrize("kind", ["deepseek_v32", "hy_v4", "deepseek_v4"])
def test_a_mask_of_the_callers_own_is_added(kind):
    stock, ours = pair(kind)
    mask = torch.randn(2, 1, 9, 9).masked_fill(torch.ones(9, 9).triu(1).bool(), torch.finfo(torch.float32).min)
    assert relative_error(logits_of(ours, attention_mask=mask), logits_of(stock, attention_mask=mask)) < LIMIT


@each_family
def test_copies_and_restore(kind):
    stock, ours = pair(kind)
    expected, before = logits_of(stock), str(hf.accelerate(ours))
    assert "left" not in before
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        with Calls() as names:
            assert relative_error(logits_of(twin), expected) < LIMIT
        assert "mla_index_topk" in names
    hf.restore(ours)
    assert torch.equal(logits_of(ours), expected)
    assert [vars(each).keys() for each in ours.modules()] == [vars(each).keys() for each in stock.modules()]


class Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


@each_family
def test_no_tensor_goes_by_pairs_of_tokens(monkeypatch, kind):
    monkeypatch.setattr("nibtile.hf.layers.compressed._PASS_INDICES", 2**14)
    model, largest = tiny(kind), []
    hf.accelerate(model)
    for length in 1000, 2000:
        with Sizes() as sizes:
            logits_of(model, input_ids=tokens(1, length), attention_mask=torch.arange(length)[None] > 5)
        largest.append(sizes.largest)
    assert largest[1] <= 2.1 * largest[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["glm_moe_dsa", "deepseek_v4"])
def test_a_compiled_forward_is_one_graph(kind):
    stock, ours = pair(kind)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    ours.set_experts_implementation("batched_mm")
    assert relative_error(logits_of(compiled, use_cache=False), logits_of(stock)) < LIMIT
    if kind == "deepseek_v4":
        ids, mask = tokens(2, 23), MASKS["holes"]
        found = logits_of(
            compiled, input_ids=ids, attention_mask=mask, position_ids=mask.cumsum(1) - 1, use_cache=False
        )
        assert relative_error(found[mask], alone(stock, ids, mask)) < LIMIT


@pytest.mark.gpu(tier="any")
@pytest.mark.parametrize("kind", ["deepseek_v32", "hy_v4", "glm5_next_text", "deepseek_v4"])
def test_real_widths_in_bf16_are_as_close_to_float32_as_transformers_is(kind):
    sizes = {"index_head_dim": 128, "index_topk": 96, "num_attention_heads": 64, "initializer_range": 0.05}
    sizes |= {"head_dim": 512} if kind == "deepseek_v4" else {"kv_lora_rank": 512, "num_key_value_heads": 64}
    sizes |= {"qk_rope_head_dim": 64} if kind in ("deepseek_v32", "hy_v4") else {}
    stock, ours = pair(kind, "cuda", dtype=torch.bfloat16, **sizes)
    ids = tokens(2, 300, device="cuda")
    expected = logits_of(copy.deepcopy(stock).float(), input_ids=ids)
    errors = [(logits_of(each, input_ids=ids) - expected).norm(dim=2).median() for each in (ours, stock)]
    assert errors[0] < 1.25 * errors[1]
