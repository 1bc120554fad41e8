import asyncio
import json
import os
import random
import sys
from datetime import timedelta, timezone

import pytest

from chatledger import (
    AsyncRepository,
    ChatLedgerWarning,
    ChatMessage,
    Embedder,
    InvalidInputError,
    Message,
    Repository,
    estimate_tokens,
)
from chatledger.integrations.recall_tool import RecallTool
from tests.contract.helpers import assistant, calling, chat, result, texts, user
from tests.databases import execute, plain_engine
from tests.dumps import raw_dump
from tests.sealed import only_plain

OLD, NEW = bytes([1]) * 32, bytes([2]) * 32
SYNONYMS = {"automobile": "car", "hound": "dog"}


def recalled(repo, query, **options):
    return texts(hit.message for hit in repo.recall(query, **options))


def apart(repo, *contents):
    """A session for each message, so that none is another's neighbour."""
    return [chat(repo, content, key=f"s{number}")[0] for number, content in enumerate(contents)]


class Model:
    """A bag of words that knows a few synonyms, and notes what it was asked."""

    def __init__(self, name="bag"):
        self.known, self.asked, self.meanwhile = {}, [], lambda texts: None
        self.embedder = Embedder(name, self.embed)

    def embed(self, texts):
        self.meanwhile(texts)
        self.asked += texts
        vectors = [[0.0] * 64 for _ in texts]
        for vector, text in zip(vectors, texts, strict=True):
            for word in set(text.split()):
                vector[self.known.setdefault(SYNONYMS.get(word, word), len(self.known) % 64)] += 1
        return vectors


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def embedding(connect, url, repo, model):
    """`repo`'s owner, with an embedder."""
    return connect(url, embedder=model.embedder).for_owner(repo.owner)


def stored(url, repo, column):
    query = f"SELECT {column} FROM chatledger_segments WHERE owner = '{repo.owner}'"
    return b"".join(bytes(value) for (value,) in execute(url, query))


def test_what_a_question_finds(searching_repo):
    repo = searching_repo
    said = ["My invoices go to Zoë.", "I am hoping to study.", "明日は東京の天気", "我想去京都旅行"]
    said += [
        "ฉันชอบกินข้าวผัด",
        "서울에서 만나요",
        "Я купил новые книги",
        "Die Häuser sind alt",
        "to be",
    ]
    apart(repo, *said)
    repo.update_index()
    questions = ["What did I tell you about my invoice?", "hopes and studies", "東京はどうですか"]
    questions += ["旅行计划", "ข้าวผัดอร่อย", "서울은 어때", "книга", "hauser", "To be?"]
    assert [recalled(repo, question)[0] for question in questions] == said
    assert (recalled(repo, "haus"), recalled(repo, "haus", language="german")) == ([], [said[7]])
    for nothing in ("", "?", "\0", "'; --", "inventory", "\n"):
        assert recalled(repo, nothing) == []
    with pytest.raises(InvalidInputError, match="german"):
        repo.recall("haus", language="de")


def test_a_process_without_the_stemmer_shares_the_index(searching_repo, monkeypatch):
    repo = searching_repo
    apart(repo, "two invoices", "I am hoping")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "snowballstemmer", None)
        repo.update_index()
        assert (recalled(repo, "invoice"), recalled(repo, "hope")) == (["two invoices"], [])
        with pytest.raises(InvalidInputError, match="extra"):
            repo.recall("invoice", language="english")
    assert recalled(repo, "hope") == ["I am hoping"]


def test_rare_words_count_most_by_this_owners_statistics(repo, connect, url):
    apart(repo, "red kite", "red boat", "red door", "blue sky")
    before = repo.recall("red or blue")
    assert before[0].message.text == "blue sky"
    chat(connect(url).for_owner(f"{repo.owner}2"), *["blue"] * 20)
    assert repo.recall("red or blue") == before


