"""What counts as a word, a phrase and a match, and the full-text index's entries for them."""

import re
import unicodedata
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import pairwise
from operator import add

from chatledger.db.keys import required
from chatledger.db.schema import search_terms
from chatledger.db.scope import PLAIN_INDEX, RETIRED, Scope, in_session
from chatledger.models import Message
from chatledger.store.conditions import Condition, among

# Scripts that put no space between words (Thai, Lao, Myanmar, Khmer, kana, Han) or glue particles
# to them (Hangul). Each character is a token, so a word in them is a phrase.
_UNSPACED = (
    "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7a3\uf900-\ufaff\U00020000-\U0003134f"
)
# Combining marks, which `\w` leaves out, belong to their word.
_MARKS = (
    "\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0610-\u061a\u064b-\u065f"
    "\u0670\u06d6-\u06ed\u0900-\u0963\u0981-\u0df3"
)
# Signs that NFKC would spell out and glue to their word, and invisible ones that would split it.
_GLUED = re.compile("[™℠№¹²³⁰⁴-⁹]")
_INVISIBLE = re.compile("[\u00ad\u0307\u200d\u2060]")
_CHUNK = re.compile(r'["“”]([^"“”]*)["“”]|([^\s"“”]+)')

# More distinct terms than this would overflow PostgreSQL's tsvector. Such a text is indexed under
# one term instead, which every search also looks up.
_MOST_TERMS = 20_000
_MOST_QUERY_TERMS = 16  # Enough to narrow any search; MariaDB refuses very many.
_MISSES = 100  # Finds within words, each checked in Python, before a stricter pattern pays.
_FOLDED_AT_ONCE = 4096
_SNIPPET_BEFORE, _SNIPPET_LENGTH = 50, 160


@cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """A token, and an unspaced character. They take milliseconds to compile, so not on import."""
    token = re.compile(f"[{_UNSPACED}]|(?:[^\\W_{_UNSPACED}]+|[{_MARKS}])+")
    return token, re.compile(f"[{_UNSPACED}]")


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    return _INVISIBLE.sub("", unicodedata.normalize("NFKC", _GLUED.sub(" ", text)).casefold())


def _tokens(folded: str) -> list[str]:
    return _patterns()[0].findall(folded)


class Phrase:
    """Tokens that must follow each other."""

    def __init__(self, folded: str) -> None:
        found = list(_patterns()[0].finditer(folded))
        self.tokens = [token[0] for token in found]
        gaps = [_gap(*pair) for pair in pairwise(found)]
        self._rough = re.compile("".join(map(add, ["", *gaps], map(re.escape, self.tokens))))

    @cached_property
    def _bounded(self) -> re.Pattern[str]:
        """`_rough`, but never within a word. This one takes milliseconds to compile."""
        letter = f"[^\\W_{_UNSPACED}]|[{_MARKS}]"
        start = "" if _is_unspaced(self.tokens[0]) else f"(?<!{letter})"
        end = "" if _is_unspaced(self.tokens[-1]) else f"(?!{letter})"
        return re.compile(start + self._rough.pattern + end)

    def find(self, folded: str) -> int | None:
        """Where the phrase first occurs as whole tokens."""
        wanted, start, misses = f" {' '.join(self.tokens)} ", 0, 0
        while found := (self._rough if misses < _MISSES else self._bounded).search(folded, start):
            around = folded[max(0, found.start() - 1) : found.end() + 1]
            if wanted in f" {' '.join(_tokens(around))} ":
                return found.start()
            start, misses = found.start() + 1, misses + 1
        return None


def _is_unspaced(token: str) -> bool:
    return bool(_patterns()[1].match(token))


def _gap(left: re.Match[str], right: re.Match[str]) -> str:
    if left.end() == right.start():  # What touches in the query may not be parted by punctuation.
        return r"\s*"
    return r"[\W_]*" if _is_unspaced(left[0]) or _is_unspaced(right[0]) else r"[\W_]+"


def phrases_of(query: str) -> list[Phrase]:
    """What must all occur. Quotes group words; no other sign means anything."""
    phrases = (Phrase(_fold(quoted or bare)) for quoted, bare in _CHUNK.findall(query))
    return [phrase for phrase in phrases if phrase.tokens]


def matches(text: str, phrases: Iterable[Phrase]) -> bool:
    folded = _fold(text)
    return all(phrase.find(folded) is not None for phrase in phrases)


