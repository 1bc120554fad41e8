"""What the derived index stores, and how a change to a message takes it out again.

The index covers a session up to its `indexed_through`. An append lies behind that mark, and so
costs nothing here; `index.py` catches up. Whatever changes a row up to the mark calls `forget` or
`changed` in the same transaction, under the session's lock.

`search` has an entry for each message, in `search_terms`. `recall` reads all that an owner has
said, so its data is packed: one segment for each `SPAN` positions. It holds words as they were
written, and so depends on no stemmer and no language.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from sqlalchemy import select

from chatledger.db.keys import required
from chatledger.db.schema import messages, segments
from chatledger.db.scope import Scope, in_session
from chatledger.models import Message
from chatledger.models.messages import Role
from chatledger.store import words
from chatledger.store.conditions import Condition, of_session
from chatledger.store.sessions import SessionRow, current_read

SPAN = 64
TALK: tuple[Role, ...] = "user", "assistant"  # The roles that segments are stored for.
ROLES = *TALK, "system", "developer", "tool"
FIRST_POSTING = 33  # The byte that stands for a segment's first message: above " " and "\n".
SEALED, _PLAIN = b"e", b"p"

_TOTALS = struct.Struct("<HI")  # How many messages, and how many words in them.
_ENTRY = struct.Struct("<BBHqq")  # Offset in the span, role, words, `created_at`, `message_id`.
_BUCKETS = 61  # Lines are grouped by their first two bytes, so a look-up passes only a few.
_DIRECTORY = struct.Struct(f"<{_BUCKETS + 1}I")  # Where each bucket starts, and the last ends.
BOUNDS = struct.Struct("<II")
_LONGEST, _MOST_REPEATS = 0xFFFF, 8
_WIDTH = 4  # The bytes ahead of a segment's vectors, which say how long each record is.

Place = tuple[int, int]  # A session's id, and a segment's number.


class Said(NamedTuple):
    """A message as recall sees it. Its `text` starts with the speaker's name."""

    position: int
    role: str
    created_at: int
    message_id: int
    text: str


def pack_words(said: Sequence[Said]) -> bytes:
    """Totals, an entry for each message, a directory, and a line for each word.

    Behind its word, a line has the byte of each message, as often as that has the word.
    """
    postings: defaultdict[str, str] = defaultdict(str)
    entries, total = [], 0
    for index, one in enumerate(said, FIRST_POSTING):
        found, posting = words.units(one.text), chr(index)
        for word, count in Counter(found).items():
            postings[word] += posting if count == 1 else posting * min(count, _MOST_REPEATS)
        total += (length := min(len(found), _LONGEST))
        facts = one.position % SPAN, ROLES.index(one.role), length, one.created_at, one.message_id
        entries.append(_ENTRY.pack(*facts))
    lines = [bytearray() for _ in range(_BUCKETS)]
    for word, its in postings.items():
        line = f"\n{word} {its}".encode()
        lines[(line[1] * 31 + line[2]) % _BUCKETS] += line
    head = b"".join([_TOTALS.pack(len(said), total), *entries])
    starts = accumulate(map(len, lines), initial=len(head) + _DIRECTORY.size)
    return b"".join([head, _DIRECTORY.pack(*starts), *lines])


def in_directory(start: bytes) -> int:
    """Where the `BOUNDS` are of the lines that start with these two or more bytes."""
    return (start[0] * 31 + start[1]) % _BUCKETS * 4


def totals(packed: bytes) -> tuple[int, int, int]:
    """How many messages and words a segment has, and where its directory starts."""
    count, length = _TOTALS.unpack_from(packed)
    return count, length, _TOTALS.size + count * _ENTRY.size


def entries(packed: bytes) -> list[tuple[int, int, int, int, int]]:
    return list(_ENTRY.iter_unpack(packed[_TOTALS.size : totals(packed)[2]]))


@cache
def lengths_in(size: int) -> struct.Struct:
    """Reads only the messages' numbers of words, from totals and entries of this size."""
    return struct.Struct(f"<{_TOTALS.size}x" + "2xH16x" * (size // _ENTRY.size))


def pack_vectors(records: Sequence[bytes]) -> bytes:
    """Each record is one piece of a message, and starts with that message's offset in the span."""
    return b"".join([len(records[0]).to_bytes(_WIDTH), *records]) if records else b""


def vectors_in(packed: bytes) -> tuple[int, memoryview]:
    """The length of a record, and all of them."""
    return int.from_bytes(packed[:_WIDTH]), memoryview(packed)[_WIDTH:]


def records_in(packed: bytes) -> Iterator[bytes]:
    size, body = vectors_in(packed)
    return (bytes(body[start : start + size]) for start in range(0, len(body), size or 1))


def to_stored(scope: Scope, packed: bytes) -> bytes:
    keyring = scope.settings.keyring
    return packed and (
        SEALED + keyring.seal(scope.owner, "index", packed) if keyring else _PLAIN + packed
    )


def from_stored(scope: Scope, stored: bytes) -> bytes:
    if stored.startswith(SEALED):
        return required(scope.settings.keyring).open(scope.owner, "index", stored[1:])
    return stored[1:]


def is_segment(session_id: int, number: int) -> Condition:
    return in_session(segments, session_id) & (segments.c.segment == number)


def put_segment(scope: Scope, place: Place, *replaced: str, **values: Any) -> None:
    """Set the `replaced` columns of a segment, which is made if it is missing."""
    blank = {"stale": True, "embedded": False, "model": "", "words": b"", "vectors": b""}
    key = {"owner": scope.owner, "session_id": place[0], "segment": place[1]}
    scope.execute(scope.dialect.upsert(segments, *replaced), **blank | key | values)


def changed(scope: Scope, row: SessionRow, old: Sequence[Message], new: Sequence[Message]) -> None:
    """Follow rows that were rewritten or, without `old`, inserted."""
    if old and row.indexed:  # Release 0.2.0 made entries beyond the mark.
        words.unindex_messages(scope, row.session_id, [message.message_id for message in old])
    if covered := [message for message in new if message.position <= row.indexed_through]:
        if row.indexed:
            words.index_messages(scope, covered)
        talk = [m.position for m in covered if m.role in TALK and not m.is_summary]
        _void(scope, row.session_id, talk)


def forget(scope: Scope, row: SessionRow, *which: Condition) -> None:
    """Call this before these rows are hidden or moved."""
    if row.indexed_through:
        covered = of_session(row.session_id), messages.c.position <= row.indexed_through
        query = select(messages.c.position).where(*covered, *which)
        _void(scope, row.session_id, scope.scalars(current_read(scope, query)))


def _void(scope: Scope, session_id: int, positions: Collection[int]) -> None:
    """Empty the words of their segments. Other messages keep their vectors, which cost money."""
    offsets = defaultdict(set)
    for position in positions:
        offsets[position // SPAN].add(position % SPAN)
    for number, gone in offsets.items():
        query = select(segments.c.vectors).where(is_segment(session_id, number))
        packed = from_stored(scope, scope.execute(current_read(scope, query)).scalar() or b"")
        kept = pack_vectors([record for record in records_in(packed) if record[0] not in gone])
        voided = "stale", "embedded", "words", "vectors"
        put_segment(scope, (session_id, number), *voided, vectors=to_stored(scope, kept))
