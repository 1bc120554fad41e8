"""Claude Code's transcripts, which the Claude Agent SDK mirrors. These functions store nothing.

What a user, the model or a tool said becomes messages of the `anthropic` format. Every entry also
has a value in the session's state, under its uuid: its order, and all of it that holds no words.
Whatever else came with a message is in its `extras`, so it goes when the message does. Other
entries are whole in state, but where one repeats a prompt it only points to that message.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from chatledger.errors import FormatError
from chatledger.formats import anthropic
from chatledger.formats.shared.wire import Json, child, filled, objects, plain, string
from chatledger.models import Message, Usage
from chatledger.models.facts import dig, tells
from chatledger.models.messages import TOKEN_COUNTS, AnyMessage, Breakdown, arguments_object

__all__ = [
    "HEAD",
    "Plan",
    "Step",
    "entries",
    "labels",
    "prefix",
    "row_keys",
    "session_id",
    "session_key",
]

NAME = "claude_code"
PREFIX = f"{NAME}/"
HEAD = f"{PREFIX}head"

# The keys that say where an entry stands, and never what was said.
_PLACE = frozenset(
    """type subtype uuid parentUuid logicalParentUuid leafUuid sessionId timestamp isSidechain
    agentId teamName isCompactSummary isVisibleInTranscriptOnly isApiErrorMessage forkedFrom cwd
    version gitBranch slug userType entrypoint permissionMode promptId requestId
    sourceToolAssistantUUID""".split()  # noqa: SIM905
)
_DELEGATING_TOOLS = "Agent", "Task"
_TERMS = {"service_tier", "speed", "region"}
_REMEMBERED = 16  # Replies that may go on, and prompts that wait in the queue.
_SHORTEST_QUOTE = 16
_LAST_PROMPT_LENGTH = 200


def session_key(project_key: str, session_id: str) -> str:
    """The key of the chatledger session that holds a transcript and those of its sub-agents."""
    return f"{NAME}:{session_id}@{_digest(project_key)}"


def session_id(key: str) -> str:
    """Claude Code's id in a `session_key`."""
    return key.removeprefix(f"{NAME}:").rpartition("@")[0]


def labels(project_key: str) -> Json:
    """The metadata by which a project's sessions are listed."""
    return {"claude_project": _digest(project_key)}


def prefix(subpath: str, head: Json) -> str | None:
    """What the names of a transcript's state start with, if it has any."""
    return string(child(child(head, "paths"), subpath), "prefix") or None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


@dataclass
class Step:
    """Report this run, and append its messages. A `parent_id` of None means the step before."""

    key: str
    status: str = "running"
    error: str = ""
    name: str = ""
    call_id: str = ""
    parent_id: int | None = 0
    messages: list[Message] = field(default_factory=list)

    def report(self, previous_run_id: int) -> Json:
        """The options for `record_run`."""
        parent_id = previous_run_id if self.parent_id is None else self.parent_id
        named = {"name": self.name, "call_id": self.call_id, "parent_id": parent_id}
        return {"status": self.status, "error": self.error, **named}


