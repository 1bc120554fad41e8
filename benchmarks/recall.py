"""How long `recall` takes with the index, beside a million messages of other owners."""

import tracemalloc
import zlib
from collections.abc import AsyncIterator
from itertools import cycle
from typing import Any

import numpy as np
from sqlalchemy import URL, literal, select

from benchmarks.conversation import conversation
from benchmarks.databases import MARIADB, Lab, connect, settle
from benchmarks.timing import Case, Table, compare, has_length
from chatledger import Embedder, Repository
from chatledger.db.schema import messages, segments, sessions

_SESSION, _SEED, _BYTES, _DIMENSIONS = 50, 2000, 200, 384
_SAID = [m for m in conversation(_SEED * 2, _BYTES) if m.content and m.role != "tool"]
_QUESTIONS = [" ".join(m.content.split()[:6]) for m in _SAID[_SEED : _SEED + 20]]


def _random_vectors(texts: list[str]) -> list[Any]:
    return [np.random.default_rng(zlib.crc32(t.encode())).normal(size=_DIMENSIONS) for t in texts]


_EMBEDDER = Embedder("random", _random_vectors)


async def run(lab: Lab) -> AsyncIterator[Table]:
    rows, sizes = [], lab.pick([10_000, 100_000], quick=[_SEED])
    for backend in lab.backends + [MARIADB] * (MARIADB in lab.servers):
        with lab.repository(backend) as (plain, url), Repository(url, embedder=_EMBEDDER) as repo:
            _fill(repo, url, sizes, lab.million)
            for size in sizes:
                cases = {r: _recalling(r.for_owner(str(size))) for r in (plain, repo)}
                times = await compare(cases, rounds=lab.pick(20, quick=2), seconds=20)
                tracemalloc.start()
                cases[repo].call(_QUESTIONS[0])
                peak = tracemalloc.get_traced_memory()[1] / 1e6
                tracemalloc.stop()
                rows.append([backend, f"{size:,}", *times.values(), peak])
    yield Table(
        f"Recall beside {lab.million:,} messages of others, in milliseconds",
        ["database", "the owner's messages", "by words", "and by meaning", "peak MB"],
        rows,
        f"The targets are 30 and 200 ms. Questions have six words, and vectors {_DIMENSIONS}"
        f" dimensions. All is copied from {_SEED:,} messages of about {_BYTES} bytes, in sessions"
        f" of {_SESSION}. The others' messages are not indexed.",
    )


def _recalling(chats: Repository) -> Case:
    questions = cycle(_QUESTIONS)
    return Case(chats.recall, has_length(10, "hits"), lambda: [next(questions)])


def _fill(repo: Repository, url: URL, sizes: list[int], others: int) -> None:
    for number, start in enumerate(range(0, _SEED, _SESSION), 1):
        repo.create_session(number)
        repo.append(number, *_SAID[start : start + _SESSION])
    repo.update_index()
    copies = [(str(size), n, segments) for size in sizes for n in range(size // _SEED)]
    copies += [(f"other {n}", 0) for n in range(others // _SEED)]
    with connect(url) as connection:
        for owner, number, *derived in copies:
            for table in sessions, messages, *derived:
                new = {"owner": literal(owner), "session_id": table.c.session_id + number * _SEED}
                rows = select(*(new.get(c.name, c) for c in table.c)).where(table.c.owner == "")
                connection.execute(table.insert().from_select(list(table.c), rows))
    settle(url)
