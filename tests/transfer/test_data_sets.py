"""The dialects of data sets: each is read, or refused by what it is."""

import io
import json

import pytest

from chatledger import FormatError, ImageUrlPart
from chatledger.formats import ai_sdk
from tests.transfer.samples import array, chatgpt, claude, counts, jsonl, request, said, texts


def stored(repo, record, **options):
    [entry] = repo.import_file(jsonl(record), **options).imported
    return repo.list_messages(entry.session_id)


def answers(messages):
    """Each result's text, by the name of the tool whose call it answers."""
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    return {names[m.tool_call_id]: m.text for m in messages if m.role == "tool"}


def call(name):
    return json.dumps({"name": name, "arguments": {"at": 1}})


def test_llama_factorys_blocks_give_text_reasoning_media_and_calls(local):
    def turn(role, *blocks):
        return {"role": role, "content": [{"type": kind, "value": v} for kind, v in blocks]}

    turns = [
        turn("user", ("image_url", "sea.jpg"), ("text", "Sail?")),
        turn("assistant", ("reasoning", "Hm"), ("tool_call", call("a")), ("tool_call", call("b"))),
        turn("tool", ("text", '["low", "calm"]')),
        turn("assistant", ("text", "Yes")) | {"loss_weight": 1.0},
    ]
    user, calls, *_, reply = messages = stored(local, {"messages": turns})
    assert (user.text, user.parts[0]) == ("Sail?", ImageUrlPart(url="sea.jpg"))
    assert (calls.reasoning, calls.tool_calls[1].arguments) == ("Hm", '{"at":1}')
    assert answers(messages) == {"a": "low", "b": "calm"}
    assert (reply.content, reply.extras) == ("Yes", {"sharegpt": {"loss_weight": 1.0}})


@pytest.mark.parametrize("results", [["low", "calm"], ['["low", "calm"]']])
@pytest.mark.parametrize(
    ("key", "speaker", "words"),
    [("conversations", "from", "value"), ("messages", "role", "content")],
)
def test_parallel_calls_in_turns_of_their_own_pair_in_order(local, results, key, speaker, words):
    turns = [("user", "Sail?"), ("function_call", call("a")), ("function_call", call("b"))]
    turns += [("observation", result) for result in results]
    record = {key: [{speaker: who, words: what} for who, what in turns]}
    assert answers(stored(local, record)) == {"a": "low", "b": "calm"}


@pytest.mark.parametrize("key", ["conversations", "conversation"])
def test_openais_turns_under_sharegpts_key_keep_their_calls_and_ids(local, key):
    calls = [{"id": n * 2, "function": {"name": n, "arguments": "{}"}} for n in "ab"]
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "Sail?"}]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "bb", "content": '[{"wind": 0}, {"wind": 1}]'},
        {"role": "tool", "tool_call_id": "aa", "content": [{"type": "tide"}]},
    ]
    messages = stored(local, {key: turns})
    assert messages[0].content == "Sail?"
    assert answers(messages) == {"a": '[{"type":"tide"}]', "b": '[{"wind": 0}, {"wind": 1}]'}


@pytest.mark.parametrize("wrap", [lambda ui: array(*ui), lambda ui: jsonl({"messages": ui})])
def test_the_ai_sdks_ui_messages_come_back_as_they_were(local, wrap):
    tool = {"type": "tool-tide", "toolCallId": "c", "state": "output-available", "input": {}}
    said = [{"type": "step-start"}, tool | {"output": "low"}, {"type": "data-chart", "data": [1]}]
    ui = [
        {"id": "a", "role": "user", "parts": [{"type": "text", "text": "Sail?"}]},
        {"id": "b", "role": "assistant", "parts": said},
    ]
    [entry] = local.import_file(wrap(ui)).imported
    messages = local.list_messages(entry.session_id)
    assert (messages[0].text, answers(messages)) == ("Sail?", {"tide": "low"})
    assert ai_sdk.encode([m.to_model() for m in messages], instructions=True) == {"messages": ui}
    assert counts(local.import_file(wrap(ui))) == (0, 1, 0)


def test_an_array_of_messages_is_one_conversation(local):
    one, two = request("a", "b")["messages"], request("c")["messages"]
    for file in array(one, two), jsonl(one, two):
        repo = local.for_owner(str(id(file)))
        found = [texts(repo, entry.session_id) for entry in repo.import_file(file).imported]
        assert found == [["a", "b"], ["c"]]
    with pytest.raises(FormatError, match="truncated"):
        local.import_file(io.BytesIO(json.dumps(one).encode()[:-5]))


@pytest.mark.parametrize(
    ("turn", "format", "named"),
    [
        ({"text": "secret"}, None, "'text'"),
        ({"content": "a", "parts": [{"type": "tool-invocation", "toolInvocation": {}}]}, None, "4"),
        ({"content": "a", "toolCalls": [{"name": "secret"}]}, None, "'toolCalls'"),
        ({"content": [{"text": "secret"}]}, None, "keys 'text'"),
        ({"content": [{"type": "output_text", "text": "secret"}]}, None, "'type', 'text'"),
        ({"content": [{"type": "tool-call", "toolName": "secret"}]}, None, "'toolName'"),
        ({"tool_calls": [{"name": "secret", "args": {}}]}, None, "tool call"),
        ({"content": [{"type": "text", "value": "secret"}]}, "openai_chat", "'value'"),
        ({"content": "a", "tool_calls": [{"id": "secret"}]}, "anthropic", "'tool_calls'"),
    ],
)
def test_a_turn_that_was_not_understood_fails_its_line(local, turn, format, named):
    file = jsonl(request("a"), {"messages": [{"role": "assistant", **turn}]})
    report = local.import_file(file, format=format)
    assert counts(report) == (1, 0, 1)
    assert named in report.failed[0].reason
    assert "secret" not in report.failed[0].reason


def test_an_exports_message_with_its_words_elsewhere_fails_its_chat(local):
    tree = chatgpt("ab")
    tree["mapping"]["b"]["message"] = {"author": {"role": "assistant"}, "text": "b"}
    report = local.import_file(array(tree, claude(said("1", "human", "", body="a"))))
    assert ["'text'" in report.failed[0].reason, "'body'" in report.failed[1].reason] == [True] * 2


def test_a_new_kind_of_block_is_kept(local):
    [message] = stored(local, request([{"type": "hologram", "hologram": {"id": "h"}}]))
    assert message.parts[0].data["hologram"] == {"id": "h"}


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        ({"input": request("a"), "preferred_output": [], "non_preferred_output": []}, "preference"),
        ({"instruction": "a", "input": "", "chosen": "b", "rejected": "c"}, "preference"),
        ({"chosen_messages": [], "rejected_messages": []}, "preference"),
        ({"instruction": "a", "input": "", "output": "b"}, "Alpaca"),
        ({"custom_id": "1", "body": request("a")}, "batch"),
        ({"choices": []}, "response"),
        ({"data_files": []}, "manifest"),
    ],
)
def test_other_files_are_refused_by_what_they_are(local, record, kind):
    with pytest.raises(FormatError, match=kind):
        local.import_file(jsonl(record))
    assert kind in local.import_file(jsonl({"input": "a"}, record)).failed[0].reason
