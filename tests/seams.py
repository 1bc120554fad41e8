"""The only internals that tests replace: limits that would take too long to reach, by name."""

import pytest

LIMITS = {
    "attempts": ["db.store.ATTEMPTS"],
    "pool_size": ["db.store.POOL_SIZE"],
    "pool_wait_seconds": ["db.store.WAIT_SECONDS"],
    "sign_of_life_seconds": ["store.streams.SIGN_OF_LIFE_SECONDS"],
    "run_poll_seconds": ["store.live_runs.POLL_SECONDS"],
    "silence_ms": ["store.rows.SILENCE_MS", "store.following.SILENCE_MS"],
    "stop_seconds": ["store.streams.STOP_SECONDS"],
    "batch_bytes": ["store.rows.BATCH_BYTES", "store.appending.BATCH_BYTES"],
    "purge_batch_size": ["store.retention.BATCH_SIZE"],
    "sessions_first_read": ["store.sidebar._FIRST_READ"],
    "unfolded_entries": ["store.usage.UNFOLDED"],
    "fold_size": ["store.usage.FOLD_SIZE"],
    "ledger_page": ["store.ledger.PAGE_SIZE"],
}


@pytest.fixture
def limit(monkeypatch):
    """`limit(pool_size=2)` lowers a limit for this test."""

    def limit(**values):
        for name, value in values.items():
            for place in LIMITS[name]:
                monkeypatch.setattr(f"chatledger.{place}", value)

    return limit
