"""A backend for the AI SDK's `useChat`, on runs. With an `AsyncRepository`, await each call.

Only the last message of a request is read, and only for what a user may say: a question, a decision
or a browser-side tool's output. The history, and each call's name and input, are the stored ones.
"""

import asyncio
import base64
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, overload

from chatledger import (
    AsyncLiveRun,
    AsyncRepository,
    ChatMessage,
    ConflictError,
    FormatError,
    LimitError,
    LiveRun,
    Message,
    NotFoundError,
    Repository,
    Run,
    ToolCall,
)
from chatledger.formats import ai_sdk
from chatledger.integrations.kit import Json, answered_calls, child, to_data_url

MEDIA_PATH = "/api/media/"
MAX_STORED_FILES = 20  # Each is loaded, however short its address.

_Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]
_tasks: set["asyncio.Task[None]"] = set()  # A loop holds its tasks only weakly.


@overload
def respond(
    chats: Repository,
    request: Json,
    answer: Callable[[LiveRun], object],
    *,
    browser_tools: Collection[str] = (),
    allow_url: Callable[[str], bool] | None = None,
    media_path: str = MEDIA_PATH,
) -> Iterator[str]: ...
@overload
def respond(
    chats: AsyncRepository,
    request: Json,
    answer: Callable[[AsyncLiveRun], Awaitable[object]],
    *,
    browser_tools: Collection[str] = (),
    allow_url: Callable[[str], bool] | None = None,
    media_path: str = MEDIA_PATH,
    spawn: _Spawn = asyncio.create_task,
) -> Awaitable[AsyncIterator[str]]: ...
def respond(
    chats: Repository | AsyncRepository,
    request: Json,
    answer: Callable[[Any], Any],
    *,
    browser_tools: Collection[str] = (),
    allow_url: Callable[[str], bool] | None = None,
    media_path: str = MEDIA_PATH,
    spawn: _Spawn = asyncio.create_task,
) -> Iterator[str] | Awaitable[AsyncIterator[str]]:
    """Store what `useChat` has posted, start `answer(run)`, and give the response's events.

    What does not fit the stored chat raises before any event: `FormatError`, `NotFoundError` or
    `ConflictError`. An exception in `answer` fails the run, and is logged.

    Args:
        chats: The user's view. The request's `id` is a session's key, which a question creates.
        request: The posted JSON, with `messages` or one `message`.
        answer: Executes `run.approved`, and writes the reply. It outlives the request, in a thread
            or a task.
        browser_tools: The names of the tools whose results the browser may give.
        allow_url: Accepts a file at a URL for which this is true. The provider will fetch it.
        media_path: Where you serve `get_media`. A question may name the user's files there.
        spawn: Starts the task. With a `TaskGroup`'s `create_task`, a shutdown waits for answers.
    """
    post = _Post(request, browser_tools, allow_url, media_path)
    if isinstance(chats, AsyncRepository):
        return _respond_async(chats, post, answer, spawn)
    work, started = post.check(chats), Future[int]()

    def write() -> None:
        try:
            with work.block(chats, post.session) as run:
                if work.messages:
                    run.append(*work.messages)
                started.set_result(run.run_id)
                answer(run)
        except Exception as error:
            _report(started, error)
        finally:
            _report(started, None)

    if work.is_due:
        threading.Thread(target=copy_context().run, args=[write], name="chatledger-answer").start()
    run_id = started.result() if work.is_due else work.run_id
    return work.events(chats, post, run_id)  # type: ignore[no-any-return]


async def _respond_async(
    chats: AsyncRepository, post: "_Post", answer: Callable[[Any], Any], spawn: _Spawn
) -> AsyncIterator[str]:
    work, started = await chats.run_sync(post.check), asyncio.Future[int]()

    async def write() -> None:
        try:
            async with work.block(chats, post.session) as run:
                if work.messages:
                    await run.append(*work.messages)
                started.set_result(run.run_id)
                await answer(run)
        except Exception as error:
            _report(started, error)

    if work.is_due:
        _tasks.add(task := spawn(write()))
        task.add_done_callback(_tasks.discard)
        task.add_done_callback(lambda _: _report(started, None))
    # A request that hangs up here must not take the answer with it.
    run_id = await asyncio.shield(started) if work.is_due else work.run_id
    return work.events(chats, post, run_id)  # type: ignore[no-any-return]


