"""Sessions that are no chats: an adapter keeps a user's files or memories in them.

Their metadata starts with `MARK`, set to true. A listing gives them only when its `metadata` names
that key, and they never count as idle. To all else they are sessions like any other.
"""

from sqlalchemy import String, func, or_

from chatledger.db.schema import AsText, sessions

MARK = "chatledger_storage"

# The start alone is compared, so that nothing nested in a host's metadata can pass for the mark.
_START = f'{{"{MARK}":true'
_head = func.substr(AsText(sessions.c.metadata), 1, len(_START), type_=String)
IS_CHAT = or_(sessions.c.metadata.is_(None), _head != _START)
