"""The four ways to open a repository, and processes to open them in."""

import multiprocessing
import os
import random
import time
from contextlib import ExitStack, contextmanager

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

from chatledger import AsyncRepository, Repository
from chatledger.db.engines import driver_url
from tests import sealed  # noqa: F401  Each process has to import it.
from tests.blocking import Blocking, background_loop
from tests.databases import SERVERS

SCALE = int(os.environ.get("CHATLEDGER_TEST_FAULT_SCALE", "1"))
SEED = os.environ.get("CHATLEDGER_TEST_FAULT_SEED", "0")
# On a URL, PostgreSQL autocommits and MariaDB reads committed rows; on an engine, neither does.
KINDS = ["sync-url", "sync-engine", "async-url", "async-engine"]
on_servers = pytest.mark.parametrize("backend", [b for b in ("postgres", "mysql") if b in SERVERS])

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(  # So that a new process is at work within milliseconds.
    [
        *("tests.faults.test_kills", "alembic.script", "alembic.operations"),
        *("psycopg", "asyncpg", "pymysql", "aiomysql", "aiosqlite"),
    ]
)


def seeded(*names):
    return random.Random(repr((SEED, names)))


@contextmanager
def opened(
    url, kind="sync-url", *, pgbouncer=False, schema=None, keys=None, media=None, **engine_options
):
    """A repository whose calls block. An async one's `.wrapped` is what runs on the loop."""
    options = {"pgbouncer": pgbouncer, "schema": schema, "keys": keys, "media": media}
    with ExitStack() as stack:
        source = url
        if kind.startswith("sync"):
            if kind.endswith("engine"):
                source = create_engine(driver_url(url), **engine_options)
                stack.callback(source.dispose)
            repo = Repository(source, **options)
        else:
            run = stack.enter_context(background_loop())
            if kind.endswith("engine"):
                source = create_async_engine(driver_url(url, is_async=True), **engine_options)
                stack.callback(lambda: run(source.dispose()))
            repo = Blocking(AsyncRepository(source, **options), run)
        yield stack.enter_context(repo)


def engines(repo):
    database = repo._store.database
    return {database.reader, database.writer}


def fill_pool(repo, count=4):
    """Leave several idle connections in each pool, as a busy minute does."""

    def fill():
        for engine in engines(repo):
            for connection in [engine.connect() for _ in range(min(count, engine.pool.size()))]:
                connection.close()

    if isinstance(repo, Blocking):
        repo.run(greenlet_spawn(fill))
    else:
        fill()


@contextmanager
def processes(*jobs, context=PROCESSES):
    """Starts a process for each `(function, *arguments)`. None outlives the block."""
    started = [context.Process(target=job[0], args=job[1:]) for job in jobs]
    with ExitStack() as stack:
        for process in started:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield started


def exit_codes(started):
    for process in started:
        process.join(120 * SCALE)
    return [process.exitcode for process in started]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
