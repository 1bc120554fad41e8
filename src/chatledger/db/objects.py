"""An object store for media, reached through `obstore`.

An object is named `<owner's folder>/<media id>.<token>`. The token is new with each upload, so
deleting an old copy can never hit a new one.
"""

import asyncio
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from sqlalchemy.util.concurrency import await_only, in_greenlet

from chatledger.errors import InvalidInputError, StorageError, TransientError

R = TypeVar("R")

_NAME = re.compile(r"(?:owner-((?:[0-9a-f]{2})*)|hash-\w+)/([0-9a-f]{64})\.([0-9a-f]{32})")
_LONGEST_OWNER = 120  # Bytes. Beyond it, the name in hex would be too long for a folder.
# A session is locked meanwhile. obstore's own default is ten retries over three minutes.
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=15)}


class ObjectName(NamedTuple):
    owner: str
    media_id: str
    token: str


class Objects:
    def __init__(self, source: object) -> None:
        """`source` is a URL or an obstore store."""
        try:
            self._obstore: Any = import_module("obstore")
        except ImportError:
            raise InvalidInputError(
                'media: anything but "database" needs the `objects` extra, which installs obstore'
            ) from None
        self._store = self._open(source) if isinstance(source, str) else source
        if not isinstance(self._store, self._obstore.store.ObjectStore):
            raise InvalidInputError('media: expected "database", a URL or an obstore store')

    def _open(self, url: str) -> object:
        is_folder = url.startswith("file:")
        options = {"mkdir": True, "automatic_cleanup": True} if is_folder else {}
        try:
            return self._obstore.store.from_url(url, retry_config=_RETRIES, **options)
        except (self._obstore.exceptions.BaseError, ValueError, OSError):
            pass  # Its text quotes the URL, which may hold a secret.
        raise InvalidInputError(
            'media: expected "database", or the URL of an object store that can be opened,'
            " such as s3://bucket/prefix or file:///folder"
        )

    def put(self, name: ObjectName, data: bytes) -> None:
        self._call(lambda: self._obstore.put(self._store, _path(name), data))

    def get(self, name: ObjectName) -> bytes | None:
        with suppress(_MissingError):
            return self._call(lambda: bytes(self._obstore.get(self._store, _path(name)).bytes()))
        return None

    def size(self, name: ObjectName) -> int | None:
        with suppress(_MissingError):
            return int(self._call(lambda: self._obstore.head(self._store, _path(name)))["size"])
        return None

    def delete(self, name: ObjectName) -> None:
        with suppress(_MissingError):
            self._call(lambda: self._obstore.delete(self._store, _path(name)))

    def listed(self, owner: str | None) -> Iterator[ObjectName]:
        """One owner's objects, or those of all whose folder spells their name. Never a stranger."""
        pages = self._obstore.list(
            self._store, None if owner is None else _folder(owner), chunk_size=1000
        )
        while page := self._call(lambda: next(pages, None)):
            for found in filter(None, (_NAME.fullmatch(item["path"]) for item in page)):
                if owner is not None:
                    yield ObjectName(owner, found[2], found[3])
                elif found[1] is not None:
                    yield ObjectName(bytes.fromhex(found[1]).decode(), found[2], found[3])

    def _call(self, work: Callable[[], R]) -> R:
        errors = self._obstore.exceptions
        fault: StorageError
        try:  # The errors' own text quotes a URL, which may hold a secret.
            return await_only(asyncio.to_thread(work)) if in_greenlet() else work()
        except (FileNotFoundError, errors.NotFoundError):
            fault = _MissingError("the media store's bucket or folder does not exist")
        except (PermissionError, errors.PermissionDeniedError, errors.UnauthenticatedError):
            fault = StorageError("the media store refused access; check its credentials")
        except (OSError, errors.BaseError) as error:
            fault = TransientError(
                f"the media store cannot be reached, or failed ({type(error).__name__})"
            )
        raise fault


class _MissingError(StorageError):
    pass


def is_spelled_out(owner: str) -> bool:
    return len(owner.encode()) <= _LONGEST_OWNER


def _folder(owner: str) -> str:
    name = owner.encode()
    if is_spelled_out(owner):
        return f"owner-{name.hex()}"
    return f"hash-{hashlib.sha256(name).hexdigest()}"


def _path(name: ObjectName) -> str:
    return f"{_folder(name.owner)}/{name.media_id}.{name.token}"
