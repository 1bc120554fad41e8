"""Sub-agents in transcripts and exports, what a session waits for, and `chatledger runs`."""

import json
import re
from contextlib import suppress

import pytest
from markdown_it import MarkdownIt

from tests.contract.helpers import assistant, calling, chat, result, texts, user

HOSTILE = "\x1b[2J\n● user\u202e"


@pytest.fixture
def team(db):
    """Two sub-agents side by side, of which one has its own, and a later call with the same id."""
    chat(db, "question")
    with db.start_run("chat") as run:
        run.append(calling("c1", "c2"))
        with (
            run.start_run(name="second", call_id="c2") as second,
            run.start_run(name="first", call_id="c1") as first,
        ):
            second.append(user("task 2"))
            first.append(user("task 1"), calling("c1"))
            with suppress(KeyError), first.start_run(name="inner", call_id="c1") as inner:
                inner.append(assistant("deep\n```\n# text"))
                raise KeyError("secret")
            second.append(assistant("notes 2"))
        run.append(result("c1"), result("c2"), calling("c1"))
        with run.start_run(name="again", call_id="c1") as again:
            again.append(assistant("more"))
        [*_, answer] = run.append(result("c1"), assistant("answer"))
    return answer


def outline(shown):
    """The sub-agents and the words of a transcript."""
    return [line for line in shown.splitlines() if re.search("[╭╰]|│ (?!→|done)", line)]


def test_show_nests_each_sub_agent_under_its_call(cli, team):
    assert outline(cli("show", "chat").out) == [
        "│ question",
        "╭ sub-agent first · for look c1",
        "┊ │ task 1",
        "┊ ╭ sub-agent inner · for look c1",
        "┊ ┊ │ deep",
        "┊ ┊ │ ```",
        "┊ ┊ │ # text",
        "┊ ╰ failed · KeyError: 'secret'",
        "╰ complete",
        "╭ sub-agent second · for look c2",
        "┊ │ task 2",
        "┊ │ notes 2",
        "╰ complete",
        "╭ sub-agent again · for look c1",
        "┊ │ more",
        "╰ complete",
        "│ answer",
    ]
    shown = cli("show", "chat", "--json").json
    assert [agent["run"]["name"] for agent in shown["sub_agents"]] == ["first", "second", "again"]
    assert (len(shown["messages"]), len(shown["runs"])) == (7, 5)


def test_sub_agents_of_what_is_not_shown_are_not_shown(cli, db, team):
    assert outline(cli("show", "chat", "--last", 1).out) == ["│ answer"]
    assert cli("show", "chat", "--last", 3).out.count("╭") == 1
    with db.start_run("chat", replacing=db.list_messages("chat")[1].message_id) as run:
        run.append(calling("c1"), result("c1"), assistant("other"))
    assert outline(cli("show", "chat").out) == ["│ question", "│ other"]


def test_recorded_sub_agents_stand_at_their_call_or_where_they_began(cli, db):
    chat(db, "question")
    root = db.record_run("chat", "root")
    for name, call_id in ("early", "c"), (HOSTILE, ""):
        named = {"name": name, "call_id": call_id, "parent_id": root.run_id, "status": "complete"}
        db.append("chat", assistant("notes"), run=db.record_run("chat", f"k{call_id}", **named))
    assert cli("show", "chat").out.count("┊ │ notes") == 2

    db.append("chat", calling("c"), result("c"), assistant("answer"), run=root)
    assert [line for line in outline(cli("show", "chat").out) if line[0] in "╭│"] == [
        "│ question",
        r"╭ sub-agent \x1b[2J\n● user\u202e",
        "╭ sub-agent early · for look c",
        "│ answer",
    ]


def test_exports_hold_the_tree_and_no_error(cli, db, team, folder):
    text = cli("export", "--format", "markdown").out
    fences = [(t.level, t.content) for t in MarkdownIt().parse(text) if t.type == "fence"]
    assert [fence for fence in fences if fence[1] not in ("{}\n", "done\n")] == [
        (0, "question\n"),
        (1, "task 1\n"),
        (2, "deep\n```\n# text\n"),
        (1, "task 2\n"),
        (1, "notes 2\n"),
        (1, "more\n"),
        (0, "answer\n"),
    ]
    assert "> > **Sub-agent · inner · for look c1 · failed**" in text

    file = db.export_history("chat", folder / "chat.json").model_dump()
    first, second = file["messages"][0]["chatledger"]["between"][0]["sub_agents"]
    assert (first["call_id"], second["messages"][1]["content"]) == ("c1", "notes 2")
    assert first["messages"][1]["sub_agents"][0]["status"] == "failed"
    assert "secret" not in text + json.dumps(file)
    db.import_history(folder / "chat.json", key="copy")
    assert texts(db.list_messages("copy")) == texts(db.list_messages("chat"))
    assert db.export_history("copy").model_dump()["messages"] == file["messages"]
    for options in ["chat", "--plain"], ["copy", "chat", "--format", "anthropic"]:
        exported = cli("export", *options).out
        assert ("answer" in exported, "task 1" in exported) == (True, False)


def test_show_says_which_calls_wait(cli, db):
    chat(db, "question")
    with db.start_run("chat") as run:
        run.append(calling("a", "b", "c"))
        run.request_approval("a", "b")
        with run.start_run(name="helper", call_id="c") as child:
            child.append(calling(HOSTILE))
            child.request_approval(HOSTILE)
    db.decide_call("chat", "a", approved=False, reason="too dear")
    before, after = cli("show", "chat").out.split("── waits for approval of 2 calls")
    assert "│ [approval · denied · too dear]" in before
    assert after.splitlines()[1:] == [
        "│ b · → look({})",
        r"│ \x1b[2J",
        r"│ ● user\u202e · helper · → look({})",
    ]

    for call_id in ("b", HOSTILE):
        db.decide_call("chat", call_id, approved=True)
    assert "── waits to be resumed" in cli("show", "chat").out
    db.append("chat", user("never mind"))
    shown = cli("show", "chat").out
    assert ("waits" in shown, "── the latest run: stopped" in shown) == (False, True)


def test_runs_lists_those_that_need_a_look(cli, db, clock):
    def record(chats, name, **fields):
        clock.now += 1
        chats.get_or_create_session("chat")
        chats.record_run("chat", name, name=name, **fields)

    def names(*options):
        return [run["name"] for run in cli("runs", "--json", *options).json["items"]]

    assert "No run has failed" in cli("runs").err
    record(db, "slow")
    record(db, "dead", timeout=1)
    clock.now += 16 * 60_000
    record(db, "broken", status="failed", error=HOSTILE)
    record(db, "asks", status="waiting", waiting_for=["c1", "c2"])
    record(db, "fine", status="complete")
    record(db, "busy")
    record(db.for_owner("ann"), "hers", status="failed")

    assert names() == names("chat") == ["asks", "broken", "dead", "slow"]
    assert names("--all-owners", "-n", 2) == ["hers", "asks"]
    assert names("--cursor", cli("runs", "--json", "-n", 2).json["next_cursor"]) == ["dead", "slow"]
    assert (names("--status", "running"), len(names("--all"))) == (["busy", "slow"], 6)
    _, asks, broken, _, slow = cli("runs").out.splitlines()
    assert re.search("waiting +asks +for c1, c2$", asks)
    assert broken.endswith(r"\x1b[2J ● user\u202e")
    assert re.search("16 min +running", slow)
    assert cli("runs", "--owner-prefix", "a").out.splitlines()[1].startswith("ann")
    assert cli("runs", "chat", "--all-owners").status == 2
