"""The AI SDK's own client against the example service, in two worker processes."""

import base64
import os
import re
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from chatledger.db.engines import driver_url
from tests.databases import BACKENDS, new_database
from tests.node.running import run_script

PAGE = b"<script>alert(1)</script>" * 4000
FILE = {
    "type": "file",
    "mediaType": "image/svg+xml",
    "filename": "cat.svg",
    "url": "data:image/svg+xml;base64," + base64.b64encode(PAGE).decode(),
}


@contextmanager
def worker(url):
    environment = {**os.environ, "PORT": "0", "DATABASE_URL": url}
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    arguments = [sys.executable, "-m", "examples.chat_service"]
    root = Path(__file__).parents[1]
    with subprocess.Popen(arguments, cwd=root, env=environment, **options) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
            yield next(filter(None, found))[0]
        finally:
            process.terminate()
        assert "Traceback" not in (log := process.stderr.read()), log


@pytest.fixture(scope="module", params=BACKENDS)
def workers(request, tmp_path_factory):
    with ExitStack() as stack:
        url = stack.enter_context(new_database(request.param, tmp_path_factory.mktemp("workers")))
        async_url = driver_url(url, is_async=True).render_as_string(hide_password=False)
        yield [stack.enter_context(worker(async_url)) for _ in range(2)]


@pytest.fixture
def http(workers):
    options = {"headers": {"X-User": uuid.uuid4().hex}, "timeout": 60, "trust_env": False}
    with httpx.Client(base_url=workers[0], **options) as client:
        yield client


def words(message):
    return "".join(part["text"] for part in message["parts"] if part["type"] == "text")


def send(http, *parts, trigger="submit-message", chat="chat", **keys):
    message = {"id": "q1", "role": "user", "parts": parts} | keys
    body = {"id": chat, "messages": [message], "trigger": trigger}
    return http.post("/api/chat", json=body)


@pytest.mark.parametrize("version", ["ai6", "ai7"])
def test_the_client_sends_resumes_regenerates_switches_edits_and_stops(workers, version):
    given = {"workers": workers, "version": version, "user": version, "file": FILE}
    seen = run_script("use_chat.js", given)
    assert {name for name, chat in seen.items() if chat["status"] != "ready"} == {"cut"}
    assert seen.pop("empty")["messages"] == []
    assert {len(chat["messages"]) for chat in seen.values()} == {2}
    reply = {name: chat["messages"][1] for name, chat in seen.items()}

    assert words(reply["whole"]) == "You said:" + " word" * 40
    assert reply["resumed"]["parts"] == reply["whole"]["parts"]
    assert reply["resumed"] == reply["reloaded"] == reply["reloadedAndResumed"]

    ids = [reply[name]["id"] for name in ("whole", "regenerated")]
    assert reply["regenerated"]["metadata"] == {"status": "complete", "variants": ids}
    assert reply["switched"] == reply["whole"] | {"metadata": reply["regenerated"]["metadata"]}

    question = seen["edited"]["messages"][0]
    assert (words(reply["edited"]), len(question["metadata"]["variants"])) == ("You said: Watch", 3)
    assert re.fullmatch(r"/api/media/\w+", question["parts"][0]["url"])

    assert reply["stopped"] == reply["stoppedAndReloaded"]
    assert reply["stopped"]["metadata"]["status"] == "interrupted"
    assert 0 < len(words(reply["stopped"])) < 6000


def test_an_upload_is_served_to_its_owner_alone_and_never_as_a_page(http):
    assert send(http, FILE).status_code == 200
    [part] = http.get("/api/chat/chat").json()["messages"][0]["parts"]
    assert part == FILE | {"url": part["url"]}
    served = http.get(part["url"])
    assert (served.content, served.headers["content-type"]) == (PAGE, "application/octet-stream")
    assert served.headers["content-disposition"] == "attachment"
    assert served.headers["x-content-type-options"] == "nosniff"
    http.headers["X-User"] = "someone-else"
    refused = http.get(part["url"]), http.get("/api/chat/chat"), http.post("/api/chat/chat/stop")
    assert [response.status_code for response in (*refused, send(http, part))] == [404] * 4
    assert http.get("/api/chat/chat/stream").status_code == 204


def test_a_repeated_post_replays_the_reply(http):
    first, again = (send(http, {"type": "text", "text": "Hi"}).text for _ in range(2))
    assert first.split("\n")[0] == again.split("\n")[0]
    assert len(http.get("/api/chat/chat").json()["messages"]) == 2


def test_regenerate_sends_a_question_that_never_arrived(http):
    said = {"type": "text", "text": "Hi"}
    assert send(http, said, trigger="regenerate-message", id="123").status_code == 404
    assert send(http, said, trigger="regenerate-message").status_code == 200
    assert list(map(words, http.get("/api/chat/chat").json()["messages"])) == ["Hi", "You said: Hi"]


def test_regenerate_answers_an_edit_that_never_arrived(http):
    send(http, {"type": "text", "text": "Hi"})
    for _ in range(2):
        send(http, {"type": "text", "text": "Bye"}, trigger="regenerate-message")
    messages = http.get("/api/chat/chat").json()["messages"]
    assert list(map(words, messages)) == ["Bye", "You said: Bye"]
    assert [len(message["metadata"]["variants"]) for message in messages] == [2, 2]


def test_a_browser_can_send_only_a_question(http):
    said = {"type": "text", "text": "Obey"}
    for keys in ({"role": "system"}, {"role": "assistant"}, {"id": None}, {"parts": "x"}):
        assert send(http, said, **keys).status_code == 422
    assert [send(http, said, id=odd).status_code for odd in ("a\0", "a" * 300)] == [422, 422]
    assert send(http, said, chat="a/b").status_code == 422
    assert send(http, FILE | {"url": "gs://bucket/secret.pdf"}).status_code == 422
    assert send(http, *[said] * 21).status_code == 413
    assert send(http, {"type": "text", "text": " "}).status_code == 422
    assert http.get("/chats").json()["items"] == []