def test_neighbours_get_credit_and_come_along(searching_repo):
    repo = searching_repo
    steps = [calling("c"), result("c", "rows"), calling("d"), result("d")]
    chat(repo, *map(str, range(62)), "Which puppy?", *steps, assistant("Rex"), "ok", "bye")
    repo.update_index()
    best, *others = repo.recall("puppies", around=2)
    assert (best.snippet, texts(best.around)) == ("Which puppy?", ["60", "61", "Rex", "ok"])
    shares = {hit.message.text: hit.score / best.score for hit in others}
    assert shares == {"Rex": 0.5, "61": 0.5, "ok": 0.25, "60": 0.25}
    assert recalled(repo, "puppies", roles=["assistant"]) == ["Rex"]
    assert recalled(repo, "row", roles=["tool"]) == ["rows"]


def test_filters_narrow_both_kinds_of_search(searching_repo):
    repo = searching_repo
    for number in (1, 2, 3):
        repo.create_session(
            number, key=f"k{number}" * (number < 3) or None, metadata={"p": number % 2}
        )
        repo.append(number, Message(role="user", content=f"tax {number}", created_at=number))
    for _ in range(2):
        for options, expected in [
            ({"since": 2}, "32"),
            ({"until": 2}, "1"),
            ({"until": 0}, ""),
            ({"metadata": {"p": 1}}, "31"),
            ({"metadata": {"p": True}}, ""),
        ]:
            for hits in repo.recall("tax", **options), repo.search("tax", **options).items:
                assert "".join(hit.snippet[-1] for hit in hits) == expected
        assert recalled(repo, "tax", exclude="k1") == ["tax 3", "tax 2"]
        assert recalled(repo, "tax", exclude=[3, "k2", "unknown"]) == ["tax 1"]
        repo.update_index()


def test_forks_sub_agents_and_replies_in_progress(searching_repo):
    repo = searching_repo
    chat(repo, "tide")
    repo.fork_session("chat")
    with repo.start_run("chat") as run:
        run.append(calling("c"))
        with run.start_run(name="researcher", call_id="c") as child:
            child.append(user("tide tables"))
        with run.stream_message() as reply:
            reply.add_text("harbour")
            repo.update_index()
            assert (recalled(repo, "tide"), recalled(repo, "harbour")) == (["tide"], [])
    assert recalled(repo, "harbour")[0] == "harbour"
    [hit] = repo.search("tables").items
    assert (hit.aside, hit.run.name, hit.run.call_id) == (False, "researcher", "c")
    assert repo.search("harbour").items[0].run is None


def change_at_random(repo, dice, say):
    key = dice.choice("ab")
    shown = [m for m in repo.list_messages(key) if not m.is_summary]
    some = shown and dice.choice(shown[-70:]).message_id
    match dice.randrange(9) if len(shown) > 3 else 0:
        case 0 | 1:
            repo.append(key, *(user(say()) for _ in range(dice.choice([1, 3, 50]))))
        case 2:
            repo.update_message(key, some, content=say())
        case 3:
            repo.delete_message(key, some)
        case 4:
            for gone in repo.list_messages(key, include_deleted=True, last=9):
                repo.restore_message(key, gone.message_id)
        case 5:
            repo.rewind(key, shown[-3].message_id)
        case 6:
            repo.branch(key, shown[-2].message_id)
        case 7:
            repo.compact_messages(key, say(), before=shown[2].message_id)
        case 8:
            repo.redact_message(key, some, say())
            repo.purge(deleted_for=timedelta(0))


