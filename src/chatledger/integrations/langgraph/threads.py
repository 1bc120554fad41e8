"""One thread: what a saver remembers of it, reading its messages, and one write to it.

A message is appended when it is first seen, wherever that is. When a checkpoint then shows what
the conversation has become, messages that are not part of it are set aside, and the others are put
in its order. A subgraph's are aside from the start. Messages that the saver did not put on the line
are left alone.
"""

import asyncio
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.base import SerializerProtocol

from chatledger import ConflictError, Message, NotFoundError, Repository, Run
from chatledger.formats.checkpoints import (
    CHUNKS,
    LINE,
    PREFIX,
    REDACTED,
    REVISIONS,
    SHELLS,
    Folded,
    Packed,
    Redaction,
    fold,
    missing_chunks,
    unfold,
)
from chatledger.integrations.kit import Cache, bytes_of, edition_of
from chatledger.integrations.langchain import encode
from chatledger.integrations.langchain.callback import Account
from chatledger.integrations.langchain.middleware import key_for
from chatledger.integrations.langgraph.messages import (
    Hollower,
    as_reloaded,
    duplicate,
    fill,
    has_shell,
    in_shell,
    is_same,
    note,
    to_row,
)
from chatledger.integrations.langgraph.versions import RUNTIME

L = TypeVar("L")

_ATTEMPTS = 30
_TRAIL = 32
_RUN = "__pregel_chatledger_run"  # LangGraph keeps such keys out of metadata and streams.
_OVERHEAD = 500  # About the bytes that it takes to find a message, or a thread's memory.


@dataclass
class Line:
    """The saver's own messages on the session's current line, and what belongs there.

    That is the `conversation` of one checkpoint, and after it the `pending` messages, each with
    the checkpoint under which it was first seen. Calls arrive out of order, so they are placed by
    checkpoint ids, which rise.

    `trail` has a token for each of the savers' latest writes.
    `redacted` has the LangChain id of each row that was redacted, on the line or not.
    """

    next_id: int
    shown: list[int]
    conversation: list[int]
    trail: list[str]
    redacted: dict[int, str | None]
    checkpoint: str = ""
    pending: dict[int, str] = field(default_factory=dict)


@dataclass
class Memory:
    """What is known of one session. It holds for one `edition`; its `line`, for one `version`."""

    session_id: int = 0
    edition: int = 0
    version: int = 0
    line: Line | None = None
    messages: dict[int, BaseMessage | None] = field(default_factory=dict)  # None: deleted.
    by_name: dict[str, list[int]] = field(default_factory=dict)
    chunks: dict[str, Folded] = field(default_factory=dict)
    # The stored values of one checkpoint, or None where a channel has none. They never change.
    values: dict[str, bytes | None] = field(default_factory=dict)
    size: int = _OVERHEAD
    # The serializer behind the unusual messages here, if any. Another may allow other classes.
    serde: object = None

    def reset(self, session_id: int = 0, edition: int = 0, version: int = 0) -> None:
        vars(self).update(vars(Memory(session_id, edition, version)))

    def add(self, message_id: int, message: BaseMessage) -> None:
        self.messages[message_id] = message
        self.by_name.setdefault(_name(message), []).append(message_id)
        self.size += _OVERHEAD + bytes_of(message)

    def keep_values(self, values: dict[str, bytes | None]) -> None:
        self.size += bytes_of(values) - bytes_of(self.values)
        self.values = values

    def namesakes(self, message: BaseMessage) -> Iterator[tuple[int, BaseMessage]]:
        """The known messages with this one's id or, if it has none, its text."""
        for message_id in self.by_name.get(_name(message), ()):
            if known := self.messages[message_id]:
                yield message_id, known


def _name(message: BaseMessage) -> str:
    return message.id or str(message.text)


@dataclass(eq=False)
class Track:
    """The run of one graph or subgraph in an invocation, as far as it has been recorded.

    `agent` and `call_id` are as its metadata has them, perhaps inherited. `checkpoint` is the
    latest that it is known to have reached, and `interrupts` are those of its tasks there.
    """

    key: str
    name: str
    namespace: str
    parent: "Track | None"
    agent: str
    call_id: str
    is_resumed: bool = False
    run: Run | None = None
    reported: float = 0
    checkpoint: str = ""
    interrupts: dict[tuple[str, str], Sequence[Any]] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return self.run.status if self.run else ""


