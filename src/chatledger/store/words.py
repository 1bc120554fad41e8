"""What counts as a word, a phrase and a match, and the full-text index's entries for them."""

import re
import unicodedata
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import pairwise
from operator import add

from pydantic_core import from_json, to_json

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
# What is ignored once a text is decomposed: accents, and Hebrew and Arabic vowel signs. On other
# letters, such as Cyrillic й, a mark makes a letter of its own.
_ACCENTS = re.compile(
    "(?<=[a-z\u03b1-\u03c9])[\u0300-\u036f]+|(?<=\u0435)\u0308|(?<=[\u0430-\u045f])\u0301"
    "|[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u064b-\u0655\u0670]"
)
_STROKED = {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "ı": "i", "æ": "ae", "œ": "oe"}
_HAS_STROKE = re.compile(f"[{''.join(_STROKED)}]")
_ASCII_TOKEN = re.compile("[a-z0-9]+")
_CHUNK = re.compile(r'["“”]([^"“”]*)["“”]|([^\s"“”]+)')

# More distinct terms than this would overflow PostgreSQL's tsvector. Such a text is indexed under
# one term instead, which every search also looks up.
_MOST_TERMS = 20_000
_MOST_QUERY_TERMS = 16  # Enough to narrow any search; MariaDB refuses very many.
_PREFIX = 3  # An entry also has the start of each word, this long.
_LONGEST_UNIT = 40
_HAN = "\u3400"  # From here to Hangul, one character can be a word.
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
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", _GLUED.sub(" ", text)).casefold())
    plain = _HAS_STROKE.sub(lambda found: _STROKED[found[0]], unicodedata.normalize("NFD", plain))
    return unicodedata.normalize("NFC", _ACCENTS.sub("", plain))


def _tokens(folded: str) -> list[str]:
    return (_ASCII_TOKEN if folded.isascii() else _patterns()[0]).findall(folded)


def _pairs(tokens: Sequence[str]) -> list[str]:
    unspaced = _patterns()[1].match
    return [a + b for a, b in pairwise(tokens) if len(a) == 1 and unspaced(a)]


def units(text: str) -> list[str]:
    """What recall counts in a text: its words, and pairs of unspaced characters."""
    tokens = _tokens(folded := _fold(text))
    if not folded.isascii():
        tokens += [pair for pair in _pairs(tokens) if len(pair) == 2 and is_unspaced(pair[1])]
    return [token[:_LONGEST_UNIT] for token in tokens]


def question_units(question: str) -> list[str]:
    """`units`, less the single letters and syllables that its pairs say more about."""
    found = units(question)
    paired = "".join(unit for unit in found if len(unit) == 2 and is_unspaced(unit))
    return [u for u in found if len(u) > 1 or u not in paired or _HAN <= u < "\uac00"]


def searched_text(message: Message, with_calls: bool) -> str:
    calls = (f"{call.name} {_unescaped(call.arguments)}" for call in message.tool_calls)
    return "\n".join([message.text, *calls]) if with_calls and message.tool_calls else message.text


def _unescaped(arguments: str) -> str:
    """In JSON, a letter may be an escape, and an escaped line end is glued to the next word."""
    try:
        text = to_json(from_json(arguments)).decode()
    except ValueError:
        return arguments
    return re.sub(r"\\(u....|.)", " ", text)


class Phrase:
    """Tokens that must follow each other. If it `is_open`, the last may be the start of a word."""

    def __init__(self, folded: str, is_open: bool = False) -> None:
        found = list(_patterns()[0].finditer(folded))
        self.tokens = [token[0] for token in found]
        self.is_open = is_open and bool(found) and not is_unspaced(self.tokens[-1])
        gaps = [_gap(*pair) for pair in pairwise(found)]
        self._rough = re.compile("".join(map(add, ["", *gaps], map(re.escape, self.tokens))))

    @cached_property
    def _bounded(self) -> re.Pattern[str]:
        """`_rough`, but never within a word. This one takes milliseconds to compile."""
        letter = f"[^\\W_{_UNSPACED}]|[{_MARKS}]"
        start = "" if is_unspaced(self.tokens[0]) else f"(?<!{letter})"
        end = "" if self.is_open or is_unspaced(self.tokens[-1]) else f"(?!{letter})"
        return re.compile(start + self._rough.pattern + end)

    def find(self, folded: str) -> int | None:
        """Where the phrase first occurs as whole tokens."""
        wanted, start, misses = f" {' '.join(self.tokens)}{' ' * (not self.is_open)}", 0, 0
        while found := (self._rough if misses < _MISSES else self._bounded).search(folded, start):
            around = folded[max(0, found.start() - 1) : found.end() + 1]
            if wanted in f" {' '.join(_tokens(around))} ":
                return found.start()
            start, misses = found.start() + 1, misses + 1
        return None


