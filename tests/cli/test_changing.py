import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest

from chatledger import ChatMessage, ImagePart, Usage
from chatledger.cli import main
from tests.databases import execute


def keys(repository):
    return [session.key for session in repository.list_sessions().items]


def test_fork_copies_up_to_a_message(cli, db, trip):
    assert "(copy)" in cli("fork", "trip", "--at", trip[0].message_id, "--key", "copy").out
    assert [message.text for message in db.list_messages("copy")] == [trip[0].text]


def test_a_deleted_session_is_listed_apart_and_restored(cli, db, trip):
    cli("delete", "trip")
    assert "chatledger restore" in cli("show", "trip").error
    assert "trip" in cli("list", "--deleted").out
    cli("restore", "trip")
    assert keys(db) == ["trip"]


def test_one_message_is_deleted_and_restored(cli, db, trip):
    cli("delete", "trip", "--message", trip[0].message_id)
    assert len(db.list_messages("trip")) == 1
    assert "● user  deleted" in cli("show", "trip", "--include-deleted").out
    cli("restore", "trip", "--message", trip[0].message_id)
    assert len(db.list_messages("trip")) == 2


@pytest.mark.parametrize("command", ["purge trip", "purge --idle-for 0s", "erase --owner="])
def test_nothing_goes_for_good_without_a_yes(cli, db, trip, command):
    arguments, everything = [*command.split(), "--json"], {"sessions": 1, "messages": 2}
    for answer in (b"", b"\n", b"no\n", b"\xff\n"):
        status, out, err = cli(*arguments, stdin=answer)
        assert (status, out, "1 session and 2 messages" in err) == (1, "", True)
    assert cli(*arguments, "--dry-run", "--yes").json == everything
    assert db.list_messages("trip") == trip
    assert cli(*arguments, stdin=b"y\n").json == everything
    assert keys(db) == []


def test_purge_counts_a_deleted_session_and_respects_the_age(cli, db, trip):
    db.delete_session("trip")
    assert "2 messages" in cli("purge", "trip", "--dry-run").out
    assert cli("purge", "--deleted-for", "1h", "--json").json["sessions"] == 0
    assert cli("purge", "--deleted-for", "0s", "--all-owners", "-y", "--json").json["sessions"] == 1


def test_purge_spares_what_came_of_age_while_it_asked(db, clock, monkeypatch):
    db.create_session(key="old")
    clock.now += timedelta(hours=1) // timedelta(milliseconds=1)
    db.create_session(key="young")

    def answer_after_two_hours():
        clock.now += timedelta(hours=2) // timedelta(milliseconds=1)
        return b"y\n"

    buffer = SimpleNamespace(readline=answer_after_two_hours)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=buffer, isatty=bool))
    assert main(["purge", "--idle-for", "1h"]) == 0
    assert keys(db) == ["young"]


def test_erase_reaches_only_the_named_owner(cli, db, trip):
    db.for_owner("ada").create_session(key="a")
    assert "1 session and 0 messages" in cli("--owner", "ada", "erase", "--yes").out
    assert (keys(db), keys(db.for_owner("ada"))) == (["trip"], [])


def test_erase_bills_another_owner(cli, db):
    reply = ChatMessage(role="assistant", content="ok", usage=Usage(total_tokens=7))
    db.for_owner("acme/ada").create_session(key="a")
    db.for_owner("acme/ada").append("a", reply)
    cli("--owner", "acme/ada", "erase", "--bill-to", "acme/left", "--yes")
    assert db.for_owner("acme/left").usage()[0].total_tokens == 7


def test_erase_asks_about_an_owner_who_has_only_state(cli, db):
    db.for_owner("ada").set_state(None, {"address": "1 Rua Augusta"})
    assert "any state" in cli("--owner", "ada", "erase", stdin=b"y\n").err
    assert db.for_owner("ada").get_state(None) == {}


def test_move_gives_a_session_to_another_owner(cli, db, trip):
    db.for_owner("ada").create_session(key="trip")
    assert "key" in cli("move", "trip", "--to", "ada").error
    assert "(mine) to owner ada" in cli("move", "trip", "--to", "ada", "--key", "mine").out
    assert (keys(db), len(db.for_owner("ada").list_messages("mine"))) == ([], 2)


def test_purge_names_a_referenced_session_and_fails_in_part(cli, db, trip):
    db.create_session(key="free")
    url, key = "sqlite:///chatledger.db", "(owner, session_id)"
    execute(
        url,
        f"CREATE TABLE bills (owner, session_id, FOREIGN KEY {key} REFERENCES chatledger_sessions)",
    )
    execute(url, f"INSERT INTO bills VALUES ('', {trip[0].session_id})")
    status, out, err = cli("purge", "--idle-for", "0s", "-y")
    assert (status, "1 session and 0 messages" in out) == (1, True)
    assert "(trip) of the default owner stays" in err
    tried = cli("erase", "--owner=", "--dry-run", "--json")
    assert (tried.status, tried.json["referenced"][0]["key"]) == (0, "trip")


def test_move_media_goes_where_the_environment_says(cli, db, monkeypatch):
    db.create_session(key="a")
    photo = ImagePart(data="AAAA" * 100_000, mime_type="image/png")
    db.append("a", ChatMessage(role="user", parts=[photo]))
    assert "CHATLEDGER_MEDIA" in cli("move-media").error
    monkeypatch.setenv("CHATLEDGER_MEDIA", "database")
    assert cli("move-media").status == 0
    assert db.list_messages("a", load_media=False)[0].parts[0].size == 300_000
    assert "[image · image/png · 300 kB]" in cli("show", "a").out
