"""Saving each message once. Pydantic AI gives no ids, but a message's times make its digest one.

A digest is of the message as release 0.1.0 decoded it, so that what that stored is recognised.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable

from pydantic_ai import messages as ai

from chatledger import ChatMessage, ConflictError, Message, Repository
from chatledger.integrations.kit import append
from chatledger.integrations.pydantic_ai.messages import decode_groups

_UNHASHED = {"finish_reason", "cache_write_tokens", "cost"}


def append_once(
    repository: Repository, session: int | str, messages: Iterable[ai.ModelMessage]
) -> None:
    """Add those of the messages that the session does not have yet."""
    given = list(messages)
    groups = _keyed(decode_groups(given))
    if not any(map(_is_read_anew, given)):
        append(repository, session, [row for rows in groups for row in rows])
        return
    earlier = _keyed(decode_groups(given, as_first_released=True))
    for rows, old_rows in zip(groups, earlier, strict=True):
        rows[0].key = old_rows[0].key
    try:
        append(repository, session, [row for rows in groups for row in rows])
    except ConflictError:  # Some are stored in their earlier form.
        for rows, old_rows in zip(groups, earlier, strict=True):
            try:
                append(repository, session, rows)
            except ConflictError:
                append(repository, session, old_rows)


def _is_read_anew(message: ai.ModelMessage) -> bool:
    worded = ai.SpeechPart | ai.CompactionPart
    return message.kind == "request" and any(isinstance(part, worded) for part in message.parts)


def _keyed(groups: list[list[ChatMessage]]) -> list[list[Message]]:
    seen: Counter[str] = Counter()
    keyed = [list(map(Message.from_model, group)) for group in groups]
    for row in (row for rows in keyed for row in rows):
        body = row.model_dump_json(exclude_defaults=True, exclude=_UNHASHED)
        digest = hashlib.sha256(body.encode()).hexdigest()
        seen[digest] += 1
        row.key = f"{digest[:32]}-{seen[digest]}"
    return keyed
