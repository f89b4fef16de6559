import threading
from functools import partial

import pytest
import torch

from nibtile import fp4, hf
from nibtile.audit.comparing import relative_error
from nibtile.hf.calibration import rounding, walking, writing
from nibtile.hf.calibration.fitting import Fitter, Statistics
from nibtile.hf.fp4.source import load_tokenizer
from nibtile.hf.generation.text import plain_tokens
from tests.hf.test_loading import DEVICES, assert_same_state
from tests.support.calibration import dense_folder, prose, tokens_of_prose
from tests.support.models import add_tokenizer, fp4_layers, logits_of, multimodal, saved, tensors_in, tiny

pytestmark = pytest.mark.filterwarnings("ignore:some layers are not FP4")


def calibrated(folder, format="nvfp4", **options):
    return hf.from_pretrained(folder, fp4=format, **{"calibration": [prose(2048)]} | options)


@torch.no_grad()
def errors_by_layer(original, model, ids):
    """Of each FP4 layer's results, on the original model's inputs."""
    errors = {}

    def note(name, layer, _, args, kwargs, exact):
        errors[name] = relative_error(layer(*args, **kwargs), exact)

    hooks = [
        original.get_submodule(name).register_forward_hook(partial(note, name, layer), with_kwargs=True)
        for name, layer in fp4_layers(model).items()
    ]
    original(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return errors


def gains(folder, format="nvfp4", where="cpu", by_layer=True, **options):
    """Errors with calibration over those without, on other text: the logits', and the worst layer's."""
    load = partial(hf.from_pretrained, folder, device_map=where, accelerate=False)
    # As calibration reads it. Some architectures have their own class of tokenizer, which drops the spaces.
    ids = torch.tensor(plain_tokens(load_tokenizer(folder, False), prose(1024, 1))[:512], device=where).view(16, 32)
    original, plain = load(), load(fp4=format, **options)
    model = load(fp4=format, calibration=[prose(2048)], **options)
    exact, *logits = (logits_of(each, input_ids=ids, use_cache=False) for each in (original, model, plain))
    ours, theirs = (errors_by_layer(original, each, ids) if by_layer else {"": 1} for each in (model, plain))
    assert model.fp4_report == plain.fp4_report
    worst = max(ours[name] / theirs[name] for name in theirs)
    return relative_error(logits[0], exact) / relative_error(logits[1], exact), worst


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("kind", "format", "dtype"),
    [
        ("llama", "nvfp4", torch.bfloat16),
        ("llama", "mxfp4", torch.float16),
        ("gpt2", "nvfp4", torch.float32),
        ("mixtral", "nvfp4", torch.bfloat16),
        ("gpt_oss", "mxfp4", torch.float32),
        ("deepseek_v3", "nvfp4", torch.float32),
        ("qwen3_next", "nvfp4", torch.float32),
    ],
)
def test_the_logits_and_every_layer_come_closer(kind, format, dtype, where, tmp_path):
    logits, worst_layer = gains(dense_folder(tmp_path, kind, dtype), format, where)
    assert logits < 0.8
    assert worst_layer < 1


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {"include": "lm_head", "skip": "*.0.mlp"}),
        ("deepseek_v3", {}, {"include": "*.kv_b_proj"}),
        ("llama4_text", {}, {}),
    ],
)
def test_chosen_layers_and_experts_with_weighted_inputs(kind, changes, options, tmp_path):
    assert gains(dense_folder(tmp_path, kind, **changes), by_layer=kind != "llama4_text", **options)[0] < 0.8


def test_a_multimodal_models_language_model(tmp_path):
    logits, worst_layer = gains(add_tokenizer(saved(multimodal(), tmp_path)))
    assert logits < 0.8
    assert worst_layer < 1


@pytest.mark.parametrize("where", DEVICES)
def test_an_expert_that_no_token_chose_gains_too(where, tmp_path):
    def shun(model):
        model.model.layers[1].mlp.gate.e_score_correction_bias[3] = -100

    load = partial(hf.from_pretrained, dense_folder(tmp_path, "deepseek_v3", edit=shun), device_map=where)
    original, calls = load(), []
    hook = original.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    logits_of(original, input_ids=tokens_of_prose(16, 1, where))
    hook.remove()
    ((x, ids, weights),) = calls
    assert 3 not in ids
    with torch.no_grad():
        exact, ours, plain = (
            each.model.layers[1].mlp.experts(x, torch.full_like(ids[:, :1], 3), weights[:, :1])
            for each in (original, load(fp4="nvfp4", calibration=[prose(2048)]), load(fp4="nvfp4"))
        )
    assert relative_error(ours, exact) < 0.8 * relative_error(plain, exact)


