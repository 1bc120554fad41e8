"""The History File: one conversation as JSON, in turns of a prompt and its answer.

A file and a session each hold things that the other has no field for. What only a session knows
travels under the file's `chatledger` key, with the names that it has on `Message`. What only a file
says is kept as a *remainder* in `extras["history"]`. Together they make both round trips exact.

A session changes after an import, so a remainder can go out of date: an id is now taken, a prompt
is now answered. *Settling* reduces it to what applies in its present place. Export settles what is
stored; import settles all that the file says. Both therefore agree on the result.

Readers raise `ValueError`, which `decode` places in the file.
"""

import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_serializer,
)

from chatledger.context import SubAgent
from chatledger.errors import FormatError, LimitError
from chatledger.formats.shared.wire import Json, child, dicts
from chatledger.models import ChatMessage, Message, Session, ToolCall, Usage
from chatledger.models.messages import (
    MAX_INT64,
    PART_TYPES,
    Text,
    Value,
    describe,
    without_pending_approvals,
)
from chatledger.transfer.conversations import MAX_MESSAGES, YEAR_5000, check_messages, warn
from chatledger.transfer.unread import unread_words

VERSION = 1
KEY = "chatledger"
_MAX_SECONDS = MAX_INT64 // 1000


def _number(value: object) -> object:
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    raise ValueError("expected a number")


def _seconds(value: float) -> float:
    if not 0 <= value <= _MAX_SECONDS:
        raise ValueError(f"expected Unix seconds, from 0 to {_MAX_SECONDS}")
    return value


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


_Code = Annotated[int | float, BeforeValidator(_number)]
_Seconds = Annotated[_Code, AfterValidator(_seconds)]
_Id = Annotated[int, Field(strict=True), BeforeValidator(_whole)]
_Count = Annotated[int, Field(strict=True, ge=0, le=MAX_INT64), BeforeValidator(_whole)]


class Level(BaseModel):
    """An object of the file. Unknown fields stay in it, and absent ones stay out."""

    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    @model_serializer
    def _as_in_the_file(self) -> Json:
        return present_fields(self)


def present_fields(level: Level) -> Json:
    """The fields that the file has, without copying their values."""
    present = level.model_fields_set
    known = {name: value for name, value in vars(level).items() if name in present}
    return known | (level.model_extra or {})


class Prompt(Level):
    """The client's input."""

    role: _Code | None = None
    reasoning: _Code | None = None
    flags: _Code | None = None
    id: _Id | None = None
    timestamp: _Seconds | None = None
    maxTokens: _Code | None = None
    inputTokens: _Count | None = None
    content: Text


class Response(Level):
    """The model's final answer."""

    role: _Code | None = None
    flags: _Code | None = None
    messageId: _Id | None = None
    status: _Code | None = None
    elapsed: _Code | None = None
    timestamp: _Seconds | None = None
    outputTokens: _Count | None = None
    model: Text | None = None
    content: Text


class Turn(Level):
    """A prompt, and its answer if it got one."""

    message: Prompt
    response: Response | None = None


class HistoryFile(Level):
    """A History File. `messages` holds turns, and `model_dump()` gives the file's JSON value."""

    version: Annotated[int, Field(strict=True, ge=VERSION, le=MAX_INT64), BeforeValidator(_whole)]
    provider: _Code | None = None
    created: _Seconds | None = None
    messages: list[Turn]
    messageCount: _Id | None = None
    model: Text | None = None

    def to_json(self) -> str:
        """The text of the file, to be saved as UTF-8."""
        return "".join(spelled(self))


def spelled(file: HistoryFile) -> Iterator[str]:
    """The text of a file in small pieces, none larger than one of its values."""
    yield from json.JSONEncoder(ensure_ascii=False, indent=2).iterencode(file.model_dump())
    yield "\n"


def milliseconds(seconds: float | None, millis: int | None = None) -> int:
    """A message's time. Never 0, which the store would replace with the present time."""
    whole, fraction = divmod(seconds or 0, 1)
    if millis is None:
        millis = min(999, round(fraction * 1000))
    return max(1, int(whole) * 1000 + millis)


# The entry of `extras` for fields that a later chatledger wrote and this one does not know.
_UNKNOWN = "history_unknown"

