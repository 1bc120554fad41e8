from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from chatledger import InvalidInputError, Message, UsageTotal
from tests.contract.helpers import chat

MIDNIGHT = datetime(2026, 3, 1, tzinfo=UTC)
MIDNIGHT_MS = int(MIDNIGHT.timestamp() * 1000)


def reply(tokens, model="a", at=MIDNIGHT_MS):
    counts = {"prompt_tokens": tokens, "completion_tokens": 2, "cached_tokens": 1}
    return Message(role="assistant", model=model, created_at=at, **counts)


def prompt_tokens(totals, *fields):
    return [(*(getattr(total, name) for name in fields), total.prompt_tokens) for total in totals]


def test_totals_by_each_grouping(repo):
    chat(repo, "q", reply(1, at=MIDNIGHT_MS - 1), reply(10, "A"))
    repo.create_session(5)
    repo.append(5, reply(100))
    counts = {"prompt_tokens": 111, "completion_tokens": 6, "total_tokens": 117, "cached_tokens": 3}
    assert repo.usage() == [UsageTotal(owner=repo.owner, messages=3, **counts)]
    assert prompt_tokens(repo.usage(by="model"), "model") == [("A", 10), ("a", 101)]
    assert prompt_tokens(repo.usage(by="session"), "session_id")[0] == (5, 100)
    assert prompt_tokens(repo.usage("chat", by=["day", "model"]), "day", "model") == [
        (date(2026, 2, 28), "a", 1),
        (date(2026, 3, 1), "A", 10),
    ]
    assert prompt_tokens(repo.usage(since=MIDNIGHT)) == [(110,)]
    assert prompt_tokens(repo.usage(until=MIDNIGHT_MS)) == [(1,)]
    with pytest.raises(InvalidInputError, match="since"):
        repo.usage(since=datetime(2026, 3, 1))


def test_what_was_paid_for_counts_once(repo):
    _, second, _ = chat(repo, reply(1), reply(10), reply(100))
    repo.compact_messages("chat", reply(1000), before=second.message_id)
    repo.delete_message("chat", second.message_id)
    repo.fork_session("chat", key="fork")
    repo.append("fork", reply(10_000))
    repo.delete_session("chat")
    assert prompt_tokens(repo.usage()) == [(11_111,)]


def test_totals_across_owners(root):
    chat(root.for_owner("a"), reply(1))
    chat(root.for_owner("b"), reply(10))
    assert prompt_tokens(root.usage(all_owners=True), "owner") == [("a", 1), ("b", 10)]
    assert prompt_tokens(root.usage(by="model", all_owners=True)) == [(11,)]
    assert root.usage() == []


def test_totals_since_a_time_add_up_over_owners(root):
    for n, cost in enumerate([None, "0.1", "0.000000000000000000000000002", None, "7"]):
        priced = reply(10**n).model_copy(update={"cost": cost and Decimal(cost)})
        chat(root.for_owner(f"org/{n}"), reply(5, at=1), priced)
    [total] = root.usage(by="model", since=MIDNIGHT, owner_prefix="org/")
    assert (total.messages, total.priced, total.prompt_tokens) == (5, 3, 11111)
    assert total.cost == Decimal("7.100000000000000000000000002")
    assert len(root.usage(since=MIDNIGHT, all_owners=True)) == 5
    assert root.usage(since=MIDNIGHT, owner_prefix="other/") == []


def test_totals_may_pass_64_bits(repo):
    largest = 2**63 - 1
    chat(repo, *[Message(role="assistant", prompt_tokens=largest)] * 2)
    [total] = repo.usage()
    assert (total.messages, total.prompt_tokens, total.completion_tokens) == (2, 2 * largest, 0)
