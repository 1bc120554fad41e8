"""Moved to `kit`."""

from chatledger.integrations.kit import append, awaited, check_repository, each_session

__all__ = ["append", "awaited", "check_repository", "each_session"]
