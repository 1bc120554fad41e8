"""The commands that list, show and change sessions and their variants."""

from typing import Annotated, Any

import typer
from rich.table import Column

from chatledger import Message, Page, Preview, Repository, Run, Session, SubAgent, with_sub_agents
from chatledger.cli.invocation import (
    Cursor,
    IncludeCompacted,
    Limit,
    OwnerPrefix,
    SessionName,
    Since,
    Until,
    invocation,
    json_option,
)
from chatledger.cli.output import (
    clipped,
    excerpt,
    local_time,
    named,
    named_owner,
    note,
    print_json,
    print_table,
)
from chatledger.cli.transcript import print_open_runs, print_transcript

MessageId = Annotated[int | None, typer.Option(metavar="ID", min=1, help="Only this message.")]
VariantId = Annotated[int, typer.Argument(metavar="ID", min=1, help="A message's id.")]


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
    if run.json:
        return print_json(page)
    if not page.items:
        return note("No deleted sessions." if deleted else "No sessions.")
    rows = [_cells(item, with_owner=owner_prefix is not None) for item in page.items]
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
    return mention_more(page)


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


def mention_more(page: Page[Any]) -> None:
    if page.next_cursor:
        note(f"There are more: add --cursor {page.next_cursor}")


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


def fork(
    context: typer.Context,
    session: SessionName,
    at: Annotated[int | None, typer.Option(metavar="ID", help="The last message to copy.")] = None,
    key: Annotated[str | None, typer.Option(help="The copy's key.")] = None,
    title: Annotated[str | None, typer.Option(help="The copy's title.")] = None,
) -> None:
    """Copy a session, whole or up to a message."""
    run = invocation(context)
    source = run.session(session)
    copy = run.chats.fork_session(source.session_id, at=at, key=key, title=title)
    run.report(copy, f"Forked {named(source)} as {named(copy)}.")


def move(
    context: typer.Context,
    session: SessionName,
    to: Annotated[str, typer.Option(metavar="OWNER", help="The new owner.")],
    key: Annotated[str | None, typer.Option(help="Its key there.")] = None,
) -> None:
    """Give a session of --owner to another owner, with the same ids."""
    run = invocation(context)
    found = run.session(session, include_deleted=True)
    moved = run.database.move_session(
        found.session_id, from_owner=found.owner, to_owner=to, key=key
    )
    run.report(moved, f"Moved {named(moved)} to {named_owner(to)}.")


def delete(context: typer.Context, session: SessionName, message: MessageId = None) -> None:
    """Hide a session or a message, until it is restored or purged."""
    run = invocation(context)
    found = run.session(session, include_deleted=not message)
    if message:
        deleted = run.chats.delete_message(found.session_id, message)
        run.report(deleted, f"Deleted message {message}.")
    else:
        run.report(run.chats.delete_session(found.session_id), f"Deleted {named(found)}.")


def restore(context: typer.Context, session: SessionName, message: MessageId = None) -> None:
    """Bring back a deleted session or message."""
    run = invocation(context)
    found = run.session(session, include_deleted=not message)
    if message:
        restored = run.chats.restore_message(found.session_id, message)
        run.report(restored, f"Restored message {message}.")
    else:
        run.report(run.chats.restore_session(found.session_id), f"Restored {named(found)}.")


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


def switch(context: typer.Context, session: SessionName, message: VariantId) -> None:
    """Make a message's line the current one."""
    run = invocation(context)
    changed = run.chats.switch_variant(run.session(session).session_id, message)
    run.report(changed, f"Message {message} is on the current line of {named(changed)}.")
