"""The SDK's wrappers give the same over our session as over its own. They use private hooks."""

import time
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace

import pytest
from agents import Agent, OpenAIResponsesCompactionSession, RunHooks, Runner, SQLiteSession
from agents.extensions.memory import EncryptedSession
from agents.testing import ModelStep, ScriptedModel, assistant_message
from cryptography.fernet import InvalidToken

from chatledger import ConflictError, InvalidInputError
from chatledger.formats import openai_responses
from chatledger.integrations.openai_agents import ChatLedgerSession
from tests.integrations.test_openai_agents import call, result

SUMMARY = [
    {"role": "user", "content": "Kept."},
    {"type": "compaction", "id": "cmp_1", "encrypted_content": "sealed"},
]
LATE = {"role": "user", "content": "Written meanwhile."}


def turns(count):
    return [
        item
        for n in range(count)
        for item in ({"role": "user", "content": f"q{n}"}, call(n), result(n))
    ]


@pytest.fixture
def on_both(async_chats, run, tmp_path):
    """Runs `scenario(open_session)` on either store, and gives what both gave."""
    opened = []

    def theirs(**settings):
        opened.append(SQLiteSession("s", tmp_path / "theirs.db", session_settings=settings))
        return opened[-1]

    def ours(**settings):
        return ChatLedgerSession("s", async_chats, session_settings=settings)

    def on_both(scenario):
        outcome = run(scenario(ours))
        assert outcome == run(scenario(theirs))
        return outcome

    yield on_both
    for session in opened:
        session.close()


def compacting(session, meanwhile=None, trigger=True, echo=False):
    async def compact(**request):
        if meanwhile:
            await meanwhile()
        return SimpleNamespace(output=request["input"] if echo else SUMMARY, usage=None)

    return OpenAIResponsesCompactionSession(
        "s",
        session,
        client=SimpleNamespace(responses=SimpleNamespace(compact=compact)),
        compaction_mode="input",
        should_trigger_compaction=lambda context: trigger,
    )


def encrypted(session, key="right", ttl=600):
    return EncryptedSession("s", session, encryption_key=key, ttl=ttl)


async def turn(session):
    """What the model was sent."""
    model = ScriptedModel([ModelStep([assistant_message("Hello.")], response_id="resp_1")])
    await Runner.run(Agent("bot", model=model), "Hi", session=session)
    return model.last_call.input


def test_a_compaction_archives_the_history(on_both, chats):
    async def scenario(open_session):
        await open_session().add_items(turns(3))
        await turn(compacting(open_session()))
        return await turn(open_session()), await open_session().get_items()

    assert on_both(scenario)[0][:2] == SUMMARY
    chats.purge(deleted_for=timedelta(0))
    assert [m.text for m in chats.list_compacted_messages("s")][-3:] == ["r2", "Hi", "Hello."]
    sent = openai_responses.encode(chats.get_context("s").messages)["input"]
    assert SUMMARY[1] in sent


def test_every_item_can_be_popped_after_a_manual_compaction(on_both, chats):
    async def scenario(open_session):
        session = compacting(open_session())
        await session.add_items(turns(2))
        await session.run_compaction({"force": True})
        return [await session.pop_item() for _ in range(3)]

    assert on_both(scenario) == [*reversed(SUMMARY), None]
    assert len(chats.list_compacted_messages("s")) == 6


@pytest.mark.parametrize("limit", [None, 4])
def test_what_is_written_during_a_compaction_stays(on_both, limit):
    async def scenario(open_session):
        other = open_session()
        await other.add_items(turns(3))
        await turn(compacting(open_session(limit=limit), lambda: other.add_items([LATE])))
        return await other.get_items()

    assert on_both(scenario)[-1] == LATE


@pytest.mark.parametrize("limit", [1, 3, 4, 5])
def test_with_a_limit_the_end_is_compacted_and_kept_as_a_variant(on_both, chats, limit):
    async def scenario(open_session):
        await open_session().add_items(turns(4))
        return await turn(compacting(open_session(limit=limit))), await open_session().get_items()

    sent, stored = on_both(scenario)
    assert stored[:9] + stored[-2:] == turns(3) + SUMMARY
    assert all(call(n) in sent for n in range(4) if result(n) in sent)
    chats.purge(deleted_for=timedelta(0))
    assert chats.search("Hello").items[0].message.aside


@pytest.mark.parametrize("wrap", [encrypted, lambda session: compacting(session, trigger=False)])
def test_a_limit_never_sends_a_result_without_its_call(on_both, wrap):
    async def scenario(open_session):
        session = wrap(open_session(limit=4))
        await session.add_items(turns(2))
        return await turn(session)

    assert on_both(scenario)[:-1] == turns(2)[3:]


