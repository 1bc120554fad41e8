"""Pydantic AI: a conversation store, or a run's message history loaded and saved by hand.

The store keeps a conversation's record in its session's state, and the messages have the last
word. If another writer has changed where they end, the record shows that end under a new revision,
so a run that began before it cannot be saved.

The tree of entries is the session's current line and its variants. An entry's id is in the keys of
its messages, and what was written elsewhere goes by its message id. A line that is left is noted
as a list of message ids.
"""
# ruff: noqa: E402

import base64
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from itertools import chain, count, groupby, islice
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from chatledger import (
    AsyncRepository,
    ChatMessage,
    ConflictError,
    Context,
    FormatError,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
    Run,
    Session,
)
from chatledger.integrations.kit import (
    append,
    awaited,
    check_repository,
    dig,
    each_session,
    edition_of,
    free_key,
    in_transaction,
    latest,
    remembered,
    require,
)

require("pydantic_ai", extra="pydantic-ai")

from pydantic_ai import AgentRunResult
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)
from pydantic_ai.messages import ModelMessage, ModelResponse

from chatledger.integrations.pydantic_ai_messages import (
    NAME,
    decode,
    decode_groups,
    encode,
    encode_groups,
)
from chatledger.integrations.pydantic_ai_runs import ChatLedgerRuns, count_unsaved, recorded

__all__ = [
    "ChatLedgerRuns",
    "ChatLedgerStore",
    "decode",
    "encode",
    "load",
    "load_sync",
    "save",
    "save_sync",
]

R = TypeVar("R")

_RECORD = "pydantic_ai/record"
_DETAILS = "pydantic_ai/details"  # Apart, so that a save never undoes an update.
_SCOPE = "pydantic_ai_scope"  # In the session's metadata, to list by.
_COPIED = {"key", "metadata", "created_at"}
_ADAPTER = TypeAdapter(ConversationRecord)
_FIRST_KEY = "entry/0/"
_LEFT = "pydantic_ai/left/"
_MOST_EMPTY = 10_000
_LOADED = "_chatledger_session"  # An attribute of each part that `load` gives: where it is stored.
_EVERY = {"include_deleted": True, "load_media": False}


