"""A repeated eager call skips the checks, so whatever they would have noticed must still count."""

import gc
import weakref

import pytest
import torch

import nibtile
from nibtile import mla
from nibtile.audit.comparing import same_bits
from nibtile.audit.inputs.caches import FULL, in_fp8, problem, with_indices
from nibtile.audit.inputs.views import scattered
from nibtile.mla import api as ops
from nibtile.mla import reference, shortcut
from nibtile.runtime.memory import likeness_test
from tests.support.caches import check

on_hopper = pytest.mark.gpu(hopper=True)
KINDS = {
    "narrow": lambda: problem("cuda", [700, 33], 1, 16, FULL, 64),
    "described": lambda: problem("cuda", [700, 33], 1, 128, FULL, 64),
    "packed": lambda: problem("cuda", [700, 33], [3, 2], 40, FULL, None, first_key=[70, 0]),
    "sparse": lambda: in_fp8(with_indices(problem("cuda", [700, 33], [3, 2], 16, FULL, 64), 200)),
}


@pytest.fixture(autouse=True)
def _forget():
    shortcut.known.clear()


def test_the_test_of_likeness():
    first = torch.ones(4, 4)
    is_alike, kept = likeness_test([first]), weakref.ref(first)
    assert is_alike(torch.zeros(4, 4))
    unlike = first.T, first[:3], first.half(), first.to("meta"), first._neg_view(), first.clone().requires_grad_(), 1
    assert not any(map(is_alike, unlike))
    del first, unlike
    assert kept() is None


@on_hopper
@pytest.mark.parametrize("kind", KINDS)
def test_other_tensors_of_the_same_kind(monkeypatch, kind):
    first, second = KINDS[kind](), KINDS[kind]()
    out = torch.empty_like(check(first)[0])
    expected = check(first, out=out)[0].clone()
    monkeypatch.setattr(ops, "check_keys", None)
    check(second)
    version = out._version
    assert check(second, out=out)[0] is out
    assert out._version > version
    assert same_bits(check(first)[0], expected)
    assert nibtile.tier_of(mla.attention, **first, return_lse=True) == "hopper"


@on_hopper
@pytest.mark.parametrize("name", ["q_latent", "q_rope", "latent_cache", "rope_cache", "lengths", "block_table"])
def test_other_strides_alignments_and_types(name):
    arguments = KINDS["described"]()
    expected, value = reference.attention(**arguments), arguments[name]
    shifted = value.new_empty(value.untyped_storage().size()).as_strided(value.shape, value.stride(), 1).copy_(value)
    for other in scattered(value), shifted, value.clone() if value.is_floating_point() else value.long():
        for each in value, other, other:
            check(arguments | {name: each}, expected)
    with pytest.raises((TypeError, ValueError)):
        check(arguments | {name: value.cpu()})


@on_hopper
def test_other_options_tiers_and_gradients():
    arguments = problem("cuda", [100, 33], 3, 4)
    for _ in range(2):
        check(arguments)
        check(arguments, causal=False)
        check(arguments | {"scale": 0.01})
    with nibtile.use_tier("triton"):
        assert nibtile.tier_of(mla.attention, **arguments, return_lse=True) == "triton"
    tracked = arguments | {"q_rope": arguments["q_rope"].detach().requires_grad_()}
    with torch.no_grad():
        check(tracked)
    assert mla.attention(**tracked, return_lse=True)[0].requires_grad


@on_hopper
def test_no_tensor_is_kept():
    arguments = KINDS["described"]()
    check(arguments)
    check(arguments)
    kept = [weakref.ref(each.untyped_storage()) for each in arguments.values() if torch.is_tensor(each)]
    del arguments
    gc.collect()
    assert shortcut.known
    assert [each() for each in kept] == [None] * len(kept)