def _report(started: "Future[int] | asyncio.Future[int]", error: Exception | None) -> None:
    """The worker has ended. Tell the request, if that still waits."""
    if not started.done():
        started.set_exception(error or ConflictError("the run was stopped as it began"))
    elif error:
        logging.getLogger("chatledger").error("an answer failed", exc_info=error)


@overload
def resume(
    chats: Repository, session: int | str, *, media_path: str = MEDIA_PATH
) -> Iterator[str] | None: ...
@overload
def resume(
    chats: AsyncRepository, session: int | str, *, media_path: str = MEDIA_PATH
) -> Awaitable[AsyncIterator[str] | None]: ...
def resume(
    chats: Repository | AsyncRepository, session: int | str, *, media_path: str = MEDIA_PATH
) -> Any:
    """The events of the last turn's answer from its start, or None, for which send status 204.

    An answer that has ended is sent too, since a browser may have lost its connection before that.
    """

    def events(reader: Repository) -> Any:
        run, turn = _latest(reader, session)
        if not (run and (run.status == "running" or (turn and turn[-1].run_id == run.run_id))):
            return None
        items: Any = chats.follow_run(run.session_id, run=run.run_id)
        earlier = [m for m in turn if m.run_id != run.run_id]
        return ai_sdk.encode_stream(items, earlier=earlier, media_url=media_path.__add__)

    return chats.run_sync(events) if isinstance(chats, AsyncRepository) else events(chats)


@overload
def history(
    chats: Repository,
    session: int | str,
    *,
    last: int = 50,
    before: int | None = None,
    media_path: str = MEDIA_PATH,
) -> Json: ...
@overload
def history(
    chats: AsyncRepository,
    session: int | str,
    *,
    last: int = 50,
    before: int | None = None,
    media_path: str = MEDIA_PATH,
) -> Awaitable[Json]: ...
def history(
    chats: Repository | AsyncRepository,
    session: int | str,
    *,
    last: int = 50,
    before: int | None = None,
    media_path: str = MEDIA_PATH,
) -> Json | Awaitable[Json]:
    """`{"messages": […]}` for `useChat`: the `last` turns, or those `before` a message's id.

    In a message's `metadata`, `variants` are the ids for `switch_variant`, its own among them, and
    `status` is that of a reply's run.
    """

    def read(reader: Repository) -> Json:
        runs = reader.list_runs(session, limit=200)  # First, as it puts back what a dead run hid.
        turns = reader.list_turns(
            session, last=last, before=before, variants=True, load_media=False
        )
        messages = [message for turn in turns for message in turn.messages]
        found, oldest = runs.items, min((m.run_id for m in messages if m.run_id), default=0)
        while oldest and runs.next_cursor and found[-1].run_id > oldest:
            runs = reader.list_runs(session, limit=200, cursor=runs.next_cursor)
            found += runs.items
        return ai_sdk.encode(messages, runs=found, metadata=_variants, media_url=media_path.__add__)

    return chats.run_sync(read) if isinstance(chats, AsyncRepository) else read(chats)


def _variants(message: Message) -> Json:
    # As strings, since JavaScript's numbers cannot hold every id.
    return {"variants": list(map(str, message.variants or [message.message_id]))}


def _latest(chats: Repository, session: int | str) -> tuple[Run | None, list[Message]]:
    """The latest run and the last turn. The run may be on another line."""
    run = None
    try:
        with suppress(NotFoundError):
            run = getattr(next(chats.follow_run(session)), "run", None)
        turns = chats.list_turns(session, last=1, load_media=False)
    except NotFoundError:
        return None, []
    return run, turns[0].messages if turns else []


