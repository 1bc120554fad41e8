"""The example service: its routes, its real model against a mock server, and its page."""

import asyncio
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import threading
import time
import uuid
import zlib
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient

from chatledger import Repository, Usage
from examples.chat_service import agent
from examples.chat_service.app import MAX_BODY_BYTES, create_app
from examples.chat_service.model import ScriptedModel
from tests.databases import BACKENDS, new_database
from tests.formats.events import events_of, response
from tests.formats.rules import check
from tests.node.running import installed, require, run_script

EXAMPLES = Path(__file__).parents[1] / "examples"
QUOTA = 10_000


@pytest.fixture(scope="module", params=BACKENDS)
def service(request, tmp_path_factory):
    with (
        new_database(request.param, tmp_path_factory.mktemp("service")) as url,
        Repository(url) as repository,
    ):
        repository.upgrade()
        with TestClient(create_app(url, ScriptedModel(), QUOTA)) as client:
            yield client, repository


@pytest.fixture
def chats(service):
    return service[1].for_owner(uuid.uuid4().hex)


@pytest.fixture
def http(service, chats):
    service[0].cookies.set("user", chats.owner)
    return service[0]


def send(http, text, *files, chat="trip"):
    parts = [*files, {"type": "text", "text": text}]
    message = {"id": f"q{uuid.uuid4().hex}", "role": "user", "parts": parts}
    return http.post("/api/chat", json={"id": chat, "message": message})


def test_an_upload_is_served_to_its_owner_alone_and_never_as_a_page(http):
    page, kind = b"<script>alert(1)</script>" * 1000, {"content-type": "image/svg+xml"}
    file = http.post("/api/media", content=page, headers=kind).json()
    assert send(http, "See", file).status_code == 200
    assert http.get("/api/chat/trip").json()["messages"][0]["parts"][0] == file
    served = http.get(file["url"])
    assert (served.content, served.headers["content-type"]) == (page, "application/octet-stream")
    assert served.headers["content-disposition"] == "attachment"
    assert served.headers["x-content-type-options"] == "nosniff"
    http.cookies.set("user", "someone-else")
    refused = http.get(file["url"]), http.get("/api/chat/trip"), http.post("/api/chat/trip/stop")
    assert [each.status_code for each in (*refused, send(http, "See", file))] == [404] * 4
    assert http.get("/api/chat/trip/stream").status_code == 204
    assert http.get("/api/chats").json() == []


def test_bad_input_is_a_client_error(http):
    kind = {"content-type": "application/json"}
    for body in (b"[]", b"{}", b"{", rb'{"id": "\ud83c"}', b'{"id": NaN}', rb'"\ud83c"', b"NaN"):
        assert http.post("/api/chat", content=body, headers=kind).status_code == 422, body
    assert [send(http, "Hi", chat=odd).status_code for odd in ("a/b", "a\0", "")] == [422] * 3
    assert send(http, "a" * MAX_BODY_BYTES).status_code == 413
    assert http.post("/api/media", content=b"no type").status_code == 422
    assert http.get("/api/chats").json() == []


def test_the_quota_outlasts_a_purge_and_ends_with_the_month(http, chats, monkeypatch):
    last_month = datetime.now(UTC).replace(day=1) - timedelta(days=1)
    with monkeypatch.context() as patch:
        patch.setattr("time.time_ns", lambda: int(last_month.timestamp()) * 10**9)
        chats.record_usage(Usage(prompt_tokens=QUOTA), model="scripted")
    chats.record_usage(Usage(prompt_tokens=QUOTA - 1), model="scripted")
    assert send(http, "Hi").status_code == 200
    chats.delete_session("trip")
    assert chats.purge(deleted_for=timedelta(0)).sessions == 1
    assert send(http, "Hi", chat="other").status_code == 429
    assert http.get("/api/chats").json() == []


def test_a_long_chat_is_compacted_and_still_shown_whole(http, chats, monkeypatch):
    send(http, "First")
    monkeypatch.setattr(agent, "COMPACT_ABOVE_TOKENS", 0)
    monkeypatch.setattr(agent, "KEEP_TOKENS", 30)
    send(http, "Second " * 12)
    summary, question, reply = chats.list_messages("trip")
    assert (summary.is_summary, reply.text) == (True, f"You said: {question.text}")
    assert len(http.get("/api/chat/trip").json()["messages"]) == 4
    assert "summary" in [total.name for total in chats.usage(by="name")]


