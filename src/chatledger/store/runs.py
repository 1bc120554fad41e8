"""Runs: a whole answer, with its tools, approvals and sub-agents, to follow, stop and inspect.

Nothing has to sweep. `_status` tells any reader that a run's worker has fallen silent, or that its
approvals have lapsed, and the next call here that locks the session stores that.

live_runs.py is the side of the worker that holds a run. A run without a `holder` is one that a
framework reports through `record_run`, and keeps no other out.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from pydantic_core import to_json
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Select,
    Table,
    and_,
    bindparam,
    case,
    func,
    select,
)

from chatledger.db.schema import forcing_index, messages, runs, sessions
from chatledger.db.scope import Scope, in_session, now_ms, owned, sealer_of
from chatledger.db.store import Store, sleep
from chatledger.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    StorageError,
)
from chatledger.models import Delta, Message, Page, Run, RunStatus, ToolCall, UsageTotal
from chatledger.models.messages import (
    MAX_INT64,
    STOPPED,
    Approval,
    Int64,
    Key,
    Owner,
    Text,
    trusted,
    well_formed,
    with_approval,
)
from chatledger.store import following, rows, streams
from chatledger.store.appending import append_carefully, place_in
from chatledger.store.conditions import (
    ON_LINE,
    VISIBLE,
    Condition,
    cursor_codec,
    is_message,
    live_session_id,
    of_session,
    precedes,
    read_cursor,
    starts_with,
    write_cursor,
)
from chatledger.store.following import Waiter
from chatledger.store.methods import (
    BaseRepository,
    Id,
    Moment,
    PageSize,
    SessionRef,
    awaited_as,
    awaited_items,
    operation,
    writes,
)
from chatledger.store.sessions import (
    SessionRow,
    current_read,
    find_session,
    lock_session,
    new_id,
    put_columns,
    record_write,
)
from chatledger.store.streams import Seconds
from chatledger.store.usage import add_usage
from chatledger.store.variants import switch_variant

DENIED = "The user did not allow this call."

_r, _c = runs.c, messages.c
_LONGEST_ERROR = 2000
_OPEN = "running", "waiting"
# What a run with such a status may still be stored as.
_BEFORE: dict[RunStatus, RunStatus] = {"abandoned": "running", "stopped": "waiting"}
SPOKEN = and_(ON_LINE, VISIBLE, ~_c.is_summary)


class RunMethods(BaseRepository):
    @writes
    def decide_call(
        self,
        session: SessionRef,
        call_id: Text,
        *,
        approved: bool,
        reason: Text = "",
        message_id: Id | None = None,
    ) -> Run:
        """Approve or deny a call that waits, and return its run. A denial becomes its result.

        A call is decided once. A second decision, or one after it has lapsed, is a `ConflictError`.
        Some models repeat their ids: `message_id` then says whose call is meant, so that a late
        click decides no other. It is required where two sub-agents wait with the same id.
        """
        scope = self._scope
        scope.settings.check_bytes(len(reason.encode()), "this reason")
        row = lock_session(scope, session)
        root = catch_up(scope, row)
        waiting = open_runs(scope, row.session_id) if root and root.status == "waiting" else []
        waiting = [run for run in waiting if call_id in undecided(run)]
        if message_id:
            meant = rows.locked_message(scope, row.session_id, message_id, load_media=False)
            asks = any(c.id == call_id and c.approval == "requested" for c in meant.tool_calls)
            waiting = [run for run in waiting if asks and run.run_id == meant.run_id]
        if len(waiting) > 1:
            raise InvalidInputError(
                f"several calls wait with the id {call_id!r}; give `message_id`"
            )
        if not (run := next(iter(waiting), None)):
            said = rows.each_message(scope, row.session_id)
            if any(call.id == call_id for message in said for call in message.tool_calls):
                raise ConflictError(f"the call {call_id!r} does not wait for a decision")
            raise NotFoundError(f"the session has no call {call_id!r}")
        decision: Approval = "approved" if approved else "denied"
        decided = mark_calls(scope, row, run, ["requested"], decision, [call_id], reason)
        change_run(
            scope, run, waiting_for=as_waiting_for([i for i in undecided(run) if i != call_id])
        )
        if not approved:
            content = f"{DENIED} Their reason: {reason}" if reason else DENIED
            place: dict[str, Any] = place_in(run)
            denials = [
                Message(role="tool", tool_call_id=call.id, content=content, is_error=True, **place)
                for call in decided
            ]
            append_carefully(scope, row.session_id, denials, None, None)
        return to_run(scope, find_run(scope, row.session_id, run.run_id))

    @operation
    def stop_run(self, session: SessionRef) -> Run:
        """End the latest run from any process, with its children and its reply, and return it.

        This waits up to two seconds for the worker to save what it holds. The approvals of a
        waiting run lapse. A run that has already ended is left as it is.
        """
        store = self._store
        run = store.write(_stop, session, None, not store.joined)
        deadline = time.monotonic() + 2 * streams.STOP_SECONDS
        while run.status == "running" and time.monotonic() < deadline:
            sleep(store, 0.05)
            run = store.read(_latest, session, run.run_id)
        if run.status in _OPEN:
            run = store.write(_stop, session, run.run_id, False)
        return store.read(to_run, run)

    @awaited_as(awaited_items)
    def follow_run(
        self,
        session: SessionRef,
        *,
        cursor: str | None = None,
        run: Id | None = None,
        poll_interval: Seconds = 0.1,
    ) -> Iterator[Delta | Message]:
        """Yield the latest run, or that `run`: each reply's deltas, and each finished message.

        Give the `cursor` of the last delta received to go on after it. Every delta has the `run` as
        it then is, and the last one has its status in `end`. That comes when it ends or waits.
        """
        run_id, done, *marks = read_cursor(cursor, 6) if cursor else (run or 0, 0, 0, 0, 0, 0)
        yield from _Follower(self._store, session, run_id, done, marks, poll_interval).items()

    @operation
    def list_runs(
        self,
        session: SessionRef | None = None,
        *,
        status: RunStatus | Sequence[RunStatus] | None = None,
        since: Moment | None = None,
        owner_prefix: Owner | None = None,
        limit: PageSize = 50,
        cursor: str | None = None,
    ) -> Page[Run]:
        """A page of the runs of a session or of the owner, children too, newest first.

        `since` is the earliest start. `owner_prefix` covers every owner whose name starts with that
        text; an owner's view refuses it. The runs of a soft-deleted session are left out.
        """
        store, across = self._store, owner_prefix is not None
        if across:
            store.refuse_if_owner_view()
            if session:
                raise InvalidInputError("a session belongs to one owner; leave out `owner_prefix`")
        read, write = cursor_codec(across_owners=across)
        order = [_r.started_at, _r.session_id, _r.run_id, *[_r.owner] * across]
        query = _selected(across).where(
            starts_with(_r.owner, owner_prefix or "") if across else owned(runs)
        )
        if status is not None:
            wanted = {status} if isinstance(status, str) else set(status)
            stored = wanted | {_BEFORE[name] for name in wanted & _BEFORE.keys()}
            query = query.where(_r.status.in_(sorted(stored)), _status(across).in_(sorted(wanted)))
        if since is not None:
            query = query.where(_r.started_at >= since)
        if cursor:
            query = query.where(precedes(order, read(cursor, 3)))
        deleted_at = select(sessions.c.deleted_at).where(_beside(sessions, across))
        query = query.where(deleted_at.scalar_subquery() == 0)
        query = query.order_by(*(c.desc() for c in order)).limit(limit + 1)

        def page(scope: Scope) -> tuple[Sequence[Any], list[Run]]:
            here = [_r.session_id == find_session(scope, session).session_id] if session else []
            found = scope.execute(query.where(*here), now=now_ms()).all()
            return found, to_runs(scope, found[:limit])

        found, items = store.read(page)
        _store_ends(store, found)
        if len(found) <= limit:
            return Page(items, None)
        last = items[-1]
        return Page(items, write(last.started_at, last.session_id, last.run_id, last.owner))

    @writes
    def record_run(
        self,
        session: SessionRef,
        key: Key,
        *,
        status: Literal["running", "waiting", "complete", "stopped", "failed"] = "running",
        name: Text = "",
        parent_id: Int64 = 0,
        call_id: Text = "",
        waiting_for: Sequence[Text] = (),
        error: Text = "",
        timeout: Seconds = 3600,
    ) -> Run:
        """Report a run that a framework drives, by its key: when it begins, waits and ends.

        Such a run keeps no other out, and is resumed and stopped through its framework. Pass it to
        `append(run=…)`. Its name, parent and call are those first given. If it is still running
        `timeout` seconds after the last report, it counts as abandoned.
        """
        scope = self._scope
        row = lock_session(scope, session)
        known = named_run(scope, row.session_id, key)
        if known and known.holder:
            raise ConflictError(f"the key {key!r} is that of a run from `start_run`")
        if parent_id:
            find_run(scope, row.session_id, parent_id)
        first = {"key": key, "name": name, "parent_id": parent_id, "call_id": call_id}
        now = now_ms()
        latest = {
            "status": status,
            "waiting_for": as_waiting_for(waiting_for),
            "error": _stored_error(scope, error),
            "alive_until": now + int(timeout * 1000),
            "ended_at": 0 if status in _OPEN else now,
        }
        if not known:
            return _bare(scope, insert_run(scope, row, started_at=now, **first, **latest))
        change_run(scope, known, **latest)
        put_columns(scope, row, {"written_at": now})
        return to_run(scope, find_run(scope, row.session_id, known.run_id))


def end_run(scope: Scope, run: Any, status: RunStatus, error: str = "") -> None:
    """End a run, or let it wait, and with it whatever it has left open."""
    for child in open_runs(scope, run.session_id, _r.parent_id == run.run_id):
        if not (status == child.status == "waiting" and child.holder == run.holder):
            end_run(scope, child, "abandoned" if status == "abandoned" else "stopped")
    row = lock_session(scope, run.session_id, include_deleted=True)
    for reply in _messages_of(scope, run, _c.status == "streaming"):
        ending = {"finish_reason": STOPPED} if status == "stopped" else {}
        rows.rewrite(scope, row, reply, {"status": "interrupted", **ending})
        record_write(scope, row, quiet=True, edited=reply.position < row.last_position)
    values = {"status": status, "last": row.last_position, "error": _stored_error(scope, error)}
    if status == "waiting":
        change_run(scope, run, **values)
        if not run.parent_id:  # A new question, or another line, ends the wait of them all.
            waiting = _r.status == "waiting", _r.holder != 0
            statement = runs.update().where(in_session(runs, run.session_id), *waiting)
            scope.execute(statement.values(last=row.last_position, anchor=run.anchor))
        return
    if undecided(run) or run.stored_status == "waiting":
        mark_calls(scope, row, run, ["requested", "approved"], "lapsed")
    ended_at = run.alive_until - rows.SILENCE_MS if status == "abandoned" else now_ms()
    change_run(scope, run, **values, ended_at=max(ended_at, run.started_at), waiting_for=None)
    if run.replacing and not row.deleted_at:
        _put_back(scope, run)


def _put_back(scope: Scope, run: Any) -> None:
    """Bring back what a run has replaced, if it gave no reply and the chat has not gone on."""
    replies = _messages_of(scope, run, _c.role == "assistant", VISIBLE)
    shown = ("image", "image_url", "audio", "file")
    if any(m.text.strip() or any(part.type in shown for part in m.parts) for m in replies):
        return
    here = of_session(run.session_id), SPOKEN
    if rows.outlines(scope, *here, _c.position > run.follows, _c.run_id != run.run_id, last=1):
        return
    if has_left_line(scope, run):
        return
    row = lock_session(scope, run.session_id)
    blanks = [m.message_id for m in replies if m.status != "complete" or not m.tool_calls]
    rows.soft_delete(scope, row, written_by(run), _c.message_id.in_(blanks))
    with suppress(NotFoundError):  # It has been deleted since.
        switch_variant(scope, run.session_id, run.replacing)
    if blanks and lock_session(scope, run.session_id).version == row.version:
        record_write(scope, row, quiet=True)  # No switch has told of the deletion.


def catch_up(scope: Scope, row: SessionRow) -> Any:
    """Store the end that a held run has come to unseen. Returns the one that is still open."""
    for root in open_runs(scope, row.session_id, _r.parent_id == 0):
        if root.status in _OPEN:
            return root
        end_run(scope, root, root.status)
    return None


def _store_ends(store: Store, found: Sequence[Any]) -> None:
    """Do that for a reader, who must get an answer on a read-only connection too."""
    held = {
        (run.owner, run.session_id)
        for run in found
        if run.holder and run.status != run.stored_status
    }
    for owner, session_id in () if store.joined else sorted(held):
        with suppress(StorageError, NotFoundError):
            view = replace(store, owner=owner)
            view.write(lambda scope, one: catch_up(scope, lock_session(scope, one)), session_id)


def _stop(scope: Scope, session: int | str, run_id: int | None, may_wait: bool) -> Any:
    """Ask a run's worker to end it, or else end it."""
    row = lock_session(scope, session)
    run = catch_up(scope, row)
    if not run or run_id not in (None, run.run_id):
        run = _latest(scope, session, run_id)
        if run.status in _OPEN and not run.holder:
            raise InvalidInputError("a framework drives this run; stop it there")
        return run
    _stop_held(scope, run, may_wait)
    return find_run(scope, row.session_id, run.run_id)