@dataclass
class _Work:
    """What a request calls for: a run to start or resume, or with `is_due` unset, one to follow."""

    messages: list[ChatMessage | Message] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    run_id: int = 0
    is_due: bool = True
    earlier: list[Message] = field(default_factory=list)

    def block(self, chats: Repository | AsyncRepository, session: str) -> Any:
        if self.run_id:
            return chats.resume_run(session)
        return chats.start_run(session, **self.options)

    def events(self, chats: Repository | AsyncRepository, post: "_Post", run_id: int) -> Any:
        items: Any = chats.follow_run(post.session, run=run_id)
        return ai_sdk.encode_stream(
            items,
            earlier=[message for message in self.earlier if message.run_id != run_id],
            shown=post.wire if post.wire.get("role") == "assistant" else None,
            media_url=post.media_path.__add__,
        )


class _Post:
    """A browser's request, of which nothing is believed."""

    def __init__(
        self,
        request: Json,
        browser_tools: Collection[str],
        allow_url: Callable[[str], bool] | None,
        media_path: str,
    ) -> None:
        match request:
            case {"id": str(key), "messages": [*_, wire]} | {"id": str(key), "message": wire}:
                self.session = key
            case _:
                raise FormatError("a request should have an id, and at least one message")
        match wire:
            case {"id": str(name), "parts": list(parts)} if (
                0 < len(name) <= 128 and name.isprintable() and all(type(p) is dict for p in parts)
            ):
                self.wire: Json = wire
                self.name: str = name
                self.parts: list[Json] = parts
            case _:
                raise FormatError("the last message should have a short id, and a list of parts")
        self.regenerates = request.get("trigger") == "regenerate-message"
        self.target = None if self.regenerates else request.get("messageId")
        self.browser_tools = {browser_tools} if isinstance(browser_tools, str) else browser_tools
        self.allow_url, self.media_path = allow_url, media_path

    def check(self, chats: Repository) -> _Work:
        if self.target not in (None, self.name):
            raise ConflictError("the request is about a message that is not the last")
        if self.wire.get("role") == "assistant" and not self.regenerates:
            return self._go_on(chats)
        if self.wire.get("role") != "user":
            raise FormatError(
                "the last message should be a user's, or answer the assistant's calls"
            )
        run, turn = _latest(chats, self.session)
        key = f"ui:{self.name}"  # Until it reloads, a browser knows a question by its own id.
        asked = self._stored_question(chats, key)
        if not asked:  # Also when `regenerate` retries a question that never arrived.
            draft = Message.from_model(self._question(chats, None), key=key)
            chats.get_or_create_session(self.session, title=draft.text[:60])
            return _Work([draft], {} if self.regenerates else {"key": key})
        if self.target or (self.regenerates and not self._is_unchanged(asked)):
            return _Work([self._question(chats, asked)], {"replacing": asked.message_id})
        if self.regenerates:
            later = chats.list_messages(
                self.session, after=asked.message_id, include_compacted=True, load_media=False
            )
            said = (m for m in later if m.role in ("user", "assistant") and not m.is_summary)
            return _Work([], {"replacing": next((m.message_id for m in said), None)})
        is_last = any(message.message_id == asked.message_id for message in turn)
        if not (run and is_last and self._is_unchanged(asked)):
            raise ConflictError("the chat already has a question with this id")
        return _Work(run_id=run.run_id, is_due=False, earlier=turn)  # It is a repeat.

    def _stored_question(self, chats: Repository, key: str) -> Message | None:
        """The question that the browser means: after an edit, its id stays that of the old one."""
        is_ours = self.name.isascii() and self.name.isdigit() and 0 < int(self.name) < 2**63
        is_known = is_ours and (self.target or self.regenerates)
        names: list[int | str] = [key, int(self.name)] if is_known else [key]
        found: list[Message] = []
        with suppress(NotFoundError):
            found = chats.get_messages(self.session, names, load_media=False)
        if not found and not is_known:
            return None
        if not found or found[0].role != "user" or found[0].is_summary:
            raise NotFoundError("the chat has no such question")
        if not found[0].aside:
            return found[0]
        for variant in chats.list_variants(self.session, found[0].message_id):
            if variant.role == "user" and not variant.aside:
                return variant
        raise ConflictError("the chat has switched to a line without this question")

    def _shown(self, question: Message) -> list[Json]:
        wires = ai_sdk.encode([question], media_url=self.media_path.__add__)["messages"]
        return list(wires[0]["parts"])

    def _is_unchanged(self, asked: Message) -> bool:
        """A file's address may differ from the one that it was sent with."""
        posted, stored = (
            [part.get("text") for part in parts] for parts in (self.parts, self._shown(asked))
        )
        return posted == stored

    def _question(self, chats: Repository, old: Message | None) -> ChatMessage:
        parts = [dict(part) for part in self.parts]
        files = [part for part in parts if part.get("type") == "file"]
        named = [part for part in files if str(part.get("url")).startswith(self.media_path)]
        if len(named) > MAX_STORED_FILES:
            raise LimitError(f"a question may name at most {MAX_STORED_FILES} stored files")
        for part in named:
            data = chats.get_media(str(part["url"]).removeprefix(self.media_path))
            part["url"] = to_data_url(str(part.get("mediaType")), base64.b64encode(data).decode())
        kept = [part.get("url") for part in self._shown(old)] if old else []
        [question] = ai_sdk.decode(
            [self.wire | {"parts": parts}],
            allow_url=lambda url: url in kept or bool(self.allow_url and self.allow_url(url)),
        )
        if not (files or question.text.strip()):
            raise FormatError("a question should have text or a file")
        return question

    def _go_on(self, chats: Repository) -> _Work:
        """Take the decisions and the outputs in the assistant's message."""
        version = chats.get_session(self.session).version
        run, turn = _latest(chats, self.session)
        replies = [message for message in turn if message.role == "assistant"]
        if not (
            run
            and run.status in ("waiting", "complete")
            and replies
            and (str(replies[0].message_id), replies[-1].run_id) == (self.name, run.run_id)
            and self.parts.count({"type": "step-start"}) == len(replies)
        ):
            raise ConflictError("this message waits for nothing from the browser")
        posted = {str(part.get("toolCallId")): part for part in self.parts}
        decisions: list[Json] = []
        results: list[ChatMessage | Message] = []
        is_ready = True
        for message_id, call in _unanswered(turn):
            part = posted.get(call.id, {})
            if part.get("state") in ("output-available", "output-error"):
                results.append(self._result(call, part))
            elif call.approval and part.get("state") == "approval-responded":
                decision = _decision(child(part, "approval"))
                if not (call.approval == "approved" and decision["approved"]):  # It is no repeat.
                    decisions.append(decision | {"call_id": call.id, "message_id": message_id})
            elif call.approval == "requested" or call.name in self.browser_tools:
                is_ready &= call.approval == "approved"
        for decision in decisions:
            chats.decide_call(self.session, **decision)
        if run.status == "waiting" and (is_ready or decisions):
            # Outputs that come too early are not stored. The browser posts them again.
            return _Work(results, run_id=run.run_id, is_due=is_ready, earlier=turn)
        if not (is_ready and results):
            raise ConflictError("the request answers none of the open calls, or not all")
        return _Work(results, {"expected_version": version}, earlier=turn)

    def _result(self, call: ToolCall, part: Json) -> ChatMessage:
        if call.approval or call.name not in self.browser_tools:
            raise FormatError("the browser may give a result only for one of `browser_tools`")
        outcome = {key: part.get(key) for key in ("state", "output", "errorText")}
        answered = {"type": f"tool-{call.name}", "toolCallId": call.id, **outcome}
        return ai_sdk.decode([{"role": "assistant", "parts": [answered]}], trusted=True)[1]


def _unanswered(turn: list[Message]) -> Iterator[tuple[int, ToolCall]]:
    """The calls without a result, each with the id of its message."""
    answered = {(pair.caller, pair.place) for pair in answered_calls(turn).values()}
    for index, message in enumerate(turn):
        for place, call in enumerate(message.calls_to_run):
            if (index, place) not in answered:
                yield message.message_id, call


def _decision(approval: Json) -> Json:
    approved, reason = approval.get("approved"), approval.get("reason") or ""
    if not (isinstance(approved, bool) and isinstance(reason, str)):
        raise FormatError("an approval should say true or false, and may give a reason as text")
    return {"approved": approved, "reason": reason}


__all__ = ["history", "respond", "resume"]
