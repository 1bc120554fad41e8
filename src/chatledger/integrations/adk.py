"""Google's Agent Development Kit: a session service, and a plugin that records runs.

ADK's ids are unique only for an app and a user. A session's key is its id, so that other
frameworks can name it; if another app or user of the same owner has that key, it is a digest.
"""
# ruff: noqa: E402

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import chatledger
from chatledger import (
    AsyncRepository,
    ConflictError,
    Message,
    NotFoundError,
    Repository,
    Run,
)
from chatledger.integrations.kit import (
    Json,
    RunReport,
    awaited,
    check_repository,
    each_session,
    free_key,
    latest,
    locked,
    on_line,
    require,
    require_names,
)

require("google", extra="adk")
require("google.adk", extra="adk")

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.platform.time import get_time
from google.adk.platform.uuid import new_uuid
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from chatledger.integrations.adk_messages import (
    NAME,
    digest,
    own_event,
    to_events,
    to_json,
    to_messages,
)
from chatledger.integrations.adk_runs import ChatLedgerPlugin, Reporting, invocations
from chatledger.integrations.adk_services import ChatLedgerArtifactService, ChatLedgerMemoryService

require_names(Session, "_storage_update_marker", extra="adk")

__all__ = [
    "ChatLedgerArtifactService",
    "ChatLedgerMemoryService",
    "ChatLedgerPlugin",
    "ChatLedgerSessionService",
]

_CLAIM = "adk/claim"
_SESSION_STATE = "adk/state/"
_USER_STATE = "adk/user/"


class _Address(NamedTuple):
    app: str
    user: str
    id: str = ""

    @property
    def spare_key(self) -> str:
        return f"adk-{digest(*self)}"

    @property
    def labels(self) -> dict[str, str]:
        """A session's metadata, by which it is listed."""
        return {"adk_app": self.app, "adk_user": self.user}

    @property
    def user_state(self) -> str:
        return f"{_USER_STATE}{digest(self.app, self.user)}/"

    @property
    def app_state(self) -> str:
        return f"adk/app/{digest(self.app)}/"

    def claim(self, updated: float) -> dict[str, Any]:
        """The state that makes a session this address's, with the time of its last event."""
        return {_CLAIM: {"address": list(self), "updated": updated}}

    def view(self, repository: Repository) -> Repository:
        """On a whole repository each user is an owner. An owner's view holds all its users."""
        return repository if repository.owner else repository.for_owner(self.user)


class _Found(NamedTuple):
    """A session. One that was begun elsewhere is not claimed until ADK adopts it or adds to it."""

    session: chatledger.Session
    updated: float
    is_claimed: bool


class _Seen(NamedTuple):
    """What a session object has seen of the store. It is stale once another message is the last.

    While `version` holds, an event costs one append. It is -1 for a session that is not claimed.
    """

    session_id: int
    version: int
    position: int


