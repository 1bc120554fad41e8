"""Spans, as the OpenTelemetry SDK exports them."""

import asyncio
import subprocess
import sys
import uuid

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import event

from chatledger import (
    AsyncRepository,
    ChatMessage,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
    ToolCall,
    TransientError,
    Usage,
)
from tests.contract.calls import PLUMBING, PUBLIC
from tests.contract.helpers import user

SECRET = "the-tide-is-secret"


@pytest.fixture
def provider():
    provider = TracerProvider(shutdown_on_exit=False)
    provider.exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(provider.exporter))
    return provider


@pytest.fixture
def spans(provider):
    """Gives the spans that have ended since it was last called."""

    def take():
        ended = provider.exporter.get_finished_spans()
        provider.exporter.clear()
        assert not any(SECRET in span.to_json() for span in ended)
        return ended

    return take


@pytest.fixture
def sqlite_url(upgraded_url):
    return upgraded_url("sqlite")


@pytest.fixture
def repo(connect, sqlite_url, provider, spans):
    repo = connect(sqlite_url, tracing=provider).for_owner(SECRET + uuid.uuid4().hex)
    repo.create_session(key="chat", title=SECRET, metadata={"note": SECRET})
    spans()
    return repo


def test_an_append_is_one_span(connect, url, backend, provider, spans):
    repo = connect(url, tracing=provider).for_owner(uuid.uuid4().hex)
    session = repo.create_session(key="chat")
    counts = {"prompt_tokens": 70, "cache_write_tokens": 60, "completion_tokens": 5}
    reply = Message(role="assistant", content=SECRET, **counts)
    repo.append("chat", user(SECRET), reply)
    created, appended = spans()
    assert created.attributes["gen_ai.conversation.id"] == "chat"
    assert (appended.name, appended.kind) == ("chatledger.append", trace.SpanKind.CLIENT)
    attributes = dict(appended.attributes)
    systems = {"sqlite": ["sqlite"], "mysql": ["mariadb", "mysql"]}.get(backend, ["postgresql"])
    assert attributes.pop("db.system.name") in systems
    assert attributes == {
        "db.operation.name": "append",
        "gen_ai.conversation.id": "chat",
        "chatledger.session.id": session.session_id,
        "chatledger.messages": 2,
        "chatledger.retries": 0,
        "gen_ai.usage.input_tokens": 70,
        "gen_ai.usage.cache_write.input_tokens": 60,
        "gen_ai.usage.output_tokens": 5,
    }


def test_reads_report_counts_and_repairs_but_no_usage(repo, spans):
    call = ToolCall(id="c", name="tide", arguments=f'{{"at": "{SECRET}"}}')
    asking = Message.from_model(ChatMessage(role="assistant", tool_calls=[call]), prompt_tokens=9)
    repo.append("chat", user(SECRET), asking, user("well?"))
    spans()
    context = repo.get_context("chat")
    repo.list_messages(session="chat", last=2)
    repo.search(SECRET)
    built, listed, searched = (dict(span.attributes) for span in spans())
    assert built["chatledger.messages"] == 4
    assert built["chatledger.context.tokens"] == context.tokens
    assert built["chatledger.context.repairs"] == 1
    assert built["chatledger.context.repair_kinds"] == ("closed_call",)
    assert (listed["chatledger.messages"], listed["gen_ai.conversation.id"]) == (2, "chat")
    assert "gen_ai.usage.input_tokens" not in listed
    assert searched["chatledger.results"] == 1


def test_every_method_has_a_span_even_if_its_arguments_are_refused(sqlite_url, provider, spans):
    repo = Repository(sqlite_url, tracing=provider)
    names = sorted(PUBLIC - PLUMBING)
    for name in names:
        with pytest.raises((InvalidInputError, TypeError)):
            getattr(repo, name)([SECRET], no_such_argument=SECRET)
    repo.upgrade()
    assert [span.attributes["db.operation.name"] for span in spans()] == [*names, "upgrade"]


def test_an_error_gives_its_class_and_no_more(repo, spans):
    def count(message):
        raise KeyError(message.text)

    repo.append("chat", user(SECRET))
    with pytest.raises(NotFoundError):
        repo.get_session(404)
    with pytest.raises(KeyError):
        repo.get_context("chat", max_tokens=99, count_tokens=count)
    fine, *failed = spans()
    assert fine.status.is_unset
    assert [span.attributes["error.type"] for span in failed] == ["NotFoundError", "KeyError"]
    outcomes = [(span.status.status_code.name, span.events) for span in failed]
    assert outcomes == [("UNSET", ()), ("ERROR", ())]


