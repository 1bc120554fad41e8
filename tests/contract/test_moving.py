import pytest

from chatledger import ConflictError, ImagePart, InvalidInputError, NotFoundError, Usage
from tests.contract.helpers import assistant, chat, texts, user
from tests.databases import execute

PHOTO = ImagePart(data="QUJD" * 100_000, mime_type="image/png")


def everything(repo, ids):
    stored = repo.get_messages("chat", ids, include_deleted=True)
    session = repo.get_session("chat").model_dump(exclude={"owner", "version"})
    return (
        [m.model_dump(exclude={"owner"}) for m in stored],
        session,
        repo.get_state("chat"),
    )


@pytest.mark.parametrize("indexed", [False, True])
def test_a_visitors_chat_goes_to_their_account_whole(root, indexed):
    if indexed:
        root.enable_search_index()
    visitor, ann = root.for_owner("visitor"), root.for_owner("acme/ann")
    old = assistant("old tide", usage=Usage(prompt_tokens=3, cost="0.5"))
    stored = chat(visitor, user("", parts=[PHOTO]), "gone", "q", old)
    visitor.delete_message("chat", stored[1].message_id)
    visitor.branch("chat", stored[3].message_id)
    stored += visitor.append("chat", assistant("new tide"), state={"step": b"1"})
    stored.append(visitor.compact_messages("chat", "S", before=stored[2].message_id))
    visitor.update_session("chat", title="Tides")
    ids = [message.message_id for message in stored]
    before = everything(visitor, ids)

    moved = root.move_session("chat", from_owner="visitor", to_owner="acme/ann")
    assert moved == ann.get_session("chat")
    assert everything(ann, ids) == before
    assert (len(ann.search("tide").items), visitor.search("tide").items) == (2, [])
    assert visitor.list_sessions().items == ann.usage() == []
    assert visitor.usage()[0].prompt_tokens == 3
    ann.switch_variant("chat", stored[3].message_id)
    ann.append("chat", user("more"))
    assert texts(ann.list_messages("chat")) == ["", "q", "old tide", "more"]


def test_a_taken_key_moves_nothing(root):
    for owner in "ab":
        chat(root.for_owner(owner), owner)
    with pytest.raises(ConflictError):
        root.move_session("chat", from_owner="a", to_owner="b")
    assert texts(root.for_owner("a").list_messages("chat")) == ["a"]
    root.move_session("chat", from_owner="a", to_owner="b", key="other")
    assert texts(root.for_owner("b").list_messages("other")) == ["a"]
    with pytest.raises(NotFoundError):
        root.move_session("chat", from_owner="a", to_owner="b")


def test_an_owners_view_cannot_move_sessions(repo):
    chat(repo, "mine")
    with pytest.raises(InvalidInputError):
        repo.move_session("chat", from_owner=repo.owner, to_owner="other")


def test_a_move_deletes_no_row_that_refers_to_the_session(root, empty_url, backend):
    if backend == "citus":
        pytest.skip("a host's table would have to be distributed too")
    visitor = root.for_owner("visitor")
    [message] = chat(visitor, "hi")
    owner = "VARBINARY(1020)" if backend == "mysql" else "VARCHAR(255)"
    execute(
        empty_url,
        f"""CREATE TABLE stars (who {owner}, chat BIGINT, said BIGINT, FOREIGN KEY (who, chat, said)
        REFERENCES chatledger_messages (owner, session_id, message_id) ON DELETE CASCADE)""",
    )
    values = f"'visitor', {message.session_id}, {message.message_id}"
    execute(empty_url, f"INSERT INTO stars VALUES ({values})")
    with pytest.raises(ConflictError, match="refers"):
        root.move_session("chat", from_owner="visitor", to_owner="ann")
    assert execute(empty_url, "SELECT count(*) FROM stars") == [(1,)]
    execute(empty_url, "DELETE FROM stars")
    assert root.move_session("chat", from_owner="visitor", to_owner="ann").owner == "ann"


def test_a_deleted_session_moves_with_its_state(root):
    visitor, ann = root.for_owner("visitor"), root.for_owner("ann")
    chat(visitor, "hi")
    visitor.set_state("chat", {"step": 1})
    visitor.delete_session("chat")
    root.move_session("chat", from_owner="visitor", to_owner="ann")
    ann.restore_session("chat")
    assert ann.get_state("chat") == {"step": 1}


def test_a_new_key_under_the_same_owner_is_no_activity(root):
    for key in ("older", "newer"):
        root.create_session(key=key)
    root.move_session("older", from_owner="", to_owner="", key="renamed")
    assert [session.key for session in root.list_sessions().items] == ["newer", "renamed"]