def is_unspaced(token: str) -> bool:
    return bool(_patterns()[1].match(token))


def _gap(left: re.Match[str], right: re.Match[str]) -> str:
    if left.end() == right.start():  # What touches in the query may not be parted by punctuation.
        return r"\s*"
    return r"[\W_]*" if is_unspaced(left[0]) or is_unspaced(right[0]) else r"[\W_]+"


def phrases_of(query: str, prefix: bool = False) -> list[Phrase]:
    """What must all occur. Quotes group words; no other sign means anything.

    With `prefix`, a word at the very end may be unfinished.
    """
    chunks = [_fold(quoted or bare) for quoted, bare in _CHUNK.findall(query)]
    last = len(chunks) if prefix and _tokens(_fold(query[-2:])[-1:] or "a") else 0
    phrases = (Phrase(chunk, number == last) for number, chunk in enumerate(chunks, 1))
    return [phrase for phrase in phrases if phrase.tokens]


def matches(text: str, phrases: Iterable[Phrase]) -> bool:
    folded = _fold(text)
    return all(phrase.find(folded) is not None for phrase in phrases)


def snippet(text: str, *phrases: Phrase) -> str:
    """One line of `text` around the first of these phrases that it has, or else its start."""
    folded = _fold(text)
    found = next((at for phrase in phrases if (at := phrase.find(folded)) is not None), 0)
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


def _starts(tokens: Iterable[str]) -> set[str]:
    return {f"{token[:_PREFIX]}*" for token in tokens if len(token) >= _PREFIX}


def _needed(phrase: Phrase) -> set[str]:
    """The words that the entry of any message with this phrase has."""
    whole = phrase.tokens[: len(phrase.tokens) - phrase.is_open]
    return {*whole, *_pairs(whole), *_starts(phrase.tokens[len(whole) :])}


def _terms(scope: Scope, words: Iterable[str], key_id: str | None) -> list[str]:
    """Words hashed with their owner, and under a key if one is named.

    A hash is no stop word, is never too short or too long, and is not query syntax. The owner in it
    keeps one tenant's common words out of another's searches.
    """
    if key_id:
        digest = required(scope.settings.keyring).digest
        return [digest(scope.owner, "words", word.encode(), key_id)[:4].hex() for word in words]
    seed = zlib.crc32(scope.owner.encode())
    return [f"{zlib.crc32(word.encode(), seed):08x}" for word in words]


def _overflow_term(scope: Scope) -> str:
    return _terms(scope, ["(long)"], None)[0]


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
    tokens = _tokens(_fold(searched_text(message, with_calls=True)))
    terms = _terms(scope, {*tokens, *_pairs(tokens), *_starts(tokens)}, key_id)
    if len(terms) > _MOST_TERMS:
        return _overflow_term(scope)
    return " ".join([_key_term(key_id), *terms] if key_id and terms else terms)


def terms_to_look_up(scope: Scope, phrases: Sequence[Phrase], listed: set[str]) -> list[list[str]]:
    """The entry of a message with these phrases has all the terms of one of these lists, if any.

    `listed` is the database's list of keys. What a straggler has written under a retired key that
    we lack is always a candidate, so that reading it raises and it is not silently missed.
    """
    ours = scope.settings.keyring.ids if scope.settings.keyring else []
    unkeyed = [None] if PLAIN_INDEX in listed or not listed else []  # A log could show these.
    if not (needed := set().union(*map(_needed, phrases))):
        return []
    retired = {name.removeprefix(RETIRED) for name in listed if name.startswith(RETIRED)}
    return [
        *(_terms(scope, needed, key_id)[:_MOST_QUERY_TERMS] for key_id in [*ours, *unkeyed]),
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
    scope.execute_each(search_terms.insert(), entries)


def unindex_messages(scope: Scope, session_id: int, message_ids: Sequence[int]) -> None:
    named = among(message_ids, search_terms.c.message_id)
    scope.execute(search_terms.delete().where(in_session(search_terms, session_id), named))
