"""Streaming: a reply is saved while it arrives, and any process can stop it.

Its deltas are stored as numbered batches, so that none is rewritten, and at the end the whole
message takes their place. The text is either in the row or in its batches: while it has batches,
the row's body is blank, and whatever writes the body deletes them in the same transaction.
"""

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from copy import deepcopy
from typing import Annotated, Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from pydantic import Field, TypeAdapter
from pydantic_core import to_json
from sqlalchemy import and_, bindparam, case, false, literal_column, select

from chatledger.db.schema import deltas, escape, messages, runs, sessions
from chatledger.db.scope import IS_PLAIN, OWNER, Scope, in_session, now_ms, now_us
from chatledger.db.store import Store, repeating, sleep
from chatledger.db.threads import awaited, exit_stack, uninterrupted
from chatledger.errors import (
    ChatLedgerError,
    CommitUnknownError,
    ConflictError,
    FormatError,
    InvalidInputError,
    LimitError,
    NotFoundError,
    TransientError,
)
from chatledger.formats import anthropic, gemini, openai_chat, openai_responses
from chatledger.formats.shared.assembling import Assembler, Deltas, sequel_key
from chatledger.formats.shared.edits import edited_fields
from chatledger.formats.shared.outcome import give_ids, raised_error
from chatledger.models import ChatMessage, Message, Source, Status, TextPart, Usage
from chatledger.models.messages import (
    MAX_INT64,
    STOPPED,
    TOKEN_COUNTS,
    Int64,
    JsonObject,
    Key,
    Text,
    checked,
    has_usage,
    keep_error,
    keep_sources,
    well_formed,
)
from chatledger.store.appending import add_messages, stamped
from chatledger.store.conditions import (
    in_live_session,
    is_message,
    of_session,
)
from chatledger.store.ledger import Meter, add_costs
from chatledger.store.methods import (
    BaseRepository,
    Id,
    SessionRef,
    awaited_as,
    operation,
)
from chatledger.store.rows import (
    BODY,
    MESSAGE_ID,
    SESSION_ID,
    from_stored_text,
    inline_bytes,
    locked_message,
    no_such_message,
    outlines,
    rewrite,
    set_columns,
    to_stored_text,
)
from chatledger.store.sessions import SessionRow, lock_session, record_write

StreamFormat = Literal["anthropic", "gemini", "openai_chat", "openai_responses"]
ASSEMBLERS: dict[StreamFormat, Callable[[], Assembler]] = {
    "anthropic": anthropic.EventAssembler,
    "gemini": gemini.ChunkAssembler,
    "openai_chat": openai_chat.ChunkAssembler,
    "openai_responses": openai_responses.EventAssembler,
}
Seconds = Annotated[float, Field(gt=0, le=10**9)]

# A writer holds unsaved text only within one interval of a save. This allows twice the default.
STOP_SECONDS = 1.0

_METADATA = TypeAdapter[dict[str, Any]](JsonObject)


class Reply:
    """What the sync and the async stream have in common."""

    def __init__(self, writer: "Writer", metadata: dict[str, Any]) -> None:
        self._writer, self._metadata = writer, metadata

    @property
    def message(self) -> Message:
        """The row as last saved."""
        return self._writer.message

    @property
    def messages(self) -> list[Message]:
        """`message` and, where a finished response decodes to several messages, the others."""
        return [self._writer.message, *self._writer.sequel]

    @property
    def stopped(self) -> bool:
        """Whether `stop_message` has ended the reply."""
        return self._writer.stopped

    @property
    def metadata(self) -> dict[str, Any]:
        """The host's own data. Changes to it are saved when the block ends."""
        return self._metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        given = checked(_METADATA, metadata, "metadata")
        self._metadata.clear()
        self._metadata.update(given)

    @property
    def usage(self) -> Usage | None:
        """Set this when the provider reports it. `feed` finds it in the events."""
        return self._writer.usage or self._writer.heading().usage

    @usage.setter
    def usage(self, usage: Usage | None) -> None:
        if not isinstance(usage, Usage | None):
            raise InvalidInputError(f"usage: expected a Usage, not {type(usage).__name__}")
        self._writer.usage = usage

    @property
    def final(self) -> ChatMessage | None:
        """Set this to the provider's finished message, to store that instead of the deltas."""
        return self._writer.final

    @final.setter
    def final(self, final: ChatMessage | None) -> None:
        if final is not None and not (isinstance(final, ChatMessage) and final.role == "assistant"):
            raise InvalidInputError("final: expected one ChatMessage, with the role assistant")
        self._writer.final = final and checked(TypeAdapter(ChatMessage), final, "final")

    def _add(self, add: Callable[..., Any], *delta: Any, words: tuple[str, str] = ("", "")) -> None:
        if self._writer.assembler:
            raise InvalidInputError("a stream with a `format` takes events, through `feed`")
        self._writer.add(lambda: add(*delta[:-1], self._writer.admit(delta[-1])) or words)


