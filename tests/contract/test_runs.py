import asyncio
import threading
from contextlib import suppress

import pytest

from chatledger import (
    AsyncRepository,
    ConflictError,
    Delta,
    InvalidInputError,
    Message,
    NotFoundError,
    Repository,
)
from tests.contract.helpers import assistant, at_once, calling, chat, result, texts, user
from tests.databases import execute
from tests.sealed import KEY


def say(run, *pieces):
    with run.stream_message(save_interval=0) as reply:
        for piece in pieces:
            reply.add_text(piece)
    return reply.message


def latest(repo):
    return repo.list_runs("chat").items[0]


def line(repo):
    return texts(repo.list_messages("chat"))


def waiting(repo, *ids):
    chat(repo, "q")
    with repo.start_run("chat") as run:
        run.append(calling(*ids))
        run.request_approval(*ids)
    return run


def test_a_run_keeps_what_it_wrote_and_when(repo, clock):
    chat(repo, "q")
    with repo.start_run("chat", key="k", name="planner", metadata={"a": 1}) as run:
        assert latest(repo).status == "running"
        clock.now += 10
        run.append(calling("c"), result("c"))
        clock.now += 10
        say(run, "Do", "ne")
    repo.append("chat", user("more"))
    found = latest(repo)
    assert (found.run_id, found.status, found.name) == (run.run_id, "complete", "planner")
    assert (found.first_token_at - found.started_at, found.ended_at - found.started_at) == (10, 20)
    assert (found.key, found.metadata) == ("k", {"a": 1})
    assert texts(repo.list_messages("chat", run=run.run_id)) == ["", "done", "Done"]
    assert texts(repo.list_messages("chat", run=run.run_id, last=1)) == ["Done"]
    assert {m.run_id for m in repo.list_messages(repo.fork_session("chat").session_id)} == {0}


def test_a_session_has_one_run_at_a_time_and_a_key_starts_one_only(repo):
    chat(repo)
    with repo.start_run("chat", key="k"), pytest.raises(ConflictError), repo.start_run("chat"):
        pass
    with pytest.raises(ConflictError, match="key"), repo.start_run("chat", key="k"):
        pass
    assert len(repo.list_runs().items) == 1


def test_of_racing_starts_one_wins(url, repo):
    chat(repo)
    tried = threading.Barrier(4)

    def start(_):
        try:
            with chats.start_run("chat"):
                tried.wait()
        except ConflictError:
            tried.wait()
            raise

    with Repository(url) as root:
        chats = root.for_owner(repo.owner)
        assert at_once(4, start).count(None) == 1


def test_a_failure_is_kept_encrypted_and_goes_with_a_redaction(connect, empty_url):
    repo = connect(empty_url, keys=[KEY])
    repo.upgrade()
    [question] = chat(repo, "card 4111")
    with suppress(KeyError), repo.start_run("chat") as run, run.stream_message() as reply:
        reply.add_text("So far")
        raise KeyError("card 4111")
    assert (latest(repo).status, latest(repo).error) == ("failed", "KeyError: 'card 4111'")
    assert repo.list_messages("chat")[-1].status == "interrupted"
    assert "card 4111" not in repr(execute(empty_url, "SELECT * FROM chatledger_runs"))
    rotated = connect(empty_url, keys=[b"n" * 32, KEY])
    rotated.reencrypt()
    repo = connect(empty_url, keys=[b"n" * 32])
    assert "4111" in latest(repo).error
    repo.redact_message("chat", question.message_id)
    assert latest(repo).error == "[removed]"


def test_a_providers_error_event_fails_the_run(repo):
    chat(repo)
    with repo.start_run("chat") as run, run.stream_message(format="openai_chat") as reply:
        reply.feed({"error": {"message": "overloaded"}})
    assert (latest(repo).status, "overloaded" in latest(repo).error) == ("failed", True)


