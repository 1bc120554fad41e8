"""Follows the tutorial as a reader would, with OpenAI's own client and a server on loopback."""

import json
import re
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from chatledger.cli import main
from tests.formats.events import events_of
from tests.formats.rules import check
from tests.formats.samples import reply

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text(encoding="utf-8")
FORMAT = "openai_responses"


class Provider(BaseHTTPRequestHandler):
    """Refuses what OpenAI would, and calls the clock when it is asked for the time."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        try:
            check(FORMAT, {"input": request["input"]})
        except AssertionError as broken:
            return self.send(400, "application/json", json.dumps({"error": str(broken)}))
        self.server.requests.append(request)
        response = self.respond(request, serial=len(self.server.requests))
        if not request.get("stream"):
            return self.send(200, "application/json", json.dumps(response))
        events = (f"data: {json.dumps(event)}\n\n" for event in events_of(FORMAT, response))
        return self.send(200, "text/event-stream", "".join(events))

    def respond(self, request, serial):
        if request.get("tools") and "time is it" in str(request["input"][-1]):
            response = reply(FORMAT, "", [f"call_{serial}"], serial)
            response["output"][-1] |= {"name": "local_time", "arguments": '{"zone": "Asia/Tokyo"}'}
        else:
            response = reply(FORMAT, f"Reply {serial}.", serial=serial)
        return response | {"id": f"resp_{serial}", "status": "completed"}

    def send(self, status, kind, text):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def requests(monkeypatch):
    """What the provider has accepted."""
    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server.requests
        server.shutdown()


def started(source):
    """The names that `python -i chat.py` starts with."""
    names = {"__name__": "chat"}
    exec(source, names)
    return names


def follow_the_steps():
    """Types each block where the page says, and returns the finished chat.py."""
    source = ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL, re.DOTALL | re.MULTILINE):
        if block.startswith("# chat.py"):
            source += block
        elif language == "python":
            names = started(source)
            with names["repo"], names["client"]:
                exec(block, names)
        elif block.startswith("chatledger"):
            assert main(shlex.split(block)[1:]) == 0
    return source


@pytest.mark.filterwarnings("error::chatledger.errors.ChatLedgerWarning")
def test_the_tutorial_ends_in_a_working_backend(requests, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    chat = started(follow_the_steps())
    printed = capsys.readouterr().out
    assert printed.startswith("Reply 1.\nReply 2.\nReply 4.\n")
    assert "\nSo far: Reply 5.\n" in printed
    assert '→ local_time({"zone": "Asia/Tokyo"})' in printed
    assert "Lisbon" in str(requests[1]["input"])
    assert "SIGNED" in str(requests[1]["input"])

    send, read, stop = re.findall(r"localhost:8000(\S+)", TUTORIAL)
    [question] = re.findall(r"-d '(.*)'", TUTORIAL)
    with chat["repo"], chat["client"], TestClient(chat["app"]) as browser:
        events = browser.post(send, json=json.loads(question)).text
        shown = browser.get(read).json()["messages"]
        assert browser.post(stop).json() == "complete"
        assert browser.get(read.replace("ann", "bob")).status_code == 404
        assert browser.post(send, json={"id": "trip"}).status_code == 400

    assert [events.count(word) for word in ("tool-output-available", '"finish"')] == [1, 1]
    assert re.search(r"\d\d:\d\d", requests[-1]["input"][-1]["output"])
    assert [m["role"] for m in shown] == ["user", "assistant"] * 4
    assert "Lisbon" in shown[0]["parts"][0]["text"]
    assert shown[-1]["parts"][-1]["text"] == "Reply 7."
    sent = str(requests[-1]["input"])
    assert "So far: Reply 5." in sent
    assert "Lisbon" not in sent
