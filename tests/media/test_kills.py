"""SIGKILL at each step of a write with media."""

import os
import signal
import uuid
from datetime import timedelta
from itertools import count

import pytest
from sqlalchemy import Engine, event

from chatledger import Repository
from chatledger.db.objects import Objects
from tests.contract.helpers import chat
from tests.faults.clients import exit_codes, processes
from tests.media.samples import Shelf, models, photo

PHOTOS = [photo(1), photo(2)]


def append(repo):
    repo.append("chat", *PHOTOS)


def move(repo):
    repo.move_media()


def purge(repo):
    repo.purge_session("chat")


def die_at(step, work, url, media, owner):
    """The steps are the moments before a commit, and before an object is put or deleted."""
    steps = count()

    def pass_step(*_):
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def stepping(method):
        return lambda *arguments: pass_step() or method(*arguments)

    with Repository(url, media=media) as root:
        repo = root.for_owner(owner)
        repo.get_session("chat")
        event.listen(Engine, "commit", pass_step)
        Objects.put, Objects.delete = stepping(Objects.put), stepping(Objects.delete)
        work(repo)


@pytest.mark.parametrize("place", ["database", "folder"])
@pytest.mark.parametrize("work", [append, move, purge])
def test_a_kill_loses_no_bytes_and_purge_collects_what_it_left(url, tmp_path, place, work):
    for step in count():
        folder = tmp_path / str(step) if place == "folder" else None
        media, owner = folder.as_uri() if folder else place, uuid.uuid4().hex
        with (
            Repository(url, media=media) as root,
            Repository(url, media="database") as table,
            Repository(url) as plain,
        ):
            shelf = Shelf(repo := root.for_owner(owner), root, url, folder)
            chat(repo, *PHOTOS * (work is purge))
            if work is move:
                plain.for_owner(owner).append("chat", PHOTOS[0])
                table.for_owner(owner).append("chat", PHOTOS[1])
            with processes((die_at, step, work, url, media, owner)) as victim:
                [code] = exit_codes(victim)
            assert code in (0, -signal.SIGKILL)

            repo.purge(deleted_for=timedelta(0))
            left = models(repo.list_messages("chat")) if repo.list_sessions().items else []
            assert left == PHOTOS or (left == [] and work is not move)
            repo.move_media()
            assert shelf.photos() == len(left)
        if code == 0:
            break
    assert step > 0
    assert left == ([] if work is purge else PHOTOS)
