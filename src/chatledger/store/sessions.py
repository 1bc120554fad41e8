"""Sessions: creating, finding and changing them. Every write to one starts by locking its row."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

from pydantic_core import to_json
from sqlalchemy import ColumnElement, Row, Select, Update, and_, bindparam, literal_column, select

from chatledger.db.keys import HEADER_BYTES, Sealer
from chatledger.db.schema import dump_json, escape, sessions
from chatledger.db.scope import (
    IS_PLAIN,
    Scope,
    in_session,
    now_ms,
    now_us,
    owned,
    refuse_without_keys,
    sealer_of,
)
from chatledger.db.store import Store
from chatledger.errors import ConflictError, InvalidInputError, NotFoundError
from chatledger.models import Session
from chatledger.models.messages import Int64, JsonObject, Key, Text, trusted
from chatledger.store.methods import BaseRepository, SessionRef, operation, reads, writes
from chatledger.store.storage import MARK

SessionRow = Row[*tuple[Any, ...]]

ZERO: ColumnElement[int] = literal_column("0")
# The `deleted_at` of a session whose purge has begun: it can be neither read nor restored.
PURGING = -1
_FIELDS = tuple(Session.model_fields)
# The adapters list sessions by this metadata. `MARK` counts only where it comes first.
_LABELS = MARK, "adk_app", "adk_memory", "adk_user", "claude_project", "pydantic_ai_scope"


def opened(scope: Scope, row: SessionRow) -> SessionRow:
    """A session's row with its title and extras readable. `header` says what had sealed them."""
    if not isinstance(row.extras, list):
        return row
    columns = {**row._mapping, **Sealer(scope.settings.keyring, row.owner).read_session(row.extras)}
    header = str(row.extras[0])[:HEADER_BYTES]
    return cast("SessionRow", SimpleNamespace(**columns, _mapping=columns, header=header))


def to_session(columns: Mapping[Any, Any]) -> Session:
    return trusted(Session, {name: columns[name] for name in _FIELDS})


def is_session(by_key: bool, include_deleted: bool = False) -> ColumnElement[bool]:
    """The session that the parameter `session` names."""
    name = sessions.c.key if by_key else sessions.c.session_id
    # Adding 0 keeps a planner with no statistics from preferring the index of recent sessions.
    deleted_at = sessions.c.deleted_at + ZERO
    visible = deleted_at >= ZERO if include_deleted else deleted_at == ZERO
    return and_(owned(sessions), name == bindparam("session"), visible)


@cache
def _select(by_key: bool, include_deleted: bool, is_plain: bool, locking: bool) -> Select[Any]:
    query = select(sessions).where(is_session(by_key, include_deleted), *[IS_PLAIN] * is_plain)
    return query.with_for_update(key_share=True) if locking else query


@cache
def _claim(by_key: bool, include_deleted: bool, is_plain: bool) -> Update:
    statement = sessions.update().where(is_session(by_key, include_deleted), *[IS_PLAIN] * is_plain)
    return statement.values(version=sessions.c.version).returning(sessions)


def find_session(scope: Scope, session: int | str, *, include_deleted: bool = False) -> SessionRow:
    query = _select(isinstance(session, str), include_deleted, False, False)
    return _found(scope, scope.execute(query, session=session).first(), session)


def read_session(scope: Scope, session: int | str, *, include_deleted: bool = False) -> Session:
    return to_session(find_session(scope, session, include_deleted=include_deleted)._mapping)


def lock_session(
    scope: Scope,
    session: int | str,
    expected_version: int | None = None,
    *,
    include_deleted: bool = False,
) -> SessionRow:
    """The session's latest row, which nobody else can write until this transaction ends."""
    shape = isinstance(session, str), include_deleted, not scope.settings.keyring
    statement = _claim(*shape) if scope.dialect.single_writer else _select(*shape, True)
    if (
        not (found := scope.execute(statement, session=session).first())
        and not scope.settings.keyring
    ):
        refuse_without_keys(scope)
    row = _found(scope, found, session)
    check_version(row, expected_version)
    return row


def current_read(scope: Scope, query: Select[Any], locked: bool = True) -> Select[Any]:
    """`query`, made to see all that was committed before the session's lock was won."""
    return query.with_for_update() if locked and scope.dialect.stale_snapshots else query


def check_version(row: SessionRow, expected_version: int | None) -> None:
    if expected_version is not None and row.version != expected_version:
        raise ConflictError(f"the session is at version {row.version}, not {expected_version}")


