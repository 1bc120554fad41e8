"""The rules of the History File, through the repository."""

import io
import json
import os
import stat
from decimal import Decimal
from random import Random

import pytest

from chatledger.errors import ChatLedgerWarning, FormatError
from chatledger.models import (
    ChatMessage,
    Message,
    ReasoningPart,
    Session,
    TextPart,
    ToolCall,
    Usage,
)
from chatledger.transfer.history_format import encode
from tests.history_samples import (
    EXAMPLE,
    essence,
    example,
    random_file,
    random_messages,
    without_created,
)

odd_files = pytest.mark.filterwarnings("ignore::chatledger.errors.ChatLedgerWarning")
AGENT_RUN = [
    ChatMessage(role="system", content="hidden instructions"),
    ChatMessage(role="user", name="hidden name", content="Will it rain?"),
    ChatMessage(
        role="assistant",
        content="hidden aside",
        tool_calls=[ToolCall(id="c", name="forecast", arguments='{"hidden":  1')],
    ),
    ChatMessage(role="tool", tool_call_id="c", content="hidden result"),
    ChatMessage(
        role="assistant",
        parts=[ReasoningPart(text="hidden thought", signature="s"), TextPart(text="Stay dry.")],
        usage=Usage(prompt_tokens=30, completion_tokens=9, reasoning_tokens=5),
    ),
    ChatMessage(role="user", content="hidden, unanswered"),
]


def load(repo, document, **options):
    return repo.import_history(io.BytesIO(json.dumps(document).encode()), **options).session_id


def save(repo, session, **options):
    return json.loads(repo.export_history(session, **options).to_json())


def born(repo, *messages, **fields):
    session = repo.create_session(**fields).session_id
    repo.append(session, *messages)
    return session


def whole(repo, session):
    return essence(repo.list_messages(session, include_compacted=True))


def texts(repo, session):
    return [message.text for message in repo.list_messages(session)]


def pairs(document):
    return [(t["message"]["content"], t["response"]["content"]) for t in document["messages"]]


def test_fields_land_in_their_columns(repo):
    session = repo.import_history(EXAMPLE, key="lisbon")
    assert (session.provider, session.model) == (1, "gpt-5.4-nano")
    assert session.created_at == 1767261600_000
    prompt, answer = repo.list_messages("lisbon")[2:4]
    assert prompt.to_model() == ChatMessage(role="user", content="And if it rains?")
    assert (prompt.created_at, answer.created_at) == (1767261690_000, 1767261691_000)
    assert (answer.role, answer.model) == ("assistant", "gpt-5.4-nano")
    assert (answer.prompt_tokens, answer.completion_tokens, answer.total_tokens) == (78, 27, 105)


def test_the_published_example_comes_back_exactly(repo, corpus):
    document = json.loads((corpus / "history" / "one-turn.json").read_bytes())
    assert without_created(save(repo, load(repo, document))) == without_created(document)


def test_an_export_is_dated_now(repo, clock):
    assert save(repo, load(repo, example()))["created"] == clock.now // 1000


@odd_files
def test_any_file_comes_back_exactly(repo):
    for seed in range(20):
        document = random_file(Random(seed))
        assert without_created(save(repo, load(repo, document))) == without_created(document), seed


@odd_files
def test_any_imported_continued_and_thinned_session_comes_back_exactly(repo):
    for seed in range(12):
        rng = Random(seed)
        session = load(repo, random_file(rng))
        repo.append(session, *(message.to_model() for message in random_messages(rng)))
        load(repo, random_file(rng), into=session)
        for message in repo.list_messages(session):
            if rng.random() < 0.15:
                repo.delete_message(session, message.message_id)
        assert whole(repo, load(repo, save(repo, session))) == whole(repo, session), seed


@odd_files
def test_a_file_with_archived_messages_and_summaries_in_any_order_comes_back_exactly(repo):
    for seed in range(20):
        document = encode(Session(), random_messages(Random(seed), 14), created=1).model_dump()
        again = save(repo, load(repo, document), include_compacted=True)
        assert without_created(again) == without_created(document), seed