@pytest.mark.parametrize("where", DEVICES)
def test_experts_whose_plain_errors_cancel_stay_plain(where, tmp_path):
    def offset(model):
        experts = model.model.layers[1].mlp.experts
        for weight in (*experts.gate_up_proj, *experts.down_proj):
            weight.copy_(fp4.quantize(weight, "mxfp4").dequantize())
        experts.gate_up_proj.chunk(2, 1)[1].mul_(1.08)
        experts.down_proj.div_(1.08)

    dense = dense_folder(tmp_path, "mixtral", edit=offset)
    ours, plain = calibrated(dense, "mxfp4", device_map=where), hf.from_pretrained(dense, fp4="mxfp4", device_map=where)
    assert_same_state(ours.model.layers[1].mlp, plain.model.layers[1].mlp)
    with pytest.raises(AssertionError):
        assert_same_state(ours.model.layers[0].mlp, plain.model.layers[0].mlp)


@pytest.mark.parametrize("where", DEVICES)
def test_dead_channels_dead_inputs_and_zero_weights(where, tmp_path):
    def kill(model):
        first, second = model.model.layers
        first.input_layernorm.weight[5:40] = 0
        first.post_attention_layernorm.weight.zero_()
        second.self_attn.k_proj.weight.zero_()

    dense = dense_folder(tmp_path / "dense", edit=kill)
    assert gains(dense, where=where, by_layer=False)[0] < 0.8
    model = calibrated(dense, device_map=where)
    assert_same_state(model.model.layers[0].mlp, hf.from_pretrained(dense, fp4="nvfp4").model.layers[0].mlp.to(where))
    assert_same_state(hf.from_pretrained(saved(model, tmp_path / "out"), device_map=where), model)


@pytest.mark.parametrize("where", DEVICES)
def test_one_token_over_and_over_leaves_the_weights_near(where, tmp_path):
    dense = dense_folder(tmp_path, dtype=torch.bfloat16)
    model, original = calibrated(dense, calibration=["a" * 2048], device_map=where), hf.from_pretrained(dense)
    for name, layer in fp4_layers(model).items():
        assert relative_error(fp4.unpack(layer.weight).dequantize().cpu(), original.get_submodule(name).weight) < 0.15


def fitted(seen, held_out, weight):
    statistics, plain = Statistics(64, torch.device("cpu")), fp4.quantize(weight, "nvfp4", rule="search")
    statistics.add(seen, seen, False)
    statistics.add(held_out, held_out, True)
    return plain, *Fitter(statistics, "nvfp4").fit(weight, plain, torch.float32)


def test_a_weight_that_loses_on_held_out_inputs_gives_way_to_the_plain_one():
    weight, mixing = torch.randn(48, 64), torch.randn(8, 64)
    plain, found, errors = fitted(torch.randn(256, 8) @ mixing, other := torch.randn(256, 64), weight)
    assert found is plain
    assert errors.calibrated == pytest.approx(
        (other.double() @ (plain.dequantize() - weight).T.double()).square().sum()
    )
    plain, found, errors = fitted(torch.randn(256, 8) @ mixing, torch.randn(256, 8) @ mixing, weight)
    assert found is not plain
    assert errors.calibrated < 0.2 * errors.plain


@pytest.mark.parametrize("odd", [0, 64])
def test_a_correction_that_fails_on_a_few_passages_is_dropped(odd):
    weight, mixing = torch.randn(48, 64), torch.randn(8, 64)
    statistics, plain = Statistics(64, torch.device("cpu")), fp4.quantize(weight, "nvfp4", rule="search")
    seen, held_out = torch.randn(2, 1024, 8) @ mixing
    held_out[:odd] = torch.randn(odd, 64) / 10  # too weak to count in the sum
    statistics.add(seen, 0.9 * seen, False)
    statistics.add(held_out, 0.9 * held_out, True)
    found = Fitter(statistics, "nvfp4").fit(weight, plain, torch.float32)[0]
    results, exact = seen @ found.dequantize().T, seen @ weight.T
    assert found is not plain
    assert ((results * exact).sum() / exact.square().sum() > 1.02) == (odd == 0)


def test_inputs_that_overflow_are_named_and_no_thread_stays(tmp_path):
    dense = dense_folder(tmp_path, edit=lambda model: model.model.layers[1].input_layernorm.weight.mul_(1e30))
    with pytest.raises(ValueError, match=r"the inputs of model\.layers\.1\.self_attn\.q_proj overflow"):
        calibrated(dense)
    assert not [each for each in threading.enumerate() if isinstance(each, walking.Pass)]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("text", [True, [prose(200, seed) for seed in range(20)]], ids=["written", "given"])
def test_a_seed_repeats_and_leaves_torchs_own_alone(text, where, tmp_path):
    dense = dense_folder(tmp_path, "mixtral", torch.bfloat16)
    state = (torch.cuda if where == "cuda" else torch).get_rng_state
    options, before = {"calibration": text, "calibration_tokens": 1024, "device_map": where}, state()
    first = calibrated(dense, **options)
    assert torch.equal(state(), before)
    torch.manual_seed(1)
    with torch.inference_mode(), torch.autocast(where):
        again = calibrated(dense, **options)
    assert_same_state(again, first)
    assert not torch.equal(logits_of(calibrated(dense, calibration_seed=1, **options)), logits_of(first))


