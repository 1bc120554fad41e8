"""A mistake in opening a repository is named, not left to the driver."""

import pytest

from chatledger import InvalidInputError
from chatledger.db.engines import driver_url
from tests.databases import SERVERS


@pytest.mark.parametrize("schema", [5, "a\0b", "a%b", "x" * 64])
def test_a_schema_name_that_cannot_work_is_refused(connect, schema):
    with pytest.raises(InvalidInputError, match="schema"):
        connect("sqlite://", schema=schema)


@pytest.mark.skipif("mysql" not in SERVERS, reason="no mysql URL is set")
def test_a_mariadb_url_without_a_database_is_refused(connect):
    repo = connect(driver_url(SERVERS["mysql"]).set(database=""))
    for call in (repo.list_sessions, repo.upgrade):
        with pytest.raises(InvalidInputError, match="name a database"):
            call()
