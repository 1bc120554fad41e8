"""URLs as hosted databases hand them out, against private servers with and without TLS."""

import sqlite3
from contextlib import ExitStack

import pytest
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

from chatledger import AsyncRepository, InvalidInputError, Repository, StorageError, TransientError
from chatledger.db.engines import dialect_named, driver_url
from tests.contract.helpers import chat, texts
from tests.databases import SERVERS, execute
from tests.faults.clients import on_servers
from tests.faults.servers import PASSWORD, MariaDB, Postgres, program, small_disk

IS_ENCRYPTED = {
    "postgresql": "SELECT 1, ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
    "mysql": "SHOW SESSION STATUS LIKE 'Ssl_cipher'",
}


def self_signed(server, name):
    """A certificate for the address 127.0.0.1, and not for the name localhost."""
    certificate, key = server.folder / f"{name}.pem", server.folder / f"{name}.key"
    server.run(
        *(program("openssl"), "req", "-x509", "-nodes", "-newkey", "rsa:2048"),
        *("-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-out", certificate, "-keyout", key),
    )
    return certificate, key


@pytest.fixture(scope="module")
def tls_url():
    """Gives the URL of a server with TLS. In `query`, {ca} is its certificate and {other} not."""
    servers = {}
    with ExitStack() as stack:

        def url(backend, query, host="127.0.0.1"):
            if backend not in SERVERS:
                pytest.skip(f"no {backend} URL is set")
            if backend not in servers:
                kind = {"postgres": Postgres, "mysql": MariaDB}[backend]
                server = kind(stack.enter_context(small_disk()))
                (certificate, key), (other, _) = (self_signed(server, n) for n in ("own", "other"))
                server.command += {
                    "postgres": [
                        "--ssl=on",
                        f"--ssl_cert_file={certificate}",
                        f"--ssl_key_file={key}",
                    ],
                    "mysql": [f"--ssl-cert={certificate}", f"--ssl-key={key}"],
                }[backend]
                servers[backend] = stack.enter_context(server).url, certificate, other
                with Repository(server.url) as repo:
                    repo.upgrade()
            base, certificate, other = servers[backend]
            query = query.replace("{ca}", str(certificate)).replace("{other}", str(other))
            return f"{base.replace('127.0.0.1', host)}?{query}"

        yield url


def ask(repo, statement):
    """The last value of a statement's first row, on one of the repository's own connections."""
    store = repo._store

    def read():
        return store.read(lambda scope: scope.connection.exec_driver_sql(statement).one()[-1])

    return repo.run(greenlet_spawn(read)) if store.database.is_async else read()


def refusal(connect, url):
    with pytest.raises(InvalidInputError) as caught:
        connect(url).list_sessions()
    assert PASSWORD not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("backend", "query", "encrypted"),
    [
        ("postgres", "sslmode=require&channel_binding=require", True),  # Neon
        ("postgres", "sslmode=require&supa=base-pooler.x", True),  # Supabase
        ("postgres", "sslmode=require&pgbouncer=true&connect_timeout=15", True),
        ("postgres", "sslmode=verify-full&sslrootcert={ca}", True),  # RDS
        ("postgres", "ssl=require", True),
        ("postgres", "ssl=true", True),
        ("postgres", "sslmode=require&sslrootcert=", True),
        ("postgres", "sslmode=disable", False),
        ("postgres", "ssl=false", False),
        ("mysql", "ssl-mode=REQUIRED", True),  # Aiven, DigitalOcean
        ("mysql", "ssl_ca={ca}&ssl_verify_cert=true&ssl_verify_identity=true", True),  # TiDB
        ("mysql", "sslaccept=strict&ssl_ca={ca}", True),  # PlanetScale
        ("mysql", 'ssl={"rejectUnauthorized":true}&ssl_ca={ca}', True),
        ("mysql", "ssl_ca={ca}&reconnect=true", True),  # Heroku
        ("mysql", "ssl_disabled=false&read_timeout=30&write_timeout=30", True),
        ("mysql", "ssl_disabled=true", False),
    ],
)
def test_a_hosted_url_works_as_pasted(connect, tls_url, owner, backend, query, encrypted):
    url = tls_url(backend, query)
    repo = connect(url.replace("postgresql:", "postgres:")).for_owner(owner)
    with repo.transaction() as view:
        chat(view, "hi")
    assert texts(repo.list_messages("chat")) == ["hi"]
    assert bool(ask(repo, IS_ENCRYPTED[make_url(url).drivername])) == encrypted


def test_libpqs_options_reach_the_server(connect, tls_url):
    repo = connect(tls_url("postgres", "application_name=tides&options=-c%20lock_timeout%3D7s"))
    assert [ask(repo, f"SHOW {name}") for name in ("application_name", "lock_timeout")] == [
        "tides",
        "7s",
    ]


