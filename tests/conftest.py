"""Fixtures that run a test on every back end, and through both repositories."""

import os
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from chatledger import AsyncRepository, Repository
from tests import sealed  # noqa: F401  It acts on import.
from tests.blocking import Blocking, background_loop
from tests.databases import BACKENDS, new_database
from tests.seams import limit, taken_for_citus, tick, watch  # noqa: F401  They are fixtures.


@pytest.fixture(scope="session")
def run():
    """Runs an awaitable on the loop that the async repositories live on."""
    with background_loop() as run:
        yield run


@pytest.fixture(scope="session")
def upgraded_url(tmp_path_factory):
    """Gives a back end's shared database, made on first use. Tests keep apart by owner."""
    urls = {}
    with ExitStack() as stack:

        def url_for(backend, purpose="general"):
            if (backend, purpose) not in urls:
                url = stack.enter_context(new_database(backend, tmp_path_factory.mktemp(backend)))
                with Repository(url) as repository:
                    repository.upgrade()
                    if backend == "citus":
                        repository.distribute(shard_count=4)
                urls[backend, purpose] = url
            return urls[backend, purpose]

        yield url_for


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def url(backend, upgraded_url):
    """An upgraded database that other tests share."""
    return upgraded_url(backend)


@pytest.fixture
def empty_url(backend, tmp_path):
    """A database of this test's own, with no tables."""
    with new_database(backend, tmp_path) as url:
        yield url


@pytest.fixture(params=["sync", "async"])
def connect(request, run):
    """Opens a repository of either kind; the async one is wrapped so that its calls block."""
    opened = []

    def connect(database, **options):
        if request.param == "sync":
            opened.append(Repository(database, **options))
        else:
            opened.append(Blocking(AsyncRepository(database, **options), run))
        return opened[-1]

    connect.is_async = request.param == "async"
    yield connect
    for repository in opened:
        repository.close()


@pytest.fixture
def repo(connect, url):
    """A new owner's view of the shared database."""
    return connect(url).for_owner(f"owner-{uuid.uuid4().hex[:12]}")


@pytest.fixture
def root(connect, empty_url, backend):
    """A whole repository on a database of its own, for calls that span owners."""
    repository = connect(empty_url)
    repository.upgrade()
    if backend == "citus":
        repository.distribute(shard_count=4)
    return repository


@pytest.fixture
def clock(monkeypatch):
    """Freezes the wall clock. Assign Unix milliseconds to `clock.now` to move it."""
    clock = SimpleNamespace(now=1_800_000_000_000)
    monkeypatch.setattr(time, "time_ns", lambda: clock.now * 1_000_000)
    return clock


@pytest.fixture(scope="session")
def corpus():
    """A folder of recorded provider traffic and exports, which the project does not ship."""
    if not os.environ.get("CHATLEDGER_TEST_CORPUS"):
        pytest.skip("CHATLEDGER_TEST_CORPUS is not set")
    return Path(os.environ["CHATLEDGER_TEST_CORPUS"])
