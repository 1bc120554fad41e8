"""The HTTP API. A chat's name in the path is its session key."""

import io
import json
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, BackgroundTasks, Body, Depends, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from chatledger import AsyncRepository, Message, Page, Session

from . import turns

router = APIRouter(prefix="/chats")


async def current_user(x_user: Annotated[str, Header(pattern=r"^[a-z0-9_-]{1,64}$")]) -> str:
    """PLACEHOLDER: this believes any caller. Verify a token or a cookie here before you deploy."""
    return x_user


async def own_chats(
    request: Request, user: Annotated[str, Depends(current_user)]
) -> AsyncRepository:
    """A view that reaches only this user's rows, so no route needs an ownership check."""
    repository: AsyncRepository = request.state.repository
    return repository.for_owner(user)


Chats = Annotated[AsyncRepository, Depends(own_chats)]
PageSize = Annotated[int, Query(ge=1, le=200)]


@router.get("")
async def list_chats(
    chats: Chats, limit: PageSize = 50, cursor: str | None = None
) -> Page[Session]:
    return await chats.list_sessions(limit=limit, cursor=cursor)


@router.get("/{chat}/messages", response_model_exclude={"__all__": {"extras"}})
async def list_messages(
    chats: Chats, chat: str, last: PageSize = 50, before: int | None = None
) -> list[Message]:
    """The transcript, with what was compacted. Page back with the oldest id as `before`."""
    return await chats.list_messages(chat, last=last, before=before, include_compacted=True)


@router.post("/{chat}/messages")
async def send_message(
    request: Request,
    chats: Chats,
    chat: str,
    text: Annotated[str, Body(embed=True, max_length=4000, pattern=r"\S")],
    idempotency_key: Annotated[str, Header(min_length=1, max_length=128)],
    afterwards: BackgroundTasks,
) -> StreamingResponse:
    """Ask, and get the reply as server-sent events. Safe to repeat with the same key."""
    state, draft = (
        request.state,
        Message(role="user", content=text, key=f"question:{idempotency_key}"),
    )
    question = await turns.ask(state.engine, chats, chat, draft)
    reply = await turns.answer(state.tasks, chats, question, state.model)

    async def body() -> AsyncIterator[str]:
        yield server_sent("start", {"message_id": reply})
        async for delta in chats.follow_message(chat, reply):
            if delta.text:
                yield server_sent("text", delta.text)
        if not delta.message or delta.end != "complete":
            raise ConnectionAbortedError(f"the reply was {delta.end}")
        yield server_sent("done", {"total_tokens": delta.message.total_tokens})

    afterwards.add_task(chats.stop_message, chat, reply)  # In case the client has hung up.
    return StreamingResponse(body(), media_type="text/event-stream")


def server_sent(name: str, data: Any) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


@router.post("/{chat}/history", status_code=201)
async def upload_history(request: Request, chats: Chats, chat: str) -> Session:
    """Start a chat from the questions and answers in a History File, sent as the request body."""
    upload = io.BytesIO(await request.body())
    async with chats.transaction() as locked:
        await locked.import_history(upload, key=chat)
        # The rest is a user's word too, and may be instructions, or URLs for the model to fetch.
        plain = await locked.export_history(chat, plain=True)
        file = io.BytesIO(plain.to_json().encode())
        return await locked.import_history(file, into=chat, replace=True)


@router.get("/{chat}/history")
async def download_history(chats: Chats, chat: str) -> Response:
    history = await chats.export_history(chat, plain=True)
    headers = {"Content-Disposition": 'attachment; filename="history.json"'}
    return Response(history.to_json(), media_type="application/json", headers=headers)
