"""Finding, loading and storing checkpoints, and following the conversation that they hold."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
    get_checkpoint_id,
    get_serializable_checkpoint_metadata,
    writes_sort_key,
)
from langgraph.checkpoint.base.id import uuid6
from langgraph.constants import START, TASKS
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from chatledger.formats.checkpoints import CHECKPOINTS, VALUES, digest
from chatledger.integrations.langgraph import runs
from chatledger.integrations.langgraph.threads import Change, Invocation, Thread, make_change

# The mark sorts before every character of an id, and a checkpoint after its writes. So going down
# the names gives the newest checkpoint, its writes, and then the one before.
_MARK, ITSELF = "!", "~"
DELETED: Any = {"chatledger_deleted": True}
_LARGEST_PAGE = 1000
_ANCESTORS = 100  # So many are read at once.


def name_of(namespace: str, checkpoint_id: str, part: str = "") -> str:
    return f"{_prefix(namespace)}{checkpoint_id}{_MARK}{part}"


def _prefix(namespace: str | None) -> str:
    if namespace is None:
        return CHECKPOINTS
    return f"{CHECKPOINTS}{namespace and digest(namespace)}/"  # Nested ones outgrow a name.


def value_name(namespace: str, channel: str, version: object) -> str:
    return VALUES + digest(namespace, channel, str(version))


def namespace_of(config: RunnableConfig) -> str:
    return config["configurable"].get("checkpoint_ns") or ""


def address(thread_id: object, namespace: str, checkpoint_id: str) -> RunnableConfig:
    place = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    return {"configurable": place}


@dataclass
class Record:
    """A checkpoint without its values, and its writes as they are stored, oldest first."""

    namespace: str
    parent_id: str | None
    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    writes: dict[str, bytes]

    @property
    def id(self) -> str:
        return self.checkpoint["id"]

    @property
    def is_deleted(self) -> bool:
        """Whether only its writes and values remain, for a later checkpoint's `DeltaChannel`."""
        return bool(self.metadata == DELETED)

    def value_names(self, channels: Iterable[str] | None = None) -> dict[str, str]:
        """Where the channels' values are, if they have any."""
        versions = self.checkpoint["channel_versions"]
        wanted = versions if channels is None else [c for c in channels if c in versions]
        return {c: value_name(self.namespace, c, versions[c]) for c in wanted}


def records(
    thread: Thread,
    namespace: str | None = None,
    *,
    before: str | None = None,
    page: int = _LARGEST_PAGE,
) -> Iterator[Record]:
    """The checkpoints whose names are below `before`, newest first within each namespace."""
    return _records(thread, _entries(thread, _prefix(namespace), before, page))


def _entries(
    thread: Thread, prefix: str, before: str | None, page: int
) -> Iterator[tuple[str, bytes]]:
    while True:
        found = thread.state_under(prefix, before=before, last=page)
        yield from reversed(found.items())
        if len(found) < page:
            return
        before, page = next(iter(found)), min(page * 4, _LARGEST_PAGE)


def _records(thread: Thread, entries: Iterable[tuple[str, bytes]]) -> Iterator[Record]:
    for _, group in groupby(entries, lambda entry: entry[0].rpartition(_MARK)[0]):
        (name, stored), *writes = group
        if name.endswith(ITSELF):  # Writes may arrive before their checkpoint.
            namespace, parent_id, checkpoint, metadata = thread.parsed(stored)
            yield Record(namespace, parent_id, checkpoint, metadata, dict(reversed(writes)))


def record_at(thread: Thread, namespace: str, checkpoint_id: str | None) -> Record | None:
    """That checkpoint, or without an id the newest."""
    if not checkpoint_id:
        return next(records(thread, namespace, page=2), None)
    entries = reversed(thread.state_under(name_of(namespace, checkpoint_id)).items())
    return next((found for found in _records(thread, entries) if found.id == checkpoint_id), None)


def ancestors(thread: Thread, namespace: str, first_id: str | None) -> Iterator[list[Record]]:
    """A checkpoint, its parent, and so on, a few at a time."""
    while first_id:
        above = name_of(namespace, first_id, ITSELF * 2)
        older = records(thread, namespace, before=above, page=3 * _ANCESTORS)
        nearby = {record.id: record for record in islice(older, _ANCESTORS)}
        chain = []
        while first_id and first_id in nearby:
            chain.append(nearby.pop(first_id))
            first_id = chain[-1].parent_id
        if not chain:
            return
        yield chain


