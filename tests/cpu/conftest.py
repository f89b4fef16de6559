import pytest

from tests.support.helpers import needs_the_cpu_tier

pytest.importorskip("llvmlite")


@pytest.fixture(autouse=True)
def _has_the_tier():
    needs_the_cpu_tier()