def test_a_silent_worker_loses_its_run_and_can_write_no_more(repo, clock):
    def work():
        with repo.start_run("chat") as run, run.stream_message(save_interval=0) as reply:
            reply.add_text("So far")
            clock.now += 30_000
            assert repo.list_messages("chat")[-1].status == "interrupted"
            assert texts_of(repo.list_runs(status="abandoned")) == ["abandoned"]
            with repo.start_run("chat") as second:
                say(second, "Anew")
            with pytest.raises(ConflictError, match="lost"):
                run.append(assistant("late"))
            reply.add_text(", and late")

    def texts_of(page):
        return [run.status for run in page.items]

    chat(repo, "q")
    with pytest.raises(ConflictError, match="lost"):
        work()
    assert line(repo) == ["q", "So far", "Anew"]
    assert texts_of(repo.list_runs()) == ["complete", "abandoned"]


def test_a_follower_gets_every_step_once_from_any_cursor(repo):
    chat(repo, "q")
    with repo.start_run("chat") as run:
        following, items = repo.follow_run("chat", poll_interval=0.01), []
        run.append(calling("c"), result("c"))
        with run.stream_message(save_interval=0) as reply:
            for piece in ("Do", "ne"):
                reply.add_text(piece)
                while not items or items[-1].text != piece:
                    items.append(next(following))
    items += following

    def steps(items):
        said = "".join(item.text for item in items if isinstance(item, Delta))
        return said, [item.message_id for item in items if isinstance(item, Message)]

    written = [m.message_id for m in repo.list_messages("chat", run=run.run_id)]
    assert steps(items) == steps(list(repo.follow_run("chat"))) == ("Done", written)
    assert (
        [d.end for d in items if isinstance(d, Delta) and d.end] == [items[-1].end] == ["complete"]
    )
    with repo.start_run("chat"):
        for index, item in enumerate(items):
            if isinstance(item, Delta):
                rest = list(repo.follow_run("chat", cursor=item.cursor))
                assert steps(items[: index + 1] + rest) == steps(items)


def test_a_session_without_a_run_has_none_to_follow_or_stop(repo):
    chat(repo)
    for call in (lambda: list(repo.follow_run("chat")), lambda: repo.stop_run("chat")):
        with pytest.raises(NotFoundError, match="no run"):
            call()


def test_a_stop_ends_a_run_whose_tool_is_silent_and_its_late_result_is_not_stored(repo, limit):
    limit(stop_seconds=0)
    chat(repo, "q")
    with repo.start_run("chat") as run, run.start_run(name="child") as child:
        assert repo.stop_run("chat").status == "stopped"
        child.append(assistant("late"))
        pytest.fail("the block goes on")
    assert run.stopped
    assert [r.status for r in repo.list_runs("chat").items] == ["stopped", "stopped"]
    assert repo.list_messages("chat", run=child.run_id) == []
    assert repo.stop_run("chat").status == "stopped"


@pytest.mark.parametrize("silent", ["model", "tool"])
def test_an_async_run_is_stopped_while_it_is_silent(url, repo, limit, silent):
    limit(stop_seconds=30, run_poll_seconds=0.01)
    chat(repo, "q")

    async def answer(chats, started):
        async with chats.start_run("chat") as run:
            async with run.stream_message(save_interval=60) as reply:
                await reply.add_text("So far")
                if silent == "model":
                    started.set(), await asyncio.Event().wait()
            started.set(), await asyncio.Event().wait()
        return asyncio.current_task().cancelling()

    async def main():
        async with AsyncRepository(url) as root:
            chats, started = root.for_owner(repo.owner), asyncio.Event()
            task = asyncio.create_task(answer(chats, started))
            await started.wait()
            return (await chats.stop_run("chat")).status, await task

    assert asyncio.run(main()) == ("stopped", 0)
    assert line(repo) == ["q", "So far"]


def test_calls_wait_and_are_decided_once_and_handed_out_once(repo):
    waiting(repo, "a", "b")
    assert latest(repo).waiting_for == ["a", "b"]
    assert list(repo.follow_run("chat"))[-1].end == "waiting"
    assert all("did not run" in m.text for m in repo.get_context("chat").messages[2:])
    assert repo.decide_call("chat", "a", approved=True).waiting_for == ["b"]
    with pytest.raises(ConflictError, match="'b'"), repo.resume_run("chat"):
        pass
    repo.decide_call("chat", "b", approved=False, reason="Too dear.")
    for call_id, error in [("a", ConflictError), ("b", ConflictError), ("c", NotFoundError)]:
        with pytest.raises(error):
            repo.decide_call("chat", call_id, approved=True)
    with repo.resume_run("chat") as run:
        assert [call.id for call in run.approved] == ["a"]
        assert "may or may not" in repo.get_context("chat").messages[2].text
        run.append(result("a"))
    with pytest.raises(ConflictError), repo.resume_run("chat"):
        pass
    _, asked, denial, _ = repo.list_messages("chat")
    assert [call.approval for call in asked.tool_calls] == ["released", "denied"]
    assert (denial.tool_call_id, denial.is_error, "Too dear." in denial.text) == ("b", True, True)
    assert [run.status for run in repo.list_runs().items] == ["complete"]


