"""What an adapter for an agent framework is made of. The adapters beside it use nothing private.

An adapter does three things.

- It reads and writes sessions. Write that once, in functions whose first argument is a
  `Repository`, with `append` and `latest`, and call them from a coroutine with `awaited`.
- It turns the framework's messages into `ChatMessage`s and back. Whatever was said goes into the
  typed fields, where edits, search and other frameworks find it. `Notes` keeps the rest in
  `extras`, so that the framework gets back exactly what it gave.
- It reports the framework's runs, and the calls that leave no message, through a `RunReport`.
"""

from importlib.util import find_spec

from chatledger.cache import Cache, bytes_of
from chatledger.context.pairing import answered_calls
from chatledger.formats.shared.media import inline, translated
from chatledger.formats.shared.notes import Piece
from chatledger.formats.shared.outcome import dollars, finish_reason, responses_ending, stated_cost
from chatledger.formats.shared.usage import (
    langchain_breakdown,
    pydantic_ai_breakdown,
    responses_usage,
    summed,
)
from chatledger.formats.shared.wire import Json, child, count
from chatledger.integrations.kit.conversion import (
    Notes,
    Slot,
    flatten,
    is_redacted,
    placed,
    redacted_thinking,
)
from chatledger.integrations.kit.reports import RunReport, on_line
from chatledger.integrations.kit.sessions import (
    append,
    awaited,
    check_repository,
    database_of,
    each_session,
    edition_of,
    embed,
    embedder_of,
    free_key,
    in_transaction,
    latest,
    locked,
    open_session,
    remembered,
)
from chatledger.models.encoded import parse_data_url, to_data_url
from chatledger.models.facts import dig
from chatledger.models.messages import AnyMessage, arguments_object, copied, trusted

__all__ = [
    "AnyMessage",
    "Cache",
    "Json",
    "Notes",
    "Piece",
    "RunReport",
    "Slot",
    "answered_calls",
    "append",
    "arguments_object",
    "awaited",
    "bytes_of",
    "check_repository",
    "child",
    "copied",
    "count",
    "database_of",
    "dig",
    "dollars",
    "each_session",
    "edition_of",
    "embed",
    "embedder_of",
    "finish_reason",
    "flatten",
    "free_key",
    "in_transaction",
    "inline",
    "is_redacted",
    "langchain_breakdown",
    "latest",
    "locked",
    "on_line",
    "open_session",
    "parse_data_url",
    "placed",
    "pydantic_ai_breakdown",
    "redacted_thinking",
    "remembered",
    "require",
    "require_names",
    "responses_ending",
    "responses_usage",
    "stated_cost",
    "summed",
    "to_data_url",
    "translated",
    "trusted",
]


def require(package: str, extra: str) -> None:
    """Call it before importing a framework: if that is missing, say which extra installs it."""
    # Python's own message would send people to `pip install agents`, which is another project.
    if not find_spec(package):
        advice = f"this integration needs its framework: install chatledger's `{extra}` extra"
        raise ModuleNotFoundError(advice, name=package)


def require_names(holder: object, *names: str, extra: str) -> None:
    """Call it on import, for the private names of a module or class that the adapter relies on."""
    known = {*dir(holder), *getattr(holder, "__private_attributes__", ())}
    if missing := [name for name in names if name not in known]:
        raise ImportError(
            f"this release of the framework lacks {', '.join(missing)}, which chatledger relies"
            f" on: install the release that chatledger's `{extra}` extra names"
        )
