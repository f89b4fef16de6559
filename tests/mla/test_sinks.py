"""Sinks and `topk_length`."""

import pytest
import torch

from nibtile import mla
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.caches import FULL, in_fp8, problem, with_indices
from nibtile.mla import reference
from tests.support.caches import check

pytestmark = pytest.mark.gluon_too


def with_sinks(arguments, dtype=torch.float32):
    sinks = 6 + 3 * torch.randn(arguments["q_rope"].shape[-2])
    sinks[:3] = torch.tensor([-torch.inf, torch.inf, 200])
    return arguments | {"sinks": sinks.to(arguments["q_rope"].device, dtype).repeat_interleave(2)[::2]}


@pytest.mark.parametrize(("heads", "queries"), [(5, 2), (20, 1), (40, [3, 1, 2])])
@pytest.mark.parametrize("lengths", [[700, 0, 3], [9, 0, 30]], ids=["split", "whole"])
def test_sinks(device, heads, queries, lengths):
    out, _ = check(with_sinks(problem(device, lengths, queries, heads)))
    assert (out[..., 1, :] == 0).all()


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("fp8", [False, True])
def test_topk_length_hides_later_indices(device, heads, fp8):
    arguments = problem(device, [200, 100], 2, heads, FULL)
    arguments = with_indices(in_fp8(arguments) if fp8 else arguments, 200)
    counts, indices = torch.tensor([[200, 0], [97, 130]], device=device), arguments["indices"]
    unused = arguments["latent_cache"].float().isnan().any(2).flatten().nonzero()[0]
    indices[1, 0, :96] = -1
    indices.copy_(indices.where(torch.arange(200, device=device) < counts[..., None], unused))
    check(with_sinks(arguments | {"topk_length": counts}, torch.bfloat16))


@pytest.mark.parametrize("sparse", [False, True])
def test_prefill(device, sparse):
    arguments = with_sinks(problem(device, [130, 0], 130, 4, dtype=torch.float16))
    if sparse:
        arguments = with_indices(arguments, 20) | {"topk_length": torch.randint(21, (2, 130), device=device)}
        arguments = {
            name: each[:, :3] if name in ("q_latent", "q_rope", "indices", "topk_length") else each
            for name, each in arguments.items()
        }
    arguments["q_nope"] = arguments.pop("q_latent")[..., :32]
    arguments["kv_b_weight"] = (torch.randn(4, 64, 128) / 12).to(device, torch.float16)
    assert relative_error(mla.prefill(**arguments), reference.prefill(**arguments)[0]) < 2e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sinks": torch.zeros(5)}, "sinks has shape"), ({"topk_length": torch.zeros(1, 1).int()}, "without indices")],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        mla.attention(**problem("cpu", [9]) | change)


def test_a_long_sparse_prompt_goes_in_passes_of_queries(monkeypatch, device):
    monkeypatch.setattr("nibtile.mla.common.forms._WORKSPACE_BYTES", 2 * 4 * 320 * 2)
    arguments = with_indices(problem(device, [30], 5, 4, dtype=torch.float16), 20)
    arguments |= {
        "q_nope": arguments.pop("q_latent")[..., :32],
        "topk_length": torch.randint(21, (1, 5), device=device),
    }
    arguments["kv_b_weight"] = (torch.randn(4, 64, 128) / 12).to(device, torch.float16)
    for found, expected in zip(mla.prefill(**arguments, return_lse=True), reference.prefill(**arguments), strict=True):
        assert relative_error(found, expected) < 2e-3
