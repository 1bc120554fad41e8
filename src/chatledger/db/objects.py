"""Where media's bytes go outside the database: a folder, or a bucket that `obstore` reaches.

An object is named `<owner's folder>/<media id>.<token>`. The token is new with each upload, so
nothing is ever overwritten, and deleting an old copy can never hit a new one.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, urlsplit
from urllib.request import url2pathname

from sqlalchemy.util.concurrency import await_only, in_greenlet

from chatledger.db.threads import in_thread
from chatledger.errors import InvalidInputError, StorageError, TransientError

R = TypeVar("R")

_FOLDER = re.compile(r"owner-(?:[0-9a-f]{2})*|hash-[0-9a-f]{64}")
# obstore, which wrote to folders in release 0.2.0, left a killed upload there as `name#1`.
_NAME = re.compile(rf"({_FOLDER.pattern})/([0-9a-f]{{64}})\.([0-9a-f-]{{32}}(?:#[0-9]+)?)")
_LONGEST_OWNER = 120  # Bytes. Beyond it, the name in hex would be too long for a folder.


class ObjectName(NamedTuple):
    folder: str
    media_id: str
    token: str

    def __str__(self) -> str:
        return f"{self.folder}/{self.media_id}.{self.token}"


def folder_of(owner: str) -> str:
    name = owner.encode()
    if len(name) <= _LONGEST_OWNER:
        return f"owner-{name.hex()}"
    return f"hash-{hashlib.sha256(name).hexdigest()}"


def owner_of(folder: str) -> str | None:
    """None if the folder is named by a hash."""
    kind, _, name = folder.partition("-")
    return bytes.fromhex(name).decode() if kind == "owner" else None


class Objects:
    """An object store. No call stalls an event loop, or takes a thread of its executor."""

    is_down = False  # Whether the latest call got no answer.

    def __init__(self, source: object) -> None:
        """`source` is a URL or an obstore store."""
        self._place = _open(source)

    def put(self, name: ObjectName, data: bytes) -> None:
        """Once this returns, the object is durable. A kill leaves nothing that `listed` misses."""
        self._call(self._place.put, str(name), data)

    def get(self, name: ObjectName, size: int) -> bytes | None:
        with suppress(_MissingError):
            return self._call(self._place.get, str(name), size)
        return None

    def size(self, name: ObjectName) -> int | None:
        with suppress(_MissingError):
            return self._call(self._place.size, str(name))
        return None

    def delete(self, name: ObjectName) -> None:
        with suppress(_MissingError):
            self._call(self._place.delete, str(name))

    def listed(self, folder: str | None) -> Iterator[ObjectName]:
        """The objects in one owner's folder, or in all. Never a stranger's file."""
        pages = self._place.pages(folder)
        while (page := self._call(next, pages, None)) is not None:
            yield from (
                ObjectName(*found.groups()) for found in map(_NAME.fullmatch, page) if found
            )

    def _call(self, work: Callable[..., R], *args: object) -> R:
        try:
            result = await_only(in_thread(work, *args)) if in_greenlet() else work(*args)
        except self._place.errors as error:  # Its text may quote a URL, and so a secret.
            fault = self._place.fault(error)
        else:
            self.is_down = False
            return result
        self.is_down = isinstance(fault, TransientError)
        raise fault


class _MissingError(StorageError):
    """The store answered, and has no such object."""


def _open(source: object) -> "_Folder | _Bucket":
    if isinstance(source, str) and source.startswith("file:"):
        if not (local := re.fullmatch(r"file:(?://(?:localhost)?|(?!//))(/[^?#]*)", source)):
            raise InvalidInputError("media: expected file:///folder, with no host and no options")
        return _Folder(Path(url2pathname(local[1])))
    try:
        obstore: Any = import_module("obstore")
    except ImportError:
        raise InvalidInputError(
            'media: anything but "database" or a file:// URL needs the `objects` extra'
        ) from None
    if isinstance(source, str):
        return _Bucket(obstore, _clients(obstore, source))
    if isinstance(source, obstore.store.LocalStore):
        return _Folder(Path(source.prefix or "/").absolute())
    if isinstance(source, obstore.store.ObjectStore):
        return _Bucket(obstore, lambda _: source)
    raise InvalidInputError('media: expected "database", a URL or an obstore store')


class _Folder:
    """What it creates is closed to others, and open to the group only as far as the folder is."""

    errors = OSError

    def __init__(self, root: Path) -> None:
        self._root = root
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInputError(f"media: cannot make the folder: {error.strerror}") from None

    def fault(self, error: Any) -> StorageError:
        is_missing = isinstance(error, FileNotFoundError) and self._root.is_dir()
        kind = _MissingError if is_missing else StorageError
        return kind(f"the media folder {self._root} failed: {error.strerror}")

    def put(self, path: str, data: bytes) -> None:
        # It needs no temporary name: nobody reads it before its row is committed.
        target, mode = self._root / path, self._root.stat().st_mode & 0o070 | 0o700
        private = partial(os.open, mode=mode & 0o660)
        for is_last in *[False] * 9, True:  # A delete may take the empty folder away in between.
            with suppress(FileExistsError):
                target.parent.mkdir(mode)
            try:
                with open(target, "xb", opener=private) as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                break
            except FileNotFoundError:
                if is_last:
                    raise
        for folder in (target.parent, self._root) if os.name == "posix" else ():
            handle = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)

    def get(self, path: str, size: int) -> bytes:
        return (self._root / path).read_bytes()

    def size(self, path: str) -> int:
        return (self._root / path).stat().st_size

    def delete(self, path: str) -> None:
        (target := self._root / path).unlink()
        with suppress(OSError):  # Its name spells the owner's, so it goes once it is empty.
            target.parent.rmdir()

    def pages(self, folder: str | None) -> Iterator[list[str]]:
        self._root.stat()  # A folder that is gone must not pass for an empty one.
        folders = [folder] if folder else [entry.name for entry in self._root.iterdir()]
        for name in filter(_FOLDER.fullmatch, folders):
            with suppress(FileNotFoundError):
                yield [f"{name}/{entry.name}" for entry in (self._root / name).iterdir()]


TIMEOUT_SECONDS = 10  # For each request of less than 2 MiB.
# What timed out is not tried again. obstore's own default is ten retries over three minutes.
RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=5)}
_CLIENT_OPTIONS = {
    *("allow_http", "allow_invalid_certificates", "default_content_type", "user_agent"),
    *("timeout", "connect_timeout", "read_timeout", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
    *("http2_keep_alive_while_idle", "http2_max_frame_size", "randomize_addresses"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
}
_VARIABLES = {"S3Store": "AWS_", "GCSStore": "GOOGLE_", "AzureStore": "AZURE_"}


def _clients(obstore: Any, url: str) -> Callable[[int], Any]:
    """Gives a client for the URL, with its options, whose requests may take so many seconds."""
    place, _, query = url.partition("?")
    given = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    config = {name: value for name, value in given.items() if name.lower() not in _CLIENT_OPTIONS}
    options = {name.lower(): value for name, value in given.items() if name not in config}
    if any("endpoint" in name and value.startswith("http:") for name, value in config.items()):
        options.setdefault("allow_http", "true")
    make = partial(obstore.store.from_url, place, config=config or None, retry_config=RETRIES)

    @cache
    def client(seconds: int) -> Any:
        return make(client_options={"timeout": f"{seconds}s", **from_environment, **options})

    try:
        # obstore would drop these silently, and so use other credentials or another place.
        if "#" in url or urlsplit(place).password or not all(given.values()):
            raise ValueError
        prefix = _VARIABLES.get(type(make(client_options=options)).__name__)
        # Once it is given any client option, it no longer looks for those in the environment.
        variables = {name: f"{prefix}{name.upper()}" for name in _CLIENT_OPTIONS if prefix}
        from_environment = {n: os.environ[v] for n, v in variables.items() if v in os.environ}
        client(TIMEOUT_SECONDS)
    except (obstore.exceptions.BaseError, ValueError, TypeError, OSError):
        pass  # Its text quotes the URL, which may hold a secret.
    else:
        return client
    names = ", ".join(name for name in given if name.isidentifier() and len(name) < 40)
    raise InvalidInputError(
        'media: expected "database", or the URL of an object store that can be opened, such as'
        " s3://bucket/prefix or file:///folder" + f"; check its options ({names})" * bool(query)
    )


# obstore gives no codes, and for a listing no kinds of error. So this reads the server's answer.
_STATUS = re.compile(r"status code: ([0-9]{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_CAUSES = {
    "redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint": (
        "is in another region; name that with ?region= in its URL"
    ),
    "NoSuchBucket|ContainerNotFound": "has no such bucket; check its name",
    "status code: 40[13]|AccessDenied|InvalidAccessKeyId|ExpiredToken": (
        "refused access; check its credentials, and their right to read, write, list and delete"
    ),
    "builder error": "has an address that cannot be used; check its endpoint and allow_http",
}
_TRANSIENT = "408", "409", "429"


class _Bucket:
    _process: int | None = None  # The one in which obstore has started its threads.

    def __init__(self, obstore: Any, client: Callable[[int], Any]) -> None:
        self._obstore, self._client = obstore, client
        self.errors = OSError, obstore.exceptions.BaseError

    def _store(self, size: int = 0) -> Any:
        """A client that gives a transfer of this size the time for 200 kB a second."""
        _Bucket._process = _Bucket._process or os.getpid()
        if _Bucket._process != os.getpid():  # It would wait for ever, on threads that are gone.
            raise StorageError(
                "the media store cannot be used in a process that was forked after its parent had"
                " used it; fork first, or start workers by `spawn`"
            )
        return self._client(TIMEOUT_SECONDS << (size >> 21).bit_length())

    def fault(self, error: Exception) -> StorageError:
        text = str(error).partition("\n\nDebug source:")[0]
        status = found[1] if (found := _STATUS.search(text)) else ""
        code = found[1] if (found := _CODE.search(text)) else ""
        answer = f"({f'{status} {code}'.strip() or type(error).__name__})"
        for words, cause in _CAUSES.items():
            if re.search(words, text):
                return StorageError(f"the media store {cause} {answer}")
        if isinstance(error, FileNotFoundError):
            return _MissingError(f"the media store has no such place {answer}")
        if status.startswith("4") and status not in _TRANSIENT and code != "RequestTimeout":
            return StorageError(f"the media store refused the request {answer}")
        return TransientError(f"the media store cannot be reached, or failed {answer}")

    def put(self, path: str, data: bytes) -> None:
        # The pieces of a killed multipart upload would stay in the bucket, unlisted.
        self._obstore.put(self._store(len(data)), path, data, use_multipart=False)

    def get(self, path: str, size: int) -> bytes:
        return bytes(self._obstore.get(self._store(size), path).bytes())

    def size(self, path: str) -> int:
        return int(self._obstore.head(self._store(), path)["size"])

    def delete(self, path: str) -> None:
        self._obstore.delete(self._store(), path)

    def pages(self, folder: str | None) -> Iterator[list[str]]:
        for page in self._obstore.list(self._store(), folder, chunk_size=1000):
            yield [item["path"] for item in page]
