import base64
import hashlib
import io
import zlib
from contextlib import nullcontext, suppress
from datetime import timedelta

import pytest
from sqlalchemy import event, text

from chatledger import (
    EncryptionError,
    ImagePart,
    InvalidInputError,
    NotFoundError,
    Repository,
    TextPart,
    ToolCall,
)
from chatledger.store.sessions import PURGING
from tests.contract.helpers import assistant, chat, texts, user
from tests.databases import execute, plain_engine
from tests.dumps import raw_dump
from tests.sealed import only_plain

pytestmark = only_plain

OLD, NEW, STRANGER = (bytes([number]) * 32 for number in (1, 2, 3))
MARKER = "marigold"
ENTRY = "session_id, message_id, created_at"
PHOTO = MARKER.encode() * 30_000
IMAGE = ImagePart(data=base64.b64encode(PHOTO).decode(), mime_type="image/png")


def fill(repo):
    """A marker in every place that holds a user's words."""
    call = ToolCall(id="c", name="look", arguments=f'{{"for": "{MARKER}"}}')
    reply = assistant(MARKER, name=MARKER, reasoning_content=MARKER, tool_calls=[call])
    shown = user("", parts=[IMAGE, TextPart(text=f"{MARKER} é")], extras={"note": MARKER})
    *_, old, gone = chat(repo, f"{MARKER} " * 500, shown, reply, MARKER, MARKER)
    repo.delete_message("chat", gone.message_id)
    repo.branch("chat", old.message_id)
    repo.fork_session("chat", key="fork", title=MARKER)
    repo.compact_messages("fork", MARKER)
    for session in ("chat", None):
        repo.set_state(session, {"json": [MARKER], "bytes": MARKER.encode()})
    repo.update_index()


def shown(repo):
    sessions = repo.list_previews().items
    listed = [repo.list_messages(p.session.key, include_compacted=True) for p in sessions]
    return sessions, listed, repo.search(MARKER).items, repo.get_state("chat"), repo.get_state(None)


def leaks(url, folder, owner):
    """Which spellings of the marker, or plain hashes of it, a raw dump holds."""
    dump = raw_dump(url, folder)
    spellings = {
        "text": MARKER,
        "base64": IMAGE.data[:40],
        "search term": f"{zlib.crc32(MARKER.encode(), zlib.crc32(owner.encode())):08x}",
        "media id": hashlib.sha256(owner.encode() + b"\0" + PHOTO).hexdigest(),
    }
    return {kind for kind, spelling in spellings.items() if spelling.encode() in dump}


@pytest.fixture(params=["inline", "database", "objects"])
def media(request, tmp_path):
    return {"inline": None, "objects": (tmp_path / "objects").as_uri()}.get(
        request.param, "database"
    )


def test_a_filled_database_is_encrypted_and_its_key_rotated(
    root, connect, empty_url, media, tmp_path
):
    def opened(*keys):
        return connect(empty_url, media=media, keys=list(keys) or None)

    def found():
        return leaks(empty_url, tmp_path / "objects", "ann")

    root.enable_search_index()
    fill(plain := opened().for_owner("ann"))
    assert found() == {"text", "search term", "media id" if media else "base64"}
    expected = shown(plain)
    for keys in ([OLD], [NEW, OLD]):
        repo, seen = opened(*keys), []
        assert shown(repo.for_owner("ann")) == expected
        assert repo.reencrypt(progress=lambda *step, seen=seen: seen.append(step)) > 0
        assert (found(), repo.reencrypt(), seen) == (set(), 0, [(1, 2), (2, 2)] * 2)
        assert shown(opened(keys[0]).for_owner("ann")) == expected
    with pytest.raises(EncryptionError, match="none of"):
        opened(OLD).list_sessions()


def move_media(repo, message):
    repo.move_media()


def edit(repo, message):
    repo.update_message("chat", message.message_id, parts=message.parts[:1])


@pytest.mark.parametrize("first", [None, [OLD]], ids=["plain", "rotated"])
@pytest.mark.parametrize("reseal", [move_media, edit])
def test_an_entry_gets_the_new_key_though_its_row_has_it(root, connect, empty_url, first, reseal):
    early = connect(empty_url, keys=first)
    [message] = chat(early, user("", parts=[TextPart(text=MARKER), IMAGE]))
    early.enable_search_index()
    reseal(both := connect(empty_url, keys=[NEW, OLD], media="database"), message)
    assert len(both.search(MARKER).items) == 1
    assert (both.reencrypt(), both.reencrypt(), leaks(empty_url, None, "")) == (2, 0, set())
    assert len(connect(empty_url, keys=[NEW]).search(MARKER).items) == 1


