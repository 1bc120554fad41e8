"""A session for the OpenAI Agents SDK. Its items are those of the Responses API.

One message may hold several items. The SDK's wrappers are safe only on a session that has its
private hooks, so a release that lacks one is refused on import.
"""
# ruff: noqa: E402

import asyncio
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar, cast
from uuid import uuid4
from weakref import finalize

from pydantic_core import to_jsonable_python

from chatledger import (
    AsyncRepository,
    Breakdown,
    ChatMessage,
    ConflictError,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
    Run,
    Usage,
)
from chatledger.formats import openai_responses
from chatledger.integrations.kit import (
    RunReport,
    answered_calls,
    append,
    awaited,
    locked,
    on_line,
    remembered,
    require,
    require_names,
    responses_usage,
    summed,
)

require("agents", extra="openai-agents")

import agents
from agents import (
    Agent,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
    RunState,
    Tool,
)
from agents import TResponseInputItem as Item
from agents.memory import (
    OpenAIResponsesCompactionSession,
    SessionABC,
    SessionSettings,
    await_session_mutation,
    coerce_session_settings,
    resolve_session_limit,
)
from agents.memory import session as private

require_names(private, "_CompactionSnapshot", "_compaction_tail", extra="openai-agents")
require_names(
    agents.SQLiteSession,
    "_get_compaction_snapshot",
    "_take_history_window",
    "_validatable_pop",
    extra="openai-agents",
)
require_names(RunState, "_context", extra="openai-agents")
require_names(OpenAIResponsesCompactionSession, "_compaction_scope", extra="openai-agents")

__all__ = ["ChatLedgerSession"]

R = TypeVar("R")

_NAME = "openai_agents"