class MessageStream(Reply):
    """Collects a reply's deltas."""

    def feed(self, event: object) -> None:
        """Add one event of the provider's stream: its SDK's object, or the same as a dict."""
        assembler, fresh = self._writer.assembler, self._writer.fresh
        if not assembler:
            raise InvalidInputError("`feed` needs the provider's name: stream_message(…, format=…)")

        def add() -> tuple[str, str]:
            added = assembler.feed(event)
            fresh.add_reasoning(self._writer.admit(added.reasoning))
            fresh.add_text(self._writer.admit(added.text))
            return added.text, added.reasoning

        self._writer.add(add)

    def add_text(self, delta: str | None) -> None:
        """Add visible text."""
        self._add(self._writer.fresh.add_text, delta, words=(delta or "", ""))

    def add_reasoning(self, delta: str | None) -> None:
        """Add reasoning."""
        self._add(self._writer.fresh.add_reasoning, delta, words=("", delta or ""))

    def add_tool_call(
        self,
        index: int = 0,
        *,
        id: str | None = None,
        name: str | None = None,
        arguments: str | None = None,
    ) -> None:
        """Add to the arguments of the call at `index`. Give its `id` and `name` once, or always."""
        self._add(self._writer.fresh.add_tool_call, index, id, name, arguments)


class AsyncMessageStream(Reply):
    """A `MessageStream` whose deltas are awaited."""

    feed = awaited(MessageStream.feed)
    add_text = awaited(MessageStream.add_text)
    add_reasoning = awaited(MessageStream.add_reasoning)
    add_tool_call = awaited(MessageStream.add_tool_call)


@asynccontextmanager
async def awaited_block(
    call: Callable[[], AbstractContextManager[MessageStream]],
) -> AsyncIterator[AsyncMessageStream]:
    manager, opened = call(), []
    async with exit_stack() as stack:
        # Cancelled halfway, it could store a row that nobody would ever mark as interrupted.
        await uninterrupted(lambda: opened.append(stack.enter_context(manager)))
        yield AsyncMessageStream(opened[0]._writer, opened[0].metadata)