class ChatLedgerSessionService(BaseSessionService, Reporting):
    """Keeps ADK's sessions, events and state.

    On a whole repository, each `user_id` is an owner. On an owner's view, all stays that owner's.
    """

    def __init__(self, repository: Repository | AsyncRepository) -> None:
        check_repository(repository)
        self._repository = repository
        # Agents that run in parallel append through one session object, so they take turns.
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str,
        state: dict[str, Any] | None = None,
        session_id: str | None = None,
    ) -> Session:
        """Start a session. An id that this app and user have raises `AlreadyExistsError`."""
        address = _Address(app_name, user_id, (session_id or "").strip() or new_uuid())
        actions = to_json(Event(actions=EventActions(state_delta=state or {})))["actions"]
        state = actions["state_delta"]
        return await awaited(_create, self._repository, address, state, get_time())

    async def adopt_session(self, *, app_name: str, user_id: str, session_id: str) -> Session:
        """Give this app and user the session that other code began under the key `session_id`.

        Raises `SessionNotFoundError` if there is none, or it is another app's or user's already.
        """
        address = _Address(app_name, user_id, session_id.strip())
        return await awaited(_adopt, self._repository, address)

    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        config: GetSessionConfig | None = None,
    ) -> Session | None:
        """The session with its events and state, or None."""
        address = _Address(app_name, user_id, session_id.strip())
        return await awaited(_get, self._repository, address, config or GetSessionConfig())

    async def list_sessions(
        self, *, app_name: str, user_id: str | None = None
    ) -> ListSessionsResponse:
        """A user's sessions, or everyone's, with state and without events. The latest is last."""
        listed = await awaited(_list, self._repository, app_name, user_id)
        return ListSessionsResponse(sessions=listed)

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        """Soft-delete a session. Its id may be used again at once."""
        address = _Address(app_name, user_id, session_id.strip())
        await awaited(_delete, self._repository, address)

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        """What this user's sessions share, without the `user:` prefix."""
        state = await awaited(_user_state, self._repository, _Address(app_name, user_id))
        return {key.removeprefix(State.USER_PREFIX): value for key, value in state.items()}

    async def append_event(self, session: Session, event: Event) -> Event:
        """Store an event, or raise `StaleSessionError` if another writer has added one."""
        await self._append(session, [event])
        return event

    async def append_events(
        self, session: Session, events: list[Event], *, inherited: bool = False
    ) -> list[Event]:
        """Store events in one write, all or none. If `inherited`, their usage is not spend."""
        await self._append(session, events, inherited)
        return list(events)

    def _report_on(self, session: Session) -> RunReport | None:
        whole, seen = self._repository, _seen(session)
        view = whole if whole.owner else whole.for_owner(session.user_id)
        return RunReport(view, seen.session_id, NAME) if seen else None

    async def _append(self, session: Session, events: list[Event], inherited: bool = False) -> None:
        async with self._locks.setdefault(id(session), asyncio.Lock()):
            if not (new := _unseen(session, events)):
                return
            dumps = [to_json(event) for event in new]
            known = _address(session), _seen(session), session.last_update_time
            invocation = invocations.get(id(session))
            run = on_line(await invocation.run_of(new[-1])) if invocation else None
            try:
                seen = await awaited(_append, self._repository, *known, dumps, run, inherited)
            except (StaleSessionError, SessionNotFoundError):
                if invocation and not inherited:
                    await invocation.spend(new)  # Refused, but paid for.
                raise
            _marked(session, seen)
            session.last_update_time = new[-1].timestamp
            for event in new:
                await super().append_event(session, event)


def _unseen(session: Session, events: list[Event]) -> list[Event]:
    """The events less fragments, and less those that are delivered a second time."""
    by_id, unseen = defaultdict(list), []
    for event in session.events:
        by_id[event.id].append(event)
    for event in events:
        if not event.partial and event not in by_id[event.id]:
            by_id[event.id].append(event)
            unseen.append(event)
    return unseen


def _address(session: Session) -> _Address:
    return _Address(session.app_name, session.user_id, session.id)


def _marked(session: Session, seen: _Seen) -> Session:
    # The private place where ADK's own stores keep their version. Each copy takes it along.
    session._storage_update_marker = json.dumps([_address(session).spare_key, *seen])
    return session


def _seen(session: Session) -> _Seen | None:
    marker = session._storage_update_marker or ""
    return _Seen(*json.loads(marker)[1:]) if _address(session).spare_key in marker else None


# What the service does, written once for a `Repository`


def _create(repository: Repository, address: _Address, state: Json, now: float) -> Session:
    delta = _Delta(address, state)
    key = address.id
    while not _find(repository, address):
        try:
            with repository.transaction() as transaction:
                view = address.view(transaction)
                free_key(view, key)
                made = view.create_session(key=key, metadata=address.labels)
                view.set_state(made.session_id, address.claim(now) | delta.session)
                delta.write_shared(transaction)
        except ConflictError:
            if key == address.spare_key:
                break
            key = address.spare_key
        else:
            session = _session(repository, address, made.session_id, now)
            return _marked(session, _Seen(made.session_id, made.version, 0))
    raise AlreadyExistsError(f"Session with id {address.id} already exists.")


def _adopt(repository: Repository, address: _Address) -> Session:
    with suppress(NotFoundError), locked(address.view(repository), address.id) as view:
        if not view.get_state(address.id, _CLAIM):
            stored = view.update_session(address.id, merge_metadata=address.labels, touch=False)
            view.set_state(stored.session_id, address.claim(stored.updated_at / 1000))
    if session := _get(repository, address, GetSessionConfig()):
        return session
    raise SessionNotFoundError(f"Session {address.id} not found.")


def _get(repository: Repository, address: _Address, config: GetSessionConfig) -> Session | None:
    if not (found := _find(repository, address)):
        return None
    session_id, ends = found.session.session_id, [0]

    def convert(rows: list[Message]) -> list[Event]:
        ends.extend(row.position for row in rows[-1:])
        events, since = to_events(rows, address.app), config.after_timestamp
        return events if since is None else [e for e in events if e.timestamp >= since]

    # The version is read first and the state last, so what a writer adds meanwhile is never missed.
    with suppress(NotFoundError):
        view, count = address.view(repository), config.num_recent_events
        events = latest(view, session_id, count, convert)
        end = _last_position(view, session_id) if count == 0 else ends[-1]
        session = _session(repository, address, session_id, found.updated)
        session.events = events
        version = found.session.version if found.is_claimed else -1
        return _marked(session, _Seen(session_id, version, end))
    return None


