"""A Citus worker's outage. A trigger on plain PostgreSQL raises what a coordinator then raises."""

import pytest

from chatledger import CommitUnknownError, Message, StorageError, TransientError
from tests.contract.helpers import texts
from tests.databases import SERVERS, execute, new_database
from tests.faults.clients import opened

pytestmark = pytest.mark.skipif("postgres" not in SERVERS, reason="no postgres URL is set")

REFUSED = "08006 connection to the remote node postgres@worker:5432 failed"
LOST = "XX000 server closed the connection unexpectedly"
LOST_AT_COMMIT = "XX000 could not commit transaction for shard 102008 on at least one active node"

# A message whose key is a moment fails then, with the code and the words in its model.
SET_UP = [
    "CREATE SEQUENCE attempts",
    """CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW.key = 'once' AND nextval('attempts') % 2 = 0 THEN RETURN NEW; END IF;
        RAISE USING ERRCODE = left(NEW.model, 5), MESSAGE = substr(NEW.model, 7); END $$""",
    """CREATE TRIGGER early BEFORE INSERT ON chatledger_messages
        FOR EACH ROW WHEN (NEW.key IN ('early', 'once')) EXECUTE FUNCTION fail()""",
    """CREATE CONSTRAINT TRIGGER late AFTER INSERT ON chatledger_messages INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.key = 'commit') EXECUTE FUNCTION fail()""",
]


def failing(moment, fault):
    return Message(role="user", content=fault, key=moment, model=fault)


@pytest.fixture(scope="module")
def coordinator():
    with new_database("postgres", None) as url, opened(url) as repo:
        repo.upgrade()
        for statement in SET_UP:
            execute(url, statement)
        yield url


@pytest.fixture(params=["sync-url", "async-engine"])
def repo(request, coordinator, owner, limit, taken_for_citus):
    limit(attempts=2)
    with opened(coordinator, request.param) as root:
        root.for_owner(owner).create_session(key="chat")
        yield root.for_owner(owner)


@pytest.mark.parametrize(
    ("moment", "fault", "expected"),
    [
        ("early", REFUSED, TransientError),
        ("early", LOST, TransientError),
        ("commit", REFUSED, CommitUnknownError),
        ("commit", LOST_AT_COMMIT, CommitUnknownError),
        ("commit", "XX000 failure on connection marked as essential: w:5432", CommitUnknownError),
    ],
)
def test_an_outage_is_transient_before_the_commit_and_unknown_in_it(repo, moment, fault, expected):
    with pytest.raises(expected):
        repo.append("chat", failing(moment, fault))
    with pytest.raises(expected), repo.transaction() as view:
        view.append("chat", failing(moment, fault))


def test_a_short_outage_goes_unnoticed(repo):
    repo.append("chat", failing("once", LOST))
    assert texts(repo.list_messages("chat")) == [LOST]


def test_without_citus_an_internal_error_is_no_outage(coordinator, owner):
    with opened(coordinator) as root:
        root.for_owner(owner).create_session(key="chat")
        with pytest.raises(StorageError) as caught:
            root.for_owner(owner).append("chat", failing("early", "XX000 cache lookup failed"))
    assert type(caught.value) is StorageError
