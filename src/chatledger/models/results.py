"""What calls answer with, besides messages: sessions, pages, deltas, hits, totals and reports."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, Generic, Literal, TypeVar

from pydantic import Field, TypeAdapter

from chatledger.errors import InvalidInputError
from chatledger.models.messages import Int64, JsonObject, Key, Message, Owner, Text, Value, checked

T = TypeVar("T")


class Session(Value):
    """One conversation. Times are Unix milliseconds.

    `version` rises with each change to the session's fields or messages. It stays as it is when
    state is set, a run or usage is recorded, or messages that were already deleted are purged.

    `provider` is the History File's numeric provider id. `metadata` is the host's; `extras`
    holds, under a format's name, what an imported file said beyond the typed fields. A fork names
    the session and the last message that it was copied from.
    """

    session_id: Int64 = 0
    owner: Owner = ""
    key: Key | None = None
    title: Text = ""
    provider: Int64 = 0
    model: Text = ""
    metadata: JsonObject = Field(default_factory=dict)
    extras: JsonObject = Field(default_factory=dict)
    version: Int64 = 0
    forked_from_session_id: Int64 = 0
    forked_from_message_id: Int64 = 0
    created_at: Int64 = 0
    updated_at: Int64 = 0
    deleted_at: Int64 = 0


@dataclass(frozen=True)
class Preview:
    """A session as a sidebar shows it.

    `text` is the first 200 characters of the latest user's or assistant's message that has text.
    `messages` counts what `list_messages(include_compacted=True)` gives.
    """

    session: Session
    text: str
    messages: int


@dataclass(frozen=True)
class Page(Generic[T]):
    """Some results, and the cursor for the next ones; None after the last."""

    items: list[T]
    next_cursor: str | None


class UsageTotal(Value):
    """The sums of so many calls to a model as `messages` says. Fields not grouped by are None.

    `cost` is that of the `priced` calls, and None if there are none. The tokens of the `estimated`
    ones are a guess, since they ended without the provider's counts, or have not ended yet.
    """

    owner: str | None = None
    session_id: int | None = None
    run_id: int | None = None
    name: str | None = None
    model: str | None = None
    day: date | None = None
    messages: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0
    cost: Decimal | None = None
    priced: int = 0
    estimated: int = 0

    @property
    def unpriced(self) -> int:
        """How many of the calls have no cost."""
        return self.messages - self.priced


RunStatus = Literal["running", "waiting", "complete", "stopped", "failed", "abandoned"]


class Run(Value):
    """One whole answer, or a sub-agent's part in one. Times are Unix milliseconds, or 0.

    A child has its parent's id in `parent_id`, and in `call_id` the call that began it. `error` is
    why it failed, and is not for a browser. `waiting_for` are the calls that await a decision.
    `usage` is what it has spent, with its sub-agents; while it runs, only `list_runs` tells.
    """

    run_id: Int64
    owner: Owner
    session_id: Int64
    key: Key | None = None
    name: Text = ""
    parent_id: Int64 = 0
    call_id: Text = ""
    status: RunStatus = "running"
    error: Text = ""
    waiting_for: list[Text] = Field(default_factory=list)
    metadata: JsonObject = Field(default_factory=dict)
    started_at: Int64 = 0
    first_token_at: Int64 = 0
    ended_at: Int64 = 0
    usage: UsageTotal = Field(default_factory=UsageTotal)


@dataclass(frozen=True)
class Delta:
    """What a reply has gained. Following again from `cursor` gives what comes after it.

    The last delta says in `end` how the reply ended, and has the `message` as it is stored. From
    `follow_run`, each delta has the `run`, and `end` says how that ended.
    """

    message_id: int
    text: str
    reasoning: str
    cursor: str
    end: Literal["", "interrupted", "deleted"] | RunStatus = ""
    message: Message | None = None
    run: Run | None = None


class SearchHit(Value):
    """A message that matched, its session, and one line of plain text around the match.

    `aside` says that the message is in a variant, and so off the session's current line. A
    sub-agent's message has its `run`, whose `call_id` is the call that began it.
    """

    session: Session
    message: Message
    snippet: str
    aside: bool = False
    run: Run | None = None


class RecallHit(SearchHit):
    """A message that `recall` found. A `score` compares only with those of the same call.

    `around` has the messages before and after it, in order, without the message itself.
    """

    score: float
    around: list[Message] = Field(default_factory=list)


@dataclass(frozen=True)
class Embedder:
    """A model for `recall`. `embed`, sync or async, takes a list of texts and gives their vectors.

    Only vectors that were stored under this `name` are used, so another model needs another name.
    """

    name: str
    embed: Callable[[list[str]], Iterable[Any] | Awaitable[Iterable[Any]]]

    def __post_init__(self) -> None:
        checked(TypeAdapter(Key), self.name, "name")
        if not callable(self.embed):
            raise InvalidInputError("embed: expected a function from texts to vectors")


class PurgeReport(Value):
    """How many sessions, messages and media files were deleted for good or, in a dry run, would be.

    `media_left` counts unused files that had to stay in the object store.
    `referenced` are the sessions that were left whole because a host's foreign key holds them.
    """

    sessions: int = 0
    messages: int = 0
    media: int = 0
    media_left: int = 0
    referenced: list[Session] = Field(default_factory=list)
