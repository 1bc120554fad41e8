"""The tables, and column types that behave alike on every database.

`owner` leads every key, so it both isolates tenants and shards them.
"""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from pydantic_core import from_json, to_json
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Numeric,
    PrimaryKeyConstraint,
    Select,
    String,
    Table,
    Text,
    TypeDecorator,
    Update,
    func,
    text,
)
from sqlalchemy.dialects.mysql import LONGBLOB, LONGTEXT, VARBINARY
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

from chatledger.models.messages import (
    COST_PLACES,
    MAX_KEY_LENGTH,
    PART_TYPES,
    Breakdown,
    ContentPart,
    ToolCall,
    Value,
    round_cost,
    trusted,
)

_MYSQL = ("mysql", "mariadb")

Columns = dict[str, Sequence[Any]]  # The values of some rows, by column, ready for the driver.


def to_rows(columns: Columns) -> list[tuple[Any, ...]]:
    return list(zip(*columns.values(), strict=True))


# PostgreSQL refuses NUL in text and SQLite's functions stop at it. So it is stored as ESCAPE + "0",
# and ESCAPE, a Unicode noncharacter that real text does not use, is doubled.
ESCAPE = "\ufdd0"
_ESCAPED = re.compile(f"{ESCAPE}([0{ESCAPE}])")


def escape(text: str) -> str:
    if "\0" not in text and ESCAPE not in text:
        return text
    return text.replace(ESCAPE, ESCAPE * 2).replace("\0", ESCAPE + "0")


def unescape(text: str) -> str:
    if ESCAPE not in text:
        return text
    return _ESCAPED.sub(lambda found: "\0" if found[1] == "0" else ESCAPE, text)


def dump_json(value: Any) -> str | None:
    """Compact JSON in the order given, or NULL for what is empty. Defaults are left out."""
    if not value:
        return None
    if isinstance(value, Breakdown):
        return value.model_dump_json(exclude_defaults=True)
    if isinstance(value, list):
        value = [
            {name: item for name, item in vars(piece).items() if item or name in _REQUIRED}
            for piece in value
        ]
    return to_json(value).decode()


_PART_TYPES = {kind.model_fields["type"].default: kind for kind in PART_TYPES}
_PIECE_TYPES: tuple[type[Value], ...] = (*PART_TYPES, ToolCall)
_REQUIRED = {"id", "name", "arguments", "text", "data"}
_BLANKS: dict[Any, dict[str, Any]] = {
    kind: {name: 0 if name == "size" else "" for name in kind.model_fields} for kind in _PIECE_TYPES
}


def load_parts(items: Any) -> list[ContentPart]:
    return [_piece(_PART_TYPES[item["type"]], item) for item in items or ()]


def load_tool_calls(items: Any) -> list[ToolCall]:
    return [_piece(ToolCall, item) for item in items or ()]


def load_breakdown(items: Any) -> Breakdown | None:
    return Breakdown.model_validate(items) if items else None


def _piece(kind: Any, fields: dict[str, Any]) -> Any:
    return trusted(kind, {**_BLANKS[kind], "extras": {}, **fields})


class AnyText(TypeDecorator[str]):
    """Text of any length and any characters."""

    impl = Text
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        return LONGTEXT() if dialect.name in _MYSQL else Text()

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and escape(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and unescape(value)


class _Utf8Bytes(VARBINARY):
    def bind_processor(self, dialect: Dialect) -> None:
        return None

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any]:
        return lambda value: None if value is None else value.decode()


# Compared byte for byte. MariaDB and MySQL share no collation that tells "a" from "a ".
EXACT_NAME = (
    String(MAX_KEY_LENGTH)
    .with_variant(String(MAX_KEY_LENGTH, collation="C"), "postgresql")
    .with_variant(_Utf8Bytes(MAX_KEY_LENGTH * 4), *_MYSQL)
)


class _HexBytes(TypeDecorator[bytes]):
    """Bytes that are sent as hex digits: beside PyMySQL 1.2, aiomysql fails on any `bytes`."""

    impl = LONGBLOB
    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Callable[[bytes | None], str | None]:
        return lambda value: None if value is None else value.hex()

    def bind_expression(self, value: Any) -> Any:
        return func.unhex(value)


BYTES = LargeBinary().with_variant(_HexBytes(), *_MYSQL)
LONG_TEXT = Text().with_variant(LONGTEXT(), *_MYSQL)


def dump_cost(cost: Decimal | None) -> str | None:
    """Always with all its decimals, so that SQLite can sum the text exactly, in slices."""
    return None if cost is None else f"{round_cost(cost):f}"


