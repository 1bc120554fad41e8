"""Two databases on one object store: each deletes only its own objects."""

import shutil
import uuid
from datetime import timedelta
from functools import partial

import pytest
from sqlalchemy import make_url

from chatledger import ChatLedgerWarning, InvalidInputError, Repository, StorageError
from chatledger.db.schema import metadata
from tests.contract.helpers import chat
from tests.databases import execute, new_database, plain_engine
from tests.faults.clients import on_servers
from tests.media.samples import models, photo
from tests.sealed import only_plain

NOW = timedelta(0)
pytestmark = [only_plain, pytest.mark.filterwarnings("ignore:unused media files stay")]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "media"


@pytest.fixture
def original(empty_url, folder):
    with Repository(empty_url, media=folder.as_uri()) as repo:
        repo.upgrade()
        yield repo


@pytest.fixture
def other_url(backend, tmp_path):
    with new_database(backend, tmp_path) as url:
        yield url


def copy_database(source, target):
    """Every row, as a dump carries it."""
    with Repository(target) as repo:
        repo.upgrade()
    with plain_engine(source).connect() as reader, plain_engine(target).begin() as writer:
        for table in metadata.sorted_tables:
            writer.execute(table.delete())
            if rows := reader.execute(table.select()).mappings().all():
                writer.execute(table.insert(), [dict(row) for row in rows])


def files(folder):
    return set(folder.rglob("*.*"))


def test_no_call_of_a_copy_deletes_the_originals_objects(original, empty_url, other_url, folder):
    keys = "edit", "redact", "move", "session", "rest"
    ids = {key: chat(original, photo(n), key=key)[0].message_id for n, key in enumerate(keys)}
    original.claim_media()  # A copy does not inherit this either.
    copy_database(empty_url, other_url)
    chat(original, photo(9), key="later")
    before = files(folder)
    with Repository(other_url, media=folder.as_uri()) as copy:
        with pytest.warns(ChatLedgerWarning, match="claim_media"):
            copy.update_message("edit", ids["edit"], parts=[])
        copy.redact_message("redact", ids["redact"])
        copy.move_session("move", from_owner="", to_owner="bob")
        assert copy.purge_session("session").media_left == 1
        copy.move_media(all_owners=True)
    with Repository(other_url, media=folder.as_uri(), keys=[bytes(32)]) as copy:
        copy.reencrypt()
        for dry_run in (True, False):
            report = copy.purge(idle_for=NOW, all_owners=True, dry_run=dry_run)
            assert (report.media, report.media_left) == (2, 6)
        with pytest.raises(StorageError, match=r"not complete.*claim-media"):
            copy.erase_owner()
    assert files(folder) == before
    assert (original.erase_owner().media, files(folder)) == (6, set())


def test_the_original_spares_what_a_copy_uploaded(original, empty_url, other_url, folder):
    chat(original, photo(1))
    copy_database(empty_url, other_url)
    with Repository(other_url, media=folder.as_uri()) as copy:
        chat(copy, photo(1), photo(2), key="new")
        report = original.purge(idle_for=NOW, all_owners=True)
        assert (report.media, report.media_left) == (1, 2)
        assert models(copy.list_messages("new")) == [photo(1), photo(2)]


@pytest.mark.parametrize("change", ["copied", "put back", "empty"])
def test_another_file_is_another_database(tmp_path, folder, change):
    path, aside = tmp_path / "chat.db", tmp_path / "aside.db"
    with Repository(f"sqlite:///{path}", media=folder.as_uri()) as repo:
        repo.upgrade()
        chat(repo, photo())
    if change == "put back":
        shutil.copy(path.rename(aside), path)
    else:
        shutil.copy(path, aside)
        path.write_bytes(b"")
    with Repository(
        f"sqlite:///{aside if change == 'copied' else path}", media=folder.as_uri()
    ) as r:
        r.upgrade()
        assert (r.purge(idle_for=NOW).media_left, len(files(folder))) == (1, 1)


def test_unmarked_objects_are_read_and_go_once_claimed(original, empty_url, folder):
    chat(original, photo())
    [file], token = files(folder), uuid.uuid4().hex
    file.rename(file.with_suffix(f".{token}"))
    file.with_suffix(f".{uuid.uuid4().hex}#1").write_bytes(b"a killed upload")
    execute(empty_url, f"UPDATE chatledger_media SET token = '{token}'")
    assert models(original.list_messages("chat")) == [photo()]
    with pytest.raises(StorageError, match="claim_media"):
        original.erase_owner()
    assert (original.list_sessions().items, len(files(folder))) == ([], 2)

    with pytest.raises(InvalidInputError):
        original.for_owner("").claim_media()
    assert [original.claim_media(dry_run=dry) for dry in (True, False, False)] == [2, 2, 0]
    assert (original.erase_owner().media, list(folder.iterdir())) == (2, [])


def test_an_erasure_that_cannot_reach_the_bytes_says_so(original, empty_url, folder):
    chat(original, photo())
    with Repository(empty_url) as plain, pytest.raises(StorageError, match="media="):
        plain.erase_owner()
    assert (original.erase_owner().media, files(folder)) == (1, set())


@on_servers
def test_another_address_and_driver_reach_the_same_database(original, empty_url, folder, connect):
    url = make_url(empty_url)
    if url.host not in ("localhost", "127.0.0.1"):
        pytest.skip("the server has no second name")
    other = url.set(host="localhost" if url.host == "127.0.0.1" else "127.0.0.1")
    chat(original, photo())
    assert connect(other, media=folder.as_uri()).erase_owner().media == 1


@pytest.mark.parametrize("job", ["purge", "purge_session", "erase_owner"])
def test_files_are_not_reported_deleted_from_the_wrong_folder(original, empty_url, folder, job):
    chat(original, photo())
    given = {"purge": {"idle_for": NOW}, "purge_session": {"session": "chat"}}.get(job, {})
    with Repository(empty_url, media=folder.with_name("typo").as_uri()) as wrong:
        call = partial(getattr(wrong, job), **given)
        rehearsed = call(dry_run=True)
        assert (rehearsed.media, rehearsed.media_left) == (0, 1)
        if job == "erase_owner":
            with pytest.raises(StorageError, match=r"not complete.*does not have them"):
                call()
        else:
            with pytest.warns(ChatLedgerWarning, match="does not have them"):
                assert call() == rehearsed
    assert (original.erase_owner().media, files(folder)) == (1, set())
