"""One answer to which result belongs to which call, whoever asks."""

import pytest

from chatledger import InvalidInputError, formats
from chatledger.context.pairing import pair_calls, parts_a_round
from chatledger.context.window import Window
from chatledger.models import ChatMessage, ToolCall
from tests.context.histories import calls, entries, reply, result, user
from tests.formats import samples
from tests.formats.rules import check


def asks(**ids):
    tool_calls = [ToolCall(id=call_id, name=name, arguments="{}") for name, call_id in ids.items()]
    return ChatMessage(role="assistant", tool_calls=tool_calls)


def of(name, call_id="", **fields):
    return result(call_id, f"from {name}", name=name, **fields)


MADE_UP = {"gemini": {"no_id": True}}
# Each history, and for each of its calls the index of the result.
CASES = {
    "out of order": ([calls("a", "b"), result("b"), result("a")], [2, 1]),
    "one id, by name": ([asks(tide="0", wind="0"), of("wind", "0"), of("tide", "0")], [2, 1]),
    "one id, by order": ([calls("0", "0"), result("0", "1"), result("0", "2")], [1, 2]),
    "one id, one result": ([asks(tide="0", wind="0"), of("wind", "0")], [None, 1]),
    "a retry": ([calls("a"), calls("a"), result("a")], [None, 2]),
    "late": ([calls("a"), user(), calls("b"), result("a"), result("b")], [3, 4]),
    "a second result": ([calls("a"), user(), calls("a"), result("a"), result("a")], [None, 3]),
    "no id": ([calls("a"), result("")], [1]),
    "no id, the other is taken": ([calls("a", "b"), result("", "1"), result("a", "2")], [2, 1]),
    "no id, by name": ([asks(tide="a", wind="b"), result(""), of("tide")], [2, 1]),
    "no id, late": ([calls("a"), user(), reply(), result("")], [3]),
    "an unknown id": ([calls("a"), of("look", "b")], [None]),
    "a made-up id": ([calls("a"), of("look", "look_1", extras=MADE_UP)], [1]),
    "a made-up id that was used before": (
        [calls("look_1"), result("look_1"), calls("a"), of("look", "look_1", extras=MADE_UP)],
        [1, 3],
    ),
    "ahead of its call": ([result("a"), calls("a")], [None]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_call_gets_its_own_result(case):
    history, results = CASES[case]
    assert [pair.result for pair in pair_calls(history)] == results


@pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")
@pytest.mark.parametrize("case", sorted(CASES.keys() - {"a retry"}))  # Closed in another place.
def test_a_listing_and_a_context_are_encoded_alike(case):
    history = [user(), *CASES[case][0], user()]
    context = Window().of_whole(entries(*history))
    assert formats.gemini.encode(history) == formats.gemini.encode(context.messages)


def test_a_cut_parts_a_round_only_between_a_call_and_its_result():
    history = [user(), calls("a"), result(""), calls("a"), user(), result("a"), result("a")]
    cuts = range(len(history) + 1)
    assert [cut for cut in cuts if parts_a_round(history[:cut], history[cut:])] == [2, 4, 5]


def test_compaction_keeps_a_call_with_a_result_that_has_no_id(repo):
    session = repo.create_session().session_id
    *_, last = repo.append(session, user(), calls("a"), result(""))
    with pytest.raises(InvalidInputError, match="part a tool call"):
        repo.compact_messages(session, "summary", before=last.message_id)


def test_rows_with_the_pins_of_an_earlier_release_come_back_and_give_a_valid_context(repo):
    call = samples.assistant(None, tool_calls=[samples.chat_call("a", "{}")])
    payload = {"messages": [samples.user(), call, call, samples.chat_result("a"), samples.user()]}
    _, first, second, *_ = rows = formats.openai_chat.decode(payload)
    for row in rows:
        row.extras = {}
    first.tool_calls[0].extras = {"openai_chat": {"keep_id": True}}
    second.tool_calls[0].extras = {"openai_chat": {"keep_id": True, "unanswered": True}}
    rows[3].extras = {"openai_chat": {"in_place": True}}
    session = repo.create_session().session_id
    repo.append(session, *rows)
    assert formats.openai_chat.encode(repo.list_messages(session), strict=True) == payload
    check("openai_chat", formats.openai_chat.encode(repo.get_context(session).messages))


def test_only_a_payload_that_would_be_mended_is_pinned():
    for shape, pinned in [("round", False), ("repeated ids", True)]:
        for message in formats.openai_chat.decode(samples.REQUESTS["openai_chat"][shape]):
            assert ("verbatim" in message.extras.get("openai_chat", {})) == pinned
