"""Following and stopping a reply."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AsyncExitStack, suppress

import pytest
from sqlalchemy import Engine, Pool, event

from chatledger import (
    AsyncRepository,
    ConflictError,
    Delta,
    InvalidInputError,
    Message,
    Repository,
    Usage,
)
from tests.contract.helpers import chat
from tests.databases import execute, plain_engine
from tests.formats.events import events_of, researched
from tests.storage.statements import recorded


def follow(repo, message, **options):
    return repo.follow_message("chat", message.message_id, poll_interval=0.005, **options)


def joined(deltas):
    return "".join(d.text for d in deltas), "".join(d.reasoning for d in deltas)


def ownerless(repo, text="So far"):
    """A reply whose writer keeps its text in the row, or has died."""
    return chat(repo, Message(role="assistant", status="streaming", content=text))[0]


def test_every_cursor_gives_the_rest_once_during_the_reply_and_after_it(repo):
    chat(repo)
    with repo.stream_message("chat", save_interval=0) as reply:
        following = follow(repo, reply.message)
        seen = [next(following)]
        reply.add_reasoning("Hmm")
        seen.append(next(following))
        for piece in ["Hi\0 ", "😀\ud83d", "\ude00", "!"]:
            reply.add_text(piece)
            seen.append(next(following))
        assert [d.text for d in seen] == ["", "", "Hi\0 ", "😀", "😀", "!"]
        assert next(follow(repo, reply.message, cursor=seen[2].cursor)).text == "😀😀!"
    seen += following
    assert [d.end for d in seen] == [""] * 6 + ["complete"]
    assert (seen[-1].message, joined(seen)) == (reply.message, ("Hi\0 😀😀!", "Hmm"))
    for count, delta in enumerate(seen, 1):
        rest = list(follow(repo, reply.message, cursor=delta.cursor))
        assert (joined(seen[:count] + rest), rest[-1].end) == (joined(seen), "complete")
    with pytest.raises(InvalidInputError, match="cursor"):
        next(follow(repo, reply.message, cursor="1"))


def test_a_follower_beside_the_writer_gets_the_text_of_the_finished_reply(repo):
    chat(repo)
    with ThreadPoolExecutor() as pool:
        with repo.stream_message("chat", format="anthropic", save_interval=0) as reply:
            deltas = pool.submit(list, follow(repo, reply.message))
            for fed in events_of("anthropic", researched()):
                reply.feed(fed)
        assert joined(deltas.result()) == ("High tide is at six", "First thought\nSecond thought")


def test_a_pause_does_not_hide_the_text(repo):
    chat(repo)
    with repo.stream_message("chat", save_interval=0.05) as reply:
        for piece in "abc":
            reply.add_text(piece)
        following, text = follow(repo, reply.message, abandoned_after=4), ""
        while text != "abc":
            text += next(following).text


def test_a_silent_writer_gives_signs_of_life_that_are_no_writes(repo, limit):
    limit(sign_of_life_seconds=0.02)
    chat(repo)
    with repo.stream_message("chat") as reply:
        version, deadline = repo.get_session("chat").version, time.monotonic() + 10
        while (seen := repo.list_messages("chat")[0]).updated_at == seen.created_at:
            assert time.monotonic() < deadline
        assert repo.get_session("chat").version == version
    assert reply.message.status == "complete"


def test_a_reply_that_is_saved_whole_is_followed_until_it_is_abandoned(repo, clock):
    message = ownerless(repo)
    following = follow(repo, message)
    assert next(following).text == "So far"
    clock.now += 29_000
    repo.update_message("chat", message.message_id, content="So far, so good")
    assert next(following).text == ", so good"
    clock.now += 31_000
    [last] = following
    assert (last.end, last.text, last.message.status) == ("abandoned", "", "streaming")


@pytest.mark.parametrize("how", ["delete_message", "delete_session", "purge_session"])
def test_a_deleted_reply_says_so(repo, how):
    message = ownerless(repo)
    following = follow(repo, message)
    next(following)
    getattr(repo, how)("chat", *[message.message_id] * (how == "delete_message"))
    assert [(d.end, d.text, d.message) for d in following] == [("deleted", "", None)]


def test_after_an_edit_no_more_text_comes_and_the_end_has_the_message(repo):
    chat(repo)
    with repo.stream_message("chat", save_interval=0) as reply:
        reply.add_text("PIN ")
        following = follow(repo, reply.message)
        next(following)
        repo.update_message("chat", reply.message.message_id, content="[redacted]")
        reply.add_text("1234")
    assert [(d.text, d.message.text) for d in following] == [("", "[redacted]")]


def test_a_transaction_cannot_wait_for_a_reply(repo):
    message = ownerless(repo)
    with repo.transaction() as tx, pytest.raises(InvalidInputError, match="transaction"):
        list(follow(tx, message))


def test_a_stop_ends_the_block_quietly_and_all_agree_on_the_text(repo, limit):
    limit(stop_seconds=30)
    chat(repo)
    with ThreadPoolExecutor() as pool:
        with repo.stream_message("chat", save_interval=0.05) as reply:
            reply.usage, reply.metadata["seen"] = Usage(prompt_tokens=3), True
            reply.add_text("High ")
            deltas = pool.submit(list, follow(repo, reply.message))
            stopping = pool.submit(repo.stop_message, "chat", reply.message.message_id)
            for _ in range(5000):
                with suppress(Exception):  # A host's own handler does not swallow the stop.
                    reply.add_text("tide ")
                time.sleep(0.002)
            pytest.fail("the block went on")
        [stored] = repo.list_messages("chat")
        assert stopping.result().text == joined(deltas.result())[0] == stored.text
    assert (reply.stopped, stored.status, deltas.result()[-1].end) == (True, *["interrupted"] * 2)
    assert (stored.text[:5], stored.prompt_tokens, stored.metadata) == ("High ", 3, {"seen": True})


@pytest.mark.parametrize(("save_interval", "text"), [(0, "High "), (60, "High tide")])
def test_a_stop_that_could_not_wait_loses_nothing_from_before_it(repo, limit, save_interval, text):
    limit(stop_seconds=0)
    chat(repo)
    with repo.stream_message("chat", save_interval=save_interval) as reply:
        reply.add_text("High ")
        assert repo.stop_message("chat", reply.message.message_id).status == "interrupted"
        reply.add_text("tide")
    assert (reply.stopped, reply.message.status, reply.message.text) == (True, "interrupted", text)


def test_a_stop_ends_a_dead_writers_reply_and_leaves_a_finished_one(repo, limit):
    limit(stop_seconds=0.2)
    dead, finished = chat(repo, Message(role="assistant", status="streaming", content="So"), "q")
    with pytest.raises(ConflictError):
        repo.stop_message("chat", dead.message_id, expected_version=99)
    stopped = repo.stop_message("chat", dead.message_id)
    assert (stopped.status, stopped.text) == ("interrupted", "So")
    assert [repo.stop_message("chat", m.message_id) for m in (dead, finished)] == [
        stopped,
        finished,
    ]


def test_a_stop_reaches_the_block_from_a_task_group(url, run, limit):
    limit(stop_seconds=0)

    async def scenario():
        async with AsyncRepository(url) as root:
            repo = root.for_owner(uuid.uuid4().hex)
            await repo.create_session(key="chat")
            async with (
                repo.stream_message("chat", save_interval=0) as reply,
                asyncio.TaskGroup() as tasks,
            ):
                await repo.stop_message("chat", reply.message.message_id)
                tasks.create_task(reply.add_text("late"))
            return reply.stopped

    assert run(scenario())


def test_200_followers_get_everything_and_leave_the_connections_to_the_writer(url, run):
    held, most = set(), []

    def taken(connection, record, proxy):
        held.add(record)
        most.append(len(held))

    def returned(connection, record):
        held.discard(record)

    async def text_of(deltas):
        return "".join([delta.text async for delta in deltas])

    async def scenario():
        async with AsyncRepository(url) as root:
            repo = root.for_owner(uuid.uuid4().hex)
            await repo.create_session(key="chat")
            async with repo.stream_message("chat", save_interval=0) as reply:
                texts = asyncio.gather(*(text_of(follow(repo, reply.message)) for _ in range(200)))
                for number in range(30):
                    await reply.add_text(f"{number} ")
            return set(await texts), reply.message.text

    for name, listener in (("checkout", taken), ("checkin", returned)):
        event.listen(Pool, name, listener)
    try:
        texts, whole = run(scenario())
    finally:
        event.remove(Pool, "checkout", taken)
        event.remove(Pool, "checkin", returned)
    assert texts == {whole}
    assert max(most) <= 3  # Two followers and the writer.


def test_a_follower_does_not_queue_behind_all_the_writers(url, run, limit):
    """Or each pair of them would wait for the whole queue, and the last time out."""
    limit(pool_size=1)
    order = []

    async def noted(name, call):
        await call
        order.append(name)

    async def scenario():
        async with AsyncRepository(url) as root:
            repo = root.for_owner(uuid.uuid4().hex)
            await repo.create_session(key="chat")
            [reply] = await repo.append("chat", Message(role="assistant", content="Done."))
            others = [noted("other", repo.get_session("chat")) for _ in range(20)]
            following = noted("follower", anext(repo.follow_message("chat", reply.message_id)))
            await asyncio.gather(*others, following)

    run(scenario())
    assert order.index("follower") < 10


def test_a_crowd_of_followers_waits_for_as_long_as_its_queue_moves(tmp_path, limit):
    def slowly(*_):
        time.sleep(0.02)

    with Repository(f"sqlite:///{tmp_path}/chat.db") as repo, ThreadPoolExecutor(100) as pool:
        repo.upgrade()
        [reply] = chat(repo, Message(role="assistant", content="Done."))
        limit(pool_wait_seconds=2)  # Their 300 statements take at least 3 seconds.
        event.listen(Engine, "before_cursor_execute", slowly)
        try:
            seen = list(pool.map(lambda _: [*follow(repo, reply)][-1].text, range(100)))
        finally:
            event.remove(Engine, "before_cursor_execute", slowly)
    assert seen == ["Done."] * 100


def test_the_writers_own_repository_hands_over_what_is_not_yet_saved(repo, connect, url):
    chat(repo)
    other = connect(url).for_owner(repo.owner)
    with repo.stream_message("chat", save_interval=60) as reply:
        following = repo.follow_message("chat", reply.message.message_id, poll_interval=60)
        next(following)
        reply.add_text("Unsaved")
        seen = next(following)
        assert (seen.text, other.list_messages("chat")[0].text) == ("Unsaved", "")
        # As after a kill, the database has less than the cursor stands for.
        resumed = follow(other, reply.message, cursor=seen.cursor)
        assert next(resumed).text == ""
        reply.add_text(", and more")
    assert joined(list(resumed))[0] == joined(list(following))[0] == ", and more"


def test_a_delta_that_waits_for_its_save_is_not_overtaken_in_memory(url, run):
    async def main():
        async with AsyncRepository(url) as root:
            repo = root.for_owner(uuid.uuid4().hex)
            await repo.create_session(key="chat")
            async with repo.stream_message("chat", save_interval=0) as reply:
                await asyncio.gather(reply.add_text("one "), reply.add_text("two "))
                following = follow(repo, reply.message)
                seen = [await anext(following)]
                await reply.add_text("three")
            seen += [delta async for delta in following]
            assert joined(seen)[0] == reply.message.text == "one two three"

    run(main())


KILLED_WRITER = """
import os, sys, chatledger, tests.sealed
repo = chatledger.Repository(sys.argv[1]).for_owner(sys.argv[2])
with repo.stream_message("chat", save_interval=1) as reply:
    reply.add_text("Saved")
    while not repo.list_messages("chat")[0].text:
        pass
    following = repo.follow_message("chat", reply.message.message_id)
    next(following)
    reply.add_text(" and lost")
    seen = next(following)
    print(seen.cursor, seen.text, flush=True)
    os._exit(9)
