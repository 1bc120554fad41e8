import random
from contextlib import suppress
from datetime import timedelta
from itertools import takewhile

import pytest

from chatledger import ConflictError, InvalidInputError, Message, NotFoundError, Usage
from tests.contract.helpers import assistant, chat, system, texts, user
from tests.contract.test_against_model import SEEDS, assert_covered


def regenerate(repo, message, *new):
    repo.branch("chat", message.message_id)
    return repo.append("chat", *(assistant(m) if isinstance(m, str) else m for m in new))


def line(repo, **options):
    return texts(repo.list_messages("chat", **options))


def test_a_regenerated_reply_keeps_the_old_one(repo):
    _, first = chat(repo, "q", assistant("one", usage=Usage(completion_tokens=1)))
    [second] = regenerate(repo, first, assistant("two", usage=Usage(completion_tokens=2)))
    [third] = regenerate(repo, second, "three")
    assert line(repo, include_compacted=True, include_deleted=True) == ["q", "three"]
    for reply in (first, second, third):
        found = repo.list_variants("chat", reply.message_id)
        assert [(m.text, m.aside) for m in found] == [
            ("one", True),
            ("two", True),
            ("three", False),
        ]
    repo.switch_variant("chat", second.message_id)
    assert repo.list_messages("chat")[1] == second
    assert texts(repo.get_context("chat").messages) == ["q", "two"]
    assert repo.usage()[0].completion_tokens == 3


def test_the_first_message_has_variants_too(repo):
    first, _ = chat(repo, "q", assistant("a"))
    repo.branch("chat", first.message_id)
    assert (line(repo), texts(repo.list_variants("chat", first.message_id))) == ([], ["q"])
    repo.append("chat", user("edited"))
    repo.switch_variant("chat", first.message_id)
    assert line(repo) == ["q", "a"]


def test_a_listing_says_which_of_how_many_each_message_is(repo):
    _, one, _ = chat(repo, *"q1x")
    two, _, three = regenerate(repo, one, *"2r3")
    [four] = regenerate(repo, three, "4")
    expected = [(), (one.message_id, two.message_id), (), (three.message_id, four.message_id)]
    assert [m.variants for m in repo.list_messages("chat", variants=True)] == expected
    for last in (1, 2, 3):
        page = repo.list_messages("chat", last=last, variants=True)
        assert [m.variants for m in page] == expected[-last:]


def test_purge_spares_variants_and_search_says_that_they_are_aside(searching_repo, clock):
    repo = searching_repo
    _, old = chat(repo, "q", assistant("old tide"))
    regenerate(repo, old, "new tide")
    clock.now += 10**9
    assert repo.purge(deleted_for=timedelta(days=1)).messages == 0
    hits = {hit.message.text: hit.aside for hit in repo.search("tide").items}
    assert hits == {"old tide": True, "new tide": False}


def test_each_line_has_its_own_compactions(repo):
    *_, question, old = chat(repo, system("rules"), *"ab", "q", assistant("old"))
    [new] = regenerate(repo, old, "new")
    repo.compact_messages("chat", "S", before=question.message_id)
    left = repo.list_messages("chat", include_compacted=True)
    repo.switch_variant("chat", old.message_id)
    assert line(repo) == line(repo, include_compacted=True) == ["rules", *"abq", "old"]
    repo.switch_variant("chat", new.message_id)
    assert repo.list_messages("chat", include_compacted=True) == left
    regenerate(repo, new, "newer")
    assert line(repo) == ["rules", "S", "q", "newer"]


def test_a_variant_can_be_edited_and_deleted_where_it_is(repo):
    _, old = chat(repo, "q", assistant("secret"))
    [new] = regenerate(repo, old, "new")
    assert repo.update_message("chat", old.message_id, content="[removed]").aside
    repo.delete_message("chat", old.message_id)
    assert texts(repo.list_variants("chat", new.message_id)) == ["new"]
    with pytest.raises(NotFoundError):
        repo.switch_variant("chat", old.message_id)
    repo.restore_message("chat", old.message_id)
    assert texts(repo.list_variants("chat", new.message_id)) == ["[removed]", "new"]


