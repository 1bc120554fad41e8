"""The checkpointer, and deleting, copying and importing threads.

Each method runs one function of a `Thread`, here or on an event loop.
"""

import asyncio
import copy
import secrets
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain, groupby
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.event_hooks import SerdeEvent, register_serde_event_listener

from chatledger import (
    AsyncRepository,
    ConflictError,
    FormatError,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
)
from chatledger.formats.checkpoints import CHECKPOINTS, IMPORTED, PREFIX, VALUES, Packed
from chatledger.integrations.kit import awaited, check_repository, each_session, in_transaction
from chatledger.integrations.langchain.callback import Account, Call, ConversationKeeper
from chatledger.integrations.langchain.owners import (
    expect_graph,
    refuse_if_shared,
    refuse_other_owner,
)
from chatledger.integrations.langgraph import checkpoints, runs
from chatledger.integrations.langgraph.checkpoints import ITSELF, Record, name_of, namespace_of
from chatledger.integrations.langgraph.messages import Hollower
from chatledger.integrations.langgraph.threads import Invocation, Thread, Threads
from chatledger.integrations.langgraph.versions import check_version

P = ParamSpec("P")
R = TypeVar("R")
_Work = Callable[Concatenate[Thread, P], R]

_MESSAGES_AT_ONCE = 100
_CHECKPOINTS_AT_ONCE = 20
_LISTED_AT_ONCE = 10


