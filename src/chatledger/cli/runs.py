"""`runs`: the answers that need a look."""

import time
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.table import Column

from chatledger import Page, Run
from chatledger.cli.invocation import (
    AllOwners,
    Cursor,
    Limit,
    OwnerPrefix,
    Since,
    UsageError,
    invocation,
)
from chatledger.cli.output import (
    clipped,
    excerpt,
    local_time,
    note,
    print_json,
    print_table,
)
from chatledger.cli.sessions import mention_more

_STUCK_MS = 15 * 60 * 1000


class Status(StrEnum):
    running = "running"
    waiting = "waiting"
    complete = "complete"
    stopped = "stopped"
    failed = "failed"
    abandoned = "abandoned"


def list_runs(
    context: typer.Context,
    session: Annotated[str | None, typer.Argument(help="Only this session's.")] = None,
    status: Annotated[list[Status] | None, typer.Option(help="Only these. Repeatable.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Whatever their status.")] = False,
    since: Since = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    all_owners: AllOwners = False,
    owner_prefix: OwnerPrefix = None,
) -> None:
    """List the runs that failed, wait, were abandoned or began over 15 minutes ago and go on."""
    command, now = invocation(context), time.time_ns() // 1_000_000
    chats = command.reaching(all_owners, owner_prefix)
    owner_prefix = "" if all_owners else owner_prefix
    if (session and owner_prefix is not None) or (status and every):
        raise UsageError("give SESSION or several owners, and --status or --all, not both")
    wanted: Any = [s.value for s in status or ()] or ["failed", "waiting", "abandoned", "running"]
    session_id = command.session(session).session_id if session else None
    found: list[Run] = []
    while True:
        page = chats.list_runs(
            session_id,
            status=None if every else wanted,
            since=since,
            owner_prefix=owner_prefix,
            limit=limit - len(found),
            cursor=cursor,
        )
        found += (
            run
            for run in page.items
            if status or every or run.status != "running" or now - run.started_at > _STUCK_MS
        )
        if not (cursor := page.next_cursor) or len(found) == limit:
            break
    if command.json:
        return print_json(Page(found, cursor))
    if not found:
        return note("No runs." if status or every else "No run has failed, waits or is stuck.")
    columns = {"Owner": Column(style="magenta")} if owner_prefix is not None else {}
    columns |= {
        "Session": Column(style="cyan", no_wrap=True),
        "Started": Column(style="dim", no_wrap=True),
        "Took": Column(justify="right", no_wrap=True),
        "Status": Column(style="yellow", no_wrap=True),
        "Name": Column(style="green"),
        "Why": Column(),
    }
    print_table(columns, (_cells(run, now)[-len(columns) :] for run in found))
    return mention_more(page)


def _cells(run: Run, now: int) -> list[str]:
    return [
        run.owner or "(none)",
        str(run.session_id),
        local_time(run.started_at),
        _duration((run.ended_at or now) - run.started_at),
        run.status,
        clipped(run.name, 40) + " (sub-agent)" * bool(run.parent_id),
        excerpt(f"for {', '.join(run.waiting_for)}" if run.waiting_for else run.error),
    ]


def _duration(milliseconds: int) -> str:
    for unit, length in ("d", 86_400_000), ("h", 3_600_000), ("min", 60_000):
        if milliseconds >= 2 * length:
            return f"{milliseconds // length} {unit}"
    return f"{max(milliseconds, 0) / 1000:.1f} s"
