"""The Claude Agent SDK: a session store."""
# ruff: noqa: E402

from contextlib import suppress
from functools import partial

from chatledger import (
    AsyncRepository,
    ConflictError,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
    Session,
)
from chatledger.formats import claude_code
from chatledger.integrations.kit import (
    Cache,
    Json,
    awaited,
    check_repository,
    dig,
    each_session,
    locked,
    open_session,
    require,
)

require("claude_agent_sdk", extra="claude-agent")

from claude_agent_sdk import (
    SessionKey,
    SessionListSubkeysKey,
    SessionStore,
    SessionStoreEntry,
    SessionStoreListEntry,
    SessionSummaryEntry,
    fold_session_summary,
)

__all__ = ["ChatLedgerSessionStore"]

_ENTRY_BYTES = 400  # Of a key and an id in a `Cache`.


class ChatLedgerSessionStore(SessionStore):
    """Keeps each of the SDK's sessions in one of ours, and its sub-agents as child runs there."""

    def __init__(self, repository: Repository | AsyncRepository) -> None:
        check_repository(repository)
        self._repository = repository
        self._met = Cache()  # By key, the id of the session that was last loaded or written.

    def session_key(self, project_key: str, session_id: str) -> str:
        """The key by which the repository's own methods find one of the SDK's sessions."""
        return claude_code.session_key(project_key, session_id)

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store entries, all or none. One whose `uuid` is already stored is passed over.

        Entries go on in the session that this store last loaded or wrote. If that is gone, they
        raise `ConflictError`, so that a running agent cannot bring back what was erased.
        """
        if not entries:
            return
        met = None if _begin_transcript(key, entries) else self._met.get(_key(key))
        try:
            session_id = await awaited(_append, self._repository, key, met, entries)
        except NotFoundError:
            raise ConflictError(f"session {_key(key)!r} was deleted while its agent ran") from None
        self._met.put(_key(key), session_id, _ENTRY_BYTES)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """The entries, with the messages in them as they now are; or None."""
        with suppress(NotFoundError):
            session_id, entries = await awaited(_load, self._repository, key)
            self._met.put(_key(key), session_id, _ENTRY_BYTES)
            return entries or None
        return None

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        listed = await awaited(_list, self._repository, project_key)
        return [{"session_id": name, "mtime": listed[name].updated_at} for name in listed]

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        return await awaited(_summaries, self._repository, project_key)

    async def delete(self, key: SessionKey) -> None:
        """Soft-delete a session, or a sub-agent's messages. A new transcript may take the key."""
        await awaited(_delete, self._repository, key)

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        head = await awaited(_head, self._repository, _key(key))
        return [subpath for subpath in head.get("paths", ()) if subpath]


def _key(key: SessionListSubkeysKey) -> str:
    return claude_code.session_key(key["project_key"], key["session_id"])


def _subpath(key: SessionKey) -> str:
    if key.get("subpath") == "":
        raise InvalidInputError("subpath: leave it out for the main transcript")
    return key.get("subpath") or ""


def _head(repository: Repository, session: int | str) -> Json:
    with suppress(NotFoundError):
        return dict(repository.get_state(session, claude_code.HEAD).get(claude_code.HEAD, {}))
    return {}


def _begin_transcript(key: SessionKey, entries: list[SessionStoreEntry]) -> bool:
    """A compaction also starts a chain of parents, but names the entry that it follows."""
    first = next((entry for entry in entries if dig(entry, "uuid")), None)
    follows = dig(first, "parentUuid") or dig(first, "logicalParentUuid")
    return bool(first) and not (follows or _subpath(key))