class StreamMethods(BaseRepository):
    @awaited_as(awaited_block)
    @contextmanager
    def stream_message(
        self,
        session: SessionRef,
        *,
        format: StreamFormat | None = None,
        model: Text = "",
        name: Text = "",
        key: Key | None = None,
        metadata: JsonObject | None = None,
        expected_version: Int64 | None = None,
        save_interval: Annotated[float, Field(ge=0)] = 0.5,
    ) -> Iterator[MessageStream]:
        """Append an assistant message, and fill it during a `with` block.

        Its status is "complete" after a clean exit. It is "interrupted" after an exception, a
        cancellation, `stop_message`, or a provider's stream that failed or ended early. A killed
        process leaves "streaming".

        Args:
            session: The session's id or key.
            format: The provider whose events `feed` will take. Without it, use `add_text` and the
                like.
            model: The model's name, until the provider reports one.
            name: The speaker's name.
            key: A name for the message. One that is in use raises `ConflictError`.
            metadata: The host's own data, which the block can change.
            expected_version: Raise `ConflictError` unless the session is at this version.
            save_interval: Others see a delta within this many seconds; a follower, sooner.
        """
        draft = blank_reply(model, name, key, metadata)

        def start(scope: Scope) -> Message:
            return add_reply(scope, lock_session(scope, session, expected_version), draft)

        with streaming(self._store, start, format, save_interval) as reply:
            yield reply

    @operation
    def stop_message(
        self, session: SessionRef, message_id: Id, *, expected_version: Int64 | None = None
    ) -> Message:
        """End a streaming reply from any process, and return it: "interrupted", with its text.

        The writer's block ends at a later delta, without an error. This call waits up to a second
        for the text that the writer has not yet saved. The `finish_reason` is "other". A reply
        that has already ended is left as it is.

        Args:
            session: The session's id or key.
            message_id: The reply.
            expected_version: Raise `ConflictError` unless the session is at this version.
        """
        store = self._store
        message = store.write(_stop, session, message_id, expected_version, not store.joined)
        if message.status != "streaming":
            return message
        deadline = time.monotonic() + min(_patience(message), STOP_SECONDS)
        while time.monotonic() < deadline:
            sleep(store, 0.05)
            progress = store.read(read_progress, message, MAX_INT64)
            if not progress or progress.status != "streaming":
                break
        return store.write(_stop, message.session_id, message_id, None, False)


def blank_reply(model: str, name: str, key: str | None, metadata: dict[str, Any] | None) -> Message:
    named: dict[str, Any] = {"model": model, "name": name, "key": key, "metadata": metadata or {}}
    return Message(role="assistant", status="streaming", **named)


def add_reply(scope: Scope, row: SessionRow, draft: Message) -> Message:
    scope.settings.check_bytes(inline_bytes(draft), "this reply")
    new = stamped(scope, [draft], now_ms())
    record_write(scope, row, edition=row.edition, **add_messages(scope, row, new))
    return new[0]


@contextmanager
def streaming(
    store: Store, start: Callable[[Scope], Message], format: StreamFormat | None, interval: float
) -> Iterator[MessageStream]:
    """Fill the reply that `start` stores, during a `with` block."""

    def begin(scope: Scope) -> tuple[Message, Meter, int | None]:
        message = start(scope)
        return message, Meter(scope, message), scope.dialect.largest_row(scope)

    started = store.write(begin)
    writer = Writer(store, *started, interval, format and ASSEMBLERS[format]())
    if not store.joined:
        WRITERS[store.database, store.owner, started[0].session_id, started[0].message_id] = writer
    reply = MessageStream(writer, deepcopy(writer.message.metadata))
    try:
        try:
            with repeating(store, writer.tick):
                yield reply
        except* Stopped:  # A task group in the block wraps it.
            if not writer.stopped:  # It is that of an outer block's reply.
                raise
    except BaseException as error:
        writer.error = raised_error(error)
        try:
            _finish(writer, "interrupted", reply.metadata)
        except ChatLedgerError as unsaved:
            error.add_note(f"chatledger could not save the interrupted reply: {unsaved}")
        raise
    _finish(writer, "complete", reply.metadata)


def _finish(writer: "Writer", status: Status, metadata: dict[str, Any]) -> None:
    writer.ended, valid = True, None
    try:
        valid = checked(_METADATA, metadata, "metadata")
    finally:  # Metadata that cannot be stored must not cost the reply.
        try:
            writer.finish(status, valid)
        finally:
            writer.heard.close()


def _patience(message: Message) -> float:
    return STOP_SECONDS - (now_ms() - message.updated_at) / 1000


