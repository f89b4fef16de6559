"""The audit's trials of the step's kernels."""

import pytest

from nibtile.audit import promises
from nibtile.audit.table import STEP
from nibtile.audit.trial import seeded
from nibtile.audit.trials import layers

SMALLER = {layers.experts: {"hidden": 32, "width": 32}, layers.sampling: {"rows": 2, "size": 5000}}


@pytest.mark.parametrize("name", STEP)
def test_a_chain_matches_its_definition(where, name):
    sizes = {} if where.type == "cuda" else SMALLER.get(STEP[name], {})
    trial = seeded(lambda device: STEP[name](device, **sizes), where)
    trial.hold(trial.runner()(), trial.expected())


def test_counts_out_of_range_write_nothing_outside(where):
    assert promises.hostile_indices(lambda device: layers.attention(device, (3, 1), 16), where, rounds=1)