# Only what is listed can enter or leave by a file: never an owner, key, id or metadata.
_WHOLE = {
    *ChatMessage.model_fields.keys() - {"usage"},
    *Usage.model_fields,
    *("status", "is_summary", "usage_stale", "created_at", "compacted_at"),
}
_PROMPT_DETAILS = _WHOLE - {"role", "created_at"} | {"millis"}
_DETAILS = {
    "user": _PROMPT_DETAILS,
    "assistant": _PROMPT_DETAILS - {"model", "prompt_tokens", "completion_tokens"},
}
_CALL_FIELDS = set(ToolCall.model_fields)
_PART_FIELDS = {part.model_fields["type"].default: set(part.model_fields) for part in PART_TYPES}
_DETAIL_PART_FIELDS = _PART_FIELDS | {"text": _PART_FIELDS["text"] - {"text"} | {"lines"}}


def write_whole(message: Message) -> Json:
    """A message that is neither the prompt nor the answer of a turn."""
    return _each_piece(_dump(message, _WHOLE), _WHOLE, _PART_FIELDS, _release)


def holding_sub_agents(items: Sequence[Message | SubAgent]) -> list[Message]:
    """The messages, each with the sub-agents behind it as `sub_agents`, for the file's readers.

    A file has no runs, so an import keeps that field as it keeps any that it does not know.
    """
    messages: list[Message] = []
    held: dict[int, list[Json]] = {}
    for item in items:
        if isinstance(item, Message):
            messages.append(item)
        else:
            agent = {"name": item.run.name, "call_id": item.run.call_id, "status": item.run.status}
            written = [write_whole(message) for message in holding_sub_agents(item.items)]
            held.setdefault(max(len(messages) - 1, 0), []).append(agent | {"messages": written})
    for index, agents in held.items():
        # A sub-agent that only handed its task on has no message to hold the next.
        messages = messages or [Message(role="assistant")]
        extras = messages[index].extras
        unknown = {_UNKNOWN: child(extras, _UNKNOWN) | {"sub_agents": agents}}
        messages[index] = messages[index].model_copy(update={"extras": extras | unknown})
    return messages


def read_whole(written: object) -> Message:
    """The inverse of `write_whole`."""
    message = Message.model_validate(_each_piece(as_object(written), _WHOLE, _PART_FIELDS, _hold))
    if not message.created_at:
        message.created_at = milliseconds(0)
    return message


def write_details(message: Message, timestamp: float | None) -> Json:
    """What the documented fields cannot say of a prompt or an answer. Its text is not repeated."""
    known = _DETAILS[message.role]
    details = _dump(message, known - {"content"})
    if max(message.created_at, milliseconds(0)) != milliseconds(timestamp):
        details["millis"] = message.created_at % 1000
    if message.parts and message.content:
        details["content"] = message.content == message.text or message.content
    texts = [part for part in details.get("parts", ()) if part["type"] == "text"]
    for part in texts:
        lines = part.pop("text", "").count("\n") + 1
        if part is not texts[-1]:
            part["lines"] = lines
    return _each_piece(details, known, _DETAIL_PART_FIELDS, _release)


def read_details(written: object, text: str, timestamp: float | None, **documented: Any) -> Message:
    """A prompt or an answer, from its details and what its documented fields say."""
    known = _DETAILS[documented["role"]]
    fields = _each_piece(as_object(written), known, _DETAIL_PART_FIELDS, _hold)
    millis = fields.pop("millis", None)
    if millis is not None and not (type(millis) is int and 0 <= millis < 1000):
        raise ValueError("millis: expected a whole number from 0 to 999")
    parts = fields.get("parts")
    if not (parts and isinstance(parts, list)):
        fields["content"] = text
    else:
        in_content = fields.get("content") is True
        if in_content:
            fields["content"] = text
        elif text and not any(map(_is_text, parts)):
            # Text was added by hand, and a model reads only the parts.
            parts.append({"type": "text"})
        fields["parts"] = _with_text(parts, text)
    created_at = milliseconds(timestamp, millis)
    return Message.model_validate(fields | documented | {"created_at": created_at})


