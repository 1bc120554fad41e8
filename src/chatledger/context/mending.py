"""Mends a history that a crash, a cancelled reply or an import has left as no provider takes it.

`get_context` and every `encode` both go through `arranged`, so they close, move and drop alike.
They differ only in their `Rules`, and in how they `Report`: as a `Repair`, or as a warning.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter

from pydantic_core import to_json

from chatledger.context.pairing import Pair
from chatledger.context.values import RepairKind, Unanswered
from chatledger.models import (
    ChatMessage,
    ContentPart,
    OpaquePart,
    ReasoningPart,
    Role,
    TextPart,
    ToolCall,
)
from chatledger.models.messages import INSTRUCTION_ROLES, AnyMessage, arguments_object, json_object

# Takes the index of the message that was mended, and the id of the call, if one is concerned.
Report = Callable[[RepairKind, int, str], None]

INTERRUPTED = "The tool call was interrupted and has no result. It may or may not have run."

_NOT_RUN = {
    **dict.fromkeys(("requested", "denied"), "The tool call was not approved, so it did not run."),
    **dict.fromkeys(("approved", "lapsed"), "The tool call waited for approval, and did not run."),
}


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Where results may stand. They follow the whole round, unless wanted `per_message`."""

    per_message: bool = False
    in_call_order: bool = False
    async_calls: bool = False  # A call may say that its result will come later.
    running_results: bool = False  # A result may say that more will follow.


@dataclass(slots=True)
class Step:
    """A message as it will be sent. A result `answers` a call, which bears the id to send.

    A `pinned` message is written as it came. If its call is too, a result needs no `answers`.
    """

    index: int
    message: AnyMessage
    role: Role
    calls: list[ToolCall] = field(default_factory=list)
    answers: ToolCall | None = None
    parts: list[ContentPart] = field(default_factory=list)
    pinned: bool = False

    def call_id(self) -> str:
        return self.answers.id if self.answers else self.message.tool_call_id


def arranged(
    steps: Mapping[int, Step],
    pairs: Iterable[Pair],
    rules: Rules,
    report: Report,
    unanswered: Unanswered = "close",
    open_from: float = inf,
) -> list[Step]:
    """The steps with a result behind each call, and without the results that answer none.

    The calls from the index `open_from` on are left open, since their tools may still be running.
    """
    due: dict[int, list[Step]] = defaultdict(list)  # By the index of the caller.
    for pair in pairs:
        caller, call = steps[pair.caller], pair.call
        if pair.result is None:
            may_wait = caller.pinned or (rules.async_calls and call.is_async)
            if pair.caller < open_from and not may_wait:
                if unanswered == "drop":
                    report("dropped_call", pair.caller, call.id)
                    continue
                report("closed_call", pair.caller, call.id)
                due[pair.caller].append(Step(pair.caller, _interrupted(call), "tool", answers=call))
        elif not (caller.pinned and steps[pair.result].pinned):
            results = [steps[index] for index in (pair.result, *pair.later)]
            results = results if rules.running_results else results[-1:]
            for result in results:
                result.answers = call
            if not (rules.async_calls and outlives_its_round(pair)):
                due[pair.caller].append(results[0])
        caller.calls.append(call)
    return _in_order(steps.values(), due, rules, report)


def outlives_its_round(pair: Pair) -> bool:
    """Whether a result came after later turns, as its call said it might, and so stays there."""
    return pair.is_apart and pair.call.is_async


def _in_order(
    steps: Iterable[Step], due: dict[int, list[Step]], rules: Rules, report: Report
) -> list[Step]:
    moved = {id(result) for results in due.values() for result in results}
    ordered: list[Step] = []
    waiting: list[Step] = []
    for step in steps:
        if waiting and step.role != "assistant":
            ordered += _taken(waiting, rules)
        for call in step.message.tool_calls if step.role != "assistant" else ():
            report("dropped_call", step.index, call.id)
        if step.role == "tool" and not (step.answers or step.pinned):
            report("dropped_result", step.index, step.message.tool_call_id)
        elif id(step) not in moved:
            ordered.append(step)
        if results := due.get(step.index):
            waiting += results
            # A reply that follows wholly unanswered calls was given after they had been closed.
            if rules.per_message or all(result.index == step.index for result in results):
                ordered += _taken(waiting, rules)
    return ordered + _taken(waiting, rules)


