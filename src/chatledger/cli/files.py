"""The commands `import` and `export`."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Annotated, Any

import typer

from chatledger import (
    FormatError,
    ImportEntry,
    ImportLimits,
    ImportReport,
    LimitError,
    Repository,
    StorageError,
)
from chatledger.cli.invocation import AllOwners, Invocation, UsageError, invocation
from chatledger.cli.output import (
    clipped,
    complain,
    count,
    progress_bar,
    safe,
    say,
    without_passwords,
)

_LIMITS = ImportLimits()
_MOST_LISTED = 20


def _limit_option(meaning: str) -> Any:
    return typer.Option(metavar="N", min=1, help=meaning, rich_help_panel="Limits")


def _history_option(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning, rich_help_panel="For one History File")


def import_files(
    context: typer.Context,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE", help="Files, folders, ZIPs, or - for stdin.")
    ],
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, told from the structure.")
    ] = None,
    branches: Annotated[
        bool, typer.Option("--branches", help="Make forks of a chat's other branches.")
    ] = False,
    variants: Annotated[
        bool | None, typer.Option(help="Keep a chat's other branches in its session (the default).")
    ] = None,
    attachments: Annotated[
        bool, typer.Option(help="Store the photos and files that an export holds.")
    ] = True,
    all_owners: Annotated[
        bool, typer.Option("--all-owners", help="Restore a backup to the owners that it names.")
    ] = False,
    key: Annotated[str | None, _history_option("K", "The new session's key.")] = None,
    into: Annotated[str | None, _history_option("SESSION", "Add to this session's end.")] = None,
    replace: Annotated[str | None, _history_option("SESSION", "Replace its messages.")] = None,
    conversation_bytes: Annotated[
        int, _limit_option("The size of one conversation.")
    ] = _LIMITS.conversation_bytes,
    depth: Annotated[int, _limit_option("The nesting of its JSON.")] = _LIMITS.depth,
    unpacked_bytes: Annotated[
        int, _limit_option("The size of a ZIP, unpacked.")
    ] = _LIMITS.unpacked_bytes,
    max_messages: Annotated[
        int, _limit_option("The messages in one conversation.")
    ] = _LIMITS.max_messages,
    attachment_bytes: Annotated[
        int, _limit_option("The size of one conversation's attachments.")
    ] = _LIMITS.attachment_bytes,
) -> None:
    """Import History Files, exports of ChatGPT, Claude or Open WebUI, JSONL or a backup."""
    run = invocation(context)
    if "" in files:
        raise UsageError("a FILE is empty; write . for this folder")
    limits = ImportLimits(
        conversation_bytes=conversation_bytes,
        depth=depth,
        unpacked_bytes=unpacked_bytes,
        max_messages=max_messages,
        attachment_bytes=attachment_bytes,
    )
    if targets := [target for target in (key, into, replace) if target is not None]:
        if len(targets) > 1 or len(files) > 1:
            raise UsageError("give one FILE, and only one of --key, --into and --replace")
        if format not in (None, "history") or branches or variants or all_owners:
            raise UsageError("--key, --into and --replace are for a History File and one owner")
        entry = _import_history(run, files[0], key, into, replace, limits)
        return _print_report(run, ImportReport(imported=[entry]))

    chats = run.reaching(all_owners)
    options = {
        "format": format,
        "branches": branches,
        "variants": variants,
        "attachments": attachments,
        "all_owners": all_owners,
        "backups": True,
        "limits": limits,
    }
    whole = ImportReport()
    for file in files:
        report = _import_file(chats, file, options)
        for entry in report.failed:
            complain(f"{_place(entry)}: {entry.reason}")
        for outcome, entries in vars(report).items():
            getattr(whole, outcome).extend(entries)
    _print_report(run, whole)
    raise typer.Exit(1 if whole.failed else 0)


def _source(file: str) -> str | IO[bytes]:
    return sys.stdin.buffer if file == "-" else file


def _import_file(chats: Repository, file: str, options: dict[str, Any]) -> ImportReport:
    name = "<stdin>" if file == "-" else without_passwords(file)
    try:
        with progress_bar(clipped(name, 40)) as progress:
            return chats.import_file(_source(file), progress=progress, **options)
    except (FormatError, LimitError, StorageError) as error:
        if isinstance(error, StorageError) and not isinstance(error.__cause__, OSError):
            raise  # The database failed, perhaps after some of this file was stored.
        place, _, reason = without_passwords(str(error)).partition(": ")
        return ImportReport(failed=[ImportEntry(place, reason=reason)])


def _import_history(
    run: Invocation,
    file: str,
    key: str | None,
    into: str | None,
    replace: str | None,
    limits: ImportLimits,
) -> ImportEntry:
    name = replace if into is None else into
    target = None if name is None else run.session(name).session_id
    before = _length(run.chats, target) if target else 0
    session = run.chats.import_history(
        _source(file),
        key=key,
        into=target,
        replace=replace is not None,
        max_bytes=limits.conversation_bytes,
        max_messages=limits.max_messages,
    )
    added = _length(run.chats, session.session_id) - before
    return ImportEntry(file, session.session_id, session.key, session.title, added)


def _length(chats: Repository, session_id: int) -> int:
    last = chats.list_messages(session_id, last=1, include_compacted=True, include_deleted=True)
    return last[0].position if last else 0


def _place(entry: ImportEntry) -> str:
    return f"{entry.place} ({clipped(entry.title, 60)})" if entry.title else entry.place


def _print_report(run: Invocation, report: ImportReport) -> None:
    if not run.json and len(report.imported) + len(report.skipped) <= _MOST_LISTED:
        for entry in report.imported:
            outcome = f"→ session {entry.session_id}" if entry.session_id else "restored"
            say(f"{_place(entry)} {outcome}")
        for entry in report.skipped:
            say(f"{_place(entry)} skipped: {entry.reason}")
    # A backup also has entries for an owner's state and ledger.
    chats = sum(entry.session_id is not None for entry in report.imported)
    messages = sum(entry.messages for entry in report.imported)
    outcomes = [
        f"Imported {count(chats, 'conversation')} ({count(messages, 'message')})",
        *([f"{len(report.skipped):,} skipped"] if report.skipped else []),
        *([f"{len(report.failed):,} failed"] if report.failed else []),
    ]
    run.report(report, ", ".join(outcomes) + ".")


_FORMATS = (
    "openai_chat, openai_responses, anthropic or gemini (JSONL), markdown,"
    " history (a folder), or chatledger (a backup)."
)


def export(
    context: typer.Context,
    sessions: Annotated[
        list[str] | None,
        typer.Argument(metavar="SESSION", help="Ids or keys. With --format, all by default."),
    ] = None,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Where to; - is stdout.")
    ] = "-",
    format: Annotated[str | None, typer.Option(metavar="NAME", help=_FORMATS)] = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="A History File with only its documented fields.")
    ] = False,
    include_compacted: Annotated[
        bool, typer.Option(help="Also the messages that summaries replaced.")
    ] = True,
    skip_truncated: Annotated[
        bool, typer.Option("--skip-truncated", help="JSONL without replies that hit a token limit.")
    ] = False,
    all_owners: AllOwners = False,
    # No `--encrypt`: it would promise what holds neither without keys nor for other formats.
    no_encrypt: Annotated[
        bool, typer.Option("--no-encrypt", help="A plain backup, even if there are keys.")
    ] = False,
) -> None:
    """Write one session as a History File, or many in a --format."""
    run = invocation(context)
    if format is None and (len(sessions or ()) != 1 or all_owners):
        raise UsageError("give one SESSION for a History File, or a --format for many")
    if format is not None and plain:
        raise UsageError("--plain is for a single History File; leave out --format")
    if format is None and skip_truncated:
        raise UsageError("--skip-truncated needs a --format of JSONL")
    if sessions and all_owners:
        raise UsageError("give SESSION or --all-owners, not both")
    if not output or (output == "-" and format and (run.json or format == "history")):
        raise UsageError("say where to write with -o")
    chats = run.unless_told(all_owners)
    is_backup = format == "chatledger"
    ids = [run.session(name, include_deleted=is_backup).session_id for name in sessions or ()]

    with _target(output) as target:
        if format is None:
            chats.export_history(ids[0], target, plain=plain, include_compacted=include_compacted)
            written = 1
        else:
            with progress_bar("Exporting") as progress:
                written = chats.export_file(
                    target,
                    format=format,
                    sessions=ids or None,
                    include_compacted=include_compacted,
                    skip_truncated=skip_truncated,
                    all_owners=all_owners,
                    encrypt=not no_encrypt,
                    progress=progress,
                )
    if output != "-":
        sentence = f"Exported {count(written, 'session')} to {output}."
        run.report({"sessions": written, "path": output}, sentence)


@contextmanager
def _target(output: str) -> Iterator[str | IO[bytes]]:
    if output != "-":
        yield output
    elif not sys.stdout.isatty():
        yield sys.stdout.buffer
    else:
        yield (held := io.BytesIO())
        sys.stdout.write(safe(held.getvalue().decode()))
