"""Both round trips, and the reader's errors, over seeded random files and sessions."""

import copy
import json
from random import Random

import pytest

from chatledger.errors import FormatError
from chatledger.models import Session
from chatledger.transfer.history_format import decode, encode
from chatledger.transfer.sources import parse
from tests.history_samples import (
    TEXTS,
    VALUES,
    essence,
    example,
    random_file,
    random_messages,
    without_created,
)

pytestmark = pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")
SEEDS = range(300)


def saved(messages, session=None, **options):
    file = encode(session or Session(), messages, created=1, **options)
    document = parse(file.to_json().encode(), "f")
    assert document == file.model_dump()
    return document


def saved_again(document):
    session, messages = decode(document, "f")
    return saved(messages, session)


def places(value):
    """Every container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_any_file_comes_back_exactly():
    for seed in SEEDS:
        document = random_file(Random(seed))
        assert without_created(saved_again(document)) == without_created(document), seed


def test_any_session_comes_back_exactly():
    for seed in SEEDS:
        messages = random_messages(Random(seed))
        document = saved(messages)
        assert essence(decode(document, "f")[1]) == essence(messages), seed
        assert saved_again(document) == document, seed


def test_imports_that_were_joined_continued_edited_and_thinned_come_back_exactly():
    for seed in SEEDS:
        rng = Random(seed)
        session, messages = decode(random_file(rng), "f")
        messages += random_messages(rng, 3) + decode(random_file(rng), "f")[1]
        messages = [message for message in messages if rng.random() < 0.8]
        for message in rng.sample(messages, len(messages) // 3):
            name = rng.choice(["created_at", "prompt_tokens", "completion_tokens", "compacted_at"])
            setattr(message, name, 5000)
        document = saved(messages, session)
        assert essence(decode(document, "f")[1]) == essence(messages), seed
        assert saved_again(document) == document, seed


def test_an_export_with_a_turn_removed_by_hand_comes_back_exactly():
    for seed in SEEDS:
        rng = Random(seed)
        messages = random_messages(rng, 16)
        for message in messages:
            message.extras = {}
        document = saved(messages)
        if document["messages"]:
            del document["messages"][rng.randrange(len(document["messages"]))]
            assert saved_again(document) == document, seed


def test_any_hand_edit_of_content_is_the_imported_text():
    for seed in SEEDS:
        rng = Random(seed)
        document = saved(random_messages(rng, 16))
        sides = [turn[side] for turn in document["messages"] for side in ("message", "response")]
        for side in sides:
            side["content"] = rng.choice([*TEXTS, "a\nb\nc\nd\ne\nf"])
            if "tool_calls" in side.get("chatledger", {}):  # A call without words is no answer.
                side["content"] += "."
        turns = saved_again(document)["messages"]
        texts = [turn[side]["content"] for turn in turns for side in ("message", "response")]
        assert texts == [side["content"] for side in sides], seed


def test_a_plain_file_has_all_documented_fields_and_no_other():
    sample = example()
    for seed in SEEDS:
        rng = Random(seed)
        session, messages = decode(random_file(rng), "f")
        document = saved(messages + random_messages(rng), session, plain=True)
        turns = document["messages"]
        assert list(document) == list(sample), seed
        assert document["messageCount"] == len(turns), seed
        assert len({turn["message"]["id"] for turn in turns}) == len(turns), seed
        assert all(holder[key] is not None for holder, key in places(document)), seed
        for turn in turns:
            shape = {side: list(fields) for side, fields in turn.items()}
            assert shape == {side: list(fields) for side, fields in sample["messages"][0].items()}
            assert turn["response"]["messageId"] == turn["message"]["id"], seed


def test_a_damaged_value_is_refused_or_read_into_a_session_that_round_trips():
    deep = json.loads("[" * 300 + "]" * 300)
    junk = [*VALUES, float("nan"), 10**4100, "\ud800", {"\ud800": 1}, {1: 2}, b"x", deep]
    outcomes = set()
    for seed in range(1000):
        rng = Random(seed)
        session, messages = decode(random_file(rng), "f")
        document = saved(messages + random_messages(rng, 5), session)
        holder, key = rng.choice(list(places(document)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(junk))
        try:
            session, messages = decode(document, "f")
        except FormatError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert essence(decode(saved(messages, session), "f")[1]) == essence(messages), seed
    assert outcomes == {"refused", "read"}


def test_damaged_bytes_are_refused_or_read():
    outcomes = set()
    for seed in range(1000):
        rng = Random(seed)
        data = bytearray(json.dumps(example()).encode(rng.choice(["utf-8", "utf-16", "utf-32"])))
        start = rng.randrange(len(data))
        data[start : start + rng.choice([0, 1, 4, 10**6])] = rng.randbytes(rng.randrange(3))
        try:
            decode(parse(bytes(data), "f"), "f")
            outcomes.add("read")
        except FormatError:
            outcomes.add("refused")
    assert outcomes == {"refused", "read"}
