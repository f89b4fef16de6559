import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nibtile
from nibtile.audit.comparing import relative_error
from nibtile.hf.generation import rewrites, text
from nibtile.hf.generation import stream as streams
from nibtile.hf.generation.stream import Sampling, Stream
from nibtile.nn import FP4Linear
from tests.support.helpers import best_on_the_cpu
from tests.support.models import logits_of, saved, tiny, tokens, transformers

KINDS = ["llama", "mistral", "gemma2", "gpt_oss", "mixtral", "deepseek_v3", "qwen3_5_text", "olmo_hybrid"]


def assert_greedy(model, stream, prompt, count, slack=1e-3):
    """Each token is the likeliest by one pass over them all, with no cache."""
    found = prompt.new_tensor(list(stream)).to(model.device)
    assert len(found) == count
    nibtile.hf.restore(model)
    logits = logits_of(model, input_ids=torch.cat([prompt.to(found), found[:-1]])[None])[0, -count:]
    assert (logits.amax(1) - logits.gather(1, found[:, None])[:, 0]).max() <= slack


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", [*KINDS, "qwen4_exp_text", "deepseek_v32"])
def test_the_tokens_are_the_likeliest(kind, static):
    model, prompt = tiny(kind, **{"index_topk": 64} if kind == "deepseek_v32" else {}), tokens(4)
    before = model.config._attn_implementation
    nibtile.hf.accelerate(model)
    stream = Stream(model, prompt, 12, Sampling(), static=static)
    assert_greedy(model, stream, prompt, 12)
    assert stream.tokens_per_second > 0
    assert model.config._attn_implementation == before


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_static_step_takes_nibtiles_attention(kind):
    steps = iter(Stream(tiny(kind), tokens(4), 3, Sampling(), static=True))
    next(steps)
    assert nibtile.tier_of(next, steps) == best_on_the_cpu()


def test_a_long_prompt_goes_through_eager_attention_in_pieces(monkeypatch):
    monkeypatch.setattr(streams, "_MOST_SCORES", 1)
    model, prompt, lengths = tiny("gpt_oss"), tokens(40), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, out: lengths.append(out.shape[1]))
    assert_greedy(model, Stream(model, prompt, 2, Sampling(), static=True), prompt, 2)
    assert lengths[:4] == [16, 16, 8, 1]


@pytest.mark.slow
@pytest.mark.unpoisoned
def test_a_compiled_step_is_one_graph_with_nibtiles_attention(monkeypatch, tmp_path):
    torch.compiler.reset()
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, backend=backend, fullgraph=True)
    )
    model, prompt = nibtile.hf.from_pretrained(saved(tiny("gpt_oss"), tmp_path), fp4="mxfp4"), tokens(4)
    assert_greedy(model, Stream(model, prompt, 9, Sampling(), static=True, compile=True), prompt, 9)
    (code,) = graphs
    assert [code.count(f"nibtile.{op}.") for op in ("mla_attention", "fp4_moe", "fp4_linear")] == [2, 2, 4]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_joined_layers_give_each_ones_result_for_the_input_it_is_given(format, where):
    block = torch.nn.Module()
    for name, size in ("q_proj", 128), ("k_proj", 64), ("v_proj", 40):
        block.add_module(name, FP4Linear.from_linear(torch.nn.Linear(96, size, device=where), format))
    inputs, before = torch.randn(2, 1, 96, device=where).unbind(), copy.deepcopy(block)
    forwards = rewrites.forwards_for(block, torch.float32)
    assert len({each.untyped_storage().data_ptr() for name, each in block.named_buffers() if name.endswith("t")}) == 1
    with rewrites.replaced(forwards):
        for name, number in ("k_proj", 0), ("q_proj", 0), ("q_proj", 0), ("v_proj", 1), ("k_proj", 0), ("v_proj", 0):
            torch.testing.assert_close(getattr(block, name)(inputs[number]), getattr(before, name)(inputs[number]))
    for mine, theirs in zip(block.children(), before.children(), strict=True):
        assert torch.equal(mine(inputs[1]), theirs(inputs[1]))


@pytest.mark.parametrize(
    ("kind", "changes", "kinds"),
    [
        ("llama", {}, {"FP4Linear", "LlamaMLP", "LlamaRMSNorm"}),
        ("llama", {"hidden_act": "gelu"}, {"FP4Linear", "LlamaRMSNorm"}),
        ("qwen3_5_text", {}, {"FP4Linear", "Qwen3_5MLP", "Qwen3_5RMSNorm"}),  # its norms multiply by 1 + weight
    ],
)
def test_only_what_computes_the_same_is_rewritten(kind, changes, kinds, device, tmp_path):
    model = nibtile.hf.from_pretrained(saved(tiny(kind, **changes), tmp_path), fp4="nvfp4", device_map=device)
    ids = tokens(1, 1, device=device)
    expected, forwards = logits_of(model, input_ids=ids), rewrites.forwards_for(model, model.dtype)
    assert {type(each).__name__ for each in forwards} == kinds
    with rewrites.replaced(forwards):
        assert relative_error(logits_of(model, input_ids=ids), expected) < 1e-4
    assert not any("forward" in vars(each) for each in forwards)


