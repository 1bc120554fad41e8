"""Reading a session for an export, which may hold far more bytes of photos than of text.

Writing a backup, in the format that docs/backups.md fixes.

Every later release must read what this one writes. The fields are those of `Session` and `Message`,
so a new field there, or a new kind of part, raises `VERSION`; and no name or default may change.

Reading a backup. A session waits in a spool until its end is seen, and is then stored whole.
"""

import shutil
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, starmap
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any, NamedTuple

from pydantic import Base64Bytes, Field, ValidationError
from pydantic_core import to_json

from chatledger.db.keys import Keyring, required
from chatledger.db.scope import Scope
from chatledger.db.store import Store
from chatledger.errors import (
    ChatLedgerError,
    ConflictError,
    EncryptionError,
    FormatError,
    LimitError,
    NotFoundError,
)
from chatledger.models import Message, Session
from chatledger.models.messages import MAX_INT64, Int64, Key, MediaPart, Value, describe, trusted
from chatledger.store.conditions import ON_LINE, UNARCHIVED, VISIBLE, of_session
from chatledger.store.copies import put_asides, read_asides, state_pages
from chatledger.store.media import with_media
from chatledger.store.messages import read_page
from chatledger.store.methods import StateValue
from chatledger.store.rows import Placed, insert, pages
from chatledger.store.sessions import (
    SessionRow,
    check_size,
    find_session,
    insert_session,
    lock_session,
    put_columns,
    to_session,
)
from chatledger.store.state import OF_OWNER, put_state, read_state
from chatledger.transfer.conversations import ImportLimits, Refused
from chatledger.transfer.merging import ALREADY, Outcome
from chatledger.transfer.reading import BACKUP_HEADER, lines
from chatledger.transfer.sources import Document, parse, writing


def messages_to_export(scope: Scope, session_id: int, archived: bool, media: bool) -> list[Message]:
    """The current line, a page at a time. Without `media`, parts have no `data`."""
    version = find_session(scope, session_id).version
    which = of_session(session_id), VISIBLE, ON_LINE if archived else UNARCHIVED
    messages: list[Message] = []
    for page in pages(scope, *which, locked=False, load_media=media):
        messages += (message if media else _words(scope, message) for message, _ in page)
    if find_session(scope, session_id).version == version:
        return messages
    messages.clear()  # The pages may be of different moments, which one listing is not.
    return with_media(scope, read_page(scope, session_id, None if archived else False))


def _words(scope: Scope, message: Message) -> Message:
    if message.role == "tool":  # Base64 within its text may be kept by reference too.
        [message] = with_media(scope, [message])
    for part in message.parts:
        if isinstance(part, MediaPart):
            part.data = ""
    return message


VERSION = 2
SPOOL_BYTES = 2**23

_Counter = Annotated[int, Field(strict=True, ge=0, le=2**62)]  # Later writes must count on from it.


class SavedSession(Session):
    """A session's whole row, but for whether it is indexed, which is the database's own affair."""

    version: _Counter = 0
    activity: Int64 = 0
    last_position: _Counter = 0
    last_message_id: _Counter = 0
    compacted_at: Int64 = 0
    edited_through: Int64 = 0


class Spelling:
    """How a backup's lines are written: as JSON or, given a keyring, as encrypted JSON."""

    def __init__(self, keyring: Keyring | None) -> None:
        self._keyring = keyring

    def header(self, owners: int) -> bytes:
        key = {"key_id": self._keyring.ids[0]} if self._keyring else {}
        return to_json({BACKUP_HEADER: VERSION, "owners": owners, **key}) + b"\n"

    def write(self, **value: object) -> bytes:
        line = to_json(value)
        if self._keyring:
            line = to_json({"encrypted": self._keyring.seal_as_text("", "backup", line)})
        return line + b"\n"

    def read(self, line: bytes) -> dict[str, Any]:
        value = parse(line)
        if self._keyring:
            sealed = value.get("encrypted") if isinstance(value, dict) else None
            try:
                value = parse(self._keyring.open_text("", "backup", str(sealed)))
            except EncryptionError:
                raise FormatError("an encrypted line is damaged") from None
        return value if isinstance(value, dict) else {}


