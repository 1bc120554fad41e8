"""Google's Agent Development Kit: a session service."""
# ruff: noqa: E402

from chatledger.integrations.kit import require

require("google", extra="adk")
require("google.adk", extra="adk")

from chatledger.integrations.adk.service import ChatLedgerSessionService

__all__ = ["ChatLedgerSessionService"]
