"""What the service does, written once for a `Repository`."""

from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import cache, partial
from typing import Any, NamedTuple

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.sessions import Session
from google.adk.sessions.base_session_service import GetSessionConfig

from chatledger import ConflictError, Message, NotFoundError, Repository
from chatledger.formats.shared.wire import Json
from chatledger.integrations.adk.addresses import (
    CLAIM,
    Address,
    Delta,
    address_of,
    find,
    read_app_state,
    read_state,
    read_user_state,
)
from chatledger.integrations.adk.events import to_events, to_messages
from chatledger.integrations.kit import each_session, free_key, latest


class Seen(NamedTuple):
    """What a session object has seen of the store. It is stale once another message is the last.

    While `version` holds, an event costs one append. It is -1 for a session that is not claimed.
    """

    session_id: int
    version: int
    position: int


def create(
    repository: Repository, address: Address, state: Json, now: float
) -> tuple[Session, Seen]:
    delta = Delta(address, state)
    taken = AlreadyExistsError(f"Session with id {address.id} already exists.")
    key = address.id
    while not find(repository, address):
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
            return session, Seen(made.session_id, made.version, 0)
    raise taken


def get(
    repository: Repository, address: Address, config: GetSessionConfig
) -> tuple[Session, Seen] | None:
    if not (found := find(repository, address)):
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
        return session, Seen(session_id, found.session.version if found.is_claimed else -1, end)
    return None


def list_all(repository: Repository, app: str, user: str | None) -> list[Session]:
    """The sessions without their events, the latest last."""
    filters: dict[str, Any] = {"metadata": {"adk_app": app}}
    if user is None and not repository.owner:
        filters["owner_prefix"] = ""
    elif user is not None and repository.owner:
        filters["metadata"] = Address(app, user).labels
    view = repository if user is None else Address(app, user).view(repository)
    shared, sessions = cache(partial(_shared_state, repository)), []
    for stored in each_session(view, **filters):
        with suppress(NotFoundError):
            claims = repository.for_owner(stored.owner).get_state(stored.session_id, CLAIM)
            if claim := claims.get(CLAIM):
                address = address_of(repository, stored, claim)
                state = read_state(repository, address, stored.session_id)
                state |= deepcopy(shared(address._replace(id="")))
                sessions.append(_new_session(address, state, claim["updated"]))
    return sorted(sessions, key=lambda s: (s.last_update_time, s.user_id, s.id))


def delete(repository: Repository, address: Address) -> None:
    if found := find(repository, address):
        with suppress(NotFoundError):
            address.view(repository).delete_session(found.session.session_id)


def append(
    repository: Repository, address: Address, seen: Seen | None, updated: float, events: list[Json]
) -> Seen:
    """Store events and their changes of state, all or none, unless the caller is behind."""
    messages = [message for event in events for message in to_messages(event)]
    changes = {k: v for event in events for k, v in event["actions"]["state_delta"].items()}
    delta = Delta(address, changes)
    state = address.claim(events[-1]["timestamp"]) | delta.session
    while True:
        if seen and seen.version >= 0:
            is_shared = delta.user or delta.app
            with (
                suppress(ConflictError, NotFoundError),
                repository.transaction() if is_shared else nullcontext(repository) as writer,
            ):
                stored = address.view(writer).append(
                    seen.session_id, *messages, state=state, expected_version=seen.version
                )
                if (end := max(row.position for row in stored)) <= seen.position:
                    return seen  # They were all stored before.
                delta.write_shared(writer)
                return Seen(seen.session_id, seen.version + 1, end)
        seen = _caught_up(repository, address, seen, updated)


def _caught_up(repository: Repository, address: Address, seen: Seen | None, updated: float) -> Seen:
    """The session's present version, if it has only been renamed, edited or the like."""
    if not (found := find(repository, address)):
        raise SessionNotFoundError(f"Session {address.id} not found.")
    view, stored = address.view(repository), found.session
    if not found.is_claimed:
        stored = view.update_session(stored.session_id, metadata=stored.metadata | address.labels)
    now = Seen(stored.session_id, stored.version, _last_position(view, stored.session_id))
    # An object from a listing, or from JSON, has only its time to show how much it has seen.
    is_current = seen._replace(version=now.version) == now if seen else found.updated <= updated
    if not is_current or now == seen:
        raise StaleSessionError("The session has changed since it was read. Get it again.")
    return now


def _last_position(view: Repository, session_id: int) -> int:
    return next((row.position for row in view.list_messages(session_id, last=1)), 0)


def _session(repository: Repository, address: Address, session_id: int, updated: float) -> Session:
    state = read_state(repository, address, session_id) | _shared_state(repository, address)
    return _new_session(address, state, updated)


def _shared_state(repository: Repository, address: Address) -> dict[str, Any]:
    return read_app_state(repository, address) | read_user_state(repository, address)


def _new_session(address: Address, state: Json, updated: float) -> Session:
    app, user, session_id = address
    return Session(app_name=app, user_id=user, id=session_id, state=state, last_update_time=updated)
