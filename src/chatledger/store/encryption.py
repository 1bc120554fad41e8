"""Bringing a whole database to the first key: writing again whatever is plain or has another.

Each `_reseal_` function does one small transaction's worth. What is left to do is found by each
value's header, so no progress has to be stored.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

from sqlalchemy import Text, and_, exists, func, literal, or_, select, true, type_coerce

from chatledger.db.keys import SEALED, Keyring
from chatledger.db.schema import (
    BYTES,
    AsText,
    deltas,
    media,
    media_uses,
    messages,
    runs,
    search_terms,
    segments,
    sessions,
    state,
)
from chatledger.db.scope import (
    Scope,
    in_session,
    owned,
    refuse_without_keys,
    retire_others,
    sealer_of,
)
from chatledger.db.store import Store
from chatledger.errors import EncryptionError, InvalidInputError, LimitError, NotFoundError
from chatledger.store import segments as packed
from chatledger.store.conditions import Condition, of_session
from chatledger.store.media import collect_media, reseal_uploads
from chatledger.store.methods import BaseRepository, Progress, operation
from chatledger.store.retention import finish_purges, write_for_good
from chatledger.store.rows import (
    SEALED_JSON,
    SEALED_TEXTS,
    from_stored_text,
    pages,
    read_batches,
    to_stored_text,
    write_again,
)
from chatledger.store.sessions import (
    SessionRow,
    current_read,
    lock_session,
    put_columns,
    renew_edition,
    session_ids,
)
from chatledger.store.state import OF_OWNER, SEALED_VALUE, decode_value, encode_value
from chatledger.store.words import index_messages, is_hashed_otherwise, unindex_messages

_MOST_PASSES = 5
_BATCH_SIZE = 50
_c, _u = messages.c, media_uses.c


class EncryptionMethods(BaseRepository):
    @operation
    def reencrypt(self, *, progress: Progress | None = None) -> int:
        """Encrypt with the first of `keys` whatever is plain or has another key, for all owners.

        Runs beside live traffic in small transactions, and goes on where an earlier run was
        stopped. Afterwards the other keys are not needed. It passes over all sessions until it
        finds nothing to do; `progress` gets the sessions done in this pass, and their total.
        Returns how many rows it wrote. No version or time changes, but media gets new ids.
        """
        store = self._store
        store.refuse_if_owner_view()
        if not (keyring := store.database.settings.keyring):
            raise InvalidInputError("say which key to encrypt with, in `keys`")
        store.write(refuse_without_keys)
        written = 0
        for _ in range(_MOST_PASSES):
            found = _pass(store, keyring, progress)
            written += found
            owners = store.each_owner(all_owners=True)
            # A fork can carry a reference to old media behind a pass, and its source be purged.
            if not found and not any(owner.read(_has_old_media, keyring) for owner in owners):
                collect_media(store, all_owners=True)
                write_for_good(store, lambda scope: retire_others(scope, keyring))
                return written
        raise EncryptionError(
            "some process still writes with another key first; change it, and retry"
        )


def _pass(store: Store, keyring: Keyring, progress: Progress | None) -> int:
    [total] = store.read(Scope.scalars, select(func.count()).select_from(sessions))
    numbers = count(1)

    def count_session() -> None:
        if progress:
            progress(done := next(numbers), max(done, total))

    owners = store.each_owner(all_owners=True)
    return sum(_reseal_owner(owner, keyring, count_session) for owner in owners)


def _reseal_owner(store: Store, keyring: Keyring, count_session: Callable[[], None]) -> int:
    written = 0
    while rows := store.write(_reseal_state, keyring, OF_OWNER):
        written += rows
    for session_id in session_ids(store, true()):
        done: list[int] = []
        try:
            while step := store.write(_step, keyring, session_id, done):
                written, done = written + step[0], step[1] or done
        except NotFoundError:
            pass  # Its purge has begun.
        except (EncryptionError, LimitError) as error:  # Encrypted, a row is a third larger.
            raise type(error)(f"session {session_id} of {store.owner!r}: {error}") from None
        count_session()
    # A purge that was killed has left rows that nobody can lock.
    finish_purges(store)
    return written + reseal_uploads(store, keyring.ids[0])


def _step(
    scope: Scope, keyring: Keyring, session_id: int, done: list[int]
) -> tuple[int, list[int]] | None:
    """How many rows were written, and the positions of the messages. None if there were none."""
    row = lock_session(scope, session_id, include_deleted=True)
    positions = _reseal_messages(scope, keyring, row, done)
    if positions:
        renew_edition(scope, row)
    rows = len(positions) + _reseal_session(scope, keyring, row)
    rows += _reseal_segments(scope, keyring, session_id)
    rows += _reseal_deltas(scope, keyring, session_id)
    rows += _reseal_state(scope, keyring, session_id)
    rows += _reseal_runs(scope, keyring, session_id)
    return (rows, positions) if rows else None


def _lacks_header(column: Any, skipped: int, keyring: Keyring) -> Condition:
    text, header = type_coerce(column, Text), keyring.header.decode()
    return and_(text != "", func.substr(text, skipped + 1, len(header), type_=Text) != header)


def _uses_old_media(keyring: Keyring) -> Condition:
    old_media = exists().where(
        in_session(media_uses, _c.session_id),
        _u.message_id == _c.message_id,
        _u.owner == _c.owner,
        and_(owned(media), media.c.owner == _u.owner, media.c.media_id == _u.media_id),
        media.c.key_id != keyring.ids[0],
    )
    return and_(_c.media_bytes > 0, old_media)


def _is_stale(keyring: Keyring) -> Condition:
    # A plain text could have the header in that place too, but not the escape ahead of it.
    texts = [type_coerce(_c[name], Text) for name in SEALED_TEXTS]
    unescaped = [and_(t != "", func.substr(t, 1, len(SEALED), type_=Text) != SEALED) for t in texts]
    return or_(
        *unescaped,
        *(_lacks_header(text, len(SEALED), keyring) for text in texts),
        *(_lacks_header(AsText(_c[name]), 1, keyring) for name in SEALED_JSON),
        _uses_old_media(keyring),
    )


def _has_old_media(scope: Scope, keyring: Keyring) -> bool:
    """One statement for all of an owner's sessions, so that no fork can slip behind it."""
    query = select(_c.message_id).where(owned(messages), _uses_old_media(keyring))
    return bool(scope.scalars(query.limit(1)))


