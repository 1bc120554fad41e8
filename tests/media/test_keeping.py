import base64
import io
import uuid
from datetime import timedelta
from pathlib import Path

import pytest

from chatledger import (
    ChatMessage,
    ConflictError,
    ImagePart,
    InvalidInputError,
    LimitError,
    Message,
    NotFoundError,
    Repository,
    StorageError,
    TransientError,
)
from chatledger.formats import anthropic, gemini
from tests.contract.helpers import calling, chat, result, user
from tests.databases import BACKENDS, execute
from tests.media.samples import Shelf, b64, models, photo, picture
from tests.sealed import only_plain
from tests.storage.statements import recorded

SIZE = len(picture())
NOW = timedelta(0)


def by_id(media_id):
    return ChatMessage(role="user", parts=[ImagePart(media_id=media_id, mime_type="image/png")])


def id_of(repo, session="chat"):
    return repo.list_messages(session, load_media=False)[0].parts[1].media_id


def test_an_image_in_ten_messages_and_three_forks_is_kept_once(shelf):
    repo, sent = shelf.repo, [photo()] * 10
    stored = chat(repo, *sent)
    forks = [repo.fork_session("chat") for _ in range(3)]
    assert (shelf.photos(), shelf.inline_bytes() < 20_000) == (1, True)
    assert repo.list_messages("chat") == stored
    assert models(stored) == models(repo.list_messages(forks[0].session_id)) == sent
    assert repo.get_context("chat").messages == sent
    assert repo.search("look", limit=1).items[0].message.to_model() == photo()

    for session in ("chat", *(fork.session_id for fork in forks)):
        assert shelf.photos() == 1
        repo.purge_session(session)
    assert (shelf.photos(), shelf.rows()) == (0, 0)


def test_payloads_round_trip_with_no_media_left_in_the_rows(shelf):
    url_safe = base64.urlsafe_b64encode(picture()).decode()
    blob = {"inlineData": {"mimeType": "image/png", "data": url_safe}}
    source = {"type": "base64", "media_type": "image/png", "data": b64(picture())}
    blocks = [{"type": "image", "source": source}, {"type": "unheard_of", "source": source}]
    for number, (form, payload) in enumerate(
        [
            (gemini, {"contents": [{"role": "user", "parts": [blob]}]}),
            (anthropic, {"messages": [{"role": "user", "content": blocks}]}),
        ],
        1,
    ):
        shelf.repo.create_session(number)
        shelf.repo.append(number, *form.decode(payload))
        assert form.encode(shelf.repo.list_messages(number)) == payload
        # What was read without its media can be appended as it is.
        shelf.repo.append(number, *models(shelf.repo.list_messages(number, load_media=False)))
        assert form.encode(shelf.repo.list_messages(number, last=1)) == payload
    assert (shelf.photos(), shelf.inline_bytes() < 10_000) == (1, True)


def test_a_reference_is_served_and_appended_for_its_owner_alone(shelf):
    repo, other = shelf.repo, shelf.root.for_owner(uuid.uuid4().hex)
    [stored] = chat(repo, photo())
    [part] = {
        message.parts[1].model_dump_json(): message.parts[1]
        for message in (
            repo.list_messages("chat", load_media=False)[0],
            repo.get_message("chat", stored.message_id, load_media=False),
            repo.search("look", load_media=False).items[0].message,
        )
    }.values()
    assert (part.data, part.size, repo.get_media(part.media_id)) == ("", SIZE, picture())
    assert repo.append("chat", by_id(part.media_id))[0].parts == [part]
    assert repo.list_messages("chat")[1].parts == photo().parts[1:]

    chat(other, photo())
    assert id_of(other) != part.media_id
    for media_id in (part.media_id, "../\0", ""):
        with pytest.raises(NotFoundError):
            other.get_media(media_id)
    with pytest.raises(NotFoundError):
        other.append("chat", user("first"), by_id(part.media_id))
    assert len(other.list_messages("chat")) == 1


def test_the_bytes_go_with_their_last_use(shelf):
    repo = shelf.repo
    first, second, third = chat(repo, photo(1), photo(1), photo(2))
    repo.update_message("chat", first.message_id, parts=[])
    repo.update_message("chat", second.message_id, content="still here", metadata={"a": 1})
    assert repo.list_messages("chat")[1].parts[1] == photo(1).parts[1]
    repo.update_message("chat", second.message_id, parts=photo(2).parts)
    assert shelf.photos() == 1

    repo.delete_message("chat", second.message_id)
    repo.delete_message("chat", third.message_id)
    assert repo.restore_message("chat", third.message_id).parts == photo(2).parts
    repo.purge(deleted_for=NOW)
    assert shelf.photos() == 1
    repo.erase_owner()
    assert (shelf.photos(), shelf.rows()) == (0, 0)


