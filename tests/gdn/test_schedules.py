"""How the Hopper kernels share out a call."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nibtile.gdn.common.heuristics import WHOLE_SEGMENTS
from nibtile.gdn.tiers.hopper.heuristics import Overlap, backward_schedule, rule_schedule
from nibtile.runtime.device import Gpu

H100 = Gpu("sm_90", 132, 232_448)


@pytest.mark.parametrize(
    ("sizes", "tile", "may_split", "overlap"),
    [
        ((1, 1, 2048, 16, 32), 64, False, None),
        ((1, 1, 16384, 16, 32), 64, False, Overlap(64, 1)),
        ((1, 1, 8192, 16, 48), 64, False, None),
        ((4, 4, 4096, 16, 16), 128, False, Overlap(64, 4)),
        ((5, 5, 2048, 16, 32), 128, False, Overlap(54, 2)),
        ((1, 1, 32768, 4, 8), 128, True, None),
        ((9, 1, 8192, 16, 48), 128, False, None),
        ((2, 1, 16384, 16, 32), 128, True, None),
    ],
)
def test_on_an_h100(sizes, tile, may_split, overlap):
    """The sizes are the sequences, B, T, H and HV."""
    schedule = rule_schedule(H100, *sizes, 128, 128)
    assert (schedule.scan.block_v, schedule.may_split, schedule.overlap) == (tile, may_split, overlap)


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "overlap"),
    [(1, 8500, 16, Overlap(32, 1)), (3, 2049, 8, Overlap(48, 3)), (1, 8500, 32, None), (1, 1200, 16, None)],
)
def test_kda_runs_beside_its_scan_only_with_few_heads(batch, tokens, heads, overlap):
    assert rule_schedule(H100, batch, batch, tokens, heads, heads, 128, 128, True).overlap == overlap


@pytest.mark.parametrize(
    ("sizes", "tile", "may_split"),
    [
        ((1, 1, 4096, 4, 8), 64, False),
        ((1, 1, 32768, 4, 8), 128, True),
        ((3, 3, 16384, 2, 4), 64, False),
        ((1, 1, 32768, 16, 32), 64, False),
        ((8, 8, 2048, 16, 32), 128, False),
        ((17, 1, 32768, 8, 16), 128, True),
    ],
)
def test_the_backward_on_an_h100(sizes, tile, may_split):
    schedule = backward_schedule(H100, *sizes, 128, 128)
    assert (schedule.scan.block_v, sizes[2] > WHOLE_SEGMENTS * schedule.length) == (tile, may_split)


@settings(max_examples=300)
@given(num_sms=st.integers(1, 144), batch=st.integers(1, 200), tokens=st.integers(1, 2**17), heads=st.integers(1, 99))
def test_the_factors_keep_half_of_any_gpu(num_sms, batch, tokens, heads):
    schedule = rule_schedule(Gpu("sm_90", num_sms, 232_448), batch, batch, tokens, 1, heads, 128, 128)
    if schedule.overlap:
        assert not schedule.may_split
        assert 0 < 2 * schedule.overlap.scan_sms <= num_sms
        assert 0 < schedule.overlap.abreast <= batch
