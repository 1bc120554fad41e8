"""Google's Agent Development Kit: a memory service and an artifact service.

A memory is a message that its session's state lists as remembered. An event that the session
service has stored is remembered where it is, so an edit or a redaction reaches the memory too.
Other events are copied to a session of their own. So are artifacts, as messages with a file.
"""
# ruff: noqa: E402

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from chatledger import (
    AsyncRepository,
    FormatError,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
)
from chatledger.integrations.kit import (
    Json,
    awaited,
    check_repository,
    dig,
    each_session,
    locked,
    open_session,
    require,
)

require("google", extra="adk")
require("google.adk", extra="adk")

from google.adk.artifacts import BaseArtifactService, artifact_util
from google.adk.artifacts.base_artifact_service import ArtifactVersion, ensure_part
from google.adk.errors.input_validation_error import InputValidationError
from google.adk.events import Event
from google.adk.memory import BaseMemoryService
from google.adk.memory.base_memory_service import SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.genai.types import Blob, Content, Part

from chatledger.integrations.adk_messages import digest, event_id

__all__ = ["ChatLedgerArtifactService", "ChatLedgerMemoryService"]

_MEMORIES, _FORGOTTEN, _ARTIFACTS = "adk_memory", "adk_forgotten", "adk_artifacts/"
_MOST_MEMORIES, _MOST_HITS, _LONGEST_QUERY = 10, 10_000, 1000
_MOST_REFERENCES = 5
_STORAGE = "chatledger_storage"
_OF_USER = "user:"
_BYTES = "application/octet-stream"


class _Service:
    def __init__(self, repository: Repository | AsyncRepository) -> None:
        check_repository(repository)
        self._repository = repository

    def _of(self, user_id: str) -> Repository | AsyncRepository:
        return self._repository if self._repository.owner else self._repository.for_owner(user_id)


def _own_session(view: Repository, key: str) -> int:
    """A session that is no chat. By its metadata, listings and idle purges pass it over."""
    return open_session(view, key, metadata={_STORAGE: True}).session_id


# Memory


class _Whose(NamedTuple):
    app: str
    user: str
    session: str = ""

    @property
    def label(self) -> Json:
        return {_MEMORIES: digest(self.app, self.user)}


class ChatLedgerMemoryService(_Service, BaseMemoryService):
    """Remembers what was said, and finds it with `recall`: by words and, with an embedder, meaning.

    On a whole repository, each `user_id` is an owner. On an owner's view, all stays that owner's.
    """

    async def add_session_to_memory(self, session: Session) -> None:
        whose = _Whose(session.app_name, session.user_id, session.id)
        await awaited(_remember, self._of(whose.user), whose, list(session.events), replace=True)

    async def add_events_to_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        events: Sequence[Event],
        session_id: str | None = None,
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        whose = _Whose(app_name, user_id, session_id or "")
        await awaited(_remember, self._of(user_id), whose, list(events))

    async def add_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        memories: Sequence[MemoryEntry],
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Remember these texts. One whose `id` is already remembered is passed over."""
        events, given = [], {}
        for memory in memories:
            event = Event(id=memory.id or "", author=memory.author or "", content=memory.content)
            if not _text(event):
                raise InvalidInputError("memories: only text can be remembered")
            events.append(event)
            given[event.id] = memory.model_dump(
                mode="json", exclude={"content", "id"}, exclude_defaults=True
            )
        await awaited(_remember, self._of(user_id), _Whose(app_name, user_id), events, given=given)

    async def search_memory(
        self, *, app_name: str, user_id: str, query: str
    ) -> SearchMemoryResponse:
        """The text of the ten best memories, which may be the neighbours of one that matches."""
        whose, query = _Whose(app_name, user_id), query[:_LONGEST_QUERY]
        found = await awaited(_search, self._of(user_id), whose, query)
        return SearchMemoryResponse(memories=found)

    async def delete_memory(
        self, *, app_name: str, user_id: str, memory_id: str | None = None
    ) -> None:
        """Forget one memory, even if its session is added again. The chat keeps its message."""
        if memory_id:
            await awaited(_forget, self._of(user_id), _Whose(app_name, user_id), memory_id)


def _text(event: Event) -> str:
    parts = (event.content and event.content.parts) or []
    return "\n".join(part.text for part in parts if part.text and not part.thought)


def _chat(view: Repository, whose: _Whose) -> tuple[int, dict[str, int]]:
    """The session service's session or 0, and the ids of its messages by those of their events."""
    for key in filter(None, (whose.session, f"adk-{digest(*whose)}")):
        with suppress(NotFoundError, InvalidInputError):
            chat = view.get_session(key)
            if dig(view.get_state(key, "adk/claim"), "adk/claim", "address") == list(whose):
                rows = view.list_messages(chat.session_id, include_compacted=True, load_media=False)
                said = (row for row in reversed(rows) if row.text and row.role != "tool")
                return chat.session_id, {event_id(row): row.message_id for row in said}
    return 0, {}


