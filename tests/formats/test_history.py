import json
import traceback

import pytest

from chatledger.errors import ChatLedgerWarning, FormatError, LimitError
from chatledger.models import ImageUrlPart, Message, Session, TextPart, ToolCall
from chatledger.transfer.history_format import decode, encode
from chatledger.transfer.sources import parse
from tests.history_samples import EXAMPLE, essence, example

pytestmark = pytest.mark.filterwarnings("error::chatledger.errors.ChatLedgerWarning")
IMAGE = ImageUrlPart(url="https://example.com/a.png")


def say(role, content="", **fields):
    return Message(role=role, content=content, **{"created_at": 5000} | fields)


def saved(*messages, **options):
    return encode(Session(), messages, created=9, **options).model_dump()


def read(document):
    return decode(document, "chat.json")[1]


def pairs(document):
    return [(t["message"]["content"], t["response"]["content"]) for t in document["messages"]]


def with_ids(*ids):
    document = example()
    for turn, number in zip(document["messages"], ids, strict=True):
        turn["message"]["id"] = turn["response"]["messageId"] = number
    return document


def ids(messages):
    return [turn["message"]["id"] for turn in saved(*messages)["messages"]]


def test_the_example_is_written_back_byte_for_byte():
    session, messages = decode(example(), "f")
    file = encode(session, messages, created=example()["created"])
    assert file.to_json() == EXAMPLE.read_text(encoding="utf-8")
    assert file.messages[1].message.content == "And if it rains?"


def test_a_new_session_gets_the_usual_codes_and_no_extra_key():
    answer = say("assistant", "A", model="m", prompt_tokens=3, completion_tokens=4)
    message = {"role": 1, "reasoning": 0, "flags": 0, "id": 1, "timestamp": 5, "maxTokens": 0}
    response = {"role": 2, "flags": 0, "messageId": 1, "status": 1, "elapsed": 0, "timestamp": 5}
    turn = {
        "message": message | {"inputTokens": 3, "content": "Q"},
        "response": response | {"outputTokens": 4, "model": "m", "content": "A"},
    }
    root = {"version": 1, "provider": 0, "created": 9, "messageCount": 1, "model": ""}
    assert saved(say("user", "Q"), answer) == root | {"messages": [turn]}


def test_only_what_an_export_would_not_write_is_kept_in_extras():
    session, messages = decode(example(), "f")
    assert session.extras == messages[0].extras == {}
    assert messages[1].extras == {"history": {"fields": {"elapsed": 1340}}}


def test_a_role_comes_from_its_place_in_the_turn():
    document = example()
    document["messages"][0]["message"]["role"] = 2
    document["messages"][0]["response"]["role"] = 1
    assert [message.role for message in read(document)[:2]] == ["user", "assistant"]


def test_a_turn_is_the_last_prompt_and_the_final_answer():
    document = saved(
        say("assistant", "Welcome"),
        say("user", "So far: nothing", is_summary=True),
        say("assistant", "Noted"),
        say("user", "Hello?"),
        say("user", "Weather?"),
        say("assistant", "Looking", tool_calls=[ToolCall(id="c")]),
        say("tool", "18", tool_call_id="c"),
        say("assistant", "Mild"),
        say("user", "Tomorrow?"),
        say("assistant", tool_calls=[ToolCall(id="d")]),
    )
    assert pairs(document) == [("Weather?", "Mild")]


def test_text_in_parts_stands_once():
    parts = [TextPart(text="first"), IMAGE, TextPart(text="second")]
    text = json.dumps(saved(say("user", "first\nsecond", parts=parts), say("assistant")))
    assert (text.count("first"), text.count("second")) == (1, 1)


@pytest.mark.parametrize(
    ("parts", "edit", "expected"),
    [
        (["a", IMAGE, "b"], "x\ny\nz", ["x", IMAGE, "y\nz"]),
        (["a\nb", IMAGE, "c"], "x", ["x", IMAGE]),
        ([IMAGE], "x", [IMAGE, "x"]),
    ],
)
def test_a_hand_edit_reaches_the_parts(parts, edit, expected):
    def build(items):
        return [TextPart(text=item) if isinstance(item, str) else item for item in items]

    document = saved(say("user", parts=build(parts)), say("assistant"))
    document["messages"][0]["message"]["content"] = edit
    assert read(document)[0].parts == build(expected)


def test_instructions_outlive_the_removal_of_the_first_turn():
    turn = [say("user", "Q"), say("assistant", "A")]
    document = saved(say("system", "Be brief"), *turn, *turn)
    del document["messages"][0]
    with pytest.warns(ChatLedgerWarning, match="messageCount is 2, but the turns number 1"):
        assert [message.text for message in read(document)] == ["Be brief", "Q", "A"]


def test_new_turns_follow_the_highest_id():
    assert ids([*read(with_ids(5, 9, 7)), say("user"), say("assistant")]) == [5, 9, 7, 10]


def test_an_id_that_is_taken_is_replaced():
    assert ids(read(with_ids(5, 9, 7)) * 2) == [5, 9, 7, 10, 11, 12]


def test_a_wrong_count_is_corrected_once_the_turns_change():
    with pytest.warns(ChatLedgerWarning):
        session, messages = decode(example() | {"messageCount": 7}, "f")
    assert encode(session, messages, created=1).messageCount == 7
    assert encode(session, messages[2:], created=1).messageCount == 2


