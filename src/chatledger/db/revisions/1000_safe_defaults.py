"""Add runs, the ledger and what safe deleting needs, and tidy what release 0.1.0 left behind.

Earlier releases would delete what these columns and tables protect, so its number makes them refuse
it. Each step can be run again, because MariaDB commits DDL at once and a killed upgrade leaves part
of it behind.
"""

import secrets
import time
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError
from sqlalchemy.dialects import mysql

revision = "1000"
down_revision = "0002"

MESSAGES, SESSIONS = "chatledger_messages", "chatledger_sessions"
CLAIMS = "chatledger_media_claims"
MYSQL = ("mysql", "mariadb")
NAME = (
    sa.String(255)
    .with_variant(sa.String(255, collation="C"), "postgresql")
    .with_variant(mysql.VARBINARY(1020), *MYSQL)
)
TEXT = sa.Text().with_variant(mysql.LONGTEXT(), *MYSQL)
JSON = TEXT.with_variant(sa.JSON(), "postgresql")
NUMBER = sa.BigInteger()
TOKENS = (
    "prompt_tokens completion_tokens total_tokens cached_tokens reasoning_tokens cache_write_tokens"
)
SPENT = {
    "model name": NAME,
    f"calls priced estimated {TOKENS}": NUMBER,
    "cost?": sa.Numeric(39, 27).with_variant(sa.Text(), "sqlite"),
}
HAS_USAGE = (
    "(total_tokens > 0 OR cached_tokens > 0 OR reasoning_tokens > 0 OR cache_write_tokens > 0"
    " OR cost IS NOT NULL)"
)
OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in MYSQL
    for option, value in {
        "engine": "InnoDB",
        "charset": "utf8mb4",
        "collate": "utf8mb4_bin",
    }.items()
}


def where(condition: str) -> dict[str, Any]:
    return dict.fromkeys(("postgresql_where", "sqlite_where"), sa.text(condition))


# The new columns, each with its type and default.
COLUMNS: dict[tuple[str, str], tuple[Any, str | None]] = {
    (SESSIONS, "written_at"): (sa.BigInteger(), "0"),
    (SESSIONS, "indexed_through"): (sa.BigInteger(), "0"),
    (SESSIONS, "edition"): (sa.BigInteger(), "0"),
    (MESSAGES, "kept_through"): (sa.BigInteger(), None),
    (MESSAGES, "run_id"): (sa.BigInteger(), "0"),
    (MESSAGES, "followed"): (sa.Boolean(), "false"),
    (MESSAGES, "breakdown"): (JSON, None),
    ("chatledger_media_uses", "mime_type"): (TEXT, None),
}
# The new tables, each with its key and its columns. The owner leads both. "?" allows NULL.
TABLES: dict[str, tuple[str, dict[str, Any]]] = {
    "runs": (
        "session_id run_id",
        {
            "session_id run_id parent_id": NUMBER,
            "key?": NAME,
            "name call_id": TEXT,
            "status": sa.String(16),
            "error": TEXT,
            "metadata? waiting_for?": JSON,
            "started_at first_token_at ended_at follows last replacing anchor": NUMBER,
            "holder alive_until": NUMBER,
            "stopping": sa.Boolean(),
        },
    ),
    "spend": (
        "session_id entry_id",
        {"session_id entry_id run_id spent_at day fold": NUMBER, **SPENT},
    ),
    "spend_totals": ("span day label", {"span day label": NUMBER, **SPENT}),
    "spend_receipts": ("receipt", {"receipt holder": NUMBER, "heir": NAME}),
    "segments": (
        "session_id segment",
        {
            "session_id segment": NUMBER,
            "stale embedded": sa.Boolean(),
            "model": NAME,
            "words vectors": sa.LargeBinary().with_variant(mysql.LONGBLOB(), *MYSQL),
        },
    ),
}
# Their indexes, each with its table, its columns and what else it takes.
INDEXES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "runs_key": ("runs", "owner session_id key", {"unique": True, **where('"key" IS NOT NULL')}),
    "runs_recent": ("runs", "owner started_at", {}),
    "runs_status": ("runs", "status owner session_id", {}),
    "spend_day": ("spend", "day owner spent_at", {}),
    "spend_fold": ("spend", "fold owner day", {}),
    "spend_new": ("spend", "fold day owner", where("fold = 0")),
    "spend_run": ("spend", "owner session_id run_id", where("run_id > 0")),
    "spend_totals_day": ("spend_totals", "span day owner", {}),
    "spend_receipts_holder": ("spend_receipts", "holder owner", {}),
}
# The indexes that nothing reads any more.
DROPPED: dict[str, tuple[str, str, dict[str, Any]]] = {
    "messages_usage": ("messages", "owner created_at", where(HAS_USAGE)),
    "sessions_indexed": ("sessions", "owner indexed", {"postgresql_where": sa.text("NOT indexed")}),
}


