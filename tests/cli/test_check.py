import pytest
import torch

import nibtile
from nibtile.audit.table import PLAIN
from nibtile.cli import main
from nibtile.cli.tables import print_table
from tests.support.helpers import best_on_the_cpu, gluon_tier


def test_every_operator_is_right(capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    rows = [line for line in printed.splitlines() if line.rstrip().endswith(" ok")]
    on_a_cpu = {tier for tier in ("torch", "cpu") if any(f" {tier} " in row for row in rows)}
    assert on_a_cpu == (set() if torch.cuda.is_available() else {"torch", best_on_the_cpu()})
    assert {tier for tier in ("hopper", "ampere") if any(f" {tier} " in row for row in rows)} == {gluon_tier()} - {None}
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
    assert main([]) == 2
    assert "Usage: nibtile" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "start"),
    [(["-h"], "Usage: nibtile"), (["generate", "-h"], "Usage: nibtile gen"), (["--version"], "nibtile 0.")],
)
def test_help_and_version(arguments, start, capsys):
    assert main(arguments) == 0
    assert capsys.readouterr().out.startswith(start)


def test_a_tables_cells_are_plain_text(capsys):
    print_table(["name"], [["[bold]a[/b] :smile: " + "x" * 300]])
    assert "[bold]a[/b] :smile: " + "x" * 300 in capsys.readouterr().out