class Writer:
    """Writes sessions, and owners' state, each as one block."""

    def __init__(self, store: Store, file: IO[bytes], owners: int, encrypt: bool) -> None:
        self._store, self._file, self._blocks = store, file, 0
        self._spelling = Spelling(store.database.settings.keyring if encrypt else None)
        store.blocking(file.write, self._spelling.header(owners))

    def close(self) -> None:
        self._store.blocking(self._file.write, self._spelling.write(sessions=self._blocks))

    def add_owner_state(self, store: Store) -> None:
        def copy(scope: Scope, spool: IO[bytes]) -> None:
            self._fill(scope, spool, {"owner": scope.owner}, OF_OWNER, locked=False)

        with self._block() as spool:
            store.read(copy, spool)

    def add_session(self, store: Store, session_id: int) -> bool:
        """Write a session as it was at one moment. Raises `NotFoundError` if it has been purged."""

        def copy(scope: Scope, spool: IO[bytes], locked: bool) -> bool:
            find = lock_session if locked else find_session
            row = find(scope, session_id, include_deleted=True)
            fields = {
                name: value for name in SavedSession.model_fields if (value := row._mapping[name])
            }
            self._fill(scope, spool, {"session": fields}, session_id, locked)
            # Every write raises the version, so an unchanged row means unchanged messages.
            return locked or find(scope, session_id, include_deleted=True) == row

        with self._block() as spool:
            return store.read(copy, spool, False) or store.write(copy, spool, True)

    @contextmanager
    def _block(self) -> Iterator[IO[bytes]]:
        with SpooledTemporaryFile(SPOOL_BYTES) as spool:
            yield spool
            spool.seek(0)
            self._store.blocking(shutil.copyfileobj, spool, self._file)
        self._blocks += 1

    def _fill(
        self, scope: Scope, spool: IO[bytes], first: dict[str, Any], session_id: int, locked: bool
    ) -> None:
        def put(kind: str, items: Iterable[object]) -> None:
            self._store.blocking(keep, spool, (self._spelling.write(**{kind: x}) for x in items))

        spool.seek(0)
        spool.truncate()
        keep(spool, [self._spelling.write(**first)])
        found = read_asides(scope, session_id, locked=locked)
        put("aside", found)
        counts = {"messages": 0, "others": len(found)}
        # State may name messages, and changes without raising the version. So it is read first.
        for values in state_pages(scope, session_id):
            put("state", starmap(_state_fields, values.items()))
            counts["others"] += len(values)
        for page in pages(scope, of_session(session_id), locked=locked):
            put("message", map(_message_fields, page))
            counts["messages"] += len(page)
        if not counts["others"]:
            del counts["others"]
        keep(spool, [self._spelling.write(**counts)])


def has_state(scope: Scope) -> bool:
    """Whether the owner has state of its own."""
    return bool(read_state(scope, OF_OWNER, last=1))


def keep(spool: IO[bytes], lines: Iterable[bytes]) -> None:
    with writing(spool):  # A full disk is neither a broken connection nor a bare OSError.
        spool.writelines(lines)


def _state_fields(name: str, value: object) -> dict[str, object]:
    if isinstance(value, bytes):
        return {"name": name, "bytes": b64encode(value).decode()}
    return {"name": name, "value": value}


def _message_fields(placed: Placed) -> dict[str, Any]:
    message, tiebreak = placed
    fields = message.model_dump(exclude_defaults=True, exclude={"owner", "session_id"})
    for part, written in zip(message.parts, fields.get("parts", ()), strict=True):
        written["type"] = part.type
    return fields | ({"tiebreak": tiebreak} if tiebreak else {})


_LINE_BYTES = 2**31  # Above the largest row of any of the databases.
_SECOND_OWNER = "a session of a second owner needs `all_owners`"
_TRUNCATED = "the backup is truncated: its end is missing"


class _SavedMessage(Message):
    tiebreak: Annotated[int, Field(strict=True, ge=0, lt=2**31)] = 0


class _SavedAside(Value):
    line: Int64
    follows: Int64
    last: Int64
    summary_id: Int64
    within: Annotated[int, Field(strict=True, ge=-1, le=MAX_INT64)]
    stamp: Int64


class _SavedState(Value):
    name: Key
    value: StateValue = None
    bytes: Base64Bytes | None = None


