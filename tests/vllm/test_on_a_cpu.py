"""The plugin without a GPU: alone, and inside vLLM's classes in the environment that `.ci/peers` makes."""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from tests.support.helpers import ROOT

PEERS = os.environ.get("NIBTILE_PEERS")


@pytest.mark.slow
@pytest.mark.skipif(not PEERS, reason="NIBTILE_PEERS names no folder from .ci/peers")
def test_inside_vllms_classes():
    command = Path(PEERS, "bin", "python"), "-m", "pytest", "-q", "--noconftest", "--tb=short", "-p", "no:cacheprovider"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    files = (ROOT / "tests/vllm").glob("pretended_*.py")
    done = subprocess.run([*command, *sorted(files)], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def test_nibtile_and_its_entry_point_import_no_vllm():
    program = "import sys, nibtile.vllm; nibtile.vllm.register; assert 'vllm' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT / "src", check=True)
    assert [each.value for each in entry_points(group="vllm.general_plugins", name="nibtile")] == [
        "nibtile.vllm:register"
    ]
