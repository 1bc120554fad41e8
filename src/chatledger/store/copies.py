"""Copies of a session: a fork, a move to another owner, and the rows that a backup carries.

A move is a copy and a delete, because Citus cannot change a row's owner.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_json
from sqlalchemy import select

from chatledger.db.schema import asides, messages
from chatledger.db.scope import Scope
from chatledger.errors import ConflictError
from chatledger.models import Session
from chatledger.models.messages import (
    Int64,
    JsonObject,
    Key,
    Owner,
    Text,
    has_references,
    without_pending_approvals,
)
from chatledger.store.conditions import ON_LINE, ORDER, VISIBLE, Condition, Place, after, of_session
from chatledger.store.media import lock_media, store_media, uploads_in, with_media
from chatledger.store.methods import BaseRepository, Id, SessionRef, operation, writes
from chatledger.store.retention import is_referred_to, remove_session
from chatledger.store.rows import (
    Placed,
    batches,
    insert,
    line_outline,
    media_bytes,
    outlines,
    pages,
    place_of,
    set_columns,
)
from chatledger.store.runs import put_runs, read_runs
from chatledger.store.sessions import (
    SessionRow,
    check_version,
    current_read,
    insert_session,
    lock_session,
    record_write,
    to_session,
)
from chatledger.store.state import put_state, read_state
from chatledger.store.variants import entries, refuse_on_thread, reopen

_COUNTERS = "last_position", "last_message_id", "compacted_at", "edited_through"
_STATE_PAGE_SIZE = 50
_ASIDE_FIELDS = [name for name in asides.c.keys() if name not in ("owner", "session_id")]  # noqa: SIM118


class CopyMethods(BaseRepository):
    @writes
    def fork_session(
        self,
        session: SessionRef,
        *,
        at: Id | None = None,
        key: Key | None = None,
        title: Text | None = None,
        metadata: JsonObject | None = None,
    ) -> Session:
        """An independent copy of a session, up to and with the message `at`, or whole.

        Archived messages are copied; deleted ones, variants and state are not. The copies get new
        ids, and their tokens do not count again in `usage`. On a LangGraph thread, `key` is
        refused: use the saver's `copy_thread`.
        """
        scope = self._scope
        scope.settings.check_bytes(len(to_json([title, metadata])), "this session")
        source = lock_session(scope, session)
        if key:  # A graph would start on it with no state.
            refuse_on_thread(scope, source)
        lock_media(scope, source.session_id)
        copied = [of_session(source.session_id), ON_LINE, VISIBLE]
        if end := at and line_outline(scope, source.session_id, at):
            copied.append(~after(place_of(end)))
        last = outlines(scope, *copied, last=1)
        fork = insert_session(
            scope,
            Session(
                key=key,
                title=source.title if title is None else title,
                provider=source.provider,
                model=source.model,
                metadata=source.metadata if metadata is None else metadata,
                extras=source.extras,
                forked_from_session_id=source.session_id,
                forked_from_message_id=last[0].message_id if last else 0,
            ),
            last_position=source.last_position,
            compacted_at=source.compacted_at,
            edited_through=source.edited_through,
        )
        last_id = fork.last_message_id + copy_messages(scope, scope, fork, *copied, as_fork=True)
        put_kept(scope, fork.session_id, read_kept(scope, source, locked=True))
        stamp = reopen(scope, fork, end) if end else fork.compacted_at
        return to_session(record_write(scope, fork, last_message_id=last_id, compacted_at=stamp))

    @operation
    def move_session(
        self,
        session: SessionRef,
        *,
        from_owner: Owner,
        to_owner: Owner,
        key: Key | None = None,
        expected_version: Int64 | None = None,
    ) -> Session:
        """Give a session to another owner, whole and with the same ids, in one transaction.

        It keeps its key unless `key` gives another; one that `to_owner` has raises `ConflictError`.
        So does a row of your tables that refers to the session, even by a key that cascades. A
        reply that is still streaming arrives as "interrupted", and its writer gets `NotFoundError`.
        What was spent stays with `from_owner`. An owner's view refuses this call.
        """
        self._store.refuse_if_owner_view()

        def move(source: Scope) -> Session:
            row = lock_session(source, session, include_deleted=True)
            check_version(row, expected_version)
            if to_owner == from_owner:
                return to_session(
                    record_write(source, row, quiet=True, key=key) if key else row._mapping
                )
            target, session_id = replace(source, owner=to_owner), row.session_id
            if is_referred_to(source, session_id):  # A cascade would follow the original.
                raise ConflictError("a row of another table refers to the session; remove it first")
            moved = insert_session(target, to_session({**row._mapping, "key": key or row.key}))
            lock_media(source, session_id)
            copy_messages(source, target, moved, of_session(session_id))
            put_kept(target, session_id, read_kept(source, row, locked=True))
            put_asides(target, session_id, read_asides(source, session_id, locked=True))
            put_runs(target, session_id, read_runs(source, session_id, locked=True))
            for values in state_pages(source, session_id):
                put_state(target, session_id, values)
            remove_session(source, session_id)
            kept = {name: row._mapping[name] for name in ("updated_at", "activity", *_COUNTERS)}
            return to_session(record_write(target, moved, **kept))

        return replace(self._store, owner=from_owner).write(move)


def read_asides(scope: Scope, session_id: int, *, locked: bool) -> list[dict[str, int]]:
    found = sorted(entries(scope, session_id, locked=locked), key=lambda entry: entry.line)
    return [{name: entry._mapping[name] for name in _ASIDE_FIELDS} for entry in found]


def put_asides(scope: Scope, session_id: int, found: Sequence[Mapping[str, int]]) -> None:
    rows = [{**entry, "owner": scope.owner, "session_id": session_id} for entry in found]
    scope.execute_each(scope.dialect.upsert(asides), rows)


def read_kept(scope: Scope, row: SessionRow, *, locked: bool) -> dict[Place, int]:
    """The summaries' `kept_through`, which is no field of a `Message`, by their places."""
    kept = messages.c.kept_through
    query = select(*ORDER, kept).where(of_session(row.session_id), kept.is_not(None))
    found = scope.execute(current_read(scope, query, locked)) if row.compacted_at else ()
    return {(position, tiebreak): through for position, tiebreak, through in found}


