"""MariaDB and MySQL. Of a URL's options, PyMySQL, in a thread, takes what aiomysql cannot.

That includes TLS, because aiomysql goes on in plain text if the server offers none. Its context is
built here: given `ssl_ca` and `ssl_verify_identity` through SQLAlchemy, PyMySQL would drop both.
"""

import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any

from sqlalchemy import URL, ColumnElement, Engine, Insert, Table, event, inspect
from sqlalchemy.dialects.mysql import insert, match
from sqlalchemy.schema import CreateSchema

from chatledger.db.schema import Columns, search_terms, to_rows
from chatledger.db.scope import Dialect, Fault, Scope, owned
from chatledger.errors import InvalidInputError, LimitError, TransientError


class _Tls(IntEnum):
    """MySQL's `ssl-mode`, weakest first."""

    DISABLED = 0
    PREFERRED = 1
    REQUIRED = 2
    VERIFY_CA = 3
    VERIFY_IDENTITY = 4


def _flag(on: _Tls, off: _Tls | None) -> dict[str, _Tls | None]:
    return dict.fromkeys(("true", "1", "yes"), on) | dict.fromkeys(("false", "0", "no"), off)


_MODES = {mode.name.lower(): mode for mode in _Tls} | {"require": _Tls.REQUIRED}
# What each value of each option asks for, as MySQL's client, PyMySQL, Node and Prisma write them.
_DEMANDS: dict[str, Mapping[str, _Tls | None]] = {
    **dict.fromkeys(("ssl-mode", "ssl_mode", "sslmode", "sslMode"), _MODES),
    "ssl_disabled": _flag(_Tls.DISABLED, None),
    "ssl_verify_cert": _flag(_Tls.VERIFY_CA, _Tls.REQUIRED),
    "ssl_verify_identity": _flag(_Tls.VERIFY_IDENTITY, _Tls.REQUIRED),
    "ssl_check_hostname": _flag(_Tls.VERIFY_IDENTITY, _Tls.REQUIRED),
    "sslaccept": {"strict": _Tls.VERIFY_IDENTITY, "accept_invalid_certs": _Tls.REQUIRED},
    "ssl": {
        **_flag(_Tls.VERIFY_IDENTITY, _Tls.DISABLED),
        '{"rejectunauthorized":true}': _Tls.VERIFY_IDENTITY,
        '{"rejectunauthorized":false}': _Tls.REQUIRED,
    },
}
_AUTHORITIES = "ssl_ca", "ssl_capath"
_MATERIAL = *_AUTHORITIES, "ssl_cert", "ssl_key", "ssl_key_password", "ssl_cipher"
_AIOMYSQL_TAKES = {
    *("host", "user", "password", "unix_socket", "auth_plugin", "connect_timeout", "client_flag"),
    *("charset", "sql_mode", "init_command", "local_infile", "program_name"),
}
_MAY_WANT_TLS = 3159, 1045  # MariaDB, and a user with REQUIRE SSL, only say "access denied".


_FAULTS: dict[int, Fault] = {
    1062: "duplicate",
    **dict.fromkeys((1217, 1451), "referenced"),
    1146: "no table",
    1153: "too large",
    # Changed since it was read, lock timeout, deadlock, a table that DDL changed or is changing.
    **dict.fromkeys((1020, 1205, 1213, 1412, 1684), "contention"),
    # Disk or table full, too many connections, access denied, unknown database.
    **dict.fromkeys((1021, 1030, 1114, 1040, 1044, 1045, 1142, 1049), "environment"),
    # By the server's option, the transaction's mode, or the storage engine's.
    **dict.fromkeys((1290, 1792, 1836), "read only"),
}
# The option that each code points to, when it comes while connecting.
_BLAMES = {
    **dict.fromkeys(("1253", "1273"), "collation"),
    "1231": "sql_mode",
    **dict.fromkeys(("1064", "1193"), "init_command"),
    "2026": "ssl-mode or other TLS option",
    "3159": "ssl-mode or ssl_disabled",
}
_SURELY_FITS = 500_000  # Characters. A packet may hold 4 MB on any server's defaults.
_LOCK_SECONDS = 600


