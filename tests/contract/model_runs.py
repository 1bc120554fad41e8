"""The rules of runs and of redaction, on top of `Model`."""

from dataclasses import dataclass, field

from chatledger import ConflictError, NotFoundError
from tests.contract.model import Chat, Entry, Model

SILENCE = 40  # Milliseconds.
DENIED = "The user did not allow this call."


@dataclass(eq=False)
class Run:
    chat: Chat
    number: int
    follows: int
    anchor: Entry | None  # The latest message that it has seen or written.
    replacing: Entry | None
    started_at: int
    alive_until: int
    status: str = "running"
    last: int = 0
    stopping: bool = False
    undecided: list[str] = field(default_factory=list)

    @property
    def written(self):
        own = (e for e in self.chat.everything if e.run == self.number and not e.deleted_at)
        return sorted(own, key=lambda entry: entry.place)

    @property
    def has_left_line(self):
        if not (anchor := self.anchor) or anchor.purged:
            return False
        if anchor in self.chat.left or not anchor.deleted_at:
            return anchor in self.chat.left
        ahead = (e for e in self.chat.entries if e.place <= anchor.place and not e.is_summary)
        prompts = [entry for entry in ahead if entry.role == "user"]
        return any(prompt.deleted_at >= self.started_at for prompt in prompts[-1:])

    @property
    def has_lapsed(self):
        spoken = self.chat.spoken
        is_asked_anew = any(e.role == "user" and e.place[0] > self.last for e in spoken)
        return is_asked_anew or bool(self.anchor and self.anchor not in spoken)


