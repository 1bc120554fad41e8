"""Words, arguments and results that a reader passes over are never a plain success."""

import pytest

from tests.transfer.samples import array, counts, jsonl, open_webui, texts

ASK = {"role": "user", "content": "Tide?"}
USE = {"type": "tool_use", "id": "c", "name": "tide"}


def says(role, *blocks):
    return {"role": role, "content": list(blocks)}


def claude(*blocks, **fields):
    reply = {"sender": "assistant", "content": list(blocks), **fields}
    return {"uuid": "k", "chat_messages": [reply]}


def ui_tool(**fields):
    part = {"type": "tool-tide", "toolCallId": "c", "state": "output-available", **fields}
    return {"messages": [{"id": "a", "role": "assistant", "parts": [part]}]}


def chatgpt(content, **fields):
    message = {"author": {"role": "user"}, "content": content, **fields}
    return {"id": "g", "mapping": {"1": {"message": message}}}


CALL = {"id": "c", "type": "function", "function": {"name": "tide", "parameters": {"at": "Oslo"}}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "output": "At six"}
WORDS = {"type": "text", "value": "Tide?"}
ARGUMENTS = {"name": "tide", "arguments": {"at": "Oslo"}}


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"messages": [ASK, {"role": "assistant", "tool_calls": [CALL]}]}, "parameters"),
        ({"messages": [ASK, says("assistant", USE | ARGUMENTS)]}, "arguments"),
        ({"messages": [ASK, says("assistant", USE), says("user", RESULT)]}, "output"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "result": "6"}]}, "result"),
        ({"contents": [{"role": "model", "parts": [{"functionCall": ARGUMENTS}]}]}, "arguments"),
        ({"contents": [{"role": "user", "parts": [{"content": "Tide?"}]}]}, "content"),
        ({"uuid": "k", "chat_messages": [{"sender": "human", "content": [WORDS]}]}, "value"),
        ({"messages": [ASK, {"role": "assistant", "response": "At six"}]}, "response"),
        ({"messages": [{"role": "user", "said": "Tide?"}]}, "said"),
        ({"contents": [{"parts": [{"text": "Hi"}]}], "systemInstruction": {"text": "Be"}}, "text"),
        (chatgpt({"content_type": "text", "value": "Tide?"}), "value"),
        (chatgpt({"content_type": "text", "parts": ["Hi"], "output": "At six"}), "output"),
        (chatgpt({"content_type": "text", "parts": [""]}, output="At six"), "output"),
        (claude({"type": "text", "text": ""}, reply="At six"), "reply"),
        (ui_tool(input={}, result="At six"), "result"),
        (ui_tool(args={"at": "Oslo"}, output="At six"), "args"),
        (chatgpt({"content_type": "multimodal_text", "parts": [WORDS]}), "value"),
        (chatgpt({"content_type": "text", "parts": [""], "value": "Tide?"}), "value"),
        ({"conversations": [{"from": "gpt", "value": "Six", "content": "Or ten"}]}, "content"),
        (open_webui("ab", b={"content": "", "output": "At six"}), "output"),
        (open_webui("ab", b={"content": '<details type="tool_calls">6</details>'}), "content"),
    ],
)
def test_what_stands_under_another_key_fails_the_record(local, record, key):
    [failure] = local.import_file(array(record)).failed
    assert repr(key) in failure.reason


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"input": "Tide?", "target": "At six"}, "target"),
        ({"input": "Tide?", "expected_output": "At six"}, "expected_output"),
        ({"messages": [ASK], "history": [["Wind?", "None"]]}, "history"),
        ({"messages": [ASK], "rejected_response": "Never"}, "rejected_response"),
        ({"messages": [ASK, {"role": "assistant", "refusal": "No"}]}, "refusal"),
        (claude({"type": "poem", "text": "At six"}), "'poem'"),
        (chatgpt({"content_type": "poem", "body": "At six"}), "'poem'"),
        ({"messages": [ASK], "system_prompt": "Be brief"}, "system_prompt"),
        ({"conversations": [{"from": "human", "value": "Hi"}], "messages": [ASK]}, "messages"),
        ({"messages": [ASK, {"role": "assistant", "content": "6", "thinking": "Hm"}]}, "thinking"),
        ({"messages": [ASK, {"role": "assistant", "audio": {"transcript": "Six"}}]}, "audio"),
        (open_webui("ab", b={"code_executions": [{"code": "2 * 3"}]}), "code_executions"),
    ],
)
def test_words_beside_the_turns_are_named(local, record, key):
    with pytest.warns(match=f"{key}: kept in"):
        assert counts(local.import_file(array(record))) == (1, 0, 0)


