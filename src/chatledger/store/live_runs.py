"""A run while its block lasts: what its worker can write, and how that worker keeps its hold.

A worker holds a run and its children by a random `holder` number, until the time `alive_until`,
which its signs of life move on. Each of its writes checks both under the session's lock.
"""

import asyncio
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, cast

from pydantic import Field

from chatledger.db.schema import messages, runs
from chatledger.db.scope import Scope, in_session, now_ms
from chatledger.db.store import Store, repeating
from chatledger.db.threads import exit_stack, uninterrupted
from chatledger.errors import (
    ChatLedgerError,
    ConflictError,
    InvalidInputError,
    NotFoundError,
)
from chatledger.models import Message, RunStatus, ToolCall, Usage
from chatledger.models.messages import (
    MAX_INT64,
    Int64,
    JsonObject,
    Key,
    Text,
)
from chatledger.store import ledger, rows, streams
from chatledger.store.appending import append_carefully, place_in, sizes_within_limits
from chatledger.store.conditions import (
    VISIBLE,
    of_session,
)
from chatledger.store.methods import (
    Awaited,
    BaseRepository,
    Caller,
    Draft,
    Id,
    SessionRef,
    StateValue,
    awaited_as,
    operation,
)
from chatledger.store.runs import (
    SPOKEN,
    as_waiting_for,
    catch_up,
    change_run,
    end_run,
    find_run,
    has_left_line,
    insert_run,
    mark_calls,
    named_run,
    open_runs,
    undecided,
    written_by,
)
from chatledger.store.sessions import (
    SessionRow,
    lock_session,
    new_id,
)
from chatledger.store.streams import MessageStream, Stopped, StreamFormat
from chatledger.store.variants import branch

POLL_SECONDS = 0.25  # How often a worker looks whether its run has been stopped.

_r, _c = runs.c, messages.c


@asynccontextmanager
async def _awaited_run(
    call: Callable[[], AbstractContextManager["LiveRun"]],
) -> AsyncIterator["AsyncLiveRun"]:
    """A stop cancels the block's task, as a timeout does, so that it need not wait for a delta."""
    manager, opened, cancelled = call(), [], []
    task = cast("asyncio.Task[Any]", asyncio.current_task())
    async with exit_stack() as stack:
        await uninterrupted(lambda: opened.append(stack.enter_context(manager)))
        run, hold, others = opened[0], opened[0]._hold, task.cancelling()
        if is_root := not run._run.parent_id:
            hold.interrupt = lambda: cancelled.append(task.cancel())
        try:
            yield AsyncLiveRun(run, hold, run._run, run.approved)
        except asyncio.CancelledError:
            if cancelled and task.cancelling() <= others + 1:
                hold.leave_if_over()
            raise
        finally:
            if is_root:
                hold.interrupt = None
            if cancelled:
                task.uncancel()


