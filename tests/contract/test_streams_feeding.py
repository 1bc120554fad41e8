"""A provider's events go straight into a stored reply."""

from contextlib import suppress
from decimal import Decimal

import anthropic
import openai
import pytest
from google import genai

from chatledger import FormatError, InvalidInputError, Usage, formats
from chatledger.formats import ai_sdk
from chatledger.store.streams import ASSEMBLERS
from tests.contract.helpers import chat, texts, user
from tests.formats.events import chunk, events_of, gemini_chunk, researched, response, sdk_events
from tests.formats.samples import item_call, item_message

SEVERAL = response("openai_responses") | {
    "output": [item_message("m1", "Wait."), item_message("m2", "Six."), item_call(id="fc_1")]
}


def feed(repo, name, events, **options):
    with repo.stream_message("chat", format=name, **options) as reply:
        for event in events:
            reply.feed(event)
    return reply


def test_the_stored_reply_is_the_decoded_response(repo):
    for name, body in [*((n, response(n)) for n in ASSEMBLERS), ("anthropic", researched())]:
        repo.clear_messages(repo.get_or_create_session("chat").session_id)
        reply = feed(repo, name, sdk_events(name, events_of(name, body)), save_interval=0.002)
        assert repo.list_messages("chat") == reply.messages
        assert [m.to_model() for m in reply.messages] == getattr(formats, name).decode_response(
            body
        )
        assert (reply.message.status, reply.usage.total_tokens) == ("complete", 105)


def test_a_stream_that_fails_or_ends_early_is_interrupted_with_its_usage(repo):
    chat(repo)
    begun = events_of("anthropic", response("anthropic"))[:9]
    for events in (begun, [*begun, {"type": "error"}, {"type": "message_stop"}]):
        message = feed(repo, "anthropic", events).message
        assert (message.status, message.text, message.prompt_tokens) == (
            "interrupted",
            "High t",
            100,
        )
        assert message.parts[0].signature == "SIGNED"


def test_events_that_make_no_valid_reply_lose_no_text(repo):
    chat(repo)
    events = [chunk(content="kept"), chunk("stop") | {"usage": {"prompt_tokens": float("nan")}}]
    with pytest.raises(FormatError, match="NaN"):
        feed(repo, "openai_chat", events, save_interval=0)
    assert [(m.text, m.status) for m in repo.list_messages("chat")] == [("kept", "interrupted")]


def test_a_hosts_own_usage_can_be_counted_up_and_replaces_the_providers(repo):
    chat(repo)
    with repo.stream_message("chat", format="gemini") as reply:
        reply.usage = Usage()
        for event in events_of("gemini", response("gemini"))[-2:]:
            reply.feed(event)
            reply.usage.completion_tokens += 1
    assert (reply.message.prompt_tokens, reply.message.total_tokens) == (0, 2)


def test_a_reply_in_progress_has_its_words_model_and_usage(repo):
    chat(repo)
    with repo.stream_message("chat", format="anthropic", save_interval=0) as reply:
        for event in events_of("anthropic", response("anthropic"))[:9]:
            reply.feed(event)
        [seen] = repo.list_messages("chat")
        assert seen == reply.message
    assert (seen.text, seen.reasoning, seen.model, seen.prompt_tokens) == (
        "High t",
        "Hmm",
        "m-1",
        100,
    )


def test_a_response_of_several_messages_is_stored_and_followed_whole(repo):
    chat(repo)
    reply = feed(repo, "openai_responses", events_of("openai_responses", SEVERAL))
    assert repo.list_messages("chat") == reply.messages
    assert [m.to_model() for m in reply.messages] == formats.openai_responses.decode_response(
        SEVERAL
    )
    [delta] = repo.follow_message("chat", reply.message.message_id)
    assert delta.text == "Wait.\nSix."


def test_several_messages_become_one_if_another_was_appended_meanwhile(repo):
    chat(repo)
    with repo.stream_message("chat", format="openai_responses") as reply:
        repo.append("chat", user("meanwhile"))
        for event in events_of("openai_responses", SEVERAL):
            reply.feed(event)
    assert texts(repo.list_messages("chat")) == ["Wait.\nSix.", "meanwhile"]
    assert (reply.message.total_tokens, len(reply.message.tool_calls)) == (105, 1)


def test_several_messages_that_become_one_keep_their_pictures_and_sources(repo):
    chat(repo)
    cited = item_message("m2", "Six.")
    cited["content"][0]["annotations"] = [{"type": "url_citation", "url": "https://a.example"}]
    picture = {"type": "image_generation_call", "id": "ig_1", "result": "AAAA"}
    body = SEVERAL | {"output": [item_message("m1", "Wait."), cited, picture]}
    stored = feed(repo, "openai_responses", events_of("openai_responses", body)[:-1]).message
    assert (stored.text, stored.parts[1].data) == ("Wait.\nSix.", "AAAA")
    assert [source.url for source in stored.sources] == ["https://a.example"]


def test_an_image_in_a_reply_goes_where_media_goes(connect, url, repo):
    chat(repo)
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA" * 100_000}}
    events = [gemini_chunk({"text": "See"}), gemini_chunk(image, finishReason="STOP")]
    keeping = connect(url, media="database").for_owner(repo.owner)
    reply = feed(keeping, "gemini", events, save_interval=0)
    assert repo.list_messages("chat", load_media=False)[0].parts[1].size == 300_000
    [delta] = repo.follow_message("chat", reply.message.message_id)
    assert [delta.message.to_model()] == formats.gemini.decode_stream(events)


