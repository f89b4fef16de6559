"""Starts the `on_ranks_*.py` tests under torchrun. They use NCCL where there is a GPU, and gloo elsewhere."""

import os
import re
import subprocess
import sys

import pytest
import torch

import nibtile
from tests.support.helpers import ROOT

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed part")


@pytest.mark.slow
@pytest.mark.parametrize("parts", ["layers", "models"] if torch.cuda.is_available() else ["layers,models"])
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.gpu), 2, 4])
def test_on_ranks(ranks, parts, tmp_path):
    """On a CPU, starting the ranks costs as much as either part, so both share a start."""
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    tests = "-m", "pytest", "-xq", "--tb=short", "-p", "no:cacheprovider"
    files = [f"tests/parallel/on_ranks_{part}.py" for part in parts.split(",")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    done = subprocess.run(
        [*launcher, f"--nproc-per-node={ranks}", *tests, *files],
        env=environment | {"RANKS_FOLDER": str(tmp_path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert len(re.findall(r"\d+ passed", done.stdout)) == ranks


def test_a_mesh_is_needed():
    with pytest.raises(TypeError, match="mesh is a NoneType, but must be a DeviceMesh"):
        nibtile.parallel.merge(torch.zeros(2, 3), torch.zeros(2), mesh=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_plan": "auto"}, "start the program with torchrun"),
        ({"tp_plan": {"mlp": "colwise"}}, 'must be "auto"'),
        ({"tp_plan": "auto", "device_map": "cpu"}, "device_map is given"),
    ],
)
def test_a_split_that_cannot_be_is_refused_before_any_file_is_read(options, message):
    pytest.importorskip("transformers")
    with pytest.raises(ValueError, match=message):
        nibtile.hf.from_pretrained("no/such/model", **options)