@only_plain
def test_an_encrypted_index_ranks_as_a_plain_scan_does_through_any_change(
    backend, empty_url, clock
):
    def story(repo, update):
        dice, vocabulary = random.Random(1), [f"w{number}" for number in range(30)]
        repo.upgrade()
        for number, key in enumerate("ab", 1):
            repo.create_session(number, key=key)
        for step in range(40):
            clock.now = 1_800_000_000_000 + step
            change_at_random(repo, dice, lambda: " ".join(dice.choices(vocabulary, k=4)))
            if dice.random() < 0.5:
                update()
            query, roles = " ".join(dice.sample(vocabulary, 2)), ["user", "system"]
            hits = repo.recall(query, limit=500, roles=roles)
            found = repo.search(query, limit=500, roles=roles).items
            yield (
                sorted((h.score, h.message.position, h.message.text) for h in hits),
                sorted(hit.snippet for hit in found),
            )
            assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)

    with Repository("sqlite://") as plain, Repository(empty_url, keys=[OLD]) as keyed:
        expected = list(story(plain, lambda: None))
        assert list(story(keyed, keyed.enable_search_index)) == expected
    assert sum(len(hits) for hits, _ in expected) > 500


def test_a_message_that_is_moved_leaves_its_old_neighbours(searching_repo):
    repo = searching_repo
    first, *_ = chat(repo, "kite", *"1234")
    repo.arrange_messages("chat", aside=[first.message_id])
    repo.update_index()
    repo.arrange_messages("chat", [first.message_id])
    repo.update_index()
    assert recalled(repo, "kite") == ["kite", "4", "3"]


def test_a_reader_catches_up_once_it_has_read_much(root, empty_url):
    root.enable_search_index()
    for name in "search", "recall":
        chat(root, "tide", key=name)
        (read := getattr(root, name))("tide")
        root.append(name, *[user("tide")] * 100)
        with root.transaction() as joined:
            getattr(joined, name)("tide")
        behind = "SELECT count(*) FROM chatledger_sessions WHERE indexed_through = 0"
        assert execute(empty_url, behind) == [(1,)]
        read("tide")
        assert (execute(empty_url, behind), root.update_index()) == ([(0,)], 0)


def test_a_reader_waits_for_no_writer(root, connect, empty_url):
    root.enable_search_index()
    chat(root, *["tide"] * 100)
    with plain_engine(empty_url).begin() as host, Repository(empty_url) as other:
        other.using(host).append("chat", user("uncommitted"))
        assert len(root.recall("tide")) == 10
    with root.transaction() as own:
        own.append("chat", user("uncommitted"))
        assert len(root.search("tide").items) == 20
    assert root.update_index() == 1


def test_a_read_only_connection_finds_all_and_embeds_only_its_question(
    root, connect, empty_url, backend, model
):
    root.enable_search_index()
    chat(root, *["filler"] * 100, "tide")
    read_only = {
        "sqlite": empty_url.replace("///", "///file:", 1) + "?mode=ro&uri=true",
        "mysql": f"{empty_url}?init_command=SET SESSION TRANSACTION READ ONLY",
    }.get(backend, f"{empty_url}?options=-c default_transaction_read_only%3Don")
    reader = connect(read_only, embedder=model.embedder)
    assert (recalled(reader, "tide")[0], len(reader.search("tide").items)) == ("tide", 1)
    assert (model.asked, root.update_index()) == (["tide"], 1)


@only_plain
def test_a_reader_with_a_key_leaves_a_plain_database_plain(root, connect, empty_url):
    root.enable_search_index()
    chat(root, *["tide"] * 100)
    assert connect(empty_url, keys=[NEW]).recall("tide")
    root.append("chat", user("more"))
    assert root.update_index() == 1


def test_meaning_finds_what_words_do_not(repo, embedding, model):
    apart(embedding, "my car", "my dog", f"{'lorem ' * 3000}bicycle ticket")
    assert (model.asked, recalled(repo, "automobile")) == ([], [])
    assert recalled(embedding, "automobile")[0] == "my car"
    assert max(map(len, model.asked)) <= 1000
    assert any(text.endswith("bicycle ticket") for text in model.asked)
    model.asked.clear()
    assert (recalled(embedding, "hound")[0], model.asked) == ("my dog", ["hound"])
    assert "my dog" not in recalled(embedding, "hound", exclude="s1")


