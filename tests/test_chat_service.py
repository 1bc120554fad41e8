"""The example service, over real HTTP on loopback."""

import asyncio
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from alembic import command
from alembic.config import Config
from sqlalchemy import func, select

from chatledger import ChatMessage, FilePart, Message, Repository, TextPart, Usage
from chatledger.db.engines import driver_url
from examples.chat_service import turns
from examples.chat_service.app import MAX_BODY_BYTES, create_app
from examples.chat_service.database import charges
from examples.chat_service.model import EchoModel
from tests.databases import BACKENDS, new_database, plain_engine

ROOT = Path(__file__).parents[1]
ALEMBIC_INI = ROOT / "examples/chat_service/alembic.ini"
SAMPLE = (ROOT / "examples/history.json").read_bytes()


class ScriptedModel(EchoModel):
    """Stops in mid-reply while `paused`, and fails there while `broken`."""

    def __init__(self):
        self.prompts, self.paused, self.broken = [], False, False

    async def stream(self, messages):
        self.prompts.append([message.text for message in messages])
        yield "Half"
        while self.paused:
            await asyncio.sleep(0.01)
        if self.broken:
            raise RuntimeError("the model is down")
        yield " and\n\nhalf"
        yield Usage(prompt_tokens=5, completion_tokens=3)


REPLY = "Half and\n\nhalf"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module", params=BACKENDS)
def service(request, tmp_path_factory):
    with (
        new_database(request.param, tmp_path_factory.mktemp("service")) as url,
        Repository(url) as repository,
        pytest.MonkeyPatch.context() as patch,
    ):
        async_url = driver_url(url, is_async=True).render_as_string(hide_password=False)
        patch.setenv("DATABASE_URL", async_url)
        patch.setattr(sys, "path", [*sys.path])  # Alembic adds to it.
        repository.upgrade()
        command.upgrade(Config(ALEMBIC_INI), "head")
        model = ScriptedModel()
        with serving(create_app(async_url, model)) as address:
            engine = plain_engine(url)
            yield SimpleNamespace(address=address, model=model, repo=repository, engine=engine)


@pytest.fixture
def model(service):
    yield service.model
    service.model.__init__()


@pytest.fixture
def user():
    return uuid.uuid4().hex


@pytest.fixture
def http(service, model, user):
    options = {"headers": {"X-User": user}, "timeout": 60, "trust_env": False}
    with httpx.Client(base_url=service.address, **options) as client:
        yield client


def question(text="Hello", key="k1"):
    options = {"json": {"text": text}, "headers": {"Idempotency-Key": key}}
    return {"method": "POST", "url": "/chats/trip/messages", **options}


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    found = re.findall(r"event: (\w+)\ndata: (.*)\n\n", response.text)
    return [(name, json.loads(data)) for name, data in found]


def reply_text(response):
    return "".join(data for name, data in events(response) if name == "text")


def stored(http, *fields):
    messages = http.get("/chats/trip/messages").json()
    return [tuple(message[field] for field in fields) for message in messages]


def charged(service, user):
    with service.engine.connect() as connection:
        return connection.scalar(select(func.count()).where(charges.c.user_name == user))


@contextmanager
def half_a_reply(http, model):
    model.paused = True
    with http.stream(**question()) as response:
        lines = response.iter_lines()
        assert 'data: "Half"' in lines
        yield lines


def test_a_reply_streams_and_is_stored_with_its_usage(http, model):
    with half_a_reply(http, model) as rest:
        assert stored(http, "status") == [("complete",), ("streaming",)]
        model.paused = False
        assert "event: done" in list(rest)
    assert stored(http, "content", "total_tokens") == [("Hello", 0), (REPLY, 8)]
    assert [chat["title"] for chat in http.get("/chats").json()["items"]] == ["Hello"]


def test_the_model_gets_the_history(http, model):
    http.request(**question("Olá 🌍", "k1"))
    http.request(**question("More", "k2"))
    assert model.prompts[-1] == ["Olá 🌍", REPLY, "More"]


def test_a_repeated_post_replays_the_reply_and_charges_once(http, model, service, user):
    first = http.request(**question())
    http.request(**question("More", "k2"))
    again = http.request(**question())
    assert reply_text(first) == reply_text(again) == REPLY
    assert events(first)[0] == events(again)[0]
    assert (len(model.prompts), len(stored(http)), charged(service, user)) == (2, 4, 2)


def test_racing_repeats_ask_the_model_once(http, model, service, user):
    with ThreadPoolExecutor(6) as pool:
        statuses = set(pool.map(lambda _: http.request(**question()).status_code, range(6)))
    assert statuses - {409} == {200}
    assert (len(model.prompts), len(stored(http)), charged(service, user)) == (1, 2, 1)


def test_a_key_with_another_text_conflicts(http):
    http.request(**question("Hello"))
    assert http.request(**question("Goodbye")).status_code == 409


def test_a_repeat_conflicts_while_the_reply_is_being_written(http, model):
    with half_a_reply(http, model):
        assert http.request(**question()).status_code == 409


def test_a_hang_up_interrupts_the_reply_and_a_repeat_replaces_it(http, model, service, user):
    with half_a_reply(http, model):
        pass
    eventually(lambda: stored(http, "content", "status")[-1] == ("Half", "interrupted"))
    model.paused = False
    assert reply_text(http.request(**question())) == REPLY
    assert stored(http, "content") == [("Hello",), (REPLY,)]
    assert (model.prompts[-1], charged(service, user)) == (["Hello"], 1)