def _remember(
    view: Repository,
    whose: _Whose,
    events: list[Event],
    *,
    replace: bool = False,
    given: Mapping[str, Json] | None = None,
) -> None:
    chat, stored = _chat(view, whose)
    # What the chat has had and lost since, by a delete, is not brought back by a copy.
    others = (
        {} if chat and replace else {e.id: e for e in events if e.id not in stored and _text(e)}
    )
    key = f"adk-memory-{digest(*whose)}"
    for session in filter(None, (chat, _own_session(view, key) if others else key)):
        with suppress(NotFoundError), locked(view, session) as transaction:
            state = transaction.get_state(session, _MEMORIES, _FORGOTTEN)
            before, forgotten = state.get(_MEMORIES, []), state.get(_FORGOTTEN, [])
            listed = _merged([] if replace else before, events, given or {})
            ids = stored if session == chat else {m["id"]: m["message"] for m in before}
            for memory in listed:
                name = memory["id"]
                memory["message"] = None if name in forgotten else ids.get(name)
                if session != chat and name in others and not (ids.get(name) or name in forgotten):
                    [copy] = transaction.append(session, _copy(others[name]))
                    memory["message"] = copy.message_id
            _keep(transaction, session, whose, before, listed)


def _merged(listed: list[Json], events: list[Event], given: Mapping[str, Json]) -> list[Json]:
    """All events are listed, text or not, so that a rewind finds where its invocation began."""
    merged = {memory["id"]: dict(memory) for memory in listed}
    for event in events:
        if start := event.actions.rewind_before_invocation_id:
            names = list(merged)
            first = next((n for n in names if merged[n]["invocation"] == start), None)
            for name in names[names.index(first) :] if first else ():
                del merged[name]
        elif event.id not in merged:
            time = datetime.fromtimestamp(event.timestamp).isoformat()
            entry = {"author": event.author or None, "timestamp": time} | given.get(event.id, {})
            merged[event.id] = {"id": event.id, "invocation": event.invocation_id, "entry": entry}
    return list(merged.values())


def _copy(event: Event) -> Message:
    is_reply = event.content and event.content.role == "model"
    return Message(
        role="assistant" if is_reply else "user",
        name=event.author if is_reply else "",
        content=_text(event),
        created_at=max(0, int(event.timestamp * 1000)),
        inherited=True,  # It was paid for where it was said.
    )


def _keep(
    transaction: Repository, session: int | str, whose: _Whose, before: list[Json], now: list[Json]
) -> None:
    found = transaction.update_session(session, merge_metadata=whose.label, touch=False)
    transaction.set_state(session, {_MEMORIES: now})
    if _STORAGE in found.metadata:
        for gone in {m["message"] for m in before} - {None, *(m["message"] for m in now)}:
            with suppress(NotFoundError):
                transaction.delete_message(session, gone)


def _search(view: Repository, whose: _Whose, query: str) -> list[MemoryEntry]:
    limit = 4 * _MOST_MEMORIES  # A chat may have gone on since it was remembered.
    forks: list[int] = []  # They have a chat's label but not its list, and would hide its messages.
    while True:
        hits = view.recall(
            query, limit=limit, metadata=whose.label, exclude=forks, load_media=False
        )
        ids = {hit.session.session_id for hit in hits}
        states = view.get_states(list(ids), prefix=_MEMORIES)
        if unlisted := ids.difference(states):
            forks += unlisted
            continue
        listed = {(s, m["message"]): m for s in states for m in states[s][_MEMORIES]}
        found = [
            MemoryEntry(id=memory["id"], content=_content(hit.message), **memory["entry"])
            for hit in hits
            if (memory := listed.get((hit.session.session_id, hit.message.message_id)))
        ]
        if len(found) >= _MOST_MEMORIES or len(hits) < limit or limit == _MOST_HITS:
            return found[:_MOST_MEMORIES]
        limit = min(8 * limit, _MOST_HITS)


