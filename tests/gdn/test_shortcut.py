"""Repeated decode calls, which skip their checks. With no GPU, the quick launch gives way to the interpreter."""

import pytest
import torch

from nibtile import use_tier
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs import rule as inputs
from nibtile.audit.inputs.views import scattered
from nibtile.gdn import reference, shortcut
from nibtile.gdn.api import rule as ops
from tests.support.helpers import has_hopper
from tests.support.rule import check, recurrent

launcher = pytest.importorskip("nibtile.runtime.kernels.launcher")
DEVICE = "cuda" if has_hopper() else "cpu"
pytestmark = [] if has_hopper() else pytest.mark.slow


@pytest.fixture(autouse=True)
def long_way(monkeypatch):
    """Gains an entry for each call that goes through the op."""
    if not has_hopper():
        if torch.cuda.is_available():
            pytest.skip("needs an sm_90 GPU, or none")
        monkeypatch.setattr(shortcut.known, "serve", lambda device: True)

        def interpret(self, programs, tensors, numbers):
            self._kernel[(programs,)](*tensors, *numbers, False)

        monkeypatch.setattr(launcher.Launcher, "__call__", interpret)
    calls, op = [], ops.recurrent_op
    monkeypatch.setattr(ops, "recurrent_op", lambda *args: calls.append(op(*args)))
    shortcut.known.clear()
    with use_tier("hopper" if has_hopper() else "triton"):
        yield calls


def problem(lengths=(2, 1), **options):
    return inputs.problem(DEVICE, lengths, widths=(16, 32), dtype=torch.float32, **options)


@pytest.mark.parametrize("options", [{}, {"state": False}, {"lengths": [1, 2]}])
def test_new_values_take_it(long_way, options):
    for _ in range(3):
        check(recurrent, problem(**options) | {"use_qk_l2norm_in_kernel": True})
    assert len(long_way) == 1


def test_a_pool_with_values_first_takes_it(long_way):
    for slots in [0, 1], [1, 0], [0, 1]:
        arguments = problem()
        out, state = reference.rule(**arguments)
        pool = arguments.pop("initial_state")[slots].mT.contiguous()
        indices, version = torch.tensor([7, *slots], device=DEVICE).int()[1:], pool._version
        result, nothing = recurrent(**arguments, initial_state=pool, state_indices=indices, state_v_first=True)
        assert nothing is None
        assert pool._version > version
        assert relative_error(result, out) <= 1e-5
        assert relative_error(pool[slots].mT, state) <= 1e-5
    assert len(long_way) == 1


def unaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


@pytest.mark.parametrize(
    ("name", "change"),
    [("k", scattered), ("g", torch.Tensor.half), ("initial_state", unaligned), ("scale", lambda _: 0.3)],
)
def test_a_call_that_differs_does_not(long_way, name, change):
    arguments = problem()
    check(recurrent, arguments)
    check(recurrent, arguments | {name: change(arguments.get(name))})
    assert len(long_way) == 2


def test_unaligned_tokens_take_it(long_way):
    check(recurrent, problem())
    check(recurrent, problem())
    check(recurrent, {name: each if "state" in name else unaligned(each) for name, each in problem().items()})
    assert len(long_way) == 1


def test_arguments_that_are_copied_or_unused_never_do(long_way):
    arguments = problem([1, 1])
    for _ in range(2):
        check(recurrent, arguments | {"cu_seqlens": scattered(arguments["cu_seqlens"])})
        check(recurrent, arguments, A_log=torch.ones(2, device=DEVICE))
    assert len(long_way) == 4


def test_errors_and_gradients_are_not_skipped():
    arguments = problem()
    recurrent(**arguments)
    with pytest.raises(ValueError, match="beta has shape"):
        recurrent(**arguments | {"beta": arguments["beta"][:1]})
    with pytest.raises(TypeError, match="g is a float"):
        recurrent(**arguments | {"g": 0.5})
    out, _ = recurrent(**arguments | {"v": arguments["v"].requires_grad_()})
    out.sum().backward()
    assert arguments["v"].grad.any()
