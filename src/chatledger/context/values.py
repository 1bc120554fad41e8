"""What a context is made from, and what it and a compaction plan hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from chatledger.models import ChatMessage, Status
from chatledger.models.messages import Int64, Owner, Text, Value

CountTokens = Callable[[ChatMessage], int]
Unanswered = Literal["close", "drop"]
Thinking = Literal["auto", "keep", "drop"]
RepairKind = Literal[
    "closed_call",
    "dropped_call",
    "dropped_result",
    "moved_result",
    "matched_result",
    "dropped_unfinished",
    "dropped_empty",
    "dropped_reasoning",
    "dropped_thinking",
    "dropped_declined",
    "wrapped_arguments",
    "replaced_media",
    "shortened_result",
]


class Entry(NamedTuple):
    """A stored message, with as much of its row as a context needs.

    `size` is the bytes that are stored for it, and `repairs` what has been done to it since.
    """

    message_id: int
    position: int
    status: Status
    is_summary: bool
    message: ChatMessage
    size: int = 0
    repairs: tuple[RepairKind, ...] = ()


@dataclass(frozen=True)
class Repair:
    """One way in which a context differs from the stored message `message_id`."""

    kind: RepairKind
    message_id: int
    tool_call_id: str = ""


@dataclass(frozen=True)
class Gap:
    """Messages that did not fit: those between two ids, as `list_messages` takes them."""

    after: int | None
    before: int | None


@dataclass(frozen=True)
class Context:
    """The messages to send, their token count, and how they differ from the stored history."""

    messages: list[ChatMessage]
    tokens: int
    left_out: list[Gap]
    repairs: list[Repair]


class CompactionPlan(Value):
    """The messages to summarise, and what `apply_compaction` needs to find them unchanged.

    It survives `model_dump_json` and `model_validate_json`, so it can cross a job queue.
    """

    owner: Owner
    session_id: Int64
    messages: list[ChatMessage]
    through_position: Int64
    fingerprint: Text
