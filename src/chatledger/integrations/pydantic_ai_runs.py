"""Pydantic AI's runs and their spending.

A run's own replies carry their usage, and count when they are saved. What is not going to be saved
is counted here: a failed run's replies, a delegate's, and whatever else a run's usage has gained.
"""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext
from pydantic_ai.capabilities import AbstractCapability, WrapRunHandler, WrapToolExecuteHandler
from pydantic_ai.exceptions import RunCancelled
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.usage import RunUsage

from chatledger import AsyncRepository, Breakdown, ConflictError, Repository, Run
from chatledger.integrations.kit import RunReport, awaited, check_repository, open_session
from chatledger.integrations.pydantic_ai_messages import NAME, usage_of, usage_of_reply

_REMEMBERED = 10_000


@dataclass
class Recorded:
    """What a save needs to know of a run: the `session` for its messages, and what has counted.

    Replies go by their times. Those in `counted` must not count again, and those `saved` have.
    """

    run: Run
    session: int | str | None
    counted: set[float] = field(default_factory=set)
    saved: set[float] = field(default_factory=set)


@dataclass
class _Meter:
    """Runs may share a usage object. The last of them to end counts what none has accounted for."""

    explained: RunUsage
    runs: int = 0


@dataclass
class _Running:
    report: RunReport
    record: Recorded
    messages: Sequence[ModelMessage] = ()


recorded: OrderedDict[tuple[str, str], Recorded] = OrderedDict()  # By owner and the run's own id.
_meters: dict[int, _Meter] = {}
_lock = threading.Lock()
_enclosing: ContextVar[_Running | None] = ContextVar("enclosing", default=None)
_call_id: ContextVar[str] = ContextVar("call_id", default="")


@dataclass
class ChatLedgerRuns(AbstractCapability[Any]):
    """Records each run, and counts the calls that no saved message holds.

    `session` is by default the key of the run's `conversation_id`. A run inside a recorded one is
    its child, and needs no `repository`. Without either, nothing is recorded.
    """

    repository: Repository | AsyncRepository | None = None
    session: int | str | None = None

    def __post_init__(self) -> None:
        if self.repository is not None:
            check_repository(self.repository)

    @classmethod
    def get_serialization_name(cls) -> None:
        """A repository cannot be written in an agent's spec."""

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Keep sight of the run's growing history, which a failure does not hand over."""
        if running := _enclosing.get():
            running.messages = ctx.messages
        return request_context

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        args: Any,
        handler: WrapToolExecuteHandler,
        **others: Any,
    ) -> Any:
        """Note the call, in case the tool runs a delegate."""
        token = _call_id.set(call.tool_call_id)
        try:
            return await handler(args)
        finally:
            _call_id.reset(token)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        """Report the run as it begins, and as it ends or waits for its deferred calls."""
        if not (running := await self._begin(ctx)):
            return await handler()
        record = running.record
        with _lock:
            meter = _meters.setdefault(id(ctx.usage), _Meter(copy(ctx.usage)))
            meter.runs += 1
            recorded[record.run.owner, ctx.run_id or ""] = record
            if len(recorded) > _REMEMBERED:
                recorded.popitem(last=False)
        token = _enclosing.set(running)
        try:
            result = await handler()
        except BaseException as error:
            await asyncio.shield(_end(ctx, running, error))
            raise
        finally:
            _enclosing.reset(token)
        running.messages = result.all_messages()
        await asyncio.shield(_end(ctx, running, result.output))
        return result

    async def _begin(self, ctx: RunContext[Any]) -> _Running | None:
        name, key = (ctx.agent and ctx.agent.name) or "", ctx.run_id or ""
        if (enclosing := _enclosing.get()) and self._belongs_to(enclosing):
            report, parent = enclosing.report, enclosing.record.run
            if (known := recorded.get((parent.owner, key))) and known.run == parent:
                return None  # The agent has this capability, and so has the call to `run`.
            child = await report.child(parent, name, _call_id.get(), key)
            return _Running(report, Recorded(child, None))
        if not self.repository:
            return None
        session = self.session or ctx.conversation_id or key
        report = RunReport(self.repository, session, NAME)
        try:
            await report.take_over(key, name, is_resumed=ctx.prompt is None)
        except ConflictError:
            if self.session:
                raise
            await awaited(open_session, self.repository, session)  # The store reuses a deleted id.
            await report.begin(key, name)
        return _Running(report, Recorded(report.root, session))

    def _belongs_to(self, enclosing: _Running) -> bool:
        """A task that a tool has started may outlive its run, and go on to serve other owners."""
        run = enclosing.record.run
        return not self.repository or (
            self.repository.owner == run.owner and run in enclosing.report.open
        )


def count_unsaved(repository: Repository, messages: Sequence[ModelMessage]) -> None:
    """Count the replies of recorded runs whose save was refused. A later one adds nothing."""
    for reply in (message for message in messages if isinstance(message, ModelResponse)):
        record = recorded.get((repository.owner, reply.run_id or ""))
        if record and (time := reply.timestamp.timestamp()) not in record.saved | record.counted:
            record.counted.add(time)
            usage, model = usage_of_reply(reply), reply.model_name or ""
            repository.record_usage(usage, model=model, run=record.run)


async def _end(ctx: RunContext[Any], running: _Running, outcome: object) -> None:
    report, record, messages = running.report, running.record, running.messages
    replies = [m for m in messages if isinstance(m, ModelResponse) and m.run_id == ctx.run_id]
    with _lock:
        meter = _meters[id(ctx.usage)]
        meter.runs -= 1
        for reply in replies:
            meter.explained.incr(reply.usage)
            meter.explained.requests += 1
        rest = RunUsage() if meter.runs else ctx.usage - _meters.pop(id(ctx.usage)).explained
    error = outcome if isinstance(outcome, BaseException) else ""
    for reply in replies if error or record.session is None else ():
        if (time := reply.timestamp.timestamp()) not in record.saved:
            record.counted.add(time)
            await report.spend(record.run, usage_of_reply(reply), reply.model_name or "")
    if rest.total_tokens > 0:
        # The cost of several calls is that of those which Pydantic AI could price, so not known.
        is_sum = rest.requests > 1
        rest.cost = None if is_sum else rest.cost
        await report.spend(record.run, usage_of(rest, Breakdown(several_requests=is_sum)))
    if isinstance(error, RunCancelled) and not isinstance(error, TimeoutError):
        error = asyncio.CancelledError()
    is_root = record.session is not None  # Nothing resumes a delegate through this session.
    deferred = outcome if is_root and isinstance(outcome, DeferredToolRequests) else None
    calls = [*deferred.approvals, *deferred.calls] if deferred else []
    if is_root or record.run != report.root:
        await report.end(record.run, error, [(record.run, call.tool_call_id) for call in calls])