def start_from(thread: Thread, config: RunnableConfig) -> CheckpointTuple | None:
    found = get_tuple(thread, config)
    runs.begin(thread, config, found.checkpoint if found else None)
    return found


def get_tuple(thread: Thread, config: RunnableConfig) -> CheckpointTuple | None:
    found = _asked_for(thread, config)
    if thread.invocation:
        thread.invocation.session_id = thread.memory.session_id
    if not found or found.is_deleted:
        return None
    stored = thread.values(names := set(found.value_names().values()))
    if not found.namespace:
        thread.memory.keep_values({name: stored.get(name) for name in names})
    return _tuple(thread, config["configurable"]["thread_id"], found, stored)


def _asked_for(thread: Thread, config: RunnableConfig) -> Record | None:
    namespace, checkpoint_id = namespace_of(config), get_checkpoint_id(config)
    return record_at(thread, namespace, checkpoint_id) if thread.find() else None


def select(
    thread: Thread,
    place: dict[str, Any],
    wanted: dict[str, Any],
    before: str | None,
    limit: int | None,
) -> list[Record]:
    """The checkpoints that `list` asks for."""
    if not thread.find():
        return []
    namespace, only = place.get("checkpoint_ns"), place.get("checkpoint_id")
    found: Iterable[Record]
    if namespace is None:
        found = sorted(records(thread), key=lambda record: record.id, reverse=True)
    elif only:
        found = filter(None, [record_at(thread, namespace, only)])
    else:
        below = name_of(namespace, before) if before else None
        found = records(thread, namespace, before=below, page=32)
    matching = (
        record
        for record in found
        if not record.is_deleted
        and (not only or record.id == only)
        and (not before or record.id < before)
        and all(record.metadata.get(key) == value for key, value in wanted.items())
    )
    return list(islice(matching, limit))


def load(thread: Thread, thread_id: object, found: Sequence[Record]) -> list[CheckpointTuple]:
    if not thread.find():
        return []
    stored = thread.values({name for record in found for name in record.value_names().values()})
    return [_tuple(thread, thread_id, record, stored) for record in found]


def _tuple(
    thread: Thread, thread_id: object, record: Record, stored: dict[str, bytes]
) -> CheckpointTuple:
    present = {c: stored[name] for c, name in record.value_names().items() if name in stored}
    unpacked = thread.unpacked([*present.values(), *record.writes.values()])
    return CheckpointTuple(
        address(thread_id, record.namespace, record.id),
        {**record.checkpoint, "channel_values": dict(zip(present, unpacked, strict=False))},
        record.metadata,
        address(thread_id, record.namespace, record.parent_id) if record.parent_id else None,
        pending_writes(unpacked[len(present) :]),
    )


def pending_writes(calls: Iterable[Any]) -> list[PendingWrite]:
    """What calls to `put_writes` add up to. A write's first value stands, a signal's last."""
    slots: dict[tuple[str, int], tuple[tuple[str, str, int], PendingWrite]] = {}
    for task_id, task_path, writes in calls:
        for place, write in enumerate(writes):
            [(channel, value)] = write.items()
            index = WRITES_IDX_MAP.get(channel, place)
            if index < 0 or (task_id, index) not in slots:
                order = writes_sort_key(task_path, task_id, index)
                slots[task_id, index] = order, (task_id, channel, value)
    return [write for _, write in sorted(slots.values(), key=lambda slot: slot[0])]


