import pytest

from chatledger import (
    ChatMessage,
    InvalidInputError,
    LimitError,
    NotFoundError,
    Repair,
    Repository,
    Usage,
    estimate_tokens,
)
from tests.context.histories import calls, rounds, system, texts, thinkers, thoughtful, turns, user
from tests.contract.helpers import chat


@pytest.fixture
def reads(watch):
    """The number of rows that each of `get_context`'s statements returned."""
    counts = []
    watch("context_read", lambda found: counts.append(len(found)))
    return counts


def test_without_a_budget_the_context_is_the_history(repo, reads):
    paid = ChatMessage(role="assistant", content="a\0b", usage=Usage(prompt_tokens=3), model="m")
    history = [system(), user(), *rounds(3), paid]
    chat(repo, *history)
    context = repo.get_context("chat")
    assert (context.messages, context.left_out, context.repairs) == (history, [], [])
    assert context.tokens == sum(map(estimate_tokens, history))
    assert len(reads) == 1


def test_an_empty_session_has_an_empty_context_and_a_missing_one_has_none(repo):
    session = repo.create_session(key="chat")
    assert repo.get_context(session.session_id, max_tokens=0).messages == []
    with pytest.raises(NotFoundError):
        repo.get_context("other")


def test_instructions_and_summary_lead_the_latest_whole_turns(repo):
    stored = chat(repo, *map(system, "1234"), *turns(30))
    repo.compact_messages("chat", "summary", before=stored[10].message_id)
    context = repo.get_context("chat", max_messages=10)
    assert texts(context) == [*"1234", "summary", "q28", "a28", "q29", "a29"]
    [gap] = context.left_out
    assert repo.list_messages("chat", after=gap.after, before=gap.before) == stored[10:-4]


def test_a_long_turn_keeps_its_prompt_and_its_latest_rounds(repo):
    stored = chat(repo, system(), *turns(2), user("task"), *rounds(200))
    context = repo.get_context("chat", max_tokens=70, count_tokens=lambda message: 10)
    assert (texts(context), context.tokens) == (["rules", "task", "", "r198", "", "r199"], 60)
    left_out = [repo.list_messages("chat", **vars(gap)) for gap in context.left_out]
    assert left_out == [stored[1:5], stored[6:-4]]


def test_too_small_a_budget_says_what_is_needed(repo):
    chat(repo, system(), user(), *rounds(20), calls("open"))
    with pytest.raises(LimitError, match="max_tokens=40 and max_messages=4"):
        repo.get_context("chat", max_tokens=39, count_tokens=lambda message: 10)


def test_a_deleted_result_is_repaired_and_the_transcript_left_alone(repo):
    stored = chat(repo, user(), *rounds(1))
    repo.delete_message("chat", stored[2].message_id)
    before = repo.get_session("chat"), repo.list_messages("chat")
    assert repo.get_context("chat").repairs == [
        Repair("closed_call", stored[1].message_id, "call_0")
    ]
    assert repo.get_context("chat", unanswered="drop").messages == [user()]
    assert (repo.get_session("chat"), repo.list_messages("chat")) == before


def test_reading_follows_the_window(repo, reads):
    chat(repo, system(), *turns(300))
    assert len(repo.get_context("chat", max_messages=11).messages) == 11
    assert len(reads) == 2
    assert sum(reads) < 30


def test_reading_goes_on_until_the_budget_is_full(repo):
    chat(repo, *turns(100))
    context = repo.get_context("chat", max_tokens=120, count_tokens=lambda message: 1)
    assert context.messages == turns(100)[-120:]


def test_a_stepped_cut_stays_put_between_steps(repo):
    chat(repo, *turns(20))
    openings = []
    for n in range(20, 30):
        repo.append("chat", *turns(n + 1)[-2:])
        openings.append(texts(repo.get_context("chat", max_messages=20, step=10))[0])
    assert openings == ["q15"] * 5 + ["q20"] * 5


def test_thinking_from_before_an_edit_goes_and_later_thinking_stays(repo):
    stored = chat(repo, user(), thoughtful("old"))
    assert thinkers(repo.get_context("chat")) == ["old"]
    repo.update_message("chat", stored[0].message_id, content="edited")
    repo.append("chat", user(), thoughtful("new"))
    assert thinkers(repo.get_context("chat")) == ["new"]


@pytest.mark.parametrize("kept", [2, 30])
@pytest.mark.parametrize("after_read", [1, 2])
def test_a_compaction_between_two_reads_shows_whole(url, watch, kept, after_read):
    done = []

    def racing(found):
        done.append(found)
        if len(done) == after_read:
            repo.compact_messages("chat", "summary", before=stored[-kept].message_id)

    with Repository(url) as root:
        repo = root.for_owner(f"race-{kept}-{after_read}")
        stored = chat(repo, system(), user("task"), *rounds(30))
        watch("context_read", racing)
        context = repo.get_context("chat", max_messages=8)
    assert context.messages == [system(), system("summary"), *rounds(30)[-min(kept, 6) :]]


@pytest.mark.parametrize(
    "options", [{"max_tokens": -1}, {"step": 0}, {"unanswered": "keep"}, {"count_tokens": 5}]
)
def test_a_senseless_option_is_named(repo, options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        repo.get_context("chat", **options)
