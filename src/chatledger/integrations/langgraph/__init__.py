"""LangGraph: a checkpointer that stores each message once, and a store for long-term memory."""
# ruff: noqa: E402

from chatledger.integrations.kit import require

require("langchain", extra="langgraph")

from chatledger.integrations.langgraph.memory import ChatLedgerMemoryStore
from chatledger.integrations.langgraph.saver import ChatLedgerSaver

__all__ = ["ChatLedgerMemoryStore", "ChatLedgerSaver"]
