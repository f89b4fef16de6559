"""An accelerated model against the stock one, which is the definition here."""

import copy
import pickle
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nibtile
from nibtile.audit.comparing import relative_error
from nibtile.nn import FP4Linear
from tests.support.models import DELTA_MODELS, KDA_MODELS, LATENT_MODELS, logits_of, tiny, tokens, transformers

hf = nibtile.hf
KINDS = [*LATENT_MODELS, *DELTA_MODELS]
SOME = ["deepseek_v3", "qwen3_5_text"]
LIMIT = 3e-5
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pair(kind, device="cpu", **changes):
    stock = tiny(kind, **changes).to(device)
    ours = copy.deepcopy(stock)
    assert hf.accelerate(ours).changed
    return stock, ours


def generated(model, mask, **options):
    ids = tokens(*mask.shape, device=model.device) * mask.to(model.device)
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "disable_compile": True} | options
    out = model.generate(
        ids, attention_mask=mask.to(model.device), return_dict_in_generate=True, output_logits=True, **options
    )
    return out.sequences, torch.stack(out.logits).double()


def assert_same_generation(stock, ours, mask, limit=LIMIT, **options):
    expected = generated(stock, mask, **{key: options[key] for key in options.keys() & {"num_beams"}})
    sequences, logits = generated(ours, mask, **options)
    assert torch.equal(sequences, expected[0])
    assert relative_error(logits, expected[1]) < limit


LEFT_PADDED = torch.arange(9) >= torch.tensor([[0], [3], [8]])


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """The names of the nibtile ops that ran."""

    def __enter__(self):
        self.names = set()
        super().__enter__()
        return self.names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "nibtile":
            self.names.add(op.__name__.removesuffix(".default"))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_generation_matches_stock(kind, where):
    stock, ours = pair(kind, where)
    with Calls() as names:
        assert_same_generation(stock, ours, torch.ones(2, 7, dtype=torch.long))
    delta = {"gdn_conv", "gdn_chunked_rule", "gdn_recurrent_rule", "gdn_norm"}
    latent = {"mla_prefill", "mla_attention"}
    assert names == (delta if kind in DELTA_MODELS else latent | delta if kind in KDA_MODELS else latent)
    for cache in "dynamic", "static":
        assert_same_generation(stock, ours, LEFT_PADDED.long(), cache_implementation=cache)
        assert_same_generation(stock, ours, LEFT_PADDED.long(), cache_implementation=cache, num_beams=3)


@pytest.mark.slow
@pytest.mark.unpoisoned
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_compiled_generation_matches_stock(kind, where):
    """Inductor takes long on a CPU, so there it gets one family of each kind, and the others stop before it."""
    torch.compiler.reset()
    stock, ours = pair(kind, where, **{"experts_implementation": "batched_mm"} if kind != "longcat_flash" else {})
    whole = kind not in ("longcat_flash", "qwen4_exp_text")  # their other layers branch on values
    backend = {} if kind in SOME else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=whole, **backend)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    assert_same_generation(stock, ours, LEFT_PADDED.long(), 1e-4, **options)
    assert hasattr(ours, "_compiled_call")


@pytest.mark.slow
@pytest.mark.unpoisoned
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", SOME)
def test_a_compiled_forward_takes_any_padding(kind, cache):
    torch.compiler.reset()
    stock, ours = pair(kind, experts_implementation="batched_mm")
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=cache == "static")
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 0, 1]])
    assert_same_generation(stock, ours, mask, cache_implementation=cache, num_beams=2)