def _stop_held(scope: Scope, run: Any, may_wait: bool) -> None:
    for each in open_runs(scope, run.session_id):
        change_run(scope, each, stopping=True)
        for reply in rows.outlines(scope, written_by(each), _c.status == "streaming"):
            named = is_message(run.session_id, reply.message_id)
            rows.set_columns(scope, named, finish_reason=STOPPED)
    if not (may_wait and run.status == "running"):
        end_run(scope, run, "stopped")


def stop_if_asking(scope: Scope, message: Message) -> None:
    """Stop the run that would go on to wait for a call which this message has just lost."""
    if any(call.approval == "requested" for call in message.tool_calls):
        run = catch_up(scope, lock_session(scope, message.session_id, include_deleted=True))
        if run and open_runs(scope, run.session_id, _r.run_id == message.run_id):
            _stop_held(scope, run, may_wait=True)


def mark_calls(
    scope: Scope,
    row: SessionRow,
    run: Any,
    before: Sequence[Approval],
    after: Approval,
    ids: Sequence[str] | None = None,
    reason: str = "",
) -> list[ToolCall]:
    """Move the run's unanswered calls, or those with these `ids`, to another stage of approval."""
    marked: list[ToolCall] = []
    since = of_session(run.session_id), _c.position > run.follows, _c.role == "tool", VISIBLE
    results = select(_c.tool_call_id, func.max(_c.position)).where(
        *since, _c.line.in_([0, run.run_id])
    )
    answered = {call: at for call, at in scope.execute(results.group_by(_c.tool_call_id))}  # noqa: C416
    for message in _messages_of(scope, run, _c.role == "assistant", VISIBLE):
        due = [
            call
            for call in message.calls_to_run
            if call.approval in before
            and (ids is None or call.id in ids)
            and answered.get(call.id, 0) < message.position
        ]
        if due:
            calls = [with_approval(c, after, reason) if c in due else c for c in message.tool_calls]
            rows.rewrite(scope, row, message, {"tool_calls": calls})
            marked += [
                call for call, old in zip(calls, message.tool_calls, strict=True) if old in due
            ]
    if marked:
        record_write(scope, lock_session(scope, row.session_id, include_deleted=True))
    return marked


