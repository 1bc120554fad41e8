"""Backups, in the format that docs/backups.md fixes.

Every later release must read what this one writes. The fields are those of `Session` and `Message`,
so a new field there, or a new kind of part, raises `VERSION`; and no name or default may change.

Both ways, a session waits in a spool until it is whole.
"""

import shutil
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, starmap
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, Field, ValidationError
from pydantic_core import to_json
from sqlalchemy import select

from chatledger.db.keys import Keyring, required
from chatledger.db.schema import spend, state
from chatledger.db.scope import Scope, in_session, now_ms
from chatledger.db.store import Store
from chatledger.errors import (
    ChatLedgerError,
    ConflictError,
    EncryptionError,
    FormatError,
    LimitError,
    NotFoundError,
)
from chatledger.formats.shared.wire import filled
from chatledger.models import Message, RunStatus, Session
from chatledger.models.messages import (
    EXACT,
    MAX_INT64,
    Dollars,
    Int64,
    JsonObject,
    Key,
    Owner,
    Text,
    Value,
    describe,
    has_usage,
    trusted,
)
from chatledger.store import ledger
from chatledger.store.conditions import Place, of_session
from chatledger.store.copies import (
    creation_times,
    load_media,
    put_asides,
    put_kept,
    read_asides,
    read_kept,
    state_pages,
)
from chatledger.store.media import store_media
from chatledger.store.methods import StateValue
from chatledger.store.rows import Placed, insert, pages
from chatledger.store.runs import put_runs, read_runs
from chatledger.store.sessions import (
    SessionRow,
    check_size,
    current_read,
    find_session,
    insert_session,
    lock_session,
    new_id,
    put_columns,
    to_session,
)
from chatledger.store.state import OF_OWNER, put_state, read_state
from chatledger.transfer.conversations import (
    MAX_MESSAGES,
    ImportEntry,
    ImportLimits,
    Refused,
    warn,
)
from chatledger.transfer.merging import ALREADY
from chatledger.transfer.reading import BACKUP_HEADER, lines
from chatledger.transfer.sources import Document, parse, writing

VERSION = 3
SPOOL_BYTES = 2**23
_LINE_BYTES = 2**31  # Above the largest row of any of the databases.
_SETTINGS = {"key", "title", "provider", "model", "metadata", "deleted_at"}
_ENDS = "complete", "stopped", "failed"  # A run that was saved while it ran is then abandoned.
# The kinds of line that each kind of block may hold.
_HOLDS = {
    "session": ("message", "aside", "run", "state"),
    "owner": ("state",),
    "ledger": ("spend",),
}

V = TypeVar("V", bound=Value)
_Counter = Annotated[int, Field(strict=True, ge=0, le=2**62)]  # Later writes must count on from it.
_Calls = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Lines = Iterator[tuple[str, Iterable[object]]]  # Batches, each of one kind.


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

    def read(self, line: bytes, most_messages: int = MAX_MESSAGES) -> dict[str, Any]:
        value = parse(line, most_messages=most_messages)
        if self._keyring:
            sealed = value.get("encrypted") if isinstance(value, dict) else None
            try:
                line = self._keyring.open_text("", "backup", str(sealed))
            except EncryptionError:
                raise FormatError("an encrypted line is damaged") from None
            value = parse(line, most_messages=most_messages)
        return value if isinstance(value, dict) else {}


