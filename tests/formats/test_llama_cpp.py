"""One chat with a live llama.cpp server, on each of its three APIs.

These run only if `CHATLEDGER_TEST_LLAMA` gives the URL of a server with any small chat model:

    llama-server --model model.gguf --port 8080
    CHATLEDGER_TEST_LLAMA=http://127.0.0.1:8080 pytest tests/formats/test_llama_cpp.py

They check what the server takes and sends, not what the model says.
"""

import os
from contextlib import closing

import httpx2
import pytest
from anthropic import Anthropic
from openai import OpenAI

from chatledger import ChatMessage, Repository, ToolCall, formats

URL = os.environ.get("CHATLEDGER_TEST_LLAMA", "").rstrip("/")
APIS = ["openai_chat", "openai_responses", "anthropic"]

pytestmark = pytest.mark.skipif(not URL, reason="CHATLEDGER_TEST_LLAMA is not set")
each_api = pytest.mark.parametrize("name", APIS)


@pytest.fixture
def chats(tmp_path):
    with Repository(f"sqlite:///{tmp_path}/chat.db") as repository:
        repository.upgrade()
        repository.create_session(key="chat")
        say(repository, "Be brief.", role="system")
        say(repository, "What is the capital of France?")
        yield repository


@pytest.fixture
def ask(chats):
    """Sends the chat so far to one of the APIs, through its provider's own client."""
    with httpx2.Client(trust_env=False) as http:
        options = {"api_key": "none", "http_client": http, "max_retries": 0}
        openai, claude = OpenAI(base_url=f"{URL}/v1", **options), Anthropic(base_url=URL, **options)

        def create(name, *, stream=False, extra=None):
            request = getattr(formats, name).encode(chats.get_context("chat").messages)
            sampling = {"temperature": 0, "cache_prompt": False} | (extra or {})
            request |= {"model": "any", "stream": stream, "extra_body": sampling}
            if name == "openai_responses":
                return openai.responses.create(max_output_tokens=16, **request)
            api = openai.chat.completions if name == "openai_chat" else claude.messages
            return api.create(max_tokens=16, **request)

        yield create


def say(chats, words, role="user"):
    chats.append("chat", ChatMessage(role=role, content=words))


def streamed(chats, name, events):
    with chats.stream_message("chat", format=name) as reply, closing(events):
        for event in events:
            reply.feed(event)
    return reply.message


@each_api
def test_a_streamed_reply_says_what_a_whole_one_does(chats, ask, name):
    [whole] = getattr(formats, name).decode_response(ask(name))
    stored = streamed(chats, name, ask(name, stream=True))
    assert whole.usage.prompt_tokens > 0
    assert (stored.status, stored.text, stored.finish_reason) == (
        "complete",
        whole.text,
        whole.finish_reason,
    )
    assert stored.text


def test_one_chat_passes_through_all_three_and_back(chats, ask):
    for name in (*APIS, *APIS[:2]):
        assert streamed(chats, name, ask(name, stream=True)).text
        say(chats, "And of Italy?")


@each_api
def test_a_chat_goes_on_after_replies_that_were_written_by_hand_or_cut_off(chats, ask, name):
    call = ToolCall(id="call_1", name="atlas", arguments='{"land":"France"}')
    chats.append("chat", ChatMessage(role="assistant", tool_calls=[call]))
    chats.append("chat", ChatMessage(role="tool", tool_call_id=call.id, content="Paris"))
    say(chats, "Paris.", role="assistant")
    say(chats, "And of Italy?")
    with (
        closing(ask(name, stream=True)) as events,
        chats.stream_message("chat", format=name, save_interval=0) as reply,
    ):
        for event in events:
            reply.feed(event)
            if reply.message.text:
                break
    assert (reply.message.status, bool(reply.message.text)) == ("interrupted", True)
    say(chats, "Go on.")
    assert getattr(formats, name).decode_response(ask(name))[0].text


@pytest.mark.parametrize("name", APIS[:2])
def test_a_thought_in_tags_is_reasoning(chats, ask, name):
    forced = {"grammar": r'root ::= "<think>Hm</think>\n" "Paris"', "reasoning_format": "none"}
    stored = streamed(chats, name, ask(name, stream=True, extra=forced))
    assert (stored.reasoning, stored.text) == ("Hm", "Paris")
    say(chats, "And of Italy?")
    [following] = getattr(formats, name).decode_response(ask(name))
    assert following.usage.prompt_tokens > stored.prompt_tokens
