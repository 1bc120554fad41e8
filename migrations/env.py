"""Runs chatledger's revisions for the `alembic` command in a checkout."""

import os
from typing import Any, Literal

from alembic import command, context, op
from alembic.util import CommandError
from sqlalchemy import MetaData, inspect
from sqlalchemy.schema import CreateSchema

from chatledger import ChatLedgerError, Repository, metadata
from chatledger.db.engines import driver_url
from chatledger.db.migrating import HEAD, current_revision
from chatledger.db.mysql import MySQL
from chatledger.db.schema import VERSION_TABLE, AnyText, JsonObjectColumn
from chatledger.db.scope import Scope

url = os.environ.get("CHATLEDGER_URL") or "sqlite:///chatledger.db"
schema = os.environ.get("CHATLEDGER_SCHEMA") or None
options = context.config.cmd_opts  # None if a program calls Alembic.
is_upgrade = not options or options.cmd[0] is command.upgrade

declared = MetaData()
for table in metadata.sorted_tables:
    table.to_metadata(declared, schema=schema)  # type: ignore[arg-type]


def is_ours(name: str | None, kind: str, _parents: object) -> bool:
    """Keeps autogenerate away from the host's tables and from the search index."""
    if kind == "schema":
        return name == schema
    return kind != "table" or name in metadata.tables


def is_for_this_database(_item: object, name: str | None, *_: object) -> bool:
    """Autogenerate does not know that some declared indexes are for one dialect only."""
    dialect = context.get_context().dialect.name
    indexes = (index for table in metadata.sorted_tables for index in table.indexes)
    return all(dialect in i.info.get("dialects", [dialect]) for i in indexes if i.name == name)


def render_item(kind: str, item: object, autogenerate: Any) -> str | Literal[False]:
    """Spells out our column types, as a revision may import nothing from chatledger."""
    if kind != "type" or not isinstance(item, AnyText | JsonObjectColumn):
        return False
    autogenerate.imports.add("from sqlalchemy.dialects import mysql")
    text = 'sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")'
    return text if isinstance(item, AnyText) else f'{text}.with_variant(sa.JSON(), "postgresql")'


def migrate(**source: Any) -> None:
    context.configure(
        target_metadata=declared,
        version_table=VERSION_TABLE,
        version_table_schema=schema,
        include_schemas=bool(schema),
        include_name=is_ours,
        render_item=render_item,
        include_object=is_for_this_database,
        **source,
    )
    with context.begin_transaction():
        if schema and context.is_offline_mode():
            context.execute(CreateSchema(schema, if_not_exists=True))
        context.run_migrations(op=op, schema=schema)


def migrate_locked(scope: Scope) -> None:
    # The lock creates a missing schema.
    if not is_upgrade and schema and not inspect(scope.connection).has_schema(schema):
        raise CommandError(f"there is no schema {schema}; `alembic upgrade head` creates it")
    with scope.dialect.migration_lock(scope):
        if (current_revision(scope) or "") > HEAD:  # A later release has added to the schema.
            if not is_upgrade or context.get_revision_argument() != HEAD:
                raise CommandError("the schema is a later chatledger's; use that one's revisions")
            return

        def keep_number(**_: object) -> None:
            """MySQL has committed the step's DDL, so its number must outlast a later refusal."""
            if isinstance(scope.dialect, MySQL):
                scope.connection.exec_driver_sql("COMMIT")

        migrate(connection=scope.connection, on_version_apply=keep_number)


try:
    if context.is_offline_mode():
        migrate(url=driver_url(url), literal_binds=True)
    else:
        with Repository(url, schema=schema) as repository:
            repository._store.alter(migrate_locked, may_create=is_upgrade)
except ChatLedgerError as error:
    raise CommandError(str(error)) from None
