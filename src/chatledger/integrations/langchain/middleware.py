"""A middleware that makes the store an agent's memory. A message's id is its key."""

import asyncio
import hashlib
import inspect
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware.types import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    PrivateStateAttr,
)
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage
from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.runtime import Runtime
from langgraph.types import Command

from chatledger import (
    AsyncRepository,
    ChatLedgerError,
    ConflictError,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
    Run,
)
from chatledger.integrations.kit import awaited, check_repository
from chatledger.integrations.langchain.callback import (
    Account,
    Call,
    ConversationKeeper,
    Status,
    ending,
    graph_step,
    unanswered,
)
from chatledger.integrations.langchain.messages import decode, encode
from chatledger.integrations.langchain.owners import owner_channel, refuse, share

Update = dict[str, Any] | None
_LONGEST_KEY = 255
_ILLEGAL = re.compile("[\0\ud800-\udfff]")


class _State(AgentState[Any]):
    # The id of the last message that was saved, its position, and its session's id.
    chatledger_saved: NotRequired[Annotated[tuple[str, int, int], PrivateStateAttr]]
    # The fields that name the run, until it has ended.
    chatledger_run: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr]]


def _guarded_state(owner: str | None) -> type[_State]:
    """The same, with a channel that tells a saver whose threads this graph must have."""
    channel = owner_channel(owner)

    class Guarded(_State):
        chatledger_owner: NotRequired[Annotated[None, PrivateStateAttr, channel]]

    return Guarded


class ChatLedgerMiddleware(AgentMiddleware[_State, Any, Any]):
    """Saves each of an agent's messages once, and gives the model the stored context.

    The session is the one whose key is the run's `thread_id`, unless `session` names another.
    It and `owner` may be functions of the run's `Runtime`. `types` goes to `encode`, and the
    other keywords, such as `max_tokens`, to `get_context`. List this middleware first.

    The first write creates the session. A run whose session is purged or erased meanwhile raises
    `NotFoundError`. A message's id is its key, so what is sent again is stored once. A prompt that
    reuses an id with other text raises `ConflictError`; such a reply, as from a cache, is new.
    """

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
            share(repository)
        self.state_schema = _guarded_state(None if owner else repository.owner)
        self._repository, self._session, self._owner = repository, session, owner
        self._types, self._context_options = tuple(types), context_options

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        target = self._sync_target(request.runtime)
        update = _save(*target, request.messages, request.state, request.runtime)
        run = _run_in(request.state, update)
        try:
            response = handler(request.override(messages=self._load(*target)))
        except BaseException as error:
            _report_error(target[0], run, error)
            raise
        return _with_update(response, request, update)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ExtendedModelResponse[Any]:
        target = self._target(request.runtime)
        update = await _asave(*target, request.messages, request.state, request.runtime)
        run = _run_in(request.state, update)
        try:
            response = await handler(request.override(messages=await awaited(self._load, *target)))
        except BaseException as error:
            await awaited(_report_error, target[0], run, error)
            raise
        return _with_update(response, request, update)

    # A reply is saved as late as is safe, because later middleware may yet redact or revise it:
    # before its tools run, or else before the next call to the model or at the end of the run.
    def after_model(self, state: _State, runtime: Runtime[Any]) -> Update:
        if not _calls_tools(state):
            return None
        return _save(*self._sync_target(runtime), state["messages"], state, runtime, "running")

    async def aafter_model(self, state: _State, runtime: Runtime[Any]) -> Update:
        if not _calls_tools(state):
            return None
        return await _asave(*self._target(runtime), state["messages"], state, runtime, "running")

    def after_agent(self, state: _State, runtime: Runtime[Any]) -> Update:
        return _save(*self._sync_target(runtime), state["messages"], state, runtime, "complete")

    async def aafter_agent(self, state: _State, runtime: Runtime[Any]) -> Update:
        return await _asave(*self._target(runtime), state["messages"], state, runtime, "complete")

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
    status: Status | None = None,
) -> Update:
    kept_in = 0
    if (keeper := _keeper(repository, session)) and (run := runtime.execution_info):
        kept_in = keeper.put_conversation(get_config(), messages, run.checkpoint_id)
    update = _save_new(repository, session, messages, state, kept_in, status)
    return _watched(update, state, _Account(repository, None))


