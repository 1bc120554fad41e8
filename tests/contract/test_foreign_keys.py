"""A host's tables that refer to sessions and messages."""

import re
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import make_url
from sqlalchemy.exc import IntegrityError

from chatledger import ChatLedgerWarning, ConflictError, PurgeReport, Repository
from tests.contract.helpers import chat, texts
from tests.databases import execute, plain_engine
from tests.sealed import only_plain

NOW = timedelta(0)
CASCADE = "ON DELETE CASCADE"
MANUAL = (Path(__file__).parents[2] / "docs/schema.md").read_text()
OWNER = {"mysql": "VARBINARY(1020)"}


@pytest.fixture(autouse=True)
def not_on_citus(backend):
    if backend == "citus":
        pytest.skip("the host's table would have to be distributed too")


def refer(url, backend, table, message, rule=""):
    """Make a host's table with one row, which refers to a message or to its session."""
    names = "owner, session_id" + ", message_id" * (table == "messages")
    host = f"host_{uuid.uuid4().hex[:8]}"
    execute(
        url,
        f"""CREATE TABLE {host} (owner {OWNER.get(backend, "VARCHAR(255)")}, session_id BIGINT,
        message_id BIGINT, FOREIGN KEY ({names}) REFERENCES chatledger_{table} ({names}) {rule})""",
    )
    values = f"'{message.owner}', {message.session_id}, {message.message_id}"
    execute(url, f"INSERT INTO {host} VALUES ({values})")
    return host


def outcome(report):
    return report.sessions, report.messages, [(s.owner, s.key) for s in report.referenced]


@pytest.mark.parametrize(
    ("table", "rule"),
    [
        ("sessions", "ON DELETE RESTRICT"),
        ("messages", ""),
        ("messages", "DEFERRABLE INITIALLY DEFERRED"),
    ],
)
@pytest.mark.filterwarnings("ignore:the erasure is not complete")
def test_a_referenced_session_stays_whole_and_the_rest_goes(root, empty_url, backend, table, rule):
    deferred = "DEFERRED" in rule
    if deferred and backend == "mysql":
        pytest.skip("MariaDB defers no key")
    root.enable_search_index()
    ann = root.for_owner("ann")
    stored = chat(ann, *"abcde", key="held")
    ann.set_state("held", {"name": 1})
    before = ann.get_session("held")
    host = refer(empty_url, backend, table, stored[-1], rule)
    held = [("ann", "held")]
    for call, others in [
        (lambda **o: root.purge(idle_for=NOW, batch_size=2, all_owners=True, **o), ["ann", "bob"]),
        (ann.erase_owner, ["ann"]),
        (lambda **o: ann.purge_session("held", **o), []),
    ]:
        for owner in others:
            chat(root.for_owner(owner), *"xyz")
        if not (deferred and backend == "sqlite"):  # It checks such keys only at a commit.
            assert outcome(call(dry_run=True)) == (len(others), 3 * len(others), held)
        assert outcome(call()) == (len(others), 3 * len(others), held)
        assert (ann.get_session("held"), ann.list_messages("held")) == (before, stored)
    assert (ann.get_state("held"), len(ann.search("a").items)) == ({"name": 1}, 1)
    execute(empty_url, f"DELETE FROM {host}")
    assert ann.erase_owner() == PurgeReport(sessions=1, messages=5)


def test_a_referenced_deleted_message_stays_with_its_neighbours(root, empty_url, backend):
    refer(empty_url, backend, "messages", chat(root, *"abcde", key="held")[-1])
    refer(empty_url, backend, "sessions", chat(root, *"xyz", key="free")[0])
    for key in ("held", "free"):
        root.clear_messages(key)
    for dry_run in (True, False):
        report = root.purge(deleted_for=NOW, batch_size=2, dry_run=dry_run)
        assert outcome(report) == (0, 3, [("", "held")])
    assert texts(root.list_messages("held", include_deleted=True)) == [*"abcde"]
    assert root.list_messages("free", include_deleted=True) == []


def test_rows_that_cascade_go_with_their_session(root, empty_url, backend):
    message = chat(root, *"abc")[1]
    hosts = [
        refer(empty_url, backend, table, message, CASCADE) for table in ("sessions", "messages")
    ]
    for dry_run in (True, False):
        assert root.purge(idle_for=NOW, dry_run=dry_run) == PurgeReport(sessions=1, messages=3)
        assert [len(execute(empty_url, f"SELECT * FROM {host}")) for host in hosts] == [dry_run] * 2


