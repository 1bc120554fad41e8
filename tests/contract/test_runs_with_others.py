"""Runs beside redaction, rewinds, forks, media, keys and a real kill."""

import os
import time
from contextlib import suppress

import pytest

from chatledger import ChatMessage, ConflictError, InvalidInputError, Repository
from tests.contract.helpers import assistant, calling, chat, result, texts, user
from tests.databases import execute
from tests.faults.clients import processes, wait_until
from tests.media.samples import models, photo, picture


def asking(repo, call_id="c", **options):
    with repo.start_run("chat", **options) as run:
        [message] = run.append(calling(call_id))
        run.request_approval(call_id)
    return message


def work_until_killed(url, owner, replacing):
    with (
        Repository(url) as root,
        root.for_owner(owner).start_run("chat", replacing=replacing) as run,
    ):
        run.append(calling("c"))
        with (
            run.start_run(name="helper", call_id="c") as child,
            child.stream_message(save_interval=0) as reply,
        ):
            reply.add_text("So far")
            time.sleep(600)


def test_a_killed_workers_run_is_abandoned_and_the_old_reply_comes_back(url, repo, monkeypatch):
    def childs_messages():
        children = [run for run in repo.list_runs("chat").items if run.parent_id]
        return [m for run in children for m in repo.list_messages("chat", run=run.run_id)]

    _, old = chat(repo, "q", assistant("old"))
    with processes((work_until_killed, url, repo.owner, old.message_id)):
        wait_until(lambda: texts(childs_messages()) == ["So far"])
    with pytest.raises(ConflictError, match="in progress"), repo.start_run("chat"):
        pass

    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + 26 * 10**9)
    assert list(repo.follow_run("chat"))[-1].end == "abandoned"
    assert [run.status for run in repo.list_runs("chat").items] == ["abandoned"] * 2
    assert [(m.text, m.status) for m in childs_messages()] == [("So far", "interrupted")]
    with repo.start_run("chat") as run:
        run.append(user("next"))
    assert texts(repo.list_messages("chat")) == ["q", "old", "next"]


@pytest.mark.parametrize("place", ["database", "folder"])
def test_a_waiting_run_with_media_outlasts_a_rotation_and_a_move(
    connect, empty_url, tmp_path, place
):
    old, new, folder = os.urandom(32), os.urandom(32), tmp_path / "media"
    media = folder.as_uri() if place == "folder" else place
    root = connect(empty_url, keys=[old], media=media)
    root.upgrade()
    chat(guest := root.for_owner("guest"))
    with guest.start_run("chat") as run:
        upload = guest.put_media(picture(1), "image/png")
        run.append(ChatMessage(role="user", parts=[upload]), calling("c"))
        with run.start_run(name="helper", call_id="c") as child:
            child.append(photo(2, text="secret"), calling("d"))
            child.request_approval("d")
    guest.decide_call("chat", "d", approved=True, reason="secret")
    assert "secret" not in repr(execute(empty_url, "SELECT * FROM chatledger_messages"))

    connect(empty_url, keys=[new, old], media=media).reencrypt()
    root = connect(empty_url, keys=[new], media=media)
    root.move_session("chat", from_owner="guest", to_owner="ann")
    ann = root.for_owner("ann")
    with ann.resume_run("chat") as run:
        with run.start_run(name="helper", call_id="c") as child:
            assert [call.approval_reason for call in child.approved] == ["secret"]
            child.append(result("d"))
        run.append(result("c"))
    assert models(ann.list_messages("chat", run=child.run_id))[0] == photo(2, text="secret")
    assert (
        next(i for i in ann.follow_run("chat") if hasattr(i, "parts")).parts == photo(1).parts[1:]
    )
    assert ann.erase_owner().media == 2
    assert execute(empty_url, "SELECT * FROM chatledger_media") == list(folder.rglob("*.*")) == []


def test_a_rewind_takes_the_sub_agents_of_what_it_deletes_and_no_others(repo):
    def answer(word, **options):
        with repo.start_run("chat", **options) as run:
            [message] = run.append(calling("c"))
            with run.start_run(call_id="c") as child, child.start_run() as inner:
                inner.append(user(f"task {word}"))
            run.append(result("c"), assistant(word))
        return message

    [question] = chat(repo, "q")
    answer("rewound", replacing=answer("aside").message_id)
    repo.rewind("chat", question.message_id)
    assert [hit.message.text for hit in repo.search("task").items] == ["task aside"]


def test_a_call_whose_arguments_were_redacted_is_not_handed_out(repo):
    chat(repo, "q")
    message = asking(repo)
    repo.decide_call("chat", "c", approved=True)
    repo.redact_message("chat", message.message_id)
    with repo.resume_run("chat") as run:
        assert run.approved == []


