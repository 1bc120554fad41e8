"""LangGraph: a checkpointer that stores each message once."""
# ruff: noqa: E402

from chatledger.integrations.kit import require

require("langchain", extra="langgraph")

from chatledger.integrations.langgraph.saver import ChatLedgerSaver

__all__ = ["ChatLedgerSaver"]
