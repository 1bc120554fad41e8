from uuid import uuid4

import pytest
from sqlalchemy import event

from chatledger import Repository
from tests.databases import plain_engine


@pytest.fixture
def local():
    """For what does not depend on the database, such as reading files."""
    with Repository("sqlite://") as repository:
        repository.upgrade()
        yield repository


@pytest.fixture
def meanwhile(url):
    """Gives a writer, and a reader of the same owner that calls `write` once, between its first
    read of messages' bodies and its next statement."""
    level = {} if url.startswith("sqlite") else {"isolation_level": "READ COMMITTED"}
    owner, engine, steps = str(uuid4()), plain_engine(url, **level), []

    @event.listens_for(engine, "before_cursor_execute")
    def interrupt(connection, cursor, statement, *_):
        if len(steps) == 2:
            steps.append(steps[0]())
        elif len(steps) == 1 and "tool_call_id" in statement:
            steps.append(statement)

    with Repository(url) as writers, Repository(engine) as readers:
        yield (
            writers.for_owner(owner),
            lambda write: steps.append(write) or readers.for_owner(owner),
        )
    engine.dispose()
