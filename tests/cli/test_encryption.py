import base64
from pathlib import Path

import pytest

from chatledger import Repository
from tests.dumps import raw_dump
from tests.sealed import only_plain

pytestmark = only_plain

OLD, NEW = b"\xfb\xff" * 16, bytes(range(32))  # The first has "+" and "/" in its base64.
TEXT = b"Take tram 28."
BACKUP = "export", "--format", "chatledger", "-o"


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.delenv("CHATLEDGER_KEYS", raising=False)
    return lambda *keys: monkeypatch.setenv("CHATLEDGER_KEYS", ",".join(key.hex() for key in keys))


@pytest.fixture
def encrypted(cli, trip, keys):
    keys(OLD)
    assert cli("reencrypt", stdin=b"y\n").out == "All is under the first key; wrote 3 rows.\n"


def test_nothing_is_encrypted_without_a_yes(cli, trip, keys):
    keys(OLD)
    result = cli("reencrypt")
    assert (result.status, "all owners" in result.err, "--yes" in result.err) == (1, True, True)
    keys()
    assert cli("fork", "trip").status == 0


def test_a_database_is_encrypted_and_its_key_rotated(cli, trip, keys):
    shown = cli("show", "trip", "--json").json
    assert TEXT in raw_dump("sqlite:///chatledger.db")
    for ring in ([OLD], [NEW, OLD]):
        keys(*ring)
        assert cli("reencrypt", "--yes", "--json").json == {"written": 3}
        keys(ring[0])
        assert cli("reencrypt", "--yes", "--json").json == {"written": 0}
        assert cli("show", "trip", "--json").json == shown
        assert len(cli("search", "tram", "--json").json["items"]) == 1
        assert TEXT not in raw_dump("sqlite:///chatledger.db")


@pytest.mark.parametrize(
    "spelled",
    [
        OLD.hex().upper(),
        base64.b64encode(OLD).decode() + "\n",
        base64.urlsafe_b64encode(OLD).decode().rstrip("="),
        f" {NEW.hex()}, {base64.urlsafe_b64encode(OLD).decode()},",
    ],
)
def test_a_key_may_be_spelled_as_the_usual_tools_do(cli, encrypted, monkeypatch, spelled):
    monkeypatch.setenv("CHATLEDGER_KEYS", spelled)
    assert TEXT.decode() in cli("show", "trip").out


@pytest.mark.parametrize("spelled", ["hunter2", "z" * 64, OLD.hex()[2:], f"{OLD.hex()},é" * 2])
def test_what_is_no_key_is_refused_without_being_quoted(cli, folder, monkeypatch, spelled):
    monkeypatch.setenv("CHATLEDGER_KEYS", spelled)
    result = cli("list")
    assert (result.status, list(folder.glob("*.db"))) == (2, [])
    assert "32 bytes" in result.error
    assert spelled[:7] not in result.error


@pytest.mark.parametrize("ring", [[], [NEW]], ids=["missing", "wrong"])
def test_without_the_key_a_command_says_where_to_give_it(cli, encrypted, keys, ring):
    keys(*ring)
    for command in [
        ("list",),
        ("show", "trip"),
        ("search", "tram"),
        ("import", "history.json", "--key", "new"),
        (*BACKUP, "backup.jsonl"),
        ("reencrypt", "--yes"),
    ]:
        assert cli(*command).error.count("CHATLEDGER_KEYS") == 1, command
    assert not Path("backup.jsonl").exists()


def test_a_backup_is_encrypted_and_needs_its_key_to_be_restored(cli, encrypted, keys):
    shown = cli("show", "trip", "--json").json
    assert cli(*BACKUP, "backup.jsonl").status == 0
    assert TEXT not in Path("backup.jsonl").read_bytes()
    for ring in ([], [NEW]):
        keys(*ring)
        refused = cli("--db", "copy.db", "import", "backup.jsonl")
        assert (refused.status, "CHATLEDGER_KEYS" in refused.error) == (1, True)
    keys(NEW, OLD)
    assert cli("--db", "copy.db", "import", "backup.jsonl").status == 0
    keys(NEW)
    assert cli("--db", "copy.db", "show", "trip", "--json").json == shown


def test_a_plain_backup_is_the_way_back_to_a_plain_database(cli, encrypted, keys):
    assert cli(*BACKUP, "backup.jsonl", "--no-encrypt").status == 0
    keys()
    assert cli("--db", "copy.db", "import", "backup.jsonl").status == 0
    with Repository("sqlite:///copy.db") as plain:
        assert plain.list_messages("trip")[-1].text == TEXT.decode()


def test_no_option_promises_to_encrypt_what_stays_plain(cli, encrypted):
    assert cli("export", "trip", "--encrypt").status == 2
    assert TEXT.decode() in cli("export", "trip").out
