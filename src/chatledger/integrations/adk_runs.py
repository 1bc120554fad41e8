"""ADK's invocations as runs, and their spending."""

import asyncio
from contextvars import ContextVar
from typing import Any
from weakref import finalize

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.sessions import Session
from google.adk.tools.tool_context import ToolContext
from google.genai.types import Content

from chatledger import (
    ChatMessage,
    Run,
)
from chatledger.integrations.adk_messages import (
    NAME,
    bill,
)
from chatledger.integrations.kit import (
    RunReport,
)


class Reporting:
    """A session service whose sessions can hold runs."""

    def _report_on(self, session: Session) -> RunReport | None:
        raise NotImplementedError


class ChatLedgerPlugin(BasePlugin):
    """Records each invocation as a run, and counts the calls of agents that run as tools.

    Any other agent that speaks in it, as after a transfer, is a child run. List this plugin first,
    since ADK tells no further plugin once one has answered a callback.
    """

    def __init__(self, name: str = "chatledger") -> None:
        super().__init__(name)

    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: Content
    ) -> None:
        """Begin the run, or go on with the one whose calls this message answers."""
        await _begin(invocation_context, user_message)

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """Begin a run that has no new message."""
        await _begin(invocation_context, Content())

    async def before_tool_callback(self, *, tool_context: ToolContext, **others: Any) -> None:
        """Note the call, in case the tool runs an agent."""
        invocation = invocations.get(id(tool_context.session))
        name, call_id = tool_context.agent_name, tool_context.function_call_id or ""
        _caller.set((invocation.report, invocation.runs.get(name), call_id) if invocation else None)

    async def after_tool_callback(self, **others: Any) -> None:
        """Forget the call."""
        _caller.set(None)

    async def on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> None:
        """Count a call of an agent that runs as a tool."""
        if invocation := invocations.get(id(invocation_context.session)):
            await invocation.count([*invocation_context.session.events, event])

    async def after_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        """End a child run."""
        if invocation := invocations.get(id(callback_context.session)):
            await invocation.leave(agent.name)

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """End the run, or let it wait."""
        is_aborted = invocation_context.is_aborted
        await _end(invocation_context.session, asyncio.CancelledError() if is_aborted else None)

    async def on_run_error_callback(
        self, *, invocation_context: InvocationContext, error: Exception
    ) -> None:
        """End the run as failed."""
        await _end(invocation_context.session, error)


class _Invocation:
    """`is_stored` is false for an agent that runs as a tool, whose session ADK throws away."""

    def __init__(self, report: RunReport, run: Run, *, is_stored: bool) -> None:
        self.report, self.run, self._is_stored = report, run, is_stored
        self.runs = {run.name: run}
        self.waiting: dict[str, Run] = {}
        self.error = ""
        self._transfers: dict[str, str] = {}
        self._counted: set[str] = set()

    async def run_of(self, event: Event) -> Run:
        """Take note of an event, and give the run that it belongs to."""
        name = self.run.name if event.author in ("user", "model") else event.author
        if name not in self.runs:
            call_id = self._transfers.get(name, "")
            self.runs[name] = await self.report.child(self.run, name, call_id)
        self.waiting |= dict.fromkeys(sorted(event.long_running_tool_ids or ()), self.runs[name])
        for response in event.get_function_responses():
            self.waiting.pop(response.id or "", None)
            if event.actions.transfer_to_agent and response.name == "transfer_to_agent":
                self._transfers[event.actions.transfer_to_agent] = response.id or ""
        if event.content or event.error_code:
            self.error = "" if event.content else f"{event.error_code}: {event.error_message}"
        return self.runs[name]

    async def count(self, events: list[Event]) -> None:
        if not self._is_stored:
            await self.spend(events)

    async def spend(self, events: list[Event]) -> None:
        for event in events:
            if not event.partial and event.id not in self._counted:
                self._counted.add(event.id)
                run, reply = await self.run_of(event), ChatMessage(role="assistant")
                bill(reply, event.model_dump(mode="json", exclude_none=True, include=_BILLED))
                if reply.usage:
                    await self.report.spend(run, reply.usage, reply.model)

    async def leave(self, name: str) -> None:
        run = self.runs.get(name, self.run)
        if run != self.run and run not in self.waiting.values():
            await self.report.end(self.runs.pop(name), self.error)

    async def end(self, error: BaseException | None) -> None:
        if self._is_stored or self.run != self.report.root:
            # Nothing can resume an agent that ran as a tool.
            waiting = [(run, call) for call, run in self.waiting.items() if self._is_stored]
            await self.report.end(self.run, error or self.error, waiting)


_BILLED = {
    "author",
    "usage_metadata",
    "model_version",
    "grounding_metadata",
    "cache_creation_token_count",
}
invocations: dict[int, _Invocation] = {}  # By the identity of their session objects.
_caller: ContextVar[tuple[RunReport, Run | None, str] | None] = ContextVar("caller", default=None)


async def _begin(context: InvocationContext, message: Content) -> None:
    session, service = context.session, context.session_service
    if id(session) in invocations:
        return
    name = context.agent.name if context.agent else context.app_name
    if isinstance(service, Reporting) and (report := service._report_on(session)):
        answers = {
            part.function_response.id for part in message.parts or () if part.function_response
        }
        resumed = [
            runs
            for runs in (await report.waiting() if answers or not message.parts else ())
            if runs[0].key == f"{NAME}/{context.invocation_id}"
            or any(answers.intersection(run.waiting_for) for run in runs)
        ]
        own = resumed[0] if resumed else []
        await report.begin(context.invocation_id, name, own)
        invocation = _Invocation(report, report.root, is_stored=True)
        invocation.runs |= {run.name: report.named(run.name) for run in own}
        invocation.waiting = {c: invocation.runs[run.name] for run in own for c in run.waiting_for}
    elif caller := _caller.get():
        report, parent, call_id = caller
        run = await report.child(parent or report.root, name, call_id, context.invocation_id)
        invocation = _Invocation(report, run, is_stored=False)
    else:
        return
    invocations[id(session)] = invocation
    finalize(session, invocations.pop, id(session), None)  # No callback follows a cancellation.


async def _end(session: Session, error: BaseException | None) -> None:
    if invocation := invocations.pop(id(session), None):
        await invocation.count(session.events)  # A compaction's event passes no plugin.
        await invocation.end(error)