def test_racing_clicks_run_a_call_once(url, repo):
    waiting(repo, "a")
    handed = []

    def click(_):
        with suppress(ConflictError):
            chats.decide_call("chat", "a", approved=True)
        with chats.resume_run("chat") as run:
            handed.extend(run.approved)

    with Repository(url) as root:
        chats = root.for_owner(repo.owner)
        at_once(6, click)
    assert [call.id for call in handed] == ["a"]


@pytest.mark.parametrize("how", ["question", "run", "branch", "stop"])
def test_an_approval_lapses(repo, how):
    run = waiting(repo, "a")
    [asked] = repo.list_messages("chat", run=run.run_id)
    if how == "run":
        with repo.start_run("chat"):
            pass
    else:
        {
            "question": lambda: repo.append("chat", user("Never mind.")),
            "branch": lambda: repo.branch("chat", asked.message_id),
            "stop": lambda: repo.stop_run("chat"),
        }[how]()
    assert repo.list_runs(status="waiting").items == []
    assert [r.run_id for r in repo.list_runs(status="stopped").items] == [run.run_id]
    with pytest.raises(ConflictError):
        repo.decide_call("chat", "a", approved=True)
    assert repo.get_message("chat", asked.message_id).tool_calls[0].approval == "lapsed"


def test_a_wait_outlasts_a_compaction_a_move_and_a_month(root, clock):
    repo, other = root.for_owner("org/ann"), root.for_owner("org/bob")
    waiting(repo, "a")
    repo.compact_messages("chat", "S", before=repo.list_messages("chat")[1].message_id)
    root.move_session("chat", from_owner=repo.owner, to_owner=other.owner)
    clock.now += 30 * 86_400_000
    waiting(repo, "b"), waiting(root.for_owner("else"), "c")
    first = root.list_runs(status="waiting", owner_prefix="org/", limit=1)
    second = root.list_runs(status="waiting", owner_prefix="org/", cursor=first.next_cursor)
    assert [run.waiting_for for run in first.items + second.items] == [["b"], ["a"]]
    other.decide_call("chat", "a", approved=True)
    with other.resume_run("chat") as run:
        assert [call.id for call in run.approved] == ["a"]
    with pytest.raises(InvalidInputError):
        repo.list_runs(owner_prefix="")
    repo.delete_session("chat")
    assert repo.list_runs().items == []


def test_a_call_that_was_cut_off_or_is_answered_cannot_be_approved(repo):
    chat(repo)
    with repo.start_run("chat") as run:
        cut = calling("whole", "done", "cut").model_copy(update={"finish_reason": "length"})
        [stored, _] = run.append(cut, result("done"))
        assert [call.id for call in stored.calls_to_run] == ["whole", "done"]
        for call_id in ("cut", "done"):
            with pytest.raises(NotFoundError, match=call_id):
                run.request_approval("whole", call_id)
    assert latest(repo).status == "complete"


def test_a_sub_agents_messages_are_not_in_the_conversation_and_no_variants(repo):
    chat(repo, "q")
    with repo.start_run("chat") as run:
        run.append(calling("c"))
        with run.start_run(name="researcher", call_id="c") as child:
            [brief] = child.append(user("brief"))
            say(child, "notes")
        run.append(result("c"))
    assert texts(repo.list_messages("chat", include_compacted=True)) == ["q", "", "done"]
    assert not any(m.variants for m in repo.list_messages("chat", variants=True))
    assert texts(repo.list_messages("chat", run=child.run_id)) == ["brief", "notes"]
    found = latest(repo)
    assert (found.name, found.parent_id, found.call_id) == ("researcher", run.run_id, "c")
    assert [i.text for i in repo.follow_run("chat") if isinstance(i, Message)] == ["", "done"]
    with pytest.raises(InvalidInputError):
        repo.switch_variant("chat", brief.message_id)


