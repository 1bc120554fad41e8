"""Throwaway databases, and the big ones that sections share."""

import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, NullPool, create_engine, make_url, select

from benchmarks.conversation import conversation
from chatledger import Repository, metadata

SQLITE, POSTGRES, MARIADB = "SQLite", "PostgreSQL", "MariaDB"
# Short messages keep indexing a million of them within minutes, and only favour a scan.
FILLER_SESSION, FILLER_BYTES = 500, 60
FILLER = (
    f"The table is filled with copies of one session of {FILLER_SESSION} messages of about"
    f" {FILLER_BYTES} bytes."
)
_FORCE = " WITH (FORCE)"
_DRIVERS = {
    "sqlite": ("pysqlite", "aiosqlite"),
    "postgresql": ("psycopg", "asyncpg"),
    "mysql": ("pymysql", "aiomysql"),
    "mariadb": ("pymysql", "aiomysql"),
}


@dataclass
class Lab:
    """Where a run keeps its databases, and how big it is."""

    folder: Path
    servers: dict[str, str]
    backends: list[str]  # Those that every section runs on.
    quick: bool
    _kept: ExitStack = field(default_factory=ExitStack)
    _drops: list[tuple[URL, str]] = field(default_factory=list)
    _emptied: list[str] = field(default_factory=list)
    _crowded: dict[str, URL] = field(default_factory=dict)

    @property
    def million(self) -> int:
        return self.pick(1_000_000, quick=10_000)

    def pick(self, full: Any, *, quick: Any) -> Any:
        return quick if self.quick else full

    @contextmanager
    def database(self, backend: str) -> Iterator[URL]:
        """An empty database; its URL names no driver."""
        name = f"chatledger_bench_{uuid.uuid4().hex[:12]}"
        if backend == SQLITE:
            yield URL.create("sqlite", database=str(self.folder / f"{name}.db"))
            for file in self.folder.glob(f"{name}.db*"):
                file.unlink()
            return
        server = make_url(self.servers[backend])
        if backend == POSTGRES and self._emptied:
            name = self._emptied.pop()
        else:
            query(server, f"CREATE DATABASE {name}")
            self._drops.append((server, f"DROP DATABASE {name}" + _FORCE * (backend == POSTGRES)))
        url = server.set(drivername=server.get_backend_name(), database=name)
        yield url
        # Dropping a PostgreSQL database forces a checkpoint, so that waits for the end of the run.
        if backend == POSTGRES:
            query(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            self._emptied.append(name)

    def close(self) -> None:
        """Drop every database that was made on a server."""
        with ThreadPoolExecutor(16) as pool:
            try:
                self._kept.close()
            finally:
                list(pool.map(lambda drop: query(*drop), self._drops))

    @contextmanager
    def repository(self, backend: str) -> Iterator[tuple[Repository, URL]]:
        with self.database(backend) as url, Repository(url) as repo:
            repo.upgrade()
            yield repo, url

    def crowded(self, backends: Sequence[str]) -> dict[str, URL]:
        """Databases of a million messages, filled side by side and kept until the run ends."""
        new = {
            backend: self._kept.enter_context(self.database(backend))
            for backend in backends
            if backend not in self._crowded
        }
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda url: crowd(url, self.million), new.values()))
        self._crowded |= new
        return {backend: self._crowded[backend] for backend in backends}


def with_driver(url: URL, is_async: bool = False) -> URL:
    """`url` with the driver that chatledger would choose."""
    backend = url.get_backend_name()
    return url.set(drivername=f"{backend}+{_DRIVERS[backend][is_async]}")


@contextmanager
def connect(url: URL) -> Iterator[Connection]:
    engine = create_engine(with_driver(url), poolclass=NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        yield connection


def query(url: URL, sql: str) -> Sequence[Any]:
    with connect(url) as connection:
        result = connection.exec_driver_sql(sql)
        return result.all() if result.returns_rows else []


def settle(url: URL) -> None:
    """Do now the upkeep that a server would do by itself some time after a bulk load."""
    if url.get_backend_name() == "postgresql":
        query(url, "VACUUM ANALYZE")
    elif url.get_backend_name() != "sqlite":
        for (table,) in query(url, "SHOW TABLES"):
            query(url, f"ANALYZE TABLE {table}")


def fill(repo: Repository, key: str, count: int) -> None:
    """Make a session of `count` messages."""
    repo.create_session(key=key)
    batch = conversation(min(count, 1000))
    for start in range(0, count, len(batch)):
        repo.append(key, *batch[: count - start])


def crowd(url: URL, count: int) -> None:
    """Fill an empty database with `count` messages, as `FILLER` says."""
    with Repository(url) as repo:
        repo.upgrade()
        first = repo.create_session().session_id
        repo.append(first, *conversation(FILLER_SESSION, FILLER_BYTES))
    done, wanted = 1, count // FILLER_SESSION
    with connect(url) as connection:
        while more := min(done, wanted - done):
            for table in (metadata.tables[f"chatledger_{t}"] for t in ("sessions", "messages")):
                copies = (c + done if c.name == "session_id" else c for c in table.c)
                some = select(*copies).where(table.c.session_id < first + more)
                connection.execute(table.insert().from_select(table.c.keys(), some))
            done += more
    settle(url)
