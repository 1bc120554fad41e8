import asyncio
import random
import uuid
from datetime import timedelta

import pytest
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.sessions import InMemorySessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig

from chatledger import ChatMessage, FormatError, InvalidInputError, Repository
from chatledger.integrations.adk import ChatLedgerSessionService
from tests.integrations.adk_scripts import adk_runner, says

ANN = {"app_name": "bot", "user_id": "ann"}
PHOTO = {"inline_data": {"data": bytes(range(256)) * 4, "mime_type": "image/png"}}


def call(name, **fields):
    return {"function_call": {"name": name, "args": {"a_b": None}, **fields}}


def result(name, **fields):
    return {"function_response": {"name": name, "response": {"mm": [1, None]}, **fields}}


def turn(role, *parts, **fields):
    author = "user" if role == "user" else "bot"
    return {"author": author, "content": {"role": role, "parts": list(parts)}, **fields}


COMPACTION = {"start_timestamp": 1, "end_timestamp": 2, "compacted_content": {"parts": [PHOTO]}}
EVENTS = [
    turn("user", {"text": "Hi\0"}),
    turn("user", {"text": "Look"}, PHOTO, {"text": ""}),
    turn("user", {"inline_data": {"data": b"PK\xff", "mime_type": "application/zip"}}),
    turn("user", {"file_data": {"file_uri": "gs://a/b.mp4"}, "video_metadata": {"fps": 2}}),
    turn("model", {"text": "Hm.", "thought": True, "thought_signature": b"\xfb\xff"}),
    turn("model", {"text": "A"}, {"text": "B", "thought_signature": b"\xfe"}, branch="a.b"),
    turn("model", {"text": "Cut"}, finish_reason="MAX_TOKENS", model_version="gemini"),
    turn("model", {"text": "Fragment"}, partial=True),
    turn("model", call("f", id="1"), {"text": "and"}, call("g"), long_running_tool_ids={"1"}),
    turn("user", result("f", id="1"), result("g"), {"text": "Go on"}, result("h", id="2")),
    turn("model", result("f", id="1")),
    turn("model", {"executable_code": {"code": "1", "language": "PYTHON"}}, {}),
    turn(None, {"text": "No role"}),
    turn("system", {"text": "Another role"}),
    turn("model"),
    {"author": "bot", "content": {}},
    {"author": "bot", "error_code": "SAFETY", "usage_metadata": {"prompt_token_count": 4}},
    {"author": "bot", "output": {"a": None}, "node_info": {"path": "a/b"}},
    {"author": "bot", "actions": {"transfer_to_agent": "b", "artifact_delta": {"a.txt": 1}}},
    {"author": "user", "actions": {"compaction": COMPACTION, "agent_state": {}}},
]
KEYS = ["a", "", "k" * 300, "user:a", "user:b", "app:a", "app:user:a", "temp:a"]
VALUES = [None, 0.1 + 0.2, 2**70, "é\0", {"b": [None]}]


@pytest.fixture
def service(async_chats):
    return ChatLedgerSessionService(async_chats)


@pytest.fixture
def session(service, run):
    return run(service.create_session(**ANN, session_id="s"))


def get(service, session_id="s", **where):
    return service.get_session(**ANN | where, session_id=session_id)


def text(words, **fields):
    return Event(**turn("user", {"text": words}), **fields)


def plain(session):
    """Without the time of its creation, which is each service's own."""
    if not session:
        return None
    return {**vars(session), "last_update_time": min(session.last_update_time, 1e9)}


async def play(service, apps, seed, steps):
    """Makes seeded calls, and tells what each gave."""
    dice, told = random.Random(seed), []

    def state():
        return {dice.choice(KEYS): dice.choice(VALUES) for _ in range(dice.randrange(3))}

    for step in range(steps):
        user = {"app_name": dice.choice(apps), "user_id": dice.choice(["ann", "ann", "a/b"])}
        where = user | {"session_id": dice.choice(["s", "s", " t "])}
        session = await service.get_session(**where)
        if not session or dice.random() < 0.1:
            try:
                told.append(plain(await service.create_session(**where, state=state())))
            except AlreadyExistsError:
                await service.delete_session(**where)
            continue
        events = [
            Event(**dice.choice(EVENTS), id=f"{step}-{n}", timestamp=step + n / 7, state=state())
            for n in range(dice.randrange(4))
        ]
        told += [await service.append_events(session, events + events[:1]), plain(session)]
        config = GetSessionConfig(
            num_recent_events=dice.choice([None, None, 0, 1, 3]),
            after_timestamp=dice.choice([None, None, step - 9]),
        )
        told.append(plain(await service.get_session(**where, config=config)))
        listed = await service.list_sessions(**user | dice.choice([{}, {"user_id": None}]))
        told += [list(map(plain, listed.sessions)), await service.get_user_state(**user)]
    return told