class Plan:
    """What to store for more entries of the main transcript, or of the one at `subpath`.

    `get_state(*names)` reads the locked session. So does `get_messages(keys, "")`; given one of
    Claude Code's session ids, it reads that session of the same project.
    """

    def __init__(
        self,
        subpath: str,
        get_state: Callable[..., Json],
        get_messages: Callable[[list[str], str], list[Message]],
    ) -> None:
        self.steps: list[Step] = []
        self.added: Json = {}  # The entries that are new, by the names of their state.
        self.title = ""
        self._subpath, self._get_state, self._get_messages = subpath, get_state, get_messages
        self._head = get_state(HEAD).get(HEAD) or {"count": 0, "paths": {}, "calls": {}}
        self.state: Json = {HEAD: self._head}
        # Numbered afresh after a delete, since deleted messages keep their keys.
        start = f"{PREFIX}{self._head['count'] if subpath else 'main'}/"
        fresh = {"prefix": start, "unnamed": 0, "spent": [], "queued": []}
        self._own = self._head["paths"].setdefault(subpath, fresh)
        self._rows: dict[str, Message] = {}

    def add(self, given: Sequence[object], *, from_start: bool = False) -> None:
        """Take the entries that are new. `from_start` tells that of those without a uuid too."""
        batch = objects(plain(list(given)), "entries")
        names, unnamed = [], 0 if from_start else self._own["unnamed"]
        for entry in batch:
            uuid = string(entry, "uuid")
            if from_start and entry.get("type") == "agent_metadata":  # It has a file of its own.
                uuid = uuid or "metadata"
            unnamed += not uuid
            names.append(self._own["prefix"] + (_digest(uuid) if uuid else str(unnamed)))
        self._own["unnamed"] = max(unnamed, self._own["unnamed"])
        known = self._get_state(*names) if names else {}
        for name, entry in zip(names, batch, strict=True):
            if name not in known:
                self.added.setdefault(name, entry)
        last_of_reply = {_reply_id(entry, name): name for name, entry in self.added.items()}
        for name, entry in self.added.items():
            self._head["count"] += 1
            self.state[name] = {"number": self._head["count"], "entry": entry}
            if rows := _decode(entry, name):
                self.state[name] |= {"entry": _place(entry), "rows": len(rows)}
                if rows[-1].role == "assistant":
                    self._count(entry, rows[-1], last_of_reply[_reply_id(entry, name)] == name)
                self._take(entry, rows)
            else:
                self._take_other(entry, name)
        self._follow_fork()

    def _count(self, entry: Json, row: Message, is_last: bool) -> None:
        """A reply has an entry for each block, each with its usage so far. Count what is new."""
        row.model, row.inherited = string(entry["message"], "model"), True
        if not is_last:
            return
        body, spent = entry["message"], dict(self._own["spent"])
        blocks = body["content"] if isinstance(body["content"], list) else []
        reply = anthropic.decode_response(body | {"content": blocks})[-1]
        name, totals = _reply_id(entry, row.key or ""), vars(reply.usage or Usage())
        before = spent.pop(name, {})
        spent[name] = {kind: max(totals[kind], before.get(kind, 0)) for kind in TOKEN_COUNTS}
        vars(row).update({kind: spent[name][kind] - before.get(kind, 0) for kind in TOKEN_COUNTS})
        row.breakdown = breakdown = totals["breakdown"]
        if breakdown and before:  # Its counts went with the prompt's. Its terms still hold.
            row.breakdown = Breakdown(**breakdown.model_dump(include=_TERMS))
        row.finish_reason, row.inherited = reply.finish_reason, not row.total_tokens
        self._own["spent"] = list(spent.items())[-_REMEMBERED:]

    def _take(self, entry: Json, rows: list[Message]) -> None:
        first, last, own = rows[0], rows[-1], self._own
        self._rows |= {row.key or "": row for row in rows}
        is_prompt = first.role == "user" and not first.holds_summary
        if "run" not in own:
            self._begin_child(entry, first) if self._subpath else self._begin(first.key)
        elif is_prompt and not self._subpath:
            if own["is_running"]:
                self._step().status = "stopped"
            self._begin(first.key)
        step = self._step()
        step.messages += rows
        if entry.get("isApiErrorMessage"):
            step.status, step.error = "failed", string(entry, "error")
        elif not first.holds_summary:
            is_answer = last.role == "assistant" and not last.tool_calls
            step.status, step.error = "complete" if is_answer else "running", ""
        own.update(is_running=step.status == "running", last=last.key)
        if is_prompt:
            own["prompt"] = first.key
            self._link_queue(first)
        for call in last.tool_calls:
            if call.name in _DELEGATING_TOOLS:
                self._head["calls"][call.id] = {"row": last.key}
        if (agent := dig(entry, "toolUseResult", "agentId")) and isinstance(agent, str):
            self._head["calls"].get(first.tool_call_id, {})["agent"] = agent

    def _begin(self, key: str | None) -> None:
        self._own.update(run=key, is_running=True)

    def _step(self) -> Step:
        if not self.steps or self.steps[-1].key != self._own["run"]:
            status = "running" if self._own["is_running"] else "complete"
            self.steps.append(Step(self._own["run"], status))
        return self.steps[-1]

    def _begin_child(self, entry: Json, brief: Message) -> None:
        """Its call is named by its metadata or by the call's result, or else has the same brief."""
        calls, agent = self._head["calls"], string(entry, "agentId") or self._subpath
        told = [e for e in self.added.values() if e.get("type") == "agent_metadata"]
        about = _about(told[-1]) if told else self._own.get("about", {})
        named = about.get("call") or next((i for i in calls if calls[i].get("agent") == agent), "")
        wanted = [named] if named else [i for i in calls if "agent" not in calls[i]]
        keys = [calls[i]["row"] for i in wanted if i in calls]
        step = Step(self._own["prefix"], name=about.get("name", ""), call_id=named)
        for row, call in ((r, c) for r in self._get_messages(keys, "") for c in r.tool_calls):
            arguments = arguments_object(call.arguments)
            if call.id in wanted and (named or arguments.get("prompt") == brief.text):
                step.name = step.name or string(arguments, "subagent_type")
                step.call_id, step.parent_id, calls[call.id]["agent"] = call.id, row.run_id, agent
                break
        else:
            latest = self._get_messages([dig(self._head, "paths", "", "last") or HEAD], "")
            step.parent_id = latest[0].run_id if latest else 0
        if not step.parent_id:
            self.steps.append(Step(PREFIX, "complete"))
            step.parent_id = None
        step.name = step.name or "subagent"
        self.steps.append(step)
        self._begin(step.key)

    def _take_other(self, entry: Json, name: str) -> None:
        own, kind = self._own, entry.get("type")
        if kind == "agent_metadata":
            own["about"] = _about(entry)
        elif kind == "queue-operation" and string(entry, "content"):
            own["queued"] = [*own["queued"], name][-_REMEMBERED:]
        elif kind == "last-prompt" and (key := own.get("prompt")):
            for prompt in [self._rows[key]] if key in self._rows else self._get_messages([key], ""):
                self._point(name, self.state[name], "lastPrompt", prompt)
        if not self._subpath:
            own["is_named"] = own.get("is_named") or bool(string(entry, "customTitle"))
            title = string(entry, "customTitle" if own["is_named"] else "aiTitle")
            if title and own.get("title") != _digest(title):  # A repeat must not undo the host's.
                self.title, own["title"] = title, _digest(title)

    def _link_queue(self, prompt: Message) -> None:
        queued = self._own["queued"]
        stored = self._get_state(*queued) if set(queued) - self.state.keys() else {}
        for name in list(queued):
            if self._point(name, self.state.get(name) or stored[name], "content", prompt):
                queued.remove(name)
                return

    def _point(self, name: str, value: Json, key: str, prompt: Message) -> bool:
        """Have an entry point to the prompt that it repeats at `key`, if it does."""
        for is_cut in (False, True):
            if value["entry"].get(key) == _quoted(prompt.text, is_cut):
                pointer = {"entry": value["entry"] | {key: ""}, "quotes": [key, prompt.key, is_cut]}
                self.state[name] = value | pointer
                return True
        return False

    def _follow_fork(self) -> None:
        """A fork's messages were paid for, and take the ids and times that a redaction follows."""
        copies: dict[str, dict[str, Message]] = {}
        for key, row in self._rows.items():
            name, _, index = key.rpartition("#")
            if origin := child(self.added[name], "forkedFrom"):
                row.inherited = True
                row.extras[NAME]["copy"] = True
                source = f"{PREFIX}main/{_digest(string(origin, 'messageUuid'))}#{index}"
                copies.setdefault(string(origin, "sessionId"), {})[source] = row
        for source, rows in copies.items():
            for original in self._get_messages(list(rows), source) if source else ():
                row = rows[original.key or ""]
                row.message_id, row.created_at = original.message_id, original.created_at


