"""SQLAlchemy's and the drivers' errors as ours. Theirs quote parameters, so none is chained."""

import re
from collections.abc import Callable
from typing import Any

from sqlalchemy import exc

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

# Failures to connect that no retry mends. Drivers give them no code, only these words. Under
# "options", the words name the one at fault.
_BLAMES = {
    "invalid connection option|unexpected keyword argument|multiple values for": "options",
    r'invalid "?\w+"? value|bad value for|for connection option|`\w+` parameter must': "options",
    r"\w+_timeout should be|command_timeout value|arguments are not supported": "options",
    "weak sslmode|require_auth method|is expected to be one of": "options",
    "definition of service|service file|gsslib parameter": "options",
    "direct TLS requires": "direct_tls",
    "Unknown collation|is not valid for CHARACTER SET": "collation",
    "Variable 'sql_mode' can't": "sql_mode",
    "error in your SQL syntax|Unknown system variable": "init_command",
    "no such (vfs|access mode|cache mode)": "options",
    "configuration parameter|value for parameter|command-line argument": "`options`",
    "unsupported startup parameter": "`options`",
    "channel binding": "channel_binding",
    "GSSAPI encryption required": "gssencmode",
    "authentication method requirement": "require_auth",
    "does not support SSL|rejected SSL upgrade": "sslmode",
    "SSL is required but": "ssl-mode or other TLS option",
    "insecure transport are prohibited": "ssl-mode or ssl_disabled",
    "CERTIFICATE_VERIFY_FAILED": "sslmode, ssl-mode or ssl_ca",
    "root certificate file|certificate verify failed|match host name": "sslmode or sslrootcert",
    "private key file|read certificate file": "sslcert or sslkey",
}


class RetryableError(TransientError):
    """A transient fault that a new transaction, begun at once, may well not meet."""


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


def connect_failure(dialect: Dialect, error: Exception) -> ChatLedgerError:
    if isinstance(error, exc.TimeoutError):
        return TransientError("timed out waiting for a connection from the pool")
    cause = getattr(error, "orig", error)
    description = " ".join(str(cause).split()) or repr(cause)
    if "bound to a different event loop" in description:  # The queue of a host's full pool is.
        return InvalidInputError(SECOND_LOOP)
    for words, options in _BLAMES.items():
        if re.search(words, description):
            return InvalidInputError(f"cannot honour the URL's {options}: {description}")
    fault, _, _ = dialect.diagnose(cause)
    kind = RetryableError if fault == "contention" else TransientError
    if dialect.single_writer and fault != "contention":
        return StorageError(f"cannot open the database: {cause}")
    return kind(f"cannot connect to the database: {description}")


def failure(dialect: Dialect, error: Exception, *, committing: bool) -> ChatLedgerError:
    """`committing` says that the failed step could have made a write durable."""
    if isinstance(error, OSError) or getattr(error, "connection_invalidated", False):
        return _broken("the connection to the database", committing)
    if not isinstance(error, exc.StatementError):
        return StorageError(f"the connection cannot be used ({type(error).__name__})")
    fault, code, description = dialect.diagnose(error.orig)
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
    return StorageError(f"the database refused a statement ({type(error.orig).__name__} {code})")


def _broken(connection: str, committing: bool) -> ChatLedgerError:
    if committing:
        return CommitUnknownError(
            f"{connection} broke during a commit, so the write may or may not be stored"
        )
    return RetryableError(f"{connection} broke; nothing was stored")
