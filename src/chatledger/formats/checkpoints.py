"""How a LangGraph thread is kept in its session's state. It needs nothing of LangGraph's.

The names all start with `langgraph/`:

    c/<namespace>/<checkpoint id>!~       a checkpoint, without its values
    c/<namespace>/<checkpoint id>!<uuid>  the writes of one `put_writes`, in the order of calling
    v/<hash>                              one version of a channel's value
    m/<message id>                        the shell of an unusual message
    r/<hash>                              a chunk of a long list of message ids
    line                                  the next id, the ids on the line, a version and its trail

The first four are `Packed`: serialized, with a marker in the place of each message. A marker is a
dict whose only key is a token drawn for that value, so nothing in the value can pass for one.

A list of message ids is *folded*, so that its size hardly grows. Consecutive ids make one run,
`[first, count]`, and most conversations are a single run. Where there are many, each full group of
them is stored once as a *chunk*, named by its hash, and groups of those names likewise. Lists that
start alike share their chunks.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from pydantic_core import from_json, to_json

from chatledger.errors import FormatError

__all__ = [
    "CHECKPOINTS",
    "CHUNKS",
    "LINE",
    "PREFIX",
    "SHELLS",
    "VALUES",
    "Folded",
    "Packed",
    "digest",
    "fold",
    "missing_chunks",
    "unfold",
]

PREFIX = "langgraph/"
CHECKPOINTS, VALUES, SHELLS, CHUNKS = (f"{PREFIX}{letter}/" for letter in "cvmr")
LINE = f"{PREFIX}line"

Folded = list[Any]  # Runs, and the names of chunks.
_GROUP = 8


class Packed(NamedTuple):
    """A serialized value, the token of its markers, and the ids of the messages taken from it."""

    kind: str
    token: str
    ids: Folded
    data: bytes

    @classmethod
    def parse(cls, stored: bytes) -> Self:
        header, _, data = stored.partition(b"\n")
        kind, token, ids = from_json(header)
        return cls(_unless_pickle(kind), token, ids, data)

    def __bytes__(self) -> bytes:
        header = [_unless_pickle(self.kind), self.token, self.ids]
        return to_json(header) + b"\n" + self.data


def _unless_pickle(kind: str) -> str:
    if "pickle" in kind:
        raise FormatError("pickles are neither stored nor loaded: use JSON or a pydantic model")
    return kind


def digest(*values: object) -> str:
    return hashlib.sha256(to_json(values)).hexdigest()[:24]


def fold(ids: Iterable[int], chunks: dict[str, Folded]) -> Folded:
    """The short form of `ids`. The chunks that it needs are added to `chunks`."""
    runs: Folded = []
    following = None
    for message_id in ids:
        if message_id != following:
            runs.append([message_id, 0])
        runs[-1][1] += 1
        following = message_id + 1
    return _grouped(runs, chunks)


def _grouped(items: Folded, chunks: dict[str, Folded]) -> Folded:
    closed = (len(items) - 1) // _GROUP * _GROUP  # The last run may yet grow.
    if closed <= 0:
        return items
    groups = [items[start : start + _GROUP] for start in range(0, closed, _GROUP)]
    names = [digest(group) for group in groups]
    chunks.update(zip(names, groups, strict=True))
    return _grouped(names, chunks) + items[closed:]


def unfold(folded: Folded, chunks: Mapping[str, Folded]) -> Iterator[int]:
    for item in folded:
        if isinstance(item, str):
            yield from unfold(chunks[item], chunks)
        else:
            yield from range(item[0], item[0] + item[1])


def missing_chunks(folded: Folded, chunks: Mapping[str, Folded]) -> Iterator[str]:
    """The chunks to fetch next, before `unfold` can work."""
    for item in folded:
        if isinstance(item, str):
            yield from missing_chunks(chunks[item], chunks) if item in chunks else [item]
