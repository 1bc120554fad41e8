"""Summing the messages' token counts and costs, exactly."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from functools import reduce
from typing import Any, Literal

from sqlalchemy import BigInteger, cast, func, literal_column, select, text

from chatledger.db.schema import HAS_USAGE, load_cost, messages
from chatledger.db.scope import Scope, owned
from chatledger.errors import InvalidInputError
from chatledger.models import UsageTotal
from chatledger.models.messages import COST_PLACES, EXACT, TOKEN_COUNTS, Owner
from chatledger.store.conditions import Condition, starts_with
from chatledger.store.methods import BaseRepository, Moment, SessionRef, operation
from chatledger.store.sessions import find_session
from chatledger.store.sidebar import owners_with

Grouping = Literal["owner", "session", "model", "day"]

_c = messages.c
_OWNERS = 500  # In one statement.
_GROUPS: dict[Grouping, dict[str, Any]] = {
    "owner": {"owner": _c.owner},
    "session": {"owner": _c.owner, "session_id": _c.session_id},
    "model": {"model": _c.model},
    "day": {"day": _c.created_at - _c.created_at % literal_column("86400000")},
}

# Each token count in two halves, or an absurd one in a file would overflow SQLite's sum for all.
_HALVES = (">>", "32"), ("&", str(2**32 - 1))
_COUNTS = (
    func.count(),
    func.count(_c.cost),
    *(func.sum(_c[name].op(op)(literal_column(n))) for name in TOKEN_COUNTS for op, n in _HALVES),
)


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
        """Tokens spent, a total for each owner, session, model or UTC day, or each mix of them.

        `since` is inclusive and `until` exclusive, as aware datetimes or Unix milliseconds.
        Compacted and soft-deleted messages count; a fork's copies do not. `owner_prefix` covers
        every owner whose name starts with that text, and `all_owners` is the prefix "". An owner's
        view refuses both.
        """
        if all_owners and owner_prefix is None:
            owner_prefix = ""
        if owner_prefix is not None:
            self._store.refuse_if_owner_view()
            if session:
                option = "all_owners" if all_owners else "owner_prefix"
                raise InvalidInputError(f"a session belongs to one owner; leave out `{option}`")

        names = [by] if isinstance(by, str) else by
        groups = {field: value for name in names for field, value in _GROUPS[name].items()}

        def total(scope: Scope) -> list[UsageTotal]:
            slices = _cost_slices(scope)
            query = select(*groups.values(), *_COUNTS, *slices.values()).group_by(*groups.values())
            query = query.where(~_c.inherited, text(HAS_USAGE))
            if since is not None:
                query = query.where(_c.created_at >= since)
            if until is not None:
                query = query.where(_c.created_at < until)
            if session:
                session_id = find_session(scope, session, include_deleted=True).session_id
                query = query.where(_c.session_id == session_id)
            found: dict[Any, list[Any]] = defaultdict(list)
            for of_owners in _owners(scope, owner_prefix, by_name=since is not None):
                for row in scope.execute(query.where(of_owners)):
                    found[row[: len(groups)]].append(row[len(groups) :])
            return [
                _total(dict(zip(groups, group, strict=True)), rows, slices)
                for group, rows in sorted(found.items())
            ]

        return self._store.read(total)


def _total(fields: dict[str, Any], rows: list[Any], slices: Iterable[int]) -> UsageTotal:
    """A group's total, from rows of `_COUNTS` and the cost's slices."""
    sums = (reduce(EXACT.add, filter(None, each), Decimal(0)) for each in zip(*rows, strict=True))
    fields["messages"], fields["priced"] = int(next(sums)), int(next(sums))
    for name in TOKEN_COUNTS:
        fields[name] = (int(next(sums)) << 32) + int(next(sums))
    if fields["priced"]:
        amounts = (EXACT.scaleb(next(sums), -places) for places in slices)
        fields["cost"] = load_cost(f"{reduce(EXACT.add, amounts):f}")
    if "day" in fields:
        day = date(1970, 1, 1).toordinal() + fields["day"] // 86400000
        fields["day"] = date.fromordinal(min(day, date.max.toordinal()))
    return UsageTotal.model_validate(fields)


def _owners(scope: Scope, prefix: str | None, *, by_name: bool) -> list[Condition]:
    """Conditions that together cover the owners. Only by name does the index lead to a time."""
    if prefix is None or not by_name:
        return [owned(messages) if prefix is None else starts_with(_c.owner, prefix)]
    names = owners_with(scope, prefix)
    return [_c.owner.in_(names[n : n + _OWNERS]) for n in range(0, len(names) or 1, _OWNERS)]


def _cost_slices(scope: Scope) -> dict[int, Any]:
    """Sums that add up to the exact cost, by the decimal place that each ends at."""
    if scope.connection.dialect.name != "sqlite":
        return {0: func.sum(_c.cost)}
    slices = {0: func.sum(cast(_c.cost, BigInteger))}
    for start in range(0, COST_PLACES, 9):
        digits = func.substr(_c.cost, start - COST_PLACES, 9)
        slices[start + 9] = func.sum(cast(digits, BigInteger))
    return slices
