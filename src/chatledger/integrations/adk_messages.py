"""ADK's events to messages and back.

An event's content is one turn of the `gemini` format: a message, or one for each tool result in
it. The first of those holds the rest of the event in `extras`. An event without content is an
empty assistant message, which no format sends to a model.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress

from google.adk.events import Event
from google.adk.sessions import State

from chatledger import (
    ChatMessage,
    FormatError,
    Message,
)
from chatledger.formats import gemini
from chatledger.integrations.kit import (
    Json,
    dig,
    finish_reason,
    placed,
)

NAME = "adk"


def digest(*names: object) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:32]


def to_json(event: Event) -> Json:
    """An event as ADK's own databases keep it: as JSON, and without `temp:` state."""
    temporary = {key for key in event.actions.state_delta if key.startswith(State.TEMP_PREFIX)}
    excluded: Json = {"content": True, "actions": {"state_delta": temporary}}
    with suppress(ValueError):
        rest = event.model_dump_json(exclude_none=True, exclude=excluded)
        content = event.model_dump_json(exclude_none=True, include={"content"}, by_alias=True)
        return {**json.loads(rest), **json.loads(content)}
    raise FormatError("an event holds a value that cannot be written as JSON")


def to_messages(event: Json) -> list[Message]:
    """The messages for what `to_json` gave."""
    rest, content = dict(event), event.get("content", {})
    rest["author_name"] = rest.pop("author")
    chats = [ChatMessage(role="assistant")]
    if parts := content.get("parts"):
        rest["content"] = {key: value for key, value in content.items() if key != "parts"}
        is_users = content.get("role", event["author"]) == "user" or "functionResponse" in parts[0]
        turn = {"role": "user" if is_users else "model", "parts": parts}
        chats = gemini.decode({"contents": [turn]})
    if chats[0].role == "assistant":
        bill(chats[0], event)
    created_at = max(0, int(event["timestamp"] * 1000))
    notes = [{"fields": [rest]}, *[{"part_of": event["id"]}] * (len(chats) - 1)]
    # ADK's own events are no calls to a model, which a reply without counts would be taken for.
    is_adks = not parts or any(call.name.startswith("adk_") for call in chats[0].tool_calls)
    fields = {"created_at": created_at, "inherited": is_adks and not chats[0].usage}
    return [
        Message.from_model(chat, extras=chat.extras | {NAME: noted}, **fields)
        for chat, noted in zip(chats, notes, strict=True)
    ]


def bill(reply: ChatMessage, event: Json) -> None:
    response = {key: event.get(key) for key in ("usage_metadata", "model_version")}
    candidate = {"grounding_metadata": event.get("grounding_metadata")}
    [billed] = gemini.decode_response(response | {"candidates": [candidate]})
    reply.name, reply.model, reply.usage = event["author"], billed.model, billed.usage
    reply.finish_reason = finish_reason(event.get("finish_reason", ""), reply)
    if reply.usage:
        reply.usage.cache_write_tokens = event.get("cache_creation_token_count", 0)


def to_events(rows: Sequence[Message], agent: str) -> list[Event]:
    """Messages from anywhere as events. `agent` is the author of replies from elsewhere."""
    events: list[Event] = []
    caller: list[Message] = []  # A result that was written elsewhere may not name its tool.
    for index, group in _groups(rows):
        first = group[0]
        with placed(index):
            if _rest(first):
                events.append(own_event(group))
            elif parts := _foreign_parts(group, caller):
                events.append(_foreign_event(first, parts, agent))
        caller = [first] if first.tool_calls else caller
    return events


def _groups(rows: Sequence[Message]) -> list[tuple[int, list[Message]]]:
    """The rows of each event, and the index of the first."""
    groups: list[tuple[int, list[Message]]] = []
    for index, row in enumerate(rows):
        with placed(index):
            if not groups or not _joins(groups[-1][1][0], row):
                groups.append((index, []))
        groups[-1][1].append(row)
    return groups


def _joins(first: Message, row: Message) -> bool:
    if rest := _rest(first):
        return bool(dig(row.extras, NAME, "part_of") == rest["id"])
    return first.role == row.role == "tool" and not _rest(row)


def _rest(row: Message) -> Json:
    """All of an event but its parts, if this row is its first."""
    return dict(dig(row.extras, NAME, "fields", 0) or {})


def own_event(rows: list[Message]) -> Event:
    event = _rest(rows[0])
    event["author"] = event.pop("author_name")
    if parts := [part for turn in gemini.encode(rows)["contents"] for part in turn["parts"]]:
        event["content"] = event.get("content", {}) | {"parts": parts}
    return Event.model_validate(event)


def _foreign_parts(rows: list[Message], caller: list[Message]) -> list[Json]:
    if rows[0].role == "tool":
        turns = gemini.encode([*caller, *rows])["contents"]
        return [part for turn in turns for part in turn["parts"] if "functionResponse" in part]
    if rows[0].role in ("system", "developer"):
        if not rows[0].is_summary:
            return []  # An event cannot be an instruction, and an agent has its own.
        rows = [rows[0].model_copy(update={"role": "user"})]
    return [part for turn in gemini.encode(rows)["contents"] for part in turn["parts"]]


def _foreign_event(row: Message, parts: list[Json], agent: str) -> Event:
    return Event.model_validate(
        {
            "id": str(row.message_id),
            "invocation_id": str(row.message_id),
            "author": agent if row.role in ("assistant", "tool") else "user",
            "timestamp": row.created_at / 1000,
            "content": {"role": "model" if row.role == "assistant" else "user", "parts": parts},
        }
    )


def event_id(row: Message) -> str:
    """The id of the event that a row is part of."""
    return str(_rest(row).get("id") or dig(row.extras, NAME, "part_of") or row.message_id)
