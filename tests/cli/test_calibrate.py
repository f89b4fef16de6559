import json
import re
import signal
import threading

import pytest
import torch

from nibtile import hf
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.hf.calibration import walking
from tests.cli.test_quantize import quantize
from tests.hf.test_loading import DEVICES
from tests.support.calibration import dense_folder, prose, tokens_of_prose
from tests.support.models import files_in, fp4_layers, in_transformers, logits_of, saved, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:some layers are not FP4")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(prose(2048))
    return tmp_path / "text.txt"


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("kind", "has_file"), [("llama", False), ("gpt_oss", True)])
def test_it_writes_what_loading_would_make(kind, has_file, where, text, tmp_path, capsys):
    dense, out = dense_folder(tmp_path / "dense", kind), tmp_path / "out"
    options = "--calibration-tokens", 1024, "--calibration-seed", 3, "--device", where
    assert quantize(dense, out, "--calibrate", *[text][:has_file], *options) == 0
    printed = capsys.readouterr()
    errors = re.findall(r"nvfp4 +([\d.]+)% +([\d.]+)%", printed.out)
    assert "calibrating" in printed.err
    assert ("writing text" in printed.err) != has_file

    options = {"calibration_tokens": 1024, "calibration_seed": 3, "device_map": where}
    model = hf.from_pretrained(dense, fp4="nvfp4", calibration=text if has_file else True, **options)
    assert len(errors) == len(model.fp4_report.changed)
    assert all(float(ours) <= float(plain) for ours, plain in errors)
    found, expected = tensors_in(out), tensors_in(saved(model, tmp_path / "saved"))
    assert found.keys() == expected.keys()
    assert [name for name in found if not same_bits(found[name], expected[name])] == []


@pytest.mark.parametrize("has_scales", [True, False])
def test_transformers_reads_it(has_scales, text, tmp_path, capsys):
    pytest.importorskip("compressed_tensors")
    dense, out = dense_folder(tmp_path / "dense", dtype=torch.bfloat16), tmp_path / "out"
    assert quantize(dense, out, "--calibrate", text, *["--no-input-scales"][has_scales:]) == 0
    assert ("--no-input-scales" in capsys.readouterr().out) == has_scales
    (group,) = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert (group["input_activations"] is not None) == has_scales
    assert any("input_global_scale" in name for name in tensors_in(out)) == has_scales
    ours, theirs, x = hf.from_pretrained(out, accelerate=False), in_transformers(out), []
    logits_of(theirs)  # it dequantises the weights at its first call
    for name, layer in fp4_layers(ours).items():
        layer.register_forward_pre_hook(lambda _, inputs, name=name: x.append((name, inputs[0])))
    logits_of(ours, input_ids=tokens_of_prose(4, 1))
    least, most = (0.05, 0.15) if has_scales else (0, 0.01)  # activations in FP4 are a tenth off
    with torch.no_grad():
        for name, each in list(x):
            assert least <= relative_error(*(model.get_submodule(name)(each) for model in (theirs, ours))) < most


def test_an_interrupted_run_leaves_the_model_that_it_was_to_replace(text, tmp_path, monkeypatch):
    dense, visit = dense_folder(tmp_path / "dense"), walking.Walk._visit
    assert quantize(dense, tmp_path / "out") == 0
    files = files_in(tmp_path)

    def interrupted(*arguments):
        visit(*arguments)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(walking.Walk, "_visit", interrupted)
    assert quantize(dense, tmp_path / "out", "--overwrite", "--calibrate", text) == 130
    assert files_in(tmp_path) == files
    assert not [each for each in threading.enumerate() if isinstance(each, walking.Pass)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--calibrate", "absent.txt"], "No such file"),
        (["--calibrate", ""], "cannot be read"),
        (["--calibration-seed", 1], "need --calibrate"),
    ],
)
def test_bad_input_stops_it_at_the_start(options, cause, tmp_path, capsys):
    assert quantize(dense := dense_folder(tmp_path / "dense"), tmp_path / "out", *options) == 1
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [dense]