def test_a_hosts_transaction_goes_on_after_a_refusal(empty_url, backend):
    with Repository(empty_url) as repo:
        repo.upgrade()
        refer(empty_url, backend, "messages", chat(repo, "held")[0])
        with repo.transaction() as batch:
            chat(batch, "gone", key="other")
            with pytest.warns(ChatLedgerWarning, match="not complete"):
                assert outcome(batch.erase_owner()) == (1, 1, [("", "chat")])
            batch.create_session(key="new")
        assert [session.key for session in repo.list_sessions().items] == ["new", "chat"]


@pytest.mark.parametrize("table", ["sessions", "messages"])
def test_a_move_waits_for_a_row_that_is_being_inserted_and_refuses(empty_url, backend, table):
    with Repository(empty_url) as repo, ThreadPoolExecutor(1) as pool:
        repo.upgrade()
        host = refer(empty_url, backend, table, chat(repo, "other", key="other")[0], CASCADE)
        [rated] = chat(repo, "rated")
        with plain_engine(empty_url).begin() as connection:
            values = f"'', {rated.session_id}, {rated.message_id}"
            connection.exec_driver_sql(f"INSERT INTO {host} VALUES ({values})")
            move = pool.submit(repo.move_session, "chat", from_owner="", to_owner="ann")
            assert wait([move], timeout=1).not_done
        assert isinstance(move.exception(), ConflictError)
        assert len(execute(empty_url, f"SELECT * FROM {host}")) == 2


@pytest.mark.filterwarnings("ignore:.*SQL-parsed foreign key")  # SQLAlchemy, of the capitals.
def test_a_key_in_capitals_holds_only_its_own_session(root, empty_url, backend):
    held, _ = (chat(root, key, key=key)[0] for key in ("held", "free"))
    execute(
        empty_url,
        f"""CREATE TABLE notes (owner {OWNER.get(backend, "VARCHAR(255)")}, session_id BIGINT,
        FOREIGN KEY (OWNER, SESSION_ID) REFERENCES chatledger_sessions (OWNER, SESSION_ID))""",
    )
    execute(empty_url, f"INSERT INTO notes VALUES ('', {held.session_id})")
    assert root.move_session("free", from_owner="", to_owner="ann").owner == "ann"
    with pytest.raises(ConflictError, match="refers"):
        root.move_session("held", from_owner="", to_owner="ann")


def manual_sql(title):
    """The statements of the manual's SQL block that starts with this comment."""
    [block] = re.findall(rf"```sql\n-- {re.escape(title)}\n(.*?)```", MANUAL, re.DOTALL)
    return block.strip().removesuffix(";").split(";")


@only_plain
def test_the_manuals_table_join_and_grants_work(empty_url, backend):
    with Repository(empty_url) as admin:
        admin.upgrade()
        admin.enable_search_index()
        held = chat(admin, *"abcde", key="held")[-1]
    [table], [join] = manual_sql("A table of yours"), manual_sql("What was rated down")
    execute(empty_url, table.replace("VARCHAR(255)", OWNER.get(backend, "VARCHAR(255)")))
    execute(empty_url, f"INSERT INTO ratings VALUES ('', {held.session_id}, {held.message_id}, -1)")
    assert execute(empty_url, join) == [("", "e")]
    if backend == "sqlite":
        return
    with pytest.raises(IntegrityError):
        execute(empty_url, "INSERT INTO ratings VALUES ('', 1, 1, 1)")

    url, role = make_url(empty_url), f"chatledger_test_{uuid.uuid4().hex[:12]}"
    mysql = backend == "mysql"
    execute(url, f"CREATE USER {role} {'IDENTIFIED BY' if mysql else 'PASSWORD'} '{role}'")
    try:
        with plain_engine(url).begin() as connection:
            for grant in manual_sql("MariaDB" if mysql else "PostgreSQL"):
                named = grant.replace("TO app", f"TO {role}")
                connection.exec_driver_sql(named.replace(" chat.", f" {url.database}."))
        with Repository(url.set(username=role, password=role)) as repo:
            chat(repo, *"xyz")
            assert len(repo.search("x").items) == len(repo.list_previews(limit=1).items) == 1
            assert outcome(repo.purge(idle_for=NOW, batch_size=2)) == (1, 3, [("", "held")])
            assert len(repo.list_messages("held")) == 5
    finally:
        if not mysql:
            execute(url, f"DROP OWNED BY {role}")
        execute(url, f"DROP USER {role}")