def as_object(value: object) -> Json:
    """`value`, which must be a JSON object."""
    if not isinstance(value, dict):
        raise ValueError("expected an object")
    return value


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _with_text(parts: list[Any], text: str) -> list[Any]:
    """Deal the lines out to the text parts, so that any edit of `text` is what they join to."""
    lines = text.split("\n")
    texts = [part for part in parts if _is_text(part)]
    start = 0
    for part in texts:
        count = part.pop("lines", 1)
        if type(count) is not int or count < 1:
            raise ValueError("parts: lines: expected a whole number above 0")
        end = len(lines) if part is texts[-1] else start + count
        if start < len(lines):
            part["text"] = "\n".join(lines[start:end])
        start = end
    return [part for part in parts if not _is_text(part) or "text" in part]


def _dump(message: Message, names: set[str]) -> Json:
    fields = message.model_dump(include=names, exclude_defaults=True)
    if message.total_tokens == min(message.prompt_tokens + message.completion_tokens, MAX_INT64):
        fields.pop("total_tokens", None)
    if message.cost is not None:  # As text, since readers of JSON make floats of numbers.
        fields["cost"] = format(message.cost, "f")
    if message.parts:
        pairs = zip(message.parts, fields["parts"], strict=True)
        fields["parts"] = [{"type": part.type, **dumped} for part, dumped in pairs]
    return fields


def _each_piece(
    message: Json,
    known: Set[str],
    part_fields: dict[str, set[str]],
    change: Callable[[Json, Set[str]], Json],
) -> Json:
    """A copy with `change` made to the message, its parts and its calls. Faults are passed on."""
    fields = change(message, known)
    if isinstance(parts := fields.get("parts"), list):
        fields["parts"] = [
            change(part, part_fields[kind])
            if isinstance(part, dict)
            and isinstance(kind := part.get("type"), str)
            and kind in part_fields
            else part
            for part in parts
        ]
    if isinstance(calls := fields.get("tool_calls"), list):
        fields["tool_calls"] = [
            change(call, _CALL_FIELDS) if isinstance(call, dict) else call for call in calls
        ]
    return fields


def _hold(piece: Json, known: Set[str]) -> Json:
    """Move unknown fields into `extras`."""
    fields = {name: value for name, value in piece.items() if name in known}
    unknown = {name: value for name, value in piece.items() if name not in known}
    if unknown and isinstance(extras := fields.get("extras", {}), dict):
        fields["extras"] = extras | {_UNKNOWN: unknown}
    return fields


def _release(piece: Json, known: Set[str]) -> Json:
    """The inverse of `_hold`."""
    extras = dict(piece.get("extras", ()))
    unknown = extras.pop(_UNKNOWN, None)
    if not (unknown and isinstance(unknown, dict) and known.isdisjoint(unknown)):
        return piece
    fields = piece | unknown | {"extras": extras}
    if not extras:
        del fields["extras"]
    return fields


EXTRA = "history"
ROOT_LISTS = ("before", "after")
TURN_LISTS = ("before", "between")

# The codes of the format's one published example.
_USER_ROLE, _MODEL_ROLE, _FINISHED = 1, 2, 1
_CODES = ("provider", "role", "reasoning", "flags", "id", "maxTokens", "status", "elapsed")


