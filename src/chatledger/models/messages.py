"""A message as a model sees it and as a stored row, with its parts, calls and field types.

Whatever passes these types fits all three databases. `extras` on a message, part or call holds,
under a format's name, only what that format needs beyond the typed fields to write it back
exactly. Everyone else learns from it only through the properties here (see `facts`).
"""

import math
import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from decimal import Context, Decimal
from operator import itemgetter, not_
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import core_schema, from_json

from chatledger.errors import InvalidInputError
from chatledger.models.facts import dig, told

MAX_INT64 = 2**63 - 1
MAX_KEY_LENGTH = 255
MAX_JSON_DEPTH = 100
COST_PLACES = 27
EXACT = Context(prec=100)  # For sums of costs, which the default context would round.
_MAX_JSON_INTEGER = 10**4000  # Python refuses to print integers much longer than this.

T = TypeVar("T")


def well_formed(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot hold, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _exact(name: str) -> str:
    # Mending a name could make two owners one, so an odd one is refused instead.
    if len(name) > MAX_KEY_LENGTH or "\0" in name or well_formed(name) != name:
        raise ValueError(f"must be at most {MAX_KEY_LENGTH} characters, without NUL or surrogates")
    return name


def json_copy(value: Any, depth: int = 0) -> Any:
    if isinstance(value, str):
        return well_formed(value)
    if depth > MAX_JSON_DEPTH:
        raise ValueError(f"JSON is nested more than {MAX_JSON_DEPTH} deep")
    if isinstance(value, dict):
        if not value:
            return {}
        if not all(isinstance(name, str) for name in value):
            raise ValueError("JSON keys must be strings")
        return {well_formed(name): json_copy(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_copy(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("JSON cannot hold NaN or infinity")
    if isinstance(value, int) and abs(value) > _MAX_JSON_INTEGER:
        raise ValueError("JSON integers may have at most 4000 digits")
    if value is None or isinstance(value, int | float):
        return value
    raise ValueError(f"JSON cannot hold a value of type {type(value).__name__}")


def _storable(amount: Decimal) -> Decimal:
    return amount if amount == (kept := round_cost(amount)) else kept


def round_cost(amount: Decimal) -> Decimal:
    """`amount` with exactly `COST_PLACES` decimals, whatever the host's decimal context says."""
    return EXACT.quantize(amount, Decimal(f"1e-{COST_PLACES}")).copy_abs()


def _text_schema(*_: object) -> core_schema.CoreSchema:
    # A length check makes pydantic read the text as UTF-8, so only ill-formed text calls Python.
    mended = core_schema.no_info_after_validator_function(
        well_formed, core_schema.str_schema(strict=True)
    )
    return core_schema.union_schema(
        [core_schema.str_schema(strict=True, min_length=0), mended],
        mode="left_to_right",
        custom_error_type="string_type",
        serialization=core_schema.simple_ser_schema("str"),
    )


Text = Annotated[str, GetPydanticSchema(_text_schema, lambda *_: {"type": "string"})]
Owner = Annotated[str, Field(strict=True), AfterValidator(_exact)]
Key = Annotated[str, Field(strict=True, min_length=1), AfterValidator(_exact)]
Int64 = Annotated[int, Field(strict=True, ge=0, le=MAX_INT64)]
Dollars = Annotated[Decimal, Field(ge=0, lt=10**12), AfterValidator(_storable)]
JsonObject = Annotated[dict[str, Any], AfterValidator(json_copy)]


class Value(BaseModel):
    """The base of all values: typos are refused, and errors never quote the input."""

    model_config = ConfigDict(
        extra="forbid",
        hide_input_in_errors=True,
        revalidate_instances="always",
        validate_assignment=True,
    )


def describe(error: ValidationError) -> str:
    """The first fault as one line that names the field and quotes no input."""
    fault = error.errors(include_input=False, include_url=False)[0]
    problem = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "union_tag_invalid":
        problem = f"type should be one of {fault['ctx']['expected_tags']}"
    place = ".".join(map(str, fault["loc"]))
    return f"{place}: {problem}" if place else problem


def checked(adapter: TypeAdapter[T], value: object, name: str) -> T:
    """Validate a caller's argument, or raise `InvalidInputError` under its name."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        problem = describe(error)
    raise InvalidInputError(f"{name}: {problem}")


V = TypeVar("V", bound=BaseModel)

_new, _set = object.__new__, object.__setattr__
_ALL_FIELDS: dict[type, set[str]] = {}


def trusted(kind: type[V], fields: dict[str, Any], **state: Any) -> V:
    """A `kind` that takes `fields`, which must name all its fields, as they are.

    It sets what unpickling sets, several times quicker than `model_construct` does. `state`
    has pydantic's other attributes, such as `__pydantic_extra__`, where they are not the usual.
    """
    given = _ALL_FIELDS.get(kind) or _ALL_FIELDS.setdefault(kind, set(fields))
    value = _new(kind)
    _set(value, "__dict__", fields)
    _set(value, "__pydantic_fields_set__", given.copy())
    _set(value, "__pydantic_extra__", None)
    _set(value, "__pydantic_private__", None)
    for name in state:
        _set(value, name, state[name])
    return value


ATOMS = {str, int, float, bool, bytes, Decimal, type(None)}


def copied(value: Any) -> Any:
    """A deep copy. For JSON and for our own values it is several times quicker than `deepcopy`."""
    kind = type(value)
    if kind is not dict and kind is not list:
        return trusted(kind, copied(value.__dict__)) if Value in kind.__mro__ else deepcopy(value)
    twin = value.copy()
    for place, item in value.items() if kind is dict else enumerate(value):
        if (inner := type(item)) not in ATOMS:
            is_empty = (inner is dict or inner is list) and not item
            twin[place] = inner() if is_empty else copied(item)
    return twin


MEDIA_ID = re.compile("[0-9a-f]{64}")
MediaId = Annotated[str, Field(strict=True, pattern=f"^({MEDIA_ID.pattern})?$")]


class _Piece(Value):
    extras: JsonObject = Field(default_factory=dict)


class _Part(_Piece):
    @property
    def is_summary(self) -> bool:
        """Whether this is a provider's or a framework's own summary of all that came before it."""
        return isinstance(self, OpaquePart) and sums_up(self.data)

    @property
    def cache_marks(self) -> dict[str, Any]:
        """The `extras` that whatever stands in for this part needs, to keep a prompt cache."""
        return told("cache_marks", self) or {}


def sums_up(block: Any) -> bool:
    """Whether a block is a "compaction". One that failed has no content, and stands for nothing."""
    kind = dig(block, "type") or dig(block, "part_kind")
    return kind == "compaction" and bool(block.get("content") or block.get("encrypted_content"))


class MediaPart(_Part):
    """Holds base64 in `data`, or names stored bytes by `media_id`. `size` is how many they are."""

    type: str
    data: Text = ""
    media_id: MediaId = Field(default="", exclude_if=not_)
    size: Int64 = Field(default=0, exclude_if=not_)

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.data and self.media_id:
            raise ValueError("give `data` or `media_id`, not both")
        return self


class TextPart(_Part):
    """Visible text."""

    type: Literal["text"] = "text"
    text: Text = ""

    @property
    def is_cited(self) -> bool:
        """Whether its provider cut this out of the text around it, only to cite a source for it."""
        return bool(self.extras and told("is_cited", self))


class ImageUrlPart(_Part):
    """An image that the provider fetches."""

    type: Literal["image_url"] = "image_url"
    url: Text
    detail: Text = ""


class ImagePart(MediaPart):
    """An image held as base64, or named by `media_id`."""

    type: Literal["image"] = "image"
    mime_type: Text
    detail: Text = ""


class AudioPart(MediaPart):
    """Sound, held as base64 or given by URL."""

    type: Literal["audio"] = "audio"
    url: Text = ""
    mime_type: Text = ""


class FilePart(MediaPart):
    """A document or video: base64, a URL, the id of an upload to `provider`, or only a name."""

    type: Literal["file"] = "file"
    url: Text = ""
    file_id: Text = ""
    provider: Text = ""
    mime_type: Text = ""
    filename: Text = ""


class ReasoningPart(_Part):
    """A model's reasoning. The `signature` is valid only in the format that `provider` names."""

    type: Literal["reasoning"] = "reasoning"
    text: Text = ""
    signature: Text = ""
    provider: Text = ""


class OpaquePart(_Part):
    """A block that only the format named by `provider` understands, kept whole."""

    type: Literal["opaque"] = "opaque"
    provider: Text
    data: JsonObject


ContentPart = Annotated[
    TextPart | ImageUrlPart | ImagePart | AudioPart | FilePart | ReasoningPart | OpaquePart,
    Field(discriminator="type"),
]
PART_TYPES: tuple[type[Value], ...] = get_args(get_args(ContentPart)[0])


# The stages of a call that needs a person's approval. It is "released" once it has been handed out.
Approval = Literal["", "requested", "approved", "released", "denied", "lapsed"]


class ToolCall(_Piece):
    """A model's request to run a tool. `arguments` is kept byte for byte, valid JSON or not."""

    id: Text = ""
    name: Text = ""
    arguments: Text = ""

    @property
    def is_async(self) -> bool:
        """Whether the conversation may go on before this call's result has come."""
        return bool(self.extras and told("is_async", self))

    @property
    def takes_free_text(self) -> bool:
        """Whether the tool is a custom or built-in one, whose input need not be a JSON object."""
        return bool(self.extras and told("takes_free_text", self))

    @property
    def approval(self) -> Approval:
        """How far the call's approval has come, or "" if none was requested."""
        stage: Approval = dig(self.extras, OWN, "approval")
        return stage if stage in get_args(Approval) else ""

    @property
    def approval_reason(self) -> str:
        """The reason that was given with the decision."""
        return reason if isinstance(reason := dig(self.extras, OWN, "reason"), str) else ""


def with_approval(call: ToolCall, stage: Approval, reason: str = "") -> ToolCall:
    noted = {"approval": stage, "reason": reason or call.approval_reason}
    return call.model_copy(update={"extras": call.extras | {OWN: noted}})


def without_pending_approvals(calls: list[ToolCall]) -> list[ToolCall]:
    pending = "requested", "approved"
    return [with_approval(call, "lapsed") if call.approval in pending else call for call in calls]


def json_object(text: str) -> dict[str, Any] | None:
    """The object that `text` spells in strict JSON, which has no NaN, or None."""
    try:
        value = json_copy(from_json(text.encode()))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def arguments_object(arguments: str) -> dict[str, Any]:
    """A call's arguments for whoever takes only an object. Other text is wrapped in one."""
    value = json_object(arguments or "{}")
    return {"arguments": arguments} if value is None else value


class Source(Value):
    """Something that a reply cites. `span` is where in its `text`, as a slice's start and stop.

    A document that was sent with the request has a `title`, if any, and no `url`.
    """

    url: Text = ""
    title: Text = ""
    span: tuple[Int64, Int64] | None = None


Role = Literal["system", "developer", "user", "assistant", "tool"]
Status = Literal["complete", "streaming", "interrupted"]
FinishReason = Literal["", "stop", "length", "tool_calls", "filtered", "other"]
# The finish reason that `stop_message` sets. A writer sets it only on a complete reply.
STOPPED: FinishReason = "other"
INSTRUCTION_ROLES = ("system", "developer")
OWN = (
    "chatledger"  # The entry of a message's `extras` that belongs to no format, and is never sent.
)


def passages(pieces: Iterable[T]) -> list[list[T]]:
    """The pieces in runs: each alone, but for texts that only a citation parts."""
    runs: list[list[T]] = []
    for piece in pieces:
        last = runs[-1][-1] if runs else None
        if (
            isinstance(last, TextPart)
            and isinstance(piece, TextPart)
            and (last.is_cited or piece.is_cited)
        ):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def visible_text(content: str, parts: list[ContentPart]) -> str:
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    if len(texts) > 1:
        lines = ([p.text for p in run if isinstance(p, TextPart)] for run in passages(parts))
        texts = ["".join(line) for line in lines if line]
    return "\n".join(texts) if texts else content


# The name of a tier or a tool. A breakdown outlives redaction, so it has no room for text.
WORD = re.compile("[a-z0-9_.-]{0,40}")
Word = Annotated[str, Field(strict=True, pattern=f"^{WORD.pattern}$")]


class ModelUsage(Value):
    """What another model, such as an advisor, used within a reply. The counts are as in `Usage`."""

    model: Annotated[Text, Field(max_length=MAX_KEY_LENGTH)]
    prompt_tokens: Int64 = 0
    completion_tokens: Int64 = 0
    cached_tokens: Int64 = 0
    cache_write_tokens: Int64 = 0
    cache_write_1h_tokens: Int64 = 0


class Breakdown(Value):
    """What a call's price depends on, beyond its model and its token counts.

    `service_tier` ("flex", "priority", "batch"), `speed` ("fast") and `region` ("us") are the
    provider's words, and empty for the standard. `local` says that llama.cpp, Ollama or vLLM
    answered, and `several_requests` that the counts are sums, so that no prompt was that long.
    Each number of tokens is a share of a count in `Usage`, and `input_…` includes `cached_…`.
    `tools` counts the uses of the provider's own tools, such as "web_search". The tokens of
    `other_models` are in none of the call's counts, but are in its `cost`.
    """

    service_tier: Word = ""
    speed: Word = ""
    region: Word = ""
    local: bool = False
    several_requests: bool = False
    cache_write_1h_tokens: Int64 = 0
    input_audio_tokens: Int64 = 0
    input_image_tokens: Int64 = 0
    input_video_tokens: Int64 = 0
    cached_audio_tokens: Int64 = 0
    cached_image_tokens: Int64 = 0
    cached_video_tokens: Int64 = 0
    output_audio_tokens: Int64 = 0
    output_image_tokens: Int64 = 0
    output_video_tokens: Int64 = 0
    tools: dict[Word, Int64] = Field(default_factory=dict)
    other_models: list[ModelUsage] = Field(default_factory=list)


def _unless_empty(breakdown: Breakdown | None) -> Breakdown | None:
    return breakdown if breakdown and any(vars(breakdown).values()) else None


class _Counts(Value):
    prompt_tokens: Int64 = 0
    completion_tokens: Int64 = 0
    total_tokens: Int64 = 0
    cached_tokens: Int64 = 0
    reasoning_tokens: Int64 = 0
    cache_write_tokens: Int64 = 0
    cost: Dollars | None = None
    breakdown: Annotated[Breakdown | None, AfterValidator(_unless_empty)] = None

    @model_validator(mode="after")
    def _sum_unless_given(self) -> Self:
        if not self.total_tokens and (total := self.prompt_tokens + self.completion_tokens):
            self.__dict__["total_tokens"] = min(total, MAX_INT64)
        return self

    if not TYPE_CHECKING:  # Type checkers would take it for leave to assign any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            was_the_sum = self.total_tokens == self.prompt_tokens + self.completion_tokens
            super().__setattr__(name, value)
            if was_the_sum and name in ("prompt_tokens", "completion_tokens"):
                self.total_tokens = 0


class Usage(_Counts):
    """What one call used and cost.

    Prompt tokens include those read from and written to a cache; completion tokens include
    reasoning. `cost` is in US dollars, and None if it is not known. `breakdown` is None for text
    at the standard rate.
    """


TOKEN_COUNTS = tuple(name for name in Usage.model_fields if name.endswith("_tokens"))
_get_counts = itemgetter(*TOKEN_COUNTS)


def has_usage(fields: Mapping[str, Any]) -> bool:
    """Whether the fields of a `Usage` or a `Message` have a count or a cost, be that 0."""
    return fields["cost"] is not None or any(_get_counts(fields))


class _Body(Value):
    role: Role
    name: Text = ""
    content: Text = ""
    parts: list[ContentPart] = Field(default_factory=list)
    reasoning_content: Text = ""
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: Text = ""
    is_error: bool = False
    model: Text = ""
    finish_reason: FinishReason = ""
    extras: JsonObject = Field(default_factory=dict)

    @property
    def text(self) -> str:
        """The visible text: the text parts, or else `content`.

        Each part starts a line, unless only a citation parts it from the one before.
        """
        if not (self.parts or self.extras):
            return self.content
        return told("text", self) or visible_text(self.content, self.parts)

    @property
    def reasoning(self) -> str:
        """The readable reasoning: the reasoning parts, a line each, or `reasoning_content`."""
        texts = [part.text for part in self.parts if isinstance(part, ReasoningPart) and part.text]
        return "\n".join(texts) if texts else self.reasoning_content

    @property
    def sources(self) -> list[Source]:
        """What a reply cites, in the provider's order. A URL is the provider's word, unchecked."""
        kept = dig(self.extras, OWN, "sources")
        if not isinstance(kept, list):
            return told("sources", self) or []
        try:
            return [Source.model_validate(source) for source in kept]
        except ValidationError:  # An imported file's notes may have any shape.
            return []

    @property
    def error(self) -> str:
        """Why a reply was interrupted, in its provider's words. No format sends it on."""
        return error if isinstance(error := dig(self.extras, OWN, "error"), str) else ""

    @property
    def calls_to_run(self) -> list[ToolCall]:
        """The calls that were written to their end. Half a call may lack the filter of a delete."""
        if vars(self).get("status", "complete") != "complete":
            return []
        return self.tool_calls[:-1] if self.finish_reason == "length" else self.tool_calls

    @property
    def is_running(self) -> bool:
        """Whether a tool's result leaves its call open for more results."""
        return bool(self.extras and told("is_running", self))

    @property
    def lacks_call_id(self) -> bool:
        """Whether a result named only its tool. Its `tool_call_id` is then empty or made up."""
        return not self.tool_call_id or bool(self.extras and told("lacks_call_id", self))

    @property
    def holds_summary(self) -> bool:
        """Whether the message has a provider's or a framework's summary of what came before it."""
        if self.parts and any(part.is_summary for part in self.parts):
            return True
        return bool(self.extras and told("holds_summary", self))

    @property
    def unread_parts(self) -> list[Any]:
        """The JSON of what a framework sends with this message, and no typed field holds."""
        return told("unread_parts", self) or []

    @property
    def drawn_images(self) -> list[str]:
        """The URLs of pictures that a model drew, where a stored row has no part for them."""
        return (self.extras and told("drawn_images", self)) or []


class ChatMessage(_Body):
    """What a model reads or writes. Where `parts` is not empty, it is what the model gets.

    `is_error` marks a tool result that reports a failure. `extras` holds, under a format's name,
    what that format needs beyond the typed fields to write the message back exactly.
    """

    usage: Usage | None = None

    @field_validator("usage")
    @classmethod
    def _none_when_zero(cls, usage: Usage | None) -> Usage | None:
        # A stream that stops before its counts have come still has its tier.
        return usage if usage and (usage.breakdown or has_usage(vars(usage))) else None


class Message(_Counts, _Body):
    """A stored message. Times are Unix milliseconds; an id or time left at 0 is assigned.

    `owner`, `session_id` and `position` are set by the store. A summary shares the position of
    the last message that it stands for. `usage_stale` says that the text was edited after its
    tokens were counted; `inherited`, that a fork copied the row, so its tokens were paid elsewhere.
    `line` is 0 on the current line, and the same number throughout one variant. `variants` is not
    stored: `list_messages(variants=True)` fills it with the ids that stand in this message's place.
    `run_id` names the run that wrote the message, or is 0.
    """

    message_id: Int64 = 0
    session_id: Int64 = 0
    owner: Owner = ""
    position: Int64 = 0
    key: Key | None = None
    status: Status = "complete"
    metadata: JsonObject = Field(default_factory=dict)
    is_summary: bool = False
    usage_stale: bool = False
    inherited: bool = False
    created_at: Int64 = 0
    updated_at: Int64 = 0
    compacted_at: Int64 = 0
    deleted_at: Int64 = 0
    line: Int64 = 0
    run_id: Int64 = 0
    variants: tuple[Int64, ...] = ()

    @property
    def aside(self) -> bool:
        """Whether the message is off the current line: in a variant, or a sub-agent's."""
        return bool(self.line)

    @classmethod
    def from_model(cls, chat: ChatMessage, **fields: Any) -> Self:
        """A row for `chat`, with any further `fields` such as `key` or `metadata`."""
        body = dict(vars(chat))
        usage = body.pop("usage", None)
        return cls(**{**body, **dict(usage or ()), **fields})

    def to_model(self) -> ChatMessage:
        """The message without what only the store needs."""
        fields = vars(self)
        counts = {name: fields[name] for name in _COUNT_FIELDS}
        body = {name: fields[name] for name in _BODY_FIELDS}
        is_known = counts["breakdown"] or has_usage(counts)
        return ChatMessage(**body, usage=Usage(**counts) if is_known else None)


AnyMessage = ChatMessage | Message


def keep_sources(message: AnyMessage, sources: Iterable[Source]) -> None:
    """Give a message sources that its format's notes do not hold."""
    if kept := [source.model_dump(mode="json", exclude_defaults=True) for source in sources]:
        _keep(message, sources=kept)


def keep_error(message: AnyMessage, error: str) -> None:
    """Give a message the reason for its interruption."""
    if error:
        _keep(message, error=error)


def _keep(message: AnyMessage, **facts: Any) -> None:
    own = message.extras.get(OWN)
    message.extras = message.extras | {OWN: own | facts if isinstance(own, dict) else facts}


_BODY_FIELDS = tuple(_Body.model_fields)
_COUNT_FIELDS = tuple(_Counts.model_fields)
# Every field at its default, in order. Whoever copies it must replace the lists and dicts.
BLANK_MESSAGE = {
    name: field.get_default(call_default_factory=True)
    for name, field in Message.model_fields.items()
}


NOTE = "chatledger_media"


def has_references(message: Message | ChatMessage) -> bool:
    if message.parts or message.tool_calls:
        return any(map(_refers, _pieces(message)))
    return NOTE in message.extras


def _pieces(message: Message | ChatMessage) -> tuple[BaseModel, ...]:
    return message, *message.parts, *message.tool_calls


def _refers(piece: BaseModel) -> bool:
    fields = piece.__dict__
    return bool(fields.get("media_id")) or NOTE in fields["extras"]
