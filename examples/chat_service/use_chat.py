"""The routes that the Vercel AI SDK's `useChat` talks to. Any worker can serve any of them."""

import base64
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Request, Response
from fastapi.responses import StreamingResponse

from chatledger import (
    AsyncRepository,
    ChatMessage,
    InvalidInputError,
    LimitError,
    Message,
    NotFoundError,
)
from chatledger.formats import ai_sdk

from . import turns
from .routes import Chats

router = APIRouter(prefix="/api")

MEDIA_PATH = "/api/media/"
SHOWN_MESSAGES = 200
QUESTION_PARTS = 20
# An upload may be HTML or SVG, whatever its type claims. With these, no browser runs it.
DOWNLOAD_HEADERS = {
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private",
}


@router.post("/chat")
async def send(
    request: Request,
    chats: Chats,
    chat: Annotated[str, Body(alias="id", pattern="^[^/]+$")],  # It goes into paths.
    messages: Annotated[list[dict[str, Any]], Body(min_length=1)],
    trigger: Annotated[Literal["submit-message", "regenerate-message"], Body()],
    edited: Annotated[str | None, Body(alias="messageId")] = None,
) -> Response:
    """Send, edit or regenerate. Only the last message is read: the history is the stored one."""
    state, ui_id = request.state, str(messages[-1].get("id"))
    is_sent = trigger == "submit-message"
    line = await line_from(chats, chat, ui_id) if edited or not is_sent else []
    if line and not is_sent and line[0].text == decoded(messages[-1]).text:
        question, *later = line
        if later:
            await chats.branch(chat, later[0].message_id)
        key = f"reply:{question.message_id}:{uuid.uuid4().hex}"
        reply = await turns.start(state.tasks, chats, question.session_id, key, state.model)
    else:  # Also when `regenerate` retries a question, or an edit of its text, that never arrived.
        draft = await read_question(chats, messages[-1])
        replacing = line[0].message_id if line else 0
        draft.key = None if line else f"question:{ui_id}"
        question = await turns.ask(state.engine, chats, chat, draft, replacing)
        reply = await turns.answer(state.tasks, chats, question, state.model)
    return await streamed(chats, chat, reply)


@router.get("/chat/{chat}")
async def history(chats: Chats, chat: str) -> dict[str, Any]:
    """What `useChat` takes as its `messages`."""
    return ai_sdk.encode(
        await shown(chats, chat),
        metadata=lambda message: describe(message, message.variants),
        media_url=lambda media_id: MEDIA_PATH + media_id,
    )


@router.get("/chat/{chat}/stream")
async def resume(chats: Chats, chat: str) -> Response:
    """The latest reply from its start, even if it has ended since the connection was lost."""
    with suppress(NotFoundError):  # A chat in which nothing has been sent yet.
        for latest in (await shown(chats, chat, last=2))[-1:]:
            if (latest.key or "").startswith("reply:"):
                return await streamed(chats, chat, latest.message_id)
    return Response(status_code=204)


@router.post("/chat/{chat}/stop", status_code=204)
async def stop(chats: Chats, chat: str) -> None:
    """`useChat`'s own `stop` only hangs up, which the reply outlives."""
    await stop_all(chats, await shown(chats, chat))


@router.post("/chat/{chat}/variants/{message_id}")
async def switch_variant(chats: Chats, chat: str, message_id: int) -> dict[str, Any]:
    """Show another of the ids in a message's `metadata.variants`, and return the history."""
    await chats.switch_variant(chat, message_id)
    return await history(chats, chat)


@router.get("/media/{media_id}")
async def download(chats: Chats, media_id: str) -> Response:
    data = await chats.get_media(media_id)
    return Response(data, media_type="application/octet-stream", headers=DOWNLOAD_HEADERS)


async def shown(chats: AsyncRepository, chat: str, last: int = SHOWN_MESSAGES) -> list[Message]:
    """The current line without summaries, which are for the model."""
    messages = await chats.list_messages(
        chat, last=last, include_compacted=True, variants=True, load_media=False
    )
    return [message for message in messages if not message.is_summary]


def describe(message: Message, variants: Sequence[int]) -> dict[str, Any]:
    # As strings, since JavaScript's numbers cannot hold every id.
    return {"status": message.status, "variants": list(map(str, variants or [message.message_id]))}


async def streamed(chats: AsyncRepository, chat: str, reply: int) -> Response:
    variants = [message.message_id for message in await chats.list_variants(chat, reply)]
    events = ai_sdk.encode_stream(
        chats.follow_message(chat, reply), metadata=lambda message: describe(message, variants)
    )
    return StreamingResponse(events, headers=ai_sdk.HEADERS)


def decoded(wire: dict[str, Any]) -> ChatMessage:
    """An edited question names its files as the history gave them. Any other URL is refused."""
    return ai_sdk.decode([wire], allow_url=lambda url: url.startswith(MEDIA_PATH))[0]


async def read_question(chats: AsyncRepository, wire: dict[str, Any]) -> Message:
    said = decoded(wire)
    is_blank = not said.text.strip() and all(part.type == "text" for part in said.parts)
    has_id = isinstance(wire.get("id"), str) and re.fullmatch(r"[ -~]{1,128}", wire["id"])
    if is_blank or not has_id:
        raise InvalidInputError("the last message should have an id, and not be blank")
    if len(wire["parts"]) > QUESTION_PARTS:  # Each may name a large file, which is then loaded.
        raise LimitError(f"a question may have at most {QUESTION_PARTS} parts")
    for part in wire["parts"]:
        if (url := str(part.get("url"))).startswith(MEDIA_PATH):
            data = base64.b64encode(await chats.get_media(url.removeprefix(MEDIA_PATH))).decode()
            part["url"] = f"data:{part.get('mediaType')};base64,{data}"
    # Until it reloads, the browser knows the question only by its own id.
    return Message.from_model(ai_sdk.decode([wire])[0], metadata={"ui_id": wire["id"]})


async def line_from(chats: AsyncRepository, chat: str, ui_id: str) -> list[Message]:
    """A question and all after it. Its replies are about to be set aside, so they are stopped."""
    messages: list[Message] = []
    with suppress(NotFoundError):
        messages = await shown(chats, chat)
    for index, m in enumerate(messages):
        if m.role == "user" and ui_id in (str(m.message_id), m.metadata.get("ui_id")):
            await stop_all(chats, messages[index:])
            return messages[index:]
    if ui_id.isdigit():  # It was stored once. Any other id is the browser's own.
        raise NotFoundError("the chat has no such question")
    return []


async def stop_all(chats: AsyncRepository, messages: list[Message]) -> None:
    for message in messages:
        if message.status == "streaming":
            await chats.stop_message(message.session_id, message.message_id)