def refuse_to_change_approval(scope: Scope, message: Message, calls: Sequence[ToolCall]) -> None:
    """What runs must be what the user was asked about. Nor may an edit grant or undo a decision."""

    def at_stake(calls: Sequence[ToolCall], asked: list[str]) -> list[tuple[str, ...]]:
        due = (c for c in calls if c.approval in ("requested", "approved") or c.id in asked)
        return [(call.id, call.name, call.arguments, call.approval) for call in due]

    its_own = in_session(runs, message.session_id), _r.run_id == message.run_id
    for run in select_runs(scope, *its_own, _r.status.in_(_OPEN)):
        if at_stake(calls, undecided(run)) != at_stake(message.tool_calls, undecided(run)):
            raise ConflictError("an edit cannot change a call under approval; end its run first")


def has_left_line(scope: Scope, run: Any) -> bool:
    """Whether its line is aside, or gone with its question. A worker may delete its own reply."""
    here = of_session(run.session_id), ~_c.is_summary
    for found in rows.outlines(scope, *here, _c.position == run.anchor) if run.anchor else ():
        if found.line or not found.deleted_at:
            return bool(found.line)
        asked = ON_LINE, _c.role == "user", _c.position <= run.anchor
        prompts = rows.outlines(scope, *here, *asked, last=1)
        return any(prompt.deleted_at >= run.started_at for prompt in prompts)
    return False


