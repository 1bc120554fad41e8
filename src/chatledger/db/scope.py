"""What an operation works with: one owner's connection, the settings, and the database's dialect.

It also has the database's list of the keys that have encrypted it, which every write consults.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from decimal import Decimal
from importlib.util import find_spec
from typing import Any, Literal, Self, TypeVar

from pydantic import PositiveInt, TypeAdapter
from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    CursorResult,
    Engine,
    Executable,
    Insert,
    Table,
    and_,
    bindparam,
    exists,
    inspect,
    literal_column,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite

from chatledger.db.keys import Keyring, Sealer
from chatledger.db.objects import Objects
from chatledger.db.schema import EXACT_NAME, Columns, keys, to_rows
from chatledger.errors import EncryptionError, InvalidInputError, LimitError
from chatledger.models import Message
from chatledger.models.messages import checked
from chatledger.models.results import Embedder

T = TypeVar("T")
Price = Callable[[Message], Decimal | None]
MAX_APPEND_MESSAGES = 100_000
MAX_APPEND_BYTES = 256 * 1024 * 1024
_LIMIT = TypeAdapter(PositiveInt)


@dataclass(frozen=True, slots=True)
class Settings:
    price: Price | None = None
    embedder: Embedder | None = None
    keyring: Keyring | None = None
    moves_media: bool = False
    objects: Objects | None = None  # Where it moves media, if not to the table.
    max_append_messages: int = MAX_APPEND_MESSAGES
    max_append_bytes: int = MAX_APPEND_BYTES

    @classmethod
    def of(
        cls,
        price: Price | None,
        media: object,
        keys: Sequence[bytes] | None,
        max_append_messages: int,
        max_append_bytes: int,
        embedder: Embedder | None = None,
    ) -> Self:
        """The settings for a repository's arguments."""
        return cls(
            price,
            embedder,
            keyring=None if keys is None else Keyring(keys),
            moves_media=media is not None,
            objects=None if media in (None, "database") else Objects(media),
            max_append_messages=checked(_LIMIT, max_append_messages, "max_append_messages"),
            max_append_bytes=checked(_LIMIT, max_append_bytes, "max_append_bytes"),
        )

    def check_bytes(self, size: int, what: str) -> None:
        """Refuse a call that would write more than the limit."""
        if size > self.max_append_bytes:
            raise LimitError(
                f"{what} has {size} bytes, and the limit is {self.max_append_bytes};"
                " write less at once, or raise Repository(max_append_bytes=...)"
            )

    def __post_init__(self) -> None:
        if not (self.price is None or callable(self.price)):
            raise InvalidInputError("price: expected a function from a Message to a Decimal")
        if not isinstance(self.embedder, Embedder | None):
            raise InvalidInputError("embedder: expected an Embedder")
        if self.embedder and not find_spec("numpy"):
            raise InvalidInputError("`embedder` needs chatledger's extra `recall`")


# Statements name the owner only through this parameter, which `Scope.execute` alone fills in.
OWNER = bindparam("of_owner", type_=EXACT_NAME)
_LISTED = text(
    "SELECT 1 FROM information_schema.tables"
    " WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name"
)


def owned(table: Table) -> ColumnElement[bool]:
    return table.c.owner == OWNER


def in_session(table: Table, session_id: Any) -> ColumnElement[bool]:
    return and_(owned(table), table.c.session_id == session_id)


@dataclass(slots=True)
class Scope:
    connection: Connection
    owner: str
    schema: str | None
    dialect: "Dialect"
    settings: Settings
    # These must raise nothing. They never run where the transaction is someone else's.
    after_commit: list[Callable[[], None]] = field(default_factory=list)
    # What a `Detour` has brought. None where the transaction is someone else's.
    fetched: dict[Any, Any] | None = None

    def execute(self, statement: Executable, **parameters: Any) -> "CursorResult[*tuple[Any, ...]]":
        parameters["of_owner"] = self.owner
        return self.connection.execute(statement, parameters, execution_options=self.options)

    def execute_each(self, statement: Executable, rows: Sequence[Mapping[str, Any]]) -> None:
        """Run a statement for each of these sets of parameters, which name their owner."""
        if rows:
            self.connection.execute(statement, rows, execution_options=self.options)

    @property
    def options(self) -> dict[str, Any]:
        return {"schema_translate_map": {None: self.schema}} if self.schema else {}

    def scalars(self, query: Executable) -> list[Any]:
        return list(self.execute(query).scalars())

    def quoted(self, name: str) -> str:
        """One of our tables' names, with its schema, for SQL text."""
        if not self.schema:
            return name
        return f"{self.connection.dialect.identifier_preparer.quote_schema(self.schema)}.{name}"

    def has_table(self, name: str) -> bool:
        if self.connection.dialect.name in ("mysql", "mariadb"):  # DESCRIBE fails during DDL.
            return bool(self.execute(_LISTED, schema=self.schema, name=name).first())
        return inspect(self.connection).has_table(name, self.schema)


