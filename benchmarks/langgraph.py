"""`ChatLedgerSaver` against LangGraph's own savers: bytes on disk, and the time of a turn."""

import base64
import random
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

from sqlalchemy import URL

from benchmarks.databases import POSTGRES, Lab, query, settle
from benchmarks.timing import Case, Ratio, Table, compare, expect
from chatledger import Repository

THEIRS, OURS, COLD = "PostgresSaver", "ChatLedgerSaver", "ChatLedgerSaver, cold"
_BYTES = 500
# English, so that it compresses as prose does.
_PROSE = re.sub(r"[\s*=|+-]+", " ", " ".join(topics.values()))
_SIZE = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


class _Chat:
    """An agent with a scripted model, on a checkpointer in a database of its own."""

    def __init__(self, saver: Any, url: URL) -> None:
        from langchain.agents import create_agent
        from langchain_core.language_models.fake_chat_models import GenericFakeChatModel

        starts = (n * _BYTES % (len(_PROSE) - _BYTES) for n in count())
        self._texts = (_PROSE[start : start + _BYTES] for start in starts)
        self.agent = create_agent(GenericFakeChatModel(messages=self._texts), checkpointer=saver)
        self._url, self._turns, self._empty = url, {}, 0
        self._empty = self.size()

    def turn(self, thread: str, *blocks: Any, agent: Any = None) -> None:
        text = next(self._texts)
        content = [{"type": "text", "text": text}, *blocks] if blocks else text
        given = {"messages": [{"role": "user", "content": content}]}
        state = (agent or self.agent).invoke(given, {"configurable": {"thread_id": thread}})
        self._turns[thread] = self._turns.get(thread, 0) + 1
        expect(len(state["messages"]), 2 * self._turns[thread], "messages in the state")

    def grow(self, thread: str, turns: int) -> str:
        while self._turns.get(thread, 0) < turns:
            self.turn(thread)
        return thread

    def size(self) -> float:
        settle(self._url)
        return int(query(self._url, _SIZE)[0][0]) / 1e6 - self._empty


@contextmanager
def _chats(lab: Lab) -> Iterator[dict[str, _Chat]]:
    from langgraph.checkpoint.postgres import PostgresSaver
    from langsmith import tracing_context

    from chatledger.integrations.langgraph import ChatLedgerSaver

    with ExitStack() as stack:
        stack.enter_context(tracing_context(enabled=False))
        url = stack.enter_context(lab.database(POSTGRES))
        theirs = stack.enter_context(PostgresSaver.from_conn_string(url.render_as_string(False)))
        theirs.setup()
        repo, our_url = stack.enter_context(lab.repository(POSTGRES))
        yield {THEIRS: _Chat(theirs, url), OURS: _Chat(ChatLedgerSaver(repo), our_url)}


def _deep_agents(lab: Lab) -> Table:
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langsmith import tracing_context

    from benchmarks.team import play_turn, team
    from chatledger.integrations.langgraph import ChatLedgerSaver

    turns, seconds = lab.pick(20, quick=1), {"SqliteSaver": 0.0, OURS: 0.0}
    with TemporaryDirectory() as folder, tracing_context(enabled=False):
        files = [Path(folder, name) for name in seconds]
        with (
            SqliteSaver.from_conn_string(str(files[0])) as theirs,
            Repository(f"sqlite:///{files[1]}") as repo,
        ):
            repo.upgrade()
            agents = team(theirs, _PROSE), team(ChatLedgerSaver(repo), _PROSE)
            for turn in range(turns + 1):  # By turns, so that both meet the same load.
                for name, agent in zip(seconds, agents, strict=True):
                    start = process_time()
                    play_turn(agent, "deep", turn)
                    seconds[name] += (process_time() - start) * bool(turn)  # The first warms up.
        sizes = [file.stat().st_size / 1e6 for file in files]
    times = [1000 * spent / turns for spent in seconds.values()]
    return Table(
        "A deepagents thread in SQLite",
        ["", *seconds, "ratio"],
        [
            ["process CPU for a turn, in ms", *times, Ratio(times[1] / times[0], at_most=1)],
            [f"file after {turns + 1} turns, in MB", *sizes, Ratio(sizes[1] / sizes[0])],
        ],
        "In a turn, a scripted lead runs two sub-agents side by side, each of which calls a tool."
        " One call waits for approval and is edited. That is 13 messages, in two invocations.",
    )


async def run(lab: Lab) -> AsyncIterator[Table]:
    yield _deep_agents(lab)
    if POSTGRES not in lab.servers:
        return
    marks, sizes, times = lab.pick([50, 200, 500], quick=[12]), [], []
    with _chats(lab) as chats:
        for turns in marks:
            for chat in chats.values():
                chat.grow("long", turns)
            sizes.append([f"{turns} turns", *(chat.size() for chat in chats.values())])
        times.append([10, *await _times(lab, chats, 10, at_most=1.25)])
        times.append([marks[-1], *await _times(lab, chats, marks[-1], at_most=0.5, thread="long")])
    photo = base64.b64encode(random.Random(1).randbytes(1_000_000)).decode()
    with _chats(lab) as chats:
        for chat in chats.values():
            chat.turn("photo", {"type": "image", "base64": photo, "mime_type": "image/png"})
            chat.grow("photo", turns := lab.pick(20, quick=2))
        sizes.append([f"{turns} turns after a 1 MB image", *(c.size() for c in chats.values())])
    yield Table(
        "A LangGraph thread in PostgreSQL, in MB",
        ["thread", THEIRS, OURS],
        sizes,
        f"A turn is a prompt and a scripted reply of {_BYTES} bytes each, through `create_agent`"
        " with default settings. Tables and indexes after `VACUUM`, less the empty schema.",
    )
    yield Table(
        "A LangGraph turn on PostgreSQL, in ms",
        ["turns so far", THEIRS, OURS, "ratio", COLD, "ratio"],
        times,
        "The whole `invoke`. A cold saver has not seen the thread, as after a restart.",
    )


async def _times(
    lab: Lab, chats: dict[str, _Chat], turns: int, *, at_most: float, thread: str = ""
) -> list[object]:
    """A short thread is made anew for each call. A long one just goes on."""
    from chatledger.integrations.langgraph import ChatLedgerSaver

    names = (f"short {n}" for n in count())
    ours = chats[OURS]
    repo: Repository = ours.agent.checkpointer.repository

    def ready(chat: _Chat) -> str:
        if thread and chat is ours:
            chat.agent.get_state({"configurable": {"thread_id": thread}})  # After a cold turn.
        return chat.grow(thread or next(names), turns)

    cases = {name: Case(c.turn, arguments=lambda c=c: [ready(c)]) for name, c in chats.items()}
    cases[COLD] = Case(
        lambda name, agent: ours.turn(name, agent=agent),
        arguments=lambda: [ready(ours), ours.agent.copy({"checkpointer": ChatLedgerSaver(repo)})],
    )
    found = await compare(cases, rounds=lab.pick(15, quick=1), seconds=10)
    warm, cold = (found[name].median / found[THEIRS].median for name in (OURS, COLD))
    return [found[THEIRS], found[OURS], Ratio(warm, at_most=at_most), found[COLD], Ratio(cold)]
