"""Throwaway databases on the servers that the environment names."""

import os
import uuid
from contextlib import contextmanager

from sqlalchemy import NullPool, create_engine, text

from chatledger.db.engines import driver_url

_SERVER_VARIABLES = {
    "postgres": "CHATLEDGER_TEST_POSTGRES",
    "mysql": "CHATLEDGER_TEST_MYSQL",
    "citus": "CHATLEDGER_TEST_CITUS",
}
SERVERS = {name: os.environ[var] for name, var in _SERVER_VARIABLES.items() if os.environ.get(var)}
BACKENDS = ["sqlite", *SERVERS]
WORKERS = "SELECT * FROM citus_get_active_worker_nodes()"


def plain_engine(url, **options):
    """An engine such as a host would make, on our default driver."""
    return create_engine(driver_url(url), **{"poolclass": NullPool, **options})


def execute(url, statement):
    """Run one statement on a connection of its own, and return its rows."""
    with plain_engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        result = connection.execute(text(statement))
        return result.all() if result.returns_rows else []


@contextmanager
def new_database(backend, folder):
    """The URL, with no driver, of an empty database. MariaDB's defaults to latin1 on purpose."""
    name = f"chatledger_test_{uuid.uuid4().hex[:12]}"
    if backend == "sqlite":
        yield f"sqlite:///{folder / name}.db"
        return
    server = driver_url(SERVERS[backend])
    workers = execute(server, WORKERS) if backend == "citus" else []
    nodes = [server, *(server.set(host=host, port=port) for host, port in workers)]
    is_mysql = backend == "mysql"
    for node in nodes:
        execute(node, f"CREATE DATABASE {name}" + " CHARACTER SET latin1" * is_mysql)
    try:
        url = server.set(drivername=server.get_backend_name(), database=name)
        if workers:
            for node in nodes:
                execute(node.set(database=name), "CREATE EXTENSION citus")
            execute(url, f"SELECT citus_set_coordinator_host('{url.host}', {url.port})")
            # Adding a node alters roles, which all databases share, so test processes take turns.
            with plain_engine(server).begin() as turn:
                turn.exec_driver_sql("SELECT pg_advisory_xact_lock(1)")
                for host, port in workers:
                    execute(url, f"SELECT citus_add_node('{host}', {port})")
        yield url.render_as_string(hide_password=False)
    finally:
        for node in nodes:
            execute(node, f"DROP DATABASE {name}" + " WITH (FORCE)" * (not is_mysql))
