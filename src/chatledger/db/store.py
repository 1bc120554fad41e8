"""Runs operations: whose turn it is, on which connection, in what transaction, and how often.

All of it is synchronous code. `AsyncRepository` runs it in a greenlet, as SQLAlchemy's own asyncio
layer does. An operation may be moved to a thread, so it waits for nothing but its connection and
`blocking`.
"""

import asyncio
import heapq
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    NestedTransaction,
    SingletonThreadPool,
    StaticPool,
    Table,
    select,
)
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.util.concurrency import await_only, greenlet_spawn, in_greenlet

from chatledger.cache import Cache
from chatledger.db import migrating
from chatledger.db.engines import dialect_named, dialect_of_server, driver_url, own_engine
from chatledger.db.failures import ReadOnlyError, RetryableError, connect_failure, failure
from chatledger.db.postgres import was_dropped
from chatledger.db.schema import media, sessions, state
from chatledger.db.scope import Detour, Scope, Settings, listed_keys, register, writes_as_others_do
from chatledger.db.threads import (
    BOUND_DRIVERS,
    EnginePerLoop,
    in_thread,
    refuse_second_loop,
    uninterrupted,
)
from chatledger.errors import InvalidInputError, StorageError, TransientError

P = ParamSpec("P")
R = TypeVar("R")
POOL_SIZE = 15
POLLS_AT_ONCE = 2
WAIT_SECONDS = 30
ATTEMPTS = 8
RETRY_SECONDS = 10  # No attempt starts later than this after the first.
REFUSAL_SECONDS = 60  # How long a database that refused an optional write is not asked again.
queues: WeakKeyDictionary[object, list["Turn"]] = WeakKeyDictionary()


class Turn:
    """Admits `size` callers at once, of any repository, thread or event loop, in order of arrival.

    In SQLAlchemy's pools, whoever has just returned a connection takes it again before a waiter
    wakes, so under steady load some callers time out. Ours have no limit, and callers queue here.

    The first `size` in the queue are the admitted ones. Nobody is put ahead of those, and each
    change to the list is atomic, so no lock is needed. One who `is_next` passes all who wait.
    Callers with a `key` have a queue of their own, and stay in it for as long as it moves.
    """

    _waiting: Future[None] | None = None  # Most never wait, and a future takes microseconds.

    def __init__(
        self, engine: Engine, size: int, is_async: bool, key: object = None, is_next: bool = False
    ) -> None:
        self._engine, self._size, self._is_async, self._is_next = engine, size, is_async, is_next
        self._queue = queues.setdefault(key or engine.pool, [])
        self._is_patient = key is not None

    def __enter__(self) -> Engine:
        self._queue.insert(self._size if self._is_next else sys.maxsize, self)
        try:
            if not self._is_admitted():
                self._wait()
        except BaseException:
            self.__exit__()
            raise
        return self._engine

    def __exit__(self, *error: object) -> None:
        self._queue.remove(self)
        for admitted in self._queue[: self._size]:
            if (waiting := admitted._waiting) and not waiting.done():
                with suppress(InvalidStateError):  # Another thread has just told it.
                    waiting.set_result(None)

    def _is_admitted(self) -> bool:
        return self in self._queue[: self._size]

    def _wait(self) -> None:
        self._waiting = Future()
        if self._is_admitted():  # By someone who left before there was a future to set.
            return
        while not self._waiting.done():
            place = self._queue.index(self)
            wait_for(self._waiting, WAIT_SECONDS, self._is_async)
            has_moved = self._is_patient and self._queue.index(self) < place
            if not (self._waiting.done() or has_moved):
                raise TransientError("timed out waiting for a connection from the pool")


def wait_for(future: Future[Any], seconds: float, is_async: bool) -> None:
    """Until it is done or the time is up, without cancelling it."""
    if future.done():
        return
    if is_async:
        await_only(asyncio.wait([asyncio.wrap_future(future)], timeout=seconds))
    else:
        wait([future], seconds)


