"""What holds for any history and any budget."""

import re
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from chatledger.context import estimate_tokens
from chatledger.context.plans import to_summarise
from chatledger.context.trimming import split_head
from chatledger.context.window import Window
from chatledger.errors import LimitError
from chatledger.models import ChatMessage, OpaquePart, TextPart, ToolCall
from tests.context.histories import THOUGHT, calls, entries, reply, result, system, thoughtful, user

IDS = st.sampled_from(["a", "b", ""])
PIECES = st.one_of(
    st.sampled_from(
        [
            *[[user()], [user("long " * 20)], [user(" ")], [system()], [reply()], [thoughtful()]],
            [ChatMessage(role="assistant", parts=[THOUGHT])],
            [(calls("a", content="cut"), "interrupted")],
            [(reply(""), "streaming")],
        ]
    ),
    st.lists(IDS, min_size=1, max_size=3).map(lambda ids: [calls(*ids, parts=[THOUGHT])]),
    st.lists(IDS, min_size=1, max_size=3).map(lambda ids: [calls(*ids), *map(result, ids[::-1])]),
    IDS.map(lambda call_id: [result(call_id)]),
)
HISTORIES = st.lists(PIECES, max_size=20).map(lambda ps: entries(*(m for p in ps for m in p)))
SUMMARY = OpaquePart(provider="anthropic", data={"type": "compaction", "content": "So far."})
RUNNING = {"anthropic": {"keys": {"status": "running"}}}
ASYNC = ToolCall(id="b", arguments="{}", extras={"openai_responses": {"keys": {"async": True}}})
SERVER_PIECES = st.sampled_from(
    [
        [ChatMessage(role="assistant", parts=[SUMMARY, TextPart(text="on")])],
        [ChatMessage(role="assistant", tool_calls=[ASYNC])],
        [calls("a"), result("a", extras=RUNNING)],
        [result("a", extras=RUNNING)],
    ]
)
WITH_SERVERS = st.lists(PIECES | SERVER_PIECES, max_size=20).map(
    lambda ps: entries(*(m for p in ps for m in p))
)
OPTIONS = st.fixed_dictionaries(
    {
        "max_tokens": st.none() | st.integers(0, 300),
        "max_messages": st.none() | st.integers(0, 14),
        "unanswered": st.sampled_from(["close", "drop"]),
        "step": st.sampled_from([1, 1, 4, 50]),
    }
)
seeded = settings(derandomize=True, deadline=None, max_examples=400)


def assert_valid(messages):
    waiting, answering = Counter(), False
    for message, following in zip(messages, [*messages[1:], user()], strict=False):
        if message.role == "tool":
            assert waiting[message.tool_call_id] > 0
            waiting[message.tool_call_id] -= 1
        else:
            assert not waiting.total() or (message.role == "assistant" and not answering)
            waiting.update(call.id for call in message.tool_calls)
            leads_on = message.parts and following.role == "assistant"
            assert message.text.strip() or message.tool_calls or leads_on
        answering = message.role == "tool"
    assert not waiting.total()


def outcome(build):
    try:
        return build()
    except LimitError as error:
        return str(error)


@seeded
@given(HISTORIES, OPTIONS)
def test_a_window_is_a_valid_request_within_its_budget(history, options):
    context = outcome(lambda: Window(**options).of_whole(history))
    if isinstance(context, str):
        tokens, count = map(int, re.findall(r"=(\d+)", context))
        options = {**options, "max_tokens": tokens, "max_messages": count}
        context = Window(**options).of_whole(history)
        assert (context.tokens, len(context.messages)) == (tokens, count)
    assert_valid(context.messages)
    assert context.tokens == sum(map(estimate_tokens, context.messages))
    assert options["max_tokens"] is None or context.tokens <= options["max_tokens"]
    assert options["max_messages"] is None or len(context.messages) <= options["max_messages"]
    head = [entry.message for entry in split_head(history)[0]]
    assert context.messages[: len(head)] == head
    prompts = [e.message for e in history if e.message.role == "user" and e.message.text.strip()]
    assert [m for m in context.messages if m.role == "user"][-1:] == prompts[-1:]
    if context.left_out:
        assert not any(THOUGHT in message.parts for message in context.messages)
        assert not prompts or context.messages[len(head)].role == "user"


@seeded
@given(WITH_SERVERS, OPTIONS)
def test_a_window_keeps_a_servers_summary_and_no_result_without_its_call(history, options):
    context = outcome(lambda: Window(**options).of_whole(history))
    if not isinstance(context, str):
        sent = context.messages
        assert options["max_tokens"] is None or context.tokens <= options["max_tokens"]
        assert options["max_messages"] is None or len(sent) <= options["max_messages"]
        assert any(m.holds_summary for m in sent) == any(e.message.holds_summary for e in history)
        for index, message in enumerate(sent):
            asked = [call.id for earlier in sent[:index] for call in earlier.tool_calls]
            assert message.role != "tool" or message.tool_call_id in asked


@seeded
@given(HISTORIES | WITH_SERVERS, OPTIONS)
def test_the_ends_of_a_session_give_the_same_window_as_all_of_it(history, options):
    whole = outcome(lambda: Window(**options).of_whole(history))
    head, rest = split_head(history)
    for split in range(1, len(rest)):
        prompt = [entry for entry in rest[1:split] if entry.message.role == "user"][-1:]
        summary = [entry for entry in rest[1:split] if entry.message.holds_summary][-1:]
        ends = [*head, rest[0], *sorted(prompt + summary)], rest[split:]
        found = outcome(lambda ends=ends: Window(**options).of_ends(*ends))
        if isinstance(found, str):
            assert found == whole
        elif found:
            assert (found.messages, found.left_out) == (whole.messages, whole.left_out)


@seeded
@given(HISTORIES, st.none() | st.integers(0, 3), st.none() | st.integers(0, 150))
def test_a_plan_is_a_valid_request_and_parts_no_result_from_its_call(history, turns, tokens):
    if planned := to_summarise(history, turns, tokens, estimate_tokens):
        messages, through = planned
        assert_valid(messages)
        whole, kept = (Window().of_whole(part).repairs for part in (history, history[through:]))
        assert {repair for repair in kept if repair.kind == "dropped_result"} <= set(whole)
