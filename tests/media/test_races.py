import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from chatledger import Repository
from chatledger.store import media
from tests.contract.helpers import chat
from tests.media.samples import Shelf, models, photo


@pytest.fixture(params=["database", "folder"])
def shelf(request, url, tmp_path):
    folder = tmp_path if request.param == "folder" else None
    with Repository(url, media=folder.as_uri() if folder else "database") as root:
        yield Shelf(root.for_owner(uuid.uuid4().hex), root, url, folder)


def test_purges_that_race_appends_of_the_same_photo_lose_nothing(shelf):
    repo = shelf.repo

    def churn(_):
        for _ in range(8):
            session = repo.create_session().session_id
            repo.append(session, photo())
            repo.purge(deleted_for=timedelta(0))
            assert models(repo.list_messages(session)) == [photo()]
            repo.purge_session(session)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    assert (shelf.photos(), shelf.rows()) == (0, 0)


def test_purge_spares_an_upload_whose_transaction_is_still_open(url, tmp_path, monkeypatch):
    asked, is_abandoned = threading.Event(), media.is_abandoned
    monkeypatch.setattr(media, "is_abandoned", lambda *args: asked.set() or is_abandoned(*args))
    with Repository(url, media=tmp_path.as_uri()) as root, ThreadPoolExecutor(1) as pool:
        repo = root.for_owner(uuid.uuid4().hex)
        with repo.transaction() as tx:
            chat(tx, photo())
            purging = pool.submit(repo.purge, deleted_for=timedelta(0))
            # SQLite has one writer, so there the purge waits before it has looked.
            assert str(url).startswith("sqlite") or asked.wait(30)
        purging.result()
        assert models(repo.list_messages("chat")) == [photo()]


def test_a_read_that_an_edit_overtakes_gives_the_edited_message(shelf, monkeypatch):
    [stored] = chat(shelf.repo, photo(1))
    read_bytes = media.read_bytes

    def edit_first(*args, **kwargs):
        monkeypatch.setattr(media, "read_bytes", read_bytes)
        shelf.repo.update_message("chat", stored.message_id, parts=photo(2).parts)
        return read_bytes(*args, **kwargs)

    monkeypatch.setattr(media, "read_bytes", edit_first)
    assert shelf.repo.list_messages("chat")[0].parts == photo(2).parts
