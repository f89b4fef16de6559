"""Each check of `emulated.py`, in a process that compiles where this one interprets. No GPU is needed."""

import pytest

from tests.support.helpers import run_python

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "check",
    [
        "split_tiles_give_the_same_bits_in_either_order",
        "a_missing_wait_or_barrier_shows",
        "every_code_under_every_scale_is_exact",
        "experts",
        "attention",
        "rule",
        "rule_in_segments_and_its_gradients",
    ],
)
def test_emulated(check):
    run_python("tests/ampere/emulated.py", check, "sm_86")


def test_the_gemvs_of_sm_89():
    """They read E4M3 in hardware like Hopper's, but multiply like sm_86's."""
    run_python("tests/ampere/emulated.py", "experts", "sm_89")
