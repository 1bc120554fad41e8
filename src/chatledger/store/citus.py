"""Spreading the tables over a Citus cluster, by owner."""

from typing import Annotated

from pydantic import Field
from sqlalchemy import text

from chatledger.db.engines import has_citus
from chatledger.db.schema import keys, media_claims, metadata, search_terms, sessions
from chatledger.db.scope import Scope
from chatledger.errors import InvalidInputError
from chatledger.store.methods import BaseRepository, operation

_SHARED = keys.name, media_claims.name  # Every owner looks into these.
_IS_DISTRIBUTED = text(
    "SELECT 1 FROM pg_dist_partition WHERE logicalrelid = to_regclass(:name)"
    " AND (partmethod = 'h' OR repmodel = 't')"  # Sharded, or copied to every worker.
)
_DISTRIBUTE = text(
    "SELECT create_distributed_table(to_regclass(:name), 'owner',"
    " colocate_with => :beside, shard_count => :shards)"
)
_REPLICATE = text("SELECT create_reference_table(to_regclass(:name))")
_DROP_LOCAL_ROWS = text("SELECT truncate_local_data_after_distributing_table(to_regclass(:name))")


class CitusMethods(BaseRepository):
    @operation
    def distribute(
        self, *, shard_count: Annotated[int, Field(ge=1, le=64_000)] | None = None
    ) -> None:
        """Distribute the tables by owner, so that each per-owner call goes to one shard.

        Works on a new or a filled database; writes wait while rows are copied. Running it again
        changes nothing. `shard_count` defaults to the cluster's own setting.
        """
        self._store.refuse_if_owner_view()
        self._store.write(_distribute, shard_count)


def follow_sessions(scope: Scope) -> None:
    """Distribute a table that was made after the others were."""
    if has_citus(scope) and _is_distributed(scope, sessions.name):
        _distribute(scope, None)


def _distribute(scope: Scope, shard_count: int | None) -> None:
    if not has_citus(scope):
        raise InvalidInputError("distributing needs PostgreSQL after `CREATE EXTENSION citus`")
    with scope.dialect.migration_lock(scope):
        local = [
            table.name
            # The sessions first, since the others are placed beside them.
            for table in dict.fromkeys([sessions, *metadata.sorted_tables, search_terms])
            if scope.has_table(table.name) and not _is_distributed(scope, table.name)
        ]
        # One connection to each worker, so that the foreign key can see both tables' shards.
        scope.connection.exec_driver_sql("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
        for name in local:
            leads = name == sessions.name
            scope.execute(
                _REPLICATE if name in _SHARED else _DISTRIBUTE,
                name=scope.quoted(name),
                beside="default" if leads else scope.quoted(sessions.name),
                shards=shard_count if leads else None,
            )
        for name in local:
            scope.execute(_DROP_LOCAL_ROWS, name=scope.quoted(name))


def _is_distributed(scope: Scope, name: str) -> bool:
    return bool(scope.execute(_IS_DISTRIBUTED, name=scope.quoted(name)).first())
