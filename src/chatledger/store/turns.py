"""A conversation as its user sees it, in pages of whole turns."""

from dataclasses import dataclass

from sqlalchemy import select

from chatledger.db.schema import messages
from chatledger.db.scope import Scope
from chatledger.models import Message
from chatledger.models.messages import INSTRUCTION_ROLES, Int64
from chatledger.store.conditions import (
    NEWEST_FIRST,
    ON_LINE,
    ORDER,
    PAGE_SIZE,
    VISIBLE,
    Condition,
    of_session,
)
from chatledger.store.media import with_media
from chatledger.store.methods import BaseRepository, Id, SessionRef, reads
from chatledger.store.rows import SELECT_MESSAGES, fetch_listing, outline
from chatledger.store.sessions import find_session
from chatledger.store.variants import add_variants, history_of

_c = messages.c


@dataclass(frozen=True)
class Turn:
    """A user's message and all that answers it. What precedes the first, a greeting, is one too."""

    messages: list[Message]

    @property
    def message_id(self) -> int:
        """The id of its first message. As `before`, it gives the turns ahead of this one."""
        return self.messages[0].message_id


class TurnMethods(BaseRepository):
    @reads
    def list_turns(
        self,
        session: SessionRef,
        *,
        last: Int64 | None = None,
        before: Id | None = None,
        variants: bool = False,
        load_media: bool = True,
    ) -> list[Turn]:
        """The chat as its user sees it, oldest first: all its turns, or the `last` so many.

        Archived messages are among them. Summaries, instructions and sub-agents' messages are not.
        `before` is a message's id, and gives the turns ahead of that message's own, at the same
        cost at any depth. `variants` and `load_media` are as in `list_messages`.
        """
        scope = self._scope
        session_id = find_session(scope, session).session_id
        which = [of_session(session_id), VISIBLE, ~_c.is_summary]
        end = outline(scope, session_id, before, locked=False) if before else None
        which.append(history_of(scope, session_id, end.line, None) if end and end.line else ON_LINE)
        if last == 0:
            return []
        if end:
            ahead = _c.position <= end.position
            is_prompt = end.role == "user" and not end.is_summary
            stop = end.position if is_prompt else _start(scope, 1, *which, ahead)
            which.append(_c.position < stop)
        if last:
            which.append(_c.position >= _start(scope, last, *which))
        page = fetch_listing(scope, SELECT_MESSAGES.where(*which).order_by(*ORDER))
        if variants and page:
            add_variants(scope, page)
        page = [message for message in page if message.role not in INSTRUCTION_ROLES]
        turns: list[Turn] = []
        for message in with_media(scope, page) if load_media else page:
            if message.role == "user" or not turns:
                turns.append(Turn([]))
            turns[-1].messages.append(message)
        return turns[-last:] if last else turns  # One may have been added between the statements.


def _start(scope: Scope, count: int, *which: Condition) -> int:
    """The position at which the last `count` turns begin, or 0 if there are fewer."""
    prompts = select(_c.position).where(*which, _c.role == "user").order_by(*NEWEST_FIRST)
    found = scope.execute(prompts.limit(PAGE_SIZE), size=count).scalars().all()
    return int(found[-1]) if len(found) == count else 0
