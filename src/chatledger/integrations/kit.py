"""What an adapter for an agent framework is made of. The adapters beside it use nothing private.

An adapter does three things.

- It reads and writes sessions. Write that once, in functions whose first argument is a
  `Repository`, with `append` and `latest`, and call them from a coroutine with `awaited`.
- It turns the framework's messages into `ChatMessage`s and back. Whatever was said goes into the
  typed fields, where edits, search and other frameworks find it. `Notes` keeps the rest in
  `extras`, so that the framework gets back exactly what it gave.
- It reports the framework's runs, and the calls that leave no message, through a `RunReport`.
"""

import asyncio
import base64
import dataclasses
import hashlib
import math
import pickle
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from time import time_ns
from typing import Any, TypeVar
from uuid import UUID

from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic_core import from_json, to_jsonable_python

from chatledger import (
    AsyncRepository,
    ChatLedgerError,
    ChatLedgerWarning,
    ChatMessage,
    ConflictError,
    ContentPart,
    Embedder,
    FormatError,
    InvalidInputError,
    Message,
    NotFoundError,
    OpaquePart,
    ReasoningPart,
    Repository,
    Run,
    Session,
    ToolCall,
    Usage,
)
from chatledger.context.pairing import answered_calls
from chatledger.formats.shared import notes as extras
from chatledger.formats.shared.media import inline, translated
from chatledger.formats.shared.notes import Piece
from chatledger.formats.shared.outcome import dollars, finish_reason, responses_ending, stated_cost
from chatledger.formats.shared.usage import (
    langchain_breakdown,
    pydantic_ai_breakdown,
    responses_usage,
    summed,
)
from chatledger.formats.shared.wire import Json, child, count, filled, to_json
from chatledger.models.encoded import parse_data_url, to_data_url
from chatledger.models.facts import dig
from chatledger.models.messages import AnyMessage, arguments_object, trusted

__all__ = [
    "AnyMessage",
    "Json",
    "Notes",
    "Piece",
    "RunReport",
    "Slot",
    "answered_calls",
    "append",
    "arguments_object",
    "awaited",
    "check_repository",
    "child",
    "count",
    "dig",
    "dollars",
    "each_session",
    "embed",
    "embedder_of",
    "finish_reason",
    "flatten",
    "free_key",
    "in_transaction",
    "inline",
    "is_redacted",
    "langchain_breakdown",
    "latest",
    "on_line",
    "parse_data_url",
    "placed",
    "pydantic_ai_breakdown",
    "redacted_thinking",
    "remembered",
    "require",
    "require_names",
    "responses_ending",
    "responses_usage",
    "stated_cost",
    "summed",
    "to_data_url",
    "translated",
    "trusted",
]

R = TypeVar("R")


def require(package: str, extra: str) -> None:
    """Call it before importing a framework: if that is missing, say which extra installs it."""
    # Python's own message would send people to `pip install agents`, which is another project.
    if not find_spec(package):
        advice = f"this integration needs its framework: install chatledger's `{extra}` extra"
        raise ModuleNotFoundError(advice, name=package)


def require_names(holder: object, *names: str, extra: str) -> None:
    """Call it on import, for the private names of a module or class that the adapter relies on."""
    known = {*dir(holder), *getattr(holder, "__private_attributes__", ())}
    if missing := [name for name in names if name not in known]:
        raise ImportError(
            f"this release of the framework lacks {', '.join(missing)}, which chatledger relies"
            f" on: install the release that chatledger's `{extra}` extra names"
        )


# Sessions


def check_repository(given: object) -> None:
    """Refuse anything but a `Repository` or an `AsyncRepository`."""
    if not isinstance(given, Repository | AsyncRepository):
        raise InvalidInputError("expected a Repository or an AsyncRepository")


def embedder_of(repository: Repository | AsyncRepository) -> Embedder | None:
    """The `embedder` that the repository was given."""
    return repository._store.database.settings.embedder


def embed(repository: Repository, texts: Sequence[str]) -> list[list[float]]:
    """Unit vectors from the repository's embedder, whether that is sync or async."""
    return repository._embed(texts)


