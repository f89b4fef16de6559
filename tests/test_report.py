import pytest

from benchmarks import report


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_tables_match_the_results(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- table: " in text
    assert report.with_current_tables(text) == text, "run `python -m benchmarks.report`"


def test_speed_is_the_geometric_mean_against_each_cases_fastest_peer():
    rows = [{"us": 1, "peers": {"a": 8, "b": 9}}, {"us": 4, "peers": {"a": 7, "b": 2}}]
    assert report.speedup(rows, ["a", "b"]) == "2.00x"
