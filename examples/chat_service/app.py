"""The routes. Workers share nothing but the database, so any of them can serve any request."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Cookie, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles

import chatledger
from chatledger import AsyncRepository
from chatledger.formats import ai_sdk
from chatledger.integrations import use_chat

from .agent import answer
from .model import Json, Model

MAX_BODY_BYTES = 8 * 2**20
# chatledger's errors never quote message text, so clients may see them. Any other is a 500.
REFUSALS: dict[type[Exception], tuple[int, str]] = {
    chatledger.NotFoundError: (404, ""),
    chatledger.ConflictError: (409, ""),
    chatledger.LimitError: (413, ""),
    chatledger.FormatError: (422, ""),
    chatledger.InvalidInputError: (422, ""),
    chatledger.TransientError: (503, "The database is unavailable."),
    # FastAPI's own answer quotes the input, and becomes a 500 where that is half an emoji.
    RequestValidationError: (422, "The request is malformed."),
}
# An upload may be HTML or SVG, whatever its type claims. With these, no browser runs it.
DOWNLOAD_HEADERS = {
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private",
}

api = APIRouter(prefix="/api")


async def own_chats(request: Request, user: Annotated[str, Cookie()] = "demo") -> AsyncRepository:
    """PLACEHOLDER: this believes any caller's cookie. Verify a login here before you deploy."""
    repository: AsyncRepository = request.state.repository
    return repository.for_owner(user)  # It reaches only this user's rows, so no route checks that.


Chats = Annotated[AsyncRepository, Depends(own_chats)]


@api.post("/chat")
async def send(request: Request, chats: Chats, body: Json) -> Response:
    """A question, an edit, a regenerate or a decision."""
    state = request.state
    month = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    if sum(total.total_tokens for total in await chats.usage(since=month)) >= state.monthly_tokens:
        raise HTTPException(429, "You have used this month's tokens.")
    if "/" in (chat := str(body.get("id"))):
        raise HTTPException(422, "A chat's id goes into paths, so it may have no slash.")
    work = partial(answer, state.model, chats, chat)
    events = await use_chat.respond(chats, body, work, spawn=state.tasks.create_task)
    return StreamingResponse(events, headers=ai_sdk.HEADERS)


@api.get("/chats")
async def sidebar(chats: Chats) -> list[Json]:
    return [{"id": s.key, "title": s.title} for s in (await chats.list_sessions(limit=50)).items]


@api.get("/chat/{chat}")
async def history(chats: Chats, chat: str, before: int | None = None) -> Json:
    return await use_chat.history(chats, chat, before=before)


@api.get("/chat/{chat}/stream")
async def resume(chats: Chats, chat: str) -> Response:
    if events := await use_chat.resume(chats, chat):
        return StreamingResponse(events, headers=ai_sdk.HEADERS)
    return Response(status_code=204)


@api.post("/chat/{chat}/stop", status_code=204)
async def stop(chats: Chats, chat: str) -> None:
    """`useChat`'s own `stop` only hangs up, which the answer outlives."""
    await chats.stop_run(chat)


@api.post("/chat/{chat}/variants/{message_id}", status_code=204)
async def switch_variant(chats: Chats, chat: str, message_id: int) -> None:
    await chats.switch_variant(chat, message_id)


@api.post("/media")
async def upload(request: Request, chats: Chats) -> Json:
    part = await chats.put_media(await request.body(), request.headers.get("content-type", ""))
    return {"type": "file", "mediaType": part.mime_type, "url": f"/api/media/{part.media_id}"}


@api.get("/media/{media_id}")
async def download(chats: Chats, media_id: str) -> Response:
    data = await chats.get_media(media_id)
    return Response(data, media_type="application/octet-stream", headers=DOWNLOAD_HEADERS)


async def refuse(status: int, detail: str, request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": detail or str(error)}, status)


def create_app(url: str, model: Model, monthly_tokens: int) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        # A shutdown waits for the answers under way.
        async with AsyncRepository(url, media="database") as chats, asyncio.TaskGroup() as tasks:
            settings = {"model": model, "monthly_tokens": monthly_tokens}
            yield {"repository": chats, "tasks": tasks, **settings}

    app = FastAPI(title="Chat service", lifespan=lifespan, max_body_size=MAX_BODY_BYTES)
    for kind, refusal in REFUSALS.items():
        app.add_exception_handler(kind, partial(refuse, *refusal))
    app.include_router(api)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app
