"""A scripted model for ADK, and one turn with a tool call."""

from contextlib import suppress

from google.adk import Agent, Runner
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.models import BaseLlm, LlmResponse
from google.genai.types import UserContent
from pydantic import Field

from chatledger.integrations.adk import ChatLedgerSessionService
from tests.integrations.scripts import weather


class ScriptedLlm(BaseLlm):
    replies: list
    seen: list = Field(default_factory=list)

    async def generate_content_async(self, request, stream=False):
        self.seen.append([content.model_dump(exclude_none=True) for content in request.contents])
        yield LlmResponse(
            content={"role": "model", "parts": [self.replies.pop(0)]},
            usage_metadata={"prompt_token_count": 10, "candidates_token_count": 2},
            model_version="scripted",
            finish_reason="STOP",
        )


def adk_runner(service, *cities, **options):
    replies = []
    for city in cities:
        call = {"id": f"call_{city}", "name": "weather", "args": {"city": city}}
        replies += [{"function_call": call}, {"text": f"Wet in {city}"}]
    model = ScriptedLlm(model="scripted", replies=replies)
    agent = Agent(name="bot", model=model, tools=[weather], **options)
    runner = Runner(app_name="bot", agent=agent, session_service=service, auto_create_session=True)
    return runner, model


async def says(runner, text):
    events = runner.run_async(user_id="ann", session_id="s", new_message=UserContent(text))
    return [event async for event in events]


async def adk_turn(repository, city):
    service = ChatLedgerSessionService(repository)
    with suppress(SessionNotFoundError):
        await service.adopt_session(app_name="bot", user_id="ann", session_id="s")
    runner, model = adk_runner(service, city)
    await says(runner, f"How is {city}?")
    return [repr(part) for content in model.seen[-1] for part in content["parts"]]