class Writer:
    """Writes sessions, owners' state and at last their ledgers, each as one block.

    Given `session_ids`, the ledger has only what those spent.
    """

    def __init__(
        self,
        store: Store,
        file: IO[bytes],
        owners: set[str],
        encrypt: bool,
        all_owners: bool,
        session_ids: list[int] | None,
    ) -> None:
        self._spenders = store.read(ledger.ledger_owners, all_owners)
        self._session_ids = session_ids
        self._store, self._file, self._blocks = store, file, 0
        self._spelling = Spelling(store.database.settings.keyring if encrypt else None)
        self._keys: set[tuple[str, str]] = set()
        store.blocking(file.write, self._spelling.header(len(owners | self._spenders)))

    def close(self) -> None:
        for owner in sorted(self._spenders):
            with self._block() as spool:
                replace(self._store, owner=owner).read(self._copy_ledger, spool)
        self._store.blocking(self._file.write, self._spelling.write(sessions=self._blocks))

    def add_owner_state(self, store: Store) -> None:
        def copy(scope: Scope, spool: IO[bytes]) -> None:
            self._fill(spool, {"owner": scope.owner}, _state_lines(scope, OF_OWNER))

        with self._block() as spool:
            store.read(copy, spool)

    def add_session(self, store: Store, session_id: int) -> bool:
        """Write a session as it was at one moment. Raises `NotFoundError` if it is gone."""

        def copy(scope: Scope, spool: IO[bytes], locked: bool) -> SessionRow | None:
            find = lock_session if locked else find_session
            row = find(scope, session_id, include_deleted=True)
            fields = {name: row._mapping[name] for name in SavedSession.model_fields}
            if (row.owner, row.key) in self._keys:  # A restore would refuse the whole session.
                del fields["key"]
            self._fill(spool, {"session": filled(**fields)}, _session_lines(scope, row, locked))
            # Every write raises the version, so an unchanged row means unchanged messages.
            return row if locked or find(scope, session_id, include_deleted=True) == row else None

        with self._block() as spool:
            row = store.read(copy, spool, False) or store.write(copy, spool, True)
        if row and (row.owner, row.key) in self._keys:
            warn(
                f"session {session_id} took another's key during the backup; it is saved with none"
            )
        elif row and row.key:
            self._keys.add((row.owner, row.key))
        return True

    @contextmanager
    def _block(self) -> Iterator[IO[bytes]]:
        with SpooledTemporaryFile(SPOOL_BYTES) as spool:
            yield spool
            spool.seek(0)
            self._store.blocking(shutil.copyfileobj, spool, self._file)
        self._blocks += 1

    def _copy_ledger(self, scope: Scope, spool: IO[bytes]) -> None:
        self._fill(spool, {"ledger": scope.owner}, _ledger_lines(scope, self._session_ids))

    def _fill(self, spool: IO[bytes], first: dict[str, Any], lines: Lines) -> None:
        def put(kind: str, items: Iterable[object]) -> None:
            for item in items:
                counts["messages" if kind == "message" else "others"] += 1
                keep(spool, [self._spelling.write(**{kind: item})])

        counts = Counter(messages=0)
        spool.seek(0)
        spool.truncate()
        keep(spool, [self._spelling.write(**first)])
        for batch in lines:
            self._store.blocking(put, *batch)
        keep(spool, [self._spelling.write(**counts)])


def _session_lines(scope: Scope, row: SessionRow, locked: bool) -> Lines:
    yield "aside", read_asides(scope, row.session_id, locked=locked)
    yield "run", [filled(**run) for run in read_runs(scope, row.session_id, locked=locked)]
    # State may name messages, and changes without raising the version. So it is read first.
    yield from _state_lines(scope, row.session_id)
    kept = read_kept(scope, row, locked=locked)
    for page in pages(scope, of_session(row.session_id), locked=locked, load_media=False):
        for loaded, uploads in load_media(scope, page, locked=locked):
            yield "message", map(partial(_message_fields, kept), loaded, uploads)


def _state_lines(scope: Scope, session_id: int) -> Lines:
    for values in state_pages(scope, session_id):
        yield "state", starmap(_state_fields, values.items())


def _ledger_lines(scope: Scope, session_ids: list[int] | None) -> Lines:
    for which in [[]] if session_ids is None else ([spend.c.session_id == n] for n in session_ids):
        for page in ledger.entry_pages(scope, *which):
            yield "spend", map(_spend_fields, ledger.with_receipts(scope, page))


def has_state(store: Store) -> bool:
    """Whether the owner has state of its own."""
    return bool(store.read(read_state, OF_OWNER, last=1))


def keep(spool: IO[bytes], lines: Iterable[bytes]) -> None:
    with writing(spool):  # A full disk is neither a broken connection nor a bare OSError.
        spool.writelines(lines)


