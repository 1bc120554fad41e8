"""A window that always fits, and is read at about its own size."""

import base64
import json
import random
import uuid

import pytest
from sqlalchemy.engine.cursor import CursorFetchStrategy

from chatledger import (
    ChatMessage,
    ImagePart,
    LimitError,
    OpaquePart,
    Repository,
    TextPart,
    ToolCall,
    estimate_tokens,
    formats,
)
from chatledger.context.trimming import CUT, shortened
from chatledger.formats import anthropic
from chatledger.store.context import HOLE
from tests.context.histories import (
    calls,
    reply,
    result,
    system,
    texts,
    thinkers,
    thoughtful,
    turns,
    user,
)
from tests.contract.helpers import chat
from tests.formats.rules import FORMATS, check
from tests.sealed import IS_ON, only_plain

PHOTO = 400_000  # Characters of base64.
CONSTANT = 300_000
NOTE = "[An image was left out.]"


def image(seed):
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n\0" + random.Random(seed).randbytes(299_991))
    return ImagePart(data=data.decode(), mime_type="image/png")


def photos(count, answer=reply):
    asked = (
        ChatMessage(role="user", parts=[TextPart(text=f"q{n}\0"), image(n)]) for n in range(count)
    )
    return [message for n, photo in enumerate(asked) for message in (photo, answer(f"a{n}"))]


def images(messages):
    return [part for message in messages for part in message.parts if part.type == "image"]


def kinds(context):
    return [repair.kind for repair in context.repairs]


@pytest.fixture(params=[None, "database"], ids=["inline", "by reference"])
def store(request, url):
    with Repository(url, media=request.param) as root:
        yield root.for_owner(uuid.uuid4().hex)


@pytest.fixture
def plain(url):
    with Repository(url) as root:
        yield root.for_owner(uuid.uuid4().hex)


@pytest.fixture
def read(monkeypatch):
    """The length of each text and blob that the database has returned."""
    lengths = []

    def counted(fetch, as_rows):
        def counting(*args, **options):
            found = fetch(*args, **options)
            values = (value for row in as_rows(found) for value in row)
            lengths.extend(len(v) for v in values if isinstance(v, str | bytes | memoryview))
            return found

        return counting

    for name in ("fetchall", "fetchmany", "fetchone"):
        as_rows = (lambda row: [row or ()]) if name == "fetchone" else (lambda rows: rows or ())
        fetch = getattr(CursorFetchStrategy, name)
        monkeypatch.setattr(CursorFetchStrategy, name, counted(fetch, as_rows))
    return lengths


def measured(repo, read, **options):
    read.clear()
    context = repo.get_context("chat", **options)
    returned = sum(len(message.model_dump_json()) for message in context.messages)
    assert returned / 8 < sum(read) <= 2 * returned + CONSTANT
    assert HOLE not in repr(context)
    return context


@pytest.mark.parametrize("count", [3, 20])
def test_only_the_photos_that_are_sent_are_read(store, read, count):
    history = [system(), *photos(count), user("last")]
    chat(store, *history)
    assert texts(measured(store, read, max_tokens=100)) == ["rules", "last"]
    assert measured(store, read, max_tokens=3400).messages == [history[0], *history[-5:]]
    assert measured(store, read, max_messages=4).messages == [history[0], *history[-3:]]
    context = measured(store, read, keep_media=2)
    assert images(context.messages) == [image(count - 1)]
    assert texts(context)[1:-3:2] == [f"q{n}\0\n{NOTE}" for n in range(count - 1)]
    assert kinds(context) == ["replaced_media"] * (count - 1)
    assert store.get_context("chat").messages == history


def test_a_counter_of_the_hosts_reads_one_photo_too_many_at_most(plain, read):
    chat(plain, *photos(10), user("last"))
    context = plain.get_context("chat", max_tokens=100, count_tokens=lambda m: estimate_tokens(m))
    assert (texts(context), sum(read) < PHOTO + CONSTANT) == (["last"], True)


