"""A deepagents team with scripted models: two sub-agents side by side, and an edited approval."""

from itertools import count
from typing import Any

from deepagents import create_deep_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.types import Command

TOKENS = {"lead": 1000, "researcher": 100, "mailer": 10}  # Of each call to a model.
EDIT = {"type": "edit", "edited_action": {"name": "send", "args": {"to": "legal"}}}
_BYTES = 500


class _Scripted(BaseChatModel):
    """Answers a prompt with its calls, and their results with text."""

    agent: str
    calls: list[tuple[str, dict[str, str]]]
    texts: Any
    numbers: Any

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **options: Any) -> Any:
        return self

    def _generate(self, messages: Any, *given: Any, **options: Any) -> ChatResult:
        tokens, number = TOKENS[self.agent], next(self.numbers)
        usage = {"input_tokens": tokens - 1, "output_tokens": 1, "total_tokens": tokens}
        calls = [
            {"id": f"{self.agent}-{number}-{place}", "name": name, "args": arguments}
            for place, (name, arguments) in enumerate(self.calls)
            if messages[-1].type == "human"
        ]
        text = "" if calls else f"The {self.agent} says: {self.texts()}"
        reply = AIMessage(text, tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def team(saver: Any, prose: str = "") -> Any:
    starts = count(0, _BYTES)

    def text() -> str:
        return prose[(start := next(starts) % (len(prose) + 1)) : start + _BYTES]

    def model(agent: str, *calls: tuple[str, dict[str, str]]) -> _Scripted:
        return _Scripted(agent=agent, calls=list(calls), texts=text, numbers=count())

    def find(topic: str) -> str:
        """Look a topic up."""
        return f"Found {topic}. {text()}"

    def send(to: str) -> str:
        """Send the report."""
        return f"Sent to {to}."

    helpers: list[Any] = [
        {
            "name": "researcher",
            "tools": [find],
            "model": model("researcher", ("find", {"topic": "tides"})),
        },
        {
            "name": "mailer",
            "tools": [send],
            "model": model("mailer", ("send", {"to": "all"})),
            "interrupt_on": {"send": True},
        },
    ]
    tasks = [
        ("task", {"subagent_type": each["name"], "description": f"Brief for the {each['name']}"})
        for each in helpers
    ]
    helpers = [each | {"description": "Helps.", "system_prompt": "Help."} for each in helpers]
    return create_deep_agent(
        model("lead", *tasks), subagents=helpers, checkpointer=saver, name="lead"
    )


def play_turn(agent: Any, thread: str, turn: int) -> None:
    config = {"configurable": {"thread_id": thread}}
    agent.invoke({"messages": [{"role": "user", "content": f"Question {turn}"}]}, config)
    agent.invoke(Command(resume={"decisions": [EDIT]}), config)
