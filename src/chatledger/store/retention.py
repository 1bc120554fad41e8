"""Deleting for good, in transactions small enough to run beside live traffic.

A session is first claimed under its lock, if it still qualifies, by marking it `PURGING`. From then
on nobody can see it, and if the purge is killed, the next one finishes the job.

A host's foreign key may refuse any of a session's rows. So where there is such a key, each session
goes in one transaction, and a refusal leaves it whole.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, TypeVar

from pydantic import Field
from sqlalchemy import (
    Select,
    Table,
    TableClause,
    and_,
    bindparam,
    column,
    func,
    inspect,
    or_,
    select,
    text,
    true,
)

from chatledger.db.failures import ReferencedError
from chatledger.db.mysql import MySQL
from chatledger.db.postgres import Postgres
from chatledger.db.schema import (
    PREFIX,
    SESSION_TABLES,
    forcing_index,
    messages,
    search_terms,
    sessions,
    state,
)
from chatledger.db.scope import OWNER, Dialect, Scope, in_chunks, in_session, now_ms
from chatledger.db.store import Store
from chatledger.errors import ChatLedgerWarning, InvalidInputError, StorageError
from chatledger.models import PurgeReport
from chatledger.models.messages import Owner
from chatledger.store import ledger
from chatledger.store.conditions import (
    NEWEST_FIRST,
    PAGE_SIZE,
    Condition,
    deleted_by,
    of_session,
    session_has,
)
from chatledger.store.media import Blob, Collector, delete_later, lock_media, release_media
from chatledger.store.methods import BaseRepository, PageSize, SessionRef, operation
from chatledger.store.rows import count, remove_batches
from chatledger.store.sessions import (
    PURGING,
    SessionRow,
    current_read,
    find_session,
    opened,
    put_columns,
    require_whose,
    session_ids,
    to_session,
)
from chatledger.store.state import OF_OWNER
from chatledger.store.storage import IS_CHAT

R = TypeVar("R")
Age = Annotated[timedelta, Field(strict=True, ge=timedelta(0))]
BATCH_SIZE = 1000
LOG_WAIT_MS = 1000
_c = messages.c


class RetentionMethods(BaseRepository):
    @operation
    def purge_session(self, session: SessionRef, *, dry_run: bool = False) -> PurgeReport:
        """Delete a session and its messages for good, soft-deleted or not, in one transaction.

        A session that a host's foreign key holds stays whole, and is in the report's `referenced`.
        """
        store = self._store
        job = _Purge(store, dry_run, None)
        session_id = store.read(find_session, session, include_deleted=True).session_id
        job.take(store, session_id, sessions.c.deleted_at >= 0)
        job.media.count_rehearsed(store)
        return job.finish()

    @operation
    def purge(
        self,
        *,
        deleted_for: Age | None = None,
        idle_for: Age | None = None,
        dry_run: bool = False,
        batch_size: PageSize = BATCH_SIZE,
        all_owners: bool = False,
    ) -> PurgeReport:
        """Delete for good what was soft-deleted `deleted_for` ago, or is idle for `idle_for`.

        Any write, and an import, ends idleness. If a purge is killed, the next one finishes it,
        and a session whose deletion has begun cannot be restored. An adapter's artifacts and
        memories are never idle.

        The first covers sessions and single messages, the second whole sessions. A session that is
        written meanwhile is spared. One that a host's foreign key holds stays whole, and is in the
        report's `referenced`. No transaction deletes more than `batch_size` messages, unless the
        host has such keys. Where there are other owners, the repository itself needs `all_owners`.
        """
        store = self._store
        if deleted_for is None and idle_for is None:
            raise InvalidInputError("give `deleted_for`, `idle_for` or both")
        require_whose(store, all_owners)
        expired = [sessions.c.deleted_at == PURGING]
        if deleted_for is not None:
            expired.append(sessions.c.deleted_at.between(1, _ago(deleted_for)))
        if idle_for is not None:
            since = _ago(idle_for)
            is_idle = and_(sessions.c.updated_at <= since, func.abs(sessions.c.written_at) <= since)
            expired.append(and_(is_idle, IS_CHAT))
        doomed, job = or_(*expired), _Purge(store, dry_run, batch_size)
        for owner in job.media.owners(all_owners):
            for session_id in session_ids(owner, doomed):
                job.take(owner, session_id, doomed)
            if deleted_for is not None:
                trash = deleted_by(_ago(deleted_for))
                candidates = and_(~doomed, may_have(store.database.dialect, trash))
                for session_id in session_ids(owner, candidates):
                    if owner.read(count, session_id, trash):
                        job.take(owner, session_id, ~doomed, trash)
        return job.finish()

    @operation
    def erase_owner(self, *, bill_to: Owner = "", dry_run: bool = False) -> PurgeReport:
        """Delete everything of this owner for good, from every table and the search index.

        What they spent stays as totals by day and model, under the owner `bill_to`. So does what
        a run that was in progress reports afterwards.

        A session that a host's foreign key holds stays whole, and is in the report's `referenced`.
        If media has to stay in the object store, all else is erased and `StorageError` says why.
        Where there are other owners, call it on `for_owner`.
        """
        store = self._store
        require_whose(store, all_owners=False)
        if bill_to and bill_to == store.owner:
            raise InvalidInputError("bill_to: it would keep the name of the erased owner")
        job = _Purge(store, dry_run, BATCH_SIZE)
        job.media.spares_uploads = False
        for owner in job.media.owners(all_owners=False):
            job.take_all(owner)
        if not dry_run:
            while store.write(_bequeath, bill_to):
                pass
            own_state = state.delete().where(in_session(state, OF_OWNER))
            write_for_good(store, lambda scope: scope.execute(own_state).close())
        if not dry_run and job.report.referenced:
            _warn(
                "the erasure is not complete: rows of other tables hold the report's `referenced`"
            )
        # In a host's transaction, an error would undo the erasure.
        if not (dry_run or store.joined) and (complaint := job.media.deleter.complaint()):
            raise StorageError(f"the erasure is not complete, since {complaint}")
        return job.finish()


def _bequeath(scope: Scope, heir: str) -> bool:
    with overwriting(scope):
        return ledger.bequeath(scope, heir)


class _Rehearsed(Exception):
    """Rolls a dry run's deletes back."""


