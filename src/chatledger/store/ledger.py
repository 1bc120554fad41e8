"""Writing the ledger: an entry for each call to a model, in the transaction that stores its reply.

An entry holds no text, and nothing refers to it, so it outlives its message and its session. It is
only ever inserted by an append, which therefore waits for nobody. usage.py later folds entries into
totals by day and by month, and whatever changes a folded entry takes it out of those again.
"""

import secrets
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from decimal import Decimal
from functools import cache
from hashlib import sha256
from itertools import chain, groupby, islice, repeat
from operator import itemgetter
from typing import Any

from pydantic_core import to_json
from sqlalchemy import ColumnElement, Insert, bindparam, func, select
from sqlalchemy.dialects import mysql, postgresql, sqlite

from chatledger.context import estimate_tokens
from chatledger.db.schema import (
    SPENT,
    Columns,
    dump_cost,
    escape,
    forcing_index,
    messages,
    receipts,
    runs,
    sessions,
    spend,
    spend_totals,
)
from chatledger.db.scope import Scope, Settings, in_chunks, in_session, now_ms, owned
from chatledger.errors import ChatLedgerWarning
from chatledger.models import ChatMessage, Message, Usage
from chatledger.models.messages import EXACT, MAX_INT64, MAX_KEY_LENGTH, has_usage
from chatledger.store import rows
from chatledger.store.conditions import (
    ACTIVE,
    NEWEST_FIRST,
    VISIBLE,
    Condition,
    Place,
    ahead_of,
    of_session,
    precedes,
)
from chatledger.store.sessions import current_read

Entry = dict[str, Any]  # A row of `spend`, without its owner.
Said = Sequence[Message]  # What one response decodes to.

DAY_MS = 86_400_000
LAST_MS = 253_402_300_799_999  # Of the year 9999.
DAILY, MONTHLY = 0, 1  # The spans of totals.
COUNTS = SPENT[3:-1]
PAGE_SIZE = 1000
_EPOCH = date(1970, 1, 1).toordinal()
_LARGEST: dict[str, Any] = dict.fromkeys(SPENT, MAX_INT64) | {"cost": Decimal(10**12 - 1)}
_BLANK: Entry = dict.fromkeys(spend.c.keys(), 0) | {"model": "", "name": "", "cost": None}
_KEY = itemgetter("session_id", "entry_id")
_RECENT, _FURTHER = 4, 200  # Messages that an estimate reads at first, and then at a time.
_LONGEST_PROMPT = 2**20  # Tokens. An estimate reads no further back than a model could.
_s, _c, _r = spend.c, messages.c, receipts.c
_NOBODYS = _r.owner == ""


def add_costs(settings: Settings, drafts: Iterable[Message]) -> None:
    """Price the drafts that have tokens and no cost. A failure must not lose a paid reply."""
    if not settings.price:
        return
    for draft in drafts:
        if draft.total_tokens and draft.cost is None and not draft.inherited:
            try:
                draft.cost = settings.price(draft.model_copy())
            except Exception as error:
                problem = f"`price` failed ({type(error).__name__}); the reply is stored unpriced"
                warnings.warn(problem, ChatLedgerWarning, stacklevel=1)


def digest(*values: object) -> int:
    return int.from_bytes(sha256(to_json(values)).digest()[:8]) >> 1


def entry_for(reply: Message, name: str = "", *, estimated: bool = False) -> Entry:
    """Its id is random, since a purge frees a message's. Only what 0.2.0 counted has that one."""
    fields, spent_at = vars(reply), min(reply.created_at, LAST_MS)
    if reply.breakdown and reply.breakdown.other_models:  # Their cost is in the reply's already.
        others = (o.model_dump(include={*COUNTS}) for o in reply.breakdown.other_models)
        fields = summed([fields, *(vars(Usage(**other)) for other in others)], (*COUNTS, "cost"))
    return {
        "session_id": reply.session_id,
        "entry_id": secrets.randbits(63),
        "run_id": reply.run_id,
        "spent_at": spent_at,
        "day": spent_at // DAY_MS,
        "model": escape(reply.model)[:MAX_KEY_LENGTH],
        "name": escape(name)[:MAX_KEY_LENGTH],
        "calls": 1,
        "priced": int(reply.cost is not None),
        "estimated": int(estimated),
        **{count: fields[count] for count in COUNTS},
        "cost": reply.cost,
        "fold": 0,
    }


