"""The only internals that tests replace or watch, each by a name."""

from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name

import pytest

from chatledger.db.store import Store
from chatledger.store import search

# Those that would take too long to reach.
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
    "remembered_rows": ["store.context.REMEMBERED_ROWS"],
    "memory_bytes": ["cache.CACHE_BYTES"],
    "ledger_page": ["store.ledger.PAGE_SIZE"],
    "longest_searched_in_a_batch": ["store.search._LONGEST_IN_A_BATCH"],
    "media_timeout_seconds": ["db.objects.TIMEOUT_SECONDS"],
    "media_retries": ["db.objects.RETRIES"],
    "request_megabyte": ["formats.shared.codec._MB"],
    "history_file_bytes": ["transfer.importing.MAX_BYTES"],
    "imported_messages": ["transfer.conversations.MAX_MESSAGES"],
    "long_history": ["integrations.kit.sessions.LONG"],
}
# Steps that leave no other trace.
STEPS = {
    "context_read": "store.context.fetch_sized",
    "row_decoding": "store.rows.sealer_of",
    "word_check": "store.words._tokens",
}


def lower(patch, **values):
    for name, value in values.items():
        for place in LIMITS[name]:
            patch.setattr(f"chatledger.{place}", value)
    if "longest_searched_in_a_batch" in values:  # The cached statements hold it.
        patch.setattr(search, "_short_messages", search._short_messages.__wrapped__)


@pytest.fixture
def limit(monkeypatch):
    """`limit(pool_size=2)` lowers a limit for this test."""
    return lambda **values: lower(monkeypatch, **values)


@pytest.fixture
def watch(monkeypatch):
    """`watch("context_read", seen.append)` hands over that step's result, each time it is taken."""

    def watch(name, notice):
        step = resolve_name(place := f"chatledger.{STEPS[name]}")

        def watched(*arguments, **options):
            notice(result := step(*arguments, **options))
            return result

        monkeypatch.setattr(place, watched)

    return watch


@pytest.fixture
def taken_for_citus(monkeypatch):
    monkeypatch.setattr("chatledger.db.engines.has_citus", lambda _: True)


@pytest.fixture
def tick(monkeypatch):
    """Stops the timer that saves streams. `tick(reply)` is that timer going off when it is due."""
    monkeypatch.setattr("chatledger.store.streams.repeating", lambda *_: nullcontext())

    def tick(reply):
        with monkeypatch.context() as patch:
            patch.setattr(reply._writer, "_interval", 0)
            reply._writer.tick()

    return tick


@contextmanager
def failing_writes(fault, *, stored=False):
    """Each transaction raises `fault`: instead of its work or, if `stored`, after it."""
    write = Store.write

    def failing(*arguments):
        if stored:
            write(*arguments)
        raise fault

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "write", failing)
        yield