@dataclass
class _Purge:
    store: Store
    dry_run: bool
    batch_size: int | None
    report: PurgeReport = field(default_factory=PurgeReport)

    @cached_property
    def may_be_refused(self) -> bool:
        return self.store.read(host_refers)

    @cached_property
    def media(self) -> Collector:
        return Collector(self.store, self.dry_run)

    def finish(self) -> PurgeReport:
        deleter = self.media.deleter
        self.report.media, self.report.media_left = deleter.deleted, len(deleter.left)
        if not self.dry_run and (self.report.sessions or self.report.messages or self.report.media):
            empty_log(self.store)
        deleter.warn()
        return self.report

    def take(self, owner: Store, session_id: int, due: Condition, *trash: Condition) -> None:
        """Delete a session, or only its `trash`, if it is still `due`."""
        try:
            (self._count if self.dry_run else self._delete)(owner, session_id, due, *trash)
        except ReferencedError:
            rows = owner.read(
                lambda scope: [opened(scope, r) for r in scope.execute(_select(session_id))]
            )
            self.report.referenced += [to_session(row._mapping) for row in rows]

    def take_all(self, owner: Store) -> None:
        """Delete every session, and then those that were created meanwhile."""
        while True:
            before, self.report.referenced = self.report.sessions, []
            for session_id in session_ids(owner, true()):
                self.take(owner, session_id, true())
            if self.dry_run or self.report.sessions == before:
                return

    def _count(self, owner: Store, session_id: int, due: Condition, *trash: Condition) -> None:
        def rehearse(scope: Scope) -> None:
            _step(scope, None, session_id, due, *trash)
            check_deferred(scope)
            raise _Rehearsed

        if self.may_be_refused:  # Only the database knows where its keys and cascades lead.
            with suppress(_Rehearsed):
                owner.write(rehearse)
        self.report.sessions += not trash
        self.report.messages += owner.read(count, session_id, *trash)
        self.media.rehearse(owner, session_id, *trash)

    def _delete(self, owner: Store, session_id: int, due: Condition, *trash: Condition) -> None:
        size = None if self.batch_size is None or self.may_be_refused else self.batch_size
        while done := owner.write(_step, size, session_id, due, *trash):
            count, unused = done
            self.report.messages += count
            self.media.deleter.delete(owner.owner, unused)
            if size is None or count < size:
                self.report.sessions += not trash
                return


def finish_purges(store: Store) -> None:
    """Delete the rest of the owner's sessions whose purge was killed."""
    job, begun = _Purge(store, False, BATCH_SIZE), sessions.c.deleted_at == PURGING
    for session_id in session_ids(store, begun):
        job.take(store, session_id, begun)
        job.media.deleter.warn()


def remove_session(scope: Scope, session_id: int) -> None:
    """Delete a session within this transaction, which a host's foreign key may then fail."""
    if done := _step(scope, None, session_id, true()):
        delete_later(scope, done[1])