def _state_fields(name: str, value: object) -> dict[str, object]:
    if isinstance(value, bytes):
        return {"name": name, "bytes": b64encode(value).decode()}
    return {"name": name, "value": value}


def _spend_fields(entry: ledger.Entry) -> dict[str, Any]:
    fields = {name: entry[name] for name in _SavedSpend.model_fields if entry[name]}
    return fields | (
        {} if entry["cost"] is None else {"cost": f"{entry['cost'].normalize(EXACT):f}"}
    )


def _message_fields(
    kept: Mapping[Place, int], placed: Placed, uploads: list[int]
) -> dict[str, Any]:
    message, tiebreak = placed
    fields = message.model_dump(exclude_defaults=True, exclude={"owner", "session_id"})
    for part, written in zip(message.parts, fields.get("parts", ()), strict=True):
        written["type"] = part.type
    if (place := (message.position, tiebreak)) in kept:
        fields["kept_through"] = kept[place]
    return fields | filled(tiebreak=tiebreak, uploads=uploads)


class _SavedMessage(Message):
    tiebreak: Annotated[int, Field(strict=True, ge=0, lt=2**31)] = 0
    kept_through: Int64 | None = None
    uploads: list[Int64] = Field(default_factory=list)


class _SavedRun(Value):
    run_id: _Counter
    parent_id: Int64 = 0
    key: Key | None = None
    name: Text = ""
    call_id: Text = ""
    status: RunStatus
    error: Text = ""
    metadata: JsonObject = Field(default_factory=dict)
    waiting_for: dict[Literal["ids"], list[Text]] = Field(default_factory=dict)
    started_at: Int64 = 0
    first_token_at: Int64 = 0
    ended_at: Int64 = 0
    follows: Int64 = 0
    last: Int64 = 0
    replacing: Int64 = 0
    anchor: Int64 = 0
    holder: Int64 = 0
    alive_until: Int64 = 0
    stopping: bool = False


class _SavedSpend(Value):
    session_id: Int64 = 0
    entry_id: Annotated[int, Field(strict=True, ge=~MAX_INT64, le=MAX_INT64)]
    run_id: Int64 = 0
    spent_at: Annotated[Int64, Field(le=ledger.LAST_MS)] = 0
    model: Owner = ""
    name: Owner = ""
    calls: _Calls = 0
    priced: _Calls = 0
    estimated: _Calls = 0
    prompt_tokens: Int64 = 0
    completion_tokens: Int64 = 0
    total_tokens: Int64 = 0
    cached_tokens: Int64 = 0
    reasoning_tokens: Int64 = 0
    cache_write_tokens: Int64 = 0
    cost: Dollars | None = None
    receipts: list[Int64] = Field(default_factory=list)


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
    bytes: Annotated[str, AfterValidator(partial(b64decode, validate=True))] | None = None


class Saved(NamedTuple):
    """A block, of a `kind` in `_HOLDS`. `spool` has its lines until the next is read."""

    place: str
    kind: str
    version: int
    session: SavedSession
    spool: IO[bytes]
    read: Callable[[bytes], dict[str, Any]]


def is_backup(document: Document) -> bool:
    with suppress(ChatLedgerError):
        return BACKUP_HEADER in Spelling(None).read(document.head.lstrip().partition(b"\n")[0])
    return False


def saved_sessions(
    document: Document, limits: ImportLimits, all_owners: bool, keyring: Keyring | None
) -> Iterator[Saved | Refused]:
    """A damaged line spoils the session that it is in, and no other."""
    rows = lines(document, max(limits.conversation_bytes, _LINE_BYTES))
    for _, first in rows:  # Backups may be concatenated.
        header = _check_header(first, all_owners, keyring)
        with SpooledTemporaryFile(SPOOL_BYTES) as spool:
            yield from _sessions(document.name, rows, spool, *header, all_owners, limits)


