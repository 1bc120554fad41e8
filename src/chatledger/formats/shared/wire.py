"""Reading a provider's JSON, which may hold anything, and reporting what a format cannot carry."""

import base64
import json
import math
import re
import warnings
from collections.abc import Mapping
from enum import Enum
from typing import Any

from pydantic.alias_generators import to_camel

from chatledger.errors import ChatLedgerWarning, FormatError
from chatledger.models import ChatMessage, Role, TextPart, ToolCall
from chatledger.models.messages import MAX_JSON_DEPTH, AnyMessage, trusted, well_formed

Json = dict[str, Any]

_MAX_DEPTH = MAX_JSON_DEPTH - 10  # Leaves room for the levels that `extras` adds.
_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_MAX_INTEGER_BITS = 13_000  # Just under the 4000 digits that a stored value may have.


def plain(value: Any, depth: int = 0) -> Any:
    """A copy of `value` as storable JSON. SDK objects are dumped, and bytes become base64."""
    if type(value) is str:
        return well_formed(value)
    if isinstance(value, Enum):
        return plain(value.value, depth)
    if isinstance(value, str):
        return well_formed(str.__str__(value))
    if depth > _MAX_DEPTH:
        raise FormatError(f"the payload is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, (dict, Mapping)):  # Naming `dict` spares most the slower check.
        return _plain_object(value, depth + 1)
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if hasattr(type(value), "model_dump"):
        return plain(dumped(value), depth + 1)
    return _plain_scalar(value)


def _plain_object(value: Mapping[Any, Any], depth: int) -> Json:
    copy = {}
    for key, item in value.items():
        if not isinstance(key, str):
            raise FormatError("the payload has a key that is not a string")
        if type(item) is str and item.isascii() and key.isascii():
            copy[key] = item  # The usual case, spared three calls.
        else:
            copy[well_formed(key)] = plain(item, depth)
    return copy


def _plain_scalar(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        raise FormatError("the payload holds NaN or infinity, which JSON cannot")
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise FormatError("the payload holds an integer too long to store")
    if value is None or isinstance(value, int | float):
        return value
    raise FormatError(f"the payload holds a {type(value).__name__}, which JSON cannot")


def dumped(value: Any) -> Any:
    """An SDK's object as the JSON that it came from; any other value as it is."""
    if hasattr(type(value), "model_dump"):
        return value.model_dump(by_alias=True, exclude_unset=True, warnings=False)
    return value


def pick(body: object, *keys: str) -> Json:
    """These keys of a request or response, unless null. The others need not even be JSON."""
    fields = dumped(body)
    if not isinstance(fields, Mapping):
        raise FormatError(f"expected an object with {keys[0]!r}, not a {type(body).__name__}")
    return {key: plain(fields[key]) for key in keys if fields.get(key) is not None}


def objects(value: object, place: str) -> list[Json]:
    """`value`, which must be a list of objects."""
    if not isinstance(value, list):
        raise FormatError(f"{place} should be a list")
    for index, item in enumerate(value):
        if not isinstance(item, dict):
            raise FormatError(f"{place}[{index}] should be an object")
    return value


def string(wire: Json, key: str) -> str:
    """The string at `key`. Anything else reads as empty, and stays in the remainder."""
    value = wire.get(key)
    return value if isinstance(value, str) else ""


def child(wire: Json, key: str) -> Json:
    """The object at `key`, or an empty one."""
    value = wire.get(key)
    return value if isinstance(value, dict) else {}


def listed(wire: Json, key: str) -> list[Any]:
    """The list at `key`, or an empty one."""
    value = wire.get(key)
    return value if isinstance(value, list) else []


def dicts(value: object) -> list[Json]:
    """The objects in an optional list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def children(wire: Json, key: str) -> list[Json]:
    """The objects in the list at `key`, if it is one."""
    return dicts(wire.get(key))


def count(wire: Json, key: str) -> int:
    """The token count at `key`, or 0."""
    value = wire.get(key)
    return int(value) if isinstance(value, int | float) and value > 0 else 0


def filled(**fields: Any) -> Json:
    """The fields that are not empty."""
    return {key: value for key, value in fields.items() if value}


def without(wire: Json, *keys: str) -> Json:
    """A response's object less its nulls, which SDKs add and APIs refuse, and less `keys`."""
    return {key: value for key, value in wire.items() if value is not None and key not in keys}


def camel(wire: Json) -> Json:
    """One of Google's objects less its nulls, with its own keys in camelCase."""
    return {to_camel(key) if "_" in key else key: item for key, item in without(wire).items()}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def as_text(value: object) -> str:
    """A string as it is, and any other JSON value spelled out."""
    return value or "" if isinstance(value, str | None) else to_json(value)


def from_json(text: str) -> Any:
    """The value that `text` spells, or None."""
    try:
        return plain(json.loads(text))
    except (ValueError, RecursionError, FormatError):
        return None


def legal_name(name: str, length: int = 64) -> str:
    """A name that, at the usual length, every provider takes for a tool or a participant."""
    return _ILLEGAL_IN_NAME.sub("_", name)[:length] or "unnamed"


# The commonest values are built without validation: `plain` has checked all their fields.
_BLANK = {name: field.default for name, field in ChatMessage.model_fields.items()}


def new_message(role: Role, **fields: Any) -> ChatMessage:
    empty = {**_BLANK, "role": role, "parts": [], "tool_calls": [], "extras": {}}
    return trusted(ChatMessage, empty | fields)


def new_text(text: str, extras: Json | None = None) -> TextPart:
    return trusted(TextPart, {"extras": extras or {}, "type": "text", "text": text})


def new_call(call_id: str, name: str, arguments: str) -> ToolCall:
    return trusted(ToolCall, {"extras": {}, "id": call_id, "name": name, "arguments": arguments})


def set_fields(value: AnyMessage, **fields: Any) -> None:
    vars(value).update(fields)


class Losses:
    """Collects the losses of one `encode` into one warning or, if strict, raises at the first."""

    def __init__(self, format_name: str, strict: bool) -> None:
        self._format_name = format_name
        self._strict = strict
        self._kinds: set[str] = set()

    def add(self, index: int | None, kind: str) -> None:
        if self._strict:
            place = "messages" if index is None else f"messages[{index}]"
            raise FormatError(f"{place}: {self._format_name} cannot carry {kind}")
        self._kinds.add(kind)

    def warn(self) -> None:
        # No positions or counts: the same text on each turn lets Python show it once.
        if self._kinds:
            text = f"{self._format_name} cannot carry {'; '.join(sorted(self._kinds))}"
            warnings.warn(text, ChatLedgerWarning, stacklevel=3)
