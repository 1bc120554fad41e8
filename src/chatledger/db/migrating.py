"""Checking the database's revision, and upgrading it. Alembic loads only for the latter."""

from pathlib import Path

from sqlalchemy import column, select, table

from chatledger.db.mysql import MySQL
from chatledger.db.schema import VERSION_TABLE
from chatledger.db.scope import Scope
from chatledger.errors import InvalidInputError, SchemaError

# Revisions are numbered, so that a release can tell older ones from newer. One that only adds keeps
# the first digit, and earlier releases go on working with it. Any other starts the next thousand.
HEAD = "1000"
REVISIONS = Path(__file__).parent / "revisions"
_UPGRADE = "run `chatledger upgrade`, `alembic upgrade head` or `repo.upgrade()`"


def current_revision(scope: Scope) -> str | None:
    """The database's revision. One that this release cannot work with is an error."""
    if isinstance(scope.dialect, MySQL) and not (
        scope.schema or scope.connection.dialect.default_schema_name
    ):
        raise InvalidInputError("name a database, as in mysql://user:password@host/name")
    if not scope.has_table(VERSION_TABLE):
        return None
    versions = table(VERSION_TABLE, column("version_num"), schema=scope.schema)
    revision: str | None = scope.connection.scalar(select(versions))
    if revision and revision[0] > HEAD[0]:
        raise SchemaError(
            f"the database's schema ({revision}) is newer than this chatledger's ({HEAD});"
            " install a later chatledger"
        )
    return revision


def check(scope: Scope) -> None:
    revision = current_revision(scope)
    if revision is None:
        raise SchemaError(f"the database has no chatledger schema; {_UPGRADE}")
    if revision < HEAD:
        raise SchemaError(
            f"the database's schema ({revision}) is older than this chatledger's ({HEAD});"
            f" {_UPGRADE}"
        )


def is_current(scope: Scope) -> bool:
    return (current_revision(scope) or "") >= HEAD


def upgrade(scope: Scope) -> None:
    # Alembic's commands work through process-wide state, which a host's own migration may be using.
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(REVISIONS, version_locations=[REVISIONS])
    with scope.dialect.migration_lock(scope):
        current = current_revision(scope) or ""
        options = {"version_table": VERSION_TABLE, "version_table_schema": scope.schema}
        context = MigrationContext.configure(scope.connection, opts=options)
        known = sorted(scripts.walk_revisions(), key=lambda script: script.revision)
        if "" < current < HEAD and current not in [script.revision for script in known]:
            raise SchemaError(f"the database's schema ({current}) is none that chatledger wrote")
        for script in known:
            if script.revision > current:
                script.module.upgrade(Operations(context), scope.schema)
                context.stamp(scripts, script.revision)
