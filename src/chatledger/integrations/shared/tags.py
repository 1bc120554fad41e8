"""Moved to `kit`."""

from chatledger.integrations.kit import Slot, flatten

__all__ = ["Slot", "by_name", "flatten"]
by_name = list