@pytest.mark.parametrize("kind", SOME)
@given(st.lists(st.lists(st.booleans(), min_size=12, max_size=12), min_size=1, max_size=3), st.integers(1, 10))
def test_any_mask_over_any_pieces(kind, rows, cut):
    """Padding on either side or inside, and a prompt that continues a cache."""
    (stock, ours), mask = pair(kind), torch.tensor(rows).long()
    mask[:, cut] = 1
    ids, results = tokens(*mask.shape), []
    for model in stock, ours:
        cache = transformers.DynamicCache(config=model.config)
        steps = [
            logits_of(model, input_ids=ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
            for start, end in pairwise([0, cut, 11, 12])
        ]
        results.append(torch.cat(steps, 1)[mask.bool()])
    assert relative_error(results[1], results[0]) < LIMIT


@pytest.mark.unpoisoned
@pytest.mark.parametrize("kind", ["youtu", "qwen3_5_text"])
def test_like_layers_compiled_one_by_one_share_a_graph(kind):
    torch.compiler.reset()
    kinds = {"layer_types": ["linear_attention"] * 2 + ["full_attention"]} if kind in DELTA_MODELS else {}
    (stock, ours), graphs = pair(kind, num_hidden_layers=3, **kinds), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in ours.model.layers[:2]:
        layer.compile(backend=backend, fullgraph=True)
    assert relative_error(logits_of(ours, use_cache=False), logits_of(stock)) < LIMIT
    assert len(graphs) == 1


def packed_inputs(lengths, marks, device="cpu"):
    inputs = {
        "position_ids": torch.cat([torch.arange(each) for each in lengths])[None],
        "cu_seq_lens_q": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        "attention_mask": torch.ones(1, sum(lengths), dtype=torch.long),
    }
    return {name: inputs[name].to(device) for name in marks}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_packed_sequences_stay_apart(kind, where):
    (stock, ours), lengths = pair(kind, where), [5, 1, 9, 2]
    ids = tokens(1, sum(lengths), device=where)
    expected = torch.cat([logits_of(stock, input_ids=each) for each in ids.split(lengths, 1)], 1)
    assert relative_error(logits_of(stock, input_ids=ids), expected) > 0.1
    for marks in ["position_ids"], ["cu_seq_lens_q"], ["position_ids", "cu_seq_lens_q", "attention_mask"]:
        assert relative_error(logits_of(ours, input_ids=ids, **packed_inputs(lengths, marks, where)), expected) < LIMIT


@pytest.mark.parametrize("kind", [*SOME, "kimi_linear"])
def test_packed_rows_of_a_batch(kind):
    stock, ours = pair(kind)
    ids, positions = tokens(2, 7), torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0, 1]])
    expected = torch.cat([logits_of(stock, input_ids=each) for each in ids.view(1, 14).split([3, 4, 5, 2], 1)], 1)
    assert relative_error(logits_of(ours, input_ids=ids, position_ids=positions), expected.view(2, 7, -1)) < LIMIT


@pytest.mark.slow
@pytest.mark.unpoisoned
@pytest.mark.parametrize("marks", [["position_ids"], ["cu_seq_lens_q"]])
@pytest.mark.parametrize("kind", SOME)
def test_packed_sequences_stay_apart_when_compiled(kind, marks):
    torch.compiler.reset()
    (_, ours), ids = pair(kind, experts_implementation="batched_mm"), tokens(1, 12)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for lengths in [5, 7], [2, 6, 4], [12]:
        expected = torch.cat([logits_of(ours, input_ids=each) for each in ids.split(lengths, 1)], 1)
        found = logits_of(compiled, input_ids=ids, use_cache=False, **packed_inputs(lengths, marks))
        assert relative_error(found, expected) < LIMIT


def test_packing_that_cannot_be_honoured_is_refused():
    (_, ours), marks = pair("qwen3_5_text"), {"input_ids": tokens(1, 5)} | packed_inputs([2, 3], ["cu_seq_lens_q"])
    with pytest.raises(ValueError, match="with a cache"):
        ours(**marks, past_key_values=transformers.DynamicCache(config=ours.config))
    with pytest.raises(ValueError, match="must not mark any padding"):
        ours(**marks, attention_mask=torch.tensor([[0, 1, 1, 1, 1]]))
    with pytest.raises(ValueError, match="must be a tensor, not a dict"):
        ours(**marks, attention_mask={"full_attention": None, "linear_attention": None})


@pytest.mark.parametrize("kind", [*SOME, "kimi_linear"])
def test_restore_gives_back_the_stock_model(kind):
    stock, ours = pair(kind)
    assert hf.accelerate(ours) == hf.accelerate(copy.deepcopy(stock))
    assert ours.state_dict().keys() == stock.state_dict().keys()
    assert ours.config.to_json_string() == stock.config.to_json_string()
    hf.restore(ours)
    with Calls() as names:
        assert torch.equal(logits_of(ours), logits_of(stock))
    assert not names
    assert ours.config._attn_implementation == stock.config._attn_implementation
    for mine, theirs in zip(ours.modules(), stock.modules(), strict=True):
        assert type(mine) is type(theirs)
        assert vars(mine).keys() == vars(theirs).keys()
        assert not mine._forward_pre_hooks


@pytest.mark.parametrize("kind", SOME)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_has_its_own_weights(kind, clone):
    stock, ours = pair(kind)
    twin = clone(ours)
    for parameter in ours.parameters():
        parameter.detach().fill_(torch.nan)
    with Calls() as names:
        assert relative_error(logits_of(twin), logits_of(stock)) < LIMIT
    assert names


