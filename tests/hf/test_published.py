"""Checkpoints as their producers publish them stay in 4 and 8 bits, through a save too."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nibtile import hf
from nibtile.audit.comparing import relative_error
from nibtile.checkpoint import compressed
from nibtile.checkpoint.pieces import Piece
from nibtile.checkpoint.schemes import take_scheme
from nibtile.checkpoint.shards import Entry
from nibtile.checkpoint.weights import gather_weights
from nibtile.cli import main
from nibtile.fp8 import api as fp8
from nibtile.fp8.tensor import FP8Tensor
from nibtile.hf.generation import describing
from nibtile.nn.fp8 import FP8Experts, FP8Linear
from tests.hf.test_loading import DEVICES, assert_same_state
from tests.support import generation, producers, published, supported
from tests.support.every_model import lossless
from tests.support.models import edit_tensors, in_transformers, logits_of, saved, tensors_in, tiny, typical_error

pytestmark = pytest.mark.filterwarnings("error:some layers are not FP4")
BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32]}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", published.CHECKPOINTS)
def test_it_loads_as_it_is_stored(name, where, tmp_path):
    stock, folder = published.write(name, tmp_path / "published")
    model, stored = hf.from_pretrained(folder, device_map=where), tensors_in(folder)
    assert relative_error(logits_of(model, use_cache=False).cpu(), logits_of(stock, use_cache=False)) < 1e-4
    assert supported.formats_of(model) == supported.recorded(name)
    # What is stored as floats is the same in both, so no matrix of codes has become floats.
    floats = sum(each.numel() for each in stored.values() if each.element_size() > 1)
    assert sum(each.numel() for each in model.parameters()) <= floats

    assert_same_state(hf.from_pretrained(saved(model, tmp_path / "saved"), device_map=where), model)
    assert sum(each.nbytes for each in tensors_in(tmp_path / "saved").values()) < 1.1 * sum(
        each.nbytes for each in stored.values()
    )
    configs = [json.loads((each / "config.json").read_text()) for each in (folder, tmp_path / "saved")]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    assert (
        relative_error(logits_of(model.dequantize(), use_cache=False).cpu(), logits_of(stock, use_cache=False)) < 1e-4
    )


def in_fp8(kind, write, folder, dtype=torch.float32, pattern=r"_proj(_with_mqa)?\.weight|in_proj_(qkv|z)\."):
    stock = lossless(tiny(kind, dtype, **generation.FAMILIES.get(kind, {})))
    return stock, producers.rewrite(saved(stock, folder), {pattern: write}, quantization_config=BLOCKS)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("kind", "write"),
    [
        ("qwen3_5_moe_text", producers.modelopt_fp8),
        ("qwen2_moe", producers.block_fp8),
        ("deepseek_v3", producers.mxfp8),
    ],
)
def test_generate_takes_its_fused_step(kind, write, rows, where, tmp_path):
    model = hf.from_pretrained(in_fp8(kind, write, tmp_path)[1], device_map=where)
    assert {FP8Linear, FP8Experts} <= set(map(type, model.modules()))
    describing.describe(model)
    generation.check(model, generation.tokens(rows, 5, device=where))


@pytest.mark.parametrize("write", [producers.modelopt_fp8, producers.block_fp8, producers.mxfp8])
def test_fp8_beside_fp4_is_written_alike_both_ways_and_read_by_transformers(write, tmp_path):
    pytest.importorskip("compressed_tensors")
    stock, folder = in_fp8("llama", write, tmp_path / "fp8", torch.bfloat16)
    model = hf.from_pretrained(folder, fp4="nvfp4", skip="*.self_attn")
    assert list(model.fp4_report.changed.values()) == 2 * (["fp8"] * 4 + ["nvfp4"] * 3)
    assert main(["quantize", str(folder), str(tmp_path / "out"), "--skip", "*.self_attn"]) == 0
    assert_same_state(hf.from_pretrained(tmp_path / "out"), model)
    assert tensors_in(saved(model, tmp_path / "saved")).keys() == tensors_in(tmp_path / "out").keys()
    assert typical_error(logits_of(in_transformers(tmp_path / "out")), logits_of(stock)) < 0.02


def test_transformers_is_kept_from_fp8_experts(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = hf.from_pretrained(in_fp8("qwen2_moe", producers.block_fp8, tmp_path / "fp8")[1])
    with pytest.raises(OSError, match="OPEN-IT-WITH"):
        in_transformers(saved(model, tmp_path / "saved"))


def with_settings(folder, change):
    (folder / "config.json").write_text(json.dumps(change(json.loads((folder / "config.json").read_text()))))
    return folder


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_save_keeps_the_config_keys_that_transformers_drops_unless_they_undo_a_change(is_changed, tmp_path):
    def as_published(own):  # mamba's limit is infinite, which transformers writes in a form of its own
        assert own["time_step_limit"][1] == {"__float__": "Infinity"}
        kept = {key: value for key, value in own.items() if key != "layers_block_type"}
        return kept | {"hybrid_override_pattern": "M*", "mamba_d_conv": 4}

    sizes = {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1}
    folder = with_settings(saved(tiny("nemotron_h", **sizes), tmp_path / "dense"), as_published)
    model = hf.from_pretrained(folder, fp4="nvfp4")
    model.config.conv_kernel = 3 if is_changed else 4
    out = saved(model, tmp_path / "out")
    assert ("hybrid_override_pattern" in json.loads((out / "config.json").read_text())) != is_changed
    config = type(model.config).from_pretrained(out)
    assert (config.conv_kernel, config.time_step_limit[1]) == (model.config.conv_kernel, float("inf"))


def test_what_must_be_decoded_is_told_with_its_size(tmp_path):
    stock = lossless(tiny("mixtral", hidden_act="mish"))
    writers = {r"\.experts\.": producers.modelopt_nvfp4}
    folder = producers.rewrite(saved(stock, tmp_path), writers, quantization_config={"quant_method": "modelopt"})
    with pytest.warns(UserWarning, match=r"(?s)decoded from FP4, as fp4.moe lacks.*from 27.7 kB to 196.6 kB"):
        assert relative_error(logits_of(hf.from_pretrained(folder)), logits_of(stock)) < 1e-4


def test_fp8_with_a_nan_is_refused(tmp_path):
    folder = in_fp8("llama", producers.block_fp8, tmp_path)[1]
    edit_tensors(
        folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].view(torch.uint8)[3, 3].fill_(255)
    )
    with pytest.raises(hf.CheckpointError, match=r"up_proj\.weight holds NaN"):
        hf.from_pretrained(folder)


@settings(max_examples=200)
@given(st.integers(1, 70), st.integers(1, 300), st.sampled_from([16, 32, 64]), st.booleans(), st.booleans())
@example(4, 128, 32, True, False)  # as many blocks as rows
def test_fp8_scales_of_any_arrangement_are_read_as_they_were_written(n, k, group, is_square, are_powers):
    scales = torch.rand(n, -(-k // group)) + 0.5
    scales = scales.log2().round().exp2() if are_powers else scales
    scales = scales[torch.arange(n) // group * group] if is_square else scales
    weight = FP8Tensor(torch.randint(0, 127, (n, k), dtype=torch.uint8), scales, min(group, k))
    entries = {
        name: Entry(name, Path(), 0, each.dtype, tuple(each.shape), held=each.flatten().view(torch.uint8))
        for name, each in compressed.tensors_of("layer", weight).items()
    }
    config = {"quantization_config": compressed.settings_for(compressed.formats_in(entries), [])}
    (stored,) = gather_weights(entries, take_scheme(Path("absent"), config)).values()
    assert torch.equal(stored.dense(torch.float32), fp8.dequantize(weight))
    assert torch.equal(fp8.dequantize(Piece(stored).fp8()), fp8.dequantize(weight))
