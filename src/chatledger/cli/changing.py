"""The commands that change sessions, those that delete for good, and those that set up."""

import re
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

import typer

from chatledger import PurgeReport
from chatledger.cli.invocation import (
    AllOwners,
    Invocation,
    SessionName,
    UsageError,
    VariantId,
    Yes,
    confirm,
    invocation,
)
from chatledger.cli.output import complain, count, named, named_owner, progress_bar

MessageId = Annotated[int | None, typer.Option(metavar="ID", min=1, help="Only this message.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count, and change nothing.")]

_UNITS = {"s": "seconds", "h": "hours", "d": "days", "w": "weeks"}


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


def switch(context: typer.Context, session: SessionName, message: VariantId) -> None:
    """Make a message's line the current one."""
    run = invocation(context)
    changed = run.chats.switch_variant(run.session(session).session_id, message)
    run.report(changed, f"Message {message} is on the current line of {named(changed)}.")


def _age(text: str) -> timedelta:
    # No "m": someone who meant months would lose all but the last few minutes.
    if not (age := re.fullmatch(r"([0-9]{1,7})([shdw])", text)):
        raise typer.BadParameter("expected an age such as 90s, 12h, 30d or 8w")
    return timedelta(**{_UNITS[age[2]]: int(age[1])})


def _age_option(meaning: str) -> Any:
    return typer.Option(parser=_age, metavar="AGE", help=f"{meaning} for this long, such as 30d.")


def purge(
    context: typer.Context,
    session: Annotated[str | None, typer.Argument(help="This session, deleted or not.")] = None,
    deleted_for: Annotated[timedelta | None, _age_option("What has been deleted")] = None,
    idle_for: Annotated[timedelta | None, _age_option("Sessions not written")] = None,
    all_owners: AllOwners = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Delete one session, or all that is old enough, for good."""
    run = invocation(context)
    if (session is None) == (deleted_for is None and idle_for is None):
        raise UsageError("give either SESSION, or an age with --deleted-for or --idle-for")
    if session is not None and all_owners:
        raise UsageError("give SESSION or --all-owners, not both")
    chats = run.unless_told(all_owners)
    started = time.time_ns()

    def by_age(*, dry_run: bool) -> PurgeReport:
        # What came of age while the question was open was not agreed to.
        waited = timedelta(microseconds=max(0, time.time_ns() - started) // 1000)
        return chats.purge(
            deleted_for=None if deleted_for is None else deleted_for + waited,
            idle_for=None if idle_for is None else idle_for + waited,
            dry_run=dry_run,
            all_owners=all_owners,
        )

    if session is None:
        whose = "all owners" if all_owners else named_owner(chats.owner)
        _destroy(run, by_age, f"Purging for {whose}", dry_run, yes)
    else:
        found = run.session(session, include_deleted=True)
        one = partial(chats.purge_session, found.session_id)
        _destroy(run, one, f"Purging {named(found)}", dry_run, yes)


def erase(
    context: typer.Context,
    bill_to: Annotated[
        str, typer.Option(metavar="OWNER", help="Who keeps the totals of what they spent.")
    ] = "",
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Delete everything of the owner named by --owner, for good."""
    run = invocation(context)
    if run.owner is None:
        raise UsageError("name the owner to erase with --owner; the default owner is --owner ''")
    action = f"Erasing {named_owner(run.owner)}"
    erase_owner = partial(run.chats.erase_owner, bill_to=bill_to)
    _destroy(run, erase_owner, action, dry_run, yes, " and any state")


def _destroy(
    run: Invocation,
    delete: Callable[..., PurgeReport],
    action: str,
    dry_run: bool,
    yes: bool,
    uncounted: str = "",
) -> None:
    if dry_run or not yes:
        doomed = delete(dry_run=True)
        if dry_run or not (doomed.sessions or doomed.messages or doomed.media or uncounted):
            return _conclude(run, doomed, action, dry_run)
        confirm(f"{action} deletes {_amount(doomed)}{uncounted} for good.", "nothing was deleted")
    return _conclude(run, delete(dry_run=False), action, dry_run)


def _conclude(run: Invocation, report: PurgeReport, action: str, dry_run: bool) -> None:
    fields = {name: value for name, value in report if value or name in ("sessions", "messages")}
    run.report(fields, f"{action} {'would delete' if dry_run else 'deleted'} {_amount(report)}.")
    for session in report.referenced:
        held = f"{named(session)} of {named_owner(session.owner)}"
        complain(f"{held} stays: a row of another table refers to it", "warning")
    if report.media_left and dry_run:  # The real run warns, with the reason.
        left = count(report.media_left, "unused media file")
        complain(f"{left} would stay; see `chatledger claim-media --help`", "warning")
    if (report.referenced or report.media_left) and not dry_run:
        raise typer.Exit(1)


def _amount(report: PurgeReport) -> str:
    rows = f"{count(report.sessions, 'session')} and {count(report.messages, 'message')}"
    return f"{rows} ({count(report.media, 'media file')})" if report.media else rows


def claim_media(context: typer.Context, dry_run: DryRun = False, yes: Yes = False) -> None:
    """Confirm that no other database uses the media store, so this one may delete from it."""
    run = invocation(context)
    root = run.for_all_owners()
    if not (dry_run or yes) and (others := root.claim_media(dry_run=True)):
        confirm(
            f"The store has {count(others, 'media file')} that another database may use."
            " After this, a purge deletes those that this database does not use.",
            "nothing was claimed",
        )
    claimed = root.claim_media(dry_run=dry_run)
    verb = "Would claim" if dry_run else "Claimed"
    run.report({"claimed": claimed}, f"{verb} {count(claimed, 'media file')}.")


def move_media(context: typer.Context, all_owners: AllOwners = False) -> None:
    """Move large media out of the messages, to where CHATLEDGER_MEDIA says."""
    run = invocation(context)
    with progress_bar("Moving media"):
        moved = run.unless_told(all_owners).move_media(all_owners=all_owners)
    run.report({"moved": moved}, f"Moved {count(moved, 'item')}.")


def upgrade(context: typer.Context) -> None:
    """Create the tables, or bring them up to date."""
    run = invocation(context)
    run.for_all_owners().upgrade()
    run.report({"up_to_date": True}, "The schema is up to date.")


def index(context: typer.Context) -> None:
    """Switch on the full-text index that makes search quick."""
    run = invocation(context)
    with progress_bar("Indexing"):
        indexed = run.for_all_owners().enable_search_index()
    run.report({"sessions": indexed}, f"The search index is on; added {count(indexed, 'session')}.")


def distribute(
    context: typer.Context,
    shard_count: Annotated[
        int | None, typer.Option(metavar="N", help="By default, Citus's own setting.")
    ] = None,
) -> None:
    """Spread the tables over a Citus cluster, by owner."""
    run = invocation(context)
    run.for_all_owners().distribute(shard_count=shard_count)
    run.report({"distributed": True}, "The tables are distributed by owner.")


def reencrypt(context: typer.Context, yes: Yes = False) -> None:
    """Encrypt everything with the first key in CHATLEDGER_KEYS."""
    run = invocation(context)
    database = run.for_all_owners()
    if not yes:
        confirm(
            "This encrypts the data of all owners. Nothing can read it afterwards without the"
            " first key in CHATLEDGER_KEYS.",
            "nothing was encrypted",
        )
    with progress_bar("Encrypting") as progress:
        written = database.reencrypt(progress=progress)
    run.report({"written": written}, f"All is under the first key; wrote {count(written, 'row')}.")
