import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.databases import SERVERS, new_database


def test_the_main_job_runs_on_every_database(cli, empty_url, backend, monkeypatch):
    monkeypatch.setenv("CHATLEDGER_URL", empty_url)
    if backend != "sqlite":
        assert "chatledger upgrade" in cli("import", "history.json", "history.json").error
    assert cli("upgrade", "--json").json == {"up_to_date": True}
    assert cli("import", "history.json", "--key", "a").status == 0
    assert cli("index", "--json").json == {"sessions": 1}
    assert "Gulbenkian" in cli("search", "gulbenkian").out
    assert cli("export", "a").json["messageCount"] == 3
    assert "6 messages" in cli("purge", "a", stdin=b"n\n").err
    assert len(cli("search", "gulbenkian", "--json").json["items"]) == 1
    assert cli("purge", "a", "--yes", "--json").json == {"sessions": 1, "messages": 6}


@pytest.mark.skipif("postgres" not in SERVERS, reason="needs PostgreSQL")
def test_the_schema_comes_from_an_option_or_the_environment(cli, folder, monkeypatch):
    with new_database("postgres", folder) as url:
        assert cli("--db", url, "--schema", "chat", "upgrade").status == 0
        assert "no chatledger schema" in cli("--db", url, "list").error
        monkeypatch.setenv("CHATLEDGER_SCHEMA", "chat")
        assert cli("--db", url, "list").status == 0
        assert "citus" in cli("--db", url, "distribute").error.lower()


@pytest.mark.parametrize("path", ["chat.db", "what?#%41 é.db", "./a:b=c.db"])
def test_a_bare_path_is_a_sqlite_file_that_gets_its_schema(cli, path):
    assert cli("--db", path, "import", "history.json", "--key", "a").status == 0
    assert Path(path).is_file()
    assert len(cli("list", "--json", f"--db={path}").json["items"]) == 1


def test_a_sqlite_file_with_other_tables_is_upgraded_only_on_request(cli):
    with closing(sqlite3.connect("chatledger.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    assert "chatledger upgrade" in cli("import", "history.json").error
    assert cli("upgrade").status == cli("list").status == 0


@pytest.mark.parametrize(
    "command",
    [
        *("list", "show a", "search a", "usage", "fork a", "delete a", "index", "distribute"),
        *("export --format chatledger --all-owners -o backup.jsonl", "erase --owner ann --yes"),
        *("purge --deleted-for 30d --all-owners --yes", "move-media --all-owners"),
    ],
)
def test_only_upgrade_and_import_create_a_database(cli, folder, monkeypatch, command):
    monkeypatch.setenv("CHATLEDGER_MEDIA", "database")
    result = cli("--db", "mistyped.db", *command.split())
    assert (result.status, "mistyped.db does not exist" in result.error) == (1, True)
    assert [file.name for file in folder.iterdir()] == ["history.json"]


@pytest.mark.parametrize("command", ["upgrade", "import history.json"])
def test_a_new_database_is_private(cli, command):
    assert cli(*command.split()).status == 0
    assert Path("chatledger.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("command", ["upgrade", "index", "distribute", "reencrypt --yes"])
def test_a_command_for_the_whole_database_refuses_an_owner(cli, db, command):
    result = cli(*command.split(), "--owner", "ann")
    assert (result.status, "leave out --owner" in result.error) == (2, True)


def test_shared_options_go_before_or_after_the_command(cli):
    cli("import", "history.json", "--owner", "ada", "--key", "a")
    assert cli("--json", "--owner", "ada", "list").json["items"][0]["owner"] == "ada"
    assert cli("list", "--json").json == {"items": [], "next_cursor": None}
    assert cli("search", "--", "--json").out == ""


def test_a_session_is_an_id_or_a_key_even_of_digits(cli, db):
    db.create_session(7, key="2024")
    db.create_session(8, key="9" * 30)
    for name, session_id in [("7", 7), ("2024", 7), ("9" * 30, 8)]:
        assert cli("show", name, "--json").json["session"]["session_id"] == session_id


def test_a_name_that_fits_two_sessions_must_say_which(cli, db):
    db.create_session(7)
    db.create_session(8, key="7")
    assert "id:7 or key:7" in cli("delete", "7").error
    assert cli("show", "id:7", "--json").json["session"]["session_id"] == 7
    assert cli("show", "key:7", "--json").json["session"]["session_id"] == 8


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lsit", "list"),
        ("show", "SESSION"),
        ("list --limt 3", "--limit"),
        ("list --limit many", "valid int"),
        ("list --db", "--db"),
        ("usage --since yesterday", "2026-03-01"),
        ("usage --all-owners --owner ada", "not both"),
        ("purge", "--deleted-for"),
        ("purge a --idle-for 1d", "either"),
        ("purge --idle-for 6m", "30d"),
        ("erase --yes", "--owner"),
        ("import a b --key k", "one FILE"),
        ("export", "--format"),
        ("export --format markdown --json", "-o"),
    ],
)
def test_a_usage_error_is_one_line_and_creates_nothing(cli, arguments, cause):
    result = cli(*arguments.split())
    assert cause in result.error
    assert result.status == 2
    assert not Path("chatledger.db").exists()


@pytest.mark.parametrize("db_option", ["", ".", "history.json", "no/such/folder.db", "oracle://"])
def test_a_database_that_cannot_be_opened_is_one_line(cli, db_option):
    assert "database" in cli("--db", db_option, "list").error


@pytest.mark.parametrize(
    "arguments",
    [
        ["--db", "postgresql://ada:se@cret@host/chat", "list"],
        ["--db", "postgresql:/ada:secret@host/chat", "list"],
        ["--db", "host=db password=secret", "list"],
        ["--url=postgresql://ada:secret@host/chat", "list"],
        ["postgresql://ada:secret@host/chat", "list"],
        ["upgrade", "postgresql://host/chat?password=secret"],
        ["import", "--json", "postgresql://ada:secret@host/chat"],
    ],
)
def test_no_password_is_printed_or_made_a_file_name(cli, folder, arguments):
    status, out, err = cli(*arguments)
    assert status != 0
    assert "cret" not in out + err + str(list(folder.iterdir()))


def test_help_and_version(cli):
    assert "erase" in cli().out
    assert "--deleted-for" in cli("purge", "-h").out
    assert cli("--version").out.startswith("chatledger 0.")
