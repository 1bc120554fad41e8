"""LangGraph's store and ADK's memory and artifact services, beside the frameworks' own."""

import asyncio
import io
import random
import zlib
from datetime import timedelta

import pytest
from google.adk.artifacts import InMemoryArtifactService
from google.adk.errors.input_validation_error import InputValidationError
from google.adk.events import Event, EventActions
from google.adk.memory import InMemoryMemoryService
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.genai.types import Content, Part
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore

from chatledger import AsyncRepository, ChatLedgerWarning, Embedder, InvalidInputError, Repository
from chatledger.integrations.adk import (
    ChatLedgerArtifactService,
    ChatLedgerMemoryService,
    ChatLedgerSessionService,
)
from chatledger.integrations.langgraph import ChatLedgerMemoryStore
from tests.dumps import raw_dump

ANN = {"app_name": "trips", "user_id": "ann"}


@pytest.fixture(params=["sync", "async"])
def either(request, chats, async_chats):
    return chats if request.param == "sync" else async_chats


def embed(texts):
    sources = (random.Random(zlib.crc32(text.encode())) for text in texts)
    return [[source.gauss() for _ in range(6)] for source in sources]


# LangGraph

NAMESPACES = [("a",), ("a", "b"), ("a", "b", "c"), ("ab",), ("A", "b"), ("%", "_"), ("é/", "b")]
FILTERS = [None, {"n": 2}, {"n": {"$gt": 1, "$lte": 3}}, {"n": {"$ne": 0}}, {"in": {"tags": ["x"]}}]


def test_the_store_answers_as_langgraphs_own(either, run):
    dice, index = random.Random(7), {"embed": embed, "dims": 6, "fields": ["text"]}
    ours, theirs = ChatLedgerMemoryStore(either, index=index), InMemoryStore(index=index)

    def both(name, *args, **options):
        return run(getattr(ours, f"a{name}")(*args, **options)), getattr(theirs, name)(
            *args, **options
        )

    def told(items):
        return [(item.namespace, item.key, item.value) for item in items if item]

    hits = 0
    for step in range(60):
        namespace, key = dice.choice(NAMESPACES), dice.choice(["k", "K", "k" * 300])
        value = {"text": f"t{step}", "n": dice.randrange(5), "in": {"tags": [dice.choice("xy")]}}
        both("put", namespace, key, value) if dice.random() < 0.8 else both(
            "delete", namespace, key
        )
        got, expected = both("get", dice.choice(NAMESPACES), key)
        assert told([got]) == told([expected])
        prefix, where = namespace[: dice.randrange(3)], dice.choice(FILTERS)
        if step % 2:
            page = {"limit": 3, "offset": dice.randrange(2)}
            got, expected = both("search", prefix, filter=where, query=f"q{step}", **page)
            assert told(got) == told(expected)
            assert [i.score for i in got] == pytest.approx([i.score for i in expected], abs=1e-5)
        else:
            got, expected = both("search", prefix, filter=where, limit=50)
            assert sorted(told(got)) == sorted(told(expected))
        hits += len(got)
    assert hits > 60
    theirs, items = InMemoryStore(), theirs.search((), limit=50)
    for item in items:  # It also lists the namespaces that were only read, or have been emptied.
        theirs.put(item.namespace, item.key, item.value)
    for options in {}, {"prefix": ("a", "*")}, {"suffix": ("b",)}, {"max_depth": 1, "offset": 1}:
        got, expected = both("list_namespaces", **options)
        assert got == expected != []


def test_a_read_renews_an_item_and_an_expired_one_is_gone(chats, clock):
    store = ChatLedgerMemoryStore(chats, ttl={"default_ttl": 1})
    for key in "read", "peeked", "left":
        store.put(("n",), key, {})
    store.put(("n",), "kept", {}, ttl=None)
    clock.now += 40_000
    assert store.get(("n",), "read")
    assert store.get(("n",), "peeked", refresh_ttl=False)
    clock.now += 40_000
    assert store.get(("n",), "peeked") is None
    assert store.sweep_ttl() == 1
    assert {item.key for item in store.search(("n",))} == {"read", "kept"}