def written_by(run: Any) -> Condition:
    """A run's messages. Its bounds spare the messages an index."""
    reach = _c.position > run.follows, _c.position <= (run.last or MAX_INT64)
    is_open = run.stored_status in _OPEN
    return and_(of_session(run.session_id), *reach[: 2 - is_open], _c.run_id == run.run_id)


def _messages_of(scope: Scope, run: Any, *which: Condition) -> list[Message]:
    return list(rows.each_message(scope, run.session_id, written_by(run), *which))


@cache
def _running_among(count: int) -> Select[Any]:
    named = following.any_of(runs, count, "owner", "session_id", "run_id")
    is_alive = _r.status == "running", _r.alive_until >= bindparam("now", type_=BigInteger)
    version = select(sessions.c.version).where(_beside(sessions, across=True)).scalar_subquery()
    return select(_r.owner, _r.session_id, _r.run_id, version).where(named, *is_alive)


def _versions(scope: Scope, keys: list[tuple[Any, ...]]) -> dict[tuple[Any, ...], int]:
    """The session's version, for each of these runs that is running."""
    count, parameters = following.numbered(keys)
    found = scope.execute(_running_among(count), now=now_ms(), **parameters)
    return {tuple(row[:3]): row[3] for row in found}


_QUIET_RUNS = following.SharedPoll(_versions)


