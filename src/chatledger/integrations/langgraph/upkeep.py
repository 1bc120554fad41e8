"""Deleting and copying threads and checkpoints."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import groupby
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointTuple,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.event_hooks import SerdeEvent, register_serde_event_listener

from chatledger import ConflictError, FormatError, Message, NotFoundError, Repository
from chatledger.integrations.langgraph import reading, writing
from chatledger.integrations.langgraph.reading import ITSELF, Record, name_of, namespace_of
from chatledger.integrations.langgraph.thread import CHECKPOINTS, PREFIX, VALUES, Packed, Thread
from chatledger.integrations.langgraph.values import Hollower
from chatledger.integrations.shared.sessions import each_session

_MESSAGES_AT_ONCE = 100
_CHECKPOINTS_AT_ONCE = 20


def session_keys(repository: Repository) -> list[str]:
    """The keys that may be threads."""
    return [session.key for session in each_session(repository, limit=1000) if session.key]


def delete_thread(thread: Thread) -> None:
    with suppress(NotFoundError):
        thread.repository.purge_session(thread.key)
    thread.memory.reset()


def keep_latest(thread: Thread) -> None:
    """Keep each namespace's newest checkpoint, and those that its `DeltaChannel`s replay."""
    found = list(reading.records(thread)) if thread.find() else []
    kept = []
    for namespace, (newest, *_) in groupby(found, lambda record: record.namespace):
        replayed = newest.value_names(newest.metadata.get("counters_since_delta_snapshot", ()))
        paths, _values = reading.paths_to_values(thread, namespace, newest.id, replayed)
        kept += [newest, *(record for path in paths.values() for record in path)]
    _delete_others(thread, found, kept)


def delete_for_runs(thread: Thread, run_ids: Collection[str]) -> None:
    found = list(reading.records(thread)) if thread.find() else []
    kept = [record for record in found if record.metadata.get("run_id") not in run_ids]
    if len(kept) == len(found):
        return
    _delete_others(thread, found, kept)
    thread.memory.line = None  # It stood at a checkpoint that may be gone.
    newest, key = reading.get_tuple(thread, _config(thread)), thread.messages_key
    if newest is None:
        writing.show(thread, [], "")
    elif key in newest.checkpoint["channel_values"]:
        writing.show(thread, newest.checkpoint["channel_values"][key], newest.checkpoint["id"])
    else:
        parent_id = _checkpoint_id(newest.parent_config) if newest.parent_config else None
        writing.show(thread, writing.replayed(thread, parent_id), newest.checkpoint["id"])


def _delete_others(thread: Thread, found: Sequence[Record], kept: Sequence[Record]) -> None:
    if doomed := _names(found) - _names(kept):
        thread.repository.set_state(thread.memory.session_id, dict.fromkeys(doomed))


def _names(found: Sequence[Record]) -> set[str]:
    names = {name_of(record.namespace, record.id, ITSELF) for record in found}
    return names.union(*([*record.writes, *record.value_names().values()] for record in found))


def _config(thread: Thread) -> RunnableConfig:
    return {"configurable": {"thread_id": thread.key}}


def copy_thread(thread: Thread, target: str) -> None:
    """Copy the messages, with their ids, and then the state that refers to them."""
    if not thread.find():
        return
    repository, state = thread.repository, thread.state_under(PREFIX)
    copy = repository.get_or_create_session(target).session_id
    if repository.get_state(copy, prefix=CHECKPOINTS, last=1):
        raise ConflictError(f"thread {target!r} already has checkpoints")
    values = (stored for name, stored in state.items() if name.startswith((CHECKPOINTS, VALUES)))
    referred = set[int]().union(*thread.unfolded([Packed.parse(one).ids for one in values]))
    aside = sorted(referred - set(thread.line.shown))
    ids = aside + thread.line.shown
    for start in range(0, len(ids), _MESSAGES_AT_ONCE):
        batch = ids[start : start + _MESSAGES_AT_ONCE]
        rows = {m.message_id: m for m in repository.get_messages(thread.memory.session_id, batch)}
        repository.append(copy, *(_copy_of(rows[one]) for one in batch if one in rows))
    repository.arrange_messages(copy, [], aside=aside, state=state)


def _copy_of(row: Message) -> Message:
    kept = {name: getattr(row, name) for name in ("message_id", "key", "created_at", "usage_stale")}
    return Message.from_model(row.to_model(), inherited=True, metadata=row.metadata, **kept)


