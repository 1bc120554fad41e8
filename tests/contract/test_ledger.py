import io
import random
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import permutations

import pytest
from sqlalchemy import func, select

from chatledger import ConflictError, InvalidInputError, Message, NotFoundError, Repository, Usage
from chatledger.context import estimate_tokens
from chatledger.db.schema import metadata, spend
from tests.contract.helpers import assistant, at_once, chat, user

DAY = 86_400_000
PAID = Usage(prompt_tokens=1000, completion_tokens=100, cost=Decimal("0.5"))
WORDS = "Eight words that a model might have said. "


def paid(text="Yes."):
    return assistant(text, model="m", usage=PAID)


def by_the_token(message):
    return Decimal(message.total_tokens) / 1000


def spent(chats, **options):
    return sum(total.cost or 0 for total in chats.usage(**options))


def scalars(repo, query):
    def read(sync):
        return sync._store.read(lambda scope: scope.scalars(query))

    return read(repo) if isinstance(repo, Repository) else repo.run_sync(read)


def backup_of(repo, **options):
    file = io.BytesIO()
    repo.export_file(file, format="chatledger", **options)
    return file.getvalue()


def restore(repo, backup, **options):
    assert not repo.import_file(io.BytesIO(backup), format="chatledger", **options).failed


def test_spend_outlives_its_messages_and_stays_with_who_spent_it(root):
    ann, bob = root.for_owner("ann"), root.for_owner("bob")
    _, reply = chat(ann, "q", paid())
    ann.redact_message("chat", reply.message_id)
    ann.fork_session("chat", key="fork")
    ann.purge_session("chat")
    chat(ann, paid(), key="moved")
    root.move_session("moved", from_owner="ann", to_owner="bob")
    assert (spent(ann), bob.usage()) == (1, [])
    assert spent(ann, session=reply.session_id) == Decimal("0.5")
    with pytest.raises(NotFoundError):
        bob.usage(reply.session_id)


def test_an_id_that_a_purge_has_freed_is_charged_again(repo):
    for _ in range(2):
        repo.create_session(1)
        repo.append(1, Message.from_model(paid(), message_id=1))
        repo.append(1, Message.from_model(paid(), message_id=1))  # A repeat.
        repo.purge_session(1)
    assert spent(repo) == 1


def test_imports_and_inherited_messages_are_not_spend(repo):
    chat(repo, "q", paid(), Message.from_model(paid(), inherited=True))
    text = repo.export_history("chat").to_json().replace('"0.5"', '"999"').encode()
    repo.import_history(io.BytesIO(text), key="again")
    repo.import_file(io.BytesIO(text))
    assert repo.list_messages("again")[1].total_tokens == 1100
    assert [(t.messages, t.cost) for t in repo.usage()] == [(1, Decimal("0.5"))]


def test_a_reply_without_counts_is_unpriced(repo):
    chat(repo, "q", assistant("part of the response that follows"), paid(), "q", assistant("a"))
    with repo.stream_message("chat") as reply:
        reply.add_text(WORDS)
    [total] = repo.usage()
    assert (total.messages, total.unpriced, total.estimated, total.total_tokens) == (3, 2, 0, 1100)


def test_a_call_without_a_message_counts_once_for_its_key(connect, url):
    repo = connect(url, price=by_the_token).for_owner(f"keys-{random.random()}")
    chat(repo, "q")
    for session in (None, "chat") * 2:
        repo.record_usage(Usage(prompt_tokens=7), model="m", name="title", key="k", session=session)
    repo.record_usage(PAID, model="m\0" * 200)
    found = [(t.name, t.messages, t.cost) for t in repo.usage(by="name")]
    assert found == [("", 1, Decimal("0.5")), ("title", 2, Decimal("0.014"))]
    assert repo.usage("chat")[0].prompt_tokens == 7
    with pytest.raises(NotFoundError):
        repo.record_usage(PAID, model="m", session="other")


def test_a_run_has_its_own_calls_and_its_sub_agents(repo):
    chat(repo, "q", paid())
    with repo.start_run("chat", name="planner") as run:
        run.append(paid())
        run.record_usage(PAID, model="m", name="title")
        with run.start_run(name="researcher") as child, child.stream_message() as reply:
            reply.usage = PAID
    driven = repo.record_run("chat", "key", name="driven")
    repo.append("chat", paid(), run=driven)
    repo.record_usage(PAID, model="m", run=driven)
    calls = {run.name: run.usage.messages for run in repo.list_runs().items}
    assert calls == {"planner": 3, "researcher": 1, "driven": 2}
    assert repo.record_run("chat", "key", status="complete").usage.cost == 1
    names = {total.name: total.messages for total in repo.usage(by="name")}
    assert names == {"": 1, "planner": 1, "title": 1, "researcher": 1, "driven": 2}
    runs = {total.run_id: total.messages for total in repo.usage(by="run")}
    assert runs == {0: 1, run.run_id: 2, child.run_id: 1, driven.run_id: 2}