def test_the_report_gives_reasons():
    (hybrid := tiny("kimi_linear")).model.layers[0].self_attn.extra = torch.nn.Identity()
    report = hf.accelerate(hybrid)
    assert report.changed == {"model.layers.1.self_attn": "MLA attention"}
    assert "parts that nibtile does not know" in report.left["model.layers.0.self_attn"]
    sparse = tiny("deepseek_v32", index_head_dim=256)
    before = logits_of(sparse)
    assert str(hf.accelerate(sparse)).startswith("left model.layers.*.self_attn (2): its indexer has too many")
    assert torch.equal(logits_of(sparse), before)
    assert set(hf.accelerate(tiny("youtu").double()).left.values()) == {"it is in float64"}
    assert str(hf.accelerate(tiny("llama"))) == "nothing to change"
    with pytest.raises(TypeError, match="model is a Linear"):
        hf.accelerate(torch.nn.Linear(2, 2))


def test_other_users_of_the_config_and_a_later_choice_of_attention_still_work():
    stock, ours = pair("youtu")
    sibling, padding = copy.deepcopy(stock), {"attention_mask": LEFT_PADDED[:2].long()}
    for module in sibling.modules():
        if hasattr(module, "config"):
            module.config = ours.config
    expected = logits_of(stock, **padding)[LEFT_PADDED[:2]]
    assert relative_error(logits_of(sibling, **padding)[LEFT_PADDED[:2]], expected) < LIMIT
    ours.set_attn_implementation("eager")
    assert relative_error(logits_of(ours, **padding)[LEFT_PADDED[:2]], expected) < LIMIT


def test_a_mask_of_four_axes_is_obeyed():
    stock, ours = pair("youtu")
    mask = torch.randn(2, 1, 9, 9)
    assert relative_error(logits_of(ours, attention_mask=mask), logits_of(stock, attention_mask=mask)) < LIMIT


@pytest.mark.parametrize("wrapper", ["fp4", "lora"])
def test_a_key_projection_with_no_plain_weight(wrapper):
    stock = tiny("youtu")
    if wrapper == "lora":
        peft = pytest.importorskip("peft")
        stock = peft.get_peft_model(
            stock, peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
        ).eval()
    else:
        for layer in stock.model.layers:
            layer.self_attn.kv_b_proj = FP4Linear.from_linear(layer.self_attn.kv_b_proj)
    ours = copy.deepcopy(stock)
    assert len(hf.accelerate(ours).changed) == 2
    with Calls() as names:
        assert_same_generation(stock, ours, LEFT_PADDED.long())
    assert "mla_attention" in names


@pytest.mark.parametrize("kind", SOME)
def test_layers_under_a_device_maps_hooks(kind):
    from accelerate.hooks import attach_execution_device_hook

    stock = tiny(kind)
    ours = copy.deepcopy(stock)
    attach_execution_device_hook(ours, "cpu")
    hf.accelerate(ours)
    with Calls() as names:
        assert relative_error(logits_of(ours), logits_of(stock)) < LIMIT
    assert names
    hf.restore(ours)
    assert torch.equal(logits_of(ours), logits_of(stock))


@pytest.mark.parametrize("kind", ["youtu", "qwen3_5_text"])
def test_an_offloaded_model(kind):
    from accelerate import cpu_offload

    stock = tiny(kind, tie_word_embeddings=False)
    ours = cpu_offload(copy.deepcopy(stock), "cpu")
    report = hf.accelerate(ours)
    assert len(report.changed) == 2 if kind == "youtu" else [*report.left.values()] == ["its weights are offloaded"]
    ids = {"input_ids": tokens(2, 9)}
    assert relative_error(ours(**ids).logits.detach(), logits_of(stock, **ids)) < LIMIT


def test_prompt_lookup_decoding():
    stock, ours = pair("youtu")
    ids = tokens(1, 4).repeat(1, 3)
    found = [
        each.generate(ids, max_new_tokens=8, prompt_lookup_num_tokens=3, do_sample=False) for each in (stock, ours)
    ]
    assert torch.equal(*found)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "widths"),
    [
        (
            "youtu",
            {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64},
        ),
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    ],
)
def test_real_head_sizes_in_bf16_are_as_close_to_float32_as_stock(kind, widths):
    stock, ours = pair(kind, "cuda", dtype=torch.bfloat16, initializer_range=0.05, **widths)
    ids = tokens(3, 703, device="cuda")
    mask = (torch.arange(703) >= torch.tensor([[0], [131], [650]])).cuda()

    def run(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=777)
        steps = [
            logits_of(model, input_ids=ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
            for start, end in pairwise([0, 660, 700, 701, 702, 703])
        ]
        return torch.cat(steps, 1)[mask], torch.cat(steps[2:], 1)

    for mine, theirs, exact in zip(run(ours), run(stock), run(copy.deepcopy(stock).float()), strict=True):
        assert relative_error(mine, exact) < 1.5 * relative_error(theirs, exact) < 0.05
