"""Appending: giving new messages their positions, ids and costs, and storing them.

The usual case takes the fewest statements; any doubt falls to the careful path.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

from sqlalchemy import BigInteger, Executable, Select, Update, bindparam, func, select, text

from chatledger.db import postgres
from chatledger.db.keys import Sealer
from chatledger.db.schema import Columns, forcing_index, sessions, spend
from chatledger.db.schema import messages as table
from chatledger.db.schema import state as state_table
from chatledger.db.scope import IS_PLAIN, Scope, Settings, now_ms, now_us, plain_sql
from chatledger.db.store import Store
from chatledger.errors import ConflictError, InvalidInputError, LimitError
from chatledger.models import Message, Run
from chatledger.models.media import SHORTEST
from chatledger.models.messages import MAX_INT64, Int64, Key, has_references, trusted
from chatledger.store import ledger
from chatledger.store.conditions import of_session
from chatledger.store.media import hold_media, with_media
from chatledger.store.methods import BaseRepository, Draft, SessionRef, StateValue, operation
from chatledger.store.rows import BATCH_BYTES, fetch_by_name, inline_bytes, insert, to_columns
from chatledger.store.sessions import (
    SessionRow,
    check_version,
    find_session,
    is_session,
    lock_session,
    record_write,
)
from chatledger.store.state import (
    fits_one_statement,
    put_state,
    state_bytes,
    upsert_parameters,
    upsert_sql,
)


class AppendMethods(BaseRepository):
    @operation
    def append(
        self,
        session: SessionRef,
        *messages: Draft,
        state: Mapping[Key, StateValue] | None = None,
        run: Run | None = None,
        expected_version: Int64 | None = None,
    ) -> list[Message]:
        """Add messages to the end of a session, all or none, and return them as stored.

        A message whose id or key is already stored with the same body is returned, not added, even
        if `expected_version` is stale by now. With another body it raises `ConflictError`.

        `state` is set, as by `set_state`, in the same transaction, unless every message is a
        repeat. Past the repository's `max_append_messages` or `max_append_bytes` it raises
        `LimitError`.
        `run` is the run of this session, from `record_run`, that the messages belong to.

        Each new reply counts in `usage`, unless it is a `Message` that is `inherited`.
        """
        store = self._store
        drafts = cast("Sequence[Message]", messages)
        settings = store.database.settings
        if run:
            named = (
                session
                if isinstance(session, int)
                else store.read(find_session, session).session_id
            )
            if (run.owner, run.session_id) != (store.owner, named):
                raise InvalidInputError("run: it belongs to another session")
        for draft in drafts if run else ():
            vars(draft).update(place_in(run))
        sizes = sizes_within_limits(settings, drafts, state)
        given = session, drafts, expected_version, state, run.name if run else ""
        if drafts and _is_usual(settings, drafts, sizes):
            with suppress(ConflictError):
                if stored := append_at_once(store, *given):
                    return stored
        return store.write(append_carefully, *given)


def place_in(run: Any) -> dict[str, int]:
    """The fields of a run's messages. A sub-agent's are aside, on a line of their own."""
    return {"run_id": run.run_id, "line": run.parent_id and run.run_id}


def sizes_within_limits(
    settings: Settings, drafts: Sequence[Message], state: Mapping[str, Any] | None
) -> list[int]:
    if len(drafts) > settings.max_append_messages:
        raise LimitError(
            f"this append has {len(drafts)} messages, and the limit is"
            f" {settings.max_append_messages}; append in several calls, or raise"
            " Repository(max_append_messages=...)"
        )
    sizes = list(map(inline_bytes, drafts))
    settings.check_bytes(sum(sizes) + (state_bytes(state) if state else 0), "this append")
    return sizes


def _is_usual(settings: Settings, drafts: Sequence[Message], sizes: list[int]) -> bool:
    """Whether the drafts go into their rows as they are, in one batch."""
    return not (
        sum(sizes) > BATCH_BYTES
        or (settings.moves_media and max(sizes) >= SHORTEST)
        or any(draft.compacted_at or has_references(draft) for draft in drafts)
        or any(map(ledger.needs_estimate, drafts))
    )


def append_carefully(
    scope: Scope,
    session: int | str,
    drafts: Sequence[Message],
    expected_version: int | None,
    state: Mapping[str, Any] | None,
    run_name: str = "",
) -> list[Message]:
    row = lock_session(scope, session)
    given = [name for draft in drafts for name in (draft.message_id, draft.key) if name]
    known = fetch_by_name(scope, row.session_id, given, locked=True)
    results, new = [], []
    for draft in stamped(scope, drafts, now_ms()):
        names = [name for name in (draft.message_id, draft.key) if name]
        twin = next((known[name] for name in names if name in known), None)
        if twin is None:
            known.update(dict.fromkeys(names, draft))
            new.append(draft)
        elif not _repeats(scope, draft, twin):
            raise ConflictError(f"message {names[0]!r} is already stored with another body")
        results.append(twin or draft)
    if new or (state and not drafts):
        check_version(row, expected_version)
        record_write(scope, row, edition=row.edition, **add_messages(scope, row, new))
        ledger.charge(scope, new, run_name)
        put_state(scope, row.session_id, state or {})
    return results


def _repeats(scope: Scope, draft: Message, twin: Message) -> bool:
    # Media is the same whether it is given by its id or whole.
    hold_media(scope, draft)
    draft, twin = with_media(scope, [draft, twin], locked=True)
    return (
        draft.message_id in (0, twin.message_id)
        and draft.key in (None, twin.key)
        and _body(draft) == _body(twin)
    )


def _body(message: Message) -> tuple[object, ...]:
    # A price may change between two attempts, and a row of release 0.1.0 has none of these.
    blank = {"finish_reason": "", "cache_write_tokens": 0, "cost": None, "breakdown": None}
    return message.model_copy(update=blank).to_model(), message.metadata


_HIGHEST_ID = select(func.max(table.c.message_id)).where(
    of_session(bindparam("session")),
    table.c.message_id.between(bindparam("low"), bindparam("high")),
)


class _Start(NamedTuple):
    """A session's counters just before the messages were added."""

    session_id: int
    last_position: int
    last_id: int