@pytest.fixture
def priced(connect, url):
    return connect(url, price=by_the_token).for_owner(f"priced-{random.random()}")


def test_a_stopped_reply_is_estimated_from_its_text_and_its_context(priced):
    chat(priced, "q", paid(), WORDS)
    with priced.stream_message("chat", model="cut", save_interval=0) as reply:
        reply.add_text(WORDS * 10)
        during = priced.usage(by="model")[0]  # What a kill would leave.
        priced.stop_message("chat", reply.message.message_id)
    [total, _] = priced.usage(by="model")
    assert total == during
    assert (total.messages, total.estimated, total.cost) == (1, 1, by_the_token(total))
    assert 1108 < total.prompt_tokens < 1130
    assert 80 < total.completion_tokens < 180


def test_an_estimate_trusts_no_imported_counts(priced):
    forged = Message(role="assistant", content="a", prompt_tokens=10**9, inherited=True)
    chat(priced, WORDS * 10, "q", "q", "q", forged)
    priced.append("chat", Message(role="assistant", content=WORDS, status="interrupted"))
    [total] = priced.usage()
    assert (total.estimated, 90 < total.total_tokens < 220) == (1, True)


def test_an_edited_export_does_not_make_a_long_context_cheap(priced):
    chat(priced, "SHORT", paid())
    edited = priced.export_history("chat").to_json().replace("SHORT", WORDS * 1000)
    priced.import_history(io.BytesIO(edited.encode()), key="edited")
    priced.append("edited", Message(role="assistant", content="a", status="interrupted"))
    assert priced.usage("edited")[0].prompt_tokens > 8000


@pytest.mark.parametrize("meanwhile", ["stop_run", "clear_messages", "purge_session"])
def test_a_reply_that_comes_too_late_for_its_run_is_spend_once(repo, limit, meanwhile):
    limit(stop_seconds=0, run_poll_seconds=1e6)
    chat(repo, "q")
    with suppress(ConflictError, NotFoundError), repo.start_run("chat") as run:
        getattr(repo, meanwhile)("chat")
        with suppress(ConflictError, NotFoundError):
            run.append(paid())
        run.append(paid())
    assert [(t.messages, t.cost) for t in repo.usage()] == [(1, Decimal("0.5"))]


def test_a_late_repeat_of_a_stored_reply_is_not_spend_again(repo, limit):
    limit(stop_seconds=0, run_poll_seconds=1e6)
    chat(repo, "q")
    with repo.start_run("chat") as run:
        run.append(reply := Message.from_model(paid(), key="k"))
        repo.stop_run("chat")
        run.append(reply)
    assert spent(repo) == Decimal("0.5")


def test_the_counts_at_a_streams_start_do_not_make_its_text_free(priced):
    chat(priced, "q")
    usage = {"input_tokens": 500, "output_tokens": 1}
    message = {"role": "assistant", "model": "m", "content": [], "usage": usage}
    block = {"type": "text", "text": WORDS * 10}
    with priced.stream_message("chat", format="anthropic") as reply:
        reply.feed({"type": "message_start", "message": message})
        reply.feed({"type": "content_block_start", "index": 0, "content_block": block})
    [total] = priced.usage()
    assert (total.estimated, total.prompt_tokens, total.completion_tokens > 80) == (1, 500, True)


@pytest.mark.parametrize(("told", "estimated"), [(1, 1), (90, 0)])
def test_early_counts_from_the_host_do_not_make_the_text_free(priced, told, estimated):
    chat(priced, "q")
    with suppress(OSError), priced.stream_message("chat", model="m") as reply:
        reply.usage = Usage(prompt_tokens=500, completion_tokens=told)
        reply.add_text(WORDS * 10)
        raise OSError
    [total] = priced.usage()
    assert (total.estimated, total.prompt_tokens) == (estimated, 500)
    assert total.completion_tokens > 80