class MySQL(Dialect):
    sync_driver = "pymysql"
    async_driver = "aiomysql"
    stale_snapshots = True
    seeks_by_row = False

    def engine_options(self, url: URL, pgbouncer: bool) -> tuple[URL, dict[str, Any]]:
        # Heroku's add-ons ask to `reconnect`, which the pool does. Text is always Unicode.
        url = url.difference_update_query(["reconnect", "use_unicode"])
        url = url.update_query_dict({"charset": "utf8mb4"})
        if str(url.query.get("connect_timeout", 1)).lstrip("0")[:1] in ("", "-"):
            # aiomysql would time out at once, as if the server were down.
            raise InvalidInputError("the URL's connect_timeout must be above 0")
        if url.get_driver_name() == "aiomysql" and not _AIOMYSQL_TAKES.issuperset(url.query):
            url = url.set(drivername=f"{url.get_backend_name()}+pymysql")
        arguments = {}
        if url.get_driver_name() == "pymysql":
            arguments = _tls_arguments({name: str(value) for name, value in url.query.items()})
            url = url.difference_update_query([*_DEMANDS, *_MATERIAL])
        # READ COMMITTED takes no gap locks, which would make neighbouring sessions deadlock.
        options = {"isolation_level": "READ COMMITTED", "pool_recycle": 3600}
        return url, options | {"connect_args": arguments}

    def configure(self, engine: Engine) -> None:
        if engine.driver == "aiomysql":
            event.listen(engine, "do_connect", _connect_with_tls_if_required)

    def diagnose(self, error: Any) -> tuple[Fault, str, str]:
        code = error.args[0] if error.args and isinstance(error.args[0], int) else 0
        return _FAULTS.get(code, "other"), str(code), str(error.args[-1:] and error.args[-1])

    def option_at_fault(self, error: Exception, url: URL) -> str | None:
        if isinstance(error.__context__, ssl.SSLCertVerificationError):
            return "ssl-mode or ssl_ca"
        return _BLAMES.get(self.diagnose(error)[1]) or super().option_at_fault(error, url)

    @contextmanager
    def migration_lock(self, scope: Scope) -> Iterator[None]:
        run = scope.connection.exec_driver_sql
        if not run(f"SELECT GET_LOCK('chatledger_upgrade', {_LOCK_SECONDS})").scalar():
            raise TransientError("another upgrade is still running; try again when it has ended")
        try:
            # DDL commits here anyway. These two show us the last holder's work, and the next ours.
            run("COMMIT")
            if scope.schema and not inspect(scope.connection).has_schema(scope.schema):
                scope.connection.execute(CreateSchema(scope.schema))
            yield
            run("COMMIT")
        finally:
            if not scope.connection.invalidated:
                run("DO RELEASE_LOCK('chatledger_upgrade')")

    def upsert(self, table: Table, *replaced: str) -> Insert:
        # INSERT IGNORE would take a shared lock, and two such holders deadlock on their next write.
        statement = insert(table)
        values = {name: statement.inserted[name] for name in replaced}
        return statement.on_duplicate_key_update(values or {"owner": table.c.owner})

    def insert(self, scope: Scope, table: Table, columns: Columns) -> None:
        self.check_size(scope, columns)
        super().insert(scope, table, columns)

    def largest_row(self, scope: Scope) -> int:
        return int(scope.connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one())

    def check_size(self, scope: Scope, columns: Columns) -> None:
        for row in to_rows(columns):
            texts = [value for value in row if isinstance(value, str)]
            binary = 2 * sum(len(value) for value in row if isinstance(value, bytes))  # Escaped.
            if sum(map(len, texts)) + binary <= _SURELY_FITS:
                continue
            escaped = sum(text.count(special) for text in texts for special in "\\'\"\n\r\x1a")
            size = sum(len(text.encode()) for text in texts) + escaped + binary + 2048
            if size > (limit := self.largest_row(scope)):
                raise LimitError(
                    f"a row needs {size} bytes, but the server's max_allowed_packet is {limit}"
                )

    def create_search_table(self, scope: Scope) -> None:
        scope.connection.exec_driver_sql(
            f"""CREATE TABLE {scope.quoted("chatledger_search")} (
                owner VARBINARY(1020) NOT NULL, session_id BIGINT NOT NULL,
                message_id BIGINT NOT NULL, created_at BIGINT NOT NULL, terms MEDIUMTEXT NOT NULL,
                PRIMARY KEY (owner, session_id, message_id),
                FULLTEXT chatledger_search_terms (terms)
            ) ENGINE=InnoDB CHARSET=latin1"""
        )

    def has_terms(self, scope: Scope, any_of: Sequence[Sequence[str]]) -> ColumnElement[bool]:
        query = " ".join(f"(+{' +'.join(terms)})" for terms in any_of)
        found = match(search_terms.c.terms, against=query).in_boolean_mode()
        return owned(search_terms) & found


