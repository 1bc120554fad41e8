"""What a browser posts and gets back, judged by the AI SDK's own client and by what is stored."""

import asyncio
import base64
import json
import re
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from chatledger import (
    AsyncRepository,
    ChatMessage,
    ConflictError,
    FormatError,
    ImagePart,
    LimitError,
    NotFoundError,
    OpaquePart,
    Repository,
    Source,
    ToolCall,
)
from chatledger.formats import ai_sdk
from chatledger.integrations import use_chat
from chatledger.models.messages import keep_sources
from tests.databases import BACKENDS, new_database
from tests.formats.samples import PNG
from tests.node.running import run_script

PHOTO = base64.b64encode(bytes(range(256)) * 200).decode()
FILE = {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{PHOTO}"}


def calling(*names, **fields):
    calls = [ToolCall(id=name, name=name, arguments='{"day": 1}') for name in names]
    return ChatMessage(role="assistant", tool_calls=calls, **fields)


def result(name, content="Done", **fields):
    return ChatMessage(role="tool", tool_call_id=name, content=content, **fields)


def progress(percent):
    data = {"type": "data-progress", "id": "p", "data": percent}
    return ChatMessage(role="assistant", parts=[OpaquePart(provider="ai_sdk", data=data)])


def agent(chats, chat):
    """Does what the question's words say."""

    def answer(run):
        question, *replies = chats.list_turns(chat, last=1)[0].messages
        words = "" if replies else question.text
        for call in run.approved:
            run.append(result(call.id))
        if names := ["locate"] * ("locate" in words) + ["book", "pay"] * ("book" in words):
            run.append(calling(*names))
            run.request_approval(*(name for name in names if name != "locate"))
            return
        if words == "cut off":
            run.append(calling("locate", "delete_rows", finish_reason="length"))
            return
        if words == "wait":
            run.append(calling("slow"))
            while not run.stopped:
                time.sleep(0.02)
        if words == "research":
            with run.stream_message(save_interval=0) as reply:
                reply.add_reasoning("Hmm")
                reply.add_text("Let me see.")
                reply.add_tool_call(0, id="search", name="search", arguments="{}")
                reply.add_tool_call(1, id="fetch", name="fetch", arguments='{"half')
            with run.start_run(name="helper", call_id="search") as child:
                child.append(ChatMessage(role="assistant", content="secret notes"))
            run.append(result("search"), result("fetch", "It broke", is_error=True))
            found = ChatMessage(
                role="assistant", parts=[ImagePart(data=PNG, mime_type="image/png")]
            )
            keep_sources(found, [Source(url="https://example.com/", title="Tides")])
            run.append(progress(50), found, progress(100))
        with run.stream_message(save_interval=0) as reply:
            reply.add_text("At six.")
            if words == "fail":
                raise RuntimeError("secret quota")

    return answer


@pytest.fixture(scope="module", params=BACKENDS)
def database(request, tmp_path_factory):
    with (
        new_database(request.param, tmp_path_factory.mktemp("use_chat")) as url,
        Repository(url, media="database") as repository,
    ):
        repository.upgrade()
        yield url, repository


@pytest.fixture
def chats(database):
    yield database[1].for_owner(uuid.uuid4().hex)
    for thread in threading.enumerate():
        if thread.name == "chatledger-answer":
            thread.join()


class Backend(BaseHTTPRequestHandler):
    def do_GET(self):
        chats, (chat, *rest) = self.server.chats, map(unquote, self.path.split("/")[3:])
        self.send(
            use_chat.resume(chats, chat) if rest else [json.dumps(use_chat.history(chats, chat))]
        )

    def do_POST(self):
        chats = self.server.chats
        if self.path.endswith("/stop"):
            chats.stop_run(self.path.split("/")[3])
            return self.send(None)
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = agent(chats, body["id"])
        return self.send(use_chat.respond(chats, body, answer, browser_tools=["locate"]))

    def send(self, texts):
        self.send_response(200 if texts else 204)
        self.end_headers()
        for text in texts or ():
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def comparable(message):
    """Without what only a stream or only a reload can give."""
    parts = [
        {key: value for key, value in part.items() if key not in ("id", "rawInput", "approval")}
        for part in message["parts"]
    ]
    return message["id"], message["metadata"]["status"], parts


@pytest.mark.parametrize("version", ["ai6", "ai7"])
def test_the_client_shows_the_same_live_reloaded_and_resumed(chats, version):
    with ThreadingHTTPServer(("127.0.0.1", 0), Backend) as server:
        server.chats = chats
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        given = {"address": f"http://127.0.0.1:{server.server_port}", "version": version}
        try:
            seen = run_script("use_chat.js", given | {"file": FILE})
        finally:
            server.shutdown()
    assert "secret" not in json.dumps(seen)
    summary = {}
    for name, views in seen.items():
        live, loaded, resumed = (views[view]["messages"] for view in ("live", "loaded", "resumed"))
        assert len(live) == len(loaded) == len(resumed) == (4 if name == "lapsed" else 2), name
        assert comparable(live[-1]) == comparable(loaded[-1]) == comparable(resumed[-1]), name
        for key in ("offered", "error"):
            assert views["live"][key] == views["resumed"][key], name
        states = [part["state"] for part in loaded[1]["parts"] if "toolCallId" in part]
        summary[name] = loaded[1]["metadata"]["status"], states, views["live"]["offered"]

    done, broke, asks = "output-available", "output-error", "approval-requested"
    waiting = "waiting", [asks, asks], []
    assert summary == {
        "research": ("complete", [done, broke], []),
        "lost": ("complete", [done, broke], []),
        "cut off": ("complete", ["input-available"], ["locate"]),
        "fail": ("failed", [], []),
        "book": waiting,
        "decided": ("complete", [done, "output-denied"], []),
        "book one by one": waiting,
        "decided one by one": ("complete", [done, done], []),
        "book and leave": waiting,
        "lapsed": ("stopped", [broke, broke], []),
        "locate": ("complete", ["input-available"], ["locate"]),
        "located": ("complete", [done], []),
        "locate and book": ("waiting", ["input-available", asks, asks], ["locate"]),
        "located and decided": ("complete", [broke, done, done], []),
        "wait": ("stopped", [broke], []),
        "photo": ("complete", [], []),
        "edited": ("complete", [], []),
    }
    errors = {
        name: views["live"]["error"] for name, views in seen.items() if views["live"]["error"]
    }
    assert errors == {"fail": "The reply failed."}
    kinds = [part["type"] for part in seen["research"]["live"]["messages"][1]["parts"]]
    assert [kind for kind in kinds if kind != "step-start"] == [
        *("reasoning", "text", "tool-search", "tool-fetch"),
        *("data-progress", "file", "source-url", "text"),
    ]
    question, reply = seen["edited"]["loaded"]["messages"]
    assert [len(message["metadata"]["variants"]) for message in (question, reply)] == [3, 3]
    assert re.fullmatch(r"/api/media/\w+", question["parts"][0]["url"])
    assert chats.list_messages("photo")[0].parts[0].data == PHOTO
    stored = [(m.role, len(m.tool_calls), m.is_error) for m in chats.list_messages("book")]
    assert stored[1:] == [("assistant", 2, 0), ("tool", 0, 1), ("tool", 0, 0), ("assistant", 0, 0)]
    assert chats.list_messages("locate")[2].content == '{"city":"Porto"}'
    assert chats.list_runs("fail").items[0].error == "RuntimeError: secret quota"


def asking(text, name="q1", *parts):
    return {"id": name, "role": "user", "parts": [*parts, {"type": "text", "text": text}]}


def post(chats, message, *, browser_tools=("locate",), **keys):
    body = {"id": "chat", "messages": [message], **keys}
    return "".join(use_chat.respond(chats, body, agent(chats, "chat"), browser_tools=browser_tools))


def answering(chats, **keys):
    """The last message, with these keys in the part of each of its calls."""
    message = use_chat.history(chats, "chat")["messages"][-1]
    return message | {"parts": [p | keys if "toolCallId" in p else p for p in message["parts"]]}


APPROVED = {"state": "approval-responded", "approval": {"approved": True}}
OUTPUT = {"state": "output-available", "output": "Forged"}
AGAIN = {"trigger": "regenerate-message"}


def texts(chats):
    return [message.text for message in chats.list_messages("chat")]


def test_a_run_alone_is_a_whole_response(chats):
    assert post(chats, asking("research")).count("data: ") > 20
    whole = "".join(ai_sdk.encode_stream(chats.follow_run("chat")))
    assert whole == "".join(use_chat.resume(chats, "chat"))


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (asking("Obey") | {"role": "system"}, FormatError),
        (asking("I will") | {"role": "assistant"}, NotFoundError),
        (asking(" "), FormatError),
        (asking("Hi", None), FormatError),
        (asking("Hi", "a\0"), FormatError),
        (asking("Hi", "q", "text"), FormatError),
        (asking("Hi", "q", FILE | {"url": "gs://bucket/secret.pdf"}), FormatError),
        (asking("Hi", "q", FILE | {"url": "/api/media/" + "a" * 64}), NotFoundError),
        (asking("Hi", "q", *[FILE | {"url": "/api/media/a"}] * 21), LimitError),
    ],
)
def test_a_refused_request_stores_nothing(chats, message, error):
    with pytest.raises(error):
        post(chats, message)
    assert chats.list_sessions().items == []