def _reseal_messages(scope: Scope, keyring: Keyring, row: SessionRow, done: list[int]) -> list[int]:
    """The page of a locked session's messages after the positions `done`. Returns its own."""
    is_stale, entry = _is_stale(keyring), search_terms.c
    if row.indexed:
        its_entry = in_session(search_terms, row.session_id), entry.message_id == _c.message_id
        other = entry.owner == _c.owner, is_hashed_otherwise(scope, keyring.ids[0])
        is_stale |= exists().where(*its_entry, *other)
    which = [of_session(row.session_id), _c.position >= max(done, default=0), is_stale]
    # Testing and sizing a row reads all of it, so look only a little further than a page reaches.
    ahead = select(_c.position).where(*which).order_by(_c.position)
    ahead = ahead.offset(2 * len(done) or _BATCH_SIZE).limit(1)
    which += [_c.position <= end for end in scope.scalars(current_read(scope, ahead))]
    stale = [message for message, _ in next(pages(scope, *which, locked=True), [])]
    for message in stale:
        in_batches = message.status == "streaming" and read_batches(scope, message, locked=True)
        write_again(scope, message, with_body=not in_batches)
    if row.indexed and stale:
        unindex_messages(scope, row.session_id, [message.message_id for message in stale])
        index_messages(scope, stale)
    return [message.position for message in stale]


def _reseal_deltas(scope: Scope, keyring: Keyring, session_id: int) -> int:
    here, c = in_session(deltas, session_id), deltas.c
    stale = or_(c.body.like("{%"), _lacks_header(c.body, len(SEALED), keyring))
    query = select(c.message_id, c.seq, c.body).where(here, stale).limit(_BATCH_SIZE)
    rows = scope.execute(current_read(scope, query)).all()
    for message_id, seq, body in rows:
        statement = deltas.update().where(here, c.message_id == message_id, c.seq == seq)
        scope.execute(statement.values(body=to_stored_text(scope, from_stored_text(scope, body))))
    return len(rows)


def _reseal_segments(scope: Scope, keyring: Keyring, session_id: int) -> int:
    c, header = segments.c, packed.SEALED + keyring.header
    sound = literal(header, BYTES), literal(b"", BYTES)
    stale = or_(*(func.substr(v, 1, len(header)).not_in(sound) for v in c["words", "vectors"]))
    query = select(c.segment, c.words, c.vectors).where(in_session(segments, session_id), stale)
    rows = scope.execute(current_read(scope, query.limit(_BATCH_SIZE))).all()
    for number, *stored in rows:
        words, vectors = (packed.to_stored(scope, packed.from_stored(scope, v)) for v in stored)
        this = segments.update().where(packed.is_segment(session_id, number))
        scope.execute(this.values(words=words, vectors=vectors))
    return len(rows)


def _reseal_runs(scope: Scope, keyring: Keyring, session_id: int) -> int:
    here, c, sealer = in_session(runs, session_id), runs.c, sealer_of(scope)
    header = SEALED + keyring.header.decode()
    stale = c.error != "", func.substr(c.error, 1, len(header), type_=Text) != header
    query = select(c.run_id, c.error).where(here, *stale).limit(_BATCH_SIZE)
    rows = scope.execute(current_read(scope, query)).all()
    for run_id, error in rows:
        this = runs.update().where(here, c.run_id == run_id)
        scope.execute(this.values(error=sealer.write_text(sealer.read_text(error))))
    return len(rows)


def _reseal_state(scope: Scope, keyring: Keyring, session_id: int) -> int:
    here, c, header = in_session(state, session_id), state.c, SEALED_VALUE + keyring.header
    stale = func.substr(c.value, 1, len(header)) != literal(header, BYTES)
    query = select(c.name, c.value).where(here, stale).limit(_BATCH_SIZE)
    scope.dialect.join(scope.connection)  # An owner's state has no session to lock first.
    rows = scope.execute(query.with_for_update()).all()
    for name, value in rows:
        this = state.update().where(here, c.name == name)
        scope.execute(this.values(value=encode_value(scope, decode_value(scope, value))))
    return len(rows)


def _reseal_session(scope: Scope, keyring: Keyring, row: SessionRow) -> int:
    if not (row.title or row.extras) or getattr(row, "header", "") == keyring.header.decode():
        return 0
    put_columns(scope, row, {"title": row.title})
    return 1