@dataclass
class _Follower:
    """Its place is the position up to which all is `done`, and the `marks` in the next reply."""

    store: Store
    session: int | str
    run_id: int
    done: int
    marks: Sequence[int]
    interval: float

    def items(self) -> Iterator[Delta | Message]:
        news = self._poll()
        yield self._delta()
        while news or self._run.status == "running":
            for message in news:
                yield from self._items_of(message)
            if not news:
                self._wait()
            try:
                news = self._poll()
            except NotFoundError:
                yield self._delta(end="deleted")
                return
        yield self._delta(end=self._run.status)

    def _wait(self) -> None:
        """Until the session is written to, or the run is no longer running."""
        key = self.store.owner, self._run.session_id, self.run_id
        while _QUIET_RUNS.wait(self.store, Waiter(key), self.interval) == self._version:
            pass

    def _poll(self) -> list[Message]:
        def look(scope: Scope) -> tuple[Any, Run, list[rows.Placed]]:
            self._version = find_session(scope, self.session).version
            # The run first, so that one that has ended has no messages beyond these.
            found = _latest(scope, self.session, self.run_id)
            new = written_by(found), _c.position > self.done, VISIBLE
            return found, to_run(scope, found), next(rows.pages(scope, *new, locked=False), [])

        found, self._run, page = self.store.poll(look)
        self.run_id, self.session = found.run_id, found.session_id
        _store_ends(self.store, [found])
        return [message for message, _ in page]

    def _items_of(self, message: Message) -> Iterator[Delta | Message]:
        finished: Message | None = message
        if message.role == "assistant":
            for new in following.follow_reply(self.store, message, self.marks, self.interval):
                self.marks, finished = read_cursor(new.cursor, 4), new.message
                if new.text or new.reasoning:
                    yield self._delta(message.message_id, new.text, new.reasoning)
        self.done, self.marks = message.position, (0, 0, 0, 0)
        if finished:
            yield finished
            yield self._delta()  # For a cursor behind that message.

    def _delta(
        self, message_id: int = 0, text: str = "", reasoning: str = "", end: Any = ""
    ) -> Delta:
        cursor = write_cursor(self.run_id, self.done, *self.marks)
        return Delta(message_id, text, reasoning, cursor, end, run=self._run)