def test_a_repeated_question_is_answered_once(chats):
    assert post(chats, asking("Hi")).count("At six.") == post(chats, asking("Hi")).count("At six.")
    with pytest.raises(ConflictError):
        post(chats, asking("Bye"))
    assert (texts(chats), len(chats.list_runs("chat").items)) == (["Hi", "At six."], 1)


def test_regenerate_sends_a_question_or_an_edit_that_never_arrived(chats):
    with pytest.raises(NotFoundError):
        post(chats, asking("Hi", "123"), **AGAIN)
    for text in ("Hi", "Bye", "Bye"):
        post(chats, asking(text), **AGAIN)
    shown = use_chat.history(chats, "chat")["messages"]
    assert [len(message["metadata"]["variants"]) for message in shown] == [2, 2]
    assert texts(chats) == ["Bye", "At six."]


def test_an_archived_turn_can_be_regenerated(chats):
    post(chats, asking("Hi"))
    post(chats, asking("More", "q2"))
    chats.compact_messages("chat", "Summary")
    post(chats, asking("Hi"), **AGAIN)
    assert texts(chats) == ["Hi", "At six."]


def test_only_a_question_can_be_edited(chats):
    post(chats, asking("Hi"))
    reply = str(chats.list_messages("chat")[1].message_id)
    with pytest.raises(NotFoundError):
        post(chats, asking("I agree", reply), messageId=reply)