def load_cost(text: str) -> Decimal:
    return Decimal(text.rstrip("0") if "." in text else text)


class Cost(TypeDecorator[Decimal]):
    """US dollars, exactly. SQLite has no such number, and keeps the digits as text."""

    impl = Numeric(12 + COST_PLACES, COST_PLACES).with_variant(Text(), "sqlite")
    cache_ok = True

    def process_bind_param(self, value: Decimal | None, dialect: Dialect) -> Any:
        return dump_cost(value) if dialect.name == "sqlite" else value

    def process_result_value(self, value: Any, dialect: Dialect) -> Decimal | None:
        return load_cost(value) if isinstance(value, str) else value


class JsonObjectColumn(TypeDecorator[Any]):
    """JSON that keeps its key order, whatever serialiser the engine was given.

    That rules out `jsonb` and MySQL's `JSON`; MariaDB's refuses more than 32 levels.
    """

    impl = JSON
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        if dialect.name == "postgresql":
            return JSON()
        return LONGTEXT() if dialect.name in _MYSQL else Text()

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], str | None]:
        return lambda value: self.process_bind_param(value, dialect)

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any]:
        return lambda value: self.process_result_value(value, dialect)

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return dump_json(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return self._load(from_json(value) if isinstance(value, str | bytes) else value)

    @staticmethod
    def _load(items: Any) -> Any:
        return items or {}


class Parts(JsonObjectColumn):
    """A JSON list of content parts. Reads text or bytes; NULL and `null` read as empty."""

    cache_ok = True
    _load = staticmethod(load_parts)


class ToolCalls(JsonObjectColumn):
    """A JSON list of tool calls. Reads text or bytes; NULL and `null` read as empty."""

    cache_ok = True
    _load = staticmethod(load_tool_calls)


class BreakdownColumn(JsonObjectColumn):
    """What a price depends on, as a JSON object, or NULL. It holds no text, so it is not sealed."""

    cache_ok = True
    _load = staticmethod(load_breakdown)


class AsText(FunctionElement[str]):
    """A JSON column's text. Only PostgreSQL has to convert it."""

    type = Text()
    inherit_cache = True


@compiles(AsText)
def _as_text(element: AsText, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.clauses, **options)
    return f"CAST({column} AS TEXT)" if compiler.dialect.name == "postgresql" else column


class ByteLength(FunctionElement[int]):
    """The bytes in a column of text or JSON; 0 for NULL."""

    type = BigInteger()
    inherit_cache = True


@compiles(ByteLength)
def _byte_length(element: ByteLength, compiler: SQLCompiler, **options: Any) -> str:
    text = compiler.process(AsText(*element.clauses), **options)
    if compiler.dialect.name == "sqlite" and (compiler.dialect.server_version_info or ()) < (3, 43):
        return f"coalesce(length(CAST({text} AS BLOB)), 0)"
    return f"coalesce(octet_length({text}), 0)"


class Packed(FunctionElement[str]):
    """The text of a JSON list: integers, then two short texts that need no escaping."""

    type = Text()
    inherit_cache = True


@compiles(Packed)
def _packed(element: Packed, compiler: SQLCompiler, **options: Any) -> str:
    *numbers, word, amount = (compiler.process(value, **options) for value in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"json_array({', '.join(numbers)}, {word}, {amount})"
    # Quicker than their JSON functions.
    texts = f"""',"', {word}, '","', concat_ws('', {amount}), '"]'"""
    return f"concat('[', concat_ws(',', {', '.join(numbers)}), {texts})"


S = TypeVar("S", Select[Any], Update)

PREFIX = "chatledger_"
VERSION_TABLE = "chatledger_alembic_version"

metadata = MetaData()

_OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in ("mysql", "mariadb")
    for option, value in {
        "engine": "InnoDB",
        "charset": "utf8mb4",
        "collate": "utf8mb4_bin",
    }.items()
}


def _required(kind: Any, *names: str, default: str | None = None) -> list[Column[Any]]:
    return [
        Column(
            name,
            kind,
            nullable=False,
            autoincrement=False,
            server_default=default and text(default),
        )
        for name in names
    ]


# Given the choice, PostgreSQL's planner takes any index that starts with the owner, and walks it.
# So there each index has a predicate that only the statements it was made for imply.
def _index(name: str, columns: str, only_for: str, **options: Any) -> Index:
    return Index(PREFIX + name, *columns.split(), postgresql_where=text(only_for), **options)


def _partial_index(name: str, columns: str, only_for: str, **options: Any) -> Index:
    """An index that most rows are not in. MariaDB has no such thing, and takes them all."""
    return _index(name, columns, only_for, sqlite_where=text(only_for), **options)


def _only_on(dialects: str, index: Index) -> Index:
    """Alembic's autogenerate does not look at `ddl_if`, so `info` tells it the same."""
    index.info["dialects"] = names = dialects.split()
    return index.ddl_if(callable_=lambda *_, dialect, **__: dialect.name in names)


def _table(name: str, key: str, *columns: Any) -> Table:
    primary_key = PrimaryKeyConstraint("owner", *key.split(), name=f"{PREFIX}{name}_pk")
    owner = _required(EXACT_NAME, "owner")
    return Table(PREFIX + name, metadata, *owner, *columns, primary_key, **_OPTIONS)


# A session's row is its lock: every write to the session or its messages updates this row first.
sessions = Table(
    "chatledger_sessions",
    metadata,
    *_required(EXACT_NAME, "owner"),
    *_required(BigInteger, "session_id"),
    Column("key", EXACT_NAME),
    *_required(AnyText, "title", "model"),
    Column("metadata", JsonObjectColumn),
    Column("extras", JsonObjectColumn),
    *_required(BigInteger, "provider", "version"),
    *_required(BigInteger, "forked_from_session_id", "forked_from_message_id"),
    *_required(BigInteger, "created_at", "updated_at", "deleted_at"),
    # `updated_at` in microseconds, so that writes within one millisecond still list in order.
    *_required(BigInteger, "activity"),
    # Counters. Message ids start at a random point, so one session's id means nothing in another.
    *_required(BigInteger, "last_position", "last_message_id"),
    # The latest compaction's stamp. Each is later than the one before, even if the clock is not.
    *_required(BigInteger, "compacted_at"),
    # Messages up to this position may follow history that has changed since they were written.
    *_required(BigInteger, "edited_through"),
    # Whether `search_terms` has entries of this session.
    *_required(Boolean, "indexed"),
    # The latest write, which ends idleness even if it leaves `updated_at`. An append may skip it.
    # It is negative while the session's state is just what a restore has made it.
    *_required(BigInteger, "written_at", default="0"),
    # The derived index covers the messages up to this position. An append leaves it behind.
    *_required(BigInteger, "indexed_through", default="0"),
    # Random, and new after each write but an append. Unlike a version, it never comes round again
    # after a restore or a rollback, so it tells a cache that the messages it holds still stand.
    *_required(BigInteger, "edition", default="0"),
    PrimaryKeyConstraint("owner", "session_id", name="chatledger_sessions_pk"),
    _index("sessions_key", "owner key", "key IS NOT NULL", unique=True),
    _index("sessions_recent", "owner deleted_at activity session_id", "deleted_at = 0"),
    # On MariaDB, the index above serves.
    _only_on(
        "postgresql sqlite",
        _partial_index("sessions_deleted", "owner activity session_id", "deleted_at > 0"),
    ),
    **_OPTIONS,
)

# Order is (position, tiebreak). A summary takes the position of the last message ahead of it and
# the next tiebreak, so compaction never moves a row. Every other message has tiebreak 0.
messages = Table(
    "chatledger_messages",
    metadata,
    *_required(EXACT_NAME, "owner"),
    *_required(BigInteger, "session_id", "position"),
    *_required(Integer, "tiebreak", default="0"),
    *_required(BigInteger, "message_id"),
    Column("key", EXACT_NAME),
    *_required(String(16), "role"),
    *_required(String(16), "status", default="'complete'"),
    # MySQL takes a default for long text only as an expression, hence the brackets.
    *_required(AnyText, "name", "content", "reasoning_content", default="('')"),
    *_required(AnyText, "tool_call_id", "model", default="('')"),
    Column("parts", Parts),
    Column("tool_calls", ToolCalls),
    Column("metadata", JsonObjectColumn),
    Column("extras", JsonObjectColumn),
    *_required(BigInteger, "prompt_tokens", "completion_tokens", "total_tokens", default="0"),
    *_required(BigInteger, "cached_tokens", "reasoning_tokens", default="0"),
    *_required(BigInteger, "created_at", "updated_at"),
    *_required(BigInteger, "compacted_at", "deleted_at", default="0"),
    *_required(Boolean, "is_error", "is_summary", "usage_stale", "inherited", default="false"),
    *_required(String(16), "finish_reason", default="''"),
    *_required(BigInteger, "cache_write_tokens", default="0"),
    Column("cost", Cost),
    # A row that is set aside names its entry in `asides` here. Its `compacted_at` is negative, so
    # that the indexes and a host's SQL take it for not active.
    *_required(BigInteger, "line", default="0"),
    # Whether the provider summed up the conversation in this message.
    *_required(Boolean, "holds_summary", default="false"),
    # The length in base64 of the media that this row names but does not hold.
    *_required(BigInteger, "media_bytes", default="0"),
    # A summary leaves the instructions up to this position active. NULL means the leading ones.
    Column("kept_through", BigInteger),
    # The run that wrote it. A sub-agent's messages have their run's id in `line` too.
    *_required(BigInteger, "run_id", default="0"),
    # Another process follows this reply, so its writer saves sooner.
    *_required(Boolean, "followed", default="false"),
    Column("breakdown", BreakdownColumn),
    PrimaryKeyConstraint(
        "owner", "session_id", "position", "tiebreak", name="chatledger_messages_pk"
    ),
    ForeignKeyConstraint(
        ["owner", "session_id"],
        [sessions.c.owner, sessions.c.session_id],
        name="chatledger_messages_session",
    ),
    _index("messages_id", "owner session_id message_id", "message_id IS NOT NULL", unique=True),
    _partial_index("messages_key", "owner session_id key", '"key" IS NOT NULL', unique=True),
    # For a host's foreign keys, which PostgreSQL does not let refer to a partial index.
    _only_on(
        "postgresql",
        Index("chatledger_messages_ref", "owner", "message_id", "session_id", unique=True),
    ),
    _partial_index(
        "messages_summaries", "owner session_id holds_summary position", "holds_summary"
    ),
    # These lead to the active and to the deleted messages without passing any other.
    _only_on(
        "postgresql",
        _index(
            "messages_active",
            "owner session_id position tiebreak",
            "deleted_at = 0 AND compacted_at = 0",
        ),
    ),
    _only_on(
        "postgresql", _index("messages_deleted", "owner session_id deleted_at", "deleted_at > 0")
    ),
    _only_on(
        "postgresql",
        _index("messages_archived", "owner session_id compacted_at", "compacted_at > 0"),
    ),
    _only_on(
        "sqlite mysql mariadb",
        Index(
            "chatledger_messages_state",
            *("owner", "session_id", "deleted_at", "compacted_at", "position", "tiebreak"),
        ),
    ),
    **_OPTIONS,
)

# What is set aside: a variant, or a compaction that only variants have. Either reaches from behind
# the position `follows` to the position `last`, and came after the summary `summary_id`.
asides = _table(
    "asides",
    "session_id line",
    *_required(BigInteger, "session_id", "line", "follows", "last", "summary_id"),
    # For a variant, the line that it parts from: 0 is the current one. For a compaction, -1.
    *_required(BigInteger, "within"),
    *_required(BigInteger, "stamp"),  # Of a compaction.
    _index("asides_place", "owner session_id within follows", "follows >= 0"),
)

# What a reply has gained at each save, until it ends.
deltas = _table(
    "deltas",
    "session_id message_id seq",
    *_required(BigInteger, "session_id", "message_id", "seq"),
    *_required(LONG_TEXT, "body"),
)

# A run's messages lie behind the position `follows` and, once it has ended, up to `last`.
runs = _table(
    "runs",
    "session_id run_id",
    *_required(BigInteger, "session_id", "run_id", "parent_id"),
    Column("key", EXACT_NAME),
    *_required(AnyText, "name", "call_id"),
    *_required(String(16), "status"),
    *_required(LONG_TEXT, "error"),
    Column("metadata", JsonObjectColumn),
    Column("waiting_for", JsonObjectColumn),
    *_required(BigInteger, "started_at", "first_token_at", "ended_at", "follows", "last"),
    # The message that it set aside, and the position of the latest one that it must stay behind.
    *_required(BigInteger, "replacing", "anchor"),
    *_required(BigInteger, "holder", "alive_until"),
    *_required(Boolean, "stopping"),
    _partial_index("runs_key", "owner session_id key", '"key" IS NOT NULL', unique=True),
    Index(PREFIX + "runs_recent", "owner", "started_at"),
    # The few that are open are found without passing an organisation's many that have ended.
    Index(PREFIX + "runs_status", "status", "owner", "session_id"),
)

# What the ledger sums: calls, how many of them have a cost and how many are estimates, and so on.
SPENT = (
    *("calls", "priced", "estimated", "prompt_tokens", "completion_tokens", "total_tokens"),
    *("cached_tokens", "reasoning_tokens", "cache_write_tokens", "cost"),
)


def _spent() -> list[Column[Any]]:
    named = _required(EXACT_NAME, "model", "name")
    return [*named, *_required(BigInteger, *SPENT[:-1]), Column("cost", Cost)]


# The ledger. It outlives its sessions. `day` counts UTC days from 1970, and `fold` is 0 until the
# entry is in `spend_totals`. Only an index that names the day first leads to a range of owners.
spend = _table(
    "spend",
    "session_id entry_id",
    *_required(BigInteger, "session_id", "entry_id", "run_id", "spent_at", "day", "fold"),
    *_spent(),
    Index(PREFIX + "spend_day", "day", "owner", "spent_at"),
    Index(PREFIX + "spend_fold", "fold", "owner", "day"),
    _partial_index("spend_new", "fold day owner", "fold = 0"),
    _partial_index("spend_run", "owner session_id run_id", "run_id > 0"),
)
# Derived data: the folded entries of a day or, with the `span` 1, of the month that starts on it.
# `label` is a digest of the model and the name, which are too long for a key.
spend_totals = _table(
    "spend_totals",
    "span day label",
    *_required(BigInteger, "span", "day", "label"),
    *_spent(),
    Index(PREFIX + "spend_totals_day", "span", "day", "owner"),
)
# A receipt is a digest of an entry's key. These are of entries that were erased, or restored under
# another owner: the `heir`'s entry with the receipt `holder` counts them. All under the owner "".
receipts = _table(
    "spend_receipts",
    "receipt",
    *_required(BigInteger, "receipt", "holder"),
    *_required(EXACT_NAME, "heir"),
    Index(PREFIX + "spend_receipts_holder", "holder", "owner"),
)

# Named values that are kept with a session or, under the session id 0, with an owner.
state = _table(
    "state",
    "session_id name",
    *_required(BigInteger, "session_id"),
    *_required(EXACT_NAME, "name"),
    *_required(BYTES, "value"),
)

# Large media, once for each owner. Its bytes are in `media_chunks`, or else in an object store
# under a name that ends in `token`.
media = _table(
    "media",
    "media_id",
    *_required(String(64), "media_id"),
    *_required(BigInteger, "size"),
    *_required(String(32), "token"),
    *_required(Boolean, "in_table"),
    *_required(String(16), "key_id"),  # Of the key that sealed it and made its id; "" if none.
)
media_chunks = _table(
    "media_chunks",
    "media_id seq",
    *_required(String(64), "media_id"),
    *_required(BigInteger, "seq"),
    *_required(BYTES, "data"),
)
media_uses = _table(
    "media_uses",
    "session_id message_id media_id",
    *_required(BigInteger, "session_id", "message_id"),
    *_required(String(64), "media_id"),
    # An upload that no message has taken is a use under the session id 0, with its time for
    # `message_id`. Only such a use has a MIME type, which is encrypted like text.
    Column("mime_type", LONG_TEXT),
    Index(PREFIX + "media_uses_id", "owner", "media_id"),
)

# A database that has the mark `holder` may delete objects that bear `mark`. All under the owner "".
media_claims = _table("media_claims", "holder mark", *_required(String(16), "holder", "mark"))

# The ids of the keys that have encrypted this database, all under the owner "".
keys = _table("keys", "key_id", *_required(String(16), "key_id"))

# Derived data: the words and vectors of what was said in one stretch of a session's positions.
segments = _table(
    "segments",
    "session_id segment",
    *_required(BigInteger, "session_id", "segment"),
    # Whether an edit has voided `words`, and whether `model` has embedded all of its messages.
    *_required(Boolean, "stale", "embedded"),
    *_required(EXACT_NAME, "model"),
    *_required(BYTES, "words", "vectors"),
)

# What goes with a session when it is purged, besides its messages.
SESSION_TABLES = asides, deltas, runs, segments, state

# Derived data that exists only once search is indexed, so no revision makes it.
search_terms = Table(
    "chatledger_search",
    MetaData(),
    Column("owner", EXACT_NAME),
    Column("session_id", BigInteger),
    Column("message_id", BigInteger),
    Column("created_at", BigInteger),
    Column("terms", String),
)


def forcing_index(statement: S, table: Table, name: str = "") -> S:
    """Hold MariaDB and MySQL to an index, by default the key. Other databases ignore this."""
    hint = f"FORCE INDEX ({PREFIX + name if name else 'PRIMARY'})"
    for dialect in ("mysql", "mariadb"):
        statement = statement.with_hint(selectable=table, text=hint, dialect_name=dialect)
    return statement


def include_object(
    item: Any, name: str | None, kind: str, reflected: bool, compare_to: object
) -> bool:
    """An Alembic filter that hides chatledger's tables from a host's autogenerate."""
    return not (kind == "table" and (name or "").startswith(PREFIX))
