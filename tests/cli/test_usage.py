import csv
from decimal import Decimal

from chatledger import Usage
from tests.cli.test_terminal import on_a_terminal


def test_no_name_becomes_a_formula(cli, db):
    names = ["=1+1", " @x", "-1", "\t=1", "a;=1", 'plain, "quoted"']
    for name in names:
        db.record_usage(Usage(prompt_tokens=3, cost=Decimal("1e-9")), model="m", name=name)
    rows = list(csv.DictReader(cli("usage", "--by", "name", "--csv").out.splitlines()))
    safe = {"'=1+1", "' @x", "'-1", "\\t=1", "a;'=1", 'plain, "quoted"'}
    assert {row["name"] for row in rows} == safe
    assert {(row["total_tokens"], row["cost"]) for row in rows} == {("3", "0.000000001")}


def test_a_terminal_gets_bars_and_a_pipe_none(cli, db):
    for model, cost in ("large", 4), ("small", 1):
        db.record_usage(Usage(prompt_tokens=1, cost=cost), model=model)
    large, small = (row.count("█") for row in on_a_terminal("usage").splitlines() if "█" in row)
    assert 3.5 < large / small <= 4
    assert "█" not in cli("usage").out