@dataclass(eq=False)
class Invocation:
    """One invocation of a graph with its subgraphs, whose state may outlive what is stored.

    It writes only to the session in which it began, so it cannot bring a deleted thread back. And
    it `holds` each message as it read or saved it, under its name and row. So after an edit through
    the repository it goes on referring to the edited row, and does not store the old text again.
    """

    name: tuple[object, str, str]
    loop: asyncio.AbstractEventLoop | None
    began_in: int = field(default_factory=threading.get_ident)
    session_id: int = 0
    holds: dict[str, dict[int, tuple[int, BaseMessage]]] = field(default_factory=dict)
    tracks: dict[tuple[str, str], Track] = field(default_factory=dict)
    # By a subgraph's namespace: its newest stored checkpoint, and the writes that wait for theirs.
    saved: dict[str, str] = field(default_factory=dict)
    early: dict[str, list[tuple[str, str, tuple[Any, ...]]]] = field(default_factory=dict)
    left_open: list[Run] = field(default_factory=list)  # By the invocations before it.
    replies: list[BaseMessage] = field(default_factory=list)  # Those that it has paid for.
    account: weakref.ref[Account] | None = None

    def hold(self, row: int, message: BaseMessage) -> None:
        self.holds.setdefault(_name(message), {})[id(message)] = row, message

    def namesakes(self, message: BaseMessage) -> Iterable[tuple[int, BaseMessage]]:
        return self.holds.get(_name(message), {}).values()