def _append(
    repository: Repository, key: SessionKey, met: int | None, entries: list[SessionStoreEntry]
) -> int:
    subpath, labels = _subpath(key), claude_code.labels(key["project_key"])
    session = met or open_session(repository, _key(key), metadata=labels).session_id
    with locked(repository, session) as transaction:

        def get_messages(keys: list[str], of: str) -> list[Message]:
            source = claude_code.session_key(key["project_key"], of) if of else session
            with suppress(NotFoundError):
                return transaction.get_messages(source, keys, load_media=False)
            return []

        plan = claude_code.Plan(subpath, partial(transaction.get_state, session), get_messages)
        plan.add(entries)
        if not plan.added:
            return session
        if not subpath:
            telling = _read(transaction, session, "", only_telling=True)
            plan.state[claude_code.HEAD]["telling"] = _telling(key, telling | plan.added)
        previous = 0
        for step in plan.steps:
            run = transaction.record_run(session, step.key, **step.report(previous))
            transaction.append(session, *step.messages, run=run)
            previous = run.run_id
        transaction.append(session, state=plan.state)  # Unlike `set_state`, that is activity.
        if plan.title:
            transaction.update_session(session, title=plan.title)
    return session


def _load(repository: Repository, key: SessionKey) -> tuple[int, list[SessionStoreEntry]]:
    subpath, session_id = _subpath(key), repository.get_session(_key(key)).session_id
    return session_id, list(_read(repository, session_id, subpath).values())


def _read(
    repository: Repository, session: int | str, subpath: str, *, only_telling: bool = False
) -> Json:
    head = _head(repository, session)
    if not (prefix := claude_code.prefix(subpath, head)):
        return {}
    with suppress(NotFoundError):
        names = head.get("telling", ()) if only_telling else ()
        state = repository.get_state(session, *names, prefix=prefix)
        keys = claude_code.row_keys(state)
        rows = repository.get_messages(session, keys) if keys else []
        # A rewind or a regeneration has set the others aside.
        return claude_code.entries(state, [row for row in rows if subpath or not row.aside])
    return {}


def _telling(key: SessionKey, entries: Json) -> list[str]:
    """The names of the few entries that the SDK's summary of them all is made from.

    The summary itself quotes prompts, so storing it would keep them past an edit or a redaction.
    """
    summary: SessionSummaryEntry = {"session_id": key["session_id"], "mtime": 0, "data": {}}
    sources = {}
    for name, entry in entries.items():
        before, summary = summary["data"], fold_session_summary(summary, key, [entry])
        for fact in {*before, *summary["data"]}:
            if before.get(fact) != summary["data"].get(fact):
                sources[fact] = name
    return sorted(set(sources.values()))


def _list(repository: Repository, project_key: str) -> dict[str, Session]:
    """By the SDK's ids. A fork of ours has the same metadata, but not the key."""
    listed = each_session(repository, metadata=claude_code.labels(project_key))
    named = ((claude_code.session_id(session.key or ""), session) for session in listed)
    return {
        name: session
        for name, session in named
        if session.key == claude_code.session_key(project_key, name)
    }


def _summaries(repository: Repository, project_key: str) -> list[SessionSummaryEntry]:
    summaries = []
    for name, session in _list(repository, project_key).items():
        key: SessionKey = {"project_key": project_key, "session_id": name}
        if entries := _read(repository, session.session_id, "", only_telling=True):
            summary = fold_session_summary(None, key, list(entries.values()))
            summary["mtime"] = session.updated_at
            summaries.append(summary)
    return summaries


def _delete(repository: Repository, key: SessionKey) -> None:
    session, subpath = _key(key), _subpath(key)
    with suppress(NotFoundError), locked(repository, session) as transaction:
        head = _head(transaction, session)
        if not subpath:
            transaction.delete_session(session)
        elif prefix := claude_code.prefix(subpath, head):
            state = transaction.get_state(session, prefix=prefix)
            keys = claude_code.row_keys(state)
            for row in transaction.get_messages(session, keys, load_media=False):
                transaction.delete_message(session, row.message_id)
            del head["paths"][subpath]
            transaction.set_state(session, dict.fromkeys(state) | {claude_code.HEAD: head})