def in_transaction(repository: Repository | AsyncRepository) -> bool:
    """Whether this is a view from `using` or `transaction`, which serves one caller at a time."""
    return repository._store.joined is not None


def append(
    repository: Repository,
    session: int | str | Session,
    messages: Sequence[ChatMessage | Message],
    run: Run | None = None,
    **options: Any,
) -> list[Message]:
    """Append, all or none. Frameworks never create a session, so the first write to a key does.

    `options` go to `Repository.append`. With any, the session must exist, and is written to even
    if there are no messages. A `run` whose session is gone raises `ConflictError`, so that what
    was erased does not come back.
    """
    if not (messages or options):
        return []
    name, started = session, time_ns() // 10**6
    if isinstance(session, Session):  # Written to by its id, since its key may have moved on.
        name, session = session.key or "", session.session_id
    known = _memory.of(repository, name)
    try:
        target = run.session_id if run and isinstance(session, str) else session
        stored = repository.append(target, *messages, run=run, **options)
    except NotFoundError:
        if isinstance(session, int) or options:
            raise
        if run:
            raise ConflictError(f"session {name!r} was deleted after this run began") from None
        return repository.append(repository.get_or_create_session(session).session_id, *messages)
    # A repeat raises no version, so counting one would hide another process's edit.
    may_repeat = any(isinstance(m, Message) and (m.key or m.message_id) for m in messages)
    is_sure = not may_repeat or (known and known.version == options.get("expected_version"))
    if known and is_sure and stored and started <= stored[-1].created_at <= time_ns() // 10**6:
        known.count(stored[-1])
    return stored


def latest(
    repository: Repository,
    session: int | str,
    last: int | None,
    convert: Callable[[list[Message]], list[R]],
) -> list[R]:
    """The `last` values that `convert` makes of the active messages, or all of them."""
    if last is None:
        return convert(repository.list_messages(session))
    size = min(last + 4, 2**31)  # A few more, so that one read is usually enough.
    while last:
        rows = repository.list_messages(session, last=size)
        values = convert(rows)
        if len(rows) < size or len(values) > last:  # The first may lack some of its rows.
            return values[-last:]
        size *= 4
    return []


def each_session(repository: Repository, **filters: Any) -> Iterator[Session]:
    """All that `list_sessions` finds, page after page."""
    cursor = None
    while True:
        page = repository.list_sessions(cursor=cursor, **filters)
        yield from page.items
        if not (cursor := page.next_cursor):
            return


def free_key(transaction: Repository, key: str) -> None:
    """Take a key from a soft-deleted session, since a framework may use a deleted id again."""
    with suppress(NotFoundError):
        holder = transaction.get_session(key, include_deleted=True)
        if holder.deleted_at:
            transaction.restore_session(holder.session_id)
            transaction.update_session(holder.session_id, key=f"deleted-{holder.session_id}")
            transaction.delete_session(holder.session_id)


async def awaited(
    function: Callable[..., R], repository: Repository | AsyncRepository, *args: Any, **options: Any
) -> R:
    """Call `function(repository, ...)` without blocking the event loop."""
    if isinstance(repository, AsyncRepository):
        return await repository.run_sync(function, *args, **options)
    return await asyncio.to_thread(function, repository, *args, **options)


# Long histories

_CACHE_BYTES = 64 * 2**20
_LONG = 50  # A history of fewer messages is read sooner than it is checked.


@dataclasses.dataclass
class _Known:
    """A long session's converted messages up to the one `after`, pickled so that none is shared.

    `version` rises with this process's appends, which leave those alone. Any other write makes it
    differ from the session's. Without `session`, all that is known is that the history is long.
    """

    kind: Hashable
    session: Session | None = None
    version: int = 0
    position: int = 0
    after: int = 0
    chunks: tuple[bytes, ...] = ()
    call_ids: frozenset[str] = frozenset()
    size: int = 1000

    def count(self, appended: Message) -> None:
        with _memory.lock:
            if self.session and self.session.session_id == appended.session_id:
                self.version += appended.position > self.position
                self.position = max(self.position, appended.position)