def test_a_fed_reply_is_priced_once_it_ends(connect, url, repo):
    chat(repo)
    priced = connect(url, price=lambda m: Decimal(m.completion_tokens)).for_owner(repo.owner)
    assert feed(priced, "gemini", events_of("gemini", response("gemini"))).message.cost == 5


def test_events_need_a_format_and_a_format_needs_events(repo):
    chat(repo)
    with pytest.raises(InvalidInputError, match="format"):
        feed(repo, None, [{}])
    with pytest.raises(InvalidInputError, match="format"):
        feed(repo, "claude", [])
    with (
        pytest.raises(InvalidInputError, match="feed"),
        repo.stream_message("chat", format="gemini") as reply,
    ):
        reply.add_text("Hi")


def test_metadata_is_saved_with_the_reply_beside_what_others_have_set(repo):
    version = chat(repo) or repo.get_session("chat").version
    with repo.stream_message("chat", metadata={"a": 1, "b": [1], "c": 1}) as reply:
        reply.metadata["latency"] = 0.25
        reply.metadata["b"].append(2)
        del reply.metadata["c"]
        repo.update_message("chat", reply.message.message_id, metadata={"a": 2, "c": 1, "d": 1})
    [stored] = repo.list_messages("chat")
    assert stored.metadata == {"a": 2, "b": [1, 2], "d": 1, "latency": 0.25}
    assert repo.get_session("chat").version == version + 3


def test_metadata_that_is_not_json_loses_no_text(repo):
    def slip():
        with repo.stream_message("chat") as reply:
            reply.metadata = {"fine": 1}
            reply.add_text("kept")
            reply.metadata["bad"] = object()

    chat(repo)
    with pytest.raises(InvalidInputError, match="metadata"):
        slip()
    assert [(m.text, m.status) for m in repo.list_messages("chat")] == [("kept", "complete")]


FAILURES = {
    "openai_chat": [
        {"choices": [{"index": 0, "delta": {"content": "Hel"}}]},
        {"error": {"message": "x"}, "choices": [{"index": 0, "finish_reason": "error"}]},
    ],
    "openai_responses": [
        {"type": "response.failed", "response": {"status": "failed", "output": []}}
    ],
}


@pytest.mark.parametrize("format", FAILURES)
@pytest.mark.parametrize(
    ("is_stopped", "reason", "event"), [(False, "", '"error"'), (True, "other", '"abort"')]
)
def test_a_providers_failure_is_not_taken_for_a_stop(repo, format, is_stopped, reason, event):
    chat(repo)
    with repo.stream_message("chat", format=format, save_interval=60) as reply:
        for failure in FAILURES[format]:
            reply.feed(failure)
        if is_stopped:
            repo.stop_message("chat", reply.message.message_id)
    assert (reply.message.status, reply.message.finish_reason) == ("interrupted", reason)
    deltas = list(repo.follow_message("chat", reply.message.message_id))
    assert event in list(ai_sdk.encode_stream(deltas))[-2]


ERRORS = {
    "anthropic": {"type": "error", "error": {"type": "overloaded", "message": "Try later"}},
    "openai_chat": {"error": {"code": 503, "type": "overloaded", "message": "Try later"}},
    "openai_responses": {"type": "error", "code": "overloaded", "message": "Try later"},
    "gemini": {"error": {"code": 503, "status": "overloaded", "message": "Try later"}},
}


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("by_sdk", [False, True])
def test_a_providers_error_is_kept_whether_its_sdk_yields_or_raises_it(repo, name, by_sdk):
    chat(repo)
    events = [*events_of(name, response(name, call_ids=()))[:-3], ERRORS[name]]
    with suppress(anthropic.APIError, openai.APIError, genai.errors.APIError):
        feed(repo, name, sdk_events(name, events) if by_sdk else events)
    [stored] = repo.list_messages("chat")
    assert (stored.status, stored.error) == ("interrupted", "overloaded: Try later")
    assert stored.text.startswith("High")
    assert "Try later" not in str(getattr(formats, name).encode(repo.get_context("chat").messages))


def test_the_text_of_a_hosts_own_exception_is_not_stored(repo):
    class APIError(Exception):
        body = "password"

    chat(repo)
    with pytest.raises(APIError), repo.stream_message("chat", format="openai_chat"):
        raise APIError("password")
    assert "password" not in repo.list_messages("chat")[0].model_dump_json()


def test_followers_get_a_thought_in_tags_as_reasoning(repo):
    chat(repo)
    with repo.stream_message("chat", format="openai_chat", save_interval=0) as reply:
        following = repo.follow_message("chat", reply.message.message_id)
        for piece in ("<th", "ink>Ponder.</thi"):
            reply.feed(chunk(content=piece))
        first = next(following)
        reply.feed(chunk("stop", content="nk>\n\nAt six."))
    deltas = [(delta.reasoning, delta.text) for delta in (first, *following)]
    assert deltas == [("Ponder.", ""), ("", "At six.")]


@pytest.mark.parametrize("save_interval", [0, 60])
def test_a_hosts_own_pieces_of_calls_follow_the_same_rules(repo, save_interval):
    chat(repo)
    for _ in range(2):
        with repo.stream_message("chat", save_interval=save_interval) as reply:
            reply.add_tool_call(name="tide", arguments='{"at":"\ud83d')
            reply.add_tool_call(arguments='\ude00"}')
            reply.add_tool_call(name="wind", arguments='{"a"')
            reply.add_tool_call(arguments='{"a":1}')
    calls = [call for message in repo.list_messages("chat") for call in message.tool_calls]
    assert [(c.name, c.arguments) for c in calls] == [
        ("tide", '{"at":"😀"}'),
        ("wind", '{"a":1}'),
    ] * 2
    assert len({call.id for call in calls}) == 4
