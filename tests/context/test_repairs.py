import pytest

from chatledger.context import Repair
from chatledger.context.mending import INTERRUPTED
from chatledger.context.window import Window
from chatledger.models import ChatMessage, ReasoningPart, TextPart, ToolCall
from tests.context.histories import (
    THOUGHT,
    calls,
    entries,
    reply,
    result,
    rounds,
    texts,
    thinkers,
    thoughtful,
    user,
)

REASONING = ReasoningPart(signature="encrypted", provider="openai_responses")


def context(*messages, edited_through=0, **options):
    return Window(**options).of_whole(entries(*messages), edited_through)


def closed(call_id):
    return result(call_id, INTERRUPTED, is_error=True)


@pytest.mark.parametrize(
    "history",
    [
        [user(), *rounds(3)],
        [user(), calls("a", "b"), result("b"), result("a")],
        [user(), calls("", ""), result("", "1"), result("", "2")],
        [user(), calls("a"), calls("b"), result("a"), result("b", "")],
        [user(), ChatMessage(role="assistant", parts=[REASONING]), reply()],
    ],
)
def test_a_sound_history_is_sent_as_it_is(history):
    found = context(*history)
    assert (found.messages, found.repairs, found.left_out) == (history, [], [])


def test_an_unanswered_call_is_closed():
    found = context(user(), calls("a", "b"), result("b"), user())
    assert found.messages == [user(), calls("a", "b"), closed("a"), result("b"), user()]
    assert found.repairs == [Repair("closed_call", 2, "a")]


def test_an_unanswered_call_is_dropped_by_option():
    found = context(user(), calls("a", "b"), result("b"), calls("c"), unanswered="drop")
    assert found.messages == [user(), calls("b"), result("b")]
    assert [r.kind for r in found.repairs] == ["dropped_call", "dropped_call", "dropped_empty"]


def test_a_call_stays_closed_ahead_of_the_reply_that_followed_the_crash():
    assert context(user(), calls("a"), reply()).messages[2:] == [closed("a"), reply()]


def test_the_result_of_a_retry_answers_the_retry():
    found = context(user(), calls("a"), calls("a"), result("a"))
    assert found.messages[1:] == [calls("a"), closed("a"), calls("a"), result("a")]


def test_results_without_ids_are_matched_by_tool_name():
    asked = ChatMessage(role="assistant", tool_calls=[ToolCall(name="x"), ToolCall(name="y")])
    assert texts(context(user(), asked, result("", "Y", name="y")))[2:] == [INTERRUPTED, "Y"]


def test_a_result_without_an_id_answers_the_open_call():
    found = context(user(), calls("a", "b"), result(""), result("a"))
    assert found.messages[2:] == [result("b"), result("a")]
    assert found.repairs == [Repair("matched_result", 3, "b")]


def test_a_late_result_moves_to_its_call():
    found = context(user(), calls("a"), user("hurry"), result("a"))
    assert found.messages == [user(), calls("a"), result("a"), user("hurry")]
    assert found.repairs == [Repair("moved_result", 4, "a")]


def test_stray_and_second_results_are_dropped():
    found = context(result("x"), user(), calls("a"), result("a"), result("a", "again"))
    assert found.messages == [user(), calls("a"), result("a")]
    assert found.repairs == [Repair("dropped_result", 1, "x"), Repair("dropped_result", 5, "a")]


@pytest.mark.parametrize("status", ["streaming", "interrupted"])
def test_a_reply_cut_short_keeps_only_its_text(status):
    found = context(user(), (calls("a", content="Let me"), status), user(), (reply(""), status))
    assert found.messages == [user(), reply("Let me"), user()]


def test_reasoning_that_leads_to_nothing_is_not_sent():
    alone = ChatMessage(role="assistant", parts=[REASONING])
    trailing = ChatMessage(role="assistant", parts=[TextPart(text="so"), REASONING])
    found = context(user(), alone, user(), trailing)
    assert [message.parts for message in found.messages] == [[], [], [TextPart(text="so")]]
    assert found.repairs == [Repair("dropped_empty", 2), Repair("dropped_reasoning", 4)]


THINKING = [user(), thoughtful("1"), user(), thoughtful("2"), user(), thoughtful("3")]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, ["1", "2", "3"]),
        ({"edited_through": 2}, ["2", "3"]),
        ({"edited_through": 3}, ["3"]),  # Reply 2 may have been on its way during the edit.
        ({"max_messages": 4}, []),
        ({"max_messages": 4, "thinking": "keep"}, ["2", "3"]),
        ({"thinking": "drop"}, []),
    ],
)
def test_thinking_stays_only_where_its_prefix_did(options, kept):
    assert thinkers(context(*THINKING, **options)) == kept


def test_thinking_after_a_repair_goes_and_that_of_the_open_round_stays():
    found = context(user(), calls("a", parts=[THOUGHT]), user(), thoughtful("later"))
    assert thinkers(found) == [""]
    assert found.repairs[-1] == Repair("dropped_thinking", 4)


def test_a_stopped_stream_costs_no_later_thinking():
    assert thinkers(context(user(), (reply(""), "interrupted"), user(), thoughtful())) == ["answer"]


def test_other_providers_reasoning_survives_a_cut():
    signed = ChatMessage(role="assistant", parts=[REASONING, TextPart(text="so")])
    assert context(user(), reply(), user(), signed, max_messages=2).messages == [user(), signed]


def test_each_result_of_a_running_tool_gets_the_id_of_its_call():
    running = {"anthropic": {"keys": {"status": "running"}}}
    found = context(user(), calls("a"), result("", "half", extras=running), result("", "all"))
    assert [(m.tool_call_id, m.text) for m in found.messages[2:]] == [("a", "half"), ("a", "all")]
