"""Pydantic AI's record of a conversation, as a session and its state.

The messages have the last word. If another writer has changed where they end, the record shows
that end under a new revision, so a run that began before it cannot be saved.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
)

from chatledger import ConflictError, FormatError, Message, NotFoundError, Repository, Session
from chatledger.integrations.kit import each_session, free_key
from chatledger.integrations.pydantic_ai.entries import Entry, Tree, to_messages

_RECORD = "pydantic_ai/record"
_DETAILS = "pydantic_ai/details"  # Apart, so that a save never undoes an update.
_SCOPE = "pydantic_ai_scope"  # In the session's metadata, to list by.
_COPIED = {"key", "metadata", "created_at"}
_ADAPTER = TypeAdapter(ConversationRecord)


class Stored(NamedTuple):
    session: Session
    record: ConversationRecord


class Records(NamedTuple):
    """An owner's conversations. `types` are the classes to rebuild in their messages.

    A turn asks for its record three times, so `recent` holds the last one that was read. It is
    never trusted beyond its session's version.
    """

    repository: Repository
    types: Sequence[type]
    recent: deque[Stored]

    def read(self, key: str) -> Stored | None:
        with suppress(NotFoundError):
            session = self.repository.get_session(key)
            known = (stored for stored in list(self.recent) if stored.session == session)
            if stored := next(known, None) or self._with_record(session):
                self.recent.append(stored)
                return stored._replace(record=deepcopy(stored.record))
        return None

    def read_all(self, scope: str | None, limit: int | None) -> list[ConversationRecord]:
        records = (record for _, record in self._each(scope) if scope in (None, record.scope))
        return sorted(islice(records, limit), key=lambda record: record.updated_at, reverse=True)

    def line_to(self, entry_id: str, key: str | None, count: int | None = None) -> list[Entry]:
        """The line that ends with an entry of this conversation or, without a `key`, of any."""
        sessions = [key] if key else (stored.session.session_id for stored in self._each(None))
        for session in sessions:
            with suppress(NotFoundError):
                if line := Tree(self.repository, session, self.types).line_to(entry_id, count):
                    return line
        raise KeyError(entry_id)

    def write(
        self, record: ConversationRecord, entries: Sequence[ConversationEntry], expected: str | None
    ) -> None:
        key = record.conversation_id
        base = entries[0].parent_id if entries else record.head_id
        known = [each for each in list(self.recent) if each.session.key == key]
        known = [each for each in known if each.record.revision == expected]
        for stored in chain(known, self._attempts(key, expected)):
            with suppress(ConflictError, NotFoundError):
                is_rewrite = entries and stored and stored.record.head_id != base
                left = Tree(self.repository, key, self.types).current() if is_rewrite else []
                messages = to_messages(entries, left)
                if stored and (stored.record.head_id, stored.record.scope) == (base, record.scope):
                    self._append(stored.session, record, messages)
                    return
                with self.repository.transaction() as transaction:
                    locked = self._replace(repository=transaction)
                    session = (
                        locked._move(stored, record, base)
                        if stored
                        else locked._start(record, base)
                    )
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

    def _attempts(self, key: str, revision: str | None) -> Iterator[Stored | None]:
        """The conversation, and again each time that its session changes under this revision."""
        tried = set()
        while True:
            stored = self.read(key)
            version = stored and stored.session.version
            if (stored.record.revision if stored else None) != revision or version in tried:
                raise ConversationConflict(key)
            tried.add(version)
            yield stored

    def _each(self, scope: str | None) -> Iterator[Stored]:
        for session in each_session(self.repository, metadata=_labels(scope)):
            with suppress(NotFoundError):
                if stored := self._with_record(session):
                    yield stored

    def _with_record(self, session: Session) -> Stored | None:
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
        return Stored(session, record) if saved or record.head_id else None

    def _follow_messages(self, session: Session, record: ConversationRecord) -> None:
        line = Tree(self.repository, session.session_id, self.types).current(1)
        head = line[-1].id if line else None
        if head != record.head_id:
            record.head_id, record.revision = head, f"{record.revision}+{head}"
            record.deferred_tool_requests = None
            record.updated_at = datetime.fromtimestamp(session.updated_at / 1000, UTC)

    def _append(
        self, session: Session, record: ConversationRecord, messages: list[Message]
    ) -> None:
        fields = _dump(record, exclude={"conversation_id", "title", "metadata"})
        state = {_RECORD: {"version": session.version + 1, "record": fields}}
        self.repository.append(
            session.session_id, *messages, state=state, expected_version=session.version
        )

    def _move(self, stored: Stored, record: ConversationRecord, base: str | None) -> Session:
        session = self.repository.update_session(
            stored.session.session_id,
            metadata=stored.session.metadata | _labels(record.scope),
            expected_version=stored.session.version,
        )
        tree = Tree(self.repository, session.session_id, self.types)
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
            if self._with_record(session):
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
        last, key, labels = rows[-1], record.conversation_id, _labels(record.scope)
        if not last.aside:
            return self.repository.fork_session(
                last.session_id, at=last.message_id, key=key, title="", metadata=labels
            )
        # `fork_session` copies only the current line.
        self.repository.create_session(key=key, metadata=labels)
        copies = [
            Message.from_model(row.to_model(), **row.model_dump(include=_COPIED), inherited=True)
            for row in rows
        ]
        self.repository.append(key, *copies)
        return self.repository.get_session(key)


def _write_details(locked: Repository, session: Session, record: ConversationRecord) -> Session:
    details = _dump(record, include={"metadata"}) | {
        "blank_title": "" if record.title == "" else None
    }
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
