"""Programs and files of released versions keep working."""

import re

import pytest
import torch
from safetensors.torch import load_file

import nibtile
from nibtile.audit.comparing import relative_error
from nibtile.nn import FP4Experts, FP4Linear
from tests.released.surface import surface
from tests.released.write import HERE, results_of
from tests.support.models import fp4_layers, logits_of

VERSIONS = sorted(each.parent.name for each in HERE.glob("*/expected.safetensors"))
every_version = pytest.mark.parametrize("version", VERSIONS)


def test_the_public_names_and_signatures():
    """A line of the file may gain options. Nothing in it may go or change."""
    assert surface() == (HERE / "surface.txt").read_text(encoding="utf-8").splitlines()


def test_this_version_has_kept_its_files():
    assert nibtile.__version__ in VERSIONS, "run `python -m tests.released.write`"


@every_version
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_a_checkpoint_opens(version, format, where):
    model = nibtile.hf.from_pretrained(HERE / version / format, dtype=torch.float32, device_map=where)
    assert set(model.fp4_report.changed.values()) == {format}
    assert set(map(type, fp4_layers(model).values())) == {FP4Linear, FP4Experts}
    assert relative_error(logits_of(model), load_file(HERE / version / "expected.safetensors")[format]) < 1e-4


@every_version
def test_pickles_and_state_dicts_open(version):
    expected = load_file(HERE / version / "expected.safetensors")
    pickled = torch.load(HERE / version / "pickled.pt", weights_only=False)
    layers = {"linear": FP4Linear(64, 8, format="nvfp4"), "experts": FP4Experts(2, 64, 32, bias=True, format="mxfp4")}
    for name, state in torch.load(HERE / version / "states.pt").items():
        layers[name].load_state_dict(state)
    for objects in pickled, pickled | layers:
        for name, result in results_of(objects).items():
            assert relative_error(result, expected[name]) < 1e-5, name


def test_the_api_page_has_every_public_name():
    """Under its module's heading. Methods that torch asks of any module are left out."""
    page = (HERE.parents[1] / "docs/api.md").read_text(encoding="utf-8")
    sections = dict(re.findall(r"^## `?([\w. ]+)`?\n(.*?)(?=^## |\Z)", page, re.DOTALL | re.MULTILINE))
    for line in surface():
        name = re.match(r"[\w.]+(?: [\w-]+$| [a-z]+ (?!a ))?", line)[0].strip()
        module = (
            "The command" if " " in name else max((each for each in sections if name.startswith(f"{each}.")), key=len)
        )
        last = name.rpartition(".")[2]
        assert last in ("forward", "extra_repr", "reset_parameters") or re.search(rf"[`.]{last}\b", sections[module]), (
            name
        )
