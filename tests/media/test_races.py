import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import event

from chatledger import Repository
from tests.contract.helpers import chat
from tests.databases import plain_engine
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


def test_purge_spares_an_upload_whose_transaction_is_still_open(url, tmp_path):
    asked = threading.Event()

    def watch(connection, cursor, statement, *_):
        if statement.startswith("UPDATE chatledger_media "):
            asked.set()

    with Repository(url, media=tmp_path.as_uri()) as root, ThreadPoolExecutor(1) as pool:
        repo = root.for_owner(uuid.uuid4().hex)
        with repo.transaction() as tx:
            chat(tx, photo())
            event.listen(engine := plain_engine(url), "before_cursor_execute", watch)
            other = Repository(engine, media=tmp_path.as_uri()).for_owner(repo.owner)
            purging = pool.submit(other.purge, deleted_for=timedelta(0))
            assert asked.wait(30)
        purging.result()
        assert models(repo.list_messages("chat")) == [photo()]


def test_a_read_that_an_edit_overtakes_gives_the_edited_message(shelf):
    [stored] = chat(shelf.repo, photo(1))
    engine, edits = plain_engine(shelf.url, isolation_level="AUTOCOMMIT"), [photo(2).parts]

    @event.listens_for(engine, "before_cursor_execute")
    def edit_first(connection, cursor, statement, *_):
        if "FROM chatledger_media " in statement and edits:
            shelf.repo.update_message("chat", stored.message_id, parts=edits.pop())

    reader = Repository(engine, media=shelf.folder.as_uri() if shelf.folder else "database")
    assert reader.for_owner(shelf.repo.owner).list_messages("chat")[0].parts == photo(2).parts


def test_appends_and_forks_that_share_pictures_do_not_deadlock(url, limit):
    limit(attempts=1)
    with Repository(url, media="database") as root:
        repo, photos = root.for_owner(uuid.uuid4().hex), [photo(n) for n in range(6)]
        orders = {str(n): photos[:: (-1) ** n] for n in range(4)}
        for key, order in orders.items():
            chat(repo, *order, key=key)

        def work(key):
            for _ in range(2):
                repo.fork_session(key)
                repo.append(key, *orders[key])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, orders))
        assert models(repo.list_messages("1")) == orders["1"] * 3
