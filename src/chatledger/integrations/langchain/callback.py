"""A callback for what neither the saver nor the middleware sees: model calls, and how a run ends.

Whether a call leaves a message is known only once the whole invocation is over. So the calls wait
until then, each with the `Account` of the saver or middleware under which it was made.
"""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from chatledger import AsyncRepository, Repository, Run, Usage
from chatledger.integrations.kit import child, count, dig
from chatledger.integrations.langchain.messages import outcome_of

Status = Literal["running", "waiting", "complete", "stopped", "failed"]
_LATEST = 100  # A reply's results are looked for among so many of its run's messages.


class Call(NamedTuple):
    """A call to a model, and the checkpoint namespace of the node that made it."""

    key: str
    reply: BaseMessage
    namespace: str

    def record(self, repository: Repository, run: Run) -> None:
        outcome = outcome_of(self.reply)
        repository.record_usage(
            outcome.usage or Usage(), model=outcome.model, key=self.key, run=run
        )


class Account(ABC):
    """One invocation, as its saver or middleware knows it. The `replies` count as messages."""

    replies: list[BaseMessage]

    @abstractmethod
    def close(self, calls: Sequence[Call], error: BaseException | None) -> None:
        """Record these calls, and end the runs that have not reported an end."""


class ConversationKeeper(ABC):
    """A checkpointer that saves the messages itself. The middleware has it do so, not in the
    background as usual but before the model's context is read."""

    repository: Repository | AsyncRepository

    @abstractmethod
    def put_conversation(
        self, config: RunnableConfig, messages: Sequence[Any], checkpoint_id: str
    ) -> int:
        """Make a checkpoint's messages the session's current line, and return the session's id."""

    @abstractmethod
    async def aput_conversation(
        self, config: RunnableConfig, messages: Sequence[Any], checkpoint_id: str
    ) -> int: ...

    @abstractmethod
    def account_of(self, config: RunnableConfig) -> Account | None:
        """The account of the invocation that a node with this config is part of."""


@dataclass(eq=False)
class Step:
    """One of LangChain's nested runs. All in one tree share the two lists.

    `account` is that of the saver under which it began, and `own` that of a graph's middleware.
    """

    parent: "Step | None"
    account: Account | None
    namespace: str
    own: Account | None = None
    ids: list[UUID] = field(default_factory=list)
    calls: list[tuple["Step", Call]] = field(default_factory=list)

    def payer(self) -> Account | None:
        """A middleware that saves to a session of its own comes before the saver."""
        steps = [self]
        while parent := steps[-1].parent:
            steps.append(parent)
        return next(filter(None, [s.own for s in steps] + [s.account for s in steps]), None)


class ChatLedgerCallback(BaseCallbackHandler):
    """Counts the model calls that leave no message, such as a summariser's or a router's, once.

    They go to the run that a `ChatLedgerSaver` or `ChatLedgerMiddleware` records, when the
    invocation ends. It also reports the ends that those cannot see. One serves a whole process.
    """

    def __init__(self) -> None:
        self._steps: dict[UUID, Step] = {}

    def _on_start(
        self, *given: Any, run_id: UUID, parent_run_id: UUID | None = None, **details: Any
    ) -> None:
        parent = self._steps.get(parent_run_id) if parent_run_id else None
        namespace = dig(details, "metadata", "langgraph_checkpoint_ns") or ""
        step = self._steps[run_id] = Step(parent, _keepers_account(), namespace)
        if parent:
            step.ids, step.calls = parent.ids, parent.calls
        step.ids.append(run_id)

    on_chain_start = on_tool_start = on_retriever_start = _on_start
    on_chat_model_start = on_llm_start = _on_start

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        if (step := self._steps.get(run_id)) and (reply := _reply_in(response)):
            step.calls.append((step, Call(f"langchain/{run_id}", reply, step.namespace)))
        self._on_end(response, run_id=run_id)

    def _on_end(self, result: object, *, run_id: UUID, **details: Any) -> None:
        if not (root := self._steps.get(run_id)) or root.parent:
            return
        steps = [self._steps.pop(each, root) for each in root.ids]
        for account in {one for step in steps for one in (step.own, step.account) if one}:
            calls = [call for step, call in root.calls if step.payer() is account]
            error = result if isinstance(result, BaseException) else None
            account.close(_unmatched(calls, account.replies), error)

    on_chain_end = on_tool_end = on_retriever_end = _on_end  # type: ignore[assignment]
    on_chain_error = on_tool_error = on_retriever_error = on_llm_error = _on_end  # type: ignore[assignment]


def graph_step() -> Step | None:
    """The step of the graph whose node is executing, if a `ChatLedgerCallback` watches it."""
    manager: Any = get_config().get("callbacks")
    for handler in getattr(manager, "handlers", ()):
        if isinstance(handler, ChatLedgerCallback):
            node = handler._steps.get(manager.parent_run_id)
            return node and node.parent
    return None


def _keepers_account() -> Account | None:
    try:
        config = get_config()
    except RuntimeError:  # Outside any node.
        return None
    keeper = config.get("configurable", {}).get(CONFIG_KEY_CHECKPOINTER)
    return keeper.account_of(config) if isinstance(keeper, ConversationKeeper) else None


def _reply_in(response: LLMResult) -> BaseMessage | None:
    """None for one from LangChain's cache, which gives it a `total_cost` of 0."""
    first = next((one for choices in response.generations for one in choices), None)
    if isinstance(first, ChatGeneration):
        is_cached = dig(vars(first.message), "usage_metadata", "total_cost") == 0
        return None if is_cached else first.message
    output = response.llm_output or {}  # Of a model that completes text.
    used = child(output, "token_usage")
    usage = {
        "input_tokens": count(used, "prompt_tokens"),
        "output_tokens": count(used, "completion_tokens"),
        "total_tokens": count(used, "total_tokens"),
    }
    return AIMessage("", usage_metadata=usage, response_metadata=output)


def _unmatched(calls: list[Call], replies: list[BaseMessage]) -> list[Call]:
    """The calls that no message pays for. A node may have put the counts into a new message."""
    left = list(replies)
    for same in (lambda m: (m.id, _counts(m))), _counts:
        marks, others = list(map(same, left)), []
        for call in calls:
            if (mark := same(call.reply)) in marks:
                del left[marks.index(mark)]
                marks.remove(mark)
            else:
                others.append(call)
        calls = others
    return calls


def _counts(reply: BaseMessage) -> tuple[int, int]:
    usage = child(vars(reply), "usage_metadata")
    return count(usage, "input_tokens"), count(usage, "output_tokens")


def ending(error: BaseException | None, *, is_complete: bool = False) -> tuple[Status, str]:
    """How a run stands that was left with this error, or with none; and why."""
    if is_complete:
        return "complete", ""
    if error is None or isinstance(error, GraphInterrupt):
        return "waiting", ""
    if isinstance(error, GraphBubbleUp) or not isinstance(error, Exception):
        return "stopped", ""
    return "failed", "".join(traceback.format_exception_only(error)).strip()


def unanswered(repository: Repository, run: Run) -> dict[str, tuple[str, str]]:
    """The calls of a run's last reply that have no result: each id's name and arguments."""
    answered = set()
    for message in reversed(repository.list_messages(run.session_id, run=run.run_id, last=_LATEST)):
        if message.role == "assistant":
            calls = message.tool_calls
            return {c.id: (c.name, c.arguments) for c in calls if c.id not in answered}
        answered.add(message.tool_call_id)
    return {}
