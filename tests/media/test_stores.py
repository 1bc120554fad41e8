"""Folders, and a server of our own that answers as S3 does when something is wrong."""

import asyncio
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context

import pytest
from obstore.store import LocalStore

from chatledger import AsyncRepository, InvalidInputError, Repository, StorageError, TransientError
from tests.contract.helpers import chat, user
from tests.media.samples import models, photo

BUCKET = "s3://photos/chats"


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, body = self.server, self.rfile.read(int(self.headers["content-length"] or 0))
        server.requests.append((self.command, self.path))
        server.arrived.release()
        server.open.wait(60)
        if self.command == "PUT":
            server.objects[self.path] = body
        status, code = server.fault or (200, "")
        body = server.objects.get(self.path, b"") if self.command == "GET" else b""
        body = f"<Error><Code>{code}</Code></Error>".encode() if code else body
        self.send_response(status)
        self.send_header("content-length", len(body))
        self.send_header("etag", '"1"')
        self.end_headers()
        with suppress(ConnectionError):  # The client has timed out.
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Whatever a test does wrong, the environment leads it here, with credentials."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.objects, server.fault = [], {}, None
        server.open, server.arrived = threading.Event(), threading.Semaphore(0)
        server.open.set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT", server.url)
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.open.set()
        server.shutdown()


def opened(media, url="sqlite://", **options):
    repo = Repository(url, media=media, **options)
    repo.upgrade()
    return repo


def test_a_urls_endpoint_is_honoured_and_a_large_file_goes_in_one_piece(server):
    with opened(f"{BUCKET}?endpoint={server.url}/given&region=eu-west-1") as repo:
        chat(repo, photo(size=5_300_000))
    [(method, path)] = server.requests
    assert (method, path.startswith("/given/photos/chats/owner-/")) == ("PUT", True)


@pytest.mark.parametrize(
    "url",
    [
        f"{BUCKET}?endpont=secret",
        f"{BUCKET}?endpoint=",
        f"{BUCKET}?timeout=secret",
        "s3://key:secret@photos/chats",
        "file://secret/media",
        "file:///media?mode=secret",
    ],
)
def test_what_a_url_says_is_never_passed_over(url):
    with pytest.raises(InvalidInputError, match="media") as raised:
        Repository("sqlite://", media=url)
    assert "secret" not in str(raised.value)


def test_a_failure_names_its_cause(server):
    with opened(BUCKET) as repo:
        chat(repo, photo(1))
        for *server.fault, cause in [
            (301, "PermanentRedirect", "region"),
            (400, "AuthorizationHeaderMalformed", "region"),
            (404, "NoSuchBucket", "no such bucket"),
            (403, "AccessDenied", "refused access"),
            (400, "InvalidRequest", "400 InvalidRequest"),
        ]:
            for call in (
                lambda: repo.append("chat", photo(2)),
                lambda: repo.list_messages("chat"),
                lambda: repo.purge(deleted_for=timedelta(0)),
            ):
                with pytest.raises(StorageError, match=cause) as raised:
                    call()
                assert not isinstance(raised.value, TransientError)


def test_a_stalled_upload_times_out_and_the_next_waits_without_a_lock(server, limit):
    limit(media_timeout_seconds=1, media_retries={"max_retries": 0})
    server.open.clear()
    with opened(BUCKET) as repo, ThreadPoolExecutor(1) as pool:
        with pytest.raises(TransientError, match="cannot be reached"):
            chat(repo, photo(1))
        limit(media_timeout_seconds=120)
        waiting = pool.submit(repo.append, "chat", photo(2))
        assert [server.arrived.acquire(timeout=30) for _ in range(2)] == [True, True]
        repo.append("chat", user("meanwhile"))
        server.open.set()
        waiting.result()
        assert models(repo.list_messages("chat")) == [user("meanwhile"), photo(2)]


def test_stalled_downloads_hold_no_connection_lock_or_executor_thread(server, empty_url, limit):
    limit(pool_size=2)
    media = f"{BUCKET}?timeout=120s"
    with opened(media, empty_url) as repo:
        [stored] = chat(repo, photo())
    server.arrived.acquire()
    server.open.clear()

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with AsyncRepository(empty_url, media=media) as repo:
            calls = [repo.list_messages("chat", limit=1) for _ in range(4)]
            calls.append(repo.update_message("chat", stored.message_id, metadata={"seen": True}))
            stalled = asyncio.gather(*calls)
            for _ in calls:
                assert await asyncio.to_thread(server.arrived.acquire, timeout=30)
            await repo.append("chat", user("meanwhile"))
            assert not stalled.done()
            server.open.set()
            return await stalled

    *read, edited = asyncio.run(main())
    assert [messages[0].parts for messages in (*read, [edited])] == [stored.parts] * 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_a_forked_worker_works_or_fails_at_once(tmp_path, place):
    def work():
        if place == "bucket":
            with pytest.raises(StorageError, match="forked"):
                repo.append("chat", photo(2))
        repo.append("chat", user("text") if place == "bucket" else photo(2))

    media = BUCKET if place == "bucket" else LocalStore(tmp_path)
    with opened(media, f"sqlite:///{tmp_path}/chat.db") as repo:
        chat(repo, photo(1))
        worker = get_context("fork").Process(target=work)
        worker.start()
        worker.join(30)
        worker.kill()
        assert (worker.exitcode, len(repo.list_messages("chat"))) == (0, 2)


def test_a_folder_is_private_and_flushed(tmp_path, monkeypatch):
    flushed, folder = set(), tmp_path / "a folder"
    monkeypatch.setattr(os, "fsync", lambda handle: flushed.add(os.fstat(handle).st_ino))
    with opened(folder.as_uri()) as repo:
        chat(repo, photo())
    made = [path.stat() for path in (folder, *folder.rglob("*"))]
    assert [stat.S_IMODE(one.st_mode) for one in made] == [0o700, 0o700, 0o600]
    assert flushed == {one.st_ino for one in made}


def test_a_strangers_folder_does_not_stop_a_rotation(tmp_path):
    url, folder = f"sqlite:///{tmp_path}/chat.db", tmp_path / "media"
    with opened(folder.as_uri(), url, keys=[bytes(32)]) as repo:
        chat(repo, photo())
    (folder / "lost+found").mkdir(0)
    (folder / "loop").symlink_to("loop")  # Even root cannot look into this one.
    with opened(folder.as_uri(), url, keys=[b"n" * 32, bytes(32)]) as repo:
        assert (repo.reencrypt(), models(repo.list_messages("chat"))) == (1, [photo()])
    assert len(list(folder.glob("owner-/*"))) == 1
    (folder / "lost+found").rmdir()
