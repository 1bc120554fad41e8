"""A deepagents team can be read whole, exported, and totalled by agent to the token."""

import io

import pytest
from langgraph.types import Command

from benchmarks.team import EDIT, TOKENS, team
from chatledger.cli import main
from chatledger.integrations.langchain import ChatLedgerCallback
from chatledger.integrations.langgraph import ChatLedgerSaver

THREAD = {"configurable": {"thread_id": "s"}}
SAID = [
    "Write the report",
    "Brief for the researcher",
    "Found tides",
    "The researcher says",
    "Brief for the mailer",
    "Sent to legal",
    "The mailer says",
    "The lead says",
]


@pytest.mark.parametrize("mode", ["sync", "async, with the callback"])
def test_parallel_sub_agents_and_an_edited_approval(
    chats, async_chats, url, run, capsys, monkeypatch, mode
):
    def ask(given):  # Each time in a worker that remembers nothing.
        if mode == "sync":
            return team(ChatLedgerSaver(chats)).invoke(given, THREAD)
        config = THREAD | {"callbacks": [ChatLedgerCallback()]}
        return run(team(ChatLedgerSaver(async_chats)).ainvoke(given, config))

    ask({"messages": [{"role": "user", "content": SAID[0]}]})
    inbox = {one.name: one.waiting_for for one in chats.list_runs(status="waiting").items}
    assert inbox == {"lead": [], "mailer": ["mailer-0-0"]}
    assert [m.text for m in chats.list_messages("s") if m.role == "user"] == SAID[:1]

    state = ask(Command(resume={"decisions": [EDIT]}))
    assert [m.text for m in chats.list_messages("s")] == [m.text for m in state["messages"]]
    runs = {one.name: one for one in chats.list_runs("s").items}
    lead = runs["lead"].run_id
    assert {name: (one.status, one.parent_id, one.call_id) for name, one in runs.items()} == {
        "lead": ("complete", 0, ""),
        "researcher": ("complete", lead, "lead-0-0"),
        "mailer": ("complete", lead, "lead-0-1"),
    }
    for name in "researcher", "mailer":
        own = chats.list_messages("s", run=runs[name].run_id)
        assert [m.role for m in own] == ["user", "assistant", "tool", "assistant"]
    totals = {one.name: (one.total_tokens, one.messages) for one in chats.usage(by="name")}
    assert totals == {name: (2 * tokens, 2) for name, tokens in TOKENS.items()}

    monkeypatch.setenv("CHATLEDGER_URL", url)
    assert main(["show", "s", "--owner", chats.owner]) == 0
    pages = [capsys.readouterr().out]
    for kind in "markdown", "chatledger":
        chats.export_file(file := io.BytesIO(), format=kind)
        pages.append(file.getvalue().decode())
    for page in pages:
        assert [text for text in SAID if text not in page] == []