def test_a_shortened_result_ends_as_it_did_when_its_middle_was_media(shelf):
    text = f"{'start ' * 2000}data:image/png;base64,{b64(picture())}{' end' * 2000}"
    chat(shelf.repo, "go", calling("c"), result("c", text))
    short = shelf.repo.get_context("chat", max_result_tokens=50).messages[-1].content
    assert (short[:12], short[-8:]) == ("start start ", " end end")


def test_a_streamed_reply_keeps_its_media_by_reference(shelf):
    shelf.repo.create_session(key="chat")
    with shelf.repo.stream_message("chat") as reply:
        reply.add_text("look")
        reply.final = ChatMessage(role="assistant", parts=photo().parts)
    assert shelf.repo.list_messages("chat")[0].parts == photo().parts
    assert shelf.photos() == 1


@only_plain
def test_moving_changes_nothing_that_a_caller_sees(shelf, connect):
    plain, repo = connect(shelf.url).for_owner(shelf.repo.owner), shelf.repo
    keyed = Message.from_model(photo(), key="k")
    stored = chat(plain, keyed, user("long " * 9000), photo(), user("now"))
    session, plan = plain.get_session("chat"), plain.plan_compaction("chat")
    assert shelf.photos() == 0

    assert [repo.move_media(), repo.move_media()] == [2, 0]
    assert (shelf.photos(), shelf.inline_bytes() < 70_000) == (1, True)
    assert (repo.list_messages("chat"), repo.get_session("chat")) == (stored, session)
    [hollow] = repo.list_messages("chat", limit=1, load_media=False)
    assert repo.append("chat", keyed) == repo.append("chat", hollow) == stored[:1]
    with pytest.raises(ConflictError):
        repo.append("chat", Message.from_model(photo(1), key="k"))
    assert repo.apply_compaction(plan, "summary").is_summary

    if shelf.folder:
        with pytest.raises(StorageError, match="media="):
            plain.get_message("chat", hollow.message_id)
    else:
        assert plain.get_message("chat", hollow.message_id).parts == photo().parts


def test_media_moves_on_from_the_table_to_an_object_store(url, tmp_path):
    owner = uuid.uuid4().hex
    with (
        Repository(url, media="database") as table,
        Repository(url, media=tmp_path.as_uri()) as root,
    ):
        stored = chat(table.for_owner(owner), photo())
        repo = root.for_owner(owner)
        assert (repo.move_media(), repo.list_messages("chat")) == (1, stored)
    [file] = tmp_path.rglob("*.*")
    assert Shelf(repo, None, url, tmp_path).photos() == 1
    assert file.stat().st_size >= SIZE


def test_a_repository_without_media_lets_go_of_what_it_edits_away(url):
    with Repository(url, media="database") as root, Repository(url) as plain:
        shelf = Shelf(root.for_owner(uuid.uuid4().hex), plain, url, None)
        [stored] = chat(shelf.repo, photo())
        plain.for_owner(shelf.repo.owner).update_message("chat", stored.message_id, parts=[])
    assert (shelf.photos(), shelf.rows()) == (0, 0)


@only_plain
def test_a_host_without_media_only_looks_for_uploads_when_it_purges(repo):
    with recorded() as statements:
        [stored] = chat(repo, photo())
        repo.fork_session("chat")
        repo.update_message("chat", stored.message_id, content="changed")
        assert repo.list_messages("chat", load_media=False)[0].parts[1] == photo().parts[1]
        repo.purge(idle_for=NOW)
        repo.erase_owner()
    about_media = [sql for sql, _ in statements if "chatledger_media" in sql]
    assert ["chatledger_media_uses.session_id = " in sql for sql in about_media] == [True, True]


def test_backups_and_history_files_carry_media(shelf):
    chat(shelf.repo, photo())
    backup, history = io.BytesIO(), io.BytesIO()
    shelf.repo.export_file(backup, format="chatledger")
    shelf.repo.export_history("chat", history)
    shelf.repo.erase_owner()
    shelf.repo.import_file(io.BytesIO(backup.getvalue()), format="chatledger")
    shelf.repo.import_history(io.BytesIO(history.getvalue()), into="chat")
    assert {message.parts[1].data for message in shelf.repo.list_messages("chat")} == {
        b64(picture())
    }
    assert shelf.photos() == 1


def test_a_file_larger_than_mariadbs_packet(url):
    with Repository(url, media="database") as root:
        repo = root.for_owner(uuid.uuid4().hex)
        [stored] = chat(repo, photo(size=17_000_000))
        edited = repo.update_message("chat", stored.message_id, metadata={"seen": True})
        assert (edited.parts == stored.parts) is True
        repo.erase_owner()


