"""Pydantic AI: a conversation store, or a run's message history loaded and saved by hand."""
# ruff: noqa: E402

from chatledger.integrations.kit import require

require("pydantic_ai", extra="pydantic-ai")

from chatledger.integrations.pydantic_ai.history import load, load_sync, save, save_sync
from chatledger.integrations.pydantic_ai.messages import decode, encode
from chatledger.integrations.pydantic_ai.store import ChatLedgerStore

__all__ = ["ChatLedgerStore", "decode", "encode", "load", "load_sync", "save", "save_sync"]