def _check_header(line: bytes, all_owners: bool, keyring: Keyring | None) -> tuple[Spelling, int]:
    header = {}
    with suppress(ChatLedgerError):
        header = Spelling(None).read(line)
    if type(version := header.get(BACKUP_HEADER)) is not int or version < 1:
        raise FormatError("expected the first line of a chatledger backup")
    if version > VERSION:
        raise FormatError(f"a backup of version {version} needs a later chatledger")
    if header.get("owners") not in (0, 1) and not all_owners:
        raise FormatError("a backup of several owners needs `all_owners`")
    if "key_id" in header and header["key_id"] not in required(keyring).ids:
        raise EncryptionError("the backup was encrypted with a key that is not in `keys`")
    return Spelling(keyring if "key_id" in header else None), version


def _sessions(
    name: str,
    rows: Iterator[tuple[str, bytes]],
    spool: IO[bytes],
    spelling: Spelling,
    version: int,
    all_owners: bool,
    limits: ImportLimits,
) -> Iterator[Saved | Refused]:
    read = partial(spelling.read, most_messages=limits.max_messages)
    saved: Saved | None = None
    owners: set[str] = set()
    counts: Counter[str] = Counter()
    sessions, passing_over = 0, False
    for place, line in rows:
        try:
            _require(line, "the line is larger than any row; raise `conversation_bytes`")
            match fields := read(line):
                case {"session": _} | {"owner": _} | {"ledger": _}:
                    if saved:
                        yield _refused(saved.place, FormatError("the session has no end"), saved)
                    saved, counts, sessions, passing_over = None, Counter(), sessions + 1, False
                    spool.seek(0)
                    spool.truncate()
                    saved = Saved(
                        place,
                        next(k for k in _HOLDS if k in fields),
                        version,
                        _head(fields),
                        spool,
                        read,
                    )
                    owners.add(saved.session.owner)
                    _require(len(owners) == 1 or all_owners, "a second owner needs `all_owners`")
                case _ if saved and (kinds := [k for k in _HOLDS[saved.kind] if k in fields]):
                    kind = kinds[0]
                    counts[kind] += 1
                    keep(spool, [kind.encode(), line, b"\n"])
                case {"messages": expected} if saved:
                    _check_counts(counts, expected, fields.get("others", 0))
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
    truncated = FormatError("the backup is truncated: its end is missing")
    yield _refused(name, truncated, saved)._replace(recognised=False)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise FormatError(problem)


def _check_counts(counts: Counter[str], expected: object, others: object) -> None:
    _require(expected == counts["message"], "some of the session's messages are missing")
    has_others = others == counts.total() - counts["message"]
    _require(has_others, "some state or variants are missing, or some runs or spend")


def _head(fields: dict[str, Any]) -> SavedSession:
    if "session" not in fields:
        kind, what = ("owner", "state") if "owner" in fields else ("ledger", "ledger")
        return SavedSession(owner=fields[kind], session_id=OF_OWNER, title=f"(the owner's {what})")
    session = SavedSession.model_validate(fields["session"])
    _require(session.session_id, "the session has no session_id")
    return session


def _refused(place: str, error: ChatLedgerError | ValidationError, saved: Saved | None) -> Refused:
    fault = FormatError(describe(error) if isinstance(error, ValidationError) else str(error))
    if saved:
        return Refused(place, fault, True, saved.session.title, saved.session.key)
    return Refused(place, fault, True)


def restore(store: Store, saved: Saved, all_owners: bool) -> list[ImportEntry]:
    """Add what a backup has beyond what is stored, and raise `ConflictError` where they differ."""
    session = saved.session
    if all_owners:
        store = replace(store, owner=session.owner)
    if saved.kind == "ledger":
        calls = store.write(_restore_ledger, store, saved)
        known = f"{calls['known']} of its calls are counted already"
        return _outcome(session, calls["new"], known if calls["known"] else "")
    if saved.kind == "session":
        added, reason = store.write(_restore, store, saved)
        return [ImportEntry("", session.session_id, session.key, session.title, added, reason)]
    names = store.write(_add_state, store, saved)
    if differing := names["differing"]:
        raise ConflictError(f"{differing} of its values are stored, and differ; those were kept")
    kept = f"it lacks {names['further']} of the stored values; those were kept"
    return _outcome(session, names["new"], kept if names["further"] else "")