def _content(row: Message) -> Content:
    return Content(role="model" if row.role == "assistant" else "user", parts=[Part(text=row.text)])


def _forget(view: Repository, whose: _Whose, memory_id: str) -> None:
    labels = whose.label, whose.label | {_STORAGE: True}
    ids = [found.session_id for label in labels for found in each_session(view, metadata=label)]
    for session, state in view.get_states(ids, prefix=_MEMORIES).items():
        if any(memory["id"] == memory_id for memory in state[_MEMORIES]):
            with suppress(NotFoundError), locked(view, session) as transaction:
                held = transaction.get_state(session, _MEMORIES, _FORGOTTEN)
                before, forgotten = held[_MEMORIES], {*held.get(_FORGOTTEN, ()), memory_id}
                now = [m | {"message": None} if m["id"] == memory_id else m for m in before]
                transaction.set_state(session, {_FORGOTTEN: sorted(forgotten)})
                _keep(transaction, session, whose, before, now)


# Artifacts


class _File(NamedTuple):
    """`session` is None for a file that all of a user's sessions share."""

    app: str
    user: str
    session: str | None
    name: str

    @property
    def key(self) -> str:
        return f"adk-artifacts-{digest(self.app, self.user, self.session)}"

    @property
    def prefix(self) -> str:
        return f"{_ARTIFACTS}{digest(self.name)}/"

    def state_name(self, version: int) -> str:
        return f"{self.prefix}{version:012}"


def _file(app: str, user: str, session: str | None, name: str) -> _File:
    if session is None or name.startswith(_OF_USER):
        return _File(app, user, None, _OF_USER + name.removeprefix(_OF_USER))
    return _File(app, user, session, name)


class ChatLedgerArtifactService(_Service, BaseArtifactService):
    """Keeps ADK's files and their versions as media, so equal bytes are stored once.

    On a whole repository, each `user_id` is an owner. On an owner's view, all stays that owner's.
    """

    async def save_artifact(
        self,
        *,
        app_name: str,
        user_id: str,
        filename: str,
        artifact: Part | dict[str, Any],
        session_id: str | None = None,
        custom_metadata: dict[str, Any] | None = None,
    ) -> int:
        file, part = _file(app_name, user_id, session_id, filename), ensure_part(artifact)
        _referred_to(part, file, session_id)
        return await awaited(_save, self._of(user_id), file, part, custom_metadata or {})

    async def load_artifact(
        self,
        *,
        app_name: str,
        user_id: str,
        filename: str,
        session_id: str | None = None,
        version: int | None = None,
    ) -> Part | None:
        file = _file(app_name, user_id, session_id, filename)
        for _ in range(_MOST_REFERENCES + 1):
            part = await awaited(_load, self._of(user_id), file, version)
            if not (part and (target := _referred_to(part, file, session_id))):
                return part
            file, version = target
        raise InputValidationError("The artifact refers to others too many times over.")

    async def list_artifact_keys(
        self, *, app_name: str, user_id: str, session_id: str | None = None
    ) -> list[str]:
        names = set()
        for session in {None, session_id}:
            key = _File(app_name, user_id, session, "").key
            found = await awaited(_read, self._of(user_id), key, prefix=_ARTIFACTS)
            names |= {saved["filename"] for saved in found.values()}
        return sorted(names)

    async def delete_artifact(
        self, *, app_name: str, user_id: str, filename: str, session_id: str | None = None
    ) -> None:
        """Delete all versions. Their bytes are soft-deleted, and go with the next `purge`."""
        await awaited(_delete, self._of(user_id), _file(app_name, user_id, session_id, filename))

    async def list_versions(
        self, *, app_name: str, user_id: str, filename: str, session_id: str | None = None
    ) -> list[int]:
        found = await self.list_artifact_versions(
            app_name=app_name, user_id=user_id, filename=filename, session_id=session_id
        )
        return [version.version for version in found]

    async def list_artifact_versions(
        self, *, app_name: str, user_id: str, filename: str, session_id: str | None = None
    ) -> list[ArtifactVersion]:
        file = _file(app_name, user_id, session_id, filename)
        found = await awaited(_read, self._of(user_id), file.key, prefix=file.prefix)
        return [ArtifactVersion(**saved["version"]) for saved in found.values()]

    async def get_artifact_version(
        self,
        *,
        app_name: str,
        user_id: str,
        filename: str,
        session_id: str | None = None,
        version: int | None = None,
    ) -> ArtifactVersion | None:
        file = _file(app_name, user_id, session_id, filename)
        saved = await awaited(_saved, self._of(user_id), file, version)
        return ArtifactVersion(**saved["version"]) if saved else None


