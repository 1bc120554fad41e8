"""`search`."""

import re
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.padding import Padding

from chatledger import Page, SearchHit
from chatledger.cli.invocation import (
    Cursor,
    Limit,
    OwnerPrefix,
    Since,
    Until,
    UsageError,
    invocation,
    json_option,
)
from chatledger.cli.output import clipped, dotted, line, local_time, note, out, print_json, say
from chatledger.cli.sessions import mention_more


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
    if run.json:
        return print_json(page)
    if not page.items:
        return note("No messages match.")
    for number, hit in enumerate(page.items):
        if number:
            say()
        _print_hit(hit, re.findall(r"\w+", query), with_owner=owner_prefix is not None)
    return mention_more(page)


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