def _step(
    scope: Scope, size: int | None, session_id: int, due: Condition, *trash: Condition
) -> tuple[int, list[Blob]] | None:
    """Delete `size` messages or all, and the session after its last. None if it is not due.

    Returns how many messages went, and the media that went with them.
    """
    claim = {"version": sessions.c.version} if trash else {"deleted_at": PURGING, "key": None}
    this_session = in_session(sessions, session_id)
    if not scope.execute(sessions.update().where(this_session, due).values(claim)).rowcount:
        return None
    row = scope.execute(current_read(scope, _select(session_id))).one()
    with overwriting(scope):
        count, unused = remove(scope, row, size, *trash)
        if not trash and (size is None or count < size):
            ledger.remember_runs(scope, session_id)
            for table in (*SESSION_TABLES, sessions):
                scope.execute(table.delete().where(in_session(table, session_id)))
    return count, unused


def _select(session_id: int) -> Select[Any]:
    return select(sessions).where(in_session(sessions, session_id))


def _ago(age: timedelta) -> int:
    return now_ms() - age // timedelta(milliseconds=1)


# Messages go at a cost that follows their number, not the session's length.


def may_have(dialect: Dialect, trash: Condition) -> Condition:
    """The sessions that have such deleted messages, and on MariaDB those that have any."""
    if not isinstance(dialect, MySQL):
        return session_has(trash)
    # In a correlated subquery it seeks no range, but it does start from an index's end.
    latest = select(_c.deleted_at).where(of_session(sessions.c.session_id))
    latest = latest.order_by(_c.session_id.desc(), _c.deleted_at.desc())  # Or MySQL would sort.
    latest = forcing_index(latest, messages, "messages_state")
    return latest.limit(1).scalar_subquery() > 0


def remove(
    scope: Scope, row: SessionRow, size: int | None, *trash: Condition
) -> tuple[int, list[Blob]]:
    """Delete `size` rows or all. Without `trash`, the session must follow."""
    doomed, unused = _doomed(scope, row, size, *trash), []
    if len(chunks := in_chunks(doomed)) > 1:
        lock_media(scope, row.session_id)
    for rows in chunks:
        ids = [found.message_id for found in rows]
        if any(found.status == "streaming" for found in rows):
            remove_batches(scope, row.session_id, ids)
        if any(found.media_bytes for found in rows):
            unused += release_media(scope, row.session_id, ids)
        for table in (messages, search_terms) if row.indexed else (messages,):
            _delete(scope, table, row.session_id, ids)
    return len(doomed), unused


def _doomed(scope: Scope, row: SessionRow, size: int | None, *trash: Condition) -> Sequence[Any]:
    query = select(*_c["message_id", "position", "status", "media_bytes"])
    query = current_read(scope, query.where(of_session(row.session_id), *trash))
    if trash:
        query = forcing_index(query, messages, "messages_state")
    elif size and row.last_position >= size:
        # `last_position` marks how far the purge has come, or each batch would pass the dead rows.
        last = query.where(_c.position <= row.last_position).order_by(*NEWEST_FIRST)
        if len(rows := scope.execute(last.limit(PAGE_SIZE), size=size).all()) == size:
            put_columns(scope, row, {"last_position": rows[-1].position})
            return rows
    return scope.execute(query.limit(size)).all()


def _delete(scope: Scope, table: Table, session_id: int, ids: list[int]) -> None:
    statement = table.delete().where(in_session(table, session_id))
    if not isinstance(scope.dialect, Postgres):
        # Where the list is a good part of the session, MySQL would read all of that, or the table.
        index = f"{PREFIX}messages_id" if table is messages else "`PRIMARY`"
        statement = statement.prefix_with(f"/*+ INDEX({table.name} {index}) */", dialect="mysql")
        scope.execute(statement.where(table.c.message_id.in_(ids)))
        return
    # Taking the session for short, its planner would read all of it rather than look up a list.
    statement = statement.where(table.c.message_id.between(bindparam("low"), bindparam("high")))
    runs = [
        [n for _, n in run] for _, run in groupby(enumerate(sorted(ids)), lambda p: p[1] - p[0])
    ]
    ranges = [{"of_owner": scope.owner, "low": run[0], "high": run[-1]} for run in runs]
    scope.execute_each(statement, ranges)


# SQLite keeps what is deleted in its free pages and in its log, unless it is told otherwise.