_KINDS: dict[str, type[Value]] = {
    "message": _SavedMessage,
    "aside": _SavedAside,
    "state": _SavedState,
}


class Saved(NamedTuple):
    """A session of a backup, or an owner's state. `spool` has its lines until the next is read."""

    place: str
    session: SavedSession
    spool: IO[bytes]
    spelling: Spelling


def is_backup(document: Document) -> bool:
    with suppress(ChatLedgerError):
        first = parse(document.head.lstrip().partition(b"\n")[0])
        return isinstance(first, dict) and BACKUP_HEADER in first
    return False


def saved_sessions(
    document: Document, limits: ImportLimits, all_owners: bool, keyring: Keyring | None
) -> Iterator[Saved | Refused]:
    """A damaged line spoils the session that it is in, and no other."""
    rows = lines(document, max(limits.conversation_bytes, _LINE_BYTES))
    for _, first in rows:  # Backups may be concatenated.
        spelling = _check_header(first, all_owners, keyring)
        with SpooledTemporaryFile(SPOOL_BYTES) as spool:
            yield from _sessions(document.name, rows, spool, spelling, all_owners)


def _check_header(line: bytes | None, all_owners: bool, keyring: Keyring | None) -> Spelling:
    header = {}
    with suppress(ChatLedgerError):
        header = _parse(line, Spelling(None))
    if type(version := header.get(BACKUP_HEADER)) is not int or version < 1:
        raise FormatError("expected the first line of a chatledger backup")
    if version > VERSION:
        raise FormatError(f"a backup of version {version} needs a later chatledger")
    if header.get("owners") not in (0, 1) and not all_owners:
        raise FormatError("a backup of several owners needs `all_owners`")
    if "key_id" in header and header["key_id"] not in required(keyring).ids:
        raise EncryptionError("the backup was encrypted with a key that is not in `keys`")
    return Spelling(keyring if "key_id" in header else None)


def _sessions(
    name: str,
    rows: Iterator[tuple[str, bytes | None]],
    spool: IO[bytes],
    spelling: Spelling,
    all_owners: bool,
) -> Iterator[Saved | Refused]:
    saved: Saved | None = None
    owners: set[str] = set()
    counts: Counter[str] = Counter()
    sessions, passing_over = 0, False
    for place, line in rows:
        try:
            match fields := _parse(line, spelling):
                case {"session": _} | {"owner": _}:
                    if saved:
                        yield _refused(saved.place, FormatError("the session has no end"), saved)
                    saved, counts, sessions, passing_over = None, Counter(), sessions + 1, False
                    spool.seek(0)
                    spool.truncate()
                    saved = Saved(place, _head(fields), spool, spelling)
                    owners.add(saved.session.owner)
                    _require(len(owners) == 1 or all_owners, _SECOND_OWNER)
                case {"message": _} | {"aside": _} | {"state": _} if saved and line:
                    counts["messages" if "message" in fields else "others"] += 1
                    keep(spool, [line, b"\n"])
                case {"messages": expected} if saved:
                    _require(
                        expected == counts["messages"], "some of the session's messages are missing"
                    )
                    _require(
                        fields.get("others", 0) == counts["others"],
                        "some of the session's state or variants are missing",
                    )
                    yield saved
                    saved = None
                case {"sessions": expected}:
                    if saved or expected != sessions:
                        yield _refused(place, FormatError("some sessions are missing"), saved)
                    return
                case _:
                    raise FormatError("not a line that a backup has here")
        except (FormatError, LimitError, ValidationError) as error:
            if not passing_over:
                yield _refused(place, error, saved)
            saved, passing_over = None, True
    yield _refused(name, FormatError(_TRUNCATED), saved)._replace(recognised=False)


def _head(fields: dict[str, Any]) -> SavedSession:
    if "session" not in fields:
        return SavedSession(owner=fields["owner"], session_id=OF_OWNER, title="(the owner's state)")
    session = SavedSession.model_validate(fields["session"])
    _require(bool(session.session_id), "the session has no session_id")
    return session


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise FormatError(problem)


def _parse(line: bytes | None, spelling: Spelling) -> dict[str, Any]:
    if line is None:
        raise LimitError("the line is larger than any row; raise `conversation_bytes`")
    return spelling.read(line)