def _stop(
    scope: Scope, session: int | str, message_id: int, expected_version: int | None, may_wait: bool
) -> Message:
    """Ask the writer to end the reply if it may hold unsaved text, or else end it."""
    row = lock_session(scope, session, expected_version)
    message = locked_message(scope, row.session_id, message_id)
    if message.deleted_at:
        raise no_such_message(message_id)
    if message.status != "streaming":
        return message
    if may_wait and _patience(message) > 0:
        set_columns(scope, is_message(row.session_id, message_id), finish_reason=STOPPED)
        return message
    record_write(scope, row, edited=message.position < row.last_position)
    return rewrite(scope, row, message, {"status": "interrupted", "finish_reason": STOPPED})


SIGN_OF_LIFE_SECONDS = 5.0  # The longest time between saves, even with nothing to save.

FOLLOWED_SECONDS = 0.1  # The longest that a delta waits for a save while another process follows.
_SHORTEST_NAP = 0.02
_ROW_MARGIN = 64 * 1024  # Bytes for a row's other columns, and the statement around them.
_SAVED = ChatMessage.model_fields.keys() - {"usage"} | Usage.model_fields.keys()
_EDITABLE = "content", "parts", "reasoning_content", "tool_calls", "name"


class Stopped(BaseException):
    """Leaves a stopped reply's block. Like a cancellation, it passes `except Exception`."""


class Heard:
    """A reply's words in memory, for the followers of its writer's own repository."""

    def __init__(self) -> None:
        self.pieces: list[tuple[str, str]] = []  # Of text and of reasoning.
        self.is_open = True
        self._listeners: dict[object, Callable[[], None]] = {}

    def add(self, words: tuple[str, str]) -> None:
        if self.is_open and any(words):
            self.pieces.append(words)
            self._wake()

    def close(self) -> None:
        self.is_open = False
        self._wake()

    def words(self) -> list[str]:
        """The text and the reasoning so far, less half of a surrogate pair at the end."""
        joined = ["".join(column) for column in zip(("", ""), *self.pieces, strict=True)]
        return [well_formed(t[:-1] if "\ud800" <= t[-1:] <= "\udbff" else t) for t in joined]

    def listen(self, follower: object, wake: Callable[[], None], known: int) -> None:
        """Call `wake` once there are more than `known` pieces, or there will be no more."""
        self._listeners[follower] = wake
        if len(self.pieces) > known or not self.is_open:
            self._wake()

    def _wake(self) -> None:
        for follower in list(self._listeners):
            if wake := self._listeners.pop(follower, None):
                wake()


# The replies that this process is writing, by database, owner, session and id.
WRITERS: WeakValueDictionary[tuple[object, str, int, int], "Writer"] = WeakValueDictionary()