def test_an_index_that_was_filled_under_another_key_is_rotated(root, connect, empty_url):
    words = " ".join(f"w{number}" for number in range(20))
    chat(both := connect(empty_url, keys=[NEW, OLD, STRANGER]), words)
    connect(empty_url, keys=[OLD, NEW]).enable_search_index()
    assert (len(both.search(words).items), both.reencrypt()) == (1, 2)
    assert len(connect(empty_url, keys=[NEW]).search(words).items) == 1


@pytest.mark.parametrize("keys", [None, [NEW]], ids=["plain", "encrypted"])
def test_the_upgrade_mends_an_index_that_a_rotation_left_behind(root, empty_url, keys):
    root.enable_search_index()
    with Repository(empty_url, keys=keys) as repo:
        chat(repo, MARKER)
        repo.update_index()
    execute(empty_url, "UPDATE chatledger_sessions SET indexed_through = 0")
    if keys:  # As release 0.2.0 could leave it: the row is encrypted, and its entry is not.
        [entry] = execute(empty_url, f"SELECT {ENTRY} FROM chatledger_search")
        terms = f"{zlib.crc32(MARKER.encode()):08x}"
        execute(empty_url, "DELETE FROM chatledger_search")
        values = ("", terms, *entry)
        execute(empty_url, f"INSERT INTO chatledger_search (owner, terms, {ENTRY}) VALUES {values}")
    execute(empty_url, "UPDATE chatledger_alembic_version SET version_num = '0002'")
    with Repository(empty_url, keys=keys) as repo:
        repo.upgrade()
        assert bool(leaks(empty_url, None, "")) == (not keys)
        assert len(repo.search(MARKER).items) == 1
        assert repo.enable_search_index() == 1
        assert len(repo.search(MARKER).items) == 1


def test_a_search_that_lacks_a_key_raises(root, connect, empty_url):
    root.enable_search_index()
    chat(late := connect(empty_url, keys=[OLD, NEW]), "first")
    old = connect(empty_url, keys=[OLD])
    assert len(old.search("first").items) == 1
    (both := connect(empty_url, keys=[NEW, OLD])).append("chat", user("second"))
    for call in (old.search, root.search, lambda _: root.enable_search_index()):
        with pytest.raises(EncryptionError, match="`keys`"):
            call("second")
    both.reencrypt()
    late.append("chat", user("third"))  # Under a key that is retired by now.
    new = connect(empty_url, keys=[NEW])
    for session in (None, "chat") * 2:  # First from its row, and then from its entry.
        with pytest.raises(EncryptionError, match="`keys`"):
            new.search("third", session=session)
        if session:
            late.update_index()
    assert (both.reencrypt() > 0, len(new.search("third").items)) == (True, 1)


@pytest.mark.parametrize("was_plain", [True, False])
def test_a_search_sends_no_unkeyed_hash_once_none_can_be_stored(tmp_path, was_plain):
    engine, sent = plain_engine(f"sqlite:///{tmp_path}/chat.db"), []
    keyed = Repository(engine, keys=[NEW])
    first = Repository(engine) if was_plain else keyed
    first.upgrade()
    chat(first, MARKER)
    first.enable_search_index()
    if was_plain:
        keyed.reencrypt()
    event.listen(engine, "before_cursor_execute", lambda *call: sent.append(call[3]))
    assert len(keyed.search(MARKER).items) == 1
    assert sent
    assert f"{zlib.crc32(MARKER.encode()):08x}" not in repr(sent)


def test_no_text_or_unkeyed_hash_stays_in_sqlites_files(tmp_path):
    url, term = f"sqlite:///{tmp_path}/chat.db", f"{zlib.crc32(MARKER.encode()):08x}"

    def in_files():
        held = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        return MARKER.encode() in held, term.encode() in held

    with Repository(url) as plain, Repository(url, keys=[NEW]) as keyed:
        plain.upgrade()
        plain.enable_search_index()
        chat(plain, *[f"{MARKER} " * 900] * 20)
        plain.update_index()
        assert in_files() == (True, True)
        keyed.reencrypt()
        assert in_files() == (False, False)