async def _asave(
    repository: Repository | AsyncRepository,
    session: int | str,
    messages: list[AnyMessage],
    state: Any,
    runtime: Runtime[Any],
    status: Status | None = None,
) -> Update:
    kept_in = 0
    if (keeper := _keeper(repository, session)) and (run := runtime.execution_info):
        kept_in = await keeper.aput_conversation(get_config(), messages, run.checkpoint_id)
    update = await awaited(_save_new, repository, session, messages, state, kept_in, status)
    return _watched(update, state, _Account(repository, asyncio.get_running_loop()))


def _run_in(state: Any, update: Update) -> Run | None:
    found = (update or {}).get("chatledger_run", state.get("chatledger_run"))
    return Run(**found) if found else None


@dataclass(eq=False)
class _Account(Account):
    repository: Repository | AsyncRepository
    loop: asyncio.AbstractEventLoop | None
    run: Run | None = None
    has_ended: bool = False
    replies: list[BaseMessage] = field(default_factory=list)

    def close(self, calls: Sequence[Call], error: BaseException | None) -> None:
        if isinstance(self.repository, Repository):
            self._close(self.repository, calls, error)
        elif self.loop:  # LangChain calls a callback in a thread.
            closing = self.repository.run_sync(self._close, calls, error)
            asyncio.run_coroutine_threadsafe(closing, self.loop).result()

    def _close(
        self, repository: Repository, calls: Sequence[Call], error: BaseException | None
    ) -> None:
        if not self.run or (self.has_ended and not calls):
            return
        session_id, key = self.run.session_id, str(self.run.key)
        status, cause = ending(error, is_complete=self.has_ended)
        for call in calls:
            call.record(repository, self.run)
        with suppress(NotFoundError):  # The session was deleted.
            run = repository.record_run(session_id, key, status=status, error=cause)
            if status == "waiting" and (ids := list(unanswered(repository, run))):
                repository.record_run(session_id, key, status=status, waiting_for=ids)


def _watched(update: Update, state: Any, new: _Account) -> Update:
    """Tell a `ChatLedgerCallback`, if there is one, how the run stands."""
    run = _run_in(state, update)
    if (known := run or _run_in(state, None)) and (step := graph_step()):
        account = step.own = step.own if isinstance(step.own, _Account) else new
        account.run, account.has_ended = known, not run
    return update


def _report_error(repository: Repository, run: Run | None, error: BaseException) -> None:
    status, cause = ending(error)
    with suppress(ChatLedgerError):  # The caller must see the first error.
        if run:
            repository.record_run(run.session_id, str(run.key), status=status, error=cause)


def _keeper(
    repository: Repository | AsyncRepository, session: int | str
) -> ConversationKeeper | None:
    """The run's checkpointer, if that may save to the same session."""
    place = get_config()["configurable"]
    if not isinstance(keeper := place.get(CONFIG_KEY_CHECKPOINTER), ConversationKeeper):
        return None
    if keeper.repository.owner != repository.owner:
        refuse(keeper)
    return keeper if session == str(place["thread_id"]) or isinstance(session, int) else None


