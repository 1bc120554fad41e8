"""Which dialect and driver a URL means, and engines of our own. A host's are never changed."""

import os
import re
import weakref

from sqlalchemy import URL, Engine, ExceptionContext, Pool, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, NoSuchModuleError

from chatledger.db.failures import is_read_only
from chatledger.db.mysql import MySQL
from chatledger.db.postgres import Citus, Postgres
from chatledger.db.scope import Dialect, Scope
from chatledger.db.sqlite import SQLite
from chatledger.db.threads import idle
from chatledger.errors import InvalidInputError

_DIALECTS = {"sqlite": SQLite(), "postgresql": Postgres(), "mysql": MySQL(), "mariadb": MySQL()}
_ASYNC_ONLY = {"aiosqlite", "asyncpg", "aiomysql", "asyncmy", "psycopg_async"}
_BLANK_TLS_OPTION = re.compile(r"[?&](ssl[\w-]*|channel_binding)=?(?=&|$)")
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_inherited: list[Pool] = []


def has_citus(scope: Scope) -> bool:
    installed = text("SELECT 1 FROM pg_extension WHERE extname = 'citus'")
    return scope.connection.dialect.name == "postgresql" and bool(scope.scalars(installed))


def dialect_of_server(scope: Scope) -> Dialect:
    """What the URL could not tell. Only speed and retries depend on it, so it may be kept."""
    return Citus() if has_citus(scope) else dialect_named(scope.connection.dialect.name)


def dialect_named(name: str) -> Dialect:
    if name not in _DIALECTS:
        raise InvalidInputError(f"the database must be one of {', '.join(_DIALECTS)}")
    return _DIALECTS[name]


def driver_url(given: str | URL, *, is_async: bool = False) -> URL:
    """`given` with a driver of the right kind, so that one URL serves sync and async code."""
    try:
        url: URL | None = make_url(given)
    except (ArgumentError, ValueError):
        url = None
    # An "@" in the host is the tail of an unescaped password, which errors would then print.
    if url is None or "@" in (url.host or "") or (url.host and "@" in (url.database or "")):
        raise InvalidInputError(
            "not a database URL such as sqlite:///chat.db or postgresql://user:password@host/name"
            " (write @ in a password as %40)"
        )
    # SQLAlchemy drops an option with no value, as an unset variable leaves it, and so all TLS.
    blank = _BLANK_TLS_OPTION.search(str(given).rpartition("@")[2])
    if blank and not any(option.startswith("ssl") for option in url.query):
        raise InvalidInputError(f"the URL's {blank[1]} has no value")
    name, _, driver = url.drivername.partition("+")
    name = "postgresql" if name == "postgres" else name
    dialect = dialect_named(name)
    if not driver or (driver != "psycopg" and (driver in _ASYNC_ONLY) != is_async):
        driver = dialect.async_driver if is_async else dialect.sync_driver
    if is_async and driver == "psycopg":
        driver = "psycopg_async"
    return url.set(drivername=f"{name}+{driver}")


def own_engine(url: URL, pgbouncer: bool, size: int) -> Engine:
    """An engine that keeps `size` connections. Its callers take turns, so it sets no limit."""
    dialect = dialect_named(url.get_backend_name())
    url, options = dialect.engine_options(url, pgbouncer)
    try:
        engine = create_engine(
            url, hide_parameters=True, pool_size=size, max_overflow=-1, **options
        )
    except (ImportError, NoSuchModuleError) as error:
        raise InvalidInputError(
            f"cannot load the {url.drivername} driver; install chatledger's"
            " `postgres` or `mysql` extra"
        ) from error
    except (ArgumentError, TypeError, ValueError):
        raise InvalidInputError(f"the URL's {_unreadable_part(url)} is not valid") from None
    dialect.check_library(engine)
    dialect.configure(engine)

    @event.listens_for(engine, "handle_error")
    def renew_pool_after_failover(context: ExceptionContext) -> None:
        if is_read_only(dialect, context.sqlalchemy_exception):
            context.is_disconnect = True

    _engines.add(engine)
    return engine


def _unreadable_part(url: URL) -> str:
    """SQLAlchemy's error quotes the value, which may be a secret, and not the option's name."""
    for name in [None, *url.query]:
        try:
            create_engine(url.set(query={name: url.query[name]} if name else {}))
        except (ArgumentError, TypeError, ValueError):
            return name or "form"
    return "combination of options"


def _before_fork() -> None:
    # A child that inherits an open SQLite file believes that it holds the parent's locks, so the
    # parent, on closing, would delete the log that the child still writes to.
    for engine in list(_engines):
        if engine.name == "sqlite":
            engine.dispose()


def _after_fork_in_child() -> None:
    idle.clear()
    for engine in list(_engines):
        _inherited.append(engine.pool)  # If collected, asyncpg would hang up for the parent.
        engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