class ChatLedgerSaver(BaseCheckpointSaver[str], ConversationKeeper):
    """Keeps a thread in the session whose key is its `thread_id`, with each message stored once.

    The session's current line follows the state's `messages_key`; without one, it has the graph's
    messages as they came. `serde` stores all that is not a message. Recently used threads stay in
    memory, up to about `cache_size` bytes, and each read checks that the session has not changed.

    A `Repository` serves the sync methods and, in a thread, the async ones. An `AsyncRepository`
    serves only those. A view from `using` or `transaction` cannot run a graph.
    """

    def __init__(
        self,
        repository: Repository | AsyncRepository,
        *,
        messages_key: str = "messages",
        serde: SerializerProtocol | None = None,
        cache_size: int = 64 * 2**20,
    ) -> None:
        check_version()
        check_repository(repository)
        if isinstance(serde, EncryptedSerializer):
            raise InvalidInputError(
                "`serde` would not encrypt messages: give the repository `keys`"
            )
        if cache_size < 0:
            raise InvalidInputError("`cache_size` is a number of bytes, 0 or more")
        super().__init__(serde=serde)
        self.repository, self._messages_key = repository, messages_key
        self._threads = Threads(cache_size)

    def for_owner(self, owner: str) -> Self:
        """A cheap view that reaches only this owner's threads, and shares this saver's cache."""
        view = copy.copy(self)
        view.repository = self.repository.for_owner(owner)
        return view

    def get_next_version(self, current: str | None, channel: None) -> str:
        refuse_other_owner(self)
        # Versions are compared as text, also with those of a thread that came from another saver.
        # The random part keeps two branches of a thread from naming different values alike.
        return f"{int(str(current or 0).partition('.')[0]) + 1:032}.{secrets.token_hex(6)}"

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        expect_graph()
        self._threads.begin_run(config, *self._name(config), None)
        return self._run(config, checkpoints.start_from, config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        expect_graph()
        self._threads.begin_run(config, *self._name(config), asyncio.get_running_loop())
        return await self._arun(config, checkpoints.start_from, config)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        place, asked = _asked(config, filter, before, limit)
        if "thread_id" in place:
            for batch in self._run(own := _config(place["thread_id"]), _batches, *asked):
                yield from self._run(own, checkpoints.load, place["thread_id"], batch)
            return
        keys = _session_keys(self._sync_repository())
        found = [self._run(_config(key), _addresses_in, *asked) for key in keys]
        for one in _newest(found, limit):
            if loaded := self._run(one, checkpoints.get_tuple, one):
                yield loaded

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        place, asked = _asked(config, filter, before, limit)
        if "thread_id" in place:
            for batch in await self._arun(own := _config(place["thread_id"]), _batches, *asked):
                for each in await self._arun(own, checkpoints.load, place["thread_id"], batch):
                    yield each
            return
        keys = await awaited(_session_keys, self.repository)
        found = [await self._arun(_config(key), _addresses_in, *asked) for key in keys]
        for one in _newest(found, limit):
            if loaded := await self._arun(one, checkpoints.get_tuple, one):
                yield loaded

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._run(config, checkpoints.get_history, config, channels)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._arun(config, checkpoints.get_history, config, channels)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        given = config, checkpoint, metadata, new_versions
        return self._run(config, checkpoints.put, *given)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        given = config, checkpoint, metadata, new_versions
        return await self._arun(config, checkpoints.put, *given)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        given = config, writes, task_id, task_path
        self._run(config, checkpoints.put_writes, *given, checkpoints.next_call())

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        given = config, writes, task_id, task_path
        await self._arun(config, checkpoints.put_writes, *given, checkpoints.next_call())

    def put_conversation(
        self, config: RunnableConfig, messages: Sequence[Any], checkpoint_id: str
    ) -> int:
        return self._run(config, checkpoints.show_for, config, messages, checkpoint_id)

    async def aput_conversation(
        self, config: RunnableConfig, messages: Sequence[Any], checkpoint_id: str
    ) -> int:
        return await self._arun(config, checkpoints.show_for, config, messages, checkpoint_id)

    def account_of(self, config: RunnableConfig) -> Account | None:
        if not (invocation := self._threads.run_of(config, *self._name(config))):
            return None
        with self._threads.lock(threading.Lock, invocation):
            account = invocation.account and invocation.account()
            account = account or _Account(self, config, invocation)
            invocation.account = weakref.ref(account)
        return account

    def delete_thread(self, thread_id: str) -> None:
        """Purge the thread's session, with all its messages. What they cost stays in `usage`."""
        self._run(_config(thread_id), _delete_thread)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._arun(_config(thread_id), _delete_thread)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete the checkpoints with these `run_id`s as metadata, and set their messages aside.

        What a later state holds stays. This reads the checkpoints of all the owner's threads.
        """
        runs = _ids(run_ids, "run_ids")
        for key in _session_keys(self._sync_repository()) if runs else ():
            self._run(_config(key), _delete_for_runs, runs)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        runs = _ids(run_ids, "run_ids")
        for key in await awaited(_session_keys, self.repository) if runs else ():
            await self._arun(_config(key), _delete_for_runs, runs)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Delete old checkpoints and keep the messages; with "delete", purge the sessions."""
        work = _pruning(strategy)
        for thread_id in _ids(thread_ids, "thread_ids"):
            self._run(_config(thread_id), work)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        work = _pruning(strategy)
        for thread_id in _ids(thread_ids, "thread_ids"):
            await self._arun(_config(thread_id), work)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy a thread to one without checkpoints. The copies' tokens don't count in `usage`."""
        self._run(_config(source_thread_id), _copy_thread, str(target_thread_id))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._arun(_config(source_thread_id), _copy_thread, str(target_thread_id))

    def import_thread(self, source: BaseCheckpointSaver[Any], thread_id: str) -> int:
        """Copy a thread from another checkpointer, and return how many checkpoints were new.

        Its replies keep their token counts, and are not spend. Messages get the times of their
        checkpoints, and those that the middleware has stored in the session are used, not copied.
        If one of its classes cannot be imported, this raises `FormatError` and copies nothing.
        """
        if not isinstance(source, BaseCheckpointSaver):
            raise InvalidInputError("`source` is the old checkpointer, opened as for a graph")
        if isinstance(self.repository, AsyncRepository):
            raise InvalidInputError("`import_thread` needs a saver on a Repository")
        return self._run(_config(thread_id), _import_thread, source)

    def _name(self, config: RunnableConfig) -> tuple[str, str]:
        """The owner and the key of a call's thread."""
        refuse_if_shared(self)
        if (thread_id := config.get("configurable", {}).get("thread_id")) is None:
            raise InvalidInputError("give the run a `thread_id`")
        return self.repository.owner, str(thread_id)

    def _run(
        self, config: RunnableConfig, work: _Work[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        name = self._name(config)
        run = isinstance(self.repository, AsyncRepository) and self._threads.run_of(config, *name)
        if run and run.loop and run.began_in != threading.get_ident():  # A sync node's subgraph.
            call = self._arun(config, work, *args, **kwargs)
            return asyncio.run_coroutine_threadsafe(call, run.loop).result()
        with self._threads.lock(threading.Lock, *name):
            return self._with_thread(self._sync_repository(), config, work, *args, **kwargs)

    async def _arun(
        self, config: RunnableConfig, work: _Work[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        async with self._threads.lock(
            asyncio.Lock, *self._name(config), asyncio.get_running_loop()
        ):
            return await awaited(self._with_thread, self.repository, config, work, *args, **kwargs)

    def _with_thread(
        self, repository: Repository, config: RunnableConfig, work: Callable[..., R], *args: Any
    ) -> R:
        owner, key = self._name(config)
        run = self._threads.run_of(config, owner, key)
        if run and in_transaction(self.repository):
            raise InvalidInputError("a graph saves in the background, so not in a transaction")
        with self._threads.borrowed(owner, key) as memory:
            is_of_run = not run or run.session_id in (0, memory.session_id)
            may_roll_back = in_transaction(self.repository)
            if may_roll_back or not is_of_run or memory.serde not in (None, self.serde):
                memory.reset()
            return work(Thread(repository, key, memory, run, self.serde, self._messages_key), *args)

    def _sync_repository(self) -> Repository:
        if isinstance(self.repository, AsyncRepository):
            raise InvalidInputError("an AsyncRepository needs `ainvoke`, `aget_state` and the like")
        return self.repository


class _Account(Account):
    def __init__(
        self, saver: ChatLedgerSaver, config: RunnableConfig, invocation: Invocation
    ) -> None:
        self._saver, self._config, self._invocation = saver, config, invocation
        self.replies = invocation.replies

    def close(self, calls: Sequence[Call], error: BaseException | None) -> None:
        with suppress(ConflictError, NotFoundError):  # The thread was deleted.
            self._saver._run(self._config, runs.close, calls, error)


def _asked(
    config: RunnableConfig | None,
    wanted: dict[str, Any] | None,
    before: RunnableConfig | None,
    limit: int | None,
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """A listing's `configurable`, and its arguments for `checkpoints.select`."""
    place, below = (config or {}).get("configurable", {}), before and get_checkpoint_id(before)
    return place, (place, wanted or {}, below or None, limit and max(limit, 0))


def _batches(thread: Thread, *asked: Any) -> list[list[Record]]:
    found = checkpoints.select(thread, *asked)
    return [found[i : i + _LISTED_AT_ONCE] for i in range(0, len(found), _LISTED_AT_ONCE)]


def _addresses_in(thread: Thread, *asked: Any) -> list[RunnableConfig]:
    found = checkpoints.select(thread, *asked)
    return [checkpoints.address(thread.key, record.namespace, record.id) for record in found]


def _newest(by_thread: list[list[RunnableConfig]], limit: int | None) -> list[RunnableConfig]:
    return sorted(chain.from_iterable(by_thread), key=_checkpoint_id, reverse=True)[:limit]


def _ids(given: Sequence[str], name: str) -> set[str]:
    if isinstance(given, str):
        raise InvalidInputError(f"`{name}` is a list of ids")
    return set(map(str, given))


def _pruning(strategy: str) -> Callable[[Thread], None]:
    if strategy not in ("keep_latest", "delete"):
        raise InvalidInputError("`strategy` is one of keep_latest, delete")
    return _delete_thread if strategy == "delete" else _keep_latest


def _session_keys(repository: Repository) -> list[str]:
    """The keys that may be threads."""
    return [session.key for session in each_session(repository, limit=1000) if session.key]


def _delete_thread(thread: Thread) -> None:
    with suppress(NotFoundError):
        thread.repository.purge_session(thread.key)
    thread.memory.reset()


def _keep_latest(thread: Thread) -> None:
    """Keep each namespace's newest checkpoint, and those that its `DeltaChannel`s replay."""
    found = list(checkpoints.records(thread)) if thread.find() else []
    kept = []
    for _, (newest, *_older) in groupby(found, lambda record: record.namespace):
        kept += [newest, *checkpoints.replayed_by(thread, newest)]
    if doomed := _names(found) - _names(kept):
        thread.repository.set_state(thread.memory.session_id, dict.fromkeys(doomed))


def _delete_for_runs(thread: Thread, run_ids: Collection[str]) -> None:
    """Checkpoints that another run's `DeltaChannel` replays are only marked as deleted."""
    found = list(checkpoints.records(thread)) if thread.find() else []
    if not any(record.metadata.get("run_id") in run_ids for record in found):
        return
    kept = [r for r in found if not r.is_deleted and r.metadata.get("run_id") not in run_ids]
    kept_ids = {record.id for record in kept}
    orphans = (record for record in kept if record.parent_id and record.parent_id not in kept_ids)
    needed = [record for orphan in orphans for record in checkpoints.replayed_by(thread, orphan)]
    state: dict[str, bytes | None] = dict.fromkeys(_names(found) - _names(kept + needed))
    for one in needed:
        if one.id not in kept_ids:
            record = one.namespace, one.parent_id, one.checkpoint, checkpoints.DELETED
            kind, data = thread.serde.dumps_typed(record)
            state[name_of(one.namespace, one.id, ITSELF)] = bytes(Packed(kind, "", [], data))
    thread.repository.set_state(thread.memory.session_id, state)
    thread.memory.line = None  # It stood at a checkpoint that may be gone.
    newest, key = checkpoints.get_tuple(thread, _config(thread.key)), thread.messages_key
    if newest is None:
        checkpoints.show(thread, [], "")
    elif key in newest.checkpoint["channel_values"]:
        checkpoints.show(thread, newest.checkpoint["channel_values"][key], newest.checkpoint["id"])
    else:
        parent_id = _checkpoint_id(newest.parent_config) if newest.parent_config else None
        checkpoints.show(thread, checkpoints.replayed(thread, parent_id), newest.checkpoint["id"])


def _names(found: Sequence[Record]) -> set[str]:
    names = {name_of(record.namespace, record.id, ITSELF) for record in found}
    return names.union(*([*record.writes, *record.value_names().values()] for record in found))


def _config(thread_id: object) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id}}


def _copy_thread(thread: Thread, target: str) -> None:
    """Copy the messages, with their ids, and then the state that refers to them."""
    if not thread.find():
        return
    repository, state = thread.repository, thread.state_under(PREFIX)
    state.pop(IMPORTED, None)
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


def _import_thread(thread: Thread, source: BaseCheckpointSaver[Any]) -> int:
    """Put the source's checkpoints again, oldest first. Returns how many were new."""
    count, seen = 0, set[tuple[str, str, object]]()
    with _refusing_lost_classes():
        addresses = sorted(_addresses(thread, source), key=_checkpoint_id)
    for config in addresses:
        if (old := source.get_tuple(config)) is None:
            continue
        checkpoint = _with_text_versions(old.checkpoint)
        namespace, versions = namespace_of(config), checkpoint["channel_versions"]
        new_versions = {c: v for c, v in versions.items() if (namespace, c, v) not in seen}
        seen.update((namespace, channel, version) for channel, version in versions.items())
        thread.created_at = int(datetime.fromisoformat(old.checkpoint["ts"]).timestamp() * 1000)
        if not (known := checkpoints.get_tuple(thread, config)):
            root: RunnableConfig = {
                "configurable": config["configurable"] | {"checkpoint_id": None}
            }
            checkpoints.put(
                thread, old.parent_config or root, checkpoint, old.metadata, new_versions
            )
            count += 1
        _import_writes(thread, old, known)
    if count:
        thread.repository.set_state(thread.memory.session_id, {IMPORTED: True})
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
def _refusing_lost_classes() -> Iterator[None]:
    """An object of a blocked or missing class is read as plain data, and a copy would stay so."""
    events: list[SerdeEvent] = []
    unregister = register_serde_event_listener(events.append)
    try:
        yield
    finally:
        unregister()
    names = {
        event["name"]
        for event in events
        if event["kind"] == "msgpack_blocked"
        or not hasattr(sys.modules.get(event["module"]), event["name"])
    }
    if names:
        raise FormatError(
            f"the old checkpointer may not load {', '.join(sorted(names))}: make them importable,"
            " and with LANGGRAPH_STRICT_MSGPACK list them in both savers' `allowed_msgpack_modules`"
        )


def _addresses(thread: Thread, source: BaseCheckpointSaver[Any]) -> Iterator[RunnableConfig]:
    # In pages, since each checkpoint holds the whole history. This one can't page over subgraphs.
    limit, before = None if isinstance(source, InMemorySaver) else _CHECKPOINTS_AT_ONCE, None
    while page := [
        old.config for old in source.list(_config(thread.key), before=before, limit=limit)
    ]:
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
            call = task_id, f"{place:08}", checkpoints.next_call()
            checkpoints.put_writes(thread, old.config, writes, *call)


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
