"""LangGraph's long-term memory: a store whose items are values of the owner's state.

An item's name is made of digests, one for each of its first labels, so a prefix of the namespace
is a prefix of the name and tells nothing. Its vectors have a name of their own, which only a search
by meaning reads.
"""

import asyncio
import base64
import copy
import hashlib
import json
import math
import operator
import time
import warnings
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Self, cast

from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    ensure_embeddings,
    get_text_at_path,
)

from chatledger import AsyncRepository, ChatLedgerWarning, InvalidInputError, Repository
from chatledger.integrations.kit import Json, awaited, check_repository, embed, embedder_of

_ITEMS, _VECTORS, _LOCK = (
    "langgraph_store/item/",
    "langgraph_store/vectors/",
    "langgraph_store/lock",
)
_NAMED_LABELS = 16
_TEXTS_AT_ONCE = 100
_EPOCH = datetime.fromtimestamp(0, UTC)
_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


class ChatLedgerMemoryStore(BaseStore):
    """Keeps a graph's long-term memory with the repository's owner.

    `index` and `ttl` are as in LangGraph's own stores. Without `index`, the repository's `embedder`
    serves a search by meaning. If the model fails, `put` warns and keeps the item, which the next
    such search embeds.
    """

    supports_ttl = True

    def __init__(
        self,
        repository: Repository | AsyncRepository,
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
    ) -> None:
        check_repository(repository)
        self.repository, self.ttl_config = repository, ttl
        self._fields = (index or {}).get("fields") or ["$"]
        self._embeddings, self._model = None, ""
        if index:
            self._embeddings = ensure_embeddings(index.get("embed"))
            named = (getattr(self._embeddings, name, "") for name in ("model", "model_name"))
            self._model = " ".join(n for n in (str(index.get("dims")), *named) if type(n) is str)
        elif embedder := embedder_of(repository):
            call = partial(awaited, embed) if self._is_async else embed
            self._embeddings = ensure_embeddings(partial(cast("Any", call), repository))
            self._model = embedder.name
        self._loop = [_running_loop()]  # In a list, so that the views share it.

    def for_owner(self, owner: str) -> Self:
        """A cheap view that reaches only this owner's items."""
        view = copy.copy(self)
        view.repository = self.repository.for_owner(owner)
        return view

    def sweep_ttl(self) -> int:
        """Delete this owner's expired items, which no read gives, and return how many."""
        return cast("int", self._on_loop(self.asweep_ttl) if self._is_async else _sweep(self._sync))

    async def asweep_ttl(self) -> int:
        """`sweep_ttl`, awaited."""
        return await awaited(_sweep, self.repository)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        job = _Batch(list(ops), self._model, self._fields)
        if self._is_async:
            return cast("list[Result]", self._on_loop(self.abatch, job.ops))
        while (results := job.attempt(self._sync)) is None:
            assert self._embeddings
            for query in job.new_queries():
                job.queries[query] = _unit(self._embeddings.embed_query(query))
            for texts in job.new_texts():
                with job.sparing(texts):
                    job.learn(texts, self._embeddings.embed_documents(texts))
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        job = _Batch(list(ops), self._model, self._fields)
        self._loop[0] = asyncio.get_running_loop()
        while (results := await awaited(job.attempt, self.repository)) is None:
            assert self._embeddings
            for query in job.new_queries():
                job.queries[query] = _unit(await self._embeddings.aembed_query(query))
            for texts in job.new_texts():
                with job.sparing(texts):
                    job.learn(texts, await self._embeddings.aembed_documents(texts))
        return results

    @property
    def _is_async(self) -> bool:
        return isinstance(self.repository, AsyncRepository)

    @property
    def _sync(self) -> Repository:
        return cast("Repository", self.repository)

    def _on_loop(self, method: Any, *args: Any) -> Any:
        """Serve a sync node of an async graph, which runs in a thread."""
        [loop] = self._loop
        if not (loop and loop.is_running()) or loop is _running_loop():
            raise InvalidInputError(
                "an AsyncRepository needs `aget`, `aput` and the like; for a sync node, make the"
                " store while the event loop runs"
            )
        return asyncio.run_coroutine_threadsafe(method(*args), loop).result()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