def as_columns(owner: str, entries: Sequence[Entry]) -> Columns:
    columns: Columns = {name: [entry[name] for entry in entries] for name in entries[0]}
    return columns | {"owner": [owner] * len(entries), "cost": [*map(dump_cost, columns["cost"])]}


def calls_in(new: Sequence[Message]) -> Iterator[Message]:
    """Each message with counts and each reply without. Adjacent replies may be one response."""
    for is_reply, group in groupby(new, lambda m: m.role == "assistant" and not m.is_summary):
        own = [message for message in group if not message.inherited]
        yield from [m for m in own if has_usage(vars(m))] or own[-1:] * is_reply


def needs_estimate(reply: Message) -> bool:
    return reply.status != "complete" and not has_usage(vars(reply))


def charge(scope: Scope, stored: Sequence[Message], name: str = "") -> None:
    """Enter the calls that gave these messages, which have just been stored."""
    entries = [
        _estimate(scope.settings, call, name, _read_back(scope, call)[0], _spoken(call))
        if needs_estimate(call)
        else entry_for(call, name)
        for call in calls_in(stored)
    ]
    if entries:
        scope.dialect.insert(scope, spend, as_columns(scope.owner, entries))


def charge_refused(scope: Scope, session_id: int, drafts: Sequence[Message], name: str) -> None:
    """Enter the counted replies that a run could no longer store, once however often it tries."""
    given = [each for draft in drafts for each in (draft.message_id, draft.key) if each]
    known = rows.fetch_by_name(scope, session_id, given, locked=False, load_media=False)
    fields = {"session_id": session_id, "created_at": now_ms()}
    calls = [
        draft.model_copy(update=fields)
        for draft in calls_in(drafts)
        if has_usage(vars(draft)) and not known.keys() & {draft.message_id, draft.key}
    ]
    add_costs(scope.settings, calls)
    entries = [entry_for(call, name) for call in calls]
    for number, entry in enumerate(entries):
        entry["entry_id"] = digest(number, *itemgetter("run_id", "model", *COUNTS)(entry))
    add_once(scope, entries)


def call_entry(
    settings: Settings, usage: Usage, model: str, name: str, key: str | None, run_id: int
) -> Entry:
    """The entry of a call that left no message. The same key gives the same id."""
    chat = ChatMessage(role="assistant", model=model, usage=usage)
    call = Message.from_model(chat, created_at=now_ms(), run_id=run_id)
    add_costs(settings, [call])
    return entry_for(call, name) | ({"entry_id": digest(key)} if key else {})


def add_once(scope: Scope, entries: Sequence[Entry]) -> None:
    """Add the calls of one run, or of none. If it has been erased, they go where its others did."""
    run = entries and (entries[0]["session_id"], entries[0]["run_id"])
    if run and run[1] and (heir := _heir_of_run(scope, *run)) is not None:
        late = {digest(*run, entry["entry_id"]): entry for entry in entries}
        known = _holders(scope, _r.receipt, late)
        _inherit(replace(scope, owner=heir), {n: e for n, e in late.items() if n not in known})
    else:
        _insert(scope, entries)


# Estimates.


