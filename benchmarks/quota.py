"""An organisation's total for this month, as a quota reads it on every request."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from time import perf_counter

from sqlalchemy import URL

from benchmarks.databases import MARIADB, Lab, query, settle
from benchmarks.timing import Case, Table, compare, expect
from chatledger import Repository

_OWNERS, _MODELS, _DAYS, _DAY_MS = 200, 3, 29, 86_400_000
_MONTH = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)


async def run(lab: Lab) -> AsyncIterator[Table]:
    rows = []
    for backend in lab.backends + [MARIADB] * (MARIADB in lab.servers):
        with lab.repository(backend) as (repo, url):
            done = 0
            for replies in lab.million // 10, lab.million:
                _fill(url, done, replies)
                done = replies
                rows.append([backend, f"{replies:,}", *await _measure(repo, url, replies)])
    yield Table(
        "This month's total",
        ["database", "replies", "folding them, seconds", "organisation, ms", "one owner, ms"],
        rows,
        f"{_OWNERS} owners use {_MODELS} models. The replies are put into the ledger by SQL, so the"
        " first call folds them all; in service, calls fold a few hundred at a time.",
    )


async def _measure(repo: Repository, url: URL, replies: int) -> list[object]:
    start = perf_counter()
    repo.usage(owner_prefix="acme/")
    folding = perf_counter() - start
    settle(url)
    cases = {
        "organisation": Case(
            lambda: repo.usage(by="model", since=_MONTH, owner_prefix="acme/"),
            lambda totals: expect(sum(total.messages for total in totals), replies, "replies"),
        ),
        "owner": Case(
            lambda: repo.for_owner("acme/7").usage(since=_MONTH),
            lambda totals: expect(totals[0].messages, replies // _OWNERS, "replies"),
        ),
    }
    return [folding, *(await compare(cases, rounds=30)).values()]


def _fill(url: URL, start: int, stop: int) -> None:
    def text(prefix: str, number: str) -> str:
        is_sqlite = url.get_backend_name() == "sqlite"
        return f"'{prefix}' || ({number})" if is_sqlite else f"concat('{prefix}', {number})"

    def rest(number: str, divisor: int) -> str:  # Some drivers take a percent sign for theirs.
        divide = "/" if url.get_backend_name() in ("sqlite", "postgresql") else "DIV"
        return f"({number} - {number} {divide} {divisor} * {divisor})"

    digits = " UNION ALL ".join(f"SELECT {n} AS d" for n in range(10))
    places = range(len(str(stop - 1)))
    numbers = (
        f"SELECT {' + '.join(f'p{place}.d * {10**place}' for place in places)} AS n"
        f" FROM {', '.join(f'({digits}) p{place}' for place in places)}"
    )
    day = f"({int(_MONTH.timestamp()) // 86400} + {rest('n', _DAYS)})"
    query(
        url,
        f"""INSERT INTO chatledger_spend (owner, session_id, entry_id, run_id, spent_at, day, fold,
            model, name, calls, priced, estimated, prompt_tokens, completion_tokens, total_tokens,
            cached_tokens, reasoning_tokens, cache_write_tokens, cost)
        SELECT {text("acme/", rest("n", _OWNERS))}, 1, n, 0, {day} * {_DAY_MS:.1f}, {day}, 0,
            {text("model-", rest("n", _MODELS))}, '', 1, 1, 0, 900, 100, 1000, 0, 0, 0,
            '0.{"00325":0<27}'
        FROM ({numbers}) numbers WHERE n >= {start} AND n < {stop}""",
    )
