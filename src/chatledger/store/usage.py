"""Reading the ledger exactly, and at a cost that does not grow with the number of calls.

One statement sums the totals of whole months and days, the entries that are not yet folded into
them, and the entries of a day that the span only cuts into. A reader that meets many entries that
are not folded folds them first, if it can do that without waiting for anybody.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Any, Literal, NamedTuple

from sqlalchemy import (
    BigInteger,
    FromClause,
    Select,
    Table,
    and_,
    bindparam,
    cast,
    func,
    literal_column,
    select,
    union_all,
)
from sqlalchemy.exc import DBAPIError

from chatledger.db.postgres import Citus
from chatledger.db.schema import (
    SPENT,
    forcing_index,
    load_cost,
    runs,
    spend,
    spend_totals,
    unescape,
)
from chatledger.db.scope import Scope, in_session, now_ms, owned
from chatledger.db.store import Store
from chatledger.errors import InvalidInputError, NotFoundError
from chatledger.models import Run, Usage, UsageTotal
from chatledger.models.messages import COST_PLACES, EXACT, Key, Owner, Text
from chatledger.store import ledger
from chatledger.store.conditions import Condition, starts_with
from chatledger.store.ledger import DAILY, DAY_MS, LAST_MS, MONTHLY, month_of
from chatledger.store.methods import BaseRepository, Moment, SessionRef, operation
from chatledger.store.retention import pragma
from chatledger.store.sessions import ZERO, find_session

Grouping = Literal["owner", "session", "run", "name", "model", "day"]

UNFOLDED = 200  # So many entries are read as they are.
FOLD_SIZE = 10_000  # Entries in one transaction.
_FOLD_WAIT_MS = 20  # For SQLite's one lock.
_LISTED_DAYS = 400
_END_DAY = LAST_MS // DAY_MS + 1
_GROUPS: dict[Grouping, tuple[str, ...]] = {
    "owner": ("owner",),
    "session": ("owner", "session_id"),
    "run": ("owner", "session_id", "run_id"),
    **{name: (name,) for name in ("name", "model", "day")},
}
_BY_DAY = {"entries": "spend_day", "unfolded": "spend_new"}  # The indexes.
_s = spend.c


class UsageMethods(BaseRepository):
    @operation
    def usage(
        self,
        session: SessionRef | None = None,
        *,
        by: Grouping | list[Grouping] = "owner",
        since: Moment | None = None,
        until: Moment | None = None,
        all_owners: bool = False,
        owner_prefix: Owner | None = None,
    ) -> list[UsageTotal]:
        """What was spent, a total for each owner, session, run, name, model or UTC day, or mix.

        A name is a run's, or the one given to `record_usage`. Calls outside any session or run have
        the id 0. A `session` that was purged or moved away can still be named by its id.

        `since` is inclusive and `until` exclusive, as aware datetimes or Unix milliseconds.
        `owner_prefix` covers every owner whose name starts with that text, and `all_owners` is the
        prefix "". An owner's view refuses both.
        """
        store = self._store
        if all_owners and owner_prefix is None:
            owner_prefix = ""
        if owner_prefix is not None:
            store.refuse_if_owner_view()
            if session:
                option = "all_owners" if all_owners else "owner_prefix"
                raise InvalidInputError(f"a session belongs to one owner; leave out `{option}`")
        names = [by] if isinstance(by, str) else by
        groups = tuple(dict.fromkeys(field for name in names for field in _GROUPS[name]))
        limits: Any = since or 0, LAST_MS + 1 if until is None else until
        start, end = (min(max(limit, 0), LAST_MS + 1) for limit in limits)
        by_entry = "session_id" in groups
        if not (session or by_entry):
            _fold_if_due(store, owner_prefix)

        def total(scope: Scope) -> list[UsageTotal]:
            if session:
                parts = [_Part("session", start, end, (_session_id(scope, session),))]
            elif by_entry:
                parts = [*_days("entries", start // DAY_MS, -(-end // DAY_MS), start, end)]
            else:
                parts = [*_parts(start, end, by_day="day" in groups)]
            return _totals(scope, groups, parts, owner_prefix)

        return store.read(total)

    @operation
    def record_usage(
        self,
        usage: Usage,
        *,
        model: Text,
        session: SessionRef | None = None,
        name: Text = "",
        key: Key | None = None,
        run: Run | None = None,
    ) -> None:
        """Count a call that left no message, such as a title's or an embedding's.

        `name` says what it was for, and is not encrypted. A `key` counts once in its session, or
        once among the calls without one. `run` gives the session, and the name if there is none.
        """
        store = self._store
        name, run_id = name or (run.name if run else ""), run.run_id if run else 0
        entry = ledger.call_entry(store.database.settings, usage, model, name, key, run_id)

        def record(scope: Scope) -> None:
            session_id = _session_id(scope, session) if session else run.session_id if run else 0
            if run and (run.owner, run.session_id) != (scope.owner, session_id):
                raise InvalidInputError("run: it belongs to another session")
            ledger.add_once(scope, [entry | {"session_id": session_id}])

        store.write(record)


def _session_id(scope: Scope, session: int | str) -> int:
    try:
        return int(find_session(scope, session, include_deleted=True).session_id)
    except NotFoundError:
        known = select(_s.session_id).where(in_session(spend, session)).limit(1)
        if isinstance(session, str) or not scope.scalars(known):
            raise
        return session


def add_usage(scope: Scope, listed: Sequence[Run]) -> None:
    """Fill in what each of these runs has spent, with its sub-agents."""
    for owner in {run.owner for run in listed}:
        view = replace(scope, owner=owner)
        own = {(run.session_id, run.run_id): run for run in listed if run.owner == owner}
        session_ids, run_ids = map(sorted, zip(*own, strict=True))
        # A child's id is higher than its parent's.
        children = view.execute(_CHILDREN, sessions=session_ids, lowest=min(run_ids))
        parents = {(session_id, child): parent for session_id, child, parent in children}
        spent: dict[tuple[int, int], list[Any]] = {}
        wanted = {"sessions": session_ids, "runs": run_ids + [child for _, child in parents]}
        for row in view.execute(_of_runs(scope.dialect.single_writer), **wanted):
            session_id, run_id = row[:2]
            while run_id:
                spent.setdefault((session_id, run_id), []).append(_sums(row, ()))
                run_id = parents.get((session_id, run_id), 0)
        for key in own.keys() & spent.keys():
            vars(own[key])["usage"] = _total(ledger.summed(spent[key], SPENT))


_CHILDREN = select(*runs.c["session_id", "run_id", "parent_id"]).where(
    owned(runs),
    runs.c.session_id.in_(bindparam("sessions")),
    runs.c.run_id > bindparam("lowest"),
    runs.c.parent_id.between(ZERO + 1, runs.c.run_id - 1),
)


@lru_cache
def _of_runs(in_slices: bool) -> Select[Any]:
    named = _s.session_id.in_(bindparam("sessions")), _s.run_id.in_(bindparam("runs"))
    query = _summing(spend, ("session_id", "run_id"), in_slices)
    return forcing_index(query.where(owned(spend), _s.run_id > ZERO, *named), spend, "spend_run")


class _Part(NamedTuple):
    """Some rows to sum. Entries lie from `start` to `end`. `named` are days, or a session's id."""

    kind: str
    start: int
    end: int
    named: tuple[int, ...] = ()
    how: Literal["listed", "onward", "within"] = "listed"


