from datetime import timedelta

import pytest

from chatledger import ConflictError, InvalidInputError, NotFoundError
from tests.contract.helpers import chat, texts, user

VALUES = {"A": False, "a": {"z": [1, "\0"], "y": None}, "a%": b"\0\xff", "ab": "", "é": b""}


@pytest.mark.parametrize("session", ["chat", None])
def test_state_is_kept_replaced_and_deleted(repo, session):
    chat(repo)
    repo.set_state(session, VALUES)
    assert list(repo.get_state(session).items()) == list(VALUES.items())
    assert list(repo.get_state(session, prefix="a%")) == ["a%"]
    assert list(repo.get_state(session, prefix="a", before="ab", last=1)) == ["a%"]
    repo.set_state(session, {"A": 1, "new": 2, "ab": None}, replace=False)
    repo.set_state(session, {"a": 3, "é": None})
    assert repo.get_state(session, "A", "a", "ab", "é", "new") == {
        "A": False,
        "a": 3,
        "ab": "",
        "new": 2,
    }
    assert repo.get_state(None if session else "chat") == {}


def test_an_append_and_its_state_are_stored_together_or_not_at_all(repo):
    chat(repo)
    version = repo.get_session("chat").version
    repo.append("chat", user("a"), state={"step": 1}, expected_version=version)
    repo.append("chat", state={"step": 2}, expected_version=version + 1)
    with pytest.raises(ConflictError):
        repo.append("chat", user("b"), state={"step": 3}, expected_version=version)
    assert (repo.get_state("chat"), texts(repo.list_messages("chat"))) == ({"step": 2}, ["a"])


def test_state_goes_with_its_session_and_its_owner(repo):
    for session in (repo.create_session(7).session_id, None):
        repo.set_state(session, {"a": 1})
    repo.purge_session(7)
    with pytest.raises(NotFoundError):
        repo.get_state(7)
    assert (repo.get_state(repo.create_session(7).session_id), repo.get_state(None)) == (
        {},
        {"a": 1},
    )
    repo.erase_owner()
    assert repo.get_state(None) == {}


def test_a_value_that_is_not_json_is_refused(repo):
    with pytest.raises(InvalidInputError, match="values"):
        repo.set_state(None, {"a": object()})


def test_messages_are_fetched_by_id_or_key_in_the_order_asked(repo):
    first, second = chat(repo, *"ab")
    repo.delete_message("chat", first.message_id)
    ids = [second.message_id, "missing", first.message_id]
    assert texts(repo.get_messages("chat", ids)) == ["b"]
    assert texts(repo.get_messages("chat", ids, include_deleted=True)) == ["b", "a"]


def test_an_owner_has_no_version_to_expect(repo):
    with pytest.raises(InvalidInputError, match="expected_version"):
        repo.set_state(None, {"a": 1}, expected_version=0)
    with pytest.raises(InvalidInputError, match="expected_version"):
        repo.get_state(None, expected_version=0)
    assert repo.get_state(None) == {}


@pytest.mark.parametrize("values", [{"step": 1}, {"step": None}], ids=["set", "deleted"])
def test_a_write_of_state_ends_idleness_and_leaves_the_listing_alone(repo, clock, values):
    before = [repo.create_session(key=key) for key in ("idle", "busy")]
    clock.now += 2000
    repo.set_state("busy", values)
    assert repo.purge(idle_for=timedelta(seconds=1)).sessions == 1
    assert repo.list_sessions().items == before[1:]
