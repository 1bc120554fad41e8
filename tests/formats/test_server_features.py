"""What Anthropic's and OpenAI's servers do by themselves, and what they then want back."""

import json
import uuid

import pytest

from chatledger import AudioPart, ChatMessage, OpaquePart, Repository, ToolCall, formats
from chatledger.context import Repair, estimate_tokens
from chatledger.formats import anthropic, gemini, openai_chat, openai_responses
from tests.context.histories import calls, reply, result, system, texts, turns, user
from tests.formats.rules import FORMATS, check, check_types
from tests.formats.samples import PNG

lossy = pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")

SIGNED = {"type": "compaction", "content": "Tides so far.", "signature": "c2ln"}
THRESHOLD = {"type": "compaction", "content": "Tides so far.", "encrypted_content": "ZW5j"}
ITEM = {"type": "compaction", "id": "cmp_1", "encrypted_content": "ZW5j"}
FALLBACK = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
THINKING = {"type": "thinking", "thinking": "hm", "signature": "c2ln"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}
PROGRAM = {"type": "program", "id": "pr", "call_id": "p", "code": "look()", "fingerprint": "x"}
CALLER = {"type": "program", "caller_id": "p"}


def text(words):
    return {"type": "text", "text": words}


def use(call_id, **keys):
    return {"type": "tool_use", "id": call_id, "name": "look", "input": {}, **keys}


def function_call(call_id, **keys):
    return {"type": "function_call", "call_id": call_id, "name": "look", "arguments": "{}", **keys}


def said(item_id="msg_1", **keys):
    content = [{"type": "output_text", "text": "Six.", "annotations": []}]
    envelope = {"type": "message", "id": item_id, "status": "completed", **keys}
    return {**envelope, "role": "assistant", "content": content}


def claude(*blocks, **keys):
    [message] = anthropic.decode_response({"content": list(blocks), **keys})
    return message


def gpt(*items, **keys):
    [message] = openai_responses.decode_response({"output": list(items), **keys})
    return message


def progress(status, words):
    block = {"type": "tool_result", "tool_use_id": "t", "status": status, "content": words}
    [message] = anthropic.decode({"messages": [{"role": "user", "content": [block]}]})
    return message


def kinds(messages):
    return [i.get("type", i.get("role")) for i in openai_responses.encode(messages)["input"]]


@pytest.fixture
def stored(upgraded_url):
    """Stores a history as the session "s", and gives the repository."""
    with Repository(upgraded_url("sqlite")) as root:
        repo = root.for_owner(uuid.uuid4().hex)

        def store(*messages):
            repo.create_session(key="s")
            repo.append("s", *messages)
            return repo

        yield store


def test_a_signed_compaction_opens_the_request_in_place_of_what_it_sums_up():
    older = claude(SIGNED | {"content": "Older."})
    history = [system(), older, *turns(2), claude(SIGNED), user("Wind?")]
    assert anthropic.encode(history, strict=True) == {
        "system": "rules",
        "messages": [
            {"role": "assistant", "content": [SIGNED]},
            {"role": "user", "content": "Wind?"},
        ],
    }


def test_a_misplaced_compaction_round_trips_but_is_mended_in_a_context(stored):
    hi = {"role": "user", "content": "Hi"}
    payload = {"messages": [hi, {"role": "assistant", "content": [SIGNED]}, hi]}
    assert anthropic.encode(anthropic.decode(payload)) == payload
    context = stored(*anthropic.decode(payload)).get_context("s")
    assert anthropic.encode(context.messages)["messages"] == payload["messages"][1:]


def test_a_threshold_compaction_stays_where_it_is():
    sent = anthropic.encode([user(), claude(THRESHOLD, text("Six.")), user()])["messages"]
    assert [turn["content"] for turn in sent] == ["question", [THRESHOLD, text("Six.")], "question"]


@pytest.mark.parametrize("name", ["openai_chat", "openai_responses", "gemini"])
def test_another_provider_reads_claudes_summary_as_text(name):
    payload = getattr(formats, name).encode([claude(SIGNED), user()], strict=True)
    check(name, payload)
    assert "Tides so far." in json.dumps(payload)


def test_only_a_compactions_tokens_are_missing_from_the_top_level_usage():
    spent = {"input_tokens": 9000, "cache_read_input_tokens": 50, "output_tokens": 300}
    own = {"input_tokens": 20, "output_tokens": 5}
    iterations = [{"type": "compaction", **spent}, {"type": "message", **own}]
    usage = claude(THRESHOLD, usage={**own, "iterations": iterations}).usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) == (9070, 50, 305)