def put_kept(scope: Scope, session_id: int, kept: Mapping[Place, int]) -> None:
    for place, through in kept.items():
        there = (column == value for column, value in zip(ORDER, place, strict=True))
        set_columns(scope, of_session(session_id), *there, kept_through=through)


def creation_times(scope: Scope, session_id: int, ids: Sequence[int]) -> dict[int, int]:
    """By message id, for those of the `ids` that are stored."""
    c = messages.c
    query = select(c.message_id, c.created_at).where(of_session(session_id), c.message_id.in_(ids))
    return {found.message_id: found.created_at for found in scope.execute(query)}


def state_pages(scope: Scope, session_id: int) -> Iterator[dict[str, Any]]:
    before = None
    while page := read_state(scope, session_id, before=before, last=_STATE_PAGE_SIZE, always=True):
        yield page
        before = next(iter(page))


def copy_messages(
    source: Scope, target: Scope, row: SessionRow, *which: Condition, as_fork: bool = False
) -> int:
    """Copy messages into the locked session `row`, and return how many. A fork's get new ids."""
    count = 0
    for page in pages(source, *which, locked=True, load_media=False):
        for message, _ in page:
            count += 1
            vars(message).update(owner=target.owner, session_id=row.session_id)
            if as_fork:
                vars(message).update(
                    message_id=row.last_message_id + count, inherited=True, run_id=0
                )
            if as_fork and message.tool_calls:  # No run of the fork waits for these.
                message.tool_calls = without_pending_approvals(message.tool_calls)
            if message.status == "streaming":  # Its writer knows only the original.
                message.status = "interrupted"
        if as_fork or not any(has_references(message) for message, _ in page):
            insert(target, row, *zip(*page, strict=True))
        else:
            _insert_with_media(source, target, row, page)
    return count


def _insert_with_media(source: Scope, target: Scope, row: SessionRow, page: list[Placed]) -> None:
    """Another owner needs its own bytes. They stay out of the rows, even without `media=`."""
    for loaded, uploads in load_media(source, page, locked=True):
        whole, tiebreaks = zip(*loaded, strict=True)
        insert(target, row, store_media(target, whole, move=True, uploads=uploads), tiebreaks)


def load_media(
    scope: Scope, page: list[Placed], *, locked: bool
) -> Iterator[tuple[list[Placed], list[list[int]]]]:
    """The messages with their media, in batches that are bounded by bytes, and their uploads."""
    for batch in batches(page, lambda placed: media_bytes(placed[0])):
        hollow, tiebreaks = zip(*batch, strict=True)
        loaded = zip(with_media(scope, hollow, locked=locked), tiebreaks, strict=True)
        yield [*loaded], [uploads_in(scope, message) for message in hollow]