class ChatLedgerStore(ConversationStore):
    """Keeps each conversation in the session whose key is its `conversation_id`.

    `types` lists the pydantic models, dataclasses and enums to rebuild, as in tools' results.
    With `inherited`, the replies that it writes are not spend, as when a history is copied in.
    It reaches only the repository's owner, whatever `scope` a call names, and costs no I/O to make.
    """

    def __init__(
        self,
        repository: Repository | AsyncRepository,
        *,
        types: Iterable[type] = (),
        inherited: bool = False,
    ) -> None:
        check_repository(repository)
        self._repository, self._types, self._inherited = repository, tuple(types), inherited
        self._recent: deque[_Stored] = deque(maxlen=1)
        # By key, the sessions that `load` found empty. They have no revision to guard a save.
        self._empty: OrderedDict[str, int] = OrderedDict()

    async def load(
        self, conversation_id: str, *, limit: int | None = None, scope: str | None = None
    ) -> Conversation | None:
        """The conversation, or None. If its session is then erased, saving this turn is refused."""
        loaded = await super().load(conversation_id, limit=limit, scope=scope)
        self._empty.pop(conversation_id, None)
        with suppress(NotFoundError):
            if not loaded:
                session, _ = await awaited(edition_of, self._repository, conversation_id)
                self._empty[conversation_id] = session.session_id
        if len(self._empty) > _MOST_EMPTY:
            self._empty.popitem(last=False)
        return loaded

    async def save(
        self, conversation: Conversation | AgentRunResult[Any], *, scope: str | None = None
    ) -> list[ConversationEntry]:
        """Store what is new. A recorded run's replies count even if that is refused."""
        try:
            return await super().save(conversation, scope=scope)
        except ConversationConflict:
            given = conversation
            messages = given.messages if isinstance(given, Conversation) else given.all_messages()
            await awaited(count_unsaved, self._repository, messages)
            raise

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        """The conversation's record, also if another framework wrote its messages."""
        stored = await self._call(_Records.read, conversation_id)
        return stored.record if stored else None

    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> Sequence[ConversationRecord]:
        """The owner's conversations, or those of one `scope`, latest first."""
        return await self._call(_Records.read_all, scope, limit)

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        """Store the record and its new entries, all or none. A line that it leaves is a variant."""
        seen = self._empty.get(record.conversation_id, 0)
        given = record, new_entries, expected_revision, self._inherited, seen
        await self._call(_Records.write, *given)
        self._empty.pop(record.conversation_id, None)

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        """Change the title, which is the session's, or the metadata."""
        arguments = conversation_id, details, expected_revision, expected or {}
        return await self._call(_Records.write_details, *arguments)

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        """Soft-delete the session. Its id may be used again at once; `purge` deletes for good."""
        await self._call(_Records.delete, conversation_id, expected_revision)
        self._empty.pop(conversation_id, None)

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        """One entry, looked for in each of the owner's conversations."""
        return (await self.read_history(entry_id, limit=1))[0]

    async def read_history(
        self, head_id: str | None, *, limit: int | None = None
    ) -> list[ConversationEntry]:
        """The history up to an entry, looked for in each of the owner's conversations."""
        return await self._history(None, head_id, limit)

    async def _history_of(
        self, record: ConversationRecord, *, limit: int | None = None, up_to: str | None = None
    ) -> list[ConversationEntry] | None:
        # A private hook, and the only one that names the conversation. If it goes, `read_history`
        # gives the same answers after a search.
        try:
            return await self._history(record.conversation_id, up_to or record.head_id, limit)
        except KeyError:
            current = await self.read_record(record.conversation_id)
            if current and current.revision == record.revision:
                return []  # A branch whose last message was deleted through the repository.
            return None

    async def _history(
        self, key: str | None, head_id: str | None, limit: int | None
    ) -> list[ConversationEntry]:
        if head_id is None or limit == 0:
            return []
        # One more than is asked for, which is the first one's parent.
        line = await self._call(_Records.history, head_id, key, limit and limit + 1)
        parents = [None, *(entry_id for entry_id, _ in line)]
        return [
            ConversationEntry(id=entry_id, parent_id=parent, message=message)
            for parent, (entry_id, message) in zip(parents, line, strict=False)
        ][-(limit or 0) :]

    async def _call(self, method: Callable[..., R], *args: Any) -> R:
        def call(repository: Repository) -> R:
            return method(_Records(repository, self._types, self._recent), *args)

        return await awaited(call, self._repository)


# A history that is loaded and saved by hand


async def load(
    repository: Repository | AsyncRepository,
    session: int | str,
    *,
    types: Iterable[type] = (),
    **options: Any,
) -> list[ModelMessage]:
    """A run's `message_history`; empty for a new key. `options` go to `get_context`."""
    return await awaited(load_sync, repository, session, types=types, **options)


async def save(
    repository: Repository | AsyncRepository, session: int | str, messages: Iterable[ModelMessage]
) -> None:
    """Add those of a run's messages that the session does not have yet, all or none.

    It passes over what `load` gave from that session, and knows other messages by their times, so
    a retry adds nothing, even after an edit. Loaded messages of a session that is gone by now
    raise `ConflictError`.
    """
    await awaited(save_sync, repository, session, messages)


def load_sync(
    repository: Repository, session: int | str, *, types: Iterable[type] = (), **options: Any
) -> list[ModelMessage]:
    """`load`, for `run_sync`."""
    _refuse_async(repository)
    try:
        context = repository.get_context(session, **options)
    except NotFoundError:
        if isinstance(session, int):
            raise
        return []
    rows = repository.list_messages(session) if _needs_no_mending(context) else _reopened(context)
    history = encode(rows, types=types)
    for part in (part for message in history for part in message.parts):
        vars(part)[_LOADED] = repository.owner, session
    return history


def save_sync(repository: Repository, session: int | str, messages: Iterable[ModelMessage]) -> None:
    """`save`, for `run_sync`."""
    _refuse_async(repository)
    new, loaded = _apart(messages, (repository.owner, session))
    try:
        _save(repository, session, new, loaded)
    except (ConflictError, NotFoundError):
        count_unsaved(repository, new)
        raise