def test_a_compaction_survives_a_cut_and_is_counted(stored):
    repo = stored(system(), *turns(2), user(), claude(THRESHOLD, text("Six.")), *turns(2))
    context = repo.get_context("s", max_messages=5)
    assert texts(context) == ["rules", "", "q1", "a1"]
    assert context.tokens == sum(map(estimate_tokens, context.messages))
    assert anthropic.encode(context.messages)["messages"][0]["content"] == [THRESHOLD]


def test_a_compaction_item_survives_a_cut_without_the_reasoning_before_it(stored):
    repo = stored(user(), gpt(REASONING, ITEM, said()), *turns(2))
    context = repo.get_context("s", max_messages=3)
    assert openai_responses.encode(context.messages, strict=True)["input"][0] == ITEM


def test_a_failed_compaction_is_no_summary(stored):
    repo = stored(user(), claude({"type": "compaction", "content": None}, text("Six.")), *turns(2))
    assert texts(repo.get_context("s", max_messages=3)) == ["q1", "a1"]


def test_a_compaction_trigger_is_sent_only_as_the_last_item(stored):
    items = [{"role": "user", "content": "Hi"}, {"type": "compaction_trigger"}]
    asking = openai_responses.decode({"input": items})
    assert kinds(asking) == ["user", "compaction_trigger"]
    assert kinds([*asking, gpt(ITEM), user()]) == ["user", "compaction", "user"]
    logged = openai_responses.decode({"input": [*items, ITEM]})
    assert kinds(logged) == ["user", "compaction_trigger", "compaction"]
    assert kinds(stored(*logged).get_context("s").messages) == ["user", "compaction"]


def running_history():
    begun = [user("Build."), claude(use("t")), progress("running", "begun"), reply("Wait.")]
    return [*begun, user("And?"), reply("Soon."), progress("running", "half"), reply("Half.")]


def test_a_running_tools_results_are_sent_where_they_stand(stored):
    history = [*running_history(), result("t", "built")]
    context = stored(*history).get_context("s")
    assert (texts(context), context.repairs) == ([message.text for message in history], [])
    sent = anthropic.decode(anthropic.encode(context.messages, strict=True))
    assert [message.text for message in sent] == texts(context)


def test_a_result_after_the_last_one_is_dropped(stored):
    history = [*running_history(), progress("completed", "built"), result("t", "again")]
    context = stored(*history).get_context("s")
    assert ([r.kind for r in context.repairs], texts(context)[-1]) == (["dropped_result"], "built")


def test_a_cut_sends_no_later_result_without_its_call(stored):
    repo = stored(*running_history(), result("t", "built"), reply("Done."))
    assert texts(repo.get_context("s", max_messages=6)) == ["And?", "Soon.", "Half.", "Done."]


def test_a_plan_leaves_a_call_that_is_still_running(stored):
    repo = stored(*turns(1), *running_history(), *turns(2))
    assert [m.text for m in repo.plan_compaction("s").messages] == ["q0", "a0"]
    repo.append("s", result("t", "built"), reply(), *turns(1))
    assert [m.text for m in repo.plan_compaction("s").messages][-3:] == ["a1", "built", "answer"]


@lossy
@pytest.mark.parametrize("name", ["openai_chat", "openai_responses", "gemini"])
def test_other_providers_get_a_running_tools_latest_result(name):
    payload = getattr(formats, name).encode([*running_history(), result("t", "built"), user()])
    check(name, payload)
    assert ("built" in json.dumps(payload), "begun" in json.dumps(payload)) == (True, False)


@lossy
def test_an_async_call_stays_open_until_its_result_comes(stored):
    repo = stored(user(), gpt(function_call("c", **{"async": True})), user(), reply())
    waiting = ["user", "function_call", "user", "message"]
    context = repo.get_context("s")
    assert (kinds(context.messages), context.repairs) == (waiting, [])
    check("anthropic", anthropic.encode([*context.messages, user()]))
    repo.append("s", result("c"))
    context = repo.get_context("s")
    assert (kinds(context.messages), context.repairs) == ([*waiting, "function_call_output"], [])
    check("anthropic", anthropic.encode([*context.messages, user()]))


@lossy
@pytest.mark.parametrize("answer", [[result("t")], []], ids=["by hand", "interrupted"])
def test_a_result_repeats_what_its_api_wants_from_its_call(answer):
    sent = anthropic.encode([user(), claude(use("t", toolset_name="computer")), *answer, user()])
    assert sent["messages"][2]["content"][0]["toolset_name"] == "computer"
    history = [user(), gpt(PROGRAM, function_call("t", caller=CALLER)), *answer, user()]
    payload = openai_responses.encode(history)
    check_types("openai_responses", payload)
    assert payload["input"][3]["caller"] == CALLER