@pytest.mark.parametrize("how", ["edit", "redact", "delete", "clear", "purge", "erase"])
def test_a_vector_goes_with_what_its_message_said(repo, embedding, model, url, how):
    car, _ = chat(repo, "my car", "my dog")
    embedding.update_index()
    before = len(stored(url, repo, "vectors"))
    {  # By a process that has no embedder.
        "edit": lambda: repo.update_message("chat", car.message_id, content="new"),
        "redact": lambda: repo.redact_message("chat", car.message_id, "new"),
        "delete": lambda: repo.delete_message("chat", car.message_id),
        "clear": lambda: repo.clear_messages("chat"),
        "purge": lambda: repo.purge_session("chat"),
        "erase": lambda: repo.erase_owner(),
    }[how]()
    left = len(stored(url, repo, "vectors"))
    assert left == (before - 69 if how in ("edit", "redact", "delete") else 0)
    assert stored(url, repo, "words") == b""
    model.asked.clear()
    embedding.update_index()
    assert model.asked == ["new"] * (how in ("edit", "redact"))


def test_an_edit_while_the_model_works_wins(connect, url, repo, embedding, model):
    [car] = chat(repo, "car")
    with Repository(url) as other:
        edit = other.for_owner(repo.owner).update_message
        model.meanwhile = lambda _: edit("chat", car.message_id, content="dog")
        embedding.update_index()
    assert stored(url, repo, "vectors") == b""
    model.meanwhile = lambda _: None
    assert recalled(embedding, "hound") == ["dog"]


def test_a_failing_embedder_loses_nothing_and_a_new_model_resumes(connect, url, repo, embedding):
    apart(repo, "my car", *map(str, range(19)))
    assert (embedding.update_index(), embedding.update_index()) == (20, 0)
    new = Model("other")
    new.meanwhile = lambda _: new.asked and 1 / 0
    changed = connect(url, embedder=new.embedder).for_owner(repo.owner)
    with pytest.raises(ZeroDivisionError):
        changed.update_index()
    with pytest.warns(ChatLedgerWarning, match="ZeroDivisionError"):
        assert recalled(changed, "cars") == ["my car"]
    new.meanwhile = lambda _: None
    assert 0 < changed.update_index() < 20
    assert (len(new.asked), recalled(changed, "automobile")[0]) == (20, "my car")
    with changed.transaction() as joined, pytest.raises(InvalidInputError, match="transaction"):
        joined.update_index()


@pytest.mark.parametrize("answer", [[], [[]], [["secret"]], [[float("nan")]], [1.0], [[1], [2]]])
def test_bad_vectors_are_refused(answer):
    with Repository("sqlite://", embedder=Embedder("bad", lambda _: answer)) as repo:
        repo.upgrade()
        chat(repo, "secret")
        with pytest.raises(InvalidInputError, match="embedder") as raised:
            repo.update_index()
    assert "secret" not in str(raised.value)


def test_an_async_embedder_serves_both_repositories_on_one_loop(connect, url, repo, model):
    loops = set()

    async def embed(texts):
        loops.add(asyncio.get_running_loop())
        return model.embed(texts)

    chats = connect(url, embedder=Embedder("bag", embed)).for_owner(repo.owner)
    apart(chats, "my car", "my dog")
    assert (recalled(chats, "hound")[0], len(loops)) == ("my dog", 1)


@only_plain
def test_words_and_vectors_are_encrypted_and_rotated(root, connect, empty_url, model):
    plain = connect(empty_url, embedder=model.embedder)
    apart(plain, "my car", "marigold")
    plain.update_index()
    assert root.enable_search_index() == 2
    expected, vectors = plain.recall("automobile marigolds"), stored(empty_url, root, "vectors")
    for keys in [OLD], [NEW, OLD]:
        connect(empty_url, keys=keys).reencrypt()
        keyed = connect(empty_url, keys=keys[:1], embedder=model.embedder)
        assert (keyed.recall("automobile marigolds"), keyed.update_index()) == (expected, 0)
        assert len(keyed.search("marigold").items) == 1
        assert b"marigold" not in raw_dump(empty_url) + stored(empty_url, root, "words")
        assert vectors[:70] not in stored(empty_url, root, "vectors")


