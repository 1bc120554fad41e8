"""SQLAlchemy's and the drivers' errors as ours. Theirs quote parameters, so none is chained."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import URL, exc

from chatledger.db.scope import Dialect
from chatledger.db.threads import SECOND_LOOP
from chatledger.errors import (
    ChatLedgerError,
    CommitUnknownError,
    ConflictError,
    InvalidInputError,
    LimitError,
    SchemaError,
    StorageError,
    TransientError,
)


class RetryableError(TransientError):
    """A transient fault that a new transaction, begun at once, may well not meet."""


class ReadOnlyError(RetryableError):
    """The server takes no writes, as after a failover. A new connection may reach one that does."""


class ReferencedError(ConflictError):
    """A foreign key of the host's refused a delete."""


class CallbackError(Exception):
    """Carries the error of a caller's function past handlers that would take it for ours."""


def carrying_errors(callback: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return callback(*args)
        except Exception as error:
            raise CallbackError(error) from None

    return call


def connect_failure(dialect: Dialect, error: Exception, url: URL) -> ChatLedgerError:
    if isinstance(error, ChatLedgerError):
        return error
    if isinstance(error, exc.TimeoutError):
        return TransientError("timed out waiting for a connection from the pool")
    cause = getattr(error, "orig", error)
    description = " ".join(str(cause).split()) or repr(cause)
    # The queue of a host's full pool is bound to a loop, and asyncio has no class for that error.
    if isinstance(cause, RuntimeError) and "bound to a different event loop" in description:
        return InvalidInputError(SECOND_LOOP)
    if option := dialect.option_at_fault(cause, url):
        return InvalidInputError(f"cannot honour the URL's {option}: {description}")
    if dialect.diagnose(cause)[0] == "contention":
        return RetryableError(f"cannot connect to the database: {description}")
    if dialect.single_writer:
        return StorageError(f"cannot open the database: {description}")
    return TransientError(f"cannot connect to the database: {description}")


def is_read_only(dialect: Dialect, error: Exception | None) -> bool:
    return isinstance(error, exc.DBAPIError) and dialect.diagnose(error.orig)[0] == "read only"


def failure(dialect: Dialect, error: Exception, *, committing: bool) -> ChatLedgerError:
    """`committing` says that the failed step could have made a write durable."""
    if is_read_only(dialect, error):  # Even a commit that is refused so has stored nothing.
        return ReadOnlyError("the database is read-only; nothing was stored")
    if isinstance(error, OSError) or getattr(error, "connection_invalidated", False):
        return _broken("the connection to the database", committing)
    if not isinstance(error, exc.StatementError):
        return StorageError(f"the connection cannot be used ({type(error).__name__})")
    return _refusal(dialect, error.orig, committing)


def _refusal(dialect: Dialect, error: object, committing: bool) -> ChatLedgerError:
    fault, code, description = dialect.diagnose(error)
    match fault:
        case "duplicate":
            return ConflictError("that id or key is taken")
        case "referenced":
            return ReferencedError("a row of another table refers to the session; nothing changed")
        case "contention":
            return RetryableError(f"the database is busy ({code}); nothing was stored")
        case "outage":
            return _broken(f"the database's connection to one of its nodes ({code})", committing)
        case "too large":
            return LimitError(f"the value is larger than the database accepts ({code})")
        case "no table":
            return SchemaError("a chatledger table is missing; run `chatledger upgrade`")
        case "environment":
            return StorageError(f"the database failed: {description} ({code})")
    return StorageError(f"the database refused a statement ({type(error).__name__} {code})")


def _broken(connection: str, committing: bool) -> ChatLedgerError:
    if committing:
        return CommitUnknownError(
            f"{connection} broke during a commit, so the write may or may not be stored"
        )
    return RetryableError(f"{connection} broke; nothing was stored")