def _refused(place: str, error: ChatLedgerError | ValidationError, saved: Saved | None) -> Refused:
    fault = FormatError(describe(error) if isinstance(error, ValidationError) else str(error))
    if saved:
        return Refused(place, fault, True, saved.session.title, saved.session.key)
    return Refused(place, fault, True)


def restore(store: Store, saved: Saved, all_owners: bool) -> list[Outcome]:
    if all_owners:
        store = replace(store, owner=saved.session.owner)
    return [store.write(_restore if saved.session.session_id else _restore_state, store, saved)]


def _restore_state(scope: Scope, store: Store, saved: Saved) -> Outcome:
    _require(not any(_message_batches(scope, store, saved)), "messages stand outside a session")
    return Outcome(None, None, saved.session.title)


def _restore(scope: Scope, store: Store, saved: Saved) -> Outcome:
    columns = vars(saved.session) | {"owner": scope.owner}
    session = to_session(columns)
    outcome = Outcome(session.session_id, session.key, session.title)
    stored: Iterator[Placed] = iter(())
    try:
        row = lock_session(scope, session.session_id, include_deleted=True)
    except NotFoundError:
        row = insert_session(scope, session)
    else:
        if reason := _reason_to_skip(row, columns):
            return outcome._replace(reason=reason)
        stored = chain.from_iterable(pages(scope, of_session(row.session_id), locked=True))

    # A later backup may add to a session, but never overwrites what is stored of it.
    added = 0
    for batch in _message_batches(scope, store, saved):
        known = [old == new for new, old in zip(batch, stored, strict=False)]
        if not all(known):
            raise _differs(row)
        if new := batch[len(known) :]:
            insert(scope, row, *zip(*new, strict=True))
        added += len(new)
    if next(stored, None):
        raise _differs(row)
    check_size(scope, columns)
    put_columns(scope, row, {n: v for n, v in columns.items() if n not in ("owner", "session_id")})
    return outcome._replace(messages=added)


def _reason_to_skip(row: SessionRow, columns: dict[str, Any]) -> str:
    """Why a stored session needs nothing of the backup; "" if that may hold more of it."""
    changed = {name for name, value in columns.items() if row._mapping[name] != value}
    if "created_at" in changed:
        raise ConflictError(f"the id {row.session_id} belongs to another session")
    if not changed:
        return ALREADY
    if row.version > columns["version"]:
        return "a later version of it is stored"
    settings = {"key", "title", "provider", "model", "metadata", "deleted_at"}
    if "version" not in changed or changed & settings:
        raise _differs(row)
    return ""


def _differs(row: SessionRow) -> ConflictError:
    return ConflictError(f"session {row.session_id} is stored, and differs; purge it to restore it")


def _message_batches(scope: Scope, store: Store, saved: Saved) -> Iterator[list[Placed]]:
    """The messages of a block, a batch at a time. Its other lines are stored on the way."""
    session_id = saved.session.session_id
    saved.spool.seek(0)
    while batch := store.blocking(_next_lines, saved):
        put_asides(scope, session_id, [vars(x) for x in batch if isinstance(x, _SavedAside)])
        values = {
            x.name: x.value if x.bytes is None else x.bytes
            for x in batch
            if isinstance(x, _SavedState)
        }
        # A session's state is that of a later version here. An owner's has no version to go by.
        put_state(scope, session_id, values, replace=session_id != OF_OWNER)
        yield [_placed(scope, saved, vars(x)) for x in batch if isinstance(x, _SavedMessage)]


def _next_lines(saved: Saved) -> list[Value]:
    batch = []
    for line in map(saved.spelling.read, saved.spool.readlines(2**20)):
        kind = next(kind for kind in _KINDS if kind in line)
        try:
            batch.append(_KINDS[kind].model_validate(line[kind]))
        except ValidationError as error:
            raise FormatError(f"a line with `{kind}` is damaged: {describe(error)}") from None
    return batch


def _placed(scope: Scope, saved: Saved, fields: dict[str, Any]) -> Placed:
    if not fields["message_id"] or fields["position"] > saved.session.last_position:
        raise FormatError("a message has no id, or lies beyond the end of its session")
    tiebreak = fields.pop("tiebreak")
    fields |= {"owner": scope.owner, "session_id": saved.session.session_id}
    return trusted(Message, fields), tiebreak