def test_an_agent_run_comes_back_exactly_and_reads_as_one_turn(repo):
    session = born(repo, *AGENT_RUN)
    document = save(repo, session)
    assert pairs(document) == [("Will it rain?", "Stay dry.")]
    copy = load(repo, document)
    assert [message.to_model() for message in repo.list_messages(copy)] == AGENT_RUN
    assert whole(repo, copy) == whole(repo, session)


def test_a_continued_file_needs_no_extra_key(repo):
    session = load(repo, example())
    repo.append(session, *(Message(role=role, created_at=9000) for role in ("user", "assistant")))
    document = save(repo, session)
    assert document["messages"][:3] == example()["messages"]
    assert (document["messages"][3]["message"]["id"], document["messageCount"]) == (4, 4)
    assert "chatledger" not in json.dumps(document)


def test_a_file_added_to_a_session_gets_further_ids(repo):
    session = load(repo, example())
    load(repo, example(), into=session)
    turns = save(repo, session)["messages"]
    assert [(t["message"]["id"], t["response"]["messageId"]) for t in turns] == [
        (number, number) for number in range(1, 7)
    ]


def test_replace_leaves_only_the_new_file(repo):
    session = born(repo, *AGENT_RUN)
    load(repo, example(), into=session, replace=True)
    document = save(repo, session, include_compacted=True)
    assert document["messages"] == example()["messages"]
    assert "chatledger" not in document


def test_a_hand_edit_is_what_gets_imported(repo):
    text = repo.export_history(born(repo, *AGENT_RUN)).to_json()
    assert text.count("Stay dry.") == 1
    answer = repo.list_messages(load(repo, json.loads(text.replace("Stay dry.", "Yes."))))[4]
    assert answer.parts == [AGENT_RUN[4].parts[0], TextPart(text="Yes.")]


def test_a_plain_file_shows_only_prompts_and_answers(repo):
    document = save(repo, born(repo, *AGENT_RUN), plain=True)
    assert pairs(document) == [("Will it rain?", "Stay dry.")]
    assert "hidden" not in json.dumps(document)
    assert "chatledger" not in json.dumps(document)


def test_an_export_can_hold_only_the_active_history(repo):
    session = load(repo, example())
    rows = repo.list_messages(session)
    repo.compact_messages(
        session, ChatMessage(role="user", content="Sum"), before=rows[2].message_id
    )
    for row in rows[4:]:
        repo.delete_message(session, row.message_id)
    active = load(repo, save(repo, session, include_compacted=False))
    assert whole(repo, active) == essence(repo.list_messages(session))
    assert texts(repo, active) == ["Sum", rows[2].text, rows[3].text]
    assert pairs(save(repo, session)) == pairs(example())[:2]


def test_archived_messages_come_back_archived(repo):
    session = born(repo, AGENT_RUN[0])
    load(repo, example(), into=session)
    rows = repo.list_messages(session)
    for kept in (rows[3], rows[5]):
        repo.compact_messages(
            session, ChatMessage(role="user", content="Sum"), before=kept.message_id
        )
    copy = load(repo, save(repo, session, include_compacted=True))
    assert whole(repo, copy) == whole(repo, session)
    assert texts(repo, copy) == ["hidden instructions", "Sum", rows[5].text, rows[6].text]


def test_an_imported_archive_can_be_rewound(repo):
    session = load(repo, example())
    rows = repo.list_messages(session)
    repo.compact_messages(session, ChatMessage(role="user", content="Sum"))
    copy = load(repo, save(repo, session, include_compacted=True))
    repo.rewind(copy, repo.list_messages(copy, include_compacted=True)[1].message_id)
    assert texts(repo, copy) == [rows[0].text, rows[1].text]