def test_one_decoder_layers_weights_are_there_at_a_time(tmp_path, monkeypatch):
    held, pairs, start = [], rounding.Rounder.pairs, walking.Walk.__init__

    def started(walk, *arguments):
        start(walk, *arguments)
        held.append(walk._model)

    def counted(*arguments):
        weights = [name for name, each in held[0].named_parameters() if "_proj.weight" in name and not each.is_meta]
        held.append({name.split(".")[2] for name in weights})
        return pairs(*arguments)

    monkeypatch.setattr(walking.Walk, "__init__", started)
    monkeypatch.setattr(rounding.Rounder, "pairs", counted)
    calibrated(dense_folder(tmp_path, num_hidden_layers=3))
    assert set(map(frozenset, held[1:])) == {frozenset(), *map(frozenset, "012")}


@pytest.mark.gpu
def test_the_cpu_writes_for_a_model_that_the_gpu_cannot_hold(tmp_path, monkeypatch):
    def load(*arguments, load=writing.load):
        if arguments[-1]["device_map"].type == "cuda":
            raise torch.OutOfMemoryError
        return load(*arguments)

    monkeypatch.setattr(writing, "load", load)
    with pytest.warns(UserWarning, match="so the CPU writes its text"):
        model = calibrated(dense_folder(tmp_path), calibration=True, calibration_tokens=1024, device_map="cuda")
    assert model.device.type == "cuda"


def test_an_input_scale_fits_the_largest_input(tmp_path):
    dense = dense_folder(tmp_path / "dense", "mixtral")
    stored = tensors_in(saved(calibrated(dense), tmp_path / "out"))
    scales = {name.removesuffix(".input_global_scale"): each for name, each in stored.items() if "input_gl" in name}
    assert scales.keys() == {name.removesuffix(".weight_packed") for name in stored if "packed" in name}
    stock = tiny("mixtral").model
    largest = stock.layers[0].input_layernorm(stock.embed_tokens(tokens_of_prose(64, 0))).abs().max().item()
    for name in "qkv":
        assert scales[f"model.layers.0.self_attn.{name}_proj"].item() == pytest.approx(6 * 448 / largest)
    for leaves in ("w1", "w3"), ("w2",):  # engines keep one for all experts
        assert len({each.item() for name, each in scales.items() if ".1.block" in name and name.endswith(leaves)}) == 1
    assert not any("input_gl" in name for name in tensors_in(saved(calibrated(dense, "mxfp4"), tmp_path / "mx")))


def test_layers_that_are_fp4_already_stay(tmp_path):
    part = hf.from_pretrained(dense_folder(tmp_path / "dense"), fp4="mxfp4", skip="*.mlp")
    model = calibrated(add_tokenizer(saved(part, tmp_path / "part")))
    assert_same_state(model.model.layers[1].self_attn, part.model.layers[1].self_attn)
    exact, ours, plain = (
        logits_of(each, input_ids=tokens_of_prose(16, 1))
        for each in (part, model, hf.from_pretrained(tmp_path / "part", fp4="nvfp4"))
    )
    assert relative_error(ours, exact) < 0.8 * relative_error(plain, exact)
    with pytest.raises(ValueError, match="no layer to quantise"):
        calibrated(add_tokenizer(saved(model, tmp_path / "whole")))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": None}, "no format to quantise to"),
        ({"tp_plan": "auto"}, "cannot be split across ranks"),
        ({"device_map": "meta"}, "the meta device computes nothing"),
        ({"calibration": None, "calibration_seed": 1}, "but no calibration"),
        ({"calibration": ["too little"]}, "holds 10 tokens, but calibration needs at least 1,024"),
        ({"calibration": []}, "holds 0 tokens"),
        ({"calibration": 5}, "must be True, a path, or texts and chats"),
        ({"calibration": ["a", {"prompt": "b"}]}, "item 2 is not valid"),
        ({"calibration": prose(5000)}, "cannot be read"),
        ({"calibration_tokens": 1023}, "from 1,024 to 1,048,576"),
        ({"calibration_tokens": 2**20 + 1}, "from 1,024 to 1,048,576"),
        ({"calibration_seed": "1"}, "must be an integer"),
    ],
)
def test_bad_arguments_are_named(options, cause, tmp_path):
    with pytest.raises((TypeError, ValueError, hf.CheckpointError), match=cause):
        calibrated(dense_folder(tmp_path), **options)


@pytest.mark.parametrize(("rule", "expected"), [(None, "search"), ("nearest", "nearest")])
def test_without_it_a_model_takes_the_best_rule_and_quantize_keeps_its_own(rule, expected, tmp_path):
    weight = (stock := tiny("llama")).model.layers[0].mlp.down_proj.weight.detach()
    layer = hf.from_pretrained(saved(stock, tmp_path), fp4="nvfp4", rule=rule).model.layers[0].mlp.down_proj
    assert torch.equal(fp4.unpack(layer.weight).codes, fp4.quantize(weight, "nvfp4", rule=expected).codes)
    assert torch.equal(fp4.unpack(layer.weight).codes, fp4.quantize(weight, "nvfp4").codes) == (expected == "nearest")
