"""`usage`."""

import csv
import re
import sys
from decimal import MAX_PREC, Decimal, localcontext
from enum import StrEnum
from math import ceil
from typing import Annotated

import typer
from rich.table import Column
from rich.text import Text

from chatledger import UsageTotal
from chatledger.cli.invocation import AllOwners, OwnerPrefix, Since, Until, UsageError, invocation
from chatledger.cli.output import dollars, line, note, out, print_json, print_table, say

_COUNTS = {
    "Messages": "messages",
    "In": "prompt_tokens",
    "Cached": "cached_tokens",
    "Cache writes": "cache_write_tokens",
    "Out": "completion_tokens",
    "Reasoning": "reasoning_tokens",
    "Total": "total_tokens",
}
_GROUPS = {
    "Owner": "owner",
    "Session": "session_id",
    "Run": "run_id",
    "Name": "name",
    "Model": "model",
    "Day": "day",
}
# What a spreadsheet takes for a formula's start, also behind a separator of another locale's CSV.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-=+@\uff1d\uff0b\uff0d\uff20])")


class Grouping(StrEnum):
    owner = "owner"
    session = "session"
    run = "run"
    name_ = "name"
    model = "model"
    day = "day"


def usage(
    context: typer.Context,
    session: Annotated[str | None, typer.Argument(help="Only this session.")] = None,
    by: Annotated[
        list[Grouping] | None, typer.Option(help="A row for each. Repeatable; model by default.")
    ] = None,
    since: Since = None,
    until: Until = None,
    all_owners: AllOwners = False,
    owner_prefix: OwnerPrefix = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write CSV, for a spreadsheet.")] = False,
) -> None:
    """Sum the tokens spent, and their cost."""
    run = invocation(context)
    if as_csv and run.json:
        raise UsageError("give --csv or --json, not both")
    across = "--all-owners" if all_owners else owner_prefix is not None and "--owner-prefix"
    if session is not None and across:
        raise UsageError(f"give SESSION or {across}, not both")
    totals = run.reaching(all_owners, owner_prefix).usage(
        None if session is None else run.session(session, include_deleted=True).session_id,
        by=[group.value for group in by or [Grouping.owner if across else Grouping.model]],
        since=since,
        until=until,
        all_owners=all_owners,
        owner_prefix=owner_prefix,
    )
    if run.json:
        print_json(totals)
    elif as_csv:
        _print_csv(totals)
    elif totals:
        _print_totals(totals, with_owner=bool(across) or by == [Grouping.owner])
    else:
        note("No tokens were counted.")


def _print_csv(totals: list[UsageTotal]) -> None:
    groups = [
        field for field in _GROUPS.values() if totals and getattr(totals[0], field) is not None
    ]
    fields = [*groups, *_COUNTS.values(), "cost", "unpriced", "estimated"]
    rows = ([_cell(getattr(total, field)) for field in fields] for total in totals)
    csv.writer(sys.stdout, lineterminator="\n").writerows([fields, *rows])


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", line(value).plain)
    return f"{value:f}" if isinstance(value, Decimal) else value


def _print_bars(totals: list[UsageTotal], labels: list[list[Text]]) -> None:
    """Of the costs or, where one is unknown, of the tokens."""
    by_cost = all(total.cost is not None for total in totals)
    sizes = [float(total.cost or 0) if by_cost else total.total_tokens for total in totals]
    block, scale = "█" if out.encoding.startswith("utf") else "#", max(sizes) or 1
    bars = (Text(block * ceil(size / scale * (out.width // 2)), "green") for size in sizes)
    columns = {"": Column(style="cyan"), "Cost" if by_cost else "Tokens": Column(no_wrap=True)}
    print_table(columns, zip(map(Text(" ").join, labels), bars, strict=False))


def _print_totals(totals: list[UsageTotal], with_owner: bool) -> None:
    groups = {h: field for h, field in _GROUPS.items() if getattr(totals[0], field) is not None}
    if not with_owner and len(groups) > 1:
        groups.pop("Owner", None)
    sums = _figures(totals)
    headers = [header for header, figure in sums.items() if figure not in ("0", "")]
    if not sums["Cost"]:
        headers.remove("Unpriced")
    rows = [
        [line(str(getattr(total, field)) or "(none)") for field in groups.values()]
        + [line(figure) for header, figure in _figures([total]).items() if header in headers]
        for total in totals
    ]
    columns = {header: Column(style="cyan") for header in groups}
    columns |= {header: Column(justify="right", no_wrap=True) for header in headers}
    if len(rows) > 1:
        last = ["All", *[""] * (len(groups) - 1), *(sums[header] for header in headers)]
        rows.append([line(cell, "bold") for cell in last])
    print_table(columns, rows)
    if len(totals) > 1 and out.is_terminal:
        say()
        _print_bars(totals, [row[: len(groups)] for row in rows])


def _figures(totals: list[UsageTotal]) -> dict[str, str]:
    """Their sums, by header. An unknown cost is blank, not 0."""
    costs = [total.cost for total in totals if total.cost is not None]
    with localcontext(prec=MAX_PREC):
        cost = dollars(sum(costs, Decimal())) if costs else ""
    counts = {h: sum(getattr(total, field) for total in totals) for h, field in _COUNTS.items()}
    doubts = {h: sum(getattr(t, h.lower()) for t in totals) for h in ("Unpriced", "Estimated")}
    return {
        h: n if isinstance(n, str) else f"{n:,}"
        for h, n in (counts | {"Cost": cost} | doubts).items()
    }