def append_at_once(
    store: Store,
    session: int | str,
    drafts: Sequence[Message],
    expected_version: int | None,
    state: Mapping[str, Any] | None,
    run_name: str = "",
) -> list[Message] | None:
    """Append without looking first. None if the session or its version is not as expected."""
    _stamp(drafts, store.owner, now_ms(), store.database.settings)
    sealer = Sealer(store.database.settings.keyring, store.owner)
    entries = [ledger.entry_for(call, run_name) for call in ledger.calls_in(drafts)]
    spent = ledger.as_columns(store.owner, entries) if entries else {}
    given, start = (session, drafts, to_columns(sealer, drafts), spent, expected_version), None
    if store.database.dialect.appends_in_one_statement and (
        not state or fits_one_statement(store.database.dialect, state)
    ):
        start = store.write_statement(lambda s: _in_one_statement(s, *given, state))
    start = start or store.write(_in_two_steps, *given, state)
    # Only now: after a rollback, the drafts must have no ids but the caller's.
    return _numbered(drafts, *start) if start else None


@lru_cache(256)
def _append_statement(
    sessions_table: str,
    messages_table: str,
    column: str,
    names: Sequence[str],
    more: str,
    guard: str,
) -> Executable:
    """Take a session's next positions and ids and insert the rows, in one round trip."""
    numbers = {
        "session_id": "counters.session_id",
        "message_id": "COALESCE(NULLIF({}, 0), counters.last_message_id + number)",
    }
    position = "counters.last_position + number"
    insert = postgres.insert_from_json(
        table, messages_table, names, "counters,", "rows", position=position, **numbers
    )
    count = "CAST(:count AS BIGINT)"
    return text(f"""WITH counters AS (
        UPDATE {sessions_table} SET version = version + 1, updated_at = :now, activity = :now_us,
            last_position = last_position + {count}, last_message_id = last_message_id + {count}
        WHERE owner = CAST(:of_owner AS VARCHAR) AND {column} = :session
            AND deleted_at + 0 = 0
            AND version = COALESCE(CAST(:expected AS BIGINT), version) {guard}
        RETURNING session_id, last_position - {count} AS last_position,
            last_message_id - {count} AS last_message_id
    ), inserted AS ({insert}){more}
    SELECT session_id, last_position, last_message_id FROM counters""").columns(
        *sessions.c["session_id", "last_position", "last_message_id"]
    )


@lru_cache(256)
def _charge_sql(spend_table: str, names: Sequence[str]) -> str:
    insert = postgres.insert_from_json(
        spend, spend_table, names, "counters,", "spent", session_id="counters.session_id"
    )
    return f", charged AS ({insert})"


def _in_one_statement(
    scope: Scope,
    session: int | str,
    drafts: Sequence[Message],
    columns: Columns,
    spent: Columns,
    expected_version: int | None,
    state: Mapping[str, Any] | None,
) -> _Start | None:
    state = state or {}
    kept = state and upsert_sql(scope.quoted(state_table.name), len(state), "counters")
    more = f", kept AS ({kept})" if state else ""
    statement = _append_statement(
        scope.quoted(sessions.name),
        scope.quoted(table.name),
        "key" if isinstance(session, str) else "session_id",
        tuple(columns),
        more + _charge_sql(scope.quoted(spend.name), tuple(spent)) if spent else more,
        plain_sql(scope),
    )
    reservation = _reservation(session, drafts, expected_version)
    if state:
        reservation |= upsert_parameters(scope, state)
    if spent:
        reservation["spent"] = postgres.as_json(spent)
    counters = scope.execute(statement, rows=postgres.as_json(columns), **reservation).first()
    return _Start(*counters) if counters else None