def test_a_stop_does_not_make_the_summary_free(http, chats, monkeypatch):
    send(http, "First")
    monkeypatch.setattr(agent, "COMPACT_ABOVE_TOKENS", 0)
    monkeypatch.setattr(agent, "KEEP_TOKENS", 30)
    stream = ScriptedModel.stream

    async def stopped_meanwhile(model, **request):
        await asyncio.to_thread(chats.stop_run, "trip")
        async for chunk in stream(model, **request):
            yield chunk

    monkeypatch.setattr(ScriptedModel, "stream", stopped_meanwhile)
    assert '"abort"' in send(http, "Second " * 12).text
    deadline = time.monotonic() + 30
    while not chats.list_messages("trip")[0].is_summary and time.monotonic() < deadline:
        time.sleep(0.05)
    assert "summary" in [total.name for total in chats.usage(by="name")]


@contextmanager
def worker(folder, **settings):
    """The service as a user starts it, from the copy of the examples in `folder`."""
    ours = ("OPENAI", "DATABASE_URL", "MONTHLY_TOKENS")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | settings
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    arguments = [sys.executable, "-m", "examples.chat_service"]
    with subprocess.Popen(arguments, cwd=folder, env=environment | {"PORT": "0"}, **options) as run:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in run.stderr)
            yield {"address": next(filter(None, found))[0], "pid": run.pid}
        finally:
            run.terminate()
        assert "Traceback" not in (log := run.stderr.read()), log


@pytest.fixture
def checkout(tmp_path):
    built = shutil.ignore_patterns("node_modules", "dist")
    shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=built)
    return tmp_path


class Provider(BaseHTTPRequestHandler):
    """Makes two calls, and then answers."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        is_first = request["messages"][-1]["role"] == "user"
        reply = response("openai_chat", "At six.", ["c1", "c2"] * is_first)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in events_of("openai_chat", reply):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


def test_it_starts_without_node_and_talks_to_an_openai_compatible_server(checkout):
    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"OPENAI_BASE_URL": url, "OPENAI_MODEL": "m-1", "no_proxy": "127.0.0.1"}
        with (
            worker(checkout, PATH="", **settings) as started,
            httpx.Client(base_url=started["address"], timeout=60, trust_env=False) as http,
        ):
            assert "npm run build" in http.get("/").text
            assert send(http, "Hi").text.count("tool-approval-request") == 2
            message = http.get("/api/chat/trip").json()["messages"][-1]
            for part, approved in zip(message["parts"][-2:], (True, False), strict=True):
                part |= {"state": "approval-responded", "approval": {"approved": approved}}
            assert (
                '"finish"' in http.post("/api/chat", json={"id": "trip", "message": message}).text
            )
        server.shutdown()
    first, second = server.requests
    assert (first["model"], first["tools"]) == ("m-1", agent.TOOLS)
    check("openai_chat", {"messages": second["messages"]})
    roles = [message["role"] for message in second["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "tool"]


def coast(width=400, height=240):
    """A PNG. It is not compressed, so that it is too large to be kept inline."""

    def colour(x, y):
        if y > 90 + x * x / 300:
            return "4d6b4a"
        if y > 140:
            return "2f7fb5"
        return "ff8a4c" if (x - 280) ** 2 + (y - 120) ** 2 < 1600 else "ffd9a0"

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = "".join("00" + "".join(colour(x, y) for x in range(width)) for y in range(height))
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes.fromhex(rows), 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))


def test_the_page_in_chromium_against_two_workers(checkout):
    browser, page = require("chromium"), checkout / "examples/chat_service/page"
    (page / "node_modules").symlink_to(installed(page / "package.json") / "node_modules")
    subprocess.run(["npm", "run", "--silent", "build"], cwd=page, check=True)
    (photo := checkout / "coast.png").write_bytes(coast())
    with worker(checkout) as one, worker(checkout) as other:
        given = {"browser": browser, "photo": str(photo), "screenshots": str(checkout)}
        assert run_script("page.js", given | {"workers": [one, other]}) == {"faults": []}
    with Repository(f"sqlite:///{checkout}/chat_service.db") as repository:
        runs = repository.for_owner("demo").list_runs().items
    statuses = [run.status for run in reversed(runs)]
    assert statuses == ["stopped", *["complete"] * 6, "abandoned", "stopped"]