def has_column(op: Operations, schema: str | None, table: str, name: str) -> bool:
    found = sa.inspect(op.get_bind()).get_columns(table, schema)
    return any(column["name"] == name for column in found)


def table(schema: str | None, name: str, columns: str = "") -> sa.TableClause:
    named: list[sa.ColumnClause[Any]] = [
        sa.column(n) for n in f"owner session_id {columns}".split()
    ]
    return sa.table(f"chatledger_{name}", *named, schema=schema)


def beside(one: sa.TableClause, other: sa.TableClause) -> sa.Exists:
    return sa.exists().where(one.c.owner == other.c.owner, one.c.session_id == other.c.session_id)


def has_rows(op: Operations, rows: sa.TableClause) -> bool:
    """On Citus, a table that revision 0002 has just made is empty, and cannot yet be joined."""
    if op.get_context().as_sql:
        return True
    return bool(op.get_bind().scalar(sa.select(1).select_from(rows).limit(1)))


def create_tables(op: Operations, schema: str | None) -> None:
    for name, (key, kinds) in TABLES.items():
        columns = [
            sa.Column(column.rstrip("?"), kind, nullable="?" in column, autoincrement=False)
            for names, kind in {"owner": NAME, **kinds}.items()
            for column in names.split()
        ]
        primary = sa.PrimaryKeyConstraint("owner", *key.split(), name=f"chatledger_{name}_pk")
        op.create_table(
            f"chatledger_{name}", *columns, primary, schema=schema, if_not_exists=True, **OPTIONS
        )


def has_index(op: Operations, schema: str | None, table: str, name: str) -> bool:
    found = sa.inspect(op.get_bind()).get_indexes(f"chatledger_{table}", schema)
    return any(index["name"] == f"chatledger_{name}" for index in found)


def create_indexes(op: Operations, schema: str | None, indexes: dict[str, Any]) -> None:
    for name, (holder, names, options) in indexes.items():
        if op.get_context().as_sql or not has_index(op, schema, holder, name):
            named = f"chatledger_{name}", f"chatledger_{holder}"
            op.create_index(*named, names.split(), schema=schema, **options)


def counted(schema: str | None) -> sa.Select[Any]:
    """The messages that were spend until now."""
    columns = f"message_id created_at model inherited cost {TOKENS}"
    messages = table(schema, "messages", columns)
    return sa.select(messages).where(messages.c.inherited == sa.false(), sa.text(HAS_USAGE))


def open_ledger(op: Operations, schema: str | None) -> None:
    """An entry has its message's id, as one from an old backup does, so neither counts twice."""
    dialect, query = op.get_context().dialect.name, counted(schema)
    old, sql = query.selected_columns, sa.literal_column
    last_moment: Any = sql("253402300799999")
    spent_at = sa.case((old.created_at < last_moment, old.created_at), else_=last_moment)
    values: dict[str, Any] = {
        "entry_id": old.message_id,
        "spent_at": spent_at,
        "day": spent_at.op("DIV" if dialect in MYSQL else "/")(sql("86400000")),
        "model": sa.func.substr(old.model, sql("1"), sql("255")),
        "name": sql("''"),
        "calls": sql("1"),
        "priced": sa.case((old.cost.is_(None), sql("0")), else_=sql("1")),
        **{name: sql("0") for name in ("run_id", "fold", "estimated")},
        **{name: old[name] for name in f"cost {TOKENS}".split()},
    }
    spend = table(schema, "spend", " ".join(values))
    if dialect != "postgresql":  # There a kill undoes it all, and Citus could not join these.
        same = (spend.c[name] == old[name] for name in ("owner", "session_id"))
        query = query.where(~sa.exists().where(*same, spend.c.entry_id == old.message_id))
    rows = query.with_only_columns(old.owner, old.session_id, *values.values())
    op.execute(spend.insert().from_select(list(spend.c), rows))