def _about(metadata: Json) -> Json:
    return filled(call=string(metadata, "toolUseId"), name=string(metadata, "agentType"))


def _reply_id(entry: Json, otherwise: str) -> str:
    return string(child(entry, "message"), "id") or otherwise.partition("#")[0]


def _quoted(text: str, is_cut: bool) -> str:
    if not is_cut:
        return text
    line = text.replace("\n", " ").strip()
    return line if len(line) <= _LAST_PROMPT_LENGTH else f"{line[:_LAST_PROMPT_LENGTH].strip()}…"


def _place(entry: Json) -> Json:
    return {key: entry[key] for key in entry if key in _PLACE} | {
        "message": entry["message"] | {"content": None}
    }


def _decode(entry: Json, name: str) -> list[Message]:
    """An entry's messages. None if it says nothing, or could not be written back from them."""
    body, role = child(entry, "message"), entry.get("type")
    if role not in ("user", "assistant") or body.get("role") != role or entry.get("isMeta"):
        return []
    turn = {"role": role, "content": body.get("content")}
    try:
        chats = anthropic.decode({"messages": [turn]}) if turn["content"] else []
        if not chats or anthropic.encode(chats, strict=True)["messages"] != [turn]:
            return []
    except FormatError:
        return []
    rest = {key: entry[key] for key in entry if key not in _PLACE and key != "message"}
    rows = [
        Message.from_model(chat, key=f"{name}#{index}", created_at=_time(entry))
        for index, chat in enumerate(chats)
    ]
    for row in rows:
        row.extras[NAME] = {}
    rows[0].extras[NAME] = filled(keys=rest, summary=entry.get("isCompactSummary") is True)
    return rows


