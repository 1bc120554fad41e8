"""Saves what this version stores, for later ones to open: `python -m tests.release.save_fixtures`.

Needs both test servers, and their `pg_dump` and `mariadb-dump`. It writes two folders: one with the
defaults, and one that is encrypted and has its media by reference.
"""

import asyncio
import io
import json
import re
import subprocess
import tempfile
from contextlib import suppress
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path

from pydantic_core import to_jsonable_python
from sqlalchemy import make_url

import chatledger as cl
from tests.contract.helpers import assistant, calling, chat, result, system, user
from tests.databases import execute, new_database
from tests.media.samples import photo
from tests.sealed import KEY

FIXTURES = Path(__file__).with_name("fixtures")
OWNERS = ["", "Zoë 😀"]
ODD = "nul \0 escape \ufdd0 quote ' \" \\ % 東京"


def fill(repo):
    """Every field, kind of part and state of a message or session."""
    parts = [
        cl.ReasoningPart(text="hm", signature="c2ln", provider="anthropic"),
        cl.TextPart(text="findable", extras={"anthropic": {"citations": None}}),
        cl.ImageUrlPart(url="https://example.com/a.png", detail="low"),
        cl.ImagePart(data="AA==", mime_type="image/png"),
        cl.AudioPart(data="AA==", mime_type="audio/wav"),
        cl.FilePart(file_id="file-1", provider="openai_responses", filename="a.pdf"),
        cl.OpaquePart(provider="gemini", data={"z": 1, "a": [ODD]}),
    ]
    usage = cl.Usage(prompt_tokens=9, completion_tokens=4, cached_tokens=3, reasoning_tokens=2)
    keyed = cl.Message(role="user", content=ODD, key="k", message_id=2**63 - 1, metadata={"b": ODD})
    failed = result("c1", "no").model_copy(update={"is_error": True})
    reply = assistant(parts=parts, name="agent", model="m", usage=usage)
    later = user("second"), assistant("old", reasoning_content="hm", usage=usage), user("gone")
    *_, second, old, gone = chat(repo, system("rules"), keyed, calling("c1"), failed, reply, *later)
    for summary in ("first summary", "last summary"):
        repo.compact_messages("chat", summary, before=second.message_id)
    repo.update_message("chat", old.message_id, content="edited")
    repo.delete_message("chat", gone.message_id)
    with suppress(KeyError), repo.stream_message("chat") as stream:
        stream.add_tool_call(id="c2", name="look", arguments='{"half')
        raise KeyError
    repo.update_session("chat", title=ODD, provider=1, model="m", metadata={"z": 1.5, "a": None})
    repo.delete_session(repo.fork_session("chat", key="fork").session_id)
    sample = json.loads((Path(__file__).parents[2] / "examples/history.json").read_text())
    repo.import_history(io.BytesIO(json.dumps({**sample, "later": 1}).encode()), key="imported")


def fill_product(repo):
    """Nested variants, one with a summary of its own, and a cost, a photo and state."""
    usage = cl.Usage(prompt_tokens=9, cache_write_tokens=5, cost=Decimal("0.000123"))
    paid = assistant("cut", model="m", usage=usage, finish_reason="length")
    repo.create_session(key="lines", title="Porto")
    question, first = repo.append("lines", photo(size=13_000), paid, state={"step": [1, ODD]})
    repo.branch("lines", first.message_id)
    second, more = repo.append("lines", assistant("again"), user("more"))
    repo.compact_messages("lines", "summary of a line", before=more.message_id)
    repo.branch("lines", question.message_id)
    repo.append("lines", user("edited"), assistant("other"))
    repo.switch_variant("lines", second.message_id)
    repo.set_state(repo.create_session(key="binned").key, {"kept": True})
    repo.delete_session("binned")
    repo.set_state(None, {"sketch": b"\x89\0"})


def fill_runs(repo):
    """An upload, a run with a sub-agent, one that failed and one that waits, and their spend."""
    usage = cl.Usage(prompt_tokens=7, completion_tokens=2, cost=Decimal("0.25"))
    upload = repo.put_media(b"\x89PNG small", "image/png")
    repo.create_session(key="agent")
    with repo.start_run("agent", key="first", name="lead") as run:
        run.append(cl.ChatMessage(role="user", parts=[upload]), calling("c1"))
        with run.start_run(name="helper", call_id="c1") as child:
            child.append(user("brief"), assistant("notes", model="m", usage=usage))
        run.append(result("c1", "notes"), assistant("done", model="m", usage=usage))
    repo.record_usage(usage, model="titles", session="agent", key="title")
    repo.record_run("agent", "theirs", status="failed", error=ODD)
    with repo.start_run("agent") as run:
        run.append(user("book it"), calling("c2"))
        run.request_approval("c2")


