"""`upgrade`, `index`, `distribute` and `reencrypt`, which act on the whole database."""

from typing import Annotated

import typer

from chatledger.cli.invocation import Yes, confirm, invocation
from chatledger.cli.output import count, progress_bar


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
