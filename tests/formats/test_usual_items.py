"""The short cut of `openai_responses.encode` gives what the long way gives, byte for byte."""

import json
import random
from copy import deepcopy

import pytest

from chatledger.formats import openai_responses
from chatledger.formats import openai_responses as payloads
from chatledger.formats.responses_items import usual_items
from chatledger.formats.shared.notes import NOTES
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


def check(messages, monkeypatch):
    """Whether the short cut was taken."""
    if (items := usual_items(messages)) is not None:
        with monkeypatch.context() as patch:
            patch.setattr(payloads, "usual_items", lambda messages: None)
            long_way = openai_responses.encode(messages, strict=True)
        assert json.dumps({"input": items}) == json.dumps(long_way)
    return items is not None


def test_an_agents_usual_history_takes_it(monkeypatch):
    assert check(USUAL, monkeypatch)


@pytest.mark.parametrize("name", REQUESTS["openai_responses"])
def test_any_start_of_a_sample(name, monkeypatch):
    messages = openai_responses.decode(REQUESTS["openai_responses"][name])
    for end in range(len(messages) + 1):
        check(messages[:end], monkeypatch)


def test_any_message_out_of_place(monkeypatch):
    dice = random.Random(0)
    histories = [dice.choices(USUAL, k=dice.randrange(5)) for _ in range(2000)]
    assert 200 < sum(check(history, monkeypatch) for history in histories) < 1800


def test_any_note_added_or_taken_away(monkeypatch):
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
                        check(history, monkeypatch)
                    del notes[name]
                    check(history, monkeypatch)
                    notes.clear()
                    notes.update(before)