def test_many_long_texts_are_read_only_as_far_as_they_fit(plain, read):
    history = [m for n in range(150) for m in (user(f"q{n}"), reply("some words " * 1200))]
    chat(plain, *history)
    context = measured(plain, read, max_tokens=32_000)
    assert context.messages == history[-len(context.messages) :]
    assert 32_000 - context.tokens < sum(map(estimate_tokens, history[:2]))


@pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")
def test_max_bytes_replaces_the_oldest_media_and_bounds_every_request(store, read):
    chat(store, system(), *photos(6))
    context = measured(store, read, max_bytes=PHOTO * 5 // 2)
    assert (images(context.messages), context.left_out) == ([image(4), image(5)], [])
    for name in FORMATS:
        payload = getattr(formats, name).encode(context.messages)
        check(name, payload)
        assert len(json.dumps(payload)) <= PHOTO * 5 // 2
    with pytest.raises(LimitError, match=r"max_bytes=40\d{4}"):
        store.get_context("chat", max_bytes=PHOTO // 2)
    assert not images(store.get_context("chat", max_bytes=PHOTO // 2, keep_media=0).messages)


def test_max_bytes_cuts_turns_once_there_is_no_media_left(plain):
    chat(plain, *[user("é" * 500), reply()] * 40)
    context = plain.get_context("chat", max_bytes=10_000)
    payload = json.dumps(anthropic.encode(context.messages), ensure_ascii=False).encode()
    assert (5000 < len(payload) <= 10_000, len(context.left_out)) == (True, 1)


def test_an_old_message_keeps_its_blocks_when_it_loses_its_media(store):
    block = OpaquePart(provider="anthropic", data={"type": "x", "source": {"data": "QUJD" * 9000}})
    chat(store, ChatMessage(role="user", parts=[image(0), block]), reply(), user())
    assert store.get_context("chat", keep_media=1).messages[0].parts == [TextPart(text=NOTE), block]


def test_with_a_step_media_goes_a_few_turns_at_a_time(plain):
    small = ChatMessage(role="user", parts=[ImagePart(data="QUJD", mime_type="image/png")])
    chat(plain, *[small, reply()] * 6)
    kept = []
    for _ in range(6):
        plain.append("chat", small, reply())
        kept.append(len(images(plain.get_context("chat", keep_media=4, step=6).messages)))
    assert kept == [4, 2, 3, 4, 2, 3]


def test_thinking_goes_with_the_media_that_it_was_signed_over(plain):
    chat(plain, *photos(3, thoughtful))
    assert thinkers(plain.get_context("chat", keep_media=3)) == ["a0", "a1", "a2"]
    assert thinkers(plain.get_context("chat", keep_media=2)) == ["a2"]
    assert thinkers(plain.get_context("chat", max_bytes=PHOTO * 5 // 2)) == []


@pytest.mark.parametrize("filler", ["row 17, ", "潮\0", HOLE], ids=["ascii", "escaped", "marker"])
def test_a_huge_result_keeps_its_start_and_end(plain, read, filler):
    huge = result("a", "START" + filler * (1_100_000 // len(filler)) + "END")
    stored = chat(plain, user(), calls("a"), huge, thoughtful(), user(), calls("b"), result("b"))
    options = {"max_tokens": 8000, "max_result_tokens": 1000}
    context = (
        plain.get_context("chat", **options)
        if filler == HOLE or IS_ON
        else measured(plain, read, **options)
    )
    sent = context.messages[2]
    assert sent == shortened(huge, 1000, estimate_tokens)
    assert (sent.text[:5], CUT in sent.text, sent.text[-3:]) == ("START", True, "END")
    assert 900 < estimate_tokens(sent) <= 1000
    assert (kinds(context), thinkers(context)) == (["shortened_result"], ["answer"])
    assert plain.list_messages("chat") == stored


def test_a_huge_result_that_is_cut_is_not_read(plain, read):
    chat(plain, user(), calls("a"), result("a", "x" * 1_100_000), reply(), *turns(2))
    assert texts(measured(plain, read, max_tokens=8000)) == ["q0", "a0", "q1", "a1"]


def test_a_results_image_stays_if_it_fits(plain):
    chat(plain, user(), calls("a"), result("a", "shot", parts=[image(0)]))
    assert images(plain.get_context("chat", max_result_tokens=2000).messages) == [image(0)]
    assert texts(plain.get_context("chat", max_result_tokens=100))[-1] == f"shot\n{NOTE}"


@pytest.mark.parametrize(
    "option", [{"max_result_tokens": 3000}, {"max_bytes": 10**6}, {"keep_media": 1}]
)
def test_only_a_prompt_can_be_too_large(plain, option):
    chat(plain, user(), calls(*"abcde"), *(result(name, "x" * 200_000) for name in "abcde"))
    with pytest.raises(LimitError):
        plain.get_context("chat", max_tokens=4000)
    context = plain.get_context("chat", max_tokens=4000, **option)
    assert (2000 < context.tokens <= 4000, kinds(context)) == (True, ["shortened_result"] * 5)

    writing = ToolCall(id="f", name="write", arguments=json.dumps({"text": "x" * 200_000}))
    plain.append("chat", ChatMessage(role="assistant", tool_calls=[writing]), result("f"))
    context = plain.get_context("chat", max_tokens=4000, **option)
    [gap] = context.left_out
    assert (texts(context), len(plain.list_messages("chat", **vars(gap)))) == (["question"], 8)

    plain.append("chat", user("x" * 200_000))
    with pytest.raises(LimitError, match="max_tokens=75004 "):
        plain.get_context("chat", max_tokens=4000, **option)


def test_a_reply_in_progress_is_in_the_context(plain):
    chat(plain, user())
    with plain.stream_message("chat", save_interval=0) as stream:
        stream.add_text("So far")
        for options in ({}, {"max_tokens": 100}):
            assert texts(plain.get_context("chat", **options)) == ["question", "So far"]


def test_a_servers_summary_is_found_however_far_back_it_is(plain):
    block = {"type": "compaction", "content": "Tides. " * 3000}
    summary = anthropic.decode_response({"content": [block, {"type": "text", "text": "Six."}]})
    chat(plain, system(), *turns(2), user(), *summary, *turns(100))
    context = plain.get_context("chat", max_messages=4)
    assert texts(context) == ["rules", "", "q99", "a99"]
    assert context.messages[1].parts[0].data == block


def summarised(repo, **options):
    """Applies plans until none is left, and gives what the summariser was shown."""
    shown = []
    while plan := repo.plan_compaction("chat", **options):
        assert sum(map(estimate_tokens, plan.messages)) <= options["max_tokens"]
        check("openai_chat", formats.openai_chat.encode(plan.messages))
        shown.append([message.text for message in plan.messages if message.text != "summary"])
        repo.apply_compaction(plan, "summary")
    return shown


@pytest.mark.parametrize("count", [30, 300])
def test_plans_follow_each_other_until_all_is_summarised(plain, count):
    history = turns(count)
    chat(plain, system(), *history)
    shown = summarised(plain, max_tokens=count * 3)
    assert [text for batch in shown for text in batch] == [m.text for m in history[:-2]]
    assert (len(shown) > 3, all(batch[0][0] == "q" for batch in shown)) == (True, True)
    assert texts(plain.get_context("chat")) == ["rules", "summary", *(m.text for m in history[-2:])]


@only_plain
def test_a_plan_reads_no_further_than_it_must(plain, read):
    chat(plain, *[user("q" * 1000), reply()] * 2000)
    read.clear()
    assert len(plain.plan_compaction("chat", max_tokens=1000).messages) == 4
    assert sum(read) < 400_000


def test_a_plan_does_not_part_a_call_from_a_result_far_ahead(plain):
    chat(plain, user(), calls("a"), *turns(300), result("a", "late"), *turns(1))
    assert "late" in summarised(plain, max_tokens=20_000)[0]


def test_what_is_too_large_for_the_summariser_is_shortened_for_it(plain):
    huge = "START" + "x" * 1_100_000 + "END"
    chat(plain, user(huge), calls("a"), result("a", huge), reply(), *photos(1), user("last"))
    shown = [text for batch in summarised(plain, max_tokens=1000) for text in batch]
    assert [(text[:5], text[-3:]) for text in shown if CUT in text] == [("START", "END")] * 2
    assert f"q0\0\n{NOTE}" in shown
    assert texts(plain.get_context("chat")) == ["summary", "last"]
