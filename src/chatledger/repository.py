"""The synchronous repository."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, TypeAdapter
from sqlalchemy import URL, Connection, Engine

from chatledger.db import migrating
from chatledger.db.scope import MAX_APPEND_BYTES, MAX_APPEND_MESSAGES, Price, Settings
from chatledger.db.store import Database, Store
from chatledger.errors import InvalidInputError
from chatledger.models import Embedder
from chatledger.models.messages import checked
from chatledger.store.appending import AppendMethods
from chatledger.store.citus import CitusMethods, follow_sessions
from chatledger.store.compaction import CompactionMethods
from chatledger.store.context import ContextMethods
from chatledger.store.copies import CopyMethods
from chatledger.store.encryption import EncryptionMethods
from chatledger.store.following import FollowMethods
from chatledger.store.index import IndexMethods
from chatledger.store.live_runs import LiveRunMethods
from chatledger.store.media import MediaMethods
from chatledger.store.messages import MessageMethods
from chatledger.store.methods import Awaited, operation
from chatledger.store.recall import RecallMethods
from chatledger.store.redaction import RedactionMethods
from chatledger.store.retention import RetentionMethods
from chatledger.store.runs import RunMethods
from chatledger.store.search import SearchMethods
from chatledger.store.sessions import SessionMethods
from chatledger.store.sidebar import SidebarMethods
from chatledger.store.state import StateMethods
from chatledger.store.streams import StreamMethods
from chatledger.store.turns import TurnMethods
from chatledger.store.uploads import UploadMethods
from chatledger.store.usage import UsageMethods
from chatledger.store.variants import VariantMethods
from chatledger.transfer.exporting import ExportMethods
from chatledger.transfer.importing import ImportMethods

if TYPE_CHECKING:
    from obstore.store import ObjectStore
    from opentelemetry.trace import TracerProvider
    from sqlalchemy.orm import Session, scoped_session


_SCHEMA = TypeAdapter[str | None](
    Annotated[str, Field(strict=True, max_length=63, pattern=r"^[^%\x00]*$")] | None
)


class Methods(
    SessionMethods,
    SidebarMethods,
    AppendMethods,
    StreamMethods,
    FollowMethods,
    LiveRunMethods,
    RunMethods,
    MessageMethods,
    TurnMethods,
    RedactionMethods,
    MediaMethods,
    UploadMethods,
    VariantMethods,
    CopyMethods,
    StateMethods,
    ContextMethods,
    CompactionMethods,
    SearchMethods,
    RecallMethods,
    IndexMethods,
    UsageMethods,
    RetentionMethods,
    EncryptionMethods,
    CitusMethods,
    ImportMethods,
    ExportMethods,
):
    """What the sync and the async repository have in common."""

    @operation
    def upgrade(self) -> None:
        """Create the tables, or bring them to this release's revision.

        It is safe to run in several processes at once.
        """
        if not self._store.alter(migrating.is_current):
            self._store.alter(migrating.upgrade)
        self._store.alter(follow_sessions)  # Also after an upgrade that was killed, or Alembic's.

    def _open(
        self,
        source: object,
        schema: str | None,
        pgbouncer: bool,
        tracing: object,
        settings: Settings,
    ) -> None:
        if tracing is not False:
            try:
                from chatledger.tracing import spans
            except ImportError:
                raise InvalidInputError(
                    "tracing needs chatledger's `opentelemetry` extra"
                ) from None
            self._trace = spans(tracing)
        schema = checked(_SCHEMA, schema, "schema")
        self._store = Store(Database(source, schema, pgbouncer, isinstance(self, Awaited)))
        self._store.database.settings = settings

    def _close(self) -> None:
        if not self._is_view:
            self._store.database.close()

    def _transaction(self) -> AbstractContextManager[Self]:
        @contextmanager
        def block(store: Store) -> Iterator[Self]:
            with store.transaction() as joined:
                yield self._view(joined)

        if self._trace is None:
            return block(self._store)
        return self._trace("transaction", self._store, None, block)  # type: ignore[no-any-return]


class Repository(Methods):
    """Conversations in a database, given by URL or as the host's own engine. Thread-safe.

    `schema` puts the tables in a PostgreSQL schema or another MariaDB database. `pgbouncer` suits
    a URL that leads to a pooler in transaction mode. `price` gives the cost of a reply that came
    without one. `tracing` gives each call an OpenTelemetry span, from the global provider if True.

    `media` keeps large media once, outside the messages: in the "database", or in an object store
    given by URL or as an obstore store. `keys` switches encryption on: the first of these 32-byte
    keys writes, and any reads. `embedder` lets `recall` rank by meaning. The two limits bound
    what one call writes.
    """

    def __init__(
        self,
        database: str | URL | Engine,
        *,
        schema: str | None = None,
        pgbouncer: bool = False,
        price: Price | None = None,
        media: "str | ObjectStore | None" = None,
        keys: Sequence[bytes] | None = None,
        embedder: Embedder | None = None,
        max_append_messages: int = MAX_APPEND_MESSAGES,
        max_append_bytes: int = MAX_APPEND_BYTES,
        tracing: "bool | TracerProvider" = False,
    ) -> None:
        settings = Settings.of(price, media, keys, max_append_messages, max_append_bytes, embedder)
        self._open(database, schema, pgbouncer, tracing, settings)

    def close(self) -> None:
        """Close the connections that this repository opened. A host's engine is left alone.

        A later call, or a follower that is still running, opens new ones.
        """
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def using(self, connection: "Connection | Session | scoped_session[Any]") -> Self:
        """A view that works in the host's transaction and never commits it."""
        return self._joining(connection)

    def transaction(self) -> AbstractContextManager[Self]:
        """A view whose calls are committed together when the block ends without an error."""
        return self._transaction()