@pytest.mark.filterwarnings("error::chatledger.ChatLedgerWarning")
@pytest.mark.parametrize("seed", range(2))
def test_it_answers_as_the_in_memory_service_does(async_chats, url, run, seed):
    apps = [uuid.uuid4().hex] * 3 + [uuid.uuid4().hex]
    with Repository(url) as whole:
        ours = run(
            play(ChatLedgerSessionService(whole if seed % 2 else async_chats), apps, seed, 50)
        )
    theirs = run(play(InMemorySessionService(), apps, seed, 50))
    for step, pair in enumerate(zip(ours, theirs, strict=True)):
        assert pair[0] == pair[1], step


@pytest.mark.filterwarnings("error::chatledger.ChatLedgerWarning")
def test_every_kind_of_event_comes_back_equal(service, session, run):
    events = [Event(**fields) for fields in EVENTS]
    run(service.append_events(session, events))
    assert run(get(service)).events == [event for event in events if not event.partial]


def test_a_runner_is_sent_the_same_history_and_can_rewind(service, chats, run):
    async def talk(service):
        runner, model = adk_runner(service, "Oslo", "Rome", "Bern", output_key="user:last")
        await says(runner, "How is Oslo?")
        rome = await says(runner, "How is Rome?")
        where = {"user_id": "ann", "session_id": "s"}
        await runner.rewind_async(**where, rewind_before_invocation_id=rome[0].invocation_id)
        await says(runner, "How is Bern?")
        return model.seen, (await get(service)).state

    seen, state = run(talk(service))
    assert (seen, state) == run(talk(InMemorySessionService()))
    assert (len(seen[-1]), state) == (7, {"user:last": "Wet in Bern"})
    assert chats.usage(by="model")[-1].total_tokens == 72


def test_another_writers_event_makes_a_session_stale(service, session, chats, run):
    [listed] = run(service.list_sessions(**ANN)).sessions
    copies = [run(get(service)), listed, Session.model_validate_json(session.model_dump_json())]
    run(service.append_event(session, text("first")))
    for copy in copies:
        with pytest.raises(StaleSessionError):
            run(service.append_event(copy, text("late", state={"a": 1, "user:a": 1, "app:a": 1})))
        assert (copy.events, copy.state) == ([], {})
    assert plain(run(get(service))) == plain(session)
    [listed] = run(service.list_sessions(**ANN)).sessions
    run(service.append_event(listed, text("second")))
    chats.append("s", ChatMessage(role="user", content="elsewhere"))
    with pytest.raises(StaleSessionError):
        run(service.append_event(listed, text("late")))


def test_a_rename_or_an_edit_shows_and_makes_nothing_stale(service, session, chats, run):
    run(service.append_event(session, text("secret")))
    chats.update_session("s", title="Renamed", metadata={})
    chats.update_message("s", chats.list_messages("s")[0].message_id, content="redacted")
    run(service.append_event(session, text("more")))
    assert [e.content.parts[0].text for e in run(get(service)).events] == ["redacted", "more"]
    assert [listed.id for listed in run(service.list_sessions(**ANN)).sessions] == ["s"]
    assert run(get(service, user_id="bob")) is None


def test_an_event_that_is_delivered_again_changes_nothing(service, session, run):
    first = text("first", state={"a": 1, "user:a": 1})
    run(service.append_events(session, [first, text("second", state={"a": 2, "user:a": 2})]))
    config = GetSessionConfig(num_recent_events=0)
    unaware = run(service.get_session(**ANN, session_id="s", config=config))
    run(service.append_event(unaware, first))
    run(service.append_event(unaware, text("third")))
    stored = run(get(service))
    assert (len(stored.events), stored.state) == (3, {"a": 2, "user:a": 2})


def test_writers_at_once_lose_nothing(service, session, run):
    async def race():
        made = [service.create_session(**ANN, session_id=key) for key in "tttuv"]
        made = await asyncio.gather(*made, return_exceptions=True)
        sessions = [s for s in made if not isinstance(s, AlreadyExistsError)] + [session] * 3
        events = [text("Hi", state={f"user:{n}": n, f"app:{n}": n}) for n in range(len(sessions))]
        await asyncio.gather(*map(service.append_event, sessions, events))

    run(race())
    stored = run(get(service))
    assert (len(stored.events), len(stored.state)) == (3, 12)


