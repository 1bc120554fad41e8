"""Sessions that are no chats: an adapter keeps a user's files or memories in them.

Their metadata starts with `MARK`, set to true. A listing gives them only when its `metadata` names
that key, a search only when it names their metadata or id, and they never count as idle. To all
else they are sessions like any other.
"""

from collections.abc import Mapping

from sqlalchemy import String, func, or_

from chatledger.db.schema import AsText, sessions

MARK = "chatledger_storage"

# The start alone is compared, so that nothing nested in a host's metadata can pass for the mark.
_START = f'{{"{MARK}":true'
_head = func.substr(AsText(sessions.c.metadata), 1, len(_START), type_=String)
IS_CHAT = or_(sessions.c.metadata.is_(None), _head != _START)


def is_chat(metadata: Mapping[str, object]) -> bool:
    """`IS_CHAT`, of a session that has been read."""
    return next(iter(metadata), "") != MARK or metadata[MARK] is not True
