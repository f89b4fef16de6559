import html
import inspect

import pytest

from benchmarks import first_call, harness, report


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_tables_match_the_results(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- table: " in text
    assert report.with_current_tables(text) == text, "run `python -m benchmarks.report`"


def test_the_chart_matches_the_results():
    chart = html.unescape((report.ROOT / "docs" / "headlines.svg").read_text(encoding="utf-8"))
    missing = [each for each in report.headlines() if f">{each[2]}  {each[1]}<" not in chart]
    assert missing == [], "run `python -m benchmarks.plot`"


def test_the_quality_chart_matches_the_results():
    chart = (report.ROOT / "docs" / "quality.svg").read_text(encoding="utf-8")
    rows = [row for row in report.quality_rows("smollm2-135m") if "version" in row or row["case"][2] == "calibrated"]
    assert rows
    assert all(f">{row['kl_divergence']:.3f}<" in chart for row in rows), "run `python -m benchmarks.plot`"


@pytest.mark.parametrize("case", first_call.CASES)
def test_a_first_calls_case_names_arguments_that_its_trial_has(case):
    """Only a GPU runs them."""
    assert "device" in inspect.signature(first_call.CASES[case]).bind("cuda").arguments


def test_speed_is_the_geometric_mean_against_each_cases_fastest_peer():
    rows = [{"us": 1, "peers": {"a": 8, "b": 9}}, {"us": 4, "peers": {"a": 7, "b": 2}}]
    assert report.speedup(rows, ["a", "b"]) == "2.00x"


def test_a_rerun_of_some_groups_keeps_the_others_of_the_same_card(tmp_path):
    path, facts = tmp_path / "results.json", {"gpu": "H100"}
    old, new = [{"group": group, "us": 2} for group in "aab"], [{"group": group, "us": 1} for group in "ca"]
    assert harness.among_recorded(path, facts, new) == new
    harness.write_results(path, facts, old)
    assert harness.among_recorded(path, facts, new) == [new[1], old[2], new[0]]
    assert harness.among_recorded(path, {"gpu": "H200"}, new) == new


def test_a_rerun_may_lack_a_peer_but_not_have_another_version_of_it(tmp_path):
    harness.write_results(path := tmp_path / "results.json", {"peers": {"a": "1", "b": "1"}}, [])
    assert harness.with_recorded_peers(path, {"a": "1"}) == {"a": "1", "b": "1"}
    assert harness.with_recorded_peers(path, {"a": "2"}) == {"a": "2"}


@pytest.mark.parametrize(("installed", "keeps"), [({}, True), ({"b": "1"}, True), ({"a": "2", "b": "1"}, False)])
def test_a_rerun_with_another_peer_installed_keeps_the_other_groups(tmp_path, installed, keeps):
    harness.write_results(path := tmp_path / "results.json", {"peers": {"a": "1"}}, old := [{"group": "a"}])
    facts = {"peers": harness.with_recorded_peers(path, installed)}
    assert facts["peers"] == {"a": "1"} | installed
    assert harness.among_recorded(path, facts, []) == (old if keeps else [])
