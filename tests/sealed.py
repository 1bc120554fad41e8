"""With CHATLEDGER_TEST_SEALED set, every repository has keys and keeps its media by reference."""

import os

import pytest

from chatledger.db.scope import Settings

IS_ON = bool(os.environ.get("CHATLEDGER_TEST_SEALED"))
KEY = bytes(range(32))
only_plain = pytest.mark.skipif(IS_ON, reason="it is about a repository without keys or media")

if IS_ON:
    _of = Settings.of
    Settings.of = lambda price, media, keys, *rest: _of(
        price, media or "database", keys or [KEY], *rest
    )
