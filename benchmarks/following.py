"""Following replies: how late a token comes, and how often many followers ask the database."""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from multiprocessing import get_context
from typing import Any

from sqlalchemy import URL, Engine, event

from benchmarks.databases import Lab
from benchmarks.timing import Ratio, Table, expect
from chatledger import AsyncMessageStream, AsyncRepository

_TOKENS_A_SECOND, _TOKENS_IN_ALL = 40, 1000
_END = "end"
_TARGET_MS = {"the same repository": 20, "another process": 150}
_MOST_STATEMENTS = 50

_Write = Callable[[list[int]], Awaitable[int]]


async def run(lab: Lab) -> AsyncIterator[Table]:
    seconds, crowds = lab.pick((3, (100, 500)), quick=(0.3, (2, 10)))
    delays, polls = [], []
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        elsewhere = partial(asyncio.get_running_loop().run_in_executor, pool, _write_alone)
        for backend in lab.backends:
            with lab.repository(backend) as (_, url):
                async with AsyncRepository(url) as repo:
                    writers = partial(_write, repo), partial(elsewhere, url)
                    for (place, target), write in zip(_TARGET_MS.items(), writers, strict=True):
                        late, _ = await _watch(repo, write, 1, seconds)
                        median = Ratio(statistics.median(late) * 1000, at_most=target)
                        slow = sorted(late)[int(len(late) * 0.95)] * 1000
                        delays.append([backend, place, median, slow])
                        rates = [(await _watch(repo, write, n, seconds / 2))[1] for n in crowds]
                        polls.append([backend, place, *(Ratio(r, _MOST_STATEMENTS) for r in rates)])
    yield Table(
        "A token's delay to a follower",
        ["database", "the writer is in", "median ms", "p95 ms"],
        delays,
        f"One reply gets {_TOKENS_A_SECOND} tokens a second. All settings are the defaults.",
    )
    yield Table(
        "Followers' statements a second",
        ["database", "the writers are in", *(f"{n} followers of {n} replies" for n in crowds)],
        polls,
        f"The replies share up to {_TOKENS_IN_ALL:,} tokens a second. The count starts when all"
        " followers have had a token, and ends before the replies do.",
    )


async def _watch(
    repo: AsyncRepository, write: _Write, count: int, seconds: float
) -> tuple[list[float], float]:
    """Follow `count` new replies: each token's delay, and the followers' statements a second."""
    async with repo.transaction() as together:
        sessions = [(await together.create_session()).session_id for _ in range(count)]
    writing = asyncio.ensure_future(write(sessions))
    late: list[float] = []
    heard: set[int] = set()
    reads: list[str] = []

    async def follow(session: int) -> None:
        [reply] = await repo.list_messages(session)
        async for delta in repo.follow_message(session, reply.message_id):
            late.extend(time.time() - float(sent) for sent in delta.text.split())
            heard.update([session] * bool(delta.text))

    def record(connection: Any, cursor: Any, statement: str, *rest: Any) -> None:
        if statement.startswith("SELECT") and "chatledger_state" not in statement:
            reads.append(statement)  # A save reads nothing.

    while not (await repo.list_messages(sessions[-1]) or writing.done()):
        await asyncio.sleep(0.01)
    following = asyncio.gather(*map(follow, sessions))
    while len(heard) < count and not (writing.done() or following.done()):
        await asyncio.sleep(0.05)
    event.listen(Engine, "before_cursor_execute", record)
    start = time.monotonic()
    await asyncio.sleep(seconds)
    rate = len(reads) / (time.monotonic() - start)
    await repo.set_state(sessions[0], {_END: True})
    tokens, _ = await asyncio.gather(writing, following)
    event.remove(Engine, "before_cursor_execute", record)
    expect(len(late), tokens, "tokens that reached the followers")
    return late, rate


async def _write(repo: AsyncRepository, sessions: list[int]) -> int:
    """Stream a reply into each session until told to end. A token is the time of its sending."""
    pause, ended = max(1 / _TOKENS_A_SECOND, len(sessions) / _TOKENS_IN_ALL), asyncio.Event()

    async def speak(block: AsyncExitStack, reply: AsyncMessageStream) -> int:
        """Each in a task of its own, as in a service, so that none waits for another's save."""
        tokens = 0
        async with block:
            while not ended.is_set():
                await reply.add_text(f"{time.time():.4f} ")
                tokens += 1
                await asyncio.sleep(pause * random.uniform(0.5, 1.5))
        return tokens

    blocks = {session: AsyncExitStack() for session in sessions}
    replies = [await blocks[s].enter_async_context(repo.stream_message(s)) for s in sessions]
    speaking = asyncio.gather(*map(speak, blocks.values(), replies))
    while not await repo.get_state(sessions[0], _END):
        await asyncio.sleep(0.1)
    ended.set()
    return sum(await speaking)


def _write_alone(url: URL, sessions: list[int]) -> int:
    async def main() -> int:
        async with AsyncRepository(url) as repo:
            return await _write(repo, sessions)

    return asyncio.run(main())