def _referred_to(part: Part, file: _File, session: str | None) -> tuple[_File, int] | None:
    """The file and version that a part stands for. It must be one that this session may read."""
    if not (part.file_data and artifact_util.is_artifact_ref(part)):
        return None
    uri = artifact_util.parse_artifact_uri(part.file_data.file_uri or "")
    if not uri or (uri.app_name, uri.user_id) != file[:2] or uri.session_id not in (None, session):
        raise InputValidationError("An artifact can refer only to its own user's and session's.")
    return _file(file.app, file.user, uri.session_id, uri.filename), uri.version


def _read(view: Repository, key: str, *names: str, **options: Any) -> Json:
    with suppress(NotFoundError):
        return view.get_state(key, *names, **options)
    return {}


def _saved(view: Repository, file: _File, version: int | None) -> Json | None:
    names = [] if version is None else [file.state_name(version)]
    return next(iter(_read(view, file.key, *names, prefix=file.prefix, last=1).values()), None)


def _save(view: Repository, file: _File, part: Part, metadata: Json) -> int:
    mime_type: str | None
    if part.inline_data:
        data, mime_type = part.inline_data.data, part.inline_data.mime_type
        rest = part.model_copy(update={"inline_data": part.inline_data.model_copy()})
        vars(rest.inline_data)["data"] = data and b""
    elif part.text is not None:
        data, mime_type = part.text.encode(errors="surrogatepass"), "text/plain"
        rest = part.model_copy(update={"text": ""})
    elif part.file_data:
        data, rest = None, part
        mime_type = None if artifact_util.is_artifact_ref(part) else part.file_data.mime_type
    else:
        raise InputValidationError("An artifact must have text, inline data or file data.")
    about = ArtifactVersion(version=0, canonical_uri="", custom_metadata=metadata)
    try:
        saved: Json = {
            "filename": file.name,
            "part": rest.model_dump(mode="json", exclude_none=True),
        }
        described = about.model_dump(mode="json") | {"mime_type": mime_type}
    except ValueError:
        raise FormatError("an artifact's metadata must be JSON") from None
    media = view.put_media(data, _BYTES, filename=file.name) if data else None
    session = _own_session(view, file.key)
    with locked(view, session) as transaction:
        version = dig(_saved(transaction, file, None), "version", "version")
        version = 0 if version is None else version + 1
        if media:
            [row] = transaction.append(session, Message(role="user", parts=[media]))
            saved["message"] = row.message_id
        uri = artifact_util.get_artifact_uri(file.app, file.user, file.name, version, file.session)
        saved["version"] = described | {"version": version, "canonical_uri": uri}
        transaction.set_state(session, {file.state_name(version): saved})
    return int(version)


def _load(view: Repository, file: _File, version: int | None) -> Part | None:
    if not (saved := _saved(view, file, version)):
        return None
    part = Part.model_validate(saved["part"])
    if "message" not in saved:  # An empty file of no type is what a rewind leaves of a later one.
        return None if part == Part(inline_data=Blob(mime_type=_BYTES, data=b"")) else part
    with suppress(NotFoundError):
        for media in view.get_message(file.key, saved["message"]).parts:
            data = base64.b64decode(vars(media)["data"])
            if part.inline_data:
                part.inline_data.data = data
            else:
                part.text = data.decode(errors="surrogatepass")
            return part
    return None


def _delete(view: Repository, file: _File) -> None:
    with suppress(NotFoundError), locked(view, file.key) as transaction:
        found = transaction.get_state(file.key, prefix=file.prefix)
        ids = [saved["message"] for saved in found.values() if "message" in saved]
        for row in transaction.get_messages(file.key, ids, load_media=False):
            transaction.delete_message(file.key, row.message_id)
        transaction.set_state(file.key, dict.fromkeys(found))