def test_a_deleted_session_takes_no_event_and_waits_for_a_purge(service, session, chats, run):
    run(service.delete_session(**ANN, session_id="s"))
    with pytest.raises(SessionNotFoundError):
        run(service.append_event(session, text("late")))
    run(service.create_session(**ANN, session_id="s"))
    with pytest.raises(StaleSessionError):
        run(service.append_event(session, text("late")))
    assert chats.purge(deleted_for=timedelta(0)).sessions == 1


def test_each_user_is_an_owner_whose_erasure_leaves_only_the_apps_state(url, run):
    app, ann, bob = (uuid.uuid4().hex for _ in range(3))
    with Repository(url) as repository:
        service = ChatLedgerSessionService(repository)
        for user in (ann, bob):
            state = {"a": 1, "user:a": 1, "app:a": 1}
            run(service.create_session(app_name=app, user_id=user, session_id="s", state=state))
        assert repository.for_owner(ann).erase_owner().sessions == 1
        assert [s.user_id for s in run(service.list_sessions(app_name=app)).sessions] == [bob]
        assert run(service.create_session(app_name=app, user_id=ann)).state == {"app:a": 1}
        view = ChatLedgerSessionService(repository.for_owner(ann))
        assert run(get(view, app_name=app, user_id=bob)) is None


def test_a_session_that_is_moved_to_another_owner_is_that_users(url, run):
    visitor, ann = (uuid.uuid4().hex for _ in range(2))
    with Repository(url) as repository:
        service = ChatLedgerSessionService(repository)
        run(service.create_session(app_name="bot", user_id=visitor, session_id="s", state={"a": 1}))
        repository.move_session("s", from_owner=visitor, to_owner=ann, key="t")
        [listed] = run(service.list_sessions(app_name="bot", user_id=ann)).sessions
        run(service.append_event(listed, text("Hi")))
        assert (listed.id, listed.state) == ("t", {"a": 1})
        assert plain(run(get(service, "t", user_id=ann))) == plain(listed)


def test_a_tenants_session_from_elsewhere_is_opened_only_once_it_is_adopted(service, chats, run):
    chats.create_session(key="s", metadata={"pinned": True})
    said = [("system", "Be brief."), ("user", "Old"), ("assistant", "Hello"), ("assistant", "")]
    stored = chats.append("s", *(ChatMessage(role=role, content=words) for role, words in said))
    chats.compact_messages("s", "So far.", before=stored[2].message_id)
    bob = {"app_name": "bot", "user_id": "bob", "session_id": "s"}
    assert run(get(service)) is None
    run(service.delete_session(**bob))
    with pytest.raises(SessionNotFoundError):
        run(service.append_event(Session(app_name="bot", user_id="bob", id="s"), text("Hi")))
    session = run(service.adopt_session(**ANN, session_id="s"))
    assert plain(run(service.adopt_session(**ANN, session_id="s"))) == plain(session)
    for wanted in ("s", "unknown"):
        with pytest.raises(SessionNotFoundError):
            run(service.adopt_session(**bob | {"session_id": wanted}))
    events = [(e.author, e.content.parts[0].text) for e in session.events]
    assert events == [("user", "So far."), ("bot", "Hello")]
    run(service.append_event(session, text("Hi")))
    assert [s.id for s in run(service.list_sessions(**ANN)).sessions] == ["s"]
    assert run(get(service, user_id="bob")) is None
    assert chats.get_session("s").metadata["pinned"]


def test_a_new_session_with_the_key_of_a_tenants_other_session_is_apart(service, chats, run):
    chats.create_session(key="s")
    chats.append("s", ChatMessage(role="user", content="secret"))
    session = run(service.create_session(**ANN, session_id="s"))
    run(service.append_event(session, text("Hi")))
    assert [e.content.parts[0].text for e in run(get(service)).events] == ["Hi"]
    assert [m.text for m in chats.list_messages("s")] == ["secret"]


def test_a_user_who_is_an_owner_needs_no_adoption(chats, url, run):
    chats.create_session(key="s")
    chats.append("s", ChatMessage(role="user", content="Old"))
    with Repository(url) as repository:
        service, user = ChatLedgerSessionService(repository), {"user_id": chats.owner}
        run(service.append_event(run(get(service, **user)), text("Hi")))
        assert len(run(get(service, **user)).events) == 2
        assert run(get(service, app_name="other", **user)) is None


