"""What earlier releases counted stays counted, once."""

import json
from decimal import Decimal
from pathlib import Path

import pytest

from chatledger import Repository
from tests.databases import execute
from tests.release.test_fixtures import load

RELEASE = Path(__file__).with_name("fixtures") / "0.2.0"


def counted_in_backup():
    lines = map(json.loads, (RELEASE / "backup.jsonl").read_text().splitlines())
    own = [m for line in lines if (m := line.get("message")) and not m.get("inherited")]
    return sum(m.get("total_tokens", 0) for m in own), sum(Decimal(m.get("cost", 0)) for m in own)


@pytest.mark.parametrize("source", ["database", "backup"])
def test_the_upgrade_and_a_restore_count_what_the_messages_did(source, backend, empty_url):
    if source == "database":
        load(RELEASE, backend, empty_url)
    with Repository(empty_url) as root:
        root.upgrade()
        if source == "backup":
            root.import_file(RELEASE / "backup.jsonl", all_owners=True)
        elif backend in ("sqlite", "mysql"):  # As after a kill, where each step commits.
            execute(empty_url, "UPDATE chatledger_alembic_version SET version_num = '0002'")
            root.upgrade()
        totals = root.usage(by="day", all_owners=True)
        found = sum(t.total_tokens for t in totals), sum(t.cost or 0 for t in totals)
        assert found == counted_in_backup() != (0, 0)
        if source == "backup":
            root.import_file(RELEASE / "backup.jsonl", all_owners=True)
            assert root.usage(by="day", all_owners=True) == totals