# These lend one connection to several callers at once, who would end each other's transactions.
_SHARING = StaticPool, SingletonThreadPool


class Database:
    """What all views of one repository share: which engine a call uses, and where it runs."""

    settings = Settings()
    refuses_until = 0.0
    _per_loop: EnginePerLoop | None = None

    def __init__(self, source: object, schema: str | None, pgbouncer: bool, is_async: bool) -> None:
        self.schema, self.schema_checked, self.cache = schema, False, Cache()
        if isinstance(source, str | URL):
            self._open(source, pgbouncer, is_async)
        elif isinstance(source, Engine) and source.dialect.is_async >= is_async and not pgbouncer:
            self.reader = self.writer = source
            dialect_named(source.name).check_library(source)
        else:
            kind = "AsyncEngine" if is_async else "Engine"
            raise InvalidInputError(f"expected a URL or, without `pgbouncer`, an {kind}")
        self.is_own = self.reader is not source
        self.is_async = is_async or self.reader.dialect.is_async
        self.dialect = dialect_named(self.reader.name)

    def _open(self, source: str | URL, pgbouncer: bool, is_async: bool) -> None:
        is_sqlite = driver_url(source).get_backend_name() == "sqlite"
        url = driver_url(source, is_async=is_async and not is_sqlite)
        create = partial(own_engine, url, pgbouncer, POOL_SIZE)
        self.reader = self.writer = create()
        if is_sqlite:  # Waiting for a turn is fairer and quicker than polling for SQLite's lock.
            self.writer = own_engine(self.reader.url, pgbouncer, 1)
        elif self.reader.dialect.is_async:
            self._per_loop = EnginePerLoop(self.reader, create)

    @property
    def shares_connection(self) -> bool:
        return isinstance(self.writer.pool, _SHARING)

    def turn(self, writes: bool, is_next: bool = False) -> AbstractContextManager[Engine]:
        """An engine from which the caller may take one connection."""
        engine = self.writer if writes else self.reader
        if self._per_loop:
            engine = self._per_loop.current()
        elif engine.driver in BOUND_DRIVERS:
            refuse_second_loop(engine.pool)
        if self.shares_connection or (writes and self.writer is not self.reader):
            return Turn(engine, 1, self.is_async)
        if not self.is_own:
            return nullcontext(engine)
        return Turn(engine, POOL_SIZE, self.is_async, is_next=is_next)

    def run(self, engine: Engine, work: Callable[..., R], *args: object) -> R:
        """Run work that uses a connection of `engine`.

        An async call on a sync driver takes one hop to a thread for all its statements. On SQLite
        that is quicker than aiosqlite, which takes four for each.
        """
        if self.is_async and not engine.dialect.is_async:
            return await_only(in_thread(work, *args))
        if self.is_async and self.shares_connection:
            # A cancellation would close the connection, and a database in memory with it.
            return await_only(uninterrupted(partial(work, *args)))
        return work(*args)

    def close(self) -> None:
        self.cache.clear()
        if self._per_loop:
            self._per_loop.close()
        elif self.is_own:
            for engine in {self.reader, self.writer}:
                self.run(engine, engine.dispose)


Operation = Callable[Concatenate[Scope, P], R]
_Work = Callable[[Scope], R]
_Mode = Literal["read", "scan", "write", "statement", "ddl"]

_READS = "read", "scan"
_MARK = "chatledger_transaction"
_random = random.SystemRandom()  # The host may have seeded the global generator.