class _Memory:
    """The sessions that were read last, of all repositories, up to `_CACHE_BYTES`."""

    def __init__(self) -> None:
        self.lock, self._size = threading.Lock(), 0
        self._known: OrderedDict[Hashable, _Known] = OrderedDict()

    def of(self, repository: Repository, session: object) -> _Known | None:
        is_apart = in_transaction(repository)  # What it sees may yet be rolled back.
        return None if is_apart else self._known.get(self._name(repository, session))

    def put(self, repository: Repository, session: int | str, known: _Known | None) -> None:
        name = self._name(repository, session)
        with self.lock:
            if old := self._known.pop(name, None):
                self._size -= old.size
            if known and known.size <= _CACHE_BYTES and not in_transaction(repository):
                self._known[name] = known
                self._size += known.size
            while self._size > _CACHE_BYTES:
                self._size -= self._known.popitem(last=False)[1].size

    def _name(self, repository: Repository, session: object) -> Hashable:
        return weakref.ref(repository._store.database), repository.owner, session


_memory = _Memory()


def remembered(
    repository: Repository,
    session: int | str,
    kind: Hashable,
    convert: Callable[[list[Message]], list[R]],
) -> list[R]:
    """What `convert` makes of all active messages. `kind` tells one conversion from another.

    Of a long history, only the last turns are read, as long as nothing but this module's `append`
    has written to it. The database is asked that each time. `convert` must give the same for a
    question and all after it, with or without the turns before.
    """
    known = _memory.of(repository, session)
    if known and (then := known.session) and known.kind == kind:
        known = dataclasses.replace(known)  # Its version, as of before the read.
        with suppress(NotFoundError):
            rows = repository.list_messages(session, after=known.after)
            now = repository.get_session(session)  # Last, so that it vouches for those too.
            same = then.session_id, then.created_at, known.version
            if (now.session_id, now.created_at, now.version) == same and _stand_alone(rows, known):
                values = convert(rows)
                _memory.put(repository, session, _extended(known, rows, values, convert))
                return [value for chunk in known.chunks for value in pickle.loads(chunk)] + values
    _memory.put(repository, session, None)
    # The first read only notes that the history is long, so that a single one costs no more.
    seen = repository.get_session(session) if known else None
    rows = repository.list_messages(session)
    values = convert(rows)
    if len(rows) >= _LONG:
        fresh = _Known(kind, seen, seen.version) if seen else _Known(kind)
        kept = _extended(fresh, rows, values, convert) if seen else fresh
        _memory.put(repository, session, kept if kept.chunks else _Known(kind))
    return values


def _stand_alone(rows: list[Message], known: _Known) -> bool:
    """Whether no call or result among the rows has to do with an earlier one."""
    results = sum(row.role == "tool" for row in rows)
    is_fresh = known.call_ids.isdisjoint(call.id for row in rows for call in row.tool_calls)
    return is_fresh and results == len(answered_calls(rows))


def _extended(
    known: _Known, rows: list[Message], values: list[R], convert: Callable[[list[Message]], list[R]]
) -> _Known:
    """`known`, with the `values` of all the rows before their last question."""
    known = dataclasses.replace(known, position=max(row.position for row in rows) if rows else 0)
    starts = (
        n
        for n in reversed(range(1, len(rows)))
        if (rows[n - 1].role, rows[n].role) == ("assistant", "user") and not rows[n - 1].tool_calls
    )
    if not (start := next(starts, 0)) or any(row.status == "streaming" for row in rows[:start]):
        return known
    try:
        chunk = pickle.dumps(values[: len(values) - len(convert(rows[start:]))])
    except (pickle.PicklingError, AttributeError, TypeError):  # As for a host's local class.
        return known
    call_ids = [call.id for row in rows[:start] for call in row.tool_calls]
    return dataclasses.replace(
        known,
        after=rows[start - 1].message_id,
        chunks=(*known.chunks, chunk),
        call_ids=known.call_ids.union(call_ids),
        size=known.size + len(chunk) + sum(100 + len(call_id) for call_id in call_ids),
    )