class _Batch:
    """As in LangGraph's stores, the reads come first, and the last write of a key wins."""

    def __init__(self, ops: list[Op], model: str, fields: list[str]) -> None:
        self.ops, self._model, self._fields = ops, model, fields
        self.queries: dict[str, array[float]] = {}
        self._puts = {_name(op.namespace, op.key): op for op in ops if isinstance(op, PutOp)}
        self._vectors: dict[str, str] = {}
        self._failed: set[str] = set()
        self._wanted = {t for op in self._puts.values() for t in self._texts(op.value, op.index)}

    def new_queries(self) -> set[str]:
        asked = (op.query for op in self.ops if isinstance(op, SearchOp) and self._model)
        return {query for query in asked if query and query not in self.queries}

    def new_texts(self) -> list[list[str]]:
        new = sorted(self._wanted - self._vectors.keys() - self._failed)
        return [new[start : start + _TEXTS_AT_ONCE] for start in range(0, len(new), _TEXTS_AT_ONCE)]

    def learn(self, texts: list[str], vectors: Iterable[Sequence[float]]) -> None:
        for text, vector in zip(texts, vectors, strict=True):
            self._vectors[text] = base64.b64encode(_unit(vector)).decode()

    @contextmanager
    def sparing(self, texts: list[str]) -> Iterator[None]:
        """A model that fails costs no item: it is kept without vectors, and catches up later."""
        try:
            yield
        except Exception as error:
            self._failed.update(texts)
            reason = error if isinstance(error, InvalidInputError) else type(error).__name__
            problem = f"embedding failed ({reason}); items without vectors are ranked last"
            warnings.warn(problem, ChatLedgerWarning, stacklevel=1)

    def attempt(self, repository: Repository) -> list[Result] | None:
        """None, with nothing written, if texts must first be embedded. No lock waits for that."""
        if self.new_queries() or self.new_texts():
            return None
        self._repository, self._now = repository, _now()
        self._expired: set[str] = set()
        self._refreshed: set[str] = set()
        self._caught_up: set[str] = set()
        results = [self._read(op) for op in self.ops]
        if self.new_texts():
            return None
        if names := {*self._puts, *self._expired, *self._refreshed, *self._caught_up}:
            with _locked(repository) as transaction:
                stored = transaction.get_state(None, *names)
                transaction.set_state(None, self._changes(stored))
        return results

    def _read(self, op: Op) -> Result:
        match op:
            case GetOp():
                name = _name(op.namespace, op.key)
                item = self._live(self._repository.get_state(None, name)).get(name)
                return Item(**self._seen(name, item, op.refresh_ttl)) if item else None
            case SearchOp():
                return self._search(op)
            case ListNamespacesOp():
                return self._namespaces(op)
            case PutOp():
                return None
        raise InvalidInputError(f"not an operation of a store: {type(op).__name__}")

    def _live(self, items: Json) -> Json:
        self._expired |= {name for name in items if _has_expired(items[name], self._now)}
        return {name: item for name, item in items.items() if name not in self._expired}

    def _under(self, labels: Sequence[str]) -> Json:
        found = self._live(self._repository.get_state(None, prefix=_ITEMS + _path(labels)))
        return {n: i for n, i in found.items() if i["namespace"][: len(labels)] == list(labels)}

    def _seen(self, name: str, item: Json, refreshes: bool) -> Json:
        if refreshes and item["ttl"] is not None:
            self._refreshed.add(name)
        times = {t: _EPOCH + timedelta(microseconds=item[t]) for t in ("created_at", "updated_at")}
        return {key: item[key] for key in ("namespace", "key", "value")} | times

    def _search(self, op: SearchOp) -> list[SearchItem]:
        items = self._under(op.namespace_prefix)
        wanted = (op.filter or {}).items()
        names = [n for n in items if all(_fits(items[n]["value"].get(k), v) for k, v in wanted)]
        names.sort(key=lambda name: items[name]["created_at"])
        scores: dict[str, float] = {}
        if names and op.query in self.queries:
            scores = self._scores({name: items[name] for name in names}, self.queries[op.query])
            names.sort(key=lambda name: -scores.get(name, -math.inf))
        return [
            SearchItem(**self._seen(name, items[name], op.refresh_ttl), score=scores.get(name))
            for name in names[op.offset : op.offset + op.limit]
        ]

    def _scores(self, items: Json, query: Sequence[float]) -> dict[str, float]:
        """The cosine of each item's best text. One that this model has not embedded catches up."""
        stored = self._repository.get_state(None, *map(_vectors_of, items))
        scores: dict[str, float] = {}
        for name, item in items.items():
            vectors = stored.get(_vectors_of(name), {}).get(self._model)
            if not vectors and (texts := self._texts(item["value"], item["index"])):
                self._wanted.update(texts)
                self._caught_up.add(name)
                vectors = [self._vectors[text] for text in texts if text in self._vectors]
            for packed in vectors or ():
                if len(vector := array("f", base64.b64decode(packed))) != len(query):
                    raise InvalidInputError("the model's vectors are not as long as those stored")
                cosine = sum(map(operator.mul, vector, query))
                scores[name] = max(cosine, scores.get(name, cosine))
        return scores

    def _namespaces(self, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        conditions, start = op.match_conditions or (), []
        for label in next((c.path for c in conditions if c.match_type == "prefix"), ()):
            if label == "*":
                break
            start.append(label)
        every = {tuple(item["namespace"]) for item in self._under(start).values()}
        found = {n[: op.max_depth] for n in every if all(_matches(n, c) for c in conditions)}
        return sorted(found)[op.offset : op.offset + op.limit]

    def _texts(self, value: Mapping[str, Any] | None, index: Any) -> list[str]:
        if not self._model or value is None or index is False:
            return []
        paths = self._fields if index is None else index
        return [text for path in paths for text in get_text_at_path(dict(value), path)]

    def _embedded(self, item: Json) -> Json | None:
        texts = self._texts(item["value"], item["index"])
        is_known = texts and self._vectors.keys() >= set(texts)
        return {self._model: [self._vectors[text] for text in texts]} if is_known else None

    def _changes(self, stored: Json) -> Json:
        """`stored` was read under the lock, so what another writer did meanwhile stands."""
        changes: Json = {}
        for name, item in list(stored.items()):
            if _has_expired(item, self._now):
                changes[name] = changes[_vectors_of(name)] = stored[name] = None
                continue
            if name in self._refreshed:
                changes[name] = item | {"used_at": max(self._now, item["used_at"])}
            if name in self._caught_up and (vectors := self._embedded(item)):
                changes[_vectors_of(name)] = vectors
        for now, (name, op) in enumerate(self._puts.items(), _now()):
            changes[name] = changes[_vectors_of(name)] = None
            if op.value is not None:
                changes[name] = item = {
                    "namespace": op.namespace,
                    "key": op.key,
                    "value": dict(op.value),
                    "index": op.index,
                    "ttl": op.ttl,
                    "updated_at": now,
                    "used_at": now,
                    "created_at": (stored.get(name) or {}).get("created_at", now),
                }
                changes[_vectors_of(name)] = self._embedded(item)
        return changes


@contextmanager
def _locked(repository: Repository) -> Iterator[Repository]:
    """An owner has no row to lock, so its writers take turns on one value."""
    with repository.transaction() as transaction:
        transaction.set_state(None, {_LOCK: True})
        yield transaction


def _sweep(repository: Repository) -> int:
    with _locked(repository) as transaction:
        items, now = transaction.get_state(None, prefix=_ITEMS), _now()
        expired = [name for name in items if _has_expired(items[name], now)]
        transaction.set_state(None, dict.fromkeys([*expired, *map(_vectors_of, expired)]))
    return len(expired)


def _now() -> int:
    return time.time_ns() // 1000


def _has_expired(item: Json, now: int) -> bool:
    return item["ttl"] is not None and item["used_at"] + item["ttl"] * 60_000_000 <= now


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _path(labels: Sequence[str]) -> str:
    return "".join(f"{_digest(label)[:8]}." for label in labels[:_NAMED_LABELS])


def _name(namespace: Sequence[str], key: str) -> str:
    return f"{_ITEMS}{_path(namespace)}/{_digest([namespace, key])[:32]}"


def _vectors_of(name: str) -> str:
    return _VECTORS + name.removeprefix(_ITEMS)


def _unit(vector: Sequence[float]) -> "array[float]":
    if not math.isfinite(length := math.hypot(*vector)):
        raise InvalidInputError("the model gave a vector that is not finite")
    return array("f", [x / (length or 1) for x in vector])


def _matches(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    path = condition.path
    if len(namespace) < len(path):
        return False
    labels = namespace[0 if condition.match_type == "prefix" else len(namespace) - len(path) :]
    return all(wanted in ("*", label) for wanted, label in zip(path, labels, strict=False))


def _fits(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, list | tuple):
        is_as_long = isinstance(value, list) and len(value) == len(wanted)
        return is_as_long and all(map(_fits, value, wanted))
    if not isinstance(wanted, dict):
        return bool(value == wanted)
    if any(key.startswith("$") for key in wanted):
        return all(_compares(value, sign, other) for sign, other in wanted.items())
    return isinstance(value, dict) and all(_fits(value.get(key), wanted[key]) for key in wanted)


def _compares(value: Any, sign: str, other: Any) -> bool:
    """Numbers are ordered as numbers, and other texts, such as dates, as texts."""
    if sign in ("$eq", "$ne"):
        return bool(value == other) == (sign == "$eq")
    if sign not in _ORDERINGS:
        raise InvalidInputError(f"filter: expected one of $eq, $ne, {', '.join(_ORDERINGS)}")
    with suppress(TypeError, ValueError):
        value, other = float(value), float(other)
    with suppress(TypeError):
        return bool(_ORDERINGS[sign](value, other))
    return False