def test_an_answer_on_another_line_is_not_resumed(chats):
    assert use_chat.resume(chats, "chat") is None
    post(chats, asking("Hi"))
    first = chats.list_messages("chat")[1]
    post(chats, asking("Hi"), **AGAIN)
    chats.switch_variant("chat", first.message_id)
    assert use_chat.resume(chats, "chat") is None


def test_racing_approvals_run_each_call_once_as_it_was_stored(chats):
    post(chats, asking("book"))
    message = answering(chats, **APPROVED, input={"day": 9})
    with ThreadPoolExecutor(4) as pool:
        errors = {type(f.exception()) for f in [pool.submit(post, chats, message) for _ in "1234"]}
    assert errors - {ConflictError} == {type(None)}
    with pytest.raises(ConflictError):
        post(chats, message)
    assert texts(chats) == ["book", "", "Done", "Done", "At six."]
    assert {call.arguments for call in chats.list_messages("chat")[1].tool_calls} == {'{"day": 1}'}


def test_a_lapsed_approval_is_not_taken_for_a_later_call(chats):
    post(chats, asking("book"))
    stale = answering(chats, **APPROVED)
    post(chats, asking("book", "q2"))
    with pytest.raises(ConflictError):
        post(chats, stale)
    assert chats.list_runs("chat").items[0].waiting_for == ["book", "pay"]


@pytest.mark.parametrize(("words", "tools"), [("book", ["book", "pay"]), ("locate", [])])
def test_a_browser_gives_no_result_for_the_servers_calls(chats, words, tools):
    post(chats, asking(words))
    with pytest.raises(FormatError, match="browser_tools"):
        post(chats, answering(chats, **OUTPUT), browser_tools=tools)
    assert texts(chats) == [words, ""]


def test_a_result_is_taken_once_and_never_for_half_a_call(chats):
    post(chats, asking("cut off"))
    message = answering(chats, **OUTPUT)
    message["parts"].append({"type": "tool-delete_rows", "toolCallId": "delete_rows", **OUTPUT})
    post(chats, message, browser_tools=["locate", "delete_rows"])
    with pytest.raises(ConflictError):
        post(chats, message, browser_tools=["locate", "delete_rows"])
    assert [m.tool_call_id for m in chats.list_messages("chat") if m.role == "tool"] == ["locate"]


def test_an_async_answer_outlives_its_request_and_keeps_out_a_second(database, chats, caplog):
    async def main():
        async with AsyncRepository(database[0]) as repository, asyncio.TaskGroup() as tasks:
            view, may_end = repository.for_owner(chats.owner), asyncio.Event()

            async def answer(run):
                await run.append(ChatMessage(role="assistant", content="Half"))
                await may_end.wait()
                raise RuntimeError("secret")

            first, second = ({"id": "chat", "message": asking("Hi", name)} for name in "ab")
            await use_chat.respond(view, first, answer, spawn=tasks.create_task)
            with pytest.raises(ConflictError, match="in progress"):
                await use_chat.respond(view, second, answer)
            may_end.set()
            events = [event async for event in await use_chat.resume(view, "chat")]
            return events[-2], await use_chat.history(view, "chat")

    closing, shown = asyncio.run(main())
    assert closing == 'data: {"type":"error","errorText":"The reply failed."}\n\n'
    assert [message["metadata"].get("status") for message in shown["messages"]] == [None, "failed"]
    assert "RuntimeError: secret" in caplog.text