@pytest.mark.gpu
@pytest.mark.unpoisoned
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_decodes_in_a_graph(kind, compile, tmp_path):
    torch.compiler.reset()
    sizes = {"intermediate_size": 128} | ({"head_dim": 32} if kind != "deepseek_v3" else {})  # that can be joined
    folder, prompt = saved(tiny(kind, **sizes), tmp_path), tokens(4)
    model = nibtile.hf.from_pretrained(folder, fp4="nvfp4", device_map="cuda")
    stream = Stream(model, prompt, 20, Sampling(), compile=compile)
    assert_greedy(model, stream, prompt, 20)
    assert "in a CUDA graph" in stream.mode or kind == "gemma2"  # its capped scores take transformers' attention


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "head_size"), [("gpt_oss", 64), ("llama", 128), ("qwen3_5_text", 256)])
def test_attention_in_bf16_is_as_close_to_float32_as_stock(kind, head_size, where):
    sizes = {"head_dim": head_size, "num_attention_heads": 16, "initializer_range": 0.1, "sliding_window": 128}
    one_route = {"num_local_experts": 2} if kind == "gpt_oss" else {"sliding_window": None}
    model, ids = tiny(kind, torch.bfloat16, **sizes | one_route).to(where), tokens(303, device=where)

    class Dictation:
        """Keeps each step's logits, and answers with the next of `ids`."""

        def choose(self, logits):
            seen.append(logits[0, 0].clone())
            return ids[299 + len(seen)].view(1, 1)

    exact, errors = logits_of(copy.deepcopy(model).float(), input_ids=ids[None])[0, 300:302], []
    for is_own in True, False:
        seen = []
        list(Stream(model, ids[:300], 3, Dictation(), static=True, own_attention=is_own))
        errors.append(relative_error(torch.stack(seen[1:]), exact))
    assert errors[0] < 1.5 * errors[1] < 0.1


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_is_not_captured():
    model, prompt = tiny("llama").cuda(), tokens(4)
    model.model.norm.register_forward_hook(lambda *args: args[2] if args[2].sum().item() else None)
    stream = Stream(model, prompt, 8, Sampling())
    assert_greedy(model, stream, prompt, 8)
    assert stream.mode == "eager"


@pytest.mark.gpu
def test_a_graph_draws_afresh_at_each_step():
    stream = Stream(tiny("llama").cuda(), tokens(4), 60, Sampling(temperature=1e3))
    assert len(set(stream)) > 30
    assert stream.mode == "in a CUDA graph"


@given(st.sampled_from([1, 7, 96, 256, 1000, 1024]), st.integers(0, 2**31))
def test_the_likeliest_token_is_the_first_of_its_equals(size, seed):
    logits = torch.randint(size // 4 + 1, (3, 1, size), generator=torch.Generator().manual_seed(seed)).float()
    assert torch.equal(Sampling().choose(logits), logits.argmax(-1))


def test_draws_follow_the_chances():
    chances = torch.tensor([0.1, 0.5, 0.05, 0.35])
    logits = 2 * chances.log().expand(20000, 1, 4)
    for top_p, expected in (1.0, chances), (0.8, torch.tensor([0, 0.5, 0, 0.35]) / 0.85), (0.01, torch.eye(4)[1]):
        found = Sampling(2.0, top_p).choose(logits).flatten().bincount(minlength=4) / 20000
        assert torch.allclose(found, expected, atol=0.015)


def byte_tokenizer():
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: number for number, each in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "[{{ messages[0].content }}]<end>"
    return tokenizer


@given(st.text(min_size=1), st.text())
def test_streamed_text_is_the_whole_text(prompt, answer):
    tokenizer = byte_tokenizer()
    ids = [*tokenizer(answer).input_ids, tokenizer.eos_token_id, 5]
    pieces = list(text.pieces(tokenizer, text.encode(tokenizer, prompt, raw=True), ids, {tokenizer.eos_token_id}))
    assert "".join(pieces) == answer
    assert len(pieces) == len(ids) - 1


def test_a_prompt_that_spells_a_control_token_stays_text():
    tokenizer = byte_tokenizer()
    ids = text.encode(tokenizer, "a<end>{{ b }}", raw=False).tolist()
    assert ids.count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(ids) == "[a<end>{{ b }}]<end>"
