"""Paging by sort key. A cursor is the key of the last item, as text that is safe in a URL.

Which message rows a statement means. Each state is defined here and nowhere else.
"""

import re
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    ScalarSelect,
    and_,
    bindparam,
    case,
    exists,
    or_,
    select,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from chatledger.db.schema import messages, sessions
from chatledger.db.scope import in_session
from chatledger.errors import InvalidInputError
from chatledger.models.messages import MAX_INT64
from chatledger.store.sessions import ZERO, is_session

_FOREIGN = "cursor: not one that this call returned"


class Unplanned(FunctionElement[int]):
    """A number that PostgreSQL plans without, so that one plan serves every value."""

    inherit_cache = True


@compiles(Unplanned)
def _hide_from_planner(element: Unplanned, compiler: SQLCompiler, **options: Any) -> str:
    value = compiler.process(element.clauses, **options)
    return f"(SELECT {value})" if compiler.dialect.name == "postgresql" else value


# A LIMIT of the parameter `size`. Where PostgreSQL sees a limit above the usual number of rows, it
# plans to read them all and sort, however many there are this time. An unknown one reads in order.
PAGE_SIZE = Unplanned(bindparam("size", type_=BigInteger))


def cursor_codec(
    across_owners: bool,
) -> tuple[Callable[[str, int], tuple[Any, ...]], Callable[..., str]]:
    """How to read a cursor of so many numbers, and how to write one from numbers and an owner.

    Across owners, who may have the same ids, the owner is the last part of the key.
    """
    if across_owners:
        return _read_owned, _write_owned
    return read_cursor, lambda *key: write_cursor(*key[:-1])


def write_cursor(*numbers: int) -> str:
    return "-".join(f"{number:x}" for number in numbers)


def read_cursor(cursor: str, size: int) -> tuple[int, ...]:
    if re.fullmatch("-".join(["[0-9a-f]{1,16}"] * size), cursor):
        numbers = tuple(int(number, 16) for number in cursor.split("-"))
        if max(numbers) <= MAX_INT64:
            return numbers
    raise InvalidInputError(_FOREIGN)


def _write_owned(*key: Any) -> str:
    return f"{write_cursor(*key[:-1])}.{key[-1].encode().hex()}"


def _read_owned(cursor: str, size: int) -> tuple[Any, ...]:
    with suppress(ValueError):
        numbers, name = cursor.split(".")
        if "\0" not in (owner := bytes.fromhex(name).decode()):
            return *read_cursor(numbers, size), owner
    raise InvalidInputError(_FOREIGN)


def precedes(left: Sequence[Any], right: Sequence[Any]) -> ColumnElement[bool]:
    """`left < right` as rows, spelled so that every database can seek an index with it."""
    first: ColumnElement[bool] = left[0] < right[0]
    if len(left) == 1:
        return first
    return and_(left[0] <= right[0], or_(first, precedes(left[1:], right[1:])))


def starts_with(name: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
    """A prefix of an exact name as a range, which is no pattern and which an index serves."""
    if not (stem := prefix.rstrip(chr(sys.maxunicode))):
        return name >= prefix
    following = "\ue000" if stem[-1] == "\ud7ff" else chr(ord(stem[-1]) + 1)  # No surrogate.
    return and_(name >= prefix, name < stem[:-1] + following)


Condition = ColumnElement[bool]
Place = tuple[int, int]  # A row's position and tiebreak.

_c = messages.c
ORDER = _c.position, _c.tiebreak
NEWEST_FIRST = _c.position.desc(), _c.tiebreak.desc()

# Adding 0 keeps the planner on the primary key, which has the rows in order.
VISIBLE = _c.deleted_at + ZERO == ZERO
ON_LINE = _c.line == ZERO
ARCHIVED = _c.compacted_at + ZERO > ZERO
UNARCHIVED = _c.compacted_at + ZERO == ZERO
# These two have an index, which leads to their rows without passing any other.
ACTIVE = and_(_c.deleted_at == ZERO, _c.compacted_at == ZERO)
DELETED = _c.deleted_at > ZERO
ROLE = case((_c.is_summary, "system"), else_=_c.role)  # As a search sees it.
HAS_ROLE = ROLE.in_(bindparam("roles"))


def of_session(session_id: Any) -> Condition:
    return in_session(messages, session_id)


def live_session_id(by_key: bool, session: int | str | None = None) -> ScalarSelect[Any]:
    """The id of the session that `session`, or that parameter, names, unless it is deleted."""
    query = select(sessions.c.session_id).where(is_session(by_key))
    return (query.params(session=session) if session else query).scalar_subquery()


def in_live_session(by_key: bool) -> Condition:
    return of_session(live_session_id(by_key))


def is_message(session_id: Any, message_id: Any) -> Condition:
    return and_(of_session(session_id), _c.message_id == message_id)


def among(ids: Collection[int], column: ColumnElement[int] = _c.message_id) -> Condition:
    """PostgreSQL takes any session for short, and may walk it in place of a lookup for each id.

    The bounds keep such a walk to the ids' own stretch.
    """
    return and_(column.in_(ids), column.between(min(ids, default=0), max(ids, default=0)))


def session_has(which: Condition) -> Condition:
    """The sessions that have such a message."""
    return exists().where(of_session(sessions.c.session_id), _c.owner == sessions.c.owner, which)


def ahead_of(place: Place) -> Condition:
    return precedes(ORDER, place)


def after(place: Place) -> Condition:
    return precedes(place, ORDER)


def deleted_by(moment: int) -> Condition:
    return and_(DELETED, _c.deleted_at <= moment)