def test_a_result_that_repeats_nothing_round_trips():
    answer = {"type": "tool_result", "tool_use_id": "t"}
    asking = {"role": "assistant", "content": [use("t", toolset_name="computer")]}
    payload = {"messages": [asking, {"role": "user", "content": [answer]}]}
    assert anthropic.encode(anthropic.decode(payload)) == payload
    output = {"type": "function_call_output", "call_id": "t", "output": ""}
    payload = {"input": [function_call("t", caller=CALLER), output]}
    assert openai_responses.encode(openai_responses.decode(payload)) == payload


@lossy
def test_a_cut_leaves_no_reference_to_a_program(stored):
    output = {"type": "function_call_output", "call_id": "b", "output": "6", "caller": CALLER}
    done = {"type": "program_output", "id": "po", "call_id": "p", "result": "6"}
    repo = stored(
        *(user(), gpt(PROGRAM, function_call("a", caller=CALLER)), result("a")),
        *openai_responses.decode({"input": [function_call("b", caller=CALLER), output]}),
        gpt(REASONING, done),
    )
    assert kinds(repo.get_context("s").messages)[-2:] == ["reasoning", "program_output"]
    items = openai_responses.encode(repo.get_context("s", max_messages=4).messages)["input"]
    assert [item.get("type") for item in items] == [None, "function_call", "function_call_output"]
    assert "caller" not in json.dumps(items)


@lossy
def test_a_cut_leaves_no_reference_to_an_approval_request(stored):
    tool = {"name": "look", "arguments": "{}", "server_label": "sea"}
    items = [
        {"type": "mcp_approval_request", "id": "ask", **tool},
        {"type": "mcp_approval_response", "approval_request_id": "ask", "approve": True},
        {"type": "mcp_call", "id": "mc", "approval_request_id": "ask", "output": "6", **tool},
    ]
    repo = stored(user(), *openai_responses.decode({"input": items}))
    assert openai_responses.encode(repo.get_context("s").messages)["input"][1:] == items
    cut = openai_responses.encode(repo.get_context("s", max_messages=2).messages)["input"]
    assert cut[1:] == [{"type": "mcp_call", "id": "mc", "output": "6", **tool}]


def declined_blocks():
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    left_out = [THINKING, {"type": "connector_text"}, use("no"), search | {"id": "s2"}]
    kept = [text("So"), search, found, FALLBACK, THINKING, text("on."), use("yes")]
    return [*left_out, *kept], kept


def test_what_a_model_declined_is_neither_run_nor_sent_back():
    blocks, kept = declined_blocks()
    message = claude(*blocks)
    assert [call.id for call in message.tool_calls] == ["yes"]
    assert OpaquePart(provider="anthropic", data=use("no")) in message.parts
    sent = anthropic.encode([user(), message, result("yes")], strict=True)
    assert sent["messages"][1]["content"] == kept


def test_a_declined_call_that_was_stored_as_a_call_leaves_the_context(stored):
    blocks, kept = declined_blocks()
    payload = {"messages": [{"role": "assistant", "content": blocks}]}
    assert anthropic.encode(anthropic.decode(payload)) == payload
    repo = stored(user(), *anthropic.decode(payload), result("no"), result("yes"))
    context = repo.get_context("s")
    assert [repair.kind for repair in context.repairs] == ["dropped_declined", "dropped_result"]
    sent = anthropic.encode(context.messages, strict=True)["messages"]
    assert (sent[1]["content"], len(sent[2]["content"])) == (kept, 1)


def test_the_calls_of_a_refusal_are_not_offered():
    message = claude(text("So"), use("no"), stop_reason="refusal")
    assert message.tool_calls == []
    assert anthropic.encode([user(), message, user()])["messages"][1]["content"] == "So"


@pytest.mark.parametrize("arguments", ['{"port": "Bre', "[1]", '{"a": NaN}', ""])
def test_a_contexts_arguments_are_an_object_and_the_stored_text_stays(stored, arguments):
    asking = ChatMessage(role="assistant", tool_calls=[ToolCall(id="c", arguments=arguments)])
    repo = stored(user(), asking, result("c"))
    context, row = repo.get_context("s"), repo.list_messages("s")[1]
    sent = json.loads(context.messages[1].tool_calls[0].arguments)
    assert sent == ({"arguments": arguments} if arguments else {})
    assert context.repairs == ([Repair("wrapped_arguments", row.message_id, "c")] * bool(arguments))
    assert row.tool_calls == asking.tool_calls


