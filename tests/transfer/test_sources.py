"""What the replies in a data export cite."""

import pytest
from markdown_it import MarkdownIt

from chatledger import ChatMessage, Source
from tests.transfer.samples import array, chatgpt, claude, exported, node, open_webui, said

URL = "https://harbour.example/tides"
PAGE = {"title": "Tides", "url": URL}


def mark(*pieces):
    return "\ue200" + "\ue202".join(pieces) + "\ue201"


def cites(text, *pages):
    return {"matched_text": text, "type": "grouped_webpages", "items": list(pages), "alt": "(link)"}


def reply(repo, record):
    [entry] = repo.import_file(array(record)).imported
    return repo.list_messages(entry.session_id)[-1]


def chatgpts(repo, *parts, role="assistant", **metadata):
    chat = chatgpt("ab")
    chat["mapping"]["b"] = node("a", role, {"parts": list(parts)}, metadata=metadata)
    return reply(repo, chat)


def cited(message):
    return [(s.title, s.span and message.text[slice(*s.span)]) for s in message.sources]


def test_chatgpts_marks_become_sources_of_the_words_ahead_of_them(local):
    first, second, third = (mark("cite", f"turn0search{n}") for n in range(3))
    references = [
        cites(first, PAGE | {"supporting_websites": [{"title": "Moon", "url": f"{URL}/moon"}]}),
        cites(second, {"title": "Wind", "url": f"{URL}/wind"}),
        {"matched_text": third, "type": "file", "name": "chart.pdf"},
        {"matched_text": " ", "sources": [PAGE, {"title": "More", "url": f"{URL}/more"}]},
    ]
    parts = f"🌊 Today:\nAt six. {first} Calm. {second}", f"\ue203Deep.\ue204 {third}"
    message = chatgpts(local, *parts, content_references=references)
    assert message.text == "🌊 Today:\nAt six. Calm.\nDeep."
    assert cited(message) == [
        ("Tides", "At six."),
        ("Moon", "At six."),
        ("Wind", " Calm."),
        ("chart.pdf", "Deep."),
        ("More", None),
    ]
    assert local.update_message("chatgpt:c1", message.message_id, content="No").sources == []


def test_chatgpts_older_marks_become_sources_too(local):
    citation = {"start_ix": 6, "end_ix": 16, "metadata": PAGE}
    message = chatgpts(local, "At six【6†source】. 【Note】", citations=[citation])
    assert (message.text, cited(message)) == ("At six. 【Note】", [("Tides", "At six")])


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (mark("entity", '["city","Oslo","Norway"]'), "See Oslo."),
        (mark("url", "the harbour", "turn0search1"), "See the harbour."),
        (mark("cite", "turn0search1"), "See."),
        ("\ue200\ue201 \ue203", "See \ue200\ue201 \ue203."),
    ],
)
def test_a_mark_leaves_the_words_that_it_showed(local, given, shown):
    assert chatgpts(local, f"See {given}.").text == shown


def test_a_users_text_keeps_its_marks(local):
    text = f"What is {mark('cite', 'turn0search1')}?"
    assert chatgpts(local, text, role="user").text == text


def test_claudes_citations_count_from_the_start_of_their_block(local):
    citation = {"start_index": 3, "end_index": 6, "details": {"url": URL}}
    blocks = [
        {"type": "text", "text": "Well."},
        {"type": "text", "text": "At six", "citations": [citation]},
    ]
    message = reply(local, claude(said("1", "assistant", "", content=blocks)))
    assert (message.sources[0].url, cited(message)) == (URL, [("", "six")])


def test_open_webuis_searches_and_files_are_sources(local):
    search = {"source": {"name": "tides"}, "metadata": [{"source": URL, "title": "Tides"}] * 2}
    file = {"source": {"name": "chart.pdf"}, "metadata": [{"source": "chart.pdf"}]}
    message = reply(local, open_webui("ab", b={"sources": [search, file]}))
    assert message.sources == [Source(**PAGE), Source(title="chart.pdf")]


@pytest.mark.parametrize(
    "extras",
    [{"chatgpt": {"content_references": [cites("", PAGE)]}}, {"claude": {"citations": [PAGE]}}],
)
def test_what_an_earlier_release_stored_has_sources(extras):
    assert ChatMessage(role="assistant", extras=extras).sources == [Source(**PAGE)]


def test_markdown_shows_sources_as_text(local):
    page = {"title": "![a](b)\n# <b>", "url": "javascript://x<script>"}
    chatgpts(local, "At six", content_references=[cites("", page)])
    shown = MarkdownIt().parse(exported(local, "markdown").decode())[-2].children
    assert [(token.type, token.content) for token in shown] == [
        ("text", "Source: ![a](b) # <b> javascript://x<script>")
    ]
