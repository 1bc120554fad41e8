"""Taking large base64 out of a message, and putting it back exactly as it was spelled.

What is left says where its media belongs, so it can be stored, copied or appended as it is. A media
part names its bytes in `media_id`. Any other place is listed under `NOTE` in the `extras` of the
part, call or message that holds it, by our own field names and by numbers, never by a user's text.
"""

import base64
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, TypeAdapter

from chatledger.errors import InvalidInputError
from chatledger.models.encoded import FILE_START
from chatledger.models.messages import (
    NOTE,
    ChatMessage,
    Int64,
    MediaId,
    MediaPart,
    Message,
    _pieces,
    _refers,
    checked,
    trusted,
)

M = TypeVar("M", Message, ChatMessage)
V = TypeVar("V", bound=BaseModel)
SHORTEST = 16 * 1024  # Characters of base64. Anything shorter stays where it is.

_URL_SAFE, _UNPADDED = 1, 2
_RUN = re.compile(rf"(?<![\w+/-])[\w+/-]{{{SHORTEST},}}={{0,2}}", re.ASCII)
# A tool's text may be long for any reason. It holds media only in a data URL, or where it starts as
# a PNG, JPEG, GIF, RIFF or PDF file does.
_FILE_RUN = re.compile(rf"(?:(?<=;base64,)|(?={FILE_START.pattern})){_RUN.pattern}", re.ASCII)
_SEALED = re.compile("signature|encrypted", re.IGNORECASE)  # Keys of base64 that is no media.
_ANYWHERE = dict.fromkeys(("data", "url", "extras"), _RUN)
_IN_A_RESULT = _ANYWHERE | dict.fromkeys(("content", "text"), _FILE_RUN)


class Media(bytes):
    """A file's bytes, with their `mime_type`."""

    mime_type = "application/octet-stream"


class Reference(NamedTuple):
    """Media that belongs at `offset` in a string. `path` leads there from `field`."""

    media_id: MediaId
    size: Int64
    spelling: Int64 = 0
    field: str = "data"
    path: tuple[Int64, ...] = ()  # A key of an object is given by its rank among the sorted keys.
    offset: Int64 = 0


_NOTED = TypeAdapter(list[Reference])


def references(message: Message | ChatMessage) -> list[Reference]:
    """The media that a message names but does not hold."""
    return [found for piece in _pieces(message) for found in references_in(piece)]


def detach(message: M, keep: Callable[[bytes], str]) -> M:
    """The message without its large media. `keep` takes the bytes and gives their id."""
    patterns = _IN_A_RESULT if message.role == "tool" else _ANYWHERE
    return _mapped(message, lambda piece: _detached(piece, patterns, keep))


def attach(message: M, spelled: Callable[[str, int], str]) -> M:
    """The message with its media. `spelled` gives the base64 for an id and a spelling."""
    return _mapped(message, lambda piece: _attached(piece, spelled))


def with_sizes(message: M, sizes: dict[str, int]) -> M:
    """The message with the true `size` in each part that was given by its `media_id`."""

    def sized(piece: V) -> V:
        media_id = vars(piece).get("media_id")
        return _changed(piece, {"size": sizes[media_id]}) if media_id else piece

    return _mapped(message, sized)


def spell(data: bytes, spelling: int) -> str:
    text = base64.b64encode(data, b"-_" if spelling & _URL_SAFE else None).decode()
    return text.rstrip("=") if spelling & _UNPADDED else text


def _read(run: str) -> tuple[bytes, int] | None:
    """The bytes and the spelling, if `spell` gives this very text back for them."""
    spelling = _URL_SAFE * ("-" in run or "_" in run) + _UNPADDED * bool(len(run) % 4)
    try:
        data = base64.urlsafe_b64decode(run + "=" * (-len(run) % 4))  # Takes both alphabets.
    except ValueError:
        return None
    return (data, spelling) if spell(data, spelling) == run else None


def references_in(piece: BaseModel) -> list[Reference]:
    fields = vars(piece)
    noted = checked(_NOTED, fields["extras"][NOTE], NOTE) if NOTE in fields["extras"] else []
    if fields.get("media_id") and all(found.field != "data" for found in noted):
        noted.append(Reference(fields["media_id"], fields["size"]))
    return noted