# Runs


def on_line(run: Run) -> Run:
    """A child run for `append(run=…)`, if it has taken the conversation over, as by a handoff."""
    return run.model_copy(update={"parent_id": 0})


class RunReport:
    """Reports one answer that a framework drives: its run, its children and their spending.

    `framework` leads the runs' keys. Once the answer has begun, a report that cannot be stored
    gives a warning and no error, so that it never costs the host a reply that is paid for.
    """

    root: Run

    def __init__(
        self, repository: Repository | AsyncRepository, session: int | str, framework: str
    ) -> None:
        self._repository, self._session, self._prefix = repository, session, f"{framework}/"
        self._open: dict[int, Run] = {}

    async def waiting(self) -> list[list[Run]]:
        """The runs of each answer that waits, with its root first. The latest answer leads."""
        return await awaited(self._waiting, self._repository)

    async def begin(self, key: str, name: str, resumed: Sequence[Run] = ()) -> None:
        """Start a run, and the session if need be; or go on with an answer that `waiting` gave."""
        await awaited(self._begin, self._repository, key, name, resumed)

    async def take_over(self, key: str, name: str, *, is_resumed: bool) -> None:
        """`begin`, where the next run ends each wait: it resumes the latest, or lets it lapse."""

        def take_over(repository: Repository) -> None:
            answers = self._waiting(repository)
            resumed = answers.pop(0) if answers and is_resumed else []
            for run in (run for answer in answers for run in answer):
                repository.record_run(run.session_id, run.key or "", status="stopped")
            self._begin(repository, key, name, resumed)

        await awaited(take_over, self._repository)

    async def child(self, parent: Run, name: str, call_id: str = "", key: str = "") -> Run:
        """The open child of this name, call and `key`, begun if need be; failing that, `parent`."""
        digest = hashlib.sha256(to_json([parent.run_id, name, call_id, key]).encode()).hexdigest()
        key = f"{self.root.key}/{digest[:16]}"
        if known := next((run for run in self._open.values() if run.key == key), None):
            return known
        place: Json = {"name": name, "parent_id": parent.run_id, "call_id": call_id}
        run = await self._kept(lambda view: view.record_run(self._session, key, **place))
        return self._open.setdefault(run.run_id, run) if run else parent

    @property
    def open(self) -> list[Run]:
        """The runs that have not ended, oldest first."""
        return list(self._open.values())

    def named(self, name: str) -> Run:
        """The latest open run of this name, or else the root."""
        return next((run for run in reversed(self._open.values()) if run.name == name), self.root)

    async def spend(self, run: Run, usage: Usage, model: str = "") -> None:
        """Count a call that leaves no message. Deleting the session meanwhile does not dodge it."""

        def record(view: Repository) -> None:
            try:
                view.record_usage(usage, model=model, session=self._session, run=run)
            except NotFoundError:
                view.record_usage(usage, model=model, name=run.name)

        if usage.total_tokens or usage.cost:
            await self._kept(record)

    async def end(
        self,
        run: Run,
        error: BaseException | str = "",
        waiting: Sequence[tuple[Run, str]] = (),
    ) -> None:
        """End a run and its open children. One with a call in `waiting` waits, as does its parent.

        A cancellation as `error` makes them `stopped`, and any other error `failed`.
        """
        ending = {run.run_id: run} if self._open.pop(run.run_id, None) else {}
        for run_id, other in sorted(self._open.items()):
            if other.parent_id in ending:
                ending[run_id] = self._open.pop(run_id)
        said = f"{type(error).__name__}: {error}" if isinstance(error, Exception) else error
        ended = "complete" if not said else "failed" if isinstance(said, str) else "stopped"

        def record(view: Repository) -> None:
            parents_of_waiting = set()
            for each in reversed(ending.values()):
                # The calls of a child that has ended are the outermost run's.
                calls = [
                    call for its, call in waiting if ending.get(its.run_id, run).key == each.key
                ]
                fields: Json = {"status": ended, "error": said if ended == "failed" else ""}
                if ended == "complete" and (calls or each.run_id in parents_of_waiting):
                    fields = {"status": "waiting", "waiting_for": calls}
                    parents_of_waiting.add(each.parent_id)
                view.record_run(self._session, each.key or "", **fields)

        await self._kept(record)

    def _waiting(self, repository: Repository) -> list[list[Run]]:
        try:
            found = repository.list_runs(self._session, status="waiting", limit=1000).items
        except NotFoundError:
            return []
        ours = {run.key: run for run in found if run.key and run.key.startswith(self._prefix)}
        return [
            [root, *(run for other, run in reversed(ours.items()) if other.startswith(f"{key}/"))]
            for key, root in ours.items()
            if not root.parent_id
        ]

    def _begin(self, repository: Repository, key: str, name: str, resumed: Sequence[Run]) -> None:
        keys = [run.key or "" for run in resumed] or [self._prefix + key]
        try:
            runs = [repository.record_run(self._session, each, name=name) for each in keys]
        except NotFoundError:
            if isinstance(self._session, int):
                raise
            repository.get_or_create_session(self._session)
            runs = [repository.record_run(self._session, keys[0], name=name)]
        self.root, self._open = runs[0], {run.run_id: run for run in runs}
        self._session = self.root.session_id

    async def _kept(self, write: Callable[[Repository], R]) -> R | None:
        """Write to the end, even for a caller that is being cancelled."""

        def attempt(repository: Repository) -> R | None:
            try:
                return write(repository)
            except NotFoundError:  # The session has been deleted, and its runs with it.
                return None
            except ChatLedgerError as error:
                problem = f"a run's report could not be stored ({type(error).__name__})"
                warnings.warn(problem, ChatLedgerWarning, stacklevel=1)
                return None

        return await asyncio.shield(awaited(attempt, self._repository))


