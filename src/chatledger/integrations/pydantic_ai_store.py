"""Pydantic AI's conversation store.

The store keeps a conversation's record in its session's state, and the messages have the last
word. If another writer has changed where they end, the record shows that end under a new revision,
so a run that began before it cannot be saved.

The tree of entries is the session's current line and its variants. An entry's id is in the keys of
its messages, and what was written elsewhere goes by its message id. A line that is left is noted
as a list of message ids.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter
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

from chatledger import (
    AsyncRepository,
    ConflictError,
    FormatError,
    Message,
    NotFoundError,
    Repository,
    Session,
)
from chatledger.integrations.kit import (
    append,
    awaited,
    check_repository,
    each_session,
    edition_of,
    free_key,
    in_transaction,
    latest,
    remembered,
)
from chatledger.integrations.pydantic_ai_messages import (
    NAME,
    decode_groups,
    encode_groups,
)
from chatledger.integrations.pydantic_ai_runs import count_unsaved
from chatledger.integrations.pydantic_ai_saving import by_run, marks

R = TypeVar("R")

_RECORD = "pydantic_ai/record"
_DETAILS = "pydantic_ai/details"  # Apart, so that a save never undoes an update.
_SCOPE = "pydantic_ai_scope"  # In the session's metadata, to list by.
_COPIED = {"key", "metadata", "created_at"}
_ADAPTER = TypeAdapter(ConversationRecord)
_FIRST_KEY = "entry/0/"
_LEFT = "pydantic_ai/left/"
_MOST_EMPTY = 10_000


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
        records = (each.record for each in self._each(scope) if scope in (None, each.record.scope))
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
        with by_run(self.repository, record.conversation_id, messages, messages) as (writer, runs):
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
    edits = {m[:2]: row for row, m in zip(old, marks(old), strict=True) if m.run_id and not m.row}
    for place, mark in enumerate(marks(rows) if edits else ()):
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
