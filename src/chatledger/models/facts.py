"""How the rest of the library learns what only a format's notes in `extras` can tell.

Each format registers readers of its own notes, and the values' properties ask them. So a fact is
stored once, in its provider's words, and holds for the rows of every release.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, TypeVar

# Each is a property of a message, a part or a call, and is described there.
Fact = Literal[
    "text",
    "sources",
    "is_cited",
    "is_async",
    "takes_free_text",
    "is_running",
    "lacks_call_id",
    "holds_summary",
    "unread_parts",
    "drawn_images",
    "cache_marks",
]
Removable = Literal[
    "thinking",  # Claude's, whose signature holds only after an unchanged history.
    "declined",  # What a model wrote before it handed its reply to another.
    "media",  # Pictures and sound that a part or a message holds outside its typed fields.
]

R = TypeVar("R", bound=Callable[[Any], Any])
V = TypeVar("V")

_READERS: dict[Fact | Removable, list[Callable[[Any], Any]]] = defaultdict(list)


def tells(fact: Fact) -> Callable[[R], R]:
    """Register a function of a value. It gives nothing for a value without its format's notes."""
    return lambda reader: _register(fact, reader)


def removes(what: Removable) -> Callable[[R], R]:
    """Register a function that gives a copy of a value without `what`, or else the value itself."""
    return lambda remover: _register(what, remover)


def _register(name: Fact | Removable, function: R) -> R:
    _READERS[name].append(function)
    return function


def told(fact: Fact, value: object) -> Any:
    """The first answer that is not empty, or None."""
    for reader in _READERS[fact]:
        if answer := reader(value):
            return answer
    return None


def less(what: Removable, value: V) -> V:
    """A copy of `value` without `what`; itself if it has none."""
    for remover in _READERS[what]:
        value = remover(value)
    return value


def dig(value: Any, *path: str | int) -> Any:
    """What lies at `path`, or None. Notes from an imported file may have any shape."""
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
        else:
            return None
    return value
