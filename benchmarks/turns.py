"""Whole turns from many clients at once: append, `get_context`, encode, append."""

import asyncio
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import chain
from time import perf_counter, process_time

from sqlalchemy import URL

from benchmarks.conversation import conversation
from benchmarks.databases import Lab, fill, settle
from benchmarks.timing import Table, expect, settled
from chatledger import AsyncRepository, Repository
from chatledger.formats import openai_chat

_HISTORY = 200
_MAX_TOKENS = 8000
_WARM_TURNS = 5

# Takes so many turns in each of the sessions at once, and gives the time of each.
Serve = Callable[[list[int], int], Awaitable[list[list[float]]]]


async def run(lab: Lab) -> AsyncIterator[Table]:
    sessions, crowds = lab.pick((192, (1, 32)), quick=(4, (1, 2)))
    rows = []
    for backend in lab.backends:
        with lab.repository(backend) as (repo, url):
            fill(repo, "history", _HISTORY)
            for mode, serving in {"threads": _in_threads, "asyncio tasks": _in_tasks}.items():
                for clients in crowds:
                    with repo.transaction() as together:
                        ids = [together.fork_session("history").session_id for _ in range(sessions)]
                    settle(url)
                    async with serving(url, clients) as serve:
                        rows.append([backend, mode, clients, *await _measure(serve, ids, clients)])
                    stored = _HISTORY + 2 * (1 + _WARM_TURNS)
                    expect(len(repo.list_messages(ids[-1])), stored, "messages after the turns")
    header = ["database", "clients are", "clients", "cold CPU ms", "warm CPU ms"]
    yield Table(
        "Whole turns",
        [*header, "turns a second", "median ms", "p99 ms"],
        rows,
        f"A turn is an append, `get_context(max_tokens={_MAX_TOKENS})`, `openai_chat.encode` and"
        " another append. Clients share one process and one repository. Each takes one cold turn"
        f" in a session of {_HISTORY} messages and then {_WARM_TURNS} warm ones, without a pause."
        " The last three columns are of the warm turns.",
    )


async def _measure(serve: Serve, ids: list[int], clients: int) -> list[float]:
    warm_up, *groups = (ids[start : start + clients] for start in range(0, len(ids), clients))
    await serve(warm_up, 2)
    cold, warm, elapsed, times = [], [], 0.0, []
    for group in groups:
        before = process_time()
        await serve(group, 1)
        between, start = process_time(), perf_counter()
        times += chain(*await serve(group, _WARM_TURNS))
        elapsed += perf_counter() - start
        cold.append((between - before) / clients)
        warm.append((process_time() - between) / clients / _WARM_TURNS)
    cold_ms, warm_ms, median = (statistics.median(taken) * 1000 for taken in (cold, warm, times))
    p99 = sorted(times)[int(len(times) * 0.99)] * 1000
    return [cold_ms, warm_ms, len(times) / elapsed, median, p99]


async def _client(repo: Repository | AsyncRepository, session: int, turns: int) -> list[float]:
    question, answer = conversation(_HISTORY)[-2:]
    times = []
    for _ in range(turns):
        start = perf_counter()
        await settled(repo.append(session, question))
        context = await settled(repo.get_context(session, max_tokens=_MAX_TOKENS))
        request = openai_chat.encode(context.messages)
        await settled(repo.append(session, answer))
        times.append(perf_counter() - start)
        expect(request["messages"][-1]["content"], question.content, "the end of the request")
    return times


@asynccontextmanager
async def _in_tasks(url: URL, clients: int) -> AsyncIterator[Serve]:
    async with AsyncRepository(url) as repo:
        yield lambda ids, turns: asyncio.gather(*(_client(repo, id, turns) for id in ids))


@asynccontextmanager
async def _in_threads(url: URL, clients: int) -> AsyncIterator[Serve]:
    def client(session: int, turns: int) -> list[float]:
        # On a sync repository `_client` never yields, so its first step is all of it.
        try:
            _client(repo, session, turns).send(None)
        except StopIteration as end:
            return list(end.value)
        raise AssertionError("a sync turn yielded")

    async def serve(ids: list[int], turns: int) -> list[list[float]]:
        return list(pool.map(client, ids, [turns] * len(ids)))

    with Repository(url) as repo, ThreadPoolExecutor(clients) as pool:
        yield serve
