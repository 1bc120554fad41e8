"""Two models that stream Chat Completions chunks: a real one, and one that needs no key."""

import asyncio
import json
import os
import re
import uuid
from collections.abc import AsyncGenerator
from typing import Any

Json = dict[str, Any]


class OpenAIModel:
    """Any OpenAI-compatible server, named by OPENAI_BASE_URL."""

    def __init__(self) -> None:
        from openai import AsyncOpenAI

        self.name = os.environ.get("OPENAI_MODEL", "gpt-5.4-nano")
        self.client = AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY", "none"))

    async def stream(self, **request: Any) -> AsyncGenerator[object]:
        async with await self.client.chat.completions.create(
            model=self.name, stream=True, stream_options={"include_usage": True}, **request
        ) as chunks:
            async for chunk in chunks:
                yield chunk


class ScriptedModel:
    """Repeats what it is told, books when asked to, and counts a word as a token."""

    name = "scripted"

    async def stream(self, **request: Any) -> AsyncGenerator[object]:
        last = request["messages"][-1]
        parts = last["content"]
        parts = [{"text": parts}] if isinstance(parts, str) else parts
        said = " ".join(part.get("text", "[a photo]") for part in parts)
        deltas: list[Json]
        if last["role"] == "user" and "tools" in request and re.search(r"(?i)\bbook\b", said):
            function = {"name": "book_train", "arguments": json.dumps({"wish": said})}
            call = {"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": function}
            deltas, reason = [{"content": "I can book that."}, {"tool_calls": [call]}], "tool_calls"
        else:
            text = said if last["role"] == "tool" else f"You said: {said}"
            deltas, reason = [{"content": word} for word in re.findall(r"\S+\s*", text)], "stop"
        for delta in deltas:
            await asyncio.sleep(0.02)
            yield {"choices": [{"index": 0, "delta": delta}]}
        usage = {"prompt_tokens": len(said.split()), "completion_tokens": len(deltas)}
        yield {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage}


Model = OpenAIModel | ScriptedModel