class _Block(Caller):
    """What the block of a run can do, written once for both repositories."""

    run_id: int
    approved: list[ToolCall]

    def __init__(self, caller: Caller, hold: "_Hold", run: Any, approved: list[ToolCall]) -> None:
        self._store, self._trace = caller._store, caller._trace
        self._hold, self._run = hold, run
        self.run_id, self.approved = run.run_id, approved

    @property
    def stopped(self) -> bool:
        """Whether the run has been stopped. A long tool can look at this, to end early."""
        return self._hold.stopped

    @operation
    def append(
        self, *messages: Draft, state: Mapping[Key, StateValue] | None = None
    ) -> list[Message]:
        """Add messages to the run, as the repository's `append` does. A stop leaves the block.

        A reply with counts is spend, even if it comes too late to be stored.
        """
        drafts = self._own(cast("Sequence[Message]", messages))
        sizes_within_limits(self._store.database.settings, drafts, state)

        def add(scope: Scope) -> list[Message]:
            row, run = self._hold.lock(scope, self.run_id)
            stored = append_carefully(scope, row.session_id, drafts, None, state, run.name)
            if not run.first_token_at and any(draft.role == "assistant" for draft in drafts):
                change_run(scope, run, first_token_at=now_ms())
            _anchor(scope, run, stored)
            return stored

        try:
            stored = self._store.write(add)
        except (Stopped, ConflictError, NotFoundError):
            self._store.write(ledger.charge_refused, self._run.session_id, drafts, self._run.name)
            raise
        self._hold.leave_if_over()  # Only now: a result that came during the stop has still run.
        return stored

    @awaited_as(streams.awaited_block)
    @contextmanager
    def stream_message(
        self,
        *,
        format: StreamFormat | None = None,
        model: Text = "",
        name: Text = "",
        key: Key | None = None,
        metadata: JsonObject | None = None,
        save_interval: Annotated[float, Field(ge=0)] = 0.5,
    ) -> Iterator[MessageStream]:
        """Stream a reply into the run, as the repository's `stream_message` does."""
        [draft] = self._own([streams.blank_reply(model, name or self._run.name, key, metadata)])

        def start(scope: Scope) -> Message:
            row, run = self._hold.lock(scope, self.run_id)
            self._hold.leave_if_over()
            reply = streams.add_reply(scope, row, draft)
            _anchor(scope, run, [reply])
            return reply

        with streams.streaming(self._store, start, format, save_interval) as reply:
            yield reply
        self._hold.stopped |= reply.stopped
        self._hold.leave_if_over()

    @operation
    def record_usage(
        self, usage: Usage, *, model: Text, name: Text = "", key: Key | None = None
    ) -> None:
        """Count a call of the run, as the repository's `record_usage` does, even after a stop."""
        run, settings = self._run, self._store.database.settings
        entry = ledger.call_entry(settings, usage, model, name or run.name, key, run.run_id)
        self._store.write(ledger.add_once, [entry | {"session_id": run.session_id}])

    @operation
    def request_approval(self, *call_ids: Text) -> None:
        """Let these calls of the run wait for `decide_call`. The block's end leaves it waiting."""

        def ask(scope: Scope) -> None:
            row, run = self._hold.lock(scope, self.run_id)
            self._hold.leave_if_over()
            asked = mark_calls(scope, row, run, [""], "requested", call_ids)
            if missing := set(call_ids).difference(undecided(run), (call.id for call in asked)):
                raise NotFoundError(f"the run has no call {min(missing)!r} that could still be run")
            waiting = [*undecided(run), *(call.id for call in asked)]
            if len(set(waiting)) < len(waiting):  # One decision would release them all.
                raise InvalidInputError("two calls that would wait have the same id")
            change_run(scope, run, waiting_for=as_waiting_for([*undecided(run), *call_ids]))

        self._store.write(ask)

    @awaited_as(_awaited_run)
    @contextmanager
    def start_run(
        self, *, name: Text = "", call_id: Text = "", metadata: JsonObject | None = None
    ) -> Iterator["LiveRun"]:
        """A sub-agent's run, for a `with` block. Its messages stay out of the conversation.

        `call_id` is the call that began it. If a child of that call and name is waiting for
        approval, this resumes it.
        """
        hold = self._hold

        def start(scope: Scope) -> tuple[Any, list[ToolCall]]:
            row, _ = hold.lock(scope, self.run_id)
            hold.leave_if_over()
            for child in open_runs(scope, row.session_id, _r.parent_id == self.run_id):
                is_mine = (child.call_id, child.name) == (call_id, name)
                if is_mine and child.status == "waiting" and not undecided(child):
                    return child, _resume(scope, row, child, hold)
            named = {"name": name, "call_id": call_id, "metadata": metadata}
            return insert_run(scope, row, parent_id=self.run_id, **named, **hold.columns()), []

        with _running(LiveRun(self, hold, *self._store.write(start))) as child:
            yield child

    def _own(self, drafts: Sequence[Message]) -> Sequence[Message]:
        for draft in drafts:
            vars(draft).update(place_in(self._run))
        return drafts


class LiveRun(_Block):
    """A run while its block lasts. `approved` are the calls that a resumed run is to execute."""


class AsyncLiveRun(_Block, Awaited):
    """A `LiveRun` whose methods are awaited."""


