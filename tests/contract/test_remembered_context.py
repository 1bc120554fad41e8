"""A context reads only what is new, and is always the one that a new process would get."""

import base64
import gc
import random
import tracemalloc
from uuid import uuid4

import pytest
from sqlalchemy import select

from chatledger import (
    ChatMessage,
    ImagePart,
    LimitError,
    Message,
    NotFoundError,
    OpaquePart,
    Repository,
    TextPart,
    Usage,
)
from chatledger.db import schema as tables
from tests.context.histories import (
    THOUGHT,
    calls,
    reply,
    result,
    system,
    texts,
    thoughtful,
    turns,
    user,
)
from tests.contract.helpers import chat
from tests.databases import plain_engine
from tests.sealed import only_plain

BUDGET = {"max_messages": 12}


@pytest.fixture
def other(repo, url):
    """The same owner in another process."""
    with Repository(url) as root:
        yield root.for_owner(repo.owner)


@pytest.fixture
def reads(watch):
    """The number of rows that each of `get_context`'s statements returned."""
    counts = []
    watch("context_read", lambda found: counts.append(len(found)))
    return counts


def afresh(repo, **budget):
    """A transaction neither uses nor feeds the memory."""
    with repo.transaction() as apart:
        return apart.get_context("chat", **budget)


def test_a_turn_is_one_statement_for_the_new_rows_whoever_wrote_them(repo, other, reads):
    chat(repo, system(), *turns(30))
    repo.get_context("chat", **BUDGET)
    for number in range(15):
        with other.stream_message("chat") as streamed:
            streamed.add_text(f"streamed {number}")
        other.append("chat", user(f"asked {number}"))
        reads.clear()
        context = repo.get_context("chat", **BUDGET)
        assert reads == [3]  # With the last known row.
        assert context == afresh(other, **BUDGET)
        assert texts(context)[-2:] == [f"streamed {number}", f"asked {number}"]