class Meter:
    """A streaming reply's entry. It is there from the start, so that a kill leaves an estimate."""

    def __init__(self, scope: Scope, reply: Message) -> None:
        this_run = in_session(runs, reply.session_id), runs.c.run_id == reply.run_id
        names = scope.scalars(select(runs.c.name).where(*this_run)) if reply.run_id else []
        self._reply, self._name = reply, "".join(names)
        # Most replies end with counts. So a long history is read only for one that does not.
        self._recent, self._unread = _read_back(scope, reply, most_pages=2)
        self._older = 0
        if self._unread:
            older = select(_c.position).where(*_history(reply, self._unread)).limit(100 * _FURTHER)
            [count] = scope.scalars(select(func.count()).select_from(older.subquery()))
            self._older = min(count * self._recent // (_RECENT + _FURTHER), _LONGEST_PROMPT)
        entry = _estimate(scope.settings, reply, self._name, self._recent + self._older, 0)
        self._id, self._size = entry["entry_id"], 0
        scope.dialect.insert(scope, spend, as_columns(scope.owner, [entry]))

    def rise(self, scope: Scope, size: int, has_news: bool, said: Callable[[], Said]) -> None:
        """Raise the estimate, if the reply has grown by a tenth, or its provider has told more."""
        if has_news or size > 1.1 * self._size:
            self.read(scope, said(), "streaming", is_counted=False)
            scope.after_commit.append(lambda: setattr(self, "_size", size))

    def read(self, scope: Scope, said: Said, status: str, *, is_counted: bool) -> None:
        """Enter all that the response has come to. `is_counted` says that its counts are final."""
        counted = [message for message in said if has_usage(vars(message))]
        fields = {name: vars(self._reply)[name] for name in ("session_id", "run_id", "created_at")}
        fields |= summed(map(vars, counted), (*COUNTS, "cost"))
        reply = (counted or said)[0].model_copy(update=fields)
        spoken = sum(map(_spoken, said))
        # Anthropic counts a token or two at the start, and the rest only at the end.
        is_stale = not reply.prompt_tokens or 3 * reply.completion_tokens < spoken
        if status == "complete" or (is_counted and (reply.completion_tokens or reply.cost)):
            entry = entry_for(reply, self._name)
        elif is_stale:
            older = self._older
            if self._unread and status != "streaming" and not reply.prompt_tokens:
                older = _read_back(scope, self._reply, self._unread)[0] or older
            entry = _estimate(scope.settings, reply, self._name, self._recent + older, spoken)
        else:
            add_costs(scope.settings, [reply])
            entry = entry_for(reply, self._name, estimated=status == "streaming")
        revise(scope, entry | {"entry_id": self._id})


def _spoken(reply: Message) -> int:
    return estimate_tokens(reply.to_model()) - estimate_tokens(ChatMessage(role="assistant"))


def _estimate(settings: Settings, reply: Message, name: str, context: int, spoken: int) -> Entry:
    prompt = reply.prompt_tokens or min(context, MAX_INT64)
    completion = max(reply.completion_tokens, spoken)
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    total = min(max(prompt + completion, reply.total_tokens), MAX_INT64)
    guess = reply.model_copy(update={**counts, "total_tokens": total, "cost": None})
    add_costs(settings, [guess])
    guess.cost = reply.cost if guess.cost is None else guess.cost
    return entry_for(guess, name, estimated=True)


def _history(reply: Message, end: Place) -> list[Condition]:
    """The messages ahead of `end` that a reply may have had for its prompt."""
    ahead = [of_session(reply.session_id), _c.position <= end[0], ahead_of(end)]
    if not reply.line:
        return [*ahead, ACTIVE]
    its_run = in_session(runs, reply.session_id), runs.c.run_id == reply.line
    start = func.coalesce(select(runs.c.follows).where(*its_run).scalar_subquery(), 0)
    return [*ahead, VISIBLE, _c.line == reply.line, _c.position > start]


def _read_back(
    scope: Scope, reply: Message, end: Place | None = None, most_pages: int | None = None
) -> tuple[int, Place | None]:
    """What the previous call came to, and a guess at what was said since. Or a guess at it all.

    With that comes the place from which to go on, if `most_pages` did not suffice.
    """
    query = rows.SELECT_MESSAGES.add_columns(_c.tiebreak).order_by(*NEWEST_FIRST)
    query = query if reply.line else forcing_index(query, messages, "messages_state")
    tokens, end = 0, end or (reply.position, 0)
    for size in islice(chain([_RECENT], repeat(_FURTHER)), most_pages):
        page = scope.execute(query.where(*_history(reply, end)).limit(size)).all()
        found = rows.to_messages(scope, [row[:-1] for row in page])
        last = next((n for n, m in enumerate(found) if m.prompt_tokens and not m.is_summary), None)
        if counted := last is not None and _counted(scope, found[last]):
            found = found[:last]
        tokens += counted + sum(estimate_tokens(message.to_model()) for message in found)
        if counted or len(page) < size or tokens > _LONGEST_PROMPT:
            return tokens, None
        end = found[-1].position, page[-1][-1]
    return tokens, end


def _counted(scope: Scope, reply: Message) -> int:
    """0 if the history ahead of it has changed since, or if only an imported file vouches."""
    spent_at = min(reply.created_at, LAST_MS)
    tokens = min(reply.prompt_tokens + reply.completion_tokens, MAX_INT64)
    named = {"session": reply.session_id, "run": reply.run_id, "place": reply.position}
    when = {"at": spent_at, "on": spent_at // DAY_MS}
    is_known = scope.execute(_IS_KNOWN, tokens=tokens, **named, **when).first()
    return tokens if is_known else 0


_EDITED = select(sessions.c.edited_through).where(in_session(sessions, bindparam("session")))
_IS_KNOWN = (
    select(_s.calls)
    .where(owned(spend), _s.day == bindparam("on"), _s.spent_at == bindparam("at"))
    # An edited export keeps its replies' times. Adding 0 keeps planners on the index of days.
    .where(_s.session_id + 0 == bindparam("session"), _s.run_id + 0 == bindparam("run"))
    .where(_s.total_tokens >= bindparam("tokens"), _EDITED.scalar_subquery() < bindparam("place"))
    .limit(1)
)


# Totals.

_THIS = in_session(spend, bindparam("session")), _s.entry_id == bindparam("entry")
# Adding 0 keeps planners off the index of entries that are not folded.
_REVISE = spend.update().where(*_THIS, _s.fold + 0 == 0)


def revise(scope: Scope, entry: Entry) -> None:
    """Put an entry in the place of the one with its id, unless that has been erased."""
    named = {"session": entry["session_id"], "entry": entry["entry_id"]}
    values = {name: entry[name] for name in ("model", *SPENT, "fold")}
    if not scope.execute(_REVISE, **named, **values).rowcount:
        for old in scope.execute(select(spend).where(*_THIS).with_for_update(), **named).all():
            _unfold(scope, [old._mapping])
            scope.execute(spend.update().where(*_THIS), **named, **values)


def _unfold(scope: Scope, entries: Iterable[Mapping[Any, Any]]) -> None:
    taken = (
        {**entry, **{name: EXACT.minus(entry[name] or 0) for name in SPENT}}
        for entry in entries
        if entry["fold"]
    )
    add_to_totals(scope, taken)


def to_date(day: int) -> date:
    return date.fromordinal(_EPOCH + day)


def month_of(day: int) -> int:
    """The first day of its month."""
    return day - to_date(day).day + 1


def add_to_totals(scope: Scope, sums: Iterable[Mapping[Any, Any]]) -> None:
    """Add sums by owner, day, model and name. Rows are locked in one order, against deadlocks."""
    parts: dict[tuple[Any, ...], list[Mapping[Any, Any]]] = {}
    for each in sums:
        label = digest(each["model"], each["name"])
        for span, day in (DAILY, each["day"]), (MONTHLY, month_of(each["day"])):
            parts.setdefault((each["owner"], span, day, label), []).append(each)
    totals = [
        {"model": each[0]["model"], "name": each[0]["name"], **summed(each, SPENT)}
        | dict(zip(spend_totals.primary_key.columns.keys(), key, strict=True))
        for key, each in sorted(parts.items())
    ]
    for total in totals:
        total["cost"] = EXACT.add(total["cost"] or 0, _carried_cost(scope, total))
    scope.execute_each(_adding(scope.connection.dialect.name), totals)


@cache
def _adding(dialect: str) -> Insert:
    totals = spend_totals.c
    if dialect in ("mysql", "mariadb"):
        new = mysql.insert(spend_totals)
        return new.on_duplicate_key_update({n: totals[n] + new.inserted[n] for n in SPENT})
    insert = sqlite.insert(spend_totals) if dialect == "sqlite" else postgresql.insert(spend_totals)
    values = {name: totals[name] + insert.excluded[name] for name in SPENT}
    values |= {"cost": insert.excluded.cost} if dialect == "sqlite" else {}
    return insert.on_conflict_do_update(index_elements=spend_totals.primary_key, set_=values)


_COST = select(spend_totals.c.cost).where(
    *(column == bindparam(column.name) for column in spend_totals.primary_key)
)


def _carried_cost(scope: Scope, total: Entry) -> Decimal:
    """SQLite cannot add costs. But there no other writer can come between a read and a write."""
    key = {column.name: total[column.name] for column in spend_totals.primary_key}
    return (scope.dialect.single_writer and scope.execute(_COST, **key).scalar()) or Decimal(0)


def summed(parts: Iterable[Mapping[Any, Any]], names: Sequence[str]) -> dict[str, Any]:
    """An absurd sum stops at what its column holds. A cost is None if all are."""
    sums: dict[str, Any] = dict.fromkeys(names, 0) | {"cost": None}
    for part in parts:
        for name in names[:-1]:
            sums[name] = min(sums[name] + int(part[name]), _LARGEST[name])
        if part["cost"] is not None:
            sums["cost"] = min(EXACT.add(sums["cost"] or 0, part["cost"]), _LARGEST["cost"])
    return sums


# Erasing and restoring.


def read_entries(scope: Scope, *which: Condition, locked: bool = False) -> list[Entry]:
    """A page of the owner's entries, in the order of their keys."""
    query = select(spend).where(owned(spend), *which).order_by(*spend.primary_key).limit(PAGE_SIZE)
    return [row._asdict() for row in scope.execute(query.with_for_update() if locked else query)]


def entry_pages(scope: Scope, *which: Condition) -> Iterator[list[Entry]]:
    later: list[Condition] = []
    while page := read_entries(scope, *which, *later):
        yield page
        last = page[-1]["session_id"], page[-1]["entry_id"]
        later = [precedes(last, (_s.session_id, _s.entry_id))]


def ledger_owners(scope: Scope, all_owners: bool) -> set[str]:
    """Those who have something in the ledger."""
    query = select(_s.owner)
    return {*scope.scalars(query.distinct() if all_owners else query.where(owned(spend)).limit(1))}


def _receipt(owner: str, entry: Mapping[Any, Any]) -> int:
    return digest(owner, entry["session_id"], entry["entry_id"], entry["spent_at"])


def _placeholder(session_id: int, run_id: int) -> Entry:
    """An entry of no calls that stands for a purged run, so that an erasure leaves its receipt."""
    return _BLANK | {"session_id": session_id, "entry_id": run_id}


def remember_runs(scope: Scope, session_id: int) -> None:
    """Ahead of a session's purge, note the runs whose workers may yet report a call."""
    is_recent = (runs.c.ended_at == 0) | (runs.c.ended_at > now_ms() - DAY_MS)
    query = select(runs.c.run_id).where(in_session(runs, session_id), is_recent)
    found = scope.scalars(current_read(scope, query))
    _insert(scope, [_placeholder(session_id, run_id) for run_id in found])


def _heir_of_run(scope: Scope, session_id: int, run_id: int) -> str | None:
    """None unless the run was erased. Whichever row it locks holds an erasure's next step up."""
    for table, number in (runs, runs.c.run_id), (spend, _s.entry_id):
        query = select(number).where(in_session(table, session_id), number == run_id)
        if scope.scalars(query.with_for_update()):
            return None
    its_own = _NOBODYS, _r.receipt == _receipt(scope.owner, _placeholder(session_id, run_id))
    return scope.execute(select(_r.heir).where(*its_own).with_for_update()).scalar()


def bequeath(scope: Scope, heir: str) -> bool:
    """Turn a page of the owner's entries into the heir's totals, if any is left."""
    gone = read_entries(scope, *[_s.entry_id >= 0] * (heir == scope.owner), locked=True)
    _unfold(scope, gone)
    for session_id, group in groupby(gone, itemgetter("session_id")):
        named = _s.entry_id.in_([entry["entry_id"] for entry in group])
        scope.execute(spend.delete().where(in_session(spend, session_id), named))
    if gone:
        _inherit(replace(scope, owner=heir), {_receipt(scope.owner, e): e for e in gone})
    else:
        scope.execute(spend_totals.delete().where(owned(spend_totals), spend_totals.c.calls == 0))
    return bool(gone)


def _inherit(scope: Scope, gone: Mapping[int, Entry]) -> None:
    """Add entries, given by their receipts, as totals by day and model. Those have negative ids."""
    groups: dict[tuple[int, str], list[int]] = {}
    for receipt, entry in gone.items():
        groups.setdefault((entry["day"], entry["model"]), []).append(receipt)
    totals = []
    for (day, model), group in groups.items():
        total = _BLANK | {"entry_id": ~secrets.randbits(63), "spent_at": day * DAY_MS, "day": day}
        totals.append(total | summed((gone[n] for n in group), SPENT) | {"model": model})
        earlier = receipts.update().where(_NOBODYS, _r.holder.in_(group))
        scope.execute(earlier, holder=_receipt(scope.owner, total), heir=scope.owner)
    _insert(scope, totals, groups.values())


def _insert(scope: Scope, entries: Sequence[Entry], held: Iterable[Iterable[int]] = ()) -> None:
    """Add the entries that are not there, each with the receipts of those that it stands for."""
    scope.execute_each(scope.dialect.upsert(spend), [{**e, "owner": scope.owner} for e in entries])
    given = [
        {"owner": "", "receipt": n, "holder": _receipt(scope.owner, entry), "heir": scope.owner}
        for entry, numbers in zip(entries, held, strict=False)
        for n in numbers
    ]
    scope.execute_each(scope.dialect.upsert(receipts, "holder", "heir"), given)


def _holders(scope: Scope, by: ColumnElement[int], numbers: Iterable[int]) -> dict[int, int]:
    """The holder of each receipt, among the rows that have one of these `numbers` in a column."""
    query = select(_r.receipt, _r.holder).where(_NOBODYS)
    found = (scope.execute(query.where(by.in_(some))) for some in in_chunks(sorted(numbers)))
    return {row.receipt: row.holder for rows in found for row in rows}


def with_receipts(scope: Scope, entries: Sequence[Entry]) -> list[Entry]:
    """For a backup: each entry with the `receipts` of those that it stands for."""
    page: dict[int, Entry] = {_receipt(scope.owner, e): e | {"receipts": []} for e in entries}
    for receipt, holder in sorted(_holders(scope, _r.holder, page).items()):
        page[holder]["receipts"].append(receipt)
    return [*page.values()]


def restore_entries(scope: Scope, origin: str, entries: Sequence[Entry]) -> Counter[str]:
    """Add the calls in a backup of the owner `origin` that no owner here has, even in a total.

    Returns how many are "new" and "known". An estimate gives way to what its call came to later.
    """
    calls: Counter[str] = Counter()
    for some in in_chunks(entries, PAGE_SIZE):
        page = {_KEY(entry): entry for entry in some}
        given = sum(entry["calls"] for entry in page.values())
        session_ids, entry_ids = map(set, zip(*page, strict=True))
        here = _s.session_id.in_(session_ids), _s.entry_id.in_(entry_ids)
        for old in chain.from_iterable(entry_pages(scope, *here)):
            new = page.pop(_KEY(old), None)
            is_better = new and (not new["estimated"] or new["total_tokens"] > old["total_tokens"])
            if new and is_better and old["estimated"] and old["entry_id"] >= 0:
                revise(scope, new)
        added = _add_uncounted(scope, origin, {_receipt(scope.owner, e): e for e in page.values()})
        calls.update(new=added, known=given - added)
    return calls


def _add_uncounted(scope: Scope, origin: str, page: Mapping[int, Entry]) -> int:
    """Add what no other entry counts of these, and return how many calls that is."""
    aliases = {n: {*e.pop("receipts", ()), _receipt(origin, e)} - {n} for n, e in page.items()}
    holders = _holders(scope, _r.receipt, set(page).union(*aliases.values()))
    same = {n: {holders.get(a, a) for a in aliases[n]} for n in page if n not in holders}
    live = _find(scope, [page[n] for n in same if same[n]], set[int]().union(*same.values()))
    new, held = [], []
    for n in same:
        entry, counted = page[n], [live[other] for other in same[n] & live.keys()]
        for name, known in summed(counted, SPENT).items():
            if known and entry[name]:
                entry[name] = type(known)(max(EXACT.subtract(entry[name], known), Decimal(0)))
        if entry["calls"] or not counted:
            new.append(entry)
            held.append([a for a in aliases[n] if a not in holders and a not in live])
    _insert(scope, new, held)
    return sum(entry["calls"] for entry in new)


def _find(scope: Scope, like: Sequence[Entry], wanted: set[int]) -> dict[int, Entry]:
    """The entries of any owner that have these receipts, on the days of those that they are `like`.

    A receipt does not say whose it is. So for a total, all of its day is read.
    """
    found = {}
    for day, group in groupby(sorted(like, key=itemgetter("day")), itemgetter("day")):
        query, entries = select(spend).where(_s.day == day), [*group]
        if all(entry["entry_id"] >= 0 for entry in entries):
            times = {day * DAY_MS, *(entry["spent_at"] for entry in entries)}
            query = query.where(_s.spent_at.in_(times))
        for row in scope.execute(query).mappings():
            if (receipt := _receipt(row["owner"], row)) in wanted:
                found[receipt] = dict(row)
    return found