def test_an_update_keeps_an_items_place_and_a_filter_passes_over_other_kinds(chats):
    store = ChatLedgerMemoryStore(chats)
    for key, day in ("b", "2026-01-01"), ("a", None), ("c", 5), ("b", "2026-03-01"):
        store.put(("n",), key, {"day": day})
    assert [item.key for item in store.search(("n",))] == ["b", "a", "c"]
    [item] = store.search(("n",), filter={"day": {"$gt": "2026-02-01"}})
    assert item.created_at < item.updated_at
    with pytest.raises(InvalidInputError, match="filter"):
        store.search(("n",), filter={"day": {"$like": "2"}})


def test_the_repositorys_embedder_catches_up_once_with_items_from_before_it(url, chats):
    ChatLedgerMemoryStore(chats).put(("n",), "old", {"text": "tea"}, index=["text"])
    ChatLedgerMemoryStore(chats).put(("n",), "bare", {"text": "no"}, index=False)
    asked = []
    with Repository(url, embedder=Embedder("m", lambda t: asked.extend(t) or embed(t))) as repo:
        store = ChatLedgerMemoryStore(repo).for_owner(chats.owner)
        for _ in range(2):
            found = [(item.key, item.score) for item in store.search(("n",), query="tea")]
            assert found == [("old", pytest.approx(1)), ("bare", None)]
        assert ChatLedgerMemoryStore(repo).for_owner("nobody").search(()) == []
    assert asked == ["tea"] * 3


@pytest.mark.parametrize("is_awaited", [False, True])
def test_an_item_outlasts_a_model_that_fails_and_catches_up(chats, run, is_awaited):
    refused = {"tea", "poison"}

    def flaky(texts):
        if refused.intersection(texts):
            raise ConnectionError(texts)
        return embed(texts)

    store = ChatLedgerMemoryStore(chats, index={"embed": flaky, "dims": 6, "fields": ["text"]})

    def call(name, *args, **options):
        result = getattr(store, "a" * is_awaited + name)(("n",), *args, **options)
        return run(result) if is_awaited else result

    call("put", "drink", {"text": "milk"})
    with pytest.warns(ChatLedgerWarning, match=r"embedding failed \(ConnectionError\)"):
        call("put", "drink", {"text": "tea"})
    assert call("get", "drink").value == {"text": "tea"}
    refused.remove("tea")
    assert call("search", query="tea")[0].score == pytest.approx(1)
    with pytest.warns(ChatLedgerWarning):
        call("put", "bad", {"text": "poison"})
    with pytest.warns(ChatLedgerWarning):
        found = [(item.key, item.score) for item in call("search", query="tea")]
    assert found == [("drink", pytest.approx(1)), ("bad", None)]


def test_an_async_embedder_serves_the_store_on_either_repository(url, chats, run):
    async def answer(texts):
        return embed(texts)

    embedder = Embedder("m", lambda texts: answer(texts))
    with Repository(url, embedder=embedder) as repo:
        store = ChatLedgerMemoryStore(repo).for_owner(chats.owner)
        store.put(("n",), "tea", {"text": "tea"}, index=["text"])
        run(store.aput(("n",), "milk", {"text": "milk"}, index=["text"]))
        assert store.search(("n",), query="milk")[0].key == "milk"

    async def best():
        async with AsyncRepository(url, embedder=embedder) as repo:
            store = ChatLedgerMemoryStore(repo).for_owner(chats.owner)
            return (await store.asearch(("n",), query="milk"))[0]

    assert run(best()).score == pytest.approx(1)


def test_a_sync_node_of_an_async_graph_reaches_the_store(async_chats, run):
    def note(state, runtime):
        runtime.store.put(("notes",), "k", {"said": state["messages"][0].text})

    async def invoke():
        store = ChatLedgerMemoryStore(async_chats)
        graph = StateGraph(MessagesState).add_node(note).add_edge(START, "note")
        await graph.compile(store=store).ainvoke({"messages": ["Hi"]})
        with pytest.raises(InvalidInputError, match="aget"):
            store.get(("notes",), "k")
        return await store.aget(("notes",), "k")

    assert run(invoke()).value == {"said": "Hi"}


# ADK's memory


def event(words, invocation="i", author="user"):
    content = Content(role="user" if author == "user" else "model", parts=[Part(text=words)])
    return Event(author=author, invocation_id=invocation, content=content)


def remembered(run, service, query, **whose):
    found = run(service.search_memory(**ANN | whose, query=query)).memories
    return [memory.content.parts[0].text for memory in found]


