import base64
import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from chatledger import ChatMessage, FilePart, ImagePart, InvalidInputError, OpaquePart
from chatledger.models.media import attach, detach, references, spell
from chatledger.models.messages import NOTE
from tests.media.samples import b64, photo, picture

DATA = picture()
STANDARD, URL_SAFE = b64(DATA), base64.urlsafe_b64encode(DATA).decode()


def there_and_back(message):
    kept = {}

    def keep(data):
        kept[media_id := hashlib.sha256(data).hexdigest()] = data
        return media_id

    before = message.model_dump_json()
    hollow = detach(message, keep)
    sent = ChatMessage.model_validate_json(hollow.model_dump_json())
    whole = attach(sent, lambda media_id, spelling: spell(kept[media_id], spelling))
    assert whole.model_dump_json() == before == message.model_dump_json()
    return hollow, list(kept.values())


PIECES = [STANDARD, URL_SAFE, STANDARD.rstrip("="), STANDARD[:-3] + "B==", STANDARD[:-3], "=", " é"]
TEXTS = st.lists(st.sampled_from([*PIECES, "data:image/png;base64,"]), max_size=3).map("".join)


@settings(max_examples=60, deadline=None)
@given(TEXTS, TEXTS, TEXTS)
def test_any_spelling_in_any_place_comes_back_exactly(one, two, three):
    parts = [
        FilePart(data=one, url=two, extras={"z": three, "a": [None, one]}),
        OpaquePart(provider="x", data={"b": {"c": two}, "a": three}),
    ]
    there_and_back(ChatMessage(role="tool", content=three, parts=parts, extras={"x": {"y": one}}))


def test_the_note_holds_no_text_of_the_user():
    block = OpaquePart(provider="x", data={"secret": ["secret " + URL_SAFE, STANDARD]})
    hollow, kept = there_and_back(ChatMessage(role="user", parts=[block]))
    assert kept == [DATA]
    assert "secret" not in json.dumps(hollow.parts[0].extras[NOTE])


@pytest.mark.parametrize(
    ("role", "content", "moved"),
    [
        ("tool", json.dumps({"screenshot": STANDARD}), True),
        ("tool", "data:audio/ogg;base64," + b64(DATA[9:]), True),
        ("tool", "x" * 40_000, False),
        ("user", STANDARD, False),
    ],
    ids=["file", "data URL", "long word", "pasted"],
)
def test_only_a_file_in_a_tools_text_is_media(role, content, moved):
    assert bool(there_and_back(ChatMessage(role=role, content=content))[1]) == moved


def test_small_media_stays():
    assert there_and_back(photo(size=12_000))[1] == []


def test_a_part_without_a_reference_dumps_as_it_always_did():
    dumped = ImagePart(data="AA==", mime_type="image/png").model_dump()
    assert list(dumped) == ["extras", "type", "data", "mime_type", "detail"]


@pytest.mark.parametrize("fields", [{"media_id": "../x"}, {"media_id": "0" * 64, "data": "AA=="}])
def test_a_senseless_part_is_refused(fields):
    with pytest.raises(ValidationError):
        FilePart(**fields)


def test_a_damaged_note_is_refused():
    with pytest.raises(InvalidInputError, match=NOTE):
        references(ChatMessage(role="user", extras={NOTE: "hello"}))
    lost = ChatMessage(role="user", extras={NOTE: [["0" * 64, 1, 0, "extras", [7], 0]]})
    with pytest.raises(InvalidInputError, match="gone"):
        attach(lost, lambda *_: "")


def test_sealed_reasoning_is_no_media():
    block = OpaquePart(provider="x", data={"type": "compaction", "encrypted_content": STANDARD})
    assert there_and_back(ChatMessage(role="assistant", parts=[block]))[1] == []