def import_thread(thread: Thread, source: BaseCheckpointSaver[Any]) -> int:
    """Put the source's checkpoints again, oldest first. Returns how many were new."""
    count, seen = 0, set[tuple[str, str, object]]()
    with _refusing_blocked_classes():
        addresses = sorted(_addresses(thread, source), key=_checkpoint_id)
    for config in addresses:
        if (old := source.get_tuple(config)) is None:
            continue
        checkpoint = _with_text_versions(old.checkpoint)
        namespace, versions = namespace_of(config), checkpoint["channel_versions"]
        new_versions = {c: v for c, v in versions.items() if (namespace, c, v) not in seen}
        seen.update((namespace, channel, version) for channel, version in versions.items())
        thread.created_at = int(datetime.fromisoformat(old.checkpoint["ts"]).timestamp() * 1000)
        if not (known := reading.get_tuple(thread, config)):
            root: RunnableConfig = {
                "configurable": config["configurable"] | {"checkpoint_id": None}
            }
            writing.put(thread, old.parent_config or root, checkpoint, old.metadata, new_versions)
            count += 1
        _import_writes(thread, old, known)
    return count


def _with_text_versions(checkpoint: Checkpoint) -> Checkpoint:
    """Some savers count versions. Numbers don't compare with ours, and repeat on each branch."""

    def texts(versions: ChannelVersions) -> ChannelVersions:
        return {
            channel: one if isinstance(one, str) else f"{one:049.16f}{checkpoint['id']}"
            for channel, one in versions.items()
        }

    seen = {node: texts(versions) for node, versions in checkpoint["versions_seen"].items()}
    own = texts(checkpoint["channel_versions"])
    return {**checkpoint, "channel_versions": own, "versions_seen": seen}


@contextmanager
def _refusing_blocked_classes() -> Iterator[None]:
    """A strict serializer reads such an object as plain data, which a copy would stay for good."""
    events: list[SerdeEvent] = []
    unregister = register_serde_event_listener(events.append)
    try:
        yield
    finally:
        unregister()
    if names := sorted({event["name"] for event in events if event["kind"] == "msgpack_blocked"}):
        raise FormatError(
            f"the old checkpointer may not load {', '.join(names)}: import without"
            " LANGGRAPH_STRICT_MSGPACK, or list them in both savers' `allowed_msgpack_modules`"
        )


def _addresses(thread: Thread, source: BaseCheckpointSaver[Any]) -> Iterator[RunnableConfig]:
    # In pages, since each checkpoint holds the whole history. This one can't page over subgraphs.
    limit, before = None if isinstance(source, InMemorySaver) else _CHECKPOINTS_AT_ONCE, None
    while page := [old.config for old in source.list(_config(thread), before=before, limit=limit)]:
        yield from page
        before = min(page, key=_checkpoint_id)


def _checkpoint_id(config: RunnableConfig) -> str:
    return str(config["configurable"]["checkpoint_id"])


def _import_writes(thread: Thread, old: CheckpointTuple, known: CheckpointTuple | None) -> None:
    """Put the writes that the copy lacks. Putting one again would undo an edit of its messages."""
    copied = _by_task(known)
    # A saver doesn't tell the tasks' paths, only their order, which is all that paths are for.
    for place, (task_id, writes) in enumerate(_by_task(old).items()):
        if _outline(thread, writes) != _outline(thread, copied.get(task_id, [])):
            call = task_id, f"{place:08}", writing.next_call()
            writing.put_writes(thread, old.config, writes, *call)


def _by_task(found: CheckpointTuple | None) -> dict[str, list[tuple[str, Any]]]:
    """Each task's writes, and then its signals."""
    by_task: dict[str, list[tuple[str, Any]]] = {}
    for task_id, channel, value in (found and found.pending_writes) or ():
        by_task.setdefault(task_id, []).append((channel, value))
    for writes in by_task.values():
        writes.sort(key=lambda write: -WRITES_IDX_MAP.get(write[0], 0))
    return by_task


def _outline(thread: Thread, writes: list[tuple[str, Any]]) -> object:
    """What shows that a task has gone on. Only signals, such as interrupts, change value."""
    hollower = Hollower(lambda messages: [0] * len(messages), thread.messages_key)
    hollower.token = ""
    signals = [value for channel, value in writes if channel in WRITES_IDX_MAP]
    return [channel for channel, _ in writes], thread.serde.dumps_typed(hollower.hollow(signals))