def _changed(piece: V, changes: dict[str, Any]) -> V:
    return trusted(type(piece), vars(piece) | changes) if changes else piece


def _mapped(message: M, change: Callable[[Any], Any]) -> M:
    """`message` itself if `change` leaves it and all its pieces alone, or else a copy."""
    changes = {}
    for name in ("parts", "tool_calls"):
        pieces = list(map(change, vars(message)[name]))
        if any(new is not old for new, old in zip(pieces, vars(message)[name], strict=True)):
            changes[name] = pieces
    changed: M = change(message)
    return _changed(changed, changes)


def _detached(piece: V, patterns: dict[str, re.Pattern[str]], keep: Callable[[bytes], str]) -> V:
    if _refers(piece):
        return piece
    fields = vars(piece)
    changes: dict[str, Any] = {}
    noted: list[Reference] = []
    for field, pattern in patterns.items():
        for path, text in _long_strings(fields.get(field), ()):
            rest, cuts = _cut(text, pattern, keep)
            noted += (cut._replace(field=field, path=path) for cut in cuts)
            if cuts:
                changes[field] = _put(changes.get(field, fields[field]), path, rest)
    if isinstance(piece, MediaPart) and changes.get("data") == "" and noted[0].field == "data":
        changes |= {"media_id": noted[0].media_id, "size": noted[0].size}
        if not noted[0].spelling and all(other.field != "data" for other in noted[1:]):
            del noted[0]
    if noted:
        listed = [[*found[:4], list(found.path), found.offset] for found in noted]
        changes["extras"] = {**changes.get("extras", fields["extras"]), NOTE: listed}
    return _changed(piece, changes)


def _cut(
    text: str, pattern: re.Pattern[str], keep: Callable[[bytes], str]
) -> tuple[str, list[Reference]]:
    """What is left of `text`, and each cut with its offset in that."""
    rest: list[str] = []
    cuts = []
    end = offset = 0
    for run in pattern.finditer(text):
        if read := _read(run[0]):
            rest.append(text[end : run.start()])
            end, offset = run.end(), offset + len(rest[-1])
            cuts.append(Reference(keep(read[0]), len(read[0]), read[1], offset=offset))
    return "".join([*rest, text[end:]]), cuts


def _attached(piece: V, spelled: Callable[[str, int], str]) -> V:
    if not _refers(piece):
        return piece
    fields = vars(piece).copy()
    fields["extras"] = {name: value for name, value in fields["extras"].items() if name != NOTE}
    if "media_id" in fields:
        fields |= {"media_id": "", "size": 0}
    for found in reversed(references_in(piece)):  # From the end, so that each offset still holds.
        text = _get(fields.get(found.field) if found.field in _IN_A_RESULT else None, found.path)
        media = spelled(found.media_id, found.spelling)
        whole = text[: found.offset] + media + text[found.offset :]
        fields[found.field] = _put(fields[found.field], found.path, whole)
    return trusted(type(piece), fields)


def _slots(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return sorted(value)
    return list(range(len(value))) if isinstance(value, list) else []


def _long_strings(value: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], str]]:
    if isinstance(value, str):
        if len(value) >= SHORTEST:
            yield path, value
    elif value:
        for rank, slot in enumerate(_slots(value)):
            if not _SEALED.search(str(slot)):
                yield from _long_strings(value[slot], (*path, rank))


def _get(value: Any, path: tuple[int, ...]) -> str:
    for rank in path:
        slots = _slots(value)
        value = value[slots[rank]] if rank < len(slots) else None
    if not isinstance(value, str):
        raise InvalidInputError(
            f"{NOTE}: the place of some media is gone; load the media before changing what holds it"
        )
    return value


def _put(value: Any, path: tuple[int, ...], text: str) -> Any:
    """A copy of `value` with `text` at `path`."""
    if not path:
        return text
    slot, copy = _slots(value)[path[0]], value.copy()
    copy[slot] = _put(value[slot], path[1:], text)
    return copy
