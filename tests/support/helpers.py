"""Checking gradients, running samples, and starting a fresh Python."""

import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch

from nibtile.audit.comparing import relative_error
from nibtile.runtime.cpu import host
from nibtile.runtime.device import gpu_of

ROOT = Path(__file__).parents[2]
FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def gluon_tier():
    """The GPU's own, which follows TRITON_OVERRIDE_ARCH."""
    return gpu_of(torch.device("cuda", 0)).gluon_tier if torch.cuda.is_available() else None


def best_on_the_cpu():
    return "torch" if host.obstacle() else "cpu"


def needs_the_cpu_tier():
    if reason := host.obstacle():
        pytest.skip(f"there is no cpu tier: {reason}")


def run_python(*arguments, **environment):
    """Run a fresh Python, without Triton's interpreter, and return what it printed."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    inherited["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), str(ROOT), inherited.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, *arguments], env=inherited | environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def run_samples(page):
    """Run a page's Python blocks as one program."""
    samples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert samples
    exec("\n".join(samples), {})


def skip_without_the_hub():
    url = pytest.importorskip("huggingface_hub").hf_hub_url("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=20).close()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def gradients(function, arguments, seeds=None, wide=False):
    """Of every floating-point argument, by name, and the results' gradients that were used. `wide` is in float64."""
    leaves = {
        name: (each.double() if wide else each).detach().requires_grad_()
        for name, each in arguments.items()
        if torch.is_tensor(each) and each.is_floating_point()
    }
    results = function(**arguments | leaves)
    results = [results] if torch.is_tensor(results) else results
    seeds = seeds or [None if each is None else torch.randn(each.shape).to(each) for each in results]
    pairs = zip(results, seeds, strict=True)
    used = [(each, seed.to(each)) for each, seed in pairs if seed is not None and each.requires_grad]
    outputs, given = zip(*used, strict=True)
    found = torch.autograd.grad(outputs, list(leaves.values()), given, materialize_grads=True)
    return dict(zip(leaves, found, strict=True)), seeds


def check_gradients(function, definition, arguments, limit, seeds=None):
    """Against autograd through the definition in float64. Returns the gradients."""
    found, seeds = gradients(function, arguments, seeds)
    expected, _ = gradients(definition, arguments, seeds, wide=True)
    assert all(
        (found[name].dtype, found[name].shape) == (arguments[name].dtype, arguments[name].shape) for name in found
    )
    errors = {name: relative_error(found[name], expected[name]) for name in found}
    assert all(error <= limit for error in errors.values()), {name: f"{error:.1e}" for name, error in errors.items()}
    return found