def _parts(start: int, end: int, by_day: bool) -> Iterator[_Part]:
    """Parts that hold each call from `start` to `end` once."""
    first, last = -(-start // DAY_MS), end // DAY_MS  # Whole days, up to but without the last.
    if first > last:
        yield _Part("entries", start, end, (last,))
        return
    if start < first * DAY_MS:
        yield _Part("entries", start, first * DAY_MS, (first - 1,))
    if end > last * DAY_MS:
        yield _Part("entries", last * DAY_MS, end, (last,))
    yield from _days("unfolded", first, last, first * DAY_MS, last * DAY_MS)
    months = first and month_of(min(month_of(first - 1) + 31, _END_DAY - 1))
    rest = last if last == _END_DAY else month_of(last)
    if by_day or not first <= months < rest:
        yield from _days("days", first, last)
    else:
        yield from (*_days("days", first, months), *_days("days", rest, last))
        yield from _days("months", months, rest)


def _days(kind: str, first: int, last: int, start: int = 0, end: int = 0) -> Iterator[_Part]:
    """Only named days lead an index to the owners. Few rows are dated after today."""
    stop = min(last, max(first, now_ms() // DAY_MS + 1))
    if stop - first > _LISTED_DAYS:
        yield _Part(kind, start, end, (first, last), "within")
        return
    if days := tuple(d for d in range(first, stop) if kind != "months" or d == month_of(d)):
        yield _Part(kind, start, end, days)
    if stop < last:
        yield _Part(kind, start, end, (stop, last), "onward")


def _totals(
    scope: Scope, groups: tuple[str, ...], parts: Sequence[_Part], prefix: str | None
) -> list[UsageTotal]:
    # With the owner in each part, Citus runs them all on the shard, where they see one moment.
    carried = ("owner",) if isinstance(scope.dialect, Citus) else ()
    shapes = tuple((part.kind, part.how) for part in parts)
    values: dict[str, Any] = {}
    for n, (_, start, end, named, _) in enumerate(parts):
        values |= {f"start{n}": start, f"end{n}": end, f"named{n}": named}
        values |= dict(zip((f"first{n}", f"last{n}"), named, strict=False))
    if not parts:
        return []
    query = _statement(groups, carried, shapes, prefix, scope.dialect.single_writer)
    found = sorted(scope.execute(query, **values), key=lambda row: row[: len(groups)])
    return [_total(sums) for row in found if (sums := _sums(row, groups))["calls"]]


@lru_cache(256)
def _statement(
    groups: tuple[str, ...],
    carried: tuple[str, ...],
    shapes: tuple[tuple[str, str], ...],
    prefix: str | None,
    in_slices: bool,
) -> Select[Any]:
    names = tuple(dict.fromkeys((*carried, *groups, *SPENT)))
    parts = (_rows(n, *shape, names, prefix) for n, shape in enumerate(shapes))
    return _summing(union_all(*parts).subquery(), groups, in_slices)


def _rows(n: int, kind: str, how: str, names: Sequence[str], prefix: str | None) -> Select[Any]:
    def given(name: str) -> Any:
        return bindparam(f"{name}{n}", type_=BigInteger, expanding=name == "named")

    table = spend_totals if kind in ("days", "months") else spend
    query, day = select(*table.c[*names]).where(_whose(table, prefix)), table.c.day
    if table is spend:
        query = query.where(_s.spent_at >= given("start"), _s.spent_at < given("end"))
    else:
        span: Any = literal_column(str(DAILY if kind == "days" else MONTHLY))
        query = query.where(table.c.span == span)
    if kind == "session":
        return query.where(_s.session_id == given("first"))
    if kind == "unfolded":
        query = query.where(_s.fold == ZERO)
    if how == "within":
        query = query.where(day + ZERO >= given("first"), day + ZERO < given("last"))
        return forcing_index(query, spend, "spend_fold") if kind == "unfolded" else query
    if how == "listed":
        query = query.where(day.in_(given("named")))
    else:
        query = query.where(day >= given("first"), day < given("last"))
    return forcing_index(query, table, _BY_DAY.get(kind, "spend_totals_day"))


def _whose(table: Table, prefix: str | None) -> Condition:
    return owned(table) if prefix is None else starts_with(table.c.owner, prefix)


def _summing(rows: FromClause, groups: Sequence[str], in_slices: bool) -> Select[Any]:
    """The groups and their sums, which SQLite keeps exact only `in_slices`.

    There each token count is summed in two halves, or an absurd one would overflow the sum for all,
    and a cost nine digits at a time.
    """
    sums = {name: rows.c[name] for name in SPENT}
    parts: dict[str, Any] = {**sums}
    if in_slices:
        for name in ledger.COUNTS:
            parts[name] = sums[name].op("&")(literal_column(str(2**32 - 1)))
            parts[f"{name}_high"] = sums[name].op(">>")(literal_column("32"))
        parts["cost"] = cast(sums["cost"], BigInteger)
        for start in range(0, COST_PLACES, 9):
            digits = func.substr(sums["cost"], start - COST_PLACES, 9)
            parts[f"cost_{start + 9}"] = cast(digits, BigInteger)
    by = [rows.c[name] for name in groups]
    return select(*by, *(func.sum(part).label(name) for name, part in parts.items())).group_by(*by)


def _sums(row: Any, groups: Sequence[str]) -> dict[str, Any]:
    found = row._asdict()
    sums = {name: found[name] for name in groups}
    for name in SPENT[:-1]:
        sums[name] = int(found[name] or 0) + (found.get(f"{name}_high") or 0) * 2**32
    slices = (EXACT.scaleb(found.get(f"cost_{n}") or 0, -n) for n in range(9, COST_PLACES + 1, 9))
    return sums | {"cost": reduce(EXACT.add, slices, Decimal(found["cost"] or 0))}


def _total(sums: dict[str, Any]) -> UsageTotal:
    sums["messages"] = sums.pop("calls")
    sums["cost"] = load_cost(f"{sums['cost']:f}") if sums["priced"] else None
    for name, read in ("day", ledger.to_date), ("model", unescape), ("name", unescape):
        if name in sums:
            sums[name] = read(sums[name])
    return UsageTotal.model_validate(sums)


# An absurd entry is never folded, or it could overflow a total.
_IS_DUE = and_(
    _s.fold == ZERO,
    *(_s[name] < literal_column(str(2**40)) for name in ledger.COUNTS),
    func.coalesce(_s.cost + ZERO, ZERO) < literal_column("1000000"),
)


@lru_cache(256)
def _due(prefix: str | None) -> Select[Any]:
    query = select(*spend.primary_key).where(_whose(spend, prefix), _IS_DUE)
    return forcing_index(query, spend, "spend_fold")


def _fold_if_due(store: Store, prefix: str | None) -> None:
    due = _due(prefix)
    if store.joined or not store.read(Scope.scalars, due.offset(UNFOLDED).limit(1)):
        return
    views = [store]
    if prefix is not None and isinstance(store.database.dialect, Citus):  # It locks by the shard.
        owners = store.read(Scope.scalars, due.with_only_columns(_s.owner).distinct())
        views, due = [replace(store, owner=owner) for owner in owners], _due(None)
    for view in views:
        while view.scan(_try_to_fold, due) >= FOLD_SIZE:  # A planner may run the limit again.
            pass


def _try_to_fold(scope: Scope, due: Select[Any]) -> int:
    """A replica, a user who may only read, or a lock in the way makes the answer no less right."""
    with ExitStack() as stack:
        if scope.dialect.single_writer:
            stack.enter_context(pragma(scope, "busy_timeout", _FOLD_WAIT_MS))
        try:
            scope.dialect.join(scope.connection)
            count = _fold(scope, due)
            scope.connection.commit()
        except DBAPIError:
            scope.connection.rollback()
            return 0
    return count


def _fold(scope: Scope, due: Select[Any]) -> int:
    """Mark entries with a number of this fold's own, and add those to the totals."""
    in_order = due.order_by(_s.fold, _s.owner, _s.day)  # So each fold touches few totals.
    free = in_order.limit(FOLD_SIZE).with_for_update(skip_locked=True).subquery()
    number = secrets.randbits(62) + 1
    mark = spend.update().where(*(column == free.c[column.name] for column in spend.primary_key))
    mine = [owned(spend)] if isinstance(scope.dialect, Citus) else []
    count = scope.execute(mark.where(*mine).values(fold=number)).rowcount
    groups = "owner", "day", "model", "name"
    query = _summing(spend, groups, scope.dialect.single_writer).where(_s.fold == number, *mine)
    found = scope.execute(forcing_index(query, spend, "spend_fold")).all()
    ledger.add_to_totals(scope, [_sums(row, groups) for row in found])
    return count