def _taken(waiting: list[Step], rules: Rules) -> list[Step]:
    """Empty `waiting`. Where ids repeat, only the order of the calls can tell the results apart."""
    results, waiting[:] = waiting[:], []
    has_choice = len(results) > 1 and not rules.in_call_order
    if has_choice and len(set(map(Step.call_id, results))) == len(results):
        results.sort(key=attrgetter("index"))
    return results


def _interrupted(call: ToolCall) -> ChatMessage:
    """The result that closes a call which never got one."""
    content = _NOT_RUN.get(call.approval, INTERRUPTED)
    return ChatMessage(role="tool", tool_call_id=call.id, content=content, is_error=True)


def as_object(arguments: str) -> str:
    """`arguments_object` as text. Arguments that spell an object stay as they are written."""
    is_object = json_object(arguments) is not None
    return arguments if is_object else to_json(arguments_object(arguments)).decode()


def finished(message: ChatMessage) -> ChatMessage:
    """A reply that was cut short, less its calls and whatever else may be half written."""
    parts = [
        part
        for part in message.parts
        if not isinstance(part, OpaquePart)
        and not (isinstance(part, ReasoningPart) and not part.signature)
    ]
    if not message.tool_calls and len(parts) == len(message.parts):
        return message
    return message.model_copy(update={"parts": parts, "tool_calls": []})


def as_messages(steps: list[Step], report: Report) -> list[tuple[int, ChatMessage]]:
    """Each step's index and message, less empty ones and reasoning that leads to nothing."""
    kept: list[tuple[int, ChatMessage]] = []
    for index, message in reversed([(step.index, _written(step, report)) for step in steps]):
        leads_on = bool(kept) and kept[-1][1].role == "assistant"
        if is_empty(message) and not (leads_on and _has_reasoning(message)):
            report("dropped_empty", index, "")
            continue
        if not leads_on and not message.tool_calls and message.role == "assistant":
            parts = _without_trailing_reasoning(message)
            if len(parts) < len(message.parts):
                report("dropped_reasoning", index, "")
                message = message.model_copy(update={"parts": parts})
        kept.append((index, message))
    return kept[::-1]


def _written(step: Step, report: Report) -> ChatMessage:
    """The message with only the calls that are sent, and a result under the id of its call."""
    message = step.message
    assert isinstance(message, ChatMessage)
    if len(step.calls) < len(message.tool_calls):
        message = message.model_copy(update={"tool_calls": step.calls})
    if step.answers and step.answers.id != message.tool_call_id:
        report("matched_result", step.index, step.answers.id)
        message = message.model_copy(update={"tool_call_id": step.answers.id})
    return message


def _without_trailing_reasoning(message: ChatMessage) -> list[ContentPart]:
    parts = list(message.parts)
    if has_text(message.content) and not any(isinstance(part, TextPart) for part in parts):
        return parts
    last = max(index for index, part in enumerate(parts) if _says_something(part)) if parts else 0
    return parts[: last + 1] + [p for p in parts[last + 1 :] if not isinstance(p, ReasoningPart)]


def is_empty(message: ChatMessage) -> bool:
    """Whether, reasoning aside, there is nothing to send. An empty result still answers a call."""
    if message.tool_calls or message.role == "tool" or message.drawn_images:
        return False
    if message.role in INSTRUCTION_ROLES and message.extras:
        return False  # A provider's setting may be all that it carries.
    return not (any(map(_says_something, message.parts)) or has_text(message.text))


def _says_something(part: ContentPart) -> bool:
    if isinstance(part, TextPart):
        return has_text(part.text)
    return not isinstance(part, ReasoningPart)


def _has_reasoning(message: ChatMessage) -> bool:
    return bool(message.reasoning_content) or any(
        isinstance(part, ReasoningPart) for part in message.parts
    )


def has_text(text: str) -> bool:
    return bool(text) and not text.isspace()
