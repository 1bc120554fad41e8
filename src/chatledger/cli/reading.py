"""The commands that list, show and search sessions, their variants and their runs."""

import re
import time
from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer
from rich.padding import Padding
from rich.table import Column

from chatledger import (
    Message,
    Page,
    Preview,
    Repository,
    Run,
    SearchHit,
    Session,
    SubAgent,
    with_sub_agents,
)
from chatledger.cli.invocation import (
    AllOwners,
    Cursor,
    IncludeCompacted,
    Limit,
    OwnerPrefix,
    SessionName,
    Since,
    Until,
    UsageError,
    VariantId,
    invocation,
    json_option,
)
from chatledger.cli.output import (
    clipped,
    dotted,
    excerpt,
    line,
    local_time,
    out,
    print_json,
    print_table,
    say,
)
from chatledger.cli.transcript import print_open_runs, print_transcript


def list_sessions(
    context: typer.Context,
    limit: Limit = 50,
    cursor: Cursor = None,
    deleted: Annotated[bool, typer.Option("--deleted", help="The deleted ones.")] = False,
    previews: Annotated[
        bool, typer.Option("--previews", "-p", help="With a count and the latest text.")
    ] = False,
    title: Annotated[
        str | None, typer.Option(metavar="WORDS", help="Only with these words in the title.")
    ] = None,
    since: Since = None,
    until: Until = None,
    metadata: Annotated[Any, json_option("Only with these keys and values.")] = None,
    without: Annotated[Any, json_option("Only those that --metadata would leave out.")] = None,
    owner_prefix: OwnerPrefix = None,
) -> None:
    """List sessions, latest activity first."""
    run = invocation(context)
    chats = run.reaching(owner_prefix=owner_prefix)
    page = (chats.list_previews if previews else chats.list_sessions)(
        limit=limit,
        cursor=cursor,
        deleted=deleted,
        title=title,
        since=since,
        until=until,
        metadata=metadata,
        without=without,
        owner_prefix=owner_prefix,
    )
    show = partial(_print_sessions, with_owner=owner_prefix is not None)
    run.report_page(page, "No deleted sessions." if deleted else "No sessions.", show)


def _print_sessions(items: Sequence[Session | Preview], with_owner: bool) -> None:
    rows = [_cells(item, with_owner) for item in items]
    columns = {
        "Owner": Column(style="magenta"),
        "ID": Column(style="cyan", no_wrap=True),
        "Updated": Column(style="dim", no_wrap=True),
        "Key": Column(style="green"),
        "Title": Column(),
        "Messages": Column(justify="right", no_wrap=True),
        "Latest": Column(style="dim"),
    }
    print_table({header: columns[header] for header in rows[0]}, ([*row.values()] for row in rows))


def _cells(item: Session | Preview, with_owner: bool) -> dict[str, str]:
    if isinstance(item, Preview):
        more = {"Messages": f"{item.messages:,}", "Latest": excerpt(item.text)}
        return _cells(item.session, with_owner) | more
    return ({"Owner": item.owner or "(none)"} if with_owner else {}) | {
        "ID": str(item.session_id),
        "Updated": local_time(item.updated_at),
        "Key": item.key or "",
        "Title": clipped(item.title, 120),
    }


def show(
    context: typer.Context,
    session: SessionName,
    last: Annotated[
        int | None, typer.Option("--last", "-n", metavar="N", min=1, help="The last N messages.")
    ] = None,
    include_compacted: IncludeCompacted = False,
    include_deleted: Annotated[
        bool, typer.Option("--include-deleted", help="Also deleted messages.")
    ] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Do not shorten reasoning and tool traffic.")
    ] = False,
) -> None:
    """Print a session as a transcript, with its sub-agents and what it waits for."""
    run = invocation(context)
    found = run.session(session)
    runs = _runs_of(run.chats, found.session_id)
    messages = run.chats.list_messages(
        found.session_id,
        last=last,
        include_compacted=include_compacted,
        include_deleted=include_deleted,
        variants=True,
    )

    def written_by(each: Run) -> list[Message]:
        return run.chats.list_messages(
            found.session_id, run=each.run_id, include_deleted=include_deleted
        )

    items = with_sub_agents(messages, runs, written_by)
    if run.json:
        more = {"runs": runs, "sub_agents": [item for item in items if isinstance(item, SubAgent)]}
        print_json({"session": found, "messages": messages} | (more if runs else {}))
    else:
        print_transcript(found, items, run.chats.usage(found.session_id), full=full)
        print_open_runs(runs, written_by, full=full)


def _runs_of(chats: Repository, session_id: int) -> list[Run]:
    """All of a session's runs, oldest first."""
    pages = [chats.list_runs(session_id, limit=1000)]
    while cursor := pages[-1].next_cursor:
        pages.append(chats.list_runs(session_id, limit=1000, cursor=cursor))
    return sorted((run for page in pages for run in page.items), key=lambda run: run.run_id)


