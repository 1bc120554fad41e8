"""The service itself, and the only module that uses a private name of ADK's."""

import asyncio
import json
from collections import defaultdict
from typing import Any
from weakref import WeakValueDictionary

from google.adk.events import Event, EventActions
from google.adk.platform.time import get_time
from google.adk.platform.uuid import new_uuid
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from chatledger import AsyncRepository, Repository
from chatledger.integrations.adk import sessions
from chatledger.integrations.adk.addresses import Address, read_user_state
from chatledger.integrations.adk.events import to_json
from chatledger.integrations.adk.sessions import Seen
from chatledger.integrations.kit import awaited, check_repository


class ChatLedgerSessionService(BaseSessionService):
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
        address = Address(app_name, user_id, (session_id or "").strip() or new_uuid())
        actions = to_json(Event(actions=EventActions(state_delta=state or {})))["actions"]
        return _marked(
            *await awaited(
                sessions.create, self._repository, address, actions["state_delta"], get_time()
            )
        )

    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        config: GetSessionConfig | None = None,
    ) -> Session | None:
        """The session with its events and state, or None."""
        address = Address(app_name, user_id, session_id.strip())
        found = await awaited(sessions.get, self._repository, address, config or GetSessionConfig())
        return _marked(*found) if found else None

    async def list_sessions(
        self, *, app_name: str, user_id: str | None = None
    ) -> ListSessionsResponse:
        """A user's sessions, or everyone's, with state and without events. The latest is last."""
        listed = await awaited(sessions.list_all, self._repository, app_name, user_id)
        return ListSessionsResponse(sessions=listed)

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        """Soft-delete a session. Its id may be used again at once."""
        address = Address(app_name, user_id, session_id.strip())
        await awaited(sessions.delete, self._repository, address)

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        """What this user's sessions share, without the `user:` prefix."""
        state = await awaited(read_user_state, self._repository, Address(app_name, user_id))
        return {key.removeprefix(State.USER_PREFIX): value for key, value in state.items()}

    async def append_event(self, session: Session, event: Event) -> Event:
        """Store an event, or raise `StaleSessionError` if another writer has added one."""
        await self._append(session, [event])
        return event

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        """Store events in one write, all or none."""
        await self._append(session, events)
        return list(events)

    async def _append(self, session: Session, events: list[Event]) -> None:
        async with self._locks.setdefault(id(session), asyncio.Lock()):
            if not (new := _unseen(session, events)):
                return
            dumps = [to_json(event) for event in new]
            known = _address(session), _seen(session), session.last_update_time
            _marked(session, await awaited(sessions.append, self._repository, *known, dumps))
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


def _address(session: Session) -> Address:
    return Address(session.app_name, session.user_id, session.id)


def _marked(session: Session, seen: Seen) -> Session:
    # Where ADK's own stores keep their version. It goes along with each copy that ADK makes.
    session._storage_update_marker = json.dumps([_address(session).spare_key, *seen])
    return session


def _seen(session: Session) -> Seen | None:
    marker = session._storage_update_marker or ""
    return Seen(*json.loads(marker)[1:]) if _address(session).spare_key in marker else None
