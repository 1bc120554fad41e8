"""Add what safe deleting needs, and tidy what release 0.1.0 left behind on revision 0002.

Earlier releases would delete what these columns and tables protect, so its number makes them refuse
it. Each step can be run again, because MariaDB commits DDL at once and a killed upgrade leaves part
of it behind.
"""

import time
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

revision = "1000"
down_revision = "0002"

MESSAGES, SESSIONS = "chatledger_messages", "chatledger_sessions"
# The new columns, each with its type and default.
COLUMNS: dict[tuple[str, str], tuple[Any, str | None]] = {
    (SESSIONS, "written_at"): (sa.BigInteger(), "0"),
    (MESSAGES, "kept_through"): (sa.BigInteger(), None),
}


def has_column(op: Operations, schema: str | None, table: str, name: str) -> bool:
    found = sa.inspect(op.get_bind()).get_columns(table, schema)
    return any(column["name"] == name for column in found)


def table(schema: str | None, name: str, columns: str = "") -> sa.TableClause:
    named = map(sa.column, ["owner", "session_id", *columns.split()])
    return sa.table(f"chatledger_{name}", *named, schema=schema)


def beside(one: sa.TableClause, other: sa.TableClause) -> sa.Exists:
    return sa.exists().where(one.c.owner == other.c.owner, one.c.session_id == other.c.session_id)


def has_rows(op: Operations, rows: sa.TableClause) -> bool:
    """On Citus, a table that revision 0002 has just made is empty, and cannot yet be joined."""
    if op.get_context().as_sql:
        return True
    return bool(op.get_bind().scalar(sa.select(1).select_from(rows).limit(1)))


def delete_leftovers(op: Operations, schema: str | None) -> None:
    """Release 0.1.0 knew none of these tables when it purged a session or edited a reply."""
    sessions = table(schema, "sessions")
    for rows in table(schema, "asides"), table(schema, "state"):
        if has_rows(op, rows):
            op.execute(rows.delete().where(rows.c.session_id != 0, ~beside(sessions, rows)))
    deltas = table(schema, "deltas", "message_id")
    replies = table(schema, "messages", "message_id status usage_stale")
    is_open = beside(replies, deltas).where(
        replies.c.message_id == deltas.c.message_id,
        replies.c.status == "streaming",
        replies.c.usage_stale == sa.false(),
    )
    if has_rows(op, deltas):
        op.execute(deltas.delete().where(~is_open))


def mark_summaries(op: Operations, schema: str | None) -> None:
    """Set `holds_summary` on the rows of release 0.1.0, which are all plain, compact JSON.

    A quote within a JSON string is escaped, so no text can pass for these keys.
    """
    messages = table(schema, "messages", "parts extras holds_summary")
    is_json = op.get_context().dialect.name == "postgresql"
    parts, extras = (
        sa.cast(column, sa.Text) if is_json else column for column in messages.c["parts", "extras"]
    )
    in_parts = sa.and_(
        parts.like('%"type":"compaction"%') | parts.like('%"part_kind":"compaction"%'),
        sa.func.replace(parts, 'content":""', "").like('%content":"%'),  # A failed one has none.
    )
    holds = in_parts | extras.like('%"part_kind":"compaction"%')
    unmarked = messages.c.holds_summary == sa.false()
    op.execute(messages.update().where(unmarked, holds).values(holds_summary=sa.true()))


def wake_sessions_with_state(op: Operations, schema: str | None) -> None:
    """Nothing says when their state was last written, so their idleness starts now."""
    sessions, state = table(schema, "sessions", "written_at"), table(schema, "state")
    if has_rows(op, state):
        now = sa.literal(time.time_ns() // 1_000_000, sa.BigInteger)
        op.execute(sessions.update().where(beside(state, sessions)).values(written_at=now))


def upgrade(op: Operations, schema: str | None) -> None:
    # The sessions first, as writers lock them: the other order could deadlock.
    for (holder, name), (kind, default) in COLUMNS.items():
        if op.get_context().as_sql or not has_column(op, schema, holder, name):
            given = default and sa.text(default)
            column = sa.Column(name, kind, nullable=not default, server_default=given)
            op.add_column(holder, column, schema=schema)
    delete_leftovers(op, schema)
    mark_summaries(op, schema)
    wake_sessions_with_state(op, schema)


def downgrade(op: Operations, schema: str | None) -> None:
    for holder, name in COLUMNS:
        if op.get_context().as_sql or has_column(op, schema, holder, name):
            op.drop_column(holder, name, schema=schema)
