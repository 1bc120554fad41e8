"""Refusing a saver whose threads are not those of the middleware's owner.

A graph reads its checkpoint and stores its input before any middleware runs. So the middleware
adds a channel. Right after the saver's `get_tuple` the graph builds its channels, and then asks
the saver for a version: that is the last moment before anything is stored.

A graph that only contains such an agent has no such channel. For its sake, a saver for everybody
is refused outright on a repository in which a middleware gives each run an owner.
"""

import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NoReturn, Self

from langgraph.channels import LastValue
from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER

from chatledger import AsyncRepository, InvalidInputError, Repository
from chatledger.integrations.langchain.callback import ConversationKeeper

_KEEP_APART = (
    "ChatLedgerMiddleware keeps users apart, but this saver would give them all the same threads:"
    ' use `agent.copy({"checkpointer": agent.checkpointer.for_owner(user)})` for each request.'
    ' A graph that is meant for the owner "" says so with `saver.for_owner("")`'
)
_SHARED = weakref.WeakSet[Repository | AsyncRepository | ConversationKeeper]()
# From a saver's read to its next version: the owner that the graph's middleware has, if it has one.
_WANTED = ContextVar[tuple[str | None, ...] | None]("chatledger_owner", default=None)


def share(repository: Repository | AsyncRepository) -> None:
    """A middleware gives each run in this repository an owner."""
    _SHARED.add(repository)


def owner_channel(owner: str | None) -> LastValue[Any]:
    """A channel that is never written. None stands for an owner that each run names."""

    class Announcing(LastValue[Any]):
        def from_checkpoint(self, checkpoint: Any) -> Self:
            if _WANTED.get() == ():
                _WANTED.set((owner,))
            return super().from_checkpoint(checkpoint)

    return Announcing(Any)


def expect_graph() -> None:
    _WANTED.set(())


def refuse_other_owner(keeper: ConversationKeeper) -> None:
    if (wanted := _WANTED.get()) is None:
        return
    _WANTED.set(None)
    for owner in wanted:
        if owner != keeper.repository.owner and (owner is not None or not keeper.repository.owner):
            with suppress(RuntimeError):  # Outside any node.
                if get_config()["configurable"].get(CONFIG_KEY_CHECKPOINTER) is keeper:
                    refuse(keeper)  # The graph around this one has no guard.
            raise InvalidInputError(_KEEP_APART)


def refuse_if_shared(keeper: ConversationKeeper) -> None:
    if keeper.repository in _SHARED or keeper in _SHARED:
        raise InvalidInputError(_KEEP_APART)


def refuse(keeper: ConversationKeeper) -> NoReturn:
    """The middleware has met another owner's saver. The next user is refused before any read."""
    if not keeper.repository.owner:
        _SHARED.add(keeper)
    raise InvalidInputError(_KEEP_APART)
