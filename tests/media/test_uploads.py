import os
from datetime import timedelta

import pytest

from chatledger import (
    ChatMessage,
    EncryptionError,
    ImagePart,
    ImageUrlPart,
    InvalidInputError,
    LimitError,
    NotFoundError,
    TextPart,
)
from tests import sealed
from tests.contract.helpers import chat
from tests.databases import execute
from tests.media.samples import Shelf, b64, models, photo, picture
from tests.transfer.samples import counts, exported, restored

NOW = timedelta(0)
DAY = 24 * 3600 * 1000


@pytest.fixture(params=[None, "database", "folder"])
def place(request, tmp_path):
    """`media=`, and the folder that it names."""
    folder = tmp_path / "media"
    return (folder.as_uri(), folder) if request.param == "folder" else (request.param, None)


@pytest.fixture
def shelf(connect, url, repo, place):
    root = connect(url, media=place[0])
    return Shelf(root.for_owner(repo.owner), root, url, place[1])


def showing(part):
    return ChatMessage(role="user", parts=[TextPart(text="look"), part])


def served(repo, part):
    media = repo.get_media(part.media_id)
    return media, media.mime_type


def test_an_upload_is_served_and_sent_and_goes_with_its_message(shelf):
    repo = shelf.repo
    part = repo.put_media(picture(), "image/png")
    assert (part.type, part.size, part.data) == ("image", len(picture()), "")
    assert repo.put_media(picture(), "IMAGE/png") == part
    assert served(repo, part) == (picture(), "image/png")
    with pytest.raises(NotFoundError):
        chat(shelf.root.for_owner(repo.owner + "2"), showing(part))

    [message] = chat(repo, showing(part))
    assert repo.get_context("chat").messages == [photo()]
    repo.update_message("chat", message.message_id, content="edited")
    assert (served(repo, part), shelf.photos()) == ((picture(), "image/png"), 1)
    repo.redact_message("chat", message.message_id)
    assert (shelf.photos(), shelf.rows()) == (0, 0)


def test_purge_spares_an_upload_for_a_day_and_an_erasure_does_not(shelf, clock):
    repo = shelf.repo
    chat(repo, photo(1))
    old, renewed, used = (repo.put_media(picture(seed), "image/png") for seed in (1, 2, 3))
    repo.fork_session("chat", key="fork")
    repo.purge(idle_for=NOW)
    chat(repo, showing(used))
    clock.now += DAY
    repo.put_media(picture(2), "image/png")
    assert (repo.purge(deleted_for=NOW).media, repo.get_media(old.media_id)) == (0, picture(1))

    clock.now += 1
    assert [repo.purge(deleted_for=NOW, dry_run=dry).media for dry in (True, False)] == [1, 1]
    assert (shelf.photos(), repo.get_media(renewed.media_id)) == (2, picture(2))
    assert [repo.erase_owner(dry_run=dry).media for dry in (True, False)] == [2, 2]
    assert (shelf.photos(), shelf.rows()) == (0, 0)


@sealed.only_plain
def test_an_owners_only_upload_outlives_rotations_under_its_id(connect, empty_url, place, clock):
    def opened(*keys):
        return connect(empty_url, media=place[0], keys=keys or None)

    first, second, plain = os.urandom(32), os.urandom(32), opened()
    plain.upgrade()
    part = plain.for_owner("ann").put_media(picture(), "image/png")
    plain.for_owner("bob").put_media(picture(1), "image/png")
    assert [opened(first).reencrypt(), opened(second, first).reencrypt()] == [2, 2]
    with pytest.raises(EncryptionError):
        plain.put_media(b"plain", "text/plain")

    root = opened(second)
    shelf = Shelf(root.for_owner("ann"), root, empty_url, place[1])
    assert served(shelf.repo, part) == (picture(), "image/png")
    assert "image" not in str(execute(empty_url, "SELECT * FROM chatledger_media_uses"))
    chat(shelf.repo, showing(part))
    clock.now += DAY + 1
    assert root.purge(deleted_for=NOW, all_owners=True).media == 1
    assert (models(shelf.repo.list_messages("chat")), shelf.photos()) == ([photo()], 1)


def test_the_type_of_media_that_came_in_a_message_fits_a_header(connect, url, repo):
    repo = connect(url, media="database").for_owner(repo.owner)
    odd, unknown = photo(1), photo()
    odd.parts[1].mime_type = unknown.parts[1].mime_type = "text/html\r\nSet-Cookie: a=b"
    unknown.parts[1].data = b64(b"?" * 20_000)
    linked = ImageUrlPart(url=f"data:image/heic;base64,{b64(b'!' * 20_000)}")
    chat(repo, odd, unknown, showing(linked))
    ids = [m.parts[1].media_id for m in repo.list_messages("chat", limit=2, load_media=False)]
    ids.append(repo.put_media(b"!" * 20_000, "a/b").media_id)
    repo.append("chat", showing(linked))
    types = [repo.get_media(media_id).mime_type for media_id in ids]
    assert types == ["image/png", "application/octet-stream", "image/heic"]


def test_small_files_of_any_kind_and_bad_input(connect, url, repo):
    note = repo.put_media(b"hi", "text/plain; charset=UTF-8", filename="a.txt")
    chat(repo, showing(note))
    stored = repo.list_messages("chat")[0].parts[1]
    assert (stored.data, stored.filename) == ("aGk=", "a.txt")
    assert served(repo, note) == (b"hi", "text/plain; charset=UTF-8")
    assert repo.put_media(b"la", "audio/webm;codecs=opus").type == "audio"
    for data, mime_type in (b"", "a/b"), ("text", "a/b"), (b"x", "png"), (b"x", "a/b\n"):
        with pytest.raises(InvalidInputError):
            repo.put_media(data, mime_type)
    with pytest.raises(LimitError):
        connect(url, max_append_bytes=3).for_owner(repo.owner).put_media(b"four", "a/b")


@sealed.only_plain
@pytest.mark.parametrize("data", [b"small", picture()], ids=["small", "large"])
def test_an_upload_stays_named_by_an_id_wherever_it_goes(connect, empty_url, place, data):
    def check(repo):
        [message] = repo.list_messages("chat", load_media=False)
        _, upload, given = message.parts
        assert (served(repo, upload), given) == ((data, "image/png"), inline)
        assert repo.list_messages("chat")[0].parts[1].data == b64(data)
        return upload.media_id

    root = connect(empty_url, media=place[0])
    root.upgrade()
    ann, bob = root.for_owner("ann"), root.for_owner("bob")
    inline = ImagePart(data=b64(b"as base64"), mime_type="image/png")
    first = ann.put_media(data, "image/png")
    [message] = chat(ann, ChatMessage(role="user", parts=[TextPart(text="a"), first, inline]))
    ann.update_message("chat", message.message_id, content="edited")
    assert check(ann) == first.media_id
    backup = exported(ann, "chatledger")
    root.move_session("chat", from_owner="ann", to_owner="bob")
    check(bob)
    assert [counts(restored(ann, backup)) for _ in range(2)] == [(1, 0, 0), (0, 1, 0)]
    assert check(ann) == first.media_id
    root = connect(empty_url, media=place[0], keys=[bytes(32)])
    root.reencrypt()
    check(root.for_owner("ann"))
    assert root.purge(idle_for=NOW, all_owners=True).media == 2
