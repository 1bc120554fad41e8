"""A middleware that makes the store an agent's memory. A message's id is its key."""

import hashlib
import inspect
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware.types import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    PrivateStateAttr,
)
from langchain_core.messages import AIMessage, AnyMessage
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.runtime import Runtime
from langgraph.types import Command

from chatledger import (
    AsyncRepository,
    ConflictError,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
)
from chatledger.integrations.kit import append, awaited, check_repository
from chatledger.integrations.langchain.messages import decode, encode

Update = dict[str, Any] | None
_LONGEST_KEY = 255
_ILLEGAL = re.compile("[\0\ud800-\udfff]")


# The repositories in which a middleware gives each run an owner.
_SHARED = weakref.WeakSet[Repository | AsyncRepository]()
_KEEP_APART = (
    "ChatLedgerMiddleware keeps users apart, but this saver would give them all the same threads:"
    ' use `agent.copy({"checkpointer": agent.checkpointer.for_owner(user)})` for each request'
)


class ConversationKeeper(ABC):
    """A checkpointer that saves the messages itself. The middleware has it do so, not in the
    background as usual but before the model's context is read."""

    repository: Repository | AsyncRepository

    @abstractmethod
    def put_conversation(
        self, config: RunnableConfig, messages: Sequence[Any], checkpoint_id: str
    ) -> int:
        """Make a checkpoint's messages the session's current line, and return the session's id."""

    @abstractmethod
    async def aput_conversation(
        self, config: RunnableConfig, messages: Sequence[Any], checkpoint_id: str
    ) -> int: ...

    def refuse_if_shared(self) -> None:
        """A graph reads and writes its checkpoint before any middleware could object."""
        if self.repository in _SHARED:
            raise InvalidInputError(_KEEP_APART)


class _State(AgentState[Any]):
    # The id of the last message that was saved, its position, and its session's id.
    chatledger_saved: NotRequired[Annotated[tuple[str, int, int], PrivateStateAttr]]


class ChatLedgerMiddleware(AgentMiddleware[_State, Any, Any]):
    """Saves each of an agent's messages once, and gives the model the stored context.

    The session is the one whose key is the run's `thread_id`, unless `session` names another.
    It and `owner` may be functions of the run's `Runtime`. `types` goes to `encode`, and the
    other keywords, such as `max_tokens`, to `get_context`. List this middleware first.
    """

    state_schema = _State

    def __init__(
        self,
        repository: Repository | AsyncRepository,
        session: int | str | Callable[[Runtime[Any]], int | str] | None = None,
        *,
        owner: Callable[[Runtime[Any]], str] | None = None,
        types: Iterable[type] = (),
        **context_options: Any,
    ) -> None:
        check_repository(repository)
        inspect.signature(repository.get_context).bind("", **context_options)  # A typo fails now.
        if not (owner is None or callable(owner)):
            raise InvalidInputError("`owner` is a function; for one owner, use `for_owner`")
        if owner:
            _SHARED.add(repository)
        self._repository, self._session, self._owner = repository, session, owner
        self._types, self._context_options = tuple(types), context_options

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        target = self._sync_target(request.runtime)
        update = _save(*target, request.messages, request.state, request.runtime)
        history = self._load(*target)
        return _with_update(handler(request.override(messages=history)), request, update)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ExtendedModelResponse[Any]:
        target = self._target(request.runtime)
        update = await _asave(*target, request.messages, request.state, request.runtime)
        history = await awaited(self._load, *target)
        return _with_update(await handler(request.override(messages=history)), request, update)

    # A reply is saved as late as is safe, because later middleware may yet redact or revise it:
    # before its tools run, or else before the next call to the model or at the end of the run.
    def after_model(self, state: _State, runtime: Runtime[Any]) -> Update:
        return self.after_agent(state, runtime) if _calls_tools(state) else None

    async def aafter_model(self, state: _State, runtime: Runtime[Any]) -> Update:
        return await self.aafter_agent(state, runtime) if _calls_tools(state) else None

    def after_agent(self, state: _State, runtime: Runtime[Any]) -> Update:
        return _save(*self._sync_target(runtime), state["messages"], state, runtime)

    async def aafter_agent(self, state: _State, runtime: Runtime[Any]) -> Update:
        return await _asave(*self._target(runtime), state["messages"], state, runtime)

    def _load(self, repository: Repository, session: int | str) -> list[AnyMessage]:
        context = repository.get_context(session, **self._context_options)
        return encode(context.messages, types=self._types)

    def _target(self, runtime: Runtime[Any]) -> tuple[Repository | AsyncRepository, int | str]:
        session = self._session(runtime) if callable(self._session) else self._session
        if self._session is None:
            thread_id = get_config().get("configurable", {}).get("thread_id")
            session = None if thread_id is None else str(thread_id)
        if session is None:
            raise InvalidInputError("give the run a `thread_id`, or the middleware a `session`")
        if self._owner:
            return self._repository.for_owner(self._owner(runtime)), session
        return self._repository, session

    def _sync_target(self, runtime: Runtime[Any]) -> tuple[Repository, int | str]:
        repository, session = self._target(runtime)
        if isinstance(repository, AsyncRepository):
            raise InvalidInputError("an AsyncRepository needs `ainvoke` or `astream`")
        return repository, session