def test_open_webuis_merged_reply_is_kept(local):
    merged = {"status": True, "content": "Both say six"}
    local.import_file(array(open_webui("ab", b={"merged": merged})))
    assert local.list_messages("open_webui:w1")[-1].extras["open_webui"]["merged"] == merged


TURNS = [
    {
        "from": "function_call",
        "value": None,
        "content": '{"name": "tide", "input": {"at": "Oslo"}}',
    },
    {"from": "observation", "value": "", "content": "At six"},
]
ITEMS = [
    {"type": "function_call", "call_id": "c", "name": "tide", "input": {"at": "Oslo"}},
    {"type": "function_call_output", "call_id": "c", "result": "At six"},
]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": TURNS},
        claude(USE | ARGUMENTS, RESULT),
        open_webui("ab", b={"output": ITEMS}),
    ],
)
def test_arguments_and_results_are_read_under_their_other_common_keys(local, record):
    [entry] = local.import_file(array(record)).imported
    messages = local.list_messages(entry.session_id)
    assert [call.arguments for m in messages for call in m.tool_calls] == ['{"at":"Oslo"}']
    assert [m.text for m in messages if m.role == "tool"] == ["At six"]


@pytest.mark.parametrize(
    "record",
    [
        open_webui("ab", b={"content": "Six", "output": [{"type": "reasoning", "content": "Hm"}]}),
        {"conversations": [{"from": "gpt", "value": "Six", "reasoning": "Hm"}]},
        claude({"type": "thinking", "thinking": "Hm"}, text="Six"),
    ],
)
def test_a_reply_keeps_both_its_words_and_its_reasoning(local, record):
    [entry] = local.import_file(array(record)).imported
    reply = local.list_messages(entry.session_id)[-1]
    assert (reply.text, reply.reasoning) == ("Six", "Hm")


@pytest.mark.filterwarnings("error")
def test_a_requests_settings_are_not_taken_for_words(local):
    settings = {"response_format": {"type": "text"}, "prompt_cache_key": "k", "has_answer": True}
    assert counts(local.import_file(array({"messages": [ASK]} | settings))) == (1, 0, 0)


@pytest.mark.parametrize(
    ("record", "said"),
    [
        (chatgpt({"content_type": "code", "parts": [], "text": "Tide?"}), "Tide?"),
        (chatgpt({"content_type": "execution_output", "text": "", "output": "6"}), "6"),
        ({"conversations": None, "messages": [ASK]}, "Tide?"),
        ({"conversations": [], "messages": [ASK]}, "Tide?"),
        (claude({"type": "thinking", "thinking": "Hm"}, text="Hm"), ""),
    ],
)
def test_words_are_read_once_from_whichever_key_has_them(local, record, said):
    [entry] = local.import_file(array(record)).imported
    assert texts(local, entry.session_id) == [said]


def test_further_words_in_a_turn_are_named(local):
    with pytest.warns(match="response: stands beside"):
        local.import_file(array({"messages": [ASK | {"response": "At six"}]}))


@pytest.mark.parametrize(
    ("turn", "place"),
    [
        ({"message": {"content": "Tide?"}, "reply": {"content": "At six"}}, "turn 1: reply"),
        ({"message": {"content": "", "text": "Tide?"}}, "turn 1: message.text"),
    ],
)
def test_words_under_an_unknown_key_of_a_history_file_are_named(local, turn, place):
    for read in local.import_file, local.import_history:
        with pytest.warns(match=f"{place} is no field of the format"):
            read(jsonl({"version": 1, "messages": [turn]}))