def test_a_forks_span_names_its_source_alone(repo, spans):
    fork = repo.fork_session("chat", key="fork")
    [span] = spans()
    assert span.attributes["gen_ai.conversation.id"] == "chat"
    assert span.attributes["chatledger.session.id"] == fork.forked_from_session_id


def test_a_bad_name_of_a_session_leaves_a_span_that_can_be_exported(repo, spans):
    for name in ("a\ud800", True, 2**64):
        with pytest.raises(InvalidInputError):
            repo.get_session(name)
    named = [span.attributes.get("gen_ai.conversation.id") for span in spans()]
    assert named == ["a\ufffd", None, None]


def test_retries_are_counted(repo, connect, sqlite_url, provider, spans, limit):
    limit(attempts=3)
    impatient = connect(f"{sqlite_url}?timeout=0", tracing=provider).for_owner(repo.owner)
    with repo.transaction(), pytest.raises(TransientError):
        impatient.append("chat", user("refused"))
    refused, transaction = (span.attributes for span in spans())
    assert (refused["chatledger.retries"], refused["error.type"]) == (2, "TransientError")
    assert (transaction["chatledger.retries"], transaction["db.operation.name"]) == (
        0,
        "transaction",
    )


def test_a_streams_span_lasts_for_its_block(repo, spans):
    with pytest.raises(KeyError), repo.stream_message("chat", save_interval=0) as reply:  # noqa: PT012
        reply.add_text(SECRET)
        reply.usage = Usage(prompt_tokens=3, completion_tokens=4)
        assert spans() == ()
        raise KeyError(SECRET)
    [span] = spans()
    assert span.attributes["gen_ai.usage.output_tokens"] == 4
    assert span.attributes["error.type"] == "KeyError"


def test_a_followers_span_lasts_until_the_reply_ends_or_its_reader_leaves(
    sqlite_url, provider, spans
):
    repo = Repository(sqlite_url, tracing=provider).for_owner(uuid.uuid4().hex)
    repo.create_session(key="chat")
    with repo.stream_message("chat") as reply:
        spans()
        deltas = repo.follow_message("chat", reply.message.message_id)
        next(deltas)
        assert spans() == ()
        deltas.close()
        assert [span.status.is_unset for span in spans()] == [True]

    async def follow():
        async with AsyncRepository(sqlite_url, tracing=provider) as root:
            deltas = root.for_owner(repo.owner).follow_message("chat", reply.message.message_id)
            return [delta.end async for delta in deltas]

    assert asyncio.run(follow()) == ["complete"]
    names = [span.attributes["db.operation.name"] for span in spans()]
    assert names == ["stream_message", "follow_message"]


def test_sync_spans_are_children_of_the_hosts(sqlite_url, provider, spans):
    repo = Repository(sqlite_url, tracing=provider).for_owner(uuid.uuid4().hex)
    with (
        provider.get_tracer("host").start_as_current_span("turn") as turn,
        repo.transaction() as view,
    ):
        view.create_session()
        assert trace.get_current_span() is turn
    assert [span.parent for span in spans()] == [turn.context, turn.context, None]


def test_each_tasks_span_is_under_its_own_and_above_its_statements(url, provider, spans):
    repo, above = AsyncRepository(url, tracing=provider).for_owner(uuid.uuid4().hex), set()

    async def turn(key):
        with provider.get_tracer("host").start_as_current_span(key):
            await repo.create_session(key=key)
            await repo.append(key, user("hi"))

    async def turns():
        await asyncio.gather(*map(turn, "abc"))

    @event.listens_for(repo._store.database.writer, "before_cursor_execute")
    def note(*_):
        above.add(trace.get_current_span().name)

    asyncio.run(turns())
    ended = spans()
    names = {span.context.span_id: span.name for span in ended}
    ours = [
        (names[s.parent.span_id], s.attributes["gen_ai.conversation.id"]) for s in ended if s.parent
    ]
    assert sorted(ours) == [(key, key) for key in "aabbcc"]
    assert above == {"chatledger.create_session", "chatledger.append"}


def test_tracing_is_off_unless_asked_for_and_true_takes_the_global_provider(
    monkeypatch, provider, spans
):
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    Repository("sqlite://").upgrade()
    assert spans() == ()
    Repository("sqlite://", tracing=True).upgrade()
    assert [span.instrumentation_scope.name for span in spans()] == ["chatledger"]
    with pytest.raises(InvalidInputError, match="TracerProvider"):
        Repository("sqlite://", tracing="yes")


def test_a_missing_extra_is_named():
    script = """import sys; sys.modules["opentelemetry"] = None
from chatledger import Repository
Repository("sqlite://").upgrade(); print("fine"); Repository("sqlite://", tracing=True)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "fine\n"
    assert "InvalidInputError: tracing needs chatledger's `opentelemetry` extra" in done.stderr