def _save(
    repository: Repository, session: int | str, new: list[ModelMessage], loaded: list[ModelMessage]
) -> None:
    rows = list(map(Message.from_model, decode(new)))
    # The last reply that was loaded shows whether this is still the session that it came from.
    replies = [m for m in loaded if isinstance(m, ModelResponse) and m.run_id]
    witnesses = {_Moment(True, reply.timestamp.timestamp(), "") for reply in replies[-1:]}
    times = [moment.time for moment in (*witnesses, *(mark.moment for mark in _marks(rows)))]
    known = _stored_since(repository, session, min(times, default=0)) if rows or loaded else []
    if loaded and not (known and witnesses <= {mark.moment for mark in _marks(known)}):
        raise ConflictError("some of these messages were loaded from a session that is gone")
    while unsaved := _unsaved(rows, known):
        try:
            with _by_run(repository, session, rows, unsaved) as (writer, batches):
                for run, batch in batches:
                    append(writer, session, batch, run)
            return
        except ConflictError:  # A key's holder may be aside, or have come meanwhile.
            keys, holders = [row.key or "" for row in unsaved], []
            with suppress(NotFoundError):
                holders = repository.get_messages(session, keys, **_EVERY)
            if not holders:
                raise
            known += holders


@contextmanager
def _by_run(
    repository: Repository, session: int | str, rows: list[Message], new: list[Message]
) -> Iterator[tuple[Repository, list[tuple[Run | None, list[Message]]]]]:
    """The `new` among the rows, in a batch for each recorded run, and what to write them with."""
    marks = dict(zip(map(id, rows), _marks(rows), strict=True)) if recorded else {}
    runs, replies = [], []

    @cache
    def session_id() -> int:
        with suppress(NotFoundError):
            return repository.get_session(session).session_id
        return 0

    for row in new:
        mark = marks.get(id(row))
        record = mark and recorded.get((repository.owner, mark.run_id))
        # What was saved before may be copied to a new session of that key, but not its run.
        is_copy = record and record.saved and record.run.session_id != session_id()
        runs.append(record.run if record and record.session == session and not is_copy else None)
        if mark and record and row.role == "assistant":
            row.inherited = row.inherited or mark.moment.time in record.counted
            replies.append((record, mark.moment.time))
    groups = groupby(zip(runs, new, strict=True), key=lambda pair: pair[0])
    batches = [(run, [row for _, row in pairs]) for run, pairs in groups] or [(None, [])]
    with repository.transaction() if len(batches) > 1 else nullcontext(repository) as writer:
        yield writer, batches
    for record, time in replies:
        record.saved.add(time)


def _refuse_async(repository: object) -> None:
    if isinstance(repository, AsyncRepository):
        raise InvalidInputError("an AsyncRepository needs `await load(...)` and `await save(...)`")


def _needs_no_mending(context: Context) -> bool:
    """Whether the context differs from the session only in what Pydantic AI sees to by itself."""
    kinds = {repair.kind for repair in context.repairs}
    harmless = {"dropped_empty", "dropped_reasoning", "closed_call", "wrapped_arguments"}
    is_ours = all(NAME in m.extras for m in context.messages if m.role == "assistant")
    return bool(kinds) and kinds <= harmless and is_ours and not context.left_out


def _reopened(context: Context) -> list[ChatMessage]:
    """The messages, less results made up for the last calls, which may be awaiting approval."""
    messages = list(context.messages)
    results: list[ChatMessage] = []
    while messages and messages[-1].role == "tool":
        results.insert(0, messages.pop())
    if messages and NAME in messages[-1].extras:
        closed = {repair.tool_call_id for repair in context.repairs if repair.kind == "closed_call"}
        results = [m for m in results if m.extras or m.tool_call_id not in closed]
    return messages + results


def _apart(
    messages: Iterable[Any], origin: tuple[str, int | str]
) -> tuple[list[ModelMessage], list[ModelMessage]]:
    """The messages less all parts that `load` gave from `origin`, and those that had any."""
    new, loaded = [], []
    for message in messages:
        given = getattr(message, "parts", ())  # What is no message is for `decode` to refuse.
        parts = [part for part in given if getattr(part, _LOADED, None) != origin]
        if len(parts) == len(given):
            new.append(message)
        else:
            loaded.append(message)
            new += [replace(message, parts=parts)] if parts else []
    return new, loaded


# Saving each message once. Pydantic AI gives no ids, but it gives each a time, to the microsecond.


class _Moment(NamedTuple):
    is_reply: bool
    time: float
    call_id: str