def _in_two_steps(
    scope: Scope,
    session: int | str,
    drafts: Sequence[Message],
    columns: Columns,
    spent: Columns,
    expected_version: int | None,
    state: Mapping[str, Any] | None,
) -> _Start | None:
    count, returns = len(drafts), scope.connection.dialect.update_returning
    reserve, read_back = _reserve(isinstance(session, str), returns, not scope.settings.keyring)
    reservation = _reservation(session, drafts, expected_version)
    if returns:
        found = scope.execute(reserve, **reservation).all()
    else:
        reserved = scope.execute(reserve, **reservation).rowcount
        found = scope.execute(read_back, session=session).all() if reserved else []
    if not found:
        return None
    [(session_id, last_position, last_id)] = found
    start = _Start(session_id, last_position - count, last_id - count)
    ids = enumerate(columns["message_id"], start.last_id + 1)
    numbers: Columns = {
        "session_id": [session_id] * count,
        "position": range(start.last_position + 1, last_position + 1),
        "message_id": [given or assigned for assigned, given in ids],
    }
    scope.dialect.insert(scope, table, columns | numbers)
    if spent:
        scope.dialect.insert(scope, spend, spent | {"session_id": [session_id] * len(spent["day"])})
    if state:
        put_state(scope, session_id, state)
    return start


def _reservation(
    session: int | str, drafts: Sequence[Message], expected_version: int | None
) -> dict[str, Any]:
    now = now_us()
    return {
        "session": session,
        "count": len(drafts),
        "expected": expected_version,
        "now": now // 1000,
        "now_us": now,
    }


@cache
def _reserve(by_key: bool, returns: bool, is_plain: bool) -> tuple[Update, Select[Any]]:
    c, count = sessions.c, bindparam("count", type_=BigInteger)
    counters = c.session_id, c.last_position, c.last_message_id
    expected = func.coalesce(bindparam("expected", type_=BigInteger), c.version)
    statement = sessions.update().where(
        is_session(by_key), c.version == expected, *[IS_PLAIN] * is_plain
    )
    if by_key:  # MariaDB would rather walk a small owner's sessions, and wait for each one's lock.
        statement = forcing_index(statement, sessions, "sessions_key")
    statement = statement.values(
        version=c.version + 1,
        updated_at=bindparam("now"),
        activity=bindparam("now_us"),
        last_position=c.last_position + count,
        last_message_id=c.last_message_id + count,
    )
    read_back = select(*counters).where(is_session(by_key))
    return statement.returning(*counters) if returns else statement, read_back


def add_messages(scope: Scope, row: SessionRow, new: Sequence[Message]) -> dict[str, Any]:
    """Number `stamped` messages and store them at the end of a locked session.

    Returns the session's counters, for `touch`.
    """
    last_id = free_ids(scope, row, new)
    # Compactions that come with imported messages must be later than the session's own.
    if archived := [message for message in new if message.compacted_at]:
        delay = max(0, row.compacted_at + 1 - min(message.compacted_at for message in archived))
        for message in archived:
            message.__dict__["compacted_at"] = min(message.compacted_at + delay, MAX_INT64)
    _numbered(new, row.session_id, row.last_position, last_id)
    insert(scope, row, new)
    return {
        "last_position": row.last_position + len(new),
        "last_message_id": last_id + len(new),
        "compacted_at": max([row.compacted_at, *(message.compacted_at for message in new)]),
    }


def free_ids(scope: Scope, row: SessionRow, new: Sequence[Message]) -> int:
    """An id after which the next `len(new)` are unused: a caller may have chosen some of ours."""
    given = {message.message_id for message in new}
    last_id: int = row.last_message_id
    while True:
        ids = range(last_id + 1, last_id + 1 + len(new))
        used = scope.execute(_HIGHEST_ID, session=row.session_id, low=ids.start, high=ids.stop - 1)
        taken = max(used.scalar() or 0, *given.intersection(ids), 0)
        if not taken:
            return last_id
        last_id = taken


def stamped(scope: Scope, drafts: Sequence[Message], now: int) -> list[Message]:
    """Copies with owner and times: after a rollback, the drafts must be as the caller gave them."""
    return _stamp(
        [trusted(Message, draft.__dict__.copy()) for draft in drafts],
        scope.owner,
        now,
        scope.settings,
    )


def _stamp(drafts: Sequence[Message], owner: str, now: int, settings: Settings) -> list[Message]:
    for draft in drafts:
        fields = draft.__dict__
        fields["owner"] = owner
        fields["created_at"] = created_at = fields["created_at"] or now
        fields["updated_at"] = fields["updated_at"] or created_at
    ledger.add_costs(settings, drafts)
    return list(drafts)


def _numbered(
    stored: Sequence[Message], session_id: int, last_position: int, last_id: int
) -> list[Message]:
    for number, message in enumerate(stored, 1):
        fields = message.__dict__
        fields["session_id"] = session_id
        fields["position"] = last_position + number
        fields["message_id"] = fields["message_id"] or last_id + number
    return list(stored)