@pytest.mark.parametrize("change", ["redact", "edit"])
@pytest.mark.parametrize("recent", [None, 0])
def test_an_event_that_is_delivered_again_after_an_edit_changes_nothing(
    service, session, chats, run, change, recent
):
    first = text("secret")
    run(service.append_event(session, first))
    [row] = chats.list_messages("s")
    if change == "edit":
        chats.update_message("s", row.message_id, content="[removed]")
    else:
        chats.redact_message("s", row.message_id)
    config = GetSessionConfig(num_recent_events=recent)
    again = run(service.get_session(**ANN, session_id="s", config=config))
    run(service.append_events(again, [first, text("next")]))
    assert [m.text for m in chats.list_messages("s")] == ["[removed]", "next"]


def test_events_that_share_only_an_id_and_a_time_are_all_kept(service, session, chats, run):
    events = [text(words, id="same", timestamp=1) for words in "abcd"]
    run(service.append_events(session, events[:2]))
    for event in (*events[2:], *events):
        config = GetSessionConfig(num_recent_events=0)
        unaware = run(service.get_session(**ANN, session_id="s", config=config))
        run(service.append_event(unaware, event))
    assert run(get(service)).events == events


def test_an_event_costs_one_append(traced, run):
    chats, calls = traced
    service = ChatLedgerSessionService(chats)
    session = run(service.create_session(**ANN))
    calls()
    run(service.append_event(session, text("Hi", timestamp=session.last_update_time + 1)))
    assert calls() == ["append"]


@pytest.mark.parametrize("user", ["ann", None])
def test_a_listing_costs_the_same_for_any_number_of_sessions(traced, run, user):
    chats, calls = traced
    service = ChatLedgerSessionService(chats)
    for n in range(4):
        state = {"n": n, "user:name": f"of {n % 2}", "app:open": True}
        run(service.create_session(app_name="a", user_id=["ann", "bob"][n % 2], state=state))
    calls()
    listed = run(service.list_sessions(app_name="a", user_id=user)).sessions
    assert calls() == ["list_sessions", "get_state", "get_states", "get_state"]
    assert [session.state for session in listed] == [
        {"n": n, "user:name": f"of {n % 2}", "app:open": True} for n in range(0, 4, 1 + bool(user))
    ]


def test_a_run_in_progress_does_not_bring_an_erased_session_back(service, session, chats, run):
    run(service.append_event(session, text("secret")))
    chats.erase_owner()
    with pytest.raises(SessionNotFoundError):
        run(service.append_event(session, text("late", state={"user:a": "secret"})))
    assert (chats.list_sessions().items, chats.get_state(None)) == ([], {})


def test_bad_input_is_refused_and_stores_nothing(service, session, run):
    with pytest.raises(FormatError):
        run(service.append_events(session, [text("fine"), text("bad", output=object())]))
    assert session.events == run(get(service)).events == []
    with pytest.raises(InvalidInputError):
        ChatLedgerSessionService("sqlite://")


def test_a_grounded_reply_has_sources(service, session, chats, run):
    chunks = [{"web": {"uri": "https://a.example/", "title": "Tides"}}]
    supports = [{"segment": {"end_index": 4}, "grounding_chunk_indices": [0]}]
    grounding = {"grounding_chunks": chunks, "grounding_supports": supports}
    event = Event(**turn("model", {"text": "High at six."}, grounding_metadata=grounding))
    run(service.append_event(session, event))
    [source] = chats.list_messages("s")[0].sources
    assert (source.url, source.title, source.span) == ("https://a.example/", "Tides", (0, 4))


def test_a_reply_says_what_it_cost_and_how_it_ended(service, session, chats, run):
    usage = {"prompt_token_count": 9, "candidates_token_count": 2, "thoughts_token_count": 1}
    cut = {"finish_reason": "MAX_TOKENS", "usage_metadata": usage, "cache_creation_token_count": 5}
    turns = turn("model", {"text": "Cut"}, **cut), turn("model", call("f"), finish_reason="STOP")
    run(service.append_events(session, [Event(**fields) for fields in turns]))
    found = [
        (m.finish_reason, m.total_tokens, m.cache_write_tokens) for m in chats.list_messages("s")
    ]
    assert found == [("length", 12, 5), ("tool_calls", 0, 0)]
