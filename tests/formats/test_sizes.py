"""A request that its provider would refuse for its size is reported, and left as it is."""

import pytest

from chatledger import ChatLedgerWarning, ChatMessage, FormatError, ImagePart, formats
from chatledger.formats import anthropic
from tests.context.histories import calls, result, user
from tests.formats.rules import FORMATS

MB = 2**20


def photo(megabytes, extra=0):
    return [ImagePart(data="/9j/".ljust(megabytes * MB + extra, "A"), mime_type="image/jpeg")]


def test_an_image_beyond_anthropics_limit_is_reported_wherever_it_is():
    anthropic.encode([ChatMessage(role="user", parts=photo(10))], strict=True)
    history = [user(), calls("a"), result("a", parts=photo(10, extra=4))]
    with pytest.raises(FormatError, match=r"messages\[2\].* an image of more than 10 MB"):
        anthropic.encode(history, strict=True)


def test_photos_that_each_fit_can_make_too_large_a_request():
    history = [ChatMessage(role="user", parts=photo(4))] * 8
    anthropic.encode(history[:7], strict=True)
    with pytest.warns(ChatLedgerWarning, match="a request of more than 32 MB.*max_bytes"):
        assert len(anthropic.encode(history)["messages"]) == 8


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_measures_its_request_in_bytes(name, limit):
    limit(request_megabyte=100)
    codec, most = getattr(formats, name), {"anthropic": 32, "gemini": 100}.get(name, 512)
    codec.encode([user("a" * most * 50)], strict=True)
    with pytest.raises(FormatError, match=f"a request of more than {most} MB"):
        codec.encode([user("é" * most * 50)], strict=True)


@pytest.mark.parametrize("name", FORMATS)
def test_media_that_was_not_loaded_is_refused(name):
    named = ChatMessage(role="user", parts=[ImagePart(media_id="a" * 64, mime_type="image/png")])
    with pytest.raises(FormatError, match=r"messages\[0\].*load_media=True"):
        getattr(formats, name).encode([named])