CHANGES = {
    "edit": lambda r, at: r.update_message("chat", at, content="SECRET"[::-1]),
    "redaction": lambda r, at: r.redact_message("chat", at),
    "deletion": lambda r, at: r.delete_message("chat", at),
    "branch": lambda r, at: r.branch("chat", at),
    "compaction": lambda r, at: r.compact_messages("chat", "summary", before=at + 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_another_process_took_back_is_not_sent(repo, other, change):
    stored = chat(repo, system(), *turns(30), user("SECRET"), reply(), *turns(2))
    assert "SECRET" in texts(repo.get_context("chat", **BUDGET))
    CHANGES[change](other, stored[-6].message_id)
    context = repo.get_context("chat", **BUDGET)
    assert "SECRET" not in texts(context)
    assert context == afresh(other, **BUDGET)


def test_nor_is_the_blank_reply_of_a_run_that_had_nothing_to_put_back(repo, other):
    replaced = chat(repo, *turns(30))[-1].message_id
    with other.start_run("chat", replacing=replaced) as run:
        run.append(ChatMessage(role="assistant", parts=[THOUGHT]), calls("a"), result("a"))
        other.delete_message("chat", replaced)
        before = repo.get_context("chat", **BUDGET)
    assert repo.get_context("chat", **BUDGET) == afresh(other, **BUDGET) != before


@only_plain
@pytest.mark.parametrize("job", ["reencrypt", "move_media"])
def test_max_bytes_goes_by_the_sizes_that_a_job_has_left(connect, empty_url, job):
    data = base64.b64encode(bytes(30_000)).decode()
    picture = ChatMessage(role="user", parts=[ImagePart(data=data, mime_type="image/png")])
    plain = connect(empty_url)
    plain.upgrade()
    chat(plain, *turns(10), picture, reply())
    options = {"keys": [bytes(32)]} if job == "reencrypt" else {"media": "database"}
    repo = connect(empty_url, **options)
    repo.append("chat", user())
    budgets = range(41_200, 41_700, 20)  # About where the picture begins to fit.
    for budget in budgets:
        repo.get_context("chat", max_bytes=budget)
    assert getattr(repo, job)()
    warm = [repo.get_context("chat", max_bytes=budget) for budget in budgets]
    assert warm == [afresh(repo, max_bytes=budget) for budget in budgets]


@only_plain  # Its budget goes by stored sizes.
def test_media_stays_or_goes_however_far_an_earlier_turn_had_to_read(repo, other):
    data = base64.b64encode(bytes(6000)).decode()
    picture = ChatMessage(role="user", parts=[ImagePart(data=data, mime_type="image/png")])
    chat(repo, *turns(50), system("x" * 4000), *turns(20))
    repo.get_context("chat", max_bytes=12_000)
    repo.append("chat", picture, reply(), user())
    context = repo.get_context("chat", max_bytes=12_000)
    assert context == afresh(other, max_bytes=12_000)
    assert picture in context.messages


def test_an_erased_session_is_gone_though_its_twin_takes_its_place(repo, other):
    def fill(secret):
        other.create_session(7, key="chat")
        drafts = [*turns(30), user(secret), reply()]
        rows = (
            Message.from_model(message, message_id=number, created_at=1)
            for number, message in enumerate(drafts, 1)
        )
        other.append("chat", *rows)

    fill("first")
    assert "first" in texts(repo.get_context("chat", **BUDGET))
    other.erase_owner()
    fill("other")
    assert "first" not in texts(repo.get_context("chat", **BUDGET))
    other.erase_owner()
    with pytest.raises(NotFoundError):
        repo.get_context("chat", **BUDGET)


def test_appends_that_a_failover_undid_are_not_sent(repo, other, url):
    chat(repo, *turns(30))
    sessions, messages = tables.sessions, tables.messages
    with plain_engine(url).connect() as connection:
        counters = select(*sessions.c["version", "last_position", "last_message_id"])
        before = connection.execute(counters.where(sessions.c.owner == repo.owner)).one()
    repo.append("chat", user("lost"), Message.from_model(reply(), created_at=1))
    assert "lost" in texts(repo.get_context("chat", **BUDGET))
    with plain_engine(url).begin() as connection:
        late = messages.c.owner == repo.owner, messages.c.position > before.last_position
        connection.execute(messages.delete().where(*late))
        connection.execute(
            sessions.update().where(sessions.c.owner == repo.owner), before._asdict()
        )
    other.append("chat", user("kept"), reply())
    assert texts(repo.get_context("chat", **BUDGET))[-2:] == ["kept", "answer"]


def test_what_a_transaction_rolled_back_is_not_sent(repo):
    chat(repo, *turns(30))
    last = Message.from_model(reply(), created_at=1)

    def fail():
        with repo.transaction() as doomed:
            doomed.append("chat", user("undone"), last)
            assert "undone" in texts(doomed.get_context("chat", **BUDGET))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    repo.append("chat", user("kept"), last)
    assert texts(repo.get_context("chat", **BUDGET))[-2:] == ["kept", "answer"]


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_reply_shows_as_it_grows_and_as_it_ends(repo, other, tick, limit, is_stopped):
    limit(stop_seconds=0)
    chat(repo, *turns(30), user())
    with other.stream_message("chat") as streamed:
        streamed.add_text("so far")
        tick(streamed)
        assert texts(repo.get_context("chat", **BUDGET))[-1] == "so far"
        if is_stopped:
            repo.stop_message("chat", streamed.message.message_id)
            repo.get_context("chat", **BUDGET)
        streamed.add_text(" and more")
        streamed.usage = Usage(prompt_tokens=5)
    assert repo.get_context("chat", **BUDGET) == afresh(other, **BUDGET)


def test_no_two_callers_share_a_message(repo, other):
    def spoil(message):
        message.content = "spoilt"
        message.extras["spoilt"] = True
        for call in message.tool_calls:
            call.extras["spoilt"] = True
        if message.usage:
            message.usage.prompt_tokens += 1
        message.parts.clear()
        message.tool_calls.append(calls("more").tool_calls[0])
        return 1

    paid = ChatMessage(role="assistant", content="paid", usage=Usage(prompt_tokens=3))
    chat(repo, system(), *turns(30), user(), calls("a"), result("a"), thoughtful(), user(), paid)
    for budget in BUDGET | {"thinking": "keep"}, BUDGET | {"count_tokens": spoil}:
        expected = afresh(other, **budget)
        for _ in range(3):
            context = repo.get_context("chat", **budget)
            assert context == expected
            assert "spoilt" not in texts(context)
            for message in context.messages:
                spoil(message)


def test_owners_with_the_same_key_are_kept_apart(connect, url):
    root = connect(url)
    owners = [root.for_owner(uuid4().hex) for _ in range(2)]
    for view in owners:
        chat(view, *turns(30), user(view.owner))
    for view in owners * 2:
        assert texts(view.get_context("chat", **BUDGET))[-1] == view.owner


def test_a_context_in_a_transaction_leaves_what_is_remembered(repo, reads):
    chat(repo, *[user("x" * 500), reply("y" * 500)] * 15, key="a")
    repo.get_context("a", **BUDGET)
    with repo.transaction() as transaction:
        transaction.get_context("a", **BUDGET)
    reads.clear()
    repo.get_context("a", **BUDGET)
    assert reads == [1]


def test_the_memory_is_bounded_in_bytes(repo, limit, reads):
    limit(memory_bytes=150_000)
    for key in "abc":
        chat(repo, *[user("x" * 500), reply("y" * 500)] * 15, key=key)
        repo.get_context(key, **BUDGET)
    reads.clear()
    for key in "cba":
        repo.get_context(key, **BUDGET)
    assert reads == [1, 1, 20, 3]


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "x" * 2000 + "😀"},
        {"parts": [TextPart(text=f"word {n}") for n in range(20)]},
        {"content": "table", "extras": {"rows": [{"cells": [n]} for n in range(100)]}},
    ],
)
def test_the_bound_holds_for_what_the_objects_really_take(url, limit, fields):
    limit(memory_bytes=1_000_000)
    with Repository(url) as root:
        repo, keys = root.for_owner(uuid4().hex), [f"chat {n}" for n in range(8)]
        for key in keys:
            chat(repo, *[ChatMessage(role="user", **fields)] * 20, key=key)
        tracemalloc.start()
        try:
            for key in keys:
                repo.get_context(key, **BUDGET)
            gc.collect()
            full = tracemalloc.get_traced_memory()[0]
            root._store.database.cache.clear()
            held = full - tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert 400_000 < held < 1_000_000


SUMMED_UP = ChatMessage(
    role="assistant",
    parts=[OpaquePart(provider="anthropic", data={"type": "compaction", "content": "So far."})],
)


@pytest.mark.parametrize("seed", range(3))
def test_a_growing_history_gives_the_contexts_of_a_new_process(repo, other, limit, seed):
    limit(remembered_rows=1)
    rng = random.Random(seed)
    budgets = [{"max_messages": 6}, {"max_tokens": 150, "step": 4}, {"max_bytes": 4000}]

    def outcome(get):
        try:
            return get()
        except LimitError as error:
            return str(error)

    chat(repo, system())
    for number in range(40):
        a_round = [calls(f"c{number}"), result(f"c{number}", "found " * rng.choice([1, 9, 3000]))]
        kinds = [
            [user(f"q{number}")],
            [user(" ")],
            [reply()],
            [SUMMED_UP],
            a_round[:1],
            a_round * 4,
        ]
        other.append("chat", *rng.choices(kinds, [2, 1, 2, 1, 1, 5])[0])
        for budget in budgets:
            warm = outcome(lambda: repo.get_context("chat", **budget))  # noqa: B023
            assert warm == outcome(lambda: afresh(other, **budget))  # noqa: B023