def options(folder):
    """What a repository needs to open the fixtures in `folder`."""
    return {"keys": [KEY], "media": "database"} if folder.name.endswith("-sealed") else {}


def dumped(values):
    return [to_jsonable_python(value) for value in values]


def contents(root):
    """All that the public API shows. Reading a deleted session means restoring it for a moment."""
    found = {"spend of an erased owner": dumped(root.for_owner("heir").usage(by="model"))}
    for repo in map(root.for_owner, OWNERS):
        found[f"state of {repo.owner}"] = repr(repo.get_state(None))
        for session in repo.list_sessions().items + repo.list_sessions(deleted=True).items:
            with suppress(KeyError), repo.transaction() as view:
                view.restore_session(session.key)
                stored = view.list_messages(
                    session.key, include_compacted=True, include_deleted=True
                )
                name = f"{repo.owner}/{session.key}"
                found[name] = dumped([session, *stored])
                found[f"state of {name}"] = repr(view.get_state(session.key))
                found[f"spend of {name}"] = dumped(view.usage(session.key, by=["run", "model"]))
                runs = view.list_runs(session.key).items
                found[f"runs of {name}"] = dumped(runs)
                found[f"sub-agents of {name}"] = [
                    dumped(view.list_messages(session.key, run=run.run_id))
                    for run in runs
                    if run.parent_id
                ]
                found[f"variants of {name}"] = [
                    variant.model_dump(mode="json")
                    for message in stored
                    if session.key == "lines" and not message.is_summary
                    for variant in view.list_variants(session.key, message.message_id)
                ]
                raise KeyError
    return found


def dump(backend, url):
    url = make_url(url)
    command = ["pg_dump", "--no-owner", "--inserts", url.render_as_string(hide_password=False)]
    if backend == "mysql":
        command = ["mariadb-dump", "--compact", "--hex-blob", "--default-character-set=utf8mb4"]
        command += [f"-h{url.host}", f"-P{url.port or 3306}", f"-u{url.username}", url.database]
    script = subprocess.check_output(command, text=True)
    # Comments, and commands for the servers' own shells.
    return re.sub(r"^(--.*|\\.*|/\*M?!.*|)\n", "", script, flags=re.MULTILINE)


async def save_frameworks(path):
    """One turn of each framework, for an owner that is named after it."""
    from tests.integrations import conftest  # noqa: F401  It switches their tracing off.
    from tests.integrations.test_across_frameworks import TURNS

    async with cl.AsyncRepository(f"sqlite:///{path}") as root:
        await root.upgrade()
        for turn in TURNS:
            await turn(root.for_owner(turn.__name__), "Oslo")


def save(folder, scratch):
    folder.mkdir(parents=True)  # What a release saved is never written again.
    with new_database("sqlite", scratch) as url, cl.Repository(url, **options(folder)) as root:
        root.upgrade()
        root.enable_search_index()
        for repo in map(root.for_owner, OWNERS):
            fill(repo)
            fill_product(repo)
            fill_runs(repo)
        fill_runs(root.for_owner("gone"))
        root.for_owner("gone").erase_owner(bill_to="heir")
        root.export_file(folder / "backup.jsonl", format="chatledger", all_owners=True)
        root.export_history("chat", folder / "history.json", include_compacted=True)
        (folder / "contents.json").write_text(json.dumps(contents(root)) + "\n")
        with root.stream_message(root.create_session(key="live").key, save_interval=0) as reply:
            reply.add_text("So far")
            execute(url, f"VACUUM INTO '{folder / 'sqlite.sqlite'}'")
    for backend in ("postgres", "mysql"):
        with new_database(backend, scratch) as url, cl.Repository(url, **options(folder)) as root:
            root.upgrade()
            root.enable_search_index()
            root.import_file(folder / "backup.jsonl", all_owners=True)
            (folder / f"{backend}.sql").write_text(dump(backend, url))


if __name__ == "__main__":
    release = FIXTURES / version("chatledger")
    for folder in release, release.with_name(f"{release.name}-sealed"):
        with tempfile.TemporaryDirectory() as scratch:
            save(folder, Path(scratch))
    asyncio.run(save_frameworks(release / "frameworks.sqlite"))
