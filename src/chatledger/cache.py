"""What a process keeps of the sessions that it read last, so that a turn reads only the new.

A value may be gone or out of date. Whoever takes one asks the database whether it still holds, and
hands its callers copies.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from sys import getsizeof
from typing import Any

from pydantic import BaseModel

from chatledger.models.messages import ATOMS

CACHE_BYTES = 64 * 2**20


class Cache:
    """Values by name, for any thread. Past `size` bytes, those that were put longest ago go."""

    def __init__(self, size: int | None = None) -> None:
        self._lock, self._size, self._used = threading.Lock(), size, 0
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, name: Hashable) -> Any:
        """The value of this name, or None."""
        return self._values.get(name, (None, 0))[0]

    def pop(self, name: Hashable) -> Any:
        """`get`, and forget the value. Of two callers at once, only one gets it."""
        with self._lock:
            return self._take(name)

    def put(self, name: Hashable, value: object, size: int) -> None:
        """Keep a value that takes about `size` bytes, unless that is more than there is."""
        most = CACHE_BYTES if self._size is None else self._size
        with self._lock:
            self._take(name)
            if size <= most:
                self._values[name] = value, size
                self._used += size
            while self._used > most:
                self._take(next(iter(self._values)))

    def clear(self) -> None:
        """Forget all."""
        with self._lock:
            self._values.clear()
            self._used = 0

    def _take(self, name: Hashable) -> Any:
        value, size = self._values.pop(name, (None, 0))
        self._used -= size
        return value


def bytes_of(value: object) -> int:
    """About how much memory a value takes. Small JSON values take thirty times their text."""
    if type(value) in ATOMS:
        return getsizeof(value) if value else 0  # Python shares the empty ones.
    if isinstance(value, dict):
        return getsizeof(value) + sum(map(bytes_of, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return getsizeof(value) + sum(map(bytes_of, value))
    if isinstance(value, BaseModel):
        own = value, vars(value), value.model_fields_set
        fields = *vars(value).values(), value.model_extra
        return sum(map(getsizeof, own)) + sum(map(bytes_of, fields))
    return getsizeof(value) + getsizeof(repr(value))  # Which has the text of a host's object.
