"""Every causal model type of transformers, with weights that FP4 holds exactly, keeps its logits."""

from functools import partial

import pytest
import torch

from nibtile import hf
from nibtile.audit.comparing import relative_error
from tests.hf.test_loading import DEVICES, assert_same_state
from tests.support import supported
from tests.support.calibration import prose, tokens_of_prose
from tests.support.every_model import KINDS, NOT_BUILT, tiny_model
from tests.support.generation import OPTIONS
from tests.support.models import add_tokenizer, logits_of, saved, tokens, transformers

pytestmark = pytest.mark.filterwarnings("ignore:some layers are not FP4")
# One for each kind of weight. The others' configs are only made to fit the newest transformers.
QUICK = ["granitemoe", "dbrx", "gpt2", "falcon", "gemma4_text", "nemotron_h", "llama4_text", "deepseek_v4", "aria_text"]
IS_RECORDED = transformers.__version__.startswith(f"{supported.VERSION}.")
_SLOW = [pytest.mark.slow, pytest.mark.skipif(not IS_RECORDED, reason=f"it needs transformers {supported.VERSION}")]
EVERY = [pytest.param(kind, marks=() if kind in QUICK else _SLOW) for kind in KINDS if kind not in NOT_BUILT]


def error_of(model, expected):
    return relative_error(logits_of(model, use_cache=False).cpu(), expected)


@pytest.mark.parametrize("kind", EVERY)
def test_loading_saving_and_dequantizing(kind, tmp_path):
    stock = tiny_model(kind)
    stock.save_pretrained(tmp_path / "dense")
    expected, model = logits_of(stock, use_cache=False), hf.from_pretrained(tmp_path / "dense", fp4="nvfp4")
    assert error_of(model, expected) < 1e-4
    assert not IS_RECORDED or supported.verdict(stock, model) == supported.recorded(kind)

    options = {"quantization_config": hf.FP4Config("nvfp4"), "output_loading_info": True, "config": stock.config}
    by_config, facts = type(stock).from_pretrained(tmp_path / "dense", **options)
    assert not any(facts.values())
    assert_same_state(by_config, model)
    by_config.save_pretrained(tmp_path / "fp4")
    assert_same_state(again := hf.from_pretrained(tmp_path / "fp4"), model)
    assert error_of(again.dequantize(), expected) < 1e-4
    assert again.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", QUICK)
def test_gradients_reach_the_embeddings(kind, where, tmp_path):
    stock = tiny_model(kind).to(where)
    model, gradients = hf.from_pretrained(saved(stock, tmp_path), fp4="mxfp4", device_map=where), []
    for each in stock, model:
        ids = torch.arange(3, 21, device=where).view(2, 9)
        each(input_ids=ids, use_cache=False).logits.sin().sum().backward()
        gradients.append(each.get_input_embeddings().weight.grad)
    assert relative_error(*gradients) < 2e-4


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", QUICK)
def test_generate_with_the_output_layer_in_fp4_too(kind, where, tmp_path):
    stock, prompt = tiny_model(kind).to(where), tokens(2, 5, device=where)
    model = hf.from_pretrained(saved(stock, tmp_path), fp4="nvfp4", include="lm_head", device_map=where)
    found, expected = (each.generate(prompt, **OPTIONS).logits for each in (model, stock))
    assert relative_error(torch.stack(found), torch.stack(expected)) < 1e-4


@pytest.mark.parametrize("kind", [each for each in QUICK if each != "nemotron_h"])  # its Mamba layers take 20 s
def test_calibration_brings_the_logits_closer(kind, tmp_path):
    stock, ids = tiny_model(kind), tokens_of_prose(8, 1)
    for parameter in stock.parameters():  # off FP4's grid
        parameter.detach().add_(0.04 * torch.randn_like(parameter))
    load = partial(hf.from_pretrained, add_tokenizer(saved(stock, tmp_path)), fp4="nvfp4")
    exact, ours, plain = (
        logits_of(each, input_ids=ids, use_cache=False) for each in (stock, load(calibration=[prose(1024)]), load())
    )
    assert relative_error(ours, exact) < 0.8 * relative_error(plain, exact)


@pytest.mark.slow
@pytest.mark.parametrize("kind", EVERY)
def test_transformers_reads_a_saved_model_rightly_or_raises(kind, tmp_path):
    pytest.importorskip("compressed_tensors")
    stock = tiny_model(kind).bfloat16()
    stock.save_pretrained(tmp_path / "dense")
    hf.from_pretrained(tmp_path / "dense", fp4="mxfp4").save_pretrained(tmp_path / "fp4")
    try:
        found = logits_of(type(stock).from_pretrained(tmp_path / "fp4"), use_cache=False)
    except (AttributeError, OSError, RuntimeError, ValueError):
        assert f"`{kind}`" in supported.PAGE.read_text(encoding="utf-8").partition("## Other readers")[2]
    else:
        expected = logits_of(type(stock).from_pretrained(tmp_path / "dense"), use_cache=False)
        assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.02