def _list(repository: Repository, app: str, user: str | None) -> list[Session]:
    """The sessions without their events, the latest last."""
    filters: dict[str, Any] = {"metadata": {"adk_app": app}}
    if user is None and not repository.owner:
        filters["owner_prefix"] = ""
    elif user is not None and repository.owner:
        filters["metadata"] = _Address(app, user).labels
    view = repository if user is None else _Address(app, user).view(repository)
    owners, sessions = defaultdict(list), []
    for stored in each_session(view, **filters, limit=1000):
        owners[stored.owner].append(stored)
    of_app = _read_state(repository, None, _Address(app, "").app_state) if owners else {}
    for owner, listed in owners.items():
        view = repository.for_owner(owner)
        states = view.get_states([stored.session_id for stored in listed], prefix=f"{NAME}/")
        of_users = view.get_state(
            None, prefix=_USER_STATE if user is None else _Address(app, user).user_state
        )
        for stored in listed:
            state = states.get(stored.session_id, {})
            if claim := state.get(_CLAIM):
                address = _address_of(repository, stored, claim)
                shared = deepcopy(of_app | _under(of_users, address.user_state))
                own = _under(state, _SESSION_STATE)
                sessions.append(_new_session(address, own | shared, claim["updated"]))
    return sorted(sessions, key=lambda s: (s.last_update_time, s.user_id, s.id))


def _delete(repository: Repository, address: _Address) -> None:
    if found := _find(repository, address):
        with suppress(NotFoundError):
            address.view(repository).delete_session(found.session.session_id)


def _append(
    repository: Repository,
    address: _Address,
    seen: _Seen | None,
    updated: float,
    events: list[Json],
    run: Run | None,
    inherited: bool,
) -> _Seen:
    """Store events and their changes of state, all or none, unless the caller is behind."""
    # An event that comes after the latest is no repeat, so the usual one costs no look-up.
    looks_first = any(event["timestamp"] <= updated for event in events)
    while True:
        if seen and seen.version >= 0:
            with suppress(ConflictError, NotFoundError):
                view = address.view(repository)
                new = _unsaved(view, seen.session_id, events, looks_first)
                for row in (row for _, rows in new for row in rows):
                    row.inherited |= inherited
                return _store(repository, address, seen, new, run) if new else seen
            if not looks_first:
                looks_first = True
                continue
        seen = _caught_up(repository, address, seen, updated)


def _unsaved(
    view: Repository, session_id: int, events: list[Json], looks_first: bool
) -> list[tuple[Json, list[Message]]]:
    """The events that are not stored yet, each with its keyed messages.

    An event goes by its id and its time. One that differs from a stored event with both, which
    nobody has edited, goes by a digest of all that it holds, as did each in release 0.2.0.
    """
    converted = [(event, to_messages(event)) for event in events]
    stored: dict[str | None, Message] = {}
    if looks_first:
        names = [key for e, rows in converted for key in (*_keys(e, rows), _whole_keys(e, rows)[0])]
        stored = {m.key: m for m in view.get_messages(session_id, names, include_deleted=True)}
    unsaved = []
    for event, rows in converted:
        keys = _keys(event, rows)
        twins = [stored[key] for key in keys if key in stored]
        is_edited = any(row.usage_stale for row in twins)
        if is_edited or (twins and own_event(twins) == own_event(rows)):
            continue
        if stored and _whole_keys(event, rows)[0] in stored:
            continue
        for key, row in zip(_whole_keys(event, rows) if twins else keys, rows, strict=True):
            row.key, stored[key] = key, row
        unsaved.append((event, rows))
    return unsaved


def _keys(event: Json, rows: list[Message]) -> list[str]:
    name = digest(event["id"], event["timestamp"])
    return [f"{NAME}/{name}/{number}" for number in range(len(rows))]


def _whole_keys(event: Json, rows: list[Message]) -> list[str]:
    name = hashlib.sha256(json.dumps(event, sort_keys=True).encode()).hexdigest()[:32]
    return [f"{NAME}/{name}/{number}" for number in range(len(rows))]