class Detour(Exception):
    """Ends an attempt, so that the function it carries can wait with no connection or lock held.

    The operation then runs again, with that function's result in `Scope.fetched`.
    """


# "contention" means that the database undid the work. "environment" faults have a description
# that cannot quote a value; that of any "other" fault may, and is never shown.
# An "outage" is that of a node behind the server that we talk to, such as a Citus worker.
Fault = Literal[
    "duplicate",
    "referenced",
    "contention",
    "outage",
    "read only",
    "too large",
    "no table",
    "environment",
    "other",
]


class Dialect(ABC):
    """What differs between the databases. Each has a module."""

    sync_driver: str
    async_driver: str
    single_writer = False
    stale_snapshots = False  # A plain read may miss what was committed before a lock was won.
    seeks_by_row = True  # An index serves `(a, b) < (x, y)`.
    appends_in_one_statement = False
    placeholder = "%s"

    @abstractmethod
    def engine_options(self, url: URL, pgbouncer: bool) -> tuple[URL, dict[str, Any]]:
        """The URL and `create_engine` arguments for an engine of our own."""

    def check_library(self, engine: Engine) -> None:  # noqa: B027
        """Refuse a database library that is too old."""

    def configure(self, engine: Engine) -> None:  # noqa: B027
        """Finish setting up an engine of our own."""

    def create_database(self, engine: Engine) -> None:  # noqa: B027
        """Make the database that an engine of our own names, if that is ours to do."""

    def autocommits(self, connection: Connection) -> bool:
        """Whether each statement on this connection is a transaction of its own."""
        raw: Any = connection.connection.dbapi_connection
        return connection.dialect.detect_autocommit_setting(raw)

    def begin(self, connection: Connection) -> None:
        """Make the statements that follow one transaction, on a connection fresh from the pool."""
        if self.autocommits(connection):
            connection.execution_options(isolation_level="READ COMMITTED")

    def join(self, connection: Connection) -> None:  # noqa: B027
        """Make sure that the database knows of the connection's transaction."""

    @abstractmethod
    def diagnose(self, error: Any) -> tuple[Fault, str, str]:
        """The kind, code and description of a driver's error."""

    def option_at_fault(self, error: Exception, url: URL) -> str | None:
        """Which of the URL's options made connecting fail, so that no retry can mend it."""
        refused_argument = isinstance(error, TypeError | ValueError | NotImplementedError)
        return "options" if refused_argument else None

    @abstractmethod
    def migration_lock(self, scope: Scope) -> AbstractContextManager[None]:
        """Keep other upgrades out until this one is committed, and create the schema if missing."""

    def upsert(self, table: Table, *replaced: str) -> Insert:
        """An INSERT that, where a key is taken, sets only the `replaced` columns, or nothing."""
        statement = sqlite.insert(table) if self.single_writer else postgresql.insert(table)
        if values := {name: statement.excluded[name] for name in replaced}:
            return statement.on_conflict_do_update(index_elements=table.primary_key, set_=values)
        return statement.on_conflict_do_nothing()

    def insert(self, scope: Scope, table: Table, columns: Columns) -> None:
        """Insert values that are ready for the driver, in the quickest way."""
        names, values = "`, `".join(columns), ", ".join([self.placeholder] * len(columns))
        statement = f"INSERT INTO {scope.quoted(table.name)} (`{names}`) VALUES ({values})"
        scope.connection.exec_driver_sql(statement, to_rows(columns))

    def largest_row(self, scope: Scope) -> int | None:
        """How many bytes of escaped values the server takes in one row, where it sets a limit."""
        return None

    def check_size(self, scope: Scope, columns: Columns) -> None:  # noqa: B027
        """Refuse a row that the server would answer by hanging up."""

    @abstractmethod
    def create_search_table(self, scope: Scope) -> None:
        """Create `search_terms` with a full-text index on its terms."""

    @abstractmethod
    def has_terms(self, scope: Scope, any_of: Sequence[Sequence[str]]) -> ColumnElement[bool]:
        """The owner's rows of `search_terms` that have all the terms of one of these lists."""

    def lock_at_once(self, scope: Scope) -> None:  # noqa: B027
        """Take the lock that all writers share, if there is one, or fail without waiting."""

    def forget_deleted_terms(self, scope: Scope) -> None:  # noqa: B027
        """Clear what the full-text index still holds of deleted rows, where SQL can read it."""