class Remainder(Value):
    """The remainder of the root, of a `message` with its turn, or of a `response`."""

    fields: dict[str, Any] = Field(default_factory=dict)
    absent: list[str] = Field(default_factory=list)
    # Of a prompt: its turn's unknown fields, how the turn said that it has no response, that an
    # earlier turn had the same id, and how many messages ahead of a first turn were its own.
    turn: dict[str, Any] = Field(default_factory=dict)
    unanswered: Literal["", "absent", "null"] = ""
    repeats_id: bool = False
    before: int = Field(default=0, ge=0)
    # Of the root: how many turns stood beside a `messageCount` that disagreed with them, and how
    # many messages came after the turns, all of which were removed by hand.
    turns: int = 0
    after: int = Field(default=0, ge=0)

    @classmethod
    def of(cls, level: Level, **more: Any) -> "Remainder":
        """All that an object of a file says, yet to be settled."""
        fields = present_fields(level)
        absent = [name for name in type(level).model_fields if name not in fields]
        return cls(fields=fields, absent=absent, **more)

    @classmethod
    def stored(cls, extras: Json, level: type[Level]) -> "Remainder":
        """The one in `extras`. A host may have put anything there; what is unsound is ignored."""
        if EXTRA not in extras:
            return cls()
        required = {"version": VERSION, "messages": [], "content": ""}
        try:
            stored = cls.model_validate(extras[EXTRA])
            level.model_validate(required | stored.fields)
        except ValidationError:
            return cls()
        return stored

    def documented(self, usual: Json) -> "Remainder":
        """Only the numeric codes, for a file that a strict reader can take."""
        codes = {name: self.fields.get(name) for name in _CODES if name in usual}
        return Remainder(fields={name: code for name, code in codes.items() if code is not None})

    def as_extras(self) -> Json:
        """The entry for `extras`, if there is anything to keep."""
        kept = {name: value for name, value in vars(self).items() if value}
        return {EXTRA: kept} if kept else {}

    def applied(self, usual: Json) -> Json:
        """The `usual` fields with this settled remainder."""
        return {name: usual[name] for name in usual if name not in self.absent} | self.fields


@dataclass
class Ids:
    """The ids of the turns so far. A turn without one of its own follows the highest."""

    taken: set[int] = field(default_factory=set)
    next: int = 1

    def take(self, given: int | None) -> int:
        """Note the id of the next turn, and return it."""
        taken = self.next if given is None else given
        self.taken.add(taken)
        self.next = max(self.next, taken + 1)
        return taken


def usual_root(session: Session, turns: int) -> Json:
    """What an export writes where there is no remainder. `created` and `messages` come apart."""
    return {
        "version": VERSION,
        "provider": session.provider,
        "messageCount": turns,
        "model": session.model,
    }


def usual_prompt(prompt: Message, answer: Message | None, ids: Ids) -> Json:
    """A turn's `message` where there is no remainder, without its text."""
    return {
        "role": _USER_ROLE,
        "reasoning": 0,
        "flags": 0,
        "id": ids.next,
        "timestamp": prompt.created_at // 1000,
        "maxTokens": 0,
        "inputTokens": answer.prompt_tokens if answer else 0,
    }


def usual_answer(answer: Message, prompt_id: int) -> Json:
    """A turn's `response` where there is no remainder, without its text."""
    return {
        "role": _MODEL_ROLE,
        "flags": 0,
        "messageId": prompt_id,
        "status": _FINISHED,
        "elapsed": 0,
        "timestamp": answer.created_at // 1000,
        "outputTokens": answer.completion_tokens,
        "model": answer.model,
    }


def settle_root(rest: Remainder, usual: Json) -> Remainder:
    """The remainder that applies to a root."""
    given = _unknown(rest.fields, ("created", "messages"), ROOT_LISTS)
    if rest.turns != usual["messageCount"] and given.get("messageCount") is not None:
        del given["messageCount"]
    absent = [name for name in rest.absent if name != "version"]
    settled = _differences(given, absent, usual, ("provider", "model"))
    if settled["fields"].get("messageCount") is not None:
        settled["turns"] = rest.turns
    return Remainder(**settled, after=0 if usual["messageCount"] else rest.after)


def settle_prompt(rest: Remainder, usual: Json, ids: Ids, answered: bool, ahead: int) -> Remainder:
    """The remainder that applies to a prompt; `ahead` counts the messages before a first turn."""
    given = _unknown(rest.fields, ("content",))
    if given.get("id") in ids.taken and not rest.repeats_id:
        del given["id"]
    columns = ("timestamp", "inputTokens") if answered else ("timestamp",)
    return Remainder(
        **_differences(given, rest.absent, usual, columns),
        turn=_unknown(rest.turn, ("message", "response"), TURN_LISTS),
        unanswered="" if answered else rest.unanswered,
        repeats_id=given.get("id") in ids.taken,
        before=min(rest.before, ahead),
    )


def settle_answer(rest: Remainder, usual: Json) -> Remainder:
    """The remainder that applies to an answer."""
    given = _unknown(rest.fields, ("content",))
    columns = ("timestamp", "outputTokens", "model")
    return Remainder(**_differences(given, rest.absent, usual, columns))


