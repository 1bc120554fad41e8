"""After a failover, the pool's connections lead to a server that takes no writes."""

import pytest
from sqlalchemy import make_url
from sqlalchemy.util import greenlet_spawn

from chatledger import TransientError
from tests.contract.helpers import chat, texts, user
from tests.databases import SERVERS, execute, plain_engine
from tests.faults.clients import engines, on_servers, opened

READ_ONLY = {
    "postgresql": "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
    "mysql": "SET SESSION TRANSACTION READ ONLY",
}


def demote(repo):
    """Fill the pool with read-only connections. New ones can write."""

    def fill():
        [engine] = engines(repo)
        for connection in [engine.connect() for _ in range(engine.pool.size())]:
            connection.exec_driver_sql(READ_ONLY[engine.name])
            connection.commit()
            connection.close()

    repo.run(greenlet_spawn(fill)) if hasattr(repo, "run") else fill()


@on_servers
def test_a_write_is_tried_again_on_a_new_connection(url, kind, owner, witness):
    with opened(url, kind) as root:
        repo = root.for_owner(owner)
        repo.append("chat", user("first"))
        demote(root)
        repo.append("chat", user("second"))
        demote(root)
        repo.update_session("chat", title="kept")
    assert texts(witness.list_messages("chat")) == ["first", "second"]
    assert witness.get_session("chat").title == "kept"


@on_servers
def test_a_transaction_fails_whole_and_can_be_run_again(url, kind, owner, witness):
    with opened(url, kind, pool_size=1) as root:
        root.list_sessions()
        demote(root)
        with pytest.raises(TransientError, match="read-only"), root.transaction() as view:
            view.for_owner(owner).append("chat", user("refused"))
        with root.transaction() as view:
            view.for_owner(owner).append("chat", user("stored"))
    assert texts(witness.list_messages("chat")) == ["stored"]


@on_servers
def test_the_hosts_own_connection_stays_open(url, witness):
    with plain_engine(url).connect() as connection:
        connection.exec_driver_sql(READ_ONLY[connection.dialect.name])
        connection.commit()
        with pytest.raises(TransientError, match="read-only"):
            witness.using(connection).append("chat", user("refused"))
        assert connection.exec_driver_sql("SELECT 1").scalar() == 1


@pytest.mark.skipif("mysql" not in SERVERS, reason="no mysql URL is set")
def test_a_server_that_stays_read_only_refuses_writes_as_transient(private_server, owner, limit):
    limit(attempts=2)
    admin = private_server("mysql").url
    execute(admin, "GRANT ALL ON chat.* TO app@'127.0.0.1' IDENTIFIED BY 'app'")
    with opened(make_url(admin).set(username="app", password="app")) as root:
        chat(repo := root.for_owner(owner), "first")
        execute(admin, "SET GLOBAL read_only = ON")
        try:
            with pytest.raises(TransientError, match="read-only"):
                repo.append("chat", user("refused"))
            assert texts(repo.list_messages("chat")) == ["first"]
        finally:
            execute(admin, "SET GLOBAL read_only = OFF")
        repo.append("chat", user("second"))
        assert texts(repo.list_messages("chat")) == ["first", "second"]