def snippet(text: str, phrase: Phrase) -> str:
    """One line of `text` around the first place where `phrase` occurs."""
    folded = _fold(text)
    found = phrase.find(folded) or 0
    if len(folded) != len(text):
        found = _unfolded_place(text, found)
    start = max(0, found - _SNIPPET_BEFORE)
    end = start + _SNIPPET_LENGTH
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))


def _unfolded_place(text: str, place: int) -> int:
    """Where, about, a place in the folded text is in `text`."""
    for start in range(0, len(text), _FOLDED_AT_ONCE):
        piece = text[start : start + _FOLDED_AT_ONCE]
        if place < (length := len(_fold(piece))):
            break
        place -= length
    return start + bisect_left(range(len(piece)), place, key=lambda end: len(_fold(piece[:end])))


def _terms(scope: Scope, phrases: Iterable[Sequence[str]], key_id: str | None) -> list[str]:
    """Tokens, and pairs of unspaced ones, hashed with their owner, and under a key if one is named.

    A hash is no stop word, is never too short or too long, and is not query syntax. The owner in it
    keeps one tenant's common words out of another's searches.
    """
    unspaced = _patterns()[1].match
    words: set[str] = set()
    for tokens in phrases:
        words.update(tokens)
        words.update(a + b for a, b in pairwise(tokens) if len(a) == 1 and unspaced(a))
    if key_id:
        digest = required(scope.settings.keyring).digest
        return [digest(scope.owner, "words", word.encode(), key_id)[:4].hex() for word in words]
    seed = zlib.crc32(scope.owner.encode())
    return [f"{zlib.crc32(word.encode(), seed):08x}" for word in words]


def _overflow_term(scope: Scope) -> str:
    return _terms(scope, [["(long)"]], None)[0]


def _key_term(key_id: str) -> str:
    """An entry starts with this for the key that hashed it, which need not be that of its row."""
    return f"k{key_id}"


def terms_of(scope: Scope, message: Message) -> str:
    """What the index holds for a message.

    A reply in progress is a candidate in every search, so its saves leave the index alone.
    """
    if message.status == "streaming":
        return _overflow_term(scope)
    key_id = scope.settings.keyring.ids[0] if scope.settings.keyring else None
    terms = _terms(scope, [_tokens(_fold(message.text))], key_id)
    if len(terms) > _MOST_TERMS:
        return _overflow_term(scope)
    return " ".join([_key_term(key_id), *terms] if key_id and terms else terms)


def terms_to_look_up(scope: Scope, phrases: Sequence[Phrase], listed: set[str]) -> list[list[str]]:
    """The entry of a message with these phrases has all the terms of one of these lists.

    `listed` is the database's list of keys. What a straggler has written under a retired key that
    we lack is always a candidate, so that reading it raises and it is not silently missed.
    """
    ours = scope.settings.keyring.ids if scope.settings.keyring else []
    unkeyed = [None] if PLAIN_INDEX in listed or not listed else []  # A log could show these.
    tokens = [phrase.tokens for phrase in phrases]
    retired = {name.removeprefix(RETIRED) for name in listed if name.startswith(RETIRED)}
    return [
        *(_terms(scope, tokens, key_id)[:_MOST_QUERY_TERMS] for key_id in [*ours, *unkeyed]),
        *([_key_term(key_id)] for key_id in retired.difference(ours)),
        [_overflow_term(scope)],
    ]


def is_hashed_otherwise(scope: Scope, key_id: str) -> Condition:
    """The entries whose words are hashed under another key, or under none."""
    terms = search_terms.c.terms
    return ~terms.startswith(_key_term(key_id)) & (terms != _overflow_term(scope))


def index_messages(scope: Scope, stored: Sequence[Message]) -> None:
    """The caller holds the session's lock, as for any change to the index."""
    named = "owner", "session_id", "message_id", "created_at"
    entries = [
        {"terms": terms, **{name: getattr(message, name) for name in named}}
        for message in stored
        if (terms := terms_of(scope, message))
    ]
    if entries:
        scope.connection.execute(search_terms.insert(), entries, execution_options=scope.options)


def unindex_messages(scope: Scope, session_id: int, message_ids: Sequence[int]) -> None:
    named = among(message_ids, search_terms.c.message_id)
    scope.execute(search_terms.delete().where(in_session(search_terms, session_id), named))