class Writer:
    """A reply so far. The host adds to it, and both the host and a timer save it."""

    def __init__(
        self,
        store: Store,
        message: Message,
        meter: Meter,
        largest_row: int | None,
        interval: float,
        assembler: Assembler | None,
    ) -> None:
        self.message = message  # As last saved.
        self.sequel: list[Message] = []
        self._meter = meter
        self.assembler = assembler
        self.fresh = Deltas()  # Not yet in a batch.
        self.heard = Heard()
        self._unheard: list[tuple[str, str]] = []  # In the order in which they will be stored.
        self._is_followed = False
        self.usage: Usage | None = None
        self.final: ChatMessage | None = None
        self.error = ""  # The provider's, if its SDK has raised it.
        self.stopped = self.ended = self._is_lost = False
        self._first_token_at = 0  # Until its run has been told.
        self._store, self._interval = store, min(interval, SIGN_OF_LIFE_SECONDS)
        self._first_metadata = deepcopy(message.metadata)
        self._unsaved: list[str] = []  # Batches.
        self._saved, self._saved_count = Deltas(), 0
        self._saved_at = time.monotonic()
        self._size = inline_bytes(message)
        self._row_room = largest_row and largest_row - 4 * self._size - _ROW_MARGIN
        self._is_full = False
        self._writes_whole = False
        self._edits: dict[str, Any] = {}  # What others have changed, which no save undoes.
        self._is_settled = False  # The stored body is final: nothing more is added to it.
        self._fault: ChatLedgerError | None = None  # The timer's, for the next delta to raise.
        self._gathering = threading.Lock()  # Never held while waiting, so it suits tasks too.
        self._saving = threading.Lock()  # Only ever tried: a delta does not wait for the timer.

    def add(self, add: Callable[[], tuple[str, str]]) -> None:
        """`add` gives the text and the reasoning that it has added."""
        with self._gathering:
            if self.ended:
                raise InvalidInputError("the stream has ended")
            self._leave_if_over()
            was_saved = not (self.fresh or self._unsaved)
            self._unheard.append(add())
        if fault := self._fault:
            self._fault = None
            self.heard.close()
            raise fault
        if time.monotonic() - self._saved_at >= self._interval:
            try:
                self._try_to_save(was_saved)
            except BaseException:  # The host may go on, and followers would miss these words.
                self.heard.close()
                raise
        self._leave_if_over()
        with self._gathering:  # Another task's delta may have come while this one was being saved.
            while self._unheard:
                self.heard.add(self._unheard.pop(0))

    def _leave_if_over(self) -> None:
        if self.stopped:
            raise Stopped
        if self._is_lost:
            raise ConflictError("this worker has lost its run, which was abandoned or removed")

    def admit(self, delta: str | None) -> str | None:
        """Refuse the delta that would make the reply too large to be stored whole at its end."""
        if not (delta and isinstance(delta, str)):
            return delta
        settings, text = self._store.database.settings, well_formed(delta)
        self._size += len(text.encode())
        self._is_full = True
        settings.check_bytes(self._size, "this reply")
        if self._row_room is not None:
            # At worst it is escaped as JSON and then as SQL, or grows by a third when encrypted.
            spelled = to_json(escape(text))
            size = len(spelled) - 2 + sum(map(spelled[1:-1].count, b"\\'\""))
            self._row_room -= -(-size * 4 // 3) if settings.keyring else size
            if self._row_room < 0:
                raise LimitError("this reply has outgrown the server's max_allowed_packet")
        self._is_full = False
        if self.message.run_id and not (self._saved_count or self._first_token_at):
            self._first_token_at = now_ms()
        return delta

    def tick(self) -> float:
        """Save what a pause has left unsaved, and return in how many seconds to look again."""
        patience = self._interval if self.fresh or self._unsaved else SIGN_OF_LIFE_SECONDS
        if time.monotonic() - self._saved_at >= patience and not (self.stopped or self._fault):
            try:
                self._try_to_save(was_saved=False)
            except ChatLedgerError as error:
                self._fault = error
        left = self._saved_at + self._interval - time.monotonic()
        return max(left if left > 0 else self._interval, _SHORTEST_NAP)

    def finish(self, status: Status, metadata: dict[str, Any] | None = None) -> None:
        """Store the whole reply or, if that cannot be, the words that were admitted."""
        self._take_batch(last=True)
        try:
            self._save_final("interrupted" if self._is_full else status, metadata)
        except LimitError:
            self._save_whole([self._gathered()], "interrupted", None)
            raise

    def _save_final(self, status: Status, metadata: dict[str, Any] | None) -> None:
        if self.final or not self.assembler:
            reply = self.final or self._gathered(is_finished=status == "complete")
            give_ids(reply.tool_calls)
            self._save_whole([reply], status, metadata)
            return
        self.error = self.assembler.error or self.error
        try:
            said = self.assembler.messages()
        except FormatError:
            self._save_whole([self._gathered()], "interrupted", metadata)
            raise
        self._save_whole(said, status if self.assembler.complete else "interrupted", metadata)

    def heading(self) -> ChatMessage:
        """An empty message with the model and the usage so far."""
        said = ChatMessage(role="assistant")
        with self._gathering, suppress(FormatError):  # `finish` raises it, once the text is safe.
            said = self.assembler.heading() if self.assembler else said
        return ChatMessage(role="assistant", model=said.model, usage=self.usage or said.usage)

    def _try_to_save(self, was_saved: bool) -> None:
        """`was_saved` says that only the latest delta is new."""
        if not self._saving.acquire(blocking=False):
            return
        try:
            self._take_batch(last=False)
            if self._writes_whole or not self._save_batches():
                self._save_whole([self._gathered()], "streaming", None, was_saved)
            if self.stopped:  # At once, since `stop_message` is waiting.
                self.finish("interrupted")
        except (TransientError, CommitUnknownError):
            pass  # The next save makes up for it, so a passing fault need not end the reply.
        finally:
            self._saved_at = time.monotonic()
            self._saving.release()

    def _take_batch(self, *, last: bool) -> None:
        with self._gathering:
            if self.fresh:
                self._unsaved.append(self.fresh.take_batch(last=last))

    def _gathered(self, is_finished: bool = False) -> ChatMessage:
        gathered = deepcopy(self._saved)
        for batch in self._unsaved:
            gathered.add_batch(batch)
        return self.heading().model_copy(update=gathered.fields(is_finished))

    def _save_batches(self) -> bool:
        heading = self.heading()
        told = (*TOKEN_COUNTS, "breakdown")
        known = {"model": heading.model} | {n: getattr(heading.usage, n, 0) for n in told}
        values = {n: new for n, new in known.items() if new and new != getattr(self.message, n)}

        def save(scope: Scope) -> int:
            given = self.message, self._saved_count + 1, self._unsaved, values
            at, is_followed = add_batches(scope, *given, self._is_followed)
            if is_followed:
                self._is_followed, self._interval = True, min(self._interval, FOLLOWED_SECONDS)
            self._tell_run(scope)
            if at:
                self._meter.rise(
                    scope, self._size, bool(values), lambda: self._drafts([self._gathered()])
                )
            return at

        # Unless the outcome is certain, only the whole message can safely be written again.
        self._writes_whole = True
        try:
            updated_at = self._store.write(save)
        except TransientError:
            self._writes_whole = False
            raise
        if updated_at:
            self._writes_whole = False
            self._mark_saved()
            fields = self._saved.fields() | values | {"updated_at": updated_at}
            self.message = self.message.model_copy(update=fields)
        return bool(updated_at)

    def _tell_run(self, scope: Scope) -> None:
        if self._first_token_at and not self._saved_count:
            this = in_session(runs, self.message.session_id), runs.c.run_id == self.message.run_id
            untold = runs.update().where(*this, runs.c.first_token_at == 0)
            scope.execute(untold.values(first_token_at=self._first_token_at))

    def _mark_saved(self) -> None:
        for batch in self._unsaved:
            self._saved.add_batch(batch)
        self._saved_count += len(self._unsaved)
        self._unsaved = []

    def _save_whole(
        self,
        said: list[ChatMessage],
        status: Status,
        metadata: dict[str, Any] | None,
        was_saved: bool = False,
    ) -> None:
        self.heard.close()  # Something has come between, which only the database can tell.
        drafts = self._drafts(said)
        if status != "streaming":
            add_costs(self._store.database.settings, drafts)

        def charge(scope: Scope) -> None:
            # Counts that the host has set may be those from the stream's start.
            is_billed = self.usage and self.usage.cost is not None
            is_counted = is_billed or self.final or (self.assembler and self.assembler.complete)
            ending = "interrupted" if self.stopped and status != "streaming" else status
            self._meter.read(scope, drafts, ending, is_counted=bool(is_counted))

        def save(scope: Scope) -> list[Message]:
            # Saved even if deleted meanwhile, by a rewind for instance: its tokens were paid for.
            row = lock_session(scope, self.message.session_id, include_deleted=True)
            stored = locked_message(scope, row.session_id, self.message.message_id)
            self._notice(stored, was_saved)
            self._tell_run(scope)
            charge(scope)
            ending = "interrupted" if self.stopped and status != "streaming" else status
            ending = ending if stored.status == "streaming" else stored.status
            overtaken = stored.position < row.last_position
            if overtaken and stored.run_id:  # Other agents of its run write beside it.
                behind = of_session(row.session_id), _c.position > stored.position
                overtaken = bool(outlines(scope, *behind, _c.line == stored.line, last=1))
            is_active = not (stored.deleted_at or stored.compacted_at) and stored.line in (
                0,
                stored.run_id,
            )
            first, *sequel = drafts
            if sequel and (
                overtaken or stored.usage_stale or ending != "complete" or not is_active
            ):
                first, sequel = self._as_one(drafts), []
            keep_error(first, self.error)
            changes = {name: getattr(first, name) for name in _SAVED} | {"status": ending}
            changes |= edited_fields(first, *map(self._edits.get, _EDITABLE))
            if self._is_settled:
                changes |= {name: getattr(stored, name) for name in (*BODY, "extras")}
            # A provider's word for a failure must not pass for a stop.
            is_failure = first.finish_reason == STOPPED and ending != "complete"
            reason = "" if is_failure else first.finish_reason
            changes["finish_reason"] = stored.finish_reason or reason
            if metadata is not None:
                changes["metadata"] = _merged(stored.metadata, self._first_metadata, metadata)
            sequel = stamped(scope, sequel, now_ms())
            counters = add_messages(scope, row, sequel) if sequel else {}
            edited = overtaken and not stored.deleted_at
            if stored.status == "streaming":  # Once it is stopped, a cache may hold it.
                counters["edition"] = row.edition
            record_write(scope, row, edited=edited, **counters)
            return [rewrite(scope, row, stored, changes), *sequel]

        try:
            self.message, *self.sequel = self._store.write(save)
        except NotFoundError:  # Purging or moving the session does not make its reply free.
            self._store.write(charge)
            raise
        self._mark_saved()

    def _notice(self, stored: Message, was_saved: bool) -> None:
        """Learn what others have done since the last save."""
        for name in _EDITABLE if stored.usage_stale else ["name"]:
            if getattr(stored, name) != getattr(self.message, name):
                self._edits[name] = getattr(stored, name)
        self.stopped = self.stopped or stored.finish_reason == STOPPED
        # Followers have seen the end, and the one new delta came after it.
        is_late = self.stopped and stored.status != "streaming" and was_saved
        # Later reasoning or calls could repeat what a redaction has removed.
        is_redacted = "content" in self._edits or "parts" in self._edits
        self._is_lost = bool(stored.run_id and stored.status != "streaming" and not self.stopped)
        self._is_settled |= (
            self._is_lost or is_late or is_redacted or (self.stopped and stored.usage_stale)
        )

    def _drafts(self, said: list[ChatMessage]) -> list[Message]:
        known, drafts = self.message, []
        line = known.line if known.line == known.run_id else 0
        for number, chat in enumerate(said):
            if self.usage:
                chat = chat.model_copy(update={"usage": None if number else self.usage})
            names = {"name": chat.name or known.name, "model": chat.model or known.model}
            fields: dict[str, Any] = names if chat.role == "assistant" else {}
            key = sequel_key(known.message_id, number)
            drafts.append(
                Message.from_model(chat, key=key, run_id=known.run_id, line=line, **fields)
            )
        return drafts

    def _as_one(self, drafts: list[Message]) -> Message:
        """One message for a response of several, where the others cannot follow the first."""
        last = next(draft for draft in reversed(drafts) if draft.role == "assistant")
        billed = next((draft for draft in drafts if has_usage(vars(draft))), last)
        words = self._gathered()
        fields = {"content": words.content, "reasoning_content": words.reasoning_content}
        usage = {name: getattr(billed, name) for name in Usage.model_fields}
        one = last.model_copy(update={**fields, **usage, "parts": [], "extras": {}})
        if pictures := [part for draft in drafts for part in draft.parts if part.type == "image"]:
            one.parts, one.content = [TextPart(text=words.content), *pictures], ""
        keep_sources(one, (Source(url=s.url, title=s.title) for d in drafts for s in d.sources))
        return one


def _merged(stored: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`stored` with the changes from `old` to `new`, so that others' changes meanwhile stay."""
    kept = {key: value for key, value in stored.items() if key in new or key not in old}
    return kept | {key: value for key, value in new.items() if key not in old or old[key] != value}


_c = messages.c
_d = deltas.c
_s = sessions.c
_INSERT = deltas.insert().values(owner=OWNER)
_NEWS = (
    select(_c.status, _c.usage_stale, _c.deleted_at, _c.updated_at, _d.seq, _d.body)
    .outerjoin_from(
        messages,
        deltas,
        and_(
            *(_d[name] == _c[name] for name in ("owner", "session_id", "message_id")),
            _d.seq >= bindparam("first"),
        ),
    )
    .where(in_live_session(False), _c.message_id == MESSAGE_ID)
)
_IS_OPEN = and_(_c.status == literal_column("'streaming'"), _c.usage_stale == false())
_UNDISTURBED = messages.update().where(
    is_message(SESSION_ID, MESSAGE_ID),
    _IS_OPEN,
    _c.finish_reason == literal_column("''"),
    _c.followed == bindparam("is_followed"),
)
_UNDISTURBED_AND_PLAIN = _UNDISTURBED.where(IS_PLAIN)
# `lock_session` and `touch` in one short statement, since a reply may be saved hundreds of times.
_TOUCH = (
    sessions.update()
    .where(in_session(sessions, SESSION_ID))
    .values(
        version=_s.version + 1,
        edition=_s.edition + case((_s.last_position > bindparam("place"), 1), else_=0),
        edited_through=case(
            (_s.last_position > bindparam("place"), _s.last_position), else_=_s.edited_through
        ),
    )
)


class Progress(NamedTuple):
    """A reply's state, and its batches by number, as of one moment."""

    status: str
    usage_stale: bool
    deleted_at: int
    updated_at: int
    batches: dict[int, str]
    is_blank: bool = False  # The row is known to hold no words.


def read_progress(scope: Scope, message: Message, first: int) -> Progress | None:
    """With the batches from number `first` on. None if the message or its session is gone."""
    named = {"session": message.session_id, "wanted": message.message_id}
    if not (rows := scope.execute(_NEWS, first=first, **named).all()):
        return None
    batches = sorted((seq, from_stored_text(scope, body)) for *_, seq, body in rows if seq)
    return Progress._make((*rows[0][:4], dict(batches), False))


def add_batches(
    scope: Scope,
    message: Message,
    first: int,
    batches: Sequence[str],
    values: dict[str, Any],
    is_followed: bool,
) -> tuple[int, bool]:
    """Store batches from number `first` on, set the row's `values`, and return its `updated_at`.

    Returns 0, and stores neither, if the reply has been edited, stopped or purged. With no batches,
    this is only a sign of life, and does not count as a write to the session. Also returns whether
    another process follows the reply, which takes a second statement only when that has changed.
    """
    now, session_id = now_us(), message.session_id
    if batches:
        times = {"updated_at": now // 1000, "activity": now}
        scope.execute(_TOUCH, session=session_id, place=message.position, **times)
    named = {"session": session_id, "wanted": message.message_id}
    statement = _UNDISTURBED if scope.settings.keyring else _UNDISTURBED_AND_PLAIN
    for followed in (is_followed, not is_followed):
        given = {"updated_at": now // 1000, "is_followed": followed, **named, **values}
        if scope.execute(statement, **given).rowcount:
            break
    else:
        return 0, is_followed
    for seq, batch in enumerate(batches, first):
        body = to_stored_text(scope, batch)
        scope.dialect.check_size(scope, {"body": [body]})
        scope.execute(
            _INSERT, session_id=session_id, message_id=message.message_id, seq=seq, body=body
        )
    return now // 1000, followed
