"""Ranking an owner's messages for a question: BM25 over stems, and credit from neighbours.

It works on packed segments, whether these were stored or have just been made from rows. So the
ranking is the same on every database, with or without the index.
"""

import heapq
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from importlib.util import find_spec
from os.path import commonprefix
from typing import NamedTuple

from chatledger.errors import InvalidInputError
from chatledger.store import words
from chatledger.store.segments import (
    BOUNDS,
    FIRST_POSTING,
    Place,
    entries,
    in_directory,
    lengths_in,
    totals,
)

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.3  # BM25's k1 and b.
_FIXED = _SATURATION * (1 - _LENGTH_WEIGHT)
_UNSCORED, _SCORED = -2, -1
_CREDITS = 0.5, 0.25  # The share of the better neighbour's score, one and two messages away.
_MOST_GAIN = (1 + sum(_CREDITS)) * 1.000001  # A little more, for rounding.

_LANGUAGES = {"CYRILLIC": "russian", "DEVANAGARI": "hindi"} | {
    script.upper(): script for script in ("greek", "arabic", "armenian", "tamil")
}
_CRUDE_STEM = 5
# Questions have these words far more often than answers, so statistics alone overrate them.
_ENGLISH = """a about after again all also am an and any are as at be been before being both but by
can could d did do does doing during each for from had has have having he her here hers him his how
i if in into is it its just ll m many me more most much my no nor not of off on once only or other
our ours out over re s same she should so some such t than that the their theirs them then there
these they this those through to too under until up us ve very was we were what when where which
while who whom whose why will with would you your yours"""
_STOP_WORDS = frozenset(_ENGLISH.split())

Spot = tuple[Place, int]  # A segment, and a message's index in it.


@lru_cache(maxsize=20_000)
def _stem(language: str | None, word: str) -> str:
    """Without a `language`, the start of the word has to do."""
    if not language:
        return word if word.isdigit() or len(word) < 4 else word.removesuffix("s")[:_CRUDE_STEM]
    import snowballstemmer

    return str(snowballstemmer.stemmer(language).stemWord(word))  # Threads cannot share one.


def check_language(language: str) -> None:
    if not find_spec("snowballstemmer"):
        raise InvalidInputError("`language` needs chatledger's extra `recall`")
    import snowballstemmer

    if language not in (known := snowballstemmer.algorithms()):
        raise InvalidInputError(f"language: expected one of {', '.join(sorted(known))}")


class _Term(dict[bytes, bool]):
    """Says of each word that starts much as a stem does whether it has that stem."""

    def __init__(self, word: str, language: str | None) -> None:
        self.language, self.stem = language, _stem(language, word)
        start = commonprefix([word, self.stem])[: max(2, len(self.stem) - 1)]  # noqa: RUF071
        is_whole = len(start) < 2 or words.is_unspaced(word)
        pattern = re.escape(word) if is_whole else f"{re.escape(start)}[^ ]*"
        self.lines = re.compile(f"\n({pattern}) ([^\n]*)".encode()).findall
        self.bounds = in_directory(f"{word} ".encode())
        self.postings: dict[Place, bytes] = {}

    def __missing__(self, word: bytes) -> bool:
        return self.setdefault(word, _stem(self.language, word.decode()) == self.stem)


def _terms_of(question: str, language: str | None) -> list[_Term]:
    found = words.question_units(question)
    if language in (None, "english"):
        found = [word for word in found if word not in _STOP_WORDS] or found
    has_stemmer, terms = bool(find_spec("snowballstemmer")), dict[str, _Term]()
    for word in found:
        script = unicodedata.name(word[0], "").partition(" ")[0]
        its = _LANGUAGES.get(script, "english")
        term = _Term(word, (language or its) if has_stemmer else None)
        terms.setdefault(term.stem, term)
    return list(terms.values())


class Ranked(NamedTuple):
    """Sorted from the highest, equal scores come newest first."""

    score: float
    created_at: int
    session_id: int
    message_id: int


