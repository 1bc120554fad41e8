"""A random walk, with kills, in which the ledger always has what a fake provider has charged."""

import io
import os
import signal
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from itertools import count

import pytest
from sqlalchemy import Engine, event

from chatledger import ConflictError, InvalidInputError, Message, NotFoundError, Usage
from tests.faults.clients import KINDS, SCALE, exit_codes, opened, processes, seeded
from tests.seams import lower

OWNERS, KEYS = ("org/ann", "org/bob"), ("a", "b", "c")
TEXT = "Some words of a reply. " * 5


def reply(key, usage):
    return Message(role="assistant", content=TEXT, model="paid", key=key, **dict(usage))


def stream(chats, session, key, usage):
    with chats.stream_message(session, model="paid", key=key, save_interval=0) as streamed:
        streamed.add_text(TEXT)
        streamed.usage = usage


def delegate(chats, session, key, usage):
    with chats.start_run(session) as run, run.start_run(name="child") as child:
        child.append(reply(key, usage))


# Calls that the provider answers in full. After a kill, the host repeats the first two.
PAID = {
    "append": lambda chats, session, key, usage: chats.append(session, reply(key, usage)),
    "record": lambda chats, _, key, usage: chats.record_usage(usage, model="paid", key=key),
    "summary": lambda chats, session, key, usage: chats.compact_messages(
        session, reply(key, usage)
    ),
    "stream": stream,
    "delegate": delegate,
}


def cut(chats, session, how):
    """The provider charges for such a reply, but never says how much."""
    with suppress(OSError), chats.stream_message(session, model="cut", save_interval=0) as streamed:
        streamed.add_text(TEXT)
        if how == "stop":
            chats.stop_message(session, streamed.message.message_id)
        elif how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError


def at_last(method):
    def call(root, chats, session, other):
        for message in chats.list_messages(session, last=1):
            getattr(chats, method)(session, message.message_id)

    return call


def import_edited(root, chats, session, other):
    text = chats.export_history(session).to_json().replace('"cost": "', '"cost": "9')
    chats.import_history(io.BytesIO(text.replace('"cost":"', '"cost":"9').encode()), into=other)


def move(root, chats, session, other):
    [to_owner] = set(OWNERS) - {chats.owner}
    root.move_session(session, from_owner=chats.owner, to_owner=to_owner, key=other)


FREE = {
    **{name: at_last(name) for name in ("redact_message", "delete_message", "branch", "rewind")},
    "import": import_edited,
    "move": move,
    "fork": lambda root, chats, session, other: chats.fork_session(session),
    "clear": lambda root, chats, session, other: chats.clear_messages(session),
    "purge_session": lambda root, chats, session, other: chats.purge_session(session),
    "purge": lambda root, chats, *_: chats.purge(deleted_for=timedelta(0)),
    "erase": lambda root, chats, *_: chats.erase_owner(bill_to="org/"),
    "fold": lambda root, *_: root.usage(owner_prefix="org/"),
}


def perform(root, owner, name, *arguments):
    chats = root.for_owner(owner)
    if name in FREE:
        with suppress(ConflictError, InvalidInputError, NotFoundError):
            FREE[name](root, chats, *arguments)
    else:
        PAID.get(name, cut)(chats, *arguments)


def perform_until_killed(url, kind, statements, step):
    with opened(url, kind) as root, pytest.MonkeyPatch.context() as patch:
        lower(patch, unfolded_entries=0, ledger_page=2)
        root.list_sessions()
        numbers = count()

        @event.listens_for(Engine, "after_cursor_execute")
        def die(*_):
            if next(numbers) == statements:
                os.kill(os.getpid(), signal.SIGKILL)

        perform(root, *step)


@pytest.mark.parametrize("seed", range(2 * SCALE))
def test_the_total_is_what_the_provider_charged(empty_url, limit, seed):
    limit(unfolded_entries=3, stop_seconds=0)
    rng, charges, cuts, backups, kills = seeded("spend", seed), [], 0, [], 0
    with opened(empty_url, KINDS[seed * 3 % 4]) as root:
        root.upgrade()
        for number in range(80):
            owner, (session, other) = rng.choice(OWNERS), rng.sample(KEYS, 2)
            name = rng.choice([*PAID, *PAID, "cut", "cut", *FREE, "backup", "restore", "restore"])
            root.for_owner(owner).get_or_create_session(session)
            step, fatal = (owner, name, session, other), rng.randrange(12)
            may_die = name in (*FREE, "append", "record") and rng.random() < 0.3
            if name == "backup":
                root.export_file(file := io.BytesIO(), format="chatledger", all_owners=True)
                backups.append(file.getvalue())
            elif name == "restore" and backups:
                root.import_file(io.BytesIO(rng.choice(backups)), all_owners=True)
            elif name in PAID:
                cost = Decimal(rng.randrange(10**9)).scaleb(-12)
                charges.append(Usage(prompt_tokens=rng.randrange(1, 999), cost=cost))
                step = owner, name, session, f"call-{number}", charges[-1]
            elif name == "cut":
                how, cuts, fatal = rng.choice(["stop", "fail", "kill"]), cuts + 1, -1
                step, may_die = (owner, name, session, how), how == "kill"
            if may_die:
                job = perform_until_killed, empty_url, rng.choice(KINDS), fatal, step
                with processes(job) as victim:
                    [code] = exit_codes(victim)
                assert code in (0, -signal.SIGKILL)
                kills += bool(code)
            if name in PAID or (name in (*FREE, "cut") and not may_die):
                perform(root, *step)

            totals = {t.model: t for t in root.usage(by="model", owner_prefix="org/")}
            if paid := totals.pop("paid", None):
                assert (paid.messages, paid.estimated) == (len(charges), 0), step
                assert paid.total_tokens == sum(usage.total_tokens for usage in charges), step
                assert paid.cost == sum(usage.cost for usage in charges), step
            if guess := totals.pop("cut", None):
                assert guess.messages == guess.estimated == cuts, step
                assert guess.completion_tokens >= cuts * len(TEXT.split()), step
            assert (bool(paid), bool(guess), totals) == (bool(charges), bool(cuts), {}), step
    assert kills