class LiveRunMethods(BaseRepository):
    @awaited_as(_awaited_run)
    @contextmanager
    def start_run(
        self,
        session: SessionRef,
        *,
        key: Key | None = None,
        name: Text = "",
        replacing: Id | None = None,
        metadata: JsonObject | None = None,
        expected_version: Int64 | None = None,
    ) -> Iterator[LiveRun]:
        """Begin one whole answer, for a `with` block. A session has one at a time.

        While another is running, this raises `ConflictError`. One that waits for approval lapses.
        The run is "complete" after a clean exit and "failed" after an exception, which then reaches
        you. A stop leaves the block without an error.

        Args:
            session: The session's id or key.
            key: A name for the request. A repeat of it raises `ConflictError`, and starts nothing.
            name: The agent's name.
            replacing: A message to set aside with all after it, as `branch` does. If the run ends
                without a reply, they come back.
            metadata: The host's own data.
            expected_version: Raise `ConflictError` unless the session is at this version.
        """
        hold = _Hold(self._store)

        def start(scope: Scope) -> Any:
            row = lock_session(scope, session, expected_version)
            if key and named_run(scope, row.session_id, key):
                raise ConflictError(f"the session already has a run with the key {key!r}")
            # First, since the end of an earlier run may put another line in this message's place.
            is_current = replacing and not rows.outline(scope, row.session_id, replacing).line
            if replacing and is_current:
                branch(scope, row.session_id, replacing)
            if earlier := catch_up(scope, row):
                if earlier.status == "running":
                    raise ConflictError("the session has a run in progress; follow it, or stop it")
                end_run(scope, earlier, "stopped")
            if replacing and not is_current:
                branch(scope, row.session_id, replacing)
            named = {"key": key, "name": name, "metadata": metadata, "replacing": replacing or 0}
            last = rows.outlines(scope, of_session(row.session_id), SPOKEN, last=1)
            anchor = last[0].position if last else 0
            return insert_run(scope, row, anchor=anchor, **named, **hold.columns())

        with _holding(LiveRun(self, hold, self._store.write(start), [])) as run:
            yield run

    @awaited_as(_awaited_run)
    @contextmanager
    def resume_run(self, session: SessionRef) -> Iterator[LiveRun]:
        """Go on with the waiting run, for a `with` block. `run.approved` are the calls to execute.

        They are handed out once. If no run is waiting, or a call is still undecided, this raises
        `ConflictError`.
        """
        hold = _Hold(self._store)

        def resume(scope: Scope) -> tuple[Any, list[ToolCall]]:
            row = lock_session(scope, session)
            if not (root := catch_up(scope, row)) or root.status != "waiting":
                raise ConflictError("the session has no run that is waiting")
            if pending := [i for run in open_runs(scope, row.session_id) for i in undecided(run)]:
                raise ConflictError(f"the call {pending[0]!r} still waits for a decision")
            return root, _resume(scope, row, root, hold)

        with _holding(LiveRun(self, hold, *self._store.write(resume))) as run:
            yield run