def test_nothing_is_written_plain(root, connect, empty_url, media, tmp_path):
    root.enable_search_index()
    keyed = connect(empty_url, media=media, keys=[NEW])
    fill(repo := keyed.for_owner("visitor"))
    keyed.move_session("chat", from_owner="visitor", to_owner="ann")
    repo = keyed.for_owner("ann")
    repo.update_session("chat", title=MARKER)
    repo.update_message("chat", repo.list_messages("chat")[1].message_id, content=f"{MARKER}!")
    with repo.stream_message("chat", save_interval=0) as stream:
        stream.add_text(f"{MARKER} ")
        stream.add_text("é" * 2000)
        assert leaks(empty_url, tmp_path / "objects", "ann") == set()
        assert repo.list_previews().items[0].text == f"{MARKER} {'é' * 191}"
    assert repo.list_messages("chat")[1].parts == [IMAGE, TextPart(text=f"{MARKER}!")]
    assert keyed.reencrypt() == 0


def test_a_reply_goes_on_streaming_through_a_rotation(root, connect, empty_url):
    chat(writer := connect(empty_url, keys=[OLD, NEW]))
    with writer.stream_message("chat", save_interval=0, name="pilot") as stream:
        stream.add_text("High ")
        connect(empty_url, keys=[NEW, OLD]).reencrypt()
        assert texts(connect(empty_url, keys=[NEW]).list_messages("chat")) == ["High "]
        stream.add_text("tide")
    assert texts(writer.list_messages("chat")) == ["High tide"]


def test_a_run_that_is_stopped_loses_nothing_and_is_finished_by_the_next(root, connect, empty_url):
    for key in "abc":
        chat(root, *[MARKER] * 700, key=key)
    keyed = connect(empty_url, keys=[NEW])
    with suppress(ZeroDivisionError):
        keyed.reencrypt(progress=lambda *_: 1 / 0)
    assert len(keyed.search(MARKER, limit=3000).items) == 2100
    assert keyed.reencrypt() == 1400


def test_a_fork_that_slips_behind_the_run_gets_the_new_key_too(root, connect, empty_url):
    old = connect(empty_url, keys=[OLD], media="database")
    old.create_session(1)
    source = old.create_session(2**62).session_id  # A fork's id is lower.
    old.append(source, user("", parts=[IMAGE]))
    both = connect(empty_url, keys=[NEW, OLD], media="database")

    def fork_and_purge(*_):
        with suppress(NotFoundError):
            other.fork_session(source, key="fork")
            other.purge_session(source)

    with Repository(empty_url, keys=[NEW, OLD], media="database") as other:
        both.reencrypt(progress=fork_and_purge)
    assert connect(empty_url, keys=[NEW]).list_messages("fork")[0].parts == [IMAGE]


def test_what_a_killed_purge_left_does_not_stay_plain(root, connect, empty_url):
    for key in ("purged", "deleted"):
        chat(root, MARKER, key=key)
    root.delete_session("deleted")
    execute(
        empty_url, f"UPDATE chatledger_sessions SET deleted_at = {PURGING} WHERE deleted_at = 0"
    )
    keyed = connect(empty_url, keys=[NEW])
    keyed.reencrypt()
    assert MARKER.encode() not in raw_dump(empty_url)
    keyed.restore_session("deleted")
    assert texts(keyed.list_messages("deleted")) == [MARKER]


def test_a_run_gives_up_beside_a_writer_with_the_old_key_first(root, connect, empty_url):
    with Repository(empty_url, keys=[OLD, NEW]) as late:
        chat(late, "first")
        both = connect(empty_url, keys=[NEW, OLD])
        with pytest.raises(EncryptionError, match="still writes"):
            both.reencrypt(progress=lambda *_: late.append("chat", user("more")))
    assert both.reencrypt() == 1


def test_a_run_names_the_session_that_has_a_damaged_value(root, connect, empty_url):
    old = connect(empty_url, keys=[OLD])
    [message] = chat(old.for_owner("ann"), "secret")
    [(sealed,)] = execute(empty_url, "SELECT content FROM chatledger_messages")
    overwrite(empty_url, "ann", sealed[:-4])
    both = connect(empty_url, keys=[NEW, OLD])
    with pytest.raises(EncryptionError, match=f"^session {message.session_id} of 'ann': .*damaged"):
        both.reencrypt()
    both.for_owner("ann").purge_session(message.session_id)
    assert both.reencrypt() == 0