def test_a_redacted_denial_leaves_its_reason_nowhere(repo):
    chat(repo, "q")
    asking(repo)
    repo.decide_call("chat", "c", approved=False, reason="my card")
    repo.redact_message("chat", repo.list_messages("chat")[-1].message_id)
    assert "my card" not in repr(repo.list_messages("chat"))
    assert repo.list_messages("chat")[1].tool_calls[0].approval == "denied"


def test_a_regeneration_that_waits_can_be_regenerated(repo):
    _, old = chat(repo, "q", assistant("old"))
    with repo.start_run("chat", replacing=asking(repo, replacing=old.message_id).message_id) as run:
        run.append(assistant("new"))
    assert texts(repo.list_messages("chat")) == ["q", "new"]


def test_a_second_click_decides_no_other_call_with_the_same_id(repo):
    chat(repo, "q")
    with repo.start_run("chat") as run:
        for name in "ab":
            with run.start_run(name=name) as child:
                [message] = child.append(calling("c"))
                child.request_approval("c")
    with pytest.raises(InvalidInputError, match="message_id"):
        repo.decide_call("chat", "c", approved=True)
    assert repo.decide_call("chat", "c", approved=True, message_id=message.message_id).name == "b"
    with pytest.raises(ConflictError):
        repo.decide_call("chat", "c", approved=True, message_id=message.message_id)


def test_a_run_writes_nothing_more_once_its_question_is_gone(repo):
    chat(repo, "q")
    with suppress(ConflictError), repo.start_run("chat") as run:
        [attempt] = run.append(assistant("bad"))
        repo.delete_message("chat", attempt.message_id)
        run.append(calling("c"))
        assert len(repo.list_messages("chat")) == 2
        repo.clear_messages("chat")
        run.append(result("c"))
    assert (repo.list_messages("chat"), len(repo.list_messages("chat", include_deleted=True))) == (
        [],
        3,
    )


def test_a_fork_waits_for_no_approval(repo):
    chat(repo, "q")
    asking(repo)
    repo.fork_session("chat", key="fork")
    assert repo.list_messages("fork")[-1].tool_calls[0].approval == "lapsed"
    with pytest.raises(ConflictError):
        repo.decide_call("fork", "c", approved=True)


@pytest.mark.parametrize("is_approved", [False, True])
def test_an_edit_cannot_change_what_the_user_approves(repo, is_approved):
    chat(repo, "q")
    unasked = asking(repo)
    if is_approved:
        repo.decide_call("chat", "c", approved=True)
    [call] = repo.get_message("chat", unasked.message_id).tool_calls
    changed = (call.model_copy(update={name: "other"}) for name in ("arguments", "name", "id"))
    for calls in *([each] for each in changed), [call, call], [], unasked.tool_calls:
        with pytest.raises(ConflictError, match="approval"):
            repo.update_message("chat", unasked.message_id, tool_calls=calls)
    repo.update_message("chat", unasked.message_id, content="May I?", tool_calls=[call])
    if not is_approved:
        repo.decide_call("chat", "c", approved=True)
    approved = repo.get_message("chat", unasked.message_id).tool_calls
    with repo.resume_run("chat") as run:
        assert [(c.name, c.arguments) for c in run.approved] == [(call.name, call.arguments)]
        with pytest.raises(ConflictError):  # It would be handed out again.
            repo.update_message("chat", unasked.message_id, tool_calls=approved)
    assert repo.update_message("chat", unasked.message_id, tool_calls=[]).tool_calls == []


def test_an_edit_cannot_change_a_call_for_which_a_framework_waits(repo):
    chat(repo, "q")
    run = repo.record_run("chat", "k", status="waiting", waiting_for=["c"])
    [message] = repo.append("chat", calling("c", "free"), run=run)
    asked, free = message.tool_calls
    repo.update_message("chat", message.message_id, tool_calls=[asked])
    with pytest.raises(ConflictError, match="approval"):
        repo.update_message(
            "chat", message.message_id, tool_calls=[free.model_copy(update={"id": "c"})] * 2
        )


def test_redacting_a_call_under_approval_stops_its_run(repo):
    chat(repo, "q")
    repo.redact_message("chat", asking(repo).message_id)
    assert [(r.status, r.waiting_for) for r in repo.list_runs("chat").items] == [("stopped", [])]
    with pytest.raises(ConflictError):
        repo.decide_call("chat", "c", approved=True)


def test_a_run_does_not_begin_to_wait_for_a_redacted_call(repo):
    chat(repo, "q")
    with repo.start_run("chat") as run:
        [message] = run.append(calling("c"))
        run.request_approval("c")
        repo.redact_message("chat", message.message_id)
    assert [run.status for run in repo.list_runs("chat").items] == ["stopped"]