# Messages

_OWN_FIELDS = frozenset(ChatMessage.model_fields)
_FAULTS = LookupError, TypeError, ValueError, AttributeError, NotImplementedError


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for the value of the typed field `name`, so that it is stored once and edits show.

    Other names: "bytes" and "data_url" for a part's data, "args" for a call's arguments as a dict,
    and "line 2" for the third of the texts that `Notes.fill` joined.
    """

    name: str


class Notes:
    """One framework's entry in `extras`, under `name`, for the length of one decode or encode.

    `types` are the classes to rebuild. Stored data may come from an uploaded file, so it never
    imports or finds a class by itself.
    """

    def __init__(self, name: str, types: Iterable[type] = ()) -> None:
        self.name = name
        # Without the module, so that a class may move.
        self._classes = {f"class {kind.__name__}": kind for kind in types}
        self._losses: set[str] = set()

    def of(self, piece: Piece | AnyMessage) -> Json:
        """What this framework has noted on a message, part or call."""
        return extras.notes(piece, self.name)

    def add(self, piece: Piece | AnyMessage, **facts: Any) -> None:
        """Note each fact that is not empty."""
        if facts := filled(**facts):
            piece.extras = piece.extras | {self.name: self.of(piece) | facts}  # So it is checked.

    def keep(self, piece: Piece | AnyMessage, name: str, rest: object) -> None:
        """Note an object under `name`, with a `Slot` wherever a typed field took its value."""
        plain, tags = flatten(rest)
        self.add(piece, **{name: [plain, *tags]})

    def kept(self, piece: Piece | AnyMessage, name: str) -> Any:
        """What `keep` was given, with the piece's present values in its slots; or None."""
        if name not in (noted := self.of(piece)):
            return None
        plain, *tags = noted[name]
        return _revive(plain, tags, self._classes, lambda slot: self._slot(piece, slot))

    def _slot(self, piece: Any, slot: str) -> Any:
        if slot in _OWN_FIELDS:
            return vars(piece)[slot]
        match slot.split():
            case ["data_url"]:
                return to_data_url(piece.mime_type, piece.data)
            case ["bytes"]:
                return base64.b64decode(piece.data)
            case ["args"]:
                return self.arguments(piece)
            case ["line", index]:
                texts = extras.split_lines(piece.text, self.of(piece).get("lengths", []))
                return "".join(texts[int(index) :][:1])
        if isinstance(piece, Message):
            raise KeyError(slot)  # An uploaded file must not reach the row's owner or metadata.
        return vars(piece)[slot]

    def as_text(self, piece: Piece, value: object) -> str:
        """`value` as JSON text for one of the piece's typed fields."""
        plain, tags = flatten(value)
        self.add(piece, marks=tags)
        return to_json(plain)

    def from_text(self, piece: Piece, text: str) -> Any:
        """The inverse of `as_text`; the text itself if it is not JSON."""
        try:
            plain = from_json(text)
        except ValueError:
            return text
        return _revive(plain, self.of(piece).get("marks", []), self._classes, str)

    def arguments(self, call: ToolCall) -> Json:
        """A call's arguments as a dict. Text that spells none is wrapped."""
        value = self.from_text(call, call.arguments) if "marks" in self.of(call) else None
        return value if isinstance(value, dict) else arguments_object(call.arguments)

    def opaque(self, block: object) -> OpaquePart:
        """A block that no typed part fits. `block` gives it back."""
        plain, tags = flatten(block)
        part = OpaquePart(provider=self.name, data=plain)
        self.add(part, marks=tags)
        return part

    def block(self, part: ContentPart) -> Any:
        """A part as this framework gave it; None if it came from elsewhere or left no remainder."""
        if isinstance(part, OpaquePart) and part.provider == self.name:
            return _revive(part.data, self.of(part).get("marks", []), self._classes, str)
        return self.kept(part, "shape")

    def fill(self, message: ChatMessage, pieces: Iterable[Piece]) -> None:
        """Give a message its parts and calls, or only `content` if the parts are all text."""
        parts, message.tool_calls = extras.separate(pieces, self.name)
        if not (folded := extras.fold(parts, self.name)):
            message.parts = parts
            return
        message.content, lengths, blocks = folded
        if any(blocks) or lengths or not message.content:
            self.add(message, blocks=blocks, lengths=lengths)

    def pieces(self, message: AnyMessage) -> list[Piece]:
        """The inverse of `fill`, for a message from anywhere."""
        return extras.interleave(extras.unfold(message, self.name), message.tool_calls, self.name)

    def is_plain(self, message: AnyMessage) -> bool:
        """Whether the message is one text without notes, so that `content` says it all."""
        noted = self.of(message)
        has_pieces = message.parts or message.tool_calls or "blocks" in noted or "lengths" in noted
        return bool(message.content) and not has_pieces

    def lose(self, part: ContentPart) -> None:
        """Remember that the framework cannot carry this part."""
        self._losses.add(part.type)

    def warn(self) -> None:
        """End an encode with one warning for all that was lost."""
        if self._losses:
            kinds = ", ".join(sorted(self._losses))
            text = f"{self.name} cannot carry some parts that were written elsewhere: {kinds}"
            warnings.warn(text, ChatLedgerWarning, stacklevel=3)