def get_history(
    thread: Thread, config: RunnableConfig, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    found = _asked_for(thread, config)
    return history(thread, namespace_of(config), found.parent_id if found else None, channels)


def history(
    thread: Thread, namespace: str, parent_id: str | None, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    """For each channel, its value at the nearest ancestor that has one, and the writes since."""
    paths, seeds = paths_to_values(thread, namespace, parent_id, channels)
    longest = max(paths.values(), key=len, default=[])
    stored = [call for record in longest for call in record.writes.values()]
    calls = iter(thread.unpacked([*stored, *seeds.values()], are_steps=True))
    steps = [pending_writes(islice(calls, len(record.writes))) for record in longest]
    histories: dict[str, DeltaChannelHistory] = {}
    for channel, path in paths.items():
        writes = (write for step in reversed(steps[: len(path)]) for write in step)
        histories[channel] = {"writes": [write for write in writes if write[1] == channel]}
    for channel, seed in zip(seeds, calls, strict=True):
        histories[channel]["seed"] = seed
    return histories


def paths_to_values(
    thread: Thread, namespace: str, first_id: str | None, channels: Iterable[str]
) -> tuple[dict[str, list[Record]], dict[str, bytes]]:
    """For each channel, the checkpoints from one back to the first with a value; and the values."""
    paths: dict[str, list[Record]] = {channel: [] for channel in channels}
    values: dict[str, bytes] = {}
    for chain in ancestors(thread, namespace, first_id if paths else None):
        names = [record.value_names(paths.keys() - values.keys()) for record in chain]
        stored = thread.state({name for by_channel in names for name in by_channel.values()})
        for record, by_channel in zip(chain, names, strict=True):
            for channel in paths.keys() - values.keys():
                paths[channel].append(record)
                if by_channel.get(channel) in stored:
                    values[channel] = stored[by_channel[channel]]
        if len(values) == len(paths):
            break
    return paths, values


def replayed_by(thread: Thread, record: Record) -> list[Record]:
    """The ancestors without which a checkpoint's `DeltaChannel`s would lose something.

    The metadata that names those channels is in beta, and may be missing. So any channel counts
    that has no value here, but has been written since its last one.
    """
    named = record.metadata.get("counters_since_delta_snapshot", ())
    channels = [c for c in record.value_names() if ":" not in c and c != TASKS]  # Not the edges.
    paths, _ = paths_to_values(thread, record.namespace, record.id, channels)

    def is_written(channel: str, path: list[Record]) -> bool:
        calls = (thread.parsed(call) for earlier in path[1:] for call in earlier.writes.values())
        return any(channel in write for _, _, writes in calls for write in writes)

    needed = (path for c, path in paths.items() if c in named or is_written(c, path))
    return max(needed, key=len, default=[])


def put(
    thread: Thread,
    config: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    new_versions: ChannelVersions,
) -> RunnableConfig:
    namespace, parent_id, key = namespace_of(config), get_checkpoint_id(config), thread.messages_key
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    rest = {name: value for name, value in checkpoint.items() if name != "channel_values"}
    record = namespace, parent_id, rest, get_serializable_checkpoint_metadata(config, metadata)
    names = {c: value_name(namespace, c, v) for c, v in (versions | new_versions).items()}

    def pack(change: Change, channel: str, name: str | None) -> list[int]:
        value = values[channel] if channel in values else replayed(thread, parent_id)
        return change.pack(name, _whole(thread, config, channel, value), is_chat=channel == key)

    def build(change: Change) -> None:
        change.keep(name_of(namespace, checkpoint["id"], ITSELF), record)
        changed = sorted(new_versions.keys() & values.keys(), key=lambda c: (c != key, c))
        ids = {channel: pack(change, channel, names[channel]) for channel in changed}
        if namespace:
            return
        known = thread.memory.values | {names[c]: change.packed(names[c]) for c in new_versions}
        thread.memory.keep_values({name: known[name] for name in names.values() if name in known})
        if key not in versions or checkpoint["id"] < (line := thread.line).checkpoint:
            return
        if key not in ids:
            is_as_before = key not in new_versions and parent_id == line.checkpoint
            ids[key] = line.conversation if is_as_before else pack(change, key, None)
        change.show(ids[key], with_new=source == "input")

    source = metadata.get("source")
    # With `durability="exit"`, the input has no checkpoint of its own.
    runs.before_write(thread, config, has_input=START in new_versions)
    make_change(
        thread,
        checkpoint["id"],
        build,
        create=not parent_id or thread.is_import or source != "update",
    )
    runs.after_checkpoint(thread, config, checkpoint, source)
    if namespace and (invocation := thread.invocation):
        invocation.saved[namespace] = checkpoint["id"]
        for *_, call in sorted(invocation.early.pop(namespace, []), key=lambda early: early[:2]):
            put_writes(thread, *call)
    return address(config["configurable"]["thread_id"], namespace, checkpoint["id"])


def next_call() -> str:
    """Orders the calls to `put_writes`. It is drawn before a call waits for its turn."""
    return uuid6().hex


def put_writes(
    thread: Thread,
    config: RunnableConfig,
    writes: Sequence[tuple[str, Any]],
    task_id: str,
    task_path: str,
    call_id: str,
) -> None:
    checkpoint_id = config["configurable"]["checkpoint_id"]
    namespace, invocation = namespace_of(config), thread.invocation
    if invocation and _is_early(thread, invocation, namespace, checkpoint_id):
        early = checkpoint_id, call_id, (config, writes, task_id, task_path, call_id)
        invocation.early.setdefault(namespace, []).append(early)
        return
    name = name_of(namespace, checkpoint_id, call_id)
    call = task_id, task_path, [{channel: value} for channel, value in writes]

    def build(change: Change) -> None:
        change.replaces_redacted = not (thread.invocation or thread.is_import)  # By `update_state`.
        change.pack(name, call)

    runs.before_write(thread, config, has_input=task_path.endswith(START))
    make_change(thread, checkpoint_id, build, create=thread.is_import)
    runs.after_writes(thread, config, writes, (task_id, task_path))


def _is_early(thread: Thread, invocation: Invocation, namespace: str, checkpoint_id: str) -> bool:
    """Whether a subgraph's writes have overtaken their checkpoint, whose `put` then stores them.

    Its messages stay in the order of storing. Without that checkpoint, nothing could read these.
    """
    if not namespace or checkpoint_id <= invocation.saved.get(namespace, ""):
        return False
    return thread.find() and not record_at(thread, namespace, checkpoint_id)


def show_for(
    thread: Thread, config: RunnableConfig, messages: Sequence[Any], checkpoint_id: str
) -> int:
    """`show`, for the node that has this config."""
    runs.before_node_writes(thread, config)
    return show(thread, messages, checkpoint_id)


def show(thread: Thread, messages: Sequence[Any], checkpoint_id: str) -> int:
    """Make these messages the current line now, and return the session's id."""

    def build(change: Change) -> None:
        if checkpoint_id >= thread.line.checkpoint:
            change.show(change.pack(None, messages, is_chat=True))

    make_change(thread, checkpoint_id, build)
    return thread.memory.session_id


def _whole(thread: Thread, config: RunnableConfig, channel: str, value: Any) -> Any:
    """A channel's value. A `TranscriptChannel` gives only what it adds to its parent's.

    Its own way of loading needs LangGraph's private types. It also loads a plain list, and from
    then on saves one.
    """
    if not (isinstance(value, tuple) and hasattr(value, "transcript_id")):
        return value
    added: Any = value
    parent_id = get_checkpoint_id(config) if added.base else None
    earlier = history(thread, namespace_of(config), parent_id, [channel])[channel]
    return earlier.get("seed", [])[: added.base] + [entry.value for entry in added.entries]


def replayed(thread: Thread, parent_id: str | None) -> list[BaseMessage]:
    """The conversation after a checkpoint's writes, which are all that a `DeltaChannel` saves."""
    line, key = thread.line, thread.messages_key
    if parent_id and parent_id == line.checkpoint:
        thread.load(line.conversation)
        seed: Any = [thread.memory.messages[row] for row in line.conversation]
        calls = thread.state_under(name_of("", parent_id), before=name_of("", parent_id, ITSELF))
        writes = pending_writes(thread.unpacked(calls.values()))
    else:
        found = history(thread, "", parent_id, [key])[key]
        seed, writes = found.get("seed"), found["writes"]
    return _merged([seed, *(value for _, channel, value in writes if channel == key)])


def _merged(updates: Iterable[Any]) -> list[BaseMessage]:
    """As `add_messages` would merge them, but passing over whatever is not a message."""
    merged: dict[object, BaseMessage] = {}
    for update in updates:
        if isinstance(update, Overwrite):
            merged.clear()
        value = getattr(update, "value", update)  # Of an overwrite or a snapshot.
        for message in value if isinstance(value, list) else [value]:
            if isinstance(message, RemoveMessage) and message.id == REMOVE_ALL_MESSAGES:
                merged.clear()
            elif isinstance(message, RemoveMessage):
                merged.pop(message.id, None)
            elif isinstance(message, BaseMessage):
                merged[message.id or object()] = message
    return list(merged.values())