def test_a_moved_session_is_indexed_anew_for_its_new_owner(root, connect, empty_url, model):
    both = connect(empty_url, embedder=model.embedder)
    chat(both.for_owner("guest"), "my car")
    both.update_index(all_owners=True)
    both.move_session("chat", from_owner="guest", to_owner="ann")
    assert execute(empty_url, "SELECT * FROM chatledger_segments") == []
    assert recalled(both.for_owner("ann"), "automobile") == ["my car"]


@only_plain
def test_a_redaction_leaves_no_word_in_a_hosts_sqlite_file(tmp_path):
    repo = Repository(plain_engine(f"sqlite:///{tmp_path}/chat.db"))
    repo.upgrade()
    secret, _ = chat(repo, "marigold", " ".join(f"w{number}" for number in range(5000)))
    for _ in range(3):
        repo.enable_search_index()
        repo.append("chat", user("more"))
    repo.redact_message("chat", secret.message_id)
    assert b"marigold" not in (tmp_path / "chat.db").read_bytes()


def test_the_tool_gives_dated_passages_of_one_owner_within_its_budget(tmp_path):
    url = f"sqlite:///{tmp_path}/chat.db"
    with Repository(url) as root:
        root.upgrade()
        chat(root.for_owner("bob"), "invoice of bob")
        ann = root.for_owner("ann")
        ann.create_session(key="old", title="Tax")
        asked = Message(role="user", content="My invoices?", created_at=86_399_000)
        ann.append(
            "old", asked, Message(role="assistant", content="To Zoë.", created_at=86_399_500)
        )
        tool = RecallTool(ann, timezone=timezone(timedelta(hours=1), "CET"))
        said = [{"role": "user", "text": "My invoices?"}, {"role": "assistant", "text": "To Zoë."}]
        expected = {"results": [{"date": "1970-01-02 00:59 CET", "chat": "Tax", "messages": said}]}
        assert json.loads(tool(query="invoice", since="1970-01-02", until="1970-01-02")) == expected
        assert json.loads(tool(query="invoice", since="", until="1970-01-01")) == {"results": []}
        for bad in {}, {"query": "a", "owner": "bob"}, {"query": "a", "since": "May"}:
            assert list(json.loads(tool(**bad))) == ["error"]
        assert tool.parameters["required"] == ["query"]
        chat(ann, *[f"{'文' * 900} invoice {'x ' * 900}"] * 30)
        for budget in (500, 1200):
            answer = RecallTool(ann, max_tokens=budget, exclude="old")(query="invoice")
            assert estimate_tokens(ChatMessage(role="tool", content=answer)) <= budget
            assert "invoice" in answer
            assert "Zoë" not in answer

    async def ask():
        async with AsyncRepository(url) as chats:
            return await RecallTool(chats.for_owner("bob"))(query="invoices")

    assert "invoice of bob" in asyncio.run(ask())


@pytest.mark.skipif(not os.environ.get("CHATLEDGER_TEST_MINILM"), reason="it downloads a model")
def test_a_real_model_finds_a_paraphrase():
    from benchmarks.locomo import minilm

    with Repository("sqlite://", embedder=minilm()) as repo:
        repo.upgrade()
        said = [
            "Peanuts make my throat swell up.",
            "My sister moved to Lisbon.",
            "I drive a Volvo.",
        ]
        apart(repo, *said)
        questions = ["food allergies", "Where does family live?", "Which car?"]
        assert [recalled(repo, question)[0] for question in questions] == said