def column_value(value: Any) -> Any:
    """What a column holds of a field: text, or a whole number in its range. Empty is 0."""
    if isinstance(value, str):
        return value or 0
    return int(value) if value and 0 < value <= MAX_INT64 else 0


def _differences(given: Json, absent: list[str], usual: Json, columns: Collection[str]) -> Json:
    def applies(name: str, value: Any) -> bool:
        # A column is the truth: the file's spelling of it lasts only while it says the same.
        return name not in columns or column_value(value) == column_value(usual[name])

    return {
        "fields": {
            name: value
            for name, value in given.items()
            if name not in usual or (value != usual[name] and applies(name, value))
        },
        "absent": [n for n in usual if n in absent and n not in given and applies(n, None)],
    }


def _unknown(level: Json, apart: Collection[str], lists: Collection[str] = ()) -> Json:
    """`level` without the fields that are written `apart`, or our key's own `lists`."""
    rest = {name: value for name, value in level.items() if name != KEY and name not in apart}
    if lists and isinstance(ours := level.get(KEY), dict):
        unknown = {name: value for name, value in ours.items() if name not in lists}
        if unknown:
            rest[KEY] = unknown
    return rest


_EXPECTED = {
    "missing": "expected this field, but it is missing",
    "model_type": "expected an object",
    "model_attributes_type": "expected an object",
    "dict_type": "expected an object",
}


def decode(
    document: object, name: str, most_messages: int = MAX_MESSAGES
) -> tuple[Session, list[Message]]:
    """The session in a file's JSON value, and its messages, oldest first.

    `name` stands for the file in a `FormatError` and in warnings.
    """
    try:
        if not isinstance(document, dict):
            raise FormatError("not a History File: expected an object with version and messages")
        check_messages(_count(document), most_messages)
        with _at():
            file = HistoryFile.model_validate(document)
            messages, after = _read_embedded(file, "before"), _read_embedded(file, "after")
            session = _read_session(file, len(after))
        ids = Ids()
        for number, turn in enumerate(file.messages, 1):
            with _at(f"turn {number}"):
                messages += _read_turn(turn, ids, len(messages) if number == 1 else None)
    except (FormatError, LimitError) as error:
        kind, problem = type(error), str(error)
    else:
        for oddity in _oddities(file):
            warn(f"{name}: {oddity}")
        messages += after
        for message in messages:
            if message.tool_calls:  # The run that waited for them is not in the file.
                message.tool_calls = without_pending_approvals(message.tool_calls)
        return session, messages
    # Raised out here so that the error holds no reference to the file's text.
    raise kind(f"{name}: {problem}")


def _count(document: Json) -> int:
    """How many messages a file has, before any is built."""
    turns = dicts(document.get("messages"))
    lists = (
        child(level, KEY).get(name)
        for level in (document, *turns)
        for name in {*ROOT_LISTS, *TURN_LISTS}
    )
    return sum(map(len, map(dicts, lists))) + sum(1 + bool(turn.get("response")) for turn in turns)


@contextmanager
def _at(*place: str) -> Iterator[None]:
    """Turn a fault into a `FormatError` that begins with its place in the file."""
    try:
        yield
    except ValidationError as error:
        raise FormatError(": ".join([*place, _explain(error)])) from None
    except (ValueError, FormatError) as error:
        raise FormatError(": ".join([*place, str(error)])) from None


def _explain(error: ValidationError) -> str:
    fault = error.errors(include_input=False, include_url=False)[0]
    path = fault["loc"]
    problem = describe(error).removeprefix(".".join(map(str, path))).removeprefix(": ")
    problem = _EXPECTED.get(fault["type"], problem.replace("Input should be", "expected"))
    place = []
    if path[:1] == ("messages",) and len(path) > 1:
        place, path = [f"turn {int(path[1]) + 1}"], path[2:]
    if path:
        place.append(".".join(map(str, path)))
    return ": ".join([*place, problem])


def _read_session(file: HistoryFile, after: int) -> Session:
    session = Session(
        provider=column_value(file.provider),
        model=file.model or "",
        created_at=int((file.created or 0) * 1000),
    )
    turns = len(file.messages)
    rest = settle_root(Remainder.of(file, turns=turns, after=after), usual_root(session, turns))
    session.extras = rest.as_extras()
    return session