@dataclass(frozen=True, slots=True)
class Store:
    """One owner's access to a database, in transactions of its own or in one that it joins.

    An operation may be run again after a rollback, so it must not consume its arguments.
    """

    database: Database
    owner: str = ""
    is_owner_view: bool = False
    joined: Callable[[], Connection] | None = None
    on_retry: Callable[[], None] | None = None
    is_next: bool = False  # Whether its calls pass those that wait for a connection.

    def read(self, operation: Operation[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run reads. Each statement may see later commits than the one before."""
        return self._run("read", lambda scope: operation(scope, *args, **kwargs))

    def poll(self, operation: Operation[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a follower's reads: `POLLS_AT_ONCE` at most, but ahead of all who wait for our pool.

        More followers thus ask less often, and neither they nor the writers starve the others.
        """
        database = self.database
        with Turn(database.reader, POLLS_AT_ONCE, database.is_async, key=database):
            return replace(self, is_next=True).read(operation, *args, **kwargs)

    def scan(self, operation: Operation[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run reads in a transaction, which streaming a result needs."""
        return self._run("scan", lambda scope: operation(scope, *args, **kwargs))

    def write(self, operation: Operation[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run an operation all or nothing."""
        return self._run("write", lambda scope: operation(scope, *args, **kwargs))

    def write_if_free(
        self, operation: Operation[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R | None:
        """Try once a write that a reader can do without, and that must wait for no row itself.

        It gives None in the host's transaction, behind SQLite's writer, and where the database is
        read-only. Nor does it bring a key into use, as any other write would.
        """
        database = self.database

        def work(scope: Scope) -> R | None:
            scope.dialect.lock_at_once(scope)
            return operation(scope, *args, **kwargs) if writes_as_others_do(scope) else None

        is_busy = database.dialect.single_writer and queues.get(database.writer.pool)
        if self.joined or is_busy or time.monotonic() < database.refuses_until:
            return None
        try:
            with database.turn(writes=True) as engine:
                return database.run(engine, lambda: self._in_own(engine, "write", work))
        except StorageError as error:
            if isinstance(error, ReadOnlyError) or not isinstance(error, TransientError):
                database.refuses_until = time.monotonic() + REFUSAL_SECONDS
            return None

    def write_statement(self, operation: _Work[R]) -> R:
        """Run a write that is a single PostgreSQL statement, so needs no transaction around it."""
        return self._run("statement", operation)

    def alter(self, operation: _Work[R], *, may_create: bool = True) -> R:
        """Run DDL: no schema check, and no savepoint, which MariaDB's DDL would destroy."""
        if may_create and self.database.is_own and not self.joined:  # Nothing else makes one.
            self.database.dialect.create_database(self.database.writer)
        return self._run("ddl", operation)

    def each_owner(self, all_owners: bool) -> Iterator["Store"]:
        """This store or, with `all_owners`, one for every owner that has anything stored."""
        if not all_owners:
            yield self
            return
        self.refuse_if_owner_view()
        for owner, _ in groupby(heapq.merge(*map(self._owners_in, (sessions, state, media)))):
            yield replace(self, owner=owner, is_owner_view=True)

    def _owners_in(self, table: Table) -> Iterator[str]:
        page = query = select(table.c.owner).distinct().order_by(table.c.owner).limit(1000)
        while owners := self.read(Scope.scalars, page):
            yield from owners
            page = query.where(table.c.owner > owners[-1])

    def refuse_if_owner_view(self) -> None:
        if self.is_owner_view:
            raise InvalidInputError("an owner's view cannot reach other owners; use the repository")

    def blocking(self, work: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run file I/O or parsing without stalling an event loop."""
        if self.database.is_async and in_greenlet():
            return await_only(asyncio.to_thread(work, *args, **kwargs))
        return work(*args, **kwargs)

    @contextmanager
    def transaction(self) -> Iterator["Store"]:
        """A store whose calls commit together, or a savepoint where this one has joined."""
        self.read(lambda scope: None)  # Checks the schema before the transaction takes any lock.
        if self.joined:
            connection = self._step(self.joined)
            run: Callable[..., Any] = partial(self.database.run, connection.engine, self._step)
            savepoint = run(partial(self._savepoint, connection))
            with _undone_on_error(lambda: run(savepoint.rollback)):
                yield self
            run(savepoint.commit)
            return
        with self.database.turn(writes=True) as engine, ExitStack() as stack:
            begin = partial(self.database.run, engine, self._begin_marked, engine, stack)
            connection = self._retried(begin)
            try:
                yield replace(self, joined=lambda: connection)
                self.database.run(engine, self._commit_marked, connection)
            except ReadOnlyError:
                self.database.run(engine, connection.invalidate)
                raise

    def _begin_marked(self, engine: Engine, stack: ExitStack) -> Connection:
        connection, dialect = self._connect(engine), self.database.dialect
        with _undone_on_error(lambda: _release(connection)):
            self._step(lambda: dialect.begin(connection))
            self._step(lambda: dialect.join(connection))
            self._step(lambda: connection.exec_driver_sql(f"SAVEPOINT {_MARK}"))
        stack.callback(self.database.run, engine, _release, connection)
        return connection

    def _commit_marked(self, connection: Connection) -> None:
        """Refuse to commit a transaction that the database undid while the caller caught the error.

        After a deadlock on MariaDB, a full disk on SQLite or a failed read on PostgreSQL, COMMIT
        would succeed without the earlier writes. The savepoint set at the start is gone with them.
        """
        with suppress(SQLAlchemyError, OSError):
            connection.exec_driver_sql(f"RELEASE SAVEPOINT {_MARK}")
            return self._step(connection.commit, committing=True)
        raise TransientError("an earlier failure undid the transaction; nothing was stored")

    def _step(self, work: Callable[[], R], committing: bool = False) -> R:
        try:
            return work()
        except (SQLAlchemyError, OSError) as error:
            fault = failure(self.database.dialect, error, committing=committing)
        raise fault

    def _run(self, mode: _Mode, operation: _Work[R]) -> R:
        database, keyring = self.database, self.database.settings.keyring
        if not database.schema_checked and mode != "ddl":
            self._attempt_until_done("read", migrating.check)
            database.dialect = self._attempt_until_done("read", dialect_of_server)
            if keyring and keyring.ids[0] in self._attempt_until_done("read", listed_keys):
                keyring.registered = True
            database.schema_checked = True
        if not keyring or keyring.registered or mode not in ("write", "statement"):
            return self._attempt_until_done(mode, operation)

        def registering(scope: Scope) -> R:
            register(scope, keyring)
            return operation(scope)

        result = self._attempt_until_done("write", registering)
        keyring.registered = not self.joined  # The host may yet roll back.
        return result

    def _attempt_until_done(self, mode: _Mode, operation: _Work[R]) -> R:
        if self.joined:
            connection = self._step(self.joined)
            joining = partial(self._in_joined, connection, mode, operation)
            return self.database.run(connection.engine, lambda: self._step(joining))
        fetched: dict[Any, Any] = {}

        def work(scope: Scope) -> tuple[R, list[Callable[[], None]]]:
            scope.fetched = fetched
            return operation(scope), scope.after_commit

        def attempt() -> tuple[R, list[Callable[[], None]]]:
            with self.database.turn(mode not in _READS, self.is_next) as engine:
                return self.database.run(engine, lambda: self._in_own(engine, mode, work))

        try:
            result, actions = self._retried(attempt)
        except Detour as detour:
            fetched.update(detour.args[0]())
            result, actions = self._retried(attempt)
        for action in actions:  # These may wait for an object store, so they hold no connection.
            action()
        return result

    def _retried(self, work: Callable[[], R]) -> R:
        deadline = time.monotonic() + RETRY_SECONDS
        for attempt in range(ATTEMPTS - 1):
            try:
                return work()
            except RetryableError:
                if time.monotonic() > deadline:
                    raise
            if self.on_retry:
                self.on_retry()
            sleep(self, _random.uniform(0, 0.01 * 2**attempt))
        return work()

    def _in_own(self, engine: Engine, mode: _Mode, operation: _Work[R]) -> R:
        dialect, writes = self.database.dialect, mode not in _READS
        connection = self._connect(engine)
        committing = False
        try:
            if mode == "statement":
                if dialect.autocommits(connection):
                    if was_dropped(connection):  # Fail where a retry is safe, and renew the pool.
                        connection.exec_driver_sql("SELECT 1")
                    committing = True
            elif writes or (mode == "scan" and not dialect.single_writer):
                dialect.begin(connection)
            result = operation(self._scope(connection))
            committing = writes
            connection.commit()  # Reads too: a rollback makes psycopg drop its prepared statements.
            return result
        except (SQLAlchemyError, OSError) as error:
            fault = failure(dialect, error, committing=committing)
            if isinstance(fault, ReadOnlyError):  # A host's pool would lend it again.
                connection.invalidate()
        finally:
            _release(connection)
        raise fault

    def _in_joined(self, connection: Connection, mode: _Mode, operation: _Work[R]) -> R:
        if mode in (*_READS, "ddl"):
            return operation(self._scope(connection))
        savepoint = self._savepoint(connection)
        with _undone_on_error(savepoint.rollback):
            result = operation(self._scope(connection))
        savepoint.commit()
        return result

    def _savepoint(self, connection: Connection) -> NestedTransaction:
        if not connection.in_transaction():
            connection.begin()
        if self.database.dialect.autocommits(connection):
            raise InvalidInputError("using() needs a transaction, but this connection autocommits")
        self.database.dialect.join(connection)
        return connection.begin_nested()

    def _scope(self, connection: Connection) -> Scope:
        database = self.database
        hosts_map = connection.get_execution_options().get("schema_translate_map")
        name = database.schema or (hosts_map and hosts_map.get(None)) or None
        return Scope(connection, self.owner, name, database.dialect, database.settings)

    def _connect(self, engine: Engine) -> Connection:
        task = asyncio.current_task() if engine.dialect.is_async else None
        cancellations = task.cancelling() if task else 0
        fault: BaseException
        try:
            connection = engine.connect()
        except Exception as error:  # asyncpg's errors at this stage share no base class.
            fault = connect_failure(self.database.dialect, error, engine.url)
        else:
            if not task or task.cancelling() <= cancellations:
                return connection
            # On Python 3.11, SQLAlchemy 2.0's pool swallows a cancellation that meets a handover.
            _release(connection)
            fault = asyncio.CancelledError()
        raise fault


def _release(connection: Connection) -> None:
    """Roll back what is open and return the connection, without hiding the error under way."""
    try:
        transaction = connection.get_transaction()
        if transaction and not transaction.is_active and not connection.invalidated:
            # SQLAlchemy takes a failed commit for the end. On SQLite the writes are still pending,
            # and the connection's next user would commit them.
            connection.connection.rollback()
        connection.close()
    except BaseException as error:
        if not connection.closed:
            connection.invalidate()
            connection.close()
        if not isinstance(error, Exception):
            raise


@contextmanager
def _undone_on_error(rollback: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(SQLAlchemyError, StorageError):  # A deadlock or a disconnect undid it.
            rollback()
        raise


def sleep(store: Store, seconds: float) -> None:
    await_only(asyncio.sleep(seconds)) if store.database.is_async else time.sleep(seconds)


def repeating(store: Store, work: Callable[[], float]) -> AbstractContextManager[None]:
    """During the block, call `work` in a thread or a task, each time after the seconds it returned.

    A call that is under way ends before the block does. Where the store's connection is one that
    the host may be using, `work` is never called.
    """
    if store.joined or store.database.shares_connection:
        return nullcontext()
    return _in_task(work) if store.database.is_async else _in_thread(work)


@contextmanager
def _in_thread(work: Callable[[], float]) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(work()):
            pass

    thread = threading.Thread(None, copy_context().run, "chatledger-reply", [repeat], daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextmanager
def _in_task(work: Callable[[], float]) -> Iterator[None]:
    over = asyncio.get_running_loop().create_future()

    async def repeat() -> None:
        while not over.done():
            await asyncio.wait([over], timeout=await greenlet_spawn(work))

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        over.set_result(None)
        await_only(asyncio.wait([task]))  # Which a closing loop may have cancelled.
