"""LangChain and LangGraph: their messages, and a middleware for `create_agent`."""
# ruff: noqa: E402

from chatledger.integrations.kit import require

require("langchain", extra="langchain")

from chatledger.integrations.langchain.messages import decode, encode
from chatledger.integrations.langchain.middleware import ChatLedgerMiddleware

__all__ = ["ChatLedgerMiddleware", "decode", "encode"]