@pytest.mark.parametrize("meanwhile", ["stop", "purge"])
def test_counts_that_come_late_replace_an_estimate_even_a_folded_one(priced, limit, meanwhile):
    limit(unfolded_entries=0, stop_seconds=0)
    chat(priced, "q")
    with suppress(NotFoundError), priced.stream_message("chat", model="m") as reply:
        assert priced.usage()[0].estimated == 1
        if meanwhile == "stop":
            priced.stop_message("chat", reply.message.message_id)
        else:
            priced.purge_session("chat")
        reply.final = assistant("a", model="dated", usage=PAID)
    found = [(t.model, t.messages, t.estimated, t.cost) for t in priced.usage(by="model")]
    assert found == [("dated", 1, 0, Decimal("0.5"))]


@pytest.mark.parametrize("heir", ["", "acme/"])
def test_an_erasure_keeps_totals_without_the_name(root, limit, heir):
    limit(unfolded_entries=1, ledger_page=2)
    ann = root.for_owner("acme/ann")
    chat(ann, paid(), paid(), Message.from_model(paid(), created_at=DAY))
    ann.record_usage(PAID, model="other", name="title")
    before, backup = root.usage(by=["day", "model"], all_owners=True), backup_of(ann)
    ann.erase_owner(bill_to=heir, dry_run=True)
    assert spent(ann) == 2
    with pytest.raises(InvalidInputError, match="bill_to"):
        ann.erase_owner(bill_to="acme/ann")
    ann.erase_owner(bill_to=heir)
    for table in metadata.sorted_tables:
        assert "acme/ann" not in scalars(root, select(table.c.owner))
    [kept] = root.usage(by=["run", "name"], all_owners=True)
    assert (kept.owner, kept.session_id, kept.name, kept.messages) == (heir, 0, "", 4)
    root.for_owner(heir).erase_owner()
    restore(ann, backup)
    assert root.usage(by=["day", "model"], all_owners=True) == before


def test_backups_carry_the_ledger_and_the_runs_once(root, connect, tmp_path):
    ann, gone = root.for_owner("ann"), root.for_owner("gone")
    chat(gone, paid())
    gone.purge_session("chat")
    chat(ann, "q", paid())
    with ann.start_run("chat", name="planner") as run, run.stream_message() as reply:
        early = backup_of(root, all_owners=True)
        with run.start_run(name="child") as child:
            child.append(paid())
        reply.usage = PAID
    late, groups = backup_of(root, all_owners=True), ["run", "name", "model", "day"]
    copy = connect(f"sqlite:///{tmp_path}/copy.db")
    copy.upgrade()
    restore(copy, early, all_owners=True)
    copy.for_owner("ann").purge_session("chat")
    for backup in late, late, early:
        for target in root, copy:
            restore(target, backup, all_owners=True)
    assert spent(copy, all_owners=True) == 2
    assert copy.usage(by=groups, all_owners=True) == root.usage(by=groups, all_owners=True)
    assert copy.list_runs(owner_prefix="") == root.list_runs(owner_prefix="")
    assert len(copy.for_owner("ann").list_messages("chat", run=child.run_id)) == 1


def test_any_span_is_the_sum_of_its_calls_folded_or_not(root, limit, clock):
    limit(unfolded_entries=10, fold_size=25)
    rng, first = random.Random(1), int(datetime(2026, 11, 1, tzinfo=UTC).timestamp() * 1000)
    edges = [first + days * DAY + ms for days in (-900, 0, 1, 29, 30, 61, 92) for ms in (-1, 0, 9)]
    calls = []
    for count in 35, 3:  # The latter are too few to be folded.
        for owner in "org/a", "org/b":
            new = [(rng.choice(edges), rng.randrange(10**25)) for _ in range(count)]
            replies = (
                Message(role="assistant", created_at=at, cost=Decimal(f"{n}e-27")) for at, n in new
            )
            chat(root.for_owner(owner), *replies, key=str(count))
            calls += new
        root.usage(owner_prefix="org/")
    chat(root.for_owner("other"), paid())
    assert scalars(root, select(func.count()).where(spend.c.fold == 0)) == [7]
    for _ in range(40):
        since, until = rng.choice([None, *edges]), rng.choice([None, None, *edges])
        by = rng.choice(["owner", "model", "day", "session"])
        totals = root.usage(by=by, since=since, until=until, owner_prefix="org/")
        within = [n for at, n in calls if (since or 0) <= at < (until or 2**63)]
        assert sum(total.messages for total in totals) == len(within)
        assert sum(int(total.cost.scaleb(27)) for total in totals) == sum(within)
    assert root.usage(since=datetime.max.replace(tzinfo=UTC) - timedelta(1), all_owners=True) == []