def test_a_file_says_nothing_about_the_account(repo):
    private = {"key": "private key", "metadata": {"private": 1}}
    messages = [
        Message(role=role, message_id=777000777 + number, **private | {"key": f"private {role}"})
        for number, role in enumerate(["system", "user", "assistant"])
    ]
    session = born(repo, *messages, session_id=777000777, title="private title", **private)
    text = repo.export_history(session).to_json()
    assert "private" not in text
    assert repo.get_session(session).owner not in text
    assert "77700077" not in text


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX's")
def test_a_file_is_private_and_replaced_rather_than_overwritten(repo, tmp_path):
    target = tmp_path / "exports" / "chat.json"
    target.parent.mkdir()
    target.write_text("old")
    target.chmod(0o644)
    with target.open() as reader:
        file = repo.export_history(load(repo, example()), target)
        assert reader.read() == "old"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert json.loads(target.read_bytes()) == file.model_dump()
    assert list(target.parent.iterdir()) == [target]


def test_an_edit_marks_the_counts_stale_and_keeps_them(repo):
    session = load(repo, example())
    repo.update_message(session, repo.list_messages(session)[1].message_id, content="Rest.")
    answer = repo.list_messages(load(repo, save(repo, session)))[1]
    assert (answer.text, answer.usage_stale, answer.completion_tokens) == ("Rest.", True, 44)


def test_a_bad_last_turn_imports_nothing(repo, tmp_path):
    session = born(repo, *AGENT_RUN)
    document = example()
    document["messages"][2]["response"]["outputTokens"] = "many"
    (source := tmp_path / "bad.json").write_text(json.dumps(document))
    for options in ({}, {"into": session, "replace": True}):
        with pytest.raises(
            FormatError, match=r"bad\.json: turn 3: response.outputTokens: expected"
        ):
            repo.import_history(source, **options)
    assert len(repo.list_sessions().items) == 1
    assert len(texts(repo, session)) == len(AGENT_RUN)


@pytest.mark.parametrize(
    ("change", "warning"),
    [({"version": 2, "later": {}}, "version 2 .* version 1"), ({"messageCount": 6}, "6, .* 3")],
)
def test_an_odd_root_warns_and_every_turn_is_imported(repo, change, warning):
    with pytest.warns(ChatLedgerWarning, match=warning):
        session = load(repo, example() | change)
    assert without_created(save(repo, session)) == without_created(example() | change)


def test_a_turn_without_a_response_is_a_prompt_that_can_be_answered(repo):
    document = example()
    del document["messages"][2]["response"]
    session = load(repo, document)
    assert repo.list_messages(session)[-1].role == "user"
    repo.append(session, ChatMessage(role="assistant", content="In Belém."))
    assert pairs(save(repo, session))[2] == (pairs(example())[2][0], "In Belém.")


def test_what_an_editor_does_to_a_file_changes_nothing(repo):
    text = json.dumps(example(), ensure_ascii=False, indent=1, sort_keys=True)
    forms = [text.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be")]
    forms += [text.replace("\n", end).encode() for end in ("\r\n", "")]
    for data in forms:
        session = repo.import_history(io.BytesIO(data)).session_id
        assert without_created(save(repo, session)) == without_created(example())


def test_how_a_reply_ended_and_what_it_cost_travel_under_our_key(repo):
    cost = Decimal("0.000000123456789012345678901")
    usage = Usage(prompt_tokens=9, cache_write_tokens=5, cost=cost)
    free = ChatMessage(role="assistant", content="Hello", usage=Usage(cost=Decimal(0)))
    cut = ChatMessage(role="assistant", content="Once", finish_reason="length", usage=usage)
    repo.create_session(key="a")
    stored = repo.append("a", free, ChatMessage(role="user", content="Go"), cut)
    file = repo.export_history("a")
    details = file.model_dump()["messages"][0]["response"]["chatledger"]
    expected = {"finish_reason": "length", "cache_write_tokens": 5, "cost": f"{cost:f}"}
    assert (file.version, details.items() >= expected.items()) == (1, True)
    repo.import_history(io.BytesIO(file.to_json().encode()), key="b")
    assert essence(repo.list_messages("b")) == essence(stored)
    assert "cost" not in repo.export_history("a", plain=True).to_json()
