"""A model that was pickled while `checkpoint/` lay under `hf/` opens by the changelog's step."""

import pickle
import re

import pytest
import torch

import nibtile
from tests.support.helpers import ROOT, run_python

transformers = pytest.importorskip("transformers")


@pytest.mark.slow
def test_the_changelogs_step_opens_a_pickled_model(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained(tmp_path)
    model = nibtile.hf.from_pretrained(tmp_path, fp4="nvfp4")
    stored = pickle.dumps((model, model(torch.arange(5)[None]).logits.detach()), 2)
    stored = stored.replace(b"cnibtile.checkpoint.", b"cnibtile.hf.checkpoint.")
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(stored)
    (path := tmp_path / "model.pickle").write_bytes(stored)
    (step,) = re.findall(r"first run `(.*?)`", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))
    load = f"import pickle, torch; model, logits = pickle.load(open({str(path)!r}, 'rb'))"
    run_python("-c", f"{step}; {load}; torch.testing.assert_close(model(torch.arange(5)[None]).logits, logits)")