def _read_embedded(level: Level, name: str) -> list[Message]:
    with _at(KEY):
        written = as_object(present_fields(level).get(KEY, {})).get(name, [])
        if not isinstance(written, list):
            raise ValueError(f"{name}: expected a list")
    messages = []
    for index, message in enumerate(written):
        with _at(f"{KEY}.{name}.{index}"):
            messages.append(read_whole(message))
    return messages


def _read_turn(turn: Turn, ids: Ids, leading: int | None) -> list[Message]:
    """A turn's messages. For the first turn, `leading` counts those of the root ahead of it."""
    asked, response = turn.message, turn.response
    before, between = _read_embedded(turn, "before"), _read_embedded(turn, "between")
    prompt = _read_side("message", asked, role="user")
    answer = None
    if response:
        answer = _read_side(
            "response",
            response,
            role="assistant",
            model=response.model or "",
            prompt_tokens=asked.inputTokens or 0,
            completion_tokens=response.outputTokens or 0,
        )
    said = Remainder.of(
        asked,
        turn=present_fields(turn),
        unanswered="null" if "response" in turn.model_fields_set else "absent",
        repeats_id=True,
        before=len(before),
    )
    settle = partial(
        settle_prompt,
        usual=usual_prompt(prompt, answer, ids),
        ids=ids,
        answered=answer is not None,
        ahead=0 if leading is None else leading + len(before),
    )
    _keep(prompt, said, Prompt, settle)
    prompt_id = ids.take(asked.id)
    if not (response and answer):
        return [*before, prompt, *between]
    settle = partial(settle_answer, usual=usual_answer(answer, prompt_id))
    _keep(answer, Remainder.of(response), Response, settle)
    return [*before, prompt, *between, answer]


def _read_side(name: str, side: Prompt | Response, **documented: object) -> Message:
    with _at(f"{name}.{KEY}"):
        details = present_fields(side).get(KEY, {})
        return read_details(details, side.content, side.timestamp, **documented)


def _keep(
    message: Message, said: Remainder, level: type[Level], settle: Callable[[Remainder], Remainder]
) -> None:
    """Give `message` its remainder. An embedded one stands, unless the file was edited since."""
    found = settle(said)
    if EXTRA in message.extras and settle(Remainder.stored(message.extras, level)) == found:
        return
    others = {name: value for name, value in message.extras.items() if name != EXTRA}
    if EXTRA in message.extras or found.as_extras():
        message.extras = others | found.as_extras()


def _oddities(file: HistoryFile) -> Iterator[str]:
    if file.version > VERSION:
        yield f"version {file.version} is newer than version {VERSION}; unknown fields are kept"
    if file.messageCount not in (None, len(file.messages)):
        yield f"messageCount is {file.messageCount}, but the turns number {len(file.messages)}"
    times = [("created", file.created)] + [
        (f"turn {number}: {name}.timestamp", side.timestamp)
        for number, turn in enumerate(file.messages, 1)
        for name, side in (("message", turn.message), ("response", turn.response))
        if side
    ]
    if late := next((place for place, seconds in times if (seconds or 0) > YEAR_5000), None):
        yield f"{late} is after the year 5000; expected Unix seconds, not milliseconds"
    strays = [
        f"turn {number}: response.messageId is {answers}, but message.id is {turn.message.id}"
        for number, turn in enumerate(file.messages, 1)
        if turn.response and turn.message.id is not None
        if (answers := turn.response.messageId) not in (None, turn.message.id)
    ]
    if strays:
        yield strays[0] + (f" ({len(strays)} turns disagree in all)" if len(strays) > 1 else "")
    levels = [("", file)] + [
        (f"turn {number}: {name}", level)
        for number, turn in enumerate(file.messages, 1)
        for name, level in (("", turn), ("message.", turn.message), ("response.", turn.response))
        if level and level.model_extra
    ]
    unread = (at + key for at, level in levels for key in unread_words(level.model_extra or {}, ()))
    if place := next(unread, None):
        yield f"{place} is no field of the format; it is kept, but not read as a message's text"