def test_stray_message_ids_give_one_warning():
    document = example()
    for turn in document["messages"][1:]:
        turn["response"]["messageId"] = 40
    with pytest.warns(ChatLedgerWarning) as caught:
        assert len(read(document)) == 6
    assert [str(warning.message) for warning in caught] == [
        "chat.json: turn 2: response.messageId is 40, but message.id is 2 (2 turns disagree in all)"
    ]


def test_a_time_in_milliseconds_gives_a_warning():
    document = example()
    document["messages"][1]["response"]["timestamp"] *= 1000
    with pytest.warns(ChatLedgerWarning, match="turn 2: response.timestamp .* not milliseconds"):
        read(document)


def test_unknown_fields_under_the_extra_key_survive():
    call = say("assistant", tool_calls=[ToolCall(id="c")])
    document = saved(say("user", parts=[TextPart(text="Q")]), call, say("assistant"))
    turn = document["messages"][0]
    details, whole = turn["message"]["chatledger"], turn["chatledger"]["between"][0]
    for level in (turn["chatledger"], details, details["parts"][0], whole, whole["tool_calls"][0]):
        level["later"] = [1]
    assert saved(*read(document)) == document


def test_a_file_cannot_set_what_belongs_to_the_store():
    claims = {"owner": "x", "key": "k", "message_id": 3, "metadata": {"a": 1}, "deleted_at": 4}
    [message] = read(saved() | {"chatledger": {"before": [{"role": "system", **claims}]}})
    assert message.model_dump(include=set(claims), exclude_defaults=True) == {}


def test_a_plain_file_drops_a_code_that_belongs_to_another_object():
    document = example()
    document["messages"][0]["response"]["maxTokens"] = 5
    assert saved(*read(document), plain=True)["messages"] == example()["messages"]


def test_deeply_nested_extras_come_back():
    deep = {"x": json.loads("[" * 99 + "]" * 99)}
    messages = [say("user", parts=[TextPart(extras=deep)]), say("tool", extras=deep)]
    messages.append(say("assistant"))
    assert essence(read(saved(*messages))) == essence(messages)


@pytest.mark.parametrize(
    ("path", "value", "problem"),
    [
        ("version", 0, "version: expected greater than or equal to 1"),
        ("messages", {}, "messages: expected a valid list"),
        ("messages.1", "secret", "turn 2: expected an object"),
        ("messages.1", {}, "turn 2: message: expected this field, but it is missing"),
        ("messages.1.message.content", ["secret"], "turn 2: message.content: expected a valid str"),
        ("messages.2.message.role", True, "turn 3: message.role: expected a number"),
        ("messages.0.response.timestamp", -1, "turn 1: response.timestamp: expected Unix seconds"),
        ("messages.0.response.outputTokens", "9", "turn 1: response.outputTokens: expected a"),
        ("messages.0.chatledger", {"before": 1}, "turn 1: chatledger: before: expected a list"),
        ("messages.0.message.chatledger", {"millis": 1000}, "turn 1: message.chatledger: millis"),
        ("chatledger", {"after": [{"role": "secret"}]}, "chatledger.after.0: role: expected 'sys"),
    ],
)
def test_an_error_names_the_place_and_quotes_nothing(path, value, problem):
    holder = document = example()
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in steps:
        holder = holder[step]
    holder[last] = value
    with pytest.raises(FormatError) as caught:
        read(document)
    assert str(caught.value).startswith(f"chat.json: {problem}")
    assert "secret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b'{"a": [1,', "truncated"),
        (b'{"a": "b', "truncated"),
        (b'{"a": "\xc3', "truncated"),
        (b"<html>", "not valid JSON: .* at column 1"),
        (b"{\n,}", "not valid JSON: .* at line 2, column 1"),
        (b'{"a": "caf\xe9"}', "expected UTF-8"),
        (b"[NaN]", "NaN"),
        (b"[1e999]", "infinity"),
        (b'{"a": 1, "a": 2}', "'a' twice"),
        pytest.param(b"9" * 5000, "too many digits", id="digits"),
    ],
)
def test_bytes_that_are_not_json_are_refused_with_the_cause(data, problem):
    with pytest.raises(FormatError, match=f"^chat.json: .*{problem}"):
        parse(data, "chat.json")


def test_endless_nesting_is_past_a_limit():
    with pytest.raises(LimitError, match="too deep"):
        parse(b"[" * 200_000, "chat.json")


def test_json_of_another_kind_is_called_that():
    with pytest.raises(FormatError, match="not a History File"):
        read([{"mapping": {}}])


@pytest.mark.parametrize("results", [[], [say("tool", "done", tool_call_id="c")]])
@pytest.mark.parametrize("plain", [False, True])
def test_words_beside_a_call_are_the_answer_where_no_other_follows(results, plain):
    messages = [say("user", "Draw"), say("assistant", "Here", tool_calls=[ToolCall(id="c")])]
    assert pairs(saved(*messages, *results, plain=plain)) == [("Draw", "Here")]
    assert essence(read(saved(*messages, *results))) == essence(messages + results)
    answered = saved(*messages, *results, say("assistant", "Drawn"), plain=plain)
    assert pairs(answered) == [("Draw", "Drawn")]


def test_a_call_without_words_is_no_answer():
    messages = [say("user", "Draw"), say("assistant", tool_calls=[ToolCall(id="c")])]
    assert pairs(saved(*messages)) == pairs(saved(*messages, plain=True)) == []
    assert essence(read(saved(*messages))) == essence(messages)
