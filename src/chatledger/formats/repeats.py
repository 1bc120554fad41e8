"""Where ADK, Pydantic AI and the Agents SDK say a message again, for a redaction to follow.

A redaction must be whole in a process that imports no adapter, so these rules are here.
"""

from collections.abc import Container
from copy import deepcopy
from typing import Any

from chatledger.formats import claude_code
from chatledger.formats.shared.wire import Json, from_json, without
from chatledger.models import Message
from chatledger.models.facts import dig

_RECORD = "pydantic_ai/record"
STATE_PREFIXES = ("adk/", _RECORD, claude_code.PREFIX)


def is_repeat(other: Message, message: Message, summed_up_at: Container[int]) -> bool:
    """Whether a framework has stored one of these two rows of a session as a copy of the other.

    `summed_up_at` has the times at which the session was given a provider's summary.
    """
    if (other.role, other.tool_call_id) != (message.role, message.tool_call_id):
        return False
    shares_words = not _words(other).isdisjoint(_words(message))
    if _made_at(message) and _made_at(message) == _made_at(other):  # A rewritten history.
        return shares_words or bool(message.tool_call_id)
    if other.created_at == message.created_at:  # What was left when an item was popped.
        return shares_words and bool(other.deleted_at or message.deleted_at)
    # OpenAI's compaction says the user's messages again, ahead of its summary.
    later = max(other, message, key=lambda row: row.position)
    return shares_words and later.role == "user" and later.created_at in summed_up_at


def _made_at(message: Message) -> object:
    note = "fields" if message.role == "assistant" else "part"
    return dig(message.extras, "pydantic_ai", note, 0, "timestamp")


def _words(message: Message) -> set[object]:
    media = (vars(part).get(name) for part in message.parts for name in ("media_id", "data", "url"))
    said = message.text, message.reasoning, *(call.id for call in message.tool_calls), *media
    return {words for words in said if words and isinstance(words, str)}


def extras_without(other: Message, message: Message, text: str) -> Json:
    """A later row's `extras`, less an ADK summary of `message` and less its copies in state."""
    if not isinstance(_actions(other), dict):
        return claude_code.extras_without(other, message)
    cleaned = other.model_copy(update={"extras": deepcopy(other.extras)})
    actions = _actions(cleaned)
    actions.pop("compaction", None)  # Whatever it spans: each is made from the one before.
    for key, value in _outputs(message).items():  # A rewind sets an earlier value again.
        if dig(actions, "state_delta", key) == value:
            actions["state_delta"][key] = text
    return cleaned.extras


def state_without(state: Json, message: Message, text: str) -> Json:
    """The changes that take a message out of the adapters' state, of a session or of its owner."""
    outputs = [[key, value] for key, value in _outputs(message).items()]
    changes = {name: [value[0], text] for name, value in state.items() if value in outputs}
    record = _without_arguments(state.get(_RECORD), [call.id for call in message.tool_calls])
    if record != state.get(_RECORD):
        changes[_RECORD] = record
    return changes | claude_code.state_without(state, message, text)


def _actions(message: Message) -> Any:
    return dig(message.extras, "adk", "fields", 0, "actions")


def _outputs(message: Message) -> Json:
    """What an ADK event has put in state that is its own text, as `output_key` does."""
    delta, said = dig(_actions(message), "state_delta"), message.text.replace("\n", "")
    if not (said and isinstance(delta, dict)):
        return {}
    kinds = (dict, list) if isinstance(from_json(message.text), dict | list) else ()
    was_edited = message.usage_stale and message.role == "assistant"  # Then any text may be it.
    return {
        key: value
        for key, value in delta.items()
        if isinstance(value, kinds)
        or (isinstance(value, str) and (was_edited or value.replace("\n", "") == said))
    }


def _without_arguments(value: Any, call_ids: list[str]) -> Any:
    """Pydantic AI's record repeats each call that waits for an approval or a result."""
    if isinstance(value, list):
        return [_without_arguments(item, call_ids) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("tool_call_id") in call_ids:
        return value | {"args": "{}", "provider_details": None}
    kept = {key: _without_arguments(item, call_ids) for key, item in value.items()}
    for name in ("validated_args", "metadata"):
        if isinstance(by_call := kept.get(name), dict):
            kept[name] = without(by_call, *call_ids)
    return kept
