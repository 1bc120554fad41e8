"""The longest that a writer waits while revision 0002 is applied to a million messages."""

import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from time import perf_counter

from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Engine, create_engine
from sqlalchemy.exc import OperationalError

from benchmarks.databases import FILLER, MARIADB, Lab, crowd, query, with_driver
from benchmarks.timing import Table, expect
from chatledger import Repository
from chatledger.db.migrating import REVISIONS

_DEADLOCK = 1213
# What release 0.1.0 does to append: it takes the session's row, and then inserts.
_APPEND = (
    "UPDATE chatledger_sessions SET version = version + 1 WHERE owner = '' AND session_id = 1",
    """INSERT INTO chatledger_messages
    (owner, session_id, position, message_id, role, created_at, updated_at)
    VALUES ('', 1, {0}, {0}, 'user', 1, 1)""",
)


async def run(lab: Lab) -> AsyncIterator[Table]:
    rows = []
    for backend in lab.backends + [MARIADB] * (MARIADB in lab.servers):
        with lab.database(backend) as url:
            crowd(url, lab.million)
            with Repository(url) as repo:
                repo.create_session(1)
            _downgrade(url)
            rows.append([backend, *_upgrade_beside_a_writer(url)])
    yield Table(
        f"Revision 0002 on {lab.million:,} messages",
        ["database", "upgrade, seconds", "longest append, seconds"],
        rows,
        f"One writer appends every 10 ms with the statements of release 0.1.0. {FILLER}",
    )


def _downgrade(url: URL) -> None:
    revision = ScriptDirectory(REVISIONS, version_locations=[REVISIONS]).get_revision("0002")
    engine = create_engine(with_driver(url))
    with engine.begin() as connection:
        revision.module.downgrade(Operations(MigrationContext.configure(connection)), None)
    engine.dispose()
    query(url, "UPDATE chatledger_alembic_version SET version_num = '0001'")


def _append(engine: Engine, position: int) -> None:
    """Like release 0.1.0, try again when MariaDB ends a deadlock with the upgrade."""
    try:
        with engine.begin() as connection:
            for statement in _APPEND:
                connection.exec_driver_sql(statement.format(position))
    except OperationalError as error:
        if error.orig.args[0] != _DEADLOCK:
            raise
        _append(engine, position)


def _upgrade_beside_a_writer(url: URL) -> tuple[float, float]:
    waits, done = [], threading.Event()
    patient = {"timeout": 600} if url.get_backend_name() == "sqlite" else {}
    engine = create_engine(with_driver(url), connect_args=patient)

    def write() -> None:
        for position in count(1):
            start = perf_counter()
            _append(engine, position)
            waits.append(perf_counter() - start)
            if done.wait(0.01):
                return

    with Repository(url) as repo, ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            start = perf_counter()
            repo.upgrade()
            took = perf_counter() - start
        finally:
            done.set()
        writer.result()
        expect(len(repo.list_messages(1)), len(waits), "messages appended meanwhile")
    engine.dispose()
    return took, max(waits)
