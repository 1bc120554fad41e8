"""Writers note what they were told of each append; the checker holds the database to it."""

import json
import time
from collections import Counter
from contextlib import contextmanager
from itertools import groupby, pairwise

from chatledger import ChatMessage, TransientError
from chatledger.models.media import SHORTEST
from tests.faults.clients import seeded
from tests.media.samples import models, photo


class Ledger:
    """A file that any number of threads and processes add lines to, and that outlives SIGKILL."""

    def __init__(self, path):
        self.path = path
        path.touch()

    @contextmanager
    def entry(self, session, name, padding=0):
        """Gives a batch to append, and a list to put the stored messages in.

        The batch is "stored" after a clean exit, "refused" after a `TransientError`, and otherwise
        "unknown". Its messages have no keys, so that a repeated write shows as a duplicate.
        """
        entry = {"session": session, "name": name, "padding": padding}
        entry["began"], stored = time.monotonic_ns(), []
        self._note(entry, outcome="unknown")
        try:
            yield batch_of(name, padding), stored
        except TransientError:
            self._note(entry, outcome="refused")
            raise
        ids = [message.message_id for message in stored]
        self._note(entry, outcome="stored", ids=ids, ended=time.monotonic_ns())

    def append(self, repo, session, name, padding=0):
        with self.entry(session, name, padding) as (batch, stored):
            stored += repo.append(session, *batch)

    def _note(self, entry, **outcome):
        with self.path.open("ab", buffering=0) as file:
            file.write(b"\n" + json.dumps(entry | outcome).encode())

    def entries(self):
        lines = self.path.read_text().splitlines()
        noted = [json.loads(line) for line in lines if line.endswith("}")]  # A kill may cut one.
        return {entry["name"]: entry for entry in noted}

    def outcomes(self, prefix=""):
        entries = self.entries().values()
        return Counter(entry["outcome"] for entry in entries if entry["name"].startswith(prefix))

    def check(self, repo):
        entries = self.entries()
        assert self.outcomes()["stored"], "nothing was acknowledged, so nothing is proved"
        for session in {entry["session"] for entry in entries.values()}:
            its_own = {name: e for name, e in entries.items() if e["session"] == session}
            check_history(repo.list_messages(session, include_compacted=True), its_own)


def batch_of(name, padding):
    """One in eight ends with a photo. Half of those are one of three that all writers share."""
    random = seeded(name)
    texts = [f"{name} {index} {'x' * padding}" for index in range(random.randint(1, 4))]
    batch = [ChatMessage(role="user", content=text) for text in texts]
    if random.random() < 1 / 8:
        batch[-1] = photo(random.choice([0, 1, 2, name, name, name]), SHORTEST, texts[-1])
    return batch


def check_history(history, entries):
    found = batches(history)
    assert len(found) == len(dict(found)), "a batch is repeated or parted"
    for name, messages in found:
        assert name in entries, f"{name} was never sent to this session"
        entry = entries[name]
        assert models(messages) == batch_of(name, entry["padding"]), f"{name} is not whole"
        assert entry["outcome"] != "refused", f"{name} was refused, yet stored"
        ids = [message.message_id for message in messages]
        assert ids == entry.get("ids", ids), f"{name} has other ids than were acknowledged"
    lost = {name for name, e in entries.items() if e["outcome"] == "stored"} - dict(found).keys()
    assert not lost, f"acknowledged, yet lost: {sorted(lost)}"

    latest_start = 0
    for name, _ in found:
        latest_start = max(latest_start, entries[name]["began"])
        assert entries[name].get("ended", latest_start) >= latest_start, f"{name} is out of order"

    summaries = [index for index, message in enumerate(history) if message.is_summary]
    archived = [index for index, message in enumerate(history) if message.compacted_at]
    assert archived == list(range(max(summaries, default=0))), "a compaction is half done"
    positions = [message.position for message in history if not message.is_summary]
    assert all(a + 1 == b for a, b in pairwise([0, *positions])), "positions have a gap"


def batches(history):
    appended = [message for message in history if not message.is_summary]
    return [(name, list(run)) for name, run in groupby(appended, lambda m: m.text.split()[0])]
