"""State: named values that an application or a framework keeps with a session, or with an owner.

A stored value starts with a byte that says its kind.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from pydantic_core import from_json, to_json
from sqlalchemy import BigInteger, Executable, Insert, Select, bindparam, func, select, text

from chatledger.db.keys import required
from chatledger.db.schema import sessions, state
from chatledger.db.scope import (
    Dialect,
    Scope,
    in_chunks,
    in_session,
    now_ms,
    owned,
    plain_sql,
    refuse_without_keys,
)
from chatledger.errors import InvalidInputError
from chatledger.formats.checkpoints import PREFIX
from chatledger.models.messages import MAX_INT64, Int64, Key, Owner
from chatledger.store.conditions import PAGE_SIZE, live_session_id, starts_with
from chatledger.store.methods import BaseRepository, Id, SessionRef, StateValue, operation, reads
from chatledger.store.sessions import (
    check_version,
    current_read,
    find_session,
    lock_session,
    put_columns,
)

OF_OWNER = 0  # The session id under which an owner's own state is kept.
_BYTES, _JSON, SEALED_VALUE = b"b", b"j", b"e"
_IN_ONE_STATEMENT = 16


def state_bytes(values: Mapping[str, Any]) -> int:
    sizes = (len(v if isinstance(v, bytes) else to_json(v)) for v in values.values())
    return sum(sizes) + sum(map(len, values))


def encode_value(scope: Scope, value: Any) -> bytes:
    plain = _BYTES + value if isinstance(value, bytes) else _JSON + to_json(value)
    keyring = scope.settings.keyring
    return SEALED_VALUE + keyring.seal(scope.owner, "state", plain) if keyring else plain


def decode_value(scope: Scope, stored: bytes) -> Any:
    if not stored.startswith((_BYTES, _JSON)):
        stored = required(scope.settings.keyring).open(scope.owner, "state", stored[1:])
    return stored[1:] if stored.startswith(_BYTES) else from_json(stored[1:])


@cache
def _upsert(dialect: Dialect, replace: bool) -> Insert:
    return dialect.upsert(state, *["value"] * replace)


def put_state(
    scope: Scope, session_id: int, values: Mapping[str, Any], replace: bool = True
) -> None:
    if session_id == OF_OWNER and not scope.settings.keyring:  # No session's lock has checked it.
        refuse_without_keys(scope)
    for gone in in_chunks([name for name, value in values.items() if value is None and replace]):
        scope.execute(state.delete().where(in_session(state, session_id), state.c.name.in_(gone)))
    # In one order, so that two writers of an owner's state cannot deadlock.
    rows = [
        {
            "owner": scope.owner,
            "session_id": session_id,
            "name": name,
            "value": encode_value(scope, value),
        }
        for name, value in sorted(values.items())
        if value is not None
    ]
    if rows:
        scope.dialect.check_size(scope, {"value": [row["value"] for row in rows]})
        scope.execute_each(_upsert(scope.dialect, replace), rows)


def fits_one_statement(dialect: Dialect, values: Mapping[str, Any]) -> bool:
    """Whether `upsert_sql` can store these. One round trip takes half the time of a transaction."""
    few = len(values) <= _IN_ONE_STATEMENT and all(value is not None for value in values.values())
    return dialect.appends_in_one_statement and few


def upsert_sql(table: str, count: int, source: str) -> str:
    """PostgreSQL that stores `upsert_parameters` with the session that the query `source` gives."""
    rows = (f"(CAST(:name_{n} AS VARCHAR), CAST(:value_{n} AS BYTEA))" for n in range(count))
    return f"""INSERT INTO {table} (owner, session_id, name, value)
        SELECT CAST(:of_owner AS VARCHAR), {source}.session_id, given.name, given.value
        FROM {source}, (VALUES {", ".join(rows)}) AS given (name, value)
        ON CONFLICT (owner, session_id, name) DO UPDATE SET value = excluded.value"""


def upsert_parameters(scope: Scope, values: Mapping[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for number, (name, value) in enumerate(values.items()):
        parameters |= {f"name_{number}": name, f"value_{number}": encode_value(scope, value)}
    return parameters


def put_in_one_statement(
    scope: Scope, session: int | str, values: Mapping[str, Any], expected_version: int | None
) -> bool:
    """False, with nothing stored, if the session or its version is not as expected."""
    tables = scope.quoted(sessions.name), scope.quoted(state.name)
    statement = _locking_upsert(*tables, isinstance(session, str), len(values), plain_sql(scope))
    given = upsert_parameters(scope, values) | {"now": now_ms()}
    return (
        scope.execute(statement, session=session, expected=expected_version, **given).rowcount > 0
    )


@lru_cache(256)
def _locking_upsert(
    sessions_table: str, table: str, by_key: bool, count: int, guard: str
) -> Executable:
    return text(f"""WITH locked AS (
        UPDATE {sessions_table} SET written_at = :now
        WHERE owner = CAST(:of_owner AS VARCHAR) AND {"key" if by_key else "session_id"} = :session
            AND deleted_at + 0 = 0 AND version = COALESCE(CAST(:expected AS BIGINT), version)
            {guard}
        RETURNING session_id
    ) {upsert_sql(table, count, "locked")}""")


def read_state(
    scope: Scope,
    session: int | str,
    names: Sequence[str] = (),
    prefix: str | None = None,
    before: str | None = None,
    last: int | None = None,
    version: int | None = None,
    *,
    always: bool = False,
    locked: bool = False,
) -> dict[str, Any]:
    """Of `OF_OWNER` or a session. Unless `always`, one deleted or at another `version` has none."""
    by_key = None if always or session == OF_OWNER else isinstance(session, str)
    query = current_read(scope, _reading(by_key, bool(names), prefix, before is not None), locked)
    size = MAX_INT64 if last is None else last
    given = {"session": session, "before": before, "size": size, "expected": version}
    rows: list[Any] = []
    for batch in in_chunks(sorted(set(names), reverse=True)) or [[]]:
        rows += scope.execute(query, names=batch, **given).all()
    return {name: decode_value(scope, value) for name, value in reversed(rows[:size])}


@lru_cache(256)
def _reading(by_key: bool | None, named: bool, prefix: str | None, bounded: bool) -> Select[Any]:
    name = state.c.name
    session_id: Any = bindparam("session", type_=BigInteger)
    if by_key is not None:
        expected = func.coalesce(bindparam("expected", type_=BigInteger), sessions.c.version)
        session_id = live_session_id(by_key).where(sessions.c.version == expected)
    query = select(name, state.c.value).where(in_session(state, session_id))
    if named:
        query = query.where(name.in_(bindparam("names")))
    if prefix:
        query = query.where(starts_with(name, prefix))
    if bounded:
        query = query.where(name < bindparam("before"))
    return query.order_by(name.desc()).limit(PAGE_SIZE)


def is_thread(scope: Scope, session_id: int) -> bool:
    """Whether LangGraph's saver keeps a thread in this locked session."""
    query = select(state.c.name).where(
        in_session(state, session_id), starts_with(state.c.name, PREFIX)
    )
    return bool(scope.scalars(current_read(scope, query.limit(1))))


