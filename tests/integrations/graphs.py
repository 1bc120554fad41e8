"""A graph that does all that a checkpointer must follow, and seeded scenarios to run on it."""

import operator
import random
from collections import deque
from dataclasses import dataclass, is_dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, TypedDict

from langchain_core.documents import Document
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    HumanMessage,
    RemoveMessage,
    ToolMessage,
)
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES, _messages_delta_reducer, add_messages
from langgraph.types import Command, Overwrite, Send, interrupt
from pydantic import BaseModel

from tests.integrations.scripts import PNG

CHANNELS = {
    "add_messages": lambda: add_messages,
    "delta": lambda: DeltaChannel(_messages_delta_reducer, snapshot_frequency=7),
    "transcript": lambda: TranscriptChannel(list),
}


class Verdict(AIMessage):
    score: int = 0


@dataclass
class Note:
    about: list
    at: datetime


def said(kind, name, **fields):
    return kind(f"text of {name}", id=name, **fields)


def reply(state):
    usage = {"input_tokens": 3, "output_tokens": 1, "total_tokens": 4}
    return {"messages": [said(AIMessage, state["turn"] + "a", usage_metadata=usage)], "log": [1]}


def use_tool(state):
    turn = state["turn"]
    call = {"id": turn, "name": "find", "args": {"for": ("a", 1)}}
    artifact = [Document("Policy"), deque([b"\x00"])] if state["pick"] % 2 else {"rows": 2}
    result = said(ToolMessage, turn + "r", tool_call_id=turn, artifact=artifact)
    return {"messages": [AIMessage("", id=turn + "c", tool_calls=[call]), result]}


def ask(state):
    first, second = interrupt({"about": state["messages"][-1:]}), interrupt("Sure?")
    return {"messages": [AIMessage(f"{first} {second}", id=state["turn"] + "q")]}


def picked(state):
    return state["messages"][state["pick"] % len(state["messages"])]


def edit(state):
    return {"messages": [picked(state).model_copy(update={"content": "as of " + state["turn"]})]}


def summarise(state):
    summary = said(HumanMessage, state["turn"] + "s")
    return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), summary, *state["messages"][-2:]]}


def take_note(state):
    about = [picked(state), said(AIMessage, state["turn"] + "n")]
    return {"note": Note(about, datetime(2026, 1, 1, tzinfo=UTC)), "log": [{"\0": b"\xff"}]}


def fail(state):
    raise RuntimeError("on purpose")


STEPS = {
    "reply": reply,
    "tool": use_tool,
    "ask": ask,
    "edit": edit,
    "summarise": summarise,
    "note": take_note,
    "remove": lambda state: {"messages": [RemoveMessage(picked(state).id)]},
    "reverse": lambda state: {"messages": Overwrite(state["messages"][::-1])},
    "subclass": lambda state: {"messages": said(Verdict, state["turn"] + "v", score=3)},
}
# Each of these is a list of nodes that run side by side.
PLANS = [[name] for name in [*STEPS, "shared", "private", "fan", "fail"]]
PLANS += [["reply", "tool"], ["tool", "ask"]]


def every_graph(saver, channel="add_messages"):
    reducer = CHANNELS[channel]()
    fields = {"turn": str, "plan": list, "pick": int, "note": Any}
    chat = {"messages": Annotated[list, reducer], **fields}
    inner = StateGraph(TypedDict("Inner", chat)).add_sequence([use_tool, ask])
    inner = inner.add_edge(START, "use_tool").compile()
    aside = StateGraph(TypedDict("Aside", chat)).add_node(use_tool)
    aside = aside.add_edge(START, "use_tool").compile()

    def private(state):
        prompt = said(HumanMessage, state["turn"] + "p")
        answer = aside.invoke({**state, "messages": [prompt]})["messages"][-1]
        return {"messages": [AIMessage(answer.text, id=state["turn"] + "a")]}

    def route(state):
        if state["plan"] == ["fan"]:
            return [Send("reply", {**state, "turn": state["turn"] + end}) for end in "xyz"]
        return state["plan"] or END

    graph = StateGraph(TypedDict("State", {**chat, "log": Annotated[list, operator.add]}))
    for name, node in {**STEPS, "shared": inner, "private": private, "fail": fail}.items():
        graph.add_node(name, node)
    return graph.add_conditional_edges(START, route).compile(checkpointer=saver)


