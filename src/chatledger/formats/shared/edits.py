"""What an edit and a redaction make of a message, its `extras` included.

Neither guesses from the words. An edit drops what `DERIVED` lists, and keeps all else. A redaction
keeps what `STRUCTURE` lists, and drops all else. Both tables hold paths with dots between the keys.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from chatledger.formats.shared.notes import Piece
from chatledger.formats.shared.wire import Json, child, filled, without
from chatledger.models import ContentPart, Message, ReasoningPart, TextPart, ToolCall
from chatledger.models.messages import OWN, without_pending_approvals

# By format, the values that repeat, sign or point into a message's text, reasoning or arguments.
# A path starts at the provider's or framework's own object, wherever the notes hold its remainder.
DERIVED = {
    "openai_chat": {
        "text": "content text refusal audio annotations citations parsed logprobs",
        "reasoning": """reasoning reasoning_content reasoning_details thinking thinking_blocks
            provider_specific_fields.thinking_blocks provider_specific_fields.reasoning_content
            extra_content.google.thought_signature""",
        "arguments": "function.arguments function.parsed_arguments function_call custom.input",
    },
    "openai_responses": {
        "text": "content output annotations parsed logprobs",
        "arguments": "arguments parsed_arguments input action actions operation",
    },
    "anthropic": {
        "text": "content citations cited parsed_output",
        "arguments": "input partial_json",
    },
    "gemini": {
        "text": "functionResponse.response function_response.response",
        "reasoning": "thoughtSignature thought_signature",
        "arguments": "functionCall.args function_call.args",
    },
    "ai_sdk": {"arguments": "input rawInput"},
    "langchain": {
        "text": """annotations citations parsed additional_kwargs.refusal additional_kwargs.audio
            additional_kwargs.parsed additional_kwargs.annotations additional_kwargs.citations
            response_metadata.logprobs response_metadata.citations response_metadata.message
            response_metadata.grounding_metadata""",
        "reasoning": """additional_kwargs.reasoning additional_kwargs.reasoning_details
            additional_kwargs.thinking_blocks response_metadata.message""",
        "arguments": """partial_json additional_kwargs.function_call additional_kwargs.tool_calls
            response_metadata.message""",
    },
    "pydantic_ai": {
        "text": """citations audio timestamps provider_details.logprobs provider_details.annotations
            provider_details.refusal provider_details.grounding_metadata""",
        "reasoning": "provider_details.raw_content provider_details.thought_signature",
    },
    "adk": {
        "text": """grounding_metadata citation_metadata logprobs_result avg_logprobs
            input_transcription output_transcription"""
    },
    OWN: {"text": "sources"},
    "chatgpt": {"text": "citations content_references"},
    "claude": {"text": "citations"},
    "claude_code": {"text": "toolUseResult mcpMeta"},
    "open_webui": {"text": "sources citations merged"},
}

# By format, the notes that say only where a message stands, what it pairs with, and what it cost.
# A path that ends in a dot keeps its key, with nothing in it.
_PAIRING = "no_id joined apart opens verbatim orphan"
STRUCTURE = {
    "openai_chat": f"{_PAIRING} legacy named custom",
    # No pin, so that a call to a built-in tool and its result can both go as a function's.
    "openai_responses": "instructions continues.previous_response_id keys.async keys.namespace",
    "anthropic": f"{_PAIRING} inline keys.status keys.toolset_name",
    "gemini": _PAIRING,
    "ai_sdk": "step apart turn.keys.id keys.toolName keys.type omit.type",
    "langchain": """no_id fields.type fields.id fields.role fields.usage_metadata
        fields.additional_kwargs.__openai_role__ fields.additional_kwargs.lc_source
        fields.response_metadata.model fields.response_metadata.model_name
        fields.response_metadata.model_provider fields.response_metadata.finish_reason""",
    "langgraph": "write",
    "pydantic_ai": """fields.kind fields.parts. fields.state fields.timestamp fields.run_id
        fields.conversation_id fields.usage fields.finish_reason fields.model_name
        fields.provider_name fields.provider_response_id
        part.part_kind part.timestamp part.outcome part.speaker part.provider_name part.retry""",
    "adk": """part_of fields.id fields.invocation_id fields.author_name fields.timestamp
        fields.branch fields.isolation_scope fields.node_info fields.content.role
        fields.long_running_tool_ids fields.turn_complete fields.finish_reason fields.error_code
        fields.model_version fields.usage_metadata fields.cache_creation_token_count
        fields.actions.skip_summarization fields.actions.transfer_to_agent fields.actions.escalate
        fields.actions.end_of_agent fields.actions.rewind_before_invocation_id""",
    "history": "unanswered repeats_id before fields.id",
    "chatgpt": "",
    "claude_code": "summary copy",
    OWN: "approval",
}
_REMAINDERS = ("keys", "omit", "item", "fields", "part", "shape", "raw", "invalid")


def edited_fields(
    message: Message,
    content: str | None,
    parts: Sequence[ContentPart] | None,
    reasoning_content: str | None,
    tool_calls: Sequence[ToolCall] | None,
    name: str | None,
) -> dict[str, Any]:
    """The fields that change, with their new values. An argument of None changes nothing."""
    if parts is not None:
        content = "" if content is None and parts else content
        replaced = [p.text for p in message.parts if p.type == "reasoning" and p not in parts]
        if reasoning_content is None and message.reasoning_content in replaced:
            reasoning_content = ""
    elif message.parts:
        parts = message.parts
        if reasoning_content is not None:
            parts = [part for part in parts if not isinstance(part, ReasoningPart)]
        if content == message.text:
            content = None
        elif content is not None:
            content, parts = "", _with_text(parts, content)
    given = {
        "content": content,
        "parts": None if parts is None else list(parts),
        "reasoning_content": reasoning_content,
        "tool_calls": None if tool_calls is None else list(tool_calls),
        "name": name,
    }
    changes: dict[str, Any] = {
        field: value
        for field, value in given.items()
        if value is not None and value != getattr(message, field)
    }
    edited = message.model_copy(update=changes)
    said = _said(edited)
    stale = {kind for kind, words in _said(message).items() if words != said[kind]}
    return changes | _changed(
        edited,
        extras=_underived(edited.extras, stale),
        parts=[_revised(part, message.parts, stale) for part in edited.parts],
        tool_calls=[_revised(call, message.tool_calls, stale) for call in edited.tool_calls],
    )


def redacted_fields(message: Message, text: str) -> dict[str, Any]:
    """The fields that change when `text` takes the place of all that a message said."""
    calls = [
        ToolCall(id=call.id, name=call.name, arguments="{}", extras=_structure(call.extras))
        for call in without_pending_approvals(message.tool_calls)  # It would run with no arguments.
    ]
    extras = _structure(message.extras)
    return _changed(
        message, content=text, parts=[], reasoning_content="", tool_calls=calls, extras=extras
    )


def _changed(message: Message, **fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value != getattr(message, name)}


def _with_text(parts: Sequence[ContentPart], text: str) -> list[ContentPart]:
    """One text in the place of the first, with the keys of the last, such as `cache_control`."""
    places = [place for place, part in enumerate(parts) if isinstance(part, TextPart)]
    others: list[ContentPart] = [part for part in parts if not isinstance(part, TextPart)]
    if text:
        last = _underived(parts[places[-1]].extras, ["text"]) if places else {}
        extras = {name: without(child(last, name), "after_calls") for name in last}
        others.insert(
            places[0] if places else len(parts), TextPart(text=text, extras=filled(**extras))
        )
    return others


def _said(message: Message) -> Json:
    arguments = [call.arguments for call in message.tool_calls]
    return {"text": message.text, "reasoning": message.reasoning, "arguments": arguments}


def _revised(piece: Piece, before: Sequence[Piece], stale: set[str]) -> Piece:
    """A piece without what it took over from an old one, and is no longer true of it."""
    if piece in before:
        stale = stale & {"reasoning"}  # Any piece may bear the reasoning's signature.
    elif isinstance(piece, ReasoningPart) and piece.signature:
        signed = (old for old in before if isinstance(old, ReasoningPart))
        if any(old.signature == piece.signature and old.text != piece.text for old in signed):
            return ReasoningPart(text=piece.text)
    if not any(piece.extras == old.extras for old in before):
        return piece
    return piece.model_copy(update={"extras": _underived(piece.extras, stale)})


def _underived(extras: Json, kinds: Iterable[str]) -> Json:
    """`extras` without what is derived from these kinds of words."""
    kept = dict(extras)
    for name in extras.keys() & DERIVED.keys():
        own = _tree(" ".join(DERIVED[name].get(kind, "") for kind in kinds))
        noted = own | dict.fromkeys(_REMAINDERS, own)
        kept[name] = _less(extras[name], noted | {"turn": noted, "blocks": noted})
    return kept


def _structure(extras: Json) -> Json:
    known = (name for name in extras if name in STRUCTURE)
    return {name: _only(child(extras, name), _tree(STRUCTURE[name])) for name in known}


def _tree(paths: str) -> Json:
    """Paths as nested objects, with None where one ends."""
    tree: Json = {}
    for path in paths.split():
        *parents, last = path.split(".")
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = None
    return tree


def _less(value: Any, tree: Json) -> Any:
    if isinstance(value, list):
        return [_less(item, tree) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if tree.get(key, {}) is not None)
    return {key: _less(value[key], tree[key]) if key in tree else value[key] for key in kept}


def _only(value: Any, tree: Json | None) -> Any:
    match value:
        case _ if tree is None:
            return value
        case dict():
            return {key: _only(item, tree[key]) for key, item in value.items() if key in tree}
        case [dict(rest), *tags]:  # A framework's object. Each tag is a kind and a path into it.
            rest = _only(rest, tree)
            return [rest, *(tag for tag in tags if isinstance(tag, list) and _has(rest, tag[1:]))]
    return [] if isinstance(value, list) else None


def _has(value: Any, path: list[Any]) -> bool:
    if not path:
        return True
    return isinstance(value, dict) and str(path[0]) in value and _has(value[str(path[0])], path[1:])
