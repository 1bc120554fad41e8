"""Transcripts in the shape that Claude Code writes."""

import json
import uuid

SESSION = "11111111-2222-4333-8444-555555555555"
FOLDER, PROJECT = "/srv/trips", "-srv-trips"
KEY = {"project_key": PROJECT, "session_id": SESSION}
SUB_KEY = KEY | {"subpath": "subagents/agent-a1"}
PROMPT = "Plan a day in Porto.\nMy passport is XK-4471-SECRET."
BRIEF, FINDING = "Find a hotel near the station.", "The Aliados has rooms."
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="  # noqa: E501


class Transcript(list):
    def __init__(self, **common):
        self.common, self.last = {"isSidechain": False, **common}, None

    def add(self, kind, **fields):
        name = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self.common}{len(self)}"))
        place = {"sessionId": SESSION, "cwd": FOLDER, "gitBranch": "main", "uuid": name}
        time = {"timestamp": f"2026-03-01T10:00:{len(self):02}.000Z"}
        self.append({"parentUuid": self.last, "type": kind} | self.common | place | time | fields)
        self.last = name

    def user(self, content, **fields):
        self.add("user", message={"role": "user", "content": content}, **fields)

    def result(self, call, content, **fields):
        self.user([{"tool_use_id": call, "type": "tool_result", "content": content}], **fields)

    def block(self, reply, block, written, stop=None):
        usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": written}
        body = {"id": reply, "role": "assistant", "model": "claude-sonnet-4-5", "content": [block]}
        self.add("assistant", message=body | {"stop_reason": stop, "usage": usage})


def text(words):
    return {"type": "text", "text": words}


def call(name, tool, **arguments):
    return {"type": "tool_use", "id": name, "name": tool, "input": arguments}


def main():
    """Two turns of three replies: 300 tokens read, and 65 written."""
    t = Transcript()
    loose = {"sessionId": SESSION}
    t.append({"type": "queue-operation", "operation": "enqueue", "content": PROMPT} | loose)
    t.user(PROMPT)
    t.add("attachment", attachment={"type": "date_change", "newDate": "2026-03-01"})
    t.block("m1", {"type": "thinking", "thinking": "Delegate.", "signature": "c2ln"}, 2)
    t.block("m1", text("I will look. "), 2)
    t.block("m1", call("c1", "Agent", prompt=BRIEF, subagent_type="scout"), 2)
    t.block("m1", call("c2", "Write", content="Notes on the quay."), 40, "tool_use")
    t.result("c2", "Written.", toolUseResult={"content": "Notes on the quay."})
    found = {"agentId": "a1", "prompt": BRIEF, "content": [text(FINDING)]}
    t.result("c1", [text(FINDING)], toolUseResult=found)
    t.block("m2", text("Stay in town."), 20, "end_turn")
    t.append({"type": "last-prompt", "lastPrompt": PROMPT.replace("\n", " ")} | loose)
    t.append({"type": "ai-title", "aiTitle": "Porto"} | loose)
    t.user("Injected by a skill.", isMeta=True)
    photo = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    t.user([text("And this?"), photo])
    t.block("m3", text("A bridge."), 5, "end_turn")
    return t


def subagent():
    """One reply: 100 tokens read, and 7 written."""
    t = Transcript(isSidechain=True, agentId="a1")
    t.user(BRIEF)
    t.block("s1", text(FINDING), 7, "end_turn")
    return t


def write(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(e, separators=(",", ":")) + "\n" for e in entries))
    return path
