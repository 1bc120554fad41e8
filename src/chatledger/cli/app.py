"""The commands put together, their shared options, and how a run ends."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer

from chatledger import ChatLedgerError, ChatLedgerWarning, InvalidInputError
from chatledger.cli import changing, files, reading, usage
from chatledger.cli.invocation import CommandError, Invocation
from chatledger.cli.output import complain

_COMMANDS: dict[str, dict[str, Any]] = {
    "Read": {
        "list": reading.list_sessions,
        "show": reading.show,
        "variants": reading.variants,
        "runs": reading.list_runs,
        "search": reading.search,
        "usage": usage.usage,
    },
    "Import and export": {"import": files.import_files, "export": files.export},
    "Change": {
        "fork": changing.fork,
        "delete": changing.delete,
        "restore": changing.restore,
        "switch": changing.switch,
        "move": changing.move,
    },
    "Delete for good": {"purge": changing.purge, "erase": changing.erase},
    "Set up": {
        "upgrade": changing.upgrade,
        "index": changing.index,
        "distribute": changing.distribute,
        "move-media": changing.move_media,
        "claim-media": changing.claim_media,
        "reencrypt": changing.reencrypt,
    },
}
_SHARED_OPTIONS = {"--db": 1, "--schema": 1, "--owner": 1, "--json": 0}  # And how many values.
# Click's `UsageError`, from whichever copy of Click this release of Typer uses.
_ParserError: Any = typer.BadParameter.__base__

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,  # They print local variables, the URL among them.
    context_settings={"help_option_names": ["-h", "--help"]},
)
for panel, commands in _COMMANDS.items():
    for name, command in commands.items():
        epilog = f"Every command also takes {', '.join(_SHARED_OPTIONS)}."
        app.command(name, rich_help_panel=panel, epilog=epilog)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"chatledger {version('chatledger')}")
        raise typer.Exit


@app.callback()
def _start(
    context: typer.Context,
    db: Annotated[
        str,
        typer.Option(metavar="URL", envvar="CHATLEDGER_URL", help="A URL, or a SQLite file."),
    ] = "sqlite:///chatledger.db",
    schema: Annotated[
        str | None,
        typer.Option(metavar="NAME", envvar="CHATLEDGER_SCHEMA", help="Where the tables are."),
    ] = None,
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="Whose sessions.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Keeps LLM conversations in SQLite, PostgreSQL or MariaDB."""
    context.obj = Invocation(
        db, schema or None, owner, json, context.invoked_subcommand == "import"
    )
    context.call_on_close(context.obj.close)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    given = _shared_options_first(sys.argv[1:] if arguments is None else arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("default", ChatLedgerWarning)
        warnings.showwarning = lambda message, *_: complain(str(message), "warning")
        try:
            status = app(given or ["--help"], prog_name="chatledger", standalone_mode=False)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return 130
        except _ParserError as error:
            complain(error.format_message())
            return 2
        except CommandError as error:
            complain(str(error))
            return error.exit_code
        except (ChatLedgerError, OSError) as error:
            if not isinstance(error.__cause__ or error, BrokenPipeError):
                complain(str(error))
            _drop_unwritable_output()
            return 2 if isinstance(error, InvalidInputError) else 1
    return int(status or 0)


def _shared_options_first(arguments: Sequence[str]) -> list[str]:
    """Typer wants them ahead of the command, and people put them anywhere."""
    shared: list[str] = []
    others: list[str] = []
    rest = list(arguments)
    while rest and rest[0] != "--":
        name, equals, _ = rest[0].partition("=")
        size = 1 if equals else 1 + _SHARED_OPTIONS.get(name, 0)
        if size > len(rest):
            return rest  # Typer then says that the value is missing.
        (shared if name in _SHARED_OPTIONS else others).extend(rest[:size])
        del rest[:size]
    return shared + others + rest


def _drop_unwritable_output() -> None:
    # Or Python would try again as it exits, and print that failure too.
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
