"""PostgreSQL and Citus. A URL's options are libpq's, so psycopg takes what asyncpg cannot."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import to_json
from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Table,
    TableClause,
    TextClause,
    cast,
    column,
    inspect,
    text,
)
from sqlalchemy import literal_column as sql
from sqlalchemy.dialects import postgresql
from sqlalchemy.schema import CreateSchema
from sqlalchemy.util import asbool

from chatledger.db.schema import Columns, search_terms, to_rows
from chatledger.db.scope import Dialect, Fault, Scope, owned
from chatledger.errors import InvalidInputError

_ASYNCPG_TAKES = {
    *("host", "port", "user", "password", "passfile", "database", "dsn"),
    *("sslmode", "direct_tls", "target_session_attrs", "krbsrvname", "gsslib"),
    *("command_timeout", "prepared_statement_cache_size"),
}
# Arguments of psycopg's own, which must be Python values and would get the URL's text.
_NOT_TEXT = "autocommit", "prepare_threshold", "context", "row_factory", "cursor_factory"
_FILES = "sslrootcert", "sslcert", "sslkey", "sslcrl", "sslcrldir"
_LABELS = "supa", "workaround"  # Supabase's URLs on Vercel carry these, and no driver reads them.
_SUPABASE = ".supabase.com", ".supabase.co"
_SUPABASE_TRANSACTION_PORT = 6543


_FAULTS: dict[str, Fault] = {
    "23505": "duplicate",
    **dict.fromkeys(("23001", "23503"), "referenced"),
    "25006": "read only",
    "42P01": "no table",
    "54000": "too large",
    # Serialization failure, deadlock, lock timeout.
    **dict.fromkeys(("40001", "40P01", "55P03"), "contention"),
    # No connection, or a node that is stopping, has crashed, is starting or has no slot left.
    **dict.fromkeys(("08000", "08001", "08003", "08006"), "outage"),
    **dict.fromkeys(("57P01", "57P02", "57P03", "53300"), "outage"),
}
# Classes of codes: connection, transaction state, login, resources, operator, system, privilege.
_ENVIRONMENT = ("08", "25", "28", "53", "57", "58", "42501")
# libpq gives no code for a failure to connect, not even the server's. Mostly it names the option
# at fault. These are the failures where it does not, and the names that it uses in any.
_UNCODED = {
    "`options`": (' parameter "', "startup parameter", "command-line argument"),
    "sslmode or sslrootcert": ("certificate verify", "root certificate", "match host name"),
    "sslcert or sslkey": ("private key file", "certificate file"),
    "sslmode": ("does not support SSL", "rejected SSL upgrade"),  # The latter is asyncpg's.
    "channel_binding": ("channel binding",),
    "gssencmode": ("GSSAPI encryption required",),
    "require_auth": ("authentication method requirement",),
    "service": ("definition of service", "service file"),
}
_IN_ANY_FAILURE = "host", "hostaddr", "port", "user", "password", "passfile", "database", "service"
_UPGRADE_LOCK = int.from_bytes(b"chatldgr")
_LEXEMES = "array_to_tsvector(string_to_array(terms, ' '))"


class Postgres(Dialect):
    sync_driver = "psycopg"
    async_driver = "asyncpg"
    appends_in_one_statement = True
    _faults = _FAULTS

    def engine_options(self, url: URL, pgbouncer: bool) -> tuple[URL, dict[str, Any]]:
        pgbouncer = pgbouncer or _leads_to_pooler(url)
        url = _with_sslmode(url.difference_update_query(["pgbouncer", *_LABELS]))
        _check(url)
        if url.get_driver_name() == "asyncpg" and not _ASYNCPG_TAKES.issuperset(url.query):
            url = url.set(drivername="postgresql+psycopg_async")
        is_asyncpg = url.get_driver_name() == "asyncpg"
        if is_asyncpg and "sslmode" in url.query:
            url = url.update_query_dict({"ssl": str(url.query["sslmode"])})
            url = url.difference_update_query(["sslmode"])
        if not pgbouncer:
            # A read or a plain append is one statement: BEGIN and COMMIT would triple its trips.
            return url, {"isolation_level": "AUTOCOMMIT"}
        # A prepared statement must not outlive its transaction: the next may get another server.
        arguments: dict[str, Any] = {}
        if is_asyncpg:
            arguments = {
                "statement_cache_size": 0,
                "prepared_statement_cache_size": 0,
                "prepared_statement_name_func": lambda: "",
            }
        elif url.get_driver_name() != "psycopg2":  # It prepares nothing.
            arguments = {"prepare_threshold": None}
        return url, {"connect_args": arguments}

    def diagnose(self, error: Any) -> tuple[Fault, str, str]:
        code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
        fault = self._faults.get(code, "environment" if code.startswith(_ENVIRONMENT) else "other")
        return fault, code, str(error).partition("\n")[0]

    def option_at_fault(self, error: Exception, url: URL) -> str | None:
        if isinstance(error, ssl.SSLCertVerificationError):
            return "sslmode"
        said = str(error)
        named = (name for name in url.query if name in said and name not in _IN_ANY_FAILURE)
        implied = (name for name, texts in _UNCODED.items() if any(text in said for text in texts))
        return next(chain(implied, named), None) or super().option_at_fault(error, url)

    @contextmanager
    def migration_lock(self, scope: Scope) -> Iterator[None]:
        scope.connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_UPGRADE_LOCK})")
        if scope.schema and not inspect(scope.connection).has_schema(scope.schema):
            scope.connection.execute(CreateSchema(scope.schema))
        yield

    def insert(self, scope: Scope, table: Table, columns: Columns) -> None:
        statement = _insert(table, scope.quoted(table.name), tuple(columns))
        scope.execute(statement, rows=as_json(columns))

    def create_search_table(self, scope: Scope) -> None:
        table = scope.quoted("chatledger_search")
        scope.connection.exec_driver_sql(
            f"""CREATE TABLE {table} (
                owner VARCHAR(255) COLLATE "C", session_id BIGINT, message_id BIGINT,
                created_at BIGINT NOT NULL, terms TEXT NOT NULL,
                PRIMARY KEY (owner, session_id, message_id))"""
        )
        scope.connection.exec_driver_sql(
            f"CREATE INDEX chatledger_search_terms ON {table} USING gin ({_LEXEMES})"
        )

    def has_terms(self, scope: Scope, any_of: Sequence[Sequence[str]]) -> ColumnElement[bool]:
        query = cast(" | ".join(map(" & ".join, any_of)), postgresql.TSQUERY)
        return owned(search_terms) & sql(_LEXEMES).bool_op("@@")(query)


def _check(url: URL) -> None:
    for name in _FILES:  # libpq would go on without a missing file, and so check less.
        path = url.query.get(name)
        if path and path != "system" and not Path(str(path)).exists():
            raise InvalidInputError(f"the URL's {name} names a file that does not exist")
    for name in _NOT_TEXT:
        if name in url.query:
            raise InvalidInputError(f"{name} cannot be set in a URL; pass an engine of your own")
    if str(url.query.get("client_encoding", "utf8")).lower() not in ("utf8", "utf-8", "unicode"):
        raise InvalidInputError("the URL's client_encoding must be utf8, to carry any text")


def _leads_to_pooler(url: URL) -> bool:
    if url.port == _SUPABASE_TRANSACTION_PORT and (url.host or "").endswith(_SUPABASE):
        return True
    try:
        return asbool(url.query.get("pgbouncer", False))
    except ValueError:
        raise InvalidInputError("the URL's pgbouncer must be true or false") from None


def _with_sslmode(url: URL) -> URL:
    """`ssl` is asyncpg's name for `sslmode`, and libpq reads `ssl=true` as "require"."""
    if "ssl" not in url.query:
        return url
    given = str(url.query["ssl"])
    mode = {"true": "require", "false": "disable"}.get(given, given)
    if url.query.get("sslmode", mode) != mode:
        raise InvalidInputError("the URL's ssl and sslmode disagree; keep sslmode")
    return url.difference_update_query(["ssl"]).update_query_dict({"sslmode": mode})