def _outcome(head: SavedSession, has_added: int, remark: str) -> list[ImportEntry]:
    """Of an owner's state or ledger, a part may be imported and another skipped."""
    reasons = ["", remark] if has_added and remark else [remark if has_added else remark or ALREADY]
    return [ImportEntry("", title=head.title, reason=reason) for reason in reasons]


def _restore_ledger(scope: Scope, store: Store, saved: Saved) -> Counter[str]:
    calls: Counter[str] = Counter()
    for batch in _spooled(store, saved, "spend", _SavedSpend):
        entries = [vars(e) | {"day": e.spent_at // ledger.DAY_MS, "fold": 0} for e in batch]
        calls += ledger.restore_entries(scope, saved.session.owner, entries)
    return calls


def _restore_runs(scope: Scope, store: Store, saved: Saved, row: SessionRow) -> bool:
    """Whether any was written. No run loses an end that it came to here."""
    stored = {run["run_id"]: run for run in read_runs(scope, row.session_id, locked=True)}
    is_later, has_written = row.version < saved.session.version, False
    for batch in _spooled(store, saved, "run", _SavedRun):
        _require(all(run.parent_id < run.run_id for run in batch), "a run is its own ancestor")
        later = []
        for run in batch:
            old = stored.get(run.run_id)
            if old and (old["key"], old["started_at"]) != (run.key, run.started_at):
                raise _differs(row, "its runs differ")  # Both count from the same id.
            is_open = old and old["status"] not in _ENDS
            is_behind = is_later and (is_open or _is_as_restored(row))
            if not old or is_behind or (is_open and run.status in _ENDS):
                later.append(vars(run))
        put_runs(scope, row.session_id, later, overwrite=True)
        has_written |= bool(later)
    return has_written


def _is_as_restored(row: SessionRow) -> bool:
    """Whether nothing but restores has written the state and the runs of a session."""
    return bool(row.written_at < 0)


def _restore(scope: Scope, store: Store, saved: Saved) -> tuple[int, str]:
    """How many messages were added, and why the session was skipped if it was."""
    columns = {name: value for name, value in vars(saved.session).items() if name != "owner"}
    stored: Iterator[Placed] = iter(())
    try:
        row = lock_session(scope, saved.session.session_id, include_deleted=True)
    except NotFoundError:
        row = insert_session(scope, to_session(vars(saved.session)))
    else:
        changed = {name for name, value in columns.items() if row._mapping[name] != value}
        if "created_at" in changed:
            raise ConflictError(f"the id {row.session_id} belongs to another session")
        if not changed:
            return 0, _restore_unversioned(scope, store, saved, row)
        if row.version > saved.session.version:
            if _went_another_way(scope, store, saved, row):
                raise _differs(row)
            return 0, "a later version of it is stored"
        if "version" not in changed or changed & _SETTINGS:
            raise _differs(row)
        stored = chain.from_iterable(pages(scope, of_session(row.session_id), locked=True))

    for asides in _spooled(store, saved, "aside", _SavedAside):
        put_asides(scope, row.session_id, list(map(vars, asides)))
    added = _add_messages(scope, store, saved, row, stored)
    _replace_state(scope, store, saved, row)
    _restore_runs(scope, store, saved, row)
    check_size(scope, columns)
    put_columns(scope, row, columns | {"written_at": -now_ms(), "edition": new_id()})
    return added, ""


def _went_another_way(scope: Scope, store: Store, saved: Saved, row: SessionRow) -> bool:
    """Whether the backup has messages that the session never had. Both count from the same id."""
    if saved.session.last_position > row.last_position:
        return True
    for batch in _spooled(store, saved, "message", _SavedMessage):
        times = {message.message_id: message.created_at for message in batch}
        if not creation_times(scope, row.session_id, [*times]).items() <= times.items():
            return True
    return False


def _add_messages(
    scope: Scope, store: Store, saved: Saved, row: SessionRow, stored: Iterator[Placed]
) -> int:
    """A later backup may add to a session, but never overwrites what is `stored` of it."""
    added = 0
    for some in _spooled(store, saved, "message", _SavedMessage):
        kept = {
            (m.position, m.tiebreak): m.kept_through for m in some if m.kept_through is not None
        }
        uploads = [vars(message).pop("uploads") for message in some]
        batch = [_placed(scope, saved, vars(message)) for message in some]
        known = [old == new for new, old in zip(batch, stored, strict=False)]
        if not all(known):
            raise _differs(row)
        if new := batch[len(known) :]:
            whole, tiebreaks = zip(*new, strict=True)
            if any(uploads := uploads[len(known) :]):
                whole = (*store_media(scope, whole, move=False, uploads=uploads),)
            insert(scope, row, whole, tiebreaks)
        put_kept(scope, row.session_id, kept)
        if saved.version < 3:  # It has no ledger: its messages were what counted.
            paid = (m for m, _ in new if has_usage(vars(m)) and not m.inherited)
            entries = [ledger.entry_for(m) | {"entry_id": m.message_id} for m in paid]
            ledger.restore_entries(scope, saved.session.owner, entries)
        added += len(new)
    if next(stored, None):
        raise _differs(row)
    return added


def _restore_unversioned(scope: Scope, store: Store, saved: Saved, row: SessionRow) -> str:
    """State and runs, of a session in the backup's version. Only what was added can be told."""
    names = _add_state(scope, store, saved)
    if names["differing"] or (names["new"] and names["further"]):
        raise _differs(row, "its state differs")
    if _restore_runs(scope, store, saved, row) or names["new"]:
        put_columns(scope, row, {"written_at": -now_ms() if _is_as_restored(row) else now_ms()})
        return ""
    return "all of it is stored, and further state" if names["further"] else ALREADY


def _replace_state(scope: Scope, store: Store, saved: Saved, row: SessionRow) -> None:
    """By a later backup's, unless that would lose a value that may have been set here."""
    if _is_as_restored(row):
        scope.execute(state.delete().where(in_session(state, row.session_id)))
    names = _add_state(scope, store, saved)
    if names["differing"] or names["further"]:
        raise _differs(row, "its state differs")


def _add_state(scope: Scope, store: Store, saved: Saved) -> Counter[str]:
    """Set the names that are not set. Count the "new", "same", "differing" and "further" ones."""
    session_id = saved.session.session_id
    names: Counter[str] = Counter()
    for values in _spooled_state(store, saved):
        stored = read_state(scope, session_id, [*values], always=True, locked=True)
        names.update("same" if values[name] == stored[name] else "differing" for name in stored)
        new = {name: value for name, value in values.items() if name not in stored}
        put_state(scope, session_id, new, replace=False)
        names["new"] += len(new)
    every = current_read(scope, select(state.c.name).where(in_session(state, session_id)))
    names["further"] = len(scope.scalars(every)) - names.total()
    return names


def _differs(row: SessionRow, how: str = "differs") -> ConflictError:
    return ConflictError(f"session {row.session_id} is stored, and {how}; purge it to restore it")


def _spooled(store: Store, saved: Saved, kind: str, model: type[V]) -> Iterator[list[V]]:
    """A block's lines of one kind, a batch at a time."""

    def built(rows: list[bytes]) -> list[V]:
        own = (row[len(kind) :] for row in rows if row.startswith(kind.encode()))
        try:
            return [model.model_validate(saved.read(line)[kind]) for line in own]
        except ValidationError as error:
            raise FormatError(f"a line with `{kind}` is damaged: {describe(error)}") from None

    saved.spool.seek(0)
    while rows := store.blocking(saved.spool.readlines, 2**20):
        if batch := store.blocking(built, rows):
            yield batch


def _spooled_state(store: Store, saved: Saved) -> Iterator[dict[str, Any]]:
    for batch in _spooled(store, saved, "state", _SavedState):
        yield {item.name: item.value if item.bytes is None else item.bytes for item in batch}


def _placed(scope: Scope, saved: Saved, fields: dict[str, Any]) -> Placed:
    if not fields["message_id"] or fields["position"] > saved.session.last_position:
        raise FormatError("a message has no id, or lies beyond the end of its session")
    tiebreak, _ = fields.pop("tiebreak"), fields.pop("kept_through")
    fields |= {"owner": scope.owner, "session_id": saved.session.session_id}
    return trusted(Message, fields), tiebreak