class _Mark(NamedTuple):
    """How a message is recognised. `row` is None where what it first said is no longer known."""

    moment: _Moment
    run_id: str
    row: Message | None

    def repeats(self, stored: "_Mark") -> bool:
        """Of two marks with one moment. A coarse or frozen clock gives that to several messages."""
        if self.run_id and stored.run_id and self.run_id != stored.run_id:
            return False
        return not (self.row and stored.row) or _said(self.row) == _said(stored.row)


def _marks(rows: Iterable[Message]) -> Iterator[_Mark]:
    """One for each row, from what Pydantic AI said of it, which edits and redactions keep."""
    fields: object = None  # A request's are with its first row.
    for row in rows:
        fields = dig(row.extras, NAME, "fields", 0) or (NAME in row.extras and fields)
        time = _time(dig(row.extras, NAME, "part", 0)) or _time(fields)
        moment = _Moment(row.role == "assistant", time, row.tool_call_id)
        run_id = str(dig(fields, "run_id") or "")
        yield _Mark(moment, run_id, None if row.usage_stale and time else row)


def _time(fields: object) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        return datetime.fromisoformat(dig(fields, "timestamp")).timestamp()
    return 0


def _said(row: Message) -> object:
    sizes = [
        part.size or len(base64.b64decode(part.data))
        for part in row.parts
        if part.type == "image" or part.type == "audio" or part.type == "file"
    ]
    links = [vars(part).get("url") or vars(part).get("file_id") for part in row.parts]
    return row.text, [call.id for call in row.tool_calls], sizes, list(filter(None, links))


def _stored_since(repository: Repository, session: int | str, time: float) -> list[Message]:
    """The session's last rows, back to one that was stored before `time`."""
    size = 2
    with suppress(NotFoundError):
        while True:
            rows = repository.list_messages(session, last=size, include_compacted=True, **_EVERY)
            if len(rows) < size or all(row.created_at < int(time * 1000) for row in rows[:2]):
                return rows
            size *= 8
    return []


def _unsaved(rows: list[Message], known: list[Message]) -> list[Message]:
    """The rows that repeat none of the `known`, each with a key that a retry would give it too."""
    stored: dict[_Moment, list[_Mark]] = defaultdict(list)
    for row, mark in zip(known, _marks(known), strict=True):
        if NAME in row.extras:
            stored[mark.moment].append(mark)
        # Release 0.1.0 made no rows of speech and summaries, which go by their request's time.
        for part in row.unread_parts:
            kind = dig(part, "part_kind")
            if kind == "speech" or (kind == "compaction" and dig(part, "content")):
                moment = _Moment(False, _time(dig(row.extras, NAME, "fields", 0)), "")
                stored[moment].append(_Mark(moment, mark.run_id, None))
    taken, unsaved = {row.key for row in known}, []
    for row, mark in zip(rows, _marks(rows), strict=True):
        alike = stored[mark.moment]
        if twins := [twin for twin in alike if mark.repeats(twin)]:
            alike.remove(min(twins, key=lambda twin: not twin.row))
            continue
        keys = (f"{NAME}/{row.role}/{mark.moment.time:.6f}/{number}" for number in count(1))
        row.key = next(key for key in keys if key not in taken)
        taken.add(row.key)
        unsaved.append(row)
    return unsaved


# The store's records


class _Entry(NamedTuple):
    id: str
    rows: list[Message]
    message: ModelMessage


_Said = tuple[str, ModelMessage]  # An entry without its rows.


class _Stored(NamedTuple):
    session: Session
    record: ConversationRecord
    edition: int = 0


