import asyncio
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, Tool, UserError
from pydantic_ai import messages as ai
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict, InMemoryConversationStore
from pydantic_ai.usage import RequestUsage, RunUsage

from chatledger import ChatMessage, FormatError, InvalidInputError, Repository
from chatledger.integrations.pydantic_ai import ChatLedgerStore
from tests.integrations.scripts import function_model, weather

THEN = {"timestamp": datetime(2026, 1, 2, tzinfo=UTC)}
PHOTO = ai.BinaryImage(bytes(range(256)) * 4, media_type="image/png")


@pytest.fixture
def store(async_chats):
    return ChatLedgerStore(async_chats)


def ask(text):
    return ai.ModelRequest([ai.UserPromptPart(text, **THEN)])


def answer(text):
    usage = RequestUsage(input_tokens=3, output_tokens=1)
    return ai.ModelResponse([ai.TextPart(text)], usage=usage, **THEN)


def tool_round(number):
    calls = [ai.ToolCallPart("weather", {"n": n}, f"c{number}-{n}") for n in range(3)]
    results = [ai.ToolReturnPart("weather", {"mm": 1}, c.tool_call_id, **THEN) for c in calls]
    return [ai.ModelResponse(calls, **THEN), ai.ModelRequest(results)]


async def say(store, key, *texts):
    conversation = await store.load(key) or Conversation(conversation_id=key)
    conversation.messages += [(answer if n % 2 else ask)(text) for n, text in enumerate(texts)]
    return await store.save(conversation)


def texts(conversation):
    return [message.parts[0].content for message in conversation.messages]


class Player:
    """Makes seeded calls on one store, and tells what it saw, with ids and revisions numbered."""

    def __init__(self, store, seed):
        self.store, self.dice = store, random.Random(seed)
        self.numbers, self.held, self.entry_ids = {None: None}, {}, ["unknown"]

    async def play(self):
        dice = self.dice
        self.key, self.scope = dice.choice("aaabc"), dice.choice([None] * 6 + ["ann", "bob"])
        moves = [self.extend] * 5 + [self.branch] * 3 + [self.rewrite, self.fork, self.update] * 2
        move = dice.choice([*moves, self.save_held, self.delete])
        try:
            outcome = await move()
        except UserError as error:
            outcome = type(error)
        limit = dice.choice([None, 0, 1, 2])
        listed = await self.store.list_conversations(scope=self.scope, limit=limit)
        entries = await self.store.load_entries(self.key, limit=dice.choice([None, None, 0, 1, 3]))
        return move.__name__, outcome, list(map(self.record, listed)), self.entries(entries or [])

    def number(self, name):
        return self.numbers.setdefault(name, len(self.numbers))

    def entries(self, entries):
        return [(self.number(e.parent_id), self.number(e.id), e.message) for e in entries]

    def record(self, record):
        names = {n: self.number(getattr(record, n)) for n in ("head_id", "forked_at", "revision")}
        branches = list(map(self.number, record.branches))
        if paused := getattr(record, "branch_deferred_tool_requests", None):  # Not in 2.82.
            names["branch_deferred_tool_requests"] = {self.number(n): paused[n] for n in paused}
        return replace(record, **names, branches=branches, updated_at=None)

    def point(self):
        if self.dice.random() < 0.5:
            return {"at": self.dice.randrange(4)}
        return {"from_entry": self.dice.choice(self.entry_ids[-12:])}

    async def loaded(self, limit=None):
        found = await self.store.load(self.key, limit=limit)
        return found or Conversation(conversation_id=self.key)

    async def save(self, conversation):
        entries = await self.store.save(conversation, scope=self.scope)
        self.entry_ids += [entry.id for entry in entries]
        return self.entries(entries)

    async def extend(self):
        conversation, n = await self.loaded(self.dice.choice([None, 2])), self.dice.randrange(999)
        self.held[self.key] = await self.loaded()
        new = [[ask(f"q{n}\0"), answer(f"a{n}")], [ask(["Look", PHOTO])], tool_round(n), []]
        conversation.messages += self.dice.choice(new)
        conversation.usage += RunUsage(requests=1, tool_calls=n)
        waiting = DeferredToolRequests(approvals=tool_round(n)[0].parts)
        conversation.deferred_tool_requests = self.dice.choice([None, waiting])
        return await self.save(conversation)

    async def rewrite(self):
        conversation = await self.loaded()
        kept = conversation.messages[: self.dice.randrange(4)]
        messages = kept + [ask("again")] * self.dice.randrange(2)
        return await self.save(replace(conversation, messages=messages, new_message_index=None))

    async def save_held(self):
        return await self.save(self.held.get(self.key) or Conversation(conversation_id=self.key))

    async def branch(self):
        options = {"expected_revision": (await self.loaded()).revision, "scope": self.scope}
        return replace(await self.store.branch(self.key, **self.point(), **options), revision=None)

    async def fork(self):
        options = {"new_conversation_id": self.dice.choice("bcd"), "scope": self.scope}
        return replace(await self.store.fork(self.key, **self.point(), **options), revision=None)

    async def update(self):
        options = {
            "title": self.dice.choice([None, "", "Trip"]),
            "metadata": self.dice.choice([None, {}, {"pinned": [1, None]}]),
            "expected_title": self.dice.choice([None, "Trip"]),
        }
        given = {name: value for name, value in options.items() if self.dice.random() < 0.6}
        return self.record(await self.store.update(self.key, scope=self.scope, **given))

    async def delete(self):
        return await self.store.delete(self.key, scope=self.scope)