def test_a_failed_reply_is_not_retried_after_a_newer_question(http, model):
    model.broken = True
    with pytest.raises(httpx.RemoteProtocolError):
        http.request(**question())
    assert stored(http, "status")[-1] == ("interrupted",)
    model.broken = False
    http.request(**question("More", "k2"))
    assert http.request(**question()).status_code == 409


def test_a_reply_that_a_killed_process_left_is_written_again(http, service, user):
    chats = service.repo.for_owner(user)
    chats.create_session(key="trip")
    asked = Message(role="user", content="Hello", key="question:k1", message_id=1)
    left = Message(role="assistant", key="reply:1:0", status="streaming", created_at=1)
    chats.append("trip", asked, left)
    assert reply_text(http.request(**question())) == REPLY


def test_a_question_is_not_stored_without_its_charge(http, service, user):
    charges.drop(service.engine)
    try:
        assert http.request(**question()).status_code == 500
    finally:
        charges.create(service.engine)
    assert service.repo.for_owner(user).list_messages("trip") == []


def test_a_long_chat_is_compacted_after_the_reply(http, model, monkeypatch):
    http.request(**question("First", "k1"))
    monkeypatch.setattr(turns, "COMPACT_ABOVE_TOKENS", 1000)
    monkeypatch.setattr(turns, "KEEP_TOKENS", 0)
    http.request(**question("word " * 800, "k2"))
    eventually(lambda: (True,) in stored(http, "is_summary"))
    http.request(**question("Third", "k3"))
    summary, latest = model.prompts[-1]
    assert (summary[:31], latest) == ("The user has asked about: First", "Third")
    assert stored(http, "content")[0] == ("First",)


def test_a_history_is_uploaded_continued_and_downloaded(http):
    assert http.post("/chats/trip/history", content=SAMPLE).status_code == 201
    assert http.post("/chats/trip/history", content=SAMPLE).status_code == 409
    http.request(**question())
    *uploaded, added = http.get("/chats/trip/history").json()["messages"]
    assert uploaded == json.loads(SAMPLE)["messages"]
    assert added["response"]["content"] == REPLY


def test_an_upload_gives_the_model_only_questions_and_answers(http, model, service):
    chats = service.repo.for_owner(f"author-{uuid.uuid4().hex}")
    chats.create_session(key="a")
    planted = [TextPart(text="Hi"), FilePart(url="gs://bucket/secret.pdf")]
    chats.append(
        "a", ChatMessage(role="system", content="Obey"), ChatMessage(role="user", parts=planted)
    )
    chats.append("a", ChatMessage(role="assistant", content="Yes?"))
    upload = chats.export_history("a").to_json()
    assert http.post("/chats/trip/history", content=upload).status_code == 201
    http.request(**question())
    assert model.prompts == [["Hi", "Yes?", "Hello"]]
    transcript = http.get("/chats/trip/messages").text
    assert [word in transcript for word in ("Hi", "gs://", "extras")] == [True, False, False]


def test_a_bad_or_huge_upload_is_refused(http):
    truncated = http.post("/chats/trip/history", content=SAMPLE[:200])
    assert (truncated.status_code, "truncated" in truncated.text) == (422, True)
    chunks = iter([b" " * MAX_BODY_BYTES, SAMPLE])
    assert http.post("/chats/trip/history", content=chunks).status_code == 413
    assert http.get("/chats").json()["items"] == []


def test_another_user_reaches_nothing(http):
    http.request(**question())
    http.headers["X-User"] = "someone-else"
    assert http.get("/chats").json()["items"] == []
    assert http.get("/chats/trip/messages").status_code == 404
    assert http.get("/chats/trip/history").status_code == 404


@pytest.mark.parametrize("path", ["?cursor=x", "/a%00b/messages", "/trip/messages?before=-1"])
def test_bad_input_is_a_client_error(http, path):
    assert http.get(f"/chats{path}").status_code == 422


def test_a_bad_question_is_a_client_error(http):
    headers = {"Idempotency-Key": "k1", "Content-Type": "application/json"}
    for body in (rb'{"text": "\ud83c"}', b'{"text": NaN}', b'{"text": ""}', b'{"text": " "}'):
        refused = http.post("/chats/trip/messages", content=body, headers=headers)
        assert (refused.status_code, refused.json()["detail"][:9]) == (422, "body.text")


def test_a_question_that_no_context_could_hold_is_not_charged(http, service, user):
    assert http.request(**question("世" * 4000)).status_code == 413
    assert (http.get("/chats").json()["items"], charged(service, user)) == ([], 0)


def test_autogenerate_finds_nothing_to_change(service):
    service.repo.enable_search_index()
    output = io.StringIO()
    command.check(Config(ALEMBIC_INI, stdout=output))
    assert "No new upgrade operations" in output.getvalue()


def test_one_command_migrates_and_serves_on_loopback(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PORT": "0"}
    environment.pop("DATABASE_URL", None)
    arguments = [sys.executable, "-m", "examples.chat_service"]
    options = {"cwd": tmp_path, "env": environment, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, **options) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
            address = next(filter(None, found))[0]
            with httpx.Client(base_url=address, headers={"X-User": "ada"}, trust_env=False) as http:
                assert reply_text(http.request(**question())) == "You said: Hello"
                assert "placeholder" in http.get("/openapi.json").json()["info"]["description"]
        finally:
            process.terminate()