def _time(entry: Json) -> int:
    with suppress(ValueError, OverflowError):
        return max(0, round(datetime.fromisoformat(string(entry, "timestamp")).timestamp() * 1000))
    return 0


@tells("holds_summary")
def _holds_summary(message: AnyMessage) -> bool:
    return dig(message.extras, NAME, "summary") is True


def row_keys(state: Json) -> list[str]:
    """The keys of the messages that these values of state stand for, and of those they quote."""
    keys = [f"{name}#{index}" for name in state for index in range(state[name].get("rows", 0))]
    return keys + [value["quotes"][1] for value in state.values() if "quotes" in value]


def entries(state: Json, messages: Iterable[Message]) -> Json:
    """A transcript's entries by name, in order, from its state and its messages as they now are.

    An entry whose messages are gone is left out, and what followed it follows its parent.
    """
    rows = {message.key: message for message in messages}
    found: Json = {}
    parents: Json = {}
    for name in sorted(state, key=lambda name: state[name]["number"]):
        value = state[name]
        entry = dict(value["entry"])
        for link in "parentUuid", "logicalParentUuid", "leafUuid":
            if string(entry, link) in parents:
                entry[link] = parents[entry[link]]
        if "quotes" in value:
            key, quoted, is_cut = value["quotes"]
            entry[key] = _quoted(rows[quoted].text, is_cut) if quoted in rows else ""
        if "rows" in value:
            said = [rows[key] for key in row_keys({name: value}) if key in rows]
            if not (turns := anthropic.encode(said)["messages"]):
                parents |= {entry["uuid"]: entry.get("parentUuid")} if string(entry, "uuid") else {}
                continue
            entry |= child(child(said[0].extras, NAME), "keys")
            turn = next((turn for turn in turns if turn["role"] == entry["type"]), turns[0])
            entry["message"] = entry["message"] | {"content": turn["content"]}
        found[name] = entry
    return found


# Redaction


def is_original(message: Message) -> bool:
    """Whether the SDK's forks may hold this message again, under its id and time."""
    return NAME in message.extras and not dig(message.extras, NAME, "copy")


def extras_without(other: Message, message: Message) -> Json:
    """A result's `extras`, less Claude Code's own record of it if that may repeat this call."""
    if NAME in other.extras and other.tool_call_id in {call.id for call in message.tool_calls}:
        noted = child(other.extras, NAME)
        return other.extras | {NAME: {key: noted[key] for key in noted if key != "keys"}}
    return other.extras


def state_without(state: Mapping[str, Any], message: Message, text: str) -> Json:
    """The changes that take a message out of entries that are no messages, and their summaries."""
    arguments = (arguments_object(call.arguments).values() for call in message.tool_calls)
    said = message.text, message.reasoning, *(value for values in arguments for value in values)
    words = {" ".join(each.split()) for each in said if isinstance(each, str) and each.strip()}

    def quotes(value: str) -> bool:
        line = " ".join(value.removesuffix("…").split())
        pairs = (sorted((line, each), key=len) for each in words)
        return line in words or any(len(a) >= _SHORTEST_QUOTE and a in b for a, b in pairs)

    def clean(value: Any, key: str = "") -> Any:
        if key in _PLACE:
            return value
        if isinstance(value, dict):
            return {name: clean(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        return text if isinstance(value, str) and (key == "summary" or quotes(value)) else value

    others = (n for n in state if n.startswith(PREFIX) and dig(state[n], "entry"))
    cleaned = {n: state[n] | {"entry": clean(state[n]["entry"])} for n in others}
    return {n: value for n, value in cleaned.items() if value != state[n] and "rows" not in value}