class ModelWithRuns(Model):
    """A worker's methods give False where its block is left without an error."""

    def _key(self, chat):
        return next((key for key in self.chats if self.chats[key] is chat), None)

    def catch_up(self, chat):
        """Store what has become of the open run, and return it if it still is open."""
        for run in chat.runs:
            if run.status == "running" and run.alive_until < self.clock.now:
                self._end(run, "abandoned")
            elif run.status == "waiting" and run.has_lapsed:
                self._end(run, "stopped")
        return next((run for run in chat.runs if run.status in ("running", "waiting")), None)

    def _mark(self, run, before, after, call=None):
        answered = {e.answers for e in run.chat.spoken}
        due = [e for e in run.written if e.call and e.approval in before and e.call not in answered]
        due = [entry for entry in due if call in (None, entry.call)]
        for entry in due:
            entry.approval, run.chat.updated_at = after, self.clock.now
        return [entry.call for entry in due]

    def _end(self, run, status):
        chat, run.status, run.last = run.chat, status, run.chat.appended
        if status == "waiting":
            return
        self._mark(run, ["requested", "approved"], "lapsed")
        run.undecided, old = [], run.replacing
        has_replied = any(entry.role == "assistant" and entry.text for entry in run.written)
        has_gone_on = any(e.place[0] > run.follows and e.run != run.number for e in chat.spoken)
        is_there = old and not (old.deleted_at or chat.deleted_at)
        if is_there and not (has_replied or has_gone_on or run.has_left_line):
            self.switch_variant(self._key(chat), chat.everything.index(old))

    def start_run(self, key, index):
        chat, now = self._chat(key), self.clock.now
        replacing = None if index is None else chat.everything[index]
        if replacing:
            self.branch(key, index)
        if earlier := self.catch_up(chat):
            if earlier.status == "running":
                raise ConflictError
            self._end(earlier, "stopped")
        anchor, chat.written_at = next(reversed(chat.spoken), None), now
        number = len(chat.runs) + 1
        chat.runs.append(Run(chat, number, chat.appended, anchor, replacing, now, now + SILENCE))
        return chat.runs[-1], []

    def resume_run(self, key):
        run = self.catch_up(self._chat(key))
        if not run or run.status != "waiting" or run.undecided:
            raise ConflictError
        run.status, run.alive_until = "running", self.clock.now + SILENCE
        return run, self._mark(run, ["approved"], "released")

    def decide_call(self, key, call, approved):
        run = self.catch_up(chat := self._chat(key))
        if not run or run.status != "waiting" or call not in run.undecided:
            is_known = any(entry.call == call for entry in chat.everything)
            raise ConflictError if is_known else NotFoundError
        run.undecided.remove(call)
        if (
            self._mark(run, ["requested"], "approved" if approved else "denied", call)
            and not approved
        ):
            self.append(key, Entry(DENIED, "tool", answers=call, run=run.number))

    def stop_run(self, key):
        if run := self.catch_up(chat := self._chat(key)):
            run.stopping = True
            self._end(run, "stopped")
        elif not chat.runs:
            raise NotFoundError

    def _holds(self, run):
        key = self._key(run.chat)
        if key is None or run.chat.deleted_at:
            raise NotFoundError
        if run.stopping:
            return False
        if run.status != "running" or run.alive_until < self.clock.now or run.has_left_line:
            raise ConflictError
        return True

    def append_to_run(self, run, entry):
        if holds := self._holds(run):
            self.append(self._key(run.chat), entry)
            entry.run, run.anchor = run.number, entry
        return holds

    def run_child(self, run, entry):
        if holds := self._holds(run):
            chat, entry.run = run.chat, run.number
            chat.appended += 1
            entry.place, chat.updated_at = (chat.appended, 0), self.clock.now
            chat.of_sub_agents.append(entry)
            chat.written_at = self.clock.now
        return holds

    def request_approval(self, run, call):
        if (holds := self._holds(run)) and call not in run.undecided:
            if not self._mark(run, [""], "requested", call):
                raise NotFoundError
            run.undecided.append(call)
        return holds

    def leave(self, run, failed):
        """The block ends. An error of its own is the one that its host sees."""
        is_gone = self._key(run.chat) is None
        if not is_gone and run.status == "running" and run.alive_until >= self.clock.now:
            usual = "stopped" if run.stopping else "waiting" if run.undecided else "complete"
            self._end(run, "failed" if failed else usual)
        elif not is_gone:
            self.catch_up(run.chat)
        if not failed and (is_gone or run.status == "abandoned"):
            raise NotFoundError if is_gone else ConflictError

    def move_session(self, key, new_key):
        super().move_session(key, new_key)
        for run in self.chats[new_key].runs:
            run.alive_until = min(run.alive_until, self.clock.now - 1)

    def fork_session(self, key, index, new_key):
        super().fork_session(key, index, new_key)
        self.chats[new_key].source = self.chats[key]
        for entry in self.chats[new_key].line:
            entry.run = 0
            _withdraw(entry)

    def with_copies(self, chat, entry):
        """A message and its copies in forks, and in their forks."""
        forks = [fork for fork in self.chats.values() if fork.source is chat]
        own = [(chat, e) for e in chat.everything if e.origin == entry.origin]
        return own + [found for fork in forks for found in self.with_copies(fork, entry)]

    def redact_message(self, key, index, text):
        source = self._chat(key, include_deleted=True)
        redacted = source.everything[index]
        was_asking = redacted.approval == "requested"
        for chat, entry in self.with_copies(source, redacted):
            entry.text, chat.written_at = text, self.clock.now
            _withdraw(entry)
            for summary in (e for e in chat.entries if e.is_summary and e.place > entry.place):
                if not (entry.is_instruction and entry.place[0] <= summary.kept):
                    summary.text = "[removed]"
                    summary.deleted_at = summary.deleted_at or self.clock.now
            chat.settle()
        if was_asking and (run := self.catch_up(source)) and run.number == redacted.run:
            run.stopping = True
            if run.status == "waiting":
                self._end(run, "stopped")


def _withdraw(entry):
    if entry.approval in ("requested", "approved"):
        entry.approval = "lapsed"
