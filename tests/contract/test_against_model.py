"""Random sequences of operations must leave the store and `Model` agreeing, errors included."""

import io
import os
import random
import uuid
from contextlib import closing, suppress
from datetime import timedelta
from decimal import Decimal
from functools import partial

import pytest

from chatledger import ChatLedgerError, LimitError, Message, NotFoundError, ToolCall
from chatledger.integrations import kit
from tests.contract.model import PRICE, Chat, Entry
from tests.contract.model_runs import SILENCE, ModelWithRuns

SEEDS = range(int(os.environ.get("CHATLEDGER_TEST_SEEDS", "2")))
WORDS = ["red", "green", "blue", "fox"]
KEYS = ["a", "b", "c"]


@pytest.fixture(params=["general", "indexed"])
def wholes(request, connect, backend, upgraded_url):
    """Two repositories that price replies, once without the full-text index and once with it."""
    url = upgraded_url(backend, request.param)
    wholes = [
        connect(url, price=lambda message: PRICE if message.role == "assistant" else None)
        for _ in range(2)
    ]
    if request.param == "indexed":
        wholes[0].enable_search_index()
    return wholes


def message_of(entry):
    fields = {"prompt_tokens": entry.tokens, "cost": entry.cost, "key": entry.key}
    calls = [ToolCall(id=entry.call, name="look", arguments="{}")] if entry.call else []
    return Message(role=entry.role, content=entry.text, tool_calls=calls, **fields)


def transcript(repo, key):
    return repo.list_messages(key, include_compacted=True, include_deleted=True)


def stream(repo, key, entry):
    model = "cut" if entry.status == "interrupted" else ""  # Its tokens are an estimate.
    with suppress(KeyError), repo.stream_message(key, model=model) as reply:
        reply.add_text(entry.text)
        if entry.status == "interrupted":
            raise KeyError


def move_and_return(whole, owner, key, new_key):
    whole.move_session(key, from_owner=owner, to_owner=f"{owner}/guest")
    whole.move_session(key, from_owner=f"{owner}/guest", to_owner=owner, key=new_key)


class Caches:
    """Reads through what each repository remembers. `hits` counts those that spared some rows."""

    def __init__(self, repos):
        self.repos, self.hits = repos, 0

    def read(self, repo, key):
        sizes = []

        def convert(rows):
            sizes.append(len(rows))
            return [{"text": row.text, "calls": row.tool_calls} for row in rows]

        def remembered(repository):
            return kit.remembered(repository, key, "model", convert)

        found = repo.run_sync(remembered) if hasattr(repo, "run_sync") else remembered(repo)
        self.hits += sizes[0] < len(found)
        said = [(one["text"], [call.approval for call in one["calls"]]) for one in found]
        for one in found:  # No later reader may see this.
            one.clear()
        return said

    def fill(self, key):
        for repo in self.repos:
            self.read(repo, key)
            repo.get_context(key, max_tokens=10_000)

    def edit_after_restore(self, repo, key, id, text):
        """The session comes to one version twice, with another text the second time."""
        repo.export_file(backup := io.BytesIO(), format="chatledger", sessions=[key])
        repo.update_message(key, id, content="lost", touch=False)
        self.fill(key)
        repo.purge_session(key)
        repo.import_file(io.BytesIO(backup.getvalue()), format="chatledger")
        repo.update_message(key, id, content=text, touch=False)

    def edit_after_rollback(self, repo, key, id, text):
        with suppress(KeyError), repo.transaction() as transaction:
            transaction.update_message(key, id, content="lost", touch=False)
            self.read(transaction, key)
            transaction.get_context(key, max_tokens=10_000)
            raise KeyError
        repo.update_message(key, id, content=text, touch=False)

    def assert_current(self, key, chat, rng):
        """Each repository sits out some steps, so that several writes lie between its reads."""
        budget = rng.choice([150, 10_000])

        def context_of(repo):
            with suppress(LimitError):  # The instructions alone may be over the budget.
                return repo.get_context(key, max_tokens=budget)

        with self.repos[0].transaction() as uncached:
            context = context_of(uncached)
        for repo in (repo for repo in self.repos if rng.random() < 0.7):
            expected = [(entry.text, [entry.approval] * bool(entry.call)) for entry in chat.active]
            assert self.read(repo, key) == expected
            found = context_of(repo)
            assert found == context
            for message in found.messages if found else ():
                message.content = "changed by a caller"