def prompt(chance, name):
    photo = [{"type": "text", "text": name}, {"type": "image", "base64": PNG, "mime_type": "a/b"}]
    spelled = {"role": "user", "content": f"text of {name}", "id": name}
    return chance.choice([said(HumanMessage, name), HumanMessage(photo, id=name), spelled])


def play(graph, seed, steps):
    """Runs a scenario, and after each step gives its outcome and the thread's state."""
    chance, thread = random.Random(seed), {"configurable": {"thread_id": f"seed {seed}"}}
    for number in range(steps):
        config, turn = thread, f"t{number}"
        if number and chance.random() < 0.25:
            config = chance.choice(list(graph.get_state_history(thread))).config
        state, luck = graph.get_state(config), chance.random()
        given = {"turn": turn, "plan": chance.choice(PLANS), "pick": chance.randrange(100)}
        given["messages"] = [prompt(chance, turn)]
        durability = chance.choice(["async", "async", "sync", "exit"])
        try:
            if state.interrupts and luck < 0.8:
                outcome = graph.invoke(Command(resume=turn), config, durability=durability)
            elif state.values.get("messages") and luck < 0.2:
                target = chance.choice(state.values["messages"]).id
                update = chance.choice([RemoveMessage(target), AIMessage(turn, id=target)])
                outcome = bool(graph.update_state(config, {"messages": [update]}, as_node="reply"))
            elif state.next and luck < 0.5:
                outcome = graph.invoke(None, config, durability=durability)
            else:
                outcome = graph.invoke(given, config, durability=durability)
        except RuntimeError as error:
            outcome = str(error).splitlines()[0]
        yield thread, portable(outcome), graph.get_state(thread)


def portable(value):
    """A result or a snapshot without the ids and times that differ from run to run."""
    if hasattr(value, "tasks"):
        tasks = [(t.name, t.result, t.interrupts, t.error, t.state) for t in value.tasks]
        return portable([value.values, value.next, value.metadata["step"], tasks])
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items() if key != "configurable"}
    if isinstance(value, list | tuple):
        return [portable(item) for item in value]
    return portable(value.value) if is_dataclass(value) and hasattr(value, "id") else value


class Stamp(BaseModel):
    by: str


class Case(BaseModel):
    reply: AIMessage
    by_name: dict[str, AIMessage]
    pair: tuple[HumanMessage, AIMessage]
    stamp: Stamp


@dataclass
class Held:
    message: Any


class Hoard(MessagesState):
    case: Case
    held: Held
    queue: deque


def hoarding_graph(saver):
    """Streams a reply about 4111, puts it into every kind of container, and then revises it."""

    def stream(state):
        call = {"id": "call", "name": "pay", "args": '{"card":"4111"}', "index": 0}
        return {"messages": [AIMessageChunk("Card 4111", id="reply", tool_call_chunks=[call])]}

    def hoard(state):
        *_, asked, reply = state["messages"]
        case = Case(reply=reply, by_name={"a": reply}, pair=(asked, reply), stamp=Stamp(by="Ann"))
        found = ToolMessage("Paid", tool_call_id="call", id="result", artifact=deque([reply]))
        update = {"case": case, "held": Held(reply), "queue": deque([reply]), "messages": [found]}
        return Command(update=update, goto=Send("revise", reply.tool_calls))

    def revise(calls):
        return {"messages": [Verdict("Paid by 4111", id="reply", score=4111, tool_calls=calls)]}

    graph = StateGraph(Hoard).add_sequence([stream, hoard]).add_node(revise)
    return graph.add_edge(START, "stream").compile(checkpointer=saver)


def run_hoarding_graph(saver):
    """What `hoarded-0.2.0.jsonl` is a backup of."""
    asked = {"role": "user", "content": "Pay", "id": "asked", "pin": "PIN 4921"}
    hoarding_graph(saver).invoke({"messages": [asked]}, {"configurable": {"thread_id": "s"}})