def in_chunks(items: Sequence[T], size: int = 1000) -> list[Sequence[T]]:
    """By default, as many as one statement may name: drivers limit the number of parameters."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def now_us() -> int:
    return time.time_ns() // 1000


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def sealer_of(scope: Scope) -> Sealer:
    return Sealer(scope.settings.keyring, scope.owner)


# While the list of keys is empty, the database is plain. Beside the ids of those in use, it has:
PLAIN_INDEX = "plain"  # as long as the search index may hold words that no key has hashed;
RETIRED = "retired:"  # and, after this, each id that a rotation has replaced.
_OF_DATABASE = keys.c.owner == literal_column("''")
# For the statements with which a process without keys starts a write, so that it pays no other.
IS_PLAIN = ~exists().where(_OF_DATABASE)


def plain_sql(scope: Scope) -> str:
    """`IS_PLAIN` for a process that needs it, to end a WHERE in SQL text."""
    if scope.settings.keyring:
        return ""
    return (
        f"AND NOT EXISTS (SELECT FROM {scope.quoted(keys.name)} AS listed WHERE listed.owner = '')"
    )


def _in_use(listed: set[str]) -> set[str]:
    return {name for name in listed - {PLAIN_INDEX} if not name.startswith(RETIRED)}


def listed_keys(scope: Scope) -> set[str]:
    """This refuses keys that are strangers here, before they write what no other can read."""
    listed = set(scope.scalars(select(keys.c.key_id).where(_OF_DATABASE)))
    keyring = scope.settings.keyring
    if keyring and listed and listed.isdisjoint(keyring.ids):
        raise EncryptionError("this database was encrypted with none of `keys`")
    return listed


def register(scope: Scope, keyring: Keyring) -> None:
    """List the first key, ahead of the first write with it."""
    if keyring.ids[0] not in (listed := listed_keys(scope)):
        change_keys(scope, add=[keyring.ids[0]] if listed else [keyring.ids[0], PLAIN_INDEX])


def refuse_without_keys(scope: Scope) -> set[str]:
    """The list, if this process has every key that is in use."""
    keyring, listed = scope.settings.keyring, listed_keys(scope)
    if missing := _in_use(listed).difference(keyring.ids if keyring else ()):
        advice = f"`keys` lacks the key {min(missing)}" if keyring else "give `keys`"
        raise EncryptionError(f"this database is encrypted; {advice}")
    return listed


def writes_as_others_do(scope: Scope) -> bool:
    """Whether our first key is in use or, without keys, the database is plain."""
    keyring, listed = scope.settings.keyring, listed_keys(scope)
    return keyring.ids[0] in listed if keyring else not listed


def retire_others(scope: Scope, keyring: Keyring) -> None:
    others = sorted(_in_use(listed_keys(scope)) - {keyring.ids[0]})
    change_keys(scope, add=[RETIRED + name for name in others], drop=[*others, PLAIN_INDEX])


def change_keys(scope: Scope, add: Sequence[str] = (), drop: Sequence[str] = ()) -> None:
    for name in add:
        scope.execute(scope.dialect.upsert(keys).values(owner="", key_id=name))
    if drop:
        scope.execute(keys.delete().where(_OF_DATABASE, keys.c.key_id.in_(drop)))