def has_more_spend(op: Operations, schema: str | None) -> bool:
    """Whether the ledger has calls with counts that the messages do not."""
    entries = sa.select(table(schema, "spend")).where(sa.text(HAS_USAGE))
    entered, stored = (
        op.get_bind().scalar(sa.select(sa.func.count()).select_from(rows.subquery())) or 0
        for rows in (entries, counted(schema))
    )
    return entered > stored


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


def create_claims(op: Operations, schema: str | None) -> None:
    """Its random seed tells this database from any earlier one in the same place."""
    claims = op.create_table(
        CLAIMS,
        sa.Column("owner", NAME, nullable=False),
        *(sa.Column(name, sa.String(16), nullable=False) for name in ("holder", "mark")),
        sa.PrimaryKeyConstraint("owner", "holder", "mark", name=f"{CLAIMS}_pk"),
        schema=schema,
        if_not_exists=True,
        **OPTIONS,
    )
    if op.get_context().as_sql or not has_rows(op, claims):
        seed: sa.Select[Any] = sa.select(sa.literal_column(f"'', 'seed', '{secrets.token_hex(8)}'"))
        op.execute(claims.insert().from_select(list(claims.c), seed))


def empty_encrypted_index(op: Operations, schema: str | None) -> None:
    """Nothing says which key hashed an entry, and a rotation may have left some behind.

    Search scans these sessions, and so misses nothing, until the index is filled again.
    """
    keys, sessions = table(schema, "keys"), table(schema, "sessions", "indexed")
    unindex = sessions.update().where(sessions.c.indexed == sa.true()).values(indexed=sa.false())
    if op.get_context().as_sql:
        op.execute(unindex.where(sa.exists().select_from(keys)))
    elif has_rows(op, keys) and sa.inspect(op.get_bind()).has_table("chatledger_search", schema):
        op.execute(unindex)
        op.execute(table(schema, "search").delete())
        if op.get_context().dialect.name == "sqlite":  # Its index keeps deleted terms until then.
            index = sa.table(
                "chatledger_search_fts", sa.column("chatledger_search_fts"), schema=schema
            )
            op.execute(index.insert().values(chatledger_search_fts="optimize"))


def upgrade(op: Operations, schema: str | None) -> None:
    # The sessions first, as writers lock them: the other order could deadlock.
    for (holder, name), (kind, default) in COLUMNS.items():
        if op.get_context().as_sql or not has_column(op, schema, holder, name):
            given = default and sa.text(default)
            column = sa.Column(name, kind, nullable=not default, server_default=given)
            op.add_column(holder, column, schema=schema)
    create_tables(op, schema)
    create_indexes(op, schema, INDEXES)
    for name, (holder, *_) in DROPPED.items():
        if op.get_context().as_sql or has_index(op, schema, holder, name):
            op.drop_index(f"chatledger_{name}", f"chatledger_{holder}", schema=schema)
    create_claims(op, schema)
    delete_leftovers(op, schema)
    mark_summaries(op, schema)
    wake_sessions_with_state(op, schema)
    empty_encrypted_index(op, schema)
    open_ledger(op, schema)


def downgrade(op: Operations, schema: str | None) -> None:
    if op.get_context().as_sql:
        raise CommandError("this downgrade must look at the data, so it cannot run with --sql")
    present = [n for n in TABLES if sa.inspect(op.get_bind()).has_table(f"chatledger_{n}", schema)]
    for name in present:
        if (name == "runs" and has_rows(op, table(schema, name))) or (
            name == "spend" and has_more_spend(op, schema)
        ):
            raise CommandError(
                f"chatledger_{name} holds data that revision 0002 has no place for; nothing changed"
            )
    for name in present:
        op.drop_table(f"chatledger_{name}", schema=schema)
    create_indexes(op, schema, DROPPED)
    op.drop_table(CLAIMS, schema=schema, if_exists=True)
    for holder, name in COLUMNS:
        if has_column(op, schema, holder, name):
            op.drop_column(holder, name, schema=schema)
