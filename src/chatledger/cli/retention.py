"""The commands that delete for good, and those that look after media."""

import re
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

import typer

from chatledger import PurgeReport, Repository
from chatledger.cli.invocation import AllOwners, Invocation, UsageError, Yes, confirm, invocation
from chatledger.cli.output import complain, count, named, named_owner, progress_bar

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count, and change nothing.")]

_UNITS = {"s": "seconds", "h": "hours", "d": "days", "w": "weeks"}


def _age(text: str) -> timedelta:
    # No "m": someone who meant months would lose all but the last few minutes.
    if not (age := re.fullmatch(r"([0-9]{1,7})([shdw])", text)):
        raise typer.BadParameter("expected an age such as 90s, 12h, 30d or 8w")
    return timedelta(**{_UNITS[age[2]]: int(age[1])})


def _age_option(meaning: str) -> Any:
    return typer.Option(parser=_age, metavar="AGE", help=f"{meaning} for this long, such as 30d.")


def _whose(run: Invocation, all_owners: bool) -> Repository:
    """Told nothing, this is the whole repository, which refuses if it has other owners."""
    chats = run.reaching(all_owners)
    return run.database if run.owner is None else chats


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
    chats = _whose(run, all_owners)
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
        moved = _whose(run, all_owners).move_media(all_owners=all_owners)
    run.report({"moved": moved}, f"Moved {count(moved, 'item')}.")