@pytest.mark.parametrize(
    ("backend", "query", "named"),
    [
        ("postgres", "sslmode=verify-ca&sslrootcert={other}", "sslrootcert"),
        ("postgres", "sslmode=require&sslrootcert=/no/such.pem", "sslrootcert"),
        ("postgres", "sslmode=verify-full", "sslmode"),
        ("postgres", "sslmode=verify-full&sslrootcert=system", "sslmode"),
        ("postgres", "sslmode=disable&channel_binding=require", "channel_binding"),
        ("postgres", "sslmode=require&ssl=disable", "ssl and sslmode"),
        ("postgres", "sslmode=requier", "sslmode"),
        ("postgres", "sslmode=require&sslcert={other}", "sslcert"),
        ("postgres", "connect_timeout=soon", "connect_timeout"),
        ("postgres", "keepalives=often", "keepalives"),
        ("postgres", "target_session_attrs=best", "target_session_attrs"),
        ("postgres", "options=-c%20no_such%3D1", "`options`"),
        ("postgres", "pgbouncer=perhaps", "pgbouncer"),
        ("postgres", "connection_limit=1", "connection_limit"),
        ("postgres", "service=no_such", "no_such"),
        ("postgres", "prepare_threshold=0", "prepare_threshold"),
        ("postgres", "client_encoding=latin1", "client_encoding"),
        ("mysql", "collation=latin1_swedish_ci", "collation"),
        ("mysql", "sql_mode=NO_SUCH", "sql_mode"),
        ("mysql", "init_command=nonsense", "init_command"),
        ("mysql", "ssl_ca={other}", "ssl_ca"),
        ("mysql", "ssl_ca={other}&ssl-mode=REQUIRED", "ssl_ca"),
        ("mysql", "ssl_ca={other}&ssl_verify_identity=true", "ssl_ca"),
        ("mysql", "ssl_ca=/no/such.pem", "ssl_ca"),
        ("mysql", "ssl-mode=VERIFY_CA", "ssl-mode"),
        ("mysql", "ssl-mode=REQUIRED&ssl_disabled=true", "ssl-mode and ssl_disabled"),
        ("mysql", "ssl-mode=REQUIRED&ssl-mode=DISABLED", "ssl-mode"),
        ("mysql", "sslaccept=whatever", "sslaccept"),
        ("mysql", "ssl_ca=&read_timeout=5", "ssl_ca has no value"),
        ("postgres", "sslmode=", "sslmode has no value"),
        ("mysql", "ssl_key={other}", "ssl_key"),
        ("mysql", "read_timeout=soon", "read_timeout"),
        ("mysql", "read_timeout=0", "read_timeout"),
        ("mysql", "connect_timeout=0", "connect_timeout"),
        ("mysql", "compress=true", "compress"),
        ("mysql", "useSSL=true", "useSSL"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(connect, tls_url, backend, query, named):
    assert named in refusal(connect, tls_url(backend, query))


@pytest.mark.parametrize(
    ("backend", "strict", "lenient"),
    [
        ("postgres", "sslmode=verify-full&sslrootcert={ca}", "sslmode=verify-ca&sslrootcert={ca}"),
        ("mysql", "ssl_ca={ca}", "ssl_ca={ca}&ssl_check_hostname=false"),
        ("mysql", "ssl_ca={ca}&ssl_verify_identity=true", "ssl_ca={ca}&ssl-mode=VERIFY_CA"),
    ],
)
def test_the_hosts_name_is_checked_where_asked(connect, tls_url, backend, strict, lenient):
    assert "localhost" in refusal(connect, tls_url(backend, strict, "localhost"))
    assert ask(connect(tls_url(backend, lenient, "localhost")), "SELECT 7") == 7


@on_servers
def test_a_server_without_tls_is_refused_where_tls_is_required(connect, private_server, backend):
    option, value = {"postgres": ("sslmode", "require"), "mysql": ("ssl-mode", "REQUIRED")}[backend]
    assert option in refusal(connect, f"{private_server(backend).url}?{option}={value}")


@on_servers
def test_a_server_out_of_reach_is_not_blamed_on_an_option(connect, proxy):
    proxy.refusing = True
    with pytest.raises(TransientError):
        connect(make_url(proxy.url).update_query_dict({"sslmode": "require"})).list_sessions()


@pytest.mark.skipif("postgres" not in SERVERS, reason="no postgres URL is set")
@pytest.mark.parametrize(("port", "pooled"), [(6543, True), (5432, False)])
def test_supabases_transaction_pooler_gets_no_prepared_statements(port, pooled):
    url = driver_url(f"postgresql://u:p@aws-0-eu-west-1.pooler.supabase.com:{port}/postgres")
    _, options = dialect_named("postgresql").engine_options(url, pgbouncer=False)
    assert (options.get("connect_args") == {"prepare_threshold": None}) == pooled


@pytest.mark.parametrize(
    ("rest", "named"),
    [
        ("chat.db?mode=ro", "mode"),
        ("chat.db?timeout=soon", "timeout"),
        ("file:chat.db?mode=fast&uri=true", "mode"),
    ],
)
def test_a_sqlite_option_that_cannot_be_honoured_is_named(
    connect, monkeypatch, tmp_path, rest, named
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat.db").touch()
    assert named in refusal(connect, f"sqlite:///{rest}")


def test_an_old_sqlite_is_refused(monkeypatch):
    engine = create_engine("sqlite://")
    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 35, 5))
    for source in ("sqlite://", engine):
        with pytest.raises(StorageError, match=r"SQLite 3\.36 or later; this Python has 3\.35\.5"):
            Repository(source)


def test_an_engine_on_an_aiosqlite_that_keeps_locks_is_refused(monkeypatch):
    engine = create_async_engine("sqlite+aiosqlite://")
    AsyncRepository(engine)
    monkeypatch.setattr("aiosqlite.__version__", "0.22.0")
    with pytest.raises(StorageError, match=r"aiosqlite 0\.22\.1 or later"):
        AsyncRepository(engine)
    AsyncRepository("sqlite://")


def test_a_bare_url_gets_into_a_server_that_insists_on_tls(connect, tls_url):
    url = tls_url("mysql", "")
    execute(url, "SET GLOBAL require_secure_transport = ON")
    try:
        assert ask(connect(url), IS_ENCRYPTED["mysql"])
    finally:
        execute(url, "SET GLOBAL require_secure_transport = OFF")
