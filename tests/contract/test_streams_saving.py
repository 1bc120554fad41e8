"""What a reply in progress writes, and what every read makes of it."""

import io
import threading
from datetime import timedelta

import pytest
from sqlalchemy import StaticPool, create_engine, select

from chatledger import (
    ChatMessage,
    CommitUnknownError,
    NotFoundError,
    ReasoningPart,
    Repository,
    StorageError,
    TransientError,
)
from chatledger.db.engines import driver_url
from chatledger.db.schema import deltas
from tests.contract.helpers import chat, texts
from tests.seams import failing_writes
from tests.storage.statements import recorded


@pytest.fixture
def batches(url, repo):
    """Gives the owner's stored batches."""
    engine = create_engine(driver_url(url))

    def read():
        with engine.connect() as connection:
            return connection.scalars(
                select(deltas.c.body).where(deltas.c.owner == repo.owner)
            ).all()

    yield read
    engine.dispose()


def test_the_bytes_sent_follow_the_length_of_the_reply(url):
    with Repository(url) as root:
        repo = root.for_owner("long-winded")
        chat(repo, "q")
        with recorded() as statements, repo.stream_message("chat", save_interval=0) as reply:
            for number in range(500):
                reply.add_text(f"{number:<200}")
    assert len(reply.message.text) == 100_000
    # A save is a few statements of a fixed size. Sending all the text each time would be 25 MB.
    assert 200_000 < sum(len(sql) + len(str(values)) for sql, values in statements) < 1_500_000


def test_every_read_shows_a_reply_in_progress(repo, batches):
    chat(repo, "q")
    with repo.stream_message("chat", save_interval=0) as reply:
        reply.add_text("High ")
        reply.add_tool_call(id="a", name="f", arguments='{"x')
        reply.add_text("tide")
        assert repo.get_message("chat", reply.message.message_id) == reply.message
        assert reply.message.tool_calls[0].arguments == '{"x'
        assert [preview.text for preview in repo.list_previews().items] == ["High tide"]
        repo.fork_session("chat", key="fork")
        for messages in (repo.list_messages("fork"), repo.get_context("chat").messages):
            assert texts(messages) == ["q", "High tide"]
        repo.export_file(
            backup := io.BytesIO(), format="chatledger", sessions=["chat"], encrypt=False
        )
        assert b"High tide" in backup.getvalue()
        assert len(batches()) == 3
    assert batches() == []
    with recorded() as statements:
        repo.list_messages("chat")
    assert len(statements) == 1


def test_search_finds_a_reply_in_progress_only_by_its_words(searching_repo):
    repo = searching_repo
    chat(repo, "tide one", "tide two")
    with repo.stream_message("chat", save_interval=0) as reply, repo.stream_message("chat"):
        reply.add_text("Hi")
        reply.add_text("gh water")
        assert [hit.message for hit in repo.search("high").items] == [reply.message]
        page = repo.search("tide", limit=1)
        assert texts(hit.message for hit in page.items) == ["tide two"]
        assert page.next_cursor
    assert [hit.message for hit in repo.search("high").items] == [reply.message]


def test_an_edit_leaves_no_old_text_in_the_batches(repo, batches):
    chat(repo)
    with repo.stream_message("chat", save_interval=0) as reply:
        reply.add_reasoning("Hmm")
        reply.add_text("PIN 1234")
        repo.update_message("chat", reply.message.message_id, content="")
        assert batches() == []
        reply.add_text("5678")
        assert batches() == []
    assert (reply.message.text, reply.message.reasoning) == ("", "Hmm")


@pytest.mark.parametrize("final", [False, True])
def test_nothing_is_added_to_a_reply_once_its_text_is_redacted(repo, final):
    chat(repo)
    with repo.stream_message("chat", save_interval=0) as reply:
        reply.add_text("PIN 1234")
        repo.update_message("chat", reply.message.message_id, content="[removed]")
        reply.add_reasoning("It was 1234")
        reply.add_tool_call(id="a", name="pay", arguments='{"pin": 1234}')
        if final:
            reply.final = ChatMessage(role="assistant", parts=[ReasoningPart(text="It was 1234")])
    [stored] = repo.list_messages("chat")
    assert stored.to_model() == ChatMessage(role="assistant", content="[removed]")


@pytest.mark.parametrize("whole_session", [False, True])
def test_a_purge_takes_the_batches_and_the_writer_adds_no_more(repo, batches, whole_session):
    def write():
        with repo.stream_message("chat", save_interval=0) as reply:
            reply.add_text("PIN 1234")
            repo.delete_message("chat", reply.message.message_id)
            assert repo.restore_message("chat", reply.message.message_id).text == "PIN 1234"
            repo.delete_message("chat", reply.message.message_id)
            repo.purge_session("chat") if whole_session else repo.purge(deleted_for=timedelta(0))
            reply.add_text("5678")

    chat(repo)
    with pytest.raises(NotFoundError):
        write()
    assert batches() == []


@pytest.mark.parametrize("fault", [TransientError, CommitUnknownError])
@pytest.mark.usefixtures("tick")  # No timer saves for it.
def test_a_failed_save_neither_loses_nor_repeats_text(repo, fault):
    chat(repo)
    with repo.stream_message("chat", save_interval=0) as reply:
        reply.add_text("a")
        with failing_writes(fault, stored=fault is CommitUnknownError):
            reply.add_text("b")
        reply.add_text("c")
        assert texts(repo.list_messages("chat")) == ["abc"]


def test_the_timers_error_is_raised_once_and_costs_no_delta(repo, tick):
    chat(repo)
    with repo.stream_message("chat") as reply:
        reply.add_text("a")
        with failing_writes(StorageError):
            tick(reply)
        with pytest.raises(StorageError):
            reply.add_text("b")
        reply.add_text("c")
    assert texts(repo.list_messages("chat")) == ["abc"]


def test_a_moved_reply_keeps_its_last_save_and_its_writer_is_told(connect, url, repo, batches):
    def write():
        with repo.stream_message("chat", save_interval=0) as reply:
            reply.add_text("High ")
            root.move_session("chat", from_owner=repo.owner, to_owner=f"{repo.owner}-2")
            reply.add_text("tide")

    root = connect(url)
    chat(repo)
    with pytest.raises(NotFoundError):
        write()
    [moved] = root.for_owner(f"{repo.owner}-2").list_messages("chat")
    assert (moved.status, moved.text, batches()) == ("interrupted", "High ", [])


def test_nothing_runs_beside_the_host_on_a_connection_that_it_may_be_using():
    def timers():
        return [thread for thread in threading.enumerate() if thread.name == "chatledger-reply"]

    engine = create_engine("sqlite://", poolclass=StaticPool)
    with Repository("sqlite://") as own:
        for repo in (own, shared := Repository(engine)):
            repo.upgrade()
            chat(repo)
        with own.transaction() as tx, tx.stream_message("chat"), shared.stream_message("chat"):
            assert not timers()
        with own.stream_message("chat"):
            assert timers()
    assert not timers()
    engine.dispose()