def _connect_with_tls_if_required(dialect: Any, _record: object, args: Any, named: Any) -> Any:
    """Let aiomysql into a server that insists on TLS, as PyMySQL gets in by preferring it."""
    try:
        return dialect.connect(*args, **named)
    except dialect.loaded_dbapi.OperationalError as error:
        if error.args[0] in _MAY_WANT_TLS:
            with suppress(dialect.loaded_dbapi.Error, OSError):
                return dialect.connect(*args, **named, ssl=_context(_Tls.REQUIRED, {}))
        raise


def _tls_arguments(query: dict[str, str]) -> dict[str, Any]:
    demands = _demands(query)
    mode = max(demands.values(), default=_Tls.PREFERRED)
    if _Tls.DISABLED in demands.values() and mode > _Tls.DISABLED:
        raise InvalidInputError(f"the URL's {' and '.join(demands)} disagree about TLS")
    if mode < _Tls.REQUIRED:
        return {"ssl_disabled": True} if mode == _Tls.DISABLED else {}
    try:
        return {"ssl": _context(mode, query)}
    except OSError as error:
        given = ", ".join(name for name in _MATERIAL if name in query)
        raise InvalidInputError(f"cannot use the URL's {given}: {error}") from None


def _demands(query: dict[str, str]) -> dict[str, _Tls]:
    demands = {}
    for name in [name for name in query if name in _DEMANDS]:
        values, value = _DEMANDS[name], query[name].lower().replace(" ", "")
        if value not in values:
            raise InvalidInputError(f"the URL's {name} must be one of {', '.join(values)}")
        if (demand := values[value]) is not None:
            demands[name] = demand
    # An authority is there to be checked against; only another option lets the host's name go.
    checked = _Tls.VERIFY_CA if demands else _Tls.VERIFY_IDENTITY
    given = [name for name in _MATERIAL if name in query]
    return demands | {name: checked if name in _AUTHORITIES else _Tls.REQUIRED for name in given}


def _context(mode: _Tls, query: dict[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=query.get("ssl_ca"), capath=query.get("ssl_capath"))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # MySQL's own certificates do not meet it.
    context.check_hostname = mode == _Tls.VERIFY_IDENTITY
    context.verify_mode = ssl.CERT_REQUIRED if mode >= _Tls.VERIFY_CA else ssl.CERT_NONE
    if "ssl_cert" in query or "ssl_key" in query:
        password = query.get("ssl_key_password", "")  # With None, OpenSSL would prompt for it.
        context.load_cert_chain(query.get("ssl_cert", ""), query.get("ssl_key"), password)
    if "ssl_cipher" in query:
        context.set_ciphers(query["ssl_cipher"])
    return context
