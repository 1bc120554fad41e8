import uuid
from datetime import timedelta

import obstore
import pytest

from chatledger import PurgeReport, Repository
from tests.contract.helpers import chat
from tests.databases import execute
from tests.media.samples import models, photo, picture

SIZE = len(picture())
NOW = timedelta(0)
pytestmark = pytest.mark.filterwarnings("ignore:.*the transaction may yet be rolled back")


def test_a_rollback_loses_no_bytes_and_purge_collects_what_it_left(shelf):
    repo = shelf.repo
    chat(repo, photo(1))

    def regret():
        with repo.transaction() as tx:
            tx.append("chat", photo(2))
            tx.erase_owner()
            raise KeyError

    with pytest.raises(KeyError):
        regret()
    repo.purge(deleted_for=NOW)
    assert (shelf.photos(), models(repo.list_messages("chat"))) == (1, [photo(1)])

    execute(shelf.url, f"DELETE FROM chatledger_messages WHERE owner = '{repo.owner}'")
    repo.purge(deleted_for=NOW)
    assert (shelf.photos(), shelf.rows()) == (0, 0)


@pytest.mark.parametrize("owner", ["", "a/../b", "é" * 255])
def test_purge_finds_every_owners_leftovers_and_leaves_a_strangers_files(tmp_path, owner):
    with Repository("sqlite://", media=tmp_path.as_uri()) as root:
        root.upgrade()
        (tmp_path / "notes.txt").write_text("mine")
        if len(owner) > 100:  # Such a folder is named by a hash, and found by a session.
            root.for_owner(owner).create_session()
        with root.for_owner(owner).transaction() as tx:
            chat(tx, photo())
            tx.purge_session("chat")
        assert len(list(tmp_path.rglob("*.*"))) == 2
        root.purge(deleted_for=NOW, all_owners=True)
    assert [file.name for file in tmp_path.rglob("*")] == ["notes.txt"]


def test_reports_and_dry_runs_count_the_media_that_nothing_else_uses(shelf):
    repo = shelf.repo
    first, *_ = chat(repo, photo(1), photo(2), photo(3))
    chat(repo, photo(2), photo(3), photo(4), key="other")
    chat(repo, photo(3), photo(5), key="last")
    repo.delete_message("chat", first.message_id)
    for call, counts in [
        (lambda **o: repo.purge(deleted_for=NOW, **o), (0, 1, 1)),
        (lambda **o: repo.purge_session("last", **o), (1, 2, 1)),
        (repo.erase_owner, (2, 5, 3)),
    ]:
        before = shelf.photos()
        expected = PurgeReport(**dict(zip(("sessions", "messages", "media"), counts, strict=True)))
        assert (call(dry_run=True), shelf.photos()) == (expected, before)
        assert (call(), shelf.photos()) == (expected, before - expected.media)


def test_s3(s3, connect, url):
    repo = connect(url, media=s3).for_owner(uuid.uuid4().hex)
    stored = chat(repo, photo(), photo())
    assert [item["size"] for item in obstore.list(s3).collect()] == [SIZE]
    assert (
        repo.list_messages("chat"),
        repo.get_media(repo.list_messages("chat", load_media=False)[0].parts[1].media_id),
    ) == (stored, picture())
    with repo.transaction() as tx:
        tx.purge_session("chat")
    repo.erase_owner()
    assert obstore.list(s3).collect() == []
