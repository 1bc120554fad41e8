"""Saving each of Pydantic AI's messages once, with the run that it belongs to.

It gives them no ids, but it gives each a time, to the microsecond.
"""

import base64
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from functools import cache
from itertools import count, groupby
from typing import NamedTuple

from pydantic_ai.messages import ModelMessage, ModelResponse

from chatledger import (
    ConflictError,
    Message,
    NotFoundError,
    Repository,
    Run,
)
from chatledger.integrations.kit import (
    append,
    dig,
)
from chatledger.integrations.pydantic_ai_messages import (
    NAME,
    decode,
)
from chatledger.integrations.pydantic_ai_runs import recorded

_EVERY = {"include_deleted": True, "load_media": False}


def save_new(
    repository: Repository,
    session: int | str,
    new: list[ModelMessage],
    loaded: list[ModelMessage],
    *,
    goes_on_in: int,
) -> None:
    """Add those of the `new` that are not stored, unless the `loaded` are of another session.

    `goes_on_in` is the id that the session must have, or 0 if any will do, or a new one.
    """
    rows = list(map(Message.from_model, decode(new)))
    # The last reply that was loaded shows whether this is still the session that it came from.
    replies = [m for m in loaded if isinstance(m, ModelResponse) and m.run_id]
    witnesses = {_Moment(True, reply.timestamp.timestamp(), "") for reply in replies[-1:]}
    times = [moment.time for moment in (*witnesses, *(mark.moment for mark in marks(rows)))]
    known = _stored_since(repository, session, min(times, default=0)) if rows or loaded else []
    if loaded and not (known and witnesses <= {mark.moment for mark in marks(known)}):
        raise ConflictError("some of these messages were loaded from a session that is gone")
    if goes_on_in and not (known and known[0].session_id == goes_on_in):
        advice = "load it again before a new run"
        raise ConflictError(f"session {session!r} was deleted after it was loaded: {advice}")
    while unsaved := _unsaved(rows, known):
        try:
            with by_run(repository, session, rows, unsaved) as (writer, batches):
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
def by_run(
    repository: Repository, session: int | str, rows: list[Message], new: list[Message]
) -> Iterator[tuple[Repository, list[tuple[Run | None, list[Message]]]]]:
    """The `new` among the rows, in a batch for each recorded run, and what to write them with."""
    known = dict(zip(map(id, rows), marks(rows), strict=True)) if recorded else {}
    runs, replies = [], []

    @cache
    def session_id() -> int:
        with suppress(NotFoundError):
            return repository.get_session(session).session_id
        return 0

    for row in new:
        mark = known.get(id(row))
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


def marks(rows: Iterable[Message]) -> Iterator[_Mark]:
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
    for row, mark in zip(known, marks(known), strict=True):
        if NAME in row.extras:
            stored[mark.moment].append(mark)
        # Release 0.1.0 made no rows of speech and summaries, which go by their request's time.
        for part in row.unread_parts:
            kind = dig(part, "part_kind")
            if kind == "speech" or (kind == "compaction" and dig(part, "content")):
                moment = _Moment(False, _time(dig(row.extras, NAME, "fields", 0)), "")
                stored[moment].append(_Mark(moment, mark.run_id, None))
    taken, unsaved = {row.key for row in known}, []
    for row, mark in zip(rows, marks(rows), strict=True):
        alike = stored[mark.moment]
        if twins := [twin for twin in alike if mark.repeats(twin)]:
            alike.remove(min(twins, key=lambda twin: not twin.row))
            continue
        keys = (f"{NAME}/{row.role}/{mark.moment.time:.6f}/{number}" for number in count(1))
        row.key = next(key for key in keys if key not in taken)
        taken.add(row.key)
        unsaved.append(row)
    return unsaved
