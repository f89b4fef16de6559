"""The audit's trials of the step's kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile.audit import promises
from nibtile.audit.table import STEP
from nibtile.audit.trial import seeded
from nibtile.audit.trials import layers

SMALLER = {layers.experts: {"hidden": 32, "width": 32}, layers.sampling: {"rows": 2, "size": 5000}}


def check(where, make, *args, **sizes):
    trial = seeded(lambda device: make(device, *args, **sizes), where)
    trial.hold(trial.runner()(), trial.expected())


@pytest.mark.parametrize("name", STEP)
def test_a_chain_matches_its_definition(where, name):
    check(where, STEP[name], **{} if where.type == "cuda" else SMALLER.get(STEP[name], {}))


@given(
    st.integers(1, 3),
    st.sampled_from([(1, 1), (2, 3)]),
    st.sampled_from([(20, 40), (32, 7)]),
    st.sampled_from([(1, "silu"), (3, "sigmoid")]),
)
def test_a_gated_delta_layer_of_any_size(where, rows, heads, widths, settings):
    check(where, layers.delta, rows, heads, widths, *settings, dtype=torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (1, (16, 2), (128, 128), 4, "silu", torch.bfloat16),
        (67, (4, 4), (128, 128), 4, "silu", torch.float16),
        (2, (1, 2), (256, 1024), 16, "silu", torch.float32),
    ],
)
def test_a_gated_delta_layer_at_real_and_largest_sizes(sizes):
    check(torch.device("cuda"), layers.delta, *sizes)


def test_counts_out_of_range_write_nothing_outside(where):
    assert promises.hostile_indices(lambda device: layers.attention(device, (3, 1), 16), where, rounds=1)