def test_a_custom_tools_input_is_free_text(stored):
    item = {"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "SELECT 1"}
    call = {"id": "d", "type": "custom", "custom": {"name": "sql", "input": "SELECT 2"}}
    chat = openai_chat.decode({"messages": [{"role": "assistant", "tool_calls": [call]}]})
    context = stored(user(), gpt(item), result("c"), *chat, result("d")).get_context("s")
    inputs = [call.arguments for message in context.messages for call in message.tool_calls]
    assert inputs == ["SELECT 1", "SELECT 2"]


@pytest.mark.parametrize(
    ("store", "keys", "is_sent"),
    [(False, {}, False), (False, {"encrypted_content": "ZW5j"}, True), (True, {}, True)],
)
def test_reasoning_that_the_server_did_not_keep_is_not_referred_to(store, keys, is_sent):
    history = [user(), gpt(REASONING | keys, said(), store=store)]
    sent = json.dumps(openai_responses.encode(history, strict=True))
    assert ("rs_1" in sent, "msg_1" in sent, "Six." in sent) == (is_sent, is_sent, True)


@lossy
def test_the_agents_sdks_placeholders_and_private_keys_stay_out_of_a_context(stored):
    private = {"id": "__fake_id__", "provider_data": {"model": "m"}, "_agents_tool_title": "Look"}
    items = [
        REASONING | private,
        said() | private,
        function_call("c") | private,
        {"type": "function_call_output", "call_id": "c", "output": "6", **private},
        said() | private,
    ]
    repo = stored(user(), *openai_responses.decode({"input": items}))
    assert openai_responses.encode(repo.list_messages("s"))["input"][1:] == items
    payload = openai_responses.encode(repo.get_context("s").messages)
    check("openai_responses", payload)
    check_types("openai_responses", payload)
    assert len(payload["input"]) == 5
    assert "__fake_id__" not in json.dumps(payload)


@pytest.mark.parametrize(("codec", "key"), [(anthropic, "messages"), (gemini, "contents")])
def test_a_summary_alone_makes_a_request_that_the_next_one_begins_with(stored, codec, key):
    repo = stored(user())
    repo.compact_messages("s", "The user wants the tide.")
    [opening] = codec.encode(repo.get_context("s").messages, strict=True)[key]
    repo.append("s", reply(), user())
    assert opening["role"] == "user"
    assert codec.encode(repo.get_context("s").messages)[key][0] == opening


@pytest.mark.parametrize(
    ("keys", "is_claudes"),
    [
        ({"thinking_blocks": [THINKING], "reasoning_content": "hm"}, True),
        ({"provider_specific_fields": {"thinking_blocks": [THINKING]}}, True),
        *(
            ({"reasoning": "hm", "reasoning_details": [detail]}, source.startswith("anthropic"))
            for source in ("anthropic-claude-v1", "google-gemini-v1")
            for detail in [{"text": "hm", "signature": "c2ln", "format": source}]
        ),
    ],
)
def test_claudes_thinking_from_a_gateway_goes_when_its_prefix_changes(stored, keys, is_claudes):
    answer = openai_chat.decode_response({"choices": [{"message": {"content": "Six.", **keys}}]})
    repo = stored(*turns(1), user(), *answer, user())

    def sent(**options):
        return json.dumps(openai_chat.encode(repo.get_context("s", **options).messages))

    assert "c2ln" in sent()
    assert ("c2ln" in sent(max_messages=3), "hm" in sent(max_messages=3)) == (not is_claudes,) * 2
    repo.update_message("s", repo.list_messages("s")[0].message_id, content="edited")
    assert ("c2ln" in sent(), "Six." in sent()) == (not is_claudes, True)


def test_responses_takes_audio_from_a_user_and_a_tool():
    sound = [AudioPart(data="UklG", mime_type="audio/x-wav")]
    history = [ChatMessage(role="user", parts=sound), calls("c"), result("c", "", parts=sound)]
    payload = openai_responses.encode(history, strict=True)
    check_types("openai_responses", payload)
    block = {"type": "input_audio", "audio_url": "data:audio/wav;base64,UklG"}
    assert payload["input"][0]["content"] == payload["input"][2]["output"] == [block]


def test_audio_that_came_by_responses_is_audio_to_the_others():
    block = {"type": "input_audio", "audio_url": "data:audio/wav;base64," + "UklG" * 100_000}
    [message] = openai_responses.decode({"input": [{"role": "user", "content": [block]}]})
    [sent] = openai_chat.encode([message], strict=True)["messages"][0]["content"]
    assert sent["input_audio"] == {"data": "UklG" * 100_000, "format": "wav"}
    assert estimate_tokens(message) < 5000


@lossy
def test_a_reply_of_only_images_is_a_reply(stored):
    images = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}]
    drawn = openai_chat.decode_response({"choices": [{"message": {"images": images}}]})
    context = stored(user(), *drawn, user()).get_context("s")
    assert (context.repairs, estimate_tokens(context.messages[1]) > 1600) == ([], True)
    assert openai_chat.encode(context.messages, api="openrouter")["messages"][1]["images"] == images
    assert gemini.encode(context.messages)["contents"][1]["parts"][0]["inlineData"]["data"] == PNG
    for name in FORMATS:
        check(name, getattr(formats, name).encode(context.messages))
