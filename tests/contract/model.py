"""The store's rules in plain Python, for one owner, to compare the real one against."""

from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import count, takewhile

from chatledger import ConflictError, InvalidInputError, NotFoundError

PRICE = Decimal("0.1")  # Of a reply that has tokens and came without a cost.


@dataclass(eq=False)
class Entry:
    text: str
    role: str = "user"
    tokens: int = 0
    key: str | None = None
    cost: Decimal | None = None
    status: str = "complete"
    is_summary: bool = False
    deleted_at: int = 0
    archived_by: int = 0  # The number of the compaction; 0 while not archived.
    place: tuple[int, int] = (0, 0)  # The position and, for a summary, its compaction.
    kept: int = 0  # A summary leaves the instructions up to this position active.
    purged: bool = False
    id: int = 0  # What the store calls it.
    origin: int = field(default_factory=count().__next__)  # A fork's copy has the same.
    run: int = 0  # The number of the run that wrote it, or whose sub-agent did.
    call: str = ""  # The id of its one call, and how far that call's approval has come.
    approval: str = ""
    answers: str = ""  # The call whose result it is.

    @property
    def is_instruction(self):
        return self.role == "system" and not self.is_summary


@dataclass(eq=False)
class Chat:
    updated_at: int
    written_at: int = 0
    deleted_at: int = 0
    compactions: int = 0
    appended: int = 0
    branched: bool = False
    line: list[Entry] = field(default_factory=list)  # Purged entries too: variants may follow them.
    # For each entry that is aside, the whole line as it was left, with what was archived then.
    left: dict[Entry, dict[Entry, int]] = field(default_factory=dict)
    of_sub_agents: list[Entry] = field(default_factory=list)
    runs: list = field(default_factory=list)
    source: "Chat | None" = None  # What it was forked from.

    @property
    def entries(self):
        return [entry for entry in self.line if not entry.purged]

    @property
    def everything(self):
        return [entry for entry in (*self.line, *self.left) if not entry.purged]

    @property
    def spoken(self):
        return [entry for entry in self.entries if not (entry.deleted_at or entry.is_summary)]

    @property
    def active(self):
        return [entry for entry in self.entries if not entry.deleted_at and not entry.archived_by]

    @property
    def instructions(self):
        return list(takewhile(lambda e: e.role == "system" and not e.is_summary, self.active))

    def foreseen(self, items):
        """No rule says which line keeps a deleted summary. test_variants.py restores those."""
        return [i for i in items if not (self.branched and i.is_summary and i.deleted_at)]

    def spared(self, through):
        return [e for e in self.entries if e.is_instruction and e.place[0] <= through]

    def archive(self, cut, spared):
        self.compactions += 1
        for entry in self.entries[:cut]:
            if entry not in spared and not entry.archived_by:
                entry.archived_by = self.compactions

    def undo(self, since):
        for entry in self.entries:
            if 0 < since <= entry.archived_by and not (entry.is_summary and entry.deleted_at):
                entry.archived_by = 0

    def settle(self):
        summaries = [entry for entry in self.active if entry.is_summary]
        cut = self.entries.index(summaries[-1]) if summaries else 0
        rest = [e for e in self.entries[cut:] if not (e.deleted_at or (summaries and e.is_summary))]
        if strays := [entry for entry in rest if entry.archived_by]:
            self.undo(strays[-1].archived_by)
            self.settle()
        elif summaries:
            for entry in (spared := self.spared(summaries[-1].kept)):
                entry.archived_by = 0
            if any(entry in self.active and entry not in spared for entry in self.entries[:cut]):
                self.archive(cut, spared)

    def visible(self, index):
        if self.everything[index].deleted_at:
            raise NotFoundError
        return self.everything[index]

    def parting(self, aside):
        """The last position that an entry's line shares with the current one."""
        shared = (e for e in self.left[aside] if e in self.line and not e.is_summary)
        return max((entry.place[0] for entry in shared), default=0)

    def rivals(self, entry):
        """The ids of the visible messages that follow the same visible message as this one."""

        def parent(child):
            ahead = [e for e in self.left.get(child, self.line) if e.place < child.place]
            return [e for e in ahead if not e.is_summary and not e.deleted_at][-1:]

        shown = (e for e in self.everything if not e.deleted_at and not e.is_summary)
        return {other.id for other in shown if parent(other) == parent(entry)}

    def change_line(self, line):
        self.branched = True
        was = {entry: entry.archived_by for entry in self.line}
        self.left = {e: left for e, left in self.left.items() if e not in line}
        self.left |= {entry: was for entry in self.line if entry not in line}
        self.line = sorted(line, key=lambda entry: entry.place)
        for entry, archived_by in line.items():
            entry.archived_by = archived_by
        self.settle()


