"""Add variants, costs, stream deltas, state, media and encryption.

This revision only adds, so release 0.1.0 can go on running while it is applied. Each step can be
run again, because MariaDB commits DDL at once and a killed upgrade leaves part of it behind.
"""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError
from sqlalchemy.dialects import mysql

revision = "0002"
down_revision = "0001"

MYSQL = ("mysql", "mariadb")
NAME = (
    sa.String(255)
    .with_variant(sa.String(255, collation="C"), "postgresql")
    .with_variant(mysql.VARBINARY(1020), *MYSQL)
)
TEXT = sa.Text().with_variant(mysql.LONGTEXT(), *MYSQL)
BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), *MYSQL)
NUMBER = sa.BigInteger()
HASH = sa.String(64)
OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in MYSQL
    for option, value in {
        "engine": "InnoDB",
        "charset": "utf8mb4",
        "collate": "utf8mb4_bin",
    }.items()
}
MESSAGES, SESSIONS = "chatledger_messages", "chatledger_sessions"

# The new columns of the messages, each with its type and default.
COLUMNS: dict[str, tuple[Any, str | None]] = {
    "finish_reason": (sa.String(16), "''"),
    "cache_write_tokens": (NUMBER, "0"),
    "cost": (sa.Numeric(39, 27).with_variant(sa.Text(), "sqlite"), None),
    "line": (NUMBER, "0"),
    "holds_summary": (sa.Boolean(), "false"),
    "media_bytes": (NUMBER, "0"),
}
# The new tables, each with its key and its columns. The owner leads both.
TABLES: dict[str, tuple[str, dict[str, Any]]] = {
    "asides": ("session_id line", {"session_id line follows last summary_id within stamp": NUMBER}),
    "deltas": ("session_id message_id seq", {"session_id message_id seq": NUMBER, "body": TEXT}),
    "state": ("session_id name", {"session_id": NUMBER, "name": NAME, "value": BYTES}),
    "media": (
        "media_id",
        {
            "media_id": HASH,
            "size": NUMBER,
            "token": sa.String(32),
            "in_table": sa.Boolean(),
            "key_id": sa.String(16),
        },
    ),
    "media_chunks": ("media_id seq", {"media_id": HASH, "seq": NUMBER, "data": BYTES}),
    "media_uses": (
        "session_id message_id media_id",
        {"session_id message_id": NUMBER, "media_id": HASH},
    ),
    "keys": ("key_id", {"key_id": sa.String(16)}),
}
HAS_USAGE = (
    "(total_tokens > 0 OR cached_tokens > 0 OR reasoning_tokens > 0 OR cache_write_tokens > 0"
    " OR cost IS NOT NULL)"
)


def indexes(op: Operations) -> dict[str, tuple[str, dict[str, Any]]]:
    """The new indexes. Each name starts with its table's."""
    servers = "postgresql_where", "sqlite_where"
    found = {
        "asides_place": ("session_id within follows", {servers[0]: sa.text("follows >= 0")}),
        "media_uses_id": ("media_id", {}),
        "messages_usage": ("created_at", dict.fromkeys(servers, sa.text(HAS_USAGE))),
        "messages_summaries": (
            "session_id holds_summary position",
            dict.fromkeys(servers, sa.text("holds_summary")),
        ),
    }
    if op.get_context().dialect.name not in MYSQL:
        deleted = dict.fromkeys(servers, sa.text("deleted_at > 0"))
        found["sessions_deleted"] = "activity session_id", deleted
    if op.get_context().dialect.name != "postgresql":
        return found
    return {
        **found,
        "messages_ref": ("message_id session_id", {"unique": True}),
        "messages_archived": ("session_id compacted_at", {servers[0]: sa.text("compacted_at > 0")}),
    }


def existing(op: Operations, schema: str | None, table: str) -> set[str]:
    """The names of a table's columns and indexes."""
    if op.get_context().as_sql:
        return set()
    found = sa.inspect(op.get_bind())
    items: list[Any] = [*found.get_columns(table, schema), *found.get_indexes(table, schema)]
    return {item["name"] for item in items}


def hold_writers(op: Operations, schema: str | None) -> None:
    """Writers lock a session and then its messages. PostgreSQL keeps our locks to the end, so
    taking them in the other order would deadlock."""
    if op.get_context().dialect.name == "postgresql":
        lock = sa.DDL("LOCK TABLE %(fullname)s IN EXCLUSIVE MODE")  # type: ignore[no-untyped-call]
        op.execute(lock.against(sa.Table(SESSIONS, sa.MetaData(), schema=schema)))


def upgrade(op: Operations, schema: str | None) -> None:
    for table, (key, kinds) in TABLES.items():
        op.create_table(
            f"chatledger_{table}",
            *(
                sa.Column(name, kind, nullable=False, autoincrement=False)
                for names, kind in {"owner": NAME, **kinds}.items()
                for name in names.split()
            ),
            sa.PrimaryKeyConstraint("owner", *key.split(), name=f"chatledger_{table}_pk"),
            schema=schema,
            if_not_exists=True,
            **OPTIONS,
        )
    hold_writers(op, schema)
    # Columns before indexes: PostgreSQL could deadlock if it took the stronger lock second.
    present = existing(op, schema, MESSAGES)
    for name, (kind, default) in COLUMNS.items():
        if name not in present:
            given = default and sa.text(default)
            column = sa.Column(name, kind, nullable=not default, server_default=given)
            op.add_column(MESSAGES, column, schema=schema)
    for suffix, (columns, options) in indexes(op).items():
        name = f"chatledger_{suffix}"
        table = name.rpartition("_")[0]
        if name not in existing(op, schema, table):
            op.create_index(name, table, ["owner", *columns.split()], schema=schema, **options)


def refuse_to_lose_data(op: Operations, schema: str | None) -> None:
    if op.get_context().as_sql:
        raise CommandError("this downgrade must look at the data, so it cannot run with --sql")
    hold_writers(op, schema)
    bind, present = op.get_bind(), existing(op, schema, MESSAGES)
    holders = {f"chatledger_{table}": "1 = 1" for table in TABLES}
    used = [
        f"{name} <> {default}" if default else f"{name} IS NOT NULL"
        for name, (_, default) in COLUMNS.items()
        if name in present and name != "holds_summary"  # That one is derived.
    ]
    for table, condition in {**holders, MESSAGES: " OR ".join(used) or "1 = 0"}.items():
        query = sa.select(1).select_from(sa.table(table, schema=schema)).where(sa.text(condition))
        if sa.inspect(bind).has_table(table, schema) and bind.scalar(query.limit(1)):
            raise CommandError(
                f"{table} holds data that revision 0001 has no place for; nothing was changed"
            )


def downgrade(op: Operations, schema: str | None) -> None:
    refuse_to_lose_data(op, schema)
    present = existing(op, schema, MESSAGES)
    for suffix in indexes(op):
        name = f"chatledger_{suffix}"
        table = name.rpartition("_")[0]
        if table in (MESSAGES, SESSIONS) and name in existing(op, schema, table):
            op.drop_index(name, table, schema=schema)
    for name in present & COLUMNS.keys():
        op.drop_column(MESSAGES, name, schema=schema)
    for table in TABLES:
        op.drop_table(f"chatledger_{table}", schema=schema, if_exists=True)