def record_write(
    scope: Scope, row: SessionRow, *, edited: bool = False, quiet: bool = False, **values: Any
) -> dict[str, Any]:
    """Record a write to a locked session, and return its columns as they now are.

    `edited` says that the active history changed other than at its end. After a `quiet` write the
    session keeps its place in the listing. A write that only adds to the end passes the row's
    `edition`, so that caches keep what they hold.
    """
    now = now_us()
    times = {} if quiet else {"updated_at": now // 1000, "activity": now}
    marks = {"version": row.version + 1, "edition": new_id(), "written_at": now // 1000}
    values = marks | times | values
    if edited:
        values |= {"edited_through": row.last_position, "edition": new_id()}
    put_columns(scope, row, values)
    return {**row._mapping, **values}


def renew_edition(scope: Scope, row: SessionRow) -> None:
    """For rows that say the same but are stored otherwise: a cache holds their sizes too."""
    put_columns(scope, row, {"edition": new_id()})


def put_columns(scope: Scope, row: SessionRow, columns: dict[str, Any]) -> None:
    """Set a locked session's columns without counting that as a write."""
    if scope.settings.keyring and ("title" in columns or "extras" in columns):
        both = columns.get("title", row.title), columns.get("extras", row.extras)
        columns = columns | sealer_of(scope).write_session(*both)
    scope.execute(_TOUCH, session=row.session_id, **columns)


_TOUCH = sessions.update().where(in_session(sessions, bindparam("session")))


def _found(scope: Scope, row: SessionRow | None, session: int | str) -> SessionRow:
    if row is None:
        raise NotFoundError(f"there is no session {session!r}")
    return opened(scope, row)


def new_id() -> int:
    """Random, so never handed out twice; far enough below 2**53 to count messages up from."""
    return 2**48 + secrets.randbits(52)


def insert_session(scope: Scope, session: Session, **counters: int) -> SessionRow:
    """Store `session`, assigning the id and times that are 0, and return its row, locked."""
    values = _new_row(scope, session) | counters
    try:
        scope.execute(scope.dialect.upsert(sessions), **values)
        row = lock_session(scope, values["session_id"], include_deleted=True)
        if row.last_message_id == values["last_message_id"]:  # Random, so the row is ours.
            return row
        raise ConflictError(f"there already is a session {row.session_id}")
    except NotFoundError:
        raise ConflictError(f"there already is a session with the key {session.key!r}") from None


def check_size(scope: Scope, values: Mapping[str, Any]) -> None:
    """Refuse values for a session's columns that the server would answer by hanging up."""
    texts = {name: escape(values.get(name, "")) for name in ("title", "model")}
    objects = {name: dump_json(values.get(name)) for name in ("metadata", "extras")}
    if scope.settings.keyring:
        both = values.get("title", ""), values.get("extras", {})
        texts["title"], objects["extras"] = (
            "",
            dump_json(sealer_of(scope).write_session(*both)["extras"]),
        )
    scope.dialect.check_size(scope, {name: [text] for name, text in (texts | objects).items()})


def _new_row(scope: Scope, session: Session) -> dict[str, Any]:
    check_size(scope, vars(session))
    now = session.updated_at * 1000 or now_us()
    return {
        **vars(session),
        **sealer_of(scope).write_session(session.title, session.extras),
        "owner": scope.owner,
        "session_id": session.session_id or new_id(),
        "created_at": session.created_at or now // 1000,
        "updated_at": now // 1000,
        "activity": min(now, 2**63 - 1),
        "written_at": now_ms(),
        "last_position": 0,
        "last_message_id": new_id(),
        "compacted_at": 0,
        "edited_through": 0,
        "edition": new_id(),
        "indexed": False,
    }


class SessionMethods(BaseRepository):
    @writes
    def create_session(
        self,
        session_id: Int64 | None = None,
        *,
        key: Key | None = None,
        title: Text = "",
        provider: Int64 = 0,
        model: Text = "",
        metadata: JsonObject | None = None,
    ) -> Session:
        """Start a session. An id or key that this owner already has raises `ConflictError`."""
        session = Session(
            session_id=session_id or 0,
            key=key,
            title=title,
            provider=provider,
            model=model,
            metadata=metadata or {},
        )
        self._scope.settings.check_bytes(len(to_json([title, model, metadata])), "this session")
        return to_session(insert_session(self._scope, session)._mapping)

    @operation
    def get_or_create_session(
        self,
        key: Key,
        *,
        title: Text = "",
        provider: Int64 = 0,
        model: Text = "",
        metadata: JsonObject | None = None,
    ) -> Session:
        """The session with this key; the other arguments apply only if it has to be created.

        A soft-deleted session still holds its key: that raises `ConflictError`.
        """
        with suppress(NotFoundError):
            return self._store.read(read_session, key)
        wanted = Session(
            key=key, title=title, provider=provider, model=model, metadata=metadata or {}
        )

        def create(scope: Scope) -> Session:
            scope.settings.check_bytes(len(to_json([title, model, metadata])), "this session")
            scope.execute(scope.dialect.upsert(sessions), **_new_row(scope, wanted))
            row = lock_session(scope, key, include_deleted=True)
            if row.deleted_at:
                raise ConflictError(f"session {key!r} is deleted; restore or purge it first")
            return to_session(row._mapping)

        return self._store.write(create)

    @reads
    def get_session(self, session: SessionRef, *, include_deleted: bool = False) -> Session:
        """The session with this id (an int) or key (a str)."""
        return read_session(self._scope, session, include_deleted=include_deleted)

    @reads
    def _get_edition(self, session: SessionRef) -> tuple[Session, int]:
        row = find_session(self._scope, session)
        return to_session(row._mapping), row.edition

    @writes
    def update_session(
        self,
        session: SessionRef,
        *,
        key: Key | None = None,
        title: Text | None = None,
        provider: Int64 | None = None,
        model: Text | None = None,
        metadata: JsonObject | None = None,
        merge_metadata: JsonObject | None = None,
        touch: bool = True,
        expected_version: Int64 | None = None,
    ) -> Session:
        """Change the fields that are given.

        `metadata` is replaced whole. `merge_metadata` sets only the keys that it names, atomically,
        and None deletes one. Neither removes the keys by which an adapter lists the session.

        With `touch=False` the session keeps its `updated_at`, and so its place in the listing. Its
        version still rises, and it is no longer idle.
        """
        scope = self._scope
        given = {"key": key, "title": title, "provider": provider, "model": model}
        changes: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        }
        row = lock_session(scope, session, expected_version)
        if (metadata := new_metadata(row.metadata, metadata, merge_metadata)) is not None:
            labels = {name: row.metadata[name] for name in _LABELS if name in row.metadata}
            changes["metadata"] = labels | metadata
        scope.settings.check_bytes(len(to_json(changes)), "this session")
        check_size(scope, changes)
        return to_session(record_write(scope, row, quiet=not touch, **changes))

    @writes
    def delete_session(self, session: SessionRef) -> Session:
        """Hide a session until it is restored or purged. Deleting it again changes nothing."""
        row = lock_session(self._scope, session, include_deleted=True)
        return to_session(
            row._mapping if row.deleted_at else record_write(self._scope, row, deleted_at=now_ms())
        )

    @writes
    def restore_session(self, session: SessionRef) -> Session:
        """Undo `delete_session`."""
        row = lock_session(self._scope, session, include_deleted=True)
        return to_session(
            record_write(self._scope, row, deleted_at=0) if row.deleted_at else row._mapping
        )


def new_metadata(
    stored: dict[str, Any], whole: dict[str, Any] | None, merge: dict[str, Any] | None
) -> dict[str, Any] | None:
    """What an update's `metadata` and `merge_metadata` leave, or None if it has neither."""
    if merge is None:
        return whole
    if whole is not None:
        raise InvalidInputError("give `metadata` or `merge_metadata`, not both")
    return {k: v for k, v in (stored | merge).items() if v is not None or k not in merge}


def require_whose(store: Store, all_owners: bool) -> None:
    """Refuse a job on the whole repository that would cover the owner "" and pass over others."""
    if all_owners or store.is_owner_view:
        return
    if any(other.owner for other in store.each_owner(all_owners=True)):
        raise InvalidInputError(
            "the database has other owners; say whose data is meant, by `all_owners` or `for_owner`"
        )


def session_ids(store: Store, condition: ColumnElement[bool]) -> Iterator[int]:
    """The ids of this owner's sessions that meet `condition`, read a page at a time."""
    ids = sessions.c.session_id
    query = select(ids).where(owned(sessions), condition).order_by(ids).limit(1000)
    last = 0
    while page := store.read(Scope.scalars, query.where(ids > last)):
        yield from page
        last = page[-1]


def oldest_first(scope: Scope, all_owners: bool, include_deleted: bool) -> list[tuple[Any, ...]]:
    """The owner, id and `created_at` of each session, but for those whose purge has begun.

    It is one statement, so that a session which is being moved is listed once.
    """
    c = sessions.c
    visible = c.deleted_at >= 0 if include_deleted else c.deleted_at == 0
    query = select(c.owner, c.session_id, c.created_at).where(visible)
    query = query if all_owners else query.where(owned(sessions))
    ordered = query.order_by(c.owner, c.created_at, c.activity, c.session_id)
    return list(map(tuple, scope.execute(ordered)))