class Model:
    """Methods are named as the repository's. A message is named by its index in `everything`."""

    def __init__(self, clock):
        self.clock, self.chats, self.spent = clock, {}, []

    def _chat(self, key, include_deleted=False):
        if key not in self.chats or (self.chats[key].deleted_at and not include_deleted):
            raise NotFoundError
        return self.chats[key]

    def create_session(self, key):
        if key in self.chats:
            raise ConflictError
        self.chats[key] = Chat(self.clock.now)

    def set_session_deleted(self, key, deleted):
        chat = self._chat(key, include_deleted=True)
        if bool(chat.deleted_at) != deleted:
            chat.deleted_at, chat.updated_at = self.clock.now * deleted, self.clock.now

    def append(self, key, entry):
        chat = self._chat(key)
        twin = next((old for old in chat.everything if entry.key and old.key == entry.key), None)
        if twin is None:
            chat.appended += 1
            entry.place = chat.appended, 0
            if entry.cost is None and entry.tokens and entry.role == "assistant":
                entry.cost = PRICE
            is_call = entry.role == "assistant" or entry.tokens or entry.cost is not None
            self.spent += [entry] if is_call and entry.status == "complete" else []
            chat.line.append(entry)
            chat.updated_at = self.clock.now
        elif (twin.text, twin.role, twin.tokens) != (entry.text, entry.role, entry.tokens):
            raise ConflictError

    def update_session(self, key, touch):
        chat = self._chat(key)
        chat.updated_at = self.clock.now if touch else chat.updated_at
        chat.written_at = self.clock.now

    def update_message(self, key, index, text, touch):
        self._chat(key).visible(index).text = text
        self.update_session(key, touch)

    def edit_after_restore(self, key, index, text):
        self.update_message(key, index, text, touch=False)
        self.chats[key].written_at = self.clock.now

    def set_message_deleted(self, key, index, deleted):
        chat = self._chat(key)
        entry = chat.everything[index]
        if bool(entry.deleted_at) != deleted:
            entry.deleted_at, chat.updated_at = self.clock.now * deleted, self.clock.now
            chat.settle()

    def compact_messages(self, key, summary, index, keep_instructions):
        chat = self._chat(key)
        if index is not None and chat.entries[index] not in chat.active:
            raise NotFoundError
        cut = len(chat.entries) if index is None else index
        spared = chat.instructions if keep_instructions else []
        if any(e in spared or (e.is_summary and e in chat.active) for e in chat.entries[cut:]):
            raise InvalidInputError
        kept_results = {e.answers for e in chat.entries[cut:] if e.answers and e in chat.active}
        if any(e.call in kept_results and e in chat.active for e in chat.entries[:cut]):
            raise InvalidInputError
        opening = takewhile(lambda e: e not in chat.active or e in spared, chat.entries)
        kept = (e.place[0] for e in opening if e.is_instruction and not e.archived_by)
        summary.kept = max(kept, default=0) if keep_instructions else 0
        chat.archive(cut, chat.spared(summary.kept))
        summary.place = chat.entries[cut - 1].place[0] if cut else 0, chat.compactions
        summary.cost = PRICE if summary.role == "assistant" else None
        self.spent.append(summary)
        chat.line = sorted([*chat.line, summary], key=lambda entry: entry.place)
        chat.updated_at = self.clock.now

    def branch(self, key, index):
        chat = self._chat(key)
        if (first := chat.visible(index)).is_summary or first in chat.left:
            raise InvalidInputError
        chat.change_line({e: e.archived_by for e in chat.line if e.place < first.place})
        chat.updated_at = self.clock.now

    def switch_variant(self, key, index):
        chat = self._chat(key)
        if (entry := chat.visible(index)).is_summary:
            raise InvalidInputError
        if entry in chat.left:
            chat.change_line(chat.left[entry])
            chat.updated_at = self.clock.now

    def rewind(self, key, index):
        chat = self._chat(key)
        undone = chat.visible(index).archived_by
        following = (e for e in chat.entries[index + 1 :] if not (e.deleted_at or e.is_summary))
        start = min((entry.place[0] for entry in following), default=float("inf"))
        lines = [chat.left[e] for e in chat.left if not e.is_summary and chat.parting(e) >= start]
        beyond = [entry for line in lines for entry in line if entry.place[0] >= start]
        doomed, end = chat.entries[index + 1 :] + beyond, chat.entries[index].place
        runs = {entry.run for entry in doomed if not entry.deleted_at}
        self._delete(
            chat, doomed + [e for e in chat.of_sub_agents if e.run in runs and e.place > end]
        )
        for entry in chat.entries:
            if undone and entry.is_summary and entry.deleted_at:
                entry.archived_by = entry.archived_by or chat.compactions
        chat.undo(undone)
        chat.settle()

    def clear_messages(self, key):
        self._delete(chat := self._chat(key), chat.everything + chat.of_sub_agents)

    def _delete(self, chat, entries):
        chat.updated_at = self.clock.now
        for entry in entries:
            entry.deleted_at = entry.deleted_at or self.clock.now

    def fork_session(self, key, index, new_key):
        source = self._chat(key)
        undone = source.visible(index).archived_by
        self.create_session(new_key)
        fork = self.chats[new_key]
        fork.compactions, fork.appended = source.compactions, source.appended
        fork.line = [deepcopy(e) for e in source.entries[: index + 1] if not e.deleted_at]
        fork.undo(undone)
        fork.settle()

    def move_session(self, key, new_key):
        self._chat(key, include_deleted=True)
        self.chats[new_key] = self.chats.pop(key)
        self.chats[new_key].written_at = self.clock.now

    def purge_session(self, key):
        self._chat(key, include_deleted=True)
        del self.chats[key]

    def purge(self, deleted_for, idle_for):
        def expired(since, age):
            return since and self.clock.now - since >= age

        for key, chat in list(self.chats.items()):
            for entry in chat.everything:
                entry.purged = expired(entry.deleted_at, deleted_for)
            chat.of_sub_agents = [
                e for e in chat.of_sub_agents if not expired(e.deleted_at, deleted_for)
            ]
            idle_since = max(chat.updated_at, chat.written_at)
            if expired(chat.deleted_at, deleted_for) or expired(idle_since, idle_for):
                del self.chats[key]

    def search(self, word):
        return sorted(
            (key, entry.text, entry in chat.left)
            for key, chat in self.chats.items()
            for entry in chat.everything + chat.of_sub_agents
            if entry.role != "tool"
            if not chat.deleted_at and not entry.deleted_at and word in entry.text.split()
        )

    def preview(self, key):
        shown = [entry for entry in self.chats[key].entries if not entry.deleted_at]
        said = [
            e.text for e in self.chats[key].spoken if e.text and e.role in ("user", "assistant")
        ]
        return said[-1] if said else "", len(shown)

    def erase_owner(self):
        self.chats.clear()
        self.spent.clear()

    def usage(self):
        """The tokens, the cost and how many calls have none. Empty if nothing was spent."""
        costs = [entry.cost for entry in self.spent if entry.cost is not None]
        tokens, unpriced = sum(entry.tokens for entry in self.spent), len(self.spent) - len(costs)
        return [(tokens, sum(costs) if costs else None, unpriced)] if self.spent else []