class Workers:
    """Blocks of runs that stay open from step to step, each in the store and in the model."""

    def __init__(self, model):
        self.model, self.blocks, self.latest = model, {}, None

    def enter(self, open_block):
        def block():
            with open_block() as run:
                work = yield run
                while work:
                    work(run)
                    work = yield None

        live = next(worker := block())
        self.latest = worker, [call.id for call in live.approved]

    def expect_entry(self, start, *arguments):
        run, approved = start(*arguments)
        self.blocks[run], handed_out = self.latest
        assert handed_out == approved

    def work(self, run, work):
        """None ends the block, as an error in `work` does."""
        self.latest = False
        with suppress(StopIteration, KeyError):
            self.blocks[run].send(work)
            self.latest = True

    def expect(self, run, work, *arguments):
        goes_on = False
        try:
            goes_on = work(run, *arguments)
        except ChatLedgerError:
            self.model.leave(run, failed=True)
            raise
        finally:
            assert bool(goes_on) == self.latest
            if not goes_on:
                del self.blocks[run]

    def close(self):
        for worker in self.blocks.values():
            worker.close()


def run_steps(rng, repo, model, workers, key, text, flag):
    def child(live):
        with live.start_run(name="helper") as helper:
            helper.append(message_of(task))

    def start(id=None, index=None):
        real = partial(workers.enter, partial(repo.start_run, key, replacing=id))
        return real, (workers.expect_entry, model.start_run, key, index)

    def fall_silent():
        model.clock.now += SILENCE + 1

    chat, task = model.chats.get(key, Chat(0)), Entry(text)
    open_run = next((run for run in chat.runs if run.status in ("running", "waiting")), None)
    is_waiting = bool(open_run and open_run.status == "waiting")
    known = [entry.call for entry in chat.everything if entry.call]
    call = rng.choice((open_run and flag and open_run.undecided) or known or ["none"])
    approved = rng.random() < 0.6
    steps = [
        (1 if open_run else 5, *start()),
        (0.5, partial(repo.stop_run, key), (model.stop_run, key)),
        (0.3 * bool(open_run), fall_silent, (list,)),
        (
            60 if is_waiting and open_run.undecided else 0.5,
            partial(repo.decide_call, key, call, approved=approved),
            (model.decide_call, key, call, approved),
        ),
        (
            60 if is_waiting and not open_run.undecided else 0.5,
            partial(workers.enter, partial(repo.resume_run, key)),
            (workers.expect_entry, model.resume_run, key),
        ),
    ]
    if chat.spoken and not (open_run and open_run.status == "running"):
        chosen = rng.choice(chat.spoken)
        steps.append((5, *start(chosen.id, chat.everything.index(chosen))))
    for run in workers.blocks:
        entry = Entry(text * flag, "assistant", call=uuid.UUID(int=rng.getrandbits(128)).hex)
        unasked = [e.call for e in run.written if e.call and not e.approval]
        asked = rng.choice(unasked or known or ["none"])
        for weight, work, expected in [
            (10, lambda live, e=entry: live.append(message_of(e)), (model.append_to_run, entry)),
            (3, child, (model.run_child, task)),
            (
                30 if unasked else 0.5,
                lambda live, id=asked: live.request_approval(id),
                (model.request_approval, asked),
            ),
            (40 if run.undecided else 3, None, (model.leave, False)),
            (1, lambda _: {}["fails"], (model.leave, True)),
        ]:
            steps.append(
                (weight, partial(workers.work, run, work), (workers.expect, run, *expected))
            )
    return steps