def test_a_rewind_deletes_the_variants_of_what_it_deletes_but_not_of_the_next_place(repo):
    question, one = chat(repo, "q", "one")
    *_, deep = regenerate(repo, one, "two", "more", "deep")
    regenerate(repo, deep, "deeper")
    repo.rewind("chat", question.message_id)
    [three] = repo.append("chat", assistant("three"))
    assert texts(repo.list_variants("chat", three.message_id)) == ["one", "three"]
    assert repo.search("deep").items == []


def test_a_fork_and_a_copied_message_have_only_the_current_line(repo):
    _, old = chat(repo, "q", "old")
    regenerate(repo, old, "new")
    repo.fork_session("chat", key="fork")
    repo.append("fork", repo.get_message("chat", old.message_id))
    assert texts(repo.list_messages("fork")) == ["q", "new", "old"]


def test_what_cannot_branch_is_refused(repo):
    _, old = chat(repo, "q", "old")
    [new] = regenerate(repo, old, "new")
    summary = repo.compact_messages("chat", "S")
    for call, message in [(repo.branch, old), (repo.rewind, old), (repo.branch, summary)]:
        with pytest.raises(InvalidInputError):
            call("chat", message.message_id)
    for call, message in [(repo.branch, new), (repo.switch_variant, old)]:
        with pytest.raises(ConflictError):
            call("chat", message.message_id, expected_version=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_line_comes_back_as_it_was_left(repo, connect, seed):
    """The oracle is a tree of parents, and a copy of each listing as it was when it was left."""
    rng, parents, left = random.Random(seed * 2 + connect.is_async), {}, {}
    chat(repo)
    for step in range(80):
        before = repo.list_messages("chat", include_compacted=True)
        path = [m.message_id for m in before if not m.is_summary]
        active = [m for m in before if not m.compacted_at and m.role == "user"]
        action = rng.choices(["append", "branch", "switch", "compact"], [5, 2, 3, 2])[0]
        if action == "branch" and path:
            cut = rng.randrange(len(path))
            repo.branch("chat", path[cut])
            left |= dict.fromkeys(path[cut:], before)
            assert spoken(repo) == path[:cut]
        elif action == "switch" and (aside := sorted(parents.keys() - set(path))):
            repo.switch_variant("chat", target := rng.choice(aside))
            assert repo.list_messages("chat", include_compacted=True) == left[target]
            left |= dict.fromkeys(set(path) - set(spoken(repo)), before)
        elif action == "compact" and active:
            kept = rng.choice([None, *(m.message_id for m in active)])
            repo.compact_messages("chat", f"S{step}", before=kept, keep_instructions=step % 3 > 0)
        else:
            [new] = repo.append("chat", (user if path else system)(str(step)))
            parents[new.message_id] = path[-1] if path else None
        listed = repo.list_messages("chat", include_compacted=True, variants=True)
        assert_covered(listed)
        for message in (m for m in listed if not m.is_summary):
            siblings = children(parents, message.message_id)
            assert list(message.variants or [message.message_id]) == siblings
        if parents:
            found = repo.list_variants("chat", anyone := rng.choice(list(parents)))
            assert [m.message_id for m in found] == children(parents, anyone)


def spoken(repo):
    listed = repo.list_messages("chat", include_compacted=True)
    return [message.message_id for message in listed if not message.is_summary]


def children(parents, sibling):
    return [child for child, parent in parents.items() if parent == parents[sibling]]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_mix_of_changes_loses_a_message_or_leaves_one_uncovered(repo, connect, seed):
    rng, known = random.Random(seed * 2 + connect.is_async), []
    chat(repo)
    calls = [repo.branch, repo.switch_variant, repo.switch_variant, repo.delete_message]
    calls += [repo.restore_message, repo.restore_message, repo.rewind]
    for step in range(150):
        chosen = rng.choice(known or [1])
        with suppress(NotFoundError, InvalidInputError):
            if (luck := rng.random()) < 0.3:
                [new] = repo.append("chat", rng.choice([user, user, system])(str(step)))
                known.append(new.message_id)
            elif luck < 0.45:
                summary = repo.compact_messages("chat", "S", before=rng.choice([None, chosen]))
                known.append(summary.message_id)
            else:
                rng.choice(calls)("chat", chosen)
        assert_covered(repo.list_messages("chat", include_compacted=True))
    for message in repo.get_messages("chat", known):
        if not message.is_summary:
            repo.switch_variant("chat", message.message_id)
            assert message.message_id in spoken(repo)


class Tree:
    """An oracle for deletes and restores: who follows whom, and what each summary stands for."""

    def __init__(self):
        self.path, self.deleted, self.instructions = [], set(), set()
        self.parents, self.left, self.summaries = {}, {}, {}

    def visible(self, ids):
        return [i for i in ids if i not in self.deleted]

    def go(self, path):
        self.left |= dict.fromkeys(set(self.path) - set(path), self.path)
        self.path = path

    def rivals(self, one):
        def parent(child):
            above = self.parents[child]
            return parent(above) if above in self.deleted else above

        return [other for other in self.visible(self.parents) if parent(other) == parent(one)]

    def check(self, repo):
        assert spoken(repo) == self.visible(self.path)
        active = repo.list_messages("chat")
        expected = self.visible(self.path)
        for summary in (m.message_id for m in active if m.is_summary):
            ahead, kept = self.summaries[summary]
            assert self.path[: len(ahead)] == ahead
            expected = self.visible([*kept, summary, *self.path[len(ahead) :]])
        assert [m.message_id for m in active] == expected
        for message in repo.list_messages("chat", include_compacted=True, variants=True):
            if not message.is_summary:
                ids = list(message.variants or [message.message_id])
                assert ids == self.rivals(message.message_id)


def compact_somewhere(repo, tree, rng):
    active = repo.list_messages("chat")
    before = rng.choice([None, *(m.message_id for m in active if m.role != "system")])
    keeps = rng.random() < 0.8
    opening = takewhile(lambda i: i in tree.instructions or i in tree.deleted, tree.path)
    kept = [i for i in opening if i in tree.instructions]
    for earlier in (m.message_id for m in active if m.is_summary):
        kept = tree.summaries[earlier][1]
    summary = repo.compact_messages("chat", "S", before=before, keep_instructions=keeps)
    ahead = tree.path[: tree.path.index(before)] if before else tree.path
    tree.summaries[summary.message_id] = ahead, kept if keeps else []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_restored_message_is_back_in_its_place_on_every_line(repo, connect, seed):
    rng, tree = random.Random(seed * 2 + connect.is_async), Tree()
    chat(repo)
    for step in range(90):
        actions = ["append", "branch", "switch", "compact", "delete", "restore"]
        action = rng.choices(actions, [4, 2, 3, 2, 3, 3])[0]
        if action == "branch" and (shown := tree.visible(tree.path)):
            repo.branch("chat", target := rng.choice(shown))
            tree.go(tree.path[: tree.path.index(target)])
        elif action == "switch" and (aside := tree.visible(tree.parents.keys() - set(tree.path))):
            target = rng.choice(sorted(aside))
            history = repo.list_messages("chat", before=target, include_compacted=True)
            repo.switch_variant("chat", target)
            tree.go(tree.left[target])
            ahead = tree.visible(tree.path[: tree.path.index(target)])
            assert [m.message_id for m in history if not m.is_summary] == ahead
        elif action == "compact":
            compact_somewhere(repo, tree, rng)
        elif action == "delete" and (shown := tree.visible([*tree.parents, *tree.summaries])):
            tree.deleted.add(repo.delete_message("chat", rng.choice(shown)).message_id)
        elif action == "restore" and tree.deleted:
            restored = repo.restore_message("chat", rng.choice(sorted(tree.deleted)))
            tree.deleted.remove(restored.message_id)
        else:
            [new] = repo.append("chat", rng.choice([user, system])(str(step)))
            tree.parents[new.message_id] = tree.path[-1] if tree.path else None
            tree.instructions |= {new.message_id} if new.role == "system" else set()
            tree.path = [*tree.path, new.message_id]
        tree.check(repo)
        if shown := tree.visible(tree.parents):
            found = repo.list_variants("chat", anyone := rng.choice(shown))
            assert [m.message_id for m in found] == tree.rivals(anyone)


def test_a_compaction_that_is_done_again_keeps_the_same_instructions(repo):
    greeting, rules, _, reply = chat(repo, assistant("hi"), system("rules"), "q", assistant("a"))
    repo.delete_message("chat", greeting.message_id)
    summary = repo.compact_messages("chat", "S")
    repo.restore_message("chat", greeting.message_id)
    for undo, redo, message in [
        (repo.branch, repo.switch_variant, reply),
        (repo.delete_message, repo.restore_message, summary),
        (repo.delete_message, repo.restore_message, rules),
    ]:
        undo("chat", message.message_id), redo("chat", message.message_id)
        assert line(repo) == ["rules", "S"]


def test_instructions_that_were_deleted_during_a_compaction_come_back_active(repo):
    rules, _ = chat(repo, system("rules"), "q")
    repo.delete_message("chat", rules.message_id)
    repo.compact_messages("chat", "S")
    repo.restore_message("chat", rules.message_id)
    assert line(repo) == ["rules", "S"]


@pytest.mark.parametrize("page", [{}, {"last": 2}, {"limit": 2, "offset": 1}, {"variants": True}])
def test_the_history_before_a_variants_message_is_what_a_switch_would_show(repo, page):
    *_, b, _, old = chat(repo, system("rules"), *"abc", assistant("old"))
    repo.compact_messages("chat", "shared", before=b.message_id)
    question, target = regenerate(repo, old, user("q"), "deep")
    repo.compact_messages("chat", "own", before=question.message_id)
    regenerate(repo, target, "deeper")
    regenerate(repo, b, "other")
    repo.compact_messages("chat", "current")

    def histories():
        options = page | {"before": target.message_id}
        pages = [repo.list_messages("chat", include_compacted=every, **options) for every in (0, 1)]
        pages.append(repo.list_compacted_messages("chat", before=target.message_id))
        return [[(m.text, m.variants) for m in found] for found in pages]

    seen = histories()
    repo.switch_variant("chat", target.message_id)
    assert seen == histories()
    assert line(repo, before=target.message_id) == ["rules", "own", "q"]


def test_a_purged_messages_id_can_be_used_again(repo):
    first, _ = chat(repo, Message(role="user", content="first", message_id=7), "rest")
    repo.branch("chat", 7)
    repo.delete_message("chat", 7)
    repo.purge(deleted_for=timedelta(0))
    repo.append("chat", first.model_copy(update={"content": "again"}))
    repo.branch("chat", 7)
    assert texts(repo.list_variants("chat", 7)) == ["rest", "again"]
    repo.switch_variant("chat", 7)
    assert line(repo) == ["again"]


def test_a_variant_that_followed_a_purged_message_keeps_its_own_history(repo):
    _, first = chat(repo, "q", "first")
    gone, last = regenerate(repo, first, "gone", "last")
    repo.branch("chat", last.message_id)
    repo.delete_message("chat", gone.message_id)
    repo.purge(deleted_for=timedelta(0))
    for target in first, last:
        repo.switch_variant("chat", target.message_id)
        assert line(repo) == ["q", target.text]


def test_a_variant_whose_summary_was_deleted_goes_back_to_the_one_before(repo):
    _, second, third, fourth = chat(repo, "1", "2", "3", "4")
    repo.compact_messages("chat", "older", before=second.message_id)
    newer = repo.compact_messages("chat", "newer", before=third.message_id)
    repo.branch("chat", fourth.message_id)
    repo.append("chat", user("edited"))
    repo.delete_message("chat", newer.message_id)
    assert texts(repo.list_messages("chat", before=fourth.message_id)) == ["older", "2", "3"]
    repo.switch_variant("chat", fourth.message_id)
    assert texts(repo.list_messages("chat")) == ["older", "2", "3", "4"]
    repo.restore_message("chat", newer.message_id)
    assert texts(repo.list_messages("chat")) == ["newer", "3", "4"]
