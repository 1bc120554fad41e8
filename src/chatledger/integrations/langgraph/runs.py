"""Recording a graph's invocations and their subgraphs as runs.

A checkpointer is told of no start or end. A run begins with its first write, is complete at a
checkpoint that triggers no node, and waits or fails by a task's signal. An invocation that takes
up an unfinished checkpoint goes on with the run that waits, unless it brings new input.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT
from langgraph.constants import START, TASKS

from chatledger import NotFoundError, Run
from chatledger.formats.checkpoints import PREFIX, digest
from chatledger.integrations.kit import arguments_object, dig
from chatledger.integrations.langchain.callback import Call, Status, ending, unanswered
from chatledger.integrations.langgraph.threads import Invocation, Thread, Track

_OPEN = "running", "waiting"
_SIGN_OF_LIFE = 600  # Seconds between reports, well within `record_run`'s timeout.


def track_of(invocation: Invocation, config: RunnableConfig) -> Track:
    """The graph or subgraph that makes this call."""
    namespace = config["configurable"].get("checkpoint_ns") or ""
    metadata = config.get("metadata") or {}
    # A subgraph with a memory of its own has one namespace for all the tasks that call it.
    task = str(metadata.get("langgraph_checkpoint_ns", namespace)) if namespace else ""
    if known := invocation.tracks.get((namespace, task)):
        return known
    parent = _around(invocation, task) if namespace else None
    agent, call_id = (
        str(metadata.get(name) or "") for name in ("lc_agent_name", "lc_tool_call_id")
    )
    # Metadata is inherited, so only what differs from the parent's is about this graph.
    name = "" if parent and agent == parent.agent else agent
    name = name or str(
        metadata.get("langgraph_node", "") if namespace else config.get("run_name", "")
    )
    key = PREFIX + digest(namespace, task) if namespace else _new_key()
    track = Track(key, name, namespace, parent, agent, call_id)
    return invocation.tracks.setdefault((namespace, task), track)


def _around(invocation: Invocation, task: str) -> Track | None:
    """The innermost graph that has this task."""
    tracks = reversed(list(invocation.tracks.values()))
    outer = (t for t in tracks if not t.namespace or task.startswith(f"{t.namespace}|"))
    return max(outer, key=lambda track: len(track.namespace), default=None)


def _new_key() -> str:
    return PREFIX + secrets.token_hex(12)


def begin(thread: Thread, config: RunnableConfig, found: Checkpoint | None) -> None:
    """A graph has read the checkpoint that it starts from."""
    if not (invocation := thread.invocation):
        return
    track = track_of(invocation, config)
    if track.run or not found:
        return
    goes_on = _is_unfinished(found)
    if not track.namespace and (goes_on or config["configurable"].get("checkpoint_id")):
        invocation.left_open = list(_open_runs(thread))
        if root := next((run for run in invocation.left_open if not run.parent_id), None):
            track.key, track.is_resumed = str(root.key), True
    if goes_on:
        _report(thread, track, "running")


def _open_runs(thread: Thread) -> Iterator[Run]:
    cursor = None
    while True:
        page = thread.repository.list_runs(thread.memory.session_id, status=_OPEN, cursor=cursor)  # type: ignore[arg-type]
        yield from (run for run in page.items if (run.key or "").startswith(PREFIX))
        if not (cursor := page.next_cursor):
            return


def _is_unfinished(checkpoint: Checkpoint) -> bool:
    values, updated = checkpoint["channel_values"], checkpoint.get("updated_channels") or ()
    return (
        not checkpoint["channel_versions"]
        or bool(values.get(TASKS))
        or any(channel == START or channel.startswith("branch:") for channel in values)
        or any(channel.startswith("join:") for channel in updated)
    )


def before_write(thread: Thread, config: RunnableConfig, *, has_input: bool = False) -> None:
    """Give the thread the run that this call's messages belong to."""
    if not (invocation := thread.invocation):
        thread.is_nested = bool(config["configurable"].get("checkpoint_ns"))
        return
    track = track_of(invocation, config)
    if has_input and track.is_resumed:
        _stop(thread, invocation.left_open)
        invocation.left_open, track.is_resumed = [], False
        track.key, track.run = _new_key(), None
    thread.run, thread.is_nested = _started(thread, track), bool(track.parent)


def before_node_writes(thread: Thread, config: RunnableConfig) -> None:
    """Likewise for a node that puts its messages on the line."""
    task = config["configurable"].get("checkpoint_ns") or ""
    if thread.invocation and (track := _around(thread.invocation, task)):
        thread.run = _started(thread, track)