def test_folds_beside_appends_lose_and_repeat_nothing(url, limit):
    from chatledger import Repository

    limit(unfolded_entries=1, fold_size=3)
    with Repository(url) as root:
        repo = root.for_owner(f"busy-{random.random()}")

        def work(index):
            seen = []
            chat(repo, key=str(index))
            for _ in range(8):
                repo.append(str(index), paid())
                seen.append(spent(repo))
            return seen

        for seen in at_once(4, work):
            assert seen == sorted(set(seen))
        assert spent(repo) == 16


def test_a_total_waits_for_no_open_transaction(repo, limit):
    limit(unfolded_entries=0, pool_wait_seconds=1)
    chat(repo, paid(), user("q"), paid())
    with repo.transaction() as joined:
        joined.append("chat", paid())
        assert (spent(repo), spent(joined)) == (1, Decimal("1.5"))
    assert spent(repo) == Decimal("1.5")


def ledger_report(repo, backup, **options):
    report = repo.import_file(io.BytesIO(backup), format="chatledger", **options)
    assert not report.failed
    return [e.reason for e in report.imported + report.skipped if "ledger" in e.title]


@pytest.fixture
def elsewhere():
    with Repository("sqlite://") as other:
        other.upgrade()
        yield other


@pytest.mark.parametrize("order", list(permutations(range(4), 2)), ids=str)
def test_calls_and_the_totals_of_their_erasure_count_once(root, elsewhere, order):
    ann, team, firm = map(elsewhere.for_owner, ("ann", "team", "firm"))
    chat(ann, paid())
    backups = [backup_of(ann)]
    ann.append("chat", paid())
    backups.append(backup_of(ann))
    ann.erase_owner(bill_to="team")
    backups.append(backup_of(team))
    team.erase_owner(bill_to="firm")
    backups.append(backup_of(firm))
    for number in *order, *range(4):
        restore(root, backups[number], all_owners=True)
        [total] = root.usage(by="model", all_owners=True)
        assert total.messages == 2 or number == order[0] == 0
    assert (total.total_tokens, total.cost) == (2200, 1)


def test_a_backup_restored_under_two_owners_is_spend_of_the_first(root, elsewhere):
    chat(elsewhere, paid(), paid())
    ann, bob, backup = root.for_owner("ann"), root.for_owner("bob"), backup_of(elsewhere)
    counted = ["2 of its calls are counted already"]
    assert [ledger_report(each, backup) for each in (ann, bob, ann)] == [[""], counted, counted]
    chat(ann, paid(), key="own")
    assert ledger_report(bob, backup_of(ann)) == ["3 of its calls are counted already"]
    assert (spent(ann), bob.usage()) == (Decimal("1.5"), [])
    assert ledger_report(elsewhere.for_owner("back"), backup_of(ann)) == ["", *counted]
    ann.erase_owner(bill_to="heir")
    assert ledger_report(bob, backup) == counted


@pytest.mark.parametrize("first", [None, "stop_run", "purge_session"])
def test_spend_that_comes_after_an_erasure_goes_to_the_heir(root, limit, first):
    limit(stop_seconds=0, run_poll_seconds=1e6)
    ann = root.for_owner("ann")
    chat(ann, "q")
    driven = ann.record_run("chat", "driven", name="agent")
    with suppress(NotFoundError), ann.start_run("chat", name="agent") as run:
        if first:
            getattr(ann, first)("chat")
        ann.erase_owner(bill_to="team")
        ann.record_usage(PAID, model="m", run=driven)
        root.for_owner("team").erase_owner(bill_to="firm")
        for _ in range(2):
            run.record_usage(PAID, model="m", key="once")
            with suppress(NotFoundError):
                run.append(paid())
    [kept] = root.usage(by=["run", "name"], all_owners=True)
    assert (kept.owner, kept.session_id, kept.name, kept.messages) == ("firm", 0, "", 3)
    for table in metadata.sorted_tables:
        assert not {"ann", "team"} & {*scalars(root, select(table.c.get("heir", table.c.owner)))}
    chat(ann, paid())
    assert spent(ann) == Decimal("0.5")


@pytest.mark.parametrize("streamed", [False, True])
def test_an_estimate_covers_a_long_prompt(priced, streamed):
    chat(priced, WORDS * 1000, *["q"] * 2100)
    prompt = sum(estimate_tokens(message.to_model()) for message in priced.list_messages("chat"))
    if streamed:
        with priced.stream_message("chat") as reply:
            assert priced.usage()[0].prompt_tokens > 2000 * estimate_tokens(user("q"))
            priced.stop_message("chat", reply.message.message_id)
    else:
        priced.append("chat", Message(role="assistant", content="a", status="interrupted"))
    assert priced.usage()[0].prompt_tokens == prompt