class _Records(NamedTuple):
    """An owner's conversations. `types` are the classes to rebuild in their messages.

    A turn asks for its record three times, so `recent` holds the last one that was read. It is
    never trusted beyond its session's version and edition, nor kept from a transaction.
    """

    repository: Repository
    types: Sequence[type]
    recent: deque[_Stored]

    def read(self, key: str) -> _Stored | None:
        with suppress(NotFoundError):
            session, edition = edition_of(self.repository, key)
            known = (s for s in list(self.recent) if (s.session, s.edition) == (session, edition))
            if stored := next(known, None) or self._with_record(session):
                if not in_transaction(self.repository):
                    self.recent.append(stored._replace(edition=edition))
                return stored._replace(record=deepcopy(stored.record))
        return None

    def read_all(self, scope: str | None, limit: int | None) -> list[ConversationRecord]:
        records = (record for _, record in self._each(scope) if scope in (None, record.scope))
        return sorted(islice(records, limit), key=lambda record: record.updated_at, reverse=True)

    def history(self, entry_id: str, key: str | None, last: int | None) -> list[_Said]:
        if key and last is None:
            with suppress(NotFoundError):
                line = _Tree(self.repository, key, self.types).whole()
                if line and line[-1][0] == entry_id:
                    return line
        return [(entry.id, entry.message) for entry in self.line_to(entry_id, key, last)]

    def line_to(self, entry_id: str, key: str | None, last: int | None = None) -> list[_Entry]:
        """The line that ends with an entry of this conversation or, without a `key`, of any."""
        sessions = [key] if key else (stored.session.session_id for stored in self._each(None))
        for session in sessions:
            with suppress(NotFoundError):
                if line := _Tree(self.repository, session, self.types).line_to(entry_id, last):
                    return line
        raise KeyError(entry_id)

    def write(
        self,
        record: ConversationRecord,
        entries: Sequence[ConversationEntry],
        expected: str | None,
        inherited: bool,
        seen: int,
    ) -> None:
        """A new conversation must start in the session that was `seen` under its key, if any."""
        key = record.conversation_id
        base = entries[0].parent_id if entries else record.head_id
        known = [each for each in list(self.recent) if each.session.key == key]
        known = [each for each in known if each.record.revision == expected]
        for stored in chain(known, self._attempts(key, expected)):
            with suppress(ConflictError, NotFoundError):
                is_rewrite = entries and stored and stored.record.head_id != base
                left = _Tree(self.repository, key, self.types).current() if is_rewrite else []
                messages = _to_messages(entries, left, inherited)
                if stored and (stored.record.head_id, stored.record.scope) == (base, record.scope):
                    self._append(stored.session, record, messages)
                    return
                with self.repository.transaction() as transaction:
                    locked = self._replace(repository=transaction)
                    session = locked._move(stored, record, base) if stored else None
                    session = session or locked._start(record, base)
                    if not stored and seen not in (0, session.session_id):
                        raise ConversationConflict(key)
                    locked._append(session, record, messages)
                return

    def write_details(
        self, key: str, details: ConversationDetails, revision: str, expected: ConversationDetails
    ) -> ConversationRecord:
        for stored in self._attempts(key, revision):
            assert stored
            if any(getattr(stored.record, name) != value for name, value in expected.items()):
                break
            record = replace(stored.record, **details)
            with suppress(ConflictError, NotFoundError), self.repository.transaction() as locked:
                _write_details(locked, stored.session, record)
                return record
        raise ConversationConflict(key)

    def delete(self, key: str, revision: str) -> None:
        for stored in self._attempts(key, revision):
            assert stored
            with suppress(ConflictError, NotFoundError), self.repository.transaction() as locked:
                session = stored.session
                locked.update_session(session.session_id, expected_version=session.version)
                locked.delete_session(session.session_id)
                return

    def _attempts(self, key: str, revision: str | None) -> Iterator[_Stored | None]:
        """The conversation, and again each time that its session changes under this revision."""
        tried = set()
        while True:
            stored = self.read(key)
            version = stored and stored.session.version
            if (stored.record.revision if stored else None) != revision or version in tried:
                raise ConversationConflict(key)
            tried.add(version)
            yield stored

    def _each(self, scope: str | None) -> Iterator[_Stored]:
        for session in each_session(self.repository, metadata=_labels(scope)):
            with suppress(NotFoundError):
                if stored := self._with_record(session):
                    yield stored

    def _with_record(self, session: Session) -> _Stored | None:
        """None for a session that has no key, or has neither a record nor a message."""
        if not session.key:
            return None
        state = self.repository.get_state(session.session_id, _RECORD, _DETAILS)
        saved, details = state.get(_RECORD), state.get(_DETAILS, {})
        fields = {"conversation_id": session.key, "metadata": details.get("metadata")}
        fields["title"] = session.title or details.get("blank_title")
        base = saved["record"] if saved else {"head_id": None, "revision": session.session_id}
        record = _ADAPTER.validate_python(base | fields | {"revision": str(base["revision"])})
        if not saved or saved["version"] != session.version:
            self._follow_messages(session, record)
        return _Stored(session, record) if saved or record.head_id else None

    def _follow_messages(self, session: Session, record: ConversationRecord) -> None:
        line = _Tree(self.repository, session.session_id, self.types).current(1)
        head = line[-1].id if line else None
        if head != record.head_id:
            record.head_id, record.revision = head, f"{record.revision}+{head}"
            record.deferred_tool_requests = None
            record.updated_at = datetime.fromtimestamp(session.updated_at / 1000, UTC)

    def _append(
        self, session: Session, record: ConversationRecord, messages: list[Message]
    ) -> None:
        fields = _dump(record, exclude={"conversation_id", "title", "metadata"})
        with _by_run(self.repository, record.conversation_id, messages, messages) as (writer, runs):
            for version, (run, batch) in enumerate(runs, session.version):
                state = {_RECORD: {"version": version + 1, "record": fields}}
                if run and run.session_id != session.session_id:  # Deleted after the run began.
                    raise ConversationConflict(record.conversation_id)
                given = {"state": state, "expected_version": version}
                append(writer, session.session_id, batch, run, **given)

    def _move(self, stored: _Stored, record: ConversationRecord, base: str | None) -> Session:
        session = self.repository.update_session(
            stored.session.session_id,
            metadata=stored.session.metadata | _labels(record.scope),
            expected_version=stored.session.version,
        )
        tree = _Tree(self.repository, session.session_id, self.types)
        if base != stored.record.head_id and not tree.move_to(base, record.branches):
            raise ConversationConflict(record.conversation_id)
        return self.repository.get_session(session.session_id)

    def _start(self, record: ConversationRecord, base: str | None) -> Session:
        key = record.conversation_id
        free_key(self.repository, key)
        if base is None:
            # The host may have made the session already, with a title.
            session = self.repository.get_or_create_session(key)
            labels = session.metadata | _labels(record.scope)
            session = self.repository.update_session(key, metadata=labels)
            # An empty session may be an ADK user's, who would then read this scope's messages.
            if self._with_record(session) or (record.scope is not None and "adk_user" in labels):
                raise ConversationConflict(key)
        else:
            session = self._fork(record, base)
        if (record.title, record.metadata) != (None, None):
            return _write_details(self.repository, session, record)
        return session

    def _fork(self, record: ConversationRecord, base: str) -> Session:
        try:
            rows = [row for entry in self.line_to(base, record.forked_from) for row in entry.rows]
        except KeyError:
            raise ConversationConflict(record.conversation_id) from None
        # `fork_session` copies only the current line, but it lets a redaction find the fork.
        source, key = rows[0].session_id, record.conversation_id
        shared = [row for row in rows if not row.aside]
        start = shared or self.repository.list_messages(source, include_compacted=True, limit=1)
        at = start[-1].message_id if start else None
        self.repository.fork_session(
            source, at=at, key=key, title="", metadata=_labels(record.scope)
        )
        if not shared:
            self.repository.clear_messages(key)
        copies = [
            Message.from_model(row.to_model(), **row.model_dump(include=_COPIED), inherited=True)
            for row in rows
            if row.aside
        ]
        append(self.repository, key, copies)
        return self.repository.get_session(key)


