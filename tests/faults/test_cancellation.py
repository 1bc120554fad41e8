"""Cancelled tasks give their connections back, and leave no lock and no half-written batch."""

import asyncio
import gc
import warnings

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from chatledger import AsyncRepository
from chatledger.db.engines import driver_url
from chatledger.db.store import queues
from tests.faults.clients import SCALE, engines, opened, seeded, wait_until


async def work(repo, ledger, name, style):
    for number in range(10_000):
        with ledger.entry("chat", f"{name}-{number}") as (batch, stored):
            if style == "transaction":
                async with repo.transaction() as view:
                    for message in batch:
                        stored += await view.append("chat", message)
            else:
                stored += await repo.append("chat", *batch)
        if style == "read":
            await repo.list_messages("chat", last=5)


async def cancel_tasks(repo, ledger, insistent):
    async def cancel_some(lane):
        random = seeded(lane)
        for number in range(50 * SCALE):
            style = random.choice(["append", "transaction", "read"])
            task = asyncio.create_task(work(repo, ledger, f"{lane}-{number}", style))
            await asyncio.sleep(random.uniform(0, 0.03))
            task.cancel()
            while insistent and not task.done():  # As anyio, and so Starlette, cancels.
                await asyncio.sleep(0)
                task.cancel()
            await asyncio.wait([task])
            assert task.cancelled(), repr(task.exception())

    # Four at a time: each is then cancelled at work, or in the queue, about as often.
    await asyncio.gather(*(cancel_some(lane) for lane in range(4)))


@pytest.fixture(autouse=True)
def own_pools_of_2(limit):
    limit(pool_size=2)


@pytest.mark.parametrize("insistent", [False, True], ids=["once", "at every await"])
@pytest.mark.parametrize("kind", ["async-url", "async-engine"])
def test_200_cancelled_tasks_on_a_pool_of_2(url, kind, owner, witness, ledger, insistent):
    with (
        opened(url, kind, pool_size=2, max_overflow=0) as root,
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        pools = [engine.pool for engine in engines(root)]
        assert all(pool.size() <= 2 for pool in pools)
        repo = root.for_owner(owner)
        ledger.append(repo, "chat", "before")
        gc.disable()  # The collector would return a leaked connection, and so hide the leak.
        try:
            repo.run(cancel_tasks(repo.wrapped, ledger, insistent))
            wait_until(lambda: not any(pool.checkedout() for pool in pools), seconds=10)
            assert not any(queues.get(pool) for pool in pools)
            ledger.append(witness, "chat", "no-lock-is-left")
            ledger.append(repo, "chat", "after")
        finally:
            gc.enable()
        gc.collect()
    assert not [w.message for w in warned if "garbage collector" in str(w.message)]
    assert ledger.outcomes()["unknown"] > 100
    ledger.check(witness)


@pytest.mark.parametrize("loop_turns", [0, 1, 2])
def test_a_task_cancelled_just_as_the_hosts_pool_serves_it_stops(url, loop_turns):
    async def cancel_waiter():
        engine = create_async_engine(driver_url(url, is_async=True), pool_size=1, max_overflow=0)
        repo = AsyncRepository(engine)
        await repo.list_sessions()
        async with engine.connect():
            task = asyncio.create_task(repo.list_sessions())
            await asyncio.sleep(0.01)
        for _ in range(loop_turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        leaked = engine.pool.checkedout()
        await engine.dispose()
        return task.cancelled(), leaked

    assert asyncio.run(cancel_waiter()) == (True, 0)
