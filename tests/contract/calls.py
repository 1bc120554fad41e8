"""One call of every public method, for the tests that must hold for all of them."""

import io
from datetime import timedelta

import pytest

from chatledger import InvalidInputError, Message, NotFoundError, Repository, Usage
from tests import sealed
from tests.contract.helpers import assistant, calling, chat, result, system, user

# Calls that reach no rows of their own, and calls that an owner's view refuses.
PLUMBING = {"upgrade", "close", "for_owner", "owner", "using", "transaction"}
ROOT_ONLY = {"distribute", "reencrypt", "move_session", "enable_search_index", "claim_media"}
HISTORY = b'{"version": 1, "messages": [{"message": {"content": "imported"}}]}'
JSONL = b'{"messages": [{"role": "user", "content": "imported"}]}'


def fill(repo):
    """A session with the key "chat"; returns one of its messages and a plan to compact it."""
    reply = Message(role="assistant", content="secret", prompt_tokens=5)
    stored = chat(
        repo, system("secret"), user("secret"), reply, user("secret"), assistant("secret")
    )
    return stored[3], repo.plan_compaction("chat", keep_turns=1)


def _stream(repo, session):
    with repo.stream_message(session) as stream:
        stream.add_text("streamed")


def _run(repo, session):
    with repo.start_run(session) as run:
        run.append(calling("c"))
        run.request_approval("c")


def _resume(repo, session):
    with repo.resume_run(session) as run:
        run.append(result("c"))


def _refused(error, call, *arguments):
    with pytest.raises(error):
        call(*arguments)


def _export(repo, **options):
    target = io.BytesIO()
    repo.export_file(target, format="chatledger", **options)
    return target.getvalue()


def naming_calls(repo, session, message_id, plan):
    """The calls that name a session, in an order in which its owner can make them all."""
    return {
        "get_session": lambda: repo.get_session(session),
        "update_session": lambda: repo.update_session(session, title="changed"),
        "append": lambda: repo.append(session, user("appended")),
        "stream_message": lambda: _stream(repo, session),
        "follow_message": lambda: list(repo.follow_message(session, message_id)),
        "stop_message": lambda: repo.stop_message(session, message_id),
        "start_run": lambda: _run(repo, session),
        "list_runs": lambda: repo.list_runs(session),
        "follow_run": lambda: list(repo.follow_run(session)),
        "decide_call": lambda: repo.decide_call(session, "c", approved=True),
        "resume_run": lambda: _resume(repo, session),
        "stop_run": lambda: repo.stop_run(session),
        "record_run": lambda: repo.record_run(session, "recorded", status="failed", error="secret"),
        "get_message": lambda: repo.get_message(session, message_id),
        "list_messages": lambda: repo.list_messages(session, after=message_id, variants=True),
        "list_turns": lambda: repo.list_turns(session, last=2, before=message_id, variants=True),
        "list_compacted_messages": lambda: repo.list_compacted_messages(session),
        "get_context": lambda: repo.get_context(session, max_messages=6),
        "plan_compaction": lambda: repo.plan_compaction(session, keep_turns=1),
        "apply_compaction": lambda: repo.apply_compaction(plan, "summary"),
        "update_message": lambda: repo.update_message(session, message_id, content="changed"),
        "redact_message": lambda: repo.redact_message(session, message_id),
        "delete_message": lambda: repo.delete_message(session, message_id),
        "restore_message": lambda: repo.restore_message(session, message_id),
        "compact_messages": lambda: repo.compact_messages(session, "summary"),
        "fork_session": lambda: repo.fork_session(session, at=message_id),
        "get_messages": lambda: repo.get_messages(session, [message_id, "key"]),
        "branch": lambda: repo.branch(session, message_id),
        "list_variants": lambda: repo.list_variants(session, message_id),
        "switch_variant": lambda: repo.switch_variant(session, message_id),
        "arrange_messages": lambda: repo.arrange_messages(session, [message_id]),
        "set_state": lambda: repo.set_state(session, {"name": "secret"}),
        "get_state": lambda: repo.get_state(session),
        "rewind": lambda: repo.rewind(session, message_id),
        "search": lambda: repo.search("secret", session=session),
        "usage": lambda: repo.usage(session),
        "record_usage": lambda: repo.record_usage(
            Usage(prompt_tokens=1), model="m", session=session
        ),
        "export_history": lambda: repo.export_history(session),
        "export_file": lambda: _export(repo, sessions=[session]),
        "import_history": lambda: repo.import_history(io.BytesIO(HISTORY), into=session),
        "clear_messages": lambda: repo.clear_messages(session),
        "delete_session": lambda: repo.delete_session(session),
        "restore_session": lambda: repo.restore_session(session),
        "purge_session": lambda: repo.purge_session(session),
    }


def sweeping_calls(repo):
    """The calls that reach all of an owner's sessions, or make one."""
    return {
        "list_sessions": lambda: repo.list_sessions(),
        "list_previews": lambda: repo.list_previews(),
        "search": lambda: repo.search("secret"),
        "recall": lambda: repo.recall("secret", around=1),
        "update_index": lambda: repo.update_index(),
        "get_media": lambda: _refused(NotFoundError, repo.get_media, "0" * 64),
        "get_states": lambda: repo.get_states([1]),
        "put_media": lambda: repo.put_media(b"secret", "text/plain"),
        "move_media": lambda: (
            repo.move_media() if sealed.IS_ON else _refused(InvalidInputError, repo.move_media)
        ),
        "usage": lambda: repo.usage(by="day"),
        "export_file": lambda: _export(repo),
        "get_or_create_session": lambda: repo.get_or_create_session("chat"),
        "create_session": lambda: repo.create_session(),
        "import_file": lambda: repo.import_file(io.BytesIO(JSONL), format="openai_chat"),
        "purge": lambda: repo.purge(deleted_for=timedelta(0), idle_for=timedelta(days=1)),
        "erase_owner": lambda: repo.erase_owner(),
    }


PUBLIC = {name for name in dir(Repository) if not name.startswith("_")}