def _write_details(locked: Repository, session: Session, record: ConversationRecord) -> Session:
    details = _dump(record, include={"metadata"})
    details["blank_title"] = "" if record.title == "" else None
    session = locked.update_session(
        session.session_id, title=record.title or "", touch=False, expected_version=session.version
    )
    locked.set_state(session.session_id, {_DETAILS: details})
    return session


def _labels(scope: str | None) -> dict[str, str]:
    return {} if scope is None else {_SCOPE: scope}


def _dump(record: ConversationRecord, **fields: Any) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(_ADAPTER.dump_python(record, mode="json", **fields))
    raise FormatError("a conversation's metadata and deferred requests must fit in JSON")


# The store's entries


def _to_messages(
    entries: Sequence[ConversationEntry], left: Sequence[_Entry], inherited: bool
) -> list[Message]:
    """A rewritten history repeats messages of the line that it has `left`.

    Those replies are paid for. An edit or a redaction stands, though the caller's copy be older.
    """
    paid, rows = {_call(entry.message) for entry in left} - {None}, []
    for entry, chats in zip(entries, decode_groups(e.message for e in entries), strict=True):
        is_paid = inherited or _call(entry.message) in paid
        for number, chat in enumerate(chats):
            rows.append(
                Message.from_model(chat, key=f"entry/{number}/{entry.id}", inherited=is_paid)
            )
    old = [row for entry in left for row in entry.rows]
    edits = {m[:2]: row for row, m in zip(old, _marks(old), strict=True) if m.run_id and not m.row}
    for place, mark in enumerate(_marks(rows) if edits else ()):
        if edited := edits.get(mark[:2]):
            kept = rows[place].model_dump(include={"key", "inherited"})
            rows[place] = Message.from_model(edited.to_model(), usage_stale=True, **kept)
    return rows


