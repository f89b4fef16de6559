import pytest
import torch

import nibtile
from nibtile.audit.table import PLAIN
from nibtile.cli import main
from tests.support.helpers import has_hopper


def test_every_operator_is_right(capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    rows = [line for line in printed.splitlines() if line.endswith(" ok")]
    assert all((" torch " in row) == (not torch.cuda.is_available()) for row in rows)
    assert any(" hopper " in row for row in rows) == has_hopper()
    assert ("No GPU was found" in printed) == (not torch.accelerator.is_available())
    assert len(rows) == len(PLAIN)


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [(lambda y: y * 1.01, "WRONG"), (lambda y: y * torch.nan, "WRONG"), (lambda y: y[99], "FAILED: IndexError")],
)
def test_a_wrong_result_fails_the_command(monkeypatch, capsys, spoil, verdict):
    linear = nibtile.fp4.linear
    monkeypatch.setattr(nibtile.fp4, "linear", lambda **arguments: spoil(linear(**arguments)))
    assert main(["check"]) == 1
    assert capsys.readouterr().out.count(verdict) == 2


def test_no_command_prints_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage: nibtile" in capsys.readouterr().err