@dataclass
class _Hold:
    """A worker's hold on a run and its children."""

    store: Store
    number: int = field(default_factory=new_id)
    session_id: int = 0
    stopped: bool = False
    is_lost: bool = False
    interrupt: Callable[[], None] | None = None
    _alive_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.store.joined:
            raise InvalidInputError("a run spans transactions, so it cannot be part of one")

    def columns(self) -> dict[str, int]:
        # On one shared connection nothing gives signs of life, and no other process could look.
        lasts = self.store.database.shares_connection
        return {"holder": self.number, "alive_until": MAX_INT64 if lasts else _next_deadline()}

    def lock(self, scope: Scope, run_id: int) -> tuple[SessionRow, Any]:
        """The session and the run, which this worker may still write to."""
        row = lock_session(scope, self.session_id)
        run = find_run(scope, row.session_id, run_id)
        if not self.notice(run):
            self.leave_if_over()
            raise ConflictError("the run has ended")
        if has_left_line(scope, run):
            raise ConflictError("the session is on another line than when the run began")
        return row, run

    def notice(self, run: Any) -> bool:
        """Learn what others have done to a run. True if it is still this worker's to write to."""
        self.stopped |= bool(run.stopping)
        self.is_lost |= run.status == "abandoned"
        return bool(run.status == "running" and run.holder == self.number)

    def leave_if_over(self) -> None:
        if self.stopped:
            raise Stopped
        if self.is_lost:
            raise ConflictError("this worker has lost its run, which was abandoned or removed")

    def tick(self, root_id: int) -> float:
        """Give a sign of life if one is due, look for a stop, and return when to look again."""
        mine = _r.status == "running", _r.holder == self.number, _r.alive_until >= now_ms()
        sign = runs.update().where(in_session(runs, self.session_id), *mine)
        try:
            if time.monotonic() - self._alive_at >= streams.SIGN_OF_LIFE_SECONDS:
                self.store.write(lambda s: s.execute(sign.values(alive_until=_next_deadline())))
                self._alive_at = time.monotonic()
            self.notice(self.store.read(find_run, self.session_id, root_id, False))
        except NotFoundError:
            self.is_lost = True
        except ChatLedgerError:
            pass  # The next look makes up for it.
        if (self.stopped or self.is_lost) and (interrupt := self.interrupt):
            self.interrupt = None
            interrupt()
        return POLL_SECONDS


def _next_deadline() -> int:
    return now_ms() + rows.SILENCE_MS


@contextmanager
def _holding(run: LiveRun) -> Iterator[LiveRun]:
    hold = run._hold
    hold.session_id = run._run.session_id
    try:
        with _running(run), repeating(hold.store, lambda: hold.tick(run.run_id)):
            yield run
    except* Stopped:  # A task group in the block wraps it.
        if not hold.stopped:  # It is that of an outer block.
            raise


@contextmanager
def _running(run: LiveRun) -> Iterator[LiveRun]:
    """End a run as its block ends."""
    hold = run._hold

    def finish(scope: Scope, status: RunStatus, error: str) -> None:
        row = lock_session(scope, hold.session_id, include_deleted=True)
        if not hold.notice(found := find_run(scope, row.session_id, run.run_id)):
            catch_up(scope, row)
            return
        if status == "complete" and not hold.stopped:
            status, error = _outcome(scope, found)
        end_run(scope, found, "stopped" if hold.stopped else status, error)

    try:
        yield run
    except BaseException as error:
        ending: RunStatus = "failed" if isinstance(error, Exception) else "stopped"
        cause = "".join(traceback.format_exception_only(error)).strip() * (ending == "failed")
        try:
            hold.store.write(finish, ending, cause)
        except ChatLedgerError as unsaved:
            error.add_note(f"chatledger could not save the end of the run: {unsaved}")
        raise
    hold.store.write(finish, "complete", "")
    if hold.is_lost or run._run.parent_id:
        hold.leave_if_over()


def _outcome(scope: Scope, run: Any) -> tuple[RunStatus, str]:
    """How a run stands whose block has ended without an error."""
    children = open_runs(scope, run.session_id, _r.parent_id == run.run_id)
    if undecided(run) or any(c.status == "waiting" and c.holder == run.holder for c in children):
        return "waiting", ""
    for last in rows.outlines(scope, written_by(run), VISIBLE, last=1):
        reply = rows.locked_message(scope, run.session_id, last.message_id, load_media=False)
        if reply.status == "interrupted":
            return "failed", reply.error or "the reply was interrupted"
    return "complete", ""


def _resume(scope: Scope, row: SessionRow, run: Any, hold: _Hold) -> list[ToolCall]:
    change_run(scope, run, status="running", last=0, **hold.columns())
    return mark_calls(scope, row, run, ["approved"], "released")


def _anchor(scope: Scope, run: Any, stored: Sequence[Message]) -> None:
    """Note the run's latest message, by which it can tell that its line is no longer current."""
    if stored and not run.parent_id:
        change_run(
            scope, run, anchor=max(run.anchor, *(m.position for m in stored if not m.line), 0)
        )