def _call(message: ModelMessage) -> object:
    """Which call to a model gave this message, whatever has been done to its parts."""
    if isinstance(message, ModelResponse):
        return message.timestamp, message.provider_response_id, message.usage.total_tokens
    return None


class _Tree(NamedTuple):
    """One session's entries. `types` are the classes to rebuild in them."""

    repository: Repository
    session: int | str
    types: Sequence[type]

    def current(self, last: int | None = None) -> list[_Entry]:
        """The current line, or its `last` entries."""
        return latest(self.repository, self.session, last, self._entries)

    def whole(self) -> list[_Said]:
        def convert(rows: list[Message]) -> list[_Said]:
            return [(entry.id, entry.message) for entry in self._entries(rows)]

        return remembered(self.repository, self.session, (NAME, self.types), convert)

    def line_to(self, entry_id: str, last: int | None = None) -> list[_Entry]:
        """The line that ends with an entry, or at least its `last`; empty if none does."""
        line = self.current(last)
        if line and line[-1].id == entry_id:
            return line
        if found := _through(line if last is None else self.current(), entry_id):
            return found
        left = self.repository.get_state(self.session, _LEFT + entry_id)
        left = left or self.repository.get_state(self.session, prefix=_LEFT)
        for ids in left.values():
            rows = {row.message_id: row for row in self.repository.get_messages(self.session, ids)}
            if found := _through(self._entries([rows[n] for n in ids if n in rows]), entry_id):
                return found
        return []

    def move_to(self, entry_id: str | None, tips: Sequence[str]) -> bool:
        """Make the current line end with an entry, or before the first. False if it is gone.

        Of the lines that were left, this one among them, only those that end in `tips` stay noted.
        """
        line = self.line_to(entry_id, 1) if entry_id else []
        if entry_id and not line:
            return False
        self._note_current_line(tips)
        end = line[-1].rows[-1] if line else None
        if end and end.aside:
            self.repository.switch_variant(self.session, end.message_id)
        after = end.message_id if end else None
        following = self.repository.list_messages(
            self.session, after=after, include_compacted=True, limit=1
        )
        for row in following:
            self.repository.branch(self.session, row.message_id)
        return True

    def _note_current_line(self, tips: Sequence[str]) -> None:
        line = self.current()
        noted = self.repository.get_state(self.session, prefix=_LEFT)
        changes: dict[str, list[int] | None] = dict.fromkeys(
            noted.keys() - {_LEFT + tip for tip in tips}
        )
        if line and line[-1].id in tips:
            changes[_LEFT + line[-1].id] = [row.message_id for entry in line for row in entry.rows]
        self.repository.set_state(self.session, changes)

    def _entries(self, rows: list[Message]) -> list[_Entry]:
        entries = []
        for group, message in encode_groups(rows, types=self.types):
            key = group[0].key or ""
            if not key.startswith(_FIRST_KEY):
                entries.append(_Entry(str(group[-1].message_id), group, message))
                continue
            entry_id = key.removeprefix(_FIRST_KEY)
            own = [row for row in group if row.key and row.key.endswith(entry_id)]
            if len(own) < len(group):  # A saved request does not grow by what others add to it.
                entries += self._entries(own) + self._entries([r for r in group if r not in own])
            else:
                entries.append(_Entry(entry_id, group, message))
        return entries


def _through(line: list[_Entry], entry_id: str) -> list[_Entry]:
    ends = (end for end, entry in enumerate(line, 1) if entry.id == entry_id)
    return line[: next(ends, 0)]