"""


def test_text_that_a_follower_saw_and_a_kill_lost_is_not_joined_to_other_text(repo, url):
    chat(repo)
    command = [sys.executable, "-c", KILLED_WRITER, url, repo.owner]
    cursor, seen = subprocess.run(command, capture_output=True, text=True).stdout.split(" ", 1)
    [reply] = repo.list_messages("chat")
    assert (seen, reply.text) == (" and lost\n", "Saved")

    def resumed():
        deltas = list(follow(repo, reply, cursor=cursor, abandoned_after=0.001))
        return joined(deltas)[0], deltas[-1].end, deltas[-1].message.text

    assert resumed() == ("", "abandoned", "Saved")
    repo.update_message("chat", reply.message_id, content="Saved, and written anew")
    assert resumed() == ("", "abandoned", "Saved, and written anew")
    repo.update_message("chat", reply.message_id, content="Saved and lost and found")
    assert resumed() == (" and found", "abandoned", "Saved and lost and found")


def test_the_writers_own_repository_hands_over_the_end_without_waiting_for_a_poll(repo):
    chat(repo)
    with ThreadPoolExecutor() as pool:
        with repo.stream_message("chat") as reply:
            following = repo.follow_message("chat", reply.message.message_id, poll_interval=60)
            next(following)
            deltas = pool.submit(list, following)
            time.sleep(0.05)  # Until it listens.
            reply.add_text("Last words")
        assert joined(deltas.result(timeout=40))[0] == "Last words"


def test_polls_leave_nothing_behind_while_the_writer_is_silent(tmp_path):
    def futures_after(polls):
        for _ in range(polls):
            assert polled.acquire(timeout=60)
        gc.collect()
        return sum(type(thing) is Future for thing in gc.get_objects())

    def note(connection, cursor, statement, *rest):
        if "UNION ALL" in statement:
            polled.release()

    polled, engine = threading.Semaphore(0), plain_engine(f"sqlite:///{tmp_path}/chat.db")
    event.listen(engine, "before_cursor_execute", note)
    with Repository(engine) as repo, ThreadPoolExecutor() as pool:
        repo.upgrade()
        chat(repo)
        with repo.stream_message("chat") as reply:
            pool.submit(list, follow(repo, reply.message))
            assert futures_after(1) + 40 > futures_after(60)


def test_a_poll_that_stalls_holds_up_only_the_follower_that_makes_it(tmp_path):
    stalled, released = threading.Event(), threading.Event()

    def stall_a_shared_poll(connection, cursor, statement, *rest):
        if "UNION ALL" in statement and " OR " in statement and not stalled.is_set():
            stalled.set()
            released.wait(120)

    with Repository(f"sqlite:///{tmp_path}/chat.db") as repo, ThreadPoolExecutor() as pool:
        repo.upgrade()
        replies = chat(repo, *[Message(role="assistant", status="streaming")] * 2)
        event.listen(Engine, "before_cursor_execute", stall_a_shared_poll)
        try:
            followers = [pool.submit(list, follow(repo, reply)) for reply in replies]
            assert stalled.wait(60)
            repo.delete_session("chat")
            [ended] = wait(followers, 60, FIRST_COMPLETED).done
            assert ended.result()[-1].end == "deleted"
        finally:
            released.set()
    event.remove(Engine, "before_cursor_execute", stall_a_shared_poll)


def test_a_follower_in_another_process_tells_the_writer_to_save_sooner(repo, connect, url, limit):
    limit(sign_of_life_seconds=0.02)
    chat(repo)
    with repo.stream_message("chat") as reply:
        following = follow(connect(url).for_owner(repo.owner), reply.message)
        next(following)
        reply.add_text("a")
        assert next(following).text == "a"
        marked = f"SELECT followed FROM chatledger_messages WHERE owner = '{repo.owner}'"
        assert execute(url, marked) == [(True,)]
    assert reply.message.status == "complete"


def test_the_followers_of_many_owners_replies_and_runs_share_their_polls(url, run):
    async def until_the_end(items):
        return [item.end async for item in items if isinstance(item, Delta)][-1]

    async def scenario():
        async with AsyncRepository(url) as root, AsyncExitStack() as blocks:
            views = [root.for_owner(uuid.uuid4().hex) for _ in range(12)]
            followers = []
            for view in views:
                await view.create_session(key="chat")
                [reply] = await view.append("chat", Message(role="assistant", status="streaming"))
                await view.record_run("chat", "run")
                blocks.push_async_callback(view.record_run, "chat", "run", status="complete")
                blocks.push_async_callback(view.delete_message, "chat", reply.message_id)
                followers += [
                    view.follow_message("chat", reply.message_id),
                    view.follow_run("chat"),
                ]
            for follower in followers:
                await anext(follower)
            with recorded() as statements:
                ends = asyncio.gather(*map(until_the_end, followers))
                while len(statements) < 6:
                    await asyncio.sleep(0.01)
            await blocks.aclose()
            return await ends, statements

    ends, statements = run(scenario())
    assert ends == ["deleted", "complete"] * 12
    assert all(statement[0].count(" OR ") >= 11 for statement in statements)


@pytest.mark.parametrize("word", ["word ", ""], ids=["talking", "silent"])
def test_no_follower_of_a_live_writer_looks_alone(url, run, limit, word):
    limit(sign_of_life_seconds=0.05)

    async def text_of(deltas):
        return "".join([delta.text async for delta in deltas])

    def reads(statements):
        return [sql for sql, _ in statements if sql.startswith("SELECT")]

    async def scenario():
        async with AsyncRepository(url) as root:
            repo = root.for_owner(uuid.uuid4().hex)
            await repo.create_session(key="chat")
            async with AsyncExitStack() as blocks:
                streams = [repo.stream_message("chat") for _ in range(3)]
                replies = [await blocks.enter_async_context(stream) for stream in streams]
                followers = [repo.follow_message("chat", r.message.message_id) for r in replies]
                for follower in followers:
                    await anext(follower)
                texts = asyncio.gather(*map(text_of, followers))
                with recorded() as statements:
                    while len(reads(statements)) < 6:
                        for reply in replies:
                            await reply.add_text(word)
                        await asyncio.sleep(0.002)
            assert await texts == [reply.message.text for reply in replies]
            return reads(statements)

    assert all("UNION ALL" in statement for statement in run(scenario()))
