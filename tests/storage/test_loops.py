"""One `AsyncRepository` on several event loops."""

import asyncio
import gc
import subprocess
import sys
import threading
import uuid
import warnings

import pytest
from sqlalchemy import AsyncAdaptedQueuePool, NullPool, event
from sqlalchemy.ext.asyncio import create_async_engine

from chatledger import AsyncRepository, InvalidInputError
from chatledger.db.engines import driver_url
from tests.contract.helpers import at_once, user
from tests.faults.clients import on_servers


async def burst(root, owner, count=20):
    """More calls at once than the pool has connections. Returns the session's length."""
    repo = root.for_owner(owner)
    await repo.get_or_create_session("chat")
    await asyncio.gather(*(repo.append("chat", user("hi")) for _ in range(count)))
    return len(await repo.list_messages("chat"))


def test_a_url_serves_one_loop_after_another_and_leaves_nothing_open(url):
    repo, owner = AsyncRepository(url), uuid.uuid4().hex
    gc.collect()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert [asyncio.run(burst(repo, owner)) for _ in range(3)] == [20, 40, 60]
        asyncio.run(repo.close())
        del repo
        gc.collect()
    assert [str(warning.message) for warning in warned] == []


def test_a_url_serves_several_loops_at_once(url):
    repo = AsyncRepository(url)
    assert at_once(3, lambda _: asyncio.run(burst(repo, uuid.uuid4().hex, 4))) == [4] * 3
    asyncio.run(repo.close())


@pytest.mark.filterwarnings("ignore")  # The drivers mind connections that outlive their loop.
def test_a_url_outlives_a_loop_that_was_closed_without_a_shutdown(url):
    repo, owner, loop = AsyncRepository(url), uuid.uuid4().hex, asyncio.new_event_loop()
    loop.run_until_complete(burst(repo, owner, 1))
    loop.close()
    assert asyncio.run(burst(repo, owner, 1)) == 2
    asyncio.run(repo.close())
    gc.collect()


@on_servers
def test_a_hosts_engine_is_refused_on_a_second_loop_until_it_is_disposed(url, run):
    engine = create_async_engine(driver_url(url, is_async=True))
    run(AsyncRepository(engine).list_sessions())
    with pytest.raises(InvalidInputError, match="another event loop"):
        asyncio.run(AsyncRepository(engine).list_sessions())
    run(engine.dispose())
    with asyncio.Runner() as second:
        assert second.run(burst(AsyncRepository(engine), uuid.uuid4().hex, 1)) == 1
        second.run(engine.dispose())


def test_a_hosts_full_pool_is_refused_on_a_second_loop(tmp_path):
    url = f"sqlite+aiosqlite:///{tmp_path}/chat.db"
    engine = create_async_engine(url, poolclass=AsyncAdaptedQueuePool, pool_size=1, max_overflow=0)
    repo = AsyncRepository(engine)

    async def two_at_once():
        calls = repo.list_sessions(), repo.list_sessions()
        return await asyncio.gather(*calls, return_exceptions=True)

    asyncio.run(repo.upgrade())
    asyncio.run(two_at_once())
    _, waiter = asyncio.run(two_at_once())
    asyncio.run(engine.dispose())
    assert isinstance(waiter, InvalidInputError)
    assert "another event loop" in str(waiter)


def test_a_hosts_engine_without_a_pool_serves_any_loop(url):
    repo = AsyncRepository(create_async_engine(driver_url(url, is_async=True), poolclass=NullPool))
    owner = uuid.uuid4().hex
    assert [asyncio.run(burst(repo, owner, 1)) for _ in range(2)] == [1, 2]


def test_no_statement_on_a_sqlite_url_runs_on_the_loop():
    repo, seen = AsyncRepository("sqlite://"), set()
    for engine in (repo._store.database.reader, repo._store.database.writer):
        for name in ("before_cursor_execute", "commit", "rollback", "connect"):
            event.listen(engine, name, lambda *_: seen.add(threading.current_thread()))

    async def work():
        async with repo:
            await repo.upgrade()
            async with repo.transaction() as outer, outer.transaction() as inner:
                await inner.create_session(key="chat")
            await burst(repo, "", 1)

    asyncio.run(work())
    assert seen
    assert threading.current_thread() not in seen


def test_a_sqlite_url_still_works_while_the_interpreter_exits(tmp_path):
    script = f"""import asyncio, atexit, chatledger
repo = chatledger.AsyncRepository("sqlite:///{tmp_path}/chat.db")
asyncio.run(repo.upgrade())
atexit.register(lambda: print(asyncio.run(repo.create_session(key="last words")).key))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "last words\n"


def test_a_call_in_a_thread_ends_before_its_cancellation_is_raised():
    started, go_on, repo = threading.Event(), threading.Event(), AsyncRepository("sqlite://")

    def count(message):
        started.set()
        return int(go_on.wait(30))

    async def cancel():
        await repo.upgrade()
        await burst(repo, "", 1)
        task = asyncio.create_task(repo.get_context("chat", max_tokens=9, count_tokens=count))
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        _, waiting = await asyncio.wait([task], timeout=0.02)
        go_on.set()
        await asyncio.wait([task])
        return waiting == {task}, task.cancelled(), repo._store.database.reader.pool.checkedout()

    assert asyncio.run(cancel()) == (True, True, 0)


@pytest.mark.parametrize("count", [600, 6000])
def test_a_long_history_is_decoded_and_measured_off_the_loop(url, count, watch):
    decoders, counters = set(), set()

    def noting(threads, result):
        threads.add(threading.get_ident())
        return result

    async def read():
        async with AsyncRepository(url) as root:
            repo = root.for_owner(uuid.uuid4().hex)
            await repo.create_session(key="chat")
            await repo.append("chat", *[user("hi")] * count)
            watch("row_decoding", lambda _: decoders.add(threading.get_ident()))
            context = await repo.get_context("chat", count_tokens=lambda _: noting(counters, 1))
            return len(context.messages), len(await repo.list_messages("chat"))

    assert asyncio.run(read()) == (count, count)
    assert all(threads and threading.get_ident() not in threads for threads in (decoders, counters))