@pytest.mark.filterwarnings("error::chatledger.ChatLedgerWarning")
@pytest.mark.parametrize("seed", range(3))
def test_it_answers_as_the_in_memory_store_does(chats, async_chats, run, seed):
    ours = Player(ChatLedgerStore(async_chats if seed % 2 else chats), seed)
    theirs = Player(InMemoryConversationStore(), seed)
    for step in range(70):
        assert run(ours.play()) == run(theirs.play()), step


def test_a_run_resumes_after_an_approval_and_leaves_ordinary_messages(store, chats, run):
    call = ai.ToolCallPart("weather", {"city": "Oslo"}, "c")
    model, _ = function_model([call], [ai.TextPart("Wet.")])
    tools = [Tool(weather, requires_approval=True)]
    agent = Agent(model, tools=tools, output_type=[str, DeferredToolRequests])
    run(store.save(run(agent.run("Hi", conversation=Conversation(conversation_id="s")))))
    paused = run(store.load("s"))
    results = paused.deferred_tool_requests.build_results(approve_all=True)
    done = run(agent.run(conversation=paused, deferred_tool_results=results))
    run(store.save(done))
    assert run(store.load("s")) == done.conversation
    assert [m.text for m in chats.list_messages("s")] == ["Hi", "", "Rain in Oslo", "Wet."]
    assert chats.usage()[0].total_tokens == 24


def test_a_branch_is_a_variant_and_a_fork_is_not_billed_again(store, chats, run):
    first = run(say(store, "s", "q", "old"))
    conversation = run(store.branch("s", at=1, expected_revision=run(store.load("s")).revision))
    conversation.messages.append(answer("new"))
    run(store.save(conversation))
    reply = chats.list_messages("s")[-1]
    assert [m.text for m in chats.list_variants("s", reply.message_id)] == ["old", "new"]
    run(store.fork("s", from_entry=first[-1].id, new_conversation_id="f"))
    assert [m.text for m in chats.list_messages("f")] == ["q", "old"]
    assert chats.usage()[0].total_tokens == 8
    assert run(store.read_entry(first[-1].id)) == first[-1]
    with pytest.raises(KeyError):
        run(store.read_entry("unknown"))


def test_a_rewritten_history_is_not_billed_again(store, chats, run):
    def reply(text):
        return replace(answer(text), provider_response_id=text)

    history = [ask("q1"), reply("a1"), ask("q2"), reply("a2")]
    run(store.save(Conversation(conversation_id="s", messages=history)))
    for turn in "34":
        conversation = run(store.load("s"))
        last = conversation.messages[-1]
        conversation.messages = [ask("So far."), last, ask(turn), reply(turn)]
        run(store.save(conversation))
    assert run(store.load("s")).messages == conversation.messages
    assert chats.usage()[0].total_tokens == 4 * 4


def test_another_writers_message_conflicts_but_a_rename_or_an_edit_does_not(store, chats, run):
    chats.create_session(key="s", title="Made first", metadata={"pinned": True})
    assert run(store.load("s")) is None
    run(say(store, "s", "q", "secret"))
    conversation = run(store.load("s"))
    chats.update_message("s", chats.list_messages("s")[-1].message_id, content="redacted")
    assert run(store.read_record("s")).title == "Made first"
    run(store.update("s", title="Renamed", metadata={"a": 1}))
    session = chats.get_session("s")
    assert (session.title, session.metadata) == ("Renamed", {"pinned": True})
    conversation.messages.append(ask("more"))
    run(store.save(conversation))
    chats.append("s", ChatMessage(role="user", content="elsewhere"))
    with pytest.raises(ConversationConflict):
        run(store.save(conversation))
    run(say(store, "s", "last"))
    parts = [part.content for m in run(store.load("s")).messages for part in m.parts]
    assert parts == ["q", "redacted", "more", "elsewhere", "last"]


def test_a_compacted_conversation_loads_from_its_summary_and_branches(store, chats, run):
    run(say(store, "s", "q1", "a1", "q2", "a2"))
    chats.compact_messages("s", "So far.", before=chats.list_messages("s")[2].message_id)
    conversation = run(store.load("s"))
    assert texts(conversation) == ["So far.", "q2", "a2"]
    for at in (2, 1, 0):
        conversation = run(store.branch("s", at=at, expected_revision=conversation.revision))
        assert texts(run(store.load("s"))) == ["So far.", "q2"][:at]
    tip = run(store.read_record("s")).branches[0]
    run(store.branch("s", from_entry=tip, expected_revision=conversation.revision))
    assert texts(run(store.load("s"))) == ["So far.", "q2", "a2"]


