"""How a reply ended and what it cost, through the frameworks."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
from langchain_core.messages import AIMessage
from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage

from chatledger import ChatMessage, Message, Repository, Usage
from chatledger.integrations import langchain, pydantic_ai

COUNTS = {"input_tokens": 90, "output_tokens": 5}
SPENT = Usage(prompt_tokens=90, completion_tokens=5, cache_write_tokens=50, cost=Decimal("0.0012"))
RESPONSE = ai.ModelResponse(
    [ai.TextPart("Six.")],
    timestamp=datetime(2026, 1, 1, 12, tzinfo=UTC),
    finish_reason="length",
    usage=RequestUsage(**COUNTS, cache_write_tokens=50, cost=Decimal("0.0012")),
)
# What release 0.1.0 stored for RESPONSE.
STORED = {
    "role": "assistant",
    "content": "Six.",
    "extras": {
        "pydantic_ai": {
            "fields": [
                {
                    "usage": {"cache_write_tokens": 50, "cost": "0.0012"},
                    "timestamp": "2026-01-01T12:00:00Z",
                    "kind": "response",
                    "finish_reason": "length",
                    "state": "complete",
                }
            ]
        }
    },
    "prompt_tokens": 90,
    "completion_tokens": 5,
    "total_tokens": 95,
    "key": "e090935833ec35b08c9016625f0eeb31-1",
}


def test_pydantic_ai_gives_its_outcome_and_gets_it_back():
    [message] = pydantic_ai.decode([RESPONSE])
    assert (message.finish_reason, message.usage) == ("length", SPENT)
    assert pydantic_ai.encode([message]) == [RESPONSE]
    assert not any(twice in str(message.extras) for twice in ("length", "0.0012", "cache_write"))


@pytest.mark.parametrize("reason", [None, "stop", "tool_call", "error"])
@pytest.mark.parametrize("cost", [None, Decimal(0), Decimal("1e-30"), Decimal(-1)])
def test_an_outcome_that_no_column_can_hold_comes_back_too(reason, cost):
    call = ai.ToolCallPart("weather")
    source = ai.ModelResponse([call], finish_reason=reason, usage=RequestUsage(cost=cost))
    [back] = pydantic_ai.encode(map(Message.from_model, pydantic_ai.decode([source])))
    assert (back, back.usage.cost) == (source, cost)


def test_a_response_that_the_first_release_stored_is_recognised():
    with Repository("sqlite://") as repo:
        repo.upgrade()
        repo.create_session(key="s")
        repo.append("s", Message(**STORED))
        pydantic_ai.save_sync(repo, "s", [RESPONSE])
        assert pydantic_ai.load_sync(repo, "s") == [RESPONSE]


@pytest.mark.parametrize(
    ("metadata", "written"),
    [
        ({"finish_reason": "length", "token_usage": {"cost": 0.0012}}, "cache_creation"),
        ({"finish_reason": "MAX_TOKENS", "cost": 0.0012}, "cache_creation"),
        ({"stop_reason": "max_tokens", "cost": 0.0012}, "ephemeral_5m_input_tokens"),
        ({"incomplete_details": {"reason": "max_output_tokens"}, "cost": 0.0012}, "cache_creation"),
    ],
)
def test_langchain_gives_its_outcome_and_gets_it_back(metadata, written):
    usage = {**COUNTS, "total_tokens": 95, "input_token_details": {written: 50}}
    source = AIMessage("Six.", response_metadata=metadata, usage_metadata=usage)
    [message] = langchain.decode([source])
    assert (message.finish_reason, message.usage) == ("length", SPENT)
    assert langchain.encode([message]) == [source]


@pytest.mark.parametrize("reason", ["", "stop", "length", "tool_calls", "filtered"])
@pytest.mark.parametrize("framework", [langchain, pydantic_ai])
def test_a_reply_from_elsewhere_takes_its_outcome_into_a_framework(framework, reason):
    reply = ChatMessage(role="assistant", content="Six.", finish_reason=reason, usage=SPENT)
    [back] = framework.decode(framework.encode([Message.from_model(reply)]))
    assert (back.finish_reason, back.usage) == (reason, SPENT)


@pytest.mark.parametrize(
    ("framework", "source"),
    [
        (langchain, AIMessage("Six.", usage_metadata={**COUNTS, "total_tokens": 95})),
        (pydantic_ai, ai.ModelResponse([ai.TextPart("Six.")], usage=RequestUsage(**COUNTS))),
    ],
)
def test_the_stores_own_price_does_not_change_a_frameworks_message(framework, source):
    row = Message.from_model(framework.decode([source])[0], cost=Decimal(1))
    assert framework.encode([row]) == [source]
