import base64
import random
import tracemalloc
import zlib

import pytest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from chatledger.context import estimate_tokens
from chatledger.context.tokens import least_tokens
from chatledger.models import (
    ChatMessage,
    FilePart,
    ImagePart,
    ImageUrlPart,
    OpaquePart,
    TextPart,
    ToolCall,
)
from tests.context.histories import user

PNG = "iVBORw0KGgo" + "A" * 1_000_000


@pytest.mark.parametrize(
    ("text", "least"),
    [("word " * 100, 100), ("漢字" * 100, 400), ("f(x[0]);" * 100, 600), ("😀" * 100, 300)],
)
def test_dense_text_counts_for_more(text, least):
    assert least <= estimate_tokens(user(text)) <= 2 * least


@pytest.mark.parametrize(
    "part",
    [
        ImagePart(data=PNG, mime_type="image/png"),
        ImageUrlPart(url=f"data:image/png;base64,{PNG}"),
        OpaquePart(provider="openai_responses", data={"result": PNG}),
    ],
)
def test_an_image_counts_as_an_image(part):
    assert 1600 < estimate_tokens(ChatMessage(role="user", parts=[part])) < 1620


def test_arguments_and_reasoning_count():
    text = "word " * 100
    message = ChatMessage(
        role="assistant", reasoning_content=text, tool_calls=[ToolCall(arguments=text)]
    )
    assert estimate_tokens(message) > 300


def test_content_that_parts_replace_does_not_count():
    both = ChatMessage(role="user", content="word " * 100, parts=[TextPart(text="hi")])
    assert estimate_tokens(both) == estimate_tokens(user("hi"))


def test_spaced_characters_count_as_a_real_tokenizer_counts_them():
    tokenizer = MistralTokenizer.v3(is_tekken=True).instruct_tokenizer.tokenizer
    for alphabet, gap in (("0123456789", " "), ("0123456789", ", "), ("abcdefgh", " ")):
        text = gap.join(random.Random(1).choices(alphabet, k=500))
        true = len(tokenizer.encode(text, bos=False, eos=False))
        assert 0.98 * true <= estimate_tokens(user(text)) <= 1.1 * true


PAGE = b"<< /Type /Page /Parent 2 0 R >>\n"
LINE = b"BT /F1 9 Tf [(High tide is at six, and lo)-20(w at noon. That is all.)] TJ ET\n"


def stream(content, keys=b"", pack=zlib.compress):
    head = b"1 0 obj\n<< /Filter /FlateDecode " + keys + b" >>\nstream\n"
    return head + pack(content) + b"\nendstream\nendobj\n"


def pdf_tokens(body, mime_type="application/pdf"):
    part = FilePart(data=base64.b64encode(b"%PDF-1.7\n" + body).decode(), mime_type=mime_type)
    tokens = estimate_tokens(ChatMessage(role="user", parts=[part]))
    assert tokens >= least_tokens(0, len(part.data) * 4 // 3)
    return tokens - 4


@pytest.mark.parametrize("pages", [PAGE * 10, stream(PAGE * 10, b"/Type /ObjStm")])
def test_a_pdf_costs_its_pages_and_its_text(pages):
    pages = b"<< /Type /Pages >>" + pages
    scan = stream(random.Random(1).randbytes(500_000), b"/Subtype /Image")
    assert pdf_tokens(pages + scan) == 16_000
    assert pdf_tokens(pages + stream(LINE * 40) * 10) == 16_000 + 400 * 25
    assert pdf_tokens(pages + stream(b"/F1 9 Tf <00410042> Tj"), "") == 16_000 + 2


def test_pages_whose_text_cannot_be_read_count_as_full():
    assert pdf_tokens((PAGE + stream(b"encrypted", pack=bytes)) * 10) == 30_000


def test_a_pdf_whose_pages_cannot_be_counted_goes_by_its_size():
    named = FilePart(media_id="a" * 64, size=300_000, mime_type="application/pdf")
    assert estimate_tokens(ChatMessage(role="user", parts=[named])) == 104_004
    assert pdf_tokens(b"x" * 299_991) == 104_000
    broken = FilePart(data="é", mime_type="application/pdf")
    assert estimate_tokens(ChatMessage(role="user", parts=[broken])) == 3004


def test_a_pdf_that_unpacks_to_gigabytes_is_not_unpacked():
    bombs = stream(b"Tf " + bytes(2**23)) * 500
    tracemalloc.start()
    try:
        assert pdf_tokens(PAGE + bombs) == 3000
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()