def _beside(table: Table, across: bool) -> Condition:
    """The rows of a run's session. Citus finds the shard only by a named owner."""
    return and_(
        table.c.owner == _r.owner if across else owned(table), table.c.session_id == _r.session_id
    )


def _status(across: bool) -> ColumnElement[str]:
    """A run's status as of the parameter `now`, even if nobody has stored its end."""

    def latest(which: Condition) -> Any:
        query = select(_c.position).where(_beside(messages, across), SPOKEN, which)
        query = forcing_index(query, messages)
        return func.coalesce(query.order_by(_c.position.desc()).limit(1).scalar_subquery(), 0)

    is_silent = _r.alive_until < bindparam("now", type_=BigInteger)
    has_lapsed = (latest(_c.role == "user") > _r.last) | (
        latest(_c.position == _r.anchor) != _r.anchor
    )
    return case(
        (and_(_r.status == "running", is_silent), "abandoned"),
        ((_r.status != "waiting") | (_r.holder == 0), _r.status),
        (has_lapsed, "stopped"),
        else_=_r.status,
    )


@cache
def _selected(across: bool = False) -> Select[Any]:
    others = (column for column in _r if column.name != "status")
    return select(*others, _status(across).label("status"), _r.status.label("stored_status"))


def select_runs(scope: Scope, *which: Condition, locked: bool = True) -> Sequence[Any]:
    return scope.execute(current_read(scope, _selected().where(*which), locked), now=now_ms()).all()


def open_runs(scope: Scope, session_id: int, *which: Condition) -> Sequence[Any]:
    """The held runs of a locked session that are stored as running or waiting: one tree at most."""
    held = in_session(runs, session_id), _r.status.in_(_OPEN), _r.holder != 0
    query = forcing_index(_selected().where(*held, *which), runs, "runs_status")
    found = scope.execute(current_read(scope, query), now=now_ms())
    return sorted(found, key=lambda run: run.run_id)


# Built once, since each turn of a framework runs these: building takes longer than running.
_HERE = in_session(runs, bindparam("session"))
_HIGHEST = select(_r.run_id).where(_HERE).order_by(_r.run_id.desc()).limit(1)
_INSERT = runs.insert()
_CHANGE = runs.update().where(_HERE, _r.run_id == bindparam("run"))


@cache
def _by_name(by_key: bool) -> Select[Any]:
    return _selected().where(_HERE, (_r.key if by_key else _r.run_id) == bindparam("run"))


def named_run(scope: Scope, session_id: int, name: int | str, locked: bool = True) -> Any:
    query = current_read(scope, _by_name(isinstance(name, str)), locked)
    return scope.execute(query, session=session_id, run=name, now=now_ms()).first()


def find_run(scope: Scope, session_id: int, run_id: int, locked: bool = True) -> Any:
    if run := named_run(scope, session_id, run_id, locked):
        return run
    raise NotFoundError(f"the session has no run {run_id}")


def _latest(scope: Scope, session: int | str, run_id: int | None) -> Any:
    """That run of a session that is not deleted, or else the one in hand, or the latest root."""
    here = in_session(runs, live_session_id(isinstance(session, str)))
    query = _selected().where(here, _r.run_id == run_id if run_id else _r.parent_id == 0)
    in_hand = case((and_(_r.holder != 0, _r.status.in_(_OPEN)), 0), else_=1)
    query = query.order_by(*[in_hand] * (not run_id), _r.run_id.desc()).limit(1)
    if run := scope.execute(query, session=session, now=now_ms()).first():
        return run
    find_session(scope, session)
    raise NotFoundError(f"the session has no run {run_id}" if run_id else "the session has no run")