class ChatLedgerSession(SessionABC):
    """The session whose key is `session_id`. It costs no I/O; the first write creates it.

    After `delete_session` the key reads as empty, and a write raises `ConflictError` until the
    session is restored or purged. A write that has begun finishes even if its caller is cancelled.

    It writes to the session that it last read. If that has been erased since, a write raises
    `ConflictError` too, so a turn in progress cannot bring it back. The next turn starts anew.
    """

    # With a scope, each compaction is of a fresh snapshot, manual ones too. The SDK then asks for
    # the id of the last row, but ours is always 0: `_replace_end` compares the rows themselves.
    _compaction_scope = ("chatledger", 0)

    def __init__(
        self,
        session_id: str,
        repository: AsyncRepository,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(session_id, str) or not isinstance(repository, AsyncRepository):
            raise InvalidInputError(
                "ChatLedgerSession takes a session's key and an AsyncRepository"
            )
        self.session_id = session_id
        self.session_settings: SessionSettings | None = (
            None if session_settings is None else coerce_session_settings(session_settings)
        )
        self._repository = repository
        self._meter = _Meter(repository, session_id)
        # A message that this object has met. Once that is deleted or erased, what the SDK's
        # wrappers and OpenAI's server remember of the conversation must not be written back.
        self._witness: Message | None = None
        # The ids of the sessions that the key named when it was last read (0 for none), and that
        # this turn has been written to. The runner also reads in the middle of a turn.
        self._read_from: int | None = None
        self._written_to = 0

    async def get_items(self, limit: int | None = None) -> list[Item]:
        """The latest `limit` items, oldest first; all of them for None or a negative number."""
        limit = resolve_session_limit(limit, self.session_settings)
        if window := self._take_history_window():
            window.limit = limit  # So that the runner drops a result whose call is cut off.
        if last_row := private._compaction_tail.get():
            last_row.row_id = 0
        if limit == 0:
            return []
        if limit is None or limit < 0:
            limit, self._written_to = None, 0
        try:
            return await awaited(self._read, self._repository, limit)
        except NotFoundError:
            self._read_from = 0
            return []

    _windowed_get_items = get_items

    async def add_items(self, items: list[Item]) -> None:
        """Add items to the end, all or none."""
        messages = _to_messages(items)
        with self._meter.billing(messages) as run:
            await self._write(self._add, messages, run and on_line(run))

    async def pop_item(self) -> Item | None:
        """Soft-delete the latest item, and return it. Callers at once each get their own.

        An encrypted item is popped only by an `EncryptedSession` that wraps this session directly.
        Through another wrapper, the SDK would answer a wrong key by popping every item.
        """
        return await self._pop_item_with_validation(_refuse_encrypted)

    _validatable_pop = pop_item

    async def clear_session(self) -> None:
        """Soft-delete every item."""
        self._witness = None
        with suppress(NotFoundError):
            await await_session_mutation(self._repository.clear_messages(self.session_id))

    def close(self) -> None:
        """Does nothing: the repository is yours to close."""

    async def run(
        self, agent: Agent[Any], input: str | list[Item] | RunState[Any], **options: Any
    ) -> RunResult:
        """`Runner.run` on this session, recorded as a run, with the usage of all its calls.

        `options` are the runner's. Among them, `session` may be a wrapper around this session.
        """
        async with self._meter.recording(agent, input, {"session": self} | options) as recording:
            recording.result = result = await Runner.run(agent, input, **recording.options)
        return result

    @asynccontextmanager
    async def run_streamed(
        self, agent: Agent[Any], input: str | list[Item] | RunState[Any], **options: Any
    ) -> AsyncIterator[RunResultStreaming]:
        """The same for `Runner.run_streamed`, as a block. Leaving it early stops the run."""
        async with self._meter.recording(agent, input, {"session": self} | options) as recording:
            recording.result = result = Runner.run_streamed(agent, input, **recording.options)
            try:
                yield result
            finally:
                if not result.is_complete:
                    result.cancel()

    def usage_hooks(self, model: str = "") -> RunHooks[Any]:
        """Hooks that count usage, for `Runner.run` itself, or for `as_tool` to name its models.

        `model` is for runs whose agents do not name their own.
        """
        return _Hooks(self._meter, model, RunHooks())

    def _read(self, repository: Repository, limit: int | None) -> list[Item]:
        key, met = self.session_id, list[Message]()

        def convert(rows: list[Message]) -> list[Item]:
            met.extend(rows[-1:])
            return _to_items(rows)

        if limit:
            met, items, _ = _read_tail(repository, key, limit)
        else:
            items = remembered(repository, key, _NAME, convert)
        self._read_from = (met[-1] if met else repository.get_session(key)).session_id
        self._meet(met)
        return items[-(limit or 0) :]

    def _add(
        self, repository: Repository, key: str, messages: list[ChatMessage], run: Run | None
    ) -> None:
        goes_on = all(message.role in ("assistant", "tool") for message in messages)
        known = 0 if run else (goes_on and self._written_to) or self._read_from
        try:
            stored = self._meet(append(repository, known or key, messages, run))
        except NotFoundError:
            raise ConflictError(f"session {key!r} was deleted after it was read") from None
        if stored and self._read_from is not None:
            self._read_from = self._written_to = stored[-1].session_id

    def _meet(self, rows: list[Message]) -> list[Message]:
        if rows and not self._witness:
            self._witness = rows[-1]
        return rows

    def _write(self, function: Callable[..., R], *args: Any) -> Awaitable[R]:
        return await_session_mutation(awaited(function, self._repository, self.session_id, *args))

    async def _pop_item_with_validation(self, validate: Callable[[Item], None]) -> Item | None:
        """What `pop_item` does. `EncryptedSession` passes a check that its key is the item's."""
        with suppress(NotFoundError):
            self._witness = None
            return await self._write(_pop, validate)
        return None

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[Item], bool] | None = None
    ) -> private._CompactionSnapshot | None:
        """For a compaction: the latest items, and a way to replace their end."""
        try:
            tail = await awaited(_read_tail, self._repository, self.session_id, limit)
            is_intact = await awaited(_has, self._repository, self.session_id, self._witness)
        except NotFoundError:
            return None
        skipped = max(0, len(tail.items) - limit)

        async def replace_suffix(start: int, items: list[Item]) -> bool:
            await self._meter.settle()  # The compaction is paid for, whether it is kept or not.
            if skipped + start >= len(tail.items):
                return False
            if is_intact and prune_prefix:
                self._witness = None  # It may be among the expired.
            with suppress(NotFoundError):
                return await self._write(_replace_end, tail, skipped + start, items, prune_prefix)
            return False

        # Unless it is complete, the SDK sums up these items, and not what the server remembers.
        is_complete = is_intact and tail.is_all and not skipped
        return private._CompactionSnapshot(
            tail.items[skipped:], is_complete, replace_suffix, tail_id=0
        )


