"""What a repository keeps of the sessions that it read last, so that a turn reads only the new.

Nothing here is trusted. Whoever takes a value asks the database whether it still holds, and hands
its callers copies.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

MEMORY_BYTES = 64 * 2**20


class Memory:
    """Values by name. Past `MEMORY_BYTES`, those that were put longest ago go."""

    def __init__(self) -> None:
        self._lock, self._size = threading.Lock(), 0
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, name: Hashable) -> Any:
        return self._values.get(name, (None, 0))[0]

    def put(self, name: Hashable, value: object, size: int = 0) -> None:
        """Keep a value that takes about `size` bytes. None only removes the earlier one."""
        with self._lock:
            self._size -= self._values.pop(name, (None, 0))[1]
            if value is not None and size <= MEMORY_BYTES:
                self._values[name] = value, size
                self._size += size
            while self._size > MEMORY_BYTES:
                self._size -= self._values.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._size = 0
