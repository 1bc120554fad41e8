"""What a framework or an import stores does not show in keys, metadata or the names of state."""

import io
import json

import pytest
from google.adk.events import Event, EventActions

from chatledger import AsyncRepository, Repository
from chatledger.integrations.adk import ChatLedgerSessionService
from chatledger.integrations.langgraph import ChatLedgerSaver
from chatledger.integrations.pydantic_ai import ChatLedgerStore
from chatledger.transfer.conversations import digest
from tests.dumps import raw_dump
from tests.integrations import scripts
from tests.integrations.adk_scripts import adk_turn
from tests.integrations.graphs import every_graph
from tests.sealed import only_plain
from tests.transfer import samples

pytestmark = only_plain

KEY = bytes(range(32))
MARKER = "marigold"
TOOL = "weather"


async def graph_state(repository, text):
    given = {"messages": [text], "turn": "t", "note": {text: text}, "plan": ["ask"], "pick": 1}
    config = {"configurable": {"thread_id": "s"}, "metadata": {"topic": text}}
    await every_graph(ChatLedgerSaver(repository)).ainvoke(given, config)


async def adk_state(repository, text):
    service, state = ChatLedgerSessionService(repository), {text: text, f"user:{text}": text}
    session = await service.create_session(app_name="bot", user_id="ann", state=state)
    actions = EventActions(state_delta={f"app:{text}": text})
    event = Event(author="bot", actions=actions, custom_metadata={text: text}, error_message=text)
    await service.append_event(session, event)


async def conversation_details(repository, text):
    await scripts.conversation_store_turn(repository, "Oslo")
    await ChatLedgerStore(repository).update("s", title=text, metadata={text: text})


async def imports(repository, text):
    speech = [{"from": "human", "value": text}]
    for number, record in enumerate(
        [
            samples.chatgpt("ab")
            | {"title": text, "current_node": "a"}
            | {"mapping": {"a": samples.node(None, "user", text, metadata={"note": text})}},
            samples.claude(samples.said("a", "human", text), name=text, summary=text),
            samples.open_webui("ab", "ac", a={"content": text}) | {"meta": {"tags": [text]}},
            samples.request(text, text, metadata={"note": text}, user=text),
            samples.history(text),
            {"conversations": speech, "system": text, "source": text},
        ]
    ):
        file = io.BytesIO(json.dumps(record).encode())
        report = await repository.import_file(file, variants=True)
        assert (len(report.imported), report.failed) == (1, []), number


@pytest.mark.parametrize("later", [False, True], ids=["from the start", "by reencrypt"])
def test_a_raw_dump_holds_nothing_that_was_said(empty_url, run, later):
    def readable():
        dump = raw_dump(empty_url).decode("latin-1").lower()
        for prefix in ("call_", "msg_"):  # A scripted turn puts its city into ids too.
            dump = dump.replace(prefix + MARKER, "")
        return {said for said in (MARKER, TOOL) if said in dump}

    async def fill():
        async with AsyncRepository(empty_url, keys=None if later else [KEY]) as root:
            await root.upgrade()
            await root.enable_search_index()
            others = adk_turn, graph_state, adk_state, conversation_details, imports
            for work in (*scripts.TURNS, *others):
                await work(root.for_owner(work.__name__), MARKER)

    run(fill())
    with Repository(empty_url, keys=[KEY]) as root:
        if later:
            assert readable() == {MARKER, TOOL}
        assert bool(root.reencrypt()) == later
        assert readable() == set()
        for turn in (*scripts.TURNS, adk_turn):
            assert root.for_owner(turn.__name__).list_messages("s")[-1].text == f"Wet in {MARKER}"


def test_the_key_of_an_import_without_an_id_is_an_unkeyed_hash():
    """As docs/encryption.md says."""
    record = samples.request(MARKER)
    with Repository("sqlite://", keys=[KEY]) as repo:
        repo.upgrade()
        [entry] = repo.import_file(samples.jsonl(record)).imported
        assert digest(record) in entry.key
        repo.update_session(entry.key, key="another")
        assert digest(record) not in repr(repo.list_sessions())
        assert len(repo.import_file(samples.jsonl(record)).imported) == 1
