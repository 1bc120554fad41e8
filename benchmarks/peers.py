"""chatledger against other conversation stores, and against the bare driver."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from itertools import cycle, islice
from typing import Any, NamedTuple

from benchmarks import bare
from benchmarks import contenders as stores
from benchmarks.contenders import Chat, Contender
from benchmarks.conversation import conversation
from benchmarks.databases import Lab, settle
from benchmarks.timing import Case, Ratio, Table, Timing, compare, expect, has_length, settled

COLUMNS = ("append", "batch", "last", "load")
TIMES = "milliseconds per call"


class Peer(NamedTuple):
    kinds: Sequence[type[Contender]]
    targets: Sequence[float | None]  # Our time ÷ theirs, for each of `COLUMNS`.


_THROUGH_OUR_ADAPTER = {
    stores.AgentsSQLAlchemy: (1, 1.5, 0.9, 1.5),
    stores.AgentsSQLite: (None, None, None, None),
}
PEERS = {
    "agents": Peer([stores.AgentsSQLAlchemy], (0.5, 1.2, 0.8, 1.25)),
    "agents-sqlite": Peer([stores.AgentsSQLite], (1.2, 1, 1.2, 1)),
    "langchain": Peer([stores.LangChainSQL], (0.5, 0.5, 0.2, 0.5)),
    "langchain-postgres": Peer([stores.LangChainPostgres], (1.1, 1, 1, 1)),
    "adk": Peer([stores.ADK], (0.5, 0.5, 0.2, 0.5)),
    "bare": Peer([bare.Sqlite3, bare.Aiosqlite, bare.Psycopg, bare.Asyncpg], (2.5, 2, 3, None)),
}


class Match(NamedTuple):
    ours: type[Contender]
    theirs: type[Contender]
    targets: Sequence[float | None]


async def run(
    lab: Lab, peers: Sequence[str], columns: Sequence[str], modes: Sequence[str]
) -> AsyncIterator[Table]:
    batch, long = lab.pick((1000, 10_000), quick=(20, 100))
    labels = ["append 1", f"append {batch:,}", f"last 50 of {long:,}", f"load {batch:,}"]
    shown = {name: label for name, label in zip(COLUMNS, labels, strict=True) if name in columns}
    settings, notes = [], {}
    for backend in lab.backends:
        for mode in modes:
            if not (matches := _matches(peers, backend, mode)):
                continue
            kinds = dict.fromkeys([m.ours for m in matches] + [m.theirs for m in matches])
            async with AsyncExitStack() as cleanup:
                field = []
                for kind in kinds:
                    url = cleanup.enter_context(lab.database(backend))
                    field.append(kind(backend, url, mode == "async", cleanup))
                    await field[-1].open()
                times = await _measure(lab, field, columns, batch, long)
                settings += [[backend, mode, c.name, c.driver, await c.durability()] for c in field]
            notes |= {kind.note: None for kind in kinds if kind.note}
            rows = [[kind.name, *(times[column][kind] for column in shown)] for kind in kinds]
            yield Table(f"{backend}, {mode}: {TIMES}", ["store", *shown.values()], rows)
            rows = [
                _ratios(match, {column: times[column] for column in shown}) for match in matches
            ]
            yield Table(f"{backend}, {mode}: ratios", ["ours ÷ theirs", *shown.values()], rows)
    header = ["database", "mode", "store", "driver", "read from its connection"]
    method = (
        "Each store has its own database, its default settings and a session object made ahead."
    )
    yield Table("Drivers and durability", header, settings, " ".join([method, *notes]))


def _matches(peers: Sequence[str], backend: str, mode: str) -> list[Match]:
    matches, adapted = [], []
    for kinds, targets in (PEERS[name] for name in peers):
        for kind in kinds:
            if backend in kind.backends and mode in kind.modes:
                needs_psycopg = kind is stores.LangChainPostgres and mode == "async"
                ours = stores.ChatLedgerOnPsycopg if needs_psycopg else stores.ChatLedger
                matches.append(Match(ours, kind, targets))
                if kind in _THROUGH_OUR_ADAPTER:
                    adapter = stores.ChatLedgerForAgents
                    adapted.append(Match(adapter, kind, _THROUGH_OUR_ADAPTER[kind]))
    return matches + adapted


def _ratios(match: Match, times: dict[str, dict[type, Timing]]) -> list[object]:
    targets = dict(zip(COLUMNS, match.targets, strict=True))
    ratios = [
        Ratio(of[match.ours].median / of[match.theirs].median, at_most=targets[column])
        for column, of in times.items()
    ]
    return [f"{match.ours.name} ÷ {match.theirs.name}", *ratios]


async def _measure(
    lab: Lab, field: list[Contender], columns: Sequence[str], batch: int, long: int
) -> dict[str, dict[type, Timing]]:
    often = lab.pick({"rounds": 30, "burst": 10}, quick={"rounds": 3})
    # The smallest table comes first: a store with no index would pay for the other columns' rows.
    plan = {
        "load": lambda: _reads(field, batch, None, rounds=lab.pick(30, quick=3)),
        "last": lambda: _reads(field, long, 50, **often),
        "append": lambda: _appends(field, 1, **often),
        "batch": lambda: _appends(field, batch, rounds=lab.pick(15, quick=2)),
    }
    return {column: await measure() for column, measure in plan.items() if column in columns}


async def _reads(
    field: list[Contender], stored: int, last: int | None, **pace: Any
) -> dict[type, Timing]:
    cases = {}
    for contender in field:
        chat = await contender.chat()
        await settled((chat.fill or chat.append)(chat.build(conversation(stored))))
        await _check_stored(contender, chat, stored)
        settle(contender.url)
        check = has_length(last or stored, f"messages read from {contender.name}")
        cases[type(contender)] = Case(chat.read, check, lambda: [last])
    return await compare(cases, seconds=1, **pace)


async def _appends(field: list[Contender], size: int, **pace: Any) -> dict[type, Timing]:
    def appending(chat: Chat) -> Case:
        source = cycle(conversation(1000))
        return Case(chat.append, arguments=lambda: [chat.build(list(islice(source, size)))])

    chats = {contender: await contender.chat() for contender in field}
    # One message each warms the connections up; a whole batch would take a slow store seconds.
    for chat in chats.values():
        await settled(chat.append(chat.build(conversation(10)[-2:-1])))
    cases = {type(contender): appending(chat) for contender, chat in chats.items()}
    times = await compare(cases, warm_up=0, **pace)
    for contender, chat in chats.items():
        await _check_stored(contender, chat, 1 + times[type(contender)].calls * size)
    return times


async def _check_stored(contender: Contender, chat: Chat, count: int) -> None:
    expect(len(await settled(chat.read(None))), count, f"messages stored by {contender.name}")
