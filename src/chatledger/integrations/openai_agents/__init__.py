"""A session for the OpenAI Agents SDK. Its items are those of the Responses API."""
# ruff: noqa: E402

from chatledger.integrations.kit import require

require("agents", extra="openai-agents")

from chatledger.integrations.openai_agents.session import ChatLedgerSession

__all__ = ["ChatLedgerSession"]