def redacted_thinking(signature: str) -> ReasoningPart:
    """Anthropic's redacted thinking, with the note that its format gives it."""
    noted = {"anthropic": {"redacted": True}}
    return ReasoningPart(signature=signature, provider="anthropic", extras=noted)


def is_redacted(part: ReasoningPart) -> bool:
    """Whether reasoning is Anthropic's redacted thinking, whose signature is all its data."""
    return bool(extras.notes(part, "anthropic").get("redacted"))


class placed:
    """`with placed(index):` says which message is at fault. Other errors would quote its text."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, FormatError):
            raise FormatError(f"messages[{self._index}]: {error}") from None
        if isinstance(error, _FAULTS):
            problem = f"not a message that can be converted ({type(error).__name__})"
            raise FormatError(f"messages[{self._index}]: {problem}") from None


# Python values as JSON

Tag = list[Any]
Classes = Mapping[str, type]

_MAX_DEPTH = 80  # The store's limit, less the levels that `extras` adds.
_SCALARS = (bytes, datetime, date, time, timedelta, Decimal, UUID, Path)
_NESTING = frozenset({dict, list})
_COLLECTIONS = (tuple, set, frozenset)
_BUILT_IN: Classes = {kind.__name__: kind for kind in (*_SCALARS, *_COLLECTIONS, float)}


def flatten(value: object) -> tuple[Any, list[Tag]]:
    """`value` as JSON, and its tags, inner ones first. Refuses what could not come back.

    A tag is the kind of something that JSON lacks, and the path to where it stood.
    """
    tags: list[Tag] = []

    def walk(value: Any, path: list[str | int], in_model: bool) -> Any:
        if len(path) > _MAX_DEPTH:
            raise FormatError(f"a value is nested more than {_MAX_DEPTH} deep, or holds itself")
        kind, plain = _one_level(value, in_model)
        in_model = in_model or kind.startswith("class ")
        if isinstance(plain, dict):
            plain = {key: walk(item, [*path, key], in_model) for key, item in plain.items()}
        elif isinstance(plain, list):
            plain = [walk(item, [*path, index], in_model) for index, item in enumerate(plain)]
        if kind:
            tags.append([kind, *path])
        return plain

    return walk(value, [], False), tags


def _one_level(value: Any, in_model: bool) -> tuple[str, Any]:
    """A value's kind, if JSON lacks it, and its outermost level as JSON."""
    if isinstance(value, Enum):
        return "" if in_model else f"class {type(value).__name__}", to_jsonable_python(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "float", str(value)
    if isinstance(value, str | int | float | list | None):
        return "", value
    if isinstance(value, Slot):
        return f"slot {value.name}", None
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return "", value
        if all(type(key) is int for key in value):
            return "int keys", {str(key): item for key, item in value.items()}
        raise FormatError("a dict can be stored only if its keys are all strings or all integers")
    return _of_class(value, in_model)


def _of_class(value: Any, in_model: bool) -> tuple[str, Any]:
    for kind in _SCALARS:
        if isinstance(value, kind):
            return kind.__name__, _adapter(kind).dump_python(value, mode="json")
    for collection in _COLLECTIONS:
        if isinstance(value, collection):
            return collection.__name__, list(value)
    with suppress(ValueError, TypeError, NameError):
        if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            model: type = type(value)
            fields = _adapter(model).dump_python(value, by_alias=True, warnings=False)
            return f"class {type(value).__name__}", fields
        if in_model:  # Such as a URL, which the model's own validation brings back.
            return "", to_jsonable_python(value)
    name = type(value).__name__
    raise FormatError(f"a value of type {name} cannot be stored; use JSON or a pydantic model")


def _revive(plain: Any, tags: list[Tag], classes: Classes, slots: Callable[[str], Any]) -> Any:
    """The inverse of `flatten`. A tag that an edit has left without its value does nothing."""
    root = [_copy(plain)]
    for kind, *path in tags:
        holder: Any = root
        last = 0
        try:
            for step in path:
                holder, last = holder[last], step
            is_slot = kind.startswith("slot ")
            holder[last] = slots(kind[5:]) if is_slot else _revived(kind, holder[last], classes)
        except (LookupError, TypeError, ValueError, AttributeError):
            continue
    return root[0]


def _revived(kind: str, value: Any, classes: Classes) -> Any:
    if kind == "int keys":
        return {int(key): item for key, item in value.items()}
    if known := _BUILT_IN.get(kind) or classes.get(kind):
        return _adapter(known).validate_python(value, strict=False, by_name=True)
    text = f"a stored value of {kind!r} comes back as plain data unless `types` lists its class"
    warnings.warn(text, ChatLedgerWarning, stacklevel=2)
    return value


@lru_cache(maxsize=256)
def _adapter(kind: type) -> TypeAdapter[Any]:
    base64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    return TypeAdapter(kind, config=base64 if kind is bytes else None)


def _copy(plain: Any) -> Any:
    """Quicker than `deepcopy`, since JSON shares nothing."""
    if type(plain) not in _NESTING:
        return plain
    twin = plain.copy()
    for place, item in plain.items() if type(plain) is dict else enumerate(plain):
        if type(item) in _NESTING:
            twin[place] = _copy(item)
    return twin
