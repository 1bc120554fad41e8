import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.transfer.samples import jsonl, request


@pytest.fixture
def sample():
    return Path("history.json").read_bytes()


def test_a_history_file_goes_through_standard_input_and_output(cli, sample):
    [entry] = cli("import", "-", "--key", "a", "--json", stdin=sample).json["imported"]
    assert (entry["key"], entry["messages"]) == ("a", 6)
    assert cli("export", "a").json["messages"] == json.loads(sample)["messages"]


def test_a_history_file_is_added_to_a_session_or_replaces_its_messages(cli, db, trip):
    assert "6 messages" in cli("import", "history.json", "--into", "trip").out
    assert len(db.list_messages("trip")) == 8
    assert "6 messages" in cli("import", "history.json", "--replace", "trip").out
    assert len(db.list_messages("trip")) == 6


def test_importing_again_adds_nothing(cli, sample):
    assert "Imported 1 conversation (6 messages)." in cli("import", "history.json").out
    again = cli("import", "-", stdin=sample)
    assert (again.status, "(0 messages), 1 skipped." in again.out) == (0, True)


def test_bad_files_are_named_and_do_not_stop_the_others(cli, sample):
    Path("cut.json").write_bytes(sample[:300])
    result = cli("import", "cut.json", "missing.json", "history.json", "--json")
    assert (result.status, len(result.json["imported"]), len(result.json["failed"])) == (1, 1, 2)
    cut, missing = result.err.splitlines()
    assert (cut.count("cut.json"), "truncated" in cut) == (1, True)
    assert (missing.count("missing.json"), "No such file" in missing) == (1, True)


def test_a_broken_conversation_fails_the_command_but_not_the_rest(cli):
    good = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
    Path("a.jsonl").write_text(f'{good}\n{{"messages": [{{"role": "nobody"}}]}}\n')
    status, out, err = cli("import", "a.jsonl", "--format", "openai_chat")
    assert (status, "(1 message), 1 failed." in out, "line 2" in err) == (1, True, True)


@pytest.mark.parametrize("key", [[], ["--key", "a"]])
def test_a_limit_names_the_option_that_raises_it(cli, key):
    result = cli("import", "history.json", "--conversation-bytes", 100, *key)
    assert (result.status, "--conversation-bytes" in result.err) == (1, True)


def test_a_warning_is_one_line_beside_clean_json(cli, sample):
    Path("odd.json").write_text(json.dumps(json.loads(sample) | {"messageCount": 99}))
    result = cli("import", "odd.json", "--key", "a", "--json")
    [warning] = result.err.splitlines()
    assert warning.startswith("warning: odd.json")
    assert (result.status, len(result.json["imported"])) == (0, 1)


def test_export_writes_a_file_with_or_without_our_fields(cli, trip):
    assert cli("export", "trip", "-o", "a.json", "--json").json == {"sessions": 1, "path": "a.json"}
    assert '"chatledger"' in Path("a.json").read_text()
    assert '"chatledger"' not in cli("export", "trip", "--plain").out


def test_export_in_a_format_takes_all_sessions_or_the_named_ones(cli, trip):
    cli("import", "history.json", "--key", "a")
    assert len(cli("export", "--format", "openai_chat").out.splitlines()) == 2
    assert len(cli("export", "--format", "anthropic", "trip").json["messages"]) == 2
    cli("export", "--format", "history", "-o", "out")
    assert len(list(Path("out").iterdir())) == 2
    assert "markdown" in cli("export", "--format", "pdf").error


def test_a_backup_moves_every_owner_to_another_database(cli, db, trip):
    db.for_owner("ada").import_history("history.json", key="a")
    backup = cli("export", "--format", "chatledger", "--all-owners").out.encode()
    assert cli("--db", "new.db", "import", "-", "--all-owners", stdin=backup).status == 0
    for show in (["show", "trip", "--json"], ["show", "a", "--owner", "ada", "--json"]):
        assert cli("--db", "new.db", *show).json == cli(*show).json


def test_an_owners_state_is_restored_but_is_no_conversation(cli, db, trip):
    db.set_state(None, {"plan": "free"})
    backup = cli("export", "--format", "chatledger").out.encode()
    *entries, total = cli("--db", "new.db", "import", "-", stdin=backup).out.splitlines()
    assert total == "Imported 1 conversation (2 messages)."
    assert any(entry.endswith(" restored") for entry in entries)
    assert not any("None" in entry for entry in entries)


def test_a_session_that_is_not_found_points_to_the_option_for_its_owner(cli, db):
    db.for_owner("ann").create_session(key="trip")
    assert cli("show", "trip").error.endswith("of the default owner; name another with --owner")
    assert cli("show", "trip", "--owner", "bob").error == "error: there is no session 'trip'"


def test_export_never_replaces_the_database(cli, trip):
    assert "database itself" in cli("export", "trip", "-o", "./chatledger.db").error


def test_a_backup_of_several_owners_names_the_option_and_does_not_stop_other_files(cli):
    Path("b.jsonl").write_text('{"chatledger_backup": 1, "owners": 2}')
    result = cli("import", "./b.jsonl", "history.json", "--json")
    assert result.err == "error: b.jsonl: a backup of several owners needs --all-owners\n"
    assert (result.status, len(result.json["imported"])) == (1, 1)


def test_a_database_that_fails_midway_is_not_reported_as_a_bad_file(cli, db):
    with closing(sqlite3.connect("chatledger.db")) as connection:
        connection.execute(
            "CREATE TRIGGER broken BEFORE INSERT ON chatledger_messages WHEN new.content = 'b'"
            " BEGIN SELECT abs(-9223372036854775808); END"
        )
    assert "database" in cli("import", "-", stdin=jsonl(request("a"), request("b")).read()).error
    assert len(db.list_sessions().items) == 1


@pytest.mark.parametrize("command", [["import", "history.json"], ["export"]])
def test_an_unknown_format_is_a_wrong_argument(cli, command):
    assert cli(*command, "--format", "pdf").status == 2


def test_a_message_without_a_time_is_shown_without_one(cli):
    cli(
        "import",
        "-",
        "--key",
        "a",
        stdin=b'{"version":1,"messages":[{"message":{"content":"Hi"}}]}',
    )
    shown = cli("show", "a").out
    assert ("Hi" in shown, "──" in shown, ":" in shown) == (True, False, False)


def test_a_backup_needs_to_be_told_whose_and_restores_without_a_format(cli, db, trip):
    db.for_owner("ada").import_history("history.json", key="a")
    Path("b.jsonl").write_text("good")
    assert "--all-owners" in cli("export", "--format", "chatledger", "-o", "b.jsonl").error
    assert Path("b.jsonl").read_text() == "good"
    cli("export", "--format", "chatledger", "-o", "b.jsonl", "--owner", "ada")
    assert "(6 messages)" in cli("import", "b.jsonl", "--owner", "bob").out


def test_export_holds_what_a_compaction_archived_unless_told_otherwise(cli, db):
    db.compact_messages(db.import_history("history.json", key="a").session_id, "gist")
    assert cli("export", "a").json["messageCount"] == 3
    assert cli("export", "a", "--no-include-compacted").json["messageCount"] == 0