def as_json(columns: Columns) -> str:
    """Rows travel as one parameter, so that any number of them share one prepared plan."""
    return to_json(to_rows(columns)).decode()


def insert_from_json(
    table: Table,
    name: str,
    columns: Sequence[str],
    source: str = "",
    parameter: str = "rows",
    **computed: str,
) -> str:
    """An INSERT of a parameter's rows. In a `computed` value, {} is the one that was given."""
    values = {
        column: f"CAST(fields ->> {index} AS {_bare_type(table.c[column].type)})"
        for index, column in enumerate(columns)
    }
    values |= {column: value.format(values[column]) for column, value in computed.items()}
    return f"""INSERT INTO {name} ({", ".join(values)}) SELECT {", ".join(values.values())}
        FROM {source} jsonb_array_elements(CAST(CAST(:{parameter} AS TEXT) AS JSONB))
        WITH ORDINALITY AS given (fields, number)"""


def _bare_type(kind: Any) -> str:
    return str(kind.compile(postgresql.dialect())).partition(" COLLATE")[0]  # type: ignore[no-untyped-call]


@lru_cache(256)
def _insert(table: Table, name: str, columns: Sequence[str]) -> TextClause:
    return text(insert_from_json(table, name, columns))


def was_dropped(connection: Connection) -> bool:
    """Whether the server hung up on this idle connection. Costs no round trip."""
    raw: Any = connection.connection.driver_connection
    if hasattr(raw, "is_closed"):
        return bool(raw.is_closed())
    with suppress(Exception):
        if hasattr(raw, "pgconn"):
            raw.pgconn.consume_input()  # The server's farewell, if there is one;
            raw.pgconn.consume_input()  # then the end of the stream, which raises.
        return False
    return True


class Citus(Postgres):
    """It sends an INSERT straight to its shard only if that lists VALUES."""

    appends_in_one_statement = False
    # It reports some losses of a worker as internal errors. For any other, too, it is safe to try
    # again before the commit, and to promise nothing in it.
    _faults = _FAULTS | {"XX000": "outage"}

    def insert(self, scope: Scope, table: Table, columns: Columns) -> None:
        untyped = TableClause(table.name, *map(column, columns), schema=scope.schema)
        rows = [dict(zip(columns, row, strict=True)) for row in to_rows(columns)]
        scope.connection.execute(untyped.insert(), rows)