def choose_step(rng, whole, repo, model, workers, caches):
    """One operation, as a call on the store and a call on the model."""
    key, other, text = rng.choice(KEYS), rng.choice(KEYS), " ".join(rng.sample(WORDS, 2))
    role, flag = rng.choice(["system", "user", "assistant"]), rng.random() < 0.6
    entry = Entry(text, role, rng.randrange(2), rng.choice([None, None, None, "k1", "k2"]))
    entry.cost = rng.choice([None, None, Decimal(0), Decimal("0.000000000000000000007")])
    free_key = key if other in model.chats else other
    reply = Entry(text, "assistant", status="complete" if flag else "interrupted")
    summary = Entry(text, role, tokens=5, is_summary=True)
    ages = timedelta(milliseconds=10), timedelta(milliseconds=60)
    session_verb = repo.delete_session if not flag else repo.restore_session
    steps = [
        (4, partial(repo.create_session, key=key), (model.create_session, key)),
        (16, partial(repo.append, key, message_of(entry)), (model.append, key, entry)),
        (2, partial(stream, repo, key, reply), (model.append, key, reply)),
        (1, partial(session_verb, key), (model.set_session_deleted, key, not flag)),
        (
            1,
            partial(repo.update_session, key, title=text, touch=flag),
            (model.update_session, key, flag),
        ),
        (
            1,
            partial(move_and_return, whole, repo.owner, key, free_key),
            (model.move_session, key, free_key),
        ),
        (0.3, partial(repo.clear_messages, key), (model.clear_messages, key)),
        (0.5, partial(repo.purge_session, key), (model.purge_session, key)),
        (0.1, repo.erase_owner, (model.erase_owner,)),
        (
            1,
            partial(repo.purge, deleted_for=ages[0], idle_for=ages[1], batch_size=3),
            (model.purge, 10, 60),
        ),
    ]
    chat = model.chats.get(key, Chat(0))
    verb = repo.delete_message if flag else repo.restore_message
    if current := chat.foreseen(chat.entries):
        chosen = rng.choice(current)
        index, id = chat.everything.index(chosen), chosen.id
        compact = partial(repo.compact_messages, key, message_of(summary), keep_instructions=flag)
        steps += [
            (
                2,
                partial(repo.update_message, key, id, content=text, touch=flag),
                (model.update_message, key, index, text, flag),
            ),
            (5, partial(verb, key, id), (model.set_message_deleted, key, index, flag)),
            (6, partial(compact, before=id), (model.compact_messages, key, summary, index, flag)),
            (1, compact, (model.compact_messages, key, summary, None, flag)),
            (5, partial(repo.branch, key, id), (model.branch, key, index)),
            (3, partial(repo.rewind, key, id), (model.rewind, key, index)),
            (
                8 if other not in model.chats else 0.5,
                partial(repo.fork_session, key, at=id, key=other),
                (model.fork_session, key, index, other),
            ),
        ]
        edit = repo, key, id, text
        rolled_back = partial(caches.edit_after_rollback, *edit)
        steps.append((1, rolled_back, (model.update_message, key, index, text, False)))
        if not any(run.status == "running" for run in chat.runs):  # A restore would end it.
            restored = partial(caches.edit_after_restore, *edit)
            steps.append((3, restored, (model.edit_after_restore, key, index, text)))
        # Which summaries of other lines go with it is left to test_redaction.py.
        reached = (each for each, _ in model.with_copies(chat, chosen))
        if not (chosen.is_summary or any(c.branched and c.compactions for c in reached)):
            redact = partial(repo.redact_message, key, id, text)
            steps.append((3, redact, (model.redact_message, key, index, text)))
    steps += run_steps(rng, repo, model, workers, key, text, flag)
    if aside := [entry for entry in chat.foreseen(chat.everything) if entry in chat.left]:
        chosen = rng.choice(aside)
        index, id = chat.everything.index(chosen), chosen.id
        steps += [
            (8, partial(repo.switch_variant, key, id), (model.switch_variant, key, index)),
            (2, partial(verb, key, id), (model.set_message_deleted, key, index, flag)),
        ]
    [(_, real, expected)] = rng.choices(steps, [weight for weight, *_ in steps])
    return real, partial(*expected)


def error_of(call):
    try:
        call()
    except ChatLedgerError as error:
        return type(error)
    return None


def state(chat, item, archived):
    # Once lines have changed, that shows only when a deleted message is restored.
    archived = archived and not (chat.branched and item.deleted_at)
    return item.text, item.role, item.status, item.is_summary, item.deleted_at, bool(archived)


def assert_same_messages(repo, key, chat):
    stored, entries = chat.foreseen(transcript(repo, key)), chat.foreseen(chat.entries)
    states = [state(chat, message, message.compacted_at) for message in stored]
    assert states == [state(chat, entry, entry.archived_by) for entry in entries]
    for message, entry in zip(stored, entries, strict=True):
        assert [call.approval for call in message.tool_calls] == [entry.approval] * bool(entry.call)
        entry.id = message.message_id
    aside = chat.foreseen(chat.everything[len(chat.entries) :])
    found = repo.get_messages(key, [entry.id for entry in aside], include_deleted=True)
    assert [(m.text, m.deleted_at, m.aside) for m in found] == [
        (entry.text, entry.deleted_at, True) for entry in aside
    ]


def assert_covered(visible):
    """What must hold whatever the model says: nothing is archived but behind the one summary."""
    summaries = [n for n, m in enumerate(visible) if m.is_summary and not m.compacted_at]
    assert len(summaries) <= 1
    cut = summaries[0] if summaries else 0
    # A summary that a rewind retired holds nothing of its own, and stays archived once restored.
    assert all(m.is_summary and summaries for m in visible[cut:] if m.compacted_at)
    assert all(m.compacted_at or (m.role == "system" and not m.is_summary) for m in visible[:cut])