def test_messages_from_elsewhere_are_listed_branched_and_forked(store, chats, run):
    chats.create_session(key="s")
    chats.append("s", *(ChatMessage(role=role, content=role) for role in ("user", "assistant")))
    [record] = run(store.list_conversations())
    assert texts(run(store.fork("s", new_conversation_id="f"))) == ["user", "assistant"]
    run(say(store, "f", "more"))
    assert texts(run(store.load("f"))) == ["user", "assistant", "more"]
    branched = run(store.branch("s", at=1, expected_revision=record.revision))
    run(store.branch("s", from_entry=record.head_id, expected_revision=branched.revision))
    assert texts(run(store.load("s"))) == ["user", "assistant"]


@pytest.mark.parametrize("exists", [False, True])
def test_of_saves_at_once_exactly_one_is_stored(store, chats, run, exists):
    async def race():
        before = await say(store, "s", "first") if exists else []
        copies = [await store.load("s") or Conversation(conversation_id="s") for _ in range(5)]
        for number, copy in enumerate(copies):
            copy.messages.append(ask(str(number)))
        return before, await asyncio.gather(*map(store.save, copies), return_exceptions=True)

    before, outcomes = run(race())
    [stored] = [each for each in outcomes if not isinstance(each, ConversationConflict)]
    assert run(store.load_entries("s")) == before + stored


def test_owners_are_apart_and_a_purge_leaves_nothing(store, chats, url, run):
    [entry] = run(say(store, "s", "mine"))
    run(store.update("s", metadata={"a": 1}))
    with Repository(url) as repository:
        other = ChatLedgerStore(repository.for_owner(f"{chats.owner}-other"))
        assert (run(other.load("s")), run(other.list_conversations())) == (None, [])
        with pytest.raises(KeyError):
            run(other.read_entry(entry.id))
    run(store.delete("s"))
    run(say(store, "s", "again"))
    assert chats.purge(deleted_for=timedelta(0)).sessions == 1
    assert texts(run(store.load("s"))) == ["again"]
    assert chats.get_state(None) == {}


def test_a_turn_costs_four_reads_and_one_append(traced, run):
    chats, calls = traced
    store = ChatLedgerStore(chats)
    run(say(store, "s", "q", "a"))
    calls()
    run(say(store, "s", "q", "a"))
    assert calls() == ["_get_edition", "get_state", "list_messages", "_get_edition", "append"]


@pytest.mark.parametrize("remove", ["erase_owner", "delete_session", "clear_messages"])
def test_a_run_in_progress_does_not_bring_a_conversation_back(store, chats, run, remove):
    run(say(store, "s", "secret", "a"))
    running = run(store.load("s"))
    getattr(chats, remove)(*["s"] * (remove != "erase_owner"))
    running.messages.append(ask("late"))
    with pytest.raises(ConversationConflict):
        run(store.save(running))
    assert chats.search("secret").items == []


def test_a_scope_reaches_no_session_that_was_begun_elsewhere(store, chats, run):
    chats.create_session(key="s")
    chats.append("s", ChatMessage(role="user", content="secret"))
    chats.create_session(key="adk", metadata={"adk_app": "bot", "adk_user": "ann"})
    assert run(store.load("s", scope="bob")) is None
    assert run(store.list_conversations(scope="bob")) == []
    assert not run(store.load_entries("s", scope="bob"))
    for key in ("s", "adk"):
        with pytest.raises(ConversationConflict):
            run(store.save(Conversation(conversation_id=key, messages=[ask("q")]), scope="bob"))


def test_a_record_that_was_read_is_the_callers_own_and_proves_nothing(store, chats, run):
    run(say(store, "s", "q"))
    run(store.update("s", metadata={"tags": []}))
    run(store.read_record("s")).metadata["tags"].append("changed")
    record = run(store.read_record("s"))
    assert record.metadata == {"tags": []}
    run(say(ChatLedgerStore(chats), "s", "elsewhere"))
    with pytest.raises(ConversationConflict):
        run(store.write_record(record, expected_revision=record.revision))


def test_listed_types_are_rebuilt(async_chats, run):
    class Forecast(BaseModel):
        mm: int

    store = ChatLedgerStore(async_chats, types=[Forecast])
    messages = [ai.ModelRequest([ai.ToolReturnPart("weather", Forecast(mm=4), "c")])]
    run(store.save(Conversation(conversation_id="s", messages=messages)))
    assert run(store.load("s")).messages == messages


def test_bad_input_is_refused_and_stores_nothing(store, chats, run):
    waiting = DeferredToolRequests(metadata={"c": {"lock": object()}})
    bad = Conversation(conversation_id="s", messages=[ask("q")], deferred_tool_requests=waiting)
    with pytest.raises(FormatError):
        run(store.save(bad))
    assert chats.list_sessions().items == []
    with pytest.raises(InvalidInputError):
        ChatLedgerStore("sqlite://")
