"""Which objects in the store are this database's own, so that it may delete them.

A copy of a database has all of its rows, so no row can say that. Instead each object's token bears
two marks of the database that uploaded it, made from what a copy does not inherit. Both include how
the tables came to be, which a dump does not carry. A copy of a server's disk does, so one mark adds
the address by which the server was reached, and the other which running server it was.

Either mark is enough. The first outlasts a restart or a failover, the second holds through any
pooler, and a cloned server has neither. `media_claims` lists further marks under these two.
"""

import hashlib
import os
import re
import secrets
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import URL, select, text

from chatledger.db.schema import media_claims
from chatledger.db.scope import Scope

_SEED = "seed"  # The holder of a random mark, which tells a new database from an earlier one.
_UNMARKED = "unmarked"  # The mark of all that release 0.2.0 uploaded.
_c = media_claims.c


class Claims(NamedTuple):
    address: str
    server: str
    claimed: frozenset[str]

    def new_token(self) -> str:
        return f"{self.address}-{self.server}-{secrets.token_hex(5)}"

    def cover(self, token: str) -> bool:
        return f"-{self.server}-" in token or mark_of(token) in (self.address, *self.claimed)


def mark_of(token: str) -> str:
    return token.partition("-")[0] if "-" in token else _UNMARKED


def read_claims(scope: Scope) -> Claims:
    """Asked anew for each job, since the same connection may lead to another server by then."""
    rows = scope.execute(select(_c.holder, _c.mark).where(_c.owner == "")).all()
    seed = sorted(mark for holder, mark in rows if holder == _SEED)
    name = scope.connection.dialect.name
    origin, *places = {"sqlite": _sqlite, "postgresql": _postgres}.get(name, _mysql)(scope)
    address, server = (
        hashlib.sha256(repr((seed, origin, place)).encode()).hexdigest()[:10] for place in places
    )
    return Claims(address, server, frozenset(m for held, m in rows if held in (address, server)))


def add_claims(scope: Scope, claims: Claims, marks: Collection[str]) -> None:
    """Make these marks this database's own, by any address now and by this one for good."""
    holders = sorted({claims.address, claims.server})
    rows = [{"owner": "", "holder": h, "mark": mark} for h in holders for mark in sorted(marks)]
    scope.execute_each(scope.dialect.upsert(media_claims), rows)


_SQLITE = text("SELECT file FROM pragma_database_list WHERE name = :schema")
_POSTGRES = text(
    "SELECT concat_ws(' ', datname, oid, CAST(to_regclass(:name) AS OID)),"
    " concat(extract(epoch FROM pg_postmaster_start_time())),"
    " has_function_privilege('pg_control_system()', 'execute')"
    " FROM pg_database WHERE datname = current_database()"
)
_CLUSTER = text("SELECT concat(system_identifier) FROM pg_control_system()")
_MYSQL = text(
    "SELECT concat_ws(' ', table_schema, unix_timestamp(create_time)),"
    " concat_ws(' ', @@hostname, @@port, @@datadir) FROM information_schema.tables"
    " WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name"
)
_LOCAL = re.compile(r"|localhost|::1|127\..*|/.*")


def _sqlite(scope: Scope) -> tuple[str, str, str]:
    path = origin = scope.execute(_SQLITE, schema=scope.schema or "main").scalar_one()
    with suppress(FileNotFoundError):  # It is in memory.
        if path:  # Containers give the same path to different files.
            file = Path(path).stat()
            # A device's number may change at each start, where the file system's id does not.
            disk = os.statvfs(path).f_fsid if hasattr(os, "statvfs") else file.st_dev
            origin = f"{Path(path).resolve()} {disk} {file.st_ino}"
    return origin, "", ""


def _postgres(scope: Scope) -> tuple[str, str, str]:
    origin, started, may_ask = scope.execute(_POSTGRES, name=scope.quoted(media_claims.name)).one()
    cluster = scope.scalars(_CLUSTER) if may_ask else []
    return f"{origin} {cluster}", _address(scope.connection.engine.url), started


def _mysql(scope: Scope) -> tuple[str, str, str]:
    origin, server = scope.execute(_MYSQL, schema=scope.schema, name=media_claims.name).one()
    return origin, _address(scope.connection.engine.url), server


def _address(url: URL) -> str:
    host = str(url.query.get("host") or url.query.get("unix_socket") or url.host or "")
    machine = socket.gethostname() if _LOCAL.fullmatch(host) else ""
    project = (url.username or "").partition(".")[2]  # A shared pooler routes by `user.project`.
    return f"{machine} {host} {url.query.get('port') or url.port} {project}"