def messages_of_run(scope: Scope, session: int | str, run_id: int) -> Condition:
    return written_by(_latest(scope, session, run_id))


def insert_run(scope: Scope, row: SessionRow, **values: Any) -> Any:
    """Ids count up from a random one, so the highest in a session is the latest."""
    scope.settings.check_bytes(len(to_json(values)), "this run")
    highest = scope.execute(current_read(scope, _HIGHEST), session=row.session_id).scalar()
    run_id = (highest or new_id()) + 1
    place = {"owner": scope.owner, "session_id": row.session_id, "run_id": run_id}
    start = {"status": "running", "started_at": now_ms(), "follows": row.last_position}
    scope.execute(_INSERT, **_BLANK_RUN | place | start | values)
    put_columns(scope, row, {"written_at": now_ms()})
    return find_run(scope, row.session_id, run_id)


_BLANK_RUN: dict[str, Any] = {
    column.name: "" if column.name in ("name", "call_id", "error") else 0
    for column in _r
    if not column.nullable
} | {"stopping": False}


def change_run(scope: Scope, run: Any, **values: Any) -> None:
    scope.execute(_CHANGE, session=run.session_id, run=run.run_id, **values)


def undecided(run: Any) -> list[str]:
    return list(run.waiting_for.get("ids", ()))


def as_waiting_for(ids: Sequence[str]) -> dict[str, Any]:
    return {"ids": list(dict.fromkeys(ids))} if ids else {}


def _stored_error(scope: Scope, error: str) -> str:
    return sealer_of(scope).write_text(well_formed(error[:_LONGEST_ERROR]))


def to_run(scope: Scope, run: Any) -> Run:
    """One that is running is asked for often, and comes without its usage."""
    return _bare(scope, run) if run.status == "running" else to_runs(scope, [run])[0]


def to_runs(scope: Scope, found: Sequence[Any]) -> list[Run]:
    listed = [_bare(scope, run) for run in found]
    add_usage(scope, listed)
    return listed


def _bare(scope: Scope, run: Any) -> Run:
    fields = {name: run._mapping[name] for name in Run.model_fields if name in run._mapping}
    fields["error"] = sealer_of(replace(scope, owner=run.owner)).read_text(run.error)
    fields["waiting_for"] = undecided(run) if run.status == "waiting" else []
    return trusted(Run, fields | {"usage": UsageTotal()})


def read_runs(scope: Scope, session_id: int, *, locked: bool) -> list[dict[str, Any]]:
    """A session's runs as plain JSON, for a move or a backup."""
    query = select(runs).where(in_session(runs, session_id)).order_by(_r.run_id)
    found = [dict(run._mapping) for run in scope.execute(current_read(scope, query, locked))]
    for run in found:
        del run["owner"], run["session_id"]
        run["error"] = sealer_of(scope).read_text(run["error"])
    return found


def put_runs(
    scope: Scope, session_id: int, found: Sequence[Mapping[str, Any]], *, overwrite: bool = False
) -> None:
    """Store what `read_runs` gave. A worker knows only the original, so a copy is abandoned."""
    others = [column.name for column in _r if not column.primary_key]
    statement = scope.dialect.upsert(runs, *others * overwrite)
    for run in found:
        place = {"owner": scope.owner, "session_id": session_id}
        alive_until = min(
            run["alive_until"], now_ms() - 1 if run["status"] == "running" else MAX_INT64
        )
        changes = {"error": _stored_error(scope, run["error"]), "alive_until": alive_until}
        scope.execute(statement, **{**run, **place, **changes})


def forget_errors(scope: Scope, session_id: int, position: int) -> None:
    """Why a run failed may quote any message that it had seen, from this position on."""
    has_seen = (_r.last >= position) | (_r.last == 0)
    failed = runs.update().where(in_session(runs, session_id), _r.error != "", has_seen)
    scope.execute(failed.values(error=_stored_error(scope, "[removed]")))
