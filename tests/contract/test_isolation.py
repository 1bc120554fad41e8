import io
from datetime import timedelta

import pytest

from chatledger import (
    AsyncRepository,
    ConflictError,
    InvalidInputError,
    Message,
    NotFoundError,
    metadata,
)
from tests.contract.calls import PLUMBING, PUBLIC, ROOT_ONLY, fill, naming_calls, sweeping_calls
from tests.databases import execute


def test_the_calls_cover_both_repositories():
    called = {*naming_calls(None, None, None, None), *sweeping_calls(None)}
    assert called | PLUMBING | ROOT_ONLY == PUBLIC
    assert {name for name in dir(AsyncRepository) if name[0] != "_"} == PUBLIC | {"run_sync"}


@pytest.mark.parametrize("intruder", ["", "Alice", "alice "])
def test_another_owner_reaches_nothing(root, empty_url, intruder):
    root.enable_search_index()
    message, plan = fill(root.for_owner("alice"))
    tables = [f"SELECT * FROM chatledger_{name}" for name in ("sessions", "messages", "search")]
    before = [execute(empty_url, query) for query in tables]
    other = root.for_owner(intruder)

    for session in ("chat", message.session_id):
        for call in naming_calls(other, session, message.message_id, plan).values():
            with pytest.raises(NotFoundError):
                call()
    assert other.usage() == []
    for name, call in sweeping_calls(other).items():
        answer = repr(call())
        assert "secret" not in answer, name
        assert str(message.session_id) not in answer, name

    # The same ids and keys under another owner name that owner's rows alone.
    other.create_session(message.session_id, key="chat")
    other.append("chat", *root.for_owner("alice").list_messages("chat"))
    plan = other.plan_compaction("chat")
    for call in naming_calls(other, message.session_id, message.message_id, plan).values():
        call()
    other.erase_owner()
    assert [execute(empty_url, query) for query in tables] == before


def test_variants_previews_costs_and_a_move_keep_to_their_owner(root, empty_url):
    def regenerate(repo):
        """The ids are the same for every owner."""
        repo.create_session(1, key="chat")
        for id in (1, 2):
            repo.append(1, Message(role="assistant", content=repo.owner, message_id=id, cost=1))
            repo.branch(1, id)
        repo.switch_variant(1, 2)
        repo.set_state(1, {"name": repo.owner})

    def rows_of_alice():
        queries = (f"SELECT * FROM {name} WHERE owner = 'alice'" for name in metadata.tables)
        return [execute(empty_url, query) for query in queries]

    regenerate(root.for_owner("alice"))
    before = rows_of_alice()
    regenerate(other := root.for_owner("Alice"))
    other.switch_variant(1, 1)
    other.update_session(1, title="changed", touch=False)
    other.update_message(1, 2, metadata={"rating": 1}, touch=False)
    assert [(m.text, m.aside) for m in other.list_variants(1, 1)] == [
        ("Alice", False),
        ("Alice", True),
    ]
    assert [(p.text, p.messages) for p in other.list_previews().items] == [("Alice", 1)]
    assert [total.cost for total in other.usage()] == [2]

    with pytest.raises(NotFoundError):
        root.move_session(1, from_owner="alice ", to_owner="bob")
    with pytest.raises(ConflictError):  # The id is taken.
        root.move_session(1, from_owner="Alice", to_owner="alice", key="free")
    root.move_session(1, from_owner="Alice", to_owner="bob")
    assert [m.text for m in root.for_owner("bob").list_variants(1, 1)] == ["Alice"] * 2
    root.for_owner("bob").erase_owner()
    assert rows_of_alice() == before


def test_an_owners_view_cannot_widen(repo):
    for attempt in (
        lambda: repo.for_owner("someone else"),
        lambda: repo.usage(all_owners=True),
        lambda: repo.usage(owner_prefix=repo.owner),
        lambda: repo.search("a", owner_prefix=""),
        lambda: repo.list_sessions(owner_prefix=""),
        lambda: repo.list_previews(owner_prefix=repo.owner),
        lambda: repo.purge(idle_for=timedelta(0), all_owners=True),
        lambda: repo.export_file(io.BytesIO(), format="chatledger", all_owners=True),
        lambda: repo.import_file(io.BytesIO(b"[]"), all_owners=True),
        lambda: repo.move_session(1, from_owner=repo.owner, to_owner="someone else"),
        *(getattr(repo, name) for name in ROOT_ONLY - {"move_session"}),
    ):
        with pytest.raises(InvalidInputError, match="view"):
            attempt()