def test_a_process_without_keys_neither_writes_nor_reads(root, connect, empty_url):
    root.enable_search_index()
    [message] = chat(root, "plain")
    chat(connect(empty_url, keys=[NEW]), "secret", key="sealed")
    for call in (
        lambda: root.append("chat", user("more")),
        lambda: root.create_session(title="new"),
        lambda: root.update_message("chat", message.message_id, content="new"),
        lambda: root.set_state("chat", {"a": 1}),
        lambda: root.set_state(None, {"a": 1}),
        lambda: root.list_messages("sealed"),
        lambda: root.list_previews(),
        lambda: connect(empty_url).search("secret"),
        lambda: connect(empty_url, keys=[STRANGER]).append("chat", user("more")),
    ):
        with pytest.raises(EncryptionError, match="`keys`"):
            call()
    assert execute(empty_url, "SELECT count(*) FROM chatledger_messages") == [(2,)]
    assert root.purge(idle_for=timedelta(0)).sessions == 2


def test_a_first_write_that_is_rolled_back_does_not_count_as_registered(root, connect, empty_url):
    keyed = connect(empty_url, keys=[NEW])
    with suppress(KeyError), keyed.transaction() as view:
        view.create_session()
        raise KeyError
    root.create_session()
    keyed.create_session()
    with pytest.raises(EncryptionError):
        root.create_session()


def overwrite(url, owner, content):
    with plain_engine(url).begin() as connection:
        statement = text("UPDATE chatledger_messages SET content = :content WHERE owner = :owner")
        connection.execute(statement, {"content": content, "owner": owner})


def test_a_damaged_or_copied_value_is_an_error_and_a_lookalike_is_text(root, connect, empty_url):
    keyed = connect(empty_url, keys=[NEW])
    for owner in ("ann", "bob"):
        chat(keyed.for_owner(owner), f"{owner}'s secret")
    [(sealed,)] = execute(empty_url, "SELECT content FROM chatledger_messages WHERE owner = 'ann'")
    flipped = sealed[:20] + "AB"[sealed[20] == "A"] + sealed[21:]
    damages = [flipped, sealed[:-4], sealed[:5], sealed[:2] + "2" + sealed[3:], sealed + "é"]
    for owner, content in [("bob", sealed), *(("ann", damage) for damage in damages)]:
        overwrite(empty_url, owner, content)
        with pytest.raises(EncryptionError, match="damaged") as raised:
            keyed.for_owner(owner).list_messages("chat")
        assert "secret" not in str(raised.value)
    with Repository("sqlite://") as plain:
        plain.upgrade()
        for repo in (plain, keyed):
            chat(repo, sealed)
            repo.update_session("chat", title=sealed)
            assert (*texts(repo.list_messages("chat")), repo.get_session("chat").title) == (
                sealed,
            ) * 2


def test_a_backup_is_encrypted_unless_asked_otherwise(root, connect, empty_url):
    fill(repo := connect(empty_url, keys=[OLD], media="database").for_owner("ann"))
    sealed, plain = io.BytesIO(), io.BytesIO()
    repo.export_file(sealed, format="chatledger")
    repo.export_file(plain, format="chatledger", encrypt=False)
    assert (MARKER.encode() in sealed.getvalue(), MARKER.encode() in plain.getvalue()) == (
        False,
        True,
    )
    for keys, backup, opens in [
        ([NEW, OLD], sealed, 1),
        (None, plain, 1),
        (None, sealed, 0),
        ([NEW], sealed, 0),
    ]:
        with Repository("sqlite://", keys=keys) as other:
            other.upgrade()
            with nullcontext() if opens else pytest.raises(EncryptionError):
                other.import_file(io.BytesIO(backup.getvalue()), all_owners=True)
                assert shown(other.for_owner("ann")) == shown(repo)


@pytest.mark.parametrize("keys", [[], NEW, [b"short"], ["x" * 32]])
def test_bad_keys_are_refused_without_being_quoted(keys):
    with pytest.raises(
        InvalidInputError, match=r"^keys: expected a list of keys, each of 32 bytes$"
    ):
        Repository("sqlite://", keys=keys)