# Items


class _Tail(NamedTuple):
    """A session's last messages, their items, and whether there are no others."""

    rows: list[Message]
    items: list[Item]
    is_all: bool

    def cut(self, start: int) -> tuple[list[Message], list[Message]]:
        """The rows that hold `items[start:]`, and new ones for the earlier items in those rows."""
        ends = range(len(self.rows) + 1)
        kept = bisect_right(ends, start, key=lambda end: len(_to_items(self.rows[:end]))) - 1
        row, parted = self.rows[kept], self.items[len(_to_items(self.rows[:kept])) : start]
        # The old row keeps its usage, which still counts, so the rest goes back without.
        fields = row.model_dump(include={"name", "model", "metadata", "created_at"})
        return self.rows[kept:], _repeated(parted, **fields)


def _to_messages(items: Sequence[Item]) -> list[ChatMessage]:
    return openai_responses.decode({"input": items})


def _repeated(items: Sequence[Item], **fields: Any) -> list[Message]:
    """Messages whose replies are no new calls to a model."""
    return [
        Message.from_model(chat, inherited=chat.role == "assistant", **fields)
        for chat in _to_messages(items)
    ]


def _to_items(rows: Sequence[Message]) -> list[Item]:
    payload = openai_responses.encode(rows)
    items = payload["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if "instructions" in payload:
        items.insert(0, {"role": "system", "content": payload["instructions"]})
    return cast("list[Item]", items)


def _read_tail(repository: Repository, key: str, count: int) -> _Tail:
    """At least `count` items, if there are so many."""
    size = min(count + 4, 2**31)
    while True:
        rows = repository.list_messages(key, last=size)
        is_all = len(rows) < size
        rows = rows if is_all else _with_their_calls(rows)
        items = _to_items(rows)
        if is_all or len(items) >= count:
            return _Tail(rows, items, is_all)
        size *= 4


def _pop(repository: Repository, key: str, check: Callable[[Item], None]) -> Item | None:
    """Soft-delete the last item and return it, unless `check` raises."""
    with locked(repository, key) as transaction:
        tail = _read_tail(transaction, key, 1)
        if not tail.items:
            return None
        check(tail.items[-1])
        gone, kept = tail.cut(len(tail.items) - 1)
        for row in gone:
            transaction.delete_message(key, row.message_id)
        append(transaction, key, kept)
        return tail.items[-1]


def _refuse_encrypted(item: Item) -> None:
    if "__enc__" in item:
        raise InvalidInputError(
            "this item is encrypted, and its key was not checked; pop it through an"
            " EncryptedSession that wraps the ChatLedgerSession directly"
        )


def _has(repository: Repository, key: str, witness: Message | None) -> bool:
    """Whether the session still has this message, if only archived or aside."""
    if not witness:
        return True
    with suppress(NotFoundError):
        for row in repository.get_messages(key, [witness.message_id], load_media=False):
            return (row.session_id, row.created_at) == (witness.session_id, witness.created_at)
    return False


def _replace_end(
    repository: Repository,
    key: str,
    seen: _Tail,
    start: int,
    items: list[Item],
    is_expired: Callable[[Item], bool] | None,
) -> bool:
    """Put `items` in the place of `seen.items[start:]`, if the session still ends with those."""
    gone, kept = seen.cut(start)
    with locked(repository, key) as transaction:
        current = transaction.list_messages(key, last=len(gone))
        if list(map(_identity, current)) != list(map(_identity, gone)):
            return False
        is_whole = seen.is_all and not start
        if is_whole or any(row.is_summary for row in gone):
            _archive(transaction, key, keep_instructions=not is_whole)
        else:  # Only the start of a history can be archived.
            transaction.branch(key, gone[0].message_id)
        append(transaction, key, kept)
        if is_expired:
            _delete_leading(transaction, key, is_expired)
        append(transaction, key, _repeated(items))
        return True


def _identity(row: Message) -> tuple[int, ChatMessage]:
    return row.message_id, row.to_model()


def _archive(repository: Repository, key: str, *, keep_instructions: bool) -> None:
    # OpenAI's summary is several items, which follow. An empty reply stands for no item.
    summary = Message(role="assistant", inherited=True)
    repository.compact_messages(key, summary, keep_instructions=keep_instructions)


def _delete_leading(repository: Repository, key: str, is_expired: Callable[[Item], bool]) -> None:
    after = None
    while rows := repository.list_messages(key, after=after, limit=100):
        expired = list(takewhile(lambda row: all(map(is_expired, _to_items([row]))), rows))
        for row in expired:
            if not row.is_summary:
                repository.delete_message(key, row.message_id)
        if len(expired) < len(rows):
            return
        after = rows[-1].message_id


def _with_their_calls(rows: list[Message]) -> list[Message]:
    """The longest end of `rows` in which each result has its call, which encoding needs."""
    answered = answered_calls(rows)
    start = earliest_call = len(rows)
    for index in reversed(range(len(rows))):
        if rows[index].role == "tool":
            earliest_call = min(earliest_call, answered[index].caller if index in answered else -1)
        if earliest_call >= index:
            start = index
    return rows[start:]


# Runs and usage. The SDK's items have no counts, so hooks take them from the run.


class _Spent(NamedTuple):
    agent: str
    model: str
    usage: Usage
    run: Run | None


class _Call(NamedTuple):
    """A tool that has begun. `agent` and `run` are set if it is an agent."""

    agent: Agent[Any] | None
    run: Run | None


@dataclass
class _Recording:
    options: dict[str, Any]
    result: RunResult | RunResultStreaming | None = None


class _Meter:
    """Counts each call once: with its reply, or at once if it is a sub-agent's and has the hooks.

    Whatever else the run's usage gains is counted when no tool is running, and so nothing is half
    reported. That is a compaction, a retry, or an agent that runs as a tool without the hooks.
    """

    def __init__(self, repository: AsyncRepository, session: str) -> None:
        self._repository, self._session = repository, session
        self._spent: list[_Spent] = []
        self._report: RunReport | None = None
        self._speaker: Run | None = None
        self._running: dict[str, _Call] = {}
        self._finished: list[_Call] = []
        self._usage = agents.Usage()
        self._explained: dict[int, Counter[str]] = {}  # By the identity of a run's usage.

    @asynccontextmanager
    async def recording(
        self, agent: Agent[Any], input: object, options: dict[str, Any]
    ) -> AsyncIterator[_Recording]:
        if self._report:
            raise ConflictError("this object has a run; make a ChatLedgerSession for each")
        report = self._report = RunReport(self._repository, self._session, _NAME)
        try:
            await report.take_over(uuid4().hex, agent.name, is_resumed=isinstance(input, RunState))
        except BaseException:
            self._report = None
            raise
        self._speaker = report.root
        # An agent that waited as a tool goes on without a hook, before any has seen the usage.
        self._running = {run.call_id: _Call(None, run) for run in report.open if run.call_id}
        if isinstance(input, RunState) and (context := input._context):
            self._usage = context.usage
            self.watch(context)
        config = options.get("run_config")
        model = config.get("model") if isinstance(config, dict) else config and config.model
        hooks = _Hooks(self, _model_name(model), options.get("hooks") or RunHooks())
        recording = _Recording(options | {"hooks": hooks})
        try:
            yield recording
        except BaseException as error:
            await asyncio.shield(self._end(report, error, []))
            raise
        result = recording.result
        asked = result.interruptions if result else []
        is_cut = isinstance(result, RunResultStreaming) and result.final_output is None
        ending = asyncio.CancelledError() if is_cut and not asked else ""
        await asyncio.shield(self._end(report, ending, asked))

    async def _end(
        self, report: RunReport, error: BaseException | str, asked: list[agents.ToolApprovalItem]
    ) -> None:
        try:
            waiting = [(report.named(item.agent.name), item.call_id or "") for item in asked]
            self._give_up_tools()
            await self.settle()
            while self._spent:  # Their replies were never saved, as when a guardrail trips.
                await self._spend(self._spent.pop())
            await report.end(report.root, error, waiting)
        finally:
            self._report = self._speaker = None

    def _give_up_tools(self) -> None:
        """No hook tells of a tool that raised, or that waits for approval."""
        self._finished += self._running.values()
        self._running.clear()

    def watch(self, context: RunContextWrapper[Any]) -> None:
        """A resumed run's usage starts with what was counted before."""
        usage = context.usage
        if not self._running:
            self._usage = usage
        if id(usage) not in self._explained:
            self._explained[id(usage)] = _counts(usage)
            finalize(usage, self._explained.pop, id(usage), None)

    async def speaks(self, context: RunContextWrapper[Any], agent: Agent[Any]) -> None:
        self.watch(context)
        if self._running:
            return
        await self.settle()
        if (report := self._report) and (before := self._speaker) and before.name != agent.name:
            if before != report.root:
                await report.end(before)
            run = report.named(agent.name)
            self._speaker = run if run.name == agent.name else await report.child(run, agent.name)

    async def replied(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        model: str,
        response: ModelResponse,
    ) -> None:
        if id(context.usage) in self._explained:  # A host may pass on this hook alone.
            self._explained[id(context.usage)] += _counts(response.usage)
        spent = _Spent(agent.name, model, _usage_of(response, agent), self._speaker)
        if not self._running:
            self._spent.append(spent)
            return
        call = self._running.get(getattr(context, "tool_call_id", ""))
        run = (call and call.run) or (self._report.named(agent.name) if self._report else None)
        await self._spend(spent._replace(run=run))

    async def tool_begins(self, context: RunContextWrapper[Any], caller: str, tool: Tool) -> None:
        agent, call_id = _agent_of(tool), getattr(context, "tool_call_id", "")
        self._running[call_id] = _Call(agent, None)
        if agent and self._report:
            run = await self._report.child(self._report.named(caller), agent.name, call_id)
            self._running[call_id] = _Call(agent, run)

    async def tool_ends(self, context: RunContextWrapper[Any], tool: Tool) -> None:
        if call := self._running.pop(getattr(context, "tool_call_id", ""), None):
            self._finished.append(call._replace(agent=_agent_of(tool)))
            if self._report and call.run and call.run.call_id:
                await self._report.end(call.run)

    async def settle(self) -> None:
        if self._running or id(self._usage) not in self._explained:
            return
        rest = _counts(self._usage) - self._explained[id(self._usage)]
        self._explained[id(self._usage)] += rest
        called = [call for call in self._finished if call.agent]
        self._finished = []
        breakdown = Breakdown(several_requests=rest.pop("requests", 0) > 1)
        usage = Usage.model_validate({**rest, "breakdown": breakdown})
        spent = _Spent("", "", usage, self._speaker)
        if len(called) == 1 and (agent := called[0].agent):
            is_alone = not agent.handoffs and not any(map(_agent_of, agent.tools))
            model = _model_name(agent.model) if is_alone else ""
            spent = _Spent(agent.name, model, usage, called[0].run)
        await self._spend(spent)

    async def _spend(self, spent: _Spent) -> None:
        usage = spent.usage
        if self._report and spent.run:
            await self._report.spend(spent.run, usage, spent.model)
        elif usage.total_tokens:
            fields: dict[str, Any] = {"model": spent.model, "name": spent.agent}
            try:
                await self._repository.record_usage(usage, session=self._session, **fields)
            except NotFoundError:
                await self._repository.record_usage(usage, **fields)

    @contextmanager
    def billing(self, messages: list[ChatMessage]) -> Iterator[Run | None]:
        """Pair the latest replies with the latest calls, and give the run that they belong to."""
        replies = [
            message
            for message, following in zip(messages, [*messages[1:], None], strict=False)
            if message.role == "assistant" and not (following and following.role == "assistant")
        ]
        if any(message.role == "user" for message in messages):
            self._give_up_tools()
        run, before = self._speaker, list(self._spent)
        while replies and self._spent:
            reply = replies.pop()
            reply.name, reply.model, reply.usage, run = self._spent.pop()
            if self._spent and not replies:  # The first takes any that are left over.
                reply.usage = summed([*(spent.usage for spent in self._spent), reply.usage])
                self._spent.clear()
        taken = before[len(self._spent) :]
        try:
            yield run
        except (ConflictError, InvalidInputError, NotFoundError):  # Refused, so still to count.
            self._spent += taken
            raise


class _Hooks(RunHooks[Any]):
    """They tell the meter, and then the host's own hooks."""

    def __init__(self, meter: _Meter, model: str, own: RunHooks[Any]) -> None:
        self._meter, self._model, self._own = meter, model, own

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        await self._own.on_agent_start(context, agent)

    async def on_handoff(self, context: Any, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        await self._own.on_handoff(context=context, from_agent=from_agent, to_agent=to_agent)

    async def on_llm_start(
        self, context: Any, agent: Agent[Any], system_prompt: str | None, input_items: list[Item]
    ) -> None:
        await self._meter.speaks(context, agent)
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        model = self._model or _model_name(agent.model)
        await self._meter.replied(context, agent, model, response)
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Tool) -> None:
        await self._meter.speaks(context, agent)
        await self._meter.tool_begins(context, agent.name, tool)
        await self._own.on_tool_start(context, agent, tool)

    async def on_tool_end(
        self, context: Any, agent: Agent[Any], tool: Tool, result: object
    ) -> None:
        await self._meter.tool_ends(context, tool)
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        self._meter.watch(context)
        await self._meter.settle()
        await self._own.on_agent_end(context, agent, output)


def _agent_of(tool: Tool) -> Agent[Any] | None:
    # A private name. Without it, such an agent's spend is its caller's, and of no known model.
    return getattr(tool, "_agent_instance", None)


def _model_name(model: object) -> str:
    name = getattr(model, "model", model)
    return name if isinstance(name, str) else ""


def _usage_of(response: ModelResponse, agent: Agent[Any]) -> Usage:
    return responses_usage(
        {
            "usage": to_jsonable_python(response.usage, exclude={"request_usage_entries"}),
            "output": to_jsonable_python(response.output, fallback=lambda _: None),
            "service_tier": (agent.model_settings.extra_args or {}).get("service_tier"),
        }
    )


def _counts(usage: agents.Usage) -> Counter[str]:
    return Counter(
        requests=usage.requests,
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
        cached_tokens=usage.input_tokens_details.cached_tokens or 0,
        cache_write_tokens=usage.input_tokens_details.cache_write_tokens or 0,
        reasoning_tokens=usage.output_tokens_details.reasoning_tokens or 0,
    )
