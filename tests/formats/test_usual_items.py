"""The short cut of `openai_responses.encode` gives what the long way gives, byte for byte."""

import json
import random
from copy import deepcopy

import pytest

from chatledger.formats import openai_responses
from chatledger.formats.responses_items import usual_items
from chatledger.formats.shared.notes import NOTES
from chatledger.models import ChatMessage, TextPart
from tests.formats.samples import REQUESTS

DONE = {"id": "x", "status": "completed"}
BLOCK = {"type": "output_text", "text": "Hi", "annotations": []}
ASK = {"role": "user", "content": "Hi"}
THINK = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "sealed"}
SAY = {"type": "message", "role": "assistant", "content": [BLOCK], **DONE}
SAY_MORE = SAY | {"content": [BLOCK | {"logprobs": []}], "phase": None}
CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}", **DONE}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "Rain"}
ROUNDS = [[SAY], [THINK, SAY_MORE], [THINK, CALL, CALL, RESULT, RESULT], [SAY, CALL, RESULT]]
USUAL = openai_responses.decode({"input": [item for each in ROUNDS for item in (ASK, *each)]})
UNUSUAL = ChatMessage(role="user", parts=[TextPart(text="This takes the long way.")])


def check(messages):
    """Whether the short cut was taken."""
    if (items := usual_items(messages)) is not None:
        assert usual_items([UNUSUAL, *messages]) is None
        long_way = openai_responses.encode([UNUSUAL, *messages], strict=True)["input"][1:]
        assert json.dumps(items) == json.dumps(long_way)
    return items is not None


def test_an_agents_usual_history_takes_it():
    assert check(USUAL)


@pytest.mark.parametrize("name", REQUESTS["openai_responses"])
def test_any_start_of_a_sample(name):
    messages = openai_responses.decode(REQUESTS["openai_responses"][name])
    for end in range(len(messages) + 1):
        check(messages[:end])


def test_any_message_out_of_place():
    dice = random.Random(0)
    histories = [dice.choices(USUAL, k=dice.randrange(5)) for _ in range(2000)]
    assert 200 < sum(check(history) for history in histories) < 1800


def test_any_note_added_or_taken_away():
    for index in range(len(USUAL)):
        history = deepcopy(USUAL)
        message = history[index]
        for piece in (message, *message.parts, *message.tool_calls):
            noted = piece.extras.setdefault("openai_responses", {})
            for notes in (noted, *noted.get("blocks", [])):
                before = dict(notes)
                for name in NOTES:
                    for value in (True, False, "other", {}, {"caller": {"type": "program"}}):
                        notes[name] = value
                        check(history)
                    del notes[name]
                    check(history)
                    notes.clear()
                    notes.update(before)