class Threads:
    """The invocations in progress, and the memories of recent threads up to about `size` bytes."""

    def __init__(self, size: int) -> None:
        self._memories, self._guard = Cache(size), threading.Lock()
        self._locks = weakref.WeakValueDictionary[tuple[object, ...], Any]()
        self._runs = weakref.WeakValueDictionary[tuple[object, str, str], Invocation]()

    def run_of(self, config: RunnableConfig, owner: str, key: str) -> Invocation | None:
        """The run that makes this call. Some subgraphs get only its `control`, not its config."""
        name, run = _run_name(config, owner, key), config["configurable"].get(_RUN)
        with self._guard:
            return run if run and run.name == name else self._runs.get(name)

    def begin_run(
        self, config: RunnableConfig, owner: str, key: str, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        """A run starts by reading its checkpoint, with its own config, which keeps it alive."""
        place, name = config["configurable"], _run_name(config, owner, key)
        is_nested = _RUN in place or place.get("checkpoint_ns")
        if name[0] and not (is_nested and self.run_of(config, owner, key)):
            with self._guard:
                place[_RUN] = self._runs[name] = Invocation(name, loop)

    def lock(self, kind: Callable[[], L], *name: object) -> L:
        """A graph saves from several threads or tasks at once. In turn, they share one memory."""
        with self._guard:
            lock: L = self._locks.setdefault(name, kind())
        return lock

    @contextmanager
    def borrowed(self, owner: str, key: str) -> Iterator[Memory]:
        """A thread's memory. After an error it may be ahead of the database, so it is dropped."""
        memory = self._memories.pop((owner, key)) or Memory()
        yield memory
        self._memories.put((owner, key), memory, memory.size)


def _run_name(config: RunnableConfig, owner: str, key: str) -> tuple[object, str, str]:
    """It starts with the run's `RunControl`, or with None for a call such as `get_state`."""
    return getattr(config["configurable"].get(RUNTIME), "control", None), owner, key


@dataclass
class Thread:
    """A thread, for the length of one call.

    Its new messages belong to `run`, and are off the line if it `is_nested`. An import dates them
    by `created_at`.
    """

    repository: Repository
    key: str
    memory: Memory
    invocation: Invocation | None
    serde: SerializerProtocol
    messages_key: str
    created_at: int = 0
    run: Run | None = None
    is_nested: bool = False

    @property
    def is_import(self) -> bool:
        return bool(self.created_at)

    def find(self, *, create: bool = False) -> bool:
        """Whether the session exists. What is remembered is dropped if it may have been edited."""
        memory, run, session, edition = self.memory, self.invocation, None, 0
        with suppress(NotFoundError):
            session, edition = edition_of(self.repository, self.key)
        # A run makes its session at once, so that it would notice its deletion in any durability.
        if not session and (not run.session_id if run else create):
            self.repository.get_or_create_session(self.key)
            session, edition = edition_of(self.repository, self.key)
        if run and run.session_id and not (session and session.session_id == run.session_id):
            raise ConflictError(f"thread {self.key!r} was deleted while this run was in progress")
        if not session:
            memory.reset()
            return False
        if (session.session_id, edition) == (memory.session_id, memory.edition):
            if session.version == memory.version:
                return True
            # It has only been appended to, unless the database has lost writes, as in a failover.
            known, memory.version, memory.line = memory.line, session.version, None
            if known and known.trail and known.trail[-1] in self.line.trail:
                return True
        memory.reset(session.session_id, edition, session.version)
        return True

    def state(self, names: Iterable[str]) -> dict[str, Any]:
        names = list(names)
        return self.repository.get_state(self.memory.session_id, *names) if names else {}

    def state_under(self, prefix: str, **options: Any) -> dict[str, Any]:
        return self.repository.get_state(self.memory.session_id, prefix=prefix, **options)

    def values(self, names: set[str]) -> dict[str, bytes]:
        """Those of these channels' versions that have a value."""
        known = self.memory.values
        found = {name: value for name in names if (value := known.get(name))}
        return found | self.state(names - known.keys())

    @property
    def line(self) -> Line:
        if self.memory.line is None:
            # The saver numbers its messages, so that one write holds them and what refers to them.
            stored = self.state([LINE, REDACTED])
            next_id, folded, *_, trail = stored.get(LINE, [1 + secrets.randbits(52), [], []])
            [shown] = self.unfolded([folded])
            redacted = dict(stored.get(REDACTED, ()))
            self.memory.line = Line(next_id, shown, list(shown), trail, redacted)
        return self.memory.line

    def unfolded(self, lists: Sequence[Folded]) -> list[list[int]]:
        chunks = self.memory.chunks
        while missing := {name for folded in lists for name in missing_chunks(folded, chunks)}:
            found = self.state(CHUNKS + name for name in missing)
            chunks.update((name, found[CHUNKS + name]) for name in missing)
        return [list(unfold(folded, chunks)) for folded in lists]

    def load(self, ids: Iterable[int]) -> None:
        """Bring these messages into memory."""
        if unknown := set(ids) - self.memory.messages.keys():
            rows = self.repository.get_messages(self.memory.session_id, sorted(unknown))
            self.remember(rows)
            self.memory.messages.update(dict.fromkeys(unknown - self.memory.messages.keys()))

    def remember(self, rows: Sequence[Message]) -> None:
        shells = self.state(f"{SHELLS}{row.message_id}" for row in rows if has_shell(row))
        for row, message in zip(rows, encode(rows), strict=True):
            shell = shells.get(f"{SHELLS}{row.message_id}")
            whole = in_shell(message, self.parsed(shell), row) if shell else message
            if shell:
                self.memory.serde = self.serde
            self.memory.add(row.message_id, whole)

    def parsed(self, stored: bytes) -> Any:
        """A stored value, with markers for the messages that were taken from it."""
        packed = Packed.parse(stored)
        return self.serde.loads_typed((packed.kind, packed.data))

    def unpacked(self, stored: Iterable[bytes], *, are_steps: bool = False) -> list[Any]:
        """Stored values, with copies of their messages that the graph is free to change.

        If they `are_steps` to be replayed, a deleted message takes its earlier versions along.
        """
        values = [Packed.parse(one) for one in stored]
        lists = self.unfolded([packed.ids for packed in values])
        self.load(rows := [message_id for ids in lists for message_id in ids])
        gone = self._deleted_names(rows) if are_steps else set()
        results = []
        for packed, ids in zip(values, lists, strict=True):
            value = self.serde.loads_typed((packed.kind, packed.data))
            copies = [None if m and m.id in gone else m for m in self._copies(ids)]
            results.append(fill(value, packed.token, copies) if ids else value)
        return results

    def _deleted_names(self, rows: list[int]) -> set[str]:
        """The ids of the messages whose last version among these rows is deleted."""
        known = self.memory.messages
        if not (revised := self.state({f"{REVISIONS}{row}" for row in rows if not known[row]})):
            return set()
        last = {
            message.id if (message := known[row]) else revised.get(f"{REVISIONS}{row}"): row
            for row in sorted(rows)
        }
        return {name for name, row in last.items() if name and not known[row]}

    def _copies(self, ids: list[int]) -> list[BaseMessage | None]:
        copies: list[BaseMessage | None] = []
        for message_id in ids:
            known = self.memory.messages[message_id]
            copies.append(known and duplicate(known))
            if known and self.invocation:
                self.invocation.hold(message_id, known)
        return copies


def make_change(
    thread: Thread, checkpoint_id: str, build: Callable[["Change"], object], *, create: bool = True
) -> None:
    """Make a change by what is remembered, and again from the database if that was out of date."""
    for attempt in range(_ATTEMPTS):
        if not (thread.memory.session_id or thread.find(create=create)):
            raise ConflictError(f"thread {thread.key!r} was deleted while it was being updated")
        with suppress(*(ConflictError, NotFoundError) * (attempt + 1 < _ATTEMPTS)):
            change = Change(thread, checkpoint_id, is_retry=attempt > 0)
            build(change)
            change.commit()
            return
        thread.memory.reset()


class Change:
    """One write to a thread: its new messages, the state that refers to them, and the line."""

    def __init__(self, thread: Thread, checkpoint_id: str, is_retry: bool) -> None:
        self._thread, self._memory = thread, thread.memory
        self._checkpoint_id, self._is_retry = checkpoint_id, is_retry
        self._state: dict[str, Any] = {}
        self._drafts: list[Message] = []
        self._replies: list[BaseMessage] = []
        self._taken_keys: set[str | None] = set()
        self._recognised: list[tuple[int, BaseMessage]] = []
        # Otherwise, whatever comes with a redacted message's id is taken for its old text.
        self.replaces_redacted = False

    def keep(self, name: str, value: object) -> None:
        """Store a value as it is."""
        self._store(name, value, "", [])

    def pack(self, name: str | None, value: object, *, is_chat: bool = False) -> list[int]:
        """Store a value's messages, and with a `name` the rest of it. Returns their ids."""
        hollower = Hollower(self._refer, self._thread.messages_key)
        hollowed = hollower.hollow(value, is_chat)
        if name:
            self._store(name, hollowed, hollower.token if hollower.ids else "", hollower.ids)
        return hollower.ids

    def _store(self, name: str, value: object, token: str, ids: list[int]) -> None:
        kind, data = self._thread.serde.dumps_typed(value)
        packed, run = Packed(kind, token, self._folded(ids), data), self._thread.invocation
        if redacted := self._thread.line.redacted:
            held = chain(self._recognised, *map(dict.values, run.holds.values() if run else ()))
            said = [(row, to_row(message)[0]) for row, message in held if row in redacted]
            packed = Redaction(said, "").of(packed, ids)
        self._state[name] = bytes(packed)

    def packed(self, name: str) -> bytes | None:
        return self._state.get(name)

    def show(self, conversation: list[int], *, with_new: bool = False) -> None:
        """Make this the line, as of this checkpoint; `with_new`, followed by the new messages."""
        line = self._thread.line
        line.conversation, line.checkpoint = conversation, self._checkpoint_id
        for draft in () if with_new else self._drafts:
            line.pending.pop(draft.message_id, None)

    def _refer(self, messages: list[BaseMessage]) -> list[int]:
        run, used = self._thread.invocation, set[int]()
        ids = [_equal_row(run.namesakes(m), m, used) if run else 0 for m in messages]
        if strangers := [(index, m) for index, m in enumerate(messages) if not ids[index]]:
            self._recall([message for _, message in strangers])
        for index, message in strangers:
            ids[index] = self._row_for(message, used)
            self._recognised.append((ids[index], message))
        return ids

    def _recall(self, strangers: list[BaseMessage]) -> None:
        """Load the rows that these messages could be. With an id, a key would tell."""
        if self._is_retry or any(not m.id or self._redacted_row(m) for m in strangers):
            self._thread.load(self._thread.line.shown)
        keys = {key_for(m.id) for m in strangers if not any(self._memory.namesakes(m))}
        if self._is_retry and (wanted := sorted(filter(None, keys))):
            get = self._thread.repository.get_messages
            rows = get(self._memory.session_id, wanted, include_deleted=True)
            self._taken_keys.update(row.key for row in rows)
            self._thread.remember([row for row in rows if not row.deleted_at])

    def _row_for(self, message: BaseMessage, used: set[int]) -> int:
        if found := _equal_row(self._memory.namesakes(message), message, used):
            return found
        message = as_reloaded(message, self._thread.serde)
        found = _equal_row(self._memory.namesakes(message), message, used)
        found = found or self._redacted_row(message) or self._add(message)
        used.update(() if message.id else [found])
        return found

    def _redacted_row(self, message: BaseMessage) -> int:
        if not message.id or self.replaces_redacted:
            return 0
        names, redacted = (message.id, key_for(message.id)), self._thread.line.redacted
        return max((row for row in redacted if redacted[row] in names), default=0)

    def _add(self, message: BaseMessage) -> int:
        line, key = self._thread.line, key_for(message.id)
        message_id, line.next_id = line.next_id, line.next_id + 1
        chat, shell = to_row(message)
        if shell:
            self.keep(f"{SHELLS}{message_id}", shell)
            self._memory.serde = self._thread.serde
        # A message that the graph has changed is another row, since old checkpoints need the first.
        earlier = [known for _, known in self._memory.namesakes(message)] if key else []
        is_revision = bool(earlier) or key in self._taken_keys
        if is_revision:
            self._state[f"{REVISIONS}{message_id}"] = key and message.id
        is_reply = chat.role == "assistant"
        is_paid = self._thread.is_import or _usage(message) in map(_usage, earlier)
        draft = Message.from_model(
            chat,
            message_id=message_id,
            key=None if is_revision else key,
            inherited=is_reply and is_paid,
            created_at=self._thread.created_at,
        )
        self._drafts.append(draft)
        self._replies += [message] * (is_reply and not is_paid)
        self._memory.add(message_id, message)
        if not self._thread.is_nested:
            line.pending[message_id] = self._checkpoint_id
        return message_id

    def _folded(self, ids: list[int]) -> Folded:
        chunks: dict[str, Folded] = {}
        folded = fold(ids, chunks)
        for name in chunks.keys() - self._memory.chunks.keys():
            self._state[CHUNKS + name] = self._memory.chunks[name] = chunks[name]
        return folded

    def commit(self) -> None:
        repository, memory = self._thread.repository, self._memory
        if self._drafts:
            run = self._run()
            new = [draft.message_id for draft in self._drafts if not (run and run.parent_id)]
            state = self._state_with_line(self._thread.line.shown + new)
            # Another process may have stored the same messages under these ids. That must be a
            # conflict: taken for a repeat, this write would lose its state.
            note(self._drafts[0], write=self._thread.line.trail[-1])
            repository.append(
                memory.session_id,
                *self._drafts,
                state=state,
                run=run,
                expected_version=memory.version,
            )
            memory.version += 1
        if invocation := self._thread.invocation:
            invocation.replies += self._replies
            for row, message in self._recognised:
                invocation.hold(row, duplicate(message))
        if memory.line:
            self._arrange()
        if self._state:  # A redaction since it was packed must be a conflict.
            repository.set_state(memory.session_id, self._state, expected_version=memory.version)

    def _run(self) -> Run | None:
        """What is written outside any invocation is a run of its own."""
        thread = self._thread
        if not (thread.run or thread.is_import):
            place = self._memory.session_id, PREFIX + secrets.token_hex(12)
            thread.run = thread.repository.record_run(
                *place, status="complete", name="update_state"
            )
        return thread.run

    def _arrange(self) -> None:
        line, memory = self._thread.line, self._memory
        wanted = dict.fromkeys(line.conversation)
        line.pending = {
            row: seen_at
            for row, seen_at in line.pending.items()
            if seen_at >= line.checkpoint and row not in wanted
        }
        wanted |= dict.fromkeys(line.pending)
        if (order := list(wanted)) == line.shown:
            return
        aside = [row for row in line.shown if row not in wanted]
        in_place = _shared_start(order, [row for row in line.shown if row in wanted])
        repository, known = self._thread.repository, memory.edition
        _, before = edition_of(repository, memory.session_id)
        memory.version = repository.arrange_messages(
            memory.session_id,
            order[in_place:],
            aside=aside,
            state=self._state_with_line(order),
            expected_version=memory.version,
        ).version
        # That changed no message, so unless another has written, the memory holds on.
        session, after = edition_of(repository, memory.session_id)
        if (before, session.version) == (known, memory.version):
            memory.edition = after

    def _state_with_line(self, shown: list[int]) -> dict[str, Any]:
        """Take the state that waits to be written, with this as the record of the line."""
        line = self._thread.line
        line.shown, line.trail = shown, [*line.trail, secrets.token_hex(4)][-_TRAIL:]
        self._state[LINE] = [line.next_id, self._folded(shown), line.trail]
        state, self._state = self._state, {}
        return state


def _equal_row(
    namesakes: Iterable[tuple[int, BaseMessage]], message: BaseMessage, used: set[int]
) -> int:
    """Two messages without ids are two rows, however alike they are: each row is `used` once."""
    for row, known in namesakes:
        if row not in used and is_same(known, message):
            if not message.id:
                used.add(row)
            return row
    return 0


def _usage(message: BaseMessage) -> object:
    return getattr(message, "usage_metadata", None)


def _shared_start(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
