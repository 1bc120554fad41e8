"""Moved to `kit`."""

from chatledger.integrations.kit import Notes, is_redacted, placed, redacted_thinking

__all__ = ["Notes", "is_redacted", "placed", "redacted_thinking"]