@dataclass
class _Turn:
    before: list[Message]
    prompt: Message
    between: list[Message]
    answer: Message | None


def encode(
    session: Session, messages: Sequence[Message], *, created: int, plain: bool = False
) -> HistoryFile:
    """The file of `messages`, oldest first, made at `created` (Unix seconds).

    With `plain` it has only documented fields: each prompt that was answered, and its answer.
    """
    turns, after = _group([message for message in messages if not message.deleted_at])
    if plain:
        turns = [turn for turn in turns if turn.answer]
    ids = Ids()
    written = [_write_turn(turn, ids, plain, first=turn is turns[0]) for turn in turns]

    usual = usual_root(session, len(turns))
    stored = Remainder.stored(session.extras, HistoryFile)
    rest = settle_root(stored.documented(usual) if plain else stored, usual)
    root = rest.applied(usual)
    if turns:
        # What leads the session belongs to the root, so it outlives the removal of turn 1.
        before, _ = _split(turns[0].before, len(written[0].get(KEY, {}).get("before", ())))
    else:
        before, after = _split(after, rest.after)
    if not plain:
        _embed(root, before=before, after=after)
    return HistoryFile.model_validate(root | {"created": created, "messages": written})


def _group(messages: list[Message]) -> tuple[list[_Turn], list[Message]]:
    """The turns, and the messages after the last. Every message is in exactly one place."""
    starts = [i for i, row in enumerate(messages) if row.role == "user" and not row.is_summary]
    turns, placed = [], 0
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        before, prompt = messages[placed:start], messages[start]
        answer = next((i for i in range(end - 1, start, -1) if _can_answer(messages[i])), None)
        if answer is not None:
            turns.append(_Turn(before, prompt, messages[start + 1 : answer], messages[answer]))
            placed = answer + 1
        elif Remainder.stored(prompt.extras, Prompt).unanswered:
            turns.append(_Turn(before, prompt, [], None))
            placed = start + 1
    return turns, messages[placed:]


def _can_answer(message: Message) -> bool:
    """Words beside a tool call count: where a run ends there, they are all that its user got."""
    if message.role != "assistant" or message.is_summary:
        return False
    return bool(message.text) or not message.tool_calls


def _split(messages: list[Message], last: int) -> tuple[list[Message], list[Message]]:
    cut = max(0, len(messages) - last)
    return messages[:cut], messages[cut:]


def _write_turn(turn: _Turn, ids: Ids, plain: bool, first: bool) -> Json:
    usual = usual_prompt(turn.prompt, turn.answer, ids)
    stored = Remainder.stored(turn.prompt.extras, Prompt)
    rest = settle_prompt(
        stored.documented(usual) if plain else stored,
        usual,
        ids,
        answered=turn.answer is not None,
        ahead=len(turn.before) if first else 0,
    )
    written: Json = {"message": _write_side(turn.prompt, usual, rest, plain), **rest.turn}
    prompt_id = ids.take(written["message"].get("id"))
    if turn.answer:
        usual = usual_answer(turn.answer, prompt_id)
        stored = Remainder.stored(turn.answer.extras, Response)
        settled = settle_answer(stored.documented(usual) if plain else stored, usual)
        written["response"] = _write_side(turn.answer, usual, settled, plain)
    elif rest.unanswered == "null":
        written["response"] = None
    if not plain:
        before = _split(turn.before, rest.before)[1] if first else turn.before
        _embed(written, before=before, between=turn.between)
    return written


def _write_side(message: Message, usual: Json, rest: Remainder, plain: bool) -> Json:
    side: Json = rest.applied(usual) | {"content": message.text}
    if plain:
        return side
    if EXTRA in message.extras and rest.as_extras() == {EXTRA: message.extras[EXTRA]}:
        # An import will find this remainder again. Only one that is out of date is embedded.
        others = {name: value for name, value in message.extras.items() if name != EXTRA}
        message = message.model_copy(update={"extras": others})
    if details := write_details(message, side.get("timestamp")):
        side[KEY] = details
    return side


def _embed(level: Json, **lists: list[Message]) -> None:
    for name, messages in lists.items():
        if messages:
            level[KEY] = level.get(KEY, {}) | {name: list(map(write_whole, messages))}