def test_a_pop_with_the_wrong_key_removes_nothing(on_both):
    async def scenario(open_session):
        session = encrypted(open_session())
        await session.add_items(turns(2))
        with pytest.raises(InvalidToken):
            await encrypted(open_session(), "wrong").pop_item()
        return await session.pop_item(), await session.get_items()

    assert on_both(scenario) == (result(1), turns(2)[:-1])


@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize("outer", ["encrypted", "compacting"])
def test_an_encrypted_session_is_compacted_and_loses_what_expired(
    on_both, monkeypatch, limit, outer
):
    async def scenario(open_session):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: 1_000_000)
            await encrypted(open_session()).add_items(turns(4))
        await encrypted(open_session()).add_items(turns(4))
        inner = open_session(limit=limit)
        await turn(
            encrypted(compacting(inner)) if outer == "encrypted" else compacting(encrypted(inner))
        )
        return await encrypted(open_session()).get_items(), len(await open_session().get_items())

    items, stored = on_both(scenario)
    assert (items[-2:], stored) == (SUMMARY, len(items))


NESTINGS = {
    "plain": compacting,
    "encrypted outside": lambda session, **options: encrypted(compacting(session, **options)),
    "encrypted inside": lambda session, **options: compacting(encrypted(session), **options),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_what_is_written_during_a_manual_compaction_stays(async_chats, run, nesting):
    other = NESTINGS[nesting](ChatLedgerSession("s", async_chats))
    run(other.add_items(turns(2)))
    session = ChatLedgerSession("s", async_chats)
    wrapper = NESTINGS[nesting](session, meanwhile=lambda: other.add_items([LATE]))
    run(wrapper.run_compaction({"force": True}))
    assert run(other.get_items()) == [*turns(2), LATE]
    run(other.run_compaction({"force": True}))
    assert run(other.get_items()) == SUMMARY


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_manual_compaction_restores_no_redacted_text(async_chats, chats, run, when):
    async def redact():
        await async_chats.redact_message("s", chats.list_messages("s")[0].message_id)

    session = ChatLedgerSession("s", async_chats)
    wrapper = compacting(session, redact if when == "during" else None, trigger=False, echo=True)
    run(wrapper.clear_session())  # From here on, the wrapper believes that it knows the history.
    run(wrapper.add_items([{"role": "user", "content": "My PIN is 4711."}, LATE]))
    if when == "before":
        run(redact())
    run(wrapper.run_compaction({"force": True}))
    assert [item["content"] for item in run(session.get_items())] == ["[removed]", LATE["content"]]


def test_a_pop_whose_key_the_sdk_would_not_check_is_refused(async_chats, run):
    session = ChatLedgerSession("s", async_chats)
    run(encrypted(session).add_items(turns(1)))
    with pytest.raises(InvalidInputError, match="directly"):
        run(encrypted(compacting(session), "wrong").pop_item())
    assert run(encrypted(session).get_items()) == turns(1)
    assert run(compacting(encrypted(session)).pop_item()) == result(0)


REMOVALS = {
    "erased": lambda chats: chats.erase_owner(),
    "cleared": lambda chats: chats.clear_messages("s"),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_a_compaction_does_not_bring_back_what_was_removed(async_chats, run, removal):
    session = ChatLedgerSession("s", async_chats)
    run(session.add_items(turns(2)))
    wrapper = compacting(session, meanwhile=lambda: REMOVALS[removal](async_chats))
    run(wrapper.run_compaction({"force": True}))
    assert run(session.get_items()) == []
    run(session.clear_session())
    run(session.add_items(turns(1)))
    run(compacting(session).run_compaction({"force": True}))
    assert run(session.get_items()) == SUMMARY


@pytest.mark.parametrize("removal", [None, *REMOVALS])
def test_the_servers_memory_of_a_removed_history_is_not_compacted(async_chats, run, removal):
    session, requests = ChatLedgerSession("s", async_chats), []
    run(session.add_items(turns(1)))

    async def compact(**request):
        requests.append(request)
        return SimpleNamespace(output=SUMMARY, usage=None)

    class Meanwhile(RunHooks):
        async def on_llm_end(self, *args):
            if removal:
                await REMOVALS[removal](async_chats)

    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    wrapper = OpenAIResponsesCompactionSession(
        "s", session, client=client, should_trigger_compaction=lambda context: True
    )
    model = ScriptedModel([ModelStep([assistant_message("Hello.")], response_id="resp_1")])
    with pytest.raises(ConflictError) if removal == "erased" else nullcontext():
        run(Runner.run(Agent("bot", model=model), "Hi", session=wrapper, hooks=Meanwhile()))
    assert any("previous_response_id" in request for request in requests) == (not removal)
    assert "q0" not in str(run(session.get_items()))