def test_the_best_memory_is_the_one_that_adks_own_finds(either, run):
    dice, services = random.Random(3), (ChatLedgerMemoryService(either), InMemoryMemoryService())
    sessions = [Session(id=f"s{n % 2}", app_name="trips", user_id=f"u{n // 2}") for n in range(4)]
    said = []
    for step in range(40):
        session, kind = dice.choice(sessions), dice.random()
        whose = {"app_name": "trips", "user_id": session.user_id}
        new = event(f"word{step}x", f"i{step}", dice.choice(["user", "guide"]))
        if kind < 0.1 and session.events:
            actions = EventActions(rewind_before_invocation_id=session.events[-1].invocation_id)
            new = Event(author="user", invocation_id=f"i{step}", actions=actions)
        session.events.append(new)
        said.append(new.id)
        for service in services:
            if kind < 0.5:
                run(service.add_session_to_memory(session))
            elif kind < 0.8:
                run(service.add_events_to_memory(**whose, events=[new], session_id=session.id))
            else:
                run(service.delete_memory(**whose, memory_id=session.events[0].id))
    found = 0
    for step in range(len(said)):
        asked = {"app_name": "trips", "user_id": f"u{step % 2}", "query": f"word{step}x"}
        ours, theirs = (run(service.search_memory(**asked)).memories for service in services)
        assert ours[:1] == theirs
        found += len(theirs)
    assert 5 < found < 25


def test_a_stored_chat_is_remembered_in_place(chats, run):
    sessions, memory = ChatLedgerSessionService(chats), ChatLedgerMemoryService(chats)
    session = run(sessions.create_session(**ANN, session_id="chat"))
    run(sessions.append_event(session, event("My invoices go to Porto.")))
    assert remembered(run, memory, "invoice") == []
    run(memory.add_session_to_memory(session))
    run(sessions.append_event(session, event("Later invoices.")))
    assert remembered(run, memory, "Which invoice? " * 100) == ["My invoices go to Porto."]
    assert remembered(run, memory, "invoice", app_name="other") == []
    assert [found.key for found in chats.list_sessions().items] == ["chat"]
    for _ in range(3):
        chats.fork_session("chat")
    assert remembered(run, memory, "invoice") == ["My invoices go to Porto."]
    chats.redact_message("chat", chats.list_messages("chat")[0].message_id)
    run(memory.add_session_to_memory(session))
    assert remembered(run, memory, "Porto") == []


def test_a_copied_memory_is_no_second_hit_among_the_chats(chats, run):
    sessions, memory = ChatLedgerSessionService(chats), ChatLedgerMemoryService(chats)
    session = run(sessions.create_session(**ANN, session_id="chat"))
    said = run(sessions.append_event(session, event("My invoices go to Porto.")))
    run(memory.add_events_to_memory(**ANN, events=[said]))
    assert [hit.session.key for hit in chats.search("Porto").items] == ["chat"]
    assert [hit.session.key for hit in chats.recall("Porto")] == ["chat"]
    assert remembered(run, memory, "Porto") == ["My invoices go to Porto."]
    [copy] = chats.search("Porto", metadata={"chatledger_storage": True}).items
    assert chats.search("Porto", session=copy.session.session_id).items == [copy]


def test_a_memory_that_is_added_comes_back_with_its_details(chats, run):
    memory = ChatLedgerMemoryService(chats)
    fact = MemoryEntry(
        id="f", content=event("Likes tea.").content, custom_metadata={"a": 1}, timestamp="May"
    )
    for _ in range(2):
        run(memory.add_memory(**ANN, memories=[fact]))
    assert run(memory.search_memory(**ANN, query="tea")).memories == [fact]


def test_what_is_saved_is_no_chat_and_never_idle(chats, run):
    memory, artifacts = ChatLedgerMemoryService(chats), ChatLedgerArtifactService(chats)
    file = ANN | {"filename": "user:plan"}
    chats.create_session(key="plain")
    chats.create_session(key="nested", metadata={"of": {"chatledger_storage": True}})
    fact = MemoryEntry(id="f", content=event("Likes tea.").content)
    run(memory.add_memory(**ANN, memories=[fact]))
    run(artifacts.save_artifact(**file, artifact=Part(text="Go")))
    assert [found.key for found in chats.list_sessions(limit=2).items] == ["nested", "plain"]
    assert len(chats.list_previews().items) == 2
    assert chats.purge(idle_for=timedelta(0)).sessions == 2
    assert len(chats.list_sessions(metadata={"chatledger_storage": True}).items) == 2
    assert run(artifacts.load_artifact(**file)).text == "Go"
    assert remembered(run, memory, "tea") == ["Likes tea."]
    run(memory.delete_memory(**ANN, memory_id="f"))
    assert remembered(run, memory, "tea") == []
    assert chats.erase_owner().sessions == 2


