"""LangChain and LangGraph: their messages, a middleware for `create_agent`, and a callback."""
# ruff: noqa: E402

from chatledger.integrations.kit import require

require("langchain", extra="langchain")

from chatledger.integrations.langchain.callback import ChatLedgerCallback
from chatledger.integrations.langchain.messages import decode, encode
from chatledger.integrations.langchain.middleware import ChatLedgerMiddleware

__all__ = ["ChatLedgerCallback", "ChatLedgerMiddleware", "decode", "encode"]
