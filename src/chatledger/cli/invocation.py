"""What the commands share: options, the database, its sessions by name, and asking first."""

import json
import os
import re
import sys
from base64 import urlsafe_b64decode
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import typer
from sqlalchemy import URL, NullPool, create_engine, inspect, make_url
from sqlalchemy.exc import SQLAlchemyError

from chatledger import InvalidInputError, NotFoundError, Page, Repository, Session
from chatledger.cli.output import err, line, note, print_json, say

Limit = Annotated[int, typer.Option("--limit", "-n", metavar="N", help="At most so many.")]
Cursor = Annotated[str | None, typer.Option(help="Go on where an earlier page ended.")]
OwnerPrefix = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Cover every owner whose name starts with this.")
]


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter("expected 2026-03-01 or 2026-03-01T09:30+01:00") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _time_option(meaning: str) -> Any:
    return typer.Option(parser=_moment, metavar="TIME", help=f"{meaning} this ISO time, in UTC.")


Since = Annotated[datetime | None, _time_option("From")]
Until = Annotated[datetime | None, _time_option("Before")]


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise typer.BadParameter("""expected a JSON object, such as '{"pinned": true}'""") from None


def json_option(meaning: str) -> Any:
    return typer.Option(parser=_json_object, metavar="JSON", help=meaning)


SessionName = Annotated[str, typer.Argument(metavar="SESSION", help="An id or a key.")]
VariantId = Annotated[int, typer.Argument(metavar="ID", min=1, help="A message's id.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
AllOwners = Annotated[bool, typer.Option("--all-owners", help="Cover every owner.")]
IncludeCompacted = Annotated[
    bool, typer.Option("--include-compacted", help="Also the messages that summaries replaced.")
]


class CommandError(Exception):
    """Ends a run with one line on standard error."""

    exit_code = 1


class UsageError(CommandError):
    """Arguments that do not go together."""

    exit_code = 2


def confirm(question: str, otherwise: str) -> None:
    """Go on only if the answer is yes. `otherwise` says what has then not happened."""
    asked = line(f"{question} Go on? [y/N] ", "bold")
    err.print(asked, end="" if sys.stdin.isatty() else "\n", soft_wrap=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise CommandError(f"{otherwise}; answer y, or add --yes")


@dataclass
class Invocation:
    db: str
    schema: str | None
    owner: str | None
    json: bool
    may_create: bool
    _opened: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def url(self) -> str | URL:
        # A mistyped URL or a libpq string must not become the name of a new file.
        if not self.db or re.match(r"[\w+]{2,}[:=]|.*://", self.db):
            return self.db
        return URL.create("sqlite", database=str(Path(self.db).expanduser()))

    @cached_property
    def database(self) -> Repository:
        """The repository for all owners. It opens on first use, so bad arguments create nothing."""
        media = os.environ.get("CHATLEDGER_MEDIA") or None
        repository = Repository(self.url, schema=self.schema, media=media, keys=_keys())
        self._opened.enter_context(repository)
        if self.may_create and _is_new(url := make_url(self.url)):
            repository.upgrade()
            if sys.stderr.isatty():
                note(f"Created the database {url.database or 'in memory'}.")
        return repository

    @cached_property
    def chats(self) -> Repository:
        return self.database.for_owner(self.owner or "")

    def for_all_owners(self) -> Repository:
        """The repository, for a command that cannot be narrowed."""
        if self.owner is not None:
            raise UsageError("this command acts on the whole database; leave out --owner")
        return self.database

    def reaching(self, all_owners: bool = False, owner_prefix: str | None = None) -> Repository:
        given = {
            "--owner": self.owner is not None,
            "--all-owners": all_owners,
            "--owner-prefix": owner_prefix is not None,
        }
        if len(options := [name for name in given if given[name]]) > 1:
            raise UsageError(f"give {options[0]} or {options[1]}, not both")
        return self.database if all_owners or owner_prefix is not None else self.chats

    def unless_told(self, all_owners: bool) -> Repository:
        """Told nothing, this is the whole repository, which refuses if it has other owners."""
        chats = self.reaching(all_owners)
        return self.database if self.owner is None else chats

    def session(self, name: str, *, include_deleted: bool = False) -> Session:
        """The one session that `name` can mean."""
        found: dict[int, Session] = {}
        chats = self.chats
        for meaning in _meanings(name):
            with suppress(NotFoundError, InvalidInputError):
                session = chats.get_session(meaning, include_deleted=True)
                found[session.session_id] = session
        if not found:
            whose = " of the default owner; name another with --owner" * (self.owner is None)
            raise NotFoundError(f"there is no session {name!r}{whose}")
        if len(found) > 1:
            raise UsageError(f"{name!r} can mean two sessions; write id:{name} or key:{name}")
        [session] = found.values()
        if session.deleted_at and not include_deleted:
            raise NotFoundError(f"session {name!r} is deleted; `chatledger restore` undoes that")
        return session

    def report(self, value: object, sentence: str) -> None:
        """Print a command's result for a program or for a person."""
        if self.json:
            print_json(value)
        else:
            say(sentence)

    def report_page(self, page: Page[Any], nothing: str, show: Callable[..., None]) -> None:
        """Print a page for a program, or `show` its items to a person, with the way to more."""
        if self.json:
            print_json(page)
        elif not page.items:
            note(nothing)
        else:
            show(page.items)
            if page.next_cursor:
                note(f"There are more: add --cursor {page.next_cursor}")

    def close(self) -> None:
        self._opened.close()


def invocation(context: typer.Context) -> Invocation:
    assert isinstance(context.obj, Invocation)
    return context.obj


def _keys() -> list[bytes] | None:
    """No option gives them, since other users can see a command line."""
    spelled = os.environ.get("CHATLEDGER_KEYS", "").replace(",", " ").split()
    with suppress(ValueError):
        # `secrets.token_urlsafe` leaves the padding out, and one too many does no harm.
        keys = [bytes.fromhex(k) if len(k) == 64 else urlsafe_b64decode(k + "=") for k in spelled]
        if all(len(key) == 32 for key in keys):
            return keys or None
    raise UsageError(
        "CHATLEDGER_KEYS must hold keys of 32 bytes, in base64 or hex, parted by commas"
    )


def _meanings(name: str) -> list[int | str]:
    meanings: list[int | str] = [name, name.removeprefix("key:")]
    if number := re.fullmatch(r"(?:id:)?([1-9][0-9]{0,18})", name):
        meanings.append(int(number[1]))
    return list(dict.fromkeys(meanings))


def _is_new(url: URL) -> bool:
    if url.get_backend_name() != "sqlite" or "uri" in url.query:
        return False
    # By its tables, not only by the file: another process may have created that a moment ago.
    try:
        engine = create_engine(url.set(drivername="sqlite"), poolclass=NullPool)
        return not (Path(url.database or "").is_file() and inspect(engine).get_table_names())
    except (SQLAlchemyError, OSError):
        return False  # The repository will say what is wrong.