class Ranking:
    """Takes each segment once, and keeps of it only the entries and the question's words."""

    def __init__(
        self, question: str, language: str | None, accepts: Callable[[int, int], bool]
    ) -> None:
        """`accepts` says by a message's role and time whether it may be a hit."""
        self._terms, self._accepts = _terms_of(question, language), accepts
        self._heads: dict[Place, bytes] = {}
        self.size = self._length = 0
        self._weights: list[float] = []
        self._meaning: Mapping[Place, Mapping[int, float]] = {}
        self._entries: dict[Place, list[tuple[int, int, int, int, int]]] = {}
        self._scores: dict[Place, list[float]] = {}

    def add(self, place: Place, packed: bytes) -> None:
        count, length, start = totals(packed)
        self.size += count
        self._length += length
        self._heads[place] = packed[:start]
        for term in self._terms:
            found = b""
            for word, postings in term.lines(
                packed, *BOUNDS.unpack_from(packed, start + term.bounds)
            ):
                if term[word]:
                    found += postings
            if found:
                term.postings[place] = found

    def found_words(self) -> list[str]:
        """The forms of the question's words that some message has, those of the rarest first."""
        rarest = sorted(self._terms, key=lambda term: len(term.postings))
        return [word.decode() for term in rarest for word in sorted(term) if term[word]]

    def index_of(self, place: Place, offset: int) -> int | None:
        """That of the message at this offset in a span, if it is there and may be a hit."""
        for index, (its, role, _, created_at, _) in enumerate(self._entries_of(place)):
            if its == offset and self._accepts(role, created_at):
                return index
        return None

    def best_first(self, meaning: Mapping[Place, Mapping[int, float]]) -> Iterator[Ranked]:
        """All that have a score. `meaning` adds to that of some messages, by their index.

        No message gets more than `_MOST_GAIN` times the best own score around it. So messages are
        looked at in the order of their own scores, only until none can beat the next result.
        """
        self._meaning = meaning
        # First whole segments, each with the most that a message of it can have.
        sources = [(-bound, place, _UNSCORED) for place, bound in self._weigh().items()]
        heapq.heapify(sources)
        results: list[tuple[float, int, int, int]] = []
        seen: set[Spot] = set()
        while sources or results:
            if results and (not sources or results[0][0] < sources[0][0] * _MOST_GAIN):
                score, *rest = heapq.heappop(results)
                yield Ranked(-score, *(-number for number in rest))
                continue
            _, place, index = heapq.heappop(sources)
            if index < 0:
                self._open(place, index, sources)
                continue
            for spot in {self._beside((place, index), step) for step in range(-2, 3)}:
                if spot and spot not in seen:
                    seen.add(spot)
                    _, role, _, created_at, message_id = self._entries_of(spot[0])[spot[1]]
                    if self._accepts(role, created_at):
                        key = -self._with_credit(spot), -created_at, -place[0], -message_id
                        heapq.heappush(results, key)

    def _weigh(self) -> dict[Place, float]:
        """Give each term its weight, and return a bound for the own scores in each segment."""
        bounds = {place: max(scores.values()) for place, scores in self._meaning.items()}
        for term in self._terms:
            counts = list(map(len, map(set, term.postings.values())))
            rarity = math.log(1 + (self.size - sum(counts) + 0.5) / (sum(counts) + 0.5))
            self._weights.append(weight := rarity * (_SATURATION + 1))
            for (place, postings), count in zip(term.postings.items(), counts, strict=True):
                times = len(postings) - count + 1
                bounds[place] = bounds.get(place, 0) + weight * times / (times + _FIXED)
        return bounds

    def _open(self, place: Place, stage: int, sources: list[tuple[float, Place, int]]) -> None:
        scores = self._scores_of(place)
        if stage == _UNSCORED:
            heapq.heappush(sources, (-max(scores), place, _SCORED))
            return
        for index, score in enumerate(scores):
            if score:
                heapq.heappush(sources, (-score, place, index))

    def _entries_of(self, place: Place) -> list[tuple[int, int, int, int, int]]:
        if place not in self._entries:
            self._entries[place] = entries(self._heads[place]) if place in self._heads else []
        return self._entries[place]

    def _scores_of(self, place: Place) -> list[float]:
        """The own score of each of a segment's messages."""
        if (scores := self._scores.get(place)) is not None:
            return scores
        lengths = lengths_in(len(self._heads[place])).unpack(self._heads[place])
        scores = self._scores[place] = [0.0] * len(lengths)
        for index, score in self._meaning.get(place, {}).items():
            scores[index] = score
        per_word = _SATURATION * _LENGTH_WEIGHT * self.size / (self._length or 1)
        for term, weight in zip(self._terms, self._weights, strict=True):
            postings = term.postings.get(place, b"")
            for posting in set(postings):
                index, times = posting - FIRST_POSTING, postings.count(posting)
                scores[index] += weight * times / (times + _FIXED + per_word * lengths[index])
        return scores

    def _beside(self, spot: Spot, step: int) -> Spot | None:
        """The message so many further on, in this segment or in one that touches it."""
        (place, index), (session_id, number) = spot, spot[0]
        index += step
        if index < 0:
            place = session_id, number - 1
            index += len(self._entries_of(place))
        elif index >= (count := len(self._entries_of(place))):
            place, index = (session_id, number + 1), index - count
        return (place, index) if 0 <= index < len(self._entries_of(place)) else None

    def _with_credit(self, spot: Spot) -> float:
        def own(step: int) -> float:
            other = self._beside(spot, step)
            return self._scores_of(other[0])[other[1]] if other else 0

        credits = (share * max(own(-away), own(away)) for away, share in enumerate(_CREDITS, 1))
        return own(0) + sum(credits)