def after_checkpoint(
    thread: Thread, config: RunnableConfig, checkpoint: Checkpoint, source: object
) -> None:
    if not (invocation := thread.invocation):
        is_edit = source == "update" and not (thread.is_nested or thread.is_import)
        if is_edit and not _is_unfinished(checkpoint):
            _stop(thread, [run for run in _open_runs(thread) if run.status == "waiting"])
        return
    track = track_of(invocation, config)
    if checkpoint["id"] > track.checkpoint:
        track.checkpoint, track.interrupts = checkpoint["id"], {}
        if track.status != "running" or time.monotonic() > track.reported + _SIGN_OF_LIFE:
            _report(thread, track, "running")
    if checkpoint["id"] == track.checkpoint and not _is_unfinished(checkpoint):
        _end(thread, track, "complete")
    elif track.interrupts:
        _report_waiting(thread, track)


def after_writes(
    thread: Thread, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task: tuple[str, str]
) -> None:
    """`task` is an id and a path. Writes may arrive before their checkpoint, or after the next."""
    if not thread.invocation:
        return
    track, at = track_of(thread.invocation, config), config["configurable"]["checkpoint_id"]
    signals = {channel: value for channel, value in writes if channel in (ERROR, INTERRUPT)}
    if signals and at >= track.checkpoint:
        track.checkpoint = at
        if raised := signals.get(INTERRUPT):
            track.interrupts[task] = raised if isinstance(raised, list | tuple) else [raised]
        elif isinstance(error := signals.get(ERROR), BaseException):
            status, cause = ending(error)
            if status == "failed" or track.status == "running":  # Its siblings are cancelled.
                track.interrupts = {}
                _report(thread, track, status, error=cause)
    # The reply whose calls wait, or another call's result, may be stored after the interrupt.
    if track.interrupts and track.status != "failed":
        _report_waiting(thread, track)


def _report_waiting(thread: Thread, track: Track) -> None:
    """A sub-agent's interrupt reaches its parents too, whose own calls need no decision."""
    assert thread.invocation
    children = [t for t in list(thread.invocation.tracks.values()) if t.parent is track]
    theirs = {one.id for t in children for raised in t.interrupts.values() for one in raised}
    own = [
        (path, one.value)
        for (_, path), raised in track.interrupts.items()
        for one in raised
        if one.id not in theirs
    ]
    calls = unanswered(thread.repository, _started(thread, track)) if own else {}
    ids = set[str]()
    for path, value in own:
        if isinstance(asked := dig(value, "action_requests"), list):
            wanted = [(dig(one, "name"), dig(one, "args")) for one in asked]
            ids |= {c for c, (n, a) in calls.items() if (n, arguments_object(a)) in wanted}
        elif "push" in path:  # A tool has asked, as a `Send` to the tools' node.
            ids |= calls.keys() - {child.call_id for child in children}
    waiting_for = [call for call in calls if call in ids]
    if not track.run or (track.status, track.run.waiting_for) != ("waiting", waiting_for):
        _report(thread, track, "waiting", waiting_for=waiting_for)


def close(thread: Thread, calls: Sequence[Call], error: BaseException | None) -> None:
    """The callback has seen the invocation end."""
    assert thread.invocation
    for call in calls:
        if track := _around(thread.invocation, call.namespace):
            call.record(thread.repository, _started(thread, track))
    for track in list(thread.invocation.tracks.values()):
        if track.status == "running":
            status, cause = ending(error, is_complete=_root(track).status == "complete")
            _report(thread, track, status, error=cause)


def _root(track: Track) -> Track:
    return _root(track.parent) if track.parent else track


def _end(thread: Thread, track: Track, status: Status) -> None:
    """A subgraph stores no last checkpoint if it jumps to its parent, or saves only on exit."""
    assert thread.invocation
    tracks = list(thread.invocation.tracks.values())
    for child in tracks:
        if child.parent is track and child.status in _OPEN:
            _end(thread, child, status if child.status == "running" else "stopped")
    if not track.namespace:
        seen = {each.run.run_id for each in tracks if each.run}
        _stop(thread, [run for run in thread.invocation.left_open if run.run_id not in seen])
    _report(thread, track, status)


def _stop(thread: Thread, found: Sequence[Run]) -> None:
    for run in found:
        _record(thread, str(run.key), status="stopped")


def _started(thread: Thread, track: Track) -> Run:
    return track.run or _report(thread, track, "running")


def _report(thread: Thread, track: Track, status: Status, **details: Any) -> Run:
    if parent := track.parent:
        details["parent_id"] = _started(thread, parent).run_id
        details["call_id"] = "" if track.call_id == parent.call_id else track.call_id
        if (
            status == parent.status == "running"
            and time.monotonic() > parent.reported + _SIGN_OF_LIFE
        ):
            _report(thread, parent, status)
    # Time travel runs the same task again, under another parent.
    key = f"{track.key}/{details['parent_id']}" if parent else track.key
    track.run = _record(thread, key, status=status, name=track.name, **details)
    track.reported = time.monotonic()
    return track.run


def _record(thread: Thread, key: str, **details: Any) -> Run:
    session_id = thread.invocation.session_id if thread.invocation else 0
    if not (session_id or thread.memory.session_id):
        thread.find(create=True)
    try:
        return thread.repository.record_run(session_id or thread.memory.session_id, key, **details)
    except NotFoundError:
        thread.find()  # It says that the thread was deleted.
        raise
