import json
from dataclasses import replace

import pytest
import torch

from nibtile.cli import main

pytest.importorskip("triton")
from nibtile.bench import suite
from tests.support.offline import GPUS


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, capsys):
    assert main(["bench", "--json", str(tmp_path / "report.json")]) == 2
    assert "it needs a GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "cause"), [("absent/report.json", "is no folder"), (".", "is a directory")])
def test_a_bad_file_is_refused_before_any_work(tmp_path, capsys, name, cause):
    assert main(["bench", "--json", str(tmp_path / name)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arch", "with_peers", "expected"),
    [
        ("sm_89", True, {"marlin"}),
        ("sm_90", True, {"marlin", "flashmla", "flash_attention_3"}),
        ("sm_90", False, set()),
    ],
)
def test_it_takes_the_peers_that_are_installed_and_suit_the_gpu(monkeypatch, arch, with_peers, expected):
    monkeypatch.setattr(suite.importlib.util, "find_spec", lambda name: name == "vllm" or None)
    assert {name for each in suite.entries_for(GPUS[arch], with_peers) for name in each.peers} == expected


@pytest.mark.gpu(gib=4)
def test_a_wrong_operator_and_a_broken_peer_leave_the_other_rows(monkeypatch, tmp_path, capsys):
    right = suite.entries_for(GPUS["sm_89"], False)[-1]
    wrong = right._replace(operator="wrong", case=replace(right.case, ours=lambda x, *others: x.clone))
    entries = [wrong, right._replace(peers={"broken": lambda *inputs: 1 / 0, "same": right.case.ours})]
    monkeypatch.setattr(suite, "entries_for", lambda gpu, with_peers: entries)
    path = tmp_path / "report.json"
    assert main(["bench", "--json", str(path)]) == 1
    first, second = json.loads(path.read_text(encoding="utf-8"))["rows"]
    assert "us" not in first
    assert (set(second["peers"]), set(second["peer_failures"])) == ({"pytorch", "same"}, {"broken"})
    printed = capsys.readouterr().out
    assert "nibtile failed on wrong" in printed
    assert "broken failed on gdn.gated_rms_norm" in printed
