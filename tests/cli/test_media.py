from chatledger import Repository
from chatledger.cli import main
from tests.contract.helpers import chat
from tests.media.samples import photo, picture
from tests.sealed import only_plain


@only_plain
def test_move_media_goes_where_the_environment_says(folder, monkeypatch, capsys):
    with Repository("sqlite:///chatledger.db") as root:
        root.upgrade()
        chat(root.for_owner("ada"), photo())
    monkeypatch.delenv("CHATLEDGER_MEDIA", raising=False)
    assert main(["move-media"]) == 2
    assert "CHATLEDGER_MEDIA" in capsys.readouterr().err

    monkeypatch.setenv("CHATLEDGER_MEDIA", (folder / "media").as_uri())
    assert main(["move-media", "--all-owners"]) == 0
    assert capsys.readouterr().out == "Moved 1 item.\n"
    assert [file.read_bytes() for file in (folder / "media").rglob("*.*")] == [picture()]
    assert main(["show", "chat", "--owner", "ada"]) == 0


def test_a_moved_database_deletes_its_media_once_it_has_claimed_it(cli, folder, monkeypatch):
    monkeypatch.setenv("CHATLEDGER_MEDIA", media := (folder / "media").as_uri())
    with Repository("sqlite:///old.db", media=media) as root:
        root.upgrade()
        chat(root.for_owner("ada"), photo())
    (folder / "old.db").rename("chatledger.db")
    assert "other owners" in cli("purge", "--idle-for", "0s", "-y").error
    assert cli("--owner", "ada", "erase", "--dry-run", "--json").json["media_left"] == 1
    assert "claim-media" in cli("--owner", "ada", "erase", "-y").error
    assert cli("claim-media", stdin=b"n\n").status == 1
    assert cli("claim-media", stdin=b"y\n").out == "Claimed 1 media file.\n"
    assert "(1 media file)" in cli("purge", "--idle-for", "0s", "--all-owners", stdin=b"y\n").out
    assert list((folder / "media").iterdir()) == []
