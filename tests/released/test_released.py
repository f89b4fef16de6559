"""Programs and files of released versions keep working."""

import re
import warnings

import pytest
import torch
from safetensors.torch import load_file

import nibtile
from nibtile.audit.comparing import relative_error
from nibtile.nn import FP4Experts, FP4Linear
from tests.released.surface import keeps, name_in, surface
from tests.released.write import HERE, results_of
from tests.support.models import fp4_layers, logits_of

VERSIONS = sorted(each.parent.name for each in HERE.glob("*/expected.safetensors"))
every_version = pytest.mark.parametrize("version", VERSIONS)
LAYERS = {  # each checkpoint's formats, and the classes of its FP4 layers
    "0.1.0/nvfp4": ({"nvfp4"}, {FP4Linear, FP4Experts}),
    "0.1.0/mxfp4": ({"mxfp4"}, {FP4Linear, FP4Experts}),
    "0.2.0/nvfp4": ({"nvfp4"}, {FP4Linear, FP4Experts}),
    "0.2.0/mxfp4": ({"mxfp4"}, {FP4Experts}),  # in OpenAI's layout
    "0.2.0/calibrated": ({"nvfp4"}, {FP4Linear}),
    "0.2.0/mixed": ({"nvfp4", "fp8"}, {FP4Linear}),
}


def label_of(folder):
    return folder.relative_to(HERE).as_posix()


def folders_with(name):
    return pytest.mark.parametrize("folder", sorted(each.parent for each in HERE.glob(f"*/*/{name}")), ids=label_of)


def error_of(model, folder):
    return relative_error(logits_of(model), load_file(folder.parent / "expected.safetensors")[folder.name])


def test_the_public_names_and_signatures():
    assert surface() == (HERE / "surface.txt").read_text(encoding="utf-8").splitlines()


@every_version
def test_a_releases_calls_are_still_taken(version):
    today = {name_in(line): line for line in surface()}
    released = (HERE / version / "surface.txt").read_text(encoding="utf-8").splitlines()
    assert [line for line in released if not keeps(today.get(name_in(line), ""), line)] == []


@pytest.mark.parametrize(
    ("released", "kept", "broken"),
    [
        (
            "f(a, b=1, *, c=2)",
            ["f(a, b=1, c=2, d=3)", "f(a=0, b=1, *, d=3, c=2)"],
            [
                "",
                "f(a, b=1)",
                "f(a, d=0, b=1, *, c=2)",
                "f(a, *, b=1, c=2)",
                "f(a, b=1, *, c=3)",
                "f(a, b=1, *, c=2, d)",
            ],
        ),
        ("C(**more) is a B", ["C(**more) is a A, B"], ["C(**more) is a A", "C() is a B"]),
        ("C.size", ["C.size"], ["", "C.size(self)"]),
        ("nibtile go A B --n=1", ["nibtile go A --m B --n=1"], ["nibtile go B A --n=1", "nibtile go A B --n=2"]),
    ],
)
def test_what_counts_as_kept(released, kept, broken):
    assert [line for line in kept + broken if keeps(line, released)] == kept


def test_this_version_has_kept_its_files():
    assert nibtile.__version__ in VERSIONS, "run `python -m tests.released.write`"


@folders_with("config.json")
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_checkpoint_opens(folder, where):
    model = nibtile.hf.from_pretrained(folder, dtype=torch.float32, device_map=where)
    formats, classes = LAYERS[label_of(folder)]
    assert set(model.fp4_report.changed.values()) == formats
    assert set(map(type, fp4_layers(model).values())) == classes
    assert error_of(model, folder) < 1e-4


@folders_with("adapter_config.json")
def test_an_adapter_opens(folder):
    peft = pytest.importorskip("peft")
    base = nibtile.hf.from_pretrained(folder.parent / "nvfp4", dtype=torch.float32)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter.needs")
        assert error_of(peft.PeftModel.from_pretrained(base, folder), folder) < 1e-4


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
        name = name_in(line)
        module = (
            "The command" if " " in name else max((each for each in sections if name.startswith(f"{each}.")), key=len)
        )
        last = name.rpartition(".")[2]
        assert last in ("forward", "extra_repr", "reset_parameters") or re.search(rf"[`.]{last}\b", sections[module]), (
            name
        )
