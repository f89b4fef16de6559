"""Against the code of vLLM, lm-eval and flash-linear-attention, in the environment that `.ci/peers` makes."""

import ast
import inspect
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from nibtile import gdn, hf
from nibtile.cli import main
from tests.support import every_model, published
from tests.support.calibration import prose
from tests.support.helpers import ROOT
from tests.support.models import add_tokenizer, edit_json, edit_tensors, logits_of, saved

PEERS = os.environ.get("NIBTILE_PEERS")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PEERS, reason="NIBTILE_PEERS names no folder from .ci/peers")]
pytestmark += [pytest.mark.filterwarnings("ignore:some layers are not FP4")]
KINDS = "llama phi3 gpt2 mixtral granitemoe qwen3_moe llama4_text gemma4_text gemma3n_text nemotron_h deepseek_v3"
KINDS = [
    *KINDS.split(),
    *["deepseek_v32", "glm_moe_dsa", "qwen3_next", "qwen3_5_moe", "qwen4_exp_text", "kimi_linear", "olmo_hybrid"],
]
# transformers saves these under names that the published models lack.
PUBLISHED_NAMES = {
    "kimi_linear": {"0.block_sparse_moe": "0.mlp"},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
}


def run(*arguments):
    done = subprocess.run([Path(PEERS, "bin", "python"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()


def in_vllm(folders):
    lines = [
        json.loads(line) for line in run(ROOT / "tests/support/in_vllm.py", *folders) if line.startswith('{"folder"')
    ]
    assert len(lines) == len(folders)
    return {each.pop("folder"): each for each in lines}


def dense_folder(kind, folder):
    stock = every_model.tiny_model(kind, **({"ple_layer_ids": []} if kind == "qwen4_exp_text" else {})).bfloat16()
    for parameter in stock.parameters():  # so that tensor scales differ, unless they are shared
        parameter.detach().mul_(1 + torch.rand(()))

    def rename(tensors):
        for old, new in PUBLISHED_NAMES.get(kind, {}).items():
            tensors.update({name.replace(old, new): tensors.pop(name) for name in list(tensors) if old in name})

    edit_tensors(saved(stock, folder), rename)
    if kind == "kimi_linear":
        edit_json(folder / "config.json", lambda config: config.update(first_k_dense_replace=1))
    return folder


def test_vllm_fills_every_parameter_and_finds_one_scale_for_what_it_fuses(tmp_path):
    folders = [tmp_path / "gpt_oss"]
    hf.from_pretrained(dense_folder("gpt_oss", tmp_path / "dense"), fp4="mxfp4").save_pretrained(folders[0])
    for kind in KINDS:
        dense = dense_folder(kind, tmp_path / f"dense {kind}")
        hf.from_pretrained(dense, fp4="nvfp4").save_pretrained(tmp_path / f"{kind} nvfp4")
        assert main(["quantize", str(dense), str(tmp_path / f"{kind} mxfp4"), "--fp4", "mxfp4"]) == 0
        folders += tmp_path / f"{kind} nvfp4", tmp_path / f"{kind} mxfp4"
    for kind in "phi3", "granitemoe", "deepseek_v3", "qwen3_next":  # with input scales
        dense = add_tokenizer(tmp_path / f"dense {kind}")
        folders.append(saved(hf.from_pretrained(dense, fp4="nvfp4", calibration=[prose(1024)]), tmp_path / kind))
    for name in "Qwen3.6-35B-A3B-NVFP4", "Nemotron-3-Nano-30B-A3B-NVFP4", "DeepSeek-V3.2-NVFP4", "MXFP8":
        folder = published.write(name, tmp_path / f"published {name}", torch.bfloat16)[1]
        folders.append(saved(hf.from_pretrained(folder), tmp_path / name))
    options = {"fp4": "nvfp4", "skip": "*.layers.1", "include": "lm_head"}
    folders.append(saved(hf.from_pretrained(tmp_path / "dense qwen3_moe", **options), tmp_path / "globs"))
    unknown = saved(hf.from_pretrained(tmp_path / "dense", fp4="mxfp4", include="*.self_attn"), tmp_path / "unknown")

    results = in_vllm([*folders, unknown])
    assert "VLLM-WOULD-MISREAD" in results.pop(str(unknown))["error"]
    assert {name: each for name, each in results.items() if each != {"unfilled": [], "unequal": []}} == {}


_LM_EVAL = """
import sys
sys.modules["compressed_tensors"] = None  # nibtile[hf] does not bring it
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from nibtile import hf

folder = sys.argv[1]
config = hf.FP4Config("nvfp4", include="lm_head")
by_config = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
for model in hf.from_pretrained(folder, fp4="nvfp4"), by_config:
    judge = HFLM(pretrained=model, max_length=32)
    judge.generate_until([Instance("generate_until", {}, ("ab", {"until": ["z"], "max_gen_toks": 3}), 0)])
    print("score", judge.loglikelihood([Instance("loglikelihood", {}, ("ab", "cd"), 0)])[0][0])
"""


def test_lm_eval_scores_a_model(tmp_path):
    stock, ids = every_model.tiny_model("mixtral", tie_word_embeddings=True), torch.tensor([[68, 69, 70, 71]])
    expected = logits_of(stock, input_ids=ids)[0, 1:3].log_softmax(-1).gather(1, ids[0, 2:, None]).sum().item()
    lines = run("-c", _LM_EVAL, add_tokenizer(saved(stock, tmp_path)))
    assert [float(line[6:]) for line in lines if line.startswith("score")] == pytest.approx([expected] * 2, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("chunk_gated_delta_rule", "ops/gated_delta_rule/chunk"),
        ("fused_recurrent_gated_delta_rule", "ops/gated_delta_rule/fused_recurrent"),
        ("chunk_scaled_dot_kkt_fwd", "ops/common/chunk_scaled_dot_kkt"),
        ("chunk_local_cumsum", "ops/utils/cumsum"),
        ("solve_tril", "ops/utils/solve_tril"),
        ("causal_conv1d", "modules/causal_conv1d/ops"),
    ],
)
def test_a_signature_is_flash_linear_attentions(name, file):
    (path,) = Path(PEERS).glob(f"lib/*/site-packages/fla/{file}.py")
    (theirs,) = (
        each.args for each in ast.parse(path.read_text(encoding="utf-8")).body if getattr(each, "name", "") == name
    )
    names, ours = [each.arg for each in theirs.args], inspect.signature(getattr(gdn, name)).parameters
    defaults = (eval(ast.unparse(each), {"torch": torch}) for each in theirs.defaults)
    for argument, default in zip(names[-len(theirs.defaults) :], defaults, strict=True):
        assert ours[argument].default == default or (name, argument) == ("causal_conv1d", "weight"), argument
    in_order = [argument for argument, each in ours.items() if each.kind != each.KEYWORD_ONLY]
    assert in_order == (["A", "cu_seqlens", "output_dtype"] if name == "solve_tril" else names)