def test_a_sub_agent_can_wait_for_approval(repo):
    chat(repo, "q")
    with repo.start_run("chat") as run:
        run.append(calling("c"))
        with run.start_run(name="buyer", call_id="c") as child:
            child.append(user("brief"), calling("pay", "tip"))
            child.request_approval("pay", "tip")
    assert len(repo.list_runs(status="waiting").items) == 2
    for call_id in ("pay", "tip"):
        repo.decide_call("chat", call_id, approved=call_id == "pay")
    with repo.resume_run("chat") as run, run.start_run(name="buyer", call_id="c") as again:
        assert (run.approved, [call.id for call in again.approved]) == ([], ["pay"])
    assert [r.status for r in repo.list_runs().items] == ["complete", "complete"]
    assert (again.run_id, line(repo)) == (child.run_id, ["q", ""])


@pytest.mark.parametrize("ending", ["error", "blank", "killed", "reply"])
def test_a_run_that_gives_no_reply_puts_the_old_one_back(repo, clock, ending):
    _, old = chat(repo, "q", assistant("old"))
    with suppress(KeyError, ConflictError), repo.start_run("chat", replacing=old.message_id) as run:
        assert line(repo) == ["q"]
        with run.stream_message() as reply:
            reply.add_text("new" * (ending == "reply"))
            if ending == "killed":
                clock.now += 30_000
                assert list(repo.follow_run("chat"))[-1].end == "abandoned"
            elif ending != "blank":
                raise KeyError
    last = repo.list_messages("chat", variants=True)[-1]
    assert (last.text, len(last.variants)) == (("new", 2) if ending == "reply" else ("old", 0))


def test_the_old_reply_stays_aside_once_the_chat_has_gone_on(repo):
    _, old = chat(repo, "q", assistant("old"))
    with repo.start_run("chat", replacing=old.message_id):
        repo.append("chat", user("more"))
    assert line(repo) == ["q", "more"]


def test_a_run_cannot_go_on_on_another_line(repo):
    _, old = chat(repo, "q", assistant("old"))
    with repo.start_run("chat", replacing=old.message_id) as run:
        run.append(calling("c"))
        repo.switch_variant("chat", old.message_id)
        with pytest.raises(ConflictError, match="another line"):
            run.append(result("c"))
    assert line(repo) == ["q", "old"]


def test_a_run_is_no_part_of_a_transaction(repo):
    chat(repo)
    with repo.transaction() as view, pytest.raises(InvalidInputError), view.start_run("chat"):
        pass


def test_a_frameworks_runs_may_overlap_and_are_not_ours_to_stop(repo, clock):
    chat(repo, "q")
    first, second = (repo.record_run("chat", key, name=key, timeout=60) for key in "ab")
    child = repo.record_run("chat", "c", parent_id=first.run_id, status="complete")
    repo.append("chat", assistant("notes"), run=child)
    repo.append("chat", assistant("answer"), run=first)
    assert line(repo) == ["q", "answer"]
    assert texts(repo.list_messages("chat", run=child.run_id)) == ["notes"]
    with pytest.raises(InvalidInputError, match="framework"):
        repo.stop_run("chat")
    repo.record_run("chat", "a", status="waiting", waiting_for=["x"])
    clock.now += 61_000
    assert [(r.run_id, r.status, r.waiting_for) for r in repo.list_runs().items] == [
        (child.run_id, "complete", []),
        (second.run_id, "abandoned", []),
        (first.run_id, "waiting", ["x"]),
    ]


def test_one_decision_never_stands_for_two_calls(repo):
    chat(repo, "q")
    with repo.start_run("chat") as run:
        run.append(calling("a"))
        run.request_approval("a", "a")
        run.request_approval("a")
        run.append(calling("a"), calling("b", "b"))
        for call_id in "ab":
            with pytest.raises(InvalidInputError, match="the same id"):
                run.request_approval(call_id)
    repo.decide_call("chat", "a", approved=True)
    with repo.resume_run("chat") as run:
        assert len(run.approved) == 1
