"""A session's messages as the SDK's list of items. One message may hold several items."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple, cast

from agents import TResponseInputItem as Item

from chatledger import ChatMessage, Message, Repository
from chatledger.context.pairing import answered_calls
from chatledger.formats import openai_responses
from chatledger.integrations.kit import append


class Tail(NamedTuple):
    """A session's last messages, their items, and whether there are no others."""

    rows: list[Message]
    items: list[Item]
    is_all: bool

    def cut(self, start: int) -> tuple[list[Message], list[Message]]:
        """The rows that hold `items[start:]`, and new ones for the earlier items in those rows."""
        ends = range(len(self.rows) + 1)
        kept = bisect_right(ends, start, key=lambda end: len(to_items(self.rows[:end]))) - 1
        row, parted = self.rows[kept], self.items[len(to_items(self.rows[:kept])) : start]
        # The old row keeps its usage, which still counts, so the rest goes back without.
        fields = row.model_dump(include={"name", "model", "metadata", "created_at"})
        return self.rows[kept:], [Message.from_model(m, **fields) for m in to_messages(parted)]


def to_messages(items: Sequence[Item]) -> list[ChatMessage]:
    return openai_responses.decode({"input": items})


def to_items(rows: Sequence[Message]) -> list[Item]:
    payload = openai_responses.encode(rows)
    items = payload["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if "instructions" in payload:
        items.insert(0, {"role": "system", "content": payload["instructions"]})
    return cast("list[Item]", items)


def read_tail(repository: Repository, key: str, count: int) -> Tail:
    """At least `count` items, if there are so many."""
    size = min(count + 4, 2**31)
    while True:
        rows = repository.list_messages(key, last=size)
        is_all = len(rows) < size
        rows = rows if is_all else _with_their_calls(rows)
        items = to_items(rows)
        if is_all or len(items) >= count:
            return Tail(rows, items, is_all)
        size *= 4


def pop(repository: Repository, key: str, check: Callable[[Item], None] | None) -> Item | None:
    """Soft-delete the last item and return it, unless `check` raises."""
    with repository.transaction() as locked:
        locked.update_session(key)  # Takes the session's lock.
        tail = read_tail(locked, key, 1)
        if not tail.items:
            return None
        if check:
            check(tail.items[-1])
        gone, kept = tail.cut(len(tail.items) - 1)
        for row in gone:
            locked.delete_message(key, row.message_id)
        append(locked, key, kept)
        return tail.items[-1]


def replace_all(repository: Repository, key: str, items: list[Item]) -> None:
    """Archive the whole history, and go on with `items`."""
    with repository.transaction() as locked:
        _archive(locked, key, keep_instructions=False)
        append(locked, key, to_messages(items))


def replace_end(
    repository: Repository,
    key: str,
    seen: Tail,
    start: int,
    items: list[Item],
    is_expired: Callable[[Item], bool] | None,
) -> bool:
    """Put `items` in the place of `seen.items[start:]`, if the session still ends with those."""
    gone, kept = seen.cut(start)
    with repository.transaction() as locked:
        locked.update_session(key)  # Takes the session's lock.
        current = locked.list_messages(key, last=len(gone))
        if list(map(_identity, current)) != list(map(_identity, gone)):
            return False
        is_whole = seen.is_all and not start
        if is_whole or any(row.is_summary for row in gone):
            _archive(locked, key, keep_instructions=not is_whole)
        else:
            locked.branch(key, gone[0].message_id)  # Only the start of a history can be archived.
        append(locked, key, kept)
        if is_expired:
            _delete_leading(locked, key, is_expired)
        append(locked, key, to_messages(items))
        return True


def _identity(row: Message) -> tuple[int, ChatMessage]:
    return row.message_id, row.to_model()


def _archive(repository: Repository, key: str, *, keep_instructions: bool) -> None:
    # OpenAI's summary is several items, which follow. An empty reply stands for no item.
    summary = ChatMessage(role="assistant")
    repository.compact_messages(key, summary, keep_instructions=keep_instructions)


def _delete_leading(repository: Repository, key: str, is_expired: Callable[[Item], bool]) -> None:
    after = None
    while rows := repository.list_messages(key, after=after, limit=100):
        expired = list(takewhile(lambda row: all(map(is_expired, to_items([row]))), rows))
        for row in expired:
            if not row.is_summary:
                repository.delete_message(key, row.message_id)
        if len(expired) < len(rows):
            return
        after = rows[-1].message_id


def _with_their_calls(rows: list[Message]) -> list[Message]:
    """The longest end of `rows` in which each result has its call, which encoding needs."""
    answered = answered_calls(rows)
    start = earliest_call = len(rows)
    for index in reversed(range(len(rows))):
        if rows[index].role == "tool":
            earliest_call = min(earliest_call, answered[index].caller if index in answered else -1)
        if earliest_call >= index:
            start = index
    return rows[start:]