def assert_variants(repo, key, chat, rng):
    shown = [e for e in chat.everything if not e.deleted_at and not e.is_summary]
    page = repo.list_messages(key, include_compacted=True, variants=True)
    listed = {message.message_id: message.variants for message in page}
    for entry in rng.sample(shown, min(2, len(shown))):
        found = repo.list_variants(key, entry.id)
        ids = tuple(message.message_id for message in found)
        assert set(ids) == chat.rivals(entry)
        expected = sorted((e for e in shown if e.id in ids), key=lambda e: e.place)
        assert [(m.message_id, m.aside) for m in found] == [
            (e.id, e in chat.left) for e in expected
        ]
        if entry not in chat.left:
            assert listed[entry.id] == (ids if len(ids) > 1 else ())


def assert_runs(repo, key, chat):
    listed = sorted(repo.list_runs(key, limit=500).items, key=lambda run: run.run_id)
    assert [(run.status, run.waiting_for) for run in listed if not run.parent_id] == [
        (run.status, run.undecided * (run.status == "waiting")) for run in chat.runs
    ]


def assert_turns(repo, key, chat):
    turns = []
    for entry in (entry for entry in chat.spoken if entry.role != "system"):
        turns += [[]] if entry.role == "user" or not turns else []
        turns[-1].append(entry.id)
    listed = repo.list_turns(key, last=2)
    assert [[message.message_id for message in turn.messages] for turn in listed] == turns[-2:]


def assert_agreement(repo, model, caches, rng):
    word = rng.choice(WORDS)
    live = {key: chat for key, chat in model.chats.items() if not chat.deleted_at}
    for key, chat in live.items():
        model.catch_up(chat)
        assert_runs(repo, key, chat)
    if rng.random() < 0.3:
        repo.update_index()
    listed = {session.key: session.updated_at for session in repo.list_sessions().items}
    assert listed == {key: chat.updated_at for key, chat in live.items()}
    previews = {p.session.key: (p.text, p.messages) for p in repo.list_previews().items}
    assert previews == {key: model.preview(key) for key in live}
    for key, chat in live.items():
        assert_same_messages(repo, key, chat)
        active = repo.list_messages(key)
        assert [message.text for message in active] == [entry.text for entry in chat.active]
        assert_covered(repo.list_messages(key, include_compacted=True))
        assert_variants(repo, key, chat, rng)
        assert_turns(repo, key, chat)
        caches.assert_current(key, chat, rng)
    for key in sorted(set(KEYS) - live.keys()):
        assert error_of(partial(caches.read, rng.choice(caches.repos), key)) is NotFoundError
    hits = repo.search(word, limit=500, roles=["user", "assistant", "system"]).items
    assert sorted((h.session.key, h.message.text, h.aside) for h in hits) == model.search(word)
    totals = [total for total in repo.usage(by="model") if total.model != "cut"]
    assert [(t.total_tokens, t.cost, t.unpriced) for t in totals] == model.usage()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_store_agrees_with_the_model(wholes, clock, connect, limit, seed):
    # Only the steps move a run: its worker neither gives signs of life nor looks for a stop.
    limit(silence_ms=SILENCE, sign_of_life_seconds=1e6, run_poll_seconds=1e6, stop_seconds=0)
    limit(long_history=1, remembered_rows=1)
    owner = f"owner-{uuid.uuid4().hex[:12]}"
    caches = Caches([whole.for_owner(owner) for whole in wholes])
    rng, model = random.Random(seed * 2 + connect.is_async), ModelWithRuns(clock)
    repo = caches.repos[0]
    repo.create_session(key="a")
    model.create_session("a")
    for role in ["user", "assistant"] * 3:  # Only whole turns are cached.
        repo.append("a", message_of(entry := Entry("red fox", role)))
        model.append("a", entry)
    caches.fill("a")
    with closing(Workers(model)) as workers:
        for _ in range(120):
            assert_agreement(repo, model, caches, rng)
            clock.now += rng.randrange(2)
            whole, repo = rng.choice(list(zip(wholes, caches.repos, strict=True)))
            real, expected = choose_step(rng, whole, repo, model, workers, caches)
            assert error_of(real) == error_of(expected), expected
        assert_agreement(repo, model, caches, rng)
    assert caches.hits
