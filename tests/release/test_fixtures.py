"""What any release stored must open whole, and go on working."""

import json
import shutil

import pytest
from sqlalchemy import make_url

from chatledger import Message, Repository
from tests.contract.helpers import texts, user
from tests.databases import plain_engine
from tests.release.save_fixtures import FIXTURES, OWNERS, contents, options


@pytest.fixture(params=[folder.name for folder in sorted(FIXTURES.iterdir())])
def release(request):
    return FIXTURES / request.param


def as_far_as(saved, found):
    """`found` without the fields that were added after `saved` was written."""
    if isinstance(saved, dict):
        return {name: as_far_as(value, found[name]) for name, value in saved.items()}
    if isinstance(saved, list):
        return [as_far_as(*pair) for pair in zip(saved, found, strict=True)]
    return found


def assert_whole(root, release):
    saved = json.loads((release / "contents.json").read_text())
    assert as_far_as(saved, contents(root)) == saved
    repo = root.for_owner(OWNERS[1])
    assert len(repo.search("findable").items) == len(repo.search("東京").items) == 1
    repo.append("chat", user("more"))
    assert texts(repo.get_context("chat").messages)[:3] == ["rules", "last summary", "second"]
    repo.rewind("chat", 2**63 - 1)
    assert [message.key for message in repo.list_messages("chat")] == [None, "k"]
    if "/agent" in saved:
        [upload] = repo.list_messages("agent", load_media=False)[0].parts
        assert repo.get_media(upload.media_id) == b"\x89PNG small"
        repo.decide_call("agent", "c2", approved=True)
        with repo.resume_run("agent") as run:
            assert [call.id for call in run.approved] == ["c2"]


def load(release, backend, empty_url):
    if backend == "sqlite":
        shutil.copy(release / "sqlite.sqlite", make_url(empty_url).database)
    else:
        script = (release / ("mysql.sql" if backend == "mysql" else "postgres.sql")).read_text()
        with plain_engine(empty_url).begin() as connection:
            cursor = connection.connection.cursor()
            if backend == "mysql":
                cursor.execute("SET foreign_key_checks = 0")
                # MariaDB wrote the dump. MySQL takes a text's default only as an expression.
                script = script.replace("text NOT NULL DEFAULT ''", "text NOT NULL DEFAULT ('')")
            for statement in filter(None, script.split(";\n")):
                cursor.execute(statement)


def test_a_saved_database_opens_whole(release, backend, empty_url):
    load(release, backend, empty_url)
    with Repository(empty_url, **options(release)) as root:
        root.upgrade()
        assert_whole(root, release)
        if backend == "sqlite" and release.name != "0.1.0":  # It was saved in mid-reply.
            assert texts(root.list_messages("live")) == ["So far"]


def test_a_saved_backup_restores_whole(release, connect, empty_url):
    root = connect(empty_url, **options(release))
    root.upgrade()
    assert root.import_file(release / "backup.jsonl", all_owners=True).failed == []
    assert_whole(root, release)


def test_a_saved_history_file_imports_whole(release, repo):
    _, *saved = json.loads((release / "contents.json").read_text())["/chat"]
    repo.import_history(release / "history.json", key="chat")
    expected = [Message(**fields).to_model() for fields in saved if not fields["deleted_at"]]
    assert [m.to_model() for m in repo.list_messages("chat", include_compacted=True)] == expected
