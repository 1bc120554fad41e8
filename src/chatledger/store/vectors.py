"""Vectors: asking the host's embedder for them, packing them into bytes, and comparing them.

Only a repository with an embedder comes here, and only it needs numpy.
"""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from os import getpid
from threading import Thread
from typing import Any

from sqlalchemy.util.concurrency import await_only, in_greenlet

from chatledger.db.store import Store
from chatledger.errors import InvalidInputError
from chatledger.store.segments import Place, vectors_in

TEXTS_AT_ONCE = 64
NEW_LENGTH = "the embedder's vectors have a new length; give it a new name"
# About what the smallest models read. Each piece overlaps the last, so no sentence is only cut.
_PIECE, _OVERLAP, _MOST_PIECES = 1000, 150, 120
_NEAREST = 200  # So many messages get a score for their meaning.
_WEIGHT = 2.0  # What one standard deviation of similarity counts, beside the words' score.
_SCANNED_AT_ONCE = 256 * 1024


def pieces_of(text: str) -> list[str]:
    starts = range(0, max(1, len(text) - _OVERLAP), _PIECE - _OVERLAP)
    return [text[start : start + _PIECE] for start in starts[:_MOST_PIECES]]


def embed(store: Store, texts: Sequence[str]) -> Any:
    """An array with a unit vector for each text. The caller must hold no connection."""
    import numpy as np

    embedder, found = store.database.settings.embedder, []
    assert embedder
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        batch = list(texts[start : start + TEXTS_AT_ONCE])
        answer: Any = store.blocking(embedder.embed, batch)
        found.extend(_awaited(answer) if inspect.isawaitable(answer) else answer)
        if len(found) != start + len(batch):
            raise InvalidInputError("the embedder must give one vector for each text")
    try:
        rows = np.array(found, np.float32)
    except (TypeError, ValueError):  # These would quote what it gave.
        rows = np.empty(0, np.float32)
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise InvalidInputError("the embedder must give vectors of finite numbers, all as long")
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-20)


def _awaited(answer: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await answer

    if in_greenlet():
        return await_only(wait())
    return asyncio.run_coroutine_threadsafe(wait(), _loop_of(getpid())).result()


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """One loop for all of a `Repository`'s calls, since an async client stays bound to its own."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="chatledger-embedder", daemon=True).start()
    return loop


def _record_type(dimensions: int) -> Any:
    import numpy as np

    return np.dtype([("offset", "u1"), ("scale", "<f4"), ("values", "i1", (dimensions,))])


def to_records(offsets: Sequence[int], rows: Any) -> list[bytes]:
    """A byte for each dimension, which ranks as well as four."""
    import numpy as np

    records = np.zeros(len(rows), _record_type(rows.shape[1]))
    records["offset"], records["scale"] = offsets, np.maximum(abs(rows).max(axis=1), 1e-20) / 127
    records["values"] = np.rint(rows / records["scale"][:, None])
    return [record.tobytes() for record in records]


class Nearest:
    """Takes each segment's vectors once, and keeps only how similar they are to the question's."""

    def __init__(self, question: Any) -> None:
        self._question, self._type = question, _record_type(len(question))
        self._places: list[Place] = []
        self._offsets, self._waiting = bytearray(), bytearray()
        self._similarities: list[Any] = []

    def add(self, place: Place, packed: bytes) -> None:
        size, records = vectors_in(packed)
        if size != self._type.itemsize:
            raise InvalidInputError(NEW_LENGTH)
        self._places += [place] * (len(records) // size)
        self._waiting += records
        if len(self._waiting) > _SCANNED_AT_ONCE:
            self._compare()

    def _compare(self) -> None:
        import numpy as np

        records, self._waiting = np.frombuffer(self._waiting, self._type), bytearray()
        self._offsets += records["offset"].tobytes()
        # Unlike a matrix product, this gives a row the same sum wherever it lies in a batch.
        products = np.einsum("ij,j->i", records["values"].astype(np.float32), self._question)
        self._similarities.append(products * records["scale"])

    def scores(self, index_of: Callable[[Place, int], int | None]) -> dict[Place, dict[int, float]]:
        """How far the nearest messages stand out from the others, each by its best piece."""
        import numpy as np

        self._compare()
        # The 0 stands for an unrelated text, so that even a single message can stand out.
        every = np.concatenate([*self._similarities, [0.0]])
        floor, spread = float(every.mean()), float(every.std())
        best: dict[tuple[Place, int], float] = {}
        for row in np.argsort(-every[:-1]):
            similarity, place = float(every[row]), self._places[row]
            if similarity <= floor or len(best) == _NEAREST:
                floor = max(floor, similarity)
                break
            if (index := index_of(place, self._offsets[row])) is not None:
                best.setdefault((place, index), similarity)
        found: dict[Place, dict[int, float]] = defaultdict(dict)
        for (place, index), similarity in best.items():
            found[place][index] = _WEIGHT * (similarity - floor) / spread
        return found