@only_plain
def test_a_repository_without_media_keeps_such_a_file_out_of_the_rows(empty_url):
    large = photo(size=13_000_000)
    with Repository(empty_url, media="database") as root, Repository(empty_url) as plain:
        root.upgrade()
        stored, _ = chat(root, large, photo(1))
        plain.update_message("chat", stored.message_id, content="changed")
        plain.move_session("chat", from_owner="", to_owner="ann")
    with Repository(empty_url, keys=[bytes(32)]) as keyed:
        keyed.reencrypt()
        first, second = keyed.for_owner("ann").list_messages("chat")
        assert (first.text, first.parts[1] == large.parts[1]) == ("changed", True)
        assert second.to_model() == photo(1)
        assert Shelf(keyed.for_owner("ann"), keyed, empty_url, None).inline_bytes() < 2000
    assert execute(empty_url, "SELECT owner FROM chatledger_media WHERE owner = ''") == []


@only_plain
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name == "mysql"])
def test_a_row_that_outgrows_mariadbs_packet_when_encrypted_is_named(empty_url):
    [(packet,)] = execute(empty_url, "SELECT @@max_allowed_packet")
    with Repository(empty_url) as plain:
        plain.upgrade()
        [stored] = chat(plain, photo(size=packet * 6 // 10))
    named = pytest.raises(LimitError, match=f"session {stored.session_id} of '': .*packet")
    with Repository(empty_url, keys=[bytes(32)]) as keyed, named:
        keyed.reencrypt()
    with Repository(empty_url, keys=[bytes(32)], media="database") as keyed:
        assert (keyed.reencrypt(), keyed.list_messages("chat") == [stored]) == (1, True)


def test_a_message_whose_media_is_lost_is_named_and_can_be_deleted(connect, url, tmp_path):
    repo = connect(url, media=(tmp_path / "media").as_uri()).for_owner(uuid.uuid4().hex)
    lost, _ = chat(repo, photo(), "and now?")
    assert repo.delete_message("chat", lost.message_id).parts == lost.parts
    assert repo.restore_message("chat", lost.message_id).parts == lost.parts
    [file] = (tmp_path / "media").rglob("*.*")
    file.unlink()
    where = f"message {lost.message_id} of session {lost.session_id} of '{repo.owner}'"
    with pytest.raises(StorageError, match=f"^{where}: .*missing"):
        repo.export_file(io.BytesIO(), format="chatledger")

    assert repo.delete_message("chat", lost.message_id).parts[1].size == SIZE
    assert repo.get_context("chat").messages == [user("and now?")]
    with pytest.warns(match="does not have them"):
        repo.purge(deleted_for=NOW)
    assert repo.export_file(io.BytesIO(), format="chatledger") == 1


def test_an_unreachable_store_is_a_clear_error_and_stores_nothing(unreachable_s3, connect, url):
    repo = connect(url, media=unreachable_s3).for_owner(uuid.uuid4().hex)
    with pytest.raises(TransientError, match="media store cannot be reached"):
        chat(repo, user("first"), photo())
    assert (repo.list_messages("chat"), Shelf(repo, None, url, None).rows()) == ([], 0)


def test_lost_bytes_are_an_error(tmp_path):
    with Repository("sqlite://", media=tmp_path.as_uri()) as repo:
        repo.upgrade()
        chat(repo, photo())
        for damage in (lambda file: file.write_bytes(b"short"), Path.unlink):
            [file] = tmp_path.rglob("*.*")
            damage(file)
            with pytest.raises(StorageError, match="missing from the object store"):
                repo.list_messages("chat")
            repo.append("chat", photo())  # The same bytes, given again, mend it.
            assert models(repo.list_messages("chat", limit=2)) == [photo()] * 2


@only_plain
@pytest.mark.parametrize("media", ["databse", "", "ftp://user:secret@127.0.0.1/x", 5, True])
def test_a_senseless_setting_is_refused(media):
    with pytest.raises(InvalidInputError, match="media") as raised:
        Repository("sqlite://", media=media)
    assert "secret" not in str(raised.value)


def test_an_append_past_a_limit_says_how_to_raise_it():
    with Repository("sqlite://", max_append_messages=2, max_append_bytes=20) as repo:
        repo.upgrade()
        stored = chat(repo, user("12345" * 2), user("67890" * 2))
        with pytest.raises(LimitError, match=r"3 messages.*max_append_messages"):
            repo.append("chat", *[user("")] * 3)
        with pytest.raises(LimitError, match=r"22 bytes.*max_append_bytes"):
            repo.append("chat", user("é" * 11))
        assert repo.list_messages("chat") == stored


def test_a_note_with_a_wrong_size_is_refused():
    with Repository("sqlite://", media="database") as repo:
        repo.upgrade()
        chat(repo, ChatMessage(role="user", extras={"x": b64(picture())}))
        [hollow] = models(repo.list_messages("chat", load_media=False))
        hollow.extras["chatledger_media"][0][1] = 0
        with pytest.raises(InvalidInputError, match="size"):
            repo.append("chat", hollow)
