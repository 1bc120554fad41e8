"""Claude Code's JSONL files. Each is one transcript, stored as the SDK's session store would."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from sqlalchemy import select

from chatledger.db.schema import sessions
from chatledger.db.scope import Scope, now_ms, owned, sealer_of
from chatledger.errors import ChatLedgerError, FormatError, NotFoundError
from chatledger.formats.claude_code import HEAD, NAME, Plan, Step, labels, session_key
from chatledger.formats.shared.wire import Json, string
from chatledger.models import Message, Session
from chatledger.store.appending import add_messages, place_in, stamped
from chatledger.store.conditions import starts_with
from chatledger.store.rows import fetch_by_name
from chatledger.store.runs import change_run, insert_run, named_run
from chatledger.store.sessions import insert_session, lock_session, put_columns, record_write
from chatledger.store.state import put_state, read_state
from chatledger.transfer.conversations import Conversation, ImportEntry, milliseconds
from chatledger.transfer.merging import ALREADY
from chatledger.transfer.sources import Document, parse

_OF_SUBAGENT = re.compile(r"([^/]+)/(subagents/(?:.+/)?agent-[^/]+?)\.(jsonl|meta\.json)$")
_LONGEST_FOLDER = 200  # Claude Code cuts a project's name there, and adds a hash.


@dataclass
class Transcript(Conversation):
    """`entries` are by subpath, since early releases wrote sub-agents into the main file."""

    project: str = ""
    id: str = ""
    entries: dict[str, list[Json]] = field(default_factory=dict)


def _in_folder(name: str) -> re.Match[str] | None:
    return _OF_SUBAGENT.search(PurePath(name).as_posix())


def is_metadata(document: Document) -> bool:
    return document.name.endswith(".meta.json") and bool(_in_folder(document.name))


def is_transcript(document: Document) -> bool:
    if document.head.startswith(b'{"parentUuid":'):  # That line may be longer than the head.
        return True
    for line in document.head.split(b"\n") if b'"sessionId"' in document.head else ():
        with suppress(ChatLedgerError):
            match parse(line):
                case {"messages": _}:
                    return False
                case {"type": "user" | "assistant" | "queue-operation", "sessionId": str()}:
                    return True
    return False


def decode(entries: list[Json], name: str) -> Transcript:
    """The transcript in the file of this name."""

    def each(key: str) -> Iterable[str]:
        return filter(None, (string(entry, key) for entry in entries))

    # A resumed session's file may begin with entries of the one before.
    ids, placed, path = list(each("sessionId")), _in_folder(name), PurePath(name)
    session_id = path.stem if path.stem in ids else ids[-1] if ids else placed and placed[1]
    if not session_id:
        raise FormatError("no entry has a `sessionId`")
    project = re.sub("[^a-zA-Z0-9]", "-", next(iter(each("cwd")), ""))
    if path.parent.name.startswith(project[:_LONGEST_FOLDER]) and len(project) > _LONGEST_FOLDER:
        project = path.parent.name
    times = list(filter(None, map(milliseconds, each("timestamp"))))
    session = Session(
        key=session_key(project, session_id),
        metadata=labels(project),
        created_at=min(times, default=0),
        updated_at=max(times, default=0),
    )
    transcript = Transcript(session, [], project=project, id=session_id)
    for entry in entries:
        agent = entry.get("isSidechain") and f"subagents/agent-{string(entry, 'agentId')}"
        transcript.entries.setdefault(placed[2] if placed else agent or "", []).append(entry)
    return transcript


def store(scope: Scope, file: Transcript) -> ImportEntry:
    """Add the entries that are new."""
    # By its id alone, since a session and its sub-agents may work in different folders.
    c, of_id = sessions.c, starts_with(sessions.c.key, f"{NAME}:{file.id}@")
    known = scope.scalars(select(c.session_id).where(owned(sessions), of_id).order_by(c.key))
    if known:
        row = lock_session(scope, known[0], include_deleted=True)
    else:
        row = insert_session(scope, file.session)
    session_id, count, is_new = row.session_id, 0, False
    if row.deleted_at:
        return ImportEntry("", session_id, row.key, row.title, reason="its session was deleted")

    def get_state(*names: str) -> Json:
        return read_state(scope, session_id, names, locked=True)

    def get_messages(keys: list[str], of: str) -> list[Message]:
        with suppress(NotFoundError):
            source = lock_session(scope, session_key(file.project, of)) if of else row
            found = fetch_by_name(scope, source.session_id, keys, locked=True, load_media=False)
            return [found[key] for key in keys if key in found]
        return []

    for subpath, entries in sorted(file.entries.items()):
        plan = Plan(subpath, get_state, get_messages)
        plan.add(entries, from_start=True)
        if not plan.added:
            continue
        previous, is_new = 0, True
        for step in plan.steps:
            previous = _take(scope, session_id, step, previous)
            count += len(step.messages)
        if not subpath:  # The session store then sums the transcript up afresh.
            plan.state[HEAD].pop("telling", None)
        put_state(scope, session_id, plan.state)
        now = lock_session(scope, session_id)
        record_write(scope, now, quiet=True, title=plan.title or now.title, written_at=now_ms())
    row = lock_session(scope, session_id)
    if (latest := file.session.updated_at) > row.updated_at:
        put_columns(scope, row, {"updated_at": latest, "activity": latest * 1000})
    return ImportEntry("", session_id, row.key, row.title, count, "" if is_new else ALREADY)


def _take(scope: Scope, session_id: int, step: Step, previous: int) -> int:
    """Store a run, at its own times, with more of its messages. Returns its id."""
    row, report = lock_session(scope, session_id), step.report(previous)
    times = [message.created_at for message in step.messages if message.created_at] or [now_ms()]
    first = {name: report[name] for name in ("name", "call_id", "parent_id")}
    known = named_run(scope, session_id, step.key)
    run = known or insert_run(scope, row, key=step.key, started_at=times[0], **first)
    ending: dict[str, Any] = {
        "status": "stopped" if step.status == "running" else step.status,
        "error": sealer_of(scope).write_text(step.error),
        "ended_at": max(run.started_at, *times),
    }
    change_run(scope, run, **ending)
    for message in step.messages:
        vars(message).update(place_in(run))
    put_columns(scope, row, add_messages(scope, row, stamped(scope, step.messages, now_ms())))
    return int(run.run_id)