def variants(context: typer.Context, session: SessionName, message: VariantId) -> None:
    """List the messages that stand in this one's place, oldest first."""
    run = invocation(context)
    found = run.chats.list_variants(run.session(session).session_id, message)
    if run.json:
        return print_json(found)
    columns = {
        "ID": Column(style="cyan", no_wrap=True),
        "Created": Column(style="dim", no_wrap=True),
        "Line": Column(style="green", no_wrap=True),
        "Text": Column(),
    }
    rows = [
        (str(m.message_id), local_time(m.created_at), "" if m.aside else "current", excerpt(m.text))
        for m in found
    ]
    return print_table(columns, rows)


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
    nothing = "No runs." if status or every else "No run has failed, waits or is stuck."
    show = partial(_print_runs, now=now, with_owner=owner_prefix is not None)
    command.report_page(Page(found, cursor), nothing, show)


def _print_runs(runs: list[Run], now: int, with_owner: bool) -> None:
    columns = {"Owner": Column(style="magenta")} if with_owner else {}
    columns |= {
        "Session": Column(style="cyan", no_wrap=True),
        "Started": Column(style="dim", no_wrap=True),
        "Took": Column(justify="right", no_wrap=True),
        "Status": Column(style="yellow", no_wrap=True),
        "Name": Column(style="green"),
        "Why": Column(),
    }
    print_table(columns, (_run_cells(run, now)[-len(columns) :] for run in runs))


def _run_cells(run: Run, now: int) -> list[str]:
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


class Role(StrEnum):
    user = "user"
    assistant = "assistant"
    system = "system"
    developer = "developer"
    tool = "tool"


def search(
    context: typer.Context,
    words: Annotated[list[str], typer.Argument(help="Words, and '\"exact phrases\"'.")],
    rank: Annotated[
        bool, typer.Option("--rank", help="Take the words as a question, and show the best first.")
    ] = False,
    prefix: Annotated[bool, typer.Option("--prefix", help="The last word may go on.")] = False,
    tool_calls: Annotated[
        bool, typer.Option("--tool-calls", help="Also look in calls' names and arguments.")
    ] = False,
    session: Annotated[str | None, typer.Option(help="Only in this session.")] = None,
    role: Annotated[
        list[Role] | None,
        typer.Option(help="Whose messages. Repeatable; user and assistant by default."),
    ] = None,
    since: Since = None,
    until: Until = None,
    metadata: Annotated[Any, json_option("Only in sessions with this metadata.")] = None,
    limit: Limit = 20,
    cursor: Cursor = None,
    owner_prefix: OwnerPrefix = None,
) -> None:
    """Find the messages that have all the words, newest first."""
    run = invocation(context)
    query = " ".join(words)
    if session is not None and owner_prefix is not None:
        raise UsageError("give --session or --owner-prefix, not both")
    if rank and (prefix or tool_calls or {session, cursor, owner_prefix} != {None}):
        raise UsageError("--rank takes only --role, --since, --until, --metadata and --limit")
    chats = run.reaching(owner_prefix=owner_prefix)
    options: dict[str, Any] = {
        "roles": [each.value for each in role or (Role.user, Role.assistant)],
        "since": since,
        "until": until,
        "metadata": metadata,
        "limit": limit,
        "load_media": run.json,
    }
    if rank:
        page = Page[SearchHit]([*chats.recall(query, **options)], None)
    else:
        page = chats.search(
            query,
            session=None if session is None else run.session(session).session_id,
            prefix=prefix,
            tool_calls=tool_calls,
            cursor=cursor,
            owner_prefix=owner_prefix,
            **options,
        )
    show = partial(_print_hits, query=query, with_owner=owner_prefix is not None)
    run.report_page(page, "No messages match.", show)


def _print_hits(hits: list[SearchHit], query: str, with_owner: bool) -> None:
    for number, hit in enumerate(hits):
        if number:
            say()
        _print_hit(hit, re.findall(r"\w+", query), with_owner)


def _print_hit(hit: SearchHit, words: list[str], with_owner: bool) -> None:
    session, message, indent = hit.session, hit.message, 2
    name = line(session.key or str(session.session_id), "bold cyan")
    if with_owner:
        name = line(session.owner or "(none)", "magenta") + line("  ") + name
    say(name + line(f"  {clipped(session.title, 80)}") if session.title else name)
    if hit.run:
        began = f"for call {clipped(hit.run.call_id, 80)}" if hit.run.call_id else ""
        say(line(f"  {dotted(f'╭ sub-agent {clipped(hit.run.name, 80)}'.rstrip(), began)}", "cyan"))
        indent = 4
    facts = (
        "summary" if message.is_summary else message.role,
        local_time(message.created_at),
        f"#{message.message_id}",
        "compacted" if message.compacted_at else "",
        "in a variant" if hit.aside else "",
    )
    say(line(" " * indent + dotted(*facts), "dim"))
    snippet = line(hit.snippet)
    snippet.highlight_words(words, "bold yellow", case_sensitive=False)
    if out.is_terminal:
        out.print(Padding.indent(snippet, indent))
    else:
        say(line(" " * indent) + snippet)
