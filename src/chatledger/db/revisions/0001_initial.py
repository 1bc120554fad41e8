"""Create the sessions and messages tables.

A revision imports nothing from chatledger, so that later code cannot change it. Each step can be
run again, because MariaDB commits DDL at once and a killed upgrade leaves part of it behind.
"""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

MYSQL = ("mysql", "mariadb")
NAME = (
    sa.String(255)
    .with_variant(sa.String(255, collation="C"), "postgresql")
    .with_variant(mysql.VARBINARY(1020), *MYSQL)
)
TEXT = sa.Text().with_variant(mysql.LONGTEXT(), *MYSQL)
JSON = TEXT.with_variant(sa.JSON(), "postgresql")
OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in MYSQL
    for option, value in {
        "engine": "InnoDB",
        "charset": "utf8mb4",
        "collate": "utf8mb4_bin",
    }.items()
}
SESSION = ["owner", "session_id"]


def columns(
    kind: Any, names: str, default: str | None = None, nullable: bool = False
) -> list[sa.Column[Any]]:
    options: dict[str, Any] = {"server_default": default and sa.text(default), "nullable": nullable}
    return [sa.Column(name, kind, autoincrement=False, **options) for name in names.split()]


def upgrade(op: Operations, schema: str | None) -> None:
    def create_index(table: str, suffix: str, names: str, where: str, **options: Any) -> None:
        name = f"{table}_{suffix}"
        if op.get_context().as_sql or not sa.inspect(op.get_bind()).has_index(table, name, schema):
            options["postgresql_where"] = sa.text(where)
            op.create_index(name, table, ["owner", *names.split()], schema=schema, **options)

    sessions, messages = "chatledger_sessions", "chatledger_messages"
    op.create_table(
        sessions,
        *columns(NAME, "owner"),
        *columns(sa.BigInteger, "session_id"),
        *columns(NAME, "key", nullable=True),
        *columns(TEXT, "title model"),
        *columns(JSON, "metadata extras", nullable=True),
        *columns(sa.BigInteger, "provider version forked_from_session_id forked_from_message_id"),
        *columns(sa.BigInteger, "created_at updated_at deleted_at activity"),
        *columns(sa.BigInteger, "last_position last_message_id compacted_at edited_through"),
        *columns(sa.Boolean, "indexed"),
        sa.PrimaryKeyConstraint(*SESSION, name="chatledger_sessions_pk"),
        schema=schema,
        if_not_exists=True,
        **OPTIONS,
    )
    create_index(sessions, "key", "key", "key IS NOT NULL", unique=True)
    create_index(sessions, "recent", "deleted_at activity session_id", "deleted_at = 0")
    create_index(sessions, "indexed", "indexed", "NOT indexed")

    parent = f"{schema}.{sessions}" if schema else sessions
    op.create_table(
        messages,
        *columns(NAME, "owner"),
        *columns(sa.BigInteger, "session_id position"),
        *columns(sa.Integer, "tiebreak", "0"),
        *columns(sa.BigInteger, "message_id"),
        *columns(NAME, "key", nullable=True),
        *columns(sa.String(16), "role"),
        *columns(sa.String(16), "status", "'complete'"),
        *columns(TEXT, "name content reasoning_content tool_call_id model", "('')"),
        *columns(JSON, "parts tool_calls metadata extras", nullable=True),
        *columns(sa.BigInteger, "prompt_tokens completion_tokens total_tokens", "0"),
        *columns(sa.BigInteger, "cached_tokens reasoning_tokens", "0"),
        *columns(sa.BigInteger, "created_at updated_at"),
        *columns(sa.BigInteger, "compacted_at deleted_at", "0"),
        *columns(sa.Boolean, "is_error is_summary usage_stale inherited", "false"),
        sa.PrimaryKeyConstraint(*SESSION, "position", "tiebreak", name="chatledger_messages_pk"),
        sa.ForeignKeyConstraint(
            SESSION, [f"{parent}.{name}" for name in SESSION], name="chatledger_messages_session"
        ),
        schema=schema,
        if_not_exists=True,
        **OPTIONS,
    )
    create_index(messages, "id", "session_id message_id", "message_id IS NOT NULL", unique=True)
    keyed = sa.text('"key" IS NOT NULL')
    create_index(
        messages, "key", "session_id key", "key IS NOT NULL", unique=True, sqlite_where=keyed
    )
    if op.get_context().dialect.name == "postgresql":
        active = "deleted_at = 0 AND compacted_at = 0"
        create_index(messages, "active", "session_id position tiebreak", active)
        create_index(messages, "deleted", "session_id deleted_at", "deleted_at > 0")
    else:
        create_index(messages, "state", "session_id deleted_at compacted_at position tiebreak", "")


def downgrade(op: Operations, schema: str | None) -> None:
    for table in ("search", "search_fts", "messages", "sessions"):
        op.drop_table(f"chatledger_{table}", schema=schema, if_exists=True)