# ADK's artifacts


def reference(name, user="ann"):
    uri = f"artifact://apps/trips/users/{user}/artifacts/{name}/versions/0"
    return Part.from_uri(file_uri=uri, mime_type="text/plain")


def test_artifacts_are_kept_as_adks_own_keeps_them(either, run):
    dice, services = (
        random.Random(5),
        (ChatLedgerArtifactService(either), InMemoryArtifactService()),
    )
    parts = [
        *(Part(text=text) for text in ("", "é\0 text")),
        *(Part.from_bytes(data=data, mime_type="image/png") for data in (b"", b"\xff\xfe" * 9)),
        Part.from_bytes(data=b"", mime_type="application/octet-stream"),
        Part.from_uri(file_uri="gs://bucket/a", mime_type="text/csv"),
        *map(reference, ["user:b", "user:a"]),
        reference("user:b", user="bob"),
    ]

    def same(name, shown=lambda answer: answer, **options):
        answers = []
        for service in services:
            try:
                answers.append(shown(run(getattr(service, name)(**options))))
            except InputValidationError:
                answers.append("refused")
        assert answers[0] == answers[1]
        return answers[0]

    def about(version):
        return version and (version.version, version.mime_type, version.custom_metadata)

    loaded = 0
    for step in range(70):
        place = ANN | {"session_id": dice.choice(["s1", "s2", None])}
        file = place | {"filename": dice.choice(["a", "user:b", "dir/é"])}
        if dice.random() < 0.85:
            same("save_artifact", **file, artifact=dice.choice(parts), custom_metadata={"n": step})
        else:
            same("delete_artifact", **file)
        version = dice.choice([None, None, 0, 1, -1])
        loaded += isinstance(same("load_artifact", **file, version=version), Part)
        same("get_artifact_version", about, **file, version=version)
        same("list_versions", **file)
        same("list_artifact_keys", **place)
    assert loaded > 20


def test_saves_at_once_get_a_version_each(either, run):
    service, file = ChatLedgerArtifactService(either), ANN | {"filename": "a", "session_id": "s"}

    async def save():
        parts = (Part(text=str(number)) for number in range(5))
        return await asyncio.gather(*(service.save_artifact(**file, artifact=p) for p in parts))

    texts = [run(service.load_artifact(**file, version=version)).text for version in run(save())]
    assert texts == list("01234")


def test_keys_backups_purges_and_erasure_cover_all_three(empty_url, run):
    file = ANN | {"filename": "SECRET.txt", "session_id": "s"}
    with Repository(empty_url, keys=[bytes(32)], embedder=Embedder("m", embed)) as repo:
        repo.upgrade()
        ann, store = repo.for_owner("ann"), ChatLedgerMemoryStore(repo).for_owner("ann")
        memory, artifacts = ChatLedgerMemoryService(repo), ChatLedgerArtifactService(repo)
        store.put(("SECRET",), "SECRET", {"text": "SECRET"})
        run(memory.add_events_to_memory(**ANN, events=[event("SECRET")]))
        run(artifacts.save_artifact(**file, artifact=Part(text="SECRET")))

        def held():
            found = store.search(("SECRET",), query="it"), remembered(run, memory, "secret")
            return [*map(bool, found), run(artifacts.load_artifact(**file)) == Part(text="SECRET")]

        assert b"SECRET" not in raw_dump(empty_url)
        ann.export_file(backup := io.BytesIO(), format="chatledger")
        ann.erase_owner()
        assert held() == [False] * 3
        ann.import_file(io.BytesIO(backup.getvalue()), format="chatledger")
        assert held() == [True] * 3
        run(artifacts.delete_artifact(**file))
        assert ann.purge(deleted_for=timedelta(0)).messages == 1
