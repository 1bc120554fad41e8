"""The private and beta names of LangGraph's that the saver reads."""

import pkgutil
from importlib.metadata import version

from chatledger import InvalidInputError

RUNTIME = "__pregel_runtime"

# Without the first two, a run could bring back a deleted thread or redacted text. Without the
# others, a `TranscriptChannel` would be stored as only its latest messages.
_NEEDED = (
    "langgraph._internal._constants:CONFIG_KEY_RUNTIME",
    "langgraph.runtime:Runtime.control",
    "langgraph.checkpoint.serde.types:_TranscriptWrite.transcript_id",
    "langgraph.checkpoint.serde.types:_TranscriptWrite.base",
    "langgraph.checkpoint.serde.types:_TranscriptWrite.entries",
    "langgraph.checkpoint.serde.types:_TranscriptEntry.value",
)


def check_version() -> None:
    """Refuse a LangGraph that lacks one of them, before anything is read or stored."""
    for name in _NEEDED:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise _unsupported(name) from None
        if name == _NEEDED[0] and found != RUNTIME:
            raise _unsupported(name)


def _unsupported(name: str) -> InvalidInputError:
    return InvalidInputError(
        f"ChatLedgerSaver needs `{name}`, which has changed in LangGraph {version('langgraph')}:"
        " upgrade chatledger, or install the version that its `langgraph` extra asks for"
    )