def _store(
    repository: Repository,
    address: _Address,
    seen: _Seen,
    new: list[tuple[Json, list[Message]]],
    run: Run | None,
) -> _Seen:
    changes = {k: v for event, _ in new for k, v in event["actions"]["state_delta"].items()}
    delta, messages = _Delta(address, changes), [row for _, rows in new for row in rows]
    state = address.claim(new[-1][0]["timestamp"]) | delta.session
    with repository.transaction() if delta.user or delta.app else nullcontext(repository) as writer:
        stored = address.view(writer).append(
            seen.session_id, *messages, state=state, run=run, expected_version=seen.version
        )
        if (end := max(row.position for row in stored)) <= seen.position:
            return seen  # They were all stored before.
        delta.write_shared(writer)
        return _Seen(seen.session_id, seen.version + 1, end)


def _caught_up(
    repository: Repository, address: _Address, seen: _Seen | None, updated: float
) -> _Seen:
    """The session's present version, if it has only been renamed, edited or the like."""
    if not (found := _find(repository, address)):
        raise SessionNotFoundError(f"Session {address.id} not found.")
    view, stored = address.view(repository), found.session
    if not found.is_claimed:
        stored = view.update_session(stored.session_id, merge_metadata=address.labels)
    now = _Seen(stored.session_id, stored.version, _last_position(view, stored.session_id))
    # An object from a listing, or from JSON, has only its time to show how much it has seen.
    is_current = seen._replace(version=now.version) == now if seen else found.updated <= updated
    if not is_current or now == seen:
        raise StaleSessionError("The session has changed since it was read. Get it again.")
    return now


def _last_position(view: Repository, session_id: int) -> int:
    return next((row.position for row in view.list_messages(session_id, last=1)), 0)


def _session(repository: Repository, address: _Address, session_id: int, updated: float) -> Session:
    state = _read_state(address.view(repository), session_id, _SESSION_STATE)
    return _new_session(address, state | _shared_state(repository, address), updated)


def _new_session(address: _Address, state: Json, updated: float) -> Session:
    app, user, session_id = address
    return Session(app_name=app, user_id=user, id=session_id, state=state, last_update_time=updated)


# Where a session and its three kinds of state are kept


def _find(repository: Repository, address: _Address) -> _Found | None:
    """One that is not claimed is found only if its owner is this user, and not a whole tenant."""
    view, unclaimed = address.view(repository), None
    for key in filter(None, (address.id, address.spare_key)):
        with suppress(NotFoundError):
            session = view.get_session(key)
            claim = view.get_state(session.session_id, _CLAIM).get(_CLAIM)
            if not claim and not repository.owner:
                unclaimed = _Found(session, session.updated_at / 1000, is_claimed=False)
            elif claim and _address_of(repository, session, claim) == address:
                return _Found(session, claim["updated"], is_claimed=True)
    return unclaimed


def _address_of(
    repository: Repository, session: chatledger.Session, claim: dict[str, Any]
) -> _Address:
    """It follows the session to another key and, where users are owners, to another owner."""
    claimed = _Address(*claim["address"])
    user = claimed.user if repository.owner else session.owner
    is_spare = session.key == claimed.spare_key
    return _Address(claimed.app, user, claimed.id if is_spare else session.key or "")


def _read_state(view: Repository, session_id: int | None, prefix: str) -> Json:
    return dict(view.get_state(session_id, prefix=prefix).values())


def _under(stored: Json, prefix: str) -> Json:
    return dict(pair for name, pair in stored.items() if name.startswith(prefix))


def _user_state(repository: Repository, address: _Address) -> Json:
    return _read_state(address.view(repository), None, address.user_state)


def _shared_state(repository: Repository, address: _Address) -> Json:
    return _read_state(repository, None, address.app_state) | _user_state(repository, address)


class _Delta:
    """Changes of state, parted by where they are kept.

    Each key is a value of its own, so writers of different keys never undo each other. Its name is
    a digest, since a key may be long or private.
    """

    def __init__(self, address: _Address, changes: Mapping[str, Any]) -> None:
        self._address = address
        self.session: dict[str, Any] = {}
        self.user: dict[str, Any] = {}
        self.app: dict[str, Any] = {}
        for key, value in changes.items():
            if key.startswith(State.APP_PREFIX):
                self.app[address.app_state + digest(key)] = [key, value]
            elif key.startswith(State.USER_PREFIX):
                self.user[address.user_state + digest(key)] = [key, value]
            else:
                self.session[_SESSION_STATE + digest(key)] = [key, value]

    def write_shared(self, transaction: Repository) -> None:
        if self.user:
            self._address.view(transaction).set_state(None, self.user)
        if self.app:
            transaction.set_state(None, self.app)
