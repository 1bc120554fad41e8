import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from sqlalchemy import SingletonThreadPool, StaticPool, create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

from chatledger import AsyncRepository, ConflictError, Repository, TransientError
from chatledger.db.store import Turn, queues
from tests.contract.helpers import at_once, chat, texts, user
from tests.faults.clients import wait_until

NUMBERS = list(map(str, range(25)))


@pytest.fixture
def engine():
    return create_engine("sqlite://")


def held_turn(engine, is_async, size=1):
    stack = ExitStack()
    stack.enter_context(Turn(engine, size, is_async))
    return stack


def test_a_thread_that_comes_back_queues_behind_those_that_wait(engine):
    served = []

    def visit(name):
        with held_turn(engine, False):
            served.append(name)

    held = held_turn(engine, False)
    with ThreadPoolExecutor(3) as threads:
        for number in range(3):
            threads.submit(visit, number)
            wait_until(lambda count=number + 2: len(queues[engine.pool]) == count)
        held.close()
        visit("again")
    assert served == [0, 1, 2, "again"]


def test_tasks_take_turns(engine):
    served = []

    async def client(name):
        for _ in range(3):
            with await greenlet_spawn(held_turn, engine, True):
                served.append(name)
                await asyncio.sleep(0)

    async def clients():
        await asyncio.gather(*map(client, "abc"))

    asyncio.run(clients())
    assert "".join(served) == "abc" * 3


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_costs_no_place(engine, is_async, limit):
    limit(pool_wait_seconds=0.01)

    def use():
        with held_turn(engine, is_async, 2), held_turn(engine, is_async, 2):
            with pytest.raises(TransientError, match="timed out"):
                held_turn(engine, is_async, 2)
            assert len(queues[engine.pool]) == 2

    asyncio.run(greenlet_spawn(use))
    assert queues[engine.pool] == []


@pytest.mark.parametrize("admitted", [False, True])
def test_a_cancelled_task_hands_its_turn_to_the_next_and_to_no_other(engine, admitted):
    async def queue():
        held, first, second, third = (
            asyncio.create_task(greenlet_spawn(held_turn, engine, True)) for _ in range(4)
        )
        steps = [(await held).close, first.cancel]
        for step in steps if admitted else reversed(steps):
            step()
        with await second:
            assert (first.cancelled(), third.done()) == (True, False)
        (await third).close()

    asyncio.run(queue())
    assert queues[engine.pool] == []


def test_threads_take_turns_on_a_hosts_one_connection():
    engine = create_engine(
        "sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False}
    )
    Repository(engine).upgrade()

    def talk(number):
        repo, key = Repository(engine.execution_options(logging_token="a copy")), str(number)
        repo.create_session(key=key)
        for text in NUMBERS:
            with repo.transaction() as view:
                view.append(key, user(text))
            with pytest.raises(ConflictError):  # Its rollback must undo nobody else's work.
                repo.create_session(key=key)
        return texts(repo.list_messages(key))

    assert at_once(4, talk) == [NUMBERS] * 4


@pytest.mark.parametrize("kind", [StaticPool, SingletonThreadPool])
def test_a_call_beside_a_transaction_on_the_same_connection_cannot_commit_it(kind, limit):
    limit(pool_wait_seconds=0.01)
    repo = Repository(create_engine("sqlite://", poolclass=kind))
    repo.upgrade()
    with pytest.raises(TransientError, match="timed out"), repo.transaction() as view:  # noqa: PT012
        chat(view, "undone")
        repo.list_sessions()
    assert repo.list_sessions().items == []


def in_memory(test):
    async def main():
        engine = create_async_engine("sqlite+aiosqlite:///:memory:")
        try:
            await AsyncRepository(engine).upgrade()
            return await test(engine)
        finally:
            await engine.dispose()

    return asyncio.run(main())


def test_tasks_take_turns_on_a_hosts_one_connection():
    async def talk(repo, key):
        await repo.create_session(key=key)
        for text in NUMBERS:
            await repo.append(key, user(text))
            await repo.list_messages(key, last=2)
        return texts(await repo.list_messages(key))

    def together(engine):
        return asyncio.gather(*(talk(AsyncRepository(engine), key) for key in "abcd"))

    assert in_memory(together) == [NUMBERS] * 4


def test_a_cancelled_call_does_not_take_a_hosts_database_in_memory_with_it():
    async def cancel(engine):
        repo = AsyncRepository(engine)
        await repo.create_session(key="chat")
        for loop_turns in range(1, 8):
            task = asyncio.create_task(repo.list_messages("chat"))
            for _ in range(loop_turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        return (await repo.get_session("chat")).key

    assert in_memory(cancel) == "chat"
