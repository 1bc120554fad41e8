import pytest

from chatledger import LimitError
from tests.contract.helpers import assistant, chat, texts, user
from tests.databases import execute
from tests.sealed import KEY

MOST = 1000
LARGE = "é" * 501


@pytest.fixture
def small(connect, url, repo):
    return connect(url, max_append_bytes=MOST).for_owner(repo.owner)


WRITES = {
    "append": lambda r, _: r.append("chat", user(LARGE)),
    "append's state": lambda r, _: r.append("chat", user(LARGE[:300]), state={"a": LARGE[:300]}),
    "state": lambda r, _: r.set_state("chat", {"a": LARGE.encode()}),
    "owner's state": lambda r, _: r.set_state(None, {"a": [LARGE]}),
    "arranged state": lambda r, _: r.arrange_messages("chat", state={"a": LARGE}),
    "edit": lambda r, m: r.update_message("chat", m, content=LARGE),
    "metadata": lambda r, m: r.update_message("chat", m, metadata={"a": LARGE}),
    "redaction": lambda r, m: r.redact_message("chat", m, LARGE),
    "summary": lambda r, _: r.compact_messages("chat", LARGE),
    "planned summary": lambda r, _: r.apply_compaction(r.plan_compaction("chat"), LARGE),
    "title": lambda r, _: r.update_session("chat", title=LARGE),
    "new session": lambda r, _: r.create_session(metadata={"a": LARGE}),
    "fork": lambda r, _: r.fork_session("chat", title=LARGE),
    "keyed session": lambda r, _: r.get_or_create_session("other", title=LARGE),
}


def test_the_limit_holds_for_every_way_of_writing(small):
    stored = chat(small, "q", assistant("a"), "more")
    before = small.list_sessions().items
    for write in WRITES.values():
        with pytest.raises(LimitError, match="max_append_bytes"):
            write(small, stored[0].message_id)
    assert (small.list_sessions().items, small.list_messages("chat")) == (before, stored)
    assert small.get_state("chat") == small.get_state(None) == {}


def test_a_message_that_is_already_too_large_can_be_shortened_and_deleted(repo, small):
    [message] = chat(repo, LARGE * 3)
    assert small.update_message("chat", message.message_id, content=LARGE * 2).text == LARGE * 2
    assert small.delete_message("chat", message.message_id).deleted_at


def test_a_reply_ends_at_the_limit_with_what_fitted(small):
    chat(small)
    with small.stream_message("chat") as reply:
        reply.add_text("a" * 600)
        for delta in ("b" * 600, "c"):
            with pytest.raises(LimitError, match="max_append_bytes"):
                reply.add_text(delta)
    assert [(m.text, m.status) for m in small.list_messages("chat")] == [("a" * 600, "interrupted")]


def test_a_reply_whose_finished_form_is_too_large_keeps_its_words(small):
    def stream():
        with small.stream_message("chat") as reply:
            reply.add_text("So far")
            reply.final = assistant(LARGE)

    chat(small)
    with pytest.raises(LimitError):
        stream()
    assert [(m.text, m.status) for m in small.list_messages("chat")] == [("So far", "interrupted")]


@pytest.mark.parametrize("keys", [None, [KEY]], ids=["plain", "sealed"])
def test_a_reply_that_would_outgrow_mariadbs_packet_leaves_a_working_session(
    backend, empty_url, connect, keys
):
    if backend != "mysql":
        pytest.skip("only MariaDB and MySQL have such a limit")
    [[packet]] = execute(empty_url, "SELECT @@max_allowed_packet")
    piece = 'it\'s "x"\n' * (packet // 100)

    def stream():
        with repo.stream_message("chat", save_interval=0) as reply:
            for _ in range(12):
                reply.add_text(piece)

    repo = connect(empty_url, keys=keys)
    repo.upgrade()
    chat(repo)
    with pytest.raises(LimitError, match="max_allowed_packet"):
        stream()
    [reply] = repo.list_messages(repo.fork_session("chat").session_id)
    assert (reply.status, reply.text.startswith(piece * 3)) == ("interrupted", True)


def test_a_reply_whose_deltas_have_outgrown_a_row_can_be_deleted(backend, empty_url, root):
    if backend != "mysql":
        pytest.skip("only MariaDB and MySQL have such a limit")
    chat(root, "q")
    with root.stream_message("chat", save_interval=0) as reply:
        reply.add_text("a")
        for seq in (2, 3):
            execute(
                empty_url,
                f"""INSERT INTO chatledger_deltas SELECT owner, session_id, message_id, {seq},
                CONCAT('{{"text": "', REPEAT('a', @@max_allowed_packet * 0.6), '"}}')
                FROM chatledger_deltas WHERE seq = 1""",
            )
        root.delete_message("chat", reply.message.message_id)
        assert texts(root.list_messages(root.fork_session("chat").session_id)) == ["q"]