def write_for_good(store: Store, work: Callable[[Scope], R]) -> R:
    """Run a write, and leave nothing of what it removes in SQLite's files or full-text index."""

    def write(scope: Scope) -> R:
        with overwriting(scope):
            result = work(scope)
            if scope.dialect.single_writer and scope.has_table(search_terms.name):
                scope.dialect.forget_deleted_terms(scope)
        if store.joined and scope.after_commit:
            _warn("unused media files stay in the object store until a purge after the commit")
        return result

    result = store.write(write)
    if not any(empty_log(store) for _ in range(3)):
        _warn("a long transaction keeps the deleted text in SQLite's -wal file; call this again")
    return result


@contextmanager
def pragma(scope: Scope, name: str, value: int) -> Iterator[None]:
    """Change a setting for the block alone, since the connection may be the host's."""
    run = scope.connection.exec_driver_sql
    before = run(f"PRAGMA {name}").scalar_one()
    run(f"PRAGMA {name} = {value}").close()
    try:
        yield
    finally:
        if not scope.connection.invalidated:
            run(f"PRAGMA {name} = {_SPELLED.get((name, before), before)}").close()


_SPELLED = {("secure_delete", 2): "FAST"}  # Given as a number, it would mean ON.


def overwriting(scope: Scope) -> AbstractContextManager[None]:
    return pragma(scope, "secure_delete", 1) if scope.dialect.single_writer else nullcontext()


def empty_log(store: Store) -> bool:
    """False if another transaction was in the way. In the host's own, this is left to the host."""

    def checkpoint(scope: Scope) -> bool:
        with pragma(scope, "busy_timeout", LOG_WAIT_MS):  # Writers wait as long.
            return not scope.execute(text("PRAGMA wal_checkpoint(TRUNCATE)")).one()[0]

    return bool(store.joined) or not store.database.dialect.single_writer or store.read(checkpoint)


def _warn(problem: str) -> None:
    warnings.warn(problem, ChatLedgerWarning, stacklevel=1)


# The foreign keys with which a host's tables refer to ours.

_POSTGRES = """SELECT nspname, relname FROM pg_constraint JOIN pg_class ON pg_class.oid = conrelid
    JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE contype = 'f' AND confrelid IN (to_regclass(:sessions), to_regclass(:messages))"""
_SQLITE = """SELECT NULL, host.name
    FROM sqlite_master AS host, pragma_foreign_key_list(host.name) AS link
    WHERE host.type = 'table' AND lower(link."table") IN (:sessions, :messages)"""
# This shows only the tables on which the user has some privilege.
_MYSQL = """SELECT table_schema, table_name FROM information_schema.key_column_usage
    WHERE referenced_table_schema = COALESCE(:place, DATABASE())
    AND referenced_table_name IN (:sessions, :messages)"""


def host_refers(scope: Scope) -> bool:
    """Whether a table that is not ours has a foreign key to the sessions or the messages."""
    return bool(_host_tables(scope))


def is_referred_to(scope: Scope, session_id: int) -> bool:
    """Whether a host's row refers to this session or its messages, even by a key that cascades.

    The answer holds until this transaction ends.
    """
    hosts, values = _host_tables(scope), {"owner": OWNER, "session_id": session_id}
    if hosts:  # These locks wait for the host's inserts, as a session's usual lock does not.
        for ours in sessions, messages:
            lock = select(ours.c.session_id).where(in_session(ours, session_id)).with_for_update()
            scope.scalars(
                forcing_index(lock, messages, "messages_id") if ours is messages else lock
            )
    for place, name in hosts:
        for key in inspect(scope.connection).get_foreign_keys(name, place):
            if key["referred_table"].lower() in (sessions.name, messages.name):
                referred = map(str.lower, key["referred_columns"] or values)
                pairs = zip(key["constrained_columns"], referred, strict=False)
                same = [column(theirs) == values[to] for theirs, to in pairs if to in values]
                query = select(1).select_from(TableClause(name, schema=place)).where(*same).limit(1)
                if scope.dialect.stale_snapshots:  # A shared lock needs no right but SELECT.
                    query = query.with_for_update(read=True)
                if scope.scalars(query):
                    return True
    return False


def _host_tables(scope: Scope) -> set[tuple[str | None, str]]:
    dialect = scope.connection.dialect.name
    query = text({"postgresql": _POSTGRES, "sqlite": _SQLITE}.get(dialect, _MYSQL))
    spell = scope.quoted if dialect == "postgresql" else str
    names = {"sessions": spell(sessions.name), "messages": spell(messages.name)}
    tables = scope.execute(query, place=scope.schema, **names).all()
    return {(place, name) for place, name in tables if not name.startswith(PREFIX)}


def check_deferred(scope: Scope) -> None:
    """Check now the keys that would wait for a commit. Only for work that is then rolled back."""
    if scope.connection.dialect.name == "postgresql":
        scope.connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