def _save(
    repository: Repository,
    session: int | str,
    messages: list[AnyMessage],
    state: Any,
    runtime: Runtime[Any],
) -> Update:
    kept_in = 0
    if (keeper := _keeper(repository, session)) and (run := runtime.execution_info):
        kept_in = keeper.put_conversation(get_config(), messages, run.checkpoint_id)
    return _save_new(repository, session, messages, state, kept_in)


async def _asave(
    repository: Repository | AsyncRepository,
    session: int | str,
    messages: list[AnyMessage],
    state: Any,
    runtime: Runtime[Any],
) -> Update:
    kept_in = 0
    if (keeper := _keeper(repository, session)) and (run := runtime.execution_info):
        kept_in = await keeper.aput_conversation(get_config(), messages, run.checkpoint_id)
    return await awaited(_save_new, repository, session, messages, state, kept_in)


def _keeper(
    repository: Repository | AsyncRepository, session: int | str
) -> ConversationKeeper | None:
    """The run's checkpointer, if that may save to the same session."""
    place = get_config()["configurable"]
    if not isinstance(keeper := place.get(CONFIG_KEY_CHECKPOINTER), ConversationKeeper):
        return None
    if keeper.repository.owner != repository.owner:
        if not keeper.repository.owner:  # So the next user's run is refused before it reads.
            _SHARED.add(keeper.repository)
        raise InvalidInputError(_KEEP_APART)
    return keeper if session == str(place["thread_id"]) or isinstance(session, int) else None


def _save_new(
    repository: Repository, session: int | str, messages: list[AnyMessage], state: Any, kept_in: int
) -> Update:
    """Save what follows the last saved message, and return the change to the graph's state.

    There is nothing to do if a keeper has `kept_in` this session. Another database's ids differ.
    """
    if kept_in and _is_session(repository, session, kept_in):
        return None
    last_id, last_position, *began_in = state.get("chatledger_saved", ("", 0))
    ids = [message.id for message in messages]
    new = messages[ids.index(last_id) + 1 :] if last_id in ids else messages
    # The store still has the messages that the graph's own summary stands for.
    new = [m for m in new if m.additional_kwargs.get("lc_source") != "summarization"]
    if not new:
        return None
    pairs = zip(decode(new), new, strict=True)
    drafts = [Message.from_model(chat, key=key_for(source.id)) for chat, source in pairs]
    if began_in and drafts[-1].role in ("assistant", "tool"):
        [session] = began_in  # A run goes on only where it began, and brings no deleted chat back.
    if last_id in ids and drafts[0].role == "assistant":
        stored = _append_reply(repository, session, drafts.pop(0), after=last_position)
    if drafts:
        stored = _append_input(repository, session, drafts)
    saved = new[-1].id, stored.position, stored.session_id
    return {"chatledger_saved": saved} if new[-1].id else None


def _is_session(repository: Repository, session: int | str, session_id: int) -> bool:
    with suppress(NotFoundError):
        return repository.get_session(session).session_id == session_id
    return False


def _append_reply(
    repository: Repository, session: int | str, reply: Message, *, after: int
) -> Message:
    """Store a reply, without its key if an older one holds that, as when it came from a cache."""
    with suppress(ConflictError):
        [stored] = append(repository, session, [reply])
        if stored.position > after and not stored.deleted_at:
            return stored
    return append(repository, session, [reply.to_model()])[0]


def _append_input(repository: Repository, session: int | str, drafts: list[Message]) -> Message:
    """Store prompts and results, or a history that was sent again, and return the last."""
    try:
        stored = append(repository, session, drafts)[-1]
    except ConflictError:
        # An earlier message has changed since it was saved, here or there: the store's stands.
        # The last one is what the model answers, so its conflict is the caller's to know.
        append(repository, session, _unsaved(repository, session, drafts[:-1]))
        [stored] = append(repository, session, drafts[-1:])
    if stored.deleted_at and stored.role == "user":  # Asked again after a clear or a rewind.
        [stored] = append(repository, session, [stored.to_model()])
    return stored


def _unsaved(repository: Repository, session: int | str, drafts: list[Message]) -> list[Message]:
    """The drafts whose keys are held neither by a stored message nor by an earlier draft."""
    keys = [draft.key for draft in drafts if draft.key]
    taken = {row.key for row in repository.get_messages(session, keys, include_deleted=True)}
    unsaved = []
    for draft in drafts:
        if not draft.key or draft.key not in taken:
            taken.add(draft.key)
            unsaved.append(draft)
    return unsaved


def key_for(message_id: str | None) -> str | None:
    """A message's id or, where no key can hold that, as with some gateways' ids, its hash."""
    if message_id and (len(message_id) > _LONGEST_KEY or _ILLEGAL.search(message_id)):
        return hashlib.sha256(message_id.encode(errors="surrogatepass")).hexdigest()
    return message_id or None


def _calls_tools(state: _State) -> bool:
    replies = (message for message in reversed(state["messages"]) if isinstance(message, AIMessage))
    return bool((reply := next(replies, None)) and reply.tool_calls)


def _with_update(
    response: ModelResponse[Any], request: ModelRequest[Any], update: Update
) -> ExtendedModelResponse[Any]:
    # A cached reply repeats its id, and the graph would write it over the earlier message.
    taken = {message.id for message in request.state["messages"]}
    result = [m.model_copy(update={"id": None}) if m.id in taken else m for m in response.result]
    return ExtendedModelResponse(replace(response, result=result), Command(update=update))
