"""What keeps the calls of a turn quick at any size: few statements, each a seek in one index."""

import re
from types import SimpleNamespace

import pytest

from chatledger import Message, Repository
from tests.contract.helpers import assistant, chat, system, user
from tests.databases import BACKENDS, execute, new_database, plain_engine
from tests.storage.statements import recorded

ACTIVE = "messages_(active|state)"
TRANSCRIPT = "messages_pk|PRIMARY|autoindex_chatledger_messages"
WALKS = r"Seq Scan|Bitmap|Sort|SCAN chatledger|TEMP B-TREE|filesort|temporary|'ALL'|'index'"

# A call, how many statements it may send (where that differs: on PostgreSQL, SQLite, MariaDB),
# and the index that it must use.
CALLS = {
    "append": (lambda r, _: r.append("long", user("hi")), (1, 2, 3), "sessions_key"),
    "append 200": (lambda r, _: r.append("long", *[user("hi")] * 200), (1, 2, 3), "sessions_key"),
    "keyed append": (lambda r, _: r.append(1, Message(role="user", key="k")), (1, 2, 3), ""),
    "get session": (lambda r, _: r.get_or_create_session("long"), 1, "sessions_key"),
    "last 50": (lambda r, _: r.list_messages("long", last=50), 1, ACTIVE),
    "behind a summary": (lambda r, _: r.list_messages("compacted"), 1, ACTIVE),
    "deep page": (lambda r, at: r.list_messages("long", last=50, before=at.id), 1, ACTIVE),
    "transcript page": (
        lambda r, at: r.list_messages("long", limit=50, after=at.id, include_compacted=True),
        1,
        TRANSCRIPT,
    ),
    "last turns": (lambda r, _: r.list_turns("long", last=20), 3, TRANSCRIPT),
    "deep turns": (lambda r, at: r.list_turns("long", last=20, before=at.id), 5, TRANSCRIPT),
    "whole context": (lambda r, _: r.get_context("compacted", max_tokens=8000), 1, ACTIVE),
    "trimmed context": (lambda r, _: r.get_context("long", max_messages=20), 2, ACTIVE),
    "sessions": (lambda r, _: r.list_sessions(limit=20), 1, "sessions_recent"),
    "later sessions": (
        lambda r, at: r.list_sessions(limit=20, cursor=at.cursor),
        1,
        "sessions_recent",
    ),
}


@pytest.fixture(scope="module", params=[name for name in BACKENDS if name != "citus"])
def backend(request):
    return request.param


@pytest.fixture(scope="module", params=["no statistics", "analysed"])
def filled(request, backend, tmp_path_factory):
    """Many short sessions, which is what a planner will expect, and two long ones."""
    with new_database(backend, tmp_path_factory.mktemp("hot")) as url, Repository(url) as repo:
        repo.upgrade()
        turns = [system("rules"), *[user("q"), assistant("a")] * 1000]
        middle = chat(repo, *turns, key="long")[1000]
        kept = chat(repo, *turns, key="compacted")[-40]
        repo.compact_messages("compacted", "summary", before=kept.message_id)
        with repo.transaction() as batch:
            for number in range(1, 301):
                batch.append(batch.create_session(number).session_id, *turns[:10])
        if request.param == "analysed":
            for table in ("chatledger_sessions", "chatledger_messages"):
                execute(url, f"ANALYZE {'TABLE' * (backend == 'mysql')} {table}")
        cursor = repo.list_sessions(limit=150).next_cursor
        yield url, repo, SimpleNamespace(id=middle.message_id, cursor=cursor)


def plan_of(url, backend, sql, parameters):
    explain = "EXPLAIN QUERY PLAN" if backend == "sqlite" else "EXPLAIN"
    with plain_engine(url).connect() as connection:
        return str(connection.exec_driver_sql(f"{explain} {sql}", parameters).all())


@pytest.mark.parametrize("name", CALLS)
def test_a_hot_call_sends_few_statements_and_walks_nothing(filled, backend, name):
    (url, repo, landmarks), (call, count, index) = filled, CALLS[name]
    with recorded() as statements:
        call(repo, landmarks)
    if isinstance(count, tuple):
        count = count[["postgres", "sqlite", "mysql"].index(backend)]
    assert len(statements) == count
    lookups = [entry for entry in statements if not entry[0].startswith("INSERT")]
    plans = "\n".join(plan_of(url, backend, *entry) for entry in lookups)
    assert not re.search(WALKS, plans), plans
    # MariaDB also lists the indexes that it passed over, with commas between them.
    assert re.search(index, re.sub(r"'\w+(,\w+)+'", "", plans)), plans


@pytest.mark.skipif("postgres" not in BACKENDS, reason="needs PostgreSQL")
@pytest.mark.parametrize(("sessions", "turns"), [(20, 200), (2, 10_000)])
def test_postgresql_keeps_the_plans_of_a_turn_where_sessions_are_long(tmp_path, sessions, turns):
    """Planning one of these reads takes it longer than running it."""
    with new_database("postgres", tmp_path) as url, Repository(url) as repo:
        repo.upgrade()
        for number in range(sessions):
            chat(repo, *[user("q"), assistant("a")] * turns, key=f"chat {number}")
        execute(url, "ANALYZE")
        with plain_engine(url).connect() as connection:
            joined = repo.using(connection)
            for _ in range(20):
                joined.list_messages("chat 1", last=50)
                joined.get_context("chat 1", max_messages=20)
            plans = "SELECT generic_plans > custom_plans FROM pg_prepared_statements"
            assert connection.exec_driver_sql(plans).scalars().all() == [True] * 3


def test_the_check_notices_a_walk(filled, backend):
    query = "SELECT * FROM chatledger_messages ORDER BY content"
    assert re.search(WALKS, plan_of(filled[0], backend, query, ()))


def test_an_append_costs_no_statement_for_the_index(backend, empty_url):
    with Repository(empty_url) as repo:
        repo.upgrade()
        chat(repo, "first", key="indexed")
        repo.enable_search_index()
        with recorded() as statements:
            repo.append("indexed", user("tide"), user(""), user("tide table"))
        assert len(statements) == {"postgres": 1, "sqlite": 2, "mysql": 3}[backend]
        assert len(repo.search("tide").items) == 2
