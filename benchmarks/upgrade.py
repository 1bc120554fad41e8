"""How long revision 1000 takes on a million messages."""

from collections.abc import AsyncIterator
from time import perf_counter

from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import URL, create_engine

from benchmarks.databases import FILLER, MARIADB, Lab, crowd, query, with_driver
from benchmarks.timing import Table, expect
from chatledger import Repository
from chatledger.db.migrating import REVISIONS


async def run(lab: Lab) -> AsyncIterator[Table]:
    rows = []
    for backend in lab.backends + [MARIADB] * (MARIADB in lab.servers):
        with lab.database(backend) as url:
            crowd(url, lab.million)
            _downgrade(url)
            query(
                url,
                "UPDATE chatledger_messages SET inherited = false, prompt_tokens = 90,"
                " completion_tokens = 10, total_tokens = 100 WHERE (position & 1) = 0",
            )
            with Repository(url) as repo:
                start = perf_counter()
                repo.upgrade()
                rows.append([backend, perf_counter() - start])
                expect(repo.usage()[0].total_tokens, lab.million * 50, "tokens in the ledger")
    yield Table(
        f"Revision 1000 on {lab.million:,} messages",
        ["database", "seconds"],
        rows,
        f"Half of the messages have token counts, which go into the ledger. {FILLER}",
    )


def _downgrade(url: URL) -> None:
    revision = ScriptDirectory(REVISIONS, version_locations=[REVISIONS]).get_revision("1000")
    query(url, "DELETE FROM chatledger_spend")
    engine = create_engine(with_driver(url))
    with engine.begin() as connection:
        revision.module.downgrade(Operations(MigrationContext.configure(connection)), None)
    engine.dispose()
    query(url, "UPDATE chatledger_alembic_version SET version_num = '0002'")