def _save_new(
    repository: Repository,
    session: int | str,
    messages: list[AnyMessage],
    state: Any,
    kept_in: int,
    status: Status | None,
) -> Update:
    """Save what follows the last saved message, report any `status`, and return the state's change.

    There is nothing to do if a keeper has `kept_in` this session. Another database's ids differ.
    """
    if kept_in and _is_session(repository, session, kept_in):
        return None
    last_id, last_position, *began_in = state.get("chatledger_saved", ("", 0))
    ids = [message.id for message in messages]
    new = messages[ids.index(last_id) + 1 :] if last_id in ids else messages
    # The store still has the messages that the graph's own summary stands for.
    new = [m for m in new if m.additional_kwargs.get("lc_source") != "summarization"]
    pairs = zip(decode(new), new, strict=True)
    drafts = [Message.from_model(chat, key=key_for(source.id)) for chat, source in pairs]
    run, is_asked = (
        _run_in(state, None),
        bool(drafts) and drafts[-1].role not in ("assistant", "tool"),
    )
    if began_in and not is_asked:
        [session] = began_in  # A run goes on only where it began, and brings no deleted chat back.
    if is_asked or not run:
        run = _begin_run(repository, session, run)
    named = run.model_dump(include={"owner", "session_id", "run_id", "key", "name"})
    update: dict[str, Any] = {"chatledger_run": None if status == "complete" else named}
    try:
        if drafts and last_id in ids and drafts[0].role == "assistant":
            stored = _append_reply(repository, run, drafts.pop(0), after=last_position)
        if drafts:
            stored = _append_input(repository, run, drafts)
    except ChatLedgerError as error:
        _report_error(repository, run, error)
        raise
    if new and new[-1].id:
        update["chatledger_saved"] = new[-1].id, stored.position, stored.session_id
    if status:
        repository.record_run(run.session_id, str(run.key), status=status)
    return update


def _begin_run(repository: Repository, session: int | str, earlier: Run | None) -> Run:
    """A new prompt also ends a run that was still waiting."""
    get = repository.get_or_create_session if isinstance(session, str) else repository.get_session
    session_id = get(session).session_id  # type: ignore[arg-type]
    if earlier and earlier.session_id == session_id:
        found = repository.list_runs(session_id, status=["running", "waiting"]).items
        if any(run.key == earlier.key for run in found):
            repository.record_run(session_id, str(earlier.key), status="stopped")
    name = str(get_config().get("metadata", {}).get("lc_agent_name", ""))
    key = f"langchain/{secrets.token_hex(12)}"
    return repository.record_run(session_id, key, name=name)


def _is_session(repository: Repository, session: int | str, session_id: int) -> bool:
    with suppress(NotFoundError):
        return repository.get_session(session).session_id == session_id
    return False


def _append_reply(repository: Repository, run: Run, reply: Message, *, after: int) -> Message:
    """Store a reply, without its key if an older one holds that, as when it came from a cache."""
    with suppress(ConflictError):
        try:
            [stored] = _append(repository, run, [reply])
        except NotFoundError:  # The session has been deleted, but the call is paid for.
            if usage := reply.to_model().usage:
                repository.record_usage(usage, model=reply.model, key=reply.key, run=run)
            raise
        if stored.position > after and not stored.deleted_at:
            return stored
    return _append(repository, run, [reply.to_model()])[0]


def _append_input(repository: Repository, run: Run, drafts: list[Message]) -> Message:
    """Store prompts and results, or a history that was sent again, and return the last."""
    try:
        stored = _append(repository, run, drafts)[-1]
    except ConflictError:
        # An earlier message has changed since it was saved, here or there: the store's stands.
        # The last one is what the model answers, so its conflict is the caller's to know.
        _append(repository, run, _unsaved(repository, run.session_id, drafts[:-1]))
        [stored] = _append(repository, run, drafts[-1:])
    if stored.deleted_at and stored.role == "user":  # Asked again after a clear or a rewind.
        [stored] = _append(repository, run, [stored.to_model()])
    return stored


def _append(repository: Repository, run: Run, drafts: Sequence[Any]) -> list[Message]:
    return repository.append(run.session_id, *drafts, run=run) if drafts else []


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
    if (step := graph_step()) and step.own:  # They are saved later, perhaps after an approval.
        step.own.replies += [m for m in response.result if isinstance(m, AIMessage)]
    return ExtendedModelResponse(replace(response, result=result), Command(update=update))