class StateMethods(BaseRepository):
    @operation
    def set_state(
        self,
        session: SessionRef | None,
        values: Mapping[Key, StateValue],
        *,
        replace: bool = True,
        expected_version: Int64 | None = None,
    ) -> None:
        """Keep named values with a session or, if `session` is None, with the owner.

        A value is JSON or bytes, and None deletes it. Without `replace`, a name that has a value
        keeps it. The session is no longer idle, but its version and its place in the listing stay
        as they are.
        """
        store = self._store
        _check_versioned(session, expected_version)
        store.database.settings.check_bytes(state_bytes(values), "this state")
        if session and values and replace and fits_one_statement(store.database.dialect, values):
            given = session, values, expected_version
            if store.write_statement(lambda scope: put_in_one_statement(scope, *given)):
                return
        store.write(_locking_first, session, values, replace, expected_version)

    @reads
    def get_state(
        self,
        session: SessionRef | None,
        *names: Key,
        prefix: Owner | None = None,
        before: Owner | None = None,
        last: Int64 | None = None,
        expected_version: Int64 | None = None,
    ) -> dict[str, Any]:
        """The values that `set_state` kept, in the order of their names: all, or those of `names`.

        `prefix` keeps the names that start with it, `before` those that sort ahead of it, and
        `last` the highest so many. `expected_version` lets a caller that remembers messages learn,
        by a `ConflictError`, that they have changed.
        """
        _check_versioned(session, expected_version)
        found = read_state(
            self._scope, session or OF_OWNER, names, prefix, before, last, expected_version
        )
        if session and not found:
            check_version(find_session(self._scope, session), expected_version)
        return found

    @reads
    def get_states(self, ids: Sequence[Id], *, prefix: Owner = "") -> dict[int, dict[str, Any]]:
        """`get_state` for many sessions at once, by their ids. One without any is left out."""
        scope, found = self._scope, defaultdict[int, dict[str, Any]](dict)
        is_live = select(sessions.c.session_id).where(
            in_session(sessions, state.c.session_id), sessions.c.deleted_at == 0
        )
        query = select(state.c.session_id, state.c.name, state.c.value).order_by(state.c.name)
        query = query.where(owned(state), is_live.exists())
        query = query.where(starts_with(state.c.name, prefix)) if prefix else query
        for batch in in_chunks(sorted(set(ids))):
            for of, name, value in scope.execute(query.where(state.c.session_id.in_(batch))):
                found[of][name] = decode_value(scope, value)
        return dict(found)


def _check_versioned(session: int | str | None, expected_version: int | None) -> None:
    if session is None and expected_version is not None:
        raise InvalidInputError("expected_version: only a session has a version, not an owner")


def _locking_first(
    scope: Scope,
    session: int | str | None,
    values: Mapping[str, Any],
    replace: bool,
    expected_version: int | None,
) -> None:
    if row := lock_session(scope, session, expected_version) if session else None:
        put_columns(scope, row, {"written_at": now_ms()})
    put_state(scope, row.session_id if row else OF_OWNER, values, replace)
